"""Turns a graph into steps, and decides which values take over the memory of which."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from tdsl.ir import Graph, Hints, Node, at, control, dtypes, prims
from tdsl.ir.kernel import Bundle, Flow, Fused, LibraryCall, Repeat, Step, Strided
from tdsl.ir.rules import PRIMITIVES
from tdsl.ir.shaping import strides
from tdsl.passes.anchors import sequence_views, start_source
from tdsl.passes.fuse import fuse


def plan_flow(graph: Graph, donated: Sequence[int], hints: Hints, fusing: bool = True) -> Flow:
    """A result that is a donated input updated through scatters always ends in that input's memory."""
    given = [graph.inputs[position] for position in donated]
    in_place: dict[Node, int] = {}
    for position, node in enumerate(graph.outputs):
        if (origin := updated_input(node)) in given:
            in_place.setdefault(origin, position)
    return _plan(graph, given, {position: node for node, position in in_place.items()}, hints, fusing)


def updated_input(node: Node) -> Node:
    """What `node` is, before the scatters and changes of dtype that made it."""
    dtype = node.dtype
    origin = node
    while origin.op in ("scatter", "convert"):
        origin = origin.args[0]
    return origin if origin.dtype is dtype else node


def _copy(node: Node) -> Node:
    return Node(PRIMITIVES["reshape"], (node,), node.shape, node.dtype, location=node.location)


def _copying(node: Node, sources: tuple[Node, ...] | None = None) -> Fused:
    """Stores `node` again: from where it is stored, or else from `sources`."""
    (kernel,) = fuse(Graph((node,) if sources is None else sources, (_copy(node),)), (), Hints({}))
    assert isinstance(kernel, Fused)
    return kernel


def _plan(
    graph: Graph, donated: Collection[Node], in_place: Mapping[int, Node], hints: Hints, fusing: bool
) -> Flow:
    """`in_place` names, by position, the outputs that must end in the memory of a donated input."""
    graph = _separate_buffers(graph, in_place)
    steps = [_step(one, graph, hints, fusing) for one in fuse(graph, donated, hints, fusing)]
    last_read = {node: number for number, step in enumerate(steps) for node in step.inputs}
    pinned = {*graph.outputs, *graph.inputs} - (set(donated) - set(graph.outputs))
    wanted = {graph.outputs[position]: node for position, node in in_place.items()}
    spare = set(donated) - set(in_place.values())
    results = set(graph.outputs)
    reused: dict[Node, Node] = {}
    ordered: list[Step] = []

    def is_dead(node: Node, number: int) -> bool:
        return node not in pinned and last_read.get(node, -1) <= number

    def move_in(node: Node, old: Node) -> None:
        reused[node] = reused.get(old, old)
        pinned.add(old)  # its memory now has another owner

    for number, step in enumerate(steps):
        if isinstance(step, Bundle):  # a concat, whose parts a loop may run as stages
            reused |= {member.kernel.outputs[0]: step.outputs[0] for member in step.members}
        if not isinstance(step, Fused):
            if not isinstance(step, Repeat) or step.outputs or step.body.steps:  # else its checks have gone
                ordered.append(step)
            continue
        for node in step.outputs:
            if node.op == "scatter":
                base = node.args[0]
                if not is_dead(base, number) or _reads_base(step, base, node):
                    ordered.append(_copying(base))
                    base = ordered[-1].outputs[0]
                move_in(node, base)
            elif node in results:
                candidates = [wanted[node]] if node in wanted else [x for x in step.inputs if x in spare]
                for old in candidates:
                    safe = old not in step.inputs or old in step.in_step.get(node, ())
                    if safe and is_dead(old, number) and (old.shape, old.dtype) == (node.shape, node.dtype):
                        move_in(node, old)
                        break
        ordered.append(step)

    outputs = list(graph.outputs)
    copied = []
    for position, old in in_place.items():
        if reused.get(outputs[position], outputs[position]) is not old:
            copied.append(outputs[position])
            ordered.append(_copying(outputs[position]))
            (outputs[position],) = ordered[-1].outputs
            reused[outputs[position]] = old
    return Flow(graph.inputs, tuple(outputs), tuple(ordered), reused, tuple(copied))


def _reads_base(kernel: Fused, base: Node, scatter: Node) -> bool:
    return base in scatter.args[1:] or len(kernel.graph.users[base]) > 1


def _separate_buffers(graph: Graph, in_place: Mapping[int, Node]) -> Graph:
    """Gives each output a value of its own to be stored."""
    taken, promised = set(graph.inputs), set(in_place.values())
    outputs = []
    for position, node in enumerate(graph.outputs):
        stays = in_place.get(position) is node
        # A scatter may stay in the memory that it updates. That must not be promised to another output, nor
        # other than what this one is promised.
        base = updated_input(node)
        misplaced = (
            node.op == "scatter"
            and base is not in_place.get(position)
            and (position in in_place or base in promised)
        )
        outputs.append(_copy(node) if (node in taken or misplaced) and not stays else node)
        taken.add(node)
    return replace(graph, outputs=tuple(outputs))


