"""Dynamic loss scaling, which keeps small gradients from vanishing in float16 contractions."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from tdsl import lang
from tdsl.ir import dtypes
from tdsl.ir.errors import ConfigError, DTypeError
from tdsl.lang import pytree
from tdsl.lang.operands import as_tensor, describe
from tdsl.lang.trace import operation

_GROWTH_INTERVAL = 2000


@dataclass(init=False, eq=False)
class LossScale:
    """A factor for the loss that halves on overflow and doubles after 2,000 steps without, as in torch.

    It is a pytree of two scalars: pass it into a jitted step, and return what `update` gives.
    """

    factor: Any
    good_steps: Any

    def __init__(self, init: float = 65536.0) -> None:
        if not isinstance(init, Real) or not 0 < init < math.inf:
            raise ConfigError._here(f"a loss scale must be a positive number, not {init!r}")
        self.factor = torch.tensor(float(init), dtype=torch.float32, device="cpu")
        self.good_steps = torch.tensor(0, device="cpu")

    @operation
    def scale(self, loss: Any) -> Any:
        """The loss times the factor, in at least float32."""
        return as_tensor(loss) * self.factor

    @operation
    def unscale(self, grads: Any) -> tuple[Any, Any]:
        """The gradients of the unscaled loss, in at least float32, and whether all of them are finite."""
        inverse = 1 / as_tensor(self.factor)
        grads = pytree.tree_map(lambda g: as_tensor(g) * inverse, grads)
        flags = [lang.all(lang.isfinite(g)) for g in pytree.tree_leaves(grads)]
        return grads, functools.reduce(lang.logical_and, flags, as_tensor(True))

    @operation
    def update(self, finite: Any) -> LossScale:
        """The scale for the next step."""
        finite, factor = as_tensor(finite), as_tensor(self.factor)
        if finite.dtype is not dtypes.bool or finite.ndim:
            raise DTypeError._here(f"update takes the flag that unscale gives, not {describe(finite.node)}")
        streak = lang.where(finite, as_tensor(self.good_steps) + 1, 0)
        grows = streak >= _GROWTH_INTERVAL
        wanted = lang.where(finite, lang.where(grows, 2 * factor, factor), factor / 2)
        # From 0 or infinity there would be no way back.
        factor = lang.where((wanted >= 2.0**-126) & (wanted <= 2.0**127), wanted, factor)
        return pytree.unflatten(pytree.flatten(self)[1], [factor, lang.where(grows, 0, streak)])


torch.serialization.add_safe_globals([LossScale])
