"""A kernel's NumPy meaning at a few of its elements, without computing the others."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from tdsl.ir import Graph, Node, Sizes, dtypes, sizes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.primitives import COMBINERS, identity_of, statistic
from tdsl.ir.reference import Evaluator
from tdsl.ir.shaping import replaced, squeezed, unsqueezed

#: An array for each axis; they broadcast against each other.
Index = tuple[np.ndarray, ...]

_MOST_ELEMENTS = 1 << 24
_MOST_STEPS = 256
_FIRST = np.array(0)


class TooLarge(Exception):
    """Even a sample would take too long."""


class Sampler:
    """Follows indices back through a graph. An operation with no rule here is evaluated whole."""

    def __init__(self, graph: Graph, values: Sizes, inputs: Mapping[Node, np.ndarray]) -> None:
        self.graph, self.values = graph, values
        self.whole = dict(inputs)

    def shape(self, node: Node) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, self.values) for size in node.shape)

    def at(self, node: Node, index: Index) -> np.ndarray:
        """The elements of `node` at `index`, floats as float64."""
        known: dict[object, np.ndarray] = {}
        stack: list[tuple[object, Node, Generator[tuple[Node, Index], Any, Any]]] = []
        stack.append((None, node, self._rule(node, index)))
        value: Any = None
        with np.errstate(all="ignore"):
            while stack:
                key, node, rule = stack[-1]
                try:
                    arg, where = rule.send(value)
                except StopIteration as done:
                    value = known[key] = np.asarray(
                        done.value, float if node.dtype.is_float else node.dtype.numpy
                    )
                    stack.pop()
                    continue
                key = (arg, *((i.shape, hash(i.tobytes())) for i in where))
                if (value := known.get(key)) is None:
                    stack.append((key, arg, self._rule(arg, where)))
        return np.broadcast_to(value, np.broadcast_shapes(*(i.shape for i in index)))

    def _rule(self, node: Node, index: Index) -> Generator[tuple[Node, Index], Any, Any]:
        """Yields each operand that it needs, with where, and is sent its elements."""
        op, args = node.op, node.args
        if math.prod(np.broadcast_shapes(*(i.shape for i in index))) > _MOST_ELEMENTS:
            raise TooLarge
        if node in self.whole:  # such as an input, whose own operation belongs to another kernel
            return self.whole[node][index]
        if node.primitive.pointwise or op == "barrier":
            operands = []
            for arg in args:
                operands.append((yield arg, index))
            result = node.primitive.meaning(node, *operands)
            return dtypes.cast(result, node.dtype) if node.dtype.is_narrow else result
        if op == "const":
            return node["value"]
        if op == "permute":
            return (yield args[0], tuple(index[node["order"].index(axis)] for axis in range(node.ndim)))
        if op == "broadcast":
            return (yield args[0], unsqueezed(args[0].shape, squeezed(args[0].shape, index), _FIRST))
        if op == "reshape":
            return (yield args[0], _reshaped(index, self.shape(node), self.shape(args[0])))
        if op == "slice":
            start, step, skew = (
                sizes.evaluate(node[name], self.values) for name in ("start", "step", "skew")
            )
            moved = start + index[node["axis"]] * step + (index[-1] * skew if skew else 0)
            return (yield args[0], replaced(index, node["axis"], moved))
        if op == "reduce":
            extents = [self.shape(args[0])[axis] for axis in node["axes"]]
            kept, swept = iter(index), iter(_sweep(extents, index))
            x = yield args[0], tuple(next(swept if a in node["axes"] else kept) for a in range(args[0].ndim))
            return _reduced(node["kind"], node, x, extents, index)
        if op == "contract":
            batch, rows = node["batch"], args[0].ndim - node["inner"]
            extents = list(self.shape(args[0])[rows:])
            inner = _sweep(extents, index)
            a = yield args[0], (*index[:rows], *inner)
            b = yield args[1], (*index[:batch], *inner, *index[rows:])
            return _reduced("sum", node, a * b, extents, index)
        if op in ("attend", "attend_statistic"):
            batch, rows, keys = node.params.get("batch"), args[0].ndim - 1, [self.shape(args[0])[-1]]
            row = (*index[:rows], *_sweep(keys, index))
            scores = yield args[0], row
            peak = np.nan_to_num(_reduced("max", node, scores, keys, index), nan=0, posinf=0, neginf=0)
            weights = np.exp(scores - peak)
            total = _reduced("sum", node, weights, keys, index)
            if op == "attend_statistic":
                return statistic(node["part"], peak, total)
            total = np.where(total == 0, 1, total) if len(args) > 2 else total
            values = yield args[1], (*index[:batch], row[-1], *index[rows:])
            scale = (yield args[2], row) if len(args) > 2 else 1
            return _reduced("sum", node, weights * scale * values, keys, index) / total
        return self._whole(node)[index]

    def _whole(self, node: Node) -> np.ndarray:
        graph = Graph(self.graph.inputs, (node,))
        inner = graph.nodes[len(graph.inputs) :]
        steps = sum(sizes.evaluate(other["length"], self.values) for other in inner if other.op == "scan")
        if steps > _MOST_STEPS or any(math.prod(self.shape(other)) > _MOST_ELEMENTS for other in inner):
            raise TooLarge
        read = {arg for other in inner for arg in other.args}
        inputs = [self.whole[x] if x in read else 0 for x in graph.inputs]
        (self.whole[node],) = Evaluator(self.values, checks=False)(graph, inputs)
        return self.whole[node]


def _reshaped(index: Index, shape: tuple[int, ...], target: tuple[int, ...]) -> Index:
    if squeezed(shape) == squeezed(target):
        return unsqueezed(target, squeezed(shape, index), _FIRST)
    return tuple(map(np.asarray, np.unravel_index(np.ravel_multi_index(index, shape), target)))


def _sweep(extents: list[int], index: Index) -> Index:
    """Every position along `extents`, on new dimensions before those that `index` uses."""
    used = (1,) * max((i.ndim for i in index), default=0)
    return tuple(i.reshape(i.shape + used) for i in np.indices(extents, sparse=True))


def _reduced(kind: str, node: Node, x: np.ndarray, extents: list[int], index: Index) -> np.ndarray:
    x = np.broadcast_to(x, np.broadcast_shapes(x.shape, *(i.shape for i in _sweep(extents, index))))
    combine: Any = ELEMENTWISE[COMBINERS[kind]].meaning
    return combine.reduce(x, tuple(range(len(extents))), initial=identity_of(kind, node.dtype))
