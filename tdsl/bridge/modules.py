"""`from_torch`: gives a module's graph a signature, specs, an example and the module's state."""

from __future__ import annotations

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as torch_pytree

from tdsl.bridge.exported import Imported, import_module
from tdsl.bridge.options import check_names
from tdsl.function import modes, state
from tdsl.function.jit import Function, jit
from tdsl.ir import Node, Size, Spec, Sym, at, control, dtypes, sizes
from tdsl.ir.errors import TraceError
from tdsl.lang import operands, pytree, trace
from tdsl.lang.dims import Dim, wrap
from tdsl.lang.tensor import Tensor

_OPTIONS = ("example", "backend", "tune", "tuning_cache", "donate", "disable", "checks", "tf32", "constant")
_Parameter = inspect.Parameter


def _declared(size: Size) -> Any:
    names = {s: sizes.symbol(s.name, *s.range, role="name") for s in sizes.symbols(size)}
    return wrap(sizes.substitute(size, names))


def _spec(argument: Any) -> Any:
    if isinstance(argument, Node):
        return Spec(argument.dtype, tuple(map(_declared, argument.shape)))
    return None if argument is None else _declared(argument)


def _route(module: torch.nn.Module, path: str) -> str:
    """Straight through the module's tables, since its `__getattr__` is slow."""
    *owners, name = path.split(".")
    owner = module.get_submodule(".".join(owners))
    table = next((x for x in ("_parameters", "_buffers") if name in vars(owner)[x]), "__dict__")
    return "".join(f"._modules[{x!r}]" for x in owners) + f".{table}[{name!r}]"


