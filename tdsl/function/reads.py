"""Finds the names, attributes and items that the user's code reads while it is traced."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

_LIBRARIES = {
    "tdsl",
    "torch",
    "numpy",
    "sympy",
    "mpmath",
    "ml_dtypes",
    "triton",
    "einops",
    "opt_einsum",
    *sys.stdlib_module_names,
}
#: Library code that reads the state of the user's modules.
_LAYERS = ("torch.nn.modules.", "torch.nn.utils.")
#: They only look an attribute up in a module's dictionaries, as a guard does too.
_PLUMBING = {getattr(torch.nn.Module, f"__{verb}attr__").__code__ for verb in ("get", "set", "del")}
#: They read each field of their argument `obj`, by a computed name.
_FIELD_READERS = {vars(dataclasses)[name].__code__ for name in ("_asdict_inner", "_astuple_inner", "replace")}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF")
_CALLS = ("PRECALL", "CALL")
_ROOTS = {"GLOBAL": "global", "DEREF": "cell", "ATTR": "any"}
_INDIRECT_STORES = ("setattr", "__setattr__", "delattr", "update", "setdefault")


class Access(NamedTuple):
    """`.key`, or `[key]`."""

    is_item: bool
    key: Any


class Path(NamedTuple):
    """An expression such as `config.sizes["hidden"]`."""

    #: "global", "cell", "local" or "import", which `name` names; or "any", for what starts at a result, and
    #: so may start at any object that the code has had in hand.
    root: str
    name: str = ""
    steps: tuple[Access, ...] = ()
    #: "read"; "try", where the attribute may be missing; or "store". A store without a name may be to any.
    use: str = "read"


def is_library(module: Any) -> bool:
    """Whether the module of this name keeps no state of the user's."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _steps(code: Sequence[dis.Instruction], start: int) -> tuple[tuple[Access, ...], int]:
    """The attributes and literal items that are taken in a row from `start` on, and where they end."""
    steps: list[Access] = []
    while True:
        ahead = code[start : start + 4]
        names = [x.opname for x in ahead] + [""] * 4
        if names[0] in _ATTRIBUTE_LOADS:
            called = names[2] in _CALLS or (names[2] in _CONSTANT_LOADS and names[3] in _CALLS)
            if ahead[0].argval == "get" and names[1] in _CONSTANT_LOADS and called:
                return (*steps, Access(True, ahead[1].argval)), start + 2
            steps.append(Access(False, ahead[0].argval))
            start += 1
        elif names[0] in _CONSTANT_LOADS and names[1] and _is_subscript(ahead[1]):
            steps.append(Access(True, ahead[0].argval))
            start += 2
        else:
            return tuple(steps), start


