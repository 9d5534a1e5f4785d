"""Resizing an image: interpolation and adaptive pooling, one axis after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

from tdsl import lang
from tdsl.ir import Size, dtypes, formulas, prims, sizes
from tdsl.ir.errors import ShapeError, TraceError, suggestion
from tdsl.ir.shaping import replaced
from tdsl.lang import trace
from tdsl.lang.dims import wrap
from tdsl.lang.operands import (
    addressable,
    as_float,
    as_tensor,
    describe,
    in_dtype,
    listed,
    need_kind,
    to_length,
)
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import constants, operation
from tdsl.nn import pooling
from tdsl.nn.sliding import need_image, per_axis

__all__ = ["adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "interpolate"]

#: For each mode, how many axes it may resize.
_RANKS = {
    **dict.fromkeys(("nearest", "nearest-exact", "area"), (1, 2, 3)),
    **{"linear": (1,), "bilinear": (2,), "bicubic": (2,), "trilinear": (3,)},
}


def windows(x: Tensor, axis: int, taps: Tensor) -> Tensor:
    """`x` at `taps[i, tap]` along `axis`, with the taps last. One that is out of range reads 0."""
    return lang.moveaxis(Tensor(prims.gather(x.node, [axis], [taps.node])), (0, 1), (axis, -1))


def adaptive_taps(length: Size, count: Size) -> tuple[Tensor, Tensor, Tensor]:
    """The taps of each window, of which some may lie beyond it, and where it starts and ends."""
    n, m = wrap(length), wrap(count)
    starts, ends = lang.arange(m) * n // m, (lang.arange(1, m + 1) * n + m - 1) // m
    width = sizes.ceildiv(length, sizes.maximum(count, 1)) + int(sizes.exact_quotient(length, count) is None)
    return starts[:, None] + lang.arange(wrap(width)), starts[:, None], ends[:, None]


def even_widths(x: Tensor, counts: Sequence[Size]) -> list[Any] | None:
    """Those of the windows along its last axes, if `counts` divide them."""
    pairs = zip(x.node.shape[-len(counts) :], counts)
    widths = [wrap(width) for pair in pairs if (width := sizes.exact_quotient(*pair)) is not None]
    return widths if len(widths) == len(counts) else None


def adaptive_average(x: Tensor, counts: Sequence[Size]) -> Tensor:
    pairs = [*zip(x.node.shape[-len(counts) :], counts)]
    if widths := even_widths(x, counts):
        return getattr(pooling, f"avg_pool{len(counts)}d")(x, widths)
    for axis, pair in enumerate(pairs, x.ndim - len(counts)):
        taps, starts, ends = adaptive_taps(*pair)
        total = lang.sum(windows(x, axis, lang.where(taps < ends, taps, -1)), -1)
        x = total / _along(axis, total, (ends - starts)[:, 0])
    return x


def _along(axis: int, x: Tensor, values: Tensor) -> Tensor:
    """A vector that goes with this axis of `x`."""
    return Tensor(formulas.spread(values.node, [axis], x.node.shape))


def _need_elements(x: Tensor, counts: Sequence[Size], what: str) -> None:
    addressable([*x.node.shape[: -len(counts)], *counts])
    for length in x.node.shape[-len(counts) :]:
        trace.need(1, "<=", length, f"{what} cannot resize an empty axis", describe(x.node))


def _adaptive_avg_pool(rank: int) -> Callable[..., Any]:
    what = f"adaptive_avg_pool{rank}d"

    def adaptive_avg_pool(input: Any, output_size: Any) -> Tensor:
        """The means of this many windows along each axis, as in `torch.nn.functional`. None keeps a size."""
        x = as_float(input)
        need_image(x.node, rank, what)
        given = listed(output_size) * (rank if len(listed(output_size)) == 1 else 1)
        if len(given) != rank:
            raise ShapeError._here(f"output_size must be one number or {rank}, not {output_size!r}")
        lengths = x.node.shape[-rank:]
        counts = [old if new is None else to_length(new, "output_size") for old, new in zip(lengths, given)]
        _need_elements(x, counts, what)
        return adaptive_average(x, counts)

    return trace.named(what, adaptive_avg_pool)


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


@constants("scale_factor.*")
@operation
def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`[batch, channels, ...]` with its other axes resized, as in `torch.nn.functional`."""
    if not isinstance(mode, str) or mode not in _RANKS:
        raise TraceError._here(f"interpolate has no mode {mode!r}", suggestion(mode, _RANKS))
    nearest = mode.startswith("nearest")
    x = as_tensor(input)
    if not nearest:
        need_kind(x.node, ["float"], f"{mode} interpolation")
    if x.ndim - 2 not in _RANKS[mode]:
        ranks = " or ".join(str(rank + 2) for rank in _RANKS[mode])
        raise ShapeError._here(f"{mode} interpolation takes a tensor of {ranks} axes, not {describe(x.node)}")
    if align_corners is not None and (nearest or mode == "area"):
        raise TraceError._here(f"align_corners has no meaning for the mode {mode!r}")
    if antialias and mode not in FILTERS:
        raise TraceError._here(f'antialias is for the modes "bilinear" and "bicubic", not {mode!r}')
    counts, factors = _new_sizes(x.node.shape[2:], size, scale_factor)
    _need_elements(x, counts, "interpolate")
    if mode == "area":
        return adaptive_average(x, counts)
    for axis, count, factor in zip(range(2, x.ndim), counts, factors):
        factor = None if recompute_scale_factor else factor
        if count == x.node.shape[axis] and factor in (None, 1):
            continue
        if nearest:
            x = _nearest(x, axis, count, factor, exact=mode != "nearest")
        elif antialias:
            x = antialiased(x, axis, count, factor, mode, bool(align_corners))
        else:
            x = _blended(x, axis, count, factor, mode, bool(align_corners))
    return x


