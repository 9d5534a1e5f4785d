"""Turns a kernel and a config into launches. Every config is right for every size.

One scheme serves maps, reductions, contractions and attention: the outer axes form the grid, and a
`Stage` does the work for each tile of them. Two variations need several launches, which pass
partial results through scratch: sharing a row among programs, and reducing across the rows as well.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tdsl.codegen.builder import Builder
from tdsl.codegen.cascade import Cascade, Partials
from tdsl.codegen.folds import Fold, Partial
from tdsl.codegen.geometry import Geometry
from tdsl.codegen.lower import kernel_buffers
from tdsl.codegen.rewriting import cut_whole_axes
from tdsl.codegen.routes import Listing, share
from tdsl.codegen.stage import Stage, advanced
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import Bounds, Config, Tiles, share_out, tile_runs
from tdsl.ir import Node, Size, dtypes, shaping, sizes
from tdsl.ir.kernel import LibraryCall
from tdsl.ir.tile import Axis, Buffer, Launch


@dataclass(frozen=True)
class Schedule:
    """The launches use `buffers`, one for each input and output of the kernel, and `scratch`."""

    launches: tuple[Launch, ...]
    buffers: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...] = ()
    #: Each runs in place of its launch, unless its routine declines.
    calls: Mapping[Launch, LibraryCall] = field(default_factory=dict)
    #: Further buffers, which each launch has as its guards.
    guards: tuple[Buffer, ...] = ()

    def with_launches(self, change: Callable[[Launch], Launch]) -> Schedule:
        launches = {old: change(old) for old in self.launches}
        calls = {launches[old]: call for old, call in self.calls.items()}
        return replace(self, launches=tuple(launches.values()), calls=calls)

    def guarded(self, count: int) -> Schedule:
        """The vendor's routine cannot read a guard, so it is left out."""
        guards = tuple(Buffer("taken", dtypes.bool, 1) for _ in range(count))
        launches = (replace(x, buffers=(*x.buffers, *guards), guards=guards) for x in self.launches)
        return Schedule(tuple(launches), self.buffers, self.scratch, {}, guards) if count else self


def launch_options(config: Config) -> dict[str, int]:
    names = "warps", "stages", "group", "prefetch", "vectors", "packs"
    return {name: config[name] for name in names if name in config}


def _offset(*axes: Axis) -> Size:
    return shaping.flatten(tuple(axis.index for axis in axes), tuple(axis.extent for axis in axes))


