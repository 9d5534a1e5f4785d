"""Shorthand for the passes that write formulas out of primitives."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir import dtypes, sizes
from tdsl.ir import primitives as prims
from tdsl.ir.graph import Node
from tdsl.ir.shaping import squeezed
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
    while x.primitive.view and x.op != "pad":
        (x,) = x.args
    return x["value"] if x.op == "const" else None


def axis_before(view: Node, axis: int) -> int | None:
    """Which axis of its argument a permute or reshape shows at `axis`."""
    if view.op == "permute":
        return int(view["order"][axis])
    place = view.shape[axis], sizes.product(view.shape[axis + 1 :])
    shape = view.args[0].shape
    return next((n for n, size in enumerate(shape) if (size, sizes.product(shape[n + 1 :])) == place), None)


def counted_axis(index: Node) -> int | None:
    """The axis along which `index` holds 0, 1, 2, …, if it plainly holds nothing else."""
    if index.op == "iota":
        return 0 if index.size != 1 else None
    if index.op not in ("reshape", "broadcast") or (axis := counted_axis(x := index.args[0])) is None:
        return None
    if index.op == "broadcast":
        return axis
    if squeezed(index.shape) != squeezed(x.shape):
        return None
    return int(squeezed(index.shape, range(index.ndim))[len(squeezed(x.shape[:axis]))])


def add_by_selection(
    x: Node | None, shape: Shape, updates: Node, axes: Sequence[int], indices: Sequence[Node]
) -> Node | None:
    """A scatter of additions as a mere mask, if each row picks one of its own elements (a label's logit).

    None for `x` stands for zeros of `shape`. With any other, one index does the picking.
    """
    picked = indices[0].shape
    rows = {
        along: axis
        for axis, index in zip(axes, indices)
        if (along := counted_axis(index)) is not None and picked[along] == shape[axis]
    }
    picking = [(axis, index) for axis, index in zip(axes, indices) if axis not in rows.values()]
    if sorted(rows) != squeezed(picked, range(len(picked))) or (x and len(picking) != 1):
        return None

    def placed(y: Node) -> Node:
        y = prims.reshape(y, (*squeezed(picked), *y.shape[len(picked) :]))
        return spread(
            y, [*map(rows.__getitem__, sorted(rows)), *other_axes(len(shape), axes)][: y.ndim], shape
        )

    result = x or placed(updates)
    for axis, index in picking:
        place, term = placed(index), placed(updates) if x else result
        here = op("eq", positions(shape, axis), place)
        result = op("where", here, op("add", x, term), x) if x else op("where", here, term, 0)
    return result
