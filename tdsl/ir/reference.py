"""Evaluates a graph with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tdsl.ir import sizes
from tdsl.ir.graph import Graph, Node
from tdsl.ir.primitives import MEANINGS
from tdsl.ir.sizes import Sym

#: Sees each node with its arguments' values and its own, and gives the value to go on with.
Observer = Callable[[Node, Sequence[np.ndarray], np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Evaluator:
    """With `exact`, every float is a float64; without, each value has its node's dtype."""

    sizes: Mapping[Sym, int]
    exact: bool = True
    checks: bool = True
    observe: Observer | None = None

    def __call__(self, graph: Graph, inputs: Sequence[Any]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            values = {node: self._stored(node, x) for node, x in zip(graph.inputs, inputs, strict=True)}
            last_use = {arg: node for node in graph.nodes for arg in node.args}
            outputs = set(graph.outputs)
            for node in graph.nodes[len(graph.inputs) :]:
                values[node] = self._value(node, [values[arg] for arg in node.args])
                for arg in set(node.args) - outputs:
                    if last_use[arg] is node:
                        del values[arg]
            return [values[node] for node in graph.outputs]

    def _value(self, node: Node, args: list[np.ndarray]) -> np.ndarray:
        if node.op == "require" and not self.checks:
            return args[0]
        concrete = node.map_sizes(lambda size: sizes.evaluate(size, self.sizes))
        value = self._stored(node, MEANINGS[node.op](concrete, *args))
        return value if self.observe is None else self.observe(node, args, value)

    def _stored(self, node: Node, value: Any) -> np.ndarray:
        dtype = np.float64 if self.exact and node.dtype.is_float else node.dtype.numpy
        return np.asarray(value).astype(dtype, copy=False)
