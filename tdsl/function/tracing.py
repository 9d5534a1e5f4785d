"""Turns a call's arguments into a key and, once for each key, the function into a graph."""

from __future__ import annotations

import enum
import operator
import re
import traceback
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from tdsl.function import arrays, modes
from tdsl.function.captures import LiveCaptures
from tdsl.function.guards import Guard, Recorder
from tdsl.function.orders import Orders
from tdsl.function.reads import watching
from tdsl.function.state import Changes
from tdsl.ir import (
    DType,
    Graph,
    Hints,
    Location,
    Node,
    Shape,
    Size,
    Sizes,
    Spec,
    Sym,
    at,
    control,
    dtypes,
    prims,
    sizes,
)
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.reference import Evaluator, Observer
from tdsl.lang import operands, pytree, specs, trace
from tdsl.lang.dims import Dim, resolve, wrap
from tdsl.lang.operands import Array
from tdsl.lang.specs import Leaf, Pattern
from tdsl.lang.tensor import Tensor
from tdsl.passes.gradients import expand_gradients

if TYPE_CHECKING:
    from tdsl.compiler import Program
    from tdsl.function.autograd import Differentiable
    from tdsl.function.functorch import Transformable

#: Results that cannot hide a traced tensor.
_CONSTANTS = (int, float, str, bytes, np.generic, enum.Enum, DType, torch.dtype, np.dtype, type)


class Kind(NamedTuple):
    """What a trace depends on in one argument."""

    #: "tensor"; "number", passed at run time; "size", an int bound to a name; or "static".
    role: str
    dtype: DType | None = None
    #: A static value with its type; or a tensor's shape, or only its rank if it has a spec.
    detail: Any = None


def static_key(value: Any) -> Callable[[Any], Any] | None:
    """What makes a key of static values of this type, unless they are their own. It keeps no object alive."""
    if isinstance(value, float | np.floating):
        return repr  # -0.0 == 0.0
    if isinstance(value, types.MethodType):
        return weakref.WeakMethod if type(value.__self__).__weakrefoffset__ else None
    by_identity = type(value).__eq__ is object.__eq__ or isinstance(value, torch.nn.Module)
    return weakref.ref if by_identity and type(value).__weakrefoffset__ else None


def classify(leaf: Leaf, value: Any) -> tuple[Kind, Shape | None]:
    """An argument's kind, and the shape that its spec must match."""
    if isinstance(value, Tensor):
        trace.current()
    if isinstance(leaf.spec, Dim):
        specs.check_int(leaf, value)
        return Kind("size"), (_in_graph(value.size) if isinstance(value, Dim) else int(value),)
    if isinstance(value, Array | Spec):
        dtype, shape = _tensor_type(leaf, value)
        specs.check_dtype(leaf, dtype)
        if leaf.spec is None:
            return Kind("tensor", dtype, shape), None
        return Kind("tensor", dtype, len(shape)), shape
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if leaf.spec is not None:
        if not isinstance(value, operands.Number):
            raise DTypeError._here(
                f"argument {leaf.name} should be {leaf.spec}, not a {type(value).__name__}"
            )
        return Kind("number", specs.scalar_dtype(leaf, operands.kind_of(value))), ()
    if isinstance(value, float) and not leaf.constant:
        return Kind("number"), None
    try:
        hash(value)
    except TypeError:
        raise TraceError._here(
            f"argument {leaf.name} is a {type(value).__name__}, which is not a tensor and not hashable",
            "Pass tensors, numbers and hashable values, in tuples, lists, dicts, NamedTuples or dataclasses.",
        ) from None
    key = static_key(value)
    kind = None if key is weakref.ref else type(value)  # a parametrized module's class refers to the module
    return Kind("static", None, (kind, key(value) if key else value)), None


def _tensor_type(leaf: Leaf, value: Any) -> tuple[DType, Shape]:
    if isinstance(value, Spec):
        if value.dtype is None or any(size is ... for size in value.sizes):
            raise DTypeError._here(
                f"{value} cannot stand for argument {leaf.name}: give its dtype and every axis"
            )
        return value.dtype, tuple(
            _in_graph(size.size) if isinstance(size, Dim) else operands.to_length(size)
            for size in value.sizes
        )
    arrays.check_kind(value, f"argument {leaf.name}")
    return operands.dense_dtype(value, f"argument {leaf.name}"), tuple(value.shape)


def _in_graph(size: Size) -> Size:
    """`size` over a graph's symbols in place of declared names."""
    return sizes.substitute(size, {s: sizes.symbol(s.name, *s.range) for s in sizes.symbols(size)})


def _captured(node: Node) -> str:
    return f"the tensor captured at {node.location}"


