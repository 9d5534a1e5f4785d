"""Turns a kernel and a config into launches. Every config is right for every size.

One scheme serves maps, reductions and contractions. The outer axes form the grid. The inner axes
are whole where a tile covers them, and are otherwise looped over, once for each pass that the
reductions need. With `split` above 1 each pass is a launch whose programs share a row between them,
and leave partial states for the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tdsl.codegen.builder import Builder
from tdsl.codegen.folds import Fold, State, plan_passes
from tdsl.codegen.geometry import Geometry, Run, contraction
from tdsl.codegen.lower import Lowering, kernel_buffers
from tdsl.codegen.target import Target
from tdsl.ir import primitives as prims
from tdsl.ir import sizes
from tdsl.ir.graph import Node
from tdsl.ir.sizes import Interval, Size, Sym
from tdsl.ir.tile import Axis, Buffer, Launch, Value

Config = Mapping[str, int]
Bounds = Mapping[Sym, Interval]

LAUNCH_OPTIONS = ("warps", "stages", "group", "prefetch")
_LONG_RUN = 48  # on a CPU, a contraction tiles a run this long by itself rather than divide its index


@dataclass(frozen=True)
class Schedule:
    """The launches use `buffers`, one for each input and output of the kernel, and `scratch`."""

    launches: tuple[Launch, ...]
    buffers: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...] = ()


def power_of_two(count: float) -> int:
    """The least that is at least `count`."""
    return 1 << (max(int(count), 1) - 1).bit_length()


def fitted(tile: int, extent: Size, target: Target, least: int = 1) -> int:
    """`tile`, or less if `extent` can never fill it."""
    most = sizes.interval(extent)[1]
    if most >= tile:
        return max(tile, least)
    return max(power_of_two(most) if target.is_gpu else int(most), least, 2)


def _spread(runs: Sequence[Run], budget: int, target: Target, first: int | None = None) -> dict[Run, int]:
    """Tiles that hold about `budget` elements, filled from the innermost run, which takes at most `first`."""
    tiles = {}
    for run in reversed(runs):
        tiles[run] = fitted(min(budget, first or budget), run.extent, target)
        budget, first = max(budget // power_of_two(tiles[run]), 1), None
    return tiles


def _joined(runs: Sequence[Run], role: str, target: Target) -> list[Run]:
    """The runs of one side of a contraction, the last of which is to be tiled."""
    count = len(runs)
    if not target.is_gpu:
        lengths = (sizes.interval(sizes.product(r.extent for r in runs[-n:]))[1] for n in range(1, count))
        count = next((n for n, length in enumerate(lengths, 1) if length >= _LONG_RUN), count)
    last = reduce(Run.then, runs[-count:]) if runs else Run((), 1, role, math.inf, 0, False)
    return [*runs[: len(runs) - count], last]


def _tiles(geometry: Geometry, config: Config, target: Target) -> dict[Run, int]:
    """The runs in the order of the program's axes, with their tiles."""
    if contraction(geometry.kernel) is None:
        tiles = _spread(geometry.of("outer"), config["outer"], target, config.get("lane"))
        tiles |= _spread(geometry.of("inner"), config.get("inner", 1), target)
        return {run: tiles[run] for run in geometry.runs}
    sides = {role: _joined(geometry.of(role), role, target) for role in ("m", "inner", "n")}
    m, k, n = (sides[role][-1] for role in sides)
    tiles = dict.fromkeys([*geometry.of("batch"), *(run for runs in sides.values() for run in runs[:-1])], 1)
    if not config["dot"]:
        tiled = {m: config["m"], k: config["k"], n: config["n"]}
        order = sorted((run for run in tiled if run.axes), key=lambda run: -run.stride)
        return tiles | {run: fitted(tiled[run], run.extent, target) for run in order}
    least = 16 if target.is_gpu else 2
    order = (
        [n, k, m] if m.stored and not n.stored else [m, k, n]
    )  # so that the result is stored along its rows
    return tiles | {run: fitted(config[name], run.extent, target, least) for run, name in zip(order, "mkn")}


