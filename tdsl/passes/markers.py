"""Replaces markers with the primitives that they stand for."""

from __future__ import annotations

from collections.abc import Callable

from tdsl.ir import Graph, Node, control, prims, windows
from tdsl.ir.rules import PRIMITIVES, Rules
from tdsl.passes.splice import splice

_WITH_OWN_PASSES = ("gradient", "vmap", "jvp", "cond", "bind_size", "astype")
#: A rule gives the node's results and effects.
expansion_rule: Rules[Callable[[Node], control.Fragment]] = Rules(
    "expansion", lambda one: one.marker and one.name not in _WITH_OWN_PASSES
)
expansion_rule("mark", "stop_gradient", "saved")(lambda node: (node.args[-1:], []))
expansion_rule("custom_vjp")(lambda node: (node.args[: node["outputs"]], []))
expansion_rule("checkpoint")(lambda node: control.inline(expand_markers(node["body"]), node.args))
expansion_rule("windows")(lambda node: ([windows.as_views(node)], []))
expansion_rule("convolve")(lambda node: ([windows.as_contraction(node)], []))
expansion_rule("first_max")(lambda node: ([prims.reduce("max", node.args[0], node["axes"])], []))


def expand_markers(graph: Graph) -> Graph:
    def expand(node: Node) -> control.Fragment:
        if expansion_rule.needs(node.primitive):
            return expansion_rule[node.primitive](node)
        return [control.map_subgraphs(node, expand_markers)], []

    markers = (name for name, primitive in PRIMITIVES.items() if expansion_rule.needs(primitive))
    return splice(graph, expand) if control.contains(graph, *markers) else graph
