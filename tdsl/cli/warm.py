"""`tdsl warm`: finding the kernels that some calls will need, and having them tuned and compiled."""

from __future__ import annotations

import importlib.util
import math
import os
import re
import runpy
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import typer

from tdsl.autotune import warm as warming
from tdsl.autotune.tuner import Request, Tuner, recording
from tdsl.cli import output
from tdsl.cli.output import BackendOption, DTypeOption, Result, TargetOption, duration
from tdsl.cli.subject import Subject, Values
from tdsl.function.arrays import requiring_grad
from tdsl.ir import Spec, bucket
from tdsl.ir.errors import CheckError, ConfigError, ShapeError
from tdsl.lang import pytree
from tdsl.runtime import choose, settings

_MOST_ROWS = 20
_BETWEEN_LINES = 10.0  # seconds


def _shard(text: str | None) -> tuple[int, int]:
    """Shards may be numbered from 0 or from 1. Under torchrun each rank is one."""
    if text is None and "TORCHELASTIC_RUN_ID" not in os.environ and "LOCAL_RANK" not in os.environ:
        return 0, 1
    text = text or f"{os.environ.get('RANK', 0)}/{os.environ.get('WORLD_SIZE', 1)}"
    match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", text)
    if not match or int(match[1]) > int(match[2]):
        raise ConfigError(f"--shard cannot be {text!r}", "Write I/N for the I-th of N, such as 1/4.")
    return int(match[1]) % int(match[2]), int(match[2])


def _as_number(leaf: Any) -> Any:
    scalar = isinstance(leaf, Spec) and leaf.dtype and not leaf.sizes
    return {"float": 0.0, "int": 0, "bool": False}[leaf.dtype.kind] if scalar else leaf


def _for_call(subject: Subject, values: Values, tuner: Tuner, grad: bool) -> Iterator[Request]:
    function, bound = subject.function, subject.arguments(values)
    given = bound.args, bound.kwargs
    # A scalar may come as a 0-d tensor or as a number, and each has its own kernels.
    for args, kwargs in (given, pytree.tree_map(_as_number, given)):
        invocation = function.prepare(args, kwargs)
        traced, sizes = invocation.traced, invocation.sizes
        wanted, programs = requiring_grad(invocation.described()) or traced.float_arguments, []
        for orders in dict.fromkeys([(), function.orders(invocation)]):
            programs.append(function.program(traced, orders))
            if grad and wanted:
                programs += function.differentiable(traced, wanted, orders).programs(sizes)
        if grad and wanted:
            programs += function.differentiable(traced, wanted).programs({})  # which torch.compile runs
        for program in dict.fromkeys(programs):
            target = tuner.backend.target
            spaces, runs = program.spaces(sizes, target), program.runs(sizes, target)
            yield from (Request(tuner, x, x.own(sizes), count) for x, count in zip(spaces, runs))


