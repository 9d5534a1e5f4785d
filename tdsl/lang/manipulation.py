"""Functions that move elements about without computing on them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tdsl.ir import Node, Size, dtypes, formulas, prims, sizes
from tdsl.ir.errors import ShapeError, TraceError
from tdsl.ir.shaping import replaced
from tdsl.lang import elementwise as ew
from tdsl.lang import operands
from tdsl.lang.dims import Dim, wrap
from tdsl.lang.operands import as_node, as_tensor, describe, listed, to_axes, to_axis, to_length, to_size
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import need, operation

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "concatenate", "expand_dims", "flip",
    "matrix_transpose", "moveaxis", "pad", "permute_dims", "repeat", "reshape", "roll", "split", "squeeze",
    "stack", "swapaxes", "tile", "transpose", "unstack",
]  # fmt: skip

#: Up to this many parts are joined by selection, which fuses; more get a kernel of their own.
_SELECTED_PARTS = 4


@operation
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order; one size may be -1."""
    node = as_node(x)
    new = [size if (size := to_size(given)) == -1 else to_length(given) for given in listed(shape)]
    problem = f"cannot reshape {node.type} to [{', '.join(map(str, new))}]"
    if new.count(-1) > 1:
        raise ShapeError._here(f"{problem}: only one size may be -1")
    if -1 in new:
        known = sizes.product(size for size in new if size != -1)
        missing = sizes.exact_quotient(node.size, known)
        if missing is None:
            need(1, "<=", known, f"{problem}: -1 could be anything beside a size of 0")
            missing = _cancelled(node.size, known)
        new[new.index(-1)] = missing
    old, wanted = list(node.shape), []
    for size in new:
        old.remove(size) if size in old and size != 0 else wanted.append(size)
    left, right = sizes.product(old), sizes.product(wanted)
    if left != right and node.size != sizes.product(new):
        need(left, "==", right, f"{problem}: they hold {node.size} and {sizes.product(new)} elements")
    return Tensor(prims.reshape(node, new))


def _cancelled(total: Size, known: Size) -> Size:
    """total // known, with the factors that they share taken out first."""
    for atom in sizes.atoms(known):
        top, bottom = sizes.exact_quotient(total, atom), sizes.exact_quotient(known, atom)
        if top is not None and bottom is not None:
            total, known = top, bottom
    return sizes.floordiv(total, known)


@operation
def permute_dims(x: Any, /, axes: Any) -> Tensor:
    """The axes in the order `axes`."""
    node = as_node(x)
    if len(listed(axes)) != node.ndim:
        raise ShapeError._here(
            f"the order {axes} does not name each axis of {node.type}", "tdsl.swapaxes swaps two."
        )
    return Tensor(prims.permute(node, to_axes(axes, node.ndim)))


@operation
def transpose(x: Any, /, axes: Any = None) -> Tensor:
    """The axes in the order `axes`, or reversed."""
    return permute_dims(x, range(as_node(x).ndim)[::-1] if axes is None else axes)


@operation
def swapaxes(x: Any, /, axis1: int, axis2: int) -> Tensor:
    """Two axes exchanged."""
    node = as_node(x)
    a, b = to_axis(axis1, node.ndim), to_axis(axis2, node.ndim)
    return Tensor(prims.permute(node, [{a: b, b: a}.get(axis, axis) for axis in range(node.ndim)]))


@operation
def matrix_transpose(x: Any, /) -> Tensor:
    """The last two axes exchanged."""
    return swapaxes(Tensor(operands.need_rank(as_node(x), 2, "matrix_transpose")), -1, -2)