def _is_subscript(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Without prefixes; a NOP marks each place that a jump reaches, where two expressions may meet."""
    for instruction in dis.get_instructions(code):
        if instruction.is_jump_target:
            yield instruction._replace(opname="NOP", argval=None)
        if instruction.opname != "EXTENDED_ARG":
            yield instruction


@functools.lru_cache(maxsize=1024)
def _paths(code: CodeType) -> dict[int | None, list[Path]]:
    """By line."""
    instructions, found = list(_instructions(code)), dict[int | None, list[Path]]()
    by_text = not {"getattr", "hasattr", "attrgetter"}.isdisjoint(code.co_names)
    end, assigned = 0, set[tuple[int | None, str]]()
    for n, instruction in enumerate(instructions):
        if n < end:
            continue
        paths = found.setdefault(line := instruction.positions and instruction.positions.lineno, [])
        operation, name = instruction.opname, instruction.argval
        verb, _, where = operation.partition("_")
        if verb == "STORE":
            assigned.update((line, one) for one in (name if isinstance(name, tuple) else [name]))
        if operation == "LOAD_GLOBAL" or operation in _LOCAL_LOADS:
            steps, end = _steps(instructions, n + 1)
            callee = instructions[n - 1]
            is_vars = (callee.opname, callee.argval) == ("LOAD_GLOBAL", "vars")
            if is_vars and instructions[end].opname in _CALLS:
                steps += (Access(False, "__dict__"),)
            paths += [Path(_ROOTS[where], name, steps)] if where in _ROOTS else []
            if steps and operation in _LOCAL_LOADS:  # its value is known only at the start of the line
                paths.append(
                    Path("any", steps=steps) if (line, name) in assigned else Path("local", name, steps)
                )
            if name == "getattr":  # with a computed name, most often that of a layer
                paths.append(Path("any", steps=(Access(False, "_modules"),)))
        elif operation in _ATTRIBUTE_LOADS:
            steps, end = _steps(instructions, n)
            paths.append(Path("any", steps=steps))
        elif operation == "MATCH_CLASS":  # whose keywords are the constant before it
            paths += (Path("any", steps=(Access(False, x),), use="try") for x in instructions[n - 1].argval)
        elif operation == "IMPORT_NAME":
            paths += (Path("import", module) for module in {name, name.partition(".")[0]})
        elif operation == "LOAD_CONST" and by_text and isinstance(name, str):
            paths.append(Path("any", steps=tuple(Access(False, x) for x in name.split(".")), use="try"))
        elif verb in ("STORE", "DELETE") and where in _ROOTS:
            paths.append(
                Path(_ROOTS[where], name, (Access(False, name),) if where == "ATTR" else (), "store")
            )
        if operation in ("STORE_SUBSCR", "DELETE_SUBSCR") or any(
            x.opname.startswith("LOAD") and isinstance(x.argval, str) and x.argval in _INDIRECT_STORES
            for x in instructions[n : max(end, n + 1)]
        ):
            paths.append(Path("any", use="store"))
    return found


def _unbound(path: Path) -> Path:
    return Path("any", steps=path.steps) if path.root == "local" else path


@contextlib.contextmanager
def watching(note: Callable[[Path, Mapping[str, Any], str], None]) -> Iterator[None]:
    """Calls `note(path, names, file)` before this thread runs a line of the user's that has a path.

    A local path is noted each time, with the local names; the others once, with the global ones. A debugger
    or a coverage tool needs the lines for itself, so under one all the lines of a function count as run.
    """
    seen: dict[tuple[int, int, int | None], tuple[CodeType, list[Path]]] = {}
    watched: dict[Any, bool] = {}

    def visit(frame: FrameType, line: int | None) -> None:
        code = frame.f_code
        if (key := (id(code), id(frame.f_globals), line)) in seen:
            paths = seen[key][1]
        else:
            lines = _paths(code)
            paths = lines.get(line, []) if line else list(map(_unbound, itertools.chain(*lines.values())))
            seen[key] = code, [path for path in paths if path.root == "local"]
        for path in paths:
            note(path, frame.f_locals if path.root == "local" else frame.f_globals, code.co_filename)

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            visit(frame, frame.f_lineno)
            # Python before 3.13 writes these back, which must not undo what another thread did meanwhile.
            _ = frame.f_locals
        return on_line

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        module = frame.f_globals.get("__name__")
        if module == "dataclasses" and event == "call" and frame.f_code in _FIELD_READERS:
            for name in getattr(type(frame.f_locals["obj"]), "__dataclass_fields__", ()):
                note(Path("local", "obj", (Access(False, name),)), frame.f_locals, "")
        if module not in watched:
            watched[module] = not is_library(module) or str(module).startswith(_LAYERS)
        if not watched[module] or event != "call" or frame.f_code in _PLUMBING:
            return None
        return on_line if by_line else visit(frame, None)

    by_line = sys.gettrace() is None or sys.getprofile() is not None
    current, install = (sys.gettrace, sys.settrace) if by_line else (sys.getprofile, sys.setprofile)
    before: Any = current()
    install(on_call)
    try:
        yield
    finally:
        if current() in (on_call, None):  # else `breakpoint()` has taken over
            install(before)
