"""Builds tile values again along other axes: for one stretch of a loop, or for each piece of a whole axis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from tdsl.codegen.builder import GPU_DOT, Builder
from tdsl.ir import Size, ancestors, prims, sizes
from tdsl.ir.tile import Axis, Loop, Store, Value, walk


class Piece(NamedTuple):
    """An axis whose first position is `offset` along the old one. With None, it is just that position."""

    axis: Axis | None
    offset: Size = 0


class Rewriter:
    """Replaces `axis` with `pieces`. A value that varies along it gets a version for each, any other one.

    The values in `given` become their counterparts. Loads of matrices that span `axis` and none of
    `beside` are made only where `live` holds.
    """

    def __init__(
        self,
        build: Builder,
        axis: Axis,
        pieces: Sequence[Piece],
        given: Mapping[Value, Value] | None = None,
        live: Value | None = None,
        beside: Iterable[Axis] = (),
    ) -> None:
        self.build, self.axis, self.pieces, self.live, self.beside = build, axis, pieces, live, set(beside)
        self.versions: dict[Value, list[Value]] = {old: [new] for old, new in (given or {}).items()}
        self.touched = {axis}
        self.results: dict[Loop, list[list[Value]]] = {}

    def __call__(self, value: Value, piece: int = 0) -> Value:
        def settled(other: Value) -> bool:
            return other in self.versions or other.op == "carry" or self.touched.isdisjoint(other.scope)

        outer = self.build.location
        for old in ancestors([value], stop=settled):
            self.build.location = old.location
            self.versions[old] = self.versions.get(old) or [self._made(old, n) for n in self._count(old.axes)]
        self.build.location = outer
        versions = self.versions.get(value, [value])
        return versions[min(piece, len(versions) - 1)]

    def _count(self, axes: Sequence[Axis]) -> range:
        return range(len(self.pieces) if self.axis in axes else 1)

    def _axes(self, axes: Iterable[Axis], piece: int) -> list[Axis]:
        return [new for old in axes if (new := self.pieces[piece].axis if old is self.axis else old)]

    def _size(self, size: Size, piece: int) -> Size:
        axis, offset = self.pieces[piece]
        index, start = (axis.index, axis.start) if axis else (0, 0)
        return sizes.substitute(size, {self.axis.start: offset + start, self.axis.index: offset + index})

    def _made(self, old: Value, piece: int) -> Value:
        build, every = self.build, range(len(self.pieces))
        if old.op == "result":
            loop, position = old.param
            return self._results(loop)[position][piece]
        if old.op == "reduce":
            kind, axes = old.param
            parts = every if self.axis in axes else [piece]
            totals = (build.reduce(kind, self(old.args[0], n), self._axes(axes, n)) for n in parts)
            return reduce(partial(build.op, prims.COMBINERS[kind]), totals)
        if old.op == "dot":
            total = self(old.args[2], piece)
            for n in every if self.axis is old.param[1] else [piece]:
                total = build.dot(
                    self(old.args[0], n), self(old.args[1], n), total, *self._axes(old.param, n)
                )
            return total
        args = [self(arg, piece) for arg in old.args]
        if old.op in ("index", "test"):
            expression, symbols = old.param
            return build.expression(old.op, self._size(expression, piece), dict(zip(symbols, args)))
        is_matrix = len(old.axes) > 1 and self.axis in old.axes and self.beside.isdisjoint(old.axes)
        if old.op == "load" and self.live and is_matrix:
            args[1:] = filter(None, [build.all_of(*args[1:], self.live)])
        return build.again(old, args)

    def _results(self, loop: Loop) -> list[list[Value]]:
        """For each carry of a loop that stores nothing, the versions of its result."""
        if loop not in self.results:
            slots = [(n, piece) for n, carry in enumerate(loop.carries) for piece in self._count(carry.axes)]

            def grouped(values: Sequence[Value]) -> list[list[Value]]:
                return [
                    [x for x, slot in zip(values, slots) if slot[0] == n] for n in range(len(loop.carries))
                ]

            def step(carries: list[Value]) -> list[Value]:
                self.touched.add(loop.axis)
                self.versions.update(zip(loop.carries, grouped(carries)))
                return [self(loop.updates[n], piece) for n, piece in slots]

            inits = [self(loop.inits[n], piece) for n, piece in slots]
            carried = [self._axes(loop.carries[n].axes, piece) for n, piece in slots]
            gathered = {symbol: self(value) for symbol, value in loop.gathered.items()}
            span = self._size(loop.lo, 0), self._size(loop.hi, 0)
            self.results[loop] = grouped(self.build.loop(loop.axis, step, inits, carried, span, gathered))
        return self.results[loop]

    def stores(self, store: Store) -> list[Store]:
        return [
            replace(
                store,
                offset=self(store.offset, n),
                value=self(store.value, n),
                valid=store.valid and self(store.valid, n),
                axes=tuple(self._axes(store.axes, n)),
            )
            for n in self._count(store.axes)
        ]


def piece_sizes(extent: Size) -> list[int]:
    """The two powers of two that an axis of 80 or 96 is cut into, so that no dot is padded; else nothing."""
    if not isinstance(extent, int) or extent % GPU_DOT or extent.bit_count() != 2:
        return []
    return [extent - (extent & -extent), extent & -extent]


def cut_whole_axes(build: Builder, kept: Iterable[Axis]) -> None:
    """Cuts, but for those `kept`, the whole axes of the dots so far. The body must only store."""
    items = list(walk(build.body))
    dotted = {axis for item in items if isinstance(item, Value) and item.op == "dot" for axis in item.param}
    dotted -= {*kept, *(item.axis for item in items if isinstance(item, Loop))}
    for axis in sorted(dotted, key=lambda axis: axis.order):
        if build.covers(axis) and (lengths := piece_sizes(axis.extent)):
            pieces = [Piece(build.axis(axis.name, n, n, axis), at) for n, at in zip(lengths, (0, lengths[0]))]
            rewriter = Rewriter(build, axis, pieces)
            stores = [item for item in build.body if isinstance(item, Store)]
            build.body[:] = [new for store in stores for new in rewriter.stores(store)]
