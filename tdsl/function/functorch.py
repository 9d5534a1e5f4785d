"""Joins `torch.func` and forward mode. Each of torch's transforms becomes ours, of the whole graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

from tdsl.function import arrays, modes
from tdsl.ir import Graph, Node, Sizes, Sym, at, control, prims, sizes, transforms
from tdsl.ir.errors import TraceError
from tdsl.ir.formulas import other_axes

if TYPE_CHECKING:
    from tdsl.compiler import Program
    from tdsl.runtime.launcher import Executable

#: Makes the program of a graph; the text tells it from the function's other programs.
Compile = Callable[[Graph, str], "Program"]
_MOST_BOUND = 4096


def outside() -> contextlib.AbstractContextManager[Any]:
    """Turns this thread's transforms off."""
    stack = _functorch.get_interpreter_stack() or ()
    if any(level.key() == _functorch.TransformType.Functionalize for level in stack):
        raise modes.unsupported_tracer()
    return temporarily_clear_interpreter_stack()


def is_transformed(value: Any) -> bool:
    """Whether this is a tensor with lanes, a tangent or a gradient that only its transform can see."""
    return isinstance(value, torch.Tensor) and (
        _functorch.is_functorch_wrapped_tensor(value)
        or (forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None)
    )


@dataclass(eq=False)
class Transformable:
    """A graph, and those that the transforms have made of it."""

    graph: Graph
    compile: Compile
    suffix: str = ""
    _derived: dict[Hashable, Transformable] = field(default_factory=dict)
    _bound: dict[Hashable, Executable] = field(default_factory=dict)

    @cached_property
    def _program(self) -> Program:
        return self.compile(self.graph, self.suffix)

    @cached_property
    def lanes(self) -> Sym:
        """The length of the axis that `mapped` adds."""
        return sizes.symbol(f"torch{self.suffix}_lanes")

    def bind(self, known: Sizes, device: torch.device) -> Executable:
        if (run := self._bound.get(key := (*known.items(), device))) is None:
            if len(self._bound) >= _MOST_BOUND:
                self._bound.clear()
            run = self._bound[key] = self._program.bind(known, device)
        return run

    def derived(self, transform: Callable[..., Graph], *how: Hashable) -> Transformable:
        if (key := (transform, *how)) not in self._derived:
            with at(next((y.location for y in self.graph.outputs), None)):
                graph = replace(transform(self.graph, *how), conditions=self.graph.conditions)
            self._derived.setdefault(
                key, Transformable(graph, self.compile, self.suffix + transform.__name__)
            )
        return self._derived[key]


def _vjp(graph: Graph, wanted: Sequence[int], seeded: Sequence[int]) -> Graph:
    """From the inputs and the cotangents of the outputs at `seeded`, those of the `wanted` inputs."""
    marks = [control.mark(graph.inputs[n]) for n in wanted]
    results, effects = _with(graph, wanted)(marks)
    outputs = [results[n] for n in seeded]
    cotangents = [prims.parameter("cotangent", y.shape, y.dtype) for y in outputs]
    gradients = control.gradient(outputs, cotangents, marks)
    return Graph((*graph.inputs, *cotangents), tuple(gradients), tuple(effects))


def _with(graph: Graph, places: Sequence[int]) -> transforms.Tracing:
    """The graph as a function of its inputs at `places`."""

    def body(own: list[Node]) -> control.Fragment:
        given = dict(zip(places, own))
        return control.inline(graph, [given.get(n, x) for n, x in enumerate(graph.inputs)])

    return body


def _jvp(graph: Graph, varied: Sequence[int]) -> Graph:
    """From the inputs and the tangents of those at `varied`, the tangents of the outputs that are floats."""
    primals, count = [graph.inputs[n] for n in varied], len(graph.outputs)
    tangents = [prims.parameter("tangent", x.shape, x.dtype) for x in primals]
    node = transforms.jvp(_with(graph, varied), primals, tangents)
    found = (control.pick(node, count + n) for n, y in enumerate(graph.outputs) if y.dtype.is_float)
    return Graph((*graph.inputs, *tangents), tuple(found), tuple(control.effects_of(node)))


def _vmap(graph: Graph, axes: Sequence[int | None], length: Sym) -> Graph:
    """From inputs that have the lanes at `axes`, outputs that have them first."""
    inputs, xs = list(graph.inputs), {}
    for n, axis in enumerate(axes):
        if axis is not None:
            x = inputs[n] = replace(
                inputs[n], shape=(*inputs[n].shape[:axis], length, *inputs[n].shape[axis:])
            )
            xs[n] = prims.permute(x, [axis, *other_axes(x.ndim, [axis])])
    node = transforms.vmap(_with(graph, [*xs]), [*xs.values()], length)
    outputs = (control.pick(node, n) for n in range(len(graph.outputs)))
    return Graph(tuple(inputs), tuple(outputs), tuple(control.effects_of(node)))


@dataclass(frozen=True)
class Sized:
    """A graph with the sizes and the device of one call. Calling it is seen by all of torch's transforms."""

    function: Transformable
    sizes: Sizes
    device: torch.device

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return tuple(TdslTransformed.apply(self, *inputs))

    def derived(self, transform: Callable[..., Graph], *how: Hashable) -> Sized:
        return replace(self, function=self.function.derived(transform, *how))

    def gradients(self, inputs: Sequence[Any], wanted: Sequence[int], given: Sequence[Any]) -> list[Any]:
        """One for each input, from a cotangent or None for each output. This runs the forward again."""
        outputs = self.function.graph.outputs
        seeded = tuple(n for n, g in enumerate(given) if g is not None and outputs[n].dtype.is_float)
        found = self.derived(_vjp, tuple(wanted), seeded)(*inputs, *(given[n] for n in seeded))
        placed = {n: g.to(inputs[n].device) for n, g in zip(wanted, found)}
        return [*map(placed.get, range(len(inputs)))]


class TdslTransformed(torch.autograd.Function):
    @staticmethod
    def forward(call: Sized, *inputs: Any) -> tuple[torch.Tensor, ...]:
        if modes.dispatching() and not modes.only_observed():
            raise TraceError._here(
                "torch cannot trace a transform of a jitted function",
                "Write the transform with tdsl.grad, tdsl.vmap or tdsl.jvp, inside the jitted function.",
            )
        with modes.suspended():
            pairs = zip(call.function.graph.inputs, inputs)
            dense = [x if node.by_value else arrays.dense(x, call.device) for node, x in pairs]
            return tuple(call.function.bind(call.sizes, call.device)(*dense))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.call, *rest = inputs
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in rest]
        tensors = [x if isinstance(x, torch.Tensor) else None for x in rest]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y in output if not y.is_floating_point()))

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        wanted = [n for n, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        return None, *ctx.call.gradients(_inputs(ctx), wanted, given)

    @staticmethod
    def jvp(ctx: Any, _: None, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        graph = ctx.call.function.graph
        varied = tuple(n for n, t in enumerate(given) if t is not None and graph.inputs[n].dtype.is_float)
        found = iter(ctx.call.derived(_jvp, varied)(*_inputs(ctx), *(given[n] for n in varied)))
        return tuple(next(found) if y.dtype.is_float else None for y in graph.outputs)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], call: Sized, *inputs: Any) -> tuple[Any, int]:
        lanes = call.function.lanes
        longer = replace(call, sizes={**call.sizes, lanes: info.batch_size})
        return longer.derived(_vmap, in_dims[1:], lanes)(*inputs), 0


def _inputs(ctx: Any) -> list[Any]:
    return [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others)]
