"""A matrix product with other weights for each group of rows, as a mixture of experts has."""

from __future__ import annotations

from typing import Any

from tdsl.ir import Node, Size, dtypes, grouped, prims
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.formulas import op, shift
from tdsl.lang import trace
from tdsl.lang.linalg import autocast
from tdsl.lang.operands import as_node, need_kind, promote
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation

__all__ = ["grouped_mm"]


@operation
def grouped_mm(mat_a: Any, mat_b: Any, *, offs: Any) -> Tensor:
    """Rows `offs[g - 1]:offs[g]` of `mat_a[M, K]` times `mat_b[g]`, of `[G, K, N]`.

    A group may be empty, and rows past the last give zeros. Offsets that fall or pass M are a `CheckError`.
    """
    a, b = (autocast(need_kind(x, ["int", "float"], "grouped_mm")) for x in promote(mat_a, mat_b))
    ends = as_node(offs)
    given = f"mat_a is {a.type}, mat_b is {b.type} and offs is {ends.type}"
    if (a.ndim, b.ndim, ends.ndim) != (2, 3, 1):
        raise ShapeError._here("grouped_mm needs mat_a[M, K], mat_b[G, K, N] and offs[G]", given)
    if ends.dtype.kind != "int":
        raise DTypeError._here(f"grouped_mm needs integers for offs, not {ends.dtype}")
    trace.need(a.shape[1], "==", b.shape[1], "grouped_mm needs one size for K", given)
    trace.need(b.shape[0], "==", ends.shape[0], "grouped_mm needs one offset for each matrix of mat_b", given)
    return Tensor(grouped.grouped_rows(a, b, checked_offsets(ends, a.shape[0])))


def checked_offsets(offs: Node, rows: Size) -> Node:
    ends = prims.convert(offs, dtypes.int64)
    in_order = op("and", op("le", shift(ends, 0, 1, 0), ends), op("le", ends, prims.size_value(rows)))
    problem = "the offsets of grouped_mm must not fall, and must lie between 0 and the number of rows"
    trace.current().effects.append(prims.require(in_order, problem))
    return ends
