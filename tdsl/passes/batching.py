"""Computes a value for many sets of arguments at once, along a new first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tdsl.ir import Node, Size, at, prims
from tdsl.ir.formulas import other_axes, positions
from tdsl.ir.rules import Rules

#: A rule takes a node, for each argument its one value or None, and all arguments with the new axis.
batching_rule: Rules[Callable[..., Node] | None] = Rules("batching", lambda one: not one.marker)
batching_rule("input", "const", "iota", "size", "scatter", "attend", "attend_statistic")(None)
batching_rule("scan", "call_torch", "pick", "barrier")(None)


def can_batch(node: Node) -> bool:
    return batching_rule[node.primitive] is not None


def batched(node: Node, args: Sequence[Node], length: Size) -> Node:
    """Each of `args` has the new axis, of this `length`, or else is the same all along it."""
    rule = batching_rule[node.primitive]
    assert rule is not None
    with at(node.location):
        unbatched = [x if x.ndim == old.ndim else None for x, old in zip(args, node.args)]
        return rule(
            node, unbatched, *(prims.broadcast(x, (length, *x.shape)) if x in unbatched else x for x in args)
        )


def move_first(x: Node, place: int) -> Node:
    return prims.permute(x, [*range(1, place + 1), 0, *range(place + 1, x.ndim)])


@batching_rule(trait="along")
@batching_rule("reshape", "permute", "broadcast", "require", trait="pointwise")
def _shifted(node: Node, unbatched: Sequence[Node | None], *args: Node) -> Node:
    params = dict(node.params)
    if "axis" in params:
        params["axis"] += 1
    if "axes" in params:
        params["axes"] = tuple(axis + 1 for axis in params["axes"])
    if "order" in params:
        params["order"] = (0, *(axis + 1 for axis in params["order"]))
    return replace(node, args=args, shape=(args[0].shape[0], *node.shape), params=params)


@batching_rule("gather")
def _gather(node: Node, unbatched: Sequence[Node | None], x: Node, *indices: Node) -> Node:
    if unbatched[0]:
        return prims.gather(unbatched[0], node["axes"], indices)
    axes = [0, *(axis + 1 for axis in node["axes"])]
    return prims.gather(x, axes, [positions(indices[0].shape, 0), *indices])


@batching_rule("contract")
def _contract(node: Node, unbatched: Sequence[Node | None], a: Node, b: Node) -> Node:
    (left, right), batch, inner = unbatched, node["batch"], node["inner"]
    if right:
        place, product = batch, prims.contract(move_first(a, batch), right, batch, inner)
    elif left:
        place, product = left.ndim - inner, prims.contract(left, move_first(b, batch + inner), batch, inner)
    else:
        place, product = 0, prims.contract(a, b, batch + 1, inner)
    return prims.permute(replace(product, dtype=node.dtype), [place, *other_axes(product.ndim, [place])])