@dataclass(eq=False)
class Traced:
    """One trace of a function. The graph's inputs are the arguments at `positions`, then the captures."""

    graph: Graph
    leaves: Sequence[Leaf]
    kinds: Sequence[Kind]
    positions: tuple[int, ...]
    #: For each captured input, whether it was made from a Python list, and where a call finds it.
    constant: tuple[bool, ...]
    sources: tuple[trace.Whereabouts | None, ...]
    pattern: Pattern
    #: The graph's symbol for each declared name.
    symbols: Mapping[Sym, Sym]
    structure: pytree.Structure
    #: For each leaf of the result, `Tensor` where it is the graph's next output, else a size or a constant.
    results: Sequence[Any]
    #: Checks the Python state that the function read, and finds the captured tensors in it.
    guard: Guard
    #: What a call runs: `graph`, with one more output for each input that it updates.
    whole: Graph
    changes: Changes
    #: What has been compiled from the graph, by the inputs' orders, and which are donated or require grad.
    programs: dict[tuple[Orders, tuple[int, ...]], Program] = field(default_factory=dict)
    gradients: dict[tuple[Orders, tuple[int, ...]], Differentiable] = field(default_factory=dict)
    transformable: Transformable | None = None
    #: What stands for the trace in torch's graphs; see `custom_op`.
    entry: Any = None

    @property
    def float_arguments(self) -> tuple[int, ...]:
        """The inputs that `tdsl warm --grad` differentiates by, if nothing requires grad."""
        nodes = self.graph.inputs[: len(self.positions)]
        return tuple(n for n, node in enumerate(nodes) if node.dtype.is_float and not node.by_value)

    def input_name(self, n: int) -> str:
        node = self.graph.inputs[n]
        return f"argument {node['name']}" if n < len(self.positions) else _captured(node)

    def sizes(self, shapes: Sequence[Shape | None]) -> dict[Sym, int]:
        """The graph's sizes for arguments of these shapes; those of symbolic stand-ins are left out."""
        values = self.pattern.match(shapes)
        return {self.symbols[name]: value for name, value in values.items() if isinstance(value, int)}

    def packer(self, known: Sizes) -> Callable[[Sequence[Any]], Any]:
        """A function from the graph's outputs to what the user's function returns."""
        results = [sizes.evaluate(x.size, known) if isinstance(x, Dim) else x for x in self.results]

        def pack(outputs: Sequence[Any]) -> Any:
            rest = iter(outputs)
            return pytree.unflatten(self.structure, [next(rest) if x is Tensor else x for x in results])

        if not all(x is Tensor for x in results):
            return pack
        return operator.itemgetter(0) if self.structure is None else partial(pytree.unflatten, self.structure)


@dataclass(frozen=True)
class Invocation:
    """One call's arguments, checked and matched with their trace."""

    traced: Traced
    #: The leaves of the arguments.
    values: Sequence[Any]
    sizes: Sizes
    captures: Sequence[trace.Capture]

    def described(self) -> list[Any]:
        """A tensor, an array, a number or a spec for each input of the graph."""
        return [*(self.values[i] for i in self.traced.positions), *(x.value for x in self.captures)]

    def given(self) -> list[Any]:
        """`described`, where there is no spec."""
        if any(isinstance(x, Spec | Dim) for x in self.values):
            raise TraceError._here("a call needs real tensors and numbers; only trace and lower take specs")
        return self.described()

    def inputs(self) -> list[Any]:
        """`given`, made safe to read."""
        return [arrays.readable(x, self.traced.input_name(n)) for n, x in enumerate(self.given())]

    def device(self) -> torch.device:
        """Where the call runs. Captured NumPy arrays go anywhere."""
        given = zip(self.traced.leaves, self.values)
        named = [(f"argument {leaf.name}", x) for leaf, x in given if isinstance(x, Array)]
        named += [(_captured(node), x) for x, node, *_ in self.captures if isinstance(x, torch.Tensor)]
        return arrays.common_device(named)

    def reference(self, observe: Observer | None = None) -> Any:
        """What the function returns, by NumPy in float64."""
        graph = self.traced.graph
        for condition in graph.conditions:
            condition.check(sizes.evaluate(condition.right - condition.left, self.sizes), self.sizes)
        evaluate = Evaluator(self.sizes, observe=observe)
        outputs = evaluate(
            expand_gradients(graph, Hints(self.sizes)), [dtypes.to_numpy(x) for x in self.inputs()]
        )
        return self.traced.packer(self.sizes)([np.array(x) for x in outputs])


def gives_numpy(values: Sequence[Any]) -> bool:
    """Whether the arguments are NumPy arrays, but for keys and 0-d tensors."""
    return any(isinstance(x, np.ndarray) for x in values) and all(
        arrays.goes_anywhere(x) and not x.requires_grad and not arrays.is_stand_in(x)
        for x in values
        if isinstance(x, torch.Tensor)
    )


