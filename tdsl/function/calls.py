"""The path of a repeated call: generated checks that know its arguments again, and what to do with them."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version
from torch.nn.utils.parametrize import is_parametrized

from tdsl.function import arrays, modes, warming
from tdsl.function.autograd import Differentiable
from tdsl.function.definition import Definition
from tdsl.function.orders import Order, memory_order, permuted, restored
from tdsl.function.straight import Checks
from tdsl.function.traces import MOST_STATES
from tdsl.function.tracing import Invocation, Traced, gives_numpy, static_key
from tdsl.ir import Sizes, dtypes
from tdsl.ir.errors import CacheMiss
from tdsl.lang import pytree
from tdsl.lang.operands import Array

#: How many sets of sizes, and how many routes, a site remembers. Forgetting one costs no compilation.
_MOST_CALLS = 4096
_MOST_ROUTES = 1024
#: What a site gives for arguments that are not its own.
ELSEWHERE = object()

#: For each leaf of the arguments, its shape, its value if that is static or a size, or `()` for a number.
Details = tuple[Any, ...]
#: `Route.read`, what takes the graph's inputs to its outputs, what takes those to the result, and the trace.
Call = tuple[Callable[[], Any], Callable[..., Any], Callable[[Sequence[Any]], Any], Traced]


def _leaves(checks: Checks, x: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Checks that `x` has the structure and the types of `tree`. Gives each leaf with its variable."""
    if isinstance(tree, torch.nn.Module) and is_parametrized(tree):  # its class refers to it
        checks.need(f"type({x}) is {checks.constant(weakref.ref(type(tree)))}()")
    else:
        checks.need(f"type({x}) is {checks.constant(type(tree))}")
    if (parts := pytree.split(tree)) is None:
        yield x, tree
        return
    _, keys, children = parts
    if isinstance(tree, tuple | list):
        checks.need(f"len({x}) == {len(keys)}")
        steps = [f"[{n}]" for n in range(len(keys))]
    elif pytree.fields(type(tree), tree) is None and tree is not None:
        checks.need(f"tuple({x}) == {checks.constant(keys)}")
        steps = [f"[{checks.constant(key)}]" for key in keys]
    else:
        steps = [f".{key}" for key in keys]
    for step, child in zip(steps, children):
        yield from _leaves(checks, checks.let(x + step), child)


def _condition(checks: Checks, tensor: torch.Tensor) -> str:
    """That `x` is like this one in all that a route depends on but the type, the dtype and the shape."""
    place = "x.is_cpu" if tensor.is_cpu else f"x.device == {checks.constant(tensor.device)}"
    kind = f"{place} and {'' if tensor.requires_grad else 'not '}x.requires_grad"
    if arrays.is_plain(tensor):
        return f"{kind} and {arrays.plain_condition('x', tensor.device, tensor.itemsize)}"
    laid = f"{kind} and {checks.constant(memory_order)}(x) == {(order := memory_order(tensor))}"
    return laid if order else f"{laid} and not {checks.constant(arrays.is_plain)}(x)"


def _check_array(checks: Checks, x: str, array: np.ndarray) -> None:
    checks.need(f"{x}.dtype == {checks.constant(array.dtype)}")
    if array.flags.c_contiguous:
        checks.need(f"{x}.flags.c_contiguous")
    else:
        checks.need(f"{checks.constant(memory_order)}({x}) == {memory_order(array)}")


