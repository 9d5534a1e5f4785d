"""Opens loop nests, and keeps in scratch arrays what passes between them."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tdsl.codegen.c import lanes, sliding, syntax
from tdsl.codegen.c.context import Context, ScratchTile
from tdsl.codegen.c.nest import Nest
from tdsl.codegen.geometry import slope
from tdsl.ir import DType, Size
from tdsl.ir.hints import row_gap
from tdsl.ir.tile import Axis, Launch, Loop, Value, walk

_IN_FLIGHT = 10  # the sums that keep two multipliers busy, if each takes five cycles
_WIDEST = {16: 4, 32: 6}  # by the registers, the most vectors of sums in a row
_CLEARED = 8192  # the bytes beyond which compilers leave a memset to the C library, whose own is quick


@dataclass
class LoopBody:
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


class NestPrinter:
    """`registers` is the number of vector registers, which bounds the micro-kernel's tile."""

    def __init__(self, launch: Launch, context: Context, registers: int) -> None:
        self.launch = launch
        self.context = context
        self.registers = registers
        #: The axis along which the next program has the next tile.
        self.onward = next((axis for axis in reversed(launch.grid) if axis.tiles != 1), None)
        self.blocks = [LoopBody(None)]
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
            lengths[-1] += row_gap(lengths[-1]) if len(lengths) > 1 and not panel else 0
        array = ScratchTile(
            self.context.fresh("tile"), syntax.held(dtype), tuple(axes), tuple(lengths), panel
        )
        self.declarations.append(f"{array.dtype}_t *{array.name} = (void *)(scratch + {self.scratch_bytes});")
        self.scratch_bytes += _round_up(math.prod(lengths) * array.dtype.itemsize, 64)
        return array

    def _room_for(self, value: Value, lane: Axis | None) -> ScratchTile:
        return self._allocate(lanes.loop_order(value.axes, (), lane), value.dtype)

    def _prepare(self, roots: Sequence[Value]) -> list[Value]:
        """Emits the nests that must come before one that computes `roots`; gives what that one touches.

        A subclass prints each operation that has nests of its own, by a method of its name.
        """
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
        while lane and self._slide(roots, lane):
            pass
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

    def _slide(self, roots: Sequence[Value], lane: Axis) -> bool:
        """Puts into scratch the result of a window that `roots` need, if there is one to gain from that."""
        arrays = dict(self.arrays)
        slide = sliding.find(self.context, lanes.cone(roots, arrays), arrays, lane, self.registers)
        if slide:
            with self._hoisted(slide.value.scope):
                array = self._room_for(slide.value, lane)
                sliding.fill(nest := Nest(self.context, lane, arrays), slide, array)
                self.lines.extend(syntax.braced("", nest.lines))
                self.blocks[-1].arrays[slide.value] = array
        return slide is not None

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

    def _is_swept(self, offset: Value) -> bool:
        """Whether the busiest loop goes along all of it."""
        if self.prefetching is None or offset.args:
            return False
        axes = {*self.prefetching.axes, *self.prefetching.param[1]}
        return set(offset.axes) == axes and offset.scope <= {*axes, *self.launch.grid}
