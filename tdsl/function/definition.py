"""A function with its options, its traces and their programs: all of `jit` but making calls."""

from __future__ import annotations

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from tdsl.function import arrays, modes
from tdsl.function.autograd import Differentiable
from tdsl.function.functorch import Transformable
from tdsl.function.orders import Orders, memory_order, reordered
from tdsl.function.traces import Traces
from tdsl.function.tracing import Invocation, Kind, Traced, classify, trace_call
from tdsl.ir import Graph, dtypes, here
from tdsl.ir.errors import ConfigError, TraceError, suggestion
from tdsl.ir.hints import GPU, Rates
from tdsl.lang import pytree, trace
from tdsl.lang.specs import Leaf, Signature
from tdsl.passes.constants import promised
from tdsl.runtime import forks
from tdsl.runtime import settings as configuration
from tdsl.runtime.counts import Counts
from tdsl.runtime.settings import Settings

if TYPE_CHECKING:
    from tdsl.compiler import Program

SETTINGS = ("backend", "tune", "tuning_cache", "disable")
_WARN_AT_TRACE = 4

#: How `torch.compile`, which can only pass constants about, names a function.
by_serial: weakref.WeakValueDictionary[str, Definition] = weakref.WeakValueDictionary()
_serials = itertools.count()


@dataclass(frozen=True)
class Options:
    specs: Any = None
    example: Callable[..., Any] | None = None
    backend: str | None = None
    tune: str | None = None
    tuning_cache: Any = None
    donate: Any = ()
    disable: Any = None
    checks: bool = True
    tf32: bool = False
    constant: Any = ()
    #: Whether the function is one of the language's, called outside a trace.
    eager: bool = False


EAGER = Options(tune="off", eager=True)


