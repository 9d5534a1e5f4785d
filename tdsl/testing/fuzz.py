"""Tests the compiler itself, on random programs whose truth is plain NumPy."""

from __future__ import annotations

import multiprocessing
import operator
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import tdsl
from tdsl.function import arrays
from tdsl.function.jit import Function, Options
from tdsl.ir import dtypes
from tdsl.ir import sizes as symbolic
from tdsl.ir.errors import NumericsError
from tdsl.lang import pytree
from tdsl.lang.dims import Dim, wrap
from tdsl.passes import pipeline
from tdsl.runtime import choose
from tdsl.runtime.progress import working
from tdsl.runtime.triton import triton_version
from tdsl.testing import plain
from tdsl.testing.differences import weights_like, with_gradients
from tdsl.testing.exported import run_exported
from tdsl.testing.programs import Case, cases
from tdsl.testing.random_configs import GPU_TARGET, Choices, RandomFunction
from tdsl.testing.search import search
from tdsl.testing.verify import Expectation, Report
from tdsl.testing.writer import LONG, Data

__all__ = ["Case", "Data", "fuzz", "run_case"]

#: A process keeps every kernel that it has loaded, so each runs only this many programs.
_BATCH = 1000
#: The seconds after which one program counts as a hang.
_PATIENCE = 600
#: The longest axis on other back ends than the CPU's, which are interpreted or emulated as a rule.
_LONGEST_ON_TRITON = 70_001


def prepared(case: Case, backend: str, compiling: bool = True) -> tuple[Function, list[Any]]:
    """The jitted function and its arguments. With `compiling`, interpreted kernels are compiled too."""
    scope = {"xp": tdsl, "at": operator.attrgetter("at"), **dict(zip("ABC", tdsl.dims("A B C")))}
    scope["min"] = lambda *pair: wrap(symbolic.minimum(*(x.size if isinstance(x, Dim) else x for x in pair)))
    tune = "quick" if compiling else "off"
    promised = tuple(name for name in case.promised if name in case.arguments and name not in case.donate)
    options = Options(backend=backend, tune=tune, donate=case.donate, disable=case.disable, constant=promised)
    function: Any = RandomFunction(case.define(scope, annotated=True), options)
    for _ in range(case.order):
        function = with_gradients(function, case.constant)
    function.choices = Choices(case.tuning, case.vendor)
    device = choose.default_device(backend)

    def laid_out(name: str, x: np.ndarray) -> torch.Tensor:
        order = case.memory_order(name, x.ndim)
        tensor = arrays.dense(x.transpose(order), device)
        return tensor.permute(np.argsort(order).tolist()) if name in case.permuted else tensor

    named = zip(case.arguments, case.values())
    return function, [laid_out(name, x) if isinstance(x, np.ndarray) else x for name, x in named]


def _results(case: Case, function: Function, args: list[Any], backend: str, compiling: bool) -> list[Any]:
    """The tensors that `function` returns, got in the case's way."""
    if times := min(case.by_torch, case.order):
        inner, _ = prepared(replace(case, order=case.order - times), backend, compiling)
        return _by_autograd(inner, dict(zip(case.arguments, args)), case.constant, times)
    if case.exported and backend != "numpy" and triton_version() is not None:
        gpu = backend == "triton" and choose.backend_for_device(backend, choose.default_device(backend))
        plan = function.lower(*args, target=gpu.target.name if gpu else GPU_TARGET)
        return pytree.tree_leaves(run_exported(plan, args, interpreting=not gpu))
    if case.promised and not case.donate:  # the second call has only what the first has kept
        function(*args)
    return pytree.tree_leaves(function(*args))


def _by_autograd(function: Function, args: dict[str, Any], constant: Sequence[str], times: int) -> list[Any]:
    """What `with_gradients`, applied so many times, would give."""
    tensors = {name: x for name, x in args.items() if isinstance(x, torch.Tensor) and name not in constant}
    variables = [x.requires_grad_() for x in tensors.values() if x.is_floating_point()]
    results = pytree.tree_leaves(function(*args.values()))
    for left in range(times)[::-1]:
        flowing = [y for y in results if y.requires_grad]
        if flowing:
            weights = list(map(weights_like, flowing))
            results += torch.autograd.grad(
                flowing, variables, weights, create_graph=left > 0, materialize_grads=True
            )
        else:
            results += map(torch.zeros_like, variables)
    return results


def _by_numpy(case: Case) -> list[np.ndarray]:
    program = case.define({"xp": plain.xp, "at": plain.Updated}, annotated=False)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        wide = [plain.widened(x) if isinstance(x, np.ndarray) else x for x in case.values()]
        return [np.asarray(result) for result in program(*wide)]


@contextmanager
def _strictly() -> Iterator[None]:
    """A pass that fails only warns users. Donations may be copied."""
    with (
        warnings.catch_warnings(action="error", category=UserWarning),
        patch.object(pipeline, "verifying", True),
    ):
        warnings.filterwarnings("ignore", "tdsl: this update of the donated|.* copies what is donated")
        yield


