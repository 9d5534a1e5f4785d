"""`tdsl.jit`: a function that is traced once per kind of arguments, and bound once per set of sizes."""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

from tdsl.function import arrays, calls, functorch, modes
from tdsl.function.definition import EAGER, Definition, Options
from tdsl.function.tracing import Traced, gives_numpy
from tdsl.ir import Graph, here
from tdsl.ir.errors import ConfigError, TraceError
from tdsl.lang import pytree, trace
from tdsl.lang.operands import Array
from tdsl.runtime.counts import Counts

if TYPE_CHECKING:
    from tdsl.plan import Plan

_MOST_SITES = 64

# Looked up once, since a whole call takes a few microseconds.
_in_dynamo = torch.compiler.is_dynamo_compiling
_running_trace = trace.active.get
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforms = torch._C._are_functorch_transforms_active
_ELSEWHERE = calls.ELSEWHERE


class Function(Definition):
    """A jitted function."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, options)
        self._sites: tuple[calls.Site, ...] = ()
        # Dynamo takes a method only if a plain function is behind it.
        self._method: Any = functools.wraps(self, updated=())(lambda *args, **kwargs: self(*args, **kwargs))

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
            modes.refuse_tracing()
            if (result := self._under_transforms(args, kwargs)) is not _ELSEWHERE:
                return result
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
        modes.refuse_tracing()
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
            raise TraceError._here(f"the arguments of {self.__name__} change as they are read")
        return self._first_call(args, kwargs, sites)

    def _under_transforms(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call under `torch.func` or forward mode. An ordinary one serves if they see no input."""
        active = _transforms()
        if not active and forward_ad._current_level < 0:
            return _ELSEWHERE
        with functorch.outside():
            invocation = self.prepare(args, kwargs)
            traced, inputs = invocation.traced, invocation.given()
            if not any(map(functorch.is_transformed, inputs)):
                return self(*args, **kwargs) if active else _ELSEWHERE
        if traced.changes:
            raise TraceError._here(
                f"torch cannot transform {self.__name__}, which changes buffers or draws random numbers",
                "Make it from a module in evaluation mode.",
            )
        device = invocation.device()
        for n, node in enumerate(traced.graph.inputs):
            if node.by_value and (change := calls.preparation(inputs[n], (), traced, n, device)):
                inputs[n] = change(inputs[n])
        call = functorch.Sized(self.transformable(traced), invocation.sizes, device)
        return traced.packer(invocation.sizes)(call(*inputs))

    def as_operator(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes the call through torch's dispatcher, for its modes and its tensors without data."""
        values, structure = pytree.flatten((args, kwargs))
        tensors = [x for x in values if isinstance(x, Array)]
        for x in tensors:
            arrays.check_kind(x, "an argument")
        updates = self.donated and modes.only_observed() and not any(map(arrays.is_stand_in, values))
        if updates or (modes.dispatching() and gives_numpy(values)):  # which an operator cannot do
            with modes.suspended():
                return self(*args, **kwargs)
        from tdsl.function import custom_op

        values = [x.item() if isinstance(x, np.generic) else arrays.to_tensor(x) for x in values]
        return custom_op.call(self, *pytree.unflatten(structure, values))

    def _forget(self, traced: Traced) -> None:
        for site in self._sites:
            site.forget(traced)

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph for these arguments. A spec may stand for a tensor."""
        return self.prepare(args, kwargs).traced.graph

    def lower(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
        """The plan for `target`, by default where the arguments would run. A spec may stand for a tensor."""
        from tdsl.function.export import write_module
        from tdsl.runtime.triton import device_target

        invocation = self.prepare(args, kwargs)
        if not target and (device := invocation.device()).type == "cuda":
            target = device_target(device).name
        target = target or ("cuda:90" if self.settings.backend in ("triton", "interpret") else "cpu")
        orders = self.orders(invocation)
        plan = self.program(invocation.traced, orders).plan(invocation.sizes, target)
        exporter = functools.partial(write_module, invocation, orders, self.signature.python)
        given = (
            x for n, x in enumerate(invocation.described()) if isinstance(x, Array) and n not in dict(orders)
        )
        copied = (x for x in given if not (x.is_contiguous() if torch.is_tensor(x) else x.flags.c_contiguous))
        return replace(plan, exporter=exporter, copied_bytes=sum(x.nbytes for x in copied))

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
        found = dotted(sys.modules.get(self.__module__), name)
        return name if found is self else (Function, (self.function, self.options))


def dotted(owner: Any, path: str) -> Any:
    """The attribute at a path such as "Model.step", or None."""
    return functools.reduce(lambda found, name: getattr(found, name, None), path.split("."), owner)


# Dynamo would compile `__get__` by itself into code that looks the method up again, without end.
_skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
eval_frame.set_code_exec_strategy(Function.__get__.__code__, _skip)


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
    constant: Any = (),
) -> Any:
    """Compiles `fn` to fused kernels when it is called. Also works as `@jit` and `@jit(...)`."""
    options = Options(specs, example, backend, tune, tuning_cache, donate, disable, checks, tf32, constant)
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
        raise ConfigError._here(f"{kwargs['device']!r} is not a device") from None
    result = _eager(operation)(*args, **kwargs)
    if device is None:
        return result
    return pytree.tree_map(lambda x: arrays.to_tensor(x).to(device), result)
