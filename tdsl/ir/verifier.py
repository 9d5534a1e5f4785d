"""Checks that a graph is well formed. The tests and the fuzzer do so after every pass."""

from __future__ import annotations

from typing import Any

from tdsl.ir import control, sizes
from tdsl.ir.errors import CompileError
from tdsl.ir.graph import Graph


def _differ(a: Any, b: Any) -> bool:
    """Sizes of different form may be equal by a condition, so only a proof counts."""
    if isinstance(a, tuple | list):
        return len(a) != len(b) or any(map(_differ, a, b))
    if a == b or not (isinstance(a, sizes.Sym) or isinstance(b, sizes.Sym)):
        return bool(a != b)
    return sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a)


def verify_graph(graph: Graph, nested: bool = False) -> None:
    if not nested and (stray := control.with_unbound_size(graph)):
        raise CompileError(f"{stray} has a run-time size that nothing binds", at=stray.location)
    for node in graph.nodes[len(graph.inputs) :]:
        if node.op == "input":
            raise CompileError(f"{node} belongs to another graph", at=node.location)
        kept = [(node.dtype, node.args[0].dtype)] if node.primitive.moves else []
        for found, wanted in (*node.primitive.type_rule(node, *node.args), *kept):
            if _differ(found, wanted):
                problem = f"{node} of {list(node.args)} has {found} where its type rule wants {wanted}"
                raise CompileError(problem, at=node.location)
        for inner in control.subgraphs(node):
            verify_graph(inner, nested=True)
