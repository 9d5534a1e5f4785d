"""The elementwise operations: for each, what it takes, what it costs and its NumPy meaning.

Operands have one shape and one dtype (but for the condition of `where`), and so has the result
unless the operation is a comparison.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Elementwise:
    arity: int
    kinds: tuple[str, ...]  # the kinds of dtype that it takes
    cost: int  # roughly, in additions
    meaning: Callable[..., Any]
    compares: bool = False


def _erf(x: np.ndarray) -> np.ndarray:
    return torch.erf(torch.from_numpy(np.array(x))).numpy()  # NumPy has none


def _log10(x: np.ndarray) -> np.ndarray:
    return np.log10(x, dtype=np.float64).astype(x.dtype)  # in float32, NumPy's may miss a power of ten


def _power(base: np.ndarray, exponent: np.ndarray) -> Any:
    """An integer to a negative power is truncated, as in torch."""
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    unit = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, unit, np.power(base, np.maximum(exponent, 0)))


def _philox(key: np.ndarray, low: np.ndarray, high: np.ndarray, half: np.ndarray) -> np.ndarray:
    """Philox4x32-10 of a 128-bit counter: output words 0 and 1 where `half` is 0, else 2 and 3."""
    mask, shift = np.uint64(0xFFFFFFFF), np.uint64(32)
    (k0, k1), (c0, c1), (c2, c3) = (
        (x.astype(np.uint64) & mask, x.astype(np.uint64) >> shift) for x in (key, low, high)
    )
    for _ in range(10):
        p0, p1 = np.uint64(0xD2511F53) * c0, np.uint64(0xCD9E8D57) * c2
        c0, c1, c2, c3 = (p1 >> shift) ^ c1 ^ k0, p1 & mask, (p0 >> shift) ^ c3 ^ k1, p0 & mask
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & mask, (k1 + np.uint64(0xBB67AE85)) & mask
    return np.where(half == 0, c0 | (c1 << shift), c2 | (c3 << shift)).astype(np.int64)


_FLOAT, _INT, _NUMBER = ("float",), ("int",), ("int", "float")
_BITS, _ANY = ("bool", "int"), ("bool", "int", "float")

ELEMENTWISE: dict[str, Elementwise] = {
    "neg": Elementwise(1, _NUMBER, 1, np.negative),
    "abs": Elementwise(1, _NUMBER, 1, np.abs),
    "floor": Elementwise(1, _FLOAT, 1, np.floor),
    "ceil": Elementwise(1, _FLOAT, 1, np.ceil),
    "round": Elementwise(1, _FLOAT, 1, np.rint),
    "sqrt": Elementwise(1, _FLOAT, 6, np.sqrt),
    "rsqrt": Elementwise(1, _FLOAT, 10, lambda x: 1 / np.sqrt(x)),
    "exp": Elementwise(1, _FLOAT, 10, np.exp),
    "expm1": Elementwise(1, _FLOAT, 20, np.expm1),
    "log": Elementwise(1, _FLOAT, 20, np.log),
    "log2": Elementwise(1, _FLOAT, 20, np.log2),
    "log10": Elementwise(1, _FLOAT, 25, _log10),
    "log1p": Elementwise(1, _FLOAT, 25, np.log1p),
    "sigmoid": Elementwise(1, _FLOAT, 15, lambda x: 1 / (1 + np.exp(-x))),
    "tanh": Elementwise(1, _FLOAT, 20, np.tanh),
    "erf": Elementwise(1, _FLOAT, 20, _erf),
    "sin": Elementwise(1, _FLOAT, 25, np.sin),
    "cos": Elementwise(1, _FLOAT, 25, np.cos),
    "tan": Elementwise(1, _FLOAT, 60, np.tan),
    "asin": Elementwise(1, _FLOAT, 60, np.arcsin),
    "acos": Elementwise(1, _FLOAT, 60, np.arccos),
    "atan": Elementwise(1, _FLOAT, 60, np.arctan),
    "sinh": Elementwise(1, _FLOAT, 60, np.sinh),
    "cosh": Elementwise(1, _FLOAT, 60, np.cosh),
    "asinh": Elementwise(1, _FLOAT, 60, np.arcsinh),
    "acosh": Elementwise(1, _FLOAT, 60, np.arccosh),
    "atanh": Elementwise(1, _FLOAT, 60, np.arctanh),
    "not": Elementwise(1, _BITS, 1, np.invert),
    "add": Elementwise(2, _NUMBER, 1, np.add),
    "sub": Elementwise(2, _NUMBER, 1, np.subtract),
    "mul": Elementwise(2, _NUMBER, 1, np.multiply),
    # A product that is 0 wherever its first operand is, even if the second is not finite.
    "mul_zero": Elementwise(2, _FLOAT, 2, lambda a, b: np.where(a == 0, a, a * b)),
    "div": Elementwise(2, _FLOAT, 4, np.divide),
    # These two floor, and give 0 for a divisor of 0.
    "floordiv": Elementwise(2, _INT, 20, np.floor_divide),
    "mod": Elementwise(2, _INT, 20, np.remainder),
    "fmod": Elementwise(2, _FLOAT, 60, np.fmod),
    "pow": Elementwise(2, _NUMBER, 60, _power),
    "atan2": Elementwise(2, _FLOAT, 60, np.arctan2),
    "hypot": Elementwise(2, _FLOAT, 60, np.hypot),
    "copysign": Elementwise(2, _FLOAT, 2, np.copysign),
    "maximum": Elementwise(2, _ANY, 1, np.maximum),
    "minimum": Elementwise(2, _ANY, 1, np.minimum),
    "and": Elementwise(2, _BITS, 1, np.bitwise_and),
    "or": Elementwise(2, _BITS, 1, np.bitwise_or),
    "xor": Elementwise(2, _BITS, 1, np.bitwise_xor),
    # A count outside the dtype's width shifts every bit out.
    "shl": Elementwise(2, _INT, 1, np.left_shift),
    "shr": Elementwise(2, _INT, 1, np.right_shift),
    "eq": Elementwise(2, _ANY, 1, np.equal, compares=True),
    "ne": Elementwise(2, _ANY, 1, np.not_equal, compares=True),
    "lt": Elementwise(2, _NUMBER, 1, np.less, compares=True),
    "le": Elementwise(2, _NUMBER, 1, np.less_equal, compares=True),
    "where": Elementwise(3, _ANY, 1, np.where),
    "fma": Elementwise(3, _FLOAT, 1, lambda a, b, c: a.astype(np.float64) * b + c),
    "philox": Elementwise(4, _INT, 80, _philox),  # int64 only
}
