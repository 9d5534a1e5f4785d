"""Lays out the loops that take a sweep through the tiles that a mask leaves.

Limits on the position narrow the loop. For any other mask a launch beforehand, the *survey*, lists the tiles
that it leaves. On tensor cores the whole tiles then get a loop of their own, which has no mask. It comes
last, or ptxas would not overlap its matrix instructions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tdsl.codegen.builder import Builder
from tdsl.codegen.cascade import Span
from tdsl.codegen.folds import Partial
from tdsl.codegen.rewriting import Piece, Rewriter
from tdsl.codegen.skipping import Mask, Need
from tdsl.ir import Size, dtypes, sizes
from tdsl.ir.tile import Axis, Buffer, Value


class Leg(NamedTuple):
    """A loop over `axis`. With a `start`, that only counts, and each turn takes the tile of `tiled` there."""

    axis: Axis
    span: Span
    tiled: Axis
    #: Gives a value of the sweep's own axis as it is on this leg.
    rewrite: Callable[[Value], Value]
    start: Size | None = None


def share(axis: Axis, part: Axis, span: Span | None = None) -> Span:
    """The tiles of `axis`, or of a span of it, that fall to one of several programs."""
    lo, hi = span or (0, axis.extent)
    chunk = sizes.ceildiv(sizes.ceildiv(sizes.maximum(hi - lo, 0), axis.tile), part.extent) * axis.tile
    return lo + part.index * chunk, sizes.minimum(lo + (part.index + 1) * chunk, hi)


class Listing(NamedTuple):
    """A program's row of the survey: two counts, then the numbers of the tiles that need the mask from the
    front, and of the others from the back."""

    table: Buffer
    row: Size

    def place(self, axis: Axis, whole: bool, entry: Size | None = None) -> Size:
        """The offset of an entry, or with None of its list's count."""
        within = int(whole) if entry is None else axis.tiles + 1 - entry if whole else 2 + entry
        return self.row * (axis.tiles + 2) + within


@dataclass
class Router:
    mask: Mask
    span: Span
    #: Whether whole tiles get a loop of their own.
    peels: bool
    #: The axes of the rows, which the keys and values do not span.
    rows: Sequence[Axis]

    def __post_init__(self) -> None:
        self.build: Builder = self.mask.build
        self.axis = self.mask.axis

    def _masked(self) -> Callable[[Value], Value]:
        if (live := self.mask.live()) is None:
            return lambda value: value
        return Rewriter(self.build, self.axis, [Piece(self.axis)], live=live, beside=self.rows)

    def _unmasked(self, needs: Sequence[Need]) -> tuple[Axis, Rewriter]:
        old = self.axis
        axis = self.build.axis(old.name, old.extent // old.tile * old.tile, old.tile, old)
        return axis, Rewriter(self.build, old, [Piece(axis)], self.mask.assumed(needs))

    def _numbered(self, number: Size) -> Size:
        """A tile's number, which is worked out once."""
        return self.build.named(number, self.axis.tiles)

    def by_limits(self) -> Iterator[Leg]:
        axis, (lo, hi), tile = self.axis, self.span, self.axis.tile
        if not self.peels or not (self.mask.limits or axis.has_tail):
            yield Leg(axis, self.span, axis, self._masked())
            return
        first, last = self.mask.whole_tiles()
        begin = self._numbered(lo // tile)
        end = self._numbered(sizes.maximum(sizes.ceildiv(hi, tile), begin))
        at_start, at_end = sizes.at_most(first, 0), last == axis.tiles
        first = begin if at_start else self._numbered(sizes.minimum(sizes.maximum(first, begin), end))
        last = end if at_end else self._numbered(sizes.minimum(sizes.maximum(last, first), end))
        if at_start or at_end:
            edge = (last * tile, end * tile) if at_start else (begin * tile, first * tile)
            yield Leg(axis, edge, axis, self._masked())
        else:
            turn = self.build.axis("edge", axis.tiles, 1, axis)
            number = begin + turn.index
            jumped = self.build.op(
                "where", self.build.test(number - first), *map(self.build.index, (last - first, 0))
            )
            start = self.build.as_bound(self.build.op("add", self.build.index(number), jumped), axis.tiles, 0)
            yield Leg(turn, (0, end - begin - last + first), axis, self._masked(), start * tile)
        inside, rewrite = self._unmasked([*self.mask.limits])
        yield Leg(inside, (first * tile, last * tile), inside, rewrite)

    @property
    def _lists(self) -> list[bool]:
        """For each list of the survey, whether its tiles are whole."""
        return [False, True] if self.peels and self.mask.assumed(self.mask.irregular) else [False]

    def by_listing(self, listing: Listing, is_shared: bool) -> Iterator[Leg]:
        """A lone loop that could have no turns may keep ptxas from overlapping its matrix instructions.

        So an empty list stands for the first tile, which the mask empties, unless the sweep `is_shared`.
        """
        build, axis = self.build, self.axis
        never_empty = self.peels and len(self._lists) == 1 and not is_shared

        def loaded(whole: bool, entry: Size | None, usual: Size, valid: Value | None = None) -> Size:
            number = build.load(listing.table, listing.place(axis, whole, entry), valid)
            return build.as_bound(number, axis.tiles, usual)

        for whole in self._lists:
            tiled, rewrite = self._unmasked(self.mask.needs) if whole else (axis, self._masked())
            turn = build.axis("entry", axis.tiles, 1, axis)
            count = loaded(whole, None, axis.tiles * (whole == self._lists[-1]))
            number = loaded(whole, turn.index, 0, build.test(count - 1) if never_empty else None)
            yield Leg(turn, (0, sizes.maximum(count, int(never_empty))), tiled, rewrite, number * axis.tile)

    def survey(self, listing: Listing) -> None:
        """Stores this program's lists."""
        build, axis = self.build, self.axis

        def anywhere(x: Value) -> Value:
            flags = build.reduce("max", build.convert(x, dtypes.int32), x.axes)
            return build.op("ne", flags, build.const(0, dtypes.int32))

        def all_met(needs: Sequence[Need]) -> Value:
            return build.all_of(*(need.met(build) for need in needs)) or build.const(True, dtypes.bool)

        kinds = [anywhere(all_met(self.mask.needs))]
        if len(self._lists) > 1:
            broken = anywhere(build.op("not", all_met(self.mask.needs)))
            broken = build.op("or", broken, build.test(axis.start + axis.tile - 1 - axis.extent))
            kinds = [build.op("and", kinds[0], broken), build.op("not", broken)]

        def step(counts: Partial) -> Partial:
            number = build.convert(build.index(axis.start // axis.tile), dtypes.int32)
            for whole, count, belongs in zip(self._lists, counts, kinds):
                place = listing.place(axis, whole, build.as_index(count))
                build.store(listing.table, place, number, (), belongs)
            return [build.op("add", n, build.convert(x, n.dtype)) for n, x in zip(counts, kinds)]

        zeros = [build.const(0, dtypes.int64)] * len(kinds)
        for whole, count in zip(self._lists, build.loop(axis, step, zeros, [()] * len(kinds), self.span)):
            build.store(listing.table, listing.place(axis, whole), build.convert(count, dtypes.int32), ())
