"""The primitives that hold subgraphs or steer differentiation, and run-time sizes.

A node with several results has the type `bool[]` and is read through `pick`. A subgraph is closed:
what it captures arrives as arguments. A node whose subgraph has effects is itself an effect. Only
`scan`, `pick` and `barrier` reach the back ends. The meaning of a primitive with several results gets,
after the node, a function that evaluates a graph, and the values of the sizes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tdsl.ir import dtypes, sizes
from tdsl.ir import primitives as prims
from tdsl.ir.dtypes import DType
from tdsl.ir.graph import Graph, Node, ancestors
from tdsl.ir.rules import Primitive, primitive
from tdsl.ir.sizes import Shape, Size, Sizes, Sym

T = TypeVar("T")

#: What tracing a subgraph gives: its outputs and its effects.
Fragment = tuple[Sequence[Node], Sequence[Node]]

#: The role of a symbol that `bind_size` gives its value.
RUNTIME = "runtime"


def _several(op: Primitive, args: Iterable[Node], **params: Any) -> Node:
    return Node(op, tuple(args), (), dtypes.bool, params)


def _type(node: Node) -> tuple[Shape, DType]:
    return node.shape, node.dtype


def _alike(ours: Sequence[Node], theirs: Sequence[Node]) -> tuple[Any, Any]:
    return [*map(_type, ours)], [*map(_type, theirs)]


def pick(node: Node, index: int) -> Node:
    """One result of a node that has several."""
    shape, dtype = node.primitive.result(node, index)
    return Node(_pick, (node,), shape, dtype, {"index": index})


_pick = primitive("pick", lambda node, x: [(_type(node), x.primitive.result(x, node["index"]))])(None)


def subgraphs(node: Node) -> list[Graph]:
    return [value for value in node.params.values() if isinstance(value, Graph)]


def map_subgraphs(node: Node, change: Callable[[Graph], Graph]) -> Node:
    if not subgraphs(node):
        return node
    return replace(node, params={k: change(v) if isinstance(v, Graph) else v for k, v in node.params.items()})


def everywhere(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Applies `change` to each subgraph, the innermost first, and then to `graph`."""
    if any(node.primitive.result and subgraphs(node) for node in graph.nodes):
        graph = graph.rewrite(lambda old, node: map_subgraphs(node, lambda inner: everywhere(inner, change)))
    return change(graph)


def effects_of(node: Node) -> list[Node]:
    """`[node]` if running it has effects, else nothing."""
    return [node] if node.op != "custom_vjp" and any(graph.effects for graph in subgraphs(node)) else []


def contains(graph: Graph, *ops: str) -> bool:
    """Whether one of `ops` occurs in `graph`, at any depth."""
    return any(n.op in ops or any(contains(g, *ops) for g in subgraphs(n)) for n in graph.nodes)


def inline(graph: Graph, args: Sequence[Node], *rule: Callable[[Node, Node], Node]) -> Fragment:
    """The outputs and effects of `graph`, built again on `args`."""
    built = graph.renamed(graph.apply(args, *rule))
    return built.outputs, built.effects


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


def close(inputs: Sequence[Node], traced: Fragment) -> Graph:
    """The graph from `inputs`, which may be any nodes, to what was traced from them."""
    fresh = tuple(placeholder(node) for node in inputs)
    graph = Graph(tuple(inputs), tuple(traced[0]), tuple(traced[1]))
    return graph.renamed(graph.apply(fresh))


