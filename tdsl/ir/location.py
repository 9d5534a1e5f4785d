"""The user's source line behind each value."""

from __future__ import annotations

import linecache
import os
import sys
import warnings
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
    #: In a torch model, the path of the module that ran the line.
    module: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" ({self.module})" if self.module else "")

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
            ("tdsl.", "torch.", "numpy.", "einops.", "contextlib", "functools")
        ):
            return Location(code.co_filename, frame.f_lineno or 0, via.strip("_"))
        frame = frame.f_back
    return Location("<unknown>", 0)


class at:
    """Attributes the nodes and errors made inside to `location`; None looks at the stack again.

    It is no generator, which would cost a pass as much as making the nodes does.
    """

    def __init__(self, location: Location | None) -> None:
        self._location = location

    def __enter__(self) -> None:
        self._token = _pinned.set(self._location)

    def __exit__(self, *error: object) -> None:
        _pinned.reset(self._token)
