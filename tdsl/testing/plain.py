"""The part of the language that random programs use, as plain calls of NumPy or torch in float64."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tdsl.ir import dtypes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.testing.derivatives import TRANSFORMS


def widened(x: np.ndarray) -> np.ndarray:
    return x.astype(x.dtype if x.dtype.kind in "biu" else np.float64)


def _astype(x: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """A float remembers its dtype, for `bitcast`. ml_dtypes does not saturate as torch does."""
    own = dtypes.lookup(dtype)
    if own is None or not own.is_float:
        return np.asarray(x).astype(dtype)
    y = (
        dtypes.to_numpy(torch.tensor(np.array(x)).to(own.torch))
        if own.is_float8
        else np.asarray(x).astype(dtype)
    )
    return y.astype(np.dtype(np.float64, metadata={"stored": dtype}))


def _bitcast(x: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    notes: Mapping[str, Any] = x.dtype.metadata or {}
    x = np.array(x, notes.get("stored", x.dtype), order="C")
    y = (x if dtype.itemsize > x.itemsize else x[..., None]).view(dtype)
    return widened(y if dtype.itemsize < x.itemsize else y[..., 0])


def _signed(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy alone would accumulate uint8 in uint64."""
    return lambda x, **options: function(x.astype(np.int64) if x.dtype.kind in "biu" else x, **options)


def _softmax(x: Any, axis: Any) -> Any:
    weights = np.exp(x - np.max(x, axis, keepdims=True, initial=-math.inf))
    return weights / weights.sum(axis, keepdims=True)


def _logsumexp(x: Any, axis: Any, keepdims: bool = False) -> Any:
    top = np.nan_to_num(np.max(x, axis, keepdims=True, initial=-math.inf), posinf=0, neginf=0)
    result = np.log(np.exp(x - top).sum(axis, keepdims=True)) + top
    return result if keepdims else result.squeeze(axis)


def _attention(q: Any, k: Any, v: Any, attn_mask: Any = 0.0, is_causal: bool = False) -> Any:
    scores = q @ k.mT / np.sqrt(q.shape[-1]) + attn_mask
    return _softmax(np.where(np.tri(*scores.shape[-2:]), scores, -math.inf) if is_causal else scores, -1) @ v


def _windows(x: Any, window: tuple[int, ...], dilation: int = 1, fill: float = 0) -> Any:
    width, stride, padding = window
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding)], constant_values=fill)
    return sliding_window_view(padded, (width - 1) * dilation + 1, -1)[..., ::stride, ::dilation]


def _conv1d(x: Any, w: Any, stride: int, padding: int, dilation: int) -> Any:
    return np.einsum("bcik,ock->boi", _windows(x, (w.shape[-1], stride, padding), dilation), w)


