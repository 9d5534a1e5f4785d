"""Triton expressions: constants, conversions, and each elementwise operation with NumPy's meaning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tdsl.ir import DType, dtypes
from tdsl.ir.tile import Axis

Axes = tuple[Axis, ...]

# How tightly an expression binds.
COMPARISON, BITWISE, SUM, PRODUCT, ATOM = range(5)


@dataclass(frozen=True)
class Expr:
    """Source text for a tensor with one dimension for each of `axes`."""

    text: str
    axes: Axes = ()
    binding: int = ATOM
    #: The number itself, if this is a constant.
    number: float | None = None
    #: An index, which may be narrower than its int64.
    narrow: bool = False
    #: For an offset: a scalar that is still to be added.
    shift: str = ""
    #: For an offset: the axes in whose tails it names their last element again.
    clamped: frozenset[Axis] = frozenset()
    #: The axes in whose tails it is known to be 0.
    zero_tails: frozenset[Axis] = frozenset()

    def __str__(self) -> str:
        return self.text

    def bound(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"

    def over(self, axes: Axes) -> Expr:
        """With a dimension of 1 for each of `axes` that it lacks. A scalar stays one."""
        if not self.axes or self.axes == axes:
            return self
        index = ", ".join(":" if axis in self.axes else "None" for axis in axes)
        return replace(self, text=f"{self.bound(ATOM)}[{index}]", binding=ATOM)


def union(*groups: Sequence[Axis]) -> Axes:
    axes = dict.fromkeys(axis for group in groups for axis in group if axis.tile > 1)
    return tuple(sorted(axes, key=lambda axis: axis.order))


def type_name(dtype: DType) -> str:
    """An 8-bit float is held as its bits, since not every GPU has a type for it."""
    return "tl.int1" if dtype is dtypes.bool else "tl.uint8" if dtype.is_float8 else f"tl.{dtype.name}"


def _literal(number: float) -> str:
    if isinstance(number, float) and not math.isfinite(number):
        return f'float("{number}")'
    return repr(number)


def constant(value: float, dtype: DType, shape: str = "()") -> Expr:
    """A constant with its type spelled out: Triton would take a bare number for 32 bits."""
    if dtype.is_float8:
        return Expr(constant(dtypes.cast(value, dtype).view(np.uint8).item(), dtypes.uint8, shape).text)
    with np.errstate(all="ignore"):
        rounded = np.array(value).astype(dtype.numpy)[()]
    # The shortest decimal that rounds to the same float32.
    number = float(str(np.float32(rounded))) if dtypes.widened(dtype) is dtypes.float32 else rounded.item()
    if number == 0 and math.copysign(1, number) < 0:  # Triton drops the sign of a zero
        text = f"tl.full({shape}, -(2**31), tl.int32).to(tl.float32, bitcast=True).to({type_name(dtype)})"
        return Expr(text)
    if dtype.is_narrow:
        return Expr(f"tl.full({shape}, {_literal(number)}, tl.float32).to({type_name(dtype)})", number=number)
    if number == 0 and shape != "()":
        return Expr(f"tl.zeros({shape}, {type_name(dtype)})", number=number)
    return Expr(f"tl.full({shape}, {_literal(number)}, {type_name(dtype)})", number=number)


def bare(x: Expr, dtype: DType) -> Expr:
    """A constant as a plain number, if beside a tensor of `dtype` that means the same."""
    number = x.number
    if number is None or dtype.itemsize < 4:
        return x
    if not dtype.is_float:
        fits = abs(number) < 2**31
    else:
        fits = number == 0 or not math.isfinite(number) or 2**-126 <= abs(number) < 3.4e38
        fits = fits and (dtype is dtypes.float32 or float(np.float32(number)) == number)
    return Expr(_literal(number), number=number) if fits else x


def cast(x: Expr, dtype: DType, options: str = "") -> Expr:
    # Triton's interpreter leaves loop counters and float arguments as Python numbers, without `to`.
    call = f"{x.bound(ATOM)}.to(" if x.axes else f"tl.cast({x}, "
    return Expr(f"{call}{type_name(dtype)}{options})", x.axes, zero_tails=x.zero_tails)


def as_float8(x: Expr, dtype: DType) -> Expr:
    """The bits `x` in Triton's own type, for a GPU that has it."""
    name = "float8e4nv" if dtype is dtypes.float8_e4m3fn else "float8e5"
    return Expr(f"tl.cast({x}, tl.{name}, bitcast=True)", x.axes)


def convert(x: Expr, source: DType, dtype: DType, has_float8: bool = False) -> Expr:
    if source.is_float8:
        half = cast(as_float8(x, source), dtypes.float16) if has_float8 else call(f"from_{source}", x)
        half = replace(half, zero_tails=x.zero_tails)
        return half if dtype is dtypes.float16 else convert(half, dtypes.float16, dtype)
    if dtype.is_float8:  # a GPU's own conversion never gives an infinity, nor the sign of a NaN
        return call(f"to_{dtype}", x if source is dtypes.float32 else cast(x, dtypes.float32))
    if source.is_float and dtype.kind == "int" and dtype.itemsize < 4:
        x = cast(x, dtypes.int32)  # wraps where the GPU's own conversion would saturate
    elif dtype.is_narrow and source.kind != "float" and source.itemsize < 4:
        x = cast(x, dtypes.float32)
    return cast(x, dtype)