def _same_buckets(values: Values, names: Sequence[str]) -> Iterator[Values]:
    """`values`, and then others to try if the function refuses those."""
    yield values
    for name in (name for name in names if name in values):
        top = bucket(values[name])
        sizes = range(top, top // 2, -1)
        yield from ({**values, name: size} for size in (*sizes[:64], *sizes[64:][-1:]))


def _for_function(subject: Subject, target: str | None, grad: bool) -> tuple[list[Request], list[str]]:
    """The kernels, and a note for each combination that the function does not take."""
    function, name = subject.function, subject.function.settings.backend
    if name in ("interpret", "numpy"):
        raise ConfigError(f"the {name} back end compiles nothing, so there is nothing to warm")
    backend = (
        choose.backend_for_device(name, subject.device)
        if target is None
        else choose.backend_for_target(target)
    )
    tuner = Tuner(backend, function.settings, function.counts)
    requests: list[Request] = []
    refusals = {}
    combinations = subject.combinations()
    for values in combinations:
        errors = []
        for tried in _same_buckets(values, subject.size_names if len(combinations) > 1 else ()):
            try:
                requests += list(_for_call(subject, tried, tuner, grad))
                break
            except (ShapeError, CheckError) as error:
                errors.append(error)
        else:
            refusals[output.assigned(dict(values))] = errors[0]
    if len(refusals) == len(combinations):
        raise next(iter(refusals.values()))
    return requests, [f"skipped {sizes}: {str(error).splitlines()[0]}" for sizes, error in refusals.items()]


def _is_module(name: str) -> bool:
    """As `python -m` would find it."""
    sys.path.insert(0, str(settings.working_folder() or settings.FIRST_FOLDER))
    try:
        return not name.endswith(".py") and importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def _for_script(script: Path, arguments: Sequence[str], backend: str | None) -> list[Request]:
    if script.is_file():
        sys.path.insert(0, str(script.absolute().parent))
        run = partial(runpy.run_path, str(script.absolute()))
    elif _is_module(str(script)):
        run = partial(runpy.run_module, str(script), alter_sys=True)
    else:
        raise ConfigError(f"there is no file {script}")
    environment = {"TDSL_BACKEND": settings.parse("backend", backend)} if backend else {}
    argv = mock.patch.object(sys, "argv", [str(script), *arguments])
    with argv, mock.patch.dict(os.environ, environment), recording() as requests:
        try:
            run(run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise CheckError(f"{script} failed ({stop.code}), so nothing was warmed") from None
    return requests


def _row(report: warming.Warmed) -> dict[str, Any]:
    request, entry = report.request, report.entry
    row: dict[str, Any] = {
        "kernel": request.space.kernel.name,
        "status": report.status,
        "timed": report.timed,
        "runs": request.runs,
    }
    row["sizes"] = {str(symbol): size for symbol, size in request.sizes.items()}
    if entry is not None:
        row |= {"config": dict(entry.config), "gain": entry.untuned_microseconds / entry.microseconds}
        row |= {"seconds": entry.microseconds / 1e6, "untuned_seconds": entry.untuned_microseconds / 1e6}
    dropped = [{"config": dict(one.config), "reason": one.reason} for one in report.dropped]
    return row | {"dropped": dropped, "notes": report.notes}


def _time(rows: Iterable[dict[str, Any]], key: str = "untuned_seconds") -> float:
    """That of all their runs."""
    return sum(row.get(key, 0) * row["runs"] for row in rows)


def _summary(rows: list[dict[str, Any]], gaps: int) -> str:
    text, searched = (
        f"{len(rows)} kernels and sizes, {gaps} missing",
        [x for x in rows if x["status"] == "tuned"],
    )
    if not _time(searched):
        return text
    share, gain = _time(searched) / _time(rows), _time(searched) / _time(searched, "seconds")
    return (
        f"{text}; the {len(searched)} that were searched took {share:.0%} of the time, and gained {gain:.2f}×"
    )


def _logged(reports: Iterable[warming.Warmed], count: int) -> Iterator[warming.Warmed]:
    """In place of the bar, which a log cannot show."""
    began = last = time.monotonic()
    print(f"tdsl: warming {count} kernels and sizes", file=sys.stderr, flush=True)
    for done, report in enumerate(reports, 1):
        if (now := time.monotonic()) - last >= _BETWEEN_LINES:
            print(f"tdsl: warmed {done} of {count} ({now - began:.0f} s)", file=sys.stderr, flush=True)
            last = now
        yield report


def _result(rows: list[dict[str, Any]], notes: list[str], stopped: bool) -> Result:
    ranked = sorted(range(len(rows)), key=lambda n: (rows[n]["status"] != "missing", -_time([rows[n]])))
    shown = [rows[n] for n in sorted(ranked[:_MOST_ROWS])]
    cells = [
        (
            *(row["kernel"], output.assigned(row["sizes"]), row["status"], row["timed"] or ""),
            *(duration(row[key]) if key in row else "" for key in ("untuned_seconds", "seconds")),
            f"{row['gain']:.2f}×" if "gain" in row else "",
            output.assigned(row.get("config", {})),
        )
        for row in shown
    ]
    rest = len(rows) - len(shown)
    lines = [f"and {rest} more, which --json lists"] * bool(rest) + notes
    for row in shown:
        label = f"{row['kernel']} {output.assigned(row['sizes'])}".rstrip()
        lines += (f"{label}: {note}" for note in row["notes"])
        for reason in dict.fromkeys(x["reason"] for x in row["dropped"]):
            first, *others = (x["config"] for x in row["dropped"] if x["reason"] == reason)
            more = f" and {len(others)} more" * bool(others)
            lines.append(f"{label}: dropped {output.assigned(first)}{more}: {reason}")
    gaps = sum(row["status"] == "missing" for row in rows)
    lines.append(_summary(rows, gaps))
    lines += ["Stopped. What was measured is kept: run the same command to go on."] if stopped else []
    columns = ["kernel", "sizes", "status", "tried ", "untuned ", "tuned ", "gain ", "config"]
    data = {"kernels": rows, "gaps": gaps, "notes": notes, "stopped": stopped}
    return Result(data, [output.table(columns, cells), *lines], bool(gaps) or stopped)


def warm(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE.py:FUNCTION [NAME=VALUES]...", help="With --script, its arguments, after --."
        ),
    ] = None,
    script: Annotated[Path | None, typer.Option(help="Warm every call of this script or module.")] = None,
    budget: Annotated[float | None, typer.Option(min=0, help="Seconds for the whole run's searches.")] = None,
    grad: Annotated[bool, typer.Option("--grad", help="Also what torch's autograd will need.")] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Do only this share of the work.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Change nothing; exit with 1 on a gap.")] = False,
    target: TargetOption = None,
    dtype: DTypeOption = None,
    backend: BackendOption = None,
) -> Result:
    """Tune and compile ahead of time, so that tune="frozen" serves these sizes' power-of-two buckets."""
    index, count = _shard(shard)
    if budget is not None and math.isnan(budget):
        raise ConfigError("--budget must be a number of seconds")
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    notes: list[str] = []
    if script is not None:
        if target or dtype or grad:
            raise ConfigError("--target, --dtype and --grad do not go with --script, whose own calls decide")
        found = _for_script(script, words or (), backend)
    elif words:
        with recording():  # or a frozen call that the module makes as it is imported would fail
            subject = Subject(words[0], words[1:], dtype, backend)
        found, notes = _for_function(subject, target, grad)
    else:
        raise ConfigError("warm needs FILE.py:FUNCTION and its sizes, or --script FILE.py")
    requests = warming.distinct(found)
    mine = requests[index::count]
    reports = map(warming.check, mine) if check else warming.warm(mine, budget)
    rows: list[dict[str, Any]] = []
    try:
        with output.progress() as bar:
            if bar.disable and mine and not check and mine[0].tuner.settings.progress == "on":
                reports = _logged(reports, len(mine))
            rows.extend(map(_row, bar.track(reports, len(mine), description="Warming")))
        # Ranks of a script need not all make the same calls, so another's share may not hold these.
        for position, request in enumerate(requests if script and not check else ()):
            if position % count != index:
                warming.compile_only(request)
    except KeyboardInterrupt:
        return _result(rows, notes, stopped=True)
    return _result(rows, notes, stopped=False)
