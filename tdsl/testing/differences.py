"""Checks the gradients in a graph against finite differences in float64.

The reference shares its gradient rules with the compiler, so comparing the two cannot find a wrong one.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tdsl import lang
from tdsl.function.jit import Function
from tdsl.ir import Graph, Hints, Location, Node, Sizes, at, control, prims, sizes
from tdsl.ir.errors import NumericsError, TraceError
from tdsl.ir.formulas import op, ordinals
from tdsl.ir.reference import Evaluator
from tdsl.lang import pytree
from tdsl.lang.specs import innermost
from tdsl.lang.tensor import Tensor
from tdsl.passes.gradients import expand_gradients

#: Relative to the variable: how far the point is moved off any ties, and the steps of the differences.
_JITTER, _STEPS = 2.0**-10, (2.0**-20, 2.0**-24)


def _weights(like: Node) -> Node:
    """A cotangent in which no two neighbours are equal, and which 16 bits hold exactly."""
    if not like.ndim:
        return prims.const(1, (), like.dtype)
    cycle = op("mod", op("mul", ordinals(like.shape, range(like.ndim)), 5), 13)
    return op("sub", op("mul", prims.convert(cycle, like.dtype), 0.25), 1.125)


def weights_like(y: torch.Tensor) -> torch.Tensor:
    """The cotangent that `with_gradients` gives this result."""
    cycle = torch.arange(y.numel(), device=y.device).reshape(y.shape) * 5 % 13
    return (cycle * 0.25 - 1.125).to(y.dtype) if y.ndim else torch.ones_like(y)


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype.is_float and not (x.weak or x.dtype.is_float8)


def with_gradients(function: Function, constant: Collection[str] = ()) -> Function:
    """A function of the same arguments, for the results and the gradients of a weighted sum of them."""

    code = innermost(function.function).__code__

    @functools.wraps(function.function)
    def both(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.flatten((args, kwargs))
        named = function.signature.leaves(structure)
        variables = {
            leaf.name: x for leaf, x in zip(named, leaves) if _is_float(x) and leaf.name not in constant
        }

        def loss(variables: dict[str, Tensor]) -> tuple[Any, Any]:
            args, kwargs = pytree.unflatten(
                structure, [variables.get(n.name, x) for n, x in zip(named, leaves)]
            )
            with at(None):
                results = function.function(*args, **kwargs)
            floats = filter(_is_float, pytree.tree_leaves(results))
            return sum((lang.sum(y * Tensor(_weights(y.node))) for y in floats), lang.zeros(())), results

        if not variables:
            return {"value": function.function(*args, **kwargs)}
        with at(Location(code.co_filename, code.co_firstlineno)):
            gradients, results = lang.grad(loss, has_aux=True)(variables)
        return {"value": results, "gradient": gradients}

    other = type(function)(both, function.options)
    other.signature = function.signature
    return other


def check_gradients(graph: Graph, inputs: Sequence[Any], known: Sizes) -> None:
    """Raises `NumericsError` at the first operation whose derivative is not what differences give."""
    for node in graph.nodes:
        if node.op != "gradient" or any(control.is_runtime(*arg.shape) for arg in node.args):
            continue
        count = node["outputs"]
        probe = _Probe(graph, inputs, known)
        found = probe.mismatch(node.args[:count], node.args[count : 2 * count], node.args[2 * count :])
        if found is None:
            continue
        (variable, _, _), culprit, suspects = found, node, list(node.args[:count])
        reached = control.between([variable], suspects)
        while suspects:  # follows wrong derivatives back to the operation whose arguments all have right ones
            suspect = suspects.pop()
            if suspect not in reached or not suspect.dtype.is_float or control.is_runtime(*suspect.shape):
                continue
            try:
                wrong = probe.mismatch([suspect], [_weights(suspect)], [variable])
            except TraceError:  # it has no gradient but the one that a custom_vjp gives it
                continue
            if wrong:
                found, culprit = wrong, suspect
                suspects = list((suspect.args[0] if suspect.op == "pick" else suspect).args)
        name = variable.args[0].params.get("name", "its variable")
        raise NumericsError(
            f"the gradient of {culprit.args[0].op if culprit.op == 'pick' else culprit.op} is wrong",
            f"along a random direction in {name}, it gives the slope {found[1]:.7g}",
            f"finite differences in float64 give {found[2]:.7g}",
            at=culprit.location,
        )


def _unrounded(node: Node, args: Sequence[np.ndarray], value: np.ndarray) -> np.ndarray:
    """Differentiation passes over a rounding, which would also put back the ties that the jitter undid."""
    return args[0] if node.op == "astype" and node.dtype.is_float and node.args[0].dtype.is_float else value


class _Frozen:
    """Replays the first evaluation's steps and stopped values, as differentiation sees them."""

    def __init__(self) -> None:
        self.first: dict[tuple[Node, int], np.ndarray] = {}
        self.visits: Counter[Node] = Counter()

    def __call__(self, node: Node, args: Sequence[np.ndarray], value: np.ndarray) -> np.ndarray:
        # Steps that are much finer than the difference taken would look like a slope.
        truncates = node.op in ("astype", "bitcast") and node.dtype.kind == "int"
        if not (truncates or node.op in ("floor", "ceil", "round") or "frozen" in node.params):
            return _unrounded(node, args, value)
        self.visits[node] += 1
        kept = self.first.setdefault((node, self.visits[node]), value)
        return value if kept.shape != value.shape else kept


