"""Attention's weights on a GPU, whose hot loop has no instruction to spare.

Powers of two take one instruction, so the scores' scale and log2(e) go into one fused multiply-add.
"""

from __future__ import annotations

import math

from tdsl.codegen.builder import Builder
from tdsl.ir.tile import Value

LOG2_E = math.log2(math.e)
#: From here on, rounding an exponent can change a power by more than a factor of √2.
_HUGE = 2.0**23


def _is_number(x: Value, low: float, high: float) -> bool:
    return x.op == "const" and low <= x.param <= high


def unscaled(build: Builder, x: Value) -> tuple[Value, float]:
    """(y, c) with x = y * c, where c is a modest positive number. It looks through masks of -inf."""
    for kept, other in ((-2, -1), (-1, -2)) if x.op in ("mul", "where") else ():
        if x.op == "mul" and _is_number(x.args[other], 2.0**-16, 2.0**16):
            y, factor = unscaled(build, x.args[kept])
            return y, factor * x.args[other].param
        if x.op == "where" and _is_number(x.args[other], -math.inf, -math.inf):
            args = list(x.args)
            args[kept], factor = unscaled(build, args[kept])
            return build.op("where", *args), factor
    return x, 1.0


def scaled_once(build: Builder, x: Value) -> Value:
    y, factor = unscaled(build, x)
    return x if y is x else build.op("mul", y, build.const(factor, x.dtype))


def _is_tame(x: Value) -> bool:
    """Whether nothing, such as a large finite mask, has been added to a product or to a capped one."""
    if x.op == "where":
        return all(_is_tame(arg) or _is_number(arg, -math.inf, -math.inf) for arg in x.args[1:])
    is_capped = (
        x.op == "fma" and [arg.op for arg in x.args[0].args] == ["rsqrt"] * 2 and x.args[2].op == "const"
    )
    return is_capped or x.op in ("dot", "result", "tanh")


def _exponent(build: Builder, x: Value) -> Value:
    """x * log2(e). What is subtracted from a whole row is multiplied once for that row."""

    def times(y: Value, factor: float) -> Value:
        return build.op("mul", y, build.const(factor, y.dtype))

    def less_row(y: Value) -> bool:
        return y.op == "sub" and len(y.args[1].axes) < len(y.axes)

    if x.op == "minimum" and x.args[1].op == "const":
        return build.op(
            "minimum", _exponent(build, x.args[0]), build.const(x.args[1].param * LOG2_E, x.dtype)
        )
    if not less_row(x):
        return times(x, LOG2_E)
    scores, row = x.args
    if less_row(scores) and _is_tame(unscaled(build, scores.args[0])[0]):
        scores, row = scores.args[0], build.op("add", scores.args[1], row)
    y, factor = unscaled(build, scores)
    if not (_is_tame(y) or less_row(y)):  # a huge peak must cancel before anything rounds
        return times(x, LOG2_E)
    return build.op("fma", y, build.const(factor * LOG2_E, x.dtype), times(row, -LOG2_E))


def weight(build: Builder, x: Value, narrow: bool) -> Value:
    """exp(x), where x comes from scores. Those of `narrow` operands have digits to spare."""
    return build.exp2(_exponent(build, x) if narrow else build.op("mul", x, build.const(LOG2_E, x.dtype)))


def capped(build: Builder, x: Value) -> Value:
    """tanh(x), to within 2⁻²⁰ of 1 rather than of itself."""
    y, factor = unscaled(build, x)
    power = build.exp2(build.op("mul", y, build.const(2 * factor * LOG2_E, x.dtype)))
    root = build.op("rsqrt", build.op("add", power, build.const(1, x.dtype)))  # a quotient costs more
    return build.op("fma", build.op("mul", root, root), build.const(-2, x.dtype), build.const(1, x.dtype))


def rate_and_base(build: Builder, peak: Value, factor: float) -> tuple[Value, Value]:
    """For a row whose weights are 2 ** (score * rate - base): `factor` * log2(e), and `peak` times that.

    The rounding of the base cancels in the end, but for a huge peak the weights would overflow first. Such
    scores have no digits after the point, so there the rate is a power of two, which rounds nothing. It is at
    most `factor`, so that nothing overflows.
    """
    usual = factor * LOG2_E
    exact = build.const(2.0 ** math.floor(math.log2(factor)), peak.dtype)
    modest = build.op("lt", build.op("abs", peak), build.const(_HUGE / usual, peak.dtype))
    rate = build.op("where", modest, build.const(usual, peak.dtype), exact)
    return rate, build.op("mul", peak, rate)
