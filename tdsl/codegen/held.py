"""Runs a scan whose carries stay on chip: each program takes a tile of them through all the steps.

Results of which the programs have only shares go to scratch, and a further launch adds each up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tdsl.codegen.builder import Builder
from tdsl.codegen.folds import Partial
from tdsl.codegen.lower import Lowering, kernel_buffers, reshaped
from tdsl.codegen.schedule import Schedule, launch_options
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import Bounds, Config, fitted
from tdsl.ir import Graph, Hints, Node, Shape, Size, Sizes, bucket, dtypes, shaping, sizes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.kernel import Fused, FusedLoop
from tdsl.ir.recurrence import Recurrence, addends
from tdsl.ir.tile import Axis, Buffer, Launch, Value

_MOST_WRITTEN = 128  # operations in the steps that are written out together


class HeldGeometry:
    def __init__(self, kernel: FusedLoop, step: Recurrence) -> None:
        self.kernel, self.step, self.extents = kernel, step, step.extents
        self.most_steps = min(bucket(_MOST_WRITTEN // (len(step.nodes) + 1)), 16)
        cost = 1 + sum(ELEMENTWISE[node.op].cost if node.op in ELEMENTWISE else 1 for node in step.nodes)
        self.work = cost * sizes.product(self.extents) * kernel.length
        edges = [node.shape[-1] for node in (*kernel.inputs, *kernel.outputs) if node.ndim]
        self.aligning = sizes.symbols(*(n for n in edges if sizes.exact_quotient(n, 16) is None))
        axes = range(len(self.extents))
        #: The axes that every program has whole, and those that nothing sums over.
        self.whole = [axis for axis in axes if step.shares[axis] is None]
        self.free = [axis for axis in axes if step.shares[axis] == set()]

        def scratch(axis: int) -> int:
            shares = step.shares[axis] or ()
            return sum(Hints({})(write.value.size) for write in step.writes if write.value in shares)

        #: The others, with those first that are dearest to cut.
        self.summed = sorted((a for a in reversed(axes) if step.shares[a]), key=scratch, reverse=True)

    def hinted(self, hints: Hints) -> HeldGeometry:
        return self

    def count(self, values: Sizes, *roles: str) -> int:
        """The points along the "inner" axes, which a step sums over, or else along the others."""
        axes = [*self.whole, *self.summed] if "inner" in roles else self.free
        return sizes.evaluate(sizes.product(self.extents[axis] for axis in axes), values)

    def suits(self, hints: Hints) -> bool:
        return True

    def tiles(self, config: Config, target: Target, bounds: Bounds) -> list[int]:
        """`inner` is for the axes that a step sums over, and `rows` for the others."""
        tiles = [
            max(bucket(sizes.interval(self.extents[a])[1]), 2) if a in self.whole else 1
            for a in range(len(self.extents))
        ]
        held = sizes.evaluate(sizes.product(tiles), {})
        for axes, budget in ((self.summed, config["inner"] // held), (self.free[::-1], config["rows"])):
            for axis in axes:
                most = min(sizes.interval(self.extents[axis], bounds)[1], budget)
                tiles[axis] = fitted(bucket(max(most, 2)), self.extents[axis], target) if budget > 1 else 1
                budget //= bucket(tiles[axis])
        return tiles


def _destination(result: Node, index: Shape, build: Builder) -> tuple[Size, Value | None]:
    """Where an element of one of the scan's own results lies in `result`, which views and converts that."""
    views, valid = [], None
    while result.op != "pick":
        views.append(result)
        (result,) = result.args
    for view in reversed(views):
        if view.op == "reshape":
            index = reshaped(index, view.args[0].shape, view.shape, shaping.unflatten)
        elif view.op == "permute":
            index = tuple(index[axis] for axis in view["order"])
        elif view.op == "slice":
            index = shaping.replaced(index, view["axis"], index[view["axis"]] - view["start"])
            valid = build.all_of(valid, build.inside(index[view["axis"]], view.shape[view["axis"]]))
    return shaping.flatten(index, (views[0] if views else result).shape), valid


