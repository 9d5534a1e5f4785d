"""Stores what a convolution reads with its channels last, so that its windows are loaded in whole vectors.

The copy is an anchor like any other, so between two layers it is what the first one's kernel stores.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tdsl.ir import Graph, Hints, Node, Size, control, prims, sizes
from tdsl.ir.formulas import axis_before, other_axes, unpermute

_VECTOR = 8


class _Trail(NamedTuple):
    """How an axis of an operand comes from one of a value that is no view."""

    views: list[Node]  # from the operand back
    source: Node
    axis: int


def _views(x: Node) -> list[Node]:
    found = []
    while x.primitive.view:
        found.append(x)
        x = x.args[0]
    return found


def _has_windows(x: Node) -> bool:
    return any(view.params.get("skew", 0) != 0 for view in _views(x))


def _step_back(view: Node, axis: int) -> int | None:
    """The axis of a view's argument that `axis` runs along, one element at a time."""
    if view.op == "broadcast":
        return axis if view.args[0].shape[axis] != 1 else None
    if view.op in ("slice", "pad"):
        return None if axis == view["axis"] or (view["skew"] != 0 and axis == view.ndim - 1) else axis
    if (found := axis_before(view, axis)) is not None:
        return found
    # One group's channels are a stretch of them all.
    shape, stride = view.args[0].shape, sizes.product(view.shape[axis + 1 :])
    ends = (n for n in range(len(shape)) if sizes.product(shape[n + 1 :]) == stride)
    return next((n for n in ends if sizes.exact_quotient(shape[n], view.shape[axis]) is not None), None)


def _trail(operand: Node, axis: int) -> _Trail | None:
    views, found = _views(operand), axis if operand.shape[axis] != 1 else None
    for view in views:
        found = None if found is None else _step_back(view, found)
    return None if found is None else _Trail(views, views[-1].args[0] if views else operand, found)


def _innermost(operand: Node, axes: Sequence[int]) -> int | None:
    """That of `axes` which is last in memory, among those that no window moves along."""
    trails = {axis: trail for axis in axes if (trail := _trail(operand, axis))}
    return max(trails, key=lambda axis: trails[axis].axis, default=None)


def _fills_vectors(size: Size) -> bool:
    """A symbolic one is taken to, and has a binary of its own for when it does."""
    return not isinstance(size, int) or size % _VECTOR == 0


def _repays(hints: Hints, work: Size) -> bool:
    return hints(work) >= 8 * hints.rates.launch


def lay_out_windows(graph: Graph, hints: Hints) -> Graph:
    copies: dict[tuple[Node, int], Node] = {}

    def along(operand: Node, axis: int | None) -> Node:
        """The operand, read from memory in which `axis` is the innermost."""
        if axis is None or (trail := _trail(operand, axis)) is None:
            return operand
        views, source, last = trail
        if sizes.product(source.shape[last + 1 :]) == 1 or not _fills_vectors(operand.shape[axis]):
            return operand
        if (source, last) not in copies:
            order = [*other_axes(source.ndim, [last]), last]
            copies[source, last] = unpermute(control.stored(prims.permute(source, order)), order)
        x = copies[source, last]
        for view in reversed(views):
            x = view.on(x)
        return x

    def lay_out(old: Node, node: Node) -> Node:
        if node.op != "contract" or node.dtype.itemsize != 4 or not node.dtype.is_float:
            return node
        (a, b), batch, rows = node.args, node["batch"], node.args[0].ndim - node["inner"]
        channels = _innermost(b, range(batch, b.ndim)) if _has_windows(b) else None
        if channels is None or not _fills_vectors(b.shape[channels]):
            return node
        if not hints.ask(_repays, node.size * sizes.product(a.shape[rows:])):
            return node
        is_summed = channels < batch + node["inner"]
        ours = rows + channels - batch if is_summed else _innermost(a, range(batch, rows))
        return node.on(along(a, ours), along(b, channels))

    windowed = hints.rates.tensor_cores and any(node.params.get("skew", 0) != 0 for node in graph.nodes)
    return graph.rewrite(lay_out) if windowed else graph
