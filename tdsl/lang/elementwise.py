"""The elementwise functions, with promotion and broadcasting."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir import DType, Node, control, dtypes, formulas, prims, sizes
from tdsl.ir.dtypes import rounded
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.errors import DTypeError
from tdsl.lang import operands, trace
from tdsl.lang.dims import Dim, wrap
from tdsl.lang.operands import Number, as_node, is_weak, kind_of, operand, to_dtype, to_size
from tdsl.lang.stored import is_stored
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bitcast",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "ceil", "clip", "conj", "copysign", "cos", "cosh", "divide", "equal", "erf", "exp", "expm1", "floor",
    "floor_divide", "greater", "greater_equal", "hypot", "isfinite", "isinf", "isnan", "less", "less_equal",
    "log", "log1p", "log2", "log10", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "maximum", "minimum", "multiply", "negative", "nextafter", "not_equal", "positive", "pow", "real",
    "reciprocal", "remainder", "require", "round", "rsqrt", "sigmoid", "sign", "signbit", "sin", "sinh",
    "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip

#: What arithmetic means when every operand is a bool, as in torch.
_ON_BOOLS = {"add": "or", "mul": "and"}


def _dtype_for(op: str, name: str, values: list[Tensor | Number]) -> DType:
    rule = ELEMENTWISE[op]
    for value in values:
        if isinstance(value, Tensor) and op != "where":
            operands.need_arithmetic(value.dtype, name)
    dtype = operands.common_dtype(values)
    if rule.kinds == ("float",) and not dtype.is_float:
        dtype = dtypes.float32
    if rule.compares and dtype.kind != "float":
        narrow = dtype.kind in rule.kinds and all(
            not x.weak if isinstance(x, Tensor) else operands.holds(dtype, x) for x in values
        )
        dtype = dtype if narrow else dtypes.int64
    if dtype.kind not in rule.kinds:
        given = " and ".join(str(x.dtype) if isinstance(x, Tensor) else repr(x) for x in values)
        advice = "Use ~, ^ or astype." if dtype.kind == "bool" else "Use astype first."
        raise DTypeError._here(f"{name} takes {' or '.join(rule.kinds)} tensors, not {given}", advice)
    return dtypes.float64 if dtype.is_float and all(map(is_weak, values)) else dtype


def _as_compared(value: Tensor | Number, dtype: DType, beside: Sequence[Node]) -> Tensor | Number:
    """A Python number as it is compared in `dtype`, by kernels and by the float64 reference alike.

    It rounds to 16 bits only `beside` stored values.
    """
    if not is_weak(value) or not (isinstance(value, Tensor) or operands.holds(dtype, value)):
        return value
    if not isinstance(value, Tensor) and rounded(value, dtype) == value:
        return value
    if not (dtype.is_narrow and beside and all(map(is_stored, beside))):
        if kind_of(value) != "float":
            return value
        dtype = dtypes.float32
    return Tensor(prims.astype(value.node, dtype)) if isinstance(value, Tensor) else rounded(value, dtype)


def apply(op: str, *args: Any, name: str = "", unrounded: bool = False) -> Tensor:
    """The primitive `op` on promoted, broadcast operands. `name` is what users call it.

    An `unrounded` comparison never rounds a Python number to 16 bits.
    """
    values = [operand(arg) for arg in args]
    condition = [values.pop(0)] if op == "where" else []
    if op in _ON_BOOLS and all(kind_of(value) == "bool" for value in values):
        op = _ON_BOOLS[op]
    dtype = _dtype_for(op, name or op, values)
    given = [value.node for value in (*condition, *values) if isinstance(value, Tensor)]
    shape = operands.broadcast_shapes(given, name or op)
    weak = all(map(is_weak, values))
    if dtype.is_float and shape and weak:
        dtype = dtypes.float32
    if ELEMENTWISE[op].compares and dtype.is_float and dtype is not dtypes.float64:
        beside = [x.node for x in values if isinstance(x, Tensor) and not x.weak and not unrounded]
        values = [_as_compared(value, dtype, beside) for value in values]
    # A size may not fit a narrow dtype, and these would not merely wrap round as a sum does.
    narrow = dtype.kind == "int" and dtype.itemsize < 4 and op in ("maximum", "minimum", "floordiv", "mod")
    if narrow and any(isinstance(x, Tensor) and x.weak for x in values):
        wide = (Tensor(operands.converted(x, dtypes.int64)) for x in values)
        return operands.in_dtype(apply(op, *wide, name=name), dtype)
    nodes = [operands.converted(value, dtypes.bool, shape) for value in condition]
    nodes += [operands.converted(value, dtype, shape) for value in values]
    result = prims.elementwise(op, *(operands.broadcast(node, shape) for node in nodes))
    return Tensor(result, weak and not shape and result.dtype.kind != "bool")


def _named(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return trace.named(name, function, f"Elementwise `{name}`.")


def _unary(name: str, op: str = "") -> Callable[..., Tensor]:
    return _named(name, lambda x, /: apply(op or name, x, name=name))


def _binary(name: str, op: str = "") -> Callable[..., Tensor]:
    return _named(name, lambda x1, x2, /: apply(op or name, x1, x2, name=name))


def _rounding(name: str) -> Callable[..., Tensor]:
    return _named(name, lambda x, /: apply(name, x) if _is_float(x) else _tensor(x))


def _logical(name: str, op: str) -> Callable[..., Tensor]:
    return _named(name, lambda x1, x2, /: apply(op, truth(x1), truth(x2), name=name))


def _is_float(*values: Any) -> bool:
    return any(kind_of(operand(value)) == "float" for value in values)


def _tensor(value: Any) -> Tensor:
    """A tensor, which is weak if `value` is a Python number."""
    value = operand(value)
    return value if isinstance(value, Tensor) else Tensor(operands.held(value), weak=kind_of(value) != "bool")


def truth(x: Any) -> Tensor:
    x = _tensor(x)
    return x if x.dtype is dtypes.bool else x != 0


sqrt, rsqrt, exp, expm1, log, log1p = map(_unary, ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
abs, erf, sigmoid, log2, log10 = map(_unary, ("abs", "erf", "sigmoid", "log2", "log10"))
floor, ceil, round = map(_rounding, ("floor", "ceil", "round"))
add, atan2, hypot, copysign = map(_binary, ("add", "atan2", "hypot", "copysign"))
negative = _unary("negative", "neg")
subtract = _binary("subtract", "sub")
multiply = _binary("multiply", "mul")
divide = _binary("divide", "div")
equal = _binary("equal", "eq")
not_equal = _binary("not_equal", "ne")
less = _binary("less", "lt")
less_equal = _binary("less_equal", "le")
greater = _named("greater", lambda x1, x2, /: apply("lt", x2, x1, name="greater"))
greater_equal = _named("greater_equal", lambda x1, x2, /: apply("le", x2, x1, name="greater_equal"))
bitwise_invert = _unary("bitwise_invert", "not")
bitwise_and = _binary("bitwise_and", "and")
bitwise_or = _binary("bitwise_or", "or")
bitwise_xor = _binary("bitwise_xor", "xor")
bitwise_left_shift = _binary("bitwise_left_shift", "shl")
bitwise_right_shift = _binary("bitwise_right_shift", "shr")
logical_and = _logical("logical_and", "and")
logical_or = _logical("logical_or", "or")
logical_xor = _logical("logical_xor", "xor")
logical_not = _named("logical_not", lambda x, /: ~truth(x))
positive, real, conj = (_named(name, lambda x, /: _tensor(x)) for name in ("positive", "real", "conj"))
square = _named("square", lambda x, /: multiply(x, x))
reciprocal = _named("reciprocal", lambda x, /: divide(1, x))
isnan = _named("isnan", lambda x, /: not_equal(x, x))
isinf = _named("isinf", lambda x, /: abs(x) == math.inf if _is_float(x) else not_equal(x, x))
isfinite = _named("isfinite", lambda x, /: abs(x) < math.inf if _is_float(x) else equal(x, x))
signbit = _named("signbit", lambda x, /: copysign(1.0, x) < 0)


def _extreme(op: str, of_sizes: Callable[[Any, Any], Any], x1: Any, x2: Any) -> Any:
    if any(isinstance(x, Dim) for x in (x1, x2)) and all(isinstance(x, Dim | int) for x in (x1, x2)):
        return wrap(of_sizes(to_size(x1), to_size(x2)))
    return apply(op, x1, x2)


@operation
def maximum(x1: Any, x2: Any, /) -> Tensor:
    """The greater of each pair, or NaN. Of two sizes it gives a size."""
    return _extreme("maximum", sizes.maximum, x1, x2)


@operation
def minimum(x1: Any, x2: Any, /) -> Tensor:
    """The lesser of each pair, or NaN. Of two sizes it gives a size."""
    return _extreme("minimum", sizes.minimum, x1, x2)


@operation
def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    """`x1` where `condition` holds, else `x2`."""
    return apply("where", truth(condition), x1, x2)


@operation
def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x` held within the bounds. At a bound the gradient is all `x`'s, as in torch."""
    x = _tensor(x)
    for bound, is_lower in ((min, True), (max, False)):
        if bound is None:
            continue
        number = operand(bound)
        if isinstance(number, int) and not operands.holds(x.dtype, number) and (number > 0) != is_lower:
            continue
        # Rounded to 16 bits, a lower bound such as 1e-12 would let 0 through.
        outside = apply("lt", *((x, number) if is_lower else (number, x)), name="clip", unrounded=True)
        may_be_nan = isinstance(number, Tensor) or number != number
        x = where(outside | isnan(number) if may_be_nan else outside, number, x)
    return x


