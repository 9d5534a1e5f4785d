"""The primitives. Each has a constructor, and under it its type rule, traits and NumPy meaning.

Constructors trust their callers: the language checks what users write. Sizes that should be equal
may differ in form (`D` and `768`) where a condition of the graph makes them equal.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tdsl.ir import dtypes, sizes
from tdsl.ir.dtypes import DType
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.errors import CheckError
from tdsl.ir.graph import Node
from tdsl.ir.rules import PRIMITIVES, primitive
from tdsl.ir.shaping import replaced, squeezed
from tdsl.ir.sizes import Shape, Size

VIEW = {"view": True, "moves": True, "inline": True}
POINTWISE = {"pointwise": True, "inline": True}
#: For each kind of reduction, the elementwise operation that it repeats.
COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
#: For each mode of a scatter but "set", the elementwise operation that takes an update in.
UPDATERS = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


def same_shape(node: Node, *args: Node) -> list[tuple[Any, Any]]:
    return [(x.shape, node.shape) for x in args]


def same_type(node: Node, *args: Node) -> list[tuple[Any, Any]]:
    return [((x.shape, x.dtype), (node.shape, node.dtype)) for x in args]


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


_input = primitive("input", lambda node: [])(None)


def parameter(name: str, shape: Shape, dtype: DType, by_value: bool = False) -> Node:
    """An input of a graph. One `by_value` is a 0-d float64 or int64 that arrives as a Python number."""
    return Node(_input, (), shape, dtype, {"name": name, "by_value": by_value})


def const(value: bool | float, shape: Shape, dtype: DType) -> Node:
    """`value` everywhere. A float is kept as written, and rounds to the dtype of the arithmetic."""
    number = {"bool": bool, "int": int, "float": float}[dtype.kind](value)
    number = dtypes.rounded(number, dtype) if dtype.is_float8 else number  # which has no arithmetic
    return Node(_const, (), shape, dtype, {"value": number})


@primitive("const", lambda node: [], inline=True)
def _const(node: Any) -> Any:
    return np.broadcast_to(node["value"], node.shape)


def iota(length: Size) -> Node:
    return Node(_iota, (), (length,), dtypes.int64)


@primitive("iota", lambda node: [((node.ndim, node.dtype), (1, dtypes.int64))], inline=True)
def _iota(node: Any) -> Any:
    return np.arange(*node.shape)


def size_value(size: Size) -> Node:
    """A size as a 0-d int64."""
    if isinstance(size, int):
        return const(size, (), dtypes.int64)
    return Node(_size, (), (), dtypes.int64, {"size": size})


@primitive("size", lambda node: [((node.shape, node.dtype), ((), dtypes.int64))], inline=True)
def _size(node: Node) -> Any:
    return node["size"]


def elementwise(op: str, *args: Node) -> Node:
    dtype = dtypes.bool if ELEMENTWISE[op].compares else args[-1].dtype
    return Node(PRIMITIVES[op], args, args[0].shape, dtype)


def _elementwise_type(node: Node, *args: Node) -> list[tuple[Any, Any]]:
    facts, dtype = ELEMENTWISE[node.op], args[-1].dtype
    wanted = [dtypes.bool if node.op == "where" else dtype, *[dtype] * (facts.arity - 1)]
    result = (node.dtype, dtypes.bool if facts.compares else dtype)
    return [([x.dtype for x in args], wanted), result, *same_shape(node, *args)]


for _name in ELEMENTWISE:
    primitive(_name, _elementwise_type, **POINTWISE)(lambda node, *args: ELEMENTWISE[node.op].meaning(*args))


def convert(x: Node, dtype: DType) -> Node:
    """Promotion: a change of dtype that, until the graph is widened, does not round."""
    return x if x.dtype is dtype else Node(_convert, (x,), x.shape, dtype)


@primitive("convert", same_shape, **POINTWISE)
def _convert(node: Node, x: np.ndarray) -> Any:
    return x


def astype(x: Node, dtype: DType) -> Node:
    """A change of dtype that always rounds."""
    return Node(_astype, (x,), x.shape, dtype)


def as_stored(x: Node) -> Node:
    """`x` as memory would hold it: a narrow float is rounded here, whatever it is computed in."""
    return astype(x, x.dtype) if x.dtype.is_narrow else x


@primitive("astype", same_shape, **POINTWISE, marker=True)
def _astype(node: Node, x: np.ndarray) -> Any:
    return dtypes.cast(x, node.dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    """The bits of a float as the signed integer of its width, or the other way."""
    return Node(_bitcast, (x,), x.shape, dtype)


@primitive("bitcast", same_shape, **POINTWISE)
def _bitcast(node: Node, x: np.ndarray) -> Any:
    return dtypes.cast(x, node.args[0].dtype).view(node.dtype.numpy)


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    return x if x.shape == tuple(shape) else Node(_reshape, (x,), tuple(shape), x.dtype)


@primitive("reshape", lambda node, x: [(x.size, node.size)], **VIEW)
def _reshape(node: Any, x: np.ndarray) -> Any:
    return x.reshape(node.shape)


def permute(x: Node, order: Sequence[int]) -> Node:
    if list(order) == list(range(x.ndim)):
        return x
    return Node(_permute, (x,), tuple(x.shape[axis] for axis in order), x.dtype, {"order": tuple(order)})


@primitive("permute", lambda node, x: [(node.shape, [x.shape[a] for a in node["order"]])], **VIEW)
def _permute(node: Node, x: np.ndarray) -> Any:
    return x.transpose(node["order"])


def broadcast(x: Node, shape: Sequence[Size]) -> Node:
    """Adds leading axes, and stretches those whose size is the literal 1."""
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    stretched = tuple(new if old == 1 else old for old, new in zip(x.shape, shape))
    return x if x.shape == stretched else Node(_broadcast, (x,), stretched, x.dtype)


@primitive(
    "broadcast",
    lambda node, x: [(x.ndim, node.ndim), (squeezed(x.shape), squeezed(x.shape, node.shape))],
    **VIEW,
)
def _broadcast(node: Any, x: np.ndarray) -> Any:
    return np.broadcast_to(x, node.shape)


def slice_axis(x: Node, axis: int, start: Size, size: Size, step: Size = 1, skew: Size = 0) -> Node:
    """out[…, i, …, k] = x[…, start + i*step + k*skew, …, k], which must exist; k is the last axis."""
    if (start, size, step, skew) == (0, x.shape[axis], 1, 0):
        return x
    params = {"axis": axis, "start": start, "step": step, "skew": skew}
    return Node(_slice, (x,), replaced(x.shape, axis, size), x.dtype, params)


def _resized(node: Node, x: Node) -> list[tuple[Any, Any]]:
    return [(replaced(node.shape, node["axis"]), replaced(x.shape, node["axis"]))]


def _positions(node: Node, shape: Sequence[int]) -> list[np.ndarray]:
    """For each index in `shape`, the index that a slice reads or a pad writes."""
    index = list(np.indices(shape, sparse=True))
    index[node["axis"]] = node["start"] + index[node["axis"]] * node["step"] + index[-1] * node["skew"]
    return index


@primitive("slice", _resized, **VIEW, along=True)
def _slice(node: Any, x: np.ndarray) -> Any:
    return x[tuple(_positions(node, node.shape))]


def pad_axis(
    x: Node, axis: int, start: Size, size: Size, step: Size = 1, skew: Size = 0, fill: float = 0
) -> Node:
    """The transpose of a slice: out[…, start + i*step + k*skew, …, k] = x[…, i, …, k], `fill` elsewhere.

    Elements that land outside `size` are dropped. A symbolic step is positive.
    """
    if (start, size, step, skew) == (0, x.shape[axis], 1, 0):
        return x
    params = {"axis": axis, "start": start, "step": step, "skew": skew}
    filled = const(fill, (), x.dtype).params
    return Node(_pad, (x,), replaced(x.shape, axis, size), x.dtype, {**params, **filled})


def extended(x: Node, size: Size) -> Node:
    """`x` with zeros after it, up to a `size` that is promised to drop nothing."""
    padded = pad_axis(x, 0, 0, size)
    return x if padded is x else replace(padded, params={**padded.params, "whole": True})


@primitive("pad", _resized, **VIEW, along=True)
def _pad(node: Any, x: np.ndarray) -> Any:
    out = np.full(node.shape, node["value"], x.dtype)
    index = np.broadcast_arrays(*_positions(node, x.shape))
    lands = (index[node["axis"]] >= 0) & (index[node["axis"]] < node.shape[node["axis"]])
    out[tuple(i[lands] for i in index)] = x[lands]
    return out


def concat(parts: Sequence[Node], axis: int) -> Node:
    """The parts one after another along `axis`. It is stored, where a selection among pads would fuse."""
    shape = replaced(parts[0].shape, axis, sizes.total(part.shape[axis] for part in parts))
    return Node(_concat, tuple(parts), shape, parts[0].dtype, {"axis": axis})


def part_starts(concat: Node) -> list[Size]:
    lengths = (part.shape[concat["axis"]] for part in concat.args[:-1])
    return list(itertools.accumulate(lengths, initial=0))


def _joins(node: Node, *parts: Node) -> list[tuple[Any, Any]]:
    length = sizes.total(part.shape[node["axis"]] for part in parts), node.shape[node["axis"]]
    return [length, *(pair for x in parts for pair in (*_resized(node, x), (x.dtype, node.dtype)))]


@primitive("concat", _joins, moves=True, along=True)
def _concat(node: Node, *parts: np.ndarray) -> Any:
    return np.concatenate(parts, node["axis"])


def gather(x: Node, axes: Sequence[int], indices: Sequence[Node]) -> Node:
    """out[s…, r…] = x at indices[j][s…] on axes[j], and at r… on its other axes.

    The indices are int64 and have one shape. One that is out of range, or negative, reads 0.
    """
    shape = (*indices[0].shape, *_without(x.shape, axes))
    return Node(_gather, (x, *indices), shape, x.dtype, {"axes": tuple(axes)})


def _picks(node: Node, x: Node, picked: Node, indices: Sequence[Node]) -> list[tuple[Any, Any]]:
    places = indices[0].shape
    wanted = (*places, *_without(x.shape, node["axes"])), x.dtype
    each = [(i.shape, i.dtype) for i in indices], [(places, dtypes.int64)] * len(node["axes"])
    return [each, ((picked.shape, picked.dtype), wanted)]


def _indexed(node: Node, x: np.ndarray, indices: Sequence[np.ndarray]) -> tuple[np.ndarray, Any, Any]:
    """`x` with the indexed axes first, where the indices are in range, and those indices."""
    moved = np.moveaxis(x, node["axes"], range(len(indices)))
    inside = np.logical_and.reduce([(i >= 0) & (i < n) for i, n in zip(indices, moved.shape)])
    return moved, inside, tuple(i[inside] for i in indices)


@primitive("gather", lambda node, x, *indices: _picks(node, x, node, indices), moves=True, inline=True)
def _gather(node: Any, x: np.ndarray, *indices: np.ndarray) -> Any:
    moved, inside, index = _indexed(node, x, indices)
    out = np.zeros(node.shape, x.dtype)
    out[inside] = moved[index]
    return out


def scatter(
    x: Node, updates: Node, axes: Sequence[int], indices: Sequence[Node], mode: str, unique: bool
) -> Node:
    """`x` with `updates` "set" at the places that a gather would read, or taken in by one of `UPDATERS`.

    Updates out of range are dropped. `unique` promises that no place is named twice.
    """
    params = {"axes": tuple(axes), "mode": mode, "unique": unique}
    return Node(_scatter, (x, updates, *indices), x.shape, x.dtype, params)


@primitive("scatter", lambda node, x, new, *indices: same_type(node, x) + _picks(node, x, new, indices))
def _scatter(node: Node, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> Any:
    out = x.copy()
    moved, inside, index = _indexed(node, out, indices)
    if node["mode"] == "set":
        moved[index] = updates[inside]
    else:
        combine: Any = ELEMENTWISE[UPDATERS[node["mode"]]].meaning
        combine.at(moved, index, updates[inside])
    return out


def identity_of(kind: str, dtype: DType) -> bool | float:
    """What a reduction of nothing gives."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype.kind == "int":
        return int(np.iinfo(dtype.numpy).min if kind == "max" else np.iinfo(dtype.numpy).max)
    return kind == "min" if dtype.kind == "bool" else -math.inf if kind == "max" else math.inf


