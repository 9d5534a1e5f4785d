"""Rules for special functions, by series that are as good as float32. In float64 they are left to torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tdsl import lang
from tdsl.aten.rules import Declined, Type, as_type, rule
from tdsl.ir import DType, dtypes
from tdsl.lang.tensor import Tensor

#: From Numerical Recipes, for erfc.
_ERFC = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196,
    1.00002368, -1.26551223,
)  # fmt: skip
#: From Giles, "Approximating the erfinv function": for the centre, and for the tails.
_CENTRE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503,
    -0.00417768164, 0.246640727, 1.50140941,
)  # fmt: skip
_TAILS = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613,
    0.00943887047, 1.00167406, 2.83297682,
)  # fmt: skip
#: Stirling's series is used this much further along, where it has converged.
_SHIFT = 6


def _special(name: str, dtype: DType) -> Callable[[Callable[[Tensor], Tensor]], object]:
    """The function is given its argument in `dtype`."""

    def applied(function: Callable[[Tensor], Tensor], out: Type, x: Tensor) -> Tensor:
        if out.dtype is dtypes.float64:
            raise Declined("our series has only the digits of float32")
        return function(as_type(x, out.shape, dtype)).astype(dtypes.float32)

    return lambda function: rule(name)(functools.partial(applied, function))


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The highest power comes first."""
    total = coefficients[0] * x + coefficients[1]
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients[2:], total)


@_special("erfc prims.erfc", dtypes.float32)
def _erfc(x: Tensor) -> Tensor:
    size = lang.where(x < 0, -x, x)
    t = 1 / (1 + 0.5 * size)
    tail = t * lang.exp(_polynomial(t, _ERFC)) * lang.exp(-size * size)
    return lang.where(size < 0.5, 1 - lang.erf(x), lang.where(x < 0, 2 - tail, tail))


@_special("erfinv prims.erf_inv", dtypes.float32)
def _erfinv(x: Tensor) -> Tensor:
    w = -lang.log((1 - x) * (1 + x))
    tails = _polynomial(lang.sqrt(lang.where(w < 5, 5, w)) - 3, _TAILS)
    return x * lang.where(w < 5, _polynomial(w - 2.5, _CENTRE), lang.where(w == math.inf, w, tails))


def _sine(angle: Tensor) -> Tensor:
    """Within a quarter turn. On a CPU, float64's own goes lane by lane."""
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(10))]
    return angle * _polynomial(angle * angle, terms)


def _mirrored(x: Tensor) -> tuple[Tensor, Tensor]:
    """Where `x` is negative, 1 - x, and an angle with the sine and the tangent of πx, but for their sign."""
    return lang.where(x < 0, 1 - x, x), math.pi * lang.where(x < 0, x - lang.round(x), 0.5)


@_special("lgamma prims.lgamma", dtypes.float64)
def _lgamma(x: Tensor) -> Tensor:
    z, angle = _mirrored(x)
    far = z + _SHIFT
    series = (
        _polynomial(1 / (far * far), (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)) / far
    )
    steps = functools.reduce(lang.multiply, (z + n for n in range(_SHIFT)))
    value = (far - 0.5) * lang.log(far) - far + math.log(2 * math.pi) / 2 + series - lang.log(steps)
    value = lang.where(x < 0, math.log(math.pi) - lang.log(lang.abs(_sine(angle))) - value, value)
    error = lang.where((x == 1) | (x == 2), value, 0)  # its zeros are exact, but keep their slopes
    return lang.where(lang.isinf(x), math.inf, value - lang.stop_gradient(error))


@_special("digamma prims.digamma", dtypes.float64)
def _digamma(x: Tensor) -> Tensor:
    z, angle = _mirrored(x)
    far = z + _SHIFT
    series = _polynomial(1 / (far * far), (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12, 0))
    steps = functools.reduce(lang.add, (1 / (z + n) for n in range(1, _SHIFT)), 1 / z)
    value = lang.log(far) - 0.5 / far - series - steps
    mirrored = value - math.pi * _sine(math.pi / 2 - lang.abs(angle)) / _sine(angle)
    return lang.where(x < 0, lang.where(angle == 0, math.nan, mirrored), value)
