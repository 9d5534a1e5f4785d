"""Names from the array API standard that tdsl does not have yet, each with an error that says so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tdsl.ir.errors import DTypeError, TraceError
from tdsl.ir.location import here

_REASONS = {
    "imag": "there are no complex numbers.",
    **dict.fromkeys(
        ("sort", "argsort"), "there is no sorting. tdsl.top_k gives the greatest values in order."
    ),
    **dict.fromkeys(
        ("nonzero", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
        "the size of its result depends on values. tdsl.where keeps the shape.",
    ),
}


class _NoSuchDType(DTypeError, AttributeError):
    """Lets `hasattr` and `getattr` with a default work."""

    __qualname__ = "DTypeError"


def missing(name: str) -> Callable[..., NoReturn]:
    """What `tdsl.<name>` gives for a name that is not there."""
    if name in ("complex64", "complex128"):
        raise _NoSuchDType("complex numbers are not supported yet", at=here())
    if name not in _REASONS:
        raise AttributeError(f"module 'tdsl' has no attribute {name!r}")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(f"{name} is not supported yet: {_REASONS[name]}", at=here())

    return refuse
