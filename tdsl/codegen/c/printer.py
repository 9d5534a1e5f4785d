"""Prints a tile program's body as loop nests, with what passes between them in scratch arrays."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby

from tdsl.codegen.c import lanes, operands, syntax
from tdsl.codegen.c.nest import Context, Nest, ScratchTile
from tdsl.codegen.c.totals import IN_A_ROW, Accumulator
from tdsl.codegen.geometry import slope
from tdsl.ir import DType, Size, prims, sizes
from tdsl.ir.tile import Axis, Launch, Loop, Statement, Store, Value, walk

_IN_FLIGHT = 10  # the sums that keep two multipliers busy, if each takes five cycles
_WIDEST = {16: 4, 32: 6}  # by the registers, the most vectors of sums in a row
_CLEARED = 8192  # the bytes beyond which compilers leave a memset to the C library, whose own is quick
_FEW_ROWS, _FAR_ENOUGH = 8, 4096  # a tile of more rows is fetched only so many bytes ahead
_NO_PANEL = "(struct next_panel){0}"


@dataclass
class _Body:
    """The program's body, or a loop's."""

    axis: Axis | None
    lines: list[str] = field(default_factory=list)
    arrays: dict[Value, ScratchTile] = field(default_factory=dict)
    packed: dict[tuple[Value, Axis, Axis], ScratchTile] = field(default_factory=dict)
    results: dict[Loop, list[ScratchTile]] = field(default_factory=dict)
    fetched: set[Value] = field(default_factory=set)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _pieces(axis: Axis, size: int) -> int:
    """Of that size, to cover each of its tiles; or one, where the last may be of any length."""
    whole, rest = divmod(axis.extent, axis.tile) if isinstance(axis.extent, int) else (1, 0)
    return whole * -(-axis.tile // size) + -(-rest // size)


class CPrinter:
    """`registers` is the number of vector registers, which bounds the micro-kernel's tile."""

    def __init__(self, launch: Launch, context: Context, registers: int) -> None:
        self.launch = launch
        self.context = context
        self.registers = registers
        #: The axis along which the next program has the next tile.
        self.onward = next((axis for axis in reversed(launch.grid) if axis.tiles != 1), None)
        self.packs = launch.options.get("packs", 0)
        self.blocks = [_Body(None)]
        self.declarations: list[str] = []
        self.micro_kernels: dict[str, str] = {}
        self.scratch_bytes = 0
        self.shared = lanes.shared_values(launch)
        self.dots = [value for value in launch.values if value.op == "dot"]
        self.reductions = [value for value in launch.values if value.op == "reduce"]
        busiest = max(self.reductions, key=lambda v: sum(map(lanes.work, lanes.cone(v.args))), default=None)
        looped = any(isinstance(item, Loop) for item in walk(launch.body))
        self.prefetching = busiest if launch.options.get("prefetch") and launch.grid and not looped else None

    @property
    def lines(self) -> list[str]:
        return self.blocks[-1].lines

    @property
    def arrays(self) -> ChainMap[Value, ScratchTile]:
        return ChainMap(*(block.arrays for block in reversed(self.blocks)))

    def enter_tile(self, axis: Axis) -> None:
        if axis.has_tail and axis.tile > 1:
            rest = self.context.scalar(axis.extent - axis.start)
            self.lines.append(f"const i64 {axis.name}_count = least({axis.tile}, {rest});")

    @contextmanager
    def _hoisted(self, scope: Container[Axis | None]) -> Iterator[None]:
        """Goes out to the innermost loop that `scope` depends on."""
        depth = max(n for n, block in enumerate(self.blocks) if n == 0 or block.axis in scope)
        deeper, self.blocks = self.blocks[depth + 1 :], self.blocks[: depth + 1]
        yield
        self.blocks += deeper

    def _micro_tile(self, m: Axis, n: Axis, dtype: DType) -> tuple[int, int, int]:
        """The rows and vectors of sums that stay in registers, and the elements across them."""
        width = self.context.width
        per_vector = width * 4 // dtype.itemsize
        most = self.launch.options.get("vectors") or _WIDEST[self.registers]
        across = range(width, max(min(_round_up(n.tile, width), most * per_vector), width) + 1, width)
        across = across[-1:] if self.launch.options.get("vectors") else across
        shapes = [(rows, columns // per_vector, columns) for columns in across for rows in range(1, 9)]

        def cycles(shape: tuple[int, int, int]) -> float:
            rows, vectors, columns = shape
            step = max(rows * vectors, _IN_FLIGHT) + (rows + 1.5 * vectors) / 5  # loads are not quite free
            return _pieces(m, rows) * _pieces(n, columns) * step

        return min((s for s in shapes if (s[0] + 1) * s[1] < self.registers), key=cycles)

    def _allocate(self, axes: Sequence[Axis], dtype: DType, panel: int = 0) -> ScratchTile:
        lengths = [axis.tile for axis in axes]
        for m, _, n in (dot.param for dot in self.dots if tuple(axes) == dot.param[::2]):
            rows, _, columns = self._micro_tile(m, n, syntax.held(dtype))
            lengths = [max(lengths[0], m.tile + rows - 1), max(lengths[1], _round_up(n.tile, columns))]
        if lengths:
            lengths[-1] = _round_up(lengths[-1], panel or self.context.width)
            # Rows a large power of two apart would fight over the same cache sets.
            lengths[-1] += 16 if len(lengths) > 1 and not panel and lengths[-1] % 256 == 0 else 0
        array = ScratchTile(
            self.context.fresh("tile"), syntax.held(dtype), tuple(axes), tuple(lengths), panel
        )
        self.declarations.append(f"{array.dtype}_t *{array.name} = (void *)(scratch + {self.scratch_bytes});")
        self.scratch_bytes += _round_up(math.prod(lengths) * array.dtype.itemsize, 64)
        return array

    def _room_for(self, value: Value, lane: Axis | None) -> ScratchTile:
        return self._allocate(lanes.loop_order(value.axes, (), lane), value.dtype)

    def _prepare(self, roots: Sequence[Value]) -> list[Value]:
        """Emits the nests that must come before one that computes `roots`; gives what that one touches."""
        for value in lanes.cone(roots, self.arrays):
            if value.op in lanes.OWN_NEST and value not in self.arrays:
                with self._hoisted(value.scope):
                    self.blocks[-1].arrays[value] = getattr(self, f"_{value.op}")(value)
        return lanes.cone(roots, self.arrays)

    @contextmanager
    def _nest(
        self, roots: Sequence[Value], order: Sequence[Axis], lane: Axis | None, keeping: bool = True
    ) -> Iterator[Nest]:
        """First puts into scratch what the nest would read across the grain, or compute many times."""
        found = lanes.periodic_masks(lanes.cone(roots, self.arrays), self.arrays, lane)
        cycles = {mask: self._one_period(mask, *along, lane) for mask, along in found.items()}
        known = self.arrays.new_child(cycles)
        once = lanes.repeated(lanes.cone(roots, known), known, order, lane, self.context.width)
        for value in once:
            with self._hoisted(value.scope):
                array = self._room_for(value, lane)
                self._fill([(array, value)], keeping=False)
                self.blocks[-1].arrays[value] = array
        for value in lanes.cone(roots, self.arrays) if lane else ():
            old = self.arrays.get(value)
            turned = old.axes[-1] if old and lane and lanes.turnable(old, lane) else None
            if across := turned if old else lanes.crossing(self.context, value, lane):
                with self._hoisted(value.scope | ({self.blocks[-1].axis} if old else set())):
                    array = self._room_for(value, lane)
                    self._transpose(value, array, across)
                    self.blocks[-1].arrays[value] = array
        kept: dict[Value, ScratchTile] = {}

        def keep(value: Value) -> ScratchTile | None:
            if value in self.shared and value not in kept and (keeping or value not in roots):
                kept[value] = self._room_for(value, lane)
            return kept.get(value)

        nest = Nest(self.context, lane, {**self.arrays, **cycles}, keep, self._prefetch_distance)
        yield nest
        self.lines.extend(syntax.braced("", nest.lines))
        self.blocks[-1].arrays.update(kept)

    def _one_period(self, mask: Value, axis: Axis, period: int, lane: Axis | None) -> ScratchTile:
        """A table of `mask`, for a nest that has `lane` in its lanes."""
        phase = Axis(self.context.fresh("phase"), period, period, axis.order)
        first = lanes.moved_to(mask, axis, phase)
        self.declarations.append(f"const i64 {phase.start.name} = 0;")  # parts of the mask may go further out
        with self._hoisted(first.scope):
            array = self._room_for(first, lane)
            self._fill([(array, first)], keeping=False)
        return replace(array, cycle=(phase, axis))

    def _prefetch_distance(self, offset: Value) -> Size | None:
        """How far past `offset` to fetch: to the next tile of the loop, or of the grid. Once is enough.

        The processor foresees neither the jumps from row to row, nor those from page to page.
        """
        block = self.blocks[-1]
        apart = not self.prefetching or (len(offset.axes) > 1 and not self._is_swept(offset))
        axis = block.axis or (self.onward if apart else None)
        step = slope(offset.param[0], axis.index) if axis and self.launch.options.get("prefetch") else None
        if axis is None or step is None or step == 0 or offset in block.fetched:
            return None
        block.fetched.add(offset)
        return step * max(axis.tile, 4 if block.axis else 1)

    def _fill(self, pairs: Sequence[tuple[ScratchTile, Value]], keeping: bool = True) -> None:
        """Computes values into arrays that have the same axes."""
        (array, value), axes = pairs[0], pairs[0][0].axes
        roots = [value for _, value in pairs]
        size = math.prod(array.lengths) * array.dtype.itemsize
        if len(pairs) == 1 and value.op == "const" and repr(value.param) in ("0", "0.0") and size > _CLEARED:
            return self.lines.append(f"__builtin_memset({array.name}, 0, {size});")
        values = self._prepare(roots)
        lane = axes[-1] if axes else None
        across = lanes.best_lane(self.context, values, self.arrays, axes, into=array)
        turnable = len(pairs) == 1 and array.dtype.itemsize == 4
        if turnable and across and across is not lane and across.tile >= 8:
            return self._transpose(value, array, across)
        # Dividing a vector of positions is dear, and need not be repeated for each row.
        divides = any(v.op == "test" and not v.args and self.context.step(v, lane) is None for v in values)
        if divides and not lanes.periodic_masks(values, self.arrays, lane):
            axes = (*axes[-1:], *axes[:-1])
        with self._nest(roots, axes, lane, keeping) as nest:

            def body() -> None:
                for array, vector in [(array, nest.vector(value)) for array, value in pairs]:
                    nest.write(array, vector)

            return nest.loops(axes, body)

    def _transpose(self, value: Value, array: ScratchTile, across: Axis) -> None:
        """Computes `value` with `across` in the lanes, in square blocks, and turns each to fit the array."""
        last = array.axes[-1]
        nest = Nest(self.context, across, dict(self.arrays), prefetch_distance=self._prefetch_distance)
        count, corner = self.context.count(last), f"{last.name}_block"

        def block() -> None:
            nest.lines.append("vf block[W];")
            with nest.block("for (i64 r = 0; r < W; r++)"):
                nest.lines.append(f"const i64 {last.name}_i = least({corner} + r, {count} - 1);")
                with nest.block("", last):
                    nest.lines.append(f"block[r] = (vf){nest.vector(value)};")
            nest.lines.append(f"const i64 {last.name}_i = {corner};")
            live = f"{self.context.count(across)} - {across.name}_i" if nest.live([across]) else "W"
            nest.lines.append(f"store_transposed({array.address}, {array.stride(across)}, block, {live});")

        def strips() -> None:
            with nest.block(f"for (i64 {corner} = 0; {corner} < {count}; {corner} += W)"):
                nest.loops([across], block)

        nest.loops([axis for axis in array.axes[:-1] if axis is not across], strips)
        self.lines.extend(syntax.braced("", nest.lines))

    def _reduce(self, value: Value) -> ScratchTile:
        """A sum of the squares of the same terms shares its nest, as a variance has one."""
        (x,), (kind, reduced) = value.args, value.param
        values = self._prepare([x])
        lane = lanes.best_lane(self.context, values, self.arrays, value.axes, reduced)
        order = lanes.loop_order(value.axes, reduced, lane)
        kept = order[: len(value.axes)]
        terms = math.prod(axis.tile for axis in reduced) // (self.context.width if lane in reduced else 1)
        terms *= len(lanes.products(x, ())) or 1
        squares = (v for v in self.reductions if (v.param, v.args[0].op) == (value.param, "mul"))
        together = [value, *(v for v in squares if v.args[0].args == (x, x) and v not in self.arrays)]
        arrays = {one: self._allocate(kept, one.dtype) for one in together}
        # A contraction's results that are summed side by side share their other operand, and the loop.
        abreast = (
            min(self.launch.options.get("vectors") or 1, kept[-1].tile) if kept and lane in reduced else 1
        )
        sums = [
            {
                one: Accumulator(
                    self.context.fresh("sum"), kind, one.dtype, terms, lane in reduced, abreast > 1
                )
                for one in arrays
            }
            for _ in range(abreast)
        ]
        with self._nest([one.args[0] for one in together], order, lane) as nest:

            def each() -> Iterator[dict[Value, Accumulator]]:
                for number, totals in enumerate(sums):
                    with nest.row(kept[-1], number) if abreast > 1 else nullcontext():
                        yield totals

            def take_in() -> None:
                live = nest.live(reduced)
                for totals in each():
                    for one, total in totals.items():
                        (term,) = one.args
                        fuses = (kind, total.suffix) == ("sum", "f") and not live
                        products = lanes.products(term, {*self.shared, *nest.arrays}) if fuses else []
                        for factors in products:
                            nest.lines.extend(total.take_product(*map(nest.vector, factors)))
                        if not products:
                            nest.lines.extend(total.take(nest.vector(term), live))
                    if self.prefetching in totals and not live:
                        self._prefetch(nest)

            def one_result() -> None:
                nest.mention(value.location)
                nest.lines.extend(
                    line for totals in sums for total in totals.values() for line in total.begin()
                )
                nest.loops(order[len(kept) :], take_in)
                for totals in each():
                    for one, total in totals.items():
                        nest.lines.extend(total.end())
                        nest.write(arrays[one], syntax.narrowed(total.name, one.dtype))

            def in_blocks() -> None:
                with nest.rows(kept[-1], abreast):
                    one_result()

            nest.loops(*((kept[:-1], in_blocks) if abreast > 1 else (kept, one_result)))
        self.blocks[-1].arrays.update(arrays)
        return arrays[value]

    def _is_swept(self, offset: Value) -> bool:
        """Whether the busiest loop goes along all of it."""
        if self.prefetching is None or offset.args:
            return False
        axes = {*self.prefetching.axes, *self.prefetching.param[1]}
        return set(offset.axes) == axes and offset.scope <= {*axes, *self.launch.grid}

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
                    ahead = min(ahead, -(-_FAR_ENOUGH // abs(step * buffer.dtype.itemsize)))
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

    def _packed(self, value: Value, first: Axis, last: Axis, panel: int = 0) -> ScratchTile:
        """An operand of a dot, in scratch."""
        with self._hoisted(value.scope | {first, last}):
            packed = self.blocks[-1].packed
            if (value, first, last) not in packed or packed[value, first, last].panel != panel:
                array = packed[value, first, last] = self._allocate((first, last), value.dtype, panel)
                if panel and (last.has_tail or last.tile % panel):
                    self._clear_tail(array)
                self._fill([(array, value)], keeping=False)
                if value in self.shared and set(value.axes) == {first, last}:
                    self.blocks[-1].arrays.setdefault(value, array)
            return packed[value, first, last]

    def _clear_tail(self, array: ScratchTile) -> None:
        """A dot multiplies whole panels, and would be slow on stale subnormals."""
        last, strip = array.axes[-1], array.panel * array.lengths[0]
        count, size = self.context.count(last), strip * array.dtype.itemsize
        with self._hoisted({last}):
            start = f"{array.name} + {count} / {array.panel} * {strip}"
            self.lines.append(f"if ({count} % {array.panel}) __builtin_memset({start}, 0, {size});")

    def _listed(self, part: Size | Value, axis: Axis) -> tuple[str, str]:
        """A stride and a table, of which one is 0."""
        if not isinstance(part, Value):
            return self.context.scalar(part), "0"
        with self._hoisted(part.scope):
            self._fill([(array := self._allocate((axis,), part.dtype), part)], keeping=False)
        return "0", array.name

    def _left_operand(self, a: Value, m: Axis, k: Axis) -> tuple[str, str]:
        """Its `struct left`, and how a row is walked."""
        if self.packs != 1 and (left := operands.left_in_place(a, m, k, self.launch.wide, self.packs == 2)):
            at = f"{self.context.names[a.param]} + {self.context.scalar(left.corner)}"
            (row, rows), (step, steps) = self._listed(left.rows, m), self._listed(left.terms, k)
            walk = "LISTED" if steps != "0" else "ADJACENT" if left.terms == 1 else "STRIDED"
            return f"(struct left){{{at}, {row}, {step}, {rows}, {steps}}}", walk
        values = self._prepare([a])
        lane = lanes.best_lane(self.context, values, self.arrays, (m, k))
        array = self.arrays.get(a)
        if array is None or array.panel:
            array = self._packed(a, *((k, m) if lane is m else (m, k)))
        walk = "ADJACENT" if array.stride(k) == 1 else "STRIDED"
        return f"(struct left){{{array.name}, {array.stride(m)}, {array.stride(k)}}}", walk

    def _right_in_place(self, b: Value, k: Axis, n: Axis, right: operands.Right) -> str:
        """Its `struct right`. The next tile is that of the loop, or else of the next program."""
        scalar, onward = self.context.scalar, n is self.onward
        more, back = scalar(k.extent - k.start - k.tile), k.start * right.width
        ahead = f"{more} > 0 ? {k.tile * right.width} : {scalar(right.beside - back if onward else 0)}"
        at = f"{self.context.names[b.param]} + {scalar(right.corner)}"
        return f"(struct right){{{at}, {scalar(right.panel)}, {ahead}}}"

    def _next_panel(self, b: Value, k: Axis, n: Axis) -> str:
        """The tile of `b` that will be packed next, by this program or the one after it."""
        loads = [
            v for v in lanes.cone([b]) if v.op == "load" and set(v.axes) == {k, n} and not v.args[0].args
        ]
        offset = loads[0].args[0].param[0] if loads and self.launch.options.get("prefetch") else 0
        steps = {axis: slope(offset, axis.index) for axis in (k, n)}
        along, down = (n, k) if steps[n] == 1 else (k, n)
        stride = steps[down]
        if n is not self.onward or steps[along] != 1 or stride is None:
            return _NO_PANEL
        self.blocks[-1].fetched.add(loads[0].args[0])
        further, onward = (
            self.context.scalar(sizes.substitute(offset, {k.index: k_start, n.index: n_start}))
            for k_start, n_start in ((k.start + k.tile, n.start), (0, n.start + n.tile))
        )
        more, size = self.context.scalar(k.extent - k.start - k.tile), loads[0].dtype.itemsize
        corner = f"{self.context.names[loads[0].param]} + ({more} > 0 ? {further} : {onward})"
        shape = f"{self.context.scalar(stride * size)}, {along.tile * size}, {down.tile}"
        return f"(struct next_panel){{(const char *)({corner}), {shape}}}"

    def _dot(self, value: Value, out: ScratchTile | None = None) -> ScratchTile:
        (a, b, acc), (m, k, n) = value.args, value.param
        rows, vectors, columns = self._micro_tile(m, n, value.dtype)
        in_place = self.packs != 1 and operands.right_in_place(b, k, n, self.context.width, self.packs == 2)
        next_panel = _NO_PANEL if in_place else self._next_panel(b, k, n)
        left, walk = self._left_operand(a, m, k)
        if in_place:
            right, width = self._right_in_place(b, k, n, in_place), in_place.width
            fetching = self.launch.options.get("prefetch", 0)
        else:
            array, width, fetching = self._packed(b, k, n, columns), 0, int(next_panel != _NO_PANEL)
            right = f"(struct right){{{array.name}, {columns * array.lengths[0]}}}"
        name = f"dot_{rows}x{vectors}_{value.dtype}_{walk.lower()}_{width}{'_fetching' * fetching}"
        types = "float, vf, fma_f" if value.dtype.itemsize == 4 else "double, hd, fma_h"
        form = f"{rows}, {vectors}, {walk}, {width}, {fetching}"
        self.micro_kernels[name] = f"DEFINE_DOT({name}, {types}, {form})"
        self._prepare([acc])
        out = out or self._allocate((m, n), value.dtype)
        start = self.arrays.get(acc)
        if acc.op == "const" and acc.param == 0:
            start = replace(out, name="0")
        elif start is None or replace(start, name=out.name) != out:
            self._fill([(start := out, acc)])
        counts = ", ".join(self.context.count(axis) for axis in (m, k, n))
        if value.location and not self.context.anonymous:
            self.lines.append(syntax.comment(value.location))
        self.lines.append(
            f"{name}({out.name}, {start.name}, {out.stride(m)}, {left}, {right}, {counts}, {next_panel});"
        )
        return out

    def _result(self, value: Value) -> ScratchTile:
        loop, position = value.param
        if not any(loop in block.results for block in self.blocks):
            self._loop(loop)
        return next(block.results[loop] for block in self.blocks if loop in block.results)[position]

    def _fill_all(self, pairs: Sequence[tuple[ScratchTile, Value]]) -> None:
        for axes in dict.fromkeys(array.axes for array, _ in pairs):
            self._fill([pair for pair in pairs if pair[0].axes == axes])

    def _loop(self, loop: Loop) -> None:
        axis, block = loop.axis, _Body(loop.axis)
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
