"""`tdsl.jit`: a function that is traced once per kind of arguments, and bound once per set of sizes."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, overload

import torch
from torch.autograd import forward_ad

from tdsl.function import arrays, calls
from tdsl.function.autograd import Differentiable
from tdsl.function.tracing import Invocation, Kind, Traced, classify, trace_call
from tdsl.ir import dtypes
from tdsl.ir.errors import ConfigError, TraceError
from tdsl.ir.graph import Graph
from tdsl.ir.location import here
from tdsl.lang import pytree, trace
from tdsl.lang.specs import Leaf, Signature
from tdsl.runtime import settings as configuration
from tdsl.runtime.counts import Counts
from tdsl.runtime.settings import Settings

if TYPE_CHECKING:
    from tdsl.compiler import Plan, Program

_SETTINGS = ("backend", "tune", "tuning_cache", "disable")
_WARN_AT_TRACE = 4

#: How `torch.compile`, which can only pass constants about, names a function.
by_serial: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
_serials = itertools.count()
_lock = threading.RLock()
# Looked up once, since a whole call takes a few microseconds.
_is_compiling = torch.compiler.is_compiling
_grad_enabled = torch.is_grad_enabled
_any_autocast = torch._C._is_any_autocast_enabled
_running_trace = trace.active.get
_scan = calls.scan


def _unlock() -> None:
    """A forked child has only the forking thread, so nobody would release a lock that another held."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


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
    #: Whether the function is one of the language's, called outside a trace.
    eager: bool = False


EAGER = Options(tune="off", eager=True)


