"""Evaluates a graph with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tdsl.ir import dtypes, sizes
from tdsl.ir.graph import Graph, Node
from tdsl.ir.sizes import Sizes, Sym

#: Sees each node with its arguments' values and its own, and gives the value to go on with.
Observer = Callable[[Node, Sequence[np.ndarray], np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Evaluator:
    """With `exact`, every float is a float64; without, each value has its node's dtype.

    The graph's gradients must have been expanded. Loops and branches run as they are written, and
    run-time sizes have their true values. The observer sees the nodes of a subgraph each time
    that it runs, and the results of a node that has several at their picks, with no arguments.
    """

    sizes: Sizes
    exact: bool = True
    checks: bool = True
    observe: Observer | None = None

    def __call__(self, graph: Graph, inputs: Sequence[Any]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return self._run(graph, inputs, dict(self.sizes))

    def _run(self, graph: Graph, inputs: Sequence[Any], known: dict[Sym, int]) -> list[np.ndarray]:
        stored = (self._stored(node, x) for node, x in zip(graph.inputs, inputs, strict=True))
        return graph.evaluate(stored, partial(self._value, known=known))

    def _value(self, node: Node, args: list[Any], known: dict[Sym, int]) -> Any:
        if node.primitive.result:
            return node.primitive.meaning(node, partial(self._run, known=known), known, *args)
        if node.op == "require" and not self.checks:
            return args[0]
        if node.op == "bind_size":
            bound = sizes.evaluate(node["symbol"].range[1], known)
            known[node["symbol"]] = min(max(int(args[0]), 0), bound)
            return np.array(True)
        if node.op == "pick":
            value, args = args[0][node["index"]], []
        else:
            value = node.primitive.meaning(node.map_sizes(lambda size: sizes.evaluate(size, known)), *args)
        value = self._stored(node, value)
        return value if self.observe is None else self.observe(node, args, value)

    def _stored(self, node: Node, value: Any) -> np.ndarray:
        return dtypes.cast(value, dtypes.float64 if self.exact and node.dtype.is_float else node.dtype)
