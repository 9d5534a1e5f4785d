"""The path of a repeated call: a flat key for its arguments, and what to do with arguments of that key."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from tdsl.function import arrays
from tdsl.function.tracing import Invocation, Traced
from tdsl.ir import dtypes
from tdsl.lang import pytree

if TYPE_CHECKING:
    from tdsl.function.jit import Function


#: How many sets of sizes are remembered. Forgetting one costs a lookup, not a compilation.
_REMEMBERED = 4096
_Tensor = torch.Tensor

#: From the arguments' leaves to the function's result.
Call = Callable[[list[Any]], Any]


def scan(items: Iterable[Any], key: list[Any], values: list[Any], details: list[Any]) -> None:
    """Appends the leaves of `items` to `values`, their shapes or values to `details`, the rest to `key`."""
    for x in items:
        kind = type(x)
        if kind is _Tensor or issubclass(kind, _Tensor):
            key += (
                kind,
                x.dtype,
                x.is_cpu or x.device,
                x.requires_grad,
                x.is_contiguous() and not x.is_neg(),
            )
            details.append(x.shape)
        elif kind is float or kind is int:
            key.append(kind)
            details.append(x)
        elif isinstance(x, (tuple, list)):
            key += (kind, len(x))
            scan(x, key, values, details)
            continue
        elif isinstance(x, np.ndarray):
            key += (np.ndarray, x.dtype)
            details.append(x.shape)
        elif (parts := pytree.split(x)) is not None:
            key += (kind, parts[1])
            scan(parts[2], key, values, details)
            continue
        else:
            key.append(kind)
            details.append(x)
        values.append(x)


def _picker(positions: Sequence[int]) -> Callable[[list[Any]], Hashable]:
    return operator.itemgetter(*positions) if positions else len


class Route:
    """What to do with arguments of one key and one trace, whatever the sizes in their specs."""

    def __init__(self, function: Function, invocation: Invocation, details: list[Any]) -> None:
        traced, inputs, device = invocation.traced, invocation.inputs(), invocation.device()
        self._traced, self._device, self._numpy = traced, device, invocation.gives_numpy()
        wanted = tuple(n for n, x in enumerate(inputs) if getattr(x, "requires_grad", False))
        differentiated = bool(wanted) and torch.is_grad_enabled()
        self._program = (
            function.differentiable(traced, wanted) if differentiated else function.program(traced)
        )
        self._donated = () if differentiated else function.donations(traced)
        if differentiated and not set(function.donations(traced)) <= set(wanted):
            function.warn_of_copies("the call records gradients, which torch.no_grad() would stop")
        self._extra = [arrays.dense(c.value, device) if c.constant else c.value for c in traced.captures]
        inputs[len(traced.positions) :] = self._extra
        self._changes = [
            (n, change) for n, x in enumerate(inputs) if (change := _preparation(x, traced, n, device))
        ]
        tensors = {n: x for n, x in enumerate(inputs) if isinstance(x, torch.Tensor | np.ndarray)}
        dense = all(isinstance(x, _Tensor) and x.is_contiguous() and not x.is_neg() for x in tensors.values())
        #: The tensors among the inputs, if only an overlap can keep a donation from being taken as it is.
        self._plain = list(tensors) if dense and set(wanted).isdisjoint(self._donated) else []
        # Among other devices or arrays, a tensor's size decides whether it is a key, which goes anywhere.
        mixed = len({getattr(x, "device", device) for x in inputs}) > 1
        self._ranks = {
            i: len(details[i])
            for i in traced.pattern.shapes
            if traced.kinds[i].role == "tensor" and not (mixed and traced.kinds[i].dtype is dtypes.int64)
        }
        roles = [kind.role for kind in traced.kinds]
        self._fixed = _picker(
            [i for i, role in enumerate(roles) if role in ("tensor", "static") and i not in self._ranks]
        )
        self._fixed_details = self._fixed(details)

    def takes(self, details: list[Any]) -> bool:
        """Whether these differ from the first call's only in sizes that specs name."""
        same_ranks = all([len(details[i]) == rank for i, rank in self._ranks.items()])  # noqa: C419 (faster)
        return same_ranks and self._fixed(details) == self._fixed_details

    def call(self, details: list[Any]) -> Call:
        traced, positions = self._traced, self._traced.positions
        extra, changes, donated, plain = self._extra, self._changes, self._donated, self._plain
        known = traced.sizes([(int(x),) if k.role == "size" else x for k, x in zip(traced.kinds, details)])
        run = self._program.bind(known, self._device)
        pack = _giving_numpy(traced.packer(known)) if self._numpy else traced.packer(known)

        def prepared(values: list[Any]) -> Any:
            inputs = [values[i] for i in positions] + extra
            if donated and plain and arrays.apart([inputs[n] for n in plain]):
                increment_version([inputs[n] for n in donated])
            elif donated:
                _donate(inputs, donated)
            copies = {}
            for n, change in changes:
                given = inputs[n]
                inputs[n] = change(given)
                if inputs[n] is not given and n in donated:
                    copies[id(inputs[n])] = given
            results = run(*inputs)
            if copies:
                results = tuple(
                    arrays.written_back(x, copies[id(x)]) if id(x) in copies else x for x in results
                )
            return pack(results)

        ready = len(positions) == len(details) and not (extra or changes or donated)
        return (lambda values: pack(run(*values))) if ready else prepared


