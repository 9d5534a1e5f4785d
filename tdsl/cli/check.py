"""`tdsl check` and `tdsl bisect`: is a function, or the compiler, right, and if not, why."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tdsl.cli import output
from tdsl.cli.output import Assignments, BackendOption, DTypeOption, Result
from tdsl.cli.subject import Subject
from tdsl.fp16.auditing import Finding, audit
from tdsl.ir.errors import CheckError, ConfigError, NumericsError
from tdsl.lang.dims import Dim
from tdsl.runtime import choose, settings

if TYPE_CHECKING:  # Hypothesis is slow to load, and other commands do without it
    from tdsl.testing.arguments import Examples

Script = Annotated[Path | None, typer.Option(help="Where to write the script that repeats a failure.")]


@contextmanager
def _counting(what: str, total: int) -> Iterator[Callable[[int], None]]:
    with output.progress() as bar:
        task = bar.add_task(what, total=total)
        yield lambda done: bar.update(task, completed=done)


def _keep(script: str, path: Path | None) -> str:
    if path is None:
        return f"this script repeats it:\n\n{script}"
    path.write_text(script)
    return f"{path} repeats it"


def check(
    function: Annotated[
        str | None, typer.Argument(metavar="[FILE.py:FUNCTION]", help="Without one, the compiler itself.")
    ] = None,
    assignments: Assignments = None,
    examples: Annotated[int, typer.Option(min=1, help="How many arguments, or random programs.")] = 100,
    seed: Annotated[int | None, typer.Option(min=0, help="By default a random one.")] = None,
    grad: Annotated[bool, typer.Option("--grad", help="Check gradients too.")] = False,
    script: Script = None,
    dtype: DTypeOption = None,
    backend: BackendOption = None,
) -> Result:
    """Compare a function with its reference on awkward arguments, and list where 16 bits hurt."""
    from tdsl.testing.check import Summary, check_examples, pick_seed

    summary = Summary(pick_seed(seed))
    if function is None:
        if dtype is not None:
            raise ConfigError("--dtype needs a function", "Random programs use every dtype.")
        return _fuzz(examples, summary.seed, backend, script)
    subject = Subject(function, assignments, dtype, backend)
    drawn = _examples(subject)
    data: dict[str, Any] = {"function": drawn.name, "seed": summary.seed, "failures": 0}
    try:
        with _counting(f"checking {drawn.name}", examples) as progress:
            shown = [str(check_examples(drawn, examples, summary, grad, progress=progress))]
        summary.report.warn_if_mostly_unchecked(drawn.name)
    except NumericsError as error:
        failure = str(error).partition("\n  seed=")[0]
        data |= {"failures": 1, "failure": failure, "script": error.script}
        heading = f"after {summary.examples} examples with --seed {summary.seed}:"
        shown = [heading, f"NumericsError: {failure}", _keep(error.script, script)]
    findings = _audited(drawn, subject)
    data |= {"examples": summary.examples + data["failures"], "discarded": summary.discarded.total()}
    data |= asdict(summary.report)
    data["findings"] = [{**vars(finding), "location": str(finding.location)} for finding in findings]
    shown += map(str, findings) if findings else ["the audit finds nothing"]
    return Result(data, shown, bool(data["failures"]))


def _examples(subject: Subject) -> Examples:
    """Sizes that were given bound those that are drawn. Arguments without specs are as for `tdsl run`."""
    from tdsl.testing.arguments import Examples, can_be_drawn

    given, templates = subject.assignments, subject.signature.templates
    given = {str(templates[k]) if isinstance(templates.get(k), Dim) else k: v for k, v in given.items()}
    limits = {
        name: (min(v), max(v))
        for name, v in given.items()
        if name in subject.size_names or name.startswith("batch")
    }
    fixed = {
        name: values[0] for name, values in given.items() if name in templates and templates[name] is None
    }
    if several := [name for name in fixed if len(given[name]) > 1]:
        raise ConfigError(f"this command takes one value for {several[0]}, which is not a size")
    function = subject.function.with_options(tune="off", example=None)  # the subject calls that
    if subject.example:
        made = subject.with_data(subject.arguments(subject.combinations()[0])).arguments
        fixed = {name: x for name, x in made.items() if not can_be_drawn(function, name, x)} | fixed
        limits = {
            name: limit for name, limit in limits.items() if name in Examples(function, {}, {}, fixed).spans
        }
    return Examples(function, {}, limits, fixed, subject.dtype)


def _audited(drawn: Examples, subject: Subject) -> list[Finding]:
    """On the function's own example if it has one, else on ordinary values."""
    if subject.example:
        bound = subject.with_data(subject.arguments(subject.combinations()[0]))
        args, kwargs = bound.args, bound.kwargs
    else:
        args, kwargs = drawn.typical().make()
    try:
        return audit(drawn.function, *args, **kwargs)
    except CheckError:
        return []


def _fuzz(count: int, seed: int, backend: str | None, path: Path | None) -> Result:
    from tdsl.testing import fuzz

    backend = settings.resolve(backend=backend).backend
    device = choose.default_device(backend)
    if backend == "auto":
        backend = choose.backend_for_device(backend, device).name
    with _counting(f"random programs on {backend}", count) as progress:
        outcome = fuzz.fuzz(count, seed, backend, progress)
    failures = int(outcome.case is not None)
    data = {"backend": backend, "seed": seed, "examples": outcome.passed + failures, "failures": failures}
    data |= {"elements": outcome.report.elements, "unchecked": outcome.report.unchecked}
    data["unchecked_share"] = share = outcome.unchecked / max(outcome.passed, 1)
    shown = [f"{outcome.passed} random programs passed on {backend} with --seed {seed}: {outcome.report}"]
    shown.append(f"on average {share:.1%} of a program's elements were unchecked")
    if outcome.case is not None:
        data |= {"failure": outcome.failure, "script": (text := fuzz.script(outcome.case, backend))}
        shown += ["the next one failed:", outcome.failure, _keep(text, path)]
    return Result(data, shown, bool(failures))


def bisect(subject: Subject, script: Script = None) -> Result:
    """Name the first pass, or else the kernel, that makes a call fail or differ from the reference."""
    from tdsl.testing.bisect import Blame, verdict

    bound, name = subject.with_data(subject.arguments(subject.only())), subject.name
    with output.progress() as bar:
        bar.add_task(f"bisecting {name}", total=None)
        found = verdict(subject.function, bound.args, bound.kwargs)
    data: dict[str, Any] = {"function": name, "culprit": None}
    if not isinstance(found, Blame):
        found.warn_if_mostly_unchecked(name)
        return Result(
            data | asdict(found), [f"nothing is at fault, as far as the call could be checked: {found}"]
        )
    data |= {"culprit": found.culprit, "kind": found.kind, "locations": list(map(str, found.locations))}
    data |= {"symptom": found.symptom, "script": found.script}
    short = script is not None or len(found.script) < 10_000
    last = _keep(found.script, script) if short else "--script FILE writes a script that repeats it"
    return Result(data, [str(found), last], True)
