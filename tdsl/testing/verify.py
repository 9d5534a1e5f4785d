"""Compares one call with the reference, element by element."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tdsl.fp16.tolerance import Tolerances, bounds, least_tolerance, resolution
from tdsl.function import state
from tdsl.function.jit import Function, jit
from tdsl.function.tracing import Array, Invocation
from tdsl.ir import Graph, Hints, Node, control, dtypes
from tdsl.ir.errors import NumericsError
from tdsl.lang import finfo, pytree
from tdsl.lang.tensor import Tensor
from tdsl.passes import pipeline
from tdsl.testing.differences import check_gradients

#: The widest tolerance that still checks an element, as a share of its value.
_WIDEST = 0.25


@dataclass(frozen=True)
class Report:
    #: The greatest distance of a finite element from the reference.
    max_error: float = 0.0
    #: The greatest share of its own tolerance that an element used.
    tolerance_used: float = 0.0
    elements: int = 0
    #: The elements whose tolerance is so wide that a wrong value could have passed.
    unchecked: int = 0

    def __add__(self, other: Report) -> Report:
        return Report(
            max(self.max_error, other.max_error),
            max(self.tolerance_used, other.tolerance_used),
            self.elements + other.elements,
            self.unchecked + other.unchecked,
        )

    def __str__(self) -> str:
        text = f"{self.elements:,} elements, {self.unchecked:,} unchecked, max error {self.max_error:.3g}"
        if self.unchecked == self.elements:
            return text
        return f"{text}, {self.tolerance_used:.0%} of the tolerance used"

    def warn_if_mostly_unchecked(self, name: str) -> None:
        if 2 * self.unchecked > self.elements:
            warnings.warn(
                f"{self.unchecked:,} of the {self.elements:,} elements that {name} gave are unchecked: "
                "rounding alone could move them so far that a wrong value would pass. tdsl.fp16.audit may "
                "find where digits are lost; or try float32, fewer layers, or data nearer to zero.",
                stacklevel=3,
            )


def verify(fn: Callable[..., Any], /, *args: Any, backend: str | None = None, **kwargs: Any) -> Report:
    """Calls `fn` and compares its results with `fn.reference`, within a tolerance for each element.

    Raises `NumericsError` if one is outside, and warns if most tolerances are too wide to mean anything.
    The arguments are left as they are, even if donated.
    """
    function = jitted(fn, backend)
    report = Expectation(function, args, kwargs).compare(call(function, args, kwargs))
    report.warn_if_mostly_unchecked(function.__name__)
    return report


def jitted(fn: Callable[..., Any], backend: str | None = None) -> Function:
    if not isinstance(fn, Function):
        return jit(fn, backend=backend, tune="off")
    return fn if backend is None else fn.with_options(backend=backend)


def call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> list[np.ndarray]:
    """The tensors that a call returns. It gets copies of what it would overwrite."""
    args, kwargs = function.spared(args, kwargs)
    invocation = function.prepare(args, kwargs)
    with (
        torch.no_grad(),
        state.restoring([invocation.described()[n] for n in invocation.traced.changes.updated]),
    ):
        results = pytree.tree_leaves(function(*args, **kwargs))
    return [dtypes.to_numpy(x) for x in results if isinstance(x, Array)]


class Expectation:
    """What a call should give. Making one raises what the reference raises."""

    def __init__(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.invocation: Invocation = function.prepare(args, kwargs)
        traced = self.invocation.traced
        self.graph, self.sizes = traced.graph, self.invocation.sizes
        self.inputs = [dtypes.to_numpy(x) for x in self.invocation.inputs()]
        self.truth = [x for x in pytree.tree_leaves(self.invocation.reference()) if isinstance(x, np.ndarray)]
        # Attention, and above all its gradient, rounds at other places than the operations that spell it.
        self.hints = Hints(self.sizes)
        lowered = self._lowered(function.settings.disable)
        self.bounds = bounds(lowered, self.inputs, self.sizes, function.options.tf32)
        if control.contains(lowered, "attend"):
            self._allow_for_cancelled_terms(function.options.tf32)
            for exact, tolerance in zip(self.truth, self.bounds.tolerance):
                tolerance[np.isnan(exact)] = math.inf  # attention need not pass on a NaN that is masked
        paths = pytree.paths(traced.structure, "the result")
        self.names = [path for path, result in zip(paths, traced.results) if result is Tensor]

    def _lowered(self, disable: Collection[str]) -> Graph:
        return pipeline.optimise(self.graph, self.hints, disable, last="pad_runtime_sizes")

    def _allow_for_cancelled_terms(self, tf32: bool) -> None:
        """Attention drops what is added to a whole row, where the reference leaves a rounding error. Its
        gradient also rounds by a cast, at which even the exact run may overflow.
        """
        triples = zip(self.truth, self.bounds.exact, self.bounds.tolerance)
        with np.errstate(all="ignore"):
            apart = (np.isfinite(a) & ~(np.abs(a - b) <= r / 2) for a, b, r in triples if a.dtype.kind == "f")
            if any(where.any() for where in apart):
                spelled = bounds(self._lowered({"recognise_attention"}), self.inputs, self.sizes, tf32)
                for tolerance, other in zip(self.bounds.tolerance, spelled.tolerance):
                    np.maximum(tolerance, other, out=tolerance)

    def compare(
        self, results: Sequence[np.ndarray], truth: Sequence[np.ndarray] | None = None, finite: bool = True
    ) -> Report:
        """With `finite`, an overflow on the way does not excuse a result that is not finite."""
        wanted = replace(self.bounds, exact=list(self.truth if truth is None else truth))
        return compare(results, wanted, self.graph.outputs, self.names, finite)

    def check_gradients(self) -> None:
        check_gradients(self.graph, self.inputs, self.sizes)

    def check_types(self, results: Sequence[np.ndarray]) -> None:
        for result, node, name in zip(results, self.graph.outputs, self.names, strict=True):
            if dtypes.lookup(result.dtype) is not node.dtype:
                raise NumericsError(
                    f"{name} is {result.dtype}, but was traced as {node.type}", at=node.location
                )


def compare(
    results: Sequence[np.ndarray],
    wanted: Tolerances,
    nodes: Sequence[Node],
    names: Sequence[str],
    finite: bool,
) -> Report:
    report = Report()
    for result, exact, tolerance, node, name in zip(
        results, wanted.exact, wanted.tolerance, nodes, names, strict=True
    ):
        if result.shape != exact.shape:
            message = f"{name} has the shape {list(result.shape)}, not {list(exact.shape)}"
            raise NumericsError(message, at=node.location)
        with np.errstate(all="ignore"):
            error = _errors(result, exact, tolerance, node.dtype)
            used = np.where((error == 0) | np.isinf(tolerance), 0, error / tolerance)
            lost = np.isinf(error) & (finite and bool(wanted.overflows))
            lost &= np.isfinite(exact.astype(node.dtype.numpy))
        if (wrong := (used > 1) | lost).any():
            worst = np.unravel_index(np.argmax(np.where(lost, math.inf, used)), used.shape)
            place = f"{name}{list(map(int, worst)) or ''}"
            advice = [f"the tolerance there is {tolerance[worst]:.3g}; tdsl.testing.bisect finds the cause."]
            if lost.any():
                places = ((dtype, x.location) for dtype, x in wanted.overflows.items())
                advice = [f"a value overflows {dtype} at {line}: {line.text}" for dtype, line in places]
                advice.append("tdsl.fp16.audit says how to avoid that.")
            raise NumericsError(
                f"{place} is {result[worst].item():.9g}, but should be {exact[worst].item():.9g}",
                f"{wrong.sum():,} of {wrong.size:,} elements of {node.type} are wrong",
                *advice,
                at=node.location,
            )
        largest = float(error.max(initial=0, where=np.isfinite(error)))
        unchecked = int(_too_wide(exact, tolerance, node.dtype).sum())
        report += Report(largest, float(used.max(initial=0)), used.size, unchecked)
    return report


def _too_wide(exact: np.ndarray, tolerance: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    """Where a tolerance is large beside the element's value, unless that value is merely near zero.

    It is that if most of the elements with about as wide a tolerance, or a wider one, are tight. Those that
    nothing disturbs, such as a mask's, have no say.
    """
    exact = exact.astype(np.float64)
    endless = ~np.isfinite(tolerance)
    loose = ~endless & (tolerance > np.maximum(_WIDEST * np.abs(exact), resolution(dtype)))
    if not loose.any():
        return endless
    tight = ~endless & (tolerance <= _WIDEST * np.abs(exact)) & (tolerance > least_tolerance(exact, dtype))

    def as_wide(among: np.ndarray) -> np.ndarray:
        widths = np.sort(tolerance[among])
        return len(widths) - np.searchsorted(widths, tolerance[loose] / 4)

    unchecked = np.array(endless)
    unchecked[loose] = as_wide(tight) <= as_wide(loose)
    return unchecked


def _errors(result: np.ndarray, exact: np.ndarray, tolerance: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    """0 where both are NaN or a result rightly overflowed; inf where only one is finite."""
    if not dtype.is_float:
        return np.where(
            result == exact, 0, np.maximum(np.abs(np.subtract(result, exact, dtype=np.float64)), 1)
        )
    result = result.astype(np.float64)
    if dtype is dtypes.float8_e4m3fn:  # it saturates
        exact = np.clip(exact, -finfo(dtype).max, finfo(dtype).max)
    error = np.abs(result - exact)
    if np.isfinite(error).all():
        return np.asarray(error)
    farthest = exact + np.sign(result) * np.where(np.isfinite(tolerance), tolerance, 0)
    agree = (result == farthest.astype(dtype.numpy).astype(np.float64)) & np.isinf(result)
    agree |= np.isnan(result) & np.isnan(exact)
    return np.where(agree, 0, np.nan_to_num(error, nan=math.inf, posinf=math.inf))