class Site:
    """The calls that have been made with arguments of one structure, dtype, device and layout."""

    def __init__(self, function: Definition, args: Any, kwargs: dict[str, Any], traced: Traced) -> None:
        self._function = function
        self._calls: dict[Details, tuple[Call, ...]] = {}
        self._routes: tuple[Route, ...] = ()
        checks = Checks()
        checks.need(f"{'' if torch.is_grad_enabled() else 'not '}{checks.constant(torch.is_grad_enabled)}()")
        if torch._C._is_any_autocast_enabled():
            checks.need(
                f"{checks.constant(modes.autocast_dtypes)}() == {checks.constant(modes.autocast_dtypes())}"
            )
        else:
            checks.need(f"not {checks.constant(torch._C._is_any_autocast_enabled)}()")
        checks.need(f"len(args) == {len(args)}" + ("" if kwargs else " and not kwargs"))
        leaves = [leaf for n, x in enumerate(args) for leaf in _leaves(checks, checks.let(f"args[{n}]"), x)]
        leaves += _leaves(checks, "kwargs", kwargs) if kwargs else ()
        details = []
        for (x, value), kind in zip(leaves, traced.kinds):
            if isinstance(value, np.ndarray):
                _check_array(checks, x, value)
            elif isinstance(value, torch.Tensor):
                dtype = checks.constant(value.dtype)
                checks.need_of(x, f"x.dtype is {dtype} and {_condition(checks, value)}")
            if kind.role == "static" and (key := static_key(value)):
                x = f"{checks.constant(key)}({x})"
            details.append({"tensor": f"{x}.shape", "number": "()"}.get(kind.role, x))
        found = checks.let(f"({''.join(f'{text}, ' for text in details)})")
        calls = checks.let(f"{checks.constant(self._calls)}.get({found}, ())")
        inputs = "".join(f"{leaves[i][0]}, " for i in traced.positions)
        #: Makes a call with `(args, kwargs)`, or gives `ELSEWHERE`.
        self.enter = checks.function(
            "args, kwargs",
            ELSEWHERE,
            f"for read, run, pack, _ in {calls}:",
            f"  if (captured := read()): return pack(run({inputs}*captured))",
            f"  if captured is not None: return pack(run({inputs}))",
            f"return {checks.constant(self._learn)}(args, kwargs, {found}, ({inputs}))",
        )

    def _learn(self, args: Any, kwargs: dict[str, Any], details: Details, inputs: Sequence[Any]) -> Any:
        """The first call with these sizes, or in this state."""
        modes.refuse_tracing()
        for route in self._routes:
            if route.takes(details) and (captured := route.read()) is not None:
                break
        else:
            invocation = self._function.prepare(args, kwargs)
            route = Route(self._function, invocation, details)
            captured = [route.constants.get(n, c.value) for n, c in enumerate(invocation.captures)]
            self._routes = (route, *self._routes[: _MOST_ROUTES - 1])
        try:
            _, run, pack, _ = call = route.call(details)
        except CacheMiss as miss:
            raise warming.advise(miss, self._function, args, kwargs) from None
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        self._calls[details] = (call, *self._calls.get(details, ())[: MOST_STATES - 1])
        return pack(run(*inputs, *captured))

    def forget(self, traced: Traced) -> None:
        """Drops what was made from a trace. The garbage collector may call this at any time."""
        self._routes = tuple(route for route in self._routes if route.traced is not traced)
        for details, calls in self._calls.copy().items():
            if kept := tuple(call for call in calls if call[-1] is not traced):
                self._calls[details] = kept
            else:
                self._calls.pop(details, None)


