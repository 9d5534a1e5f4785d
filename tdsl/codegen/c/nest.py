"""One nest of loops over the current tile, with one axis in the lanes of vectors.

Each value is computed as a vector, in the outermost loop that gives it all its axes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import cast

from tdsl.codegen.c import codes, syntax
from tdsl.codegen.c.context import Context, ScratchTile
from tdsl.codegen.c.operands import ZERO_ROW
from tdsl.codegen.geometry import slope
from tdsl.ir import DType, Location, Size, Sym, ancestors, dtypes, sizes
from tdsl.ir.tile import Axis, Buffer, Store, Value


def _applied(value: Value, args: Sequence[str]) -> str:
    if value.op in ("convert", "bitcast"):
        change = syntax.conversion if value.op == "convert" else syntax.bitcast
        return change(args[0], value.args[0].dtype, value.dtype)
    if (
        value.op == "pow"
        and value.dtype is dtypes.float32
        and (value.args[0].op, value.args[0].param) == ("const", 2)
    ):
        return f"exp2_f({args[1]})"
    bound = value.args[-1]
    if value.op in ("maximum", "minimum") and value.dtype is dtypes.float32 and bound.op == "const":
        if bound.param > 0 or bound.param < 0:  # which is no NaN, and has no twin of the other sign
            return f"{'larger' if value.op == 'maximum' else 'smaller'}({args[1]}, {args[0]})"
        if value.op == "maximum" and repr(bound.param) == "0.0":
            return f"larger({args[1]}, {args[0]}) + 0.0f"
    return syntax.operation(value.op, args, bound.dtype)


@dataclass
class _NestLoop:
    axis: Axis | None
    header: str = ""
    partial: bool = False  # some lanes are past the end
    lines: list[str] = field(default_factory=list)
    names: dict[Value, str] = field(default_factory=dict)
    rows: dict[Value, str] = field(default_factory=dict)  # pointers for the loads of the loop inside it
    location: Location | None = None


class Nest:
    """`arrays` holds the values that are in scratch; `keep` may give an array to copy a new value to.

    `prefetch_distance` says how far ahead of an access to prefetch, if at all.
    """

    def __init__(
        self,
        context: Context,
        lane: Axis | None,
        arrays: Mapping[Value, ScratchTile],
        keep: Callable[[Value], ScratchTile | None] = lambda value: None,
        prefetch_distance: Callable[[Value], Size | None] = lambda offset: None,
    ) -> None:
        self.context = context
        self.lane = lane
        self.arrays = arrays
        self.keep = keep
        self.levels = [_NestLoop(None)]
        self.prefetch_distance = prefetch_distance
        self.branches = False
        self._asked_live = False

    @property
    def lines(self) -> list[str]:
        return self.levels[-1].lines

    @contextmanager
    def block(self, header: str, axis: Axis | None = None, partial: bool = False) -> Iterator[_NestLoop]:
        self.levels.append(loop := _NestLoop(axis, header, partial))
        if axis is not None:
            self.lines.append(f"const i64 {axis.name} = {axis.start.name} + {axis.name}_i;")
        if axis is not None and partial:
            self.lines.append(f"const vi live = IOTA < (i32)({self.context.count(axis)} - {axis.name}_i);")
        yield loop
        self.levels.pop()
        short = axis and not axis.has_tail and axis.tile <= 8 * self.context.width
        if self.branches and short and axis is self.lane:
            loop.header = f"UNROLLED {loop.header}"  # which decides the branches
        self.lines.extend(syntax.braced(loop.header, loop.lines))

    def loops(self, axes: Sequence[Axis], body: Callable[[], None]) -> None:
        """Emits `body` inside loops over `axes`: twice, if a last part of a vector needs other code."""
        if not axes:
            return body()
        axis, rest = axes[0], axes[1:]
        i, count = f"{axis.name}_i", self.context.count(axis)
        if axis is not self.lane:
            with self.block(f"for (i64 {i} = 0; {i} < {count}; {i}++)", axis):
                return self.loops(rest, body)
        width = self.context.width
        ragged = axis.tile % width or sizes.exact_quotient(axis.extent, width) is None
        self._asked_live = False
        if axis.tile >= width:
            with self.block(f"for (i64 {i} = 0; {i} + W <= {count}; {i} += W)", axis) as loop:
                self.loops(rest, body)
                if ragged and not self._asked_live:
                    loop.header, ragged = f"for (i64 {i} = 0; {i} < {count}; {i} += W)", False
        if ragged:
            with self.block(f"for (i64 {i} = {count} & -W; {i} < {count}; {i} += W)", axis, partial=True):
                self.loops(rest, body)
        return None

    def rows(self, axis: Axis, count: int) -> AbstractContextManager[object]:
        """A loop along `axis`, which takes a position from each of `count` stretches at a time.

        Neighbouring rows would make one stream that jumps to and fro, which a processor does not foresee.
        """
        first, apart = f"{axis.name}_block", f"{axis.name}_apart"
        length = f"({self.context.count(axis)} + {count - 1}) / {count}"
        return self.block(f"for (i64 {first} = 0, {apart} = {length}; {first} < {apart}; {first}++)")

    @contextmanager
    def row(self, axis: Axis, number: int) -> Iterator[None]:
        """One of those positions. Any past the end repeat the last."""
        with self.block(""):
            at = f"{axis.name}_block + {number} * {axis.name}_apart"
            self.lines.append(f"const i64 {axis.name}_i = least({at}, {self.context.count(axis)} - 1);")
            with self.block("", axis):
                yield

    def live(self, axes: Sequence[Axis]) -> str | None:
        """The mask of lanes inside the tile, where some are not."""
        self._asked_live |= self.lane in axes
        return "live" if self.lane in axes and any(level.partial for level in self.levels) else None

    def _mask(self, axes: Sequence[Axis], valid: Sequence[Value]) -> str | None:
        return " & ".join(filter(None, [self.live(axes), *map(self.vector, valid)])) or None

    def _split(self, value: Value) -> tuple[list[str], list[Value]]:
        """A bool as C conditions, for the tests in it on which all lanes agree, and the masks that remain."""
        of_tests = value.op == "and" and {arg.op for arg in value.args} <= {"test", "and"}
        if of_tests and value not in self.arrays:
            (first, masks), (second, more) = map(self._split, value.args)
            return first + second, masks + more
        agreed = self.context.uniform(value, self.lane) if value.op == "test" else None
        self.branches |= agreed is not None and self.lane in value.axes
        return ([], [value]) if agreed is None else ([f"{self._spell(agreed, value)} >= 0"], [])

    def vector(self, value: Value) -> str:
        """The name of a vector that holds `value`."""
        if value.op == "const":
            return syntax.constant(value.param, value.dtype)
        depth = max((n for n, level in enumerate(self.levels) if level.axis in value.axes), default=0)
        level = self.levels[depth]
        if value not in level.names:
            deeper, self.levels = self.levels[depth + 1 :], self.levels[: depth + 1]
            if not (text := self._looked_up(value)):
                for needed in self._unnamed(() if value in self.arrays else value.args):
                    self.vector(needed)
                text = self._read(self.arrays[value]) if value in self.arrays else self._compute(value)
            self.mention(value.location)
            name = level.names[value] = self.context.fresh("v")
            self.lines.append(f"const v{syntax.suffix(value.dtype)} {name} = {text};")
            covered = self.lane in value.axes and {level.axis for level in self.levels[1:]} == set(value.axes)
            if covered and value not in self.arrays and (array := self.keep(value)):
                self.write(array, name)
            self.levels += deeper
        return level.names[value]

    def vectors(self, values: Sequence[Value]) -> list[str]:
        """Those of several values, whose operations are mingled in the order in which they were made."""
        for needed in self._unnamed(values):
            self.vector(needed)
        return [*map(self.vector, values)]

    def _unnamed(self, values: Sequence[Value]) -> list[Value]:
        """The operations up to `values`, in order, so that a long chain needs no deep recursion."""

        def is_at_hand(arg: Value) -> bool:
            named = any(arg in level.names for level in self.levels)
            return named or arg in self.arrays or arg.op in ("index", "test", "load", "const")

        return ancestors(values, is_at_hand, follow=lambda x: () if self._chain(x) else x.args)

    def _chain(self, value: Value) -> list[Value]:
        return codes.chain_to(value, self.lane, self.arrays) if self.context.width == codes.TABLE else []

    def _looked_up(self, value: Value) -> str | None:
        """A function of such a code is computed for all sixteen. The compiler shares equal tables."""
        if not (chain := self._chain(value)):
            return None
        table = "IOTA" if codes.least_code(chain[0]) == 0 else "((IOTA ^ 8) - 8)"
        for before, one in itertools.pairwise(chain):
            table = _applied(one, [f"({table})" if arg is before else self.vector(arg) for arg in one.args])
        masked = chain[0].op == "and" and chain[0].args[1].param == codes.TABLE - 1
        return f"one_of_16({table}, {self.vector(chain[0].args[0] if masked else chain[0])})"

    def mention(self, location: Location | None) -> None:
        if location is not None and location != self.levels[-1].location and not self.context.anonymous:
            self.levels[-1].location = location
            self.lines.append(syntax.comment(location))

    def _compute(self, value: Value) -> str:
        if value.op == "scalar":
            return f"splat_{syntax.suffix(value.dtype)}({self.context.names[value.param]})"
        if value.op == "load":
            return self._load(value)
        if value.op in ("index", "test"):
            return self._integer(value, value.dtype)
        x = value.args[0]
        if value.op == "convert" and x.op == "index" and value.dtype.itemsize >= 4:
            return self._integer(x, value.dtype)
        if value.op == "bitcast" and x.op == "load" and x.dtype.itemsize == 2 and not value.dtype.is_float:
            return self._load(replace(x, dtype=value.dtype))  # widening a NaN would change its bits
        conditions, masks = self._split(x) if value.op == "where" else ([], [])
        if conditions and not masks:
            return f"{' && '.join(conditions)} ? {self.vector(value.args[1])} : {self.vector(value.args[2])}"
        return _applied(value, [self.vector(arg) for arg in value.args])

    def _spell(self, expression: Size, value: Value, lanes: bool = False) -> str:
        """Part of the index `value`: in the first lane, or in all of them."""
        gathered = dict(zip(value.param[1], value.args))
        vectors = {s for s, arg in gathered.items() if lanes and self.lane in arg.axes}
        vectors |= {self.lane.index} if lanes and self.lane else set()

        def name(symbol: Sym) -> str:
            if symbol in gathered:
                arg = gathered[symbol]
                widens = arg.op == "convert" and arg.args[0].dtype.kind == "int" and arg not in self.arrays
                vector = self.vector(arg.args[0] if widens and symbol in vectors else arg)
                return f"CONVERT({vector}, vindex)" if symbol in vectors else f"{vector}[0]"
            if symbol in vectors:
                return f"(LANE + (index_t){symbol.name})"
            return self.context.names.get(symbol) or symbol.name

        return syntax.index(expression, name, frozenset(vectors))

    def _offsets(self, value: Value) -> str:
        """An index as a vindex."""
        first, step = self.context.along(value, self.lane)
        if step is None and (pattern := self.context.pattern(value, self.lane)):
            start, places = self._spell(pattern[0], value), ", ".join(map(str, pattern[1]))
            return f"((vindex){{{places}}} + {'saturate' if value.args else '(index_t)'}({start}))"
        if step is None:
            return self._spell(value.param[0], value, lanes=True)
        start, stride = self._spell(first, value), self._spell(step, value)
        return f"LANE * (index_t)({stride}) + {'saturate' if value.args else '(index_t)'}({start})"

    def _integer(self, value: Value, dtype: DType) -> str:
        if self.lane not in value.axes:
            text = self._spell(value.param[0], value)
            return (
                f"splat_i(-({text} >= 0))" if value.op == "test" else f"splat_{syntax.suffix(dtype)}({text})"
            )
        text = self._offsets(value)
        return f"nonnegative({text})" if value.op == "test" else f"CONVERT({text}, v{syntax.suffix(dtype)})"

    def _load(self, value: Value) -> str:
        conditions, masks = self._split(value.args[1]) if len(value.args) > 1 else ([], [])
        if conditions and not masks and (row := self._row_or_zeros(value, conditions)):
            live, address = self.live(value.axes), f"{row} + {cast(Axis, self.lane).name}_i"
            return f"load_if_{value.dtype}({address}, {live})" if live else f"load_{value.dtype}({address})"
        text = self._masked_load(value, masks)
        return (
            f"{' && '.join(conditions)} ? {text} : {syntax.constant(0, value.dtype)}" if conditions else text
        )

    def _row_or_zeros(self, load: Value, conditions: Sequence[str]) -> str | None:
        """For conditions that hold all along the innermost loop or nowhere: a pointer, chosen before it."""
        (offset, valid), lane = load.args, self.lane
        if lane is None or self.levels[-1].axis is not lane or lane in valid.axes or offset.args:
            return None
        plain = all(not part.args for part in ancestors([valid]) if part.op == "test")
        if (
            not plain
            or slope(offset.param[0], lane.index) != 1
            or not self.context.width < lane.tile <= ZERO_ROW
        ):
            return None
        if load not in (level := self.levels[-2]).rows:
            level.rows[load], element = self.context.fresh("row"), f"const {load.dtype}_t *"
            start = self.context.scalar(sizes.substitute(offset.param[0], {lane.index: lane.start}))
            row = f"{self.context.names[load.param]} + {start}"
            chosen = f"{' && '.join(conditions)} ? {row} : ({element})zero_row"
            level.lines.append(f"{element}{level.rows[load]}_at = {chosen};")
        return f"{level.rows[load]}_at"

    def _masked_load(self, value: Value, valid: Sequence[Value]) -> str:
        offset = value.args[0]
        pointer, dtype, mask = self.context.names[value.param], value.dtype, self._mask(value.axes, valid)
        first, step = self.context.along(offset, self.lane)
        address = f"{pointer} + {self._spell(first, offset)}"
        if self.lane not in value.axes:
            text = f"load_one_{dtype}({address})"
            return f"(({mask})[0] ? {text} : {syntax.constant(0, dtype)})" if mask else text
        if step == 1:
            self._prefetch(value.param, offset, writing=False)
            return f"load_if_{dtype}({address}, {mask})" if mask else f"load_{dtype}({address})"
        if step == 0:
            text, zero = f"load_one_{dtype}({address})", syntax.constant(0, dtype)
            return (
                f"(bits_of({mask}) ? where_{syntax.suffix(dtype)}({mask}, {text}, {zero}) : {zero})"
                if mask
                else text
            )
        if step == 2 and dtype.itemsize < 8:
            return f"load_pairs_if({dtype}, {address}, {mask})" if mask else f"load_pairs({dtype}, {address})"
        if not mask and (window := self.context.window(value, self.lane)):
            self._prefetch(value.param, offset, writing=False)
            start, places = self._spell(window[0], offset), ", ".join(map(str, window[1]))
            return f"PICK(load_first({dtype}, {pointer} + {start}, {max(window[1]) + 1}), {places})"
        where, size = f"{self._offsets(offset)}, {mask or 'splat_i(-1)'}", value.param.size
        if offset.args and dtype.itemsize < 8 and isinstance(size, int) and size <= codes.TABLE:
            return f"look_up({dtype}, {pointer}, {size}, {where})"
        tables = (part.args[0] for part in ancestors(offset.args) if part.op == "load")
        if step is None and dtype.itemsize < 8 and all(table.axes != value.axes for table in tables):
            return f"gather_near({dtype}, {pointer}, {self.context.scalar(size)}, {where})"
        return f"gather_{dtype}({pointer}, {where})"

    def _read(self, array: ScratchTile) -> str:
        if self.lane not in array.axes:
            return f"load_one_{array.dtype}({array.address})"
        if self.lane is array.axes[-1]:
            return f"load_{array.dtype}({array.address})"
        return f"gather_{array.dtype}({self._strided(array)}, {self.live(array.axes) or 'splat_i(-1)'})"

    def _strided(self, array: ScratchTile) -> str:
        assert self.lane is not None
        return f"{array.address}, LANE * {array.stride(self.lane)}"

    def write(self, array: ScratchTile, vector: str) -> None:
        if self.lane not in array.axes:
            self.lines.append(f"store_one_{array.dtype}({array.address}, {vector});")
        elif self.lane is array.axes[-1]:
            self.lines.append(f"store_{array.dtype}({array.address}, {vector});")
        else:
            mask = self.live(array.axes) or "splat_i(-1)"
            self.lines.append(f"scatter_{array.dtype}({self._strided(array)}, {vector}, {mask});")

    def store(self, store: Store) -> str:
        """Computes what `store` needs, and gives the statement that does it."""
        value, dtype, pointer = store.value, store.buffer.dtype, self.context.names[store.buffer]
        if value.op == "convert" and syntax.held(dtype) is value.args[0].dtype is dtypes.float32:
            value = value if value in self.arrays else value.args[0]  # storing rounds
        elif value.op == "bitcast" and dtype.is_float and dtype.itemsize == 2 and value not in self.arrays:
            value, dtype = value.args[0], dtypes.int16
        vector, mask = self.vector(value), self._mask(store.axes, store.operands[2:])
        first, step = self.context.along(store.offset, self.lane)
        address = f"{pointer} + {self._spell(first, store.offset)}"

        def stored(form: str, at: str, new: str, more: str = "") -> str:
            old = f"load_{form}{dtype}({at}{more})"
            new = syntax.operation(store.mode, [old, new], dtype) if store.combines else new
            return f"store_{form}{dtype}({at}, {new}{more});"

        if self.lane not in store.axes:
            return f"{f'if ({mask}[0]) ' if mask else ''}{stored('one_', address, vector)}"
        if step == 2 and dtype.itemsize == 4 and store.mode == "set":
            return f"store_pairs_if({dtype}, {address}, {vector}, {mask or 'splat_i(-1)'});"
        if step != 1:
            offsets, mask = self._offsets(store.offset), mask or "splat_i(-1)"
            if store.combines and store.mode != "add":
                each = stored("one_", f"{pointer} + at[l]", f"splat_{syntax.suffix(dtype)}(({vector})[l])")
                return f"{{ const vindex at = {offsets}; const vi on = {mask}; EACH(l) if (on[l]) {each} }}"
            call = "scatter_add" if store.combines else f"scatter_{dtype}"
            return f"{call}({pointer}, {offsets}, {vector}, {mask});"
        self._prefetch(store.buffer, store.offset, writing=True)
        return stored("if_", address, vector, f", {mask}") if mask else stored("", address, vector)

    def _prefetch(self, buffer: Buffer, offset: Value, writing: bool) -> None:
        if not self.live(offset.axes) and (ahead := self.prefetch_distance(offset)) is not None:
            self.prefetch(buffer, offset, ahead, writing)

    def prefetch(self, buffer: Buffer, offset: Value, ahead: Size, writing: bool) -> None:
        address = f"{self.context.names[buffer]} + {self._spell(offset.param[0] + ahead, offset)}"
        self.lines.append(f"__builtin_prefetch({address}, {int(writing)}, 2);")
