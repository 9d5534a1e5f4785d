"""Rules for reductions, running totals and softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tdsl import lang, nn
from tdsl.aten.pointwise import cast
from tdsl.aten.rules import Type, as_type, at_least_1d, rounded, rule, wide
from tdsl.ir import dtypes, prims
from tdsl.lang import reductions
from tdsl.lang.operands import counting, in_dtype
from tdsl.lang.tensor import Tensor


def _axes(x: Tensor, dim: Any) -> Any:
    """To torch, no axes are all of them."""
    return None if not x.ndim or dim == [] or dim == () else dim


def _terms(out: Type, x: Tensor) -> Tensor:
    return cast(Type(x.node.shape, out.dtype), x)


def _total(
    function: Callable[..., Tensor], out: Type, x: Tensor, dim: Any = None, keepdim: bool = False
) -> Tensor:
    total = function(_terms(out, x), _axes(x, dim))
    return total != 0 if out.dtype is dtypes.bool else total


def _reducing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda out, x, dim=None, keepdim=False: function(x, _axes(x, dim))


for _name, _function in {"sum": lang.sum, "mean": lang.mean, "prod": lang.prod}.items():
    rule(_name)(functools.partial(_total, _function))
for _name, _reduce, _find, _pair in (
    ("max", lang.max, lang.argmax, lang.maximum),
    ("min", lang.min, lang.argmin, lang.minimum),
):
    rule(f"{_name}.default a{_name}")(_reducing(_reduce))
    rule(f"arg{_name}")(_reducing(_find))
    rule(f"{_name}.other")(lambda out, *args, f=_pair: f(*(as_type(x, *out) for x in args)))
for _name, _function in {"any": lang.any, "all": lang.all}.items():
    rule(_name)(lambda out, x, dim=None, keepdim=False, f=_function: f(x, dim if x.ndim else None))
for _name, _kind in {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min"}.items():
    rule(f"prims.{_name}")(lambda out, x, dims, kind=_kind, **_: reductions.reduce(kind, x.node, dims, False))


def _extreme(find: Callable[..., Tensor], outs: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The value is read at its index, so that all of its gradient goes there."""
    x = at_least_1d(x)
    index = find(x, dim, keepdims=True)
    chosen = counting(x.node.shape, dim % x.ndim) == index
    return lang.sum(lang.where(chosen, x, -0.0 if x.dtype.is_float else False), dim), index


rule("max.dim")(functools.partial(_extreme, lang.argmax))
rule("min.dim")(functools.partial(_extreme, lang.argmin))


@rule("var.correction")
def _var(out: Any, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    return lang.var(wide(x), _axes(x, dim), correction=1 if correction is None else correction)


@rule("var_mean.correction")
def _var_mean(outs: Any, x: Tensor, dim: Any = None, **options: Any) -> tuple[Tensor, Tensor]:
    return _var(outs, x, dim, **options), lang.mean(x, _axes(x, dim))


rule("prims.var")(lambda out, x, dims, correction=1, **_: _var(out, x, dims, correction=correction))
rule("cumsum")(lambda out, x, dim: lang.cumulative_sum(at_least_1d(_terms(out, x)), axis=dim))
rule("cumprod")(lambda out, x, dim: lang.cumulative_prod(at_least_1d(_terms(out, x)), axis=dim))


rule("_softmax")(lambda out, x, dim, widen: nn.softmax(in_dtype(x, out.dtype), dim))
rule("_log_softmax")(lambda out, x, dim, widen: nn.log_softmax(in_dtype(x, out.dtype), dim))


@rule("_safe_softmax")
def _safe_softmax(out: Type, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = at_least_1d(_terms(out, x))
    return lang.where(reductions.peak(x, dim) == -math.inf, 0, nn.softmax(x, dim))


@rule("_softmax_backward_data")
def _softmax_backward(out: Type, g: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    return y * (g - lang.sum(g * y, _axes(y, dim), keepdims=True))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(out: Type, g: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    return g - lang.exp(y) * lang.sum(g, _axes(y, dim), keepdims=True)


def _norm(differences: Tensor, p: float) -> Tensor:
    size = lang.abs(differences)
    if p == math.inf:
        return reductions.reduce("max", size.node, -1, False)
    return lang.sum(in_dtype(size != 0, size.dtype), -1) if p == 0 else lang.sum(size**p, -1) ** (1 / p)


@rule("_cdist_forward")
def _cdist(out: Type, a: Tensor, b: Tensor, p: float, mode: Any) -> Tensor:
    return _norm(a[..., :, None, :] - b[..., None, :, :], p)


@rule("_cdist_backward")
def _cdist_backward(out: Type, g: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    if g.node.size == 0:
        return as_type(0, *out)
    gap, distances = a[..., :, None, :] - b[..., None, :, :], distances[..., None]
    size, sign = lang.abs(gap), lang.sign(gap)
    if p in (0, 1, math.inf):
        slope = lang.where(rounded(size) == distances if p == math.inf else p == 1, sign, 0)
    else:
        slope = lang.where((distances == 0) | (size == 0), 0, sign * (size / distances) ** (p - 1))
    return lang.sum(g[..., None] * slope, -2)


@rule("_pdist_forward")
def _pdist(out: Type, x: Tensor, p: float = 2) -> Tensor:
    """The pairs are those of the upper triangle, counted from its end."""
    last, left = x.shape[0] - 1, lang.flip(Tensor(prims.iota(*out.shape)))
    row = lang.floor((lang.sqrt(in_dtype(8 * left + 1, dtypes.float64)) - 1) / 2).astype(dtypes.int64)
    return _norm(x[last - 1 - row] - x[last - left + row * (row + 1) // 2], p)
