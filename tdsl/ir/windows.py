"""Markers for sliding windows, which keep their identity only until gradients are expanded.

Differentiating a convolution's views one by one would store a contraction for every window
position and then sum them. As one marker, each of its gradients is again a single contraction
over views, at every order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tdsl.ir import primitives as prims
from tdsl.ir import shaping, sizes
from tdsl.ir.formulas import other_axes
from tdsl.ir.graph import Node
from tdsl.ir.rules import primitive
from tdsl.ir.sizes import Shape, Size

_windows, _first_max, _convolve = (
    primitive(name, lambda node, x, *_: [(node.dtype, x.dtype)], marker=True)(None)
    for name in ("windows", "first_max", "convolve")
)


class Slide(NamedTuple):
    """Along one axis, tap k of window i is at `i*stride + k*dilation - padding`."""

    stride: Size
    dilation: Size
    padding: Size

    def span(self, width: Size) -> Size:
        """How many elements a window of `width` taps covers, from its first to its last."""
        return (width - 1) * self.dilation + 1


def windows(x: Node, counts: Shape, widths: Shape, slides: Sequence[Slide], fill: float = 0) -> Node:
    """x[…, *spatial] as […, *counts, *widths], with `fill` for the taps outside it."""
    shape = (*x.shape[: x.ndim - len(counts)], *counts, *widths)
    return Node(_windows, (x,), shape, x.dtype, {"slides": tuple(map(tuple, slides)), "value": fill})


def as_views(node: Node) -> Node:
    """What a `windows` node stands for."""
    (x,), n = node.args, len(node["slides"])
    axes = list(zip(range(x.ndim - n, x.ndim), node.shape[-2 * n : -n], node.shape[-n:], _slides(node)))
    for axis, count, width, slide in axes:
        reach = (count - 1) * slide.stride + slide.span(width)
        if slide.padding != 0 or not sizes.at_most(reach, x.shape[axis]):
            x = prims.pad_axis(x, axis, slide.padding, sizes.maximum(reach, 0), fill=node["value"])
    for axis, count, width, slide in axes:
        repeated = prims.broadcast(prims.reshape(x, (*x.shape, 1)), (*x.shape, width))
        x = prims.slice_axis(repeated, axis, 0, count, slide.stride, slide.dilation)
    return x


def views_behind(x: Node) -> list[Node]:
    """From `x` back to the first value that is no view, without that."""
    found = []
    while x.primitive.view:
        found.append(x)
        x = x.args[0]
    return found


def viewed(x: Node) -> Node:
    """The value behind the views."""
    return views[-1].args[0] if (views := views_behind(x)) else x


def is_sliding(node: Node) -> bool:
    """Whether it is a view that moves along one axis with another's position, as a window does."""
    return node.params.get("skew", 0) != 0


def has_windows(x: Node) -> bool:
    return any(map(is_sliding, views_behind(x)))


def overlap_add(node: Node, values: Node) -> Node:
    """The transpose of a `windows` node: each element is the sum of `values` over the taps that read it."""
    (x,), slides = node.args, _slides(node)
    for axis in reversed(range(x.ndim - len(slides), x.ndim)):
        slide, last = slides[axis - x.ndim], values.ndim - 1
        if slide.stride == 1:
            values = prims.reduce("sum", _landed(values, axis, x.shape[axis], slide), [last])
            continue
        split = _split_taps(values, last, slide)  # […, i, …, j, r]
        phased = prims.permute(split, [*range(axis + 1), last + 1, *range(axis + 1, last + 1)])
        values = prims.reduce("sum", _landed(phased, axis, x.shape[axis], slide), [last + 1])
        values = _interleaved(values, axis, x.shape[axis], slide)
    return values


def _slides(node: Node) -> list[Slide]:
    return [Slide(*slide) for slide in node["slides"]]


# With a stride s, only one tap in s can read a given element. So a transpose works by phases: a tap's
# offset is j*s + r, and tap j of window i lands on element (i + j)*s + r of the padded axis.


def _split_taps(x: Node, axis: int, slide: Slide) -> Node:
    """The taps along `axis` as the two axes j and r."""
    span = slide.span(x.shape[axis])
    shifts, phases = sizes.ceildiv(span, slide.stride), sizes.minimum(span, slide.stride)
    whole = prims.pad_axis(x, axis, 0, shifts * phases, slide.dilation)
    return prims.reshape(whole, shaping.replaced(x.shape, axis, shifts, phases))


