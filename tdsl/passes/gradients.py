"""Expands the transformations (`gradient`, `jvp` and `vmap`), the innermost first."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir import Graph, Hints, Node, control
from tdsl.ir.errors import TraceError
from tdsl.ir.formulas import zeros_like
from tdsl.passes import grouped  # noqa: F401 (it adds rules)
from tdsl.passes.lanes import expand_vmap
from tdsl.passes.loops import is_frugal, prune_loops
from tdsl.passes.markers import expand_markers
from tdsl.passes.pullback import pull_back, recorded
from tdsl.passes.splice import splice
from tdsl.passes.tangents import expand_jvp


def expand_gradients(graph: Graph, hints: Hints) -> Graph:
    """The same program without transformations, and without the markers that only steer them."""
    if control.contains(graph, "gradient", "jvp", "vmap"):
        return prune_loops(expand_markers(_expanded(graph, hints)))
    return expand_markers(graph)


def _expanded(graph: Graph, hints: Hints) -> Graph:
    """Markers stay, and scans are recorded, for the gradients that enclose this graph."""

    def expand(node: Node) -> control.Fragment:
        node = control.map_subgraphs(node, lambda inner: _expanded(inner, hints))
        if node.op in ("jvp", "vmap"):
            return (expand_jvp if node.op == "jvp" else expand_vmap)(node, hints)
        if node.op != "gradient":
            return [recorded(node, hints, is_frugal(node)) if node.op == "scan" else node], []
        count, effects = node["outputs"], list[Node]()
        variables = node.args[2 * count :]
        found = pull_back(node.args[:count], node.args[count : 2 * count], variables, effects, hints)
        return [g or zeros_like(x) for g, x in zip(found, variables)], effects

    return splice(graph, expand)


def refusals(graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> dict[int, TraceError]:
    """Why each of these outputs has no gradient by these inputs, for those that have none."""
    hints = Hints({})
    graph = _expanded(graph, hints)

    def refused(chosen: Sequence[int]) -> dict[int, TraceError]:
        results = [graph.outputs[n] for n in chosen]
        try:
            pull_back(results, results, [graph.inputs[n] for n in inputs], [], hints)
        except TraceError as error:
            half = len(chosen) // 2
            return refused(chosen[:half]) | refused(chosen[half:]) if half else {chosen[0]: error}
        return {}

    return refused(outputs)
