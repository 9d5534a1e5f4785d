"""Joins the stages, from a traced graph to something that can be called."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from tdsl.autotune.tuner import Tuner
from tdsl.codegen.configs import Space
from tdsl.codegen.held import HeldGeometry
from tdsl.codegen.loops import LoopGeometry, loop_geometry
from tdsl.codegen.target import Target
from tdsl.ir import Graph, Hints, Size, Sizes, Sym, control, sizes
from tdsl.ir.dtypes import to_numpy, to_torch
from tdsl.ir.errors import CompileError
from tdsl.ir.hints import CPU, GPU, ByHints, Rates, nominal
from tdsl.ir.kernel import Flow, Kernel, Repeat
from tdsl.ir.reference import Evaluator
from tdsl.passes import pipeline
from tdsl.passes.flow import fold_loops, updated_input
from tdsl.plan import Plan
from tdsl.runtime import choose, forks, progress
from tdsl.runtime.backend import Backend
from tdsl.runtime.counts import Counts
from tdsl.runtime.cpu import find_compiler
from tdsl.runtime.launcher import Executable, Launcher
from tdsl.runtime.settings import Settings
from tdsl.runtime.storage import Storage

#: The scans that could each be one kernel.
Loops = dict[Repeat, HeldGeometry | LoopGeometry]


class _Arrangement(NamedTuple):
    spaces: list[Space]  # one for each set of equal kernels, such as a model's layers have
    runs: list[Size]  # how often a call runs each
    launcher: Launcher


class Program:
    """One traced graph. Each stage runs when it is first needed, and again only where the hints matter."""

    def __init__(
        self,
        graph: Graph,
        name: str,
        settings: Settings,
        counts: Counts,
        *,
        donated: tuple[int, ...] = (),
        checks: bool = True,
        tf32: bool | Callable[[str], bool] = False,
        as_torch: bool = False,
    ) -> None:
        """`tf32` may decide for each contraction, by the operation that made it.

        `as_torch` is for torch's graphs, whose user has donated nothing, and whose checks a GPU asserts.
        """
        pipeline.check_names(settings.disable)
        self.graph, self.name, self.settings, self.counts = graph, name, settings, counts
        self.donated, self.checks, self.tf32, self.as_torch = donated, checks, tf32, as_torch
        self._flows: ByHints[tuple[Flow, Loops]] = ByHints()
        self._arrangements: dict[object, _Arrangement] = {}
        self._graphs: ByHints[Graph] = ByHints()  # for NumPy
        self._tuners: dict[object, Tuner] = {}
        #: Held for the stages, whose results must be made once, and never for compiling or searching.
        self._lock = forks.lock()

    def _optimised(self, hints: Hints) -> Graph:
        graph = pipeline.optimise(self.graph, hints, self.settings.disable)
        return graph if self.checks else control.everywhere(graph, lambda one: replace(one, effects=()))

    def _fused(self, hints: Hints) -> tuple[Flow, Loops]:
        progress.doing("fusing")
        flow = pipeline.fused(self._optimised(hints), self.donated, hints, self.settings.disable)
        for node in () if self.as_torch else flow.copied:
            node.location.warn(
                f"tdsl: this update of the donated {updated_input(node)['name']!r} needs a copy, because its "
                "old value is read afterwards, or because a 16-bit sum must be made in float32"
            )
        allowed = flow.loops if "fuse" not in self.settings.disable else []
        found = {loop: loop_geometry(kernel) for loop in allowed if (kernel := loop.as_kernel())}
        return flow, {loop: geometry for loop, geometry in found.items() if geometry}

    def _arranged(self, values: Sizes, target: Target) -> _Arrangement:
        with self._lock:
            flow, loops = self._flows.get(values, self._fused, self.rates(target))
            chosen = {
                loop: isinstance(x, HeldGeometry) for loop, x in loops.items() if x.suits(Hints(values))
            }
            if (key := (flow, frozenset(chosen), target)) not in self._arrangements:
                self._arrangements[key] = self._arrange(Storage(fold_loops(flow, chosen)), target)
            return self._arrangements[key]

    def _arrange(self, storage: Storage, target: Target) -> _Arrangement:
        numbers: dict[object, int] = {}
        spaces: list[Space] = []
        shared = []
        for kernel in storage.kernels:
            facts = self.rounds(kernel), storage.aliases(kernel), len(storage.guards[kernel])
            shared.append(numbers.setdefault((kernel.key, kernel.symbols, facts), len(numbers)))
            if len(spaces) < len(numbers):
                spaces.append(Space(kernel, target, *facts))
        runs: list[Size] = [0] * len(spaces)
        for kernel, number in zip(storage.kernels, shared):
            runs[number] += storage.runs[kernel]
        return _Arrangement(spaces, runs, Launcher(storage, shared, self.symbols, waits=not self.as_torch))

    def rounds(self, kernel: Kernel) -> bool:
        """Whether the kernel may use TF32."""
        if isinstance(self.tf32, bool):
            return self.tf32
        return any(self.tf32(node.location.via) for node in kernel.nodes if node.primitive.contraction)

    @cached_property
    def symbols(self) -> list[Sym]:
        """Every size that a call must give."""
        found = sizes.symbols(
            *self.graph.symbols, *(x for c in self.graph.conditions for x in (c.left, c.right))
        )
        return sorted((symbol for symbol in found if symbol.role == "size"), key=str)

    @cached_property
    def _margins(self) -> Any:
        return sizes.evaluator([c.right - c.left for c in self.graph.conditions], self.symbols)

    def check(self, values: Sizes) -> None:
        """Raises the error of the first condition that these sizes break."""
        margins = self._margins(*(values[symbol] for symbol in self.symbols))
        for condition, margin in zip(self.graph.conditions, margins):
            condition.check(margin, values)

    def spaces(self, values: Sizes, target: Target) -> list[Space]:
        """The distinct kernels that a call with these sizes runs."""
        self.check(values)
        return self._arranged(values, target).spaces

    def runs(self, values: Sizes, target: Target) -> list[int]:
        """How often it runs each of those."""
        return [sizes.evaluate(count, values) for count in self._arranged(values, target).runs]

    def rates(self, target: Target) -> Rates:
        """What the passes weigh their choices by. The fuzzer has its own."""
        return GPU if target.is_gpu else CPU

    def tuner(self, backend: Backend) -> Tuner:
        """What picks and builds each kernel's config. The fuzzer has one of its own."""
        return Tuner(backend, self.settings, self.counts)

    def bind(self, values: Sizes, device: torch.device) -> Executable:
        self.check(values)
        if self.settings.backend == "numpy":
            return self._on_numpy(values, device)
        backend = choose.backend_for_device(self.settings.backend, device)
        key = backend.name, backend.target, device
        if key not in self._tuners:
            self._tuners.setdefault(key, self.tuner(backend))
        try:
            with progress.working(self.name, self.settings.progress == "on"):
                spaces, runs, launcher = self._arranged(values, backend.target)
                builds = self._tuners[key].prepare(spaces, values, runs)
        except CompileError:
            if backend.name != "cpu" or find_compiler() is not None:
                raise
            _warn_of_no_compiler()
            return self._on_numpy(values, device)
        return launcher.bind(backend, builds, values)

    def _on_numpy(self, values: Sizes, device: torch.device) -> Executable:
        graph, evaluate = self._graphs.get(values, self._optimised), Evaluator(dict(values), exact=False)
        donors = {graph.inputs[position]: position for position in self.donated}

        def run(*inputs: Any) -> tuple[torch.Tensor, ...]:
            arrays = [
                to_numpy(x).astype(node.dtype.numpy, copy=False) for x, node in zip(inputs, graph.inputs)
            ]
            copies = [np.array(result, order="C") for result in evaluate(graph, arrays)]
            unclaimed, results = dict(donors), []
            for node, result in zip(graph.outputs, map(to_torch, copies)):
                donor = unclaimed.pop(updated_input(node), None)
                results.append(result.to(device, copy=True) if donor is None else inputs[donor].copy_(result))
            return tuple(results)

        return run

    def plan(self, values: Sizes, target: str) -> Plan:
        """Sizes that `values` lacks get nominal ones."""
        backend = choose.backend_for_target(target)
        assumed = [symbol for symbol in self.symbols if symbol not in values]
        if not assumed:
            self.check(values)
        values = {**values, **{symbol: nominal(symbol) for symbol in assumed}}
        storage = self._arranged(values, backend.target).launcher.storage
        return Plan(self.name, self.rounds, storage, backend, self.tuner(backend), values, tuple(assumed))


@cache
def _warn_of_no_compiler() -> None:
    warnings.warn(
        "tdsl: no C compiler was found, so calls on the CPU run on NumPy, which is much slower. "
        "Install gcc or clang, or name one in $CC.",
        stacklevel=2,
    )