@operation
def sign(x: Any, /) -> Tensor:
    """-1, 0 or 1; NaN for NaN."""
    x = _tensor(x)
    if x.dtype is dtypes.bool:
        return x
    above, below = (Tensor(prims.convert(side.node, x.node.dtype), x.weak) for side in (x > 0, x < 0))
    return where(isnan(x), x, above - below) if x.dtype.is_float else above - below


@operation
def trunc(x: Any, /) -> Tensor:
    """Rounds towards zero."""
    return where(less(x, 0), ceil(x), floor(x)) if _is_float(x) else _tensor(x)


def _wraps_round(rest: Tensor, divisor: Any) -> Tensor:
    """Where a truncated division's remainder has the wrong sign for a floored one."""
    return (rest != 0) & ((rest < 0) != less(divisor, 0))


@operation
def remainder(x1: Any, x2: Any, /) -> Tensor:
    """`x1 % x2`, which has the sign of `x2`."""
    if not _is_float(x1, x2):
        return apply("mod", x1, x2, name="remainder")
    rest = apply("fmod", x1, x2, name="remainder")
    zero = copysign(rest, x2) - (0.0 - rest)  # the second term only carries the gradient
    return where(_wraps_round(rest, x2), rest + x2, where(rest == 0, zero, rest))


