"""Verifies a function on many drawn arguments, and shrinks a failure to a script."""

from __future__ import annotations

import random
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from tdsl.function.jit import Function
from tdsl.function.tracing import Array
from tdsl.ir import dtypes
from tdsl.ir.errors import CheckError, CompileError, ConfigError, NumericsError, ShapeError
from tdsl.lang import pytree
from tdsl.runtime.triton import triton_version
from tdsl.testing import plain, scripts
from tdsl.testing.arguments import Example, Examples, Ranges
from tdsl.testing.differences import with_gradients
from tdsl.testing.search import search
from tdsl.testing.verify import Expectation, Report, call, jitted

_SHRINK_SECONDS = 60
#: The cost of the largest example that also runs on the interpreter, and that has its gradients differenced.
_INTERPRETED, _DIFFERENCED = 5_000, 200_000


@dataclass
class Summary:
    seed: int
    #: Those that passed; how many of them also ran on the interpreter; and why others were discarded.
    examples: int = 0
    interpreted: int = 0
    discarded: Counter[str] = field(default_factory=Counter)
    report: Report = field(default_factory=Report)

    @property
    def unchecked(self) -> int:
        """The elements, of all those examples, whose tolerance was too wide to mean anything."""
        return self.report.unchecked

    def __str__(self) -> str:
        counts = f"{self.interpreted} also interpreted, {self.discarded.total()} discarded"
        return f"{self.examples} examples passed ({counts}): {self.report}"


def check(
    fn: Callable[..., Any],
    *,
    examples: int = 100,
    seed: int | None = None,
    backend: str | None = None,
    grad: bool = False,
    against: Callable[..., Any] | None = None,
    ranges: Ranges | None = None,
    sizes: Mapping[str, Any] | None = None,
) -> Summary:
    """Verifies `fn` on arguments that `arguments` draws. A `NumericsError` has the smallest as its `.script`.

    `against` is a NumPy function to take as the truth; it gets float64. `grad` also checks gradients.
    It warns if most elements were unchecked.
    """
    drawn = Examples(jitted(fn, backend).with_options(tune="off"), ranges or {}, sizes or {})
    summary = check_examples(drawn, examples, Summary(pick_seed(seed)), grad, against)
    summary.report.warn_if_mostly_unchecked(drawn.name)
    return summary


def pick_seed(seed: int | None) -> int:
    return random.SystemRandom().randrange(2**32) if seed is None else seed


class _Rejected(Exception):
    """The reference does not take these arguments."""


def check_examples(
    drawn: Examples,
    count: int,
    summary: Summary,
    grad: bool = False,
    against: Callable[..., Any] | None = None,
    progress: Callable[[int], None] = lambda passed: None,
) -> Summary:
    """Keeps its counts in `summary`, so that they outlast a failure."""
    if type(count) is not int or count < 1:
        raise ConfigError(f"examples must be a whole number from 1, not {count!r}")
    if against is not None and not callable(against):
        raise ConfigError(f"against must be a function of NumPy arrays, not {against!r}")
    function = drawn.function
    failed_on: list[tuple[Example, str | None]] = []

    @cache
    def variant(backend: str | None) -> Function:
        chosen = jitted(function, backend)
        return with_gradients(chosen) if grad else chosen

    def attempt(example: Example) -> None:
        if example.problem:
            summary.discarded[example.problem] += not failed_on
            return
        on_cpu = example.device is not None and example.device.type == "cpu"
        interpreting = on_cpu and function.settings.backend == "auto" and triton_version() is not None
        backends = [None, "interpret"] if interpreting and example.cost <= _INTERPRETED else [None]
        for backend in backends:
            try:
                report = _examine(
                    variant(backend), *example.make(), against, example.cost <= _DIFFERENCED and grad
                )
            except _Rejected as reason:
                summary.discarded[str(reason)] += not failed_on
                return
            except Exception:
                failed_on.append((example, backend))
                raise
        if not failed_on:
            summary.examples += 1
            summary.interpreted += len(backends) > 1
            summary.report += report
            progress(summary.examples)

    # A function's own example may be there because few other arguments are valid.
    patience = 1 if drawn.own is None else 8

    def finished() -> bool:
        return summary.examples >= count or summary.discarded.total() > patience * max(count, 20)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has been traced")
        failure = search(drawn.strategy(), attempt, finished, summary.seed, _SHRINK_SECONDS)
        if failure is not None:
            example, error = failure
            if isinstance(error, NumericsError):
                backend = next(backend for one, backend in failed_on if repr(one) == repr(example))
                truth = _truth(against, *example.make()) if against else None
                error.script = scripts.for_check(function, example, backend, grad, against, truth)
                error.args = (
                    f"{error}\n  seed={summary.seed} found it. It is in .script:\n\n{error.script}",
                )
            raise error
    if summary.discarded.total() > patience * max(summary.examples, 20 * (summary.examples > 0)):
        reason, times = summary.discarded.most_common(1)[0]
        raise ConfigError(
            f"most examples for {function.__name__} were discarded: {summary.discarded.total()}, "
            f"against {summary.examples} that ran. Narrow the arguments with ranges= or sizes=.",
            f"{times} of them because of {reason}",
        )
    return summary


