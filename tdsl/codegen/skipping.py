"""Finds what a mask says about the tiles along a loop: which it empties, and which it leaves whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tdsl.codegen.builder import Builder
from tdsl.codegen.geometry import slope
from tdsl.codegen.rewriting import Piece, Rewriter
from tdsl.ir import Size, dtypes, sizes, tile
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.tile import Axis, Value

#: Loaded integers bound a loop only while they are so small that adding a position cannot wrap round.
_SAFE = 2**30


def _constant(values: Sequence[Value], given: Value, outcome: Any) -> Any:
    """The number that the last of `values` is when `given` has this outcome, if that decides it.

    Whatever a mask hides is taken to be finite.
    """
    known: dict[Value, Any] = {given: outcome}
    for value in (value for value in values if value is not given):
        args = [known.get(arg) for arg in value.args]
        if value.op == "const":
            known[value] = value.param
        elif value.op == "where":
            known[value] = None if args[0] is None else args[1 if args[0] else 2]
        elif value.op == "convert" and args[0] is not None:
            known[value] = np.asarray(args[0]).astype(value.dtype.numpy).item()
        elif value.op in ELEMENTWISE and None not in args:
            arrays = (np.asarray(number, arg.dtype.numpy) for number, arg in zip(args, value.args))
            meaning = np.exp2 if value.param == "binary" else ELEMENTWISE[value.op].meaning
            known[value] = np.asarray(meaning(*arrays)).item()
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


class Need(NamedTuple):
    """An element counts for nothing where `value` is `emptying`: a bool, or minus infinity."""

    value: Value
    emptying: Any

    def met(self, build: Builder) -> Value:
        if self.value.dtype.is_float:
            wide = build.convert(self.value, dtypes.widened(self.value.dtype))
            return build.op("ne", wide, build.const(self.emptying, wide.dtype))
        return build.op("not", self.value) if self.emptying else self.value


def _needs(axis: Axis, x: Value, empty: float) -> Iterator[Need]:
    """The simplest conditions that vary along `axis`, hold no sum, and can each make `x` `empty`."""
    values = sorted((v for v in tile.walk([x]) if isinstance(v, Value)), key=lambda value: value.serial)
    summed: set[Value] = set()
    for value in values:
        if value.op in ("dot", "reduce", "carry", "result") or not summed.isdisjoint(value.args):
            summed.add(value)
        elif axis in value.scope:
            outcomes = {"and": [True], "or": [False], "not": []}.get(value.op, [False, True])
            added = [-math.inf] if value.op == "load" and value.dtype.is_float else []
            for outcome in outcomes if value.dtype is dtypes.bool else added:
                with np.errstate(all="ignore"):
                    if _constant(values, value, outcome) == empty:
                        yield Need(value, outcome)


def _rate(value: Value, axis: Axis) -> Size | None:
    """How an integer grows along `axis`, if it is affine in it. It may wrap round on the way."""
    if axis not in value.scope:
        return 0
    if value.op in ("index", "test"):
        hidden = any(axis in arg.scope for arg in value.args) or axis.start in sizes.symbols(value.param[0])
        return None if hidden and (axis.tile > 1 or value.args) else slope(value.param[0], axis.index)
    if value.dtype not in (dtypes.int32, dtypes.int64):
        return None
    if value.op == "convert":
        return _rate(value.args[0], axis) if value.args[0].dtype is dtypes.int64 else None
    if value.op not in ("add", "sub"):
        return None
    a, b = (_rate(arg, axis) for arg in value.args)
    return None if a is None or b is None else a + b if value.op == "add" else a - b


class _Limit(NamedTuple):
    """A need is met from a position on, or else below it: in `some` row of the tile, and in `every` one."""

    is_lower: bool
    some: Size
    every: Size


class Mask:
    """What all of `skip_when` agree on: each is a value, and a number such that a tile of it does nothing."""

    def __init__(self, build: Builder, axis: Axis, skip_when: Sequence[tuple[Value, float] | None]) -> None:
        self.build, self.axis = build, axis
        found = [list(_needs(axis, *pair)) if pair else [] for pair in skip_when]
        self.needs = [need for need in found[0] if all(need in needs for needs in found)]
        self.limits = {need: x for need in self.needs if (x := self._known(need) or self._loaded(need))}
        #: Those that only looking at a tile can decide.
        self.irregular = [need for need in self.needs if need not in self.limits]

    def _known(self, need: Need) -> _Limit | None:
        """From sizes and positions alone."""
        test, axis = need.value, self.axis
        if test.op != "test" or test.args:
            return None
        margin = -1 - test.param[0] if need.emptying else test.param[0]
        slopes = {other: slope(margin, other.index) for other in {axis, *test.axes}}
        step = slopes[axis]
        if not all(isinstance(s, int) for s in slopes.values()) or not isinstance(step, int) or not step:
            return None

        def limit(best: bool) -> Size:
            """With the other axes where the margin is greatest, or least."""
            ends = {
                a.index: a.start + (a.tile - 1) * (sizes.at_most(s or 0, 0) != best)
                for a, s in slopes.items()
            }
            rest = sizes.substitute(margin, {**ends, axis.index: 0})
            return sizes.ceildiv(-rest, step) if step > 0 else rest // -step + 1

        return _Limit(step > 0, limit(True), limit(False))

    def _loaded(self, need: Need) -> _Limit | None:
        """From a comparison of the position with integers that the program computes, such as a length."""
        build, axis, test = self.build, self.axis, need.value
        if test.op not in ("test", "lt", "le") or build.most(axis.extent) >= _SAFE:
            return None
        at_first = Rewriter(build, axis, [Piece(None)])
        if test.op == "test":
            gathered = dict(zip(test.param[1], test.args))
            sides = [build.const(0, dtypes.int64), build.expression("index", test.param[0], gathered)]
        else:
            sides = list(test.args)
        low, high = (_rate(side, axis) if side.dtype.kind == "int" else None for side in sides)
        if low is None or high is None or {low, high} not in ({0, 1}, {0, -1}):
            return None
        first = [build.convert(at_first(side), dtypes.int64) for side in sides]

        def number(value: int) -> Value:
            return build.const(value, dtypes.int64)

        # The test holds where step * position + margin >= 0.
        margin = build.op("sub", build.op("sub", first[1], first[0]), number(test.op == "lt"))
        is_lower = (high - low == 1) != need.emptying
        place = build.op("neg", margin) if high - low == 1 else build.op("add", margin, number(1))
        bounds = [(number(-_SAFE), x) for x in first] + [(x, number(_SAFE)) for x in first]
        safe = build.all_of(*(build.op("lt", *pair) for pair in bounds))
        start, end = number(0), build.index(axis.extent)
        place = build.op("minimum", build.op("maximum", place, start), end)

        def limit(kind: str) -> Size:
            x = build.op("where", safe, place, start if kind == "min" else end) if safe else place
            return build.as_bound(build.reduce(kind, x, x.axes), axis.extent, 0 if is_lower else axis.extent)

        return _Limit(is_lower, *map(limit, ("min", "max") if is_lower else ("max", "min")))

    def span(self, lo: Size, hi: Size) -> tuple[Size, Size]:
        """`lo` and `hi`, drawn in past the tiles that the limits empty."""
        for is_lower, limit, _ in self.limits.values():
            lo = sizes.maximum(lo, limit // self.axis.tile * self.axis.tile) if is_lower else lo
            hi = hi if is_lower else sizes.minimum(hi, limit)
        return lo, hi

    def whole_tiles(self) -> tuple[Size, Size]:
        """The range of the numbers of the tiles that meet all limits and have no tail."""
        first: Size = 0
        last = self.axis.extent // self.axis.tile
        for is_lower, _, limit in self.limits.values():
            first = sizes.maximum(first, sizes.ceildiv(limit, self.axis.tile)) if is_lower else first
            last = last if is_lower else sizes.minimum(last, limit // self.axis.tile)
        return first, last

    def live(self) -> Value | None:
        """Where some row is within the limits that come from data. A cache holds nothing of use elsewhere."""
        position, loaded = self.axis.index, (x for need, x in self.limits.items() if not self._known(need))
        margins = (position - x.some if x.is_lower else x.some - 1 - position for x in loaded)
        return self.build.all_of(*map(self.build.test, margins))

    def assumed(self, needs: Sequence[Need]) -> dict[Value, Value]:
        """What the bools among `needs` are in a tile that meets them."""
        tests = (need for need in needs if need.value.dtype is dtypes.bool)
        return {need.value: self.build.const(not need.emptying, dtypes.bool) for need in tests}


def repeats(need: Need, axes: Sequence[Axis]) -> Size:
    """For how many programs it is the same, as a mask is for all heads and a learnt bias is not."""
    return sizes.product(axis.extent for axis in axes if axis.tile == 1 and axis not in need.value.scope)
