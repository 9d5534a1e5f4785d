"""Gathers elementwise kernels that differ only in their length, such as an optimiser's, into one launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tdsl.ir import primitives as prims
from tdsl.ir import sizes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.graph import Graph, Node
from tdsl.ir.kernel import Batch, Flow, Kernel, Repeat
from tdsl.ir.sizes import Size

_FEWEST = 4
_MOST_ARGUMENTS = 400  # a GPU takes 4 KiB of them
_LONGEST = 2**30
_FLAT = {*ELEMENTWISE, "const", "convert", "bitcast", "reshape", "barrier", "size"}


def _length(step: Kernel | Repeat) -> int | None:
    """The number of elements, if the kernel runs straight through its buffers, but for scalars."""
    if not isinstance(step, Kernel) or step.family != "map" or step.symbols:
        return None
    length = sizes.evaluate(sizes.product(step.extents), {})
    flat = all(node.op in _FLAT or (node.op == "broadcast" and node.args[0].size == 1) for node in step.nodes)
    spans = all(node.size == length for node in step.outputs)
    return length if flat and spans and 1 < length < _LONGEST else None


def _flattened(kernel: Kernel, length: Size) -> Kernel:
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
            done[node] = (
                replace(node, shape=shape)
                if node.op == "input"
                else prims.parameter("value", shape, node.dtype)
            )
        elif node.op == "broadcast":
            done[node] = prims.broadcast(done[node.args[0]], shape)
        elif node.op in ("reshape", "barrier") and node not in kernel.outputs:
            done[node] = done[node.args[0]]
        else:
            done[node] = replace(node, args=tuple(done[arg] for arg in node.args), shape=shape)
    inputs, outputs = (tuple(done[node] for node in nodes) for nodes in (kernel.inputs, kernel.outputs))
    layouts = {done[node]: (0,) for node in kernel.layouts if done[node] not in inputs}
    return Kernel("map", Graph(inputs, outputs), (length,), (), layouts, {})


def _batched(members: Sequence[Kernel]) -> Kernel:
    lengths = tuple(_length(member) or 0 for member in members)
    inputs = tuple(dict.fromkeys(node for member in members for node in member.inputs))
    outputs = tuple(node for member in members for node in member.outputs)
    each = _flattened(members[0], sizes.symbol("length", 0, max(lengths)))
    batch = Batch(tuple(members), lengths, each, _flattened(members[0], sum(lengths)))
    return Kernel("map", Graph(inputs, outputs), (), (), {}, {}, batch=batch)


def _gathered(run: Sequence[Kernel]) -> Iterator[Kernel]:
    """`run` may go in any order. Lengths that would spoil the others' wide loads go by themselves."""
    alike: dict[object, list[Kernel]] = defaultdict(list)
    for kernel in run:
        alike[len(run) >= _FEWEST and _flattened(kernel, 2).key, (_length(kernel) or 0) % 8 == 0].append(
            kernel
        )
    for kernels in alike.values():
        most = _MOST_ARGUMENTS // (len(kernels[0].inputs) + len(kernels[0].outputs))
        for members in (kernels[start : start + most] for start in range(0, len(kernels), most)):
            yield from [_batched(members)] if len(members) >= _FEWEST else members


def batch_updates(flow: Flow) -> Flow:
    """Looks among kernels that follow one another and share no memory that one of them writes."""
    steps: list[Kernel | Repeat] = []
    run: list[Kernel] = []
    read: set[Node] = set()
    written: set[Node] = set()
    for step in flow.steps:
        reads, writes = ({flow.home(node) for node in nodes} for nodes in (step.inputs, step.outputs))
        joins = _length(step) is not None
        if not joins or not written.isdisjoint(reads | writes) or not read.isdisjoint(writes):
            steps += _gathered(run)
            run, read, written = [], set(), set()
        if joins and isinstance(step, Kernel):
            run.append(step)
            read |= reads
            written |= writes
        else:
            steps.append(step)
    return replace(flow, steps=(*steps, *_gathered(run)))
