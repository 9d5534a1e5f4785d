"""Sums a window for several neighbouring positions at once, which share its loads."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tdsl.codegen.c import lanes
from tdsl.codegen.c.context import Context, ScratchTile
from tdsl.codegen.c.nest import Nest
from tdsl.codegen.geometry import slope
from tdsl.ir import Sym, dtypes, sizes
from tdsl.ir.tile import Axis, Value

_WORTH_SAVING = 14  # loads for each result, which then passes through scratch
_KEPT = 3  # the terms within which an element must be needed again, or it would leave the registers


class Neighbours(NamedTuple):
    """`value` is computed for `width` positions along `axis` at a time."""

    value: Value
    axis: Axis
    width: int


def find(
    context: Context, values: Sequence[Value], known: Container[Value], lane: Axis, registers: int
) -> Neighbours | None:
    """The first of `values` that takes in all the taps of a window, if its neighbours share enough."""
    loads = [value for value in values if value.op == "load" and value not in known and lane in value.axes]
    if len(loads) <= _WORTH_SAVING:
        return None
    for axis in sorted({axis for load in loads for axis in load.axes} - {lane}, key=lambda axis: -axis.order):
        width, taps = _best_width(axis, registers // 4), _taps(loads, axis)
        value = _first_with_all(values, taps) if width > 1 and taps else None
        if value is None:
            continue
        behind = lanes.cone([value], known)
        weights = sum(load in behind and axis not in load.axes for load in loads)
        saved = (weights + sum(taps.values())) * (1 - 1 / width)
        if saved >= _WORTH_SAVING and all(_can_move(context, one, known, axis, lane) for one in behind):
            return Neighbours(value, axis, width)
    return None


def _best_width(axis: Axis, most: int) -> int:
    """No tile may be shorter. Where it does not divide one, some positions are computed twice."""
    if not isinstance(axis.extent, int) or not axis.extent:
        return 1
    whole, rest = divmod(axis.extent, axis.tile)
    lengths = [axis.tile] * min(whole, 8) + [rest] * (rest > 0)
    widths = range(1, min(most, *lengths) + 1)
    return min(widths, key=lambda width: sum(-(-length // width) * (width + 2) for length in lengths))


def _taps(loads: Sequence[Value], axis: Axis) -> dict[Value, bool]:
    """The loads that overlap others along `axis`, and whether the next position has each of them soon."""
    moving = [load for load in loads if axis in load.axes and not load.args[0].args]
    places = {(load.param, load.args[0].param[0]): n for n, load in enumerate(moving)}
    taps: dict[Value, bool] = {}
    for (buffer, offset), n in places.items():
        step = slope(offset, axis.index)
        other = None if step is None else places.get((buffer, offset + step))
        if other is not None and 0 < abs(other - n) <= _KEPT:
            taps.setdefault(moving[n], False)
            taps[moving[other]] = True
    buffers = {tap.param for tap in taps}
    return {load: taps.get(load, False) for load in moving if load.param in buffers}


def _first_with_all(values: Sequence[Value], taps: Mapping[Value, bool]) -> Value | None:
    reached: dict[Value, frozenset[Value]] = {}
    for value in values:
        reached[value] = frozenset({value} & taps.keys()).union(*(reached.get(x, ()) for x in value.args))
        if len(reached[value]) == len(taps):
            return value
    return None


def _can_move(context: Context, value: Value, known: Container[Value], axis: Axis, lane: Axis) -> bool:
    """Whether it needs nothing to be tabulated or transposed first, nor anything in scratch along `axis`."""
    if value in known:
        return axis not in value.axes
    if value.op == "load":
        return context.step(value.args[0], lane) in (0, 1, 2)
    if value.op in ("index", "test"):
        return not value.args and (value.op == "index" or context.step(value, lane) is not None)
    return True


def _moved(slide: Neighbours, known: Container[Value]) -> list[Value]:
    """The value at each position of a block. Equal parts are one, and the positions take turns."""
    value, axis, width = slide
    firsts: dict[Sym, sizes.Interval] = {axis.index: (0, sizes.interval(axis.extent)[1] - width)}
    made: dict[object, Value] = {}
    versions: dict[Value, list[Value | None]] = {}  # None stands for true
    true = Value("const", (), dtypes.bool, (), frozenset(), True, None)

    def one(old: Value, n: int) -> Value | None:
        args, param = [versions[arg][n] if arg in versions else arg for arg in old.args], old.param
        if old.op in ("index", "test"):
            param = sizes.substitute(param[0], {axis.index: axis.index + n}), ()
        if old.op == "test" and sizes.interval(param[0], firsts)[0] >= 0:
            return None
        if old.op == "and" and None in args:
            return args[0] or args[1]
        given = tuple(filter(None, args) if old.op == "load" else (arg or true for arg in args))
        if (key := (old.op, old.dtype, given, param)) not in made:
            axes = tuple(x for x in old.axes if not given or any(x in arg.axes for arg in given))
            made[key] = replace(old, args=given, param=param, axes=axes)
        return made[key]

    for old in lanes.cone([value], known):
        if axis in old.axes:
            versions[old] = [one(old, n) for n in range(width)]
    return [version for version in versions[value] if version]


def fill(nest: Nest, slide: Neighbours, array: ScratchTile) -> None:
    """A last block that would stick out starts earlier."""
    (_, axis, width), results = slide, _moved(slide, nest.arrays)
    position, first, length = array.axes.index(axis), f"{axis.name}_block", nest.context.count(axis)

    def body() -> None:
        for n, vector in enumerate(nest.vectors(results)):
            nest.write(replace(array, name=f"{array.name} + {n * array.stride(axis)}"), vector)

    def blocks() -> None:
        with nest.block(f"for (i64 {first} = 0; {first} < {length}; {first} += {width})"):
            nest.lines.append(f"const i64 {axis.name}_i = least({first}, {length} - {width});")
            with nest.block("", axis):
                nest.loops(array.axes[position + 1 :], body)

    nest.loops(array.axes[:position], blocks)
