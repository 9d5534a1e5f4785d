"""Turns `cond` into selecting between its branches, of which a costly one need run only if it is taken."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir import Graph, Hints, Node, Size, control, dtypes, prims, sizes
from tdsl.ir.formulas import op
from tdsl.passes.splice import splice

#: In a loop, a branch that could be skipped keeps the steps from being one kernel. That takes this many
#: multiplications to repay.
_WORTH_SKIPPING = 1 << 17


def flatten_conds(graph: Graph, hints: Hints, least: int = 0) -> Graph:
    """cond(p, f, g) -> where(p, f(), g()), where a requirement counts only if its branch is taken.

    A branch with a loop, a library call or contractions of `least` multiplications goes in `only_if`.
    """

    def branch(taken: Node, skipped: Node, body: Graph, args: Sequence[Node]) -> control.Fragment:
        if not _is_costly(body, hints, least):
            return inline_unless(skipped, body, args)
        region = control.only_if(taken, lambda: inline_unless(skipped, body, args))
        step = op("sub", prims.convert(taken, dtypes.int64), 1)  # out of range if nothing was stored
        results = [prims.gather(control.pick(region, 1 + n), [0], [step]) for n in range(len(body.outputs))]
        return results, control.effects_of(region)

    def flatten(node: Node) -> control.Fragment:
        within = _WORTH_SKIPPING if node.op == "scan" and node["length"] is not None else least
        node = control.map_subgraphs(node, lambda inner: flatten_conds(inner, hints, within))
        if node.op != "cond":
            return [node], []
        predicate, *args = node.args
        opposite = op("not", predicate)
        yes, yes_effects = branch(predicate, opposite, node["if_true"], args)
        no, no_effects = branch(opposite, predicate, node["if_false"], args)
        return [op("where", predicate, a, b) for a, b in zip(yes, no)], [*yes_effects, *no_effects]

    return splice(graph, flatten) if control.contains(graph, "cond") else graph


def _reaches(hints: Hints, count: Size, least: int) -> bool:
    return hints(count) >= least


def _is_costly(body: Graph, hints: Hints, least: int) -> bool:
    if any(node.op == "scan" or node.primitive.library for node in body.nodes):
        return True
    products = [node for node in body.nodes if node.primitive.contraction]
    count = sizes.total(x.size * sizes.product(x.args[0].shape[::-1][: x["inner"]]) for x in products)
    return bool(products) and (not least or control.is_runtime(count) or hints.ask(_reaches, count, least))


def _minds(node: Node) -> bool:
    """Whether it could fail a check, or never end, on values that it was not meant for."""
    inner = (x for graph in control.subgraphs(node) for x in graph.nodes)
    return control.is_conditional(node) or bool(control.effects_of(node)) or any(map(_minds, inner))


def inline_unless(skipped: Node, graph: Graph, args: Sequence[Node]) -> control.Fragment:
    """`graph`, which has no cond, on `args`. If the 0-d `skipped` holds, no check fails and it ends."""

    def excuse(old: Node, new: Node) -> Node:
        if new.op == "require":
            return new.on(op("or", new.args[0], skipped))
        if not _minds(new):
            return new
        if control.is_conditional(new):
            new = new.on(op("and", new.args[0], op("not", skipped)), *new.args[1:])
        if new["length"] is None:
            return new
        inputs = (*new["body"].inputs, control.placeholder(skipped, "skipped"))
        body = control.close(inputs, inline_unless(inputs[-1], new["body"], inputs[:-1]))
        return replace(new, args=(*new.args, skipped), params={**new.params, "body": body})

    return control.inline(graph, args, excuse)
