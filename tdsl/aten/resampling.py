"""Rules for the operators that read an image at other places than its own grid, and their gradients."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tdsl import lang, nn
from tdsl.aten.rules import Declined, Type, as_type, need_no_order, pulled_back, rule, stretched, wide
from tdsl.ir import Size, dtypes, formulas, prims, sizes
from tdsl.lang.dims import wrap
from tdsl.lang.operands import in_dtype, to_size
from tdsl.lang.tensor import Tensor
from tdsl.nn.resampling import (
    FILTERS,
    adaptive_average,
    adaptive_taps,
    antialiased,
    cubic,
    even_widths,
    windows,
)


def _adaptive_avg_pool(out: Any, x: Tensor, counts: Sequence[Any]) -> Tensor:
    return adaptive_average(x, [*map(to_size, counts)])


def _adaptive_avg_pool_backward(rank: int, out: Type, g: Tensor, x: Tensor) -> Tensor:
    if any(sizes.exact_quotient(*pair) is None for pair in zip(out.shape[-rank:], g.node.shape[-rank:])):
        need_no_order()
    return pulled_back(lambda x: _adaptive_avg_pool(None, x, g.shape[-rank:]), g, x)[0]


def _adaptive_max_pool(outs: Any, x: Tensor, counts: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Axis by axis from the last, so that the first of equals is chosen, or the last NaN."""
    axes = range(x.ndim - len(counts), x.ndim)
    if widths := even_widths(x, [*map(to_size, counts)]):
        return getattr(nn, f"max_pool{len(counts)}d")(x, widths, return_indices=True)
    places = Tensor(formulas.ordinals(x.node.shape, axes))
    for axis, count in zip(reversed(axes), reversed(counts)):
        taps, _, ends = adaptive_taps(x.node.shape[axis], to_size(count))
        x, places = (windows(y, axis, lang.minimum(taps, ends - 1)) for y in (x, places))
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


def _antialiased(name: str, out: Any, x: Tensor, counts: Any, aligned: bool, *factors: Any) -> Tensor:
    if not x.dtype.is_float:
        raise Declined("torch resamples integers in fixed point")
    for axis, count, factor in zip((2, 3), map(to_size, counts), (*factors, None, None)):
        length = x.node.shape[axis]
        if not (isinstance(length, int) and isinstance(count, int) and isinstance(factor, float | None)):
            raise Declined("the width of its filter depends on symbolic sizes")
        if length == count:
            if factor not in (None, 1):
                raise Declined("torch's devices differ on a factor that does not change the size")
            continue
        x = antialiased(x, axis, count, factor, name, aligned)
    return x


def _antialiased_backward(name: str, out: Type, g: Tensor, counts: Any, shape: Any, *options: Any) -> Tensor:
    need_no_order()
    return pulled_back(lambda x: _antialiased(name, None, x, counts, *options), g, as_type(0, *out))[0]


for _name in FILTERS:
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
        weights = cubic(lang.where(steps > 0, steps - fraction, fraction - steps), -0.75)
        taps = _brought_inside(lang.floor(place) + steps, length, padding, aligned)
    elif mode == 1:
        taps = lang.round(_brought_inside(place, length, padding, aligned))
        weights = lang.ones_like(taps)
    else:
        place, steps = _brought_inside(place, length, padding, aligned), lang.arange(2)
        fraction = place - lang.floor(place)
        taps, weights = lang.floor(place) + steps, lang.where(steps > 0, fraction, 1 - fraction)
    return lang.where((taps >= 0) & (taps < length), taps, -1).astype(dtypes.int64), weights


def _grid_terms(x: Tensor, places: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """With the channels last. There are places and weights for each axis, which broadcast together."""
    weight = functools.reduce(lang.multiply, weights)
    shape = weight.node.shape
    indices = [formulas.positions(shape, 0), *(stretched(one.node, shape) for one in places)]
    found = Tensor(prims.gather(in_dtype(x, weight.dtype).node, [0, *range(2, x.ndim)], indices))
    return found * weight[..., None]


def _taps_of_axes(
    x: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, aligned: bool = True
) -> list[tuple[Tensor, Tensor]]:
    axes = enumerate(x.node.shape[2:], 1)
    return [_grid_taps(wide(grid)[..., -n], size, mode, padding, aligned) for n, size in axes]


@rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def _grid_sample(out: Any, x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    """Written out, the sum over the taps is part of a map, whose channels share the places and weights."""
    each = (zip(*(lang.unstack(y, axis=-1) for y in pair)) for pair in _taps_of_axes(x, grid, *options))
    terms = (_grid_terms(x, *zip(*tap)) for tap in itertools.product(*each))
    return lang.moveaxis(functools.reduce(lang.add, terms), -1, 1)


def _sampled_at_once(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    """The same from one gather, whose gradient is one scatter."""
    rank, pairs = x.ndim - 2, enumerate(_taps_of_axes(x, grid, *options))
    spread = ([y[..., *[None] * n, :, *[None] * (rank - 1 - n)] for y in pair] for n, pair in pairs)
    return lang.moveaxis(lang.sum(_grid_terms(x, *zip(*spread)), range(-rank - 1, -1)), -1, 1)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(outs: Any, g: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Sequence[Tensor]:
    if outs[0]:
        need_no_order()
    return pulled_back(lambda x, grid: _sampled_at_once(x, grid, *options[:3]), g, x, grid)


rule("cudnn_grid_sampler_backward")(lambda outs, x, grid, g: _grid_sample_backward(outs, g, x, grid))
