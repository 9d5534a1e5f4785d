"""Evaluates a graph with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tdsl.ir import control, sizes
from tdsl.ir.graph import Graph, Node
from tdsl.ir.primitives import MEANINGS
from tdsl.ir.sizes import Sym

#: Sees each node with its arguments' values and its own, and gives the value to go on with.
Observer = Callable[[Node, Sequence[np.ndarray], np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Evaluator:
    """With `exact`, every float is a float64; without, each value has its node's dtype.

    The graph's gradients must have been expanded. Loops and branches run as they are written, and
    run-time sizes have their true values. The observer sees the nodes of a subgraph each time
    that it runs, and the results of a node that has several at their picks, with no arguments.
    """

    sizes: Mapping[Sym, int]
    exact: bool = True
    checks: bool = True
    observe: Observer | None = None

    def __call__(self, graph: Graph, inputs: Sequence[Any]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return self._run(graph, inputs, dict(self.sizes))

    def _run(self, graph: Graph, inputs: Sequence[Any], known: dict[Sym, int]) -> list[np.ndarray]:
        values: dict[Node, Any] = {n: self._stored(n, x) for n, x in zip(graph.inputs, inputs, strict=True)}
        last_use = {arg: node for node in graph.nodes for arg in node.args}
        outputs = set(graph.outputs)
        for node in graph.nodes[len(graph.inputs) :]:
            evaluate = self._results if node.op in control.SEVERAL_RESULTS else self._value
            values[node] = evaluate(node, [values[arg] for arg in node.args], known)
            for arg in set(node.args) - outputs:
                if last_use[arg] is node:
                    del values[arg]
        return [values[node] for node in graph.outputs]

    def _value(self, node: Node, args: list[Any], known: dict[Sym, int]) -> np.ndarray:
        if node.op == "require" and not self.checks:
            return args[0]
        if node.op == "bind_size":
            bound = sizes.evaluate(node["symbol"].range[1], known)
            known[node["symbol"]] = min(max(int(args[0]), 0), bound)
            return np.array(True)
        if node.op == "pick":
            value, args = args[0][node["index"]], []
        else:
            value = MEANINGS[node.op](node.map_sizes(lambda size: sizes.evaluate(size, known)), *args)
        value = self._stored(node, value)
        return value if self.observe is None else self.observe(node, args, value)

    def _results(self, node: Node, args: list[np.ndarray], known: dict[Sym, int]) -> list[np.ndarray]:
        if node.op == "scan":
            return self._scan(node, args, known)
        if node.op == "cond":
            return self._run(node["if_true" if args[0] else "if_false"], args[1:], known)
        if node.op == "custom_vjp":
            return args[: node["outputs"]]
        return self._run(node["body"], args, known)

    def _scan(self, node: Node, args: list[np.ndarray], known: dict[Sym, int]) -> list[np.ndarray]:
        carries, xs, consts = control.scan_parts(node, args)
        body, count, length = node["body"], node["carries"], sizes.evaluate(node["length"], known)
        stacks = [
            np.empty((length, *(sizes.evaluate(size, known) for size in y.shape)), self._dtype(y))
            for y in body.outputs[count:]
        ]
        for step in reversed(range(length)) if node["reverse"] else range(length):
            results = self._run(body, [*carries, *(x[step] for x in xs), *consts], known)
            carries = results[:count]
            for stack, y in zip(stacks, results[count:]):
                stack[step] = y
        return [*carries, *stacks]

    def _dtype(self, node: Node) -> Any:
        return np.float64 if self.exact and node.dtype.is_float else node.dtype.numpy

    def _stored(self, node: Node, value: Any) -> np.ndarray:
        return np.asarray(value).astype(self._dtype(node), copy=False)
