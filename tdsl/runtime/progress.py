"""Says on stderr what a call is busy with, once it has been so for some seconds.

A terminal gets one line, which is rewritten and then erased. A log gets a whole line now and then.
"""

from __future__ import annotations

import math
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

#: The seconds of work that pass in silence. A lone kernel's quick search fits in them.
_PATIENCE = 3.0
#: Work that follows work of the same name within so many seconds goes on with it, as a model's pieces do.
_PAUSE = 2.0
_BETWEEN_REDRAWS = 0.2
_BETWEEN_LINES = 10.0
_ERASE = "\r\x1b[K"


@dataclass
class _Activity:
    name: str
    wanted: bool
    #: When it would have begun, had the work that it goes on with had no pauses.
    began: float
    doing: str = ""
    drawn: bool = False


class _Thread(threading.local):
    work: _Activity | None = None
    name = ""
    busy = 0.0
    ended = -math.inf


_thread = _Thread()
_last_shown = -math.inf


@contextmanager
def working(name: str, wanted: bool = True) -> Iterator[None]:
    """The outermost such block decides the name, and whether anything is shown."""
    if _thread.work is not None:
        yield
        return
    now = time.monotonic()
    goes_on = name == _thread.name and now - _thread.ended < _PAUSE
    work = _thread.work = _Activity(name, wanted, now - _thread.busy * goes_on)
    try:
        yield
    finally:
        _thread.work, _thread.name, _thread.ended = None, name, time.monotonic()
        _thread.busy = _thread.ended - work.began if work.doing else now - work.began
        if work.drawn:
            _write(_ERASE)


def doing(what: str) -> None:
    if _thread.work is not None:
        _thread.work.doing = what
        tick()


def tick() -> None:
    """For whoever waits or works for long to call often."""
    global _last_shown
    work, now = _thread.work, time.monotonic()
    if work is None or not (work.wanted and work.doing) or now - work.began < _PATIENCE:
        return
    redraws = _is_terminal()
    if now - _last_shown >= (_BETWEEN_REDRAWS if redraws else _BETWEEN_LINES):
        _last_shown, line = now, f"tdsl: {work.name}: {work.doing} ({now - work.began:.0f} s)"
        work.drawn |= redraws
        _write(f"{_ERASE}{line[: shutil.get_terminal_size().columns - 1]}\r" if redraws else f"{line}\n")


def _is_terminal() -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False


def _write(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # stderr may be missing, broken or closed
        sys.stderr.write(text)
        sys.stderr.flush()
