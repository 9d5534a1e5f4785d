"""Dropout."""

from __future__ import annotations

from typing import Any

from tdsl import lang, random
from tdsl.ir.errors import TraceError
from tdsl.lang.operands import as_float, operand
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import constants, operation


@constants("p")
@operation
def dropout(input: Any, p: Any = 0.5, training: bool = True, *, key: Any = None) -> Tensor:
    """Zeroes each element with probability `p`, and scales the rest by 1 / (1 - p).

    The same `key` drops the same elements, in the gradient too.
    """
    if isinstance(training, Tensor):
        raise TraceError._here("dropout's third argument is the bool `training`", "Write key=key.")
    x, p = as_float(input), operand(p)
    message = "the probability of dropout must be between 0 and 1"
    if isinstance(p, Tensor):
        lang.require((p >= 0) & (p <= 1), message)
    elif not 0 <= p <= 1:
        raise TraceError._here(f"{message}, not {p}")
    if not training or (not isinstance(p, Tensor) and p == 0):
        return x
    if key is None:
        raise TraceError._here("dropout needs key=", "Pass a new tdsl.random key at each step.")
    scale = 1 / (1 - p) if isinstance(p, Tensor) or p < 1 else 0.0
    return lang.where(random.bernoulli(key, p, x.shape), 0, x * scale)