def _tagged(old: Node, node: Node) -> Node:
    """Marks stopped values in a way that outlasts `expand_gradients`."""
    if node.op == "stop_gradient":
        return control.stop_gradient(replace(control.barrier(node.args[0]), params={"frozen": True}))
    return control.map_subgraphs(node, lambda graph: graph.rewrite(_tagged))


@dataclass(frozen=True)
class _Probe:
    graph: Graph
    inputs: Sequence[Any]
    known: Sizes

    def mismatch(
        self, outputs: Sequence[Node], cotangents: Sequence[Node], variables: Sequence[Node]
    ) -> tuple[Node, float, float] | None:
        """A variable, with the slope that its gradient gives and the true one, if there is a wrong one."""
        gradients = control.gradient(outputs, cotangents, variables)
        shifts = {x: prims.parameter("shift", x.shape, x.dtype) for x in variables}

        def shifted(old: Node, node: Node) -> Node:
            return control.mark(op("add", node.args[0], shifts[old])) if old in shifts else _tagged(old, node)

        whole = Graph(self.graph.inputs, (*outputs, *cotangents, *gradients, *variables), self.graph.effects)
        whole = replace(whole.rewrite(shifted), inputs=(*whole.inputs, *shifts.values()))
        count = len(outputs)
        points, backward, forward = (
            expand_gradients(replace(whole, outputs=whole.outputs[part]), Hints(self.known))
            for part in (slice(-len(variables), None), slice(count, -len(variables)), slice(count))
        )
        frozen, random = _Frozen(), np.random.default_rng(0)

        def run(graph: Graph, moves: Sequence[np.ndarray]) -> list[np.ndarray]:
            frozen.visits.clear()
            observe = frozen if graph is forward else _unrounded
            return Evaluator(self.known, checks=False, observe=observe)(graph, [*self.inputs, *moves])

        zeros = [np.zeros([sizes.evaluate(n, self.known) for n in x.shape]) for x in variables]
        with np.errstate(all="ignore"):
            scales = [np.where((x == 0) | ~np.isfinite(x), 1, np.abs(x)) for x in run(points, zeros)]
            base = [_JITTER * scale * random.uniform(-1, 1, scale.shape) for scale in scales]
            values, centre = run(backward, base), run(forward, base)
            weights = values[:count]
            mass = sum(np.abs(w * y).sum() for w, y in zip(weights, centre))

            def slope(n: int, direction: np.ndarray, step: float) -> float:
                moved = run(forward, [x + step * direction if i == n else x for i, x in enumerate(base)])
                return float(sum((w * (y - y0)).sum() for w, y, y0 in zip(weights, moved, centre)) / step)

            for n, (variable, gradient, scale) in enumerate(zip(variables, values[count:], scales)):
                direction = scale * random.standard_normal(scale.shape)
                claimed = float((gradient * direction).sum())
                slack = 1e-4 * np.sqrt(np.square(gradient * direction).sum())
                slopes: list[float] = []
                for step in _STEPS:
                    slopes += [slope(n, direction, step), slope(n, direction, -step)]
                    # Slopes that differ among themselves mean a kink, or rounding, and prove nothing.
                    doubt = 4 * np.ptp(slopes) + 2.0**-44 * max(mass, 1) / step
                    # Nor do those of a function that swings to and fro within one step.
                    swings = np.ptp(slopes) > max(abs(np.mean(slopes)) / 4, 2.0**-18 * mass / step)
                    if swings or not abs(claimed - np.mean(slopes)) > slack + doubt:
                        break
                else:
                    return variable, claimed, float(np.mean(slopes[:2]))
        return None
