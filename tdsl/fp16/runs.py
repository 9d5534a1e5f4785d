"""Stacks of runs: the same value, computed several times with noise of the size of each rounding.

Run 0 is exact, run 1 also rounds and overflows as float32 does, and the rest only have noise. A value that
nothing has disturbed has the exact run alone.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from tdsl.fp16.sums import roundoff
from tdsl.ir import DType, dtypes

RUNS = 8
#: The tolerance, in spreads; and the distance, in spreads, within which a decision could go either way.
_MARGIN, DOUBT = 16, 8


def half_step(x: np.ndarray, dtype: DType) -> np.ndarray:
    """The most that rounding to `dtype` moves numbers of this size."""
    least = float(ml_dtypes.finfo(dtype.numpy).smallest_normal)
    return np.ldexp(roundoff(dtype), np.frexp(np.maximum(np.abs(x), least))[1] - 1)


def as_exact(x: Any, dtype: DType) -> np.ndarray:
    return np.asarray(x).astype(np.float64 if dtype.is_float else dtype.numpy, copy=False)


def rounded_to(x: np.ndarray, dtype: DType) -> np.ndarray:
    return x.astype(dtype.numpy).astype(np.float64)


def all_runs(runs: np.ndarray) -> np.ndarray:
    """A copy that may be changed."""
    return np.array(np.broadcast_to(runs, (RUNS, *runs.shape[1:])))


def spread_of(runs: np.ndarray) -> np.ndarray:
    """The root mean square distance from the exact run; inf where they disagree on being finite."""
    if len(runs) == 1:
        return np.zeros(runs.shape[1:])
    gaps = np.subtract(runs[1:], runs[0], dtype=np.float64)
    spread = np.sqrt(np.einsum("i...,i...->...", gaps, gaps) / (RUNS - 1))
    usable = (spread > 1e-150) & (spread < math.inf)
    if not np.all(usable):  # squares are out of range, or there is a NaN
        same = (runs[1:] == runs[0]) | ((runs[1:] != runs[1:]) & (runs[0] != runs[0]))
        widest = np.where(same, 0, np.nan_to_num(np.abs(gaps), nan=math.inf, posinf=math.inf)).max(0)
        spread = np.where(usable, spread, widest)
    return np.asarray(spread)


def in_doubt(distance: np.ndarray) -> np.ndarray:
    """Where rounding could take a distance to 0, or away from it."""
    spread = spread_of(distance)
    return (spread > 0) & ~(np.abs(distance[0]) > DOUBT * spread)


def unlike(exact: np.ndarray) -> np.ndarray:
    """A run with these values makes the tolerance infinite."""
    return np.where(np.isnan(exact), 0, math.nan)


def unknown(runs: np.ndarray) -> np.ndarray:
    """With a last run that lies as far from the exact one as its dtype allows."""
    runs, kind = all_runs(runs), runs.dtype.kind
    far = runs[0] ^ (np.iinfo(runs.dtype).max // 2 + 1) if kind in "iu" else None
    runs[-1] = unlike(runs[0]) if kind == "f" else ~runs[0] if kind == "b" else far
    return runs


def tolerance_of(runs: np.ndarray, dtype: DType) -> np.ndarray:
    spread = spread_of(runs)
    if not dtype.is_float:
        return _MARGIN * spread
    if spread.ndim and spread.size:
        # So few runs make some spreads small by chance. Those are raised towards their row's.
        spread = np.clip(np.median(spread, -1, keepdims=True), spread, 2.5 * spread)
    size = np.nan_to_num(np.abs(runs[0]) + _MARGIN * spread, posinf=0)
    flushed = np.where(size < (least := 2.0**-126), least, 0) if dtypes.widened(dtype).itemsize == 4 else 0
    return _MARGIN * spread + half_step(size, dtype) * (1 + 2.0**-12) + flushed


def noise_for(exact: np.ndarray, salt: int) -> np.ndarray:
    """About ±1 for each run but the exact one. Like a rounding error, it is the same for equal values."""
    bits = np.array(exact, np.float64).reshape(-1).view(np.uint64) ^ np.uint64(salt)
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        bits ^= bits >> np.uint64(32)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(32)
    second = np.uint64(0x4040404040404040)  # each byte is one run's; this bit keeps it away from 0
    bits = bits & ~second | ~bits >> np.uint64(1) & second
    noise = np.multiply(bits.view(np.int8).reshape(-1, RUNS).T, 1 / 97, order="C")
    noise[0] = 0
    return noise.reshape(RUNS, *np.shape(exact))


def disturbed(runs: np.ndarray, size: Any, noise: np.ndarray) -> np.ndarray:
    noise *= np.where(np.isfinite(runs[0]), size, 0)
    noise += runs
    noise[0] = runs[0]
    return noise


def perturbed(runs: np.ndarray, size: np.ndarray, dtype: DType) -> np.ndarray:
    """Floats, off by a few roundings of numbers of this size."""
    return (
        disturbed(runs, 4 * roundoff(dtype) * size, noise_for(runs[0], 6)) if runs.dtype.kind == "f" else runs
    )


def typical(x: np.ndarray) -> float:
    finite = np.abs(x[np.isfinite(x)], dtype=np.float64)
    return float(finite.mean()) if finite.size else 0.0