def run_case(case: Case, backend: str, compiling: bool = True) -> Report:
    """Raises unless the compiled program gives NumPy's values, in the inferred shapes and dtypes."""
    with _strictly():
        function, args = prepared(case, backend, compiling)
        expected = Expectation(function, args, {})
        by_numpy = _by_numpy(case)
        truth = [*by_numpy, *expected.truth[len(by_numpy) :]]  # the rest are gradients
        for node, dtype, value in zip(expected.graph.outputs, case.results, by_numpy):
            shape = tuple(symbolic.evaluate(n, expected.sizes) for n in node.shape)
            if (node.dtype.name, shape) != (dtype, value.shape):
                message = f"a result is traced as {node.type}, but should be {dtype}{list(value.shape)}"
                raise NumericsError(message, at=node.location)
        if case.has_slopes:
            expected.check_gradients()
        results = [dtypes.to_numpy(x) for x in _results(case, function, args, backend, compiling)]
    expected.check_types(results)
    report = expected.compare(results, truth, finite=False)
    expected.compare(results, finite=False)
    for name, before, after in zip(case.arguments, case.values(), args):
        kept = isinstance(before, np.ndarray) and name not in case.donate
        if kept and before.tobytes() != dtypes.to_numpy(after).tobytes():
            raise NumericsError(f"the call changed its argument {name}, which was not donated")
    return report


def script(case: Case, backend: str) -> str:
    return (
        f"from tdsl.testing.fuzz import Case, Data, run_case\n\ncase = {case}\nrun_case(case, {backend!r})\n"
    )


@dataclass
class Outcome:
    #: Distinct programs that passed.
    passed: int = 0
    report: Report = field(default_factory=Report)
    #: The sum of their shares of unchecked elements. In the report, the few large programs outweigh the rest.
    unchecked: float = 0.0
    #: The smallest case that failed, and how.
    case: Case | None = None
    failure: str = ""


def fuzz_here(
    count: int,
    seed: int,
    backend: str,
    shrink_seconds: float = 10,
    compiling: bool = True,
    starting: Callable[[Case, int], None] = lambda case, passed: None,
) -> Outcome:
    """Runs `count` distinct programs in this process, or as many as pass before one fails."""
    seen: set[str] = set()
    outcome = Outcome()

    def run(case: Case) -> Report:
        starting(case, outcome.passed)
        return run_case(case, backend, compiling)

    def attempt(case: Case) -> None:
        if outcome.case is None and case.source in seen:
            return
        try:
            report = run(case)
        except Exception:
            outcome.case = case
            raise
        if outcome.case is None:
            seen.add(case.source)
            outcome.passed, outcome.report = len(seen), outcome.report + report
            outcome.unchecked += report.unchecked / max(report.elements, 1)

    programs = cases(max(LONG) if backend == "cpu" else _LONGEST_ON_TRITON)
    if failed := search(programs, attempt, lambda: len(seen) >= count, seed, shrink_seconds):
        outcome.case, error = _pruned(*failed, run) if shrink_seconds else failed
        frames = 0 if isinstance(error, NumericsError) else -6
        outcome.failure = "".join(traceback.format_exception(error, limit=frames, chain=False)).strip()
    return outcome


def _pruned(case: Case, error: Exception, run: Callable[[Case], object]) -> tuple[Case, Exception]:
    """Cuts away whole statements, at which Hypothesis is slow, since later choices depend on them."""
    pending = case.simpler()
    while candidate := next(pending, None):
        try:
            run(candidate)
        except Exception as other:
            if type(other) is type(error):
                case, error, pending = candidate, other, candidate.simpler()
    return case, error


def _serve(pipe: Connection, count: int, seed: int, backend: str) -> None:
    torch.set_num_threads(min(torch.get_num_threads(), 2))
    with working("", wanted=False):  # the parent shows the progress
        pipe.send(fuzz_here(count, seed, backend, starting=lambda *news: pipe.send(news)))


def fuzz(
    count: int, seed: int, backend: str, progress: Callable[[int], None] = lambda passed: None
) -> Outcome:
    """The same in processes of its own, so that a crash or a hang is reported like any other failure."""
    total, context = Outcome(), multiprocessing.get_context("spawn")
    while total.passed < count and total.case is None:
        ours, theirs = context.Pipe(duplex=False)
        batch = (theirs, min(count - total.passed, _BATCH), seed * 2**32 + total.passed, backend)
        worker = context.Process(target=_serve, args=batch, daemon=True)
        worker.start()
        theirs.close()
        last = Outcome()
        try:
            while ours.poll(_PATIENCE if last.case else None):
                if isinstance(news := ours.recv(), Outcome):
                    last = news
                    break
                last.case, last.passed = news
                progress(total.passed + last.passed)
            else:
                last.failure = f"it had not ended after {_PATIENCE} s"
        except EOFError:
            worker.join()
            if last.case is None:
                raise tdsl.Error(f"the fuzzer's process ended with status {worker.exitcode}") from None
            last.failure = f"the process ended with status {worker.exitcode}"
        finally:
            worker.kill()
            worker.join()
        sums = total.passed + last.passed, total.report + last.report, total.unchecked + last.unchecked
        total = Outcome(*sums, last.case, last.failure)
    return total
