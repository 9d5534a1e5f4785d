"""What a `scan` stores: the history that its gradient needs, and nothing that no one reads."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from tdsl.ir import Graph, Hints, Node, Shape, Size, at, bucket, control, prims

#: A value is stored for every step only if it is at most this many times the largest that the loop
#: stores anyway: people also write loops in order to save memory. A small one may be twice that.
_GROWTH, _SMALL = 4, 1 << 16


def _is_modest(hints: Hints, shape: Shape, *others: Shape) -> bool:
    """Fixed sizes count by their buckets too, so that a loop is planned alike with symbolic ones.

    Where an axis such as `H * D` could be in several, the doubt goes to saving memory.
    """

    def elements(axes: Counter[Size], end: int) -> int:
        return math.prod(bucket(hints.range(size)[end]) for size in axes.elements())

    own = Counter(shape)
    growth = _GROWTH * (2 if elements(own, 1) <= _SMALL else 1)
    return any(
        elements(own - other, 1) <= growth * elements(other - own, 0) for other in map(Counter, others)
    )


def worth_stacking(stacked: Iterable[Node], hints: Hints) -> Callable[[Node], bool]:
    """Whether a value of a step is small enough to store for every step, beside those `stacked`.

    One whose size is known only at run time never is: it may differ from step to step.
    """
    shapes = tuple(dict.fromkeys(node.shape for node in stacked))
    return lambda value: not control.is_runtime(*value.shape) and hints.ask(_is_modest, value.shape, *shapes)


def is_frugal(loop: Node) -> bool:
    """Whether a `checkpoint` has asked that no more be stored for every step than the scan stacks already."""
    return "frugal" in loop.params or control.contains(loop["body"], "checkpoint")


def with_history(loop: Node, hints: Hints, frugal: bool = False) -> Node:
    """The scan that also stacks, for its gradient, its contractions, then the carries that each step got."""
    body = loop["body"]
    carries = body.inputs[: loop["carries"]]
    small, recurrent = worth_stacking(carries, hints), control.between(carries, body.outputs)
    products = [
        value for value in body.nodes if value.op == "contract" and value in recurrent and small(value)
    ]
    body = replace(body, outputs=(*body.outputs, *products, *carries))
    return replace(loop, params={**loop.params, "body": body} | ({"frugal": True} if frugal else {}))


def prune_loops(graph: Graph) -> Graph:
    """Removes from each scan the carries, ys, xs and consts that nothing needs."""
    if not control.contains(graph, "scan"):
        return graph
    # Backwards, since an argument that one loop drops may be the last use of another's result.
    live = {*graph.outputs, *graph.effects}
    picked: dict[Node, set[int]] = defaultdict(set)
    pruned: dict[Node, tuple[Node, dict[int, int]]] = {}
    for node in reversed(graph.nodes):
        if node not in live:
            continue
        if node.op == "pick" and (source := _copied(node)):
            live.add(source)
            continue
        if node.op == "pick":
            picked[node.args[0]].add(node["index"])
        elif node.op == "scan":
            pruned[node] = _pruned(node, picked[node])
        live.update(pruned[node][0].args if node in pruned else node.args)

    done = {node: node for node in graph.inputs}
    for node in graph.nodes:
        if node in done or node not in live:
            continue
        with at(node.location):
            if node.op == "pick" and (source := _copied(node)):
                done[node] = prims.broadcast(done[source], node.shape)
            elif node.op == "pick" and node.args[0] in pruned:
                done[node] = control.pick(done[node.args[0]], pruned[node.args[0]][1][node["index"]])
            else:
                form = pruned[node][0] if node in pruned else control.map_subgraphs(node, prune_loops)
                done[node] = form.on(*(done[arg] for arg in form.args))
    return graph.renamed(done)


def _copied(pick: Node) -> Node | None:
    """The xs or const of a scan that this result of it merely stacks."""
    (loop,) = pick.args
    if loop.op != "scan" or pick["index"] < loop["carries"]:
        return None
    y, inputs = loop["body"].outputs[pick["index"]], loop["body"].inputs
    return loop.args[inputs.index(y)] if y.op == "input" and inputs.index(y) >= loop["carries"] else None


def _pruned(loop: Node, used: set[int]) -> tuple[Node, dict[int, int]]:
    """The scan with only the results `used` and the carries that they need, and where those results went."""
    body, count = loop["body"], loop["carries"]
    roots = [body.inputs[index] if index < count else body.outputs[index] for index in used]
    needed = control.scan_needs(loop, [*roots, *body.effects])
    carries = [index for index in range(count) if body.inputs[index] in needed]
    places = {index: place for place, index in enumerate(carries)}
    ys: dict[Node, int] = {}
    for index in sorted(used - set(carries)):
        places[index] = ys.setdefault(body.outputs[index], len(carries) + len(ys))

    body = prune_loops(replace(body, outputs=(*(body.outputs[index] for index in carries), *ys)))
    read = {*body.outputs, *(x for x in body.inputs if body.users[x])}
    _, xs, consts = control.scan_parts(loop, range(len(loop.args)))
    xs, consts = ([index for index in part if body.inputs[index] in read] for part in (xs, consts))
    kept = [*carries, *xs, *consts]
    body = replace(body, inputs=tuple(body.inputs[index] for index in kept))
    params = {**loop.params, "body": body, "carries": len(carries), "xs": len(xs)}
    return replace(loop, args=tuple(loop.args[index] for index in kept), params=params), places
