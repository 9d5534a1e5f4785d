"""Rules for the operators that read an image at other places than its own grid, and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tdsl import lang, nn
from tdsl.aten.rules import Declined, Type, as_type, need_no_order, pulled_back, rule, stretched, wide
from tdsl.ir import Size, dtypes, formulas, prims, sizes
from tdsl.lang.dims import wrap
from tdsl.lang.operands import in_dtype, to_size
from tdsl.lang.tensor import Tensor


def _windows(x: Tensor, axis: int, taps: Tensor) -> Tensor:
    """`x` at `taps[i, tap]` along `axis`, with the taps last. One that is out of range reads 0."""
    return lang.moveaxis(Tensor(prims.gather(x.node, [axis], [taps.node])), (0, 1), (axis, -1))


def _adaptive_taps(length: Size, count: Size) -> tuple[Tensor, Tensor, Tensor]:
    """The taps of each window, of which some may lie beyond it, and where it starts and ends."""
    n, m = wrap(length), wrap(count)
    starts, ends = lang.arange(m) * n // m, (lang.arange(1, m + 1) * n + m - 1) // m
    width = sizes.ceildiv(length, count) + int(sizes.exact_quotient(length, count) is None)
    return starts[:, None] + lang.arange(wrap(width)), starts[:, None], ends[:, None]


def _adaptive_avg_pool(out: Any, x: Tensor, counts: Sequence[Any]) -> Tensor:
    pairs = [*zip(x.node.shape[-len(counts) :], map(to_size, counts))]
    widths = [wrap(width) for pair in pairs if (width := sizes.exact_quotient(*pair)) is not None]
    if len(widths) == len(counts):
        return getattr(nn, f"avg_pool{len(counts)}d")(x, widths)
    for axis, pair in enumerate(pairs, x.ndim - len(counts)):
        taps, starts, ends = _adaptive_taps(*pair)
        total = lang.sum(_windows(x, axis, lang.where(taps < ends, taps, -1)), -1)
        x = total / Tensor(formulas.spread((ends - starts)[:, 0].node, [axis], total.node.shape))
    return x


def _adaptive_avg_pool_backward(rank: int, out: Type, g: Tensor, x: Tensor) -> Tensor:
    if any(sizes.exact_quotient(*pair) is None for pair in zip(out.shape[-rank:], g.node.shape[-rank:])):
        need_no_order()
    return pulled_back(lambda x: _adaptive_avg_pool(None, x, g.shape[-rank:]), g, x)[0]


def _adaptive_max_pool(outs: Any, x: Tensor, counts: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Axis by axis from the last, so that the first of equals is chosen, or the last NaN."""
    axes = range(x.ndim - len(counts), x.ndim)
    places = Tensor(formulas.ordinals(x.node.shape, axes))
    for axis, count in zip(reversed(axes), reversed(counts)):
        taps, _, ends = _adaptive_taps(x.node.shape[axis], to_size(count))
        x, places = (_windows(y, axis, lang.minimum(taps, ends - 1)) for y in (x, places))
        steps = lang.arange(x.shape[-1])
        last_nan = lang.max(lang.where(lang.isnan(x), steps, -1), -1, keepdims=True)
        chosen = steps == lang.where(last_nan < 0, lang.argmax(x, -1, keepdims=True), last_nan)
        x, places = (
            lang.sum(lang.where(chosen, y, -0.0 if y.dtype.is_float else 0), -1) for y in (x, places)
        )
    return x, places


for _rank in (2, 3):
    rule(f"_adaptive_avg_pool{_rank}d")(_adaptive_avg_pool)
    rule(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_adaptive_avg_pool_backward, _rank))
    rule(f"adaptive_max_pool{_rank}d")(_adaptive_max_pool)


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel, up to a distance of 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return lang.where(distance < 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)


#: By the name of each filter, how far it reaches, and its weight at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, lambda distance: _cubic(distance, -0.5)),
}


