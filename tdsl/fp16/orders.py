"""Which places of a sorted row rounding could give to other elements."""

from __future__ import annotations

import math

import numpy as np


def rivals(runs: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each place of rows whose run 0 rises: the first place, and the number, of those it may swap with.

    An element may lie within `reach` of its value. Those that are equal in every run keep their order.
    """
    x = np.nan_to_num(runs[0], nan=math.inf, posinf=math.inf, neginf=-math.inf)
    highest = np.maximum.accumulate(np.where(np.isinf(reach), math.inf, x + reach), -1)
    lowest = np.minimum.accumulate(np.where(np.isinf(reach), -math.inf, x - reach)[..., ::-1], -1)[..., ::-1]
    starts, unlike = np.ones(x.shape, bool), np.zeros(x.shape, bool)
    starts[..., 1:] = highest[..., :-1] <= lowest[..., 1:]
    unlike[..., 1:] = (runs[..., :-1] != runs[..., 1:]).any(0) & ~starts[..., 1:]
    group = np.cumsum(starts).reshape(x.shape) - 1
    starts |= np.bincount(group.ravel(), unlike.ravel())[group] == 0
    group = np.cumsum(starts).reshape(x.shape) - 1
    return np.nonzero(starts)[-1][group], np.bincount(group.ravel())[group]
