"""The primitives that hold subgraphs or steer differentiation, and run-time sizes.

A node with several results has the type `bool[]` and is read through `pick`. A subgraph is closed:
what it captures arrives as arguments. A node whose subgraph has effects is itself an effect. Only
`scan`, `pick` and `barrier` reach the back ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tdsl.ir import dtypes, sizes
from tdsl.ir import primitives as prims
from tdsl.ir.dtypes import DType
from tdsl.ir.graph import Graph, Node, ancestors
from tdsl.ir.sizes import Shape, Size, Sym

T = TypeVar("T")

#: What tracing a subgraph gives: its outputs and its effects.
Traced = tuple[Sequence[Node], Sequence[Node]]

#: The role of a symbol that `bind_size` gives its value.
RUNTIME = "runtime"
#: Primitives that are read through `pick`.
SEVERAL_RESULTS = frozenset({"scan", "cond", "checkpoint", "custom_vjp", "gradient"})


def _several(op: str, args: Iterable[Node], **params: Any) -> Node:
    return Node(op, tuple(args), (), dtypes.bool, params)


def pick(node: Node, index: int) -> Node:
    """One result of a node that has several."""
    if node.op == "gradient":
        like = node.args[2 * node["outputs"] + index]
    elif node.op == "custom_vjp":
        like = node.args[index]
    else:
        like = node["if_true" if node.op == "cond" else "body"].outputs[index]
    stacked = (node["length"],) if node.op == "scan" and index >= node["carries"] else ()
    return Node("pick", (node,), (*stacked, *like.shape), like.dtype, {"index": index})


def subgraphs(node: Node) -> list[Graph]:
    return [value for value in node.params.values() if isinstance(value, Graph)]


def map_subgraphs(node: Node, change: Callable[[Graph], Graph]) -> Node:
    if not subgraphs(node):
        return node
    return replace(node, params={k: change(v) if isinstance(v, Graph) else v for k, v in node.params.items()})


def effects_of(node: Node) -> list[Node]:
    """`[node]` if running it has effects, else nothing."""
    return [node] if node.op != "custom_vjp" and any(graph.effects for graph in subgraphs(node)) else []


def contains(graph: Graph, *ops: str) -> bool:
    """Whether one of `ops` occurs in `graph`, at any depth."""
    return any(n.op in ops or any(contains(g, *ops) for g in subgraphs(n)) for n in graph.nodes)


def inline(graph: Graph, args: Sequence[Node]) -> Traced:
    """The outputs and effects of `graph`, built again on `args`."""
    done = graph.apply(args)
    return [done[node] for node in graph.outputs], [done[node] for node in graph.effects]


def now() -> int:
    """A serial above that of every node so far, and below that of every later one."""
    return prims.iota(0).serial


def between(sources: Sequence[Node], targets: Iterable[Node]) -> set[Node]:
    """`sources`, and the nodes on a path from one of them to one of `targets`."""
    first = min((node.serial for node in sources), default=0)
    found = set(sources)
    for node in ancestors(targets, stop=lambda node: node.serial < first):
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def captures(inputs: Sequence[Node], roots: Sequence[Node], since: int) -> list[Node]:
    """The values from outside that `roots`, traced after `since`, read. Constants are copied instead."""
    own = set(inputs)

    def outside(node: Node) -> bool:
        return node not in own and (node.op == "input" or (node.serial < since and bool(node.args)))

    # A pullback that was made outside brings along the computation that it differentiates.
    for node in ancestors(roots, stop=outside):
        if node.op == "gradient":
            own |= between(node.args[2 * node["outputs"] :], node.args[: node["outputs"]])
    read = [*roots, *(arg for node in ancestors(roots, stop=outside) for arg in node.args)]
    return list(dict.fromkeys(filter(outside, read)))


def placeholder(like: Node, name: str = "value") -> Node:
    """A subgraph's input with the type of `like`."""
    return prims.parameter(like["name"] if like.op == "input" else name, like.shape, like.dtype)


def _stand_in(name: str, shape: Shape, dtype: DType, source: Node | None) -> Node:
    """An input of a subgraph being traced. It holds elements of `source`, or with None a computed value."""
    node = prims.parameter(name, shape, dtype)
    return replace(node, params={**node.params, "source": source})


def close(inputs: Sequence[Node], traced: Traced) -> Graph:
    """The graph from `inputs`, which may be any nodes, to what was traced from them."""
    fresh = tuple(placeholder(node) for node in inputs)
    outputs, effects = inline(Graph(tuple(inputs), tuple(traced[0]), tuple(traced[1])), fresh)
    return Graph(fresh, tuple(outputs), tuple(effects))