def _run(function: Callable[..., Any], args: Any, kwargs: Any, live: LiveCaptures, recorder: Recorder) -> Any:
    try:
        with modes.suspended(), live, watching(recorder.note):
            return function(*args, **kwargs)
    except TypeError as error:  # Python, NumPy and torch refuse some uses of a size without asking it
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place, symbolic = Location(frame.filename, frame.lineno or 0), re.search(r"\bDim\b", str(error))
        if str(error).endswith("object is not callable") and (symbolic or ".size(" in place.text):
            problem, advice = "x.size is the number of elements", "Write x.shape[0] for an axis."
        elif symbolic:
            problem = f"a symbolic size is used as a number: {error}"
            advice = "Use tdsl's functions on it (sqrt, arange, zeros), or write a number in the spec."
        else:
            raise
        raise TraceError(problem, advice, at=place) from None


def _result(leaf: Any, arguments: Sequence[Any]) -> Any:
    if isinstance(leaf, Tensor | Array):
        return Tensor
    if isinstance(leaf, Dim):
        return wrap(resolve(leaf.size))
    if isinstance(leaf, _CONSTANTS) or any(leaf is argument for argument in arguments):
        return leaf
    raise TraceError._here(
        f"a jitted function cannot return a {type(leaf).__name__}",
        "Return tensors, sizes and numbers, in tuples, lists, dicts, NamedTuples or dataclasses.",
    )


def trace_call(
    function: Callable[..., Any],
    structure: pytree.Structure,
    leaves: Sequence[Leaf],
    values: Sequence[Any],
    kinds: Sequence[Kind],
    shapes: Sequence[Shape | None],
    autocast: DType | None,
) -> tuple[Traced, tuple[trace.Capture, ...]]:
    """Runs `function` on stand-ins for `values`. Gives the trace, and what it captured."""
    pattern = Pattern(leaves, shapes)
    pattern.match(shapes)
    by_name: dict[str, Sym] = {}
    symbols = {
        name: by_name.setdefault(name.name, sizes.symbol(name.name, *name.range)) for name in pattern.names
    }
    inputs: dict[int, Node] = {}
    arguments = list(values)
    statics = [(leaf.name, x) for leaf, kind, x in zip(leaves, kinds, values) if kind.role == "static"]
    live, recorder = LiveCaptures(), Recorder([("self", function), *statics])
    with trace.setting(trace.active, trace.Trace(autocast, by_name)) as running, at(None):
        for i, (leaf, kind) in enumerate(zip(leaves, kinds)):
            shape: Any = tuple(sizes.substitute(size, symbols) for size in pattern.shapes.get(i, ()))
            if kind.role == "size":
                arguments[i] = wrap(shape[0])
            elif kind.role == "tensor":
                assert kind.dtype is not None
                inputs[i] = prims.parameter(leaf.name, shape if leaf.spec else kind.detail, kind.dtype)
                arguments[i] = Tensor(inputs[i])
            elif kind.role == "number":
                wide = dtypes.float64 if kind.dtype is None or kind.dtype.is_float else dtypes.int64
                inputs[i] = prims.parameter(leaf.name, (), wide, by_value=True)
                arguments[i] = Tensor(prims.convert(inputs[i], kind.dtype or wide), weak=kind.dtype is None)
        args, kwargs = pytree.unflatten(structure, arguments)
        returned, result_structure = pytree.flatten(_run(function, args, kwargs, live, recorder))
        outputs = [operands.as_node(x) for x in returned if isinstance(x, Tensor | Array)]
        results = [_result(x, values) for x in returned]
        whole = running.close(list(inputs.values()), [*outputs, *running.updates.values()])
    graph = replace(whole, outputs=tuple(outputs)) if running.updates else whole
    for node in outputs:
        if control.is_runtime(*node.shape):
            raise ShapeError(
                f"the result {node.type} has a size that is only known at run time",
                "Write it into a tensor of fixed size with .at[:n].set, and return n beside that.",
                at=node.location,
            )
    if any(isinstance(x, Dim) and control.is_runtime(x.size) for x in results):
        raise ShapeError._here(
            "a size that is only known at run time is returned", "Return tdsl.asarray(size)."
        )
    captures = tuple(running.captures.values())
    for value, node, *_ in (capture for capture in captures if not capture.constant):
        arrays.check_kind(value, _captured(node))
        live.use(value)
    guard = recorder.guard(captures, live.used)
    constant, sources = tuple(x.constant for x in captures), tuple(x.source for x in captures)
    described = leaves, kinds, tuple(inputs), constant, sources, pattern, symbols
    key = None if running.key is None else whole.inputs.index(running.key)
    changes = Changes(tuple(map(whole.inputs.index, running.updates)), key, len(inputs))
    traced = Traced(graph, *described, result_structure, results, guard, whole, changes)
    return traced, captures
