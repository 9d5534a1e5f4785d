"""Rules for the operators that draw. Each is given a `key` of its own, and so is a pure function."""

from __future__ import annotations

import math
from typing import Any

from tdsl import lang, random
from tdsl.aten.ordering import searchsorted
from tdsl.aten.rules import RULES, Type, as_type, rule
from tdsl.ir import dtypes
from tdsl.lang.dims import wrap
from tdsl.lang.tensor import Tensor

_others = set(RULES)


def _shape(out: Type) -> list[Any]:
    return [*map(wrap, out.shape)]


rule("rand rand_like")(lambda out, like, *, key: random.uniform(key, _shape(out), out.dtype))
rule("randn randn_like")(lambda out, like, *, key: random.normal(key, _shape(out), out.dtype))
rule("randint.default")(lambda out, high, size, *, key: random.randint(key, _shape(out), 0, high))
rule("randint.low")(lambda out, low, high, size, *, key: random.randint(key, _shape(out), low, high))
rule("randint_like.default")(lambda out, x, high, *, key: random.randint(key, _shape(out), 0, high))
rule("randint_like.low_dtype")(lambda out, x, low, high, *, key: random.randint(key, _shape(out), low, high))


@rule("bernoulli")
def _bernoulli(out: Type, x: Tensor, p: Any = None, *, key: Tensor) -> Tensor:
    return random.bernoulli(key, x if p is None else p, _shape(out))


@rule("uniform")
def _uniform(out: Type, x: Tensor, low: Any = 0.0, high: Any = 1.0, *, key: Tensor) -> Tensor:
    return random.uniform(key, _shape(out), out.dtype) * (high - low) + low


@rule("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float")
def _normal(out: Type, mean: Any, deviation: Any = 1.0, size: Any = None, *, key: Tensor) -> Tensor:
    if isinstance(deviation, Tensor):
        lang.require(deviation >= 0, "normal expects all elements of std >= 0.0")
    return random.normal(key, _shape(out), out.dtype) * as_type(deviation, *out) + as_type(mean, *out)


rule("normal_functional")(
    lambda out, x, mean=0.0, deviation=1.0, *, key: _normal(out, mean, deviation, key=key)
)


def _inside(out: Type, key: Tensor) -> Tensor:
    """Uniform, but never 0."""
    dtype = dtypes.widened(out.dtype) if out.dtype.is_float else dtypes.float32
    return lang.maximum(random.uniform(key, _shape(out), dtype), lang.finfo(dtype).eps / 2)


@rule("exponential")
def _exponential(out: Type, x: Tensor, rate: Any = 1.0, *, key: Tensor) -> Tensor:
    """Never 0, since Gumbel noise takes its logarithm."""
    return -lang.log1p(-_inside(out, key)) / rate


@rule("cauchy")
def _cauchy(out: Type, x: Tensor, median: Any = 0.0, scale: Any = 1.0, *, key: Tensor) -> Tensor:
    return lang.tan(math.pi * (_inside(out, key) - 0.5)) * scale + median


@rule("geometric")
def _geometric(out: Type, x: Tensor, p: float, *, key: Tensor) -> Tensor:
    return lang.ceil(lang.log(_inside(out, key)) / math.log1p(-p)).astype(out.dtype)


@rule("log_normal")
def _log_normal(out: Type, x: Tensor, mean: Any = 1.0, deviation: Any = 2.0, *, key: Tensor) -> Tensor:
    return lang.exp(_normal(out, mean, deviation, key=key))


@rule("multinomial")
def _multinomial(out: Type, x: Tensor, count: Any, replacement: bool = False, *, key: Tensor) -> Tensor:
    """Without replacement, each category waits for an exponential time, at the rate of its weight."""
    lang.require((x >= 0) & (x < math.inf), "a probability is infinite, NaN or negative")
    lang.require(lang.any(x > 0, -1), "the probabilities of a distribution are all 0")
    if replacement and out.shape[-1] != 1:
        ends = lang.cumsum(x.astype(dtypes.float64), -1)  # in 32 bits, rounding would give a share to a 0
        return searchsorted(out, ends, _inside(Type(out.shape, ends.dtype), key) * ends[..., -1:])
    speeds = x / _exponential(Type(x.node.shape, x.dtype), x, key=key)
    return lang.argmax(speeds, -1) if out.shape[-1] == 1 else lang.top_k(speeds, count)[1]


DRAWING = frozenset(RULES.keys() - _others)
