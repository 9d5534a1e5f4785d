"""Follows the rows of a product through the operations that keep them apart, or sum over them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tdsl.ir import Node, Shape, Size, prims, sizes
from tdsl.ir.formulas import counted_axis
from tdsl.ir.shaping import replaced
from tdsl.ir.windows import is_sliding


@dataclass(frozen=True)
class Rows:
    """The neighbouring `axes` of a value that count rows. In a chunk they are one axis."""

    axes: range
    #: For each of the product's own axes of rows: the first that this value has, and how many.
    starts: Shape
    counts: Shape

    def of(self, shape: Shape, count: Size) -> Shape:
        return (*shape[: self.axes.start], count, *shape[self.axes.stop :])

    def within(self, shape: Shape) -> Shape:
        return shape[self.axes.start : self.axes.stop]

    def in_chunk(self, axes: Sequence[int]) -> tuple[int, ...]:
        """These axes, once those of the rows are one."""
        kept = (axis for axis in axes if axis not in self.axes[1:])
        return tuple(axis if axis <= self.axes.start else axis - len(self.axes) + 1 for axis in kept)

    def at(self, first: int) -> Rows:
        return replace(self, axes=range(first, first + len(self.axes)))


class Passage(NamedTuple):
    """The rows of a node, or None if it sums over them, and those of each argument that has any."""

    rows: Rows | None
    operands: Sequence[Rows | None]


def passage(node: Node, position: int, rows: Rows, whole: Shape) -> Passage | None:
    """From the `rows` of one argument; None if the node mixes them. The product has the `whole` of them."""
    x, found = node.args[position], None
    if node.primitive.pointwise or node.op == "barrier":
        return Passage(rows, [rows] * len(node.args))
    if node.op == "gather" and position == 0:
        return _picked(node, rows)
    if node.op == "contract" and not node["batch"] and not prims.is_transient(node):
        return _multiplied(node, position, rows)
    if node.op == "reshape":
        found = _reshaped(rows, x.shape, node.shape)
    elif node.op == "permute":
        moved = rows.at(node["order"].index(rows.axes.start))
        found = moved if moved.within(node["order"]) == tuple(rows.axes) else None
    elif node.op == "broadcast":
        found = rows if rows.within(x.shape) == rows.within(node.shape) else None
    elif node.op in ("slice", "pad", "cumulate") and not is_sliding(node):
        found = _cut(node, rows, whole) if node["axis"] in rows.axes else rows
    elif node.op == "reduce" and set(node["axes"]).isdisjoint(rows.axes):
        found = rows.at(rows.axes.start - sum(axis < rows.axes.start for axis in node["axes"]))
    elif node.op == "reduce" and set(rows.axes) <= set(node["axes"]):
        return Passage(None, [rows]) if node["kind"] == "sum" and node.dtype.is_float else None
    return Passage(found, [rows]) if found else None


def _reshaped(rows: Rows, old: Shape, new: Shape) -> Rows | None:
    cuts = [sizes.product(new[:n]) for n in range(len(new) + 1)]
    before, through = sizes.product(old[: rows.axes.start]), sizes.product(old[: rows.axes.stop])
    if before not in cuts or through not in cuts or before == through:
        return None
    first, end = len(cuts) - 1 - cuts[::-1].index(before), cuts.index(through)
    # Axes of 1 stay with the rows, if that makes them the product's own again.
    starts = (n for n in range(first, -1, -1) if cuts[n] == before)
    own = next((n for n in starts if new[n : n + len(rows.counts)] == rows.counts), None)
    return replace(rows, axes=range(first, end) if own is None else range(own, own + len(rows.counts)))


def _cut(node: Node, rows: Rows, whole: Shape) -> Rows | None:
    """A slice of the rows, as for logits without their last token, or the pad that is its gradient."""
    if node.op == "cumulate" or node["step"] != 1 or rows.within(node.args[0].shape) != rows.counts:
        return None
    place, count = rows.axes.index(node["axis"]), node.shape[node["axis"]]
    start = rows.starts[place] + (node["start"] if node.op == "slice" else -node["start"])
    if node.op == "pad" and (start, count) != (0, whole[place]):
        return None
    return replace(
        rows, starts=replaced(rows.starts, place, start), counts=replaced(rows.counts, place, count)
    )


def _picked(node: Node, rows: Rows) -> Passage | None:
    """A gather in which each row picks among its own elements."""
    x, *indices = node.args
    by_axis = dict(zip(node["axes"], indices))
    long = [axis for axis in rows.axes if x.shape[axis] != 1]
    along = [counted_axis(by_axis[axis]) if axis in by_axis else None for axis in long]
    if not along or along[0] is None or not set(rows.axes) <= by_axis.keys():
        return None
    own = rows.at(along[0] - rows.axes.index(long[0]))
    if own.axes.start < 0 or along != [own.axes[rows.axes.index(axis)] for axis in long]:
        return None
    fits = own.axes.stop <= indices[0].ndim and own.within(node.shape) == rows.within(x.shape)
    return Passage(own, [rows, *[own] * len(indices)]) if fits else None


def _multiplied(node: Node, position: int, rows: Rows) -> Passage | None:
    inner, free, first = node["inner"], node.args[0].ndim - node["inner"], rows.axes.start
    if position == 0 and rows.axes.stop <= free:
        return Passage(rows, [rows, None])
    if position == 1 and first >= inner:
        return Passage(rows.at(first - inner + free), [None, rows])
    left = rows.at(first + free * position)
    summed = left.axes.start >= free and left.axes.stop <= free + inner
    return Passage(None, [left, left.at(left.axes.start - free)]) if summed and node.dtype.is_float else None