@dataclass
class _Scheduler:
    geometry: Geometry
    config: Config
    target: Target
    bounds: Bounds
    tf32: bool
    buffers: Mapping[Node, Buffer]

    def __post_init__(self) -> None:
        self.kernel = self.geometry.kernel
        self.partials: dict[Node, list[Buffer]] = {}
        self.tables: list[Buffer] = []
        self.tiles = tile_runs(self.geometry, self.config, self.target, {}, self.bounds)
        self.split = self.config.get("split", 1) if self.geometry.of("inner") else 1

    @property
    def scratch(self) -> list[Buffer]:
        return [*self.tables, *(buffer for buffers in self.partials.values() for buffer in buffers)]

    def stage(self, tiles: Tiles | None = None, sharing: bool = False) -> tuple[Stage, Axis]:
        """A new launch, and its axis over the programs among which work is split."""
        build = Builder(self.bounds)
        part = build.axis("part", self.split, 1)
        parts = (self.geometry, self.buffers, tiles or self.tiles, self.config, self.target, self.tf32)
        return Stage(build, *parts, part=part if sharing else None), part

    def finish(self, stage: Stage, grid: Sequence[Axis], suffix: str = "") -> Launch:
        buffers, options = [*self.buffers.values(), *self.scratch], launch_options(self.config)
        if self.target.is_gpu and self.kernel.family == "attend":
            cut_whole_axes(stage.build, [axis for run, axis in stage.axes.items() if run.role != "n"])
        return stage.build.finish(
            self.kernel.name + suffix, grid, buffers, self.kernel.symbols, options, self.tf32
        )

    def allocate(self, fold: Fold, state: Partial, axes: Sequence[Axis]) -> list[Buffer]:
        size = self.split * sizes.product(axis.extent for axis in axes)
        self.partials[fold.node] = [Buffer("partial", value.dtype, size) for value in state]
        return self.partials[fold.node]

    def gather_partials(self, fold: Fold, parts: Axis, axes: Sequence[Axis]) -> None:
        build = fold.build
        build.location = fold.node.location
        states = []
        for buffer, carried in zip(self.partials[fold.node], fold.carried(axes)):
            same_along = {axis.index: 0 for axis in axes if axis not in carried}
            partial = build.load(buffer, sizes.substitute(_offset(parts, *axes), same_along))
            states.append(build.convert(partial, fold.node.dtype))
        wide = states if self.target.is_gpu else fold.widened(states)  # a GPU adds them as a tree
        fold.learn(fold.narrowed(fold.merge(lambda kind, term: build.reduce(kind, term(wide), [parts]))))

    def launches(self) -> list[Launch]:
        if self.kernel.across:
            return self.with_columns()
        if self.split > 1:
            return self.with_shared_rows()
        stage, _ = self.stage()
        surveys = self.survey(stage)
        stage.run()
        grid = stage.outer[-1:] + stage.outer[:-1] if self.config.get("across") else stage.outer
        if self.target.is_gpu or not self.kernel.combines:
            return [*surveys, self.finish(stage, grid)]
        places = [
            place
            for node, place in stage.lowering.accesses
            if node in self.kernel.outputs and node.op == "scatter"
        ]
        apart = [axis for axis in grid if all(axis.index in place for place in places)]
        launch = self.finish(stage, [*apart, *(axis for axis in grid if axis not in apart)])
        return [*surveys, replace(launch, apart=len(apart))]

    def survey(self, stage: Stage) -> list[Launch]:
        """The launch that lists for `stage` the tiles that its mask leaves, if that is worth one."""
        if (axes := stage.surveyed()) is None:
            return []
        size = sizes.product(axis.tiles for axis in axes) * (stage.looped[-1].tiles + 2)
        self.tables.append(table := Buffer("tiles", dtypes.int32, size))

        def listing(axes: Sequence[Axis]) -> Listing:
            numbers = tuple(axis.start // axis.tile for axis in axes)
            return Listing(table, shaping.flatten(numbers, tuple(axis.tiles for axis in axes)))

        before, _ = self.stage(sharing=stage.part is not None)
        grid = before.surveyed() or []
        before.router(before.folds(before.sweeps[0])).survey(listing(grid))
        stage.listing = listing(axes)
        return [replace(self.finish(before, grid, "_survey"), options={"warps": self.config.get("warps", 1)})]

    def with_shared_rows(self) -> list[Launch]:
        """Each sweep is a launch, whose programs leave their partial states for the next one to merge."""
        stage, part = self.stage(sharing=True)
        launches = self.survey(stage)
        for number, forms in enumerate(stage.sweeps, 1):
            for fold, state in stage.run_sweep(forms).items():
                for buffer, value in zip(self.allocate(fold, state, stage.outer), state):
                    stage.build.store(buffer, _offset(part, *stage.outer), value, stage.outer)
            launches.append(self.finish(stage, [part, *stage.outer], f"_pass{number}"))
            # With only the merging left, smaller tiles make room for all the parts.
            last = number == len(stage.sweeps) and not stage.full_outputs
            stage, part = self.stage(self.merging_tiles(inner=False) if last else None, sharing=True)
            parts = stage.build.axis("parts", self.split, self.split)
            for fold in (fold for done in stage.sweeps[:number] for fold in stage.folds(done)):
                self.gather_partials(fold, parts, stage.outer)
        stage.store_outputs()
        return [*launches, self.finish(stage, [part, *stage.outer] if stage.full_outputs else stage.outer)]

    def merging_tiles(self, inner: bool) -> Tiles:
        runs = [run for run in self.tiles if (run.role == "inner") == inner]
        budget = max(2048 // self.split, 8) if self.target.is_gpu else 256
        return self.tiles | share_out(runs, budget, self.target)

    def with_columns(self) -> list[Launch]:
        """Each program takes a share of the rows and sums its own columns; a second launch adds those up."""
        stage, part = self.stage()
        build, columns = stage.build, stage.inner
        folds = [Fold(node, stage.lowering, stage.outer) for node in stage.across]
        spans = {axis: (0, axis.extent) for axis in stage.outer} | {
            stage.outer[0]: share(stage.outer[0], part)
        }
        steps, stretch = stage.steps(stage.outer, part), max(stage.stretch(folds), 16)
        # Sums that stay in memory cannot start again for each stretch, so long ones are wider.
        wide = bool(stage.looped) and math.prod(steps.values()) > stretch
        empty = {fold: fold.widened(fold.empty()) if wide else fold.empty() for fold in folds}
        buffers = {fold: self.allocate(fold, empty[fold], columns)[0] for fold in folds}
        place = _offset(part, *columns)

        def keep(sums: Partials) -> None:
            for fold, (value,) in sums.items():
                build.store(buffers[fold], place, value, columns)

        def on_chip(sums: Partials | None) -> Partials:
            stage.run()
            return advanced(folds, sums)

        def add_to_memory() -> None:
            sums = {}
            for fold, new in advanced(folds, None).items():
                sums[fold] = fold.joined(
                    [build.load(buffers[fold], place)], fold.widened(new) if wide else new
                )
            keep(sums)

        def in_memory() -> None:
            build.barrier()
            stage.run(add_to_memory)

        if stage.looped:
            stage.visit(stage.looped, lambda: keep(empty))
            build.changing(set(buffers.values()), stage.outer)
            stage.visit(stage.outer, in_memory, spans)
        else:
            keep(Cascade(build, folds, columns, on_chip).run(steps, spans, stretch))
        first = self.finish(stage, [part])

        stage, _ = self.stage(self.merging_tiles(inner=True))
        parts = stage.build.axis("parts", self.split, self.split)
        for node in stage.across:
            self.gather_partials(Fold(node, stage.lowering, ()), parts, stage.inner)
        stage.store(stage.late)
        return [
            first,
            self.finish(stage, [*stage.inner, parts] if self.split == 1 else stage.inner, "_columns"),
        ]


def schedule(
    geometry: Geometry,
    config: Config,
    target: Target,
    bounds: Bounds,
    tf32: bool,
    buffers: Mapping[Node, Buffer] | None = None,
) -> Schedule:
    """`bounds` encloses the sizes of the calls that the launches will serve. `buffers` may be another's."""
    scheduler = _Scheduler(geometry, config, target, bounds, tf32, buffers or kernel_buffers(geometry.kernel))
    launches = scheduler.launches()
    return Schedule(tuple(launches), tuple(scheduler.buffers.values()), tuple(scheduler.scratch))
