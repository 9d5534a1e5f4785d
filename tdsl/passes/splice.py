"""Rewriting for passes that replace a node with several results, or add effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tdsl.ir import Graph, Node, control


def splice(graph: Graph, rule: Callable[[Node], control.Fragment]) -> Graph:
    """Replaces each node, on its rewritten arguments, with the results and effects that `rule` gives.

    A node with several results is replaced either by one such node or by a value for each result.
    """
    outputs, effects = spliced(graph, graph.inputs, lambda old, new: rule(new))
    return replace(graph, outputs=tuple(outputs), effects=tuple(effects))


def spliced(
    graph: Graph, args: Sequence[Node], rule: Callable[[Node, Node], control.Fragment]
) -> control.Fragment:
    """The outputs and effects of `graph`, spliced on `args` by `rule(old, new)`."""
    values: dict[Node, Sequence[Node]] = {}
    effects: list[Node] = []
    was_effect = set(graph.effects)

    def visit(old: Node, new: Node) -> Node:
        if old.op == "pick" and old.args[0] in values:
            return values[old.args[0]][old["index"]]
        results, made = rule(old, new)
        effects.extend(made)
        if old.primitive.result and not (results and results[0].primitive.result):
            values[old] = results
            return new
        if (old in was_effect and results[0].op != "const") or control.effects_of(results[0]):
            effects.append(results[0])
        return results[0]

    done = graph.apply(args, visit)
    return [done[y] for y in graph.outputs], list(dict.fromkeys(effects))
