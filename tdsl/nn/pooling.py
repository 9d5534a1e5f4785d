"""Max, average and sum pooling: a reduction over windows that are never stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tdsl.ir import Node, dtypes, prims, sizes
from tdsl.ir.errors import ShapeError
from tdsl.ir.formulas import op, ordinals, positions, unreduce
from tdsl.ir.windows import first_max, windows
from tdsl.lang import trace
from tdsl.lang.operands import as_float, as_node, listed, need_kind
from tdsl.lang.tensor import Tensor
from tdsl.nn.sliding import count_windows, need_image, per_axis, slide_over

__all__ = [
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d", "sum_pool1d",
    "sum_pool2d", "sum_pool3d",
]  # fmt: skip


class Pool:
    """Where the windows over the last `rank` axes of `x` lie."""

    def __init__(
        self,
        what: str,
        rank: int,
        x: Node,
        kernel: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil_mode: bool,
    ) -> None:
        need_image(need_kind(x, ["float", "int"], what), rank, what)
        self.widths = tuple(per_axis(kernel, rank, "kernel_size", 1))
        strides = self.widths if stride is None or not listed(stride) else per_axis(stride, rank, "stride", 1)
        options = strides, per_axis(dilation, rank, "dilation", 1), per_axis(padding, rank, "padding", 0)
        self.slides = list(map(slide_over, x.shape[-rank:], self.widths, *options))
        for width, slide in zip(self.widths, self.slides):
            problem = f"the padding of {what} may be half the kernel size, {width}, but is {slide.padding}"
            trace.need(2 * slide.padding, "<=", width, problem)
        self.counts = tuple(
            count_windows(x, axis, width, slide, ceil_mode, what, after=slide.padding)
            for axis, width, slide in zip(range(-rank, 0), self.widths, self.slides)
        )
        self.taps = range(x.ndim, x.ndim + rank)

    def view(self, x: Node, fill: float) -> Node:
        return windows(x, self.counts, self.widths, self.slides, fill)

    def total(self, x: Node) -> Node:
        return prims.reduce("sum", self.view(x, 0), self.taps)

    def population(self, x: Node, with_padding: bool) -> Node:
        """How many elements each window has. Those beyond the padding never count."""
        product = prims.size_value(1)
        for axis, (width, slide) in enumerate(zip(self.widths, self.slides)):
            length, margin = x.shape[axis - len(self.widths)], slide.padding if with_padding else 0
            last = (self.counts[axis] - 1) * slide.stride + width - slide.padding
            if slide.padding == margin and sizes.at_most(last, length + margin):
                product = op("mul", product, prims.size_value(width))
                continue
            start = op("mul", positions(self.counts, axis), prims.size_value(slide.stride))
            stop = op("add", start, prims.size_value(width))
            start = op("maximum", start, prims.size_value(slide.padding - margin))
            stop = op("minimum", stop, prims.size_value(slide.padding + length + margin))
            product = op("mul", product, op("sub", stop, start))
        return prims.convert(product, x.dtype)


def _max_pool(rank: int) -> Callable[..., Any]:
    what = f"max_pool{rank}d"

    def max_pool(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """As in `torch.nn.functional`. The gradient goes to the first maximum of each window."""
        x = as_node(input)
        pool = Pool(what, rank, x, kernel_size, stride, padding, dilation, ceil_mode)
        view = pool.view(x, prims.identity_of("max", x.dtype))
        padded = any(slide.padding != 0 for slide in pool.slides)  # else a window starts on an element
        real = pool.view(prims.const(True, x.shape, dtypes.bool), False) if padded else None
        largest = first_max(view, pool.taps, real)
        if not return_indices:
            return Tensor(largest)
        nowhere = 2**63 - 1
        places = pool.view(ordinals(x.shape, range(x.ndim - rank, x.ndim)), nowhere)
        ties = op("where", op("eq", view, unreduce(largest, pool.taps, view.shape)), places, nowhere)
        # As in torch, the last NaN wins. The complement of its place is the least.
        least = prims.reduce("min", op("where", op("ne", view, view), op("not", places), ties), pool.taps)
        return Tensor(largest), Tensor(op("maximum", least, op("not", least)))

    return trace.named(what, max_pool)


def _avg_pool(rank: int) -> Callable[..., Any]:
    what = f"avg_pool{rank}d"

    def avg_pool(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """As in `torch.nn.functional`."""
        x = as_float(input).node
        pool = Pool(what, rank, x, kernel_size, stride, padding, 1, ceil_mode)
        if divisor_override is None:
            return Tensor(pool.total(x)) / Tensor(pool.population(x, count_include_pad))
        if divisor_override == 0:
            raise ShapeError._here("divisor_override cannot be 0")
        return Tensor(pool.total(x)) / divisor_override

    return trace.named(what, avg_pool)


def _sum_pool(rank: int) -> Callable[..., Any]:
    what = f"sum_pool{rank}d"

    def sum_pool(
        input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False
    ) -> Tensor:
        """The sum of each window; the options are those of average pooling."""
        x = as_node(input)
        return Tensor(Pool(what, rank, x, kernel_size, stride, padding, 1, ceil_mode).total(x))

    return trace.named(what, sum_pool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
sum_pool1d, sum_pool2d, sum_pool3d = map(_sum_pool, (1, 2, 3))
