"""Makes the random operators of a graph pure, by giving each a key, so that they can be computed twice."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tdsl.aten.attention import FUSED, by_name
from tdsl.aten.markers import draw_keys, told
from tdsl.aten.nodes import name_of, value_of
from tdsl.aten.random import DRAWING
from tdsl.aten.rules import names_of
from tdsl.ir import dtypes

_BACKWARDS = frozenset(f"{name}_backward" for name in FUSED)
#: What fused attention hands to its backward, of which our rules need none.
_STATE = ("philox_seed", "philox_offset", "cum_seq_q", "cum_seq_k")


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand_like(x, dtype=torch.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept


#: torch applies these as it traces. Dropout's mask must be a value of its own, to be drawn again.
DECOMPOSITIONS = {torch.ops.aten.native_dropout.default: _dropout}


def tell(node: fx.Node, **extras: Any) -> None:
    if node.target is told:
        node.update_arg(1, {**node.args[1], **extras})  # type: ignore[dict-item]
    else:
        node.target, node.args = told, (node.target, extras, *node.args)  # type: ignore[arg-type]


def _first_result(node: fx.Node) -> Any:
    known = value_of(node)
    return known[0] if isinstance(known, tuple | list) else known


def _draws(node: fx.Node, any_seeded: bool) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or node.kwargs.get("generator") is not None:
        return False
    if name_of(node) in FUSED:
        return bool(by_name(node.target, node.args, node.kwargs).get("dropout_p"))
    if any_seeded and torch.Tag.nondeterministic_seeded in node.target.tags:
        return True
    return not DRAWING.isdisjoint(names_of(node.target)) and dtypes.lookup(value_of(node).dtype) is not None


def give_keys(graph: fx.Graph, to_all: bool = False) -> None:
    """Without `to_all`, an operator that has no rule goes on drawing from torch's generator."""
    backwards: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if name_of(node) in _BACKWARDS:
            source = by_name(node.target, node.args, node.kwargs)["out"]
            while name_of(source) not in FUSED and source.all_input_nodes:
                source = source.all_input_nodes[0]
            if name_of(source) in FUSED:
                backwards[source].append(node)
                named = zip(node.target._schema.arguments, node.args)
                node.args = tuple(None if argument.name in _STATE else x for argument, x in named)
    by_device: dict[torch.device, list[fx.Node]] = defaultdict(list)
    for node in (node for node in graph.nodes if _draws(node, to_all)):
        by_device[_first_result(node).device].append(node)
    for device, nodes in by_device.items():
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            keys = graph.call_function(draw_keys, (len(nodes), device))
            with _first_result(nodes[0]).fake_mode:
                keys.meta["val"] = tuple(torch.empty(2, dtype=torch.int64, device=device) for _ in nodes)
            for number, node in enumerate(nodes):
                key = graph.call_function(operator.getitem, (keys, number))
                key.meta.update(val=value_of(keys)[number], recompute=CheckpointPolicy.MUST_SAVE)
                for one in (node, *backwards[node]):
                    tell(one, key=key)