@dataclass
class _HeldLoop:
    geometry: HeldGeometry
    config: Config
    target: Target
    bounds: Bounds

    def __post_init__(self) -> None:
        self.kernel, self.step = kernel, step = self.geometry.kernel, self.geometry.step
        self.build = build = Builder(self.bounds)
        self.buffers = kernel_buffers(kernel)
        tiles = self.geometry.tiles(self.config, self.target, self.bounds)
        self.axes = [build.axis("state", extent, tile) for extent, tile in zip(step.extents, tiles)]
        self.cut = [n for n, axis in enumerate(self.axes) if axis.tile == 1 or not build.covers(axis)]
        self.time = build.axis("step", sizes.ceildiv(kernel.length, self.config["steps"]), 1)
        ends = (*step.starts, *step.updates, *(write.value for write in step.writes))
        graph = Graph((*kernel.inputs, step.number, *step.carries), ends)
        self.fresh_lowering = partial(Lowering, Fused("map", graph, (), (), {}, {}), build, self.buffers, [])
        self.lowering = self.fresh_lowering()
        #: For each result that the programs have shares of: where those go, and how many there are.
        self.partials: dict[Node, tuple[Buffer, Size]] = {}

    def _along(self, node: Node) -> list[Axis]:
        return [self.axes[n] for n in self.step.spans(node) if n is not None]

    def _index(self, node: Node) -> Shape:
        return tuple(0 if n is None else self.axes[n].index for n in self.step.spans(node))

    def _shared(self, node: Node) -> list[int]:
        return [n for n in self.cut if node in (self.step.shares[n] or ())]

    def _first(self, axes: Sequence[int]) -> Value | None:
        return self.build.all_of(*(self.build.test(-self.axes[n].start) for n in axes))

    def _as_share(self, x: Value, have: Sequence[int], like: Node) -> Value:
        """`x`, to be added to shares. Along an axis where all programs have all of it, the first keeps it."""
        first = self._first([n for n in self._shared(like) if n not in have])
        is_zero = x.op == "const" and x.param == 0
        return (
            x if first is None or is_zero else self.build.op("where", first, x, self.build.const(0, x.dtype))
        )

    def _read(self, x: Node, like: Node) -> Value:
        return self.lowering.value(x, self._index(like))

    def _computed(self, node: Node) -> Value:
        build, summed = self.build, [self.axes[n] for n in self.step.summed(node)]
        build.location = node.location
        if node.op == "reduce":
            return build.reduce(node["kind"], self._read(node.args[0], node.args[0]), summed)
        if node.op == "contract":
            a, b = (self._read(x, x) for x in node.args)
            return build.product(a, b, build.const(0, node.dtype), summed, 0)
        if not self._shared(node) or not node.primitive.pointwise:
            return self.lowering.compute(node, self._index(node), None)
        args = [self._read(x, node) for x in node.args]
        if node.op == "convert":  # shares are rounded once they have been added up
            return args[0] if node.dtype.is_narrow else build.convert(args[0], node.dtype)
        kept = len(args) - len(addends(node))
        args[kept:] = (
            self._as_share(x, self._shared(arg), node) for x, arg in zip(args[kept:], addends(node))
        )
        if node.op == "fma":
            args[0] = self._as_share(
                args[0], [*self._shared(node.args[0]), *self._shared(node.args[1])], node
            )
        return build.op(node.op, *args)

    def _store(
        self, number: int, before: Shape, node: Node, value: Value, exists: Value | None = None
    ) -> None:
        """Puts `value`, which `node` spans, into each output that comes from the scan's result `number`."""
        build, shared = self.build, self._shared(node)
        repeated = [n for n in self.cut if n not in shared and n not in self.step.spans(node)]
        for result in (x for x in self.kernel.outputs if _source(x)["index"] == number):
            offset, valid = _destination(result, (*before, *self._index(node)), build)
            buffer, stored = self.buffers[result], value
            if shared:
                counts = tuple(self.axes[n].tiles for n in shared)
                size = sizes.product(counts) * result.size
                made = Buffer("partial", value.dtype, size), sizes.product(counts)
                buffer, _ = self.partials.setdefault(result, made)
                part = shaping.flatten(tuple(self.axes[n].start // self.axes[n].tile for n in shared), counts)
                offset += part * result.size
            else:
                stored = build.convert(value, result.dtype)
            build.store(
                buffer, offset, stored, self._along(node), build.all_of(exists, valid, self._first(repeated))
            )

    def _take_steps(self, carries: Partial) -> Partial:
        count, length = self.config["steps"], self.kernel.length
        for n in range(count):
            done = self.time.index * count + n
            exists = self.build.all_of(self.build.test(length - 1 - done)) if n else None
            new = self._take_step(carries, length - 1 - done if self.kernel.loop.reverse else done, exists)
            carries = [self.build.op("where", exists, *pair) for pair in zip(new, carries)] if exists else new
        return carries

    def _take_step(self, carries: Partial, number: Size, exists: Value | None) -> Partial:
        self.lowering = self.fresh_lowering()
        step, known = self.step, self.lowering.known
        known |= {step.number: self.build.index(number), **dict(zip(step.carries, carries))}
        for node in step.nodes:
            if node in step.tied:
                known[node] = self._computed(node)
        for result, index, node in step.writes:
            self._store(result, (number, *index), node, self._read(node, node), exists)
        return [
            self._as_share(self._read(x, carry), self._shared(x), carry)
            for x, carry in zip(step.updates, step.carries)
        ]

    def _finish(
        self, build: Builder, grid: Sequence[Axis], suffix: str, options: Mapping[str, int]
    ) -> Launch:
        buffers = [*self.buffers.values(), *(buffer for buffer, _ in self.partials.values())]
        return build.finish(self.kernel.name + suffix, grid, buffers, self.kernel.symbols, options)

    def _adding_up(self, result: Node) -> Launch:
        build, (shares, count) = Builder(self.bounds), self.partials[result]
        build.location = result.location
        parts, places = build.axis("parts", count, 16), build.axis("place", result.size, 128)
        terms = build.load(shares, parts.index * result.size + places.index)
        part = build.convert(build.reduce("sum", terms, [parts]), dtypes.float64)
        zero = build.const(0, part.dtype)
        (total,) = build.loop(parts, lambda old: [build.op("add", old[0], part)], [zero], [[places]])
        total = reduce(build.convert, (shares.dtype, _source(result).dtype, result.dtype), total)
        build.store(self.buffers[result], places.index, total, [places])
        return self._finish(build, [places], "_shares", {})

    def schedule(self) -> Schedule:
        build, step = self.build, self.step
        starts = [
            self._as_share(self._read(x, carry), (), carry) for x, carry in zip(step.starts, step.carries)
        ]
        lasts = build.loop(self.time, self._take_steps, starts, [*map(self._along, step.carries)])
        for number, (carry, last) in enumerate(zip(step.carries, lasts)):
            self._store(number, (), carry, last)
        launch = self._finish(build, [self.axes[n] for n in self.cut], "", launch_options(self.config))
        scratch = tuple(buffer for buffer, _ in self.partials.values())
        return Schedule((launch, *map(self._adding_up, self.partials)), tuple(self.buffers.values()), scratch)


def _source(result: Node) -> Node:
    return result if result.op == "pick" else _source(result.args[0])


def schedule_held(geometry: HeldGeometry, config: Config, target: Target, bounds: Bounds) -> Schedule:
    return _HeldLoop(geometry, config, target, bounds).schedule()
