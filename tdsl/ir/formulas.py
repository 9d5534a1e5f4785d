"""Shorthand for the passes that write formulas out of primitives."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir import dtypes
from tdsl.ir import primitives as prims
from tdsl.ir.graph import Node
from tdsl.ir.sizes import Shape

Operand = Node | float


def op(name: str, *operands: Operand) -> Node:
    """An elementwise operation in which a number or a 0-d node stands for itself everywhere."""
    nodes = [x for x in operands if isinstance(x, Node)]
    shape = max((node.shape for node in nodes), key=len)
    return prims.elementwise(
        name,
        *(
            prims.broadcast(x, shape) if isinstance(x, Node) else prims.const(x, shape, nodes[-1].dtype)
            for x in operands
        ),
    )


def zeros_like(x: Node) -> Node:
    return prims.const(0, x.shape, x.dtype)


def spread(x: Node, axes: Sequence[int], shape: Shape) -> Node:
    """`x` with its own axes at the places `axes` of `shape`, and repeated along the others."""
    ordered = prims.permute(x, sorted(range(x.ndim), key=axes.__getitem__))
    own = dict(zip(axes, x.shape))
    return prims.broadcast(prims.reshape(ordered, [own.get(axis, 1) for axis in range(len(shape))]), shape)


def unreduce(x: Node, axes: Sequence[int], shape: Shape) -> Node:
    """The result of a reduction of `shape` over `axes`, repeated along them."""
    return spread(x, other_axes(len(shape), axes), shape)


def other_axes(ndim: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def unpermute(x: Node, order: Sequence[int]) -> Node:
    """Moves axis i of `x` to the place `order[i]`."""
    return prims.permute(x, sorted(range(x.ndim), key=order.__getitem__))


def transposed(x: Node, batch: int, leading: int) -> Node:
    """Exchanges the `leading` axes after the batch with the rest."""
    return prims.permute(x, [*range(batch), *range(batch + leading, x.ndim), *range(batch, batch + leading)])


def positions(shape: Shape, axis: int) -> Node:
    """Each element's index along `axis`."""
    return spread(prims.iota(shape[axis]), [axis], shape)


def ordinals(shape: Shape, axes: Sequence[int]) -> Node:
    """Each element's row-major position among those that differ from it only along `axes`."""
    if not axes:
        return prims.const(0, shape, dtypes.int64)
    total = positions(shape, axes[0])
    for axis in axes[1:]:
        total = op("add", op("mul", total, prims.size_value(shape[axis])), positions(shape, axis))
    return total


def flip(x: Node, axis: int) -> Node:
    return prims.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def shift(x: Node, axis: int, by: int, fill: float) -> Node:
    """out[i] = x[i - by] along `axis`, and `fill` where there is none."""
    return prims.pad_axis(x, axis, by, x.shape[axis], fill=fill)


def constant_of(x: Node) -> float | None:
    """The number that `x` holds everywhere, if that is plain to see."""
    while x.op in ("reshape", "permute", "broadcast", "slice"):
        (x,) = x.args
    return x["value"] if x.op == "const" else None