def scan(
    step: Callable[[list[Node], list[Node]], Fragment],
    init: Sequence[Node],
    xs: Sequence[Node],
    length: Size | None,
    reverse: bool = False,
) -> Node:
    """A loop. `step(carries, slices)` is traced once, and its outputs are the next carries, then the ys.

    The node's arguments are (*init, *xs, *consts), and so are the inputs of its "body", with one
    slice of each xs. Its results are the last carries, then the stacked ys. In `reverse`, slices
    are visited from the last, and each y is stored at the place of its slice.

    With no `length` it has no xs or ys, and runs while its first carry, a 0-d bool, holds.
    """
    since = now()
    carries = [_stand_in("carry", node.shape, node.dtype, None) for node in init]
    slices = [_stand_in("x", node.shape[1:], node.dtype, node) for node in xs]
    outputs, effects = step(carries, slices)
    consts = captures([*carries, *slices], [*outputs, *effects], since)
    body = close([*carries, *slices, *consts], (outputs, effects))
    params = {"carries": len(init), "xs": len(xs), "length": length, "reverse": reverse}
    return _several(_scan, (*init, *xs, *consts), body=body, **params)


def only_if(predicate: Node, function: Callable[[], Fragment]) -> Node:
    """A scan of one step that need not run unless the 0-d `predicate`, its one carry, holds.

    Its ys, which are arbitrary otherwise, are the outputs of `function`.
    """

    def step(carries: list[Node], slices: list[Node]) -> Fragment:
        outputs, effects = function()
        return [*carries, *outputs], effects

    loop = scan(step, [predicate], [], 1)
    return replace(loop, params={**loop.params, "optional": True})


def is_conditional(node: Node) -> bool:
    """Whether it is a scan whose first carry says if a step is to run."""
    return node.op == "scan" and (node["length"] is None or "optional" in node.params)


def step_numbers(loop: Node, known: Sizes) -> Iterable[int]:
    """In the order of the steps. A conditional scan may stop sooner."""
    if loop["length"] is None:
        return itertools.count()
    return range(sizes.evaluate(loop["length"], known))[:: -1 if loop["reverse"] else 1]


