"""Joins torch's autograd: a forward program that also returns what is worth saving, and a backward one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from tdsl.function import arrays, modes
from tdsl.ir import control, dtypes
from tdsl.ir import primitives as prims
from tdsl.ir.errors import DTypeError, TraceError
from tdsl.ir.graph import Graph, Node, ancestors
from tdsl.ir.location import at, here
from tdsl.ir.sizes import Sym
from tdsl.passes.attention import recognise_attention
from tdsl.passes.gradients import expand_gradients
from tdsl.passes.pipeline import warn_skipped

if TYPE_CHECKING:
    from tdsl.compiler import Program

#: Makes the program of a graph; the text tells it from the function's other programs.
Compile = Callable[[Graph, str], "Program"]
Run = Callable[..., Sequence[torch.Tensor]]


def _is_costly(node: Node) -> bool:
    """Views and elementwise work cost less to do again than to store and load."""
    costly = node.op in ("contract", "reduce", "cumulate", "scatter", "pick", "attend", "attend_statistic")
    return costly and not prims.is_transient(node) and not control.is_runtime(*node.shape)


def _worth_saving(graph: Graph) -> set[Node]:
    """The costly values, but for selections among values that the backward may round otherwise.

    It may sum attention's scores in another order, or fuse other products with their sums. A saved maximum
    would then equal none of its elements, and its gradient would be lost.
    """
    worth: set[Node] = set()
    products: set[Node] = set()
    unsteady: set[Node] = set()
    for node in graph.nodes:
        follows = not unsteady.isdisjoint(node.args)
        selects = node.params.get("kind") in ("max", "min") or node.params.get("mode") == "set"
        if _is_costly(node) and not (selects and follows):
            worth.add(node)
        elif not node.dtype.is_float:
            continue
        elif follows or prims.is_transient(node) or (node.op == "add" and products & {*node.args}):
            unsteady.add(node)
        elif node.op in ("mul", "mul_zero") or products & {*node.args}:
            products.add(node)
    return worth


def _split(joint: Graph, inputs: int, outputs: int) -> tuple[Graph, Graph]:
    """From (inputs, cotangents) -> (outputs, gradients), the two graphs that `Differentiable` describes."""
    primals, cotangents = joint.inputs[:inputs], joint.inputs[inputs:]
    results, gradients = joint.outputs[:outputs], joint.outputs[outputs:]
    late = set(cotangents)
    for node in joint.nodes:
        if not late.isdisjoint(node.args):
            late.add(node)
    early_effects = tuple(node for node in joint.effects if node not in late)
    late_effects = tuple(node for node in joint.effects if node in late or node.op == "bind_size")
    computed, worth = set(ancestors(results)), _worth_saving(joint)
    saved: list[Node] = []

    def is_saved(node: Node) -> bool:
        # A loop's history and attention's statistics are by-products that only the gradient asks for.
        source = node.args[-1] if node.op in ("pick", "attend_statistic") else node
        keep = node in worth and source in computed
        saved.extend([node] * keep)
        return keep

    ancestors((*gradients, *late_effects), stop=is_saved)
    saved = list(dict.fromkeys(saved))
    stored, loaded, restored = [], [], []
    for node in saved:  # in float32 if they are 16-bit, since saving is not a place that rounds
        with at(node.location):
            stored.append(prims.convert(node, dtypes.widened(node.dtype)))
            loaded.append(prims.parameter("saved", node.shape, stored[-1].dtype))
            restored.append(prims.convert(loaded[-1], node.dtype))
    rest = Graph((*primals, *saved, *cotangents), gradients, late_effects)
    found, effects = control.inline(rest, (*primals, *restored, *cotangents))
    return (
        Graph(primals, (*results, *stored), early_effects, joint.conditions),
        Graph((*primals, *loaded, *cotangents), tuple(found), tuple(effects), joint.conditions),
    )


@dataclass(eq=False)
class Differentiable:
    """A graph whose inputs at `wanted` require grad."""

    graph: Graph
    wanted: tuple[int, ...]
    compile: Compile
    disable: frozenset[str]

    @cached_property
    def flowing(self) -> list[int]:
        """The outputs that have a cotangent."""
        reached = control.between([self.graph.inputs[i] for i in self.wanted], self.graph.outputs)
        return [i for i, node in enumerate(self.graph.outputs) if node in reached and node.dtype.is_float]

    @cached_property
    def _joint(self) -> Graph:
        graph = self.graph
        outputs = [graph.outputs[i] for i in self.flowing]
        cotangents = [prims.parameter("cotangent", node.shape, node.dtype) for node in outputs]
        gradients = control.gradient(outputs, cotangents, [graph.inputs[i] for i in self.wanted])
        return replace(graph, inputs=(*graph.inputs, *cotangents), outputs=(*graph.outputs, *gradients))

    @cached_property
    def graphs(self) -> tuple[Graph, Graph]:
        """inputs -> (outputs, saved), and (inputs, saved, cotangents) -> the gradients wanted."""
        joint = self._joint
        if "recognise_attention" not in self.disable:  # or the backward would save the scores
            try:
                joint = recognise_attention(joint)
            except Exception as error:
                warn_skipped("recognise_attention", error)
        return _split(expand_gradients(joint), len(self.graph.inputs), len(self.graph.outputs))

    @cached_property
    def programs(self) -> tuple[Program, Program]:
        return self.compile(self.graphs[0], ""), self.compile(self.graphs[1], "_backward")

    @cached_property
    def derivative(self) -> Differentiable:
        """(inputs, cotangents) -> gradients, itself differentiable, for `create_graph=True`."""
        joint, count = self._joint, len(self.graph.inputs)
        graph = replace(joint, outputs=joint.outputs[len(self.graph.outputs) :])
        return Differentiable(
            graph, (*self.wanted, *range(count, len(graph.inputs))), self.compile, self.disable
        )

    def bind(self, sizes: Mapping[Sym, int], device: torch.device) -> Run:
        """Like `Program.bind`, but the results have a `grad_fn`."""
        bound = _Bound(self, sizes, device, self.programs[0].bind(sizes, device))
        return lambda *inputs: TdslFunction.apply(bound, *inputs)


@dataclass(eq=False)
class _Bound:
    function: Differentiable
    sizes: Mapping[Sym, int]
    device: torch.device
    forward: Run
    #: The dtype and shape of each tensor that a call saves, as the backward's kernels read it.
    saves: list[tuple[torch.dtype, torch.Size] | None] | None = None
    _backward: Run | None = None
    _differentiable_backward: Run | None = None

    # Not cached properties, which in Python 3.11 would hold one lock for all instances through a search.
    def backward(self) -> Run:
        self._backward = self._backward or self.function.programs[1].bind(self.sizes, self.device)
        return self._backward

    def differentiable_backward(self) -> Run:
        if self._differentiable_backward is None:
            self._differentiable_backward = self.function.derivative.bind(self.sizes, self.device)
        return self._differentiable_backward


class TdslFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: _Bound, *inputs: Any) -> tuple[torch.Tensor, ...]:
        results, count = bound.forward(*inputs), len(bound.function.graph.outputs)
        ctx.bound = bound
        ctx.numbers = {i: x for i, x in enumerate(inputs) if not isinstance(x, torch.Tensor)}
        saved = *(None if i in ctx.numbers else x for i, x in enumerate(inputs)), *results[count:]
        if bound.saves is None:
            bound.saves = _types(saved)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*(results[i] for i in range(count) if i not in bound.function.flowing))
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if modes.dispatching():
            if not modes.only_observed():
                raise TraceError(
                    "torch is tracing the backward of a jitted call that it did not see",
                    "Make the call under the same mode.",
                    at=here(),
                )
            saved = ctx.saved_tensors  # a checkpoint computes them again, as the mode must see
            with modes.suspended():
                return _gradients(ctx, saved, given)
        return _gradients(ctx, ctx.saved_tensors, given)


def _types(saved: Sequence[Any]) -> list[tuple[torch.dtype, torch.Size] | None]:
    return [None if x is None else (x.dtype, x.shape) for x in saved]


def _gradients(
    ctx: Any, saved: Sequence[Any], given: Sequence[torch.Tensor]
) -> tuple[torch.Tensor | None, ...]:
    bound: _Bound = ctx.bound
    function, count = bound.function, len(bound.function.graph.inputs)
    if _types(saved) != bound.saves:
        raise DTypeError(
            "a tensor saved for the backward has another dtype or shape than in the forward",
            "Convert a module only between steps, and let an unpack hook restore what was packed.",
            at=here(),
        )
    # Hooks on saved tensors may have moved or freed them, and cotangents come in any form.
    kept = [
        ctx.numbers[i] if x is None else arrays.dense(x, bound.device, "a tensor saved for the backward")
        for i, x in enumerate(saved)
    ]
    cotangents = [
        arrays.dense(x if x.layout is torch.strided else x.to_dense(), bound.device, "a gradient")
        for x in (given[i] for i in function.flowing)
    ]
    if torch.is_grad_enabled():
        gradients = bound.differentiable_backward()(*kept[:count], *cotangents)
    else:
        gradients = bound.backward()(*kept, *cotangents)
    found = dict(zip(function.wanted, gradients))
    return (None, *(found.get(i) for i in range(count)))
