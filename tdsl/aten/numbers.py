"""Computes torch's symbolic numbers, such as `x.shape[1] ** -0.5` or `x.item()`, as 0-d tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tdsl import lang
from tdsl.aten.nodes import name_of, value_of
from tdsl.aten.rules import Declined, as_type
from tdsl.ir import DType, control, dtypes
from tdsl.lang.tensor import Tensor

_OPERATORS = "add sub mul truediv floordiv mod pow neg abs eq ne lt le gt ge and_ or_"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(lang, name) for name in ("floor", "ceil", "trunc", "round", "sqrt", "log2")},
    **dict.fromkeys(("float", "_local_scalar_dense", "item"), lambda x: x.reshape(())),
    **{
        "int": lang.trunc,
        "max": lang.maximum,
        "min": lang.minimum,
        "not": lang.logical_not,
        "ite": lang.where,
    },
}


def _dtype(known: Any) -> DType:
    if isinstance(known, float | torch.SymFloat) or (torch.is_tensor(known) and known.is_floating_point()):
        return dtypes.float64
    return dtypes.bool if isinstance(known, bool | torch.SymBool) else dtypes.int64


def computed(node: fx.Node, argument: Callable[[fx.Node], Any]) -> Tensor:
    """As in Python, it has 64 bits, no gradient, and takes the dtype of the tensor that it meets."""
    function = _FUNCTIONS.get(name_of(node).removeprefix("_sym_").removeprefix("sym_"))
    if function is None or node.kwargs or (function is lang.round and len(node.args) > 1):
        raise Declined(f"tdsl has no {name_of(node)} of numbers")
    dtype, args = _dtype(value_of(node)), []
    given: tuple[Any, ...] = node.args
    for x in given:
        known, value = (value_of(x), argument(x)) if isinstance(x, fx.Node) else (x, x)
        value = value.reshape(()).astype(value.dtype) if torch.is_tensor(known) else value
        wide = dtype if dtype.is_float and function is not lang.where else _dtype(known)
        args.append(as_type(value, (), wide))
    return Tensor(control.stop_gradient(as_type(function(*args), (), dtype).node), weak=True)