def _landed(x: Node, axis: int, length: Size, slide: Slide) -> Node:
    """`x` with windows along `axis` and taps (j, if there is a stride) last, moved to where they land."""
    first = slide.padding // slide.stride
    count = sizes.ceildiv(slide.padding + length, slide.stride) - first
    skew = 0 if x.shape[-1] == 1 else slide.dilation if slide.stride == 1 else 1
    return prims.pad_axis(x, axis, -first, count, 1, skew)


def _interleaved(x: Node, axis: int, length: Size, slide: Slide) -> Node:
    """The `length` elements that lie along `axis` and the phases, which are the axis after it."""
    x = prims.pad_axis(x, axis + 1, 0, slide.stride)
    merged = prims.reshape(x, (*x.shape[:axis], x.shape[axis] * slide.stride, *x.shape[axis + 2 :]))
    return prims.slice_axis(merged, axis, slide.padding % slide.stride, length)


def first_max(x: Node, axes: Sequence[int], eligible: Node | None = None) -> Node:
    """The maximum over `axes`, whose whole gradient goes to the first of the ties that are `eligible`."""
    plain = prims.reduce("max", x, axes)
    return Node(_first_max, (x,) if eligible is None else (x, eligible), plain.shape, x.dtype, plain.params)


#: The three tensors of a convolution: image[b, g·c, *spatial], weight[g·o, c, *widths], out[b, g·o, *counts].
ROLES = ("image", "weight", "out")


def convolve(role: str, a: Node, b: Node, shape: Shape, slides: Sequence[Slide], groups: Size) -> Node:
    """The derivative of sum(out * conv(image, weight)) by the tensor in `role`, which has `shape`.

    `a` and `b` are the other two, in the order of `ROLES`. So "out" is the convolution itself,
    "image" the transposed convolution and "weight" the weights' gradient.
    """
    params = {"role": role, "slides": tuple(map(tuple, slides)), "groups": groups}
    return Node(_convolve, (a, b), shape, a.dtype, params)


def as_contraction(node: Node) -> Node:
    """What a `convolve` node stands for."""
    slides, groups = _slides(node), node["groups"]
    n, g = len(slides), int(groups != 1)
    places, taps = range(2, 2 + n), range(2 + n, 2 + 2 * n)

    def arranged(x: Node, channels: int, order: Sequence[int]) -> Node:
        """`x` with its axes in `order`, after one for the groups of its `channels` if there are several."""
        if not g:
            return prims.permute(x, order)
        split = shaping.replaced(x.shape, channels, groups, x.shape[channels] // groups)
        return prims.permute(prims.reshape(x, split), [channels, *(a + (a >= channels) for a in order)])

    def batch_first(product: Node, order: Sequence[int]) -> Node:
        """Undoes `arranged`, for a result whose `order` has its batch and its channels first."""
        x = prims.permute(product, [g + order[0], *range(g), *(g + axis for axis in order[1:])])
        return prims.reshape(x, (*node.shape[:2], *x.shape[g + 2 :]))

    if node["role"] == "weight":
        image, out = node.args
        view = as_views(windows(image, out.shape[2:], node.shape[2:], slides))
        left, right = arranged(out, 1, [1, 0, *places]), arranged(view, 1, [0, *places, 1, *taps])
        return prims.reshape(prims.contract(left, right, g, 1 + n), node.shape)
    if node["role"] == "out":
        image, weight = node.args
        view = as_views(windows(image, node.shape[2:], weight.shape[2:], slides))
        left, right = arranged(weight, 0, [0, 1, *places]), arranged(view, 1, [1, *taps, 0, *places])
        return batch_first(prims.contract(left, right, g, 1 + n), [1, 0, *places])

    weight, view = node.args
    strided = [axis for axis, slide in zip(places, slides) if slide.stride != 1]
    for axis, slide in zip(places, slides):
        if axis in strided:  # its phases go last
            weight = _split_taps(weight, axis, slide)
            weight = prims.permute(weight, [*other_axes(weight.ndim, [axis + 1]), axis + 1])
        view = prims.broadcast(prims.reshape(view, (*view.shape, 1)), (*view.shape, weight.shape[axis]))
        view = _landed(view, axis, node.shape[axis], slide)
    left = arranged(weight, 0, [1, *range(2 + n, weight.ndim), 0, *places])
    product = prims.contract(left, arranged(view, 1, [1, *taps, 0, *places]), g, 1 + n)
    order = [1 + len(strided), 0]  # of [channels, *phases, batch, *places]
    for axis in places:
        order += [axis + len(strided), *([1 + strided.index(axis)] if axis in strided else [])]
    image = batch_first(product, order)
    for axis in strided:
        image = _interleaved(image, axis, node.shape[axis], slides[axis - 2])
    return image
