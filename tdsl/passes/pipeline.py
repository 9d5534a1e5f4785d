"""The passes, in the order in which they run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tdsl.ir import Graph, Hints, control
from tdsl.ir.errors import ConfigError, suggestion
from tdsl.ir.kernel import Flow
from tdsl.ir.verifier import verify_graph
from tdsl.passes import products, simplify
from tdsl.passes.attention import recognise_attention
from tdsl.passes.branches import flatten_conds
from tdsl.passes.bundles import bundle_maps
from tdsl.passes.channels import lay_out_windows
from tdsl.passes.constants import keep_constants
from tdsl.passes.flow import plan_flow
from tdsl.passes.gradients import expand_gradients
from tdsl.passes.hoist import hoist_loops
from tdsl.passes.loops import prune_loops
from tdsl.passes.panels import lay_out_weights
from tdsl.passes.replay import replay_scans
from tdsl.passes.rows import chunk_rows
from tdsl.passes.runtime_sizes import pad_runtime_sizes
from tdsl.passes.sorting import lower_sorts
from tdsl.passes.unpacking import keep_packed
from tdsl.passes.widen import widen

#: Whether each pass's result is verified. The tests and the fuzzer set it.
verifying = False


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[..., Graph]
    optional: bool = True
    hinted: bool = False  # it takes the hints too
    nested: bool = False  # it is run on each subgraph too

    def __call__(self, graph: Graph, hints: Hints) -> Graph:
        run = partial(self.run, hints=hints) if self.hinted else self.run
        graph = control.everywhere(graph, run) if self.nested else run(graph)
        if verifying:
            verify_graph(graph)
        return graph


PASSES = [
    Pass("recognise_attention", recognise_attention, nested=True),
    Pass("replay_scans", replay_scans, hinted=True),
    Pass("expand_gradients", expand_gradients, optional=False, hinted=True),
    Pass("flatten_conds", flatten_conds, optional=False, hinted=True),
    # After gradients, so that their reductions and contractions are masked too.
    Pass("pad_runtime_sizes", pad_runtime_sizes, optional=False),
    Pass("apply_equalities", simplify.apply_equalities),
    Pass("select_rows", simplify.select_rows, nested=True),
    Pass("hoist_loops", hoist_loops, hinted=True),
    Pass("keep_packed", keep_packed),
    Pass("widen", widen, optional=False),
    Pass("lower_sorts", lower_sorts, hinted=True, nested=True),
    Pass("prune_loops", prune_loops),
    Pass("simplify", simplify.simplify, nested=True),
    Pass("merge_sums", products.merge_sums, nested=True),
    Pass("share_heads", products.share_heads, hinted=True, nested=True),
    Pass("lay_out_windows", lay_out_windows, hinted=True, nested=True),
    Pass("chunk_rows", chunk_rows, hinted=True),
    Pass("lay_out_weights", lay_out_weights, hinted=True, nested=True),
    Pass("form_fma", simplify.form_fma, nested=True),
    Pass("keep_constants", keep_constants),
]


def optional_names() -> list[str]:
    """What `disable` takes. Fusion is not a function from graph to graph, but can be skipped too."""
    return [*(one.name for one in PASSES if one.optional), "fuse"]


def check_names(disable: Collection[str]) -> None:
    for name in sorted(set(disable) - set(optional_names())):
        problem = f"disable names {name!r}, which is not an optional pass"
        raise ConfigError(problem, suggestion(name, optional_names()))


def _warn_skipped(name: str, error: Exception) -> None:
    warnings.warn(
        f"tdsl: the pass {name!r} failed and was skipped, which only costs speed "
        f"({type(error).__name__}: {error}). disable=[{name!r}] silences this.",
        stacklevel=2,
    )


def optimise(graph: Graph, hints: Hints, disable: Collection[str] = (), last: str = "") -> Graph:
    """Runs the passes, or those up to the `last`."""
    for one in PASSES:
        try:
            graph = graph if one.name in disable else one(graph, hints)
        except Exception as error:
            if not one.optional:
                raise
            _warn_skipped(one.name, error)
        if one.name == last:
            break
    return graph


def fused(graph: Graph, donated: Sequence[int], hints: Hints, disable: Collection[str] = ()) -> Flow:
    """What is kept is fused by itself, and comes first."""
    if not (kept := tuple(node for node in graph.nodes if "kept" in node.params)):
        return _fused(graph, donated, hints, disable)
    first = _fused(Graph(graph.inputs, kept), (), hints, disable)
    # The rest gets nodes of its own: each has one place in memory, and both parts may compute the same.
    later = replace(graph, inputs=(*graph.inputs, *kept)).rewrite(lambda old, node: node)
    rest = _fused(later, donated, hints, disable)
    steps, reused = (*first.steps, *rest.steps), {**first.reused, **rest.reused}
    return replace(rest, inputs=graph.inputs, steps=steps, reused=reused, kept=kept, once=len(first.steps))


def _fused(graph: Graph, donated: Sequence[int], hints: Hints, disable: Collection[str]) -> Flow:
    if "fuse" not in disable:
        try:
            return bundle_maps(plan_flow(graph, donated, hints))
        except Exception as error:
            _warn_skipped("fuse", error)
    return plan_flow(graph, donated, hints, fusing=False)
