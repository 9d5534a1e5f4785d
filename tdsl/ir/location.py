"""The user's source line behind each value."""

from __future__ import annotations

import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JIT = _PACKAGE + "function" + os.sep  # where an operation is jitted itself, these frames are outermost
_pinned: ContextVar[Location | None] = ContextVar("location", default=None)


@dataclass(frozen=True, order=True)
class Location:
    file: str
    line: int
    #: The tdsl function that the line called, such as "softmax". Kernels are named after these.
    via: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        """The line itself, or "" where there is no source."""
        return linecache.getline(self.file, self.line).strip()

    def warn(self, message: str) -> None:
        warnings.warn_explicit(message, UserWarning, self.file, self.line)


def here() -> Location:
    """The location that `at` has pinned, else the innermost line that is not tdsl's own."""
    pinned = _pinned.get()
    if pinned is not None:
        return pinned
    frame: FrameType | None = sys._getframe(1)
    via = ""
    while frame is not None:
        code = frame.f_code
        if code.co_filename.startswith(_PACKAGE):
            via = via if code.co_filename.startswith(_JIT) else code.co_name
        # The methods that dataclasses generate for us have no file, but our modules' globals.
        elif not str(frame.f_globals.get("__name__")).startswith(
            ("tdsl.", "torch.", "numpy.", "contextlib", "functools")
        ):
            return Location(code.co_filename, frame.f_lineno or 0, via.strip("_"))
        frame = frame.f_back
    return Location("<unknown>", 0)


@contextmanager
def at(location: Location | None) -> Iterator[None]:
    """Attributes the nodes and errors made inside to `location`; None looks at the stack again."""
    token = _pinned.set(location)
    try:
        yield
    finally:
        _pinned.reset(token)