def examine(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    backend: str | None = None,
    grad: bool = False,
    against: Callable[..., Any] | None = None,
) -> Report:
    """What `check` does with one example. Its scripts call this."""
    function = jitted(fn, backend).with_options(tune="off")
    report = _examine(with_gradients(function) if grad else function, args, kwargs or {}, against, grad)
    report.warn_if_mostly_unchecked(function.__name__)
    return report


def _examine(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    against: Callable[..., Any] | None,
    differences: bool,
) -> Report:
    try:
        expected = Expectation(function, args, kwargs)
    except (CheckError, ShapeError) as error:
        raise _Rejected(str(error).partition("\n")[0]) from None
    truth = expected.truth
    if against is not None and (theirs := _truth(against, args, kwargs)) is not None:
        ours = [n for n, name in enumerate(expected.names) if "['gradient']" not in name]
        shapes = [[list(x.shape) for x in results] for results in (theirs, [truth[n] for n in ours])]
        if shapes[0] != shapes[1]:
            raise ShapeError(
                f"against returns the shapes {shapes[0]}, but {function.__name__} returns {shapes[1]}",
                f"the arguments have the shapes {[list(x.shape) for x in expected.inputs]}",
            )
        truth = [*theirs, *truth[len(theirs) :]]
    if differences:
        expected.check_gradients()
    try:
        results = call(function, args, kwargs)
    except (CheckError, CompileError) as error:
        raise NumericsError(
            f"the call raises {type(error).__name__}, but the reference does not", str(error)
        ) from error
    expected.check_types(results)
    # An exp that overflows is a fault in the formula. Anything else is just given too much.
    overflows = expected.bounds.overflows.values()
    return expected.compare(results, truth, finite=all(node.op == "exp" for node in overflows))


def _truth(
    against: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[np.ndarray] | None:
    """None where NumPy has no answer: it refuses some empty arrays, and even float64 can overflow."""

    def widened(x: Any) -> Any:
        return plain.widened(dtypes.to_numpy(x)) if isinstance(x, Array) else x

    args, kwargs = pytree.tree_map(widened, (tuple(args), kwargs))
    given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, np.ndarray)]
    overflowed: list[str] = []
    try:
        with (
            np.errstate(all="ignore", over="call", call=lambda kind, flag: overflowed.append(kind)),
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            returned = pytree.tree_leaves(against(*args, **kwargs))
        results = [widened(dtypes.to_numpy(x)) for x in returned]
    except Exception as error:
        if isinstance(error, ValueError | ZeroDivisionError) and any(x.size == 0 for x in given):
            return None
        raise ConfigError(
            f"against raised {type(error).__name__}: {error}",
            f"its arguments had the shapes {[list(x.shape) for x in given]}",
        ) from error
    return None if overflowed and not all(np.isfinite(x).all() for x in results) else results
