"""The functions that generated kernels call where Triton's own operation has another meaning."""

from __future__ import annotations

import re
from collections.abc import Iterable

_LIBRARY = """
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)

def multiply(a, b):
    return a * b

def mul_zero(a, b):
    return tl.where(a == 0, a, a * b)

def precise_exp(x):
    # tl.exp rounds x * log2(e), which costs up to 60 units of the last place. `lost` puts them back.
    t = x * 1.442695
    lost = tl.fma(t, 1.9046542e-09, tl.fma(t, -0.6931472, x))
    e = tl.exp2(t)
    return tl.where(tl.abs(t) < 128.0, tl.fma(e, lost, e), e)

def split_log(x):
    # (e, log(m)) for x = m * 2**e, with m near 1. What is not positive and finite stays so in m.
    tiny = x < 2.0**-100
    x = tl.where(tiny, x * 2.0**24, x)
    e = tl.minimum(tl.maximum((tl.cast(x, tl.int32, bitcast=True) - 0x3F3504F3) >> 23, -126), 128)
    half = e >> 1
    first = tl.cast((127 - half) << 23, tl.float32, bitcast=True)
    second = tl.cast((127 - e + half) << 23, tl.float32, bitcast=True)
    return tl.cast(tl.where(tiny, e - 24, e), tl.float32), tl.log(x * first * second)

def exact_log2(x):
    e, rest = split_log(x)
    return tl.fma(rest, 1.442695, e)

def exact_log10(x):
    e, rest = split_log(x)
    return tl.fma(e, 0.301025390625, tl.fma(e, 4.605039e-06, rest * 0.4342945))

def whole_log2(y, x):
    # In float64, the library's logarithm y of a power x may miss by one place.
    whole = tl.floor(y + 0.5)
    return tl.where(tl.exp2(whole) == x, whole, y)

def whole_log10(y):
    # Few powers of ten are floats, so here a result within that place of a whole number becomes it.
    whole = tl.floor(y + 0.5)
    return tl.where(tl.abs(y - whole) <= tl.abs(whole) * 2.0**-52, whole, y)

def tanh(x):
    # 1 - e cancels near 0, where the series takes over.
    e = tl.exp(-2.0 * tl.abs(x))
    far = (1.0 - e) / (1.0 + e)
    xx = x * x
    series = tl.fma(xx, tl.fma(xx, tl.fma(xx, 62 / 2835, -17 / 315), 2 / 15), -1 / 3)
    return tl.where(xx < 0.0625, x * tl.fma(xx, series, 1.0), tl.where(x < 0, -far, far))

def to_float8(x, DIGITS: tl.constexpr, BIAS: tl.constexpr, TOP: tl.constexpr):
    # The bits of a format with DIGITS after the point. What is too large for it becomes the code TOP.
    bits = tl.cast(x, tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x7F800001)
    odd = (size >> (23 - DIGITS)) & 1
    normal = (size - ((127 - BIAS) << 23) + ((1 << (22 - DIGITS)) - 1) + odd) >> (23 - DIGITS)
    # The last bit of this sum is worth the least subnormal.
    tiny = tl.cast(tl.abs(x) + 2.0 ** (24 - BIAS - DIGITS), tl.int32, bitcast=True)
    code = tl.where(size < (128 - BIAS) << 23, tiny & 0xFF, tl.minimum(normal, TOP))
    return tl.cast(tl.where(size > 0x7F800000, 0x7F, code) | ((bits >> 24) & 0x80), tl.uint8)

def to_float8_e4m3fn(x):
    return to_float8(x, 3, 7, 0x7E)

def to_float8_e5m2(x):
    return to_float8(x, 2, 15, 0x7C)

def from_float8_e4m3fn(x):
    # As a float16. The carry out of the code of NaN fills that one's exponent.
    bits = tl.cast(x, tl.uint16)
    size = bits & 0x7F
    return tl.cast(((bits & 0x80) << 8) | ((size | ((size + 1) & 0x80)) << 7), tl.float16, bitcast=True) * 256

def from_float8_e5m2(x):
    return tl.cast(tl.cast(x, tl.uint16) << 8, tl.float16, bitcast=True)

def div_down(a, b):
    # For b > 0. Triton's // truncates, and its optimiser assumes that a >= 0.
    return tl.where(a < 0, -1 - (-1 - a) // b, a // b)

def mod_down(a, b):
    return a - div_down(a, b) * b

def floor_div(a, b):
    safe = tl.where((b == 0) | (b == -1), 1, b)
    quotient = a // safe - ((a % safe != 0) & ((a < 0) != (b < 0))).to(a.dtype)
    return tl.where(b == 0, 0, tl.where(b == -1, -a, quotient))

def floor_mod(a, b):
    return tl.where(b == 0, 0, a - floor_div(a, b) * b)

def shift_left(a, n):
    # Without the mask, LLVM leaves the test to the GPU's shift, which sees only the low 32 bits of n.
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((n >= 0) & (n < BITS), a << (n & (BITS - 1)), 0)

def shift_right(a, n):
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((n >= 0) & (n < BITS), a >> (n & (BITS - 1)), a >> (BITS - 1) >> 1)

def int_pow(a, n):
    base, rest = tl.broadcast(a, n)
    power = base * 0 + 1
    for _ in range(a.dtype.primitive_bitwidth):
        power = tl.where((rest & 1) != 0, power * base, power)
        base = base * base
        rest = rest >> 1
    return tl.where((n < 0) & (a != 1) & (a != -1), 0, power)

def atomic_maximum(pointers, x, mask):
    # Triton orders floats by their bits, where only a positive NaN wins. One that was there is put back.
    BITS: tl.constexpr = tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32
    nan = tl.full((), 2 ** (BITS.primitive_bitwidth - 1) - 1, BITS).to(x.dtype, bitcast=True)
    pointers += tl.zeros((1,), tl.int32)  # a masked scalar would read shared memory that nothing wrote
    old = tl.atomic_max(pointers, tl.where(x != x, nan, x), mask=mask, sem="relaxed")
    tl.atomic_max(pointers, nan, mask=mask & (old != old), sem="relaxed")

def atomic_minimum(pointers, x, mask):
    # Triton orders floats by their bits, where only a negative NaN wins. One that was there is put back.
    BITS: tl.constexpr = tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32
    nan = tl.full((), -1, BITS).to(x.dtype, bitcast=True)
    pointers += tl.zeros((1,), tl.int32)  # a masked scalar would read shared memory that nothing wrote
    old = tl.atomic_min(pointers, tl.where(x != x, nan, x), mask=mask, sem="relaxed")
    tl.atomic_min(pointers, nan, mask=mask & (old != old), sem="relaxed")

def atomic_mul(base, pointers, x, mask):
    # A swap takes no mask, so an element with nothing to do swaps some bits at `base` for the same.
    BITS: tl.constexpr = tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32
    pointers, pending = tl.broadcast(pointers + tl.zeros((1,), tl.int32), mask)
    pointers = tl.where(pending, pointers, base).to(tl.pointer_type(BITS))
    old = tl.zeros(pending.shape, BITS)
    while tl.max(pending.to(tl.int32)) > 0:
        new = (old.to(x.dtype, bitcast=True) * x).to(BITS, bitcast=True)
        seen = tl.atomic_cas(pointers, old, tl.where(pending, new, old), sem="relaxed")
        pending = pending & (seen != old)
        old = seen

def philox(key, low, high, half):
    c0, c1 = low.to(tl.uint32), (low >> 32).to(tl.uint32)
    c2, c3 = high.to(tl.uint32), (high >> 32).to(tl.uint32)
    r0, r1, r2, r3 = tl.philox(key, c0, c1, c2, c3)
    return tl.where(half == 0, r0, r2).to(tl.int64) | (tl.where(half == 0, r1, r3).to(tl.int64) << 32)
"""

HELPERS = {text[4 : text.index("(")]: text for text in _LIBRARY.strip().split("\n\n")}


def needed_by(texts: Iterable[str]) -> list[str]:
    """The definitions of the helpers that `texts` name outside comments, directly or not."""
    found: set[str] = set()
    pending = list(texts)
    while pending:
        code = re.sub(r"#.*", "", pending.pop())
        new = set(re.findall(r"(?<![\w.])[a-z_]\w*", code)) & HELPERS.keys() - found
        found |= new
        pending += (HELPERS[name] for name in new)
    return [f"@triton.jit\n{text}" for name, text in HELPERS.items() if name in found]