@operation
def moveaxis(x: Any, source: Any, destination: Any, /) -> Tensor:
    """The axes `source` moved to `destination`, the others in their order."""
    node = as_node(x)
    sources, places = to_axes(source, node.ndim), to_axes(destination, node.ndim)
    if len(sources) != len(places):
        raise ShapeError._here(f"moveaxis needs a destination for each of {source}, not {destination}")
    order = [axis for axis in range(node.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return Tensor(prims.permute(node, order))


@operation
def expand_dims(x: Any, /, axis: Any = 0) -> Tensor:
    """New axes of size 1, at these positions of the result."""
    node = as_node(x)
    ndim = node.ndim + len(listed(axis))
    axes, old = to_axes(axis, ndim), iter(node.shape)
    return Tensor(prims.reshape(node, [1 if a in axes else next(old) for a in range(ndim)]))


@operation
def squeeze(x: Any, /, axis: Any) -> Tensor:
    """Without these axes, whose sizes must be 1."""
    node = as_node(x)
    axes = to_axes([a for a, size in enumerate(node.shape) if size == 1] if axis is None else axis, node.ndim)
    for a in axes:
        need(node.shape[a], "==", 1, f"cannot squeeze axis {a} of {node.type}, whose size is not 1")
    return Tensor(prims.reshape(node, [size for a, size in enumerate(node.shape) if a not in axes]))


@operation
def broadcast_to(x: Any, /, shape: Any) -> Tensor:
    """`x` stretched to `shape`."""
    return Tensor(operands.stretch(as_node(x), operands.to_shape(shape), "broadcast_to"))


@operation
def broadcast_arrays(*arrays: Any) -> list[Tensor]:
    """Each stretched to their common shape."""
    nodes = [as_node(x) for x in arrays]
    shape = operands.broadcast_shapes(nodes, "broadcast_arrays")
    return [Tensor(operands.broadcast(node, shape)) for node in nodes]


@operation
def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    """The shape that tensors of these shapes stretch to."""
    nodes = [prims.const(False, operands.to_shape(shape), dtypes.bool) for shape in shapes]
    return tuple(map(wrap, operands.broadcast_shapes(nodes, "broadcast_shapes")))


@operation
def flip(x: Any, /, axis: Any = None) -> Tensor:
    """Reversed along these axes, or all."""
    node = as_node(x)
    for a in to_axes(axis, node.ndim):
        node = formulas.flip(node, a)
    return Tensor(node)


def _parts(arrays: Any, what: str) -> list[Node]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise ShapeError._here(f"{what} takes a list or tuple of at least one tensor, not {arrays!r}")
    return operands.promote(*arrays)


def _common_shape(parts: Sequence[Node], free: int | None, what: str) -> list[Size]:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        pair = (parts[0], part)
        if part.ndim != len(shape):
            raise ShapeError._here(f"{what} needs tensors of one rank", *map(describe, pair))
        for axis, size in enumerate(part.shape):
            if axis != free:
                shape[axis] = operands.same_size(
                    shape[axis], size, f"{what} needs equal sizes on axis {axis}", pair
                )
    return shape


@operation
def concat(arrays: Any, /, axis: int | None = 0) -> Tensor:
    """The tensors joined along `axis`; flattened first if that is None."""
    parts = _parts(arrays, "concat")
    if axis is None:
        parts, axis = [prims.reshape(part, (part.size,)) for part in parts], 0
    axis = to_axis(axis, parts[0].ndim)
    common = _common_shape(parts, axis, "concat")
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    parts = [prims.reshape(part, replaced(common, axis, part.shape[axis])) for part in parts]
    total = sizes.total(part.shape[axis] for part in parts)
    shape = replaced(common, axis, total)
    operands.addressable(shape)
    if len(parts) > _SELECTED_PARTS:
        return Tensor(prims.concat(parts, axis))
    starts = [*itertools.accumulate((part.shape[axis] for part in parts[:-1]), initial=0)]
    result, *others = (Tensor(prims.pad_axis(part, axis, start, total)) for start, part in zip(starts, parts))
    for start, other in zip(starts[1:], others):
        result = ew.where(operands.counting(shape, axis) < wrap(start), result, other)
    return result


@operation
def concatenate(arrays: Any, /, axis: int | None = 0) -> Tensor:
    """NumPy's name for `concat`."""
    return concat(arrays, axis)


@operation
def stack(arrays: Any, /, axis: int = 0) -> Tensor:
    """The tensors, which have one shape, joined along a new axis."""
    parts = _parts(arrays, "stack")
    axis = to_axis(axis, len(_common_shape(parts, None, "stack")) + 1)
    return concat([expand_dims(Tensor(part), axis) for part in parts], axis)


@operation
def unstack(x: Any, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along `axis`, whose size must be a number."""
    return tuple(moveaxis(x, axis, 0))


@operation
def split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """As in NumPy: that many equal parts, or the parts between these indices."""
    x = as_tensor(x)
    axis = to_axis(axis, x.ndim)
    if isinstance(indices_or_sections, list | tuple | range | np.ndarray):
        bounds = itertools.pairwise([None, *indices_or_sections, None])
        return [x[(*[slice(None)] * axis, slice(start, stop))] for start, stop in bounds]
    count, length = operands.to_int(indices_or_sections, "the number of parts"), x.node.shape[axis]
    problem = f"cannot split axis {axis} of {x.node.type} into {count} equal parts"
    need(1, "<=", count, problem)
    size = length // count
    need(size * count, "==", length, problem)
    return [Tensor(prims.slice_axis(x.node, axis, i * size, size)) for i in range(count)]


def _gathered(x: Node, indices: Mapping[int, Node]) -> Node:
    """`x` at a 1-d index, known to be in range, along each of some axes."""
    shape = tuple(index.size for index in indices.values())
    places = [formulas.spread(index, [n], shape) for n, index in enumerate(indices.values())]
    operands.addressable(tuple(indices[n].size if n in indices else size for n, size in enumerate(x.shape)))
    found = prims.gather(x, [*indices], places)
    return formulas.unpermute(found, [*indices, *formulas.other_axes(x.ndim, [*indices])])


@operation
def roll(x: Any, /, shift: Any, axis: Any = None) -> Tensor:
    """Elements moved `shift` places along `axis`, those that leave coming back at the start."""
    x = as_tensor(x)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = listed(shift), listed(axis)
    if len(shifts) not in (1, len(axes)):
        raise ShapeError._here(f"roll needs one shift, or one for each of the axes {axis}, not {shift}")
    node = x.node
    for amount, a in zip(itertools.cycle(shifts), (to_axis(a, x.ndim) for a in axes)):
        length = node.shape[a]
        if isinstance(amount, int | np.integer) and isinstance(length, int):
            cut = -int(amount) % max(length, 1)
            halves = prims.slice_axis(node, a, cut, length - cut), prims.slice_axis(node, a, 0, cut)
            node = concat([Tensor(half) for half in halves], a).node
        else:
            amount = wrap(to_size(amount, "a shift")) if isinstance(amount, Dim) else amount
            places = Tensor(operands.fit(amount, (), dtypes.int64, "roll"))
            if not (isinstance(amount, int) and abs(amount) <= operands.LARGE):
                places = places % wrap(length)
            node = _gathered(node, {a: ((Tensor(prims.iota(length)) - places) % wrap(length)).node})
    return Tensor(node)


def _repeated(x: Node, axis: int, count: Size, each: bool) -> Node:
    """`count` copies along `axis`, of each element or of the whole."""
    size = x.shape[axis]
    narrow, wide = ((size, 1), (size, count)) if each else ((1, size), (count, size))
    shape = operands.addressable(replaced(x.shape, axis, *wide))
    copies = prims.broadcast(prims.reshape(x, replaced(x.shape, axis, *narrow)), shape)
    return prims.reshape(copies, replaced(x.shape, axis, size * count))


@operation
def tile(x: Any, repetitions: Any, /) -> Tensor:
    """The whole of `x`, repeated this many times along each axis."""
    node, counts = as_node(x), operands.to_shape(repetitions)
    node = prims.reshape(node, (1,) * (len(counts) - node.ndim) + node.shape)
    for axis, count in enumerate(counts, node.ndim - len(counts)):
        node = node if count == 1 else _repeated(node, axis, count, each=False)
    return Tensor(node)


@operation
def repeat(x: Any, repeats: Any, /, axis: int | None = None) -> Tensor:
    """Each element `repeats` times along `axis`: one count, or a list with a count for each."""
    node = as_node(x)
    if axis is None:
        node, axis = prims.reshape(node, (node.size,)), 0
    axis = to_axis(axis, node.ndim)
    if not isinstance(repeats, list | tuple | int | np.integer | Dim):
        raise TraceError._here(
            "repeat with a tensor of counts is not supported yet: the size of its result depends on values",
            "Give one count, or a Python list of them.",
        )
    counts = operands.to_shape(repeats)
    if len(counts) == 1:
        return Tensor(_repeated(node, axis, counts[0], each=True))
    need(
        node.shape[axis], "==", len(counts), f"repeat has {len(counts)} counts for axis {axis} of {node.type}"
    )
    index = np.repeat(np.arange(len(counts)), [operands.to_int(wrap(count), "a count") for count in counts])
    return Tensor(_gathered(node, {axis: operands.capture(index, constant=True).node}))


def _pairs(given: Any, ndim: int, what: str) -> list[Sequence[Any]]:
    """A (before, after) pair for each axis, from any of NumPy's spellings."""
    rows = listed(given.tolist() if isinstance(given, np.ndarray) else given)
    pairs = [listed(row) for row in rows] if any(isinstance(row, list | tuple) for row in rows) else [rows]
    if len(pairs) not in (1, ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ShapeError._here(
            f"{what} is a number, a (before, after) pair, or a pair for each of {ndim} axes, not {given}"
        )
    return [(pair[0], pair[-1]) for pair in itertools.islice(itertools.cycle(pairs), ndim)]


def _source(mode: str, index: Tensor, length: Any) -> Tensor:
    """The element of an axis that padding copies to `index`."""
    if mode == "edge":
        return ew.minimum(ew.maximum(index, 0), length - 1)
    if mode == "wrap":
        return index % length
    period = 2 * length if mode == "symmetric" else 2 * length - 2
    phase = index % period
    return ew.where(phase < length, phase, period - phase - int(mode == "symmetric"))


@operation
def pad(x: Any, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = False) -> Tensor:
    """As in NumPy, with the modes "constant", "edge", "reflect", "symmetric" and "wrap"."""
    node = as_node(x)
    modes = ("constant", "edge", "reflect", "symmetric", "wrap")
    if mode not in modes:
        raise TraceError._here(f"pad has no mode {mode!r}", f"The modes are {', '.join(modes)}.")
    fills = _pairs(constant_values, node.ndim, "constant_values")
    sources: dict[int, Node] = {}
    for axis, widths in enumerate(_pairs(pad_width, node.ndim, "pad_width")):
        before, after = (to_length(width, "a padding width") for width in widths)
        length = node.shape[axis]
        total = before + length + after
        if total == length:
            continue
        operands.addressable(replaced(node.shape, axis, total))
        if mode != "constant":
            need(1, "<=", length, f"{mode} padding has nothing to copy from axis {axis} of {node.type}")
            sources[axis] = _source(mode, Tensor(prims.iota(total)) - wrap(before), wrap(length)).node
            continue
        low, high = (operands.fit(fill, (), node.dtype, "pad") for fill in fills[axis])
        if low.op == high.op == "const" and repr(low["value"]) == repr(high["value"]):
            node = prims.pad_axis(node, axis, before, total, fill=low["value"])
        else:
            padded = Tensor(prims.pad_axis(node, axis, before, total))
            index = operands.counting(padded.node.shape, axis)
            padded = ew.where(index < wrap(before + length), padded, Tensor(high))
            node = ew.where(index < wrap(before), Tensor(low), padded).node
    return Tensor(_gathered(node, sources) if sources else node)
