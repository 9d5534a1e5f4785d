"""Finds the first pass, or else the kernel, that makes a call fail or differ from the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tdsl.autotune.trial import Trial
from tdsl.codegen.configs import Space
from tdsl.fp16.tolerance import bounds
from tdsl.function import arrays
from tdsl.function.jit import Function
from tdsl.function.orders import permuted, reordered
from tdsl.ir import Graph, Location, Node, control, dtypes, prims, sizes
from tdsl.ir.errors import CacheMiss, ConfigError, NumericsError
from tdsl.ir.kernel import Flow, Kernel, LibraryCall, Repeat
from tdsl.ir.reference import Evaluator
from tdsl.lang import pytree
from tdsl.passes import pipeline
from tdsl.passes.flow import plan_flow
from tdsl.passes.gradients import expand_gradients
from tdsl.runtime import choose, library
from tdsl.runtime.built import Built
from tdsl.testing import scripts
from tdsl.testing.verify import Expectation, Report, call, compare, jitted


@dataclass(frozen=True)
class Blame:
    #: The name of a pass or of a kernel; "memory" if every kernel is right by itself.
    culprit: str
    kind: str
    #: The user's lines that it gets wrong.
    locations: tuple[Location, ...]
    symptom: str
    _write: Callable[[], str] = field(default=str, repr=False, compare=False)

    @cached_property
    def script(self) -> str:
        """A script that fails for as long as the fault is there."""
        return self._write()

    def __str__(self) -> str:
        what = {"pass": f"the pass {self.culprit!r}", "kernel": f"the kernel {self.culprit}"}
        lines = [f"{what.get(self.kind, 'the sharing of memory between kernels')} is at fault, on:"]
        lines += [f"  {place}  {place.text}".rstrip() for place in self.locations]
        lines += ["what goes wrong:", *(f"  {line}" for line in self.symptom.splitlines())]
        if self.kind != "pass":
            return "\n".join([*lines, 'disable=["fuse"] or tune="off" may avoid it; backend="numpy" will.'])
        skippable = self.culprit in pipeline.optional_names()
        return "\n".join([*lines, f"disable=[{self.culprit!r}] skips it."] if skippable else lines)


class _Found(Exception):
    def __init__(self, blame: Blame) -> None:
        self.blame = blame


@contextmanager
def _blaming(culprit: str, kind: str, locate: Callable[[Exception], Sequence[Location]]) -> Iterator[None]:
    try:
        yield
    except (ConfigError, CacheMiss):
        raise
    except Exception as error:
        symptom = f"{type(error).__name__}: {error}"
        raise _Found(Blame(culprit, kind, tuple(dict.fromkeys(locate(error))), symptom)) from None


def _raised_at(error: Exception) -> list[Location]:
    """The line that an error names, else that of the innermost node which its traceback holds."""
    found, frame = getattr(error, "location", None), error.__traceback__
    while frame is not None and getattr(error, "location", None) is None:
        node = frame.tb_frame.f_locals.get("node")
        found, frame = node.location if isinstance(node, Node) else found, frame.tb_next
    return [found] if found else []


def bisect(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Blame | None:
    """Names what makes `fn(*args)` fail or differ from its reference; None if nothing does.

    It warns if nothing does but most elements were unchecked.
    """
    function = jitted(fn)
    found = verdict(function, args, kwargs)
    if isinstance(found, Blame):
        return found
    found.warn_if_mostly_unchecked(function.__name__)
    return None


def verdict(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Blame | Report:
    """What is at fault, or else how far the call was checked."""
    expected = Expectation(function, args, kwargs)
    pipeline.check_names(function.settings.disable)
    try:
        return _bisect(function, expected, args, kwargs)
    except _Found as found:
        places = found.blame.locations or tuple(dict.fromkeys(x.location for x in expected.graph.outputs))
        return replace(found.blame, locations=places, _write=lambda: scripts.for_call(function, args, kwargs))


def _bisect(function: Function, expected: Expectation, args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
    orders = function.orders(expected.invocation)
    inputs = [permuted(x, dict(orders).get(n, ())) for n, x in enumerate(expected.inputs)]
    stages = [("", reordered(expected.graph, orders))]
    crash: _Found | None = None
    try:
        for step in pipeline.PASSES:
            if step.name not in function.settings.disable:
                with _blaming(step.name, "pass", _raised_at):
                    stages.append((step.name, step(stages[-1][1], expected.hints)))
        with _blaming("fuse", "pass", _raised_at):
            donated = function.donations(expected.invocation.traced)
            plan_flow(stages[-1][1], donated, expected.hints, "fuse" not in function.settings.disable)
        with _blaming("memory", "memory", _raised_at):
            copies = pytree.tree_map(arrays.copied, (tuple(args), kwargs))  # a faulty call may write anywhere
            report = expected.compare(call(function, *copies), finite=False)
    except _Found as found:
        crash = found
    if not control.contains(expected.graph, "custom_vjp"):  # whose gradient is whatever its author says
        with _blaming("expand_gradients", "pass", _raised_at):
            expected.check_gradients()
    if crash is None:
        return report
    _try_passes(stages, expected, inputs)
    if crash.blame.kind == "memory" and function.settings.backend != "numpy":
        _Kernels(function, expected).try_all(inputs)
    raise crash


def _try_passes(stages: Sequence[tuple[str, Graph]], expected: Expectation, inputs: Sequence[Any]) -> None:
    """Evaluates the graph with NumPy after each pass."""
    before: dict[Location, list[np.ndarray]] = {}
    for number, (name, graph) in enumerate(stages):
        marks = _Marks(expand_gradients(graph, expected.hints))
        widened = any(name == "widen" for name, _ in stages[: number + 1])
        evaluate = Evaluator(expected.sizes, not widened, observe=marks)
        with _blaming(name, "pass", lambda error: marks.first_changed(before) or _raised_at(error)):  # noqa: B023
            expected.compare(evaluate(marks.graph, inputs), finite=False)
        before = marks.seen


class _Marks:
    """Keeps a fingerprint of each value that one line hands to another, to tell which line a pass changed."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.seen: dict[Location, list[np.ndarray]] = {}
        self.handed = {x for node in graph.nodes for x in node.args if x.location != node.location}
        self.handed.update(graph.outputs)

    def __call__(self, node: Node, args: Sequence[np.ndarray], value: np.ndarray) -> np.ndarray:
        if node in self.handed and value.size:
            sample = value.flat[np.linspace(0, value.size - 1, 64).astype(np.int64)].astype(np.float64)
            self.seen.setdefault(node.location, []).append(np.clip(np.nan_to_num(sample), -1e30, 1e30))
        return value

    def first_changed(self, before: Mapping[Location, list[np.ndarray]]) -> list[Location]:
        """Rounding changes every line a little, so the change must be comparable to the greatest."""

        def distance(old: np.ndarray, new: np.ndarray) -> float:
            return float(np.abs(old - new).max() / (np.abs(old).max() + np.abs(new).max() + 1e-300))

        changes = {
            place: max(min(distance(old, new) for new in self.seen[place]) for old in olds[-8:])
            for place, olds in before.items()
            if place in self.seen
        }
        greatest = max(changes.values(), default=0)
        return [place for place, change in changes.items() if change > greatest / 16][:1]


