"""Recipes for awkward tensors, short enough to write into a script."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from tdsl.ir import DType, dtypes
from tdsl.lang.operands import to_dtype

#: Simplest first. The last three are far from 1, which one argument of an example is at most.
PATTERNS = ("ordinary", "tied", "edges", "huge", "tiny", "offset")
LAYOUTS = ("contiguous", "transposed", "channels last", "sliced", "broadcast", "misaligned")
_LARGEST = 6e4  # fits float16, and float32 can hold its eighth power


def representable(low: float, high: float, dtype: DType) -> tuple[float, float] | None:
    """The least and greatest values of `dtype` in `low..high`, if there are any."""
    if not dtype.is_float:
        limits = (0, 1) if dtype.kind == "bool" else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        low, high = max(low, limits[0]), min(high, limits[1])
        return (math.ceil(low), math.floor(high)) if low <= high and math.ceil(low) <= high else None
    if dtype.is_float8:
        every = np.arange(256, dtype=np.uint8).view(dtype.numpy).astype(np.float64)
        inside = every[(every >= low) & (every <= high)]
        return (float(inside.min()), float(inside.max())) if inside.size else None
    ends = torch.tensor([low, high], dtype=torch.float64, device="cpu").to(dtype.torch)
    inward = torch.nextafter(ends, torch.tensor([math.inf, -math.inf], dtype=dtype.torch, device="cpu"))
    first, last = ends[0].item(), ends[1].item()
    first, last = first if first >= low else inward[0].item(), last if last <= high else inward[1].item()
    return (first, last) if first <= last else None


class Recipe(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    pattern: str = "ordinary"
    layout: str = "contiguous"
    #: Values of the dtype that enclose every element.
    range: tuple[float, float] | None = None
    seed: int = 0

    def make(self, device: str | torch.device = "cpu") -> torch.Tensor:
        dtype = to_dtype(self.dtype)
        random = np.random.default_rng(self.seed)
        with np.errstate(all="ignore"):
            values = self._floats(random) if dtype.is_float else self._integers(random, dtype)
            x = dtypes.to_torch(dtypes.cast(values, dtype).copy()).to(device)
        if self.layout == "misaligned":
            return torch.cat([x.new_zeros(1), x.reshape(-1)])[1:].view(x.shape)
        if not x.ndim or self.layout == "contiguous":
            return x
        if self.layout == "transposed":
            order = list(range(x.ndim))[::-1]
            return x.permute(order).contiguous().permute(order)
        if self.layout == "channels last":
            axis = int(x.ndim > 2)
            return x.movedim(axis, -1).contiguous().movedim(-1, axis)
        if self.layout == "sliced":
            return x.repeat_interleave(2, -1)[..., ::2]
        axis = self.seed % x.ndim
        return x.narrow(axis, 0, min(1, x.shape[axis])).expand(x.shape)

    def _floats(self, random: np.random.Generator) -> np.ndarray:
        x = np.asarray(random.standard_normal(self.shape))
        x = {
            "tied": np.round(x) / 2,
            "huge": np.clip(x * 10 ** random.uniform(1.5, 4.5), -_LARGEST, _LARGEST),
            "tiny": x * 10 ** random.uniform(-9, -4),
            "offset": x + 100,
        }.get(self.pattern, x)
        low, high = self.range or (-math.inf, math.inf)
        near = max(low, min(high, 0)) + np.abs(x) * (1 if high == math.inf else -1)
        share = random.random(self.shape)
        share = np.round(share * 4) / 4 if self.pattern == "tied" else share
        inside = low * (1 - share) + high * share if math.isfinite(low) and math.isfinite(high) else near
        x = np.clip(np.where((x >= low) & (x <= high), x, inside), low, high)
        if self.pattern != "edges":
            return x
        edges = [low, high] if self.range else [0.0, -0.0, 1.0, -1.0]
        edges += [math.nan] if self.range == (-math.inf, math.inf) else []
        return np.where(random.random(self.shape) < 0.3, random.choice(edges, self.shape), x)

    def _integers(self, random: np.random.Generator, dtype: DType) -> np.ndarray:
        low, high = map(int, self.range or representable(-100, 100, dtype) or ())
        x = random.integers(low, high, (3, *self.shape), endpoint=True)
        if self.pattern == "edges":
            return np.where(x[0] < x[1], low, high)
        return np.where(x[1] < x[2], x[0], x.ravel()[:1].sum()) if self.pattern == "tied" else x[0]


def strided(values: torch.Tensor, strides: tuple[int, ...], offset: int) -> torch.Tensor:
    """`values`, laid out in memory with these strides."""
    places = torch.arange(
        offset + sum((n - 1) * s for n, s in zip(values.shape, strides)) + 1, device=values.device
    )
    memory = values.new_zeros(len(places))
    memory[places.as_strided(values.shape, strides, offset)] = values
    return memory.as_strided(values.shape, strides, offset)