@operation
def floor_divide(x1: Any, x2: Any, /) -> Tensor:
    """`x1 // x2`. For floats it agrees with `remainder`, which `floor(x1 / x2)` would not."""
    if not _is_float(x1, x2):
        return apply("floordiv", x1, x2, name="floor_divide")
    rest = apply("fmod", x1, x2, name="floor_divide")
    whole = subtract(x1, rest) / x2
    whole = round(where(_wraps_round(rest, x2), whole - 1, whole))
    quotient = divide(x1, x2)
    result = where(equal(x2, 0), quotient, where(whole == 0, copysign(whole, quotient), whole))
    return Tensor(control.stop_gradient(result.node), result.weak)


@operation
def pow(x1: Any, x2: Any, /) -> Tensor:
    """`x1 ** x2`. An integer to a negative power is truncated, as in torch."""
    base, exponent = _tensor(x1), operand(x2)
    operands.need_arithmetic(base.dtype, "pow")
    if isinstance(exponent, Tensor) or base.dtype is dtypes.bool:
        return apply("pow", base, exponent)
    whole = not base.dtype.is_float
    if isinstance(exponent, float) and whole:
        base = base * 1.0
    if exponent == 0.5:  # the square root at -0 and -inf too, as in NumPy and torch
        return sqrt(base)
    if exponent == -0.5:  # unlike a root, a power takes -0 for 0 and -inf for inf
        return rsqrt(base if whole else where(base == -math.inf, math.inf, base + 0.0))
    if exponent not in (1, 2, 3, 4) and not (base.dtype.is_float and exponent in (-1, -2)):
        return apply("pow", base, exponent)
    count = int(builtins.abs(exponent))
    power = base if count == 1 else base * base
    power = power if count <= 2 else power * (base if count == 3 else power)
    if exponent == -2:  # the same value, but with a slope at 0, so that the pole's gradient is not inf * 0
        power = where(base == 0, base * copysign(1.0, base), power)
    return power if exponent > 0 else 1 / power


