"""Rules for elementwise operators, casts and checks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tdsl import lang, nn
from tdsl.aten.rules import Declined, Type, as_type, rounded, rule
from tdsl.ir import DType, control, dtypes, prims
from tdsl.lang import operands
from tdsl.lang.tensor import Tensor


def _promoting(function: Callable[..., Any]) -> Callable[..., Any]:
    """A rule whose operands, but for None, all take the type of its result."""
    return lambda out, *args, **options: function(
        *(None if x is None else as_type(x, *out) for x in args), **options
    )


def _scaled(x: Tensor, alpha: Any) -> Tensor:
    return x if isinstance(alpha, int | float) and alpha == 1 else x * as_type(alpha, x.node.shape, x.dtype)


def _truncated(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_float:
        return lang.trunc(rounded(a / b))
    return lang.where(((a < 0) != (b < 0)) & (a % b != 0), a // b + 1, a // b)


def _divide(a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None and a.dtype.is_float:
        return a / b
    return rounded(a) // rounded(b) if rounding_mode == "floor" else _truncated(a, b)


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_float:
        return lang.elementwise.apply("fmod", rounded(a), rounded(b))
    return a - _truncated(a, b) * b


def _sign(x: Tensor) -> Tensor:
    return lang.where(lang.isnan(x), 0, lang.sign(x)) if x.dtype.is_float else lang.sign(x)


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    x, scale = rounded(x), 10.0 ** abs(decimals)
    if not decimals:
        return lang.round(x)
    return lang.round(x * scale) / scale if decimals > 0 else lang.round(x / scale) * scale


def _hardsigmoid(x: Tensor) -> Tensor:
    return lang.clip(x + 3, 0, 6) / 6


def _stepping(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args: function(*map(rounded, args))


#: The operators that `prims` has under the same name.
_SHARED: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(lang, name)
        for names in (
            "acos acosh asin asinh atan atan2 atanh cos cosh sin sinh tan tanh erf exp expm1 hypot log log10",
            "log1p log2 maximum minimum nextafter reciprocal rsqrt sqrt bitwise_and bitwise_or bitwise_xor",
        )
        for name in names.split()
    },
    **{name: _stepping(getattr(lang, name)) for name in ("floor", "ceil", "trunc", "remainder")},
    "abs": lambda x: x if x.dtype is dtypes.bool else lang.abs(x),
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "mul": lang.multiply,
    "div": _divide,
    "neg": lang.negative,
    "fmod": _fmod,
    "round": _round,
    "sign": _sign,
    "exp2": lambda x: 2.0**x,
    "bitwise_not": lang.bitwise_invert,
    "fmax": lambda a, b: lang.where(lang.isnan(a) | (a < b), b, a),
    "fmin": lambda a, b: lang.where(lang.isnan(a) | (b < a), b, a),
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "bitwise_left_shift __lshift__ prims.shift_left": lang.bitwise_left_shift,
    "bitwise_right_shift __rshift__ prims.shift_right_arithmetic": lang.bitwise_right_shift,
    **{f"logical_{name}": getattr(lang, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    **{name: getattr(lang, name) for name in ("sigmoid", "copysign")},
    **{name: getattr(nn, name) for name in ("relu", "gelu", "silu")},
    "leaky_relu": nn.leaky_relu,
    "clamp clamp_min": lambda x, min=None, max=None: lang.clip(x, min, max),
    "clamp_max": lambda x, high: lang.clip(x, None, high),
    "hardtanh": lambda x, low=-1, high=1: lang.clip(x, low, high),
    "angle": lambda x: lang.where(lang.isnan(x), x, lang.where(x < 0, math.pi, lang.zeros_like(x))),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "threshold_backward": lambda g, x, threshold: lang.where(rounded(x) <= threshold, 0, g),
}
for _names, _function in {**{f"{name} prims.{name}": f for name, f in _SHARED.items()}, **_OTHERS}.items():
    rule(_names)(_promoting(_function))


@rule("rsub")
def _rsub(out: Type, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return as_type(b, *out) - _scaled(as_type(a, *out), alpha)


@rule("pow prims.pow")
def _pow(out: Type, base: Any, exponent: Any) -> Tensor:
    known = isinstance(exponent, int | float) and out.dtype is not dtypes.bool
    if known and exponent == -0.5:  # torch takes the root, at -0 and -inf too
        return lang.rsqrt(as_type(base, *out))
    return lang.pow(as_type(base, *out), exponent if known else as_type(exponent, *out))


def compared_as(*values: Any) -> DType:
    """A 0-d tensor, and then a number, counts only if it is of a higher kind than what comes before."""
    ranked = sorted(values, key=lambda x: 2 if operands.is_weak(x) else int(x.ndim == 0))
    first, second = (operands.common_dtype([x]) for x in ranked)
    alike = not operands.is_weak(ranked[1]) and bool(ranked[0].ndim) == bool(ranked[1].ndim)
    return operands.promote_types(first, second) if alike or first.kind != second.kind else first


def _comparison(function: Callable[..., Tensor], out: Type, *values: Any) -> Tensor:
    values = tuple(map(operands.operand, values))
    dtype = compared_as(*values)
    return function(*(rounded(as_type(x, out.shape, dtype)) for x in values))


for _name, _function in {
    **{"eq": lang.equal, "ne": lang.not_equal, "lt": lang.less, "le": lang.less_equal},
    **{"gt": lang.greater, "ge": lang.greater_equal},
}.items():
    rule(f"{_name} prims.{_name}")(functools.partial(_comparison, _function))


@rule("nan_to_num")
def _nan_to_num(out: Type, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    """It guards against overflow, and so must see what 16 bits make of a value."""
    if not x.dtype.is_float:
        return x
    x, most = rounded(x), lang.finfo(x.dtype).max
    ends = lang.where(
        x > 0,
        as_type(most if posinf is None else posinf, *out),
        as_type(-most if neginf is None else neginf, *out),
    )
    return lang.where(
        lang.isnan(x), as_type(0 if nan is None else nan, *out), lang.where(lang.isinf(x), ends, x)
    )


rule("isnan")(lambda out, x: lang.isnan(x))
rule("isinf")(lambda out, x: lang.isinf(rounded(x)))
rule("isfinite prims.isfinite")(lambda out, x: lang.isfinite(rounded(x)))
rule("signbit prims.signbit")(lambda out, x: lang.signbit(x))


@rule("where prims.where")
def _where(out: Type, condition: Tensor, a: Any, b: Any) -> Tensor:
    return lang.where(as_type(condition, out.shape, dtypes.bool), as_type(a, *out), as_type(b, *out))


rule("masked_fill")(lambda out, x, mask, value: _where(out, mask, value, x))
rule("detach detach_copy")(lambda out, x: Tensor(control.stop_gradient(x.node)))


@rule("_to_copy prims.convert_element_type")
def cast(out: Type, x: Any, *_: Any) -> Tensor:
    x = operands.operand(x)
    if isinstance(x, Tensor) and not x.weak and x.dtype is not out.dtype:
        x = (x if out.dtype.is_float else rounded(x)).astype(out.dtype)
    return as_type(x, *out)


rule("copy fill")(lambda out, x, source, non_blocking=False: cast(out, source))


@rule("view.dtype")
def _bitcast(out: Type, x: Tensor, dtype: Any) -> Tensor:
    """torch stretches or shrinks the last axis, where `bitcast` adds or takes one."""
    if x.dtype is out.dtype:
        return x
    x = operands.in_dtype(x, dtypes.uint8) if x.dtype is dtypes.bool else x
    if (count := out.dtype.itemsize // x.dtype.itemsize) > 1:
        x = Tensor(prims.reshape(x.node, (*out.shape, count)))
    return lang.bitcast(x, dtypes.uint8 if out.dtype is dtypes.bool else out.dtype)


@rule("_int_mm")
def _int_mm(out: Type, a: Tensor, b: Tensor) -> Tensor:
    return a.astype(out.dtype) @ b.astype(out.dtype)


@rule("_scaled_mm")
def _scaled_mm(
    out: Type,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Tensor:
    by_rows = scale_a.node.shape == (out.shape[0], 1) and scale_b.node.shape == (1, out.shape[1])
    if not (by_rows or scale_a.node.size == scale_b.node.size == 1) or scale_result is not None:
        raise Declined("its scales are neither one for each operand, nor one for each row and column")
    product = a.astype(dtypes.float32) @ b.astype(dtypes.float32) * scale_a * scale_b
    return product if bias is None else product + bias


@rule("gelu_backward")
def _gelu_backward(out: Type, g: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        scale = 2 * math.sqrt(2 / math.pi)
        gate = lang.sigmoid(x * (scale + scale * 0.044715 * (x * x)))
        return g * (gate + x * (gate * (1 - gate)) * (scale + 3 * scale * 0.044715 * (x * x)))
    density = lang.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return g * (0.5 * (1 + lang.erf(x * math.sqrt(0.5))) + x * density)


@rule("_assert_async")
def _assert(out: None, condition: Tensor, message: str = "an assertion failed") -> None:
    lang.require(lang.elementwise.truth(condition), message)


rule("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")(lambda *_, **__: None)
