"""Rules for the operators that read or write at places which a tensor names."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tdsl import lang, nn
from tdsl.aten.rules import Declined, Type, as_type, at_least_1d, need_no_order, rule, stretched
from tdsl.ir import Node, Shape, Size, dtypes, formulas, prims, shaping, sizes
from tdsl.lang.dims import wrap
from tdsl.lang.operands import counting, in_dtype
from tdsl.lang.tensor import Tensor

#: torch's names for the ways in which a scatter combines values.
_MODES = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _places(index: Tensor, length: Size, from_end: bool = False, checked: bool = True) -> Node:
    """With `from_end`, a negative index counts backwards."""
    if index.dtype in (dtypes.bool, dtypes.uint8):
        raise Declined("the size of what a mask selects depends on values")
    index, count = in_dtype(index, dtypes.int64), wrap(length)
    axis = formulas.counted_axis(index.node)
    if axis is not None and sizes.at_most(index.node.shape[axis], length):
        return index.node
    if checked:
        inside = (index >= (-count if from_end else 0)) & (index < count)
        lang.require(inside, f"an index is out of range for an axis of size {length}")
    return (lang.where(index < 0, index + count, index) if from_end else index).node


def _scattered(
    x: Node, new: Node, axes: Sequence[int], places: Sequence[Node], mode: str, unique: bool = False
) -> Tensor:
    if not unique and (mode == "set" or (x.dtype.is_float and mode in ("add", "mul"))):
        need_no_order()
    if x.dtype is dtypes.bool:
        mode = {"add": "max", "mul": "min"}.get(mode, mode)
    return Tensor(prims.scatter(x, new, axes, places, mode, unique))


def counts_of(places: Tensor, length: Size) -> Tensor:
    """How often each place is named. Those out of range are dropped."""
    zeros, ones = prims.const(0, (length,), dtypes.int64), prims.const(1, places.node.shape, dtypes.int64)
    return _scattered(zeros, ones, [0], [places.node], "add")


class _Indexed:
    """`x[indices]`, where None takes a whole axis."""

    def __init__(
        self, x: Node, indices: Sequence[Tensor | None], from_end: bool, checked: bool = True
    ) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        places = [_places(index, x.shape[axis], from_end, checked) for axis, index in given.items()]
        rank = max(node.ndim for node in places)
        columns = zip(*((1,) * (rank - node.ndim) + node.shape for node in places))
        common = tuple(next((size for size in column if size != 1), 1) for column in columns)
        self.axes, self.places = list(given), [stretched(node, common) for node in places]
        counted = {formulas.counted_axis(node) for node in self.places}
        self.unique = counted >= set(shaping.squeezed(common, range(rank)))
        # Neighbouring indices put their axes where they stand, and others put them first.
        before = self.axes[0] if self.axes[-1] - self.axes[0] < len(given) else 0
        self.order = [
            *range(rank, rank + before),
            *range(rank),
            *range(rank + before, rank + x.ndim - len(given)),
        ]
        self.read = prims.permute(prims.gather(x, self.axes, self.places), self.order)
        self.x = x

    def updated(self, values: Any, add: bool) -> Tensor:
        if isinstance(values, Tensor):
            values = Tensor(
                prims.reshape(values.node, values.node.shape[-self.read.ndim :][: self.read.ndim])
            )
        new = formulas.unpermute(as_type(values, self.read.shape, self.x.dtype).node, self.order)
        return _scattered(self.x, new, self.axes, self.places, "add" if add else "set", self.unique)


def _index(checked: bool, out: Type, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return Tensor(_Indexed(x.node, indices, True, checked).read)


def _masked_put(x: Tensor, axis: int, mask: Tensor, values: Tensor, add: bool) -> Tensor:
    """The mask covers the axes from `axis` on. Each element that it selects fetches its value."""
    shape, rank = x.node.shape, x.ndim - mask.ndim + 1
    given = prims.reshape(values.node, ((1,) * rank + values.node.shape)[-rank:])
    if given.shape[axis] == 1:
        given = prims.reshape(given, shaping.replaced(given.shape, axis, *[1] * mask.ndim))
    else:
        lang.require(
            lang.sum(mask) == wrap(given.shape[axis]), "a mask must select as many elements as are given"
        )
        places = prims.reshape((lang.cumsum(mask) - 1).node, mask.node.shape)
        order = [*range(axis, axis + mask.ndim), *range(axis), *range(axis + mask.ndim, x.ndim)]
        given = formulas.unpermute(prims.gather(given, [axis], [places]), order)
    chosen = as_type(mask[(..., *[None] * (rank - axis - 1))], shape, dtypes.bool)
    new = as_type(Tensor(given), shape, x.dtype)
    return lang.where(chosen, x + new if add else new, x)


def _index_put(
    checked: bool,
    out: Type,
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
) -> Tensor:
    *whole, mask = indices
    if (
        mask is not None
        and mask.dtype in (dtypes.bool, dtypes.uint8)
        and all(index is None for index in whole)
    ):
        return _masked_put(x, len(whole), lang.elementwise.truth(mask), values, accumulate)
    return _Indexed(x.node, indices, True, checked).updated(values, accumulate)


rule("index")(functools.partial(_index, True))
rule("_unsafe_index")(functools.partial(_index, False))
rule("index_put")(functools.partial(_index_put, True))
rule("_unsafe_index_put")(functools.partial(_index_put, False))


def _along(x: Tensor, dim: int, index: Tensor) -> _Indexed:
    x = at_least_1d(x)
    return _Indexed(x.node, [*[None] * (dim % x.ndim), at_least_1d(index)], from_end=False)


rule("index_select")(lambda out, x, dim, index: Tensor(_along(x, dim, index).read))
rule("index_copy")(lambda out, x, dim, index, new: _along(x, dim, index).updated(new, add=False))


@rule("index_fill")
def _index_fill(out: Type, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """The value is one for all, so the places may repeat."""
    x = at_least_1d(x)
    chosen = counts_of(Tensor(_places(_flat(index), x.node.shape[dim], from_end=True)), x.node.shape[dim]) > 0
    spread = formulas.spread(chosen.node, [dim % x.ndim], x.node.shape)
    return lang.where(Tensor(spread), as_type(value, (), out.dtype), x)


@rule("index_add")
def _index_add(out: Type, x: Tensor, dim: int, index: Tensor, new: Tensor, alpha: Any = 1) -> Tensor:
    return _along(x, dim, index).updated(new * as_type(alpha, (), new.dtype), add=True)


def _everywhere(x: Node, dim: int, index: Tensor) -> list[Node]:
    """The places of `gather` and `scatter`: each element's own, but along `dim`."""
    axis, places = dim % x.ndim, _places(at_least_1d(index), x.shape[dim])
    return [places if other == axis else formulas.positions(places.shape, other) for other in range(x.ndim)]


