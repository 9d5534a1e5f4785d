"""A rough time for a schedule, read from its tile program. It only orders candidates, and is never stored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tdsl.codegen.schedule import Schedule
from tdsl.codegen.target import Target
from tdsl.ir import Sizes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.sizes import byte_count, evaluate
from tdsl.ir.tile import Axis, Launch, Loop, Statement, Store, Value, walk


@dataclass(frozen=True)
class _Speeds:
    """For one thread or multiprocessor."""

    memory: float  # bytes a second
    cache: float
    arithmetic: float  # additions a second
    half_dot: float  # multiply-adds a second
    dot: float
    step: float  # seconds to begin a program or a loop's iteration
    launch: float


_CPU = _Speeds(memory=8e9, cache=4e10, arithmetic=4e10, half_dot=6e10, dot=6e10, step=2e-8, launch=1e-6)
_GPU = _Speeds(memory=2e10, cache=5e10, arithmetic=2e11, half_dot=2.5e12, dot=2e11, step=4e-8, launch=2e-6)
_LINE = 64  # bytes that memory delivers at once
_REGISTERS = 128  # elements of one tile that a GPU thread can hold


def predict(schedule: Schedule, sizes: Sizes, target: Target) -> float:
    """In seconds."""
    return sum(_launch_seconds(launch, sizes, target) for launch in schedule.launches)


def moved_bytes(launch: Launch, sizes: Sizes) -> int:
    """The launch's buffers, or what it can touch of those that it only picks from."""
    if launch.jobs:
        return byte_count(launch.buffers, sizes)
    touched = dict.fromkeys(launch.buffers, 0)
    loads = [(value.param, value.args[0]) for value in launch.values if value.op == "load"]
    for buffer, offset in [*loads, *((store.buffer, store.offset) for store in launch.stores)]:
        touched[buffer] += math.prod(evaluate(axis.extent, sizes) for axis in offset.scope)
    return sum(min(count, evaluate(b.size, sizes)) * b.dtype.itemsize for b, count in touched.items())


def _executions(launch: Launch, trips: Mapping[Loop, float]) -> Iterator[tuple[Value | Store, float]]:
    """Each value and store, in each loop that computes it, with how often a program does."""
    per_axis = {loop.axis: count for loop, count in trips.items()}
    for loop in (None, *trips):
        roots: list[Statement | Value] = list(launch.body if loop is None else (*loop.body, *loop.updates))
        roots += (init for other in trips for init in other.inits if loop is None)
        seen: set[Value | Store] = set()
        while roots:
            item = roots.pop()
            if isinstance(item, Value | Store) and item not in seen:
                seen.add(item)
                roots += item.operands if isinstance(item, Store) else item.args
                scope = (item.offset if isinstance(item, Store) else item).scope
                if loop is None or loop.axis in scope:
                    yield item, math.prod(per_axis[axis] for axis in scope if axis in per_axis)


def _launch_seconds(launch: Launch, sizes: Sizes, target: Target) -> float:
    programs = evaluate(launch.programs, sizes)
    moved = moved_bytes(launch, sizes)
    if launch.jobs:  # as if every program were one of the longest job's
        job = max(launch.jobs, key=lambda job: evaluate(job.programs, sizes))
        launch, sizes = job.body, {**sizes, **{s: evaluate(size, sizes) for s, size in job.sizes.items()}}
    rates = _GPU if target.is_gpu else _CPU
    extents = {axis: max(evaluate(axis.extent, sizes), 1) for axis in launch.axes}
    midway = {**sizes, **{s: (n - 1) // 2 for axis, n in extents.items() for s in (axis.index, axis.start)}}
    loops = [loop for loop in walk(launch.body) if isinstance(loop, Loop)]
    midway |= {s: evaluate(launch.usual[s], midway) for loop in loops for s in loop.gathered}
    trips = {x: max(math.ceil(evaluate(x.hi - x.lo, midway) / x.axis.tile), 1) for x in loops}

    def filled(axis: Axis) -> float:
        return extents[axis] / math.ceil(extents[axis] / axis.tile)

    def computed(*axes: Axis) -> float:
        return math.prod(axis.tile if target.is_gpu else filled(axis) for axis in axes)

    arithmetic = traffic = steps = largest = 0.0
    for item, count in _executions(launch, trips):
        steps, largest = max(steps, count), max(largest, computed(*item.axes))
        if isinstance(item, Store) or item.op == "load":
            itemsize = (item.buffer if isinstance(item, Store) else item).dtype.itemsize
            waste = max(_LINE / (itemsize * filled(item.axes[-1])), 1) if item.axes else 1
            traffic += count * math.prod(map(filled, item.axes)) * itemsize * math.sqrt(waste)
        elif item.op == "dot":
            rate = rates.half_dot if item.args[0].dtype.on_tensor_cores or launch.tf32 else rates.dot
            arithmetic += count * computed(*item.param) / rate
        elif item.op in ELEMENTWISE:
            arithmetic += count * computed(*item.axes) * ELEMENTWISE[item.op].cost / rates.arithmetic
        elif item.op in ("reduce", "prefix"):
            arithmetic += count * computed(*item.args[0].axes) / rates.arithmetic
    memory = moved / max(programs, 1) / rates.memory
    seconds = math.hypot(memory, traffic / rates.cache, arithmetic) + (1 + steps) * rates.step
    if target.is_gpu:
        per_thread = largest / (target.warp_size * launch.options.get("warps", 4))
        seconds *= max(per_thread / _REGISTERS, 1) ** 2 * max(2 / max(per_thread, 0.25), 1) ** 0.5
    return rates.launch + math.ceil(programs / target.units) * seconds
