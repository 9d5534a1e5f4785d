"""The part of the array API standard that describes the namespace and its dtypes. Nothing here is traced."""

from __future__ import annotations

from math import e
from typing import Any

import numpy as np
import torch

from tdsl.ir import DType, dtypes
from tdsl.ir.errors import DTypeError, suggestion
from tdsl.lang import operands
from tdsl.lang.dims import Dim
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import MAX_RANK

__all__ = ["__array_namespace_info__", "can_cast", "e", "isdtype", "newaxis", "result_type"]

newaxis = None

#: The kinds in each of the standard's groups of dtypes.
_GROUPS = {
    "bool": ["bool"],
    "signed integer": ["int"],
    "unsigned integer": ["uint"],
    "integral": ["int", "uint"],
    "real floating": ["float"],
    "complex floating": [],
    "numeric": ["int", "uint", "float"],
}


def _is_number(thing: Any) -> bool:
    return isinstance(thing, operands.Number | Dim | np.number | np.bool_) or getattr(thing, "weak", False)


def _dtype_of(thing: Any) -> DType:
    return operands.to_dtype(thing.dtype if isinstance(thing, Tensor | operands.Array) else thing)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype in which these tensors, dtypes and Python numbers would be added."""
    if not arrays_and_dtypes:
        raise DTypeError._here("result_type needs at least one tensor or dtype")
    numbers = [0 if isinstance(x, Dim) else operands.operand(x) for x in arrays_and_dtypes if _is_number(x)]
    found = [_dtype_of(x) for x in arrays_and_dtypes if not _is_number(x)]
    dtype = found[0] if found else dtypes.bool
    for other in found[1:]:
        dtype = operands.promote_types(dtype, other)
    higher = [x for x in numbers if not operands.can_hold(dtype, operands.kind_of(x))]
    return operands.common_dtype(higher) if higher else dtype


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether a dtype, or a tensor's, is promoted to `to` when the two meet."""
    source, target = _dtype_of(from_), operands.to_dtype(to)
    try:
        return source is target or operands.promote_types(source, target) is target
    except DTypeError:  # a format for storage
        return False


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "real floating", or a tuple of those."""
    dtype = operands.to_dtype(dtype)
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, one) for one in kind]
    if not isinstance(kind, str):
        return dtype is operands.to_dtype(kind)
    if kind not in _GROUPS:
        raise DTypeError._here(f"{kind!r} is not a kind of dtype", suggestion(kind, _GROUPS))
    return ("uint" if dtype is dtypes.uint8 else dtype.kind) in _GROUPS[kind]


class __array_namespace_info__:
    """What the namespace can do. Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": MAX_RANK}

    def default_device(self) -> torch.device:
        return torch.device("cpu")

    def devices(self) -> tuple[torch.device, ...]:
        return self.default_device(), *(torch.device("cuda", n) for n in range(torch.cuda.device_count()))

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType | None]:
        whole = result_type(0)
        return {
            "real floating": result_type(0.0),
            "complex floating": None,
            "integral": whole,
            "indexing": whole,
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """Only those that the standard knows, so no float of under 32 bits."""
        return {x.name: x for x in dtypes.ALL if not x.is_narrow and (kind is None or isdtype(x, kind))}