def _step(one: Fused | Bundle | Node, graph: Graph, hints: Hints, fusing: bool) -> Step:
    if not isinstance(one, Node):
        return one
    if one.op == "scan":
        return _repeat(one, graph, hints, fusing)
    picks = _picks(one, len(one["types"]), graph) if one.primitive.result else []
    views = (Strided(x, x.shape, strides(x.shape)) for x in (*one.args, *(picks or [one])))
    return LibraryCall(one, tuple(views), tuple(picks))


def _picks(node: Node, count: int, graph: Graph) -> list[Node]:
    """All of its results, whether or not they are read."""
    read = {user["index"]: user for user in graph.users[node]}
    with at(node.location):
        return [read.get(index) or control.pick(node, index) for index in range(count)]


def _repeat(scan: Node, graph: Graph, hints: Hints, fusing: bool) -> Repeat:
    """Opens a scan's body, so that it reads its slices from, and writes its own to, the whole arrays."""
    body = scan["body"]
    starts, xs, consts = control.scan_parts(scan, scan.args)
    outputs = _picks(scan, len(body.outputs), graph)
    with at(scan.location):
        step = prims.parameter("step", (), dtypes.int64, by_value=True)
        state = [
            control.placeholder(node, "carry" if i < len(starts) else "ys") for i, node in enumerate(outputs)
        ]
        stored = [*(sequence_views(x)[0] for x in xs), *consts]
        reads = [replace(node) if node.op == "input" else control.placeholder(node) for node in stored]
        viewed = (
            reduce(lambda y, view: view.on(y), sequence_views(x)[1:], read) for x, read in zip(xs, reads)
        )
        slices = [prims.gather(x, [0], [step]) for x in viewed]
        results, effects = control.inline(body, [*state[: len(starts)], *slices, *reads[len(xs) :]])
        stacks = zip(state[len(starts) :], results[len(starts) :])
        updated = [
            *results[: len(starts)],
            *(prims.scatter(ys, y, [0], [step], "set", True) for ys, y in stacks),
        ]
    opened = Graph((step, *state, *reads), tuple(updated), tuple(effects))
    flow = _plan(opened, state, dict(enumerate(state)), hints, fusing)
    return Repeat(
        flow,
        scan["length"],
        scan["reverse"],
        control.is_conditional(scan),
        tuple(_copying(x, start_source(x)) for x in starts),
        tuple(stored),
        tuple(outputs),
    )


def _copied_result(step: Step, views: bool) -> bool:
    """Whether it only converts its one input, or with `views` also reorders it or leaves some of it out."""
    if not isinstance(step, Fused) or len(step.inputs) != 1 or len(step.outputs) != 1:
        return False
    moves = [
        x
        for x in step.nodes
        if x.op in ("reshape", "permute") or (x.op == "slice" and (x["step"], x["skew"]) == (1, 0))
    ]
    rest = [x.op for x in step.nodes if x not in moves]
    return rest in ([], ["convert"]) if views else rest == ["convert"] and not moves


def fold_loops(flow: Flow, chosen: Mapping[Repeat, bool]) -> Flow:
    """Runs each of the `chosen` scans as one kernel, which also rounds the last values of its carries.

    One whose state is held on chip, for which `chosen` is true, stores any result as the next copy would.
    """
    ends: dict[Repeat, tuple[Fused, ...]] = {}
    for loop in (step for step in flow.steps if isinstance(step, Repeat) and step in chosen):
        results = loop.outputs if chosen[loop] else loop.outputs[: len(loop.starts)]
        copies = (x for x in flow.steps if isinstance(x, Fused) and _copied_result(x, chosen[loop]))
        ends[loop] = tuple(x for x in copies if x.inputs[0] in results and x.outputs[0] not in flow.reused)
    folded = {end for own in ends.values() for end in own}
    read = {
        *flow.outputs,
        *flow.reused.values(),
        *(x for step in flow.steps if step not in folded for x in step.inputs),
    }

    def changed(step: Step) -> Step:
        if not isinstance(step, Repeat):
            return step
        unread = [x for x in step.outputs[len(step.starts) :] if x not in read and chosen.get(step)]
        kernel = step.as_kernel(ends[step], unread) if step in chosen else None
        return kernel or replace(step, body=fold_loops(step.body, chosen))

    return replace(flow, steps=tuple(changed(step) for step in flow.steps if step not in folded))