class _OnData(Trial):
    """A kernel's buffers, with given inputs."""

    def __init__(self, data: Mapping[Node, np.ndarray], *trial: Any) -> None:
        self.data = data
        super().__init__(*trial)
        self.flag.zero_()

    def _made_up(self, node: Node) -> torch.Tensor:
        return arrays.dense(np.array(self.data[node], node.dtype.numpy).reshape(-1), self.backend.device)


class _Kernels:
    """Runs each kernel by itself, in memory of its own, on what the kernels before it gave."""

    def __init__(self, function: Function, expected: Expectation) -> None:
        self.sizes = expected.sizes
        self.program = function.program(expected.invocation.traced, function.orders(expected.invocation))
        backend = choose.backend_for_device(function.settings.backend, expected.invocation.device())
        self.tuner = self.program.tuner(backend)
        self.built: dict[Kernel, tuple[Space, Built]] = {}

    def try_all(self, inputs: Sequence[Any]) -> None:
        with _blaming("fuse", "pass", _raised_at):
            flow = self.program.plan(self.sizes, self.tuner.backend.target.name).storage.flow
        self._flow(flow, inputs)

    def _flow(self, flow: Flow, inputs: Sequence[Any]) -> list[np.ndarray]:
        values = dict(zip(flow.inputs, inputs, strict=True))
        for step in flow.steps:
            run: Any = {Repeat: self._repeat, LibraryCall: self._call}.get(type(step), self._kernel)
            values.update(zip(step.outputs, run(step, values)))
        return [values[node] for node in flow.outputs]

    def _shape(self, node: Node) -> list[int]:
        return [sizes.evaluate(size, self.sizes) for size in node.shape]

    def _repeat(self, loop: Repeat, values: Mapping[Node, np.ndarray]) -> list[np.ndarray]:
        state = [self._kernel(start, values)[0] for start in loop.starts]
        state += [np.zeros(self._shape(node), node.dtype.numpy) for node in loop.outputs[len(state) :]]
        for step in control.step_numbers(loop.outputs[0].args[0], self.sizes):
            if loop.conditional and not state[0]:
                break
            state = self._flow(loop.body, [np.asarray(step), *state, *(values[node] for node in loop.reads)])
        return state

    def _call(self, call: LibraryCall, values: Mapping[Node, np.ndarray]) -> list[np.ndarray]:
        node, device = call.node, self.tuner.backend.device
        wanted = bounds(Graph(call.inputs, call.outputs), [values[x] for x in call.inputs], self.sizes)
        with _blaming(call.name, "kernel", lambda error: [node.location]):
            given = [arrays.dense(np.array(values[x], x.dtype.numpy), device) for x in call.inputs]
            made = [torch.empty(self._shape(x), dtype=x.dtype.torch, device=device) for x in call.outputs]
            passed = (
                x.item() if view.memory.by_value else x.data_ptr()
                for x, view in zip(given + made, call.views)
            )
            library.bind(call, self.sizes, device)(*passed)
            results = [*map(dtypes.to_numpy, made)]
            compare(results, wanted, call.outputs, ["its result"] * len(made), finite=False)
        return results

    def _kernel(self, kernel: Kernel, values: Mapping[Node, np.ndarray]) -> list[np.ndarray]:
        tf32 = self.program.rounds(kernel)
        wanted = bounds(_with_casts(kernel.graph), [values[x] for x in kernel.inputs], self.sizes, tf32)
        with _blaming(kernel.name, "kernel", lambda error: kernel.locations):
            if kernel not in self.built:
                space = Space(kernel, self.tuner.backend.target, tf32)
                self.built[kernel] = space, self.tuner.prepare([space], self.sizes)[0]
            space, built = self.built[kernel]
            trial = _OnData(values, space, self.sizes, self.tuner.backend)
            trial.runner(built)()
            results = [
                exact
                if node.op == "require"
                else dtypes.to_numpy(trial.outputs[node]).reshape(self._shape(node))
                for node, exact in zip(kernel.outputs, wanted.exact)
            ]
            config = " ".join(f"{key}={value}" for key, value in built.config.items())
            names = [f"with {config}, its output {n}" for n in range(len(results))]
            compare(results, wanted, kernel.outputs, names, finite=False)
            holds = all(x.all() for n, x in zip(kernel.outputs, results) if n.op == "require")
            if holds and trial.flag.item():
                raise NumericsError(f"with {config}, it fails a check that holds")
        return results


def _with_casts(graph: Graph) -> Graph:
    """A widened graph in the terms that tolerances are derived in, where only `astype` rounds."""

    def cast(old: Node, node: Node) -> Node:
        narrows = node.op == "convert" and node.dtype.is_narrow
        return prims.astype(node.args[0], node.dtype) if narrows else control.map_subgraphs(node, _with_casts)

    return graph.rewrite(cast)
