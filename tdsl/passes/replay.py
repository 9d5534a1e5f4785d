"""Cuts a differentiated scan in chunks, so that its gradient keeps the carries of one step in eight.

The gradient of a chunk takes its steps again. That is done only where they stay on chip.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir import Graph, Hints, Node, Size, control, prims, sizes
from tdsl.ir.formulas import op, spread
from tdsl.ir.recurrence import as_recurrence
from tdsl.passes.splice import splice, spliced

CHUNK = 8
_LARGEST_STEP = 40  # operations, each of which a kernel has twice for each step of a chunk


def replay_scans(graph: Graph, hints: Hints, within: bool = False) -> Graph:
    """With `within`, some gradient passes through all of `graph`."""
    if not control.contains(graph, "scan") or not (within or control.contains(graph, "gradient")):
        return graph
    markers = [
        (x.args[2 * x["outputs"] :], x.args[: x["outputs"]]) for x in graph.nodes if x.op == "gradient"
    ]
    differentiated = set().union(*(control.between(*ends) for ends in markers))

    def change(old: Node, node: Node) -> control.Fragment:
        passed = within or old in differentiated
        if passed and node.op == "scan" and not control.contains(node["body"], "scan"):
            plain = control.map_subgraphs(node, _written_out)
            if _is_worth_it(plain, hints):
                return _chunked(plain), []
        return [control.map_subgraphs(node, lambda inner: replay_scans(inner, hints, passed))], []

    outputs, effects = spliced(graph, graph.inputs, change)
    return replace(graph, outputs=tuple(outputs), effects=tuple(effects))


def _written_out(body: Graph) -> Graph:
    """Without checkpoints, and with contractions as sums of products, whose gradients take 0 * inf for 0."""

    def rule(node: Node) -> control.Fragment:
        if node.op == "checkpoint":
            return control.inline(_written_out(node["body"]), node.args)
        if node.op != "contract" or prims.is_transient(node):
            return [node], []
        a, b = map(prims.as_stored, node.args)
        batch, rows = node["batch"], a.ndim - node["inner"]
        shape = (*a.shape, *node.shape[rows:])
        factors = spread(a, range(a.ndim), shape), spread(b, [*range(batch), *range(rows, len(shape))], shape)
        return [prims.reduce("sum", op("mul", *factors), range(rows, a.ndim))], []

    return splice(body, rule)


def _is_large(hints: Hints, length: Size, state: Size) -> bool:
    return hints(length) > CHUNK // 2 and 4 * hints(length) * hints(state) > hints.rates.room // 8


def _is_worth_it(scan: Node, hints: Hints) -> bool:
    work = [node for node in scan["body"].nodes if node.args and not node.primitive.view]
    if len(work) > _LARGEST_STEP or any(node.op == "gather" for node in work) or not as_recurrence(scan):
        return False
    return hints.ask(_is_large, scan["length"], sizes.total(x.size for x in scan.args[: scan["carries"]]))


def _chunked(scan: Node) -> list[Node]:
    """The results of `scan`. Steps that fill up the last chunk leave the carries as they are."""
    length, count, reverse = scan["length"], scan["carries"], scan["reverse"]
    starts, xs, consts = control.scan_parts(scan, scan.args)
    chunks, whole = sizes.ceildiv(length, CHUNK), sizes.exact_quotient(length, CHUNK) is not None
    counted = [] if whole else [op("lt", prims.iota(chunks * CHUNK), prims.size_value(length))]

    def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
        results = [*control.inline(scan["body"], [*carries, *slices[: len(xs)], *consts])[0]]
        for exists in slices[len(xs) :]:
            results[:count] = (op("where", exists, new, old) for new, old in zip(results, carries))
        return results, []

    def results(loop: Node) -> list[Node]:
        loop = replace(loop, params={**loop.params, "frugal": True})
        return [control.pick(loop, n) for n in range(len(scan["body"].outputs))]

    def chunk(carries: list[Node], slices: list[Node]) -> control.Fragment:
        return results(control.scan(step, carries, slices, CHUNK, reverse)), []

    def cut(x: Node) -> Node:
        return prims.reshape(prims.extended(x, chunks * CHUNK), (chunks, CHUNK, *x.shape[1:]))

    def joined(ys: Sequence[Node]) -> list[Node]:
        return [prims.slice_axis(prims.reshape(y, (chunks * CHUNK, *y.shape[2:])), 0, 0, length) for y in ys]

    made = results(control.scan(chunk, starts, [cut(x) for x in (*xs, *counted)], chunks, reverse))
    return [*made[:count], *joined(made[count:])]
