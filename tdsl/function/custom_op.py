"""Presents a jitted function to `torch.compile` as one custom operator, and its backward as another.

Dynamo reads `call`, which only takes pytrees apart and puts them together. The functions marked constant
run for real while it does, and the operator finds their work again by its name.
"""

from __future__ import annotations

import hashlib
import itertools
import operator
import types
from typing import Any

import torch

from tdsl.function import arrays
from tdsl.function.autograd import Differentiable, Run
from tdsl.function.jit import EAGER, Function, by_serial
from tdsl.function.tracing import Traced
from tdsl.ir import control, sizes
from tdsl.ir.dtypes import DType, Spec
from tdsl.ir.graph import Graph
from tdsl.lang import pytree
from tdsl.lang.dims import Dim, dim
from tdsl.lang.operands import to_dtype
from tdsl.lang.specs import Leaf
from tdsl.lang.tensor import Tensor


class _Entry:
    """One trace of a function, as the operator needs it."""

    def __init__(self, function: Function, traced: Traced) -> None:
        self.function, self.traced = function, traced
        self.captured = [
            x if isinstance(x, torch.Tensor) else arrays.to_torch(x) for x, _, _ in traced.captures
        ]
        self.bound: dict[Any, Run] = {}
        #: Whether a call reads a check or a number on the host, which a replayed CUDA graph would not do.
        self.reads = any(node["by_value"] for node in traced.graph.inputs) or (
            function.options.checks and control.contains(traced.graph, "require")
        )
        tensors, lengths = itertools.count(), itertools.count(-len(self.size_results(False)))
        #: For each leaf of the result, a position among the operator's outputs or a constant.
        self.results = [
            ("tensor", next(tensors))
            if x is Tensor
            else ("size", next(lengths))
            if isinstance(x, Dim)
            else ("constant", x)
            for x in traced.results
        ]

    def differentiable(self, wanted: list[int]) -> Differentiable:
        return self.function.differentiable(self.traced, tuple(wanted))

    def graph(self, wanted: list[int], backward: bool) -> Graph:
        return self.differentiable(wanted).graphs[backward] if wanted else self.traced.graph

    def shapes(self, tensors: list[torch.Tensor], ints: list[int]) -> list[Any]:
        """What the specs are matched with."""
        found = {i: tuple(x.shape) for i, x in zip(self.traced.positions, tensors)}
        sized = [i for i, kind in enumerate(self.traced.kinds) if kind.role == "size"]
        found.update({i: (value,) for i, value in zip(sized, ints)})
        return [found.get(i) for i in range(len(self.traced.kinds))]

    def size_results(self, backward: bool) -> list[sizes.Shape]:
        """A size that the function returns travels as the length of an empty tensor, after the others."""
        return [(x.size, 0) for x in self.traced.results if isinstance(x, Dim) and not backward]


#: By name, as attributes: Dynamo would keep a stale copy of a dict.
_entries: Any = types.ModuleType("entries")