class Definition:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if not callable(function) or isinstance(function, type):
            raise TraceError._here(f"jit takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self.function, self.options = function, options
        self.signature = Signature(function, options.specs, by_class=not options.eager)
        self.__name__ = self.signature.name
        for name in SETTINGS:
            if getattr(options, name) is not None:
                configuration.parse(name, getattr(options, name))
        self.donated = self._parameters(options.donate, "to donate")
        named = () if isinstance(options.constant, bool) else options.constant
        self.constant = self._parameters(named, "to keep constant")
        if both := self.donated & self.constant:
            raise ConfigError._here(f"{', '.join(sorted(both))} cannot be both donated and constant")
        inner = getattr(function.__func__, "__wrapped__", None) if inspect.ismethod(function) else function
        if isinstance(inner, Definition) and (lost := inner.donated - self.donated):
            here().warn(
                f"{self.__name__} is jitted again, and only the outer options apply, so it will copy"
                f" {', '.join(sorted(lost))} and leave it unchanged. Pass donate= to the outer jit too."
            )
        self.counts = Counts()
        self.serial = str(next(_serials))
        by_serial[self.serial] = self
        self._lock = forks.lock()
        self._traces = Traces(self._forget)

    def _forget(self, traced: Traced) -> None:
        """Told of each trace that is dropped."""

    def _parameters(self, chosen: Any, purpose: str) -> frozenset[str]:
        names = list(self.signature.parameters)
        found = []
        for one in chosen if isinstance(chosen, tuple | list | set | frozenset) else [chosen]:
            if isinstance(one, int) and 0 <= one < len(names):
                one = names[one]
            if one not in names:
                advice = suggestion(one, names)
                raise ConfigError._here(f"{self.__name__} has no argument {one!r} {purpose}", advice)
            found.append(one)
        return frozenset(found)

    @functools.cached_property
    def settings(self) -> Settings:
        """As they are at the first call."""
        return configuration.resolve(**{name: getattr(self.options, name) for name in SETTINGS})

    def prepare(self, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Invocation:
        """Checks the arguments, which may be specs, and finds or makes their trace."""
        values, structure = pytree.flatten(self.signature.normalise(args, kwargs or {}))
        return self.match(values, structure, any(getattr(x, "is_cuda", False) for x in values))

    def match(self, values: list[Any], structure: pytree.Structure, on_gpu: bool) -> Invocation:
        """`prepare`, for `(args, kwargs)` that are already flat."""
        leaves = self.signature.leaves(structure)
        autocast = (
            dtypes.lookup(modes.autocast_dtypes()[on_gpu]) if torch._C._is_any_autocast_enabled() else None
        )
        with trace.setting(trace.active, None):
            classified = [classify(leaf, x) for leaf, x in zip(leaves, values)]
            kinds, shapes = tuple(kind for kind, _ in classified), [shape for _, shape in classified]
            key = (structure, kinds, autocast)
            if not (found := self._fitting(key)):
                with self._lock:
                    if not (found := self._fitting(key)):
                        found = trace_call(self.function, structure, leaves, values, kinds, shapes, autocast)
                        self._count_trace(leaves, kinds, self._traces.states(key))
                        self._traces.add(key, found[0])
            traced, captures = found
            return Invocation(traced, values, traced.sizes(shapes), captures)

    def _fitting(self, key: Hashable) -> tuple[Traced, tuple[trace.Capture, ...]] | None:
        """The trace that fits the present state, and what it captures."""
        for traced in self._traces.states(key):
            if (values := traced.guard.read()) is not None:
                nodes = traced.graph.inputs[len(traced.positions) :]
                return traced, tuple(map(trace.Capture, values, nodes, traced.constant, traced.sources))
        return None

    def _count_trace(self, leaves: Sequence[Leaf], kinds: Sequence[Kind], stale: Sequence[Traced]) -> None:
        self.counts.traces += 1
        if self.counts.traces == _WARN_AT_TRACE and not self.options.eager:
            earlier = [dict(zip((leaf.name for leaf in t.leaves), t.kinds)) for t in self._traces.all()]
            changes = [traced.guard.change() for traced in stale] + [
                _change(leaf, kind, (seen.get(leaf.name) for seen in earlier))
                for leaf, kind in zip(leaves, kinds)
            ]
            causes = "; ".join(list(filter(None, dict.fromkeys(changes)))[:3])
            causes = causes or "the arguments' structure, autocast, or an object that it uses"
            here().warn(
                f"{self.__name__} has been traced {_WARN_AT_TRACE} times. What keeps changing: {causes}."
            )

    def warn_of_copies(self, reason: str) -> None:
        name, names = self.__name__, ", ".join(sorted(self.donated))
        here().warn(f"{name} copies what is donated to it ({names}), and leaves it unchanged: {reason}.")

    def orders(self, invocation: Invocation) -> Orders:
        """The inputs that a call reads where they lie, although they are not contiguous."""
        donated = self.donations(invocation.traced)
        found = enumerate(map(memory_order, invocation.described()))
        return tuple((n, order) for n, order in found if order and n not in donated)

    def program(self, traced: Traced, orders: Orders = (), donating: bool = True) -> Program:
        """The compiler's side of a trace."""
        donated = self.donations(traced) if donating else ()
        if (key := (orders, donated)) not in traced.programs:
            graph = promised(reordered(traced.whole, orders), self.constants(traced))
            traced.programs.setdefault(key, self._compiled(graph, "", donated))
        return traced.programs[key]

    @property
    def saving_rates(self) -> Rates:
        """What is saved for a backward is chosen before the device is known, and by these."""
        return GPU

    def differentiable(self, traced: Traced, wanted: tuple[int, ...], orders: Orders = ()) -> Differentiable:
        """A trace's forward and backward programs, when the inputs at `wanted` require grad."""
        if (key := (orders, wanted)) not in traced.gradients:
            graph, plain = (
                reordered(traced.whole, orders),
                self.differentiable(traced, wanted) if orders else None,
            )
            made = Differentiable(
                graph, wanted, self._compiled, self.settings.disable, plain, orders, self.saving_rates
            )
            traced.gradients.setdefault(key, made)
        return traced.gradients[key]

    def transformable(self, traced: Traced) -> Transformable:
        """A trace's programs under torch's transforms, which leave what is donated unchanged."""
        if traced.transformable is None:
            traced.transformable = Transformable(traced.graph, self._compiled)
            if self.donations(traced):
                self.warn_of_copies("under torch.func and forward mode it changes no argument")
        return traced.transformable

    def _compiled(self, graph: Graph, suffix: str, donated: tuple[int, ...] = ()) -> Program:
        from tdsl.compiler import Program  # most of the package, which `import tdsl` need not wait for

        options = {"checks": self.options.checks, "tf32": self.options.tf32}
        return Program(graph, self.__name__ + suffix, self.settings, self.counts, donated=donated, **options)

    def spared(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments, with copies of what a call would overwrite."""
        bound = self.signature.python.bind(*args, **kwargs)
        for name in self.donated & bound.arguments.keys():
            bound.arguments[name] = pytree.tree_map(arrays.copied, bound.arguments[name])
        return bound.args, bound.kwargs

    def donations(self, traced: Traced) -> tuple[int, ...]:
        """The positions of the donated tensors among the graph's inputs."""
        return _tensors_in(traced, self.donated)

    def constants(self, traced: Traced) -> frozenset[int]:
        """Those of the constant ones. What a call itself changes or draws never is."""
        captured = range(len(traced.positions), len(traced.graph.inputs))
        named = captured if self.options.constant is True else _tensors_in(traced, self.constant)
        return frozenset(named) - {*traced.changes.updated, traced.changes.key}


def _tensors_in(traced: Traced, parameters: frozenset[str]) -> tuple[int, ...]:
    return tuple(
        n
        for n, i in enumerate(traced.positions)
        if traced.leaves[i].parameter in parameters and traced.kinds[i].role == "tensor"
    )


def _change(leaf: Leaf, kind: Kind, earlier: Iterable[Kind | None]) -> str:
    """What differs between traces in one argument, with the remedy; "" if nothing."""
    others = [other for other in earlier if other is not None and other != kind]
    if not others:
        return ""
    if kind.role == "static":
        return f"the value of {leaf.name} (annotate a number with a dtype or a size to pass it at run time)"
    if leaf.spec is None and any(other.detail != kind.detail for other in others):
        return f"the shape of {leaf.name} (give it a spec with tdsl.dims)"
    return f"the dtype or rank of {leaf.name}"