class Route:
    """What to do with arguments of one site and one trace, whatever the sizes in their specs."""

    def __init__(self, function: Definition, invocation: Invocation, details: Details) -> None:
        traced, inputs, device = invocation.traced, invocation.given(), invocation.device()
        self.traced, self._device, self._numpy = traced, device, gives_numpy(invocation.values)
        wanted = arrays.requiring_grad(inputs)
        differentiated = bool(wanted) and torch.is_grad_enabled()
        self._orders, self._frozen = function.orders(invocation), function.settings.tune == "frozen"
        #: For the inputs as they lie, and for contiguous ones.
        self._program, self._contiguous = (
            function.differentiable(traced, wanted, orders)
            if differentiated
            else function.program(traced, orders)
            for orders in (self._orders, ())
        )
        donated = function.donations(traced)
        self._donated = () if differentiated else donated
        if differentiated and not set(donated) <= set(wanted):
            function.warn_of_copies("the call records gradients, which torch.no_grad() would stop")
        captures = invocation.captures
        self.constants = {n: arrays.dense(c.value, device) for n, c in enumerate(captures) if c.constant}
        for n, constant in self.constants.items():
            inputs[len(traced.positions) + n] = constant
        #: Gives the captured inputs, or None if this route does not fit the present state.
        self.read = self._reader(invocation)
        order_of = dict(self._orders)
        changes = (preparation(x, order_of.get(n, ()), traced, n, device) for n, x in enumerate(inputs))
        weights = function.constants(traced)
        self._changes = [
            (n, _remembering(change) if n in weights else change)
            for n, change in enumerate(changes)
            if change
        ]
        tensors = {n: x for n, x in enumerate(inputs) if isinstance(x, Array)}
        #: The tensors whose memory must be looked into before anything touches it.
        self._odd = [n for n, x in tensors.items() if isinstance(x, torch.Tensor) and not arrays.is_plain(x)]
        dense = not self._odd and not any(isinstance(x, np.ndarray) for x in inputs)
        #: The tensors among the inputs, if only an overlap can keep a donation from being taken as it is.
        self._plain = (
            list(tensors) if self._donated and dense and set(wanted).isdisjoint(self._donated) else []
        )
        # Among other devices or arrays, a tensor's size decides whether it is a key, which goes anywhere.
        mixed = len({getattr(x, "device", device) for x in inputs}) > 1
        self._ranks = {
            i: len(details[i])
            for i in traced.pattern.shapes
            if traced.kinds[i].role == "tensor" and not (mixed and traced.kinds[i].dtype is dtypes.int64)
        }
        fixed = [
            i for i, k in enumerate(traced.kinds) if k.role in ("tensor", "static") and i not in self._ranks
        ]
        self._fixed: Callable[[Details], Hashable] = operator.itemgetter(*fixed) if fixed else len
        self._fixed_details = self._fixed(details)

    def _reader(self, invocation: Invocation) -> Callable[[], Any]:
        checks, variables = Checks(), []
        # Under torch.jit.trace an axis's size is a tensor, for which no call is found.
        if not any(isinstance(x, torch.Tensor) and x.ndim for x in invocation.values):
            checks.need(f"not {checks.constant(torch._C._is_tracing)}()")
        if not any(isinstance(x, Array) for x in invocation.values) and not any(
            isinstance(capture.value, torch.Tensor) for capture in invocation.captures
        ):
            checks.need(f"{checks.constant(torch.get_default_device)}() == {checks.constant(self._device)}")
        if not (checks or invocation.captures):
            return self.traced.guard.read
        captured = checks.let(f"{checks.constant(self.traced.guard.read)}()")
        checks.need(f"{captured} is not None")
        for n, (value, _, constant, _) in enumerate(invocation.captures):
            x = checks.constant(self.constants[n]) if constant else checks.let(f"{captured}[{n}]")
            variables.append(x)
            if isinstance(value, torch.Tensor):
                checks.need(f"type({x}) is {checks.constant(type(value))}")
                checks.need_of(x, _condition(checks, value))
        return checks.function("", None, f"return ({''.join(f'{x}, ' for x in variables)})")

    def takes(self, details: Details) -> bool:
        """Whether these differ from the first call's only in sizes that specs name."""
        same_ranks = all([len(details[i]) == rank for i, rank in self._ranks.items()])  # noqa: C419 (faster)
        return same_ranks and self._fixed(details) == self._fixed_details

    def _bind(self, sizes: Sizes) -> Callable[..., Any]:
        """A frozen call copies its inputs if only the kernels for contiguous ones have been compiled."""
        from tdsl.autotune.tuner import is_recording  # which `import tdsl` need not wait for

        program, device, orders = self._program, self._device, self._orders
        if orders and is_recording():  # so that a warmed cache serves every layout
            self._contiguous.bind(sizes, device)
        elif orders and self._frozen:
            with suppress(CacheMiss):
                if isinstance(program, Differentiable):  # after the forward it would be too late
                    program.bind_backward(sizes, device)
                return program.bind(sizes, device)
            with suppress(CacheMiss):
                run = self._contiguous.bind(sizes, device)
                return lambda *inputs: run(*restored(inputs, orders))
        return program.bind(sizes, device)

    def call(self, details: Details) -> Call:
        traced, changes, donated = self.traced, self._changes, self._donated
        plain, odd = self._plain, self._odd
        known = traced.sizes([(int(x),) if k.role == "size" else x for k, x in zip(traced.kinds, details)])
        run = self._bind(known)
        packed = traced.packer(known)
        pack = (lambda results: packed([dtypes.to_numpy(x) for x in results])) if self._numpy else packed

        apart: list[int] = []  # addresses at which tensors of these sizes have been seen not to overlap

        def lie_apart(inputs: list[Any]) -> bool:
            nonlocal apart
            if (starts := [inputs[n].data_ptr() for n in plain]) != apart:
                if arrays.overlapping([(start, inputs[n].nbytes, n) for start, n in zip(starts, plain)]):
                    return False
                apart = starts
            return True

        def prepared(*values: Any) -> Any:
            inputs = list(values)
            if plain and lie_apart(inputs):
                increment_version([inputs[n] for n in donated])
            elif donated:
                for n in odd:
                    inputs[n] = arrays.readable(inputs[n], traced.input_name(n))
                _donate(inputs, donated)
            copies = {}
            for n, change in changes:
                given = inputs[n]
                inputs[n] = change(given)
                if inputs[n] is not given and n in donated:
                    copies[id(inputs[n])] = given
            results = run(*inputs)
            if not copies:
                return results
            return tuple(arrays.written_back(x, copies[id(x)]) if id(x) in copies else x for x in results)

        whole = prepared if changes or donated else run
        if traced.changes:
            whole = traced.changes.around(whole, isinstance(self._program, Differentiable))
        return self.read, whole, pack, traced


