"""Recognises the widening of quantised weights, for which there are quicker ways to the same numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence

from tdsl.ir import dtypes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.tile import Axis, Value

TABLE = 16  # entries that are looked up in registers
_LARGEST_CODE = 1023
_DEEPEST = 8
_SURPLUS = {dtypes.float16: 2.0**13, dtypes.bfloat16: 2.0**16}  # the digits that float32 has beyond each
_TRAP = 2.0**122  # times a scale of 64 or more it overflows, as float16 might with the largest code


def least_code(value: Value) -> int | None:
    """If it is a field of four bits: the least that it can be."""
    if value.dtype.kind != "int" or value.dtype.itemsize == 8 or value.op not in ("and", "shr"):
        return None
    number = value.args[1].param if value.args[1].op == "const" else -1
    if value.op == "and":
        return 0 if 0 <= number < TABLE else None
    bits = 8 * value.dtype.itemsize
    return (0 if value.dtype is dtypes.uint8 else -8) if bits - 4 <= number < bits else None


def chain_to(value: Value, lane: Axis | None, known: Container[Value]) -> list[Value]:
    """From a code of four bits to `value`, if nothing else on the way differs from lane to lane."""
    chain = [value]
    while value.dtype.is_float and value.dtype.itemsize <= 4:
        last = chain[0]
        if last in known or not (last.op in ELEMENTWISE or last.op == "convert"):
            break
        if least_code(last) is not None:
            return chain if len(chain) > 3 else []
        varying = {arg for arg in last.args if lane in arg.axes}
        if len(varying) != 1 or last.dtype.itemsize == 8 or len(chain) > _DEEPEST:
            break
        chain.insert(0, *varying)
    return []


def _bound(value: Value, depth: int = _DEEPEST) -> float:
    """On its magnitude, if it is a whole number; else infinity."""
    if value.dtype.kind == "int" and value.dtype.is_byte:
        return 256
    if least_code(value) is not None:
        return TABLE
    if value.op == "const" and math.isfinite(value.param) and value.param == int(value.param):
        return abs(value.param)
    if not depth or value.op not in ("convert", "add", "sub") or value.dtype.is_float8:
        return math.inf
    return sum(_bound(arg, depth - 1) for arg in value.args) * (1.01 if value.dtype.is_narrow else 1)


def _made(op: str, *operands: Value | float) -> Value:
    """In float32."""
    values = [x for x in operands if isinstance(x, Value)]
    place = values[0].location
    args = tuple(
        x if isinstance(x, Value) else Value("const", (), dtypes.float32, (), frozenset(), x, place)
        for x in operands
    )
    axes = sorted({axis for x in values for axis in x.axes}, key=lambda axis: axis.order)
    scope = frozenset().union(*(x.scope for x in values))
    return Value(op, args, dtypes.float32, tuple(axes), scope, None, place)


def quicker_products(
    products: Sequence[Sequence[Value]], lane: Axis | None, known: Container[Value]
) -> Value | None:
    """Their sum, if some round a small whole number times a 16-bit scale to the scale's dtype.

    Converting to 16 bits and back is slow. Adding a large multiple of that product, and taking it away again,
    rounds alike, but for the sign of 0: the product has few digits, and none below the least subnormal. Only
    an overflow would be missed, so a scale that might cause one leaves the sum not finite.
    """

    @functools.cache
    def multiples(scale: Value) -> tuple[Value, Value]:
        surplus = _SURPLUS[scale.args[0].dtype]
        return _made("mul", _made("mul", scale, _TRAP), (surplus + 1) / _TRAP), _made("mul", scale, -surplus)

    def quicker(value: Value) -> Value:
        if value.op != "convert" or (rounded := value.args[0]).op != "convert":
            return value
        product = rounded.args[0]
        plain = product.op == "mul" and product.dtype is dtypes.float32 and rounded.dtype in _SURPLUS
        for code, scale in (product.args, product.args[::-1]) if plain and value not in known else ():
            stored = scale.op == "convert" and scale.args[0].dtype is rounded.dtype
            if stored and lane not in scale.axes and _bound(code) <= _LARGEST_CODE:
                more, less = multiples(scale)
                return _made("fma", code, less, _made("mul", code, more))
        return value

    first, *others = pairs = [tuple(map(quicker, factors)) for factors in products]
    if pairs == [tuple(factors) for factors in products]:
        return None
    return functools.reduce(lambda total, pair: _made("fma", *pair, total), others, _made("mul", *first))