def reduce(kind: str, x: Node, axes: Sequence[int]) -> Node:
    """The "sum", "prod", "max" or "min" over `axes`, which go. Only the last two take bool."""
    if not axes:
        return x
    return Node(_reduce, (x,), _without(x.shape, axes), x.dtype, {"kind": kind, "axes": tuple(sorted(axes))})


@primitive("reduce", lambda node, x: [(node.shape, _without(x.shape, node["axes"]))], along=True)
def _reduce(node: Node, x: np.ndarray) -> Any:
    count = math.prod(x.shape[axis] for axis in node["axes"])
    if node["kind"] == "sum" and node.dtype.is_float and count > 16:
        # NumPy adds pairwise only along a contiguous last axis.
        rows = np.ascontiguousarray(np.moveaxis(x, node["axes"], range(-len(node["axes"]), 0)))
        return rows.reshape(*rows.shape[: -len(node["axes"])], count).sum(-1, x.dtype)
    combine: Any = ELEMENTWISE[COMBINERS[node["kind"]]].meaning
    return combine.reduce(x, node["axes"], x.dtype, initial=identity_of(node["kind"], node.dtype))


def cumulate(kind: str, x: Node, axis: int) -> Node:
    """The running "sum" or "prod", or "max" of integers, along `axis`, up to and with each element."""
    return Node(_cumulate, (x,), x.shape, x.dtype, {"kind": kind, "axis": axis})


