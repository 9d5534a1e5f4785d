"""Tests the compiler itself, on random programs whose truth is plain NumPy."""

from __future__ import annotations

import math
import multiprocessing
import operator
import random
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

import tdsl
from tdsl.autotune.tuner import Tuner
from tdsl.codegen.configs import Space
from tdsl.codegen.schedule import Config
from tdsl.compiler import Program
from tdsl.function import arrays
from tdsl.function.jit import Function, Options
from tdsl.ir import sizes as symbolic
from tdsl.ir.errors import NumericsError
from tdsl.ir.graph import Graph
from tdsl.ir.sizes import Sym
from tdsl.lang import pytree
from tdsl.runtime import choose, cpu
from tdsl.runtime.backend import Backend
from tdsl.runtime.binaries import Binaries
from tdsl.runtime.built import Built, Draft, build, draft
from tdsl.testing import plain
from tdsl.testing.differences import check_gradients, with_gradients
from tdsl.testing.programs import Case, cases
from tdsl.testing.search import search
from tdsl.testing.together import Together
from tdsl.testing.verify import Expectation, Report
from tdsl.testing.writer import Data

__all__ = ["Case", "Data", "fuzz", "run_case"]

#: What the interpreter's kernels must also compile for, since it accepts code that the compiler rejects.
GPU_TARGET = "cuda:90"
#: A process keeps every kernel that it has loaded, so each runs only this many programs.
_BATCH = 1000
#: Small tiles make small tensors have tails, loops and splits.
_LARGEST_TILE, _LARGEST_SPLIT = 64, 4
#: The interpreter takes about a millisecond for each tile.
_MOST_INTERPRETED_TILES = 48
#: For the C compiler: no optimising, and the header's functions are called rather than inlined.
_QUICKLY = ("-O0", "-Dalways_inline=unused")
#: A GPU's code is unrolled over a thread's share of a tile, and can take minutes to compile.
_MOST_PER_THREAD = 32


class _RandomTuner(Tuner):
    """Takes any legal config."""

    seed = 0

    def prepare(self, spaces: Sequence[Space], sizes: Mapping[Sym, int]) -> list[Built]:
        drafts = [self._draft(space, {s: sizes[s] for s in space.kernel.symbols}) for space in spaces]
        builders = [self.binaries]
        if self.backend.name == "interpret" and self.settings.tune != "off":
            gpu = choose.backend_for_target(GPU_TARGET)
            builders.insert(0, Binaries(gpu, self.settings.cache_dir, self.counts))
        for binaries in builders:
            results = build(drafts, binaries, save=False)
            if failure := next((x for x in results if isinstance(x, Exception)), None):
                raise failure
        return [x for x in results if isinstance(x, Built)]

    def _draft(self, space: Space, sizes: Mapping[Sym, int]) -> Draft:
        chance = random.Random(f"{self.seed} {space.kernel.family} {len(space.kernel.nodes)}")
        for _ in range(12 if self.seed else 0):
            one = draft(space, _any_config(space, chance), sizes)
            few = self.backend.native or _tiles(one, sizes) <= _MOST_INTERPRETED_TILES
            if few and (not space.target.is_gpu or _per_thread(one) <= _MOST_PER_THREAD):
                break
        else:
            one = draft(space, space.guess(sizes), sizes)
        if self.seed % 8 == 7:
            launches = tuple(replace(launch, wide=True) for launch in one.schedule.launches)
            return replace(one, schedule=replace(one.schedule, launches=launches))
        return one


def _any_config(space: Space, chance: random.Random) -> Config:
    config = {}
    for name, values in space.choices.items():
        small = [x for x in values if x <= (_LARGEST_SPLIT if name in ("split", "warps") else _LARGEST_TILE)]
        config[name] = chance.choice([*small, *values[:1] * (name == "split")] or values[:1])
    return config


def _tiles(one: Draft, sizes: Mapping[Sym, int]) -> int:
    launch = one.schedule.launches[0]
    return math.prod(max(symbolic.evaluate(a.tiles, sizes), 1) for a in launch.axes if a.extent != a.tile)


def _per_thread(one: Draft) -> float:
    values = (value for launch in one.schedule.launches for value in launch.values)
    tiles = (
        math.prod(a.tile for a in v.param) / 16 if v.op == "dot" else math.prod(a.tile for a in v.axes)
        for v in values
    )
    return max(tiles, default=1) / (one.config["warps"] * one.space.target.warp_size)


class _RandomProgram(Program):
    seed = 0

    def tuner(self, backend: Backend) -> Tuner:
        tuner = _RandomTuner(backend, self.settings, self.counts)
        tuner.seed = self.seed
        if backend.name == "cpu":
            chance, known = random.Random(self.seed), cpu.host_instruction_sets()
            chosen = chance.choice([*known[:1] * 5, *known])
            # Our source is under test more than the compiler's optimiser, which takes most of the time.
            chosen = replace(chosen, flags=(*chosen.flags, *chance.choice([(), *[_QUICKLY] * 7])))
            tuner.binaries = Together(cpu.CpuBackend(chosen), self.settings.cache_dir, self.counts)
        return tuner


