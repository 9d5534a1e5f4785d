"""Runs a property under Hypothesis, and gives the smallest failure that it finds in a bounded time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

T = TypeVar("T")

#: Hypothesis makes its simplest example over and over among this many first ones.
_OPENING = 100


class _Stop(BaseException):
    """Leaves Hypothesis, which catches only Exception."""


def search(
    strategy: st.SearchStrategy[T],
    attempt: Callable[[T], None],
    finished: Callable[[], bool],
    seed: int,
    shrink_seconds: float,
) -> tuple[T, Exception] | None:
    """Tries examples until one raises, or `finished()` holds."""
    failures: list[tuple[T, Exception]] = []
    deadline = math.inf
    marks: set[bytes] = set()
    opening: set[str] = set()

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
    @hypothesis.given(st.binary(min_size=8, max_size=8), strategy)
    def test(mark: bytes, example: T) -> None:
        nonlocal deadline
        if time.monotonic() > deadline or (not failures and finished()):
            raise _Stop
        if not failures:
            # Most of what Hypothesis makes are slight variations of its last example, which keep its mark.
            repeated = mark in marks or (len(marks) < _OPENING and repr(example) in opening)
            marks.add(mark)
            opening.update([repr(example)] if len(marks) < _OPENING else [])
            if repeated:
                return
        try:
            if failures and repr(example) == repr(failures[-1][0]):
                raise failures[-1][1]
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
