"""Exports a call's plan, and runs the module that was written: on a GPU, or on Triton's interpreter."""

from __future__ import annotations

import ast
import runpy
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tdsl.codegen.triton.helpers import HELPERS
from tdsl.function import arrays
from tdsl.ir.errors import CompileError
from tdsl.plan import Plan
from tdsl.runtime.triton import internals

#: A kernel sees its n-th argument at (n + 1) << _SPACING, so each address tells which tensor it is meant for.
_SPACING = 48


def run_exported(plan: Plan, args: Sequence[Any], interpreting: bool) -> Any:
    """What the module returns. Nothing of the plan but its text plays a part."""
    with tempfile.TemporaryDirectory(prefix="tdsl-") as folder:
        path = Path(folder, "exported.py")
        plan.export(path)
        names = _interpreted(path.read_text("utf-8")) if interpreting else runpy.run_path(str(path))
        return names[plan.program.name](*args)


def _interpreted(text: str) -> dict[str, Any]:
    """The module's names. Triton's own switch for interpreting would hold for the whole process."""
    items = ast.parse(text).body
    jitted = {x.name: x for x in items if isinstance(x, ast.FunctionDef) and x.decorator_list}
    shared: list[ast.stmt] = [x for x in items if isinstance(x, ast.Import | ast.ImportFrom)]
    shared += (x for name, x in jitted.items() if name in HELPERS)
    names: dict[str, Any] = {name: _Kernel(x, shared) for name, x in jitted.items()}
    exec(ast.unparse(ast.Module([x for x in items if x not in jitted.values()], [])), names)
    return names


class _Kernel:
    """Is launched as a `triton.jit` function is."""

    def __init__(self, definition: ast.FunctionDef, shared: Sequence[ast.stmt]) -> None:
        self.definition, self.text = definition, ast.unparse(ast.Module([*shared, definition], [])) + "\n"
        self.variants: dict[tuple[str, ...], Any] = {}

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, *grid)

    def _launch(self, programs: int, *args: Any, **options: Any) -> None:
        types = tuple(
            f"*{_triton_type(str(x.dtype))}"
            if parameter.annotation is None
            else _triton_type(ast.unparse(parameter.annotation))
            for parameter, x in zip(self.definition.args.args, args, strict=True)
        )
        if types not in self.variants:
            self.variants[types] = internals().Interpreted(self.text, types)
        passed = [(n + 1) << _SPACING if isinstance(x, torch.Tensor) else x for n, x in enumerate(args)]
        self.variants[types].run(programs, passed, _Tensors(self.definition.name, args))


def _triton_type(dtype: str) -> str:
    """The name in a signature, such as fp32, of a dtype of `torch` or `tl`."""
    name = dtype.partition(".")[2]
    for long, short in (("bool", "u1"), ("bfloat", "bf"), ("float", "fp"), ("uint", "u"), ("int", "i")):
        name = name.replace(long, short)
    return name


class _Tensors:
    """The memory of one launch, which refuses an access outside the tensors that the module allocated."""

    def __init__(self, kernel: str, args: Sequence[Any]) -> None:
        self.kernel, self.arrays = kernel, [arrays.to_numpy(x).reshape(-1) for x in args]

    def enter(self, program: int) -> None:
        pass

    def barrier(self) -> None:
        pass

    def _locate(self, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        position = ((int(addresses[0]) + (1 << _SPACING - 1)) >> _SPACING) - 1
        array = self.arrays[position]
        index = (addresses.astype(np.int64) - ((position + 1) << _SPACING)) // array.itemsize
        if index.min() < 0 or index.max() >= array.size:
            raise CompileError(f"the exported kernel {self.kernel} strays outside its argument {position}")
        return array, index

    def load(self, addresses: np.ndarray) -> np.ndarray:
        array, index = self._locate(addresses)
        return array[index]

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        array, index = self._locate(addresses)
        array[index] = values.view(array.dtype)

    def add(self, addresses: np.ndarray, values: np.ndarray) -> None:
        array, index = self._locate(addresses)
        np.add.at(array, index, values.view(array.dtype))