def _whereabouts(module: torch.nn.Module, paths: Iterable[str]) -> dict[str, trace.Whereabouts]:
    """torch reads a tied weight by only one of its paths."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    ids, sharing = {path: id(x) for path, x in named}, defaultdict(list)
    for path, key in ids.items():
        sharing[key].append(path)
    tied = {path: [x for x in sharing[ids.get(path, 0)] if x != path] for path in paths}
    return {
        path: trace.Whereabouts(module, _route(module, path), tuple(_route(module, x) for x in others))
        for path, others in tied.items()
    }


def _named(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[_Parameter]:
    """A parameter for each of the arguments, in the order of `args` and `kwargs`, with its own name."""
    own = inspect.signature(module.forward).parameters.values()
    positional = [p.name for p in own if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in own if p.kind is p.VAR_POSITIONAL), "arg")
    names = [*positional, *(f"{rest}_{n}" for n in range(len(args)))][: len(args)]
    following = list(itertools.takewhile(kwargs.__contains__, positional[len(args) :]))
    return [
        _Parameter(
            name, _Parameter.POSITIONAL_OR_KEYWORD if name in names + following else _Parameter.KEYWORD_ONLY
        )
        for name in (*names, *following, *(name for name in kwargs if name not in following))
    ]


class _Wrapper:
    def __init__(
        self, module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any], imported: Imported
    ) -> None:
        self.imported = imported
        self.sources = _whereabouts(module, (path for path, fixed in imported.state if fixed is None))
        self.autocast = modes.autocast_dtypes()
        self.parameters = _named(module, args, kwargs)
        by_name = dict(zip((p.name for p in self.parameters), args)) | dict(kwargs)
        self.leaves, self.structure = pytree.flatten(by_name)
        self.paths = pytree.named_paths(by_name)
        numbered = pytree.unflatten(self.structure, range(len(self.leaves)))
        order = torch_pytree.tree_leaves([*numbered.values()])
        if len(order) != len(imported.arguments):
            raise TraceError._here(
                "a jitted function cannot take these arguments apart as torch does",
                "Pass tensors and numbers in tuples, lists, dicts, NamedTuples or dataclasses.",
            )
        #: For each leaf, an input of the graph, a size, or None.
        self.arguments = [x for n, x in sorted(x for x in zip(order, imported.arguments) if x[0] is not None)]
        marks = [torch.empty(0) if x is Tensor or isinstance(x, Dim) else x for x in imported.results]
        returned, self.result = pytree.flatten(torch_pytree.tree_unflatten(marks, imported.structure))
        numbers = {id(mark): n for n, mark in enumerate(marks)}
        self.returned = [(numbers.get(id(x)), x) for x in returned]

    def signature(self) -> inspect.Signature:
        specs = pytree.unflatten(self.structure, map(_spec, self.arguments))
        return inspect.Signature([p.replace(annotation=specs[p.name]) for p in self.parameters])

    def example(self) -> Callable[..., inspect.BoundArguments]:
        """The arguments that the module was exported with, cut or repeated to the sizes that it is given."""
        signature, lengths = self.signature(), {}
        for x, argument in zip(self.leaves, self.arguments):
            for size, n in zip(argument.shape, x.shape) if isinstance(argument, Node) else [(argument, x)]:
                if isinstance(size, Sym) and len(size.symbols) == 1:
                    slope, rest = sizes.split_multiples(size, symbol := next(iter(size.symbols)))
                    lengths[symbol] = (n - rest) // slope

        def example(**given: int) -> inspect.BoundArguments:
            values = {symbol: given.get(symbol.name, n) for symbol, n in lengths.items()}

            def resized(x: Any, argument: Any) -> Any:
                if not isinstance(argument, Node):
                    return x if argument is None else sizes.evaluate(argument, values)
                for axis, size in enumerate(sizes.evaluate(size, values) for size in argument.shape):
                    if size != x.shape[axis]:
                        x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
                return x.detach().clone()

            return signature.bind(
                **pytree.unflatten(self.structure, map(resized, self.leaves, self.arguments))
            )

        named = [_Parameter(s.name, _Parameter.KEYWORD_ONLY, default=n) for s, n in lengths.items()]
        vars(example)["__signature__"] = inspect.Signature(named)
        return example

    def _inputs(self, given: Mapping[str, Any]) -> list[Node]:
        graph, found = self.imported.graph, []
        leaves = pytree.flatten_like(self.structure, dict(given), "arguments")
        for x, example, argument, path in zip(leaves, self.leaves, self.arguments, self.paths):
            if isinstance(argument, Node):
                found.append(operands.as_node(x))
            elif argument is None and (type(x), repr(x)) != (type(example), repr(example)):
                raise TraceError._here(f"the module was exported for {path}={example!r}, not {x!r}")
        for node, (path, fixed) in zip(graph.inputs[len(found) :], self.imported.state):
            own = state.read(self.sources[path], path) if fixed is None else operands.capture(fixed).node
            if own.type != node.type:
                raise TraceError._here(
                    f"the module's {path} is now {own.type}, but was {node.type}", "Call from_torch again."
                )
            found.append(own)
        return found + ([state.key()] if self.imported.draws else [])

    def traced(self, given: Mapping[str, Any]) -> Any:
        """Builds the graph again, in the trace that is running."""
        running, imported = trace.current(), self.imported
        if running.autocast not in ([dtypes.lookup(x) for x in self.autocast if x] or [None]):
            raise TraceError._here(
                "the module was exported under another state of autocast", "Call from_torch under this one."
            )

        def own(size: Size) -> Size:
            return sizes.substitute(size, {s: running.names[s.name] for s in sizes.symbols(size)})

        inputs = self._inputs(given)
        graph = imported.graph.map_sizes(own) if imported.graph.symbols else imported.graph
        for c in graph.conditions:
            with at(c.location):
                trace.need(own(c.left), c.relation, own(c.right), c.message, error=c.error)
        outputs, effects = control.inline(graph, [running.updates.get(x, x) for x in inputs])
        running.effects += effects
        rest = iter(outputs)
        results = [
            Tensor(next(rest)) if x is Tensor else wrap(own(x.size)) if isinstance(x, Dim) else x
            for x in imported.results
        ]
        for node, value in zip(imported.updated, rest):
            state.update(inputs[imported.graph.inputs.index(node)], value)
        return pytree.unflatten(self.result, [x if n is None else results[n] for n, x in self.returned])


def jitted_module(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    options: Mapping[str, Any],
) -> Function:
    check_names(options, _OPTIONS, "from_torch")
    if not isinstance(module, torch.nn.Module):
        raise TraceError._here(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
    if not isinstance(args, tuple):
        raise TraceError._here(f"args must be a tuple, not a {type(args).__name__}", "Write one as (x,).")
    wrapper = _Wrapper(module, args, kwargs, import_module(module, args, kwargs, dynamic_shapes))
    signature = wrapper.signature()

    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapper.traced(signature.bind(*args, **kwargs).arguments)

    forward.__name__ = forward.__qualname__ = type(module).__name__
    vars(forward).update(__signature__=signature, constant_floats=".*")
    return jit(forward, **{"example": wrapper.example(), **options})
