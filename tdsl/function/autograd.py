"""Joins torch's autograd: a forward program that also returns what is worth saving, and a backward one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from tdsl.function import arrays, modes
from tdsl.function.functorch import Compile, Sized, Transformable, is_transformed
from tdsl.function.orders import Orders, permuted, restored
from tdsl.ir import Graph, Hints, Node, Sizes, control, prims
from tdsl.ir.errors import DTypeError, TraceError
from tdsl.ir.hints import GPU, ByHints, Rates
from tdsl.passes.gradients import refusals
from tdsl.passes.partition import partition

if TYPE_CHECKING:
    from tdsl.compiler import Program
    from tdsl.runtime.launcher import Executable


@dataclass(eq=False)
class Differentiable:
    """A graph whose inputs at `wanted` require grad."""

    graph: Graph
    wanted: tuple[int, ...]
    compile: Compile
    disable: frozenset[str]
    #: Where the graph takes its inputs in these `orders`, the same function for contiguous ones.
    plain: Differentiable | None = None
    orders: Orders = ()
    rates: Rates = GPU
    _programs: ByHints[tuple[Program, Program]] = field(default_factory=ByHints)

    @cached_property
    def flowing(self) -> list[int]:
        """The outputs that have a cotangent."""
        reached = control.between([self.graph.inputs[i] for i in self.wanted], self.graph.outputs)
        return [i for i, node in enumerate(self.graph.outputs) if node in reached and node.dtype.is_float]

    @cached_property
    def _refusals(self) -> dict[int, TraceError]:
        """For the outputs that cannot pass a cotangent on, the error to raise once one comes."""
        doubtful = any(
            node.op == "call_torch" or control.is_conditional(node) for node in _all_nodes(self.graph)
        )
        return refusals(self.graph, self.wanted, self.flowing) if doubtful else {}

    def check(self, cotangents: Sequence[torch.Tensor]) -> None:
        """Takes one for each of `flowing`. torch gives zeros for the outputs that a loss does not use."""
        for output, g in zip(self.flowing, cotangents) if self._refusals else ():
            if output in self._refusals and (g.requires_grad or arrays.is_stand_in(g) or g.any()):
                raise self._refusals[output].with_traceback(None)

    @cached_property
    def transformable(self) -> Transformable:
        return Transformable(self.graph, self.compile)

    @cached_property
    def _joint(self) -> Graph:
        graph = self.graph
        cotangents = [
            prims.parameter("cotangent", y.shape, y.dtype)
            for y in map(graph.outputs.__getitem__, self.flowing)
        ]
        seeds = {i: g for i, g in zip(self.flowing, cotangents) if i not in self._refusals}
        outputs, variables = [graph.outputs[i] for i in seeds], [graph.inputs[i] for i in self.wanted]
        gradients = control.gradient(outputs, [*seeds.values()], variables)
        return replace(graph, inputs=(*graph.inputs, *cotangents), outputs=(*graph.outputs, *gradients))

    def programs(self, sizes: Sizes) -> tuple[Program, Program]:
        """The forward and the backward. What passes between them may depend on the sizes."""
        return self._programs.get(sizes, self._parted, self.rates)

    def _parted(self, hints: Hints) -> tuple[Program, Program]:
        from tdsl.passes import pipeline  # which `import tdsl` need not wait for

        joint = pipeline.optimise(self._joint, hints, self.disable, last="expand_gradients")
        forward, backward = partition(joint, len(self.graph.inputs), len(self.graph.outputs), hints)
        return self.compile(forward, ""), self.compile(backward, "_backward")

    @cached_property
    def derivative(self) -> Differentiable:
        """(inputs, cotangents) -> gradients, itself differentiable, for `create_graph=True`."""
        joint, count = self._joint, len(self.graph.inputs)
        graph = replace(joint, outputs=joint.outputs[len(self.graph.outputs) :])
        wanted = (*self.wanted, *range(count, len(graph.inputs)))
        return Differentiable(graph, wanted, self.compile, self.disable, rates=self.rates)

    def bind(self, sizes: Sizes, device: torch.device) -> Executable:
        """Like `Program.bind`, but the results have a `grad_fn`."""
        bound = _Bound(self, sizes, device, self.programs(sizes)[0].bind(sizes, device))
        return lambda *inputs: TdslFunction.apply(bound, *inputs)

    def bind_backward(self, sizes: Sizes, device: torch.device) -> Executable:
        from tdsl.autotune.tuner import is_recording

        if self.plain and is_recording():  # so that a warmed cache serves every layout
            self.plain.bind_backward(sizes, device)
        return self.programs(sizes)[1].bind(sizes, device)

    def bind_derivative(self, sizes: Sizes, device: torch.device) -> Executable:
        """All layouts share one, since it is bound too late for a frozen call to change its mind."""
        if self.plain is None:
            return self.derivative.bind(sizes, device)
        run, order_of = self.plain.bind_derivative(sizes, device), dict(self.orders)
        return lambda *inputs: tuple(
            permuted(x, order_of.get(n, ())) for n, x in zip(self.wanted, run(*restored(inputs, self.orders)))
        )


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in control.subgraphs(node):
            yield from _all_nodes(inner)


@dataclass(eq=False)
class _Bound:
    function: Differentiable
    sizes: Sizes
    device: torch.device
    forward: Executable
    #: The dtype and shape of each tensor that a call saves, as the backward's kernels read it.
    saves: list[tuple[torch.dtype, torch.Size] | None] | None = None
    _backward: Executable | None = None
    _differentiable_backward: Executable | None = None

    # Not cached properties, which in Python 3.11 would hold one lock for all instances through a search.
    def backward(self) -> Executable:
        self._backward = self._backward or self.function.bind_backward(self.sizes, self.device)
        return self._backward

    def differentiable_backward(self) -> Executable:
        if self._differentiable_backward is None:
            self._differentiable_backward = self.function.bind_derivative(self.sizes, self.device)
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
                raise TraceError._here(
                    "torch is tracing the backward of a jitted call that it did not see",
                    "Make the call under the same mode.",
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
        raise DTypeError._here(
            "a tensor saved for the backward has another dtype or shape than in the forward",
            "Convert a module only between steps, and let an unpack hook restore what was packed.",
        )
    if torch._C._are_functorch_transforms_active() and any(
        map(is_transformed, given)
    ):  # such as a vmap of torch.autograd.grad
        inputs = [ctx.numbers.get(i, x) for i, x in enumerate(saved[:count])]
        call = Sized(function.transformable, bound.sizes, bound.device)
        return None, *call.gradients(inputs, function.wanted, given)
    # Hooks on saved tensors may have moved or freed them, and cotangents come in any form.
    kept = [
        ctx.numbers[i] if x is None else arrays.dense(x, bound.device, "a tensor saved for the backward")
        for i, x in enumerate(saved)
    ]
    cotangents = [
        arrays.dense(x if x.layout is torch.strided else x.to_dense(), bound.device, "a gradient")
        for x in (given[i] for i in function.flowing)
    ]
    function.check(cotangents)
    if torch.is_grad_enabled():
        gradients = bound.differentiable_backward()(*kept[:count], *cotangents)
    else:
        gradients = bound.backward()(*kept, *cotangents)
    found = dict(zip(function.wanted, gradients))
    return (None, *(found.get(i) for i in range(count)))
