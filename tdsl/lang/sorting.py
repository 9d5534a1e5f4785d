"""Sorting, what is found by sorting, and counting values."""

from __future__ import annotations

import math
from typing import Any

from tdsl.ir import Node, Size, dtypes, prims, sizes, sorting
from tdsl.ir.errors import ShapeError
from tdsl.ir.formulas import other_axes
from tdsl.lang import elementwise as ew
from tdsl.lang import operands, reductions
from tdsl.lang.dims import wrap
from tdsl.lang.manipulation import moveaxis
from tdsl.lang.operands import as_float, as_node, as_tensor, in_dtype, to_axes, to_axis
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import need, operation

__all__ = ["argsort", "bincount", "isin", "median", "sort", "top_k"]

#: Up to this many, `isin` compares an element with each of a set.
_SMALL_SET = 32


def first_in_order(x: Tensor, count: Size, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    """The first `count` along `axis` and their indices, in a stable order in which NaN is greatest."""
    rows = moveaxis(x, axis, -1).node
    if not sizes.at_most(sorting.LONGEST, rows.shape[-1]):
        need(rows.shape[-1], "<=", sorting.LONGEST, "a symbolic axis is sorted up to 2**31 - 1 elements")
    places = sorting.argsort(rows, count, descending)
    return moveaxis(Tensor(sorting.taken(rows, places)), -1, axis), moveaxis(Tensor(places), -1, axis)


def _sorted(x: Any, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    x = as_tensor(x)
    operands.need_arithmetic(x.dtype, "a sort")
    axis = to_axis(axis, x.ndim)
    if descending and x.dtype.is_float:  # NaN stays last
        values, indices = _sorted(-x, axis, False)
        return -values, indices
    return first_in_order(x, x.node.shape[axis], axis, bool(descending))


@operation
def sort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The values in order along `axis`. It is always stable, and NaN comes last in either direction."""
    return _sorted(x, axis, descending)[0]


@operation
def argsort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that `sort` takes its values from."""
    return _sorted(x, axis, descending)[1]


@operation
def top_k(x: Any, k: Any, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` greatest values along `axis`, greatest first, and their indices. Ties go to the lower index."""
    x = as_tensor(x)
    operands.need_arithmetic(x.dtype, "top_k")
    axis, count = to_axis(axis, x.ndim), operands.to_length(k, "k")
    need(count, "<=", x.node.shape[axis], f"top_k cannot take {count} from axis {axis} of {x.node.type}")
    return first_in_order(x, count, axis, descending=True)


def element(rows: Tensor, place: Any) -> Tensor:
    """Each row's element at one place, or at its own. One out of range reads 0."""
    places = prims.broadcast(as_node(place), rows.node.shape[:-1])
    return Tensor(sorting.taken(rows.node, prims.reshape(places, (*places.shape, 1))))[..., 0]


@operation
def median(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The middle value over `axis`, or the mean of the middle two; NaN if there is one, or no element."""
    node = as_float(x).node
    axes = to_axes(axis, node.ndim)
    kept, count = other_axes(node.ndim, axes), sizes.product(node.shape[a] for a in axes)
    rows = prims.reshape(prims.permute(node, [*kept, *axes]), [*(node.shape[a] for a in kept), count])
    half, _ = first_in_order(Tensor(rows), sizes.minimum(count // 2 + 1, count), -1, descending=True)
    first, upper, lower = (element(half, wrap(place)) for place in (0, (count - 1) // 2, count // 2))
    middle = ew.where(ew.equal(wrap(count % 2), 1), lower, (lower + upper) / 2)
    middle = ew.where(ew.equal(wrap(count), 0), math.nan, ew.where(ew.isnan(first), first, middle))
    shape = [1 if a in axes else size for a, size in enumerate(node.shape)]
    return Tensor(prims.reshape(middle.node, shape)) if keepdims else middle


@operation
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """For each element of `x1`, whether it equals any of `x2`; with `invert`, whether it equals none."""
    x1, x2 = operands.operand(x1), operands.operand(x2)
    if operands.is_weak(x2):
        found = ew.equal(x1, x2)
    elif operands.is_weak(x1):
        found = reductions.any(ew.equal(x1, x2))
    elif sizes.at_most(x2.node.size, _SMALL_SET):
        found = reductions.any(x1[..., None] == _flat(x2.node), -1)
    else:
        values, members = operands.promote(x1, x2)
        table = sort(_flat(members))
        place = reductions.searchsorted(table, Tensor(values))
        nearest = Tensor(prims.gather(table.node, [0], [place.node]))
        found = (nearest == Tensor(values)) & (place < table.size)
    return ~found if invert else found


def _flat(x: Node) -> Tensor:
    return Tensor(prims.reshape(x, [x.size]))


@operation
def bincount(x: Any, weights: Any = None, *, length: Any) -> Tensor:
    """How often each of 0 … `length` - 1 is in the 1-d `x`; or the sum of the `weights` at its places."""
    node, (size,) = operands.need_kind(as_node(x), ["int", "bool"], "bincount"), operands.to_shape([length])
    terms = prims.const(1, node.shape, dtypes.int64) if weights is None else as_node(weights)
    if node.ndim != 1 or terms.ndim != 1:
        wrong = node if node.ndim != 1 else terms
        raise ShapeError._here(f"bincount takes 1-d tensors, not {operands.describe(wrong)}")
    operands.same_size(node.size, terms.size, "bincount needs a weight for each element", [node, terms])
    operands.need_arithmetic(terms.dtype, "bincount")
    terms = prims.convert(terms, dtypes.int64) if terms.dtype is dtypes.bool else terms
    places = in_dtype(Tensor(node), dtypes.int64)
    ew.require(
        (places >= 0) & (places < wrap(size)), f"an index is out of range for bincount's length {size}"
    )
    zeros, terms = prims.const(0, (size,), terms.dtype), prims.reshape(terms, node.shape)
    return Tensor(prims.scatter(zeros, terms, [0], [places.node], "add", unique=False))
