"""What a node of torch's graph calls, and what it gives."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from tdsl.aten.markers import told
from tdsl.aten.rules import names_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "late")


def value_of(node: fx.Node) -> Any:
    """What torch knows of a node: a fake tensor, a symbolic number, several of these, or None."""
    return node.meta.get("val")


def is_number(node: fx.Node) -> bool:
    return isinstance(value_of(node), (*SYMBOLIC, int, float))


def operator_of(node: fx.Node) -> Any:
    return node.args[0] if node.target is told else node.target


def name_of(node: fx.Node) -> str:
    op = operator_of(node)
    return names_of(op)[1] if isinstance(op, torch._ops.OpOverload) else getattr(op, "__name__", str(op))


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return name_of(node) in _UNDECLARED_VIEWS or getattr(node.target, "is_view", False)
