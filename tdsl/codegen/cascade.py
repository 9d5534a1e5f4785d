"""Keeps long sums from drifting.

Adding n terms to one total errs in proportion to n. So a long loop is cut into *stretches*, each of which
starts from nothing, and their results are merged by a loop around them. That loop keeps plain sums in
float64; for other states it is cut again, so that the error grows as log n. A short loop stays as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tdsl.codegen.builder import Builder
from tdsl.codegen.folds import Fold, Partial
from tdsl.ir import Size, sizes
from tdsl.ir.tile import Axis

Span = tuple[Size, Size]
Spans = Mapping[Axis, Span]
Partials = Mapping[Fold, Partial]

_MERGED = 32  # stretches whose states are merged one by one in their own dtype
_LONGEST = 2**26  # stands for an extent that has no bound; the outermost loop takes whatever is more


@dataclass(frozen=True)
class _Stride:
    """Goes along `axis`, `tiles` of its tiles at a time."""

    axis: Axis
    tiles: int


@dataclass
class _Level:
    """Loops, outermost first, that carry one state. It has room for so many more times their steps."""

    room: float
    loops: list[_Stride] = field(default_factory=list)


def _levels(steps: Mapping[Axis, int], first: float, later: float) -> list[_Level]:
    """Innermost first."""
    levels = [_Level(first)]
    for axis, count in reversed(list(steps.items())):
        tiles = 1
        while count > levels[-1].room:
            if (room := int(levels[-1].room)) > 1:
                levels[-1].loops.insert(0, _Stride(axis, tiles))
                tiles, count = tiles * room, -(-count // room)
            levels.append(_Level(later))
        levels[-1].loops.insert(0, _Stride(axis, tiles))
        levels[-1].room /= max(count, 1)
    return levels


def is_stretch(axis: Axis) -> bool:
    """Whether it only counts the stretches of another."""
    return axis.name.startswith("stretch")


def most_steps(build: Builder, axis: Axis, programs: int = 1) -> int:
    """The most tiles that fall to each of the programs that share `axis`."""
    most = build.most(axis.extent)
    return -(-(_LONGEST if math.isinf(most) else int(most)) // (axis.tile * programs))


@dataclass(frozen=True)
class Cascade:
    """Takes every tile into `folds`, whose states vary along `kept`.

    `take` does that for the current tile, given the states so far, or None at the start of a stretch of one.
    """

    build: Builder
    folds: Sequence[Fold]
    kept: Sequence[Axis]
    take: Callable[[Partials | None], Partials]

    def run(
        self, steps: Mapping[Axis, int], spans: Spans, stretch: float, before: Partials | None = None
    ) -> Partials:
        """Loops over the axes of `steps`, outermost first. A stretch has at most `stretch` tiles.

        One that has no end may go on from the states `before` it.
        """
        drifting = [fold for fold in self.folds if fold.drifts]
        later = math.inf if all(fold.widens for fold in drifting) else _MERGED
        levels = _levels(steps, stretch if drifting else math.inf, later)
        states = self._level(levels, spans, before)
        return {fold: fold.narrowed(state) for fold, state in states.items()}

    def _level(self, levels: Sequence[_Level], spans: Spans, before: Partials | None = None) -> Partials:
        *inner, level = levels
        if not level.loops:
            return self.take(None)

        def step(states: Partials, spans: Spans) -> Partials:
            if not inner:
                return self.take(states)
            new = self._level(inner, spans)
            return {fold: fold.joined(states[fold], fold.widened(new[fold])) for fold in self.folds}

        empty = {fold: fold.widened(fold.empty()) if inner else fold.empty() for fold in self.folds}
        return self._loops(level.loops, step, before or empty, spans)

    def _loops(
        self,
        loops: Sequence[_Stride],
        step: Callable[[Partials, Spans], Partials],
        states: Partials,
        spans: Spans,
    ) -> Partials:
        if not loops:
            return step(states, spans)
        axis, inside = loops[0].axis, dict(spans)
        along, span = axis, spans[axis]
        if loops[0].tiles > 1:
            length, (lo, hi) = loops[0].tiles * axis.tile, span
            along = self.build.axis("stretch", sizes.ceildiv(axis.extent, length), 1)
            span, start = (0, sizes.ceildiv(hi - lo, length)), lo + along.index * length
            inside[axis] = start, sizes.minimum(start + length, hi)
        return self.loop(along, span, states, lambda now: self._loops(loops[1:], step, now, inside))

    def loop(
        self, axis: Axis, span: Span, states: Partials, step: Callable[[Partials], Partials]
    ) -> Partials:
        def flat(states: Partials) -> Partial:
            return [value for fold in self.folds for value in states[fold]]

        def shared_out(flat: Partial) -> Partials:
            values = iter(flat)
            return {fold: [next(values) for _ in states[fold]] for fold in self.folds}

        def body(now: Partial) -> Partial:
            return flat(step(shared_out(now)))

        carried = [axes for fold in self.folds for axes in fold.carried(self.kept)]
        return shared_out(self.build.loop(axis, body, flat(states), carried, span))
