"""Chooses which axis of a nest goes into the lanes, and which values are worth keeping between nests."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from tdsl.codegen.c.context import Context, ScratchTile
from tdsl.codegen.geometry import slope
from tdsl.ir import Size, ancestors, sizes, tile
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.tile import Axis, Launch, Loop, Store, Value

#: Operations that need loops of their own, and leave their result in scratch.
OWN_NEST = frozenset({"reduce", "prefix", "dot", "carry", "result"})

_GATHER, _TRANSPOSE, _FOLD = 24, 5, 12  # the cost of each for one vector, in additions
_WORTH_KEEPING = 8
_LONGEST_PERIOD = 64


def cone(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """The values that a nest computes or reads for `roots`, in order."""
    return ancestors(roots, follow=lambda value: () if value in known or value.op in OWN_NEST else value.args)


def work(value: Value) -> int:
    return ELEMENTWISE[value.op].cost if value.op in ELEMENTWISE else int(value.op in ("convert", "test"))


def loop_order(kept: Sequence[Axis], reduced: Sequence[Axis], lane: Axis | None) -> list[Axis]:
    return [*sorted(kept, key=lambda a: a is lane), *sorted(reduced, key=lambda a: a is lane)]


def crossing(context: Context, load: Value, lane: Axis | None) -> Axis | None:
    """The other axis along which `load` is contiguous, if it is best read that way and then transposed."""
    if load.op != "load" or lane not in load.axes or load.dtype.itemsize == 8 or lane is None:
        return None
    if lane.tile < 8 or context.step(load.args[0], lane) in (0, 1, 2):
        return None
    return next((a for a in load.axes if a.tile >= 8 and context.step(load.args[0], a) == 1), None)


def turnable(array: ScratchTile, lane: Axis) -> bool:
    """Whether `array`, which is not contiguous along `lane`, is worth transposing."""
    return lane in array.axes[:-1] and array.dtype.itemsize == 4 and min(lane.tile, array.axes[-1].tile) >= 8


def best_lane(
    context: Context,
    values: Sequence[Value],
    arrays: Mapping[Value, ScratchTile],
    kept: Sequence[Axis],
    reduced: Sequence[Axis] = (),
    stores: Sequence[Store] = (),
    into: ScratchTile | None = None,
) -> Axis | None:
    def access(offset: Value, lane: Axis) -> int:
        step = context.step(offset, lane)
        return 1 if step in (0, 1) else 3 if step == 2 else _GATHER

    def each(value: Value, lane: Axis) -> int:
        if value in arrays:
            axes = arrays[value].axes
            return 1 if lane not in axes[:-1] else _TRANSPOSE if turnable(arrays[value], lane) else _GATHER
        if value.op == "load":
            if context.step(value.args[0], lane) is None and context.window(value, lane):
                return 2
            return _TRANSPOSE if crossing(context, value, lane) else access(value.args[0], lane)
        return work(value)

    def cost(lane: Axis) -> float:
        axes = [*kept, *reduced]

        def times(axes: Sequence[Axis]) -> int:
            return math.prod(
                math.ceil(axis.tile / context.width) if axis is lane else axis.tile for axis in axes
            )

        total = sum(each(value, lane) * times(value.axes) for value in values)
        total += sum(access(store.offset, lane) * times(axes) for store in stores)
        total += _TRANSPOSE * times(axes) * (into is not None and lane is not into.axes[-1])
        return total + times(axes) + (_FOLD * times(kept) if lane in reduced else 0)

    return min(reversed([*kept, *reduced]), key=cost, default=None)


def products(term: Value, known: Container[Value]) -> list[Sequence[Value]]:
    """The factors of the products that `term` is the sum of, if it is nothing else."""
    found = []
    while term.op == "fma" and term not in known:
        found.append(term.args[:2])
        term = term.args[2]
    return [term.args, *found[::-1]] if term.op == "mul" and term not in known else []


def repeated(
    values: Sequence[Value], known: Container[Value], order: Sequence[Axis], lane: Axis | None, width: int
) -> list[Value]:
    """Dear values that a nest would compute again in each turn of an outer loop that they ignore.

    Or once for each of a few vectors, as it would a group's scale, when one vector could hold several.
    """
    costs: dict[Value, int] = {}
    found: dict[Value, None] = {}
    for value in values:
        args = () if value in known else value.args
        widened = value.op == "load" and (
            value.dtype.is_narrow or (value.dtype.is_byte and lane not in value.axes)
        )
        skips = value.op == "load" and lane and slope(value.args[0].param[0], lane.index) in range(2, 9)
        own = 3 if widened or skips else work(value)
        costs[value] = 0 if value in known else own + sum(costs[arg] for arg in args)
        for arg in args:
            around = order[: max((order.index(axis) for axis in arg.axes), default=0)]
            times = math.prod(axis.tile for axis in around if axis not in arg.axes)
            few = lane and lane.tile <= 4 * width and lane in value.axes and lane not in arg.axes
            alone = few and len(arg.axes) > 1 and arg.axes[-1].tile >= width // 2 and arg.dtype.is_float
            if arg.axes != value.axes and (times >= 4 or alone) and costs[arg] >= 3 and arg.op != "index":
                found[arg] = None
    return list(found)


def shared_values(launch: Launch) -> set[Value]:
    """Dear values that several nests need, while their tile is current."""
    items = list(tile.walk(launch.body))
    loops = [item for item in items if isinstance(item, Loop)]
    revisited = {axis for axis, count in Counter(loop.axis for loop in loops).items() if count > 1}
    needs: list[Sequence[Value]] = [v.args for v in launch.values if v.op in OWN_NEST]
    needs += [[update] for loop in loops for update in loop.updates]
    groups: dict[tuple[Axis, ...], list[Value]] = {}
    for store in launch.stores:
        groups.setdefault(store.axes, []).extend(store.operands)
    cones = [cone(roots) for roots in (*needs, *groups.values())]
    counts = Counter(value for values in cones for value in values)
    costs: dict[Value, int] = {}
    for value in sorted(counts, key=lambda value: value.serial):
        behind = () if value.op in OWN_NEST else (costs[arg] for arg in value.args if arg.axes == value.axes)
        costs[value] = work(value) + sum(behind)
    # A value is kept only where sharing begins, seen from those who need it.
    inside = Counter(arg for values in cones for arg in {a for v in values if counts[v] > 1 for a in v.args})
    return {
        value
        for value, count in counts.items()
        if count > max(inside[value], 1)
        and costs[value] >= _WORTH_KEEPING
        and revisited.isdisjoint(value.scope)
    }


def _period(tests: Sequence[Size], axis: Axis) -> int | None:
    """The least, if a tile holds it at least twice."""
    if axis.start in sizes.symbols(*tests) or any(slope(test, axis.index) not in (0, None) for test in tests):
        return None
    for period in range(2, min(axis.tile // 2, _LONGEST_PERIOD) + 1):
        if all(sizes.substitute(test, {axis.index: axis.index + period}) == test for test in tests):
            return period
    return None


def periodic_masks(
    values: Sequence[Value], known: Container[Value], lane: Axis | None
) -> dict[Value, tuple[Axis, int]]:
    """The loads' masks that vary along `lane` and repeat along another axis, with that and their period.

    A convolution's padding does so from channel to channel.
    """
    found = {}
    for mask in (v.args[1] for v in values if v.op == "load" and len(v.args) > 1 and v not in known):
        parts = cone([mask])
        if mask not in known and lane in mask.axes and all(part.op in ("test", "and") for part in parts):
            tests = [part.param[0] for part in parts if part.op == "test"]
            for axis in mask.axes:
                if axis is not lane and (period := _period(tests, axis)):
                    found[mask] = axis, period
    return found


def moved_to(mask: Value, axis: Axis, other: Axis) -> Value:
    return replace(
        mask,
        args=tuple(moved_to(arg, axis, other) for arg in mask.args),
        axes=tuple(other if one is axis else one for one in mask.axes),
        scope=mask.scope - {axis},
        param=mask.param and (sizes.substitute(mask.param[0], {axis.index: other.index}), ()),
    )