@primitive("cumulate", same_type, along=True)
def _cumulate(node: Node, x: np.ndarray) -> Any:
    if node["kind"] == "max":
        return np.maximum.accumulate(x, node["axis"])
    if node["kind"] == "prod":
        return np.cumprod(x, node["axis"], x.dtype)
    return np.cumsum(x, node["axis"], np.float64 if node.dtype.is_float else x.dtype).astype(x.dtype)


#: The most float32 terms that a library's matrix product is given at once, for it may add them one by one.
DEEPEST_PRODUCT = 8192


def contract(a: Node, b: Node, batch: int, inner: int) -> Node:
    """out[b…, m…, n…] = sum over k… of a[b…, m…, k…] * b[b…, k…, n…], for numbers of one dtype.

    `batch` counts the axes b… and `inner` the axes k…. Once the graph is widened, 16-bit operands
    have a float32 result.
    """
    shape = (*a.shape[: a.ndim - inner], *b.shape[batch + inner :])
    return Node(_contract, (a, b), shape, a.dtype, {"batch": batch, "inner": inner})


def _paired(node: Node, a: Node, b: Node) -> list[tuple[Any, Any]]:
    batch, rows = node["batch"], a.ndim - node["inner"]
    right = (*a.shape[:batch], *a.shape[rows:], *node.shape[rows:])
    return [(node.shape[:rows], a.shape[:rows]), (b.shape, right)]


