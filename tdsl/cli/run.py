"""`tdsl run` and `tdsl bench`: calling a function, and timing it and its kernels."""

from __future__ import annotations

import inspect
import statistics
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from tdsl.autotune import timing
from tdsl.autotune.model import moved_bytes
from tdsl.autotune.trial import Trial
from tdsl.autotune.tuner import Tuner
from tdsl.cli import output
from tdsl.cli.output import Result, duration
from tdsl.cli.subject import Subject
from tdsl.ir import Spec, dtypes, grouped
from tdsl.ir.errors import ConfigError, NumericsError
from tdsl.ir.kernel import Fused
from tdsl.lang import pytree
from tdsl.lang.dims import Dim
from tdsl.runtime import choose
from tdsl.runtime.built import Built


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{path} is not an .npz file of plain arrays: {error}") from None


def _arguments(subject: Subject, given: dict[str, np.ndarray]) -> inspect.BoundArguments:
    """Arrays that are given also tell the sizes for those that are not."""
    values, templates = dict(subject.only()), subject.signature.templates
    for name, array in given.items():
        if isinstance(spec := templates.get(name), Spec):
            axes = zip(reversed(spec.sizes), reversed(array.shape))
            values |= {str(size): n for size, n in axes if isinstance(size, Dim) and str(size) not in values}
            lead = array.shape[: array.ndim - len(spec.sizes) + 1] if ... in spec.sizes else ()
            values |= {f"batch{axis}": size for axis, size in enumerate(lead)}
        elif name in templates and spec is None:
            values[name] = array
    bound = subject.arguments(values)
    paths = pytree.named_paths(bound.arguments)
    if unknown := sorted(given.keys() - {*paths}):
        raise ConfigError(
            f"the inputs hold {unknown[0]}, which is no argument", f"They are {', '.join(paths)}."
        )
    return subject.with_data(bound, given)


def _caller(subject: Subject, bound: inspect.BoundArguments) -> Callable[[], tuple[Any, float]]:
    """Makes one call, on copies of what it donates, and gives its result and its seconds."""

    def finished() -> float:
        if subject.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def call() -> tuple[Any, float]:
        args, kwargs = subject.function.spared(bound.args, bound.kwargs)
        start = finished()
        with torch.no_grad():
            result = subject.function(*args, **kwargs)
        return result, finished() - start

    return call


def _median_seconds(call: Callable[[], tuple[Any, float]]) -> float:
    seconds = [call()[1]]
    while sum(seconds) < 0.2 and len(seconds) < 100:
        seconds.append(call()[1])
    return statistics.median(seconds)


def _summary(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, torch.Tensor):
        return {"name": name, "dtype": type(value).__name__, "shape": [], "mean": value}
    row = {"name": name, "dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    numbers = dtypes.to_numpy(value).astype(np.float64)
    with np.errstate(all="ignore"):
        return row | {key: float(getattr(numbers, key)()) for key in ("min", "mean", "max") if numbers.size}


def run(
    subject: Subject,
    inputs: Annotated[Path | None, typer.Option(help="An .npz file with an array for each argument.")] = None,
) -> Result:
    """Call a function. Print its results' summary, its error against the reference, and its time."""
    from tdsl.testing import verify

    bound = _arguments(subject, _read_arrays(inputs) if inputs else {})
    call = _caller(subject, bound)
    result, first = call()
    leaves, structure = pytree.flatten(result)
    rows = list(map(_summary, pytree.paths(structure, "result"), leaves))
    data = {"function": subject.name, "results": rows, "first_call_seconds": first}
    data["seconds"] = seconds = _median_seconds(call)
    try:
        report = verify(subject.function, *bound.args, **bound.kwargs)
        data |= {"max_error": report.max_error, "tolerance_used": report.tolerance_used}
        verdict = f"largest error: {report.max_error:.3g}, {report.tolerance_used:.0%} of the tolerance"
    except NumericsError as error:
        data["failure"] = verdict = f"NumericsError: {error}"
    cells = (
        (
            row["name"],
            f"{row['dtype']}{row['shape']}",
            *(_number(row.get(key)) for key in ("min", "mean", "max")),
        )
        for row in rows
    )
    timed = f"time: {duration(seconds)} a call; the first took {duration(first)}"
    return Result(
        data, [output.table(["", "type", "min ", "mean ", "max "], cells), verdict, timed], "failure" in data
    )


def _number(value: Any) -> Any:
    return f"{value:.4g}" if isinstance(value, float) else value


def _against_limits(built: Built, sizes: Any, tuner: Tuner) -> dict[str, Any]:
    """A kernel's time, beside those of a copy of as many bytes and of torch's best matmul."""
    space, device = built.space, tuner.backend.device
    moved = sum(moved_bytes(launch, sizes) for launch in built.schedule.launches)
    source, copy = torch.zeros(2, max(moved // 8, 1), dtype=torch.float32, device=device)
    works = {"kernel": Trial(space, sizes, tuner.backend).runner(built), "copy": lambda: copy.copy_(source)}
    side = 4096 if device.type == "cuda" else 768
    node = space.kernel.contraction if isinstance(space.kernel, Fused) else None
    if node is not None and node.dtype.is_float and space.kernel.family == "contract":
        dtype = (node.args[0] if side == 4096 else node).dtype
        square = torch.ones(side, side, dtype=dtype.torch, device=device)
        works["matmul"] = lambda: torch.mm(square, square)
    times = timing.race(works, timing.stopwatch(tuner.backend), "kernel")
    row = {"name": space.kernel.name, "config": dict(built.config), "seconds": times["kernel"]}
    row |= {"bytes": moved, "share_of_copy": times["copy"] / times["kernel"]}
    if "matmul" in times:
        # The groups of a grouped sum share its inner axis out.
        roles = ("m", "n", "inner", *(() if node and grouped.is_grouped(node) else ("batch",)))
        row["flops"] = flops = 2 * space.geometry.count(sizes, *roles)
        row["share_of_matmul"] = flops / times["kernel"] / (2 * side**3 / times["matmul"])
    return row


def bench(subject: Subject) -> Result:
    """Time each kernel against the machine's limits: a copy of as many bytes, and a large matmul."""
    jitted, name = subject.function, subject.function.settings.backend
    if name in ("interpret", "numpy"):
        raise ConfigError(f"the {name} back end has no kernels to time", "Use cpu or triton.")
    bound = _arguments(subject, {})
    call = _caller(subject, bound)
    call()
    invocation = jitted.prepare(bound.args, bound.kwargs)
    program, sizes = jitted.program(invocation.traced, jitted.orders(invocation)), invocation.sizes
    tuner = program.tuner(choose.backend_for_device(name, subject.device))
    target = tuner.backend.target
    rows = [_against_limits(x, sizes, tuner) for x in tuner.prepare(program.spaces(sizes, target), sizes)]
    seconds = _median_seconds(call)
    cells = [
        (
            *(row["name"], duration(row["seconds"]), f"{row['bytes'] / row['seconds'] / 1e9:.1f}"),
            f"{row['share_of_copy']:.0%}",
            f"{row['flops'] / row['seconds'] / 1e9:.0f}" if "flops" in row else "",
            f"{row['share_of_matmul']:.0%}" if "flops" in row else "",
            output.assigned(row["config"]),
        )
        for row in rows
    ]
    columns = ["kernel", "time ", "GB/s ", "of a copy ", "GFLOP/s ", "of a matmul ", "config"]
    data = {"function": jitted.__name__, "target": target.name, "seconds": seconds, "kernels": rows}
    return Result(data, [output.table(columns, cells), f"the whole call: {duration(seconds)}"])
