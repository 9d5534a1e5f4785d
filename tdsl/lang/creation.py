"""Functions that make tensors, and those that describe dtypes.

`device=` says where a call outside any trace runs. Inside one, everything is on the arguments' device.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tdsl.ir import DType, dtypes, prims, sizes
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.lang import elementwise as ew
from tdsl.lang import operands, pytree
from tdsl.lang.dims import Dim, wrap
from tdsl.lang.manipulation import broadcast_arrays, stack
from tdsl.lang.operands import as_node, as_tensor, to_dtype, to_length, to_shape, to_size
from tdsl.lang.slices import Places
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import MAX_ELEMENTS, constants, named, need, operation

__all__ = [
    "arange", "asarray", "empty", "empty_like", "eye", "finfo", "from_dlpack", "full", "full_like", "iinfo",
    "linspace", "meshgrid", "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def _cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` in `dtype`, if one is given. Making a tensor is not one of the places that round."""
    if dtype is None:
        return as_tensor(x)
    dtype = to_dtype(dtype)
    return operands.in_dtype(x, dtype) if dtype.is_float else ew.astype(x, dtype)


@constants(r"obj\[.*")
@operation
def asarray(obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor from a number, a size, a real tensor or array, or nested lists of these."""
    if isinstance(obj, list | tuple | range):
        leaves = pytree.tree_leaves(list(obj))
        if not all(isinstance(leaf, operands.Number | np.number | np.bool_) for leaf in leaves):
            return stack([asarray(item, dtype) for item in obj])
        kind = operands.common_dtype([operands.operand(leaf) for leaf in leaves] or [0.0])
        try:
            kind = kind if dtype is None else to_dtype(dtype)
            array = dtypes.cast(np.array(obj, float if kind.is_float8 else kind.numpy), kind)
        except (ValueError, OverflowError, TypeError) as error:
            raise ShapeError._here(f"these lists do not make a tensor: {error}") from None
        return operands.capture(array, constant=True)
    value = operands.operand(obj)
    if not isinstance(value, Tensor):
        return full((), value, dtype)
    if value.weak or dtype is None or to_dtype(dtype) is value.dtype:
        return _cast(value, dtype)
    return ew.astype(value, dtype)


@operation
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor from a torch tensor or a NumPy array."""
    return asarray(x)


@operation
def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """`fill_value` everywhere."""
    value = operands.operand(fill_value)
    if isinstance(value, Tensor):
        return Tensor(operands.stretch(_cast(value, dtype).node, to_shape(shape), "full"))
    dtype = operands.common_dtype([value]) if dtype is None else to_dtype(dtype)
    return Tensor(operands.converted(value, dtype, to_shape(shape)))


def _filled(name: str, value: float) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def new(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
        return full(shape, value, dtype)

    def like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Tensor:
        return full_like(x, value, dtype)

    doc = f"A tensor of {value:g}s."
    return named(name, new, doc), named(f"{name}_like", like, doc)


zeros, zeros_like = _filled("zeros", 0.0)
ones, ones_like = _filled("ones", 1.0)
empty, empty_like = _filled("empty", 0.0)


@operation
def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """`fill_value` in the shape and, by default, the dtype of `x`."""
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


@constants("start|stop|step")
@operation
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """The numbers from `start` up to `stop`, `step` apart; from 0 up to `start` if there is no `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(step, int | float) and step == 0:
        raise ShapeError._here("arange's step cannot be 0")
    bounds = (start, stop, step)
    fractional = any(isinstance(x, float) and not x.is_integer() for x in bounds)
    if any(isinstance(x, Tensor) or (fractional and isinstance(x, Dim)) for x in bounds):
        raise ShapeError._here(
            "the length of this arange is not known when it is traced",
            "Count in whole numbers and sizes, then scale: start + step * tdsl.arange(n).",
        )
    if any(isinstance(x, float) for x in bounds):
        dtype = dtype or dtypes.float32
        if not fractional and all(isinstance(x, Dim) or abs(x) < 2**62 for x in bounds):
            start, stop, step = (int(x) if isinstance(x, float) else x for x in bounds)
            return arange(start, stop, step, dtype)
        if not all(map(math.isfinite, bounds)):
            raise ShapeError._here(f"arange takes finite numbers, not {bounds}")
        steps = Tensor(prims.iota(*to_shape(max(math.ceil((stop - start) / step), 0))))
        return _cast(_cast(steps, dtypes.float64) * step + start, dtype)
    first, end, stride = (to_size(x, "an argument of arange") for x in bounds)
    backwards = isinstance(stride, int) and stride < 0
    gap, pace = (first - end, -stride) if backwards else (end - first, stride)
    need(1, "<=", pace, f"arange's symbolic step {stride} must be positive")
    pace = operands.capped(pace, sizes.maximum(gap, 1)) if isinstance(gap, sizes.Sym) else pace
    (count,) = operands.addressable([sizes.maximum(sizes.ceildiv(gap, pace), 0)])
    stride = 1 if count in (0, 1) else -pace if backwards else pace
    for number in (first, first + (count - 1) * stride if count != 0 else first):
        if isinstance(number, int) and not operands.holds(dtypes.int64, number):
            raise DTypeError._here(f"arange reaches {number}, which does not fit in int64")
    return _cast(Places(first, count, stride).places(), dtype)


@operation
def linspace(
    start: Any, stop: Any, /, num: Any, dtype: Any = None, *, device: Any = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`."""
    (count,) = operands.addressable([to_length(num, "num")])
    index = Tensor(prims.iota(count))
    gaps = wrap(sizes.maximum(count - 1 if endpoint else count, 1))
    start, stop = (Tensor(operands.converted(operands.operand(x), dtypes.float64)) for x in (start, stop))
    values = start + _cast(index, dtypes.float64) * (ew.subtract(stop, start) / gaps)
    return _cast(ew.where(index == gaps, stop, values), dtype or dtypes.float32)


def _diagonal(k: Any, shape: sizes.Shape) -> Any:
    """The number of a diagonal, drawn in so far that adding it to a position cannot wrap."""
    k = operands.operand(wrap(to_size(k, "a diagonal")) if isinstance(k, Dim) else k)
    if isinstance(k, Tensor) and not k.weak and k.dtype is dtypes.int64:
        return ew.clip(k, -MAX_ELEMENTS, MAX_ELEMENTS)
    return wrap(operands.capped(k, shape[-2] + shape[-1])) if isinstance(k, int) else k


@operation
def eye(n_rows: Any, n_cols: Any = None, /, k: Any = 0, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Ones on the `k`-th diagonal, zeros elsewhere."""
    shape = to_shape((n_rows, n_rows if n_cols is None else n_cols))
    offsets = operands.counting(shape, 1) - operands.counting(shape, 0)
    return _cast(offsets == _diagonal(k, shape), dtype or dtypes.float32)


def _triangle(x: Any, k: Any, lower: bool) -> Tensor:
    node = operands.need_rank(as_node(x), 2, "tril" if lower else "triu")
    row, column = (operands.counting(node.shape[-2:], axis) for axis in (0, 1))
    row = row if isinstance(k, int) and k == 0 else row + _diagonal(k, node.shape)
    return ew.where(column <= row if lower else column >= row, Tensor(node), False)


@operation
def tril(x: Any, /, k: Any = 0) -> Tensor:
    """`x` with zeros above the `k`-th diagonal of its last two axes."""
    return _triangle(x, k, lower=True)


@operation
def triu(x: Any, /, k: Any = 0) -> Tensor:
    """`x` with zeros below the `k`-th diagonal of its last two axes."""
    return _triangle(x, k, lower=False)


@operation
def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Tensor]:
    """The coordinates of a grid. With "xy" the first two axes are swapped; with "ij" they are not."""
    if indexing not in ("xy", "ij"):
        raise TraceError._here(f'meshgrid\'s indexing is "xy" or "ij", not {indexing!r}')
    count = len(arrays)
    axes = [1, 0, *range(2, count)] if indexing == "xy" and count > 1 else list(range(count))
    lines = [as_tensor(x) for x in arrays]
    return broadcast_arrays(*(x.reshape(x.size, *[1] * (count - 1 - axis)) for x, axis in zip(lines, axes)))


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(thing: Any, kind: str, what: str) -> DType:
    dtype = to_dtype(thing if isinstance(thing, type) else getattr(thing, "dtype", thing))
    if dtype.kind != kind:
        raise DTypeError._here(f"{what} describes {kind} dtypes, not {dtype}")
    return dtype


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, or of a tensor's."""
    dtype = _dtype_of(type, "float", "finfo")
    info = ml_dtypes.finfo(dtype.numpy)
    eps, high, low, normal = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, high, low, normal, dtype)


def iinfo(type: Any, /) -> IntInfo:
    """The limits of an integer dtype, or of a tensor's."""
    dtype = _dtype_of(type, "int", "iinfo")
    info = np.iinfo(dtype.numpy)
    return IntInfo(info.bits, int(info.max), int(info.min), dtype)
