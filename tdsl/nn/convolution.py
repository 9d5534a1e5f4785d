"""Convolutions and their transposes. Each is one contraction over windows that are never stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir import Node, Size, prims, sizes
from tdsl.ir.errors import ShapeError
from tdsl.ir.windows import Slide, convolve
from tdsl.lang import trace
from tdsl.lang.linalg import autocast
from tdsl.lang.operands import addressable, as_node, describe, need_kind, promote, same_size, to_size
from tdsl.lang.tensor import Tensor
from tdsl.nn.sliding import count_windows, need_image, per_axis, slide_over

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


def _operands(input: Any, weight: Any, groups: Any, rank: int, what: str) -> tuple[Node, Node, Size]:
    x, w = map(autocast, promote(input, weight))
    need_image(need_kind(x, ["float", "int"], what), rank, what)
    if w.ndim != rank + 2:
        raise ShapeError._here(f"the weight of {what} needs {rank + 2} axes, not {describe(w)}")
    groups = to_size(groups, "groups")
    trace.need(1, "<=", groups, f"groups must be at least 1, not {groups}")
    problem = f"{groups} groups do not divide the first axis of the weight, {describe(w)}"
    trace.need(w.shape[0] % groups, "==", 0, problem)
    for width in w.shape[2:]:
        trace.need(1, "<=", width, f"the kernel of {what} is empty: {describe(w)}")
    return x, w, groups


def _apply(
    role: str, x: Node, w: Node, bias: Any, shape: Sequence[Size], slides: list[Slide], groups: Size
) -> Tensor:
    """The convolution or its transpose, whose result has `shape` after the batch axis."""
    batch = x.shape[: x.ndim - len(shape)]
    addressable((*batch, *shape))
    x = prims.reshape(x, x.shape if batch else (1, *x.shape))
    a, b = (x, w) if role == "out" else (w, x)
    result = Tensor(
        prims.reshape(convolve(role, a, b, (x.shape[0], *shape), slides, groups), (*batch, *shape))
    )
    if bias is None:
        return result
    offset = as_node(bias)
    if offset.ndim != 1:
        raise ShapeError._here(f"the bias needs one axis, not {describe(offset)}")
    same_size(shape[0], offset.shape[0], "the bias needs one value for each output channel", [w, offset])
    return result + Tensor(prims.reshape(autocast(offset), (shape[0], *[1] * len(slides))))


def _convolution(rank: int) -> Callable[..., Tensor]:
    what = f"conv{rank}d"

    def conv(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> Tensor:
        """As in `torch.nn.functional`. The weight is [out channels, in channels / groups, *kernel]."""
        x, w, groups = _operands(input, weight, groups, rank, what)
        problem = f"{what} needs as many input channels as the weight's second axis times groups"
        same_size(x.shape[-rank - 1], w.shape[1] * groups, problem, [x, w])
        strides, dilations = per_axis(stride, rank, "stride", 1), per_axis(dilation, rank, "dilation", 1)
        if not isinstance(padding, str):
            totals = [2 * size for size in per_axis(padding, rank, "padding", 0)]
        elif padding == "valid" or (padding == "same" and set(strides) == {1}):
            totals = [(width - 1) * d * int(padding == "same") for width, d in zip(w.shape[2:], dilations)]
        else:
            raise ShapeError._here(
                f'padding is numbers, "valid" or, with a stride of 1, "same", not {padding!r}'
            )
        paddings = [total // 2 for total in totals]
        slides = list(map(slide_over, x.shape[-rank:], w.shape[2:], strides, dilations, paddings))
        counts = [
            count_windows(x, axis, w.shape[axis], slide, False, what, after=total - slide.padding)
            for axis, slide, total in zip(range(-rank, 0), slides, totals)
        ]
        return _apply("out", x, w, bias, (w.shape[0], *counts), slides, groups)

    return trace.named(what, conv)


def _transposed(rank: int) -> Callable[..., Tensor]:
    what = f"conv_transpose{rank}d"

    def conv_transpose(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: Any = 1,
        dilation: Any = 1,
    ) -> Tensor:
        """As in `torch.nn.functional`. The weight is [in channels, out channels / groups, *kernel]."""
        x, w, groups = _operands(input, weight, groups, rank, what)
        problem = f"{what} needs as many input channels as the weight's first axis"
        same_size(x.shape[-rank - 1], w.shape[0], problem, [x, w])
        strides, dilations = per_axis(stride, rank, "stride", 1), per_axis(dilation, rank, "dilation", 1)
        slides = list(map(Slide, strides, dilations, per_axis(padding, rank, "padding", 0)))
        extras, lengths = per_axis(output_padding, rank, "output_padding", 0), []
        for axis, slide, extra in zip(range(-rank, 0), slides, extras):
            problem = f"output_padding must be smaller than the stride or the dilation, not {extra}"
            trace.need(extra + 1, "<=", sizes.maximum(slide.stride, slide.dilation), problem)
            reach = (x.shape[axis] - 1) * slide.stride + slide.span(w.shape[axis])
            addressable([reach + slide.stride + slide.dilation])
            lengths.append(reach + extra - 2 * slide.padding)
            problem = f"the padding of {what} leaves {lengths[-1]} elements of an axis of {describe(x)}"
            trace.need(1, "<=", lengths[-1], problem, "Use less padding.")
        return _apply("image", x, w, bias, (w.shape[1] * groups, *lengths), slides, groups)

    return trace.named(what, conv_transpose)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
