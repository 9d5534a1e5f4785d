"""Removes sizes that are known only at run time, so that no back end meets one.

An axis of such a size is stored at its upper bound. The true elements come first; the rest hold
anything, and are masked wherever they could reach a true one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from tdsl.ir import Graph, Node, Shape, Size, Sym, control, dtypes, prims, shaping, sizes
from tdsl.ir.control import is_runtime
from tdsl.ir.errors import ShapeError
from tdsl.ir.formulas import op, other_axes, positions, spread, unpermute
from tdsl.ir.rules import Rules
from tdsl.passes.branches import inline_unless

_OPERATIONS = {"floordiv": "floordiv", "mod": "mod", "min": "minimum", "max": "maximum"}
#: A rule takes a `Padder`, a node that meets a run-time size, and its arguments at their bounds.
#: Attention is recognised only where it has no such size.
padding_rule: Rules[Callable[..., Node]] = Rules(
    "padding",
    lambda one: not one.marker and one.name not in ("input", "pick", "attend", "attend_statistic"),
)


def pad_runtime_sizes(graph: Graph) -> Graph:
    """Takes a graph with no gradient and no cond."""
    if not control.contains(graph, "bind_size"):
        return graph
    outputs, effects = Padder({}).inline(graph, graph.inputs)
    return replace(graph, outputs=tuple(outputs), effects=tuple(effects))


def _limit(size: Size, upper: bool) -> Size:
    """A bound of `size` that has no run-time symbol. The factors of a product are not negative."""
    if isinstance(size, int) or not is_runtime(size):
        return size
    if size.kind == "polynomial":
        return sizes.total(
            c * sizes.product(_limit(atom, upper == (c > 0)) for atom in atoms) for c, atoms in size.terms
        )
    if size.kind == "symbol":
        return _limit(cast(Size, size.range[1]), True) if upper else 0
    a, b = size.operands
    if size.kind == "mod":
        return _limit(b, True) - 1 if upper else 0
    if size.kind == "floordiv":
        return _limit(a, upper) // (sizes.maximum(_limit(b, not upper), 1) if is_runtime(b) else b)
    return (sizes.minimum if size.kind == "min" else sizes.maximum)(_limit(a, upper), _limit(b, upper))


def _bound(size: Size) -> Size:
    return sizes.maximum(_limit(size, upper=True), 0) if is_runtime(size) else size


def _bounds(shape: Shape) -> Shape:
    return tuple(map(_bound, shape))


def _fit(x: Node, own: Shape, shape: Shape) -> Node:
    """`x`, whose true shape is `own`, stored as the equal `shape` is, whose bounds may differ."""
    for axis, (old, new) in enumerate(zip(own, shape)):
        if is_runtime(old, new):
            x = prims.pad_axis(x, axis, 0, _bound(new))
    return x


def _take(x: Node, axis: int, index: Node, skewed: bool) -> Node:
    """`x` at `index[i]` along `axis`; if `skewed`, at `index[i, k]`, where k runs along its last axis."""
    axes = [axis, x.ndim - 1] if skewed else [axis]
    taken = prims.gather(x, axes, [index, positions(index.shape, 1)] if skewed else [index])
    return unpermute(taken, [*axes, *other_axes(x.ndim, axes)])


class Padder:
    def __init__(self, bound: dict[Sym, Node]) -> None:
        self.bound = bound

    def inline(self, graph: Graph, args: Sequence[Node]) -> control.Fragment:
        done = graph.apply(args, self.rewrite)
        effects = [done[node] for node in graph.effects if node.op != "bind_size"]
        return [done[node] for node in graph.outputs], effects

    def value(self, size: Size) -> Node:
        """`size` as a 0-d int64."""
        if isinstance(size, int) or not is_runtime(size):
            return prims.size_value(size)
        if size.kind == "symbol":
            return self.bound[size]
        if size.kind != "polynomial":
            return op(_OPERATIONS[size.kind], *map(self.value, size.operands))
        total = prims.size_value(0)
        for coefficient, atoms in size.terms:
            term = prims.size_value(coefficient)
            for atom in atoms:
                term = op("mul", term, self.value(atom))
            total = op("add", total, term)
        return total

    def masked(self, x: Node, shape: Shape, axes: Sequence[int], fill: float) -> Node:
        """`x`, whose true shape is `shape`, with `fill` past the true ends of `axes`."""
        for axis in axes:
            if is_runtime(shape[axis]):
                x = op("where", op("lt", positions(x.shape, axis), self.value(shape[axis])), x, fill)
        return x

    def rewrite(self, old: Node, new: Node) -> Node:
        if old.op == "bind_size":
            bound = self.value(old["symbol"].range[1])
            self.bound[old["symbol"]] = op("minimum", op("maximum", new.args[0], 0), bound)
            return new
        if old.op == "pick":
            return control.pick(new.args[0], old["index"])
        own = [value for value in old.params.values() if isinstance(value, Sym)]
        shapes = (size for x in (old, *old.args) for size in x.shape)
        if not (old.primitive.result or is_runtime(*own, *shapes)):
            return new
        return padding_rule[old.primitive](self, old, *new.args)

    @padding_rule("const", "iota", "permute", "broadcast", "cumulate", "barrier", trait="pointwise")
    def as_it_is(self, old: Node, *args: Node) -> Node:
        """For an operation in which the surplus cannot reach a true element."""
        if len(args) > 1:
            args = tuple(_fit(x, arg.shape, old.shape) for x, arg in zip(args, old.args))
        return replace(old, args=args, shape=_bounds(old.shape))

    @padding_rule("call_torch")
    def _call_torch(self, old: Node, *args: Node) -> Node:
        if is_runtime(*old["sizes"], *(size for x in old.args for size in x.shape)):
            raise ShapeError(
                f"{old['routine']} cannot take a size that is known only at run time", at=old.location
            )
        return old.on(*args)

    @padding_rule("scan")
    def _scan(self, old: Node, *args: Node) -> Node:
        """Steps past a run-time length leave the carries as they are."""
        body, length = old["body"], old["length"]
        init, xs, consts = control.scan_parts(old, args)
        own_init, own_xs, _ = control.scan_parts(old, old.args)
        init = [_fit(x, own.shape, carry.shape) for x, own, carry in zip(init, own_init, body.inputs)]
        xs = [_fit(x, own.shape, (length, *own.shape[1:])) for x, own in zip(xs, own_xs)]

        def run(args: Sequence[Node]) -> control.Fragment:
            outputs, effects = Padder(dict(self.bound)).inline(body, args)
            pairs = zip(outputs[: len(init)], body.outputs, body.inputs)
            return [
                *(_fit(x, own.shape, carry.shape) for x, own, carry in pairs),
                *outputs[len(init) :],
            ], effects

        def like_old(loop: Node) -> Node:
            return replace(loop, params={**old.params, **loop.params})

        if not is_runtime(length):
            return like_old(
                control.scan(lambda c, x: run([*c, *x, *consts]), init, xs, length, old["reverse"])
            )

        def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
            past = op("le", self.value(length), slices[-1])
            args, since = [*carries, *slices[:-1], *consts], control.now()
            outputs, effects = run(args)
            args = control.captures([], [*outputs, *effects], since)
            outputs, effects = inline_unless(past, control.close(args, (outputs, effects)), args)
            kept = [op("where", past, before, after) for before, after in zip(carries, outputs)]
            return [*kept, *outputs[len(kept) :]], effects

        most = _bound(length)
        return like_old(control.scan(step, init, [*xs, prims.iota(most)], most, old["reverse"]))

    @padding_rule("size")
    def _size(self, old: Node) -> Node:
        return self.value(old["size"])

    @padding_rule("require")
    def _require(self, old: Node, condition: Node) -> Node:
        return prims.require(self.masked(condition, old.shape, range(old.ndim), True), old["message"])

    @padding_rule("reduce")
    def _reduce(self, old: Node, x: Node) -> Node:
        x = self.masked(x, old.args[0].shape, old["axes"], prims.identity_of(old["kind"], x.dtype))
        return prims.reduce(old["kind"], x, old["axes"])

    @padding_rule("contract")
    def _contract(self, old: Node, a: Node, b: Node) -> Node:
        batch, inner = old["batch"], old["inner"]
        left, right = (arg.shape for arg in old.args)
        shared = (*left[:batch], *left[a.ndim - inner :], *right[batch + inner :])
        a = self.masked(a, left, range(a.ndim - inner, a.ndim), 0)
        b = self.masked(_fit(b, right, shared), shared, range(batch, batch + inner), 0)
        return prims.contract(a, b, batch, inner)

    @padding_rule("grouped_rows", "grouped_sums")
    def _grouped(self, old: Node, a: Node, b: Node, offsets: Node) -> Node:
        """The offsets keep the surplus rows out of every group."""
        left, right = (arg.shape for arg in old.args[:2])
        if is_runtime(*old.args[2].shape, *right[:-2]):
            raise ShapeError("the number of groups must be known before the call", at=old.location)
        right_too = shaping.replaced(right, b.ndim - 2, left[1])
        a, b = (
            self.masked(a, left, [1], 0),
            self.masked(_fit(b, right, right_too), right_too, [b.ndim - 2], 0),
        )
        return replace(old, args=(a, b, offsets), shape=_bounds(old.shape))

    @padding_rule("concat")
    def _concat(self, old: Node, *parts: Node) -> Node:
        """Joins the parts as they are stored, and then closes the gaps."""
        axis = old["axis"]
        lengths = [arg.shape[axis] for arg in old.args]
        shapes = (shaping.replaced(old.shape, axis, length) for length in lengths)
        whole = prims.concat([_fit(x, arg.shape, to) for x, arg, to in zip(parts, old.args, shapes)], axis)
        if not is_runtime(*lengths):
            return whole
        index = place = prims.iota(_bound(old.shape[axis]))
        for start, length in zip(prims.part_starts(old), lengths):
            if is_runtime(length):
                after = op("le", self.value(start + length), place)
                index = op("where", after, op("add", index, self.value(_bound(length) - length)), index)
        return _take(whole, axis, index, skewed=False)

    @padding_rule("gather")
    def _gather(self, old: Node, x: Node, *indices: Node) -> Node:
        x = self.masked(x, old.args[0].shape, old["axes"], 0)
        shape = old.args[1].shape
        return prims.gather(
            x, old["axes"], [_fit(i, own.shape, shape) for i, own in zip(indices, old.args[1:])]
        )

    @padding_rule("scatter")
    def _scatter(self, old: Node, x: Node, updates: Node, *indices: Node) -> Node:
        shape = old.args[2].shape
        first, *others = (_fit(index, own.shape, shape) for index, own in zip(indices, old.args[2:]))
        rest = [old.shape[axis] for axis in other_axes(x.ndim, old["axes"])]
        updates = _fit(updates, old.args[1].shape, (*shape, *rest))
        first = self.masked(first, shape, range(first.ndim), -1)
        return prims.scatter(x, updates, old["axes"], [first, *others], old["mode"], old["unique"])

    @padding_rule("reshape")
    def _reshape(self, old: Node, x: Node) -> Node:
        def outer(shape: Shape) -> list[Size]:
            """The number of blocks before each run-time axis, truly and as stored, and in all."""
            cuts = [*(axis for axis, size in enumerate(shape) if is_runtime(size)), len(shape)]
            return [sizes.product(form[:cut]) for cut in cuts for form in (shape, _bounds(shape))]

        source, shape = old.args[0].shape, _bounds(old.shape)
        if outer(source) == outer(old.shape):
            return prims.reshape(x, shape)
        offset = prims.const(0, shape, dtypes.int64)
        for axis, size in enumerate(old.shape):
            offset = op("add", op("mul", offset, self.value(size)), positions(shape, axis))
        indices: list[Node] = []
        for size in reversed(source):
            indices.insert(0, op("mod", offset, self.value(size)))
            offset = op("floordiv", offset, self.value(size))
        return prims.gather(x, range(x.ndim), indices) if indices else prims.broadcast(x, shape)

    def _offsets(self, old: Node, x: Node) -> tuple[Node, Node]:
        """For a slice or pad of `x`: the result's index i along its axis, and start + k*skew."""
        shape = (_bound(old.shape[old["axis"]]), *([x.shape[-1]] if old["skew"] != 0 else []))
        start = self.value(old["start"])
        if old["skew"] != 0:
            start = op("add", op("mul", positions(shape, 1), self.value(old["skew"])), start)
        return positions(shape, 0), start

    @padding_rule("slice")
    def _slice(self, old: Node, x: Node) -> Node:
        axis, start, step, skew = old["axis"], old["start"], old["step"], old["skew"]
        size = _bound(old.shape[axis])
        if not is_runtime(start, step, skew) and sizes.nonnegative(step) and sizes.nonnegative(skew):
            reach = start + (size - 1) * step + (x.shape[-1] - 1) * skew + 1
            whole = prims.pad_axis(x, axis, 0, sizes.maximum(reach, x.shape[axis]))
            return prims.slice_axis(whole, axis, start, size, step, skew)
        place, offset = self._offsets(old, x)
        return _take(x, axis, op("add", op("mul", place, self.value(step)), offset), skew != 0)

    @padding_rule("pad")
    def _pad(self, old: Node, x: Node) -> Node:
        axis, start, step, skew, fill = (old[name] for name in ("axis", "start", "step", "skew", "value"))
        source = old.args[0].shape
        if not is_runtime(start, step, skew):
            x = self.masked(x, source, [axis], fill)
            return prims.pad_axis(x, axis, start, _bound(old.shape[axis]), step, skew, fill)
        place, offset = self._offsets(old, x)
        distance, stride = op("sub", place, offset), self.value(step)
        index = op("floordiv", distance, stride)
        inside = op("and", op("le", 0, index), op("lt", index, self.value(source[axis])))
        lands = op("and", inside, op("eq", op("mul", index, stride), distance))
        taken = _take(x, axis, index, skew != 0)
        return op("where", spread(lands, [axis, x.ndim - 1][: lands.ndim], taken.shape), taken, fill)