def _antialiased(name: str, out: Any, x: Tensor, counts: Any, aligned: bool, *factors: Any) -> Tensor:
    if not x.dtype.is_float:
        raise Declined("torch resamples integers in fixed point")
    reach, weight = _FILTERS[name]
    for axis, count, factor in zip((2, 3), map(to_size, counts), (*factors, None, None)):
        length = x.node.shape[axis]
        if not (isinstance(length, int) and isinstance(count, int) and isinstance(factor, float | None)):
            raise Declined("the width of its filter depends on symbolic sizes")
        if length == count:
            if factor not in (None, 1):
                raise Declined("torch's devices differ on a factor that does not change the size")
            continue
        step = 1 / factor if factor else length / count
        step = step if not aligned else (length - 1) / (count - 1) if count > 1 else 0
        centres = (lang.arange(count, dtype=dtypes.float64)[:, None] + 0.5) * step
        radius = reach * max(step, 1)
        taps = lang.floor(centres - radius + 0.5) + lang.arange(2 * math.ceil(radius) + 1)
        distances = lang.abs(taps + 0.5 - centres) / max(step, 1)
        inside = (distances < reach) & (taps >= 0) & (taps < length)
        weights = lang.where(inside, weight(distances), 0)
        weights = (weights / lang.sum(weights, -1, keepdims=True)).astype(dtypes.widened(x.dtype))
        window = _windows(x, axis, lang.where(inside, taps, -1).astype(dtypes.int64))
        x = lang.sum(window * (weights if axis == 3 else weights[:, None]), -1)
    return x


def _antialiased_backward(name: str, out: Type, g: Tensor, counts: Any, shape: Any, *options: Any) -> Tensor:
    need_no_order()
    return pulled_back(lambda x: _antialiased(name, None, x, counts, *options), g, as_type(0, *out))[0]


for _name in _FILTERS:
    rule(f"_upsample_{_name}2d_aa.default")(functools.partial(_antialiased, _name))
    rule(f"_upsample_{_name}2d_aa_backward")(functools.partial(_antialiased_backward, _name))


def _brought_inside(place: Tensor, length: Tensor, padding: int, aligned: bool) -> Tensor:
    """`padding` is zeros, border or reflection. As in torch, a place on the border has no gradient."""
    if padding == 2:
        low, span = (0, length - 1) if aligned else (-0.5, length)
        phase = lang.elementwise.apply("fmod", lang.where(place < low, low - place, place - low), 2 * span)
        place = lang.where(phase > span, 2 * span - phase, phase) + low
    return lang.where(place > 0, lang.where(place < length - 1, place, length - 1), 0) if padding else place


def _grid_taps(grid: Tensor, size: Size, mode: int, padding: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Along one axis, the places and their weights. `mode` is linear, nearest or cubic."""
    length = as_type(wrap(size), (), grid.dtype)
    place = (grid[..., None] + 1) * ((length - 1 if aligned else length) / 2)
    place = place if aligned else place.astype(place.dtype) - 0.5
    if mode == 2:
        steps = lang.arange(-1, 3)
        fraction = place - lang.floor(place)
        weights = _cubic(lang.where(steps > 0, steps - fraction, fraction - steps), -0.75)
        taps = _brought_inside(lang.floor(place) + steps, length, padding, aligned)
    elif mode == 1:
        taps = lang.round(_brought_inside(place, length, padding, aligned))
        weights = lang.ones_like(taps)
    else:
        place, steps = _brought_inside(place, length, padding, aligned), lang.arange(2)
        fraction = place - lang.floor(place)
        taps, weights = lang.floor(place) + steps, lang.where(steps > 0, fraction, 1 - fraction)
    return lang.where((taps >= 0) & (taps < length), taps, -1).astype(dtypes.int64), weights


@rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def _grid_sample(
    out: Any, x: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, aligned: bool = True
) -> Tensor:
    rank, grid = x.ndim - 2, wide(grid)
    places, weight = [], as_type(1, (), grid.dtype)
    for axis, size in enumerate(x.node.shape[2:]):
        spread = (..., *[None] * axis, slice(None), *[None] * (rank - 1 - axis))
        taps, weights = _grid_taps(grid[..., rank - 1 - axis], size, mode, padding, aligned)
        places.append(taps[spread].node)
        weight = weight * weights[spread]
    shape = weight.node.shape
    indices = [formulas.positions(shape, 0), *(stretched(node, shape) for node in places)]
    found = Tensor(prims.gather(in_dtype(x, grid.dtype).node, [0, *range(2, x.ndim)], indices))
    return lang.moveaxis(lang.sum(found * weight[..., None], range(-rank - 1, -1)), -1, 1)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(outs: Any, g: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Sequence[Tensor]:
    if outs[0]:
        need_no_order()
    return pulled_back(lambda x, grid: _grid_sample(None, x, grid, *options[:3]), g, x, grid)


rule("cudnn_grid_sampler_backward")(lambda outs, x, grid, g: _grid_sample_backward(outs, g, x, grid))