def _scan(step: Callable[..., Any], carry: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
    like = np.asarray(step(carry, np.zeros(xs.shape[1:], xs.dtype))[1])
    ys = np.zeros((len(xs), *like.shape), like.dtype)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[i] = step(carry, xs[i])
    return carry, ys


def _grouped_mm(a: Any, b: Any, offs: Any) -> Any:
    out = np.zeros((len(a), b.shape[2]), np.result_type(a, b))
    for start, end, weights in zip([0, *offs], offs, b):
        out[start:end] = a[start:end] @ weights
    return out


def _associative_scan(join: Callable[..., Any], elems: Any, reverse: bool, axis: int) -> Any:
    """A tuple of arrays is stacked."""
    rows = np.moveaxis(np.array(elems), axis + isinstance(elems, tuple), 0)[:: -1 if reverse else 1]
    found = np.array([*itertools.accumulate(rows, join)], rows.dtype).reshape(rows.shape)
    return np.moveaxis(found[:: -1 if reverse else 1], 0, axis + isinstance(elems, tuple))


def _custom_vjp(function: Any) -> Any:
    function.defvjp = lambda fwd, bwd: None
    return function


def _like_torch(name: str) -> Callable[..., Any]:
    """These are defined as torch's."""

    def function(*args: Any, **options: Any) -> Any:
        given = (torch.tensor(np.array(x)) if isinstance(x, np.ndarray | np.generic) else x for x in args)
        return getattr(torch.nn.functional, name)(*given, **options).numpy()

    return function


_TORCHS = """
    adaptive_avg_pool1d adaptive_avg_pool2d avg_pool2d conv2d conv_transpose2d elu glu hardswish
    kl_div logsigmoid max_pool2d mish nll_loss
"""


def _interpolate(x: Any, counts: tuple[int, ...], mode: str, align_corners: bool = False) -> Any:
    """As torch's, but with exact places. torch rounds them, which shows far along an axis."""
    if mode == "nearest":
        return _like_torch("interpolate")(x, counts, mode=mode)
    for count in counts[::-1]:
        new, length = np.arange(count), x.shape[-1]
        scale = 2 * (max(count - 1, 1) if align_corners else count)
        places = 2 * new * (length - 1) if align_corners else (2 * new + 1) * length - count
        left, rest = np.divmod(places if mode == "bicubic" else places.clip(0), scale)
        t, u = rest / scale, (scale - rest) / scale
        weights = {0: u, 1: t}
        if mode == "bicubic":
            weights = {-1: -0.75 * t * u * u, 0: u * (1 + t - 1.25 * t * t)}
            weights |= {1: t * (1 + u - 1.25 * u * u), 2: -0.75 * u * t * t}
        terms = [np.take(x, left + tap, -1, mode="clip") * weight for tap, weight in weights.items()]
        x = np.moveaxis(x if count == length else sum(terms[1:], terms[0]), -1, 2)
    return x


def _top_k(x: Any, k: int, axis: int = -1) -> tuple[Any, Any]:
    order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    order = np.take(order, np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


def _argsort(x: Any, axis: int, descending: bool) -> Any:
    return np.argsort((-x if x.dtype.kind == "f" else ~x) if descending else x, axis, stable=True)


def _bincount(x: Any, weights: Any, length: int) -> Any:
    terms = np.ones_like(x) if weights is None else weights
    return Updated(np.zeros(length, terms.dtype), x).add(terms)


def _uniform(key: Any, shape: tuple[int, ...]) -> Any:
    counter = np.arange(math.prod(shape))
    bits = ELEMENTWISE["philox"].meaning(*np.broadcast_arrays(key[0], counter, key[1], 0))
    return (bits.view(np.uint64) >> np.uint64(40)).reshape(shape) / 2**24


def _require(condition: Any, message: str) -> None:
    assert np.all(condition), message


class Updated:
    """`x.at`"""

    def __init__(self, x: Any, index: Any = ...) -> None:
        self.x, self.index = np.array(x), index

    def __getitem__(self, index: Any) -> Updated:
        return Updated(self.x, index)

    def set(self, value: Any) -> Any:
        self.x[self.index] = value
        return self.x

    def _update(self, function: np.ufunc, value: Any) -> Any:
        function.at(self.x, self.index, np.broadcast_to(value, self.x[self.index].shape).astype(self.x.dtype))
        return self.x

    add, multiply = partialmethod(_update, np.add), partialmethod(_update, np.multiply)
    max, min = partialmethod(_update, np.maximum), partialmethod(_update, np.minimum)


class _Plain(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


xp = _Plain(
    **{dtype.name: dtype.numpy for dtype in dtypes.ALL},
    **{name: _signed(getattr(np, name)) for name in ("sum", "prod", "cumulative_sum", "cumulative_prod")},
    astype=_astype,
    bitcast=_bitcast,
    finfo=lambda dtype: SimpleNamespace(min=float(ml_dtypes.finfo(dtype).min)),
    rsqrt=lambda x: 1 / np.sqrt(x),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    erf=np.vectorize(math.erf, otypes=[np.float64]),
    logsumexp=_logsumexp,
    top_k=_top_k,
    argsort=_argsort,
    sort=lambda x, axis, descending: np.take_along_axis(x, _argsort(x, axis, descending), axis),
    bincount=_bincount,
    scan=_scan,
    associative_scan=_associative_scan,
    call_torch=lambda function, x, out: function(x.copy()),
    custom_vjp=_custom_vjp,
    result_type=lambda x: defaultdict(tuple),  # only for the specs of call_torch
    einsum=lambda *args: np.einsum(*args, optimize=len(args) > 3 and args[1].dtype.kind == "f"),
    **TRANSFORMS,
    cond=lambda holds, yes, no: yes() if holds else no(),
    checkpoint=lambda function: function,
    stop_gradient=lambda x: x,
    require=_require,
    random=SimpleNamespace(uniform=_uniform),
    nn=SimpleNamespace(
        **{name: _like_torch(name) for name in _TORCHS.split()},
        interpolate=_interpolate,
        softmax=_softmax,
        scaled_dot_product_attention=_attention,
        grouped_mm=_grouped_mm,
        conv1d=_conv1d,
        max_pool1d=lambda x, *window: _windows(x, window, fill=-math.inf).max(-1),
        avg_pool1d=lambda x, *window: _windows(x, window).mean(-1),
    ),
)