_OPERATORS = {
    **{"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)},
    **{"and": ("&", BITWISE), "or": ("|", BITWISE), "xor": ("^", BITWISE)},
    **{op: (sign, COMPARISON) for op, sign in (("eq", "=="), ("ne", "!="), ("lt", "<"), ("le", "<="))},
}
_BUILT_IN = "abs floor ceil sqrt exp log sigmoid erf sin cos where fma"
_LIBDEVICE = "expm1 log1p tanh tan asin acos atan sinh cosh asinh acosh atanh fmod pow atan2 hypot copysign"
_FUNCTIONS = {
    **{op: f"tl.{op}" for op in _BUILT_IN.split()},
    **{op: f"libdevice.{op}" for op in _LIBDEVICE.split()},
    **{op: op for op in ("maximum", "minimum", "mul_zero", "philox")},
    "round": "libdevice.nearbyint",
    "floordiv": "floor_div",
    "mod": "floor_mod",
    "shl": "shift_left",
    "shr": "shift_right",
}
#: Triton's plain division and square root of float32 are approximate, and x / x must be 1.
_FLOAT32_FUNCTIONS = {
    **{"div": "tl.div_rn", "sqrt": "tl.sqrt_rn", "rsqrt": "tl.rsqrt"},
    **{"exp": "precise_exp", "tanh": "tanh", "log2": "exact_log2", "log10": "exact_log10"},
}
_INTEGER_FUNCTIONS = {"maximum": "tl.maximum", "minimum": "tl.minimum", "pow": "int_pow"}
_TAKE_BARE_NUMBERS = {*_OPERATORS, "where", "fma", "maximum", "minimum"}


def infix(a: Expr, sign: str, b: Expr, binding: int) -> Expr:
    axes = union(a.axes, b.axes)
    a, b = a.over(axes), b.over(axes)
    left, right = (binding, binding + 1) if binding in (SUM, PRODUCT) else (SUM, SUM)
    return Expr(f"{a.bound(left)} {sign} {b.bound(right)}", axes, binding)


def call(function: str, *args: Expr) -> Expr:
    axes = union(*(arg.axes for arg in args))
    return Expr(f"{function}({', '.join(arg.over(axes).text for arg in args)})", axes)


def elementwise(op: str, dtype: DType, *args: Expr) -> Expr:
    """`dtype` is that of the operands."""
    data = args[op == "where" :]
    numbers_suffice = op == "where" and dtype is dtypes.float32
    if op in _TAKE_BARE_NUMBERS and (numbers_suffice or any(arg.number is None for arg in data)):
        args = (*args[: -len(data)], *(bare(arg, dtype) for arg in data))
    result = _spell(op, dtype, *args)
    if op in ("add", "sub", "mul"):
        return replace(result, zero_tails=args[0].zero_tails & args[1].zero_tails)
    return result


def _spell(op: str, dtype: DType, *args: Expr) -> Expr:
    a, b = args[0], args[-1]
    if dtype is dtypes.bool:
        op = {"maximum": "or", "minimum": "and"}.get(op, op)
    special = _FLOAT32_FUNCTIONS if dtype is dtypes.float32 else {} if dtype.is_float else _INTEGER_FUNCTIONS
    if op in special:
        return call(special[op], *args)
    if op in _OPERATORS:
        sign, binding = _OPERATORS[op]
        return infix(a, sign, b, binding)
    if op == "neg" and dtype.is_float:  # Triton 3.6 subtracts from 0, which never gives -0
        return infix(Expr("-1.0"), "*", a, PRODUCT)
    if op == "not" and dtype is dtypes.uint8:  # the interpreter cannot invert one
        return infix(a, "^", Expr("255"), BITWISE)
    if op in ("neg", "not"):
        return Expr(f"{'-' if op == 'neg' else '~'}{a.bound(ATOM)}", a.axes, PRODUCT)
    if op == "sigmoid" and dtype is dtypes.float32:
        below = infix(Expr("1.0"), "+", _spell("exp", dtype, _spell("neg", dtype, a)), SUM)
        return infix(Expr("1.0"), "/", below, PRODUCT)
    if op == "log2":
        return call("whole_log2", call("libdevice.log2", a), a)
    if op == "log10":
        return call("whole_log10", call("libdevice.log10", a))
    if op == "rsqrt":
        return infix(Expr("1.0"), "/", call("tl.sqrt", a), PRODUCT)
    if op in ("shl", "shr") and b.number is not None and 0 <= b.number < 8 * dtype.itemsize:
        return infix(a, "<<" if op == "shl" else ">>", bare(b, dtype), BITWISE)
    if op in ("floordiv", "mod") and b.number is not None and b.number > 0 and dtype is not dtypes.uint8:
        return call("div_down" if op == "floordiv" else "mod_down", a, b)
    return call(_FUNCTIONS[op], *args)


def reduction(kind: str, dtype: DType, x: Expr, axis: Axis) -> Expr:
    """`x`, whose tail is already masked, reduced along `axis`."""
    dimension, rest = x.axes.index(axis), tuple(other for other in x.axes if other is not axis)
    if kind == "prod" or (dtype.is_float and kind != "sum"):  # tl.max and tl.min lose a NaN
        combine = {"prod": "multiply", "max": "maximum", "min": "minimum"}[kind]
        return Expr(f"tl.reduce({x}, {dimension}, {combine})", rest)
    return _narrowed(Expr(f"tl.{kind}({x}, axis={dimension})", rest), dtype)


def prefix(kind: str, dtype: DType, x: Expr, axis: Axis) -> Expr:
    if kind == "max":
        return Expr(f"tl.associative_scan({x}, {x.axes.index(axis)}, maximum)", x.axes)
    return _narrowed(Expr(f"tl.cum{kind}({x}, axis={x.axes.index(axis)})", x.axes), dtype)


def _narrowed(x: Expr, dtype: DType) -> Expr:
    """Triton reduces small integers in 32 bits."""
    return cast(x, dtype) if dtype.itemsize < 4 else x
