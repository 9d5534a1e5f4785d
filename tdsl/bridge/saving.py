"""What the forward saves for the backward. torch's partitioner chooses, and these keep its choice right."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from tdsl.aten.nodes import is_number, is_view, name_of, value_of
from tdsl.aten.symbolic import memory_order
from tdsl.aten.written_out import forward_nodes

_EAGER_SAVES = "eager saves it"


def _base(node: fx.Node) -> fx.Node:
    while is_view(node) and node.all_input_nodes:  # torch 2.11 takes the conjugate view of a number
        node = node.all_input_nodes[0]
    return node


def _copy(node: fx.Node) -> fx.Node:
    made = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    with value_of(node).fake_mode:
        made.meta["val"] = value_of(node).clone()
    return made


def note_what_eager_saves(graph: fx.Graph, results: int) -> None:
    """Comes before any rewrite of the joint graph."""
    forward = forward_nodes(graph, results)
    for node in graph.nodes:
        if node not in forward and node.op != "output" and not (is_number(node) or is_view(node)):
            for arg in node.all_input_nodes:
                _base(arg).meta[_EAGER_SAVES] = True


def _save_what_is_compared(graph: fx.Graph, results: int) -> None:
    """The gradient of a maximum looks for its equal, which a recomputed value might miss by a rounding."""
    forward = forward_nodes(graph, results)
    for node in graph.nodes:
        if name_of(node) == "eq" and node not in forward and len(node.all_input_nodes) == 2:
            for compared in forward.intersection(node.all_input_nodes):
                if torch.is_tensor(value_of(compared)) and value_of(compared).is_floating_point():
                    compared.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _save_what_is_overwritten(graph: fx.Graph) -> None:
    """The backward must not compute a value again from an input that the forward has changed since."""
    for change in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        given = change.all_input_nodes[0]
        if given.op != "placeholder" or "tangents" in given.name:
            continue
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            old = _copy(given)
        old.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        for reader in [x for x in given.users if x is not old and name_of(x) not in ("copy_", "output")]:
            if not (name_of(reader).startswith("sym_") or "as_strided" in name_of(reader)):
                reader.replace_input_with(given, old)


def _save_apart_from_results(forward: fx.Graph, results: int) -> None:
    """The caller may change a result in place, as in `y += x`, so the backward gets a copy of it.

    One that eager saves too needs none if it is returned as it is, since autograd then refuses the change.
    """
    output = forward.output_node()
    ends: Any = output.args[0]
    returned = [x for x in ends[:results] if isinstance(x, fx.Node) and not is_number(x)]
    exposed = {_base(x) for x in returned if _base(x).op == "call_function"}
    exposed -= {x for x in returned if x.meta.get(_EAGER_SAVES)}

    @functools.cache
    def apart(node: fx.Node) -> fx.Node:
        if _base(node) not in exposed:
            return node
        return _copy(node) if node in exposed else forward.node_copy(node, apart)

    with forward.inserting_before(output):
        output.args = ((*ends[:results], *map(apart, ends[results:])),)


def _images(graph: fx.Graph) -> set[fx.Node]:
    """Convolutions' results, and what is made from them with the same axes."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        moves = is_view(node) and name_of(node) not in ("alias", "detach", "getitem")
        if name_of(node) == "convolution" or not (moves or found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _save_channels_last(forward: fx.Graph, backward: fx.Graph, results: int) -> None:
    """As both halves have them. What torch runs in the backward gets a copy with its own strides."""
    output, images = forward.output_node(), _images(forward)
    ends: Any = [*output.args[0]]  # type: ignore[misc]
    given = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for n, node in [*enumerate(ends)][results:]:
        known = value_of(node)
        if node not in images or node.name not in given or not torch.is_tensor(known) or known.ndim < 3:
            continue
        if known.ndim > 5 or memory_order(known) != [*range(known.ndim)]:
            continue
        with known.fake_mode:  # type: ignore[attr-defined]
            last = known.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        with forward.inserting_after(node):  # and so before any cut
            ends[n] = _copy(node)
        with backward.inserting_before(next(x for x in backward.nodes if x.op != "placeholder")):
            restored = _copy(saved := given[node.name])
        saved.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023
        ends[n].meta["val"] = saved.meta["val"] = last
    output.args = (tuple(ends),)


def partition(joint: fx.GraphModule, inputs: Any, results: int, **options: Any) -> tuple[Any, Any]:
    """The forward, which gives its `results` and then what it saves, and the backward."""
    _save_what_is_overwritten(joint.graph)
    _save_what_is_compared(joint.graph, results)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=results, **options)
    _save_channels_last(forward.graph, backward.graph, results)
    _save_apart_from_results(forward.graph, results)
    forward.recompile()
    backward.recompile()
    return forward, backward