def scan_parts(node: Node, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """One item per argument of a scan, split into those of its carries, its xs and its consts."""
    first, second = node["carries"], node["carries"] + node["xs"]
    return list(items[:first]), list(items[first:second]), list(items[second:])


def _scan_type(node: Node, *args: Node) -> list[tuple[Any, Any]]:
    (init, xs, consts), (carries, slices, own) = (scan_parts(node, x) for x in (args, node["body"].inputs))
    stacks = [*map(_type, xs)], [((node["length"], *x.shape), x.dtype) for x in slices]
    return [_alike(init + consts, carries + own), _alike(node["body"].outputs[: len(init)], carries), stacks]


def _scan_result(node: Node, index: int) -> tuple[Shape, DType]:
    y = node["body"].outputs[index]
    return (y.shape if index < node["carries"] else (node["length"], *y.shape)), y.dtype


@primitive("scan", _scan_type, result=_scan_result)
def _scan(node: Node, run: Any, known: Any, *args: np.ndarray) -> list[np.ndarray]:
    carries, xs, consts = scan_parts(node, args)
    count = len(carries)
    stacks = [
        np.zeros([sizes.evaluate(size, known) for size in shape], float if dtype.is_float else dtype.numpy)
        for shape, dtype in (_scan_result(node, n) for n in range(count, len(node["body"].outputs)))
    ]
    for step in step_numbers(node, known):
        if is_conditional(node) and not carries[0]:
            break
        results = run(node["body"], [*carries, *(x[step] for x in xs), *consts])
        carries = results[:count]
        for stack, y in zip(stacks, results[count:]):
            stack[step] = y
    return [*carries, *stacks]


def scan_needs(node: Node, roots: Iterable[Node]) -> set[Node]:
    """The nodes of a scan's body that `roots` need, in this step or through a carry in an earlier one."""
    feeds = dict(zip(node["body"].inputs[: node["carries"]], node["body"].outputs))
    roots = [*roots, *node["body"].inputs[: is_conditional(node)]]
    return set(ancestors(roots, follow=lambda value: [feeds[value]] if value in feeds else value.args))


def cond(predicate: Node, branches: Callable[[], tuple[Fragment, Fragment]]) -> Node:
    """The first branch's outputs if the 0-d `predicate` holds, else the second's.

    The arguments are the predicate, then the inputs of either subgraph.
    """
    since = now()
    yes, no = branches()
    args = captures([], [*yes[0], *yes[1], *no[0], *no[1]], since)
    return _several(_cond, (predicate, *args), if_true=close(args, yes), if_false=close(args, no))


def _cond_type(node: Node, predicate: Node, *args: Node) -> list[tuple[Any, Any]]:
    yes, no = subgraphs(node)
    return [_alike(yes.inputs + no.inputs, args + args), _alike(yes.outputs, no.outputs)]


def _output(node: Node, index: int) -> tuple[Shape, DType]:
    return _type(subgraphs(node)[0].outputs[index])


@primitive("cond", _cond_type, result=_output, marker=True)
def _cond(node: Node, run: Any, known: Any, predicate: np.ndarray, *args: np.ndarray) -> Any:
    return run(node["if_true" if predicate else "if_false"], args)


def checkpoint(function: Callable[[], Fragment]) -> Node:
    """The outputs of `function`, whose inner values a gradient computes again."""
    since = now()
    outputs, effects = function()
    args = captures([], [*outputs, *effects], since)
    return _several(_checkpoint, args, body=close(args, (outputs, effects)))


def custom_vjp(
    outputs: Sequence[Node],
    primals: Sequence[Node],
    closed: Sequence[Node],
    backward: Callable[[list[Node]], Fragment],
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
    return _several(_custom_vjp, (*outputs, *primals, *closed, *residuals), backward=graph, **counts)


def gradient(outputs: Sequence[Node], cotangents: Sequence[Node], variables: Sequence[Node]) -> list[Node]:
    """The cotangent of each of `variables` (marks, or a graph's inputs), given those of `outputs`."""
    node = _several(_gradient, (*outputs, *cotangents, *variables), outputs=len(outputs))
    return [pick(node, index) for index in range(len(variables))]


def _same(name: str, **traits: Any) -> Callable[..., Node]:
    """The constructor of a primitive whose value is that of its first argument."""
    op = primitive(name, prims.same_type, moves=True, **traits)(lambda node, x: x)
    return lambda x, *rest: Node(op, (x, *rest), x.shape, x.dtype)


#: A variable of its own to differentiate by.
mark = _same("mark", marker=True)
stop_gradient = _same("stop_gradient", marker=True)
#: `saved(x, copy)` is read from the equal `copy`, and has the gradient of `x`.
saved = _same("saved", marker=True)
#: A value that no rewrite takes for its argument, so that what is computed from it is computed again.
barrier = _same("barrier", inline=True)


def stored(x: Node) -> Node:
    """`x` in memory of its own, with its axes in this order."""
    return replace(barrier(x), params={"stored": True})


def kept(x: Node) -> Node:
    """`x`, stored by one call for the later ones."""
    return replace(barrier(x), params={"stored": True, "kept": True})


def is_stored(node: Node) -> bool:
    return "stored" in node.params


_marker = partial(primitive, marker=True)
_checkpoint = _marker("checkpoint", lambda node, *x: [_alike(node["body"].inputs, x)], result=_output)(None)
_custom_vjp = _marker("custom_vjp", lambda *_: [], result=lambda node, index: _type(node.args[index]))(None)
_gradient = _marker(
    "gradient", lambda *_: [], result=lambda node, i: _type(node.args[2 * node["outputs"] + i])
)(None)
_bind_size = primitive("bind_size", lambda node, x: [(x.ndim, 0)], effect=True, marker=True)(None)


def bind_size(value: Node, symbol: Sym) -> Node:
    """An effect: for later nodes, the `RUNTIME` symbol is the 0-d int64 `value`, clamped to its range."""
    return Node(_bind_size, (value,), (), dtypes.bool, {"symbol": symbol})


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
