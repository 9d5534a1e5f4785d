"""Every error that tdsl raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any, Self

from tdsl.ir.location import Location, here


class Error(Exception):
    """Prints as `file:line: message`, then that line of the program, then each detail that is not ""."""

    def __init__(self, message: str, *details: str, at: Location | None = None) -> None:
        self.location = at
        lines = [message] if at is None else [f"{at}: {message}"]
        if at is not None and at.text:
            lines.append(f"    {at.text}")
        super().__init__("\n".join([*lines, *(f"  {detail}" for detail in details if detail)]))

    @classmethod
    def _here(cls, message: str, *details: str) -> Self:
        """At the user's current line."""
        return cls(message, *details, at=here())

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__module__ = "tdsl"  # tracebacks show the name that users import


class ShapeError(Error):
    """Sizes, ranks or axes that do not fit."""


class DTypeError(Error):
    """A dtype that the operation or the spec does not take."""


class TraceError(Error):
    """Python that cannot become a graph, or a call that does not fit the function."""


class CheckError(Error):
    """An index out of range, or a failed `require`."""


class CompileError(Error):
    """A kernel that could not be built or loaded."""


class CacheMiss(Error):
    """`tune="frozen"` met a kernel that was not warmed."""


class ConfigError(Error):
    """A wrong setting or option."""


class NumericsError(Error, AssertionError):
    """A result outside its tolerance."""

    #: The text of a script that reproduces the failure, where one was made.
    script: str = ""


def suggestion(word: Any, options: Iterable[str]) -> str:
    """The option that `word` most likely meant, or all of them."""
    options = list(options)
    close = difflib.get_close_matches(str(word).lower(), [option.lower() for option in options], 1)
    meant = "".join(f"Did you mean {option}? " for option in options if option.lower() in close)
    return f"{meant}The choices are {', '.join(options)}."