class Site:
    """The calls that have been made with one key."""

    def __init__(self, traced: Traced) -> None:
        #: Picks the details that tell calls apart: all but the run-time numbers.
        self.pick = _picker([i for i, kind in enumerate(traced.kinds) if kind.role != "number"])
        self.calls: dict[Hashable, Call] = {}
        self.routes: list[Route] = []
        self.captured: list[Any] = []
        self._rebound: list[Callable[[], bool]] = []
        self._captured_types = self._scan_captured()

    def add(self, route: Route, traced: Traced) -> None:
        self.routes.append(route)
        known = set(map(id, self.captured))
        self.captured += [c.value for c in traced.captures if not c.constant and id(c.value) not in known]
        self._rebound += traced.rebound
        self._captured_types = self._scan_captured()

    def remember(self, route: Route, details: list[Any]) -> Call:
        if len(self.calls) >= _REMEMBERED:
            self.calls.clear()
        call = self.calls[self.pick(details)] = route.call(details)
        return call

    def _scan_captured(self) -> list[Any]:
        types: list[Any] = []
        scan(self.captured, types, [], types)
        return types

    def is_stale(self) -> bool:
        """Whether a captured tensor has changed in more than its contents, or been replaced."""
        return self._scan_captured() != self._captured_types or any(moved() for moved in self._rebound)


def _preparation(value: Any, traced: Traced, n: int, device: torch.device) -> Callable[[Any], Any] | None:
    """What makes values like this one fit to be input `n`, if they need anything."""
    node = traced.graph.inputs[n]
    if node["by_value"] and node.dtype.is_float:
        return None if type(value) is float else float
    if node["by_value"]:
        return lambda x: arrays.integer(
            x, node["name"], traced.kinds[traced.positions[n]].dtype or node.dtype
        )
    if (
        not isinstance(value, torch.Tensor)
        or value.device != device
        or not value.is_contiguous()
        or value.is_neg()
    ):
        return lambda x: arrays.dense(x, device)
    return arrays.aligned if arrays.on_gpu(device) else None


def _donate(inputs: list[Any], donated: Sequence[int]) -> None:
    """Copies the donations whose memory is not free to take, and tells torch that the others change."""
    shared = arrays.overlapping(inputs)
    for n in donated:
        if isinstance(inputs[n], np.ndarray):
            inputs[n] = inputs[n].copy() if n in shared else inputs[n]
        elif n in shared or inputs[n].requires_grad:
            inputs[n] = inputs[n].detach().clone(memory_format=torch.contiguous_format)
    increment_version([inputs[n] for n in donated if isinstance(inputs[n], torch.Tensor)])


def _giving_numpy(pack: Callable[[Sequence[Any]], Any]) -> Callable[[Sequence[Any]], Any]:
    return lambda results: pack([arrays.to_numpy(x) for x in results])
