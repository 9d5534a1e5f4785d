"""Gathers elementwise kernels that differ only in their length, such as an optimiser's, into one launch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tdsl.ir import Graph, Node, Size, prims, sizes
from tdsl.ir.kernel import Bundle, Flow, Fused, Kernel, Member, Step

_FEWEST = 4
_MOST_BUFFERS, _MOST_SIZES = 400, 100  # a GPU takes 4 KiB of arguments


def _length(step: Step) -> Size | None:
    """The number of elements, if the kernel runs straight through its buffers, but for scalars."""
    if not isinstance(step, Fused) or step.family != "map":
        return None
    if all(node.op == "reshape" for node in step.nodes) and step.inputs[0].op == "pick":
        return None  # its loop may yet store it
    length = sizes.product(step.extents)
    flat = all(
        node.primitive.pointwise
        or node.op in ("const", "reshape", "barrier")
        or (node.op == "broadcast" and node.args[0].size == 1)
        for node in step.nodes
    )
    spans = all(x.size in (1, length) for x in step.inputs) and all(x.size == length for x in step.outputs)
    return length if flat and spans and length not in (0, 1) else None


def _flattened(kernel: Fused, length: Size) -> Fused:
    """The same work on vectors of `length`."""
    done: dict[Node, Node] = {}
    pending = [*kernel.inputs, *kernel.outputs][::-1]
    while pending:  # depth first, so that the order in which nodes were traced plays no part in the key
        node = pending.pop()
        waiting = [] if node in kernel.inputs else [arg for arg in node.args if arg not in done]
        if waiting or node in done:
            pending += [node, *waiting] if waiting else []
            continue
        shape = () if node.size == 1 else (length,)
        if node in kernel.inputs:
            done[node] = prims.parameter(node.params.get("name", "value"), shape, node.dtype, node.by_value)
        elif node.op == "broadcast":
            done[node] = prims.broadcast(done[node.args[0]], shape)
        elif node.op in ("reshape", "barrier") and node not in kernel.outputs:
            done[node] = done[node.args[0]]
        else:
            done[node] = replace(node, args=tuple(done[arg] for arg in node.args), shape=shape)
    inputs, outputs = (tuple(done[node] for node in nodes) for nodes in (kernel.inputs, kernel.outputs))
    layouts = {done[node]: (0,) for node in kernel.layouts if done[node] not in inputs}
    return Fused("map", Graph(inputs, outputs), (length,), (), layouts, {})


def _bundled(members: Sequence[Fused]) -> Bundle:
    inputs = tuple(dict.fromkeys(node for member in members for node in member.inputs))
    outputs = tuple(node for member in members for node in member.outputs)
    lengths = [member.outputs[0].size for member in members]
    longest = max(sizes.interval(length)[1] for length in lengths)
    each = sizes.symbol("job length", 0, None if math.isinf(longest) else int(longest))
    form, whole = (_flattened(members[0], length) for length in (each, sizes.total(lengths)))
    alike = (Member(x, form, {each: length}, (*x.inputs, *x.outputs)) for x, length in zip(members, lengths))
    return Bundle("map", Graph(inputs, outputs), tuple(alike), whole)


def _gathered(kernels: Sequence[Fused]) -> Iterator[Kernel]:
    """They may go in any order. Lengths that would spoil the others' wide loads go by themselves."""
    alike: dict[object, list[Fused]] = defaultdict(list)
    for kernel in kernels:
        ragged = sizes.exact_quotient(kernel.outputs[0].size, 8) is None
        alike[len(kernels) >= _FEWEST and _flattened(kernel, 2).key, ragged].append(kernel)
    for group in alike.values():
        buffers, symbols = len(group[0].inputs + group[0].outputs), max(len(x.symbols) for x in group)
        most = min(_MOST_BUFFERS // buffers, _MOST_SIZES // (symbols or 1)) or 1
        for members in (group[start : start + most] for start in range(0, len(group), most)):
            yield from [_bundled(members)] if len(members) >= _FEWEST else members


def bundle_maps(flow: Flow) -> Flow:
    """Looks among kernels that follow one another and share no memory that one of them writes."""
    steps: list[Step] = []
    pending: list[Fused] = []
    read: set[Node] = set()
    written: set[Node] = set()
    for step in flow.steps:
        reads, writes = ({flow.storage_of(node) for node in nodes} for nodes in (step.inputs, step.outputs))
        joins = _length(step) is not None
        if not joins or not written.isdisjoint(reads | writes) or not read.isdisjoint(writes):
            steps += _gathered(pending)
            pending, read, written = [], set(), set()
        if joins and isinstance(step, Fused):
            pending.append(step)
            read |= reads
            written |= writes
        else:
            steps.append(step)
    return replace(flow, steps=(*steps, *_gathered(pending)))
