"""Finds the part of a loop outside which a mask provably empties every tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdsl.codegen.geometry import slope
from tdsl.ir import Size, sizes, tile
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.tile import Axis, Value


def _constant(values: Sequence[Value], test: Value, outcome: bool) -> Any:
    """The number that the last of `values` is when `test` has this outcome, if that decides it.

    Whatever a mask hides is taken to be finite.
    """
    known: dict[Value, Any] = {test: outcome}
    for value in values:
        args = [known.get(arg) for arg in value.args]
        if value.op == "const":
            known[value] = value.param
        elif value.op == "where":
            known[value] = None if args[0] is None else args[1 if args[0] else 2]
        elif value.op == "convert" and args[0] is not None:
            known[value] = np.asarray(args[0]).astype(value.dtype.numpy).item()
        elif value.op in ELEMENTWISE and None not in args:
            arrays = (np.asarray(number, arg.dtype.numpy) for number, arg in zip(args, value.args))
            known[value] = np.asarray(ELEMENTWISE[value.op].meaning(*arrays)).item()
        elif value.op in ELEMENTWISE:
            known[value] = _absorbing(value.op, args)
    return known.get(values[-1])


def _absorbing(op: str, args: Sequence[Any]) -> Any:
    """The result that one known operand forces, whatever the others are."""
    if op == "fma":
        product = args[0] * args[1] if None not in args[:2] else _absorbing("mul", args[:2])
        return product + args[2] if None not in (product, args[2]) else _absorbing("add", [product, args[2]])
    if op in ("mul", "mul_zero", "and") and 0 in args:
        return args[args.index(0)]
    if op == "sub" and args[1] == math.inf:
        return -math.inf
    forced = {
        "or": (True, args),
        "add": (-math.inf, args),
        "sub": (-math.inf, args[:1]),
        "div": (0, args[:1]),
    }
    number, among = forced.get(op, (None, []))
    return number if any(arg == number and type(arg) is not int for arg in among) else None


def _limits(axis: Axis, x: Value, empty: float) -> list[tuple[bool, Size]]:
    """Positions that `axis` is at least (True), or below (False), wherever `x` is not `empty`."""
    values = sorted((v for v in tile.walk([x]) if isinstance(v, Value)), key=lambda value: value.serial)
    limits = []
    for test in (v for v in values if v.op == "test" and not v.args and axis in v.scope):
        for outcome, needed in ((False, test.param[0]), (True, -1 - test.param[0])):
            slopes = {other: slope(needed, other.index) for other in {axis, *test.axes}}
            with np.errstate(all="ignore"):
                if (
                    not all(isinstance(s, int) for s in slopes.values())
                    or _constant(values, test, outcome) != empty
                ):
                    continue
            # `needed` must be >= 0 somewhere in the tile, so put the other axes where it is greatest.
            best = {
                a.index: a.start + (a.tile - 1) * (not sizes.at_most(s or 0, 0)) for a, s in slopes.items()
            }
            rest, step = sizes.substitute(needed, {**best, axis.index: 0}), slopes[axis]
            if isinstance(step, int) and step:
                limits.append((True, sizes.ceildiv(-rest, step)) if step > 0 else (False, rest // -step + 1))
    return limits


def span(
    axis: Axis, skip_when: Sequence[tuple[Value, float] | None], lo: Size, hi: Size
) -> tuple[Size, Size]:
    """`lo` and `hi`, drawn in past the tiles of `axis` in which each value is its number throughout."""
    found = [_limits(axis, *pair) if pair else [] for pair in skip_when]
    for is_lower, limit in found[0]:
        if all((is_lower, limit) in limits for limits in found):
            lo = sizes.maximum(lo, limit // axis.tile * axis.tile) if is_lower else lo
            hi = hi if is_lower else sizes.minimum(hi, limit)
    return lo, hi
