"""Runs a whole scan as one kernel, where its state cannot stay on chip as `held.py` has it.

The grid covers the axes along which the steps never mix their data, usually the batch. Each program
runs every step for its own rows, and the step's kernels become stages with a barrier after each.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

from tdsl.codegen.builder import Builder
from tdsl.codegen.folds import Partial
from tdsl.codegen.geometry import Geometry
from tdsl.codegen.held import HeldGeometry
from tdsl.codegen.lower import kernel_buffers
from tdsl.codegen.schedule import Schedule, launch_options
from tdsl.codegen.stage import Stage
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import Bounds, Config, fitted, tile_runs
from tdsl.ir import Hints, Node, Sizes, bucket, sizes
from tdsl.ir.kernel import FusedLoop, Repeat
from tdsl.ir.recurrence import as_recurrence
from tdsl.ir.tile import Buffer

_CACHED_BYTES = 1 << 20  # weights that each program can read again at every step
_SMALL_STEP = 1 << 17  # work that one program does in about the time of a launch


class LoopGeometry:
    def __init__(self, kernel: FusedLoop) -> None:
        self.kernel, self.loop = kernel, kernel.loop
        body = self.loop.body
        #: For each value that a stage reads or writes, the input, output or scratch that holds it.
        self.places = dict(zip(body.inputs[1:], (*self.loop.outputs, *self.loop.reads)))
        self.places |= {start.outputs[0]: carry for start, carry in zip(self.loop.starts, self.loop.outputs)}
        kernels = (*self.loop.starts, *self.loop.stages, *kernel.ends)
        for node in (node for stage in kernels for node in (*stage.inputs, *stage.outputs)):
            self.places.setdefault(node, self.places.get(body.storage_of(node), body.storage_of(node)))
        self.written = {self.places[node] for stage in kernels for node in stage.outputs}

        probes = [Geometry(stage) for stage in kernels]
        leading = self.loop.outputs[0]
        found = (self._follow(probes, leading, axis) for axis in range(leading.ndim))
        #: For each independent axis, which axis of each stage's domain it is.
        self.rows = [rows for rows in found if rows is not None]
        self.extents = [probes[0].extents[rows[0]] for rows in self.rows]
        self.stages = [Geometry(stage, [rows[n] for rows in self.rows]) for n, stage in enumerate(kernels)]
        self.step_work = sizes.total(stage.work for stage in self.stages if stage.kernel in self.loop.stages)
        self.work = self.step_work * kernel.length
        self.aligning = frozenset().union(*(stage.aligning for stage in self.stages))

    @property
    def products(self) -> list[Geometry]:
        return [stage for stage in self.stages if stage.kernel.contraction]

    def hinted(self, hints: Hints) -> LoopGeometry:
        other = copy.copy(self)
        other.stages = [stage.hinted(hints) for stage in self.stages]
        return other

    def _follow(self, probes: Sequence[Geometry], leading: Node, axis: int) -> list[int] | None:
        """Each stage's own axis for `axis` of `leading`, if all its writes and reads keep to one row."""
        axis_of = {leading: axis}
        rows: dict[int, int] = {}
        for _ in probes:
            for number, probe in enumerate(probes):
                places = ((self.places[node], index) for node, index in probe.probe.accesses)
                accesses = [(place, index) for place, index in places if place in self.written]
                position = next(
                    (index[axis_of[place]] for place, index in accesses if place in axis_of), None
                )
                if position is None or number in rows:
                    continue
                own = [
                    n for n, a in enumerate(probe.axes) if a.index == position and probe.roles[n] != "inner"
                ]
                if not own or probe.extents[own[0]] != leading.shape[axis] or probe.kernel.across:
                    return None
                rows[number] = own[0]
                for place, index in accesses:
                    if (
                        position not in index
                        or index[axis_of.setdefault(place, index.index(position))] != position
                    ):
                        return None
        return [rows[number] for number in range(len(probes))] if len(rows) == len(probes) else None

    def count(self, values: Sizes, *roles: str) -> int:
        """The most points that one stage has along the axes with these roles."""
        return max(stage.count(values, *roles) for stage in self.stages)

    def suits(self, hints: Hints) -> bool:
        """Whether one kernel beats a launch for each stage of each step."""
        if any(stage.kernel.across for stage in self.stages):
            return False
        fixed = set(self.loop.reads[self.loop.outputs[0].args[0]["xs"] :])
        weights = {self.places[node] for stage in self.products for node in stage.kernel.inputs} & fixed
        rows = hints(sizes.product(self.extents))
        cached = sum(hints(node.size) * node.dtype.itemsize for node in weights) <= _CACHED_BYTES
        return hints(self.step_work) <= _SMALL_STEP * (8 * rows if rows >= 2 and cached else 1)


