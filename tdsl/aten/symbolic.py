"""torch's symbolic sizes as ours, and the order in which a tensor's axes lie in memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_int, statically_known_true
from torch.utils._pytree import tree_leaves

from tdsl.aten.nodes import value_of
from tdsl.aten.rules import Declined, Type
from tdsl.ir import Size, dtypes, shaping, sizes

_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}
_DIVISIONS: dict[str, Callable[[Size, Size], Size]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), sizes.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), sizes.mod),
    "CeilDiv": sizes.ceildiv,
}


class Symbols:
    """`atom` gives the size for a symbol, or for an expression that we have no form of, or declines."""

    def __init__(self, atom: Callable[[sympy.Expr], Size]) -> None:
        self._atom = atom
        self.converted = functools.cache(self._convert)

    def size(self, value: int | torch.SymInt) -> Size:
        """One that torch has found to be 1 is written so, since only then does it broadcast."""
        if isinstance(value, int):
            return value
        return (
            1
            if value.node.hint == 1 and statically_known_true(value == 1)
            else self.converted(value.node.expr)
        )

    def _convert(self, expr: sympy.Expr) -> Size:
        kind = type(expr).__name__
        if expr.is_Integer:
            return int(expr)
        try:
            if kind in _FUNCTIONS:
                return functools.reduce(_FUNCTIONS[kind], map(self.converted, expr.args))
            if kind == "Pow" and expr.exp.is_Integer and expr.exp > 0:
                return sizes.product([self.converted(expr.base)] * int(expr.exp))
            if kind in _DIVISIONS and sizes.nonnegative(divisor := self.converted(expr.args[1])):
                return _DIVISIONS[kind](self.converted(expr.args[0]), divisor)
        except Declined:
            pass
        return self._atom(expr)

    def type(self, value: torch.Tensor) -> Type:
        dtype = dtypes.lookup(value.dtype)
        if dtype is None:
            raise Declined(f"tdsl has no {value.dtype}")
        if value.layout is not torch.strided or value.is_nested or value.is_neg() or value._is_zerotensor():
            raise Declined("a tensor is not dense")
        if value.device.type not in ("cpu", "cuda"):
            raise Declined(f"tdsl has no kernels for {value.device.type}")
        return Type(tuple(map(self.size, value.shape)), dtype)


def guard_units(graph: fx.Graph) -> None:
    """Has Dynamo check each axis that is 1 in this call, such as `n // 3`, in the form that the graph has."""
    for known in filter(torch.is_tensor, tree_leaves([*map(value_of, graph.nodes)])):
        for size in () if known.is_nested else known.shape:
            if isinstance(size, torch.SymInt) and size.node.hint == 1:
                guard_int(size)
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(inner := operator.attrgetter(node.target)(graph.owning_module), fx.GraphModule):
            guard_units(inner.graph)


def _hint(value: Any) -> int:
    """What it was when torch traced the call. One that depends on values counts as large."""
    if isinstance(value, int):
        return value
    if value.node.hint is not None:
        return int(value.node.hint)
    return int(value.node.expr.xreplace(dict.fromkeys(value.node.expr.free_symbols, sympy.Integer(1024))))


def memory_order(value: torch.Tensor) -> list[int]:
    """The axes from the outermost to the innermost. Those along which nothing moves keep their places."""
    strides = [*map(_hint, value.stride())]
    moving = [axis for axis, size in enumerate(value.shape) if _hint(size) > 1 and strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(value.ndim)]


def whole_order(value: torch.Tensor) -> list[int]:
    """The `memory_order` of a tensor that is all of its storage."""
    filled = _hint(value.untyped_storage().nbytes()) == _hint(value.numel()) * value.itemsize
    order = memory_order(value)
    lengths = [_hint(value.shape[axis]) for axis in order]
    steps = zip(order, lengths, shaping.strides(lengths))
    if not filled or any(length > 1 and _hint(value.stride(axis)) != step for axis, length, step in steps):
        raise Declined("it may read memory that is not its argument's")
    return order
