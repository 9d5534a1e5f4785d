"""Tells stored values, which their dtype holds exactly, from computed ones, which 16 bits do not round."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tdsl.ir import Node, ancestors, control
from tdsl.ir.dtypes import rounded


def is_stored(value: Node) -> bool:
    """Whether each element comes, only moved about, from an argument, a captured tensor or an `astype`."""
    outside: dict[Node, Node | None] = {}

    def follow(node: Node) -> Sequence[Node]:
        outside.update(_bindings(node.args[0]) if node.op == "pick" else {})
        return _sources(node, outside) or ()

    return all(_sources(node, outside) is not None for node in ancestors([value], follow=follow))


def _bindings(node: Node) -> dict[Node, Node | None]:
    """The argument that each input of a node's subgraphs stands for; None for a carry."""
    args: list[Node | None] = list(node.args[node.op == "cond" :])
    carries = node.params.get("carries", 0)
    args[:carries] = [None] * carries
    return {x: arg for graph in control.subgraphs(node) for x, arg in zip(graph.inputs, args)}


def _sources(node: Node, outside: Mapping[Node, Node | None]) -> Sequence[Node] | None:
    """The values whose elements `node` holds, or None if it computes its own."""
    if node.op in ("const", "pad") and repr(rounded(node["value"], node.dtype)) != repr(node["value"]):
        return None
    if node.op == "input":
        source = outside.get(node, node.params.get("source", node))
        return None if source is None else [source]
    if node.op in ("const", "astype", "bitcast"):
        return []
    if node.primitive.moves:
        return node.args if node.op == "concat" else node.args[:1]
    if node.op == "scatter" and node["mode"] == "set":
        return node.args[:2]
    if node.op == "where" and all(x.op != "input" for x in ancestors(node.args[:1])):  # as `concat` selects
        return node.args[1:]
    if node.op != "pick":
        return None
    several, index = node.args[0], node["index"]
    if several.op == "custom_vjp":
        return [several.args[index]]
    if several.op == "gradient" or index < several.params.get("carries", 0):
        return None
    if several.op == "jvp" and index >= len(several["body"].outputs):  # a tangent
        return None
    return [graph.outputs[index] for graph in control.subgraphs(several)]
