"""The `tdsl` command."""

from __future__ import annotations

from collections.abc import Sequence

import typer

from tdsl.cli import cache, check, doctor, explain, run, warm
from tdsl.cli.output import command

app = typer.Typer(
    help="Compiles tensor programs to fused, tuned Triton and C kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _function in (
    run.run,
    explain.explain,
    warm.warm,
    check.check,
    check.bisect,
    run.bench,
    explain.export,
    doctor.doctor,
):
    app.command()(command(_function))
app.add_typer(cache.app, name="cache")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 if all is well, 1 if a check failed, and 2 for bad usage."""
    app(arguments, prog_name="tdsl")
