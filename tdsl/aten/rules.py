"""The table of rules, one for each ATen operator that is not left to torch's decompositions.

A rule takes the `Type` of its result, or a list of them, and then the operator's arguments, less those that
only describe the result. What it gives is reshaped and converted to that type.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tdsl import lang
from tdsl.ir import DType, Node, Shape, dtypes, prims
from tdsl.lang import operands
from tdsl.lang.tensor import Tensor

R = TypeVar("R", bound=Callable[..., Any])

#: By "add", by "max.dim" for one overload, by "prims.sum", or by "higher_order.cond".
RULES: dict[str, Callable[..., Any]] = {}


class Declined(Exception):
    """Says why an operation is left to torch."""


class Type(NamedTuple):
    shape: Shape
    dtype: DType


def rule(names: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def names_of(op: Any) -> tuple[str, str]:
    """An operator's name in the table, with its overload and without."""
    full = str(op).removeprefix("aten.")
    return full, full.rpartition(".")[0]


def stretched(x: Node, shape: Shape) -> Node:
    """`x` broadcast to `shape`. torch has checked the sizes, whatever their forms."""
    return prims.reshape(prims.broadcast(x, shape), shape)


def as_type(value: Any, shape: Shape, dtype: DType) -> Tensor:
    """A tensor, a size or a number, promoted and broadcast. An integer wraps round, as in torch."""
    value = operands.operand(value)
    if isinstance(value, Tensor):
        promoted = lang.elementwise.truth(value) if dtype is dtypes.bool else operands.in_dtype(value, dtype)
        return Tensor(stretched(promoted.node, shape))
    if dtype.kind == "int":
        least = lang.iinfo(dtype).min
        value = (int(value) - least) % 256**dtype.itemsize + least
    return Tensor(prims.const(value, shape, dtype))


def wide(x: Tensor) -> Tensor:
    return operands.in_dtype(x, dtypes.widened(x.dtype))


def rounded(x: Tensor) -> Tensor:
    """What a step function sees must be what eager's would, or the result is off by a whole step."""
    return Tensor(prims.as_stored(x.node), x.weak)


def at_least_1d(x: Tensor) -> Tensor:
    """torch lets a 0-d tensor have an axis 0."""
    return x if x.ndim else x[None]


def need_no_order() -> None:
    """For what updates one place several times."""
    if torch.are_deterministic_algorithms_enabled():
        raise Declined("deterministic algorithms are asked for, and our updates of one place have no order")


def pulled_back(function: Callable[..., Tensor], g: Tensor, *primals: Tensor) -> Sequence[Tensor]:
    """Our own gradient, for what is linear in each argument, where it is torch's too."""
    result, pull_back = lang.vjp(function, *primals)
    return pull_back(Tensor(prims.reshape(g.node, result.node.shape)))
