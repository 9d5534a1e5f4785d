"""How types, numbers, operations and index expressions are spelled in C."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Sequence

import numpy as np

from tdsl.ir import DType, Location, Size, Sym, dtypes, sizes

#: Any other elementwise operation is the function `{op}_{suffix}` of elementwise.h.
_OPERATORS = {
    "neg": "-{}",
    "not": "~{}",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
}
_ON_BOOL = {"maximum": "or", "minimum": "and"}
_HELD = {"f": dtypes.float32, "d": dtypes.float64, "i": dtypes.int32, "l": dtypes.int64}


def suffix(dtype: DType) -> str:
    """Names the vector type in which `dtype` is computed."""
    return "fd"[dtype.itemsize == 8] if dtype.is_float and not dtype.is_float8 else "il"[dtype.itemsize == 8]


def held(dtype: DType) -> DType:
    """The dtype of that vector's lanes."""
    return _HELD[suffix(dtype)]


def constant(number: float, dtype: DType) -> str:
    if dtype.is_float8:
        text = str(dtypes.cast(number, dtype).view(np.uint8))
    elif dtype.kind != "float":
        whole = -int(number) if dtype is dtypes.bool else int(number)
        text = f"{whole + 1}L - 1" if whole == -(2**63) else str(whole)
    else:
        with np.errstate(over="ignore"):
            number = float(np.asarray(number).astype(dtypes.widened(dtype).numpy).astype(dtype.numpy))
        if math.isfinite(number):
            text = repr(number) if dtype is dtypes.float64 else f"{np.float32(number)!s}f"
        else:
            text = "NOT_A_NUMBER" if math.isnan(number) else "INF" if number > 0 else "-INF"
    return f"splat_{suffix(dtype)}({text})"


def narrowed(text: str, dtype: DType) -> str:
    """Wraps or rounds a vector to a dtype that is narrower than its lanes."""
    if dtype.itemsize >= 4 or dtype is dtypes.bool:
        return text
    return f"unpack_{dtype}(pack_{dtype}({text}))" if dtype.is_float else f"wrap_{dtype}({text})"


def operation(op: str, args: Sequence[str], dtype: DType) -> str:
    """`dtype` is that of the last operand."""
    op = _ON_BOOL.get(op, op) if dtype is dtypes.bool else op
    text = _OPERATORS[op].format(*args) if op in _OPERATORS else f"{op}_{suffix(dtype)}({', '.join(args)})"
    can_overflow = op in ("neg", "not", "abs", "add", "sub", "mul", "floordiv", "pow", "shl")
    return narrowed(text, dtype) if can_overflow else text


def combiner(op: str, dtype: DType) -> str:
    """A function or macro of two vectors. It may leave a short integer unwrapped."""
    return op if op in ("add", "mul") else f"{op}_{suffix(dtype)}" if dtype is not dtypes.bool else _BOOL[op]


_BOOL = {"maximum": "minimum_i", "minimum": "maximum_i"}  # true is -1


def conversion(text: str, source: DType, target: DType) -> str:
    if source.is_float8:
        return conversion(f"from_{source}({text})", dtypes.float32, target)
    if target.is_float8:
        return f"to_{target}({conversion(text, source, dtypes.float32)})"
    if target is dtypes.bool:
        return f"ne_{suffix(source)}({text}, {constant(0, source)})"
    if (suffix(source), suffix(target)) == ("f", "l"):
        return f"truncated({text})"
    if source is dtypes.bool:
        text = f"({text} & 1)"
    return narrowed(
        text if suffix(source) == suffix(target) else f"CONVERT({text}, v{suffix(target)})", target
    )


def bitcast(text: str, source: DType, target: DType) -> str:
    if target.itemsize == 1:
        return narrowed(text, dtypes.uint8 if target.is_float else target)
    if target.itemsize == 2:
        return f"unpack_{target}(({'vu16' if target.is_float else 'vi16'})pack_{source}({text}))"
    return f"(v{suffix(target)}){text}"


def index(expression: Size, name: Callable[[Sym], str], vectors: frozenset[Sym] = frozenset()) -> str:
    """An i64, or a vindex if the expression has any of the symbols in `vectors`."""
    is_vector = not vectors.isdisjoint(sizes.symbols(expression))

    def spell(atom: Sym) -> str:
        if is_vector and vectors.isdisjoint(atom.symbols):
            return f"(index_t){index(atom, name)}"
        if atom.kind == "symbol":
            return name(atom)
        dividing = atom.kind in ("floordiv", "mod")
        a, b = atom.operands
        operands = [index(a, name, vectors), index(b, name, vectors)]
        if dividing and not sizes.at_most(1, b):
            operands[1] = f"greatest({operands[1]}, 1)"
        for position, operand in enumerate(atom.operands):
            if is_vector and vectors.isdisjoint(sizes.symbols(operand)):
                operands[position] = f"(index_t)({operands[position]})"
            elif not re.fullmatch(r"\w+", operands[position]):
                operands[position] = f"({operands[position]})"
        if dividing and sizes.nonnegative(a):
            return f"({operands[0]} {'/' if atom.kind == 'floordiv' else '%'} {operands[1]})"
        functions = {"floordiv": "floor_div", "mod": "floor_mod"}
        functions |= (
            {"min": "index_min", "max": "index_max"} if is_vector else {"min": "least", "max": "greatest"}
        )
        return f"{functions[atom.kind]}({'' if is_vector else '(i64)'}{operands[0]}, {operands[1]})"

    return sizes.render(expression, spell)


def braced(header: str, lines: Sequence[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def identifier(text: str, ending: str, taken: set[str]) -> str:
    """Users' text, with an ending that no keyword and none of our own names has."""
    stem = "_".join(re.findall(r"[A-Za-z0-9]+", text))[:48]
    stem = stem if stem[:1].isalpha() else f"v{stem}"
    names = (f"{stem}{number or ''}_{ending}" for number in range(len(taken) + 1))
    taken.add(name := next(name for name in names if name not in taken))
    return name


def comment(location: Location) -> str:
    text = f"{os.path.basename(location.file)}:{location.line}: {location.text}"[:120]
    text = "".join(letter if letter.isascii() and letter.isprintable() else "?" for letter in text)
    return f"/* {text.replace('*/', '* /').replace('/*', '/ *').replace('??', '? ?')} */"