@rule("gather")
def _gather(out: Type, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    node = at_least_1d(x).node
    return Tensor(prims.gather(node, range(node.ndim), _everywhere(node, dim, index)))


def _corner(source: Any, shape: Shape, like: Node) -> Node:
    """A scatter's source may be larger than its index."""
    if not isinstance(source, Tensor) or not source.ndim:
        return as_type(source, shape, like.dtype).node
    node = source.node
    for axis, size in enumerate(shape):
        node = prims.slice_axis(node, axis, 0, size)
    return node


@rule("scatter")
def _scatter(out: Type, x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "set") -> Tensor:
    if index.node.size == 0:
        return x
    node, mode = at_least_1d(x).node, _MODES.get(reduce, reduce)
    places = _everywhere(node, dim, index)
    new = _corner(source, places[0].shape, node)
    return _scattered(node, new, range(node.ndim), places, mode, new.shape[dim] == 1)


rule("scatter_add")(functools.partial(_scatter, reduce="sum"))


@rule("scatter_reduce")
def _scatter_reduce(
    out: Type, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    x, kind = at_least_1d(x), "sum" if reduce == "mean" else reduce.removeprefix("a")
    counts = _scatter(out, as_type(int(include_self), x.node.shape, dtypes.int32), dim, index, 1, "sum")
    if not include_self:
        x = lang.where(counts > 0, as_type(prims.identity_of(kind, x.dtype), (), x.dtype), x)
    total = _scatter(out, x, dim, index, source, kind)
    if reduce != "mean":
        return total
    return total / lang.maximum(counts, 1) if x.dtype.is_float else total // lang.maximum(counts, 1)


@rule("index_reduce")
def _index_reduce(
    out: Type, x: Tensor, dim: int, index: Tensor, source: Tensor, *how: Any, **options: Any
) -> Tensor:
    shape = at_least_1d(source).node.shape
    places = formulas.spread(prims.reshape(index.node, [shape[dim]]), [dim % len(shape)], shape)
    return _scatter_reduce(out, x, dim, Tensor(places), source, *how, **options)


def _flat(x: Tensor) -> Tensor:
    return Tensor(prims.reshape(x.node, [x.node.size]))


rule("take")(lambda out, x, index: _index(True, out, _flat(x), [index]))


@rule("put")
def _put(out: Type, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return _Indexed(_flat(x).node, [_flat(index)], from_end=True).updated(_flat(source), accumulate)


def _unpool(rank: int, kind: str, out: Type, values: Tensor, index: Tensor, *_: Any) -> Tensor:
    """Zeros, but for `values`. The index counts through the last `rank` axes."""

    def planes(shape: Shape) -> Shape:
        return (*shape[:-rank], sizes.product(shape[-rank:]))

    values, index = (Tensor(prims.reshape(x.node, planes(x.node.shape))) for x in (values, index))
    return _scatter(out, as_type(0, planes(out.shape), out.dtype), -1, index, values, kind)


for _rank in (2, 3):
    rule(f"max_unpool{_rank}d")(functools.partial(_unpool, _rank, "set"))
    rule(f"adaptive_max_pool{_rank}d_backward fractional_max_pool{_rank}d_backward")(
        lambda out, g, *args, rank=_rank: _unpool(rank, "sum", out, g, args[-1])
    )


@rule("masked_scatter")
def _masked_scatter(out: Type, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen = as_type(mask, out.shape, dtypes.bool)
    taken = lang.cumsum(chosen)
    lang.require(taken <= source.size, "masked_scatter's source has fewer elements than its mask selects")
    found = prims.gather(_flat(source).node, [0], [(taken - 1).node])
    return lang.where(chosen, Tensor(prims.reshape(found, out.shape)), as_type(x, *out))


@rule("masked_scatter_backward")
def _masked_scatter_backward(out: Type, g: Tensor, mask: Tensor, shape: Any) -> Tensor:
    chosen = _flat(as_type(mask, g.node.shape, dtypes.bool))
    places = lang.where(chosen, lang.cumsum(chosen) - 1, -1)
    return _scattered(_flat(as_type(0, *out)).node, _flat(g).node, [0], [places.node], "set", unique=True)


@rule("embedding")
def _embedding(
    out: Type,
    weight: Tensor,
    index: Tensor,
    padding: int = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> Tensor:
    return nn.embedding(index, weight, None if padding < 0 else padding, scale_grad_by_freq=by_frequency)


@rule("embedding_dense_backward")
def _embedding_backward(
    out: Type, g: Tensor, index: Tensor, count: Any, padding: Any, by_frequency: bool
) -> Tensor:
    index = in_dtype(index, dtypes.int64)
    if by_frequency:
        g = g / counts_of(index, out.shape[0])[index][..., None]
    places = lang.where(index == padding, -1, index).node  # an update out of range is dropped
    rows = prims.reshape(g.node, (*places.shape, out.shape[1]))
    return _scattered(as_type(0, *out).node, rows, [0], [places], "add")


class _Bags:
    """Which bag each of `index` is in. Padding is in none, which is -1."""

    def __init__(self, index: Tensor, offsets: Tensor, count: Size, mode: int, padding: Any) -> None:
        length, offsets = index.node.shape[0], in_dtype(offsets, dtypes.int64)
        earlier = Tensor(formulas.shift(offsets.node, 0, 1, 0))
        last = lang.where(counting(offsets.node.shape, 0) == 0, 0, wrap(length))
        lang.require(
            (earlier <= offsets) & (offsets <= last), "the offsets of bags must rise from 0, within the input"
        )
        self.all = lang.cumsum(counts_of(offsets, length)) - 1
        self.own = lang.where(in_dtype(index, dtypes.int64) == padding, -1, self.all)
        self.sizes = counts_of(self.own, count)
        self.divisor = lang.maximum(self.sizes, 1)[:, None] if mode == 1 else 1

    def read(self, g: Tensor) -> Tensor:
        return Tensor(prims.gather((g / self.divisor).node, [0], [self.own.node]))

    def _extremes(self, kind: str, x: Tensor) -> Tensor:
        start = prims.const(
            prims.identity_of(kind, x.dtype), (self.sizes.node.size, x.node.shape[1]), x.dtype
        )
        return _scattered(start, x.node, [0], [self.own.node], kind)

    def _leads(self, kind: str, x: Tensor) -> Tensor:
        return x == Tensor(prims.gather(self._extremes(kind, x).node, [0], [self.own.node]))

    def greatest(self, rows: Tensor) -> Tensor:
        """For each bag and column, its first greatest row; out of range if it is empty.

        Only in its first row does a NaN count.
        """
        place = counting(rows.node.shape, 0)
        keys = lang.where(lang.isnan(rows), lang.where(self._leads("min", place), math.inf, -math.inf), rows)
        return self._extremes("min", lang.where(self._leads("max", keys), place, rows.shape[0]))


def _weighted(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows if weights is None else rows * as_type(weights, rows.node.shape[:1], rows.dtype)[:, None]


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(outs: Any, table: Tensor, index: Tensor, offsets: Tensor, *options: Any) -> Any:
    defaults: tuple[Any, ...] = (False, 0, False, None, False, -1)
    by_frequency, mode, _, weights, closed, padding = options + defaults[len(options) :]
    shape = (offsets.node.shape[0] - int(closed), table.node.shape[1])
    bags = _Bags(index, offsets, shape[0], mode, padding)
    rows = _weighted(nn.embedding(index, table, scale_grad_by_freq=by_frequency), weights)
    counts = outs[2] and Tensor(prims.pad_axis(bags.sizes.node, 0, 0, *outs[2].shape))
    if mode == 2:
        best = bags.greatest(rows).node
        found = prims.gather(rows.node, [0, 1], [best, formulas.positions(shape, 1)])
        return Tensor(found), bags.all, counts, Tensor(prims.gather(index.node, [0], [best]))
    total = _scattered(prims.const(0, shape, rows.dtype), rows.node, [0], [bags.own.node], "add")
    return total / bags.divisor, bags.all, counts, outs[3] and as_type(0, *outs[3])


@rule("_embedding_bag_backward")
def _embedding_bag_backward(out: Type, g: Tensor, index: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    (count, by_frequency, mode, _, weights), padding = options[3:8], (*options, -1)[8]
    if by_frequency:
        raise Declined("torch's devices differ in how they count the uses of a row")
    bags = _Bags(index, offsets, g.node.shape[0], mode, padding)
    if mode == 2:
        best = lang.where(bags.sizes[:, None] > 0, in_dtype(options[2], dtypes.int64), -1).node
        return _scattered(
            as_type(0, *out).node, g.node, [0, 1], [best, formulas.positions(best.shape, 1)], "add"
        )
    return _embedding_backward(out, _weighted(bags.read(g), weights), index, count, padding, False)


@rule("_embedding_bag_per_sample_weights_backward")
def _bag_weights_backward(
    out: Type, g: Tensor, table: Tensor, index: Tensor, offsets: Tensor, *options: Any
) -> Tensor:
    mode, padding = (*options, -1)[1:3]
    return lang.sum(
        _Bags(index, offsets, g.node.shape[0], mode, padding).read(g) * nn.embedding(index, table), -1
    )
