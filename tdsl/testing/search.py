"""Runs a property under Hypothesis, and gives the smallest failure that it finds in a bounded time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.strategies import SearchStrategy

T = TypeVar("T")


class _Stop(BaseException):
    """Leaves Hypothesis, which catches only Exception."""


def search(
    strategy: SearchStrategy[T],
    attempt: Callable[[T], None],
    finished: Callable[[], bool],
    seed: int,
    shrink_seconds: float,
) -> tuple[T, Exception] | None:
    """Tries examples until one raises, the strategy runs out, or `finished()` holds."""
    failures: list[tuple[T, Exception]] = []
    deadline = math.inf

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=2**31,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def test(example: T) -> None:
        nonlocal deadline
        if time.monotonic() > deadline or (not failures and finished()):
            raise _Stop
        try:
            attempt(example)
        except Exception as error:
            # Shrinking must not slip to another kind of failure.
            if not failures or type(error) is type(failures[0][1]):
                failures.append((example, error))
                deadline = min(deadline, time.monotonic() + shrink_seconds)
                raise AssertionError from None

    try:
        test()
    except _Stop:
        pass
    except Exception:
        if not failures:
            raise
    return failures[-1] if failures else None