@operation
def logaddexp(x1: Any, x2: Any, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    x1, x2 = (x if _is_float(x1, x2) else multiply(x, 1.0) for x in (x1, x2))
    gap = subtract(x1, x2)
    # At a tie this takes one side whole. With `maximum` and `abs`, the second derivative would be lost.
    total = where(gap < 0, x2, x1) + log1p(exp(where(gap < 0, gap, -gap)))
    return where(isnan(gap), add(x1, x2), total)


@operation
def nextafter(x1: Any, x2: Any, /) -> Tensor:
    """The next value of the dtype after `x1`, towards `x2`. Where it moves, it has the gradient of `x1`."""
    nodes = [operands.need_kind(node, ["float"], "nextafter") for node in operands.promote(x1, x2)]
    dtype = nodes[0].dtype
    start, goal = (Tensor(prims.astype(node, dtype)) for node in nodes)
    bits = Tensor(prims.bitcast(start.node, dtypes.INTEGERS[dtype.itemsize]))
    sign_bit = -(1 << (8 * dtype.itemsize - 1))
    stepped = where((start < goal) == (start > 0), bits + 1, bits - 1)
    least = where(goal < 0, bits & 0 | sign_bit, 0) | 1
    moved = Tensor(prims.bitcast(where(start == 0, least, stepped).node, dtype))
    arrived = start == goal
    result = where(isnan(start) | isnan(goal), math.nan, where(arrived, goal, moved))

    def backward(cotangents: list[Node]) -> control.Fragment:
        return [formulas.op("where", arrived.node, 0, cotangents[0])], []

    primal = operands.broadcast(start.node, result.node.shape)
    return Tensor(control.pick(control.custom_vjp([result.node], [primal], [], backward), 0))


@operation
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` in `dtype`. This always rounds, even to the dtype that `x` has."""
    x, dtype = _tensor(x), to_dtype(dtype)
    if dtype is dtypes.bool:
        return truth(astype(x, dtypes.float32) if x.dtype.is_float8 else x)
    unchanged = x.node.dtype is dtype and (dtype.is_float8 or not dtype.is_float)
    return Tensor(x.node if unchanged else prims.astype(x.node, dtype))


@operation
def bitcast(x: Any, dtype: Any, /) -> Tensor:
    """The bits of `x` as `dtype`. A narrower one adds a last axis, lowest bits first; a wider takes it."""
    node, dtype = as_node(x), to_dtype(dtype)
    if node.dtype is dtype:
        return astype(Tensor(node), dtype)
    if dtypes.bool in (node.dtype, dtype):
        raise DTypeError._here(
            f"bitcast cannot turn {node.dtype} into {dtype}: a bool has no bits", "Use astype."
        )
    own, wanted = (dtypes.INTEGERS[one.itemsize] for one in (node.dtype, dtype))
    if node.op == "bitcast" and node.dtype.is_float:
        node = node.args[0]
    elif node.dtype.is_float:
        node = prims.bitcast(
            node if node.dtype.is_float8 or is_stored(node) else prims.astype(node, node.dtype), own
        )
    bits = Tensor(prims.convert(node, own))
    narrow, wide = sorted(8 * one.itemsize for one in (own, wanted))
    if own.itemsize > wanted.itemsize:
        bits = bits[..., None] >> operands.in_dtype(Tensor(prims.iota(wide // narrow)) * narrow, own)
    elif own is not wanted:
        given = operands.describe(as_node(x))
        problem = f"bitcast to {dtype} needs a last axis of size {wide // narrow}"
        trace.need(node.shape[-1] if node.ndim else 1, "==", wide // narrow, problem, given)
        digits = operands.in_dtype(bits, wanted) & 2**narrow - 1
        bits = functools.reduce(bitwise_or, (digits[..., n] << n * narrow for n in range(wide // narrow)))
    node = prims.convert(bits.node, wanted if dtype.is_float else dtype)
    return Tensor(prims.bitcast(node, dtype) if dtype.is_float else node)


@operation
def require(condition: Any, message: str) -> None:
    """Fails the call with a `CheckError` unless `condition` holds everywhere."""
    node = operands.need_kind(as_node(condition), ["bool"], "require")
    if node.op != "const" or not node["value"]:
        trace.current().effects.append(prims.require(node, str(message)))