def _new_sizes(lengths: Sequence[Size], size: Any, factor: Any) -> tuple[list[Size], list[float | None]]:
    rank = len(lengths)
    if (size is None) == (factor is None):
        raise TraceError._here("interpolate takes either size or scale_factor")
    if size is not None:
        return per_axis(size, rank, "size", 1), [None] * rank
    factors = listed(factor) * (rank if len(listed(factor)) == 1 else 1)
    if len(factors) != rank or not all(isinstance(one, Real) and 0 < float(one) < 2**56 for one in factors):
        raise ShapeError._here(
            f"scale_factor must be one positive number or {rank}, not {factor!r}",
            "A float argument is a tensor; a float that the function captures is not."
            if any(isinstance(one, Tensor) for one in factors)
            else "",
        )
    counts: list[Size] = []
    for length, one in zip(lengths, factors):
        top, bottom = _ratio(float(one))
        counts.append(math.floor(length * one) if isinstance(length, int) else length * top // bottom)
        trace.need(1, "<=", counts[-1], f"the scale_factor {one} leaves nothing of an axis of {length}")
    return counts, [*map(float, factors)]


def _ratio(factor: float) -> tuple[int, int]:
    """23 and 10 for 2.3."""
    return Fraction(factor).limit_denominator(2**24).as_integer_ratio()


def _step(length: Size, count: Size, factor: float | None) -> tuple[Any, Any]:
    """How far apart the new elements lie among the old, as a fraction."""
    return _ratio(factor)[::-1] if factor else (wrap(length), wrap(count))


def _taken(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """`x` at these `places`, or else at its nearer end."""
    index = lang.clip(places, 0, x.shape[axis] - 1)
    return lang.moveaxis(Tensor(prims.gather(x.node, [axis], [index.node])), 0, axis)


def _nearest(x: Tensor, axis: int, count: Size, factor: float | None, exact: bool) -> Tensor:
    length = x.node.shape[axis]
    if isinstance(copies := sizes.exact_quotient(count, length), int) and factor in (None, copies):
        return Tensor(prims.reshape(lang.repeat(x, copies, axis).node, replaced(x.node.shape, axis, count)))
    # torch rounds twice to float32, which decides the places that fall on a boundary.
    top, bottom = _step(length, count, factor)
    step = (lang.asarray(top, dtypes.float64) / bottom).astype(dtypes.float32)
    places = (lang.arange(wrap(count), dtype=dtypes.float64) + (0.5 if exact else 0)) * step
    return _taken(x, axis, places.astype(dtypes.float32).astype(dtypes.int64))


def cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel, up to a distance of 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return lang.where(distance < 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)


def _blended(x: Tensor, axis: int, count: Size, factor: float | None, mode: str, aligned: bool) -> Tensor:
    """Each place is a whole number of `parts` of an old element, so that none is rounded."""
    index, length = lang.arange(wrap(count)), x.node.shape[axis]
    if aligned:
        places, parts = index * wrap(length - 1), wrap(sizes.maximum(count - 1, 1))
    else:
        top, bottom = _step(length, count, factor)
        places, parts = (2 * index + 1) * top - bottom, 2 * bottom
    places = places if mode == "bicubic" else lang.maximum(places, 0)
    below = places // parts
    fraction = in_dtype(places - below * parts, dtypes.widened(x.dtype)) / parts
    weights = {0: 1 - fraction, 1: fraction}
    if mode == "bicubic":
        weights = {tap: cubic(tap - fraction if tap > 0 else fraction - tap, -0.75) for tap in range(-1, 3)}
    terms = ((_taken(x, axis, below + tap), weight) for tap, weight in weights.items())
    return in_dtype(functools.reduce(lang.add, (y * _along(axis, y, weight) for y, weight in terms)), x.dtype)


#: By the name of each filter, how far it reaches, and its weight at a distance within that.
FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, lambda distance: cubic(distance, -0.5)),
}


def antialiased(x: Tensor, axis: int, count: Size, factor: float | None, mode: str, aligned: bool) -> Tensor:
    """Resized by a filter that widens as the image shrinks."""
    (reach, weight), length = FILTERS[mode], x.node.shape[axis]
    if not (isinstance(length, int) and isinstance(count, int)):
        raise ShapeError._here(f"antialias needs sizes that are numbers, not {length} and {count}")
    step = 1 / factor if factor else length / count
    step = step if not aligned else (length - 1) / (count - 1) if count > 1 else 0
    centres = (lang.arange(count, dtype=dtypes.float64)[:, None] + 0.5) * step
    radius = reach * max(step, 1)
    taps = lang.floor(centres - radius + 0.5) + lang.arange(2 * math.ceil(radius) + 1)
    distances = lang.abs(taps + 0.5 - centres) / max(step, 1)
    inside = (distances < reach) & (taps >= 0) & (taps < length)
    weights = lang.where(inside, weight(distances), 0)
    weights = (weights / lang.sum(weights, -1, keepdims=True)).astype(dtypes.widened(x.dtype))
    window = windows(x, axis, lang.where(inside, taps, -1).astype(dtypes.int64))
    return in_dtype(lang.sum(window * (weights if axis == 3 else weights[:, None]), -1), x.dtype)
