"""`tdsl.jit`: a function that is traced once per kind of arguments, and bound once per set of sizes."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

from tdsl.function import arrays, calls, modes
from tdsl.function.autograd import Differentiable
from tdsl.function.traces import Traces
from tdsl.function.tracing import Invocation, Kind, Traced, classify, gives_numpy, trace_call
from tdsl.ir import dtypes
from tdsl.ir.errors import ConfigError, TraceError
from tdsl.ir.graph import Graph
from tdsl.ir.location import here
from tdsl.lang import pytree, trace
from tdsl.lang.specs import Leaf, Signature
from tdsl.runtime import forks
from tdsl.runtime import settings as configuration
from tdsl.runtime.counts import Counts
from tdsl.runtime.settings import Settings

if TYPE_CHECKING:
    from tdsl.compiler import Plan, Program

_SETTINGS = ("backend", "tune", "tuning_cache", "disable")
_WARN_AT_TRACE = 4
_MOST_SITES = 64

#: How `torch.compile`, which can only pass constants about, names a function.
by_serial: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
_serials = itertools.count()
# Looked up once, since a whole call takes a few microseconds.
_in_dynamo = torch.compiler.is_dynamo_compiling
_running_trace = trace.active.get
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforms = torch._C._are_functorch_transforms_active
_ELSEWHERE = calls.ELSEWHERE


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
        inner = getattr(function.__func__, "__wrapped__", None) if inspect.ismethod(function) else function
        if isinstance(inner, Function) and (lost := inner.donated - self.donated):
            _warn(
                f"{self.__name__} is jitted again, and only the outer options apply, so it will copy"
                f" {', '.join(sorted(lost))} and leave it unchanged. Pass donate= to the outer jit too."
            )
        self.counts = Counts()
        self.serial = str(next(_serials))
        by_serial[self.serial] = self
        self._lock = forks.lock()
        self._traces = Traces(self._forget)
        self._sites: tuple[calls.Site, ...] = ()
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
        if _in_dynamo():
            from tdsl.function import custom_op

            return custom_op.call(self, args, kwargs)
        if _running_trace() is not None:
            return self.signature.inline(self.function, args, kwargs)
        if _dispatch_modes() or _function_modes() or _transforms() or forward_ad._current_level >= 0:
            modes.refuse_transforms((args, kwargs))
            if modes.dispatching():
                return self.as_operator(args, kwargs)
        if kwargs or self.signature.defaults:
            args, kwargs = self.signature.normalise(args, kwargs)
        for site in (sites := self._sites):
            if (result := site.enter(args, kwargs)) is not _ELSEWHERE:
                return result
        return self._first_call(args, kwargs, sites)

    def _first_call(self, args: Any, kwargs: dict[str, Any], tried: tuple[calls.Site, ...]) -> Any:
        """With arguments that none of the sites has taken."""
        modes.refuse_transforms()
        if any(map(arrays.is_stand_in, pytree.tree_leaves((args, kwargs)))):
            return self.as_operator(args, kwargs)
        invocation = self.prepare(args, kwargs)
        invocation.given()  # refuses specs
        with self._lock:
            if is_new := self._sites is tried:  # else another thread may have made the same
                self._sites = (calls.Site(self, args, kwargs, invocation.traced), *tried[: _MOST_SITES - 1])
            sites = self._sites
        for site in sites:
            if (result := site.enter(args, kwargs)) is not _ELSEWHERE:
                return result
        if is_new:
            raise TraceError(f"the arguments of {self.__name__} change as they are read", at=here())
        return self._first_call(args, kwargs, sites)

    def as_operator(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes the call through torch's dispatcher, for its modes and its tensors without data."""
        values, structure = pytree.flatten((args, kwargs))
        tensors = [x for x in values if isinstance(x, torch.Tensor | np.ndarray)]
        for x in tensors:
            arrays.check_kind(x, "an argument")
        updates = self.donated and modes.only_observed() and not any(map(arrays.is_stand_in, values))
        if updates or (modes.dispatching() and gives_numpy(values)):  # which an operator cannot do
            with modes.suspended():
                return self(*args, **kwargs)
        from tdsl.function import custom_op

        values = [
            arrays.to_torch(x) if isinstance(x, np.ndarray) else x.item() if isinstance(x, np.generic) else x
            for x in values
        ]
        return custom_op.call(self, *pytree.unflatten(structure, values))

    def _forget(self, traced: Traced) -> None:
        for site in self._sites:
            site.forget(traced)

    def prepare(self, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Invocation:
        """Checks the arguments, which may be specs, and finds or makes their trace."""
        values, structure = pytree.flatten(self.signature.normalise(args, kwargs or {}))
        return self.match(values, structure, any(getattr(x, "is_cuda", False) for x in values))

    def match(self, values: list[Any], structure: pytree.Structure, on_gpu: bool) -> Invocation:
        """`prepare`, for `(args, kwargs)` that are already flat."""
        leaves = self.signature.leaves(structure)
        autocast = (
            dtypes.lookup(calls.autocast_dtypes()[on_gpu]) if torch._C._is_any_autocast_enabled() else None
        )
        with trace.tracing(None):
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
            if (captures := traced.current()) is not None:
                return traced, captures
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


# Dynamo would compile `__get__` by itself into code that looks the method up again, without end.
_skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
eval_frame.set_code_exec_strategy(Function.__get__.__code__, _skip)


def _warn(message: str) -> None:
    place = here()
    warnings.warn_explicit(message, UserWarning, place.file, place.line)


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


def _eager(operation: Callable[..., Any]) -> Function:
    """One for each calling line, which its errors name, and for each back end that the environment picks.

    The operation keeps them, so that they end with it: `grad(f)` is one, and `f` may hold a model.
    """
    made = vars(operation).setdefault("_eager", {})
    if (key := (operation, here(), os.environ.get("TDSL_BACKEND"))) not in made:
        made.setdefault(key, Function(operation, EAGER))
    return made[key]


def run_eagerly(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs one of the language's operations on real tensors."""
    if _in_dynamo():
        from tdsl.function import custom_op

        return custom_op.call_operation(operation, args, kwargs)
    try:
        device = None if kwargs.get("device") is None else torch.device(kwargs["device"])
    except (RuntimeError, TypeError):
        raise ConfigError(f"{kwargs['device']!r} is not a device", at=here()) from None
    result = _eager(operation)(*args, **kwargs)
    if device is None:
        return result
    return pytree.tree_map(
        lambda x: (arrays.to_torch(x) if isinstance(x, np.ndarray) else x).to(device), result
    )
