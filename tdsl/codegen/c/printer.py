"""Prints a tile program's body as C: its reductions, prefixes, loops and stores."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby

from tdsl.codegen.c import codes, lanes, syntax
from tdsl.codegen.c.context import ScratchTile
from tdsl.codegen.c.dots import DotPrinter
from tdsl.codegen.c.nest import Nest
from tdsl.codegen.c.scratch import LoopBody
from tdsl.codegen.c.totals import IN_A_ROW, Accumulator
from tdsl.codegen.geometry import slope
from tdsl.ir import prims, sizes
from tdsl.ir.tile import Axis, Loop, Statement, Store, Value

_FEW_ROWS, _FAR_ENOUGH = 8, 4096  # a tile of more rows is fetched only so many bytes ahead


class CPrinter(DotPrinter):
    @property
    def abreast(self) -> int:
        return self.launch.options.get("vectors") or 1

    def _reduce(self, value: Value) -> ScratchTile:
        """A sum of the squares of the same terms shares its nest, as a variance has one."""
        (x,), (_, reduced) = value.args, value.param
        lane = lanes.best_lane(self.context, self._prepare([x]), self.arrays, value.axes, reduced)
        order = lanes.loop_order(value.axes, reduced, lane)
        kept = order[: len(value.axes)]
        squares = (v for v in self.reductions if (v.param, v.args[0].op) == (value.param, "mul"))
        together = [value, *(v for v in squares if v.args[0].args == (x, x) and v not in self.arrays)]
        arrays = {one: self._allocate(kept, one.dtype) for one in together}
        quick = self._quicker(value, lane) if len(together) == 1 and lane in reduced else None
        # A contraction's results that are summed side by side share their other operand, and the loop.
        abreast = min(self.abreast, kept[-1].tile) if kept and lane in reduced else 1
        abreast = min(abreast, self.registers // 8) if quick else abreast  # each holds its scales in some
        first = {quick: arrays[value]} if quick else arrays
        self.prefetching = quick if quick and self.prefetching is value else self.prefetching
        with self._nest([one.args[0] for one in first], order, lane) as nest:
            if abreast > 1:
                nest.loops(kept[:-1], lambda: self._totals(nest, first, order, abreast))
            else:
                nest.loops(kept, lambda: self._totals(nest, first, order))
        if quick:
            again = Nest(self.context, lane, dict(self.arrays))

            def mend() -> None:
                with again.block(f"if (SELDOM(!__builtin_isfinite(*({arrays[value].address}))))"):
                    self._totals(again, arrays, order)

            again.loops(kept, mend)
            self.lines.extend(syntax.braced("", again.lines))
        self.blocks[-1].arrays.update(arrays)
        return arrays[value]

    def _products(self, total: Value, known: Collection[Value]) -> list[Sequence[Value]]:
        fuses = (total.param[0], syntax.suffix(total.dtype)) == ("sum", "f")
        return lanes.products(total.args[0], {*self.shared, *known}) if fuses else []

    def _quicker(self, total: Value, lane: Axis | None) -> Value | None:
        """Another way to the same sum, which holds wherever its result is finite."""
        products = self._products(total, self.arrays)
        tabled = self.context.width == codes.TABLE and any(
            codes.chain_to(x, lane, self.arrays) for factors in products for x in factors
        )
        term = products and not tabled and codes.quicker_products(products, lane, self.arrays)
        return replace(total, args=(term,)) if term else None

    def _totals(
        self, nest: Nest, arrays: Mapping[Value, ScratchTile], order: Sequence[Axis], abreast: int = 1
    ) -> None:
        """One result of each of some like reductions; or a loop that makes several `abreast` in each turn."""
        value, lane = next(iter(arrays)), nest.lane
        (kind, reduced), kept = value.param, order[: len(value.axes)]
        terms = math.prod(axis.tile for axis in reduced) // (self.context.width if lane in reduced else 1)
        terms *= len(lanes.products(value.args[0], ())) or 1
        how = terms, lane in reduced, abreast > 1
        sums = [
            {one: Accumulator(self.context.fresh("sum"), kind, one.dtype, *how) for one in arrays}
            for _ in range(abreast)
        ]

        def each() -> Iterator[dict[Value, Accumulator]]:
            for number, totals in enumerate(sums):
                with nest.row(kept[-1], number) if abreast > 1 else nullcontext():
                    yield totals

        def take_in() -> None:
            live = nest.live(reduced)
            for totals in each():
                for one, total in totals.items():
                    products = [] if live else self._products(one, nest.arrays)
                    for factors in products:
                        nest.lines.extend(total.take_product(*map(nest.vector, factors)))
                    if not products:
                        nest.lines.extend(total.take(nest.vector(one.args[0]), live))
                if self.prefetching in totals and not live:
                    self._prefetch(nest)

        with nest.rows(kept[-1], abreast) if abreast > 1 else nullcontext():
            nest.mention(value.location)
            nest.lines.extend(line for totals in sums for total in totals.values() for line in total.begin())
            nest.loops(order[len(kept) :], take_in)
            for totals in each():
                for one, total in totals.items():
                    nest.lines.extend(total.end())
                    nest.write(arrays[one], syntax.narrowed(total.name, one.dtype))

    def _prefetch(self, nest: Nest) -> None:
        """In the busiest loop, asks for the rows that this program will write and the next will read."""
        row = self.onward or self.launch.grid[-1]
        accesses = [(v.param, v.args[0], False) for v in self.launch.values if v.op == "load"]
        for buffer, offset, writing in [*accesses, *((s.buffer, s.offset, True) for s in self.launch.stores)]:
            step = slope(offset.param[0], row.index)
            along = nest.lane and slope(offset.param[0], nest.lane.index) == 1
            if self._is_swept(offset) and step not in (None, 0) and along:
                ahead = row.tile
                if isinstance(step, int) and ahead > _FEW_ROWS:
                    ahead = min(ahead, -(-_FAR_ENOUGH // abs(step * buffer.dtype.itemsize * self.abreast)))
                nest.prefetch(buffer, offset, 0 if writing else step * ahead, writing)

    def _prefix(self, value: Value) -> ScratchTile:
        (x,), (kind, axis) = value.args, value.param
        values = self._prepare([x])
        others = [other for other in value.axes if other is not axis]
        lane = lanes.best_lane(self.context, values, self.arrays, others, [axis])
        array = self._room_for(value, lane)
        combine, suffix = syntax.combiner(prims.COMBINERS[kind], value.dtype), syntax.suffix(value.dtype)
        zero = syntax.constant(0, value.dtype)
        steps = axis.tile // (self.context.width if lane is axis else 1)
        drifts = kind == "sum" and value.dtype.is_float and steps > IN_A_ROW
        with self._nest([x], lanes.loop_order(others, [axis], lane), lane) as nest:

            def advance() -> None:
                nest.lines.append(f"v{suffix} running = {nest.vector(x)};")
                across = f"prefix_lanes({combine}, where_{suffix}, running, before);"
                nest.lines.append(
                    across if lane is axis else f"running = before = {combine}(before, running);"
                )
                nest.write(array, syntax.narrowed("earlier + running" if drifts else "running", value.dtype))
                if drifts:
                    emptied = (
                        f"wide += CONVERT(before, vd); earlier = CONVERT(wide, v{suffix}); before = {zero};"
                    )
                    nest.lines.append(f"if (SELDOM(!--left)) {{ {emptied} left = {IN_A_ROW}; }}")

            def one_row() -> None:
                nothing = syntax.constant(prims.identity_of(kind, value.dtype), value.dtype)
                nest.lines.append(f"v{suffix} before = {nothing};")
                if drifts:
                    nest.lines.append(f"vd wide = {{0}}; v{suffix} earlier = {zero}; int left = {IN_A_ROW};")
                nest.loops([axis], advance)

            nest.loops(lanes.loop_order(others, (), lane), one_row)
        return array

    def _result(self, value: Value) -> ScratchTile:
        loop, position = value.param
        if not any(loop in block.results for block in self.blocks):
            self._loop(loop)
        return next(block.results[loop] for block in self.blocks if loop in block.results)[position]

    def _fill_all(self, pairs: Sequence[tuple[ScratchTile, Value]]) -> None:
        for axes in dict.fromkeys(array.axes for array, _ in pairs):
            self._fill([pair for pair in pairs if pair[0].axes == axes])

    def _loop(self, loop: Loop) -> None:
        axis, block = loop.axis, LoopBody(loop.axis)
        arrays = [self._allocate(carry.axes, carry.dtype) for carry in loop.carries]
        bounds = {symbol: self._allocate((), value.dtype) for symbol, value in loop.gathered.items()}
        self._fill_all([*zip(bounds.values(), loop.gathered.values()), *zip(arrays, loop.inits)])
        self.blocks.append(block)
        block.arrays.update(zip(loop.carries, arrays))
        self.enter_tile(axis)
        self.statements(loop.body)
        # An update goes to a second array, since others may still need the old value. A dot is the only
        # reader of the sums that it adds to, so it can overwrite them.
        following = []
        for array, carry, update in zip(arrays, loop.carries, loop.updates):
            readers = sum(carry in value.args for value in self.launch.values) + loop.updates.count(carry)
            fresh = update.op == "dot" and update not in self.arrays
            if fresh and readers == 1 and update.axes == array.axes:
                adds = carry in lanes.cone(update.args[2:])
                block.arrays[update] = self._dot(update, array if adds else None)
            if self.arrays.get(update) is not array:
                following.append((array, self._allocate(array.axes, array.dtype), update))
        self._fill_all([(new, update) for _, new, update in following])
        self.lines.extend(f"swap({old.name}, {new.name});" for old, new, _ in following)
        self.blocks.pop()
        read = {s: sizes.symbol(f"{array.name}[0]", *s.range, s.role) for s, array in bounds.items()}
        start = axis.start.name
        lo, hi = (self.context.scalar(sizes.substitute(bound, read)) for bound in (loop.lo, loop.hi))
        header = f"for (i64 {start} = {lo}; {start} < {hi}; {start} += {axis.tile})"
        self.lines.extend(syntax.braced(header, block.lines))
        self.blocks[-1].results[loop] = arrays

    def _stores(self, stores: Sequence[Store]) -> None:
        axes = stores[0].axes
        roots = [operand for store in stores for operand in store.operands]
        lane = lanes.best_lane(self.context, self._prepare(roots), self.arrays, axes, stores=stores)
        order = lanes.loop_order(axes, (), lane)
        with self._nest(roots, order, lane) as nest:
            nest.loops(order, lambda: nest.lines.extend([*map(nest.store, stores)]))

    def statements(self, body: Sequence[Statement]) -> None:
        for _, run in groupby(body, key=lambda item: item.axes if isinstance(item, Store) else id(item)):
            items = list(run)
            if isinstance(items[0], Loop):
                self._loop(items[0])
            elif stores := [item for item in items if isinstance(item, Store)]:
                self._stores(stores)