class _RandomFunction(Function):
    seed = 0

    def _compiled(self, graph: Graph, suffix: str, donated: tuple[int, ...] = ()) -> Program:
        program = _RandomProgram(graph, self.__name__, self.settings, self.counts, donated=donated)
        program.seed = self.seed
        return program


def prepared(case: Case, backend: str, compiling: bool = True) -> tuple[Function, list[Any]]:
    """The jitted function and its arguments. With `compiling`, interpreted kernels are compiled too."""
    scope = {"xp": tdsl, "at": operator.attrgetter("at"), **dict(zip("ABC", tdsl.dims("A B C")))}
    tune = "quick" if compiling else "off"
    options = Options(backend=backend, tune=tune, donate=case.donate, disable=case.disable)
    function: Any = _RandomFunction(case.define(scope, annotated=True), options)
    for _ in range(case.order):
        function = with_gradients(function)
    function.seed = case.tuning
    device = choose.default_device(backend)
    return function, [arrays.dense(x, device) if isinstance(x, np.ndarray) else x for x in case.values()]


def _by_numpy(case: Case) -> list[np.ndarray]:
    program = case.define({"xp": plain.xp, "at": plain.Updated}, annotated=False)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        wide = [plain.xp.astype(x, x.dtype) if isinstance(x, np.ndarray) else x for x in case.values()]
        return [np.asarray(result) for result in program(*wide)]


@contextmanager
def _strictly() -> Iterator[None]:
    """A pass that fails only warns users. Donations may be copied."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", "tdsl: this update of the donated")
        yield


def run_case(case: Case, backend: str, compiling: bool = True) -> Report:
    """Raises unless the compiled program gives NumPy's values, in the inferred shapes and dtypes."""
    with _strictly():
        function, args = prepared(case, backend, compiling)
        expected = Expectation(function, args, {})
        by_numpy = _by_numpy(case)
        truth = [*by_numpy, *expected.truth[len(by_numpy) :]]  # the rest are gradients
        for node, dtype, value in zip(expected.graph.outputs, case.results, by_numpy):
            shape = tuple(symbolic.evaluate(n, expected.invocation.sizes) for n in node.shape)
            if (node.dtype.name, shape) != (dtype, value.shape):
                message = f"a result is traced as {node.type}, but should be {dtype}{list(value.shape)}"
                raise NumericsError(message, at=node.location)
        check_gradients(expected.graph, expected.inputs, expected.invocation.sizes)
        results = [arrays.to_numpy(x) for x in pytree.tree_leaves(function(*args))]
    expected.check_types(results)
    report = expected.compare(results, truth, finite=False)
    expected.compare(results, finite=False)
    for name, before, after in zip(case.arguments, case.values(), args):
        kept = isinstance(before, np.ndarray) and name not in case.donate
        if kept and before.tobytes() != arrays.to_numpy(after).tobytes():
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

    def attempt(case: Case) -> None:
        if outcome.case is None and case.source in seen:
            return
        starting(case, outcome.passed)
        try:
            report = run_case(case, backend, compiling)
        except Exception:
            outcome.case = case
            raise
        if outcome.case is None:
            seen.add(case.source)
            outcome.passed, outcome.report = len(seen), outcome.report + report

    if failed := search(cases(), attempt, lambda: len(seen) >= count, seed, shrink_seconds):
        run = partial(run_case, backend=backend, compiling=compiling)
        outcome.case, error = _pruned(*failed, run) if shrink_seconds else failed
        ours = isinstance(error, NumericsError)
        outcome.failure = "".join(
            traceback.format_exception(error, limit=0 if ours else -6, chain=False)
        ).strip()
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
    pipe.send(fuzz_here(count, seed, backend, starting=lambda *news: pipe.send(news)))


def fuzz(
    count: int, seed: int, backend: str, progress: Callable[[int], None] = lambda passed: None
) -> Outcome:
    """The same in processes of its own, so that a kernel that crashes is reported like any other failure."""
    total, context = Outcome(), multiprocessing.get_context("spawn")
    while total.passed < count and total.case is None:
        ours, theirs = context.Pipe(duplex=False)
        batch = (theirs, min(count - total.passed, _BATCH), seed * 2**32 + total.passed, backend)
        worker = context.Process(target=_serve, args=batch, daemon=True)
        worker.start()
        theirs.close()
        last = Outcome()
        try:
            while not isinstance(news := ours.recv(), Outcome):
                last.case, last.passed = news
                progress(total.passed + last.passed)
            last = news
        except EOFError:
            worker.join()
            if last.case is None:
                raise tdsl.Error(f"the fuzzer's process ended with status {worker.exitcode}") from None
            last.failure = f"the process ended with status {worker.exitcode}"
        finally:
            worker.kill()
            worker.join()
        total = replace(last, passed=total.passed + last.passed, report=total.report + last.report)
    return total
