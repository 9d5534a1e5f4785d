"""Expands `vmap`: a graph is computed for all lanes at once.

A value that differs among the lanes is *mapped*: it has them as a further, first axis. Most primitives go by
their batching rules. The rules here are for those that never leave a loop, and for markers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tdsl.ir import Graph, Hints, Node, Size, control, prims, shaping, windows
from tdsl.ir.errors import ShapeError
from tdsl.ir.formulas import op, other_axes, positions, spread, zeros_like
from tdsl.passes.batching import batched, batching_rule, move_first
from tdsl.passes.loops import is_frugal
from tdsl.passes.pullback import recorded
from tdsl.passes.splice import spliced


class _OneByOne(Exception):
    """The lanes cannot run together."""


def expand_vmap(node: Node, hints: Hints) -> control.Fragment:
    """What a `vmap` node stands for. Its body holds no transformation."""
    body, lanes = node["body"], _Lanes(node["length"], hints)
    try:
        results, effects = lanes.together(body, node.args)
    except _OneByOne:
        results, effects = lanes.in_turn(body, node.args)
        mapped = control.between(
            [x for x, arg in zip(body.inputs, node.args) if _is_mapped(arg, x)], body.outputs
        )
        first = prims.size_value(0)
        results = [
            prims.gather(y, [0], [first]) if n in node["shared"] and old not in mapped else y
            for n, (y, old) in enumerate(zip(results, body.outputs))
        ]
    for n in node["shared"]:
        if _is_mapped(results[n], body.outputs[n]):
            raise ShapeError(
                f"out_axes is None for a result ({body.outputs[n].type}) that depends on a mapped argument",
                "Give it an axis.",
                at=node.location,
            )
    pairs = enumerate(zip(results, body.outputs))
    return [y if n in node["shared"] else lanes.mapped(y, old) for n, (y, old) in pairs], effects


def _is_mapped(new: Node, old: Node) -> bool:
    return new.ndim > old.ndim


def _to_front(x: Node, place: int) -> Node:
    return prims.permute(x, [place, *other_axes(x.ndim, [place])])


def _swapped(x: Node) -> Node:
    """Between steps first and lanes first."""
    return _to_front(x, 1)


def _by_lane(chosen: Node, x: Node, otherwise: Node) -> Node:
    return op("where", spread(chosen, [0], x.shape), x, otherwise)


def _picks(node: Node, count: int) -> list[Node]:
    return [control.pick(node, n) for n in range(count)]


@dataclass(frozen=True)
class _Lanes:
    """Each rule takes a node and its new arguments, of which one at least is mapped."""

    length: Size
    hints: Hints

    def mapped(self, new: Node, old: Node) -> Node:
        return new if _is_mapped(new, old) else prims.broadcast(new, (self.length, *new.shape))

    def all_mapped(self, new: Sequence[Node], old: Sequence[Node]) -> list[Node]:
        return [*map(self.mapped, new, old)]

    def together(self, graph: Graph, args: Sequence[Node]) -> control.Fragment:
        def rule(old: Node, new: Node) -> control.Fragment:
            if not any(map(_is_mapped, new.args, old.args)):
                return [new], []
            if old.op in _SEVERAL:
                return _SEVERAL[old.op](self, old, *new.args)
            if old.op in _SINGLE:
                return [_SINGLE[old.op](self, old, *new.args)], []
            if not old.primitive.result and batching_rule[old.primitive]:
                return [batched(old, new.args, self.length)], []
            used = [pick["index"] for pick in graph.users[old] if old.primitive.result]
            inputs = [control.placeholder(x) for x in old.args]
            alone = old.on(*inputs)
            results = _picks(alone, max(used, default=-1) + 1) if old.primitive.result else [alone]
            effects = (alone,) if old in graph.effects else ()
            return self.in_turn(Graph(tuple(inputs), tuple(results), effects), new.args)

        return spliced(graph, args, rule)

    def in_turn(self, graph: Graph, args: Sequence[Node]) -> control.Fragment:
        """By a scan over the lanes, which can run anything."""
        places = [n for n, (x, own) in enumerate(zip(args, graph.inputs)) if _is_mapped(x, own)]

        def step(_: list[Node], slices: list[Node]) -> control.Fragment:
            lane = dict(zip(places, slices))
            return control.inline(graph, [lane.get(n, x) for n, x in enumerate(args)])

        loop = control.scan(step, [], [args[n] for n in places], self.length)
        loop = recorded(loop, self.hints, is_frugal(loop))
        return _picks(loop, len(graph.outputs)), control.effects_of(loop)

    def without_idle(self, active: Node, args: Sequence[Node], olds: Sequence[Node]) -> list[Node]:
        """`args`, in which each lane that is not `active` repeats the first that is.

        So it fails no check, makes no NaN and ends its loops whenever that one does.
        """
        places = op("where", active, prims.iota(self.length), prims.size_value(self.length))
        first = prims.reduce("min", places, [0])

        def filled(x: Node) -> Node:
            return _by_lane(
                active, x, prims.broadcast(control.stop_gradient(prims.gather(x, [0], [first])), x.shape)
            )

        return [filled(x) if _is_mapped(x, old) else x for x, old in zip(args, olds)]

    def elementwise(self, old: Node, *args: Node) -> Node:
        """For markers, and for the axes that they name."""
        params = {"axes": tuple(axis + 1 for axis in old["axes"])} if "axes" in old.params else {}
        args = tuple(self.all_mapped(args, old.args))
        return replace(old, args=args, shape=(self.length, *old.shape), params={**old.params, **params})

    def bind_size(self, old: Node, value: Node) -> Node:
        raise _OneByOne  # each lane would have a size of its own

    def scatter(self, old: Node, *args: Node) -> Node:
        x, updates, *indices = self.all_mapped(args, old.args)
        axes = [0, *(axis + 1 for axis in old["axes"])]
        return prims.scatter(
            x, updates, axes, [positions(indices[0].shape, 0), *indices], old["mode"], old["unique"]
        )

    def contract(self, old: Node, *args: Node) -> Node:
        result = batched(old, args, self.length)
        if not prims.is_transient(old):
            return result
        return prims.transient(result) if result.op == old.op else result.on(prims.transient(result.args[0]))

    def attend(self, old: Node, scores: Node, values: Node, *scale: Node) -> Node:
        """The lanes are more rows, more columns, or else a batch axis."""
        if control.is_runtime(self.length):
            raise _OneByOne  # attention is not masked
        batch, own = old["batch"], old.args[:1] + old.args[2:]
        if not any(map(_is_mapped, (scores, *scale), own)):
            return _to_front(
                prims.attend(scores, move_first(values, batch + 1), batch, *scale), scores.ndim - 1
            )
        scores, *scales = self.all_mapped((scores, *scale), own)
        if _is_mapped(values, old.args[1]):
            return prims.attend(scores, values, batch + 1, *scales)
        scores, *scales = (move_first(x, batch) for x in (scores, *scales))
        return _to_front(prims.attend(scores, values, batch, *scales), batch)

    def attend_statistic(self, old: Node, _: Node, attention: Node) -> Node:
        inner = attention.args[0] if attention.op == "permute" else attention
        statistic = prims.attend_statistic(inner, old["part"])
        by_rows = _is_mapped(statistic, old) and inner["batch"] == old.args[1]["batch"]
        return _to_front(statistic, inner["batch"]) if by_rows else statistic

    def convolve(self, old: Node, *args: Node) -> Node:
        """The lanes join an axis that only the mapped tensors have, or else the groups."""
        if control.is_runtime(self.length):
            raise _OneByOne  # the number of groups must be known
        if self.length == 0:
            return prims.const(0, (0, *old.shape), old.dtype)
        roles, groups = [role for role in windows.ROLES if role != old["role"]], old["groups"]
        lacking = [role for role, x, own in zip(roles, args, old.args) if not _is_mapped(x, own)]
        axes = _JOINED[lacking[0] if lacking else None]
        # Channels are in groups, and the lanes go inside each. The weight's second axis is within one.
        grouped = {"image": 1, "weight": 0, "out": 1}

        def split(role: str, shape: Sequence[Size]) -> tuple[Size, ...]:
            axis = axes[role]
            outer = groups if lacking and axis == grouped[role] else 1
            return shaping.replaced(shape, axis, outer, self.length, shape[axis] // outer)

        def merged(role: str, shape: Sequence[Size]) -> tuple[Size, ...]:
            return shaping.replaced(shape, axes[role], self.length * shape[axes[role]])

        def joined(role: str, x: Node) -> Node:
            apart = prims.reshape(
                x, (self.length, *shaping.replaced(split(role, x.shape[1:]), axes[role] + 1))
            )
            return prims.reshape(move_first(apart, axes[role] + 1), merged(role, x.shape[1:]))

        role, slides = old["role"], old["slides"]
        a, b = (joined(name, x) if name in axes else x for name, x in zip(roles, args))
        whole = windows.convolve(
            role, a, b, merged(role, old.shape), slides, groups * (1 if lacking else self.length)
        )
        apart = _to_front(prims.reshape(whole, split(role, old.shape)), axes[role] + 1)
        return prims.reshape(apart, (self.length, *old.shape))

    def checkpoint(self, old: Node, *args: Node) -> control.Fragment:
        node = control.checkpoint(lambda: self.together(old["body"], args))
        return _picks(node, len(old["body"].outputs)), control.effects_of(node)

    def custom_vjp(self, old: Node, *args: Node) -> control.Fragment:
        """Each lane has cotangents of its own. Those of a shared argument are summed by its broadcast."""
        count, graph = old["outputs"], old["backward"]
        closed = count + old["primals"]
        residuals = closed + old["closed"]
        own = self.all_mapped(args[:closed], old.args)

        def backward(cotangents: list[Node]) -> control.Fragment:
            found, effects = self.together(graph, [*cotangents, *args[residuals:]])
            return self.all_mapped(found, graph.outputs), effects

        return _picks(
            control.custom_vjp(own[:count], own[count:], args[closed:residuals], backward), count
        ), []

    def cond(self, old: Node, predicate: Node, *args: Node) -> control.Fragment:
        """With a mapped predicate, each branch runs if any lane takes it."""
        yes, no = old["if_true"], old["if_false"]
        if not _is_mapped(predicate, old.args[0]):

            def branches() -> tuple[control.Fragment, control.Fragment]:
                (a, a_effects), (b, b_effects) = self.together(yes, args), self.together(no, args)
                shapes = [max(x.shape, y.shape, key=len) for x, y in zip(a, b)]
                return ([*map(prims.broadcast, a, shapes)], a_effects), (
                    [*map(prims.broadcast, b, shapes)],
                    b_effects,
                )

            node = control.cond(predicate, branches)
            return _picks(node, len(yes.outputs)), control.effects_of(node)

        def taken(graph: Graph, active: Node) -> Node:
            def branches() -> tuple[control.Fragment, control.Fragment]:
                results, effects = self.together(graph, self.without_idle(active, args, graph.inputs))
                return (results, effects), ([*map(zeros_like, results)], [])

            return control.cond(prims.reduce("max", active, [0]), branches)

        nodes = taken(yes, predicate), taken(no, op("not", predicate))
        a, b = (self.all_mapped(_picks(node, len(yes.outputs)), yes.outputs) for node in nodes)
        return [_by_lane(predicate, x, y) for x, y in zip(a, b)], [
            x for node in nodes for x in control.effects_of(node)
        ]

    def scan(self, old: Node, *args: Node) -> control.Fragment:
        """It is built again until no further carry comes to be mapped."""
        body, count = old["body"], old["carries"]
        (init, xs, consts), own_xs = control.scan_parts(old, args), control.scan_parts(old, old.args)[1]
        xs = [_swapped(x) if _is_mapped(x, own) else x for x, own in zip(xs, own_xs)]
        mapped = [*map(_is_mapped, init, old.args)]

        def as_carried(values: Sequence[Node]) -> list[Node]:
            return [self.mapped(x, own) if flag else x for x, own, flag in zip(values, body.inputs, mapped)]

        def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
            results, effects = self.together(body, [*carries, *slices, *consts])
            mapped[:] = [flag or _is_mapped(x, own) for flag, x, own in zip(mapped, results, body.outputs)]
            return [*as_carried(results), *results[count:]], effects

        before = None
        while mapped != before:
            if old["length"] is None and mapped[0]:
                return self.until_all_end(body, self.all_mapped(init, old.args), consts)
            before = list(mapped)
            loop = control.scan(step, as_carried(init), xs, old["length"], old["reverse"])
        loop = recorded(loop, self.hints, is_frugal(old))
        results = _picks(loop, len(body.outputs))
        ys = [
            _swapped(y) if y.ndim > own.ndim + 1 else y
            for y, own in zip(results[count:], body.outputs[count:])
        ]
        return [*results[:count], *ys], control.effects_of(loop)

    def until_all_end(self, body: Graph, init: Sequence[Node], consts: Sequence[Node]) -> control.Fragment:
        """A `while_loop` whose lanes end at different steps. Those that have ended keep their carries."""
        harmless = not body.effects and not control.contains(body, "scan", "call_torch")

        def step(carries: list[Node], _: list[Node]) -> control.Fragment:
            active, args = carries[1], [*carries[1:], *consts]
            results, effects = self.together(
                body, args if harmless else self.without_idle(active, args, body.inputs)
            )
            kept = [_by_lane(active, x, old) for x, old in zip(self.all_mapped(results, body.outputs), args)]
            return [prims.reduce("max", kept[0], [0]), *kept], effects

        loop = control.scan(step, [prims.reduce("max", init[0], [0]), *init], [], None)
        return _picks(loop, 1 + len(init))[1:], control.effects_of(loop)


#: By the tensor of a convolution that is not mapped, the axis of each other that the lanes join.
_JOINED: dict[str | None, dict[str, int]] = {
    "weight": {"image": 0, "out": 0},
    "image": {"weight": 0, "out": 1},
    "out": {"image": 1, "weight": 1},
    None: {"image": 1, "weight": 0, "out": 1},
}
_SINGLE: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(
        ("mark", "stop_gradient", "saved", "barrier", "windows", "first_max"), _Lanes.elementwise
    ),
    "bind_size": _Lanes.bind_size,
    "scatter": _Lanes.scatter,
    "contract": _Lanes.contract,
    "attend": _Lanes.attend,
    "attend_statistic": _Lanes.attend_statistic,
    "convolve": _Lanes.convolve,
}
_SEVERAL: dict[str, Callable[..., control.Fragment]] = {
    "checkpoint": _Lanes.checkpoint,
    "custom_vjp": _Lanes.custom_vjp,
    "cond": _Lanes.cond,
    "scan": _Lanes.scan,
}