def loop_geometry(kernel: FusedLoop) -> HeldGeometry | LoopGeometry | None:
    """None if one kernel cannot run it."""
    if step := as_recurrence(kernel.loop.outputs[0].args[0]):
        return HeldGeometry(kernel, step)
    return None if any(isinstance(step, Repeat) for step in kernel.loop.body.steps) else LoopGeometry(kernel)


def _stage_config(stage: Geometry, config: Config, rows: int, target: Target) -> Config:
    budget = max(config["inner"] // rows, 16)
    if stage.kernel.contraction is None:
        reducing = stage.kernel.family != "map"
        return {"outer": 1 if reducing and target.is_gpu else budget, "inner": budget}
    if target.is_gpu:
        side = config["side"]
        return {"dot": config["dot"], "m": side, "n": side, "k": side, "d": side}
    # One tile for each whole side lets the weights be packed once, before the first step. A symbolic
    # side gets the longest, so that its sizes share one binary.
    sides = ([sizes.interval(run.extent)[1] for run in stage.of(role)] for role in ("m", "inner", "n"))
    m, k, n = (bucket(min(max(side, default=1), 1024)) for side in sides)
    return {"dot": config["dot"], "m": m, "k": k, "n": n, "d": 64}


def schedule_loop(
    geometry: LoopGeometry, config: Config, target: Target, bounds: Bounds, tf32: bool
) -> Schedule:
    kernel, loop, build = geometry.kernel, geometry.loop, Builder(bounds)
    own, counter = kernel_buffers(kernel), loop.body.inputs[0]
    inside = (place for place in geometry.places.values() if place not in own and place is not counter)
    scratch = {node: Buffer("between", node.dtype, node.size) for node in inside}
    every = own | scratch
    buffers = {node: every[place] for node, place in geometry.places.items() if place in every}
    grid = [build.axis("batch", extent, 1) for extent in geometry.extents[:-1]]
    grid += [build.axis("batch", n, fitted(config["rows"], n, target)) for n in geometry.extents[-1:]]
    time = build.axis("step", kernel.length, 1)
    build.changing({every[place] for place in geometry.written}, [time])

    def stage(number: int, part: Geometry) -> Stage:
        shared = {(rows[number],): axis for rows, axis in zip(geometry.rows, grid)}
        given = {run: shared[run.axes] for run in part.runs if run.axes in shared}
        settings = _stage_config(part, config, grid[-1].tile if grid else 1, target)
        tiles = tile_runs(part, settings, target, {run: axis.tile for run, axis in given.items()}, bounds)
        made = Stage(build, part, buffers, tiles, settings, target, tf32, given)
        made.lowering.known[counter] = build.index(
            kernel.length - 1 - time.index if loop.reverse else time.index
        )
        return made

    def run(stages: Sequence[Stage]) -> Partial:
        for one in stages:
            one.visit(one.uncovered([axis for axis in one.outer if axis not in grid]), one.run)
            build.barrier()
        return ()

    stages = [stage(number, part) for number, part in enumerate(geometry.stages)]
    first, last = len(loop.starts), len(stages) - len(kernel.ends)
    run(stages[:first])
    build.loop(time, lambda _: run(stages[first:last]))
    build.changing({every[place] for place in geometry.written}, [])
    run(stages[last:])
    launch = build.finish(kernel.name, grid, [*every.values()], kernel.symbols, launch_options(config), tf32)
    return Schedule((launch,), tuple(own.values()), tuple(scratch.values()))
