"""Rules for matrix products, convolutions, pooling and normalisations, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tdsl import lang, nn
from tdsl.aten.rules import Type, as_type, pulled_back, rule, wide
from tdsl.ir import Node, formulas, prims, shaping, sizes, windows
from tdsl.lang import trace
from tdsl.lang.dims import wrap
from tdsl.lang.operands import in_dtype
from tdsl.lang.tensor import Tensor
from tdsl.nn.pooling import Pool


@rule("mm bmm _int_mm")
def _product(
    out: Type, a: Tensor, b: Tensor, *_: Any, transient: bool = False, turned: bool = False
) -> Tensor:
    """`turned` puts the second operand on the left, where the gradients of keys and values share a kernel."""
    batch = a.ndim - 2
    left, right = (x.node if x.dtype.is_float else prims.convert(x.node, out.dtype) for x in (a, b))
    right = prims.reshape(right, (*left.shape[:batch], left.shape[-1], right.shape[-1]))
    if turned:
        return Tensor(prims.contract(Tensor(right).mT.node, Tensor(left).mT.node, batch, 1)).mT
    product = prims.contract(left, right, batch, 1)
    return Tensor(prims.transient(product) if transient else product)


@rule("addmm baddbmm")
def _add_product(out: Type, x: Tensor, *factors: Any, beta: Any = 1, alpha: Any = 1, **how: Any) -> Tensor:
    product = as_type(_product(out, *factors, **how), *out) * as_type(alpha, *out)
    ignored = isinstance(beta, int | float) and beta == 0  # even if it holds NaN
    return product if ignored else product + as_type(x, *out) * as_type(beta, *out)


@rule("addbmm")
def _add_products(out: Type, x: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    (rows, columns), depth = out.shape, a.node.shape[0] * a.node.shape[2]
    a, b = lang.swapaxes(a, 0, 1), Tensor(prims.reshape(b.node, (depth, columns)))
    return _add_product(out, x, Tensor(prims.reshape(a.node, (rows, depth))), b, **scales)


@rule("convolution")
def _convolution(out: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = weight.ndim - 2
    if transposed:
        function = getattr(nn, f"conv_transpose{rank}d")
        return function(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(nn, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


@rule("convolution_backward")
def _convolution_backward(outs: Any, g: Tensor, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    found = pulled_back(lambda x, w: _convolution(None, x, w, None, *options[:-1]), g, x, weight)
    return *found, lang.sum(g, formulas.other_axes(g.ndim, [1]))


def _max_pool(rank: int, outs: Any, x: Tensor, *options: Any) -> Any:
    options += (None, 0, 1, False)[len(options) - 1 :]
    return getattr(nn, f"max_pool{rank}d")(x, *options, return_indices=True)


def _max_pool_backward(rank: int, out: Type, g: Tensor, x: Tensor, *options: Any) -> Tensor:
    """Each element adds up the windows that chose it, so nothing is scattered."""
    pool = Pool("max_pool", rank, x.node, *options[:-1])
    places = pool.view(formulas.ordinals(x.node.shape, range(x.ndim - rank, x.ndim)), -1)

    def in_each_tap(y: Tensor) -> Node:
        return formulas.unreduce(prims.reshape(y.node, places.shape[:-rank]), pool.taps, places.shape)

    chosen = formulas.op("eq", places, in_each_tap(options[-1]))
    return Tensor(windows.overlap_add(places, formulas.op("where", chosen, in_each_tap(g), 0)))


def _avg_pool(rank: int, out: Any, x: Tensor, *options: Any) -> Tensor:
    pooled = getattr(nn, f"avg_pool{rank}d")(x, *options)
    return pooled if x.dtype.is_float else lang.trunc(pooled)


def _avg_pool_backward(rank: int, out: Type, g: Tensor, x: Tensor, *options: Any) -> Tensor:
    return pulled_back(lambda x: _avg_pool(rank, None, x, *options), g, x)[0]


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_avg_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(functools.partial(_avg_pool_backward, _rank))


def _statistics(x: Tensor, axes: Sequence[int], eps: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the reciprocal of the deviation, with their axes kept."""
    mean = lang.mean(x, axes, keepdims=True)
    centred = x - mean
    variance = lang.mean(centred * centred, axes, keepdims=True)
    return mean, variance, lang.rsqrt(variance + eps)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Tensor, *values: Any) -> list[Any]:
    """Vectors, shaped to go with the channels of `x`."""
    return [None if v is None else in_dtype(v, x.dtype)[(..., *[None] * (x.ndim - 2))] for v in values]