class _Program:
    """One launch in the making."""

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan
        self.build = build = Builder(plan.bounds)
        self.part = build.axis("part", plan.split, 1)
        self.axes = {run: build.axis(plan.name(run), run.extent, tile) for run, tile in plan.tiles.items()}
        self.parts = build.axis("parts", plan.split, plan.split)
        positions: list[Size] = [0] * len(plan.geometry.extents)
        for run, axis in self.axes.items():
            extents = tuple(plan.geometry.extents[number] for number in run.axes)
            for number, position in zip(run.axes, sizes.unflatten(axis.index, extents)):
                positions[number] = position
        self.lowering = Lowering(plan.kernel, build, plan.buffers, positions)
        self.outer = [axis for run, axis in self.axes.items() if run.role != "inner"]
        self.inner = [axis for run, axis in self.axes.items() if run.role == "inner"]
        self.looped = [axis for run, axis in self.axes.items() if run in plan.looped]

    def sweep(self, step: Callable[[State], State], state: State = (), level: int = 0) -> State:
        """Runs `step` for each tile of this program's share of the inner axes."""
        if level == len(self.looped):
            return step(state)
        axis = self.looped[level]
        span = None
        if self.plan.split > 1 and level == 0:
            chunk = sizes.ceildiv(axis.tiles, self.plan.split) * axis.tile
            span = self.part.index * chunk, sizes.minimum((self.part.index + 1) * chunk, axis.extent)
        carried = [self.outer] * len(state)
        return self.build.loop(axis, lambda now: self.sweep(step, now, level + 1), state, carried, span)

    def _advance(self, fold: Fold, state: State | None) -> State:
        """`state`, with the current tile taken in."""
        build = self.build
        build.location = fold.node.location
        if self.plan.config.get("dot"):
            a, b = self.lowering.factors(fold.node)
            *_, (first, m), (_, k), (_, n) = self.axes.items()
            a, b = (a, b) if first.role == "m" else (b, a)
            return [build.dot(a, b, (state or fold.empty())[0], m, k, n)]
        element = fold.element()
        new = fold.merge(lambda kind, term: build.reduce(kind, term(element), self.inner))
        if state is None:
            return new
        return fold.merge(lambda kind, term: self.lowering.combine(kind, term(state), term(new)))

    def run_pass(self, forms: Mapping[Node, type[Fold]]) -> dict[Fold, State]:
        folds = [form(node, self.lowering) for node, form in forms.items()]
        if not self.looped:
            return {fold: self._advance(fold, None) for fold in folds}

        def shared_out(flat: State) -> dict[Fold, State]:
            values = iter(flat)
            return {fold: [next(values) for _ in fold.empty()] for fold in folds}

        def step(flat: State) -> State:
            return [value for fold, state in shared_out(flat).items() for value in self._advance(fold, state)]

        return shared_out(self.sweep(step, [value for fold in folds for value in fold.empty()]))

    def learn(self, fold: Fold, state: State) -> None:
        self.build.location = fold.node.location
        self.lowering.known[fold.node] = fold.finish(state)

    def _partial_offset(self, part: Axis) -> Size:
        axes = (part, *self.outer)
        return sizes.flatten(tuple(axis.index for axis in axes), tuple(axis.extent for axis in axes))

    def leave_partials(self, fold: Fold, state: State) -> None:
        size = self.plan.split * sizes.product(axis.extent for axis in self.outer)
        self.plan.partials[fold.node] = [Buffer("partial", value.dtype, size) for value in state]
        for buffer, value in zip(self.plan.partials[fold.node], state):
            self.build.store(buffer, self._partial_offset(self.part), value, self.outer)

    def take_partials(self, fold: Fold) -> None:
        self.build.location = fold.node.location
        states = [self.build.load(b, self._partial_offset(self.parts)) for b in self.plan.partials[fold.node]]
        self.learn(fold, fold.merge(lambda kind, term: self.build.reduce(kind, term(states), [self.parts])))

    def store(self, nodes: Sequence[Node], valid: Value | None = None) -> State:
        # Checks come first, since they read what an update in place would overwrite.
        for node in sorted(nodes, key=lambda node: node.op != "require"):
            layout = set(self.plan.kernel.layouts[node])
            self.lowering.store(node, [a for run, a in self.axes.items() if layout & set(run.axes)], valid)
        return ()

    def cumulate(self, node: Node) -> None:
        build, lowering, kind = self.build, self.lowering, node["kind"]
        x = lowering.value(node.args[0], lowering.operand_index(node))
        build.location = node.location

        def step(before: State) -> State:
            running = build.prefix(kind, x, self.inner[-1]) if self.inner else x
            lowering.known[node] = lowering.combine(kind, before[0], running) if before else running
            self.store(self.plan.kernel.outputs)
            return [lowering.combine(kind, total, build.reduce(kind, x, self.inner)) for total in before]

        self.sweep(
            step, [build.const(prims.identity_of(kind, node.dtype), node.dtype)] if self.looped else []
        )

    def finish(self, split: bool, suffix: str = "") -> Launch:
        plan = self.plan
        options = {name: plan.config[name] for name in LAUNCH_OPTIONS if name in plan.config}
        grid = [self.part, *self.outer] if split else self.outer
        buffers = [*plan.buffers.values(), *plan.scratch]
        return self.build.finish(
            plan.kernel.name + suffix, grid, buffers, plan.kernel.symbols, options, plan.tf32
        )


