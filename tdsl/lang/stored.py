"""Tells stored values, which their dtype holds exactly, from computed ones, which 16 bits do not round."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tdsl.ir import control
from tdsl.ir import primitives as prims
from tdsl.ir.dtypes import DType
from tdsl.ir.graph import Node, ancestors

_MOVES = {*prims.VIEWS, "gather", "mark", "stop_gradient"}


def rounded(number: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(np.asarray(float(number)).astype(dtype.numpy))


def is_stored(value: Node) -> bool:
    """Whether each element comes, only moved about, from an argument, a captured tensor or an `astype`."""
    outside: dict[Node, Node | None] = {}
    seen, pending = {value}, [value]
    while pending:
        node = pending.pop()
        if node.op == "pick":
            outside |= _bindings(node.args[0])
        sources = _sources(node, outside)
        if sources is None:
            return False
        pending += set(sources) - seen
        seen.update(sources)
    return True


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
    if node.op in ("const", "astype"):
        return []
    if node.op in _MOVES:
        return node.args[:1]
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
    return [graph.outputs[index] for graph in control.subgraphs(several)]
