"""The error of a frozen call that finds no binary, with the command that fills the gap."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence

from tdsl.ir import Location
from tdsl.ir.errors import CacheMiss
from tdsl.runtime.settings import working_folder


def _this_program() -> list[list[str]]:
    """What runs it again under `warm`. Nothing can for a prompt or `python -c`."""
    main = sys.modules.get("__main__")
    file, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if not file or file.startswith("<"):
        return []
    script = spec.name if spec and spec.parent else file
    return [["--script", script, "--", *sys.argv[1:]] if sys.argv[1:] else ["--script", script]]


def miss(problem: str, at: Location | None, commands: Sequence[Sequence[str]] = ()) -> CacheMiss:
    """Each command is the arguments of `tdsl warm`."""
    lines = [shlex.join(["tdsl", "warm", *words]) for words in commands or _this_program()]
    advice = [f"{'or: ' if number else 'run:'} {line}" for number, line in enumerate(lines)]
    if not lines:
        advice.append('Make this call once with tune="quick" or "off", and without TDSL_TUNE=frozen.')
    elif folder := working_folder():
        advice.append(f"Do so in {folder}, with the same TDSL_ variables.")
    error = CacheMiss(problem, *advice, at=at)
    vars(error)["problem"] = problem
    return error


def reworded(error: CacheMiss, call: Sequence[str], first: bool) -> CacheMiss:
    """With a command for just the call that missed, before or after the one for the whole program."""
    commands = [call, *_this_program()] if first else [*_this_program(), call]
    return miss(vars(error)["problem"], error.location, commands)
