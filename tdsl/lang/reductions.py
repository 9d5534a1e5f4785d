"""Reductions, running totals and searches along axes."""

from __future__ import annotations

import builtins
import math
from typing import Any

from tdsl.ir import Node, control, dtypes, prims, shaping, sizes
from tdsl.ir.errors import ShapeError
from tdsl.lang import elementwise as ew
from tdsl.lang import operands
from tdsl.lang.dims import wrap
from tdsl.lang.manipulation import concat
from tdsl.lang.operands import as_float, as_node, as_tensor, in_dtype, to_axes, to_axis
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import need, operation

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumsum", "cumulative_prod", "cumulative_sum", "diff",
    "logsumexp", "max", "mean", "min", "prod", "searchsorted", "std", "sum", "var",
]  # fmt: skip

_INT32_MAX = 2**31 - 1


def reduce(kind: str, x: Node, axis: Any, keepdims: bool) -> Tensor:
    operands.need_arithmetic(x.dtype, kind)
    axes = to_axes(axis, x.ndim)
    result = prims.reduce(kind, x, axes)
    if keepdims:
        result = prims.reshape(result, [1 if a in axes else size for a, size in enumerate(x.shape)])
    return Tensor(result)


def _summand(x: Any, dtype: Any) -> Node:
    """Integers and bools are summed as int64 unless told otherwise."""
    node = as_node(x)
    if dtype is None:
        operands.need_arithmetic(node.dtype, "a sum or product")
        return node if node.dtype.is_float else prims.convert(node, dtypes.int64)
    dtype = operands.to_dtype(dtype)
    cast = node if node.dtype is dtype else ew.astype(Tensor(node), dtype).node
    return operands.need_kind(cast, ["int", "float"], "a sum or product with dtype=")


def _count(x: Tensor, axis: Any) -> Any:
    return wrap(sizes.product(x.node.shape[a] for a in to_axes(axis, x.ndim)))


def _nonempty(x: Any, axis: Any, what: str) -> Node:
    node = as_node(x)
    for a in to_axes(axis, node.ndim):
        need(1, "<=", node.shape[a], f"{what} of no elements has no value: axis {a} of {node.type} is empty")
    return node


