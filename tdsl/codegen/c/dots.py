"""Prints a dot as a call of a micro-kernel, after packing the operands that it cannot read in place."""

from __future__ import annotations

from dataclasses import replace

from tdsl.codegen.c import lanes, operands, syntax
from tdsl.codegen.c.context import ScratchTile
from tdsl.codegen.c.scratch import NestPrinter
from tdsl.codegen.geometry import slope
from tdsl.ir import Size, sizes
from tdsl.ir.tile import Axis, Value

_NO_PANEL = "(struct next_panel){0}"


class DotPrinter(NestPrinter):
    @property
    def packs(self) -> int:
        return self.launch.options.get("packs", 0)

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
