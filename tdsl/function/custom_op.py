"""Presents a jitted function to torch's dispatcher as one custom operator, and its backward as another.

Dynamo reads `call`, which only takes pytrees apart and puts them together. The functions marked constant
run for real while it does, and the operator finds their work again by its name.
"""

from __future__ import annotations

import hashlib
import itertools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from tdsl.function import arrays
from tdsl.function.autograd import Differentiable
from tdsl.function.definition import EAGER, Definition, by_serial
from tdsl.function.tracing import Traced
from tdsl.ir import DType, Graph, Sizes, Spec, control, dtypes, sizes
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.lang import pytree
from tdsl.lang.dims import Dim, dim
from tdsl.lang.operands import to_dtype
from tdsl.lang.specs import Leaf
from tdsl.lang.tensor import Tensor

_MOST_BOUND = 4096


class _Presented:
    """One trace of a function, as the operator needs it; with `of`, the derivative of that."""

    def __init__(
        self, function: Definition, traced: Traced, placed: list[bool], of: Differentiable | None = None
    ) -> None:
        self.function, self.traced, self._of = function, traced, of
        #: For each input, whether it has a device: captured arrays and lists go anywhere.
        self.placed = placed
        self._derivatives: dict[Differentiable, _Presented] = {}
        # torch keeps compiled graphs on disk, so the name must say what the operator does.
        text = f"{traced.graph}{of and of.wanted}"
        self.name = f"function{function.serial}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        while _entries.setdefault(self.name, self) is not self:
            self.name += "_"
        self.bound: dict[Any, Callable[..., Any]] = {}
        #: Whether a call reads a check or a number on the host, which a replayed CUDA graph would not do.
        self.reads = any(node.by_value for node in traced.graph.inputs) or (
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
        return self._of.derivative if self._of else self.function.differentiable(self.traced, tuple(wanted))

    def derivative(self, wanted: list[int]) -> _Presented:
        if (of := self.differentiable(wanted)) not in self._derivatives:
            self._derivatives[of] = _Presented(self.function, self.traced, self.placed, of)
        return self._derivatives[of]

    def graph(self, wanted: list[int], backward: bool) -> Graph:
        """torch fixes an operator's outputs once for all sizes, so what is saved suits the nominal ones."""
        return self.differentiable(wanted).programs({})[backward].graph if wanted else self.traced.graph

    def shapes(self, tensors: list[torch.Tensor], ints: list[int]) -> list[Any]:
        """What the specs are matched with."""
        found = {i: tuple(x.shape) for i, x in zip(self.traced.positions, tensors)}
        sized = [i for i, kind in enumerate(self.traced.kinds) if kind.role == "size"]
        found.update({i: (value,) for i, value in zip(sized, ints)})
        return [found.get(i) for i in range(len(self.traced.kinds))]

    def size_results(self, backward: bool) -> list[sizes.Shape]:
        """A size that the function returns travels as the length of an empty tensor, after the others."""
        return [(x.size, 0) for x in self.traced.results if isinstance(x, Dim) and not (backward or self._of)]


#: By name. Each lives as long as its trace, and for ever once a graph of torch's may name it.
_entries: weakref.WeakValueDictionary[str, _Presented] = weakref.WeakValueDictionary()
_recorded: set[_Presented] = set()
#: The modules among the arguments, and the language's operations, for the constant functions.
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_operations: dict[Any, Definition] = {}


def _entry(name: str) -> _Presented:
    if (entry := _entries.get(name)) is None:
        raise TraceError._here(f"this graph calls {name}, which no jitted function of this process made")
    return entry


@torch.compiler.disable
def _look_up(attribute: str) -> Any:
    kind, _, name = attribute.partition("_of_")
    if kind == "entry":
        return _entry(name)
    if kind == "function":
        return by_serial[name]
    if kind != "captures":
        raise AttributeError(attribute)
    values = _entry(name).traced.guard.read()
    if values is None:
        return None
    return [
        dtypes.to_torch(arrays.readable(x, "a captured array")) if isinstance(x, np.ndarray) else x
        for x in values
    ]


#: Dynamo reads a module's attribute again to guard each call, so it compiles again when a trace is stale.
_live: Any = types.ModuleType("live")
_live.__getattr__ = _look_up


def call(function: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
            _keep(x)
            described.append(("object", id(x)))
        else:
            described.append(("value", operator.index(x) if type(x) in (int, torch.SymInt) else x))
    name = _register(function.serial, structure, tuple(described), any([x.is_cuda for x in tensors]))  # noqa: C419
    entry = getattr(_live, "entry_of_" + name)
    captured = getattr(_live, "captures_of_" + name)
    if captured is None:
        raise TraceError("what the function reads was changed by another thread while it was called")
    tensors += captured
    if not torch.compiler.is_dynamo_compiling():
        tensors = list(map(_lifted, tensors))
    wanted = [i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
    outputs = _operator_for(entry, tensors)(name, tensors, ints, wanted, False)
    leaves = [
        x if how == "constant" else outputs[x] if how == "tensor" else outputs[x].shape[0]
        for how, x in entry.results
    ]
    return pytree.unflatten(entry.traced.structure, leaves)


def _lifted(tensor: torch.Tensor) -> torch.Tensor:
    """A real tensor, as a fake mode lets one in."""
    faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return torch.ops.aten.lift_fresh(tensor) if faking and not arrays.is_stand_in(tensor) else tensor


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
def _keep(value: Any) -> None:
    """Lets `_register` find an object, such as a method's `self`, by its id."""
    _objects[id(value)] = value


def call_operation(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return call(getattr(_live, "function_of_" + _jitted(operation)), args, kwargs)


@torch.compiler.assume_constant_result
def _jitted(operation: Any) -> str:
    if operation not in _operations:
        _operations[operation] = Definition(operation, EAGER)
    return _operations[operation].serial


def _stand_in(leaf: Leaf, role: str, *details: Any) -> Any:
    """An argument that gives the same trace as the real one, without looking at sizes that may vary."""
    if role == "size":
        return leaf.spec
    if role == "dtype":
        return to_dtype(*details)
    if role != "tensor":
        return _objects[details[0]] if role == "object" else details[0]
    dtype, shape = details
    if isinstance(leaf.spec, Spec):
        row = leaf.spec.sizes
        batch = [dim(f"_batch{k}") for k in range(len(shape) - len(row) + 1)]
        row = tuple(n for size in row for n in (batch if size is ... else [size]))
        shape = row if len(row) == len(shape) else shape
    return Spec(to_dtype(dtype), shape)


@torch.compiler.assume_constant_result
def _register(serial: str, plain: Any, described: tuple[Any, ...], on_gpu: bool) -> str:
    function, structure = by_serial[serial], _structure(plain)
    values = [_stand_in(leaf, *one) for leaf, one in zip(function.signature.leaves(structure), described)]
    invocation = function.match(values, structure, on_gpu)
    traced = invocation.traced
    if traced.changes:
        raise TraceError._here(
            f"torch cannot trace {function.__name__}, which changes buffers or draws random numbers",
            'Compile the module itself, with backend="tdsl".',
        )
    if traced.entry is None:
        placed = [isinstance(capture.value, torch.Tensor) for capture in invocation.captures]
        traced.entry = _Presented(function, traced, [True] * len(traced.positions) + placed)
        if function.donations(traced):
            function.warn_of_copies("under torch.compile and torch's other tracers it changes no argument")
    if torch.compiler.is_compiling() or get_proxy_mode() is not None:
        _recorded.add(traced.entry)
    return str(traced.entry.name)


def _device(entry: _Presented, tensors: list[torch.Tensor]) -> torch.device:
    pairs = zip(entry.traced.graph.inputs, tensors, entry.placed)
    return arrays.common_device([(node["name"], x) for node, x, counts in pairs if counts])


def _operator_for(entry: _Presented, tensors: list[torch.Tensor]) -> Any:
    """A tag belongs to an operator, so the calls that no CUDA graph may hold have one of their own."""
    on_gpu = [arrays.on_gpu(x.device) for x in tensors]
    uncapturable = any(on_gpu) and (entry.reads or not all(on_gpu))
    return torch.ops.tdsl.call_and_wait if uncapturable else torch.ops.tdsl.call


def _check_inputs(graph: Graph, tensors: list[torch.Tensor], known: Sizes) -> None:
    """A recorded graph may be run on any tensors, and a hook may change a saved one."""
    for node, x in zip(graph.inputs, tensors, strict=True):
        if node.by_value:
            continue
        if x.dtype != node.dtype.torch:
            raise DTypeError._here(f"this graph was recorded for {node.dtype}, and is given {x.dtype}")
        if x.shape != (shape := tuple(sizes.evaluate(size, known) for size in node.shape)):
            raise ShapeError._here(f"this graph needs the shape {shape}, and is given {tuple(x.shape)}")


def _run(
    name: str, tensors: list[torch.Tensor], ints: list[int], wanted: list[int], backward: bool
) -> list[torch.Tensor]:
    entry = _entry(name)
    graph, device = entry.graph(wanted, backward), _device(entry, tensors)
    key = (*[(x.dtype, x.shape) for x in tensors], *ints, tuple(wanted), backward, device)
    if (bound := entry.bound.get(key)) is None:
        known = entry.traced.sizes(entry.shapes(tensors, ints))
        _check_inputs(graph, tensors, known)
        program = (
            entry.differentiable(wanted).programs({})[backward]
            if wanted
            else entry.function.program(entry.traced, donating=False)
        )
        run = program.bind(known, device)
        empty = [(sizes.evaluate(length, known), 0) for length, _ in entry.size_results(backward)]
        if len(entry.bound) >= _MOST_BOUND:
            entry.bound.clear()
        bound = entry.bound[key] = lambda *inputs: [*run(*inputs), *map(torch.empty, empty)]
    inputs = (
        x.item() if node.by_value else arrays.dense(x, device) for node, x in zip(graph.inputs, tensors)
    )
    if backward:
        function = entry.differentiable(wanted)
        function.check(tensors[len(tensors) - len(function.flowing) :])
    return list(bound(*inputs))


def _fake(
    name: str, tensors: list[torch.Tensor], ints: list[int], wanted: list[int], backward: bool
) -> list[torch.Tensor]:
    entry = _entry(name)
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
    name, tensors, ctx.ints, ctx.wanted, _ = inputs
    ctx.entry = _entry(name)
    function = ctx.entry.differentiable(ctx.wanted)
    ctx.save_for_backward(
        *tensors, *output[len(function.graph.outputs) : len(ctx.entry.graph(ctx.wanted, False).outputs)]
    )
    ctx.mark_non_differentiable(*(x for i, x in enumerate(output) if i not in function.flowing))


def _backward(ctx: Any, given: list[torch.Tensor]) -> tuple[Any, ...]:
    entry, function = ctx.entry, ctx.entry.differentiable(ctx.wanted)
    saved, cotangents = ctx.saved_tensors, [given[i] for i in function.flowing]
    if torch.is_grad_enabled():  # create_graph=True
        function.check(cotangents)
        tensors = [*saved[: len(function.graph.inputs)], *cotangents]
        name, wanted, backward = entry.derivative(ctx.wanted).name, list(function.derivative.wanted), False
    else:
        tensors = [*saved, *cotangents]
        name, wanted, backward = entry.name, ctx.wanted, True
    found = dict(zip(ctx.wanted, _operator_for(entry, tensors)(name, tensors, ctx.ints, wanted, backward)))
    gradients = [
        found[i].to(tensors[i].device) if i in found else None for i in range(len(function.graph.inputs))
    ]
    return None, gradients, None if ctx.ints else [], None, None


for _name, _tags in (("call", ()), ("call_and_wait", (torch.Tag.cudagraph_unsafe,))):
    _operator = torch.library.custom_op(f"tdsl::{_name}", _run, mutates_args=(), tags=_tags)
    _operator.register_fake(_fake)
    _operator.register_autograd(_backward, setup_context=_save)
