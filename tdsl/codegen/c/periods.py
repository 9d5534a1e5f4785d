"""Finds masks that repeat along an axis, as a convolution's padding does from channel to channel."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from tdsl.codegen.c.lanes import cone
from tdsl.codegen.geometry import slope
from tdsl.ir import Size, sizes
from tdsl.ir.tile import Axis, Value

_LONGEST = 64


def _period(tests: Sequence[Size], axis: Axis) -> int | None:
    """The least, if a tile holds it at least twice."""
    if axis.start in sizes.symbols(*tests) or any(slope(test, axis.index) not in (0, None) for test in tests):
        return None
    for period in range(2, min(axis.tile // 2, _LONGEST) + 1):
        if all(sizes.substitute(test, {axis.index: axis.index + period}) == test for test in tests):
            return period
    return None


def periodic_masks(
    values: Sequence[Value], known: Container[Value], lane: Axis | None
) -> dict[Value, tuple[Axis, int]]:
    """The loads' masks that vary along `lane` and repeat along another axis, with that and their period."""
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
    """`mask`, with `other` in the place of `axis`."""
    return replace(
        mask,
        args=tuple(moved_to(arg, axis, other) for arg in mask.args),
        axes=tuple(other if one is axis else one for one in mask.axes),
        scope=mask.scope - {axis},
        param=mask.param and (sizes.substitute(mask.param[0], {axis.index: other.index}), ()),
    )