@rule("native_layer_norm")
def _layer_norm(outs: Any, x: Tensor, shape: Sequence[Any], weight: Any, bias: Any, eps: Any) -> Any:
    x = wide(x)
    mean, _, scale = _statistics(x, range(-len(shape), 0), eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


@rule("native_group_norm")
def _group_norm(outs: Any, x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    (*_, groups, eps), x = options, wide(x)
    batch, channels, *rest = x.node.shape
    grouped = Tensor(prims.reshape(x.node, (batch, groups, channels // groups, *rest)))
    mean, _, scale = _statistics(grouped, range(2, grouped.ndim), eps)
    normal = Tensor(prims.reshape(((grouped - mean) * scale).node, x.node.shape))
    return _affine(normal, *_by_channel(x, weight, bias)), mean, scale


@rule("_native_batch_norm_legit_functional native_batch_norm")
def _batch_norm(outs: Any, x: Tensor, *args: Any) -> Any:
    (training, momentum, eps), x = args[4:], wide(x)
    weight, bias, *running = _by_channel(x, *args[:4])
    if training:
        mean, variance, scale = _statistics(x, formulas.other_axes(x.ndim, [1]), eps)
        values = sizes.product(shaping.replaced(x.node.shape, 1))
        if not isinstance(values, int):  # which torch took for granted
            trace.need(2, "<=", values, "batch norm needs more than one value for each channel in training")
        count = lang.multiply(wrap(values), 1.0)
        pairs = zip(running, (mean, variance * (count / (count - 1))))
        running = [None if old is None else momentum * new + (1 - momentum) * old for old, new in pairs]
    else:
        mean, scale = running[0], lang.rsqrt(running[1] + eps)
    return _affine(x - mean, _affine(scale, weight, None), bias), mean, scale, *running


@rule("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(outs: Any, *args: Any) -> Any:
    return _batch_norm(outs, *args[:5], False, *args[5:])


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(outs: Any, *args: Any) -> Any:
    return _batch_norm(outs, *args[:3], None, None, *args[3:])


@rule("native_batch_norm_backward")
def _batch_norm_backward(outs: Any, g: Tensor, x: Tensor, weight: Any, *args: Any) -> Any:
    (training, eps, _), x, g = args[4:], wide(x), wide(g)
    weight, mean, scale = _by_channel(x, weight, *(args[2:4] if training else args[:2]))
    scale = scale if training else lang.rsqrt(scale + eps)
    axes, centred = formulas.other_axes(x.ndim, [1]), x - mean
    total, along = (lang.sum(terms, axes, keepdims=True) for terms in (g, g * centred))
    if training:
        count = wrap(sizes.product(shaping.replaced(x.node.shape, 1)))
        g = g - centred * (along * (scale * scale) / count) - total / count
    return g * _affine(scale, weight, None), along * scale, total


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(outs: Any, g: Tensor, v: Tensor, scale: Tensor, norms: Tensor, dim: int) -> Any:
    along = lang.sum(wide(g) * v, formulas.other_axes(v.ndim, [dim % v.ndim]), keepdims=True)
    scale, norms = (Tensor(prims.reshape(x.node, along.node.shape)) for x in (scale, norms))
    return (g - v * (along / (norms * norms))) * (scale / norms), along / norms
