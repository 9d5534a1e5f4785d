"""Finds where 16 bits hurt on given data, by watching the reference as it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tdsl.ir import DType, Location, Node, dtypes
from tdsl.ir.errors import Error
from tdsl.lang import finfo, pytree, trace

#: A value underflows when it loses this many bits; a tensor, when this share of its values do.
_LOST_BITS, _SHARE = 4, 0.05
#: A difference cancels when it is this many bits smaller than its terms: those of 16 bits, and those of 32.
_CANCELLED_HALF, _CANCELLED_WIDE = 6, 12

_PRODUCTS = ("contract", "grouped_rows", "grouped_sums")
_FLOAT32_MAX = finfo(dtypes.float32).max

_RESULT, _CAST, _OPERAND = "this result", "this astype", "an operand of this contraction"
_TOO_LARGE = {
    _RESULT: "Return it as float32 (.astype(tdsl.float32)) or bfloat16, or scale it down.",
    _CAST: "Scale it down first, or use bfloat16 or float32.",
    _OPERAND: "Scale it down before the contraction and back afterwards, or use bfloat16 or float32.",
}
_TOO_SMALL = "Scale it up (for gradients, with tdsl.fp16.LossScale), or use bfloat16 or float32."
_KEEP_WIDE = "Keep the terms in float32 up to here, or take out what they share before they are rounded."
_CENTRE = "Centre the values before they are multiplied or summed, as tdsl.var does."
_SHIFT = "Subtract the maximum first, as tdsl.logsumexp does."


@dataclass(frozen=True)
class Finding:
    #: "overflow", "underflow" or "cancellation".
    kind: str
    location: Location
    detail: str
    advice: str

    def __str__(self) -> str:
        return str(Error(f"{self.kind}: {self.detail}", self.advice, at=self.location))


def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Finding]:
    """Where values overflow, underflow or cancel on these arguments: at most one of each kind for a line."""
    function: Any = fn if hasattr(fn, "prepare") else trace.hooks.jit(fn)
    invocation, auditor = function.prepare(args, kwargs), _Auditor()
    results = [x for x in pytree.tree_leaves(invocation.reference(auditor)) if isinstance(x, np.ndarray)]
    with np.errstate(all="ignore"):
        for node, value in zip(invocation.traced.graph.outputs, results):
            auditor.rounding(value, node.dtype, node, _RESULT)
    return list(auditor.findings.values())


def _has_16_bits(node: Node) -> bool:
    """Whether the value was stored in 16 bits, or summed from products of such."""
    while node.primitive.moves or (node.op == "convert" and node.args[0].dtype.is_narrow):
        if node.op == "concat":
            return all(map(_has_16_bits, node.args))
        node = node.args[0]
    stored = node.op in ("astype", *_PRODUCTS) or (node.op == "input" and node["name"] != "carry")
    return stored and node.dtype.is_narrow


class _Auditor:
    def __init__(self) -> None:
        self.findings: dict[tuple[str, Location], Finding] = {}

    def report(self, kind: str, node: Node, detail: str, advice: str) -> None:
        self.findings.setdefault((kind, node.location), Finding(kind, node.location, detail, advice))

    def __call__(self, node: Node, args: Sequence[np.ndarray], value: np.ndarray) -> np.ndarray:
        if not node.dtype.is_float or node.dtype is dtypes.float64:
            return value
        if node.op == "astype":
            self.rounding(args[0].astype(np.float64), node.dtype, node, _CAST)
        elif node.op in _PRODUCTS:
            for x in args[:2]:
                self.rounding(x, node.dtype, node, _OPERAND)
        if not node.primitive.view and args and all(_largest(x) <= _FLOAT32_MAX for x in args):
            overflows = node.op == "exp" and np.any(np.isinf(value) & np.isfinite(args[0]))
            if overflows or _largest(value) > _FLOAT32_MAX:
                advice = _SHIFT if node.op == "exp" else "Scale it down."
                self.report("overflow", node, f"{node.op} gives more than even float32 can hold", advice)
        if node.op in ("add", "sub") or (node.op == "reduce" and node["kind"] == "sum"):
            self.cancelling(node, args, value)
        return value

    def rounding(self, x: np.ndarray, dtype: DType, node: Node, what: str) -> None:
        if not dtype.is_narrow:
            return
        limits, x = finfo(dtype), x[np.isfinite(x) & (x != 0)]
        rounded = x.astype(dtype.numpy).astype(np.float64)  # not finite even where a kernel would saturate
        if count := np.count_nonzero(~np.isfinite(rounded)):
            detail = (
                f"{what} reaches {_largest(x):.3g} in {count:,} places, and {dtype} ends at {limits.max:.5g}"
            )
            self.report("overflow", node, detail, _TOO_LARGE[what])
            return
        error, step = np.abs(rounded - x), limits.eps / 2
        lost = np.count_nonzero(error > min(2**_LOST_BITS * step, 0.5) * np.abs(x))
        # Small values may vanish beside large ones: the tail of an activation, and any terms of a sum.
        as_a_whole = np.linalg.norm(error) > 2 * step * np.linalg.norm(x)
        if lost > x.size * (_SHARE if as_a_whole else 1 if what == _OPERAND else 0.4):
            detail = f"{lost / x.size:.0%} of {what} is too small for {dtype}, whose precision fades below "
            self.report("underflow", node, f"{detail}{limits.smallest_normal:.2g}", _TOO_SMALL)

    def cancelling(self, node: Node, args: Sequence[np.ndarray], value: np.ndarray) -> None:
        finite, half = np.isfinite(value), any(map(_has_16_bits, node.args))
        squares = (
            np.square(args[0]).sum(node["axes"]) if node.op == "reduce" else np.maximum(*map(np.square, args))
        )
        left, terms = np.square(value).sum(where=finite), np.sum(squares, where=finite)
        # Nothing at all is left of x - max(x) in a row of one, or of a sum of centred values, by design.
        unrelated = len(set(node.args)) == 2 and all(map(_has_16_bits, node.args))
        by_design = left <= 2.0**-80 * terms and not unrelated
        if left < 4.0 ** -(_CANCELLED_HALF if half else _CANCELLED_WIDE) * terms and not by_design:
            size = f"{np.sqrt(terms / left):,.0f} times smaller than" if left else "all that is left of"
            detail = (
                f"this {'sum' if left else '0'} is {size} its terms, which have {16 if half else 32} bits"
            )
            self.report("cancellation", node, detail, _KEEP_WIDE if half else _CENTRE)


def _largest(x: np.ndarray) -> float:
    return float(np.max(np.abs(x), initial=0, where=np.isfinite(x))) if x.dtype.kind == "f" else 0
