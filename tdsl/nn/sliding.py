"""What convolution and pooling share: checking their options and counting their windows."""

from __future__ import annotations

from typing import Any

from tdsl.ir import Node, Size, sizes
from tdsl.ir.errors import ShapeError
from tdsl.ir.windows import Slide
from tdsl.lang import trace
from tdsl.lang.operands import addressable, capped, describe, listed, to_size


def per_axis(value: Any, rank: int, name: str, least: int) -> list[Size]:
    """An option that is one number for all spatial axes, or one for each."""
    values = [to_size(item, name) for item in listed(value)]
    if len(values) not in (1, rank):
        raise ShapeError._here(f"{name} must be one number or {rank}, not {value!r}")
    for item in values:
        trace.need(least, "<=", item, f"{name} must be at least {least}, not {item}")
    return values * (rank // len(values))


def need_image(x: Node, rank: int, what: str) -> None:
    if x.ndim not in (rank + 1, rank + 2):
        spatial = ", ".join(("depth", "height", "width")[-rank:] if rank > 1 else ["length"])
        raise ShapeError._here(
            f"{what} takes [batch, channels, {spatial}], with or without the batch, not {describe(x)}"
        )


def slide_over(length: Size, width: Size, stride: Size, dilation: Size, padding: Size) -> Slide:
    """How windows move along an axis, with no step longer than can matter."""
    reach = length + 2 * padding + Slide(stride, dilation, padding).span(width)
    addressable([reach])
    return Slide(capped(stride, reach), capped(dilation, reach), padding)


def count_windows(
    x: Node, axis: int, width: Size, slide: Slide, ceil_mode: bool, what: str, after: Size
) -> Size:
    """How many windows fit along `axis`, with `slide.padding` before it and `after` behind."""
    span = slide.span(width)
    padded = x.shape[axis] + slide.padding + after
    room = padded + (slide.stride - 1 if ceil_mode else 0)
    problem = f"the window of {what} spans {span}, but the padded input has only {padded} along that axis"
    advice = "Use a smaller kernel or dilation, or more padding."
    trace.need(span, "<=", room, problem, f"input: {describe(x)}", advice)
    count = (room - span) // slide.stride + 1
    if ceil_mode:  # the last window may not start in the padding
        return sizes.minimum(count, sizes.ceildiv(x.shape[axis] + slide.padding, slide.stride))
    return count