@primitive("contract", lambda node, a, b: [(a.dtype, b.dtype), *_paired(node, a, b)], contraction=True)
def _contract(node: Any, a: np.ndarray, b: np.ndarray) -> Any:
    batch, inner = node["batch"], node["inner"]
    count, k = math.prod(a.shape[:batch]), math.prod(a.shape[a.ndim - inner :])
    m, n = math.prod(a.shape[batch : a.ndim - inner]), math.prod(b.shape[batch + inner :])
    if a.dtype.itemsize == 2 and node.dtype.is_float:
        a, b = a.astype(np.float32), b.astype(np.float32)
    a, b = a.reshape(count, m, k), b.reshape(count, k, n)
    step = DEEPEST_PRODUCT if a.dtype == np.float32 else max(k, 1)
    total = a[..., :step] @ b[:, :step]
    for start in range(step, k, step):
        total += a[..., start : start + step] @ b[:, start : start + step]
    return total.reshape(node.shape)


def transient(product: Node) -> Node:
    """The same contraction, to be computed again tile by tile inside those that read it, and not stored."""
    return replace(product, params={**product.params, "transient": True})


def is_transient(node: Node) -> bool:
    return bool(node.params.get("transient"))


def attend(scores: Node, values: Node, batch: int, scale: Node | None = None) -> Node:
    """The contraction of softmax(scores) * scale, along the scores' last axis, with values[b…, k, n…].

    The weights may round to the values' dtype before they are normalised. With a `scale`, which may
    select, a row whose scores are all -inf gives 0.
    """
    shape = (*scores.shape[:-1], *values.shape[batch + 1 :])
    args = (scores, values) if scale is None else (scores, values, scale)
    return Node(_attend, args, shape, values.dtype, {"batch": batch, "inner": 1})