def preparation(
    value: Any, order: Order, traced: Traced, n: int, device: torch.device
) -> Callable[[Any], Any] | None:
    """What makes values like this one fit to be input `n`, if they need anything."""
    node = traced.graph.inputs[n]
    if node.by_value and node.dtype.is_float:
        return None if type(value) is float else float
    if node.by_value:
        return lambda x: arrays.integer(
            x, node["name"], traced.kinds[traced.positions[n]].dtype or node.dtype
        )
    if isinstance(value, torch.Tensor) and value.device == device and arrays.is_plain(value):
        return None
    if isinstance(value, torch.Tensor) and value.device == device and order:
        return operator.methodcaller("permute", order)
    name = traced.input_name(n)
    return lambda x: arrays.dense(permuted(x, order), device, name)


def _remembering(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What is kept for a weight goes by the caller's own, and not by the copy that each call makes."""
    from tdsl.runtime.keeping import standing_for  # which `import tdsl` need not wait for

    return lambda given: standing_for(change(given), given)


def _donate(inputs: list[Any], donated: Sequence[int]) -> None:
    """Copies the donations whose memory is not free to take, and tells torch that the others change."""
    tensors = {n: x for n, x in enumerate(inputs) if isinstance(x, Array)}
    shared = arrays.overlapping([(*arrays.span(x), n) for n, x in tensors.items()])
    for n in donated:
        if isinstance(inputs[n], np.ndarray):
            inputs[n] = inputs[n].copy() if n in shared else inputs[n]
        elif n in shared or inputs[n].requires_grad:
            inputs[n] = inputs[n].detach().clone(memory_format=torch.contiguous_format)
    increment_version([inputs[n] for n in donated if isinstance(inputs[n], torch.Tensor)])