class _Plan:
    """What the launches of one schedule share."""

    def __init__(
        self, geometry: Geometry, config: Config, target: Target, bounds: Bounds, tf32: bool
    ) -> None:
        self.geometry, self.config, self.bounds, self.tf32 = geometry, config, bounds, tf32
        self.kernel = geometry.kernel
        self.buffers = kernel_buffers(self.kernel)
        self.partials: dict[Node, list[Buffer]] = {}
        self.tiles = _tiles(geometry, config, target)
        inner = [run for run in self.tiles if run.role == "inner"]
        if (
            self.kernel.family == "cumulate" and len(inner) > 1
        ):  # a reshape has cut its axis, whose order matters
            by_order = sorted(inner, key=lambda run: self.kernel.inner.index(run.axes[0]))
            self.tiles = {run: tile for run, tile in self.tiles.items() if run not in inner}
            inner = [reduce(Run.then, by_order)]
            self.tiles[inner[0]] = fitted(config["inner"], inner[0].extent, target)
        self.split = config.get("split", 1) if inner else 1
        steps = {run: sizes.interval(run.extent, bounds)[1] / self.tiles[run] for run in inner}
        self.looped = [run for run in inner if self.split > 1 or steps[run] > 1 or self.tiles[run] == 1]

    @property
    def scratch(self) -> list[Buffer]:
        return [buffer for buffers in self.partials.values() for buffer in buffers]

    def name(self, run: Run) -> str:
        if self.kernel.family == "contract":
            return "k" if run.role == "inner" else run.role
        return "col" if run is next(reversed(self.tiles)) else "row"

    def launches(self) -> list[Launch]:
        kernel = self.kernel
        members = sorted(kernel.layouts, key=lambda node: node.serial)
        program = _Program(self)
        if kernel.family == "cumulate":
            program.cumulate(next(node for node in members if node.op == "cumulate"))
            return [program.finish(split=False)]
        reductions = [node for node in members if node.op in ("reduce", "contract")]
        passes = plan_passes(self.geometry, reductions, streaming=bool(self.looped))
        launches = []
        for number, forms in enumerate(passes):
            for fold, state in program.run_pass(forms).items():
                (program.leave_partials if self.split > 1 else program.learn)(fold, state)
            if self.split > 1:
                launches.append(program.finish(split=True, suffix=f"_pass{number + 1}"))
                program = _Program(self)
                for node, form in (item for done in passes[: number + 1] for item in done.items()):
                    program.take_partials(form(node, program.lowering))
        full = [node for node in kernel.outputs if set(kernel.layouts[node]) & set(kernel.inner)]
        split = self.split > 1 and bool(full)
        first = program.build.test(-program.part.index) if split else None
        program.store([node for node in kernel.outputs if node not in full], first)
        if full:
            program.sweep(lambda _: program.store(full))
        return [*launches, program.finish(split)]


def schedule(geometry: Geometry, config: Config, target: Target, bounds: Bounds, tf32: bool) -> Schedule:
    """`bounds` encloses the sizes of the calls that the launches will serve."""
    plan = _Plan(geometry, config, target, bounds, tf32)
    launches = plan.launches()
    return Schedule(tuple(launches), tuple(plan.buffers.values()), tuple(plan.scratch))