def call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = (*_positional(function.serial, len(args)).split(), *kwargs)
    kwargs = {**kwargs, **{name: x for name, x in function.signature.defaults.items() if name not in given}}
    values: list[Any] = []
    structure = _flatten((args, kwargs), values)
    tensors, ints = [], []
    described: list[Any] = []
    for x, spec in zip(values, _specs(function.serial, structure).split()):
        if isinstance(x, torch.Tensor):
            shape = tuple([operator.index(size) for size in x.shape]) if spec != "spec" else (1,) * x.ndim
            described.append(("tensor", x.dtype, shape))
            tensors.append(x)
        elif spec == "size":
            described.append(("size",))
            ints.append(x)
        elif isinstance(x, DType):
            described.append(("dtype", x.name))
        elif spec == "spec" or (isinstance(x, float) and spec != "constant"):
            described.append(("value", 0.0 if isinstance(x, float) else False))
            tensors.append(torch.ones((), dtype=torch.float64 if isinstance(x, float) else torch.int64) * x)
        elif isinstance(x, torch.nn.Module):
            described.append(("object", _keep(x)))
        else:
            described.append(("value", operator.index(x) if type(x) is int else x))
    name = _register(function.serial, structure, tuple(described), any([x.is_cuda for x in tensors]))  # noqa: C419
    entry = getattr(_entries, name)
    tensors += entry.captured
    wanted = [i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
    outputs = _operator_for(entry, tensors)(name, tensors, ints, wanted, False)
    leaves = [
        x if how == "constant" else outputs[x] if how == "tensor" else outputs[x].shape[0]
        for how, x in entry.results
    ]
    return pytree.unflatten(entry.traced.structure, leaves)


def _flatten(tree: Any, leaves: list[Any]) -> Any:
    """Like `pytree.flatten`, but in plain tuples, which Dynamo can hand to a constant function."""
    parts = None if isinstance(tree, (torch.Tensor, int, float, str)) else pytree.split(tree)
    if parts is None:
        leaves.append(tree)
        return None
    return parts[0], parts[1], tuple([_flatten(child, leaves) for child in parts[2]])


def _structure(plain: Any) -> pytree.Structure:
    return plain and pytree.Branch(plain[0], plain[1], tuple(map(_structure, plain[2])))


@torch.compiler.assume_constant_result
def _positional(serial: str, count: int) -> str:
    """The defaults that `count` arguments replace. This reads the annotations out of Dynamo's sight."""
    signature = by_serial[serial].signature
    return " ".join(name for name in signature.defaults if name in signature.positional[:count])


@torch.compiler.assume_constant_result
def _specs(serial: str, plain: Any) -> str:
    """A word for each leaf."""
    leaves = by_serial[serial].signature.leaves(_structure(plain))
    words = {Dim: "size", type(None): "none"}
    return " ".join("constant" if x.constant else words.get(type(x.spec), "spec") for x in leaves)


@torch.compiler.assume_constant_result
def _keep(value: Any) -> str:
    """A name for an object, such as a method's `self`."""
    setattr(_entries, f"object{id(value)}", value)
    return f"object{id(value)}"


def call_operation(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`call`, for one of the language's operations."""
    return call(getattr(_entries, _jitted(operation)), args, kwargs)


@torch.compiler.assume_constant_result
def _jitted(operation: Any) -> str:
    name = f"operation{id(operation)}"
    if not hasattr(_entries, name):
        setattr(_entries, name, Function(operation, EAGER))
    return name


def _stand_in(leaf: Leaf, role: str, *details: Any) -> Any:
    """An argument that gives the same trace as the real one, without looking at sizes that may vary."""
    if role == "size":
        return leaf.spec
    if role != "tensor":
        return (
            to_dtype(*details)
            if role == "dtype"
            else getattr(_entries, *details)
            if role == "object"
            else details[0]
        )
    dtype, shape = details
    if isinstance(leaf.spec, Spec):
        row = leaf.spec.sizes
        if row and row[0] is ...:
            row = (*(dim(f"_batch{k}") for k in range(len(shape) - len(row) + 1)), *row[1:])
        shape = row if len(row) == len(shape) else shape
    return Spec(to_dtype(dtype), shape)


@torch.compiler.assume_constant_result
def _register(serial: str, plain: Any, described: tuple[Any, ...], on_gpu: bool) -> str:
    function, structure = by_serial[serial], _structure(plain)
    values = [_stand_in(leaf, *one) for leaf, one in zip(function.signature.leaves(structure), described)]
    traced = function.match(values, structure, on_gpu).traced
    # torch keeps compiled graphs on disk, so the name must say what the operator does.
    name = f"function{serial}_{hashlib.sha256(str(traced.graph).encode()).hexdigest()[:16]}"
    while hasattr(_entries, name) and getattr(_entries, name).traced is not traced:
        name += "_"
    if not hasattr(_entries, name):
        setattr(_entries, name, _Entry(function, traced))
        if function.donations(traced):
            function.warn_of_copies("under torch.compile it changes no argument")
    return name


def _device(entry: _Entry, tensors: list[torch.Tensor]) -> torch.device:
    """Of the captured tensors, those that were arrays or lists go anywhere."""
    count = len(entry.traced.positions)
    placed = [isinstance(capture.value, torch.Tensor) for capture in entry.traced.captures]
    pairs = zip(entry.traced.graph.inputs, tensors, [True] * count + placed)
    return arrays.common_device([(node["name"], x) for node, x, counts in pairs if counts])


def _operator_for(entry: _Entry, tensors: list[torch.Tensor]) -> Any:
    """A tag belongs to an operator, so the calls that no CUDA graph may hold have one of their own."""
    on_gpu = [arrays.on_gpu(x.device) for x in tensors]
    uncapturable = any(on_gpu) and (entry.reads or not all(on_gpu))
    return torch.ops.tdsl.call_and_wait if uncapturable else torch.ops.tdsl.call


def _run(
    name: str, tensors: list[torch.Tensor], ints: list[int], wanted: list[int], backward: bool
) -> list[torch.Tensor]:
    entry = getattr(_entries, name)
    graph, device, shapes = (
        entry.graph(wanted, backward),
        _device(entry, tensors),
        entry.shapes(tensors, ints),
    )
    key = (*shapes, tuple(wanted), backward, device)
    if key not in entry.bound:
        known = entry.traced.sizes(shapes)
        program = (
            entry.differentiable(wanted).programs[backward]
            if wanted
            else entry.function.program(entry.traced, donating=False)
        )
        run = program.bind(known, device)
        empty = [(sizes.evaluate(length, known), 0) for length, _ in entry.size_results(backward)]
        entry.bound[key] = lambda *inputs: [*run(*inputs), *map(torch.empty, empty)]
    inputs = (
        x.item() if node["by_value"] else arrays.dense(x, device) for node, x in zip(graph.inputs, tensors)
    )
    return list(entry.bound[key](*inputs))


def _fake(
    name: str, tensors: list[torch.Tensor], ints: list[int], wanted: list[int], backward: bool
) -> list[torch.Tensor]:
    entry = getattr(_entries, name)
    pattern, shapes = entry.traced.pattern, entry.shapes(tensors, ints)
    values = pattern.solve(shapes)
    if not pattern.fits(shapes, values):
        pattern.match([shape and tuple(map(int, shape)) for shape in shapes])
    known = {entry.traced.symbols[name]: value for name, value in values.items()}

    def empty(shape: sizes.Shape, **options: Any) -> torch.Tensor:
        return torch.empty(sizes.evaluator(shape, list(known))(*known.values()), **options)

    device = _device(entry, tensors)
    outputs = [
        empty(node.shape, dtype=node.dtype.torch, device=device)
        for node in entry.graph(wanted, backward).outputs
    ]
    return outputs + [empty(shape) for shape in entry.size_results(backward)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.name, tensors, ctx.ints, ctx.wanted, _ = inputs
    function = getattr(_entries, ctx.name).differentiable(ctx.wanted)
    ctx.save_for_backward(*tensors, *output[len(function.graph.outputs) : len(function.graphs[0].outputs)])
    ctx.mark_non_differentiable(*(x for i, x in enumerate(output) if i not in function.flowing))


def _backward(ctx: Any, given: list[torch.Tensor]) -> tuple[Any, ...]:
    function = getattr(_entries, ctx.name).differentiable(ctx.wanted)
    tensors = [*ctx.saved_tensors, *(given[i] for i in function.flowing)]
    call = _operator_for(getattr(_entries, ctx.name), tensors)
    found = dict(zip(ctx.wanted, call(ctx.name, tensors, ctx.ints, ctx.wanted, True)))
    gradients = [
        found[i].to(tensors[i].device) if i in found else None for i in range(len(function.graph.inputs))
    ]
    return None, gradients, None if ctx.ints else [], None, None


for _name, _tags in (("call", ()), ("call_and_wait", (torch.Tag.cudagraph_unsafe,))):
    _operator = torch.library.custom_op(f"tdsl::{_name}", _run, mutates_args=(), tags=_tags)
    _operator.register_fake(_fake)
    _operator.register_autograd(_backward, setup_context=_save)
