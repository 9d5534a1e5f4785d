"""Rules for the operators that sort, search, count, or keep a running extreme."""

from __future__ import annotations

import functools
import math
from typing import Any

from tdsl import lang
from tdsl.aten.indexing import counts_of
from tdsl.aten.pointwise import compared_as
from tdsl.aten.rules import Declined, Type, as_type, at_least_1d, rounded, rule
from tdsl.ir import dtypes, formulas, prims, sizes, sorting
from tdsl.lang import operands
from tdsl.lang.dims import wrap
from tdsl.lang.sorting import element, first_in_order
from tdsl.lang.tensor import Tensor


@rule("sort")
def _sort(outs: Any, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
    x = at_least_1d(x)
    return first_in_order(x, x.node.shape[dim], dim, descending)


@rule("topk")
def _topk(outs: Any, x: Tensor, k: Any, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    return first_in_order(at_least_1d(x), operands.to_size(k), dim, largest)


def _rows(x: Tensor, dim: int) -> Tensor:
    return lang.moveaxis(at_least_1d(x), dim, -1)


@rule("kthvalue")
def _kthvalue(outs: Any, x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    return [element(one, k - 1) for one in first_in_order(_rows(x, dim), operands.to_size(k), -1, False)]


def _median(skips_nan: bool, outs: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The lower of the middle two. Unless NaN is skipped, the first NaN."""
    rows = _rows(x, dim)
    length, nans = rows.shape[-1], lang.isnan(rows)
    numbers = lang.sum(~nans, -1)
    place = lang.maximum(numbers - 1, 0) // 2
    index = element(first_in_order(rows, (rows.node.shape[-1] + 1) // 2, -1, False)[1], place)
    if not skips_nan:
        index = lang.where(numbers < length, lang.argmax(nans, -1), index)
    return element(rows, index), index


def _median_of_all(skips_nan: bool, out: Type, x: Tensor) -> Tensor:
    """It is taken as the greatest of its equals, which so share its gradient."""
    if x.node.size == 0:
        return as_type(math.nan if x.dtype.is_float else lang.iinfo(x.dtype).min, *out)
    value, _ = _median(skips_nan, None, lang.reshape(x, x.size), 0)
    equal = (x == value) | (lang.isnan(x) & lang.isnan(value))
    return lang.max(lang.where(equal, x, prims.identity_of("max", x.dtype)))


for _name, _skips in {"median": False, "nanmedian": True}.items():
    rule(f"{_name}.dim")(functools.partial(_median, _skips))
    rule(f"{_name}.default")(functools.partial(_median_of_all, _skips))


@rule("isin.Tensor_Tensor")
def _isin(out: Type, x: Tensor, members: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    dtype = compared_as(x, members)
    return lang.isin(*(rounded(operands.in_dtype(one, dtype)) for one in (x, members)), invert=invert)


@rule("histc")
def _histc(out: Type, x: Tensor, bins: Any = 100, low: Any = 0, high: Any = 0) -> Tensor:
    """Equal ends stand for the least and the greatest element. What lies outside them is not counted."""
    if x.dtype.is_narrow or not all(isinstance(end, int | float) for end in (low, high)):
        raise Declined("torch's devices differ in how they find the bins of 16-bit values or symbolic ends")
    if not -math.inf < low <= high < math.inf:
        raise Declined("torch refuses these ends")
    if x.node.size == 0:
        return as_type(0, *out)
    x = x if x.dtype.is_float else operands.in_dtype(x, dtypes.int64)
    if low == high:
        low, high = lang.min(x), lang.max(x)
        lang.require(lang.isfinite(low) & lang.isfinite(high), "the range of histc's values is not finite")
        low, high = lang.where(low == high, low - 1, low), lang.where(low == high, high + 1, high)
    low, high = (as_type(end, (), x.dtype) for end in (low, high))
    scaled = (x - low) * bins
    place = lang.astype(scaled / (high - low), dtypes.int64) if x.dtype.is_float else scaled // (high - low)
    return counts_of(lang.where((x >= low) & (x <= high), lang.minimum(place, bins - 1), -1), *out.shape)


def _running_extreme(largest: bool, outs: Any, x: Tensor, dim: int) -> Any:
    """The last of equals counts, and NaN beats all."""
    rows = _rows(x, dim)
    keys = Tensor(sorting.ordinal(rows.node, descending=not largest))
    keys = lang.where(lang.isnan(rows), lang.iinfo(keys.dtype).max, keys)
    last, (*_, length) = keys.ndim - 1, keys.node.shape
    places = Tensor(formulas.positions(keys.node.shape, last))
    places = operands.in_dtype(places, dtypes.int32) if sizes.at_most(length, 2**31) else places
    records = lang.where(keys == Tensor(prims.cumulate("max", keys.node, last)), places, 0)
    index = operands.in_dtype(Tensor(prims.cumulate("max", records.node, last)), dtypes.int64)
    return [lang.moveaxis(one, -1, dim) for one in (Tensor(sorting.taken(rows.node, index.node)), index)]


rule("cummax")(functools.partial(_running_extreme, True))
rule("cummin")(functools.partial(_running_extreme, False))


@rule("logcumsumexp")
def _logcumsumexp(out: Type, x: Tensor, dim: int) -> Tensor:
    """As a peak and a total relative to it, so that only the result is rounded at the peak's size."""

    def join(*sides: list[Tensor]) -> list[Tensor]:
        peak = lang.maximum(sides[0][0], sides[1][0])
        a, b = (total * lang.exp(lang.where(lang.isinf(peak), 0, own - peak)) for own, total in sides)
        return [peak, a + b]

    x = at_least_1d(x)
    peaks, totals = lang.associative_scan(join, [x, lang.ones_like(x)], axis=dim)
    return peaks + lang.log(totals)


@rule("searchsorted")
def searchsorted(
    out: Type, table: Tensor, x: Any, right: bool = False, side: str = "left", sorter: Any = None, **_: Any
) -> Tensor:
    """By bisection. As in torch, NaN goes last."""
    length, dtype = table.node.shape[-1], compared_as(table, operands.operand(x))
    table = table if sorter is None else lang.take_along_axis(table, sorter, axis=-1)
    table, x = rounded(as_type(table, table.node.shape, dtype)), rounded(as_type(x, out.shape, dtype))
    rows = [formulas.positions(out.shape, axis) for axis in range(table.ndim - 1)]
    count = as_type(0, out.shape, dtypes.int64)
    for bit in reversed(range(int(min(sizes.interval(length)[1], 2**40)).bit_length())):
        more = count + (1 << bit)
        last = Tensor(prims.gather(table.node, range(table.ndim), [*rows, (more - 1).node]))
        beyond = last > x if right or side == "right" else last >= x
        count = lang.where(beyond | (more > wrap(length)), count, more)
    return count


rule("bucketize")(lambda out, x, table, **options: searchsorted(out, table, x, **options))


@rule("repeat_interleave.Tensor")
def _repeat_interleave(out: Type, counts: Tensor, output_size: Any = None) -> Tensor:
    """Its result has a type only where `output_size` is given."""
    lang.require(counts >= 0, "repeats cannot be negative")
    lang.require(lang.sum(counts) == wrap(*out.shape), "output_size is not the sum of the repeats")
    return searchsorted(out, lang.cumsum(counts), Tensor(prims.iota(*out.shape)), right=True)
