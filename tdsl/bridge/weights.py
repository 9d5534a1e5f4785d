"""Which inputs of torch's graphs `constant=True` speaks of: the model's parameters and buffers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import BufferAOTInput, ParamAOTInput, PlainAOTInput

from tdsl.aten.nodes import name_of

_CONSTANT = "the caller keeps it"


def weight_positions(module: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    """Among the inputs of Dynamo's graph. Only its way to a buffer tells that from any other tensor."""
    sources = (getattr(node, "_dynamo_source", None) for node in module.graph.find_nodes(op="placeholder"))
    return {
        n
        for n, (x, source) in enumerate(zip(inputs, sources))
        if isinstance(x, torch.nn.Parameter) or "'_buffers'" in repr(source)
    }


def mark_constant(graph: fx.Graph, positions: Collection[int]) -> None:
    """In the functional graph that torch has made of that one. What it changes itself is not constant."""
    for node in graph.find_nodes(op="placeholder"):
        origin = node.meta.get("desc")
        given = isinstance(origin, PlainAOTInput) and origin.idx in positions
        changed = any(name_of(user) == "copy_" and user.args[0] is node for user in node.users)
        node.meta[_CONSTANT] = (given or isinstance(origin, ParamAOTInput | BufferAOTInput)) and not changed


def is_constant(node: fx.Node) -> bool:
    return bool(node.meta.get(_CONSTANT))
