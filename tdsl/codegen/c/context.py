"""What the nests of a program share: its tiles in scratch, its names, and how an index moves across lanes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tdsl.codegen.c import syntax
from tdsl.codegen.geometry import slope
from tdsl.ir import DType, Size, Sym, sizes
from tdsl.ir.tile import Axis, Buffer, Value


@dataclass(frozen=True)
class ScratchTile:
    """A tile in scratch memory, contiguous along its last axis, which is padded to whole vectors.

    With a `panel`, that axis is cut into strips so many elements wide, each of them stored whole.
    """

    name: str
    dtype: DType
    axes: tuple[Axis, ...]
    lengths: tuple[int, ...]
    panel: int = 0
    #: One of `axes`, and another whose positions go round and round it.
    cycle: tuple[Axis, Axis] | None = None

    def stride(self, axis: Axis) -> int:
        if axis not in self.axes:
            return 0
        if self.panel and axis is not self.axes[-1]:
            return self.panel
        return math.prod(self.lengths[self.axes.index(axis) + 1 :])

    @property
    def address(self) -> str:
        """Of the element at the loops' current position."""
        positions = {axis: f"{axis.name}_i" for axis in self.axes}
        if self.cycle:
            positions[self.cycle[0]] = f"{self.cycle[1].name} % {self.cycle[0].tile}"
        terms = [f"{at} * {self.stride(axis)}".removesuffix(" * 1") for axis, at in positions.items()]
        if self.panel and self.panel < self.lengths[-1]:
            last = terms.pop()
            terms += [f"{last} / {self.panel} * {self.panel * self.lengths[0]}", f"{last} % {self.panel}"]
        return " + ".join([self.name, *terms])


@dataclass
class Context:
    width: int
    names: Mapping[Buffer | Sym, str]
    anonymous: bool
    counter: Iterator[int] = field(default_factory=itertools.count)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self.counter)}"

    def scalar(self, expression: Size) -> str:
        return syntax.index(expression, lambda symbol: self.names.get(symbol) or symbol.name)

    def count(self, axis: Axis) -> str:
        """The positions in the current tile."""
        return f"{axis.name}_count" if axis.has_tail else str(axis.tile)

    def _by_lane(self, expression: Size, lane: Axis) -> tuple[Size, Sym] | None:
        """`expression` in terms of a vector's number, and of a position within it, which is given too.

        A vector starts at a multiple of its width, so it cannot straddle the place where `i // 64` moves on.
        """
        if lane.tile % self.width and lane.tiles != 1:
            return None
        vector = sizes.symbol(f"({lane.name} >> {self.width.bit_length() - 1})", 0, None, "index")
        within = sizes.symbol("lane", 0, self.width - 1, "index")
        return sizes.substitute(expression, {lane.index: vector * self.width + within}), within

    def step(self, offset: Value, lane: Axis | None) -> Size | None:
        return self.along(offset, lane)[1]

    def uniform(self, test: Value, lane: Axis | None) -> Size | None:
        """An expression that is >= 0 just where `test` holds, if all the lanes of a vector agree on that."""
        if lane is None or lane not in test.axes:
            return test.param[0]
        split = None if test.args else self._by_lane(test.param[0], lane)
        if split is None or split[1] in sizes.symbols(split[0] // self.width):
            return None
        return split[0] // self.width if split[1] in sizes.symbols(split[0]) else split[0]

    def along(self, offset: Value, lane: Axis | None) -> tuple[Size, Size | None]:
        """An index as its value in the first lane and its step from lane to lane, or else (0, None)."""
        expression = offset.param[0]
        if lane is None:
            return expression, 0
        if any(lane in arg.axes for arg in offset.args):
            return 0, None
        if (step := slope(expression, lane.index)) is not None:
            return expression, step
        split = self._by_lane(expression, lane)
        step = None if split is None else slope(*split)
        return (0, None) if split is None or step is None else (split[0] - step * split[1], step)

    def pattern(self, offset: Value, lane: Axis | None) -> tuple[Size, list[int]] | None:
        """An index such as `i // 2` as its least in a vector, and each lane's fixed distance from that."""
        if lane is None or any(lane in arg.axes for arg in offset.args):
            return None
        if (split := self._by_lane(offset.param[0], lane)) is None:
            return None
        expression, within = split
        own = sizes.total(
            c * sizes.product(x) for c, x in sizes.terms(expression) if within in sizes.symbols(*x)
        )
        if sizes.symbols(own) != {within}:
            return None
        places = [sizes.evaluate(own, {within: n}) for n in range(self.width)]
        return expression - own + min(places), [place - min(places) for place in places]

    def window(self, load: Value, lane: Axis | None) -> tuple[Size, list[int]] | None:
        """The `pattern` of a load whose lanes all lie within one vector's reach."""
        found = self.pattern(load.args[0], lane) if load.dtype.itemsize < 8 else None
        return found if found and max(found[1]) < self.width else None
