"""Exports a call's plan, and runs the module that was written: on a GPU, or on Triton's interpreter."""

from __future__ import annotations

import ast
import runpy
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tdsl.codegen.triton.helpers import HELPERS
from tdsl.ir.tile import Buffer, Launch
from tdsl.lang.operands import to_dtype
from tdsl.plan import Plan
from tdsl.runtime.interpreter import CheckedMemory
from tdsl.runtime.triton import argument_types, internals


def run_exported(plan: Plan, args: Sequence[Any], interpreting: bool) -> Any:
    """What the module returns. Nothing of the plan but its text plays a part."""
    with tempfile.TemporaryDirectory(prefix="tdsl-") as folder:
        path = Path(folder, "exported.py")
        plan.export(path)
        names = _interpreted(path) if interpreting else runpy.run_path(str(path))
        return names[plan.name](*args)


def _interpreted(path: Path) -> dict[str, Any]:
    """The module's names. Triton's own switch for interpreting would hold for the whole process."""
    items = ast.parse(path.read_text("utf-8")).body
    jitted = {x.name: x for x in items if isinstance(x, ast.FunctionDef) and x.decorator_list}
    shared: list[ast.stmt] = [x for x in items if isinstance(x, ast.Import | ast.ImportFrom)]
    shared += (x for name, x in jitted.items() if name in HELPERS)
    names: dict[str, Any] = {name: _Launchable(x, shared) for name, x in jitted.items()}
    names["__file__"] = str(path)
    exec(ast.unparse(ast.Module([x for x in items if x not in jitted.values()], [])), names)
    return names


class _Launchable:
    """Is launched as a `triton.jit` function is."""

    def __init__(self, definition: ast.FunctionDef, shared: Sequence[ast.stmt]) -> None:
        self.definition, self.text = definition, ast.unparse(ast.Module([*shared, definition], [])) + "\n"
        self.variants: dict[tuple[str, ...], Any] = {}

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, *grid)

    def _launch(self, programs: int, *args: Any, **options: Any) -> None:
        buffers = []
        for parameter, x in zip(self.definition.args.args, args, strict=True):
            kind = ast.unparse(parameter.annotation) if parameter.annotation else str(x.dtype)
            buffers.append(
                Buffer(parameter.arg, to_dtype(kind.partition(".")[2]), 0, bool(parameter.annotation))
            )
        launch = Launch(self.definition.name, (), (), tuple(buffers), (), ())
        if (types := tuple(argument_types(launch))) not in self.variants:
            self.variants[types] = internals().Interpreted(self.text, types)
        given = ((x, 1) if buffer.by_value else (x.data_ptr(), x.numel()) for buffer, x in zip(buffers, args))
        memory = CheckedMemory(launch, *zip(*given))
        self.variants[types].run(programs, memory.arguments, memory)
