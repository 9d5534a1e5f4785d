"""What all commands share: options, printing as text or JSON, and exit statuses."""

from __future__ import annotations

import functools
import inspect
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from tdsl.cli.subject import Subject
from tdsl.ir.errors import ConfigError, DTypeError, Error, ShapeError, TraceError
from tdsl.lang import pytree
from tdsl.runtime.progress import working

Assignments = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="Sizes and static arguments.")
]
DTypeOption = Annotated[
    str | None, typer.Option("--dtype", help="For floating arguments; by default float32.")
]
BackendOption = Annotated[
    str | None, typer.Option("--backend", help="auto, triton, cpu, interpret or numpy.")
]
TargetOption = Annotated[str | None, typer.Option("--target", help="cpu, cuda:90, hip:gfx942...")]

_BAD_USAGE = (ConfigError, DTypeError, ShapeError, TraceError, OSError)


@dataclass
class Result:
    """What a command found: as data for --json, and as text and tables for people."""

    data: dict[str, Any]
    shown: Sequence[str | Table]
    failed: bool = False


def _shared(
    function: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="Or module:FUNCTION.")],
    assignments: Assignments = None,
    dtype: DTypeOption = None,
    backend: BackendOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Only its parameters are used."""


def command(function: Callable[..., Result]) -> Callable[..., None]:
    """Adds --json, prints the function's result as that asks, and exits with the right status.

    In place of a parameter `subject` come the arguments and options that describe one.
    """
    own = dict(inspect.signature(function, eval_str=True).parameters)
    *described, json_option = inspect.signature(_shared, eval_str=True).parameters.values()
    described = described if own.pop("subject", None) else []

    @functools.wraps(function)
    def wrapped(as_json: bool, **options: Any) -> None:
        try:
            # Whatever the user's own code prints must not spoil the JSON.
            with redirect_stdout(sys.stderr) if as_json else nullcontext():
                if described:
                    options["subject"] = Subject(*(options.pop(one.name) for one in described))
                result = function(**options)
        except (Error, OSError) as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            if as_json:
                print(json.dumps({"error": type(error).__name__, "message": str(error)}))
            raise typer.Exit(2 if isinstance(error, _BAD_USAGE) else 1) from None
        if as_json:
            print(json.dumps(pytree.tree_map(_plain, result.data), indent=2))
        else:
            console = Console(width=None if sys.stdout.isatty() else 200)
            for item in result.shown:
                console.print(item) if isinstance(item, Table) else print(item)
        raise typer.Exit(int(result.failed))

    parameters = [*described[:2], *own.values(), *described[2:], json_option]
    vars(wrapped)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
    wrapped.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapped


def _plain(value: Any) -> Any:
    """JSON has no NaN, infinity or path."""
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or isinstance(value, int | str) else str(value)


def table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> Table:
    """A column whose name ends in a space is set flush right."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        made.add_column(name.strip(), justify="right" if name.endswith(" ") else "left", overflow="fold")
    for row in rows:
        made.add_row(*(Text("" if cell is None else str(cell)) for cell in row))
    return made


@contextmanager
def progress() -> Iterator[Progress]:
    """A bar, on a terminal. It stands in for what calls would say meanwhile."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(
        *columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal
    )
    with bar, working("", wanted=False):
        yield bar


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def assigned(values: dict[Any, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
