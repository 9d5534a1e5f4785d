"""Two markers for sliding windows, which keep their identity only until gradients are expanded.

Differentiating a convolution's views one by one would store a contraction for every window
position and then sum them. As one marker, each of its gradients is again a single contraction
over views, at every order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tdsl.ir import primitives as prims
from tdsl.ir import sizes
from tdsl.ir.graph import Node
from tdsl.ir.sizes import Shape, Size


class Slide(NamedTuple):
    """Along one axis, tap k of window i is at `i*stride + k*dilation - padding`."""

    stride: Size
    dilation: int
    padding: Size


def windows(x: Node, counts: Shape, widths: Shape, slides: Sequence[Slide], fill: float = 0) -> Node:
    """x[…, *spatial] as [*…, *counts, *widths], with `fill` for the taps outside it."""
    first = x.ndim - len(counts)
    for axis, (count, width, slide) in enumerate(zip(counts, widths, slides), first):
        reach = (count - 1) * slide.stride + (width - 1) * slide.dilation + 1
        if slide.padding != 0 or not sizes.at_most(reach, x.shape[axis]):
            x = prims.pad_axis(x, axis, slide.padding, sizes.maximum(reach, 0), fill=fill)
    for axis, (count, width, slide) in enumerate(zip(counts, widths, slides), first):
        x = prims.window(x, axis, count, width, slide.stride, slide.dilation)
    return x


def first_max(x: Node, axes: Sequence[int]) -> Node:
    """The maximum over `axes`, whose whole gradient goes to the first of several ties."""
    plain = prims.reduce("max", x, axes)
    return Node("first_max", (x,), plain.shape, x.dtype, plain.params)


#: The three tensors of a convolution: image[b, g·c, *spatial], weight[g·o, c, *widths], out[b, g·o, *counts].
ROLES = ("image", "weight", "out")


def convolve(role: str, a: Node, b: Node, shape: Shape, slides: Sequence[Slide], groups: int) -> Node:
    """The derivative of sum(out * conv(image, weight)) by the tensor in `role`, which has `shape`.

    `a` and `b` are the other two, in the order of `ROLES`. So "out" is the convolution itself,
    "image" the transposed convolution and "weight" the weights' gradient.
    """
    params = {"role": role, "slides": tuple(map(tuple, slides)), "groups": groups}
    return Node("convolve", (a, b), shape, a.dtype, params)


def as_contraction(node: Node) -> Node:
    """What a `convolve` node stands for."""
    slides, groups = [Slide(*slide) for slide in node["slides"]], node["groups"]
    n, g = len(slides), int(groups > 1)

    def grouped(x: Node, axis: int) -> Node:
        """`x` with the groups of its channel `axis` as a leading axis, if there are several."""
        if not g:
            return x
        split = prims.reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))
        return prims.permute(split, [axis, *(i for i in range(split.ndim) if i != axis)])

    def arranged(x: Node, order: Sequence[int]) -> Node:
        return prims.permute(x, [*range(g), *(g + axis for axis in order)])

    places, taps = range(2, 2 + n), range(2 + n, 2 + 2 * n)
    if node["role"] == "weight":
        image, out = node.args
        view = grouped(windows(image, out.shape[2:], node.shape[2:], slides), 1)
        left, right = arranged(grouped(out, 1), [1, 0, *places]), arranged(view, [0, *places, 1, *taps])
        return prims.reshape(prims.contract(left, right, g, 1 + n), node.shape)
    if node["role"] == "out":
        image, weight = node.args
        left, view = grouped(weight, 0), windows(image, node.shape[2:], weight.shape[2:], slides)
    else:
        weight, view = node.args
        left = arranged(grouped(weight, 0), [1, 0, *places])
        for axis, width, slide in zip(places, weight.shape[2:], slides):
            view = prims.broadcast(prims.reshape(view, (*view.shape, 1)), (*view.shape, width))
            view = prims.pad_axis(view, axis, -slide.padding, node.shape[axis], slide.stride, slide.dilation)
    product = prims.contract(left, arranged(grouped(view, 1), [1, *taps, 0, *places]), g, 1 + n)
    return prims.reshape(prims.permute(product, [g + 1, *range(g + 1), *range(g + 2, g + 2 + n)]), node.shape)
