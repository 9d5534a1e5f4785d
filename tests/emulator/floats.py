"""The results of instructions on floats: exactly rounded ones, and approximate ones at their worst."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, reduce

import ml_dtypes
import numpy as np

from emulator import native
from emulator.errors import Unsupported
from emulator.ptx import DTYPES, Instruction

Array = np.ndarray

#: These two are in the order of rounding.c.
_MODES = ("rn", "rz", "rm", "rp")
_ROUNDED: dict[str, Callable[..., Array]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "sqrt": np.sqrt},
    **{"rcp": np.reciprocal, "fma": lambda a, b, c: a * b + c},
}
_OF_SIGNS = {"neg": np.negative, "abs": np.abs, "copysign": lambda sign, x: np.copysign(x, sign)}


def _ulp(x: Array) -> Array:
    return np.ldexp(1.0, np.maximum(np.frexp(x)[1], -125) - 24)


#: Each function, and the error that the PTX manual allows it in float32, given its exact result.
_APPROXIMATE: dict[str, tuple[Callable[..., Array], Callable[[Array], Array]]] = {
    "ex2": (np.exp2, lambda y: 2.5 * _ulp(y)),  # 2 from the correctly rounded result
    "lg2": (np.log2, lambda y: 2**-22 * np.maximum(np.abs(y), 1)),
    "rcp": (np.reciprocal, _ulp),
    "div": (np.divide, lambda y: 2 * _ulp(y)),
    "sqrt": (np.sqrt, lambda y: 2**-23 * y),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda y: 2**-22.9 * y),
}
NAMES = (*_ROUNDED, *_OF_SIGNS, *_APPROXIMATE, "mad", "min", "max")


def mode(one: Instruction) -> str:
    return next((name for name in _MODES if name in one.modifiers), "rn")


def flushed(x: Array, one: Instruction) -> Array:
    if "ftz" not in one.modifiers or x.dtype != np.float32:
        return x
    return np.where(np.abs(x) < np.float32(2**-126), x * np.float32(0), x)


def finished(x: Array, one: Instruction) -> Array:
    """A GPU has one NaN, so that a + b and b + a, which Triton takes for copies, have the same bits."""
    if "sat" in one.modifiers:
        x = np.fmin(np.fmax(x, 0), 1).astype(x.dtype)
    elif np.count_nonzero(nans := x != x):
        x = np.where(nans, np.array(np.iinfo(f"i{x.itemsize}").max, f"i{x.itemsize}").view(x.dtype), x)
    return flushed(x, one)


def rounded(exact: Array, dtype: np.dtype, how: str = "rn") -> Array:
    if how == "rn" and dtype.itemsize == 2 and (dtype == ml_dtypes.bfloat16 or exact.itemsize > 8):
        # The cast would round twice. With a last bit that tells whether any was lost, that does no harm.
        single = rounded(exact, np.dtype(np.float32), "rz")
        return (single.view(np.uint32) | (single != exact)).view(np.float32).astype(dtype)
    near = exact.astype(dtype)
    if how == "rn":
        return near
    back = near.astype(exact.dtype)
    overshot = np.abs(back) > np.abs(exact) if how == "rz" else back > exact if how == "rm" else back < exact
    return np.where(
        overshot, np.nextafter(near, dtype.type({"rz": 0, "rm": -np.inf, "rp": np.inf}[how])), near
    )


def result(one: Instruction, sources: Sequence[Array]) -> Array:
    name, dtype = "fma" if one.opcode == "mad" else one.opcode, DTYPES[one.types[0]]
    sources = [flushed(x, one) for x in sources]
    if name in _OF_SIGNS:
        return _OF_SIGNS[name](*sources)
    if name in ("min", "max"):
        a, b = sources
        choose = getattr(np, f"{name}imum" if "NaN" in one.modifiers else f"f{name}")
        zero = np.where(np.signbit(a) == (name == "min"), a, b)  # -0 is below +0
        return finished(np.where(a == b, zero, choose(a, b)), one)
    if "approx" in one.modifiers or "full" in one.modifiers:
        return finished(_approximate(one, sources), one)
    if dtype.itemsize == 2:
        return finished(rounded(_ROUNDED[name](*(x.astype(np.float64) for x in sources)), dtype), one)
    if name != "fma" and mode(one) == "rn":
        return finished(_ROUNDED[name](*sources), one)
    held = np.stack(sources)
    _rounding(dtype.name)(
        list(_ROUNDED).index(name), _MODES.index(mode(one)), held.shape[1], held.ctypes.data
    )
    return finished(held[0], one)


@cache
def _rounding(dtype: str) -> Callable[..., None]:
    function = getattr(native.library("rounding.c", "rounding.so", "-O1", "-frounding-math", "-lm"), dtype)
    function.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p]
    return function


def _approximate(one: Instruction, sources: Sequence[Array]) -> Array:
    """The float that is as far off as the manual allows. A hash of the operands says on which side.

    A result that is a power of two stays exact, as on the hardware: libdevice scales by such results.
    """
    function, allowed = _APPROXIMATE[one.opcode]
    if one.types[0] == "f64" and "ftz" in one.modifiers:  # these take and give only the upper word
        upper = np.where(np.abs(sources[0]) < 2.0**-1022, sources[0] * 0, sources[0]).view(np.int64) & -(
            2**32
        )
        return (function(upper.view(np.float64)).view(np.int64) & -(2**32)).view(np.float64)
    if one.types[0] != "f32":
        raise Unsupported("this approximation")
    exact = function(*(x.astype(np.float64) for x in sources))
    if one.opcode == "div" and "approx" in one.modifiers:  # it multiplies by a reciprocal that is flushed
        exact = np.where(np.abs(sources[1]) > 2.0**126, sources[0] * (0 * np.sign(sources[1])), exact)
    upward = (
        reduce(lambda mixed, x: (mixed ^ x.view(np.uint32)) * np.uint32(0x9E3779B1), sources, 0) >> 31 == 1
    )
    above, below = (
        rounded(exact + sign * allowed(exact), np.dtype(np.float32), how)
        for sign, how in ((1, "rm"), (-1, "rp"))
    )
    near = exact.astype(np.float32)
    stays = ~np.isfinite(near) | (np.abs(np.frexp(exact)[0]) <= 0.5) | (np.abs(exact) < 2.0**-147)
    return np.where(stays, near, np.where(upward, above, below))
