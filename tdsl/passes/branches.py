"""Turns `cond` into computing both branches and selecting, so that no device waits for a predicate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir import Graph, Node, control
from tdsl.ir.formulas import op
from tdsl.passes.splice import splice


def flatten_conds(graph: Graph) -> Graph:
    """cond(p, f, g) -> where(p, f(), g()), where a requirement counts only if its branch is taken."""

    def flatten(node: Node) -> control.Fragment:
        node = control.map_subgraphs(node, flatten_conds)
        if node.op != "cond":
            return [node], []
        predicate, *args = node.args
        yes, yes_effects = inline_unless(op("not", predicate), node["if_true"], args)
        no, no_effects = inline_unless(predicate, node["if_false"], args)
        return [op("where", predicate, a, b) for a, b in zip(yes, no)], [*yes_effects, *no_effects]

    return splice(graph, flatten) if control.contains(graph, "cond") else graph


def inline_unless(skipped: Node, graph: Graph, args: Sequence[Node]) -> control.Fragment:
    """`graph`, which has no cond, on `args`. None of its requirements fails if the 0-d `skipped` holds."""

    def excuse(old: Node, new: Node) -> Node:
        if new.op == "require":
            return new.on(op("or", new.args[0], skipped))
        if not control.effects_of(new):
            return new
        inputs = (*new["body"].inputs, control.placeholder(skipped, "skipped"))
        body = control.close(inputs, inline_unless(inputs[-1], new["body"], inputs[:-1]))
        return replace(new, args=(*new.args, skipped), params={**new.params, "body": body})

    return control.inline(graph, args, excuse)
