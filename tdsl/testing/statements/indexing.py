"""Statements that index by data."""

from __future__ import annotations

from typing import Any

from tdsl.ir import Size, dtypes, sizes
from tdsl.ir.shaping import replaced
from tdsl.testing.statements.shapes import on, span
from tdsl.testing.writer import (
    ANY,
    FLOAT,
    INTS,
    NUMBER,
    Variable,
    Writer,
)


def _places(w: Writer, size: Size, distinct: bool = False) -> Variable:
    """Indices into an axis."""
    w.filled(size)
    found = w.known(lambda x: x.dtype.kind == "int" and x.ndim <= 2)
    if found and not distinct and w.one_in(2):
        return Variable(f"xp.astype({found}, xp.int64) % ({size})", found.shape, dtypes.int64)
    shape = [w.size() for _ in range(w.choose((1, 1, 0, 2)))]
    shape = [size] if distinct and w.number(sizes.product(shape)) > w.number(size) else shape
    return w.argument(shape, w.choose(INTS[:2]), "distinct" if distinct else "indices", w.number(size))


def gather(w: Writer) -> None:
    x = w.pick(least=1)
    axis, way = w.below(x.ndim), w.below(5)
    size = x.shape[axis]
    w.filled(size)
    if way == 4:
        index = w.argument(replaced(x.shape, axis, w.size()), dtypes.int64, "indices", w.number(size))
        w.let(f"xp.take_along_axis({x}, {index}, axis={axis})", index.shape, x.dtype)
    elif way == 3:
        start = w.argument((), dtypes.int64, "bound", w.number(size - size // 2))
        w.let(f"{x}{on(axis, f'{start}:{start} + {size // 2}')}", replaced(x.shape, axis, size // 2), x.dtype)
    else:
        index = _places(w, size)
        w.let(f"{x}{on(axis, index)}", replaced(x.shape, axis, *index.shape), x.dtype)


def scatter(w: Writer) -> None:
    mode = w.choose(("add", "set", "add", "set", "max", "multiply", "min"))
    x = w.pick(NUMBER if mode == "add" else ANY, least=1)
    axis = w.below(x.ndim)
    index: Any
    if w.one_in(2):
        index, size = span(w, x.shape[axis])
        shape = replaced(x.shape, axis, size)
    else:
        index = _places(w, x.shape[axis], distinct=mode == "set")
        shape = replaced(x.shape, axis, *index.shape)
    w.fit(shape)
    by_number = x.dtype.kind != "bool" and w.one_in(6)
    value = w.scalar("int", x.dtype) if by_number else w.beside(shape, ANY, dtype=x.dtype)
    w.let(f"at({x}){on(axis, index)}.{mode}({value})", x.shape, x.dtype)


_FAR = (2**31 - 3, 2**32 - 2, -(2**31) - 2, 2**28 - 2, 2**24 + 1, 2**40)


def far_positions(w: Writer) -> None:
    """Index arithmetic that 32 bits, or a float, would get wrong."""
    x, far = w.pick(NUMBER, least=1), w.choose(_FAR)
    size, start = x.shape[-1], w.argument((), dtypes.int64, "offset", far) if w.one_in(3) else far
    w.filled(size)
    places = f"(xp.arange({size}){w.choose(('', ' * 65537', ' * 2**27', f' * {size}'))} + {start})"
    texts = (
        f"{x}[..., {places} % ({size})]",
        f"{x}[..., xp.minimum({places} - {start}, {size} - 1)]",
        f"xp.where({places} >= {far + 2}, {x}, 0)",
        f"{x} + xp.astype({places} // 3 % 5, xp.{x.dtype})",
        f"at({x})[..., {places} // 2 % ({size})].add({x})",
    )
    w.let(w.choose(texts), x.shape, x.dtype)


def run_time_size(w: Writer) -> None:
    x = w.pick(FLOAT, least=1)
    count = w.argument((), dtypes.int64, "bound", w.number(x.shape[0]))
    part = w.choose(("{0}[:{1}]", "{0}[{1}:]")).format(x, count)
    texts = (
        f"{x} - xp.sum(xp.cos({part}), axis=0)",
        f"at({x})[:{count}].set(xp.nn.softmax({x}[:{count}], 0))",
        f"at({x})[{count}:].add(xp.cumulative_sum({x}[{count}:], axis=0))",
        f"{x} + xp.einsum('a...,a...->...', {part}, xp.cos({part}))",
    )
    w.let(w.choose(texts), x.shape, x.dtype)
