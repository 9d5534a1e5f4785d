"""Shapes, and the indices and row-major offsets of their elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tdsl.ir.sizes import Shape, Size, atoms, floordiv, memoised, mod, product, substitute, total


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """A shape or an index with `new` in place of the item at `axis`."""
    return (*items[:axis], *new, *items[axis + 1 :])


def squeezed(shape: Sequence[Size], items: Iterable[Any] | None = None) -> list[Any]:
    """`shape`, or one of `items` for each of its axes, without the unit axes."""
    return [item for size, item in zip(shape, shape if items is None else items) if size != 1]


def unsqueezed(shape: Sequence[Size], items: Iterable[Any], unit: Any) -> tuple[Any, ...]:
    """Undoes `squeezed`, with `unit` for each unit axis."""
    rest = iter(items)
    return tuple(unit if size == 1 else next(rest) for size in shape)


def strides(shape: Sequence[Size]) -> Shape:
    """The row-major strides of `shape`, in elements."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


@memoised
def flatten(index: Shape, shape: Shape) -> Size:
    """The row-major offset of `index`, with (i // n)*n + i % n joined again."""
    offset = total(i * stride for i, stride in zip(index, strides(shape)))
    while True:
        for atom in atoms(offset):
            if atom.kind == "mod":
                a, b = atom.operands
                joined = substitute(offset, {atom: a - b * (a // b)})
                if _divisions(joined) < _divisions(offset):
                    offset = joined
                    break
        else:
            return offset


def _divisions(size: Size) -> int:
    return sum(1 + sum(map(_divisions, atom.operands)) for atom in atoms(size) if atom.kind != "symbol")


@memoised
def unflatten(offset: Size, shape: Shape) -> Shape:
    """The index at a row-major `offset`, which must lie inside `shape`."""
    index = []
    leading = True
    for size, stride in zip(shape, strides(shape)):
        quotient = floordiv(offset, stride)  # not //, which for plain numbers refuses an empty shape
        index.append(0 if size == 1 else quotient if leading else mod(quotient, size))
        leading = leading and size == 1
    return tuple(index)