def _exponentials(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(peak), peak, 0)
    return np.exp(scores - shift), shift[..., 0]


@primitive("attend", lambda node, a, b, *scale: _paired(node, a, b) + same_shape(a, *scale), contraction=True)
def _attend(node: Node, scores: np.ndarray, values: np.ndarray, scale: Any = 1) -> Any:
    weights = _exponentials(scores)[0]
    total = weights.sum(-1).reshape(scores.shape[:-1] + (1,) * (node.ndim - scores.ndim + 1))
    if len(node.args) > 2 or not scores.shape[-1]:
        total = np.where(total == 0, 1, total)
    return _contract.meaning(node, (weights * scale).astype(values.dtype), values) / total


def attend_statistic(attention: Node, part: str) -> Node:
    """One of three numbers for each row of an `attend`'s scores, which its kernel has at hand.

    "peak" is the greatest score, or 0 if that is not finite, and "log_total" the logarithm of the sum of
    exp(score - peak). They stay apart, since a large peak would swallow the other. Where none can, "log_sum"
    is the two together, or just the peak in a row that is all -inf.
    """
    scores = attention.args[0]
    return Node(_attend_statistic, (scores, attention), scores.shape[:-1], scores.dtype, {"part": part})


@primitive("attend_statistic", lambda node, scores, attention: [(node.shape, scores.shape[:-1])])
def _attend_statistic(node: Node, scores: np.ndarray, attention: np.ndarray) -> Any:
    weights, peak = _exponentials(scores)
    return statistic(node["part"], peak, weights.sum(-1))


def statistic(part: str, peak: np.ndarray, total: np.ndarray) -> Any:
    if part == "log_sum":
        return peak + np.log(np.where(total == 0, 1, total))
    return peak if part == "peak" else np.log(total)


def require(condition: Node, message: str) -> Node:
    """An effect that fails the call with a `CheckError` unless `condition` holds everywhere."""
    return Node(_require, (condition,), condition.shape, dtypes.bool, {"message": message})


@primitive("require", same_type, effect=True)
def _require(node: Node, condition: np.ndarray) -> Any:
    if not condition.all():
        raise CheckError(node["message"], at=node.location)
    return condition