@operation
def sum(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum over `axis`: one axis, several, or None for all."""
    return reduce("sum", _summand(x, dtype), axis, keepdims)


@operation
def prod(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product over `axis`."""
    return reduce("prod", _summand(x, dtype), axis, keepdims)


@operation
def max(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The greatest value over `axis`, or NaN if there is one."""
    return reduce("max", _nonempty(x, axis, "max"), axis, keepdims)


@operation
def min(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The least value over `axis`, or NaN if there is one."""
    return reduce("min", _nonempty(x, axis, "min"), axis, keepdims)


@operation
def any(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis` is not zero."""
    return reduce("max", ew.truth(x).node, axis, keepdims)


@operation
def all(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element over `axis` is zero."""
    return reduce("min", ew.truth(x).node, axis, keepdims)


@operation
def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """How many elements over `axis` are not zero."""
    return sum(ew.truth(x), axis, keepdims=keepdims)


@operation
def mean(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis`; NaN for no elements."""
    x = as_float(x)
    return sum(x, axis, keepdims=keepdims) / _count(x, axis)


@operation
def var(
    x: Any, /, axis: Any = None, *, correction: Any = 0, keepdims: bool = False, ddof: Any = None
) -> Tensor:
    """The variance over `axis`, dividing by the count less `correction` (NumPy's `ddof`)."""
    x = as_float(x)
    centred = x - mean(x, axis, keepdims=True)
    count = _count(x, axis) - (correction if ddof is None else ddof)
    count = builtins.max(count, 0) if isinstance(count, int | float) else ew.maximum(count, 0)
    return sum(centred * centred, axis, keepdims=keepdims) / count


@operation
def std(
    x: Any, /, axis: Any = None, *, correction: Any = 0, keepdims: bool = False, ddof: Any = None
) -> Tensor:
    """The square root of `var`. Where that is 0, so is the gradient."""
    variance = var(x, axis, correction=correction, keepdims=keepdims, ddof=ddof)
    return ew.where(variance == 0, 0, ew.sqrt(variance))


def peak(x: Tensor, axis: Any) -> Tensor:
    """The maximum that exponentials are taken against, with its axes kept. It cancels, so has no gradient."""
    return Tensor(control.stop_gradient(reduce("max", x.node, axis, keepdims=True).node))


@operation
def logsumexp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, without overflow."""
    x = as_float(x)
    top = peak(x, axis)
    total = sum(ew.exp(x - top), axis, keepdims=keepdims)
    top = top.reshape(total.shape)
    return ew.where(ew.isinf(top), top, ew.log(total) + top)


def _first(found: Tensor, axis: int, keepdims: bool) -> Tensor:
    """The index of the first True along `axis`, which has one."""
    length = found.node.shape[axis]
    index = operands.counting(found.node.shape, axis)
    if not sizes.at_most(_INT32_MAX, length):
        need(length, "<=", _INT32_MAX, "a search along a symbolic axis takes at most 2**31 - 1 elements")
        index = in_dtype(index, dtypes.int32)
    first = reduce("min", ew.where(found, index, wrap(length - 1)).node, axis, keepdims)
    return in_dtype(first, dtypes.int64)


def _locate(kind: str, x: Any, axis: Any, keepdims: bool) -> Tensor:
    x = Tensor(_nonempty(x, axis, f"arg{kind}"))
    if axis is None:
        return _locate(kind, x.reshape(x.size), 0, False).reshape((1,) * x.ndim if keepdims else ())
    axis = to_axis(axis, x.ndim)
    found = x == reduce(kind, x.node, axis, keepdims=True)
    return _first(found | ew.isnan(x) if x.dtype.is_float else found, axis, keepdims)


@operation
def argmax(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first greatest value, or first NaN; into the flattened tensor if `axis` is None."""
    return _locate("max", x, axis, keepdims)


@operation
def argmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first least value, or first NaN; into the flattened tensor if `axis` is None."""
    return _locate("min", x, axis, keepdims)


def _running(kind: str, x: Any, axis: Any, dtype: Any, include_initial: bool) -> Tensor:
    node = _summand(x, dtype)
    if axis is None:
        if node.ndim > 1:
            raise ShapeError._here(f"cumulative_{kind} needs axis= for {node.type}")
        node, axis = prims.reshape(node, (node.size,)), 0
    axis = to_axis(axis, node.ndim)
    result = prims.cumulate(kind, node, axis)
    if include_initial:
        initial = prims.identity_of(kind, node.dtype)
        result = prims.pad_axis(result, axis, 1, node.shape[axis] + 1, fill=initial)
    return Tensor(result)


@operation
def cumulative_sum(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sum along `axis`, after a 0 if `include_initial`."""
    return _running("sum", x, axis, dtype, include_initial)


@operation
def cumulative_prod(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running product along `axis`, after a 1 if `include_initial`."""
    return _running("prod", x, axis, dtype, include_initial)


@operation
def cumsum(x: Any, /, axis: Any = None, dtype: Any = None) -> Tensor:
    """The running sum along `axis`; of the flattened tensor if that is None."""
    return _running("sum", as_tensor(x).reshape(-1) if axis is None else x, axis, dtype, False)


@operation
def diff(x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Tensor:
    """The `n`-th differences of neighbours along `axis`."""
    x = as_tensor(x)
    axis = to_axis(axis, x.ndim)
    count = operands.to_int(operands.to_length(n, "n"), "n")
    if not count:
        return x
    edge = shaping.replaced(x.node.shape, axis, 1)
    parts = operands.promote(*(part for part in (prepend, x, append) if part is not None))
    x = concat([Tensor(part if part.ndim else prims.broadcast(part, edge)) for part in parts], axis=axis)
    before = (slice(None),) * axis
    for _ in range(count):
        size = sizes.maximum(x.node.shape[axis] - 1, 0)
        later, earlier = Tensor(prims.slice_axis(x.node, axis, 1, size)), x[(*before, slice(-1))]
        x = later != earlier if x.dtype is dtypes.bool else later - earlier
    return x


@operation
def searchsorted(x1: Any, x2: Any, /, *, side: str = "left", sorter: Any = None) -> Tensor:
    """Where each of `x2` would go in the ascending `x1`, by bisection."""
    table, values = (Tensor(node) for node in operands.promote(x1, x2))
    if table.ndim != 1 or side not in ("left", "right"):
        raise ShapeError._here(
            f'searchsorted takes a 1-d tensor and "left" or "right", not {table.node.type} and {side!r}'
        )
    values = x2 if operands.is_weak(operands.operand(x2)) else values  # a comparison rounds a number
    table = table if sorter is None else table[sorter]
    length = table.node.shape[0]
    longest = sizes.interval(length)[1]
    if math.isinf(longest):
        need(length, "<=", _INT32_MAX, "searchsorted takes at most 2**31 - 1 elements of a symbolic size")
    count = Tensor(prims.const(0, as_node(values).shape, dtypes.int64))
    for bit in reversed(range((_INT32_MAX if math.isinf(longest) else int(longest)).bit_length())):
        more = count + (1 << bit)
        last = Tensor(prims.gather(table.node, [0], [(more - 1).node]))
        passed = (last < values) | (ew.isnan(values) & ~ew.isnan(last))
        passed = passed if side == "left" else (last <= values) | ew.isnan(values)
        count = ew.where(passed & (more <= wrap(length)), more, count)
    return count
