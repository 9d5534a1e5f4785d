"""Joins the stages, from a traced graph to something that can be called."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from tdsl.autotune.tuner import Tuner
from tdsl.codegen.configs import Space
from tdsl.codegen.loops import LoopGeometry
from tdsl.codegen.target import Target
from tdsl.ir import control, sizes
from tdsl.ir.errors import CompileError
from tdsl.ir.graph import Graph
from tdsl.ir.kernel import Flow, Repeat
from tdsl.ir.reference import Evaluator
from tdsl.ir.sizes import Sym
from tdsl.passes import pipeline
from tdsl.passes.batch import batch_updates
from tdsl.passes.flow import fold_loops, plan_flow, updated_input
from tdsl.plan import Plan
from tdsl.runtime import choose, forks
from tdsl.runtime.arena import Layout
from tdsl.runtime.backend import Backend
from tdsl.runtime.counts import Counts
from tdsl.runtime.cpu import find_compiler
from tdsl.runtime.launcher import Launcher, Run
from tdsl.runtime.settings import Settings

#: What `lower` takes for a size that neither a tensor nor a condition fixes.
NOMINAL_SIZE = 1024


class _Arrangement(NamedTuple):
    spaces: list[Space]  # one for each set of equal kernels, such as a model's layers have
    launcher: Launcher


class Program:
    """One traced graph. Each stage runs when it is first needed, and none again for new sizes."""

    def __init__(
        self,
        graph: Graph,
        name: str,
        settings: Settings,
        counts: Counts,
        *,
        donated: tuple[int, ...] = (),
        checks: bool = True,
        tf32: bool = False,
    ) -> None:
        pipeline.check_names(settings.disable)
        self.graph, self.name, self.settings, self.counts = graph, name, settings, counts
        self.donated, self.checks, self.tf32 = donated, checks, tf32
        self._arrangements: dict[object, _Arrangement] = {}
        self._tuners: dict[object, Tuner] = {}
        #: Held for the stages, whose results must be made once, and never for compiling or searching.
        self._lock = forks.lock()

    @cached_property
    def optimised(self) -> Graph:
        graph = pipeline.optimise(self.graph, self.settings.disable)
        return graph if self.checks else _without_checks(graph)

    @cached_property
    def flow(self) -> Flow:
        try:
            fusing = "fuse" not in self.settings.disable
            flow = plan_flow(self.optimised, self.donated, fusing)
            flow = batch_updates(flow) if fusing else flow
        except Exception as error:
            if "fuse" in self.settings.disable:
                raise
            pipeline.warn_skipped("fuse", error)
            flow = plan_flow(self.optimised, self.donated, fusing=False)
        for node in flow.copied:
            place = node.location
            message = (
                f"tdsl: this update of the donated {updated_input(node)['name']!r} needs a copy, because its "
                "old value is read afterwards, or because a 16-bit sum must be made in float32"
            )
            warnings.warn_explicit(message, UserWarning, place.file, place.line)
        return flow

    @cached_property
    def _loops(self) -> dict[Repeat, LoopGeometry]:
        """The scans that could each be one kernel."""
        allowed = self.flow.loops if "fuse" not in self.settings.disable else []
        return {loop: LoopGeometry(kernel) for loop in allowed if (kernel := loop.as_kernel())}

    def _arranged(self, values: Mapping[Sym, int], target: Target) -> _Arrangement:
        """Whether a scan is best run as one kernel depends on the sizes."""
        with self._lock:
            chosen = frozenset(loop for loop, one in self._loops.items() if one.suits(values, target))
            if (chosen, target) not in self._arrangements:
                self._arrangements[chosen, target] = self._arrange(chosen, target)
            return self._arrangements[chosen, target]

    def _arrange(self, chosen: frozenset[Repeat], target: Target) -> _Arrangement:
        layout = Layout(fold_loops(self.flow, chosen))
        numbers: dict[object, int] = {}
        spaces: list[Space] = []
        shared = []
        for kernel in layout.kernels:
            aliases = layout.aliases(kernel)
            shared.append(numbers.setdefault((kernel.key, kernel.symbols, aliases), len(numbers)))
            if len(spaces) < len(numbers):
                spaces.append(Space(kernel, target, self.tf32, aliases))
        return _Arrangement(spaces, Launcher(layout, shared, self.symbols))

    @cached_property
    def symbols(self) -> list[Sym]:
        """Every size that a call must give."""
        found: set[Sym] = set()

        def note(size: Sym) -> Sym:
            found.update(size.symbols)
            return size

        self.graph.map_sizes(note)
        found.update(*(sizes.symbols(c.left, c.right) for c in self.graph.conditions))
        return sorted((symbol for symbol in found if symbol.role == "size"), key=str)

    @cached_property
    def _margins(self) -> Any:
        return sizes.evaluator([c.right - c.left for c in self.graph.conditions], self.symbols)

    def check(self, values: Mapping[Sym, int]) -> None:
        """Raises the error of the first condition that these sizes break."""
        margins = self._margins(*(values[symbol] for symbol in self.symbols))
        for condition, margin in zip(self.graph.conditions, margins):
            if margin < 0 or (margin and condition.relation == "=="):
                raise condition.failure(values)

    def spaces(self, values: Mapping[Sym, int], target: Target) -> list[Space]:
        """The distinct kernels that a call with these sizes runs."""
        self.check(values)
        return self._arranged(values, target).spaces

    def tuner(self, backend: Backend) -> Tuner:
        """What picks and builds each kernel's config. The fuzzer has one of its own."""
        return Tuner(backend, self.settings, self.counts)

    def bind(self, values: Mapping[Sym, int], device: torch.device) -> Run:
        """The program for these sizes. It takes contiguous tensors, and numbers for by-value inputs."""
        if self.settings.backend == "numpy":
            return self._on_numpy(values, device)
        backend = choose.backend_for_device(self.settings.backend, device)
        spaces = self.spaces(values, backend.target)
        key = backend.name, backend.target, device
        if key not in self._tuners:
            self._tuners.setdefault(key, self.tuner(backend))
        try:
            builds = self._tuners[key].prepare(spaces, values)
        except CompileError:
            if backend.name != "cpu" or find_compiler() is not None:
                raise
            _warn_of_no_compiler()
            return self._on_numpy(values, device)
        return self._arranged(values, backend.target).launcher.bind(backend, builds, values)

    def _on_numpy(self, values: Mapping[Sym, int], device: torch.device) -> Run:
        self.check(values)
        graph, evaluate = self.optimised, Evaluator(dict(values), exact=False)
        donors = {graph.inputs[position]: position for position in self.donated}

        def run(*inputs: Any) -> tuple[torch.Tensor, ...]:
            arrays = [_array(x, node.dtype.numpy) for x, node in zip(inputs, graph.inputs)]
            copies = [np.array(result, order="C") for result in evaluate(graph, arrays)]
            unclaimed, results = dict(donors), []
            for node, copy in zip(graph.outputs, copies):
                result = torch.empty(copy.shape, dtype=node.dtype.torch, device="cpu")
                _array(result, copy.dtype)[...] = copy
                donor = unclaimed.pop(updated_input(node), None)
                results.append(result.to(device) if donor is None else inputs[donor].copy_(result))
            return tuple(results)

        return run

    def plan(self, values: Mapping[Sym, int], target: str) -> Plan:
        """Sizes that `values` lacks get nominal ones."""
        backend = choose.backend_for_target(target)
        assumed = [symbol for symbol in self.symbols if symbol not in values]
        if not assumed:
            self.check(values)
        nominal = {
            s: int(min(max(NOMINAL_SIZE, sizes.interval(s)[0]), sizes.interval(s)[1])) for s in assumed
        }
        tuner = self.tuner(backend)
        values = {**values, **nominal}
        layout = self._arranged(values, backend.target).launcher.layout
        return Plan(self, layout, backend, tuner, values, tuple(assumed))


def _array(x: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """A view of a contiguous tensor on the CPU, through its bytes, since torch gives NumPy no bfloat16."""
    if not isinstance(x, torch.Tensor):
        return np.asarray(x, dtype)
    flat = x.detach().cpu().as_strided((x.numel(),), (1,))
    return flat.view(torch.uint8).numpy().view(dtype).reshape(x.shape)


def _without_checks(graph: Graph) -> Graph:
    if control.contains(graph, "scan"):
        graph = graph.rewrite(lambda old, node: control.map_subgraphs(node, _without_checks))
    return replace(graph, effects=())


@cache
def _warn_of_no_compiler() -> None:
    warnings.warn(
        "tdsl: no C compiler was found, so calls on the CPU run on NumPy, which is much slower. "
        "Install gcc or clang, or name one in $CC.",
        stacklevel=2,
    )