def scan(
    step: Callable[[list[Node], list[Node]], Traced],
    init: Sequence[Node],
    xs: Sequence[Node],
    length: Size,
    reverse: bool = False,
) -> Node:
    """A loop. `step(carries, slices)` is traced once, and its outputs are the next carries, then the ys.

    The node's arguments are (*init, *xs, *consts), and so are the inputs of its "body", with one
    slice of each xs. Its results are the last carries, then the stacked ys. In `reverse`, slices
    are visited from the last, and each y is stored at the place of its slice.
    """
    since = now()
    carries = [_stand_in("carry", node.shape, node.dtype, None) for node in init]
    slices = [_stand_in("x", node.shape[1:], node.dtype, node) for node in xs]
    outputs, effects = step(carries, slices)
    consts = captures([*carries, *slices], [*outputs, *effects], since)
    body = close([*carries, *slices, *consts], (outputs, effects))
    params = {"carries": len(init), "xs": len(xs), "length": length, "reverse": reverse}
    return _several("scan", (*init, *xs, *consts), body=body, **params)


def scan_parts(node: Node, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """One item per argument of a scan, split into those of its carries, its xs and its consts."""
    first, second = node["carries"], node["carries"] + node["xs"]
    return list(items[:first]), list(items[first:second]), list(items[second:])


def scan_needs(node: Node, roots: Iterable[Node]) -> set[Node]:
    """The nodes of a scan's body that `roots` need, in this step or through a carry in an earlier one."""
    body = node["body"]
    feeds = dict(zip(body.inputs[: node["carries"]], body.outputs))
    needed: set[Node] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value not in needed:
            needed.add(value)
            pending += [feeds[value]] if value in feeds else value.args
    return needed


def cond(predicate: Node, branches: Callable[[], tuple[Traced, Traced]]) -> Node:
    """The first branch's outputs if the 0-d `predicate` holds, else the second's.

    The arguments are the predicate, then the inputs of either subgraph.
    """
    since = now()
    yes, no = branches()
    args = captures([], [*yes[0], *yes[1], *no[0], *no[1]], since)
    return _several("cond", (predicate, *args), if_true=close(args, yes), if_false=close(args, no))


def checkpoint(function: Callable[[], Traced]) -> Node:
    """The outputs of `function`, whose inner values a gradient computes again."""
    since = now()
    outputs, effects = function()
    args = captures([], [*outputs, *effects], since)
    return _several("checkpoint", args, body=close(args, (outputs, effects)))


def custom_vjp(
    outputs: Sequence[Node],
    primals: Sequence[Node],
    closed: Sequence[Node],
    backward: Callable[[list[Node]], Traced],
) -> Node:
    """`outputs`, for which `backward` turns one cotangent each into one for each of `primals`.

    The arguments are (*outputs, *primals, *closed, *residuals). `closed` are the other values that
    the outputs were made from: no gradient can reach them.
    """
    since = now()
    cotangents = [_stand_in("cotangent", node.shape, node.dtype, None) for node in outputs]
    results, effects = backward(cotangents)
    residuals = captures(cotangents, [*results, *effects], since)
    graph = close([*cotangents, *residuals], (results, effects))
    counts = {"outputs": len(outputs), "primals": len(primals), "closed": len(closed)}
    return _several("custom_vjp", (*outputs, *primals, *closed, *residuals), backward=graph, **counts)


def mark(x: Node) -> Node:
    """`x`, as a variable of its own to differentiate by."""
    return Node("mark", (x,), x.shape, x.dtype)


def gradient(outputs: Sequence[Node], cotangents: Sequence[Node], variables: Sequence[Node]) -> list[Node]:
    """The cotangent of each of `variables` (marks, or a graph's inputs), given those of `outputs`."""
    node = _several("gradient", (*outputs, *cotangents, *variables), outputs=len(outputs))
    return [pick(node, index) for index in range(len(variables))]


def stop_gradient(x: Node) -> Node:
    return Node("stop_gradient", (x,), x.shape, x.dtype)


def barrier(x: Node) -> Node:
    """`x`, as a value that no rewrite takes for `x`, so that what is computed from it is computed again."""
    return Node("barrier", (x,), x.shape, x.dtype)


def saved(x: Node, copy: Node) -> Node:
    """`x`, whose value is read from an equal `copy`. Its gradient is that of `x`."""
    return Node("saved", (x, copy), x.shape, x.dtype)


@prims.meaning("mark", "stop_gradient", "barrier", "saved")
def _identity(node: Node, x: np.ndarray, *copy: np.ndarray) -> np.ndarray:
    return x


def bind_size(value: Node, symbol: Sym) -> Node:
    """An effect: for later nodes, the `RUNTIME` symbol is the 0-d int64 `value`, clamped to its range."""
    return Node("bind_size", (value,), (), dtypes.bool, {"symbol": symbol})


def is_runtime(*shape: Size) -> bool:
    """Whether any of the sizes is known only at run time."""
    return any(symbol.role == RUNTIME for symbol in sizes.symbols(*shape))


def with_unbound_size(graph: Graph, bound: frozenset[Sym] = frozenset()) -> Node | None:
    """A node that uses a run-time size outside the graph that binds it, if there is one."""
    bound |= {effect["symbol"] for effect in graph.effects if effect.op == "bind_size"}
    for node in graph.nodes:
        if is_runtime(*sizes.symbols(*node.shape, node.params.get("size", 0)) - bound):
            return node
        for inner in subgraphs(node):
            if found := with_unbound_size(inner, bound):
                return found
    return None
