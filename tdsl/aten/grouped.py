"""Grouped matrix products: torch's, and the operator that transformers calls where torch's will not do."""

from __future__ import annotations

from typing import Any

from tdsl import nn
from tdsl.aten.rules import Declined, Type, pulled_back, rule
from tdsl.ir import grouped
from tdsl.lang.tensor import Tensor
from tdsl.nn.grouped import checked_offsets


@rule("_grouped_mm transformers.grouped_mm_fallback")
def _grouped_mm(
    out: Type, a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """The offsets cut the rows of a 2-d `a`, the columns of a 2-d `b`, or what two such sum over."""
    if bias is not None:
        raise Declined("it has a bias")
    if offs is None:
        return a @ b
    if a.ndim == b.ndim:
        return Tensor(grouped.grouped_sums(a.node, b.node, checked_offsets(offs.node, b.node.shape[0])))
    return nn.grouped_mm(a, b, offs=offs) if a.ndim == 2 else nn.grouped_mm(b.mT, a.mT, offs=offs).mT


@rule("transformers.grouped_mm_fallback_backward")
def _backward(out: Any, a: Tensor, b: Tensor, offs: Tensor, g: Tensor) -> Any:
    return pulled_back(lambda a, b: nn.grouped_mm(a, b, offs=offs), g, a, b)