class Function:
    """A jitted function."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if not callable(function) or isinstance(function, type):
            raise TraceError(f"jit takes a function, not {function!r}", at=here())
        functools.update_wrapper(self, function, updated=())
        self.function, self.options = function, options
        self.signature = Signature(function, options.specs, by_class=not options.eager)
        self.__name__ = self.signature.name
        for name in _SETTINGS:
            if getattr(options, name) is not None:
                configuration.parse(name, getattr(options, name))
        self.donated = self._parameters(options.donate)
        self.counts = Counts()
        self.serial = str(next(_serials))
        by_serial[self.serial] = self
        self._traces: dict[Hashable, Traced] = {}
        self._sites: dict[Hashable, calls.Site] = {}
        # Dynamo takes a method only if a plain function is behind it.
        self._method: Any = functools.wraps(self, updated=())(lambda *args, **kwargs: self(*args, **kwargs))

    def _parameters(self, chosen: Any) -> frozenset[str]:
        names = list(self.signature.python.parameters)
        found = []
        for one in chosen if isinstance(chosen, tuple | list | set | frozenset) else [chosen]:
            if isinstance(one, int) and 0 <= one < len(names):
                one = names[one]
            if one not in names:
                advice = configuration.suggestion(one, names)
                raise ConfigError(f"{self.__name__} has no argument {one!r} to donate", advice, at=here())
            found.append(one)
        return frozenset(found)

    @functools.cached_property
    def settings(self) -> Settings:
        """As they are at the first call."""
        return configuration.resolve(**{name: getattr(self.options, name) for name in _SETTINGS})

    def with_options(self, **changes: Any) -> Function:
        """The same function with other arguments to `jit`, and caches of its own."""
        other = Function(self.function, replace(self.options, **changes))
        if "specs" not in changes:
            other.signature = self.signature
        return other

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            from tdsl.function import custom_op

            return custom_op.call(self, args, kwargs)
        if _running_trace() is not None:
            return self.signature.inline(self.function, args, kwargs)
        if forward_ad._current_level >= 0:
            _refuse_tangents(pytree.tree_leaves((args, kwargs)))
        if kwargs or self.signature.defaults:
            args, kwargs = self.signature.normalise(args, kwargs)
        key: list[Any] = [len(args), _grad_enabled(), _any_autocast() and _autocast_dtypes()]
        values: list[Any] = []
        details: list[Any] = []
        try:
            _scan((*args, kwargs) if kwargs else args, key, values, details)
            site = self._sites.get(tuple(key))
            call = site and site.calls.get(site.pick(details))
        except (TypeError, RuntimeError):  # unhashable, or not dense: `prepare` says which
            site = call = None
        if site is not None and site.captured and site.is_stale():
            self._sites.pop(tuple(key), None)
            site = call = None
        if not call:
            if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
                raise TraceError(
                    "torch.jit.trace and torch.func do not work on a jitted function",
                    "Use torch.compile, backward() or tdsl.grad; `...` in a spec takes batch axes.",
                    at=here(),
                )
            route = next((route for route in site.routes if route.takes(details)), None) if site else None
            if site is None or route is None:
                invocation = self.prepare(args, kwargs)
                route = calls.Route(self, invocation, details)
                site = self._sites.setdefault(tuple(key), calls.Site(invocation.traced))
                site.add(route, invocation.traced)
            call = site.remember(route, details)
        return call(values)

    def prepare(self, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Invocation:
        """Checks the arguments, which may be specs, and finds or makes their trace."""
        values, structure = pytree.flatten(self.signature.normalise(args, kwargs or {}))
        return self.match(values, structure, any(getattr(x, "is_cuda", False) for x in values))

    def match(self, values: list[Any], structure: pytree.Structure, on_gpu: bool) -> Invocation:
        """`prepare`, for `(args, kwargs)` that are already flat."""
        leaves = self.signature.leaves(structure)
        autocast = dtypes.lookup(_autocast_dtypes()[on_gpu]) if _any_autocast() else None
        with trace.tracing(None):
            classified = [classify(leaf, x) for leaf, x in zip(leaves, values)]
            kinds, shapes = tuple(kind for kind, _ in classified), [shape for _, shape in classified]
            key = (structure, kinds, autocast)
            traced = self._traces.get(key)
            if traced is None or traced.is_stale():
                with _lock:
                    if self._traces.get(key) is traced:
                        arguments = (structure, leaves, values, kinds, shapes)
                        self._traces[key] = trace_call(self.function, *arguments, autocast)
                        self._count_trace(leaves, kinds)
                    traced = self._traces[key]
            return Invocation(traced, values, traced.sizes(shapes))

    def _count_trace(self, leaves: Sequence[Leaf], kinds: Sequence[Kind]) -> None:
        self.counts.traces += 1
        if self.counts.traces == _WARN_AT_TRACE and not self.options.eager:
            earlier = [dict(zip((leaf.name for leaf in t.leaves), t.kinds)) for t in self._traces.values()]
            changes = [
                change
                for leaf, kind in zip(leaves, kinds)
                if (change := _change(leaf, kind, (seen.get(leaf.name) for seen in earlier)))
            ]
            causes = "; ".join(changes[:3]) or "the arguments' structure, autocast, or a captured tensor"
            _warn(f"{self.__name__} has been traced {_WARN_AT_TRACE} times. What keeps changing: {causes}.")

    def warn_of_copies(self, reason: str) -> None:
        names = ", ".join(sorted(self.donated))
        _warn(f"{self.__name__} copies what is donated to it ({names}), and leaves it unchanged: {reason}.")

    def program(self, traced: Traced, donating: bool = True) -> Program:
        """The compiler's side of a trace."""
        donated = self.donations(traced) if donating else ()
        if donated not in traced.programs:
            traced.programs.setdefault(donated, self._compiled(traced.graph, "", donated))
        return traced.programs[donated]

    def differentiable(self, traced: Traced, wanted: tuple[int, ...]) -> Differentiable:
        """A trace's forward and backward programs, when the inputs at `wanted` require grad."""
        return traced.gradients.setdefault(
            wanted, Differentiable(traced.graph, wanted, self._compiled, self.settings.disable)
        )

    def _compiled(self, graph: Graph, suffix: str, donated: tuple[int, ...] = ()) -> Program:
        from tdsl.compiler import Program  # most of the package, which `import tdsl` need not wait for

        options = {"checks": self.options.checks, "tf32": self.options.tf32}
        return Program(graph, self.__name__ + suffix, self.settings, self.counts, donated=donated, **options)

    def donations(self, traced: Traced) -> tuple[int, ...]:
        """The positions of the donated tensors among the graph's inputs."""
        return tuple(
            n
            for n, i in enumerate(traced.positions)
            if traced.leaves[i].parameter in self.donated and traced.kinds[i].role == "tensor"
        )

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph for these arguments. A spec may stand for a tensor."""
        return self.prepare(args, kwargs).traced.graph

    def lower(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
        """The plan for `target`, by default where the arguments would run. A spec may stand for a tensor."""
        from tdsl.function.export import module_source

        invocation = self.prepare(args, kwargs)
        target = target or _target(invocation.device(), self.settings.backend)
        plan = self.program(invocation.traced).plan(invocation.sizes, target)
        return replace(plan, exporter=functools.partial(module_source, invocation, self.signature.python))

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The unoptimised graph evaluated by NumPy in float64, rounding only at `astype`."""
        return self.prepare(args, kwargs).reference()

    def cache_info(self) -> Counts:
        """How many traces, compiler runs and searches there have been so far."""
        return replace(self.counts)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._method.__get__(instance, owner)

    def __repr__(self) -> str:
        return f"<tdsl function {self.__name__}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Function:
        function = copy.deepcopy(self.function, memo)  # a method of a copied module belongs to the copy
        return self if function is self.function else Function(function, self.options)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found = functools.reduce(
            lambda a, b: getattr(a, b, None), name.split("."), sys.modules.get(self.__module__)
        )
        return name if found is self else (Function, (self.function, self.options))


