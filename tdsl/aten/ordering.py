"""Rules for the operators that sort, search, or keep a running extreme."""

from __future__ import annotations

import functools
import math
from typing import Any

from tdsl import lang
from tdsl.aten.pointwise import compared_as
from tdsl.aten.rules import Type, as_type, at_least_1d, need_short, rounded, rule
from tdsl.ir import dtypes, formulas, prims, sizes, sorting
from tdsl.lang import operands
from tdsl.lang.dims import wrap
from tdsl.lang.tensor import Tensor

#: Along a long axis, `top_k` is slower than torch's beyond this many.
_MOST_PICKED = 8


def _keys(x: Tensor, dim: int, largest: bool) -> Tensor:
    """Integers, with `dim` last, of which the greatest stands for the element that comes first."""
    return Tensor(sorting.ordinal(lang.moveaxis(at_least_1d(x), dim, -1).node, not largest))


def _found(x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, Tensor]:
    node, found = at_least_1d(x).node, lang.moveaxis(index, -1, dim).node
    axes = range(node.ndim)
    places = [found if axis == axes[dim] else formulas.positions(found.shape, axis) for axis in axes]
    return Tensor(prims.gather(node, axes, places)), Tensor(found)


def _ranked(keys: Tensor, count: Any) -> Tensor:
    """The indices of the first `count`. An element's rank is how many go before it."""
    need_short(keys.node.shape[-1])
    index, mine, other = lang.arange(keys.shape[-1]), keys[..., None], keys[..., None, :]
    ranks = lang.sum((other > mine) | ((other == mine) & (index < index[:, None])), -1)
    return lang.sum(lang.where(ranks[..., None, :] == lang.arange(count)[:, None], index, 0), -1)


@rule("sort")
def _sort(outs: Any, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
    keys = _keys(x, dim, descending)
    return _found(x, dim, _ranked(keys, keys.shape[-1]))


@rule("topk")
def _topk(outs: Any, x: Tensor, k: Any, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    keys, few = _keys(x, dim, largest), isinstance(k, int) and k <= _MOST_PICKED
    return _found(x, dim, lang.top_k(keys, k)[1] if few else _ranked(keys, k))


def _so_far(x: Tensor, fill: float) -> Tensor:
    """For each element of the last axis, that axis with `fill` after the element."""
    need_short(x.node.shape[-1])
    index = lang.arange(x.shape[-1])
    return lang.where(index <= index[:, None], x[..., None, :], fill)


def _running_extreme(largest: bool, outs: Any, x: Tensor, dim: int) -> Any:
    """The last of equals counts, and NaN beats all."""
    keys = _keys(x, dim, largest)
    if x.dtype.is_float:
        keys = lang.where(
            lang.moveaxis(lang.isnan(at_least_1d(x)), dim, -1), lang.iinfo(keys.dtype).max, keys
        )
    records = keys == lang.max(_so_far(keys, lang.iinfo(keys.dtype).min), -1)
    return _found(x, dim, lang.max(_so_far(lang.where(records, lang.arange(keys.shape[-1]), 0), 0), -1))


rule("cummax")(functools.partial(_running_extreme, True))
rule("cummin")(functools.partial(_running_extreme, False))


@rule("logcumsumexp")
def _logcumsumexp(out: Type, x: Tensor, dim: int) -> Tensor:
    rows = lang.moveaxis(at_least_1d(x), dim, -1)
    return lang.moveaxis(lang.logsumexp(_so_far(rows, -math.inf), -1), -1, dim)


@rule("searchsorted")
def _searchsorted(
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


rule("bucketize")(lambda out, x, table, **options: _searchsorted(out, table, x, **options))


@rule("repeat_interleave.Tensor")
def _repeat_interleave(out: Type, counts: Tensor, output_size: Any = None) -> Tensor:
    """Its result has a type only where `output_size` is given."""
    lang.require(counts >= 0, "repeats cannot be negative")
    lang.require(lang.sum(counts) == wrap(*out.shape), "output_size is not the sum of the repeats")
    return _searchsorted(out, lang.cumsum(counts), Tensor(prims.iota(*out.shape)), right=True)
