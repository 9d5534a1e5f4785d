"""The calls that we put into torch's graphs. Each body is its meaning, which runs if a rule declines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch


def told(op: Any, extras: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """An operator whose rule is also given `extras`."""
    if "key" not in extras:
        return op(*args, **kwargs)
    key = extras["key"]
    generator = torch.cuda.default_generators[key.device.index] if key.is_cuda else torch.default_generator
    before = generator.get_state()
    try:
        generator.manual_seed(int(key[0]))
        return op(*args, **kwargs)
    finally:
        generator.set_state(before)


def draw_keys(count: int, device: torch.device) -> Sequence[torch.Tensor]:
    """One draw from torch's generator. As tensors of their own, the keys let equal layers share kernels."""
    return torch.randint(-(2**63), 2**63 - 1, (count, 2), device=device).unbind()


def late(x: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """`x`, but what is made from it cannot be computed before the cotangent `after` is known."""
    return x


def attended(scores: torch.Tensor, values: torch.Tensor, factors: Sequence[Any], safe: bool) -> Any:
    """(softmax(scores) * factors) @ values, and the two statistics of each row that `weights` takes."""
    scores = scores.to(torch.promote_types(values.dtype, torch.float32))
    peak = scores.amax(-1).nan_to_num(0, 0, 0)
    total = (scores - peak[..., None]).logsumexp(-1).nan_to_num(math.nan, math.inf, 0 if safe else -math.inf)
    applied = math.prod(factors, start=weights(scores, peak, total)).to(values.dtype)
    return applied.reshape(*values.shape[:-2], -1, values.shape[-2]) @ values, peak, total


def weights(scores: torch.Tensor, peak: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    return (scores - peak[..., None] - total[..., None]).exp().to(scores.dtype)


def scores_gradient(by_weights: Any, weights: Any, g: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Softmax's gradient, with its sum over the keys taken from attention's `result` and that's cotangent."""
    return weights * (by_weights - (g * result).sum(-1).reshape(*weights.shape[:-1], 1).to(weights.dtype))
