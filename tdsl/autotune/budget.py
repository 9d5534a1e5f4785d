"""The time that one call may spend on quick searches, however many kernels and programs it has."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

CALL_SECONDS = 10.0


class Budget:
    """Only searching is charged, and not the compiling that the call would need anyway."""

    def __init__(self, seconds: float | None = None, whole: Budget | None = None) -> None:
        """What a part of a `whole` does not spend stays there."""
        self._seconds, self._whole = CALL_SECONDS if seconds is None else seconds, whole

    @property
    def left(self) -> float:
        return max(min(self._seconds, self._whole.left) if self._whole else self._seconds, 0.0)

    @contextmanager
    def charged(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._spend(time.monotonic() - began)

    def _spend(self, seconds: float) -> None:
        self._seconds -= seconds
        if self._whole:
            self._whole._spend(seconds)


_shared: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def spending(budget: Budget) -> Iterator[None]:
    """The programs that this thread binds meanwhile share `budget`. Otherwise each has its own."""
    token = _shared.set(budget)
    try:
        yield
    finally:
        _shared.reset(token)


def current() -> Budget:
    return _shared.get() or Budget()