def _warn(message: str) -> None:
    place = here()
    warnings.warn_explicit(message, UserWarning, place.file, place.line)


def _refuse_tangents(values: Sequence[Any]) -> None:
    if any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values):
        raise TraceError("forward-mode differentiation is not supported", "Use backward().", at=here())


def _autocast_dtypes() -> tuple[Any, ...]:
    return tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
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


def _target(device: torch.device, backend: str) -> str:
    if device.type != "cuda":
        return "cuda:90" if backend in ("triton", "interpret") else "cpu"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return f"hip:{properties.gcnArchName.split(':')[0]}"
    return f"cuda:{properties.major}{properties.minor}"


@overload
def jit(fn: Callable[..., Any], **options: Any) -> Function: ...
@overload
def jit(fn: None = None, **options: Any) -> Callable[[Callable[..., Any]], Function]: ...
def jit(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    specs: Any = None,
    example: Callable[..., Any] | None = None,
    backend: str | None = None,
    tune: str | None = None,
    tuning_cache: str | os.PathLike[str] | None = None,
    donate: Any = (),
    disable: Any = None,
    checks: bool = True,
    tf32: bool = False,
) -> Any:
    """Compiles `fn` to fused kernels when it is called. Also works as `@jit` and `@jit(...)`."""
    options = Options(specs, example, backend, tune, tuning_cache, donate, disable, checks, tf32)
    return functools.partial(Function, options=options) if fn is None else Function(fn, options)


@functools.lru_cache(maxsize=1024)
def _eager(operation: Callable[..., Any], place: Any, backend: str | None) -> Function:
    """One for each calling line, which its errors name, and for each back end that the environment picks."""
    return Function(operation, EAGER)


def run_eagerly(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs one of the language's operations on real tensors."""
    if _is_compiling():
        from tdsl.function import custom_op

        return custom_op.call_operation(operation, args, kwargs)
    try:
        device = None if kwargs.get("device") is None else torch.device(kwargs["device"])
    except (RuntimeError, TypeError):
        raise ConfigError(f"{kwargs['device']!r} is not a device", at=here()) from None
    result = _eager(operation, here(), os.environ.get("TDSL_BACKEND"))(*args, **kwargs)
    return result if device is None else pytree.tree_map(lambda x: arrays.dense(x, device), result)
