"""Rules for the operators that make tensors, and those that only move elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tdsl import lang
from tdsl.aten.rules import Declined, Type, as_type, at_least_1d, rule, stretched
from tdsl.ir import Node, Size, dtypes, formulas, prims, shaping, sizes
from tdsl.lang.dims import wrap
from tdsl.lang.operands import as_node, to_size
from tdsl.lang.tensor import Tensor


def _filled(value: float) -> Any:
    return lambda out, *_, **__: as_type(value, *out)


rule("zeros zeros_like new_zeros zero empty empty_like new_empty empty_permuted")(_filled(0))
rule("empty_strided new_empty_strided prims.empty_strided prims.empty_permuted")(_filled(0))
rule("ones ones_like new_ones")(_filled(1))
rule("full full_like new_full scalar_tensor prims.fill")(lambda out, *args: as_type(args[-1], *out))


def _counting(out: Type, start: Any, step: Any) -> Tensor:
    whole = not any(
        isinstance(x, float) or (isinstance(x, Tensor) and x.dtype.is_float) for x in (start, step)
    )
    exact = out.shape, dtypes.int64 if whole or not out.dtype.is_float else dtypes.float64
    values = as_type(Tensor(prims.iota(*out.shape)), *exact)
    values = values if isinstance(step, int) and step == 1 else values * as_type(step, *exact)
    return values if isinstance(start, int) and start == 0 else values + as_type(start, *exact)


rule("arange.default")(lambda out, end: _counting(out, 0, 1))
rule("arange")(lambda out, start, end, step=1: _counting(out, start, step))
rule("prims.iota")(lambda out, length, *, start, step: _counting(out, start, step))


@rule("linspace")
def _linspace(out: Type, start: Any, end: Any, steps: Any) -> Tensor:
    """Each half counts from its own end. As in eager, the ends are first cast to the result's dtype."""
    first, last = (
        as_type(as_type(x, (), out.dtype) if out.dtype.kind == "int" else x, (), dtypes.float64)
        for x in (start, end)
    )
    index, step = lang.arange(steps), (last - first) / lang.maximum(steps - 1, 1)
    early = (index < steps // 2) | (index == 0)
    return lang.where(early, first + step * index, last - step * (steps - 1 - index))


@rule("view _unsafe_view reshape _reshape_alias squeeze unsqueeze alias clone lift_fresh lift_fresh_copy")
@rule("prims.reshape prims.squeeze prims.view_of prims.clone prims.collapse_view prims.split_dim")
def _same_elements(out: Type, x: Tensor, *_: Any) -> Tensor:
    return x


@rule("roll")
def _roll(out: Type, x: Tensor, shifts: Sequence[Any], axes: Sequence[int] = ()) -> Tensor:
    """torch's decomposition gathers."""
    return lang.roll(x, tuple(shifts), tuple(axes) if axes and x.ndim else None)


rule("expand")(lambda out, x, size, implicit=False: as_type(x, *out))
rule("prims.broadcast_in_dim")(lambda out, x, shape, axes: Tensor(formulas.spread(x.node, axes, out.shape)))
rule("permute prims.transpose")(lambda out, x, order: lang.permute_dims(x, order))
rule("t")(lambda out, x: x.T)
rule("transpose")(lambda out, x, a, b: lang.swapaxes(at_least_1d(x), a, b))
rule("flip prims.rev")(lambda out, x, axes: lang.flip(at_least_1d(x), axes))
rule("repeat")(lambda out, x, counts: lang.tile(x, counts))
rule("tril")(lambda out, x, k=0: lang.tril(x, k))
rule("triu")(lambda out, x, k=0: lang.triu(x, k))


def _start(start: Any, length: Size) -> Size:
    """A slice's start or an index, counted from the beginning."""
    given = 0 if start is None else to_size(start)
    if sizes.nonnegative(given):
        return given
    negative = 1 if sizes.at_most(given, -1) else sizes.minimum(sizes.maximum(-given, 0), 1)
    return sizes.maximum(given + negative * length, 0)


def _part(x: Node, axis: int, start: Any, count: Size, step: Any = 1) -> Tensor:
    axis %= x.ndim
    return Tensor(prims.slice_axis(x, axis, _start(start, x.shape[axis]), count, _step(step, count)))


def _step(step: Any, count: Size) -> Size:
    return 1 if count == 1 else to_size(step)


@rule("slice")
def _slice(out: Type, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    return _part(x.node, dim, start, out.shape[dim], step)


rule("select")(lambda out, x, dim, index: _part(x.node, dim, index, 1))
rule("unbind")(lambda outs, x, dim=0: [_part(x.node, dim, n, 1) for n in range(len(outs))])


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(outs: Sequence[Type | None], x: Tensor, lengths: Any, dim: int = 0) -> list[Tensor | None]:
    counts = [*map(to_size, lengths if isinstance(lengths, list | tuple) else [lengths] * len(outs))]
    starts = itertools.accumulate(counts, initial=0)
    return [
        Tensor(prims.slice_axis(x.node, dim % x.ndim, start, out.shape[dim])) if out else None
        for start, out in zip(starts, outs)
    ]


def _placed(out: Type, part: Node, dim: int, start: Any, step: Any) -> Tensor:
    """Zeros, but for `part`."""
    axis, length = dim % part.ndim, out.shape[dim]
    part = prims.reshape(part, shaping.replaced(out.shape, axis, part.shape[axis]))
    return Tensor(prims.pad_axis(part, axis, _start(start, length), length, _step(step, part.shape[axis])))


rule("slice_backward")(lambda out, g, shape, dim, start, end, step: _placed(out, g.node, dim, start, step))
rule("select_backward")(
    lambda out, g, shape, dim, at: _placed(out, lang.expand_dims(g, dim).node, dim, at, 1)
)


@rule("slice_scatter")
def _slice_scatter(
    out: Type, x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    """What is in memory is updated, perhaps in place. Anything else is selected from, which fuses."""
    axis, count = dim % x.ndim, part.node.shape[dim]
    new = as_type(part, shaping.replaced(out.shape, axis, count), out.dtype)
    if count == out.shape[axis]:
        return new
    if x.node.op in ("input", "scatter"):
        places = _counting(Type((count,), dtypes.int64), wrap(_start(start, out.shape[axis])), step)
        return Tensor(
            prims.scatter(x.node, lang.moveaxis(new, axis, 0).node, [axis], [places.node], "set", True)
        )
    chosen = _placed(out, prims.const(True, new.node.shape, dtypes.bool), axis, start, step)
    return lang.where(chosen, _placed(out, new.node, axis, start, step), x)


@rule("select_scatter")
def _select_scatter(out: Type, x: Tensor, part: Tensor, dim: int, index: Any) -> Tensor:
    return _slice_scatter(out, x, lang.expand_dims(part, dim), dim, index)


@rule("cat prims.cat")
def _cat(out: Type, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    axis = dim % len(out.shape)
    full = (x for x in parts if x.node.size != 0)  # an empty one may have any rank
    return lang.concat(
        [as_type(x, shaping.replaced(out.shape, axis, x.node.shape[axis]), out.dtype) for x in full], axis
    )


@rule("constant_pad_nd")
def _pad(out: Type, x: Tensor, widths: Sequence[Any], value: Any = 0) -> Tensor:
    node, fill = x.node, as_type(value, (), out.dtype).node
    if fill.op != "const":
        raise Declined("its value is not a constant")
    for axis, before in zip(reversed(range(x.ndim)), widths[::2]):
        node = prims.pad_axis(node, axis, to_size(before), out.shape[axis], fill=fill["value"])
    return Tensor(node)


def _unpadded(reflected: bool, out: Type, g: Tensor, x: Tensor, widths: Sequence[Any]) -> Tensor:
    """The gradient of padding. Each element adds up its copies, so nothing is scattered."""
    for axis, width in zip(reversed(range(x.ndim)), widths[::2]):
        before, length, padded = to_size(width), out.shape[axis], g.node.shape[axis]
        first = sizes.minimum(sizes.maximum(before, 0), padded)
        last = sizes.minimum(sizes.maximum(before + length, 0), padded)
        total = Tensor(prims.pad_axis(g.node, axis, -before, length))
        for start, count, edge in ((0, first, 0), (last, padded - last, length - 1)):
            margin = prims.slice_axis(g.node, axis, start, count)
            if count != 0 and reflected:
                place = 2 * edge + before - (start + count - 1)
                total += Tensor(prims.pad_axis(formulas.flip(margin, axis), axis, place, length))
            elif count != 0:
                total += Tensor(
                    prims.pad_axis(lang.sum(Tensor(margin), axis, keepdims=True).node, axis, edge, length)
                )
        g = total
    return g


for _rank in (1, 2, 3):
    rule(f"reflection_pad{_rank}d_backward")(functools.partial(_unpadded, True))
    rule(f"replication_pad{_rank}d_backward")(functools.partial(_unpadded, False))


def _diagonal_places(count: Size, offset: int) -> list[Node]:
    return [_counting(Type((count,), dtypes.int64), max(start, 0), 1).node for start in (-offset, offset)]


@rule("diagonal")
def _diagonal(out: Type, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    found = prims.gather(x.node, [dim1 % x.ndim, dim2 % x.ndim], _diagonal_places(out.shape[-1], offset))
    return lang.moveaxis(Tensor(found), 0, -1)


@rule("diagonal_scatter")
def _diagonal_scatter(
    out: Type, x: Tensor, new: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    updates = lang.moveaxis(as_type(new, new.node.shape, out.dtype), -1, 0).node
    places = _diagonal_places(updates.shape[0], offset)
    return Tensor(prims.scatter(x.node, updates, [dim1 % x.ndim, dim2 % x.ndim], places, "set", True))


@rule("diagonal_backward")
def _diagonal_backward(out: Type, g: Tensor, shape: Any, *where: int) -> Tensor:
    return _diagonal_scatter(out, as_type(0, *out), g, *where)


def _offsets(shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Node:
    whole = tuple(map(to_size, shape))
    terms = (Tensor(formulas.positions(whole, axis)) * stride for axis, stride in enumerate(strides))
    return stretched(as_node(sum(terms, 0 if offset is None else offset)), whole)


def _storage(x: Tensor, order: Sequence[int]) -> Node:
    """Only a tensor that is all of its storage reaches these rules, with the `order` of its axes."""
    return prims.reshape(prims.permute(x.node, order), [x.node.size])


@rule("as_strided as_strided_copy prims.as_strided")
def _as_strided(out: Type, x: Tensor, shape: Any, strides: Any, offset: Any = None, *, order: Any) -> Tensor:
    return Tensor(prims.gather(_storage(x, order), [0], [_offsets(shape, strides, offset)]))


@rule("as_strided_scatter prims.as_strided_scatter")
def _as_strided_scatter(
    out: Type, x: Tensor, new: Tensor, shape: Any, strides: Any, offset: Any = None, *, order: Any
) -> Tensor:
    places = _offsets(shape, strides, offset)
    flat = prims.scatter(
        _storage(x, order), as_type(new, places.shape, out.dtype).node, [0], [places], "set", False
    )
    return Tensor(formulas.unpermute(prims.reshape(flat, [out.shape[axis] for axis in order]), order))
