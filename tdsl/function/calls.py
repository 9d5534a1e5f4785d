"""The path of a repeated call: a flat key for its arguments, and what to do with arguments of that key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from tdsl.function import arrays
from tdsl.function.autograd import Run
from tdsl.function.tracing import Invocation, Traced
from tdsl.lang import pytree

if TYPE_CHECKING:
    from tdsl.function.jit import Function


def scan(items: Iterable[Any], key: list[Any], values: list[Any]) -> None:
    """Appends the leaves of `items` to `values`, and to `key` what a `Call` relies on but static values."""
    for x in items:
        kind = type(x)
        if isinstance(x, torch.Tensor):
            key += (x.shape, x.dtype, x.device, x.requires_grad, x.is_contiguous() and not x.is_neg())
        elif kind is float or kind is int:
            key.append(kind)
        elif isinstance(x, np.ndarray):
            key += (np.ndarray, x.shape, x.dtype)
        elif (parts := pytree.split(x)) is not None:
            key += (kind, parts[1])
            scan(parts[2], key, values)
            continue
        else:
            key.append(kind)
        values.append(x)


class Call:
    """A compiled program with every decision made that the arguments' key determines."""

    #: From the arguments' leaves to the function's result.
    run: Callable[[list[Any]], Any]

    def __init__(self, function: Function, invocation: Invocation) -> None:
        traced, inputs, device = invocation.traced, invocation.inputs(), invocation.device()
        self._traced = traced
        self.captured = [capture.value for capture in traced.captures if not capture.constant]
        self._captured_key = self._scan_captured()
        wanted = tuple(n for n, x in enumerate(inputs) if getattr(x, "requires_grad", False))
        donated: tuple[int, ...] = ()
        if wanted and torch.is_grad_enabled():
            run = function.differentiable(traced, wanted).bind(invocation.sizes, device)
        else:
            run = function.program(traced).bind(invocation.sizes, device)
            donated = function.donations(traced)
        if invocation.gives_numpy():
            run = _giving_numpy(run)
        extra = [arrays.dense(c.value, device) if c.constant else c.value for c in traced.captures]
        inputs[len(traced.positions) :] = extra
        changes = [
            (n, change) for n, x in enumerate(inputs) if (change := _preparation(x, traced, n, device))
        ]
        pack, positions = traced.packer(invocation.sizes), traced.positions

        def prepared(values: list[Any]) -> Any:
            inputs = [values[i] for i in positions] + extra
            if donated:
                _donate(inputs, donated)
            for n, change in changes:
                inputs[n] = change(inputs[n])
            return pack(run(*inputs))

        ready = len(positions) == len(invocation.values) and not (extra or changes or donated)
        self.run = (lambda values: pack(run(*values))) if ready else prepared

    def _scan_captured(self) -> list[Any]:
        key: list[Any] = []
        scan(self.captured, key, [])
        return key

    def is_stale(self) -> bool:
        """Whether a captured tensor has changed in more than its contents, or been replaced."""
        return self._scan_captured() != self._captured_key or any(moved() for moved in self._traced.rebound)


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
    return None if device.type == "cpu" else arrays.aligned


def _donate(inputs: list[Any], donated: Sequence[int]) -> None:
    """Copies the donations whose memory is not free to take, and tells torch that the others change."""
    shared = arrays.overlapping(inputs)
    for n in donated:
        if isinstance(inputs[n], np.ndarray):
            inputs[n] = inputs[n].copy() if n in shared else inputs[n]
        elif n in shared or inputs[n].requires_grad:
            inputs[n] = inputs[n].detach().clone(memory_format=torch.contiguous_format)
    increment_version([inputs[n] for n in donated if isinstance(inputs[n], torch.Tensor)])


def _giving_numpy(run: Run) -> Callable[..., Any]:
    return lambda *inputs: [arrays.to_numpy(x) for x in run(*inputs)]
