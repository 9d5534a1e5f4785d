"""Builds tile programs, sharing equal values and keeping index arithmetic symbolic."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tdsl.ir import DType, Location, Size, Sym, dtypes, sizes, tile
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.sizes import Interval
from tdsl.ir.tile import Axis, Barrier, Buffer, Launch, Loop, Statement, Store, Value

#: 32-bit index arithmetic leaves this much room for the tails of tiles.
NARROW = 2**31 - 2**21
#: The least side of a GPU's dot, and the least depth of one in 8 bits.
GPU_DOT, BYTE_DOT = 16, 32


def _ordered(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted({axis for axis in axes if axis.tile > 1}, key=lambda axis: axis.order))


def _widens_byte(x: Value) -> bool:
    if x.op != "convert" or not x.args[0].dtype.is_byte or x.dtype.itemsize == 1:
        return False
    return x.dtype.is_float or not x.args[0].dtype.is_float


class Builder:
    """`bounds` encloses each size symbol in the calls that the launch will serve."""

    def __init__(self, bounds: Mapping[Sym, Interval]) -> None:
        self.bounds = bounds
        self.location: Location | None = None
        self.axes: list[Axis] = []
        self.body: list[Statement] = []
        self._axis_of: dict[Sym, Axis] = {}
        self._gathered: dict[Sym, Value] = {}
        self._usual: dict[Sym, Size] = {}
        self._values: dict[object, Value] = {}
        self._changing: Container[Buffer] = ()
        self._clock: tuple[Axis, ...] = ()
        self._open: list[Axis] = []  # the loops being built

    def most(self, size: Size) -> float:
        return sizes.interval(size, self.bounds)[1]

    def covers(self, axis: Axis) -> bool:
        """Whether `axis` can be whole. One with no tail is not masked, so it must never be empty."""
        return self.most(axis.extent) <= axis.tile and (axis.has_tail or sizes.at_most(1, axis.extent))

    def axis(self, name: str, extent: Size, tile: int, like: Axis | None = None) -> Axis:
        """A new axis, ordered after those made before it, or else in the place of one that it is `like`."""
        taken = {axis.name for axis in self.axes}
        name = next(n for n in (name, *(f"{name}{i}" for i in range(1, len(taken) + 2))) if n not in taken)
        axis = Axis(name, extent, tile, like.order if like else len(self.axes))
        self.axes.append(axis)
        self._axis_of[axis.index] = self._axis_of[axis.start] = axis
        return axis

    def _value(
        self,
        op: str,
        args: Sequence[Value],
        dtype: DType,
        param: Any = None,
        adds: Iterable[Axis] = (),
        drops: Iterable[Axis] = (),
        scope: Iterable[Axis] = (),
    ) -> Value:
        key = (op, tuple(args), dtype, repr(param) if op == "const" else param)
        if key not in self._values:
            axes = _ordered({*adds, *(axis for arg in args for axis in arg.axes)} - set(drops))
            needs = frozenset({*adds, *drops, *scope}).union(*(arg.scope for arg in args))
            self._values[key] = Value(op, tuple(args), dtype, axes, needs, param, self.location)
        return self._values[key]

    def const(self, number: Any, dtype: DType) -> Value:
        return self._value("const", (), dtype, {"bool": bool, "int": int, "float": float}[dtype.kind](number))

    def expression(self, op: str, expression: Size, given: Mapping[Sym, Value] | None = None) -> Value:
        """An `index` or a `test`. `given` has other values for gathered symbols than they first had."""
        if op == "test" and (sizes.nonnegative(expression) or sizes.nonnegative(-1 - expression)):
            return self.const(sizes.nonnegative(expression), dtypes.bool)
        used = sorted(sizes.symbols(expression), key=str)
        dtype = dtypes.bool if op == "test" else dtypes.int64
        gathered = tuple(s for s in used if s in self._gathered)
        scope = [self._axis_of[s] for s in used if s in self._axis_of]
        varying = [axis for axis in scope if axis.index in used]
        args = [(given or {}).get(s) or self._gathered[s] for s in gathered]
        return self._value(op, args, dtype, (expression, gathered), adds=varying, scope=scope)

    def index(self, expression: Size) -> Value:
        return self.expression("index", expression)

    def test(self, expression: Size) -> Value:
        """Whether `expression >= 0`."""
        return self.expression("test", expression)

    def all_of(self, *conditions: Value | None) -> Value | None:
        """None stands for true."""
        result = None
        for condition in dict.fromkeys(conditions):
            if condition is not None and not (condition.op == "const" and condition.param):
                result = condition if result is None else self.op("and", result, condition)
        return result

    def inside(self, index: Size, extent: Size) -> Value | None:
        return self.all_of(self.test(index), self.test(extent - 1 - index))

    def _symbolic(self, value: Value) -> Size | None:
        """An integer value as an expression over axes and sizes, if it is one that cannot overflow."""
        if value.op == "const" and value.dtype.kind == "int":
            return int(value.param)
        if value.op == "convert" and value.dtype.kind == "int" and value.dtype.itemsize >= 4:
            value = value.args[0]
        if value.op == "index" and not value.args and self._small(value.param[0]):
            expression: Size = value.param[0]
            return expression
        return None

    def _small(self, expression: Size) -> bool:
        return all(self._magnitude(c * sizes.product(atoms)) < 2**28 for c, atoms in sizes.terms(expression))

    def _magnitude(self, expression: Size) -> float:
        return max(map(abs, sizes.interval(expression, self.bounds)))

    def as_index(self, value: Value) -> Size:
        """An int64 value as an expression. What is loaded becomes a symbol, so `i + iota` is affine."""
        if (expression := self._symbolic(value)) is not None and self._small(expression):
            return expression
        if value.op == "add" and any(self._symbolic(arg) is not None for arg in value.args):
            return self.as_index(value.args[0]) + self.as_index(value.args[1])
        known = next((s for s, other in self._gathered.items() if other is value), None)
        symbol = (
            sizes.symbol(f"at{len(self._gathered)}", -math.inf, None, "value") if known is None else known
        )
        self._gathered[symbol] = value
        return symbol

    def as_bound(self, value: Value, most: Size, usual: Size) -> Sym:
        """A symbol for an integer that has no axes and lies in `0..most`, with which to bound a loop."""
        symbol = sizes.symbol(f"bound{len(self._gathered)}", 0, most, "value")
        self._gathered[symbol], self._usual[symbol] = self.convert(value, dtypes.int64), usual
        return symbol

    def named(self, expression: Size, most: Size) -> Size:
        """A bound for an expression in `0..most`, so that those made from it stay short."""
        if isinstance(expression, int) or expression.kind == "symbol":
            return expression
        return self.as_bound(self.index(expression), most, sizes.substitute(expression, self._usual))

    def op(self, name: str, *args: Value) -> Value:
        dtype = dtypes.bool if ELEMENTWISE[name].compares else args[-1].dtype
        if name == "where" and args[0].op == "const":
            return args[1] if args[0].param else args[2]
        if name in ("and", "or", "not") and dtype is dtypes.bool:
            for known, other in zip(args, args[::-1]):
                if known.op == "const" and name == "not":
                    return self.const(not known.param, dtype)
                if known.op == "const":
                    return other if known.param == (name == "and") else known
        return self._fold_index(name, args) or self._value(name, args, dtype)

    def exp2(self, x: Value) -> Value:
        return self._value("exp", (x,), x.dtype, "binary")

    def again(self, old: Value, args: Sequence[Value]) -> Value:
        """A load, conversion or elementwise operation, on other arguments."""
        if old.op in ELEMENTWISE and old.param is None:
            return self.op(old.op, *args)
        if old.op != "load":
            return self._value(old.op, args, old.dtype, old.param)
        args = [args[0], *filter(None, [self.all_of(*args[1:])])]
        return self._value("load", args, old.dtype, old.param, scope=old.scope & {*self._clock})

    def _fold_index(self, name: str, args: Sequence[Value]) -> Value | None:
        """Arithmetic on positions stays an expression, which beats int64 lanes and can be analysed."""
        if name not in ("add", "sub", "mul", "lt", "le", "eq"):
            return None
        a, b = map(self._symbolic, args)
        if isinstance(a, int) and isinstance(b, int) and ELEMENTWISE[name].compares:
            return self.const(ELEMENTWISE[name].meaning(a, b), dtypes.bool)
        if a is None or b is None or name == "eq" or args[0].dtype is not dtypes.int64:
            return None
        result = {"add": a + b, "sub": a - b, "lt": b - a - 1, "le": b - a}[name] if name != "mul" else a * b
        if not self._small(result) or len(sizes.terms(result)) > 6:
            return None
        return self.test(result) if name in ("lt", "le") else self.index(result)

    def convert(self, x: Value, dtype: DType) -> Value:
        """It starts from the narrow side of a conversion that has lost nothing."""
        widened = x.op == "convert" and (x.args[0].dtype, x.dtype) == (dtypes.int32, dtypes.int64)
        x = x.args[0] if dtype is not x.dtype and (widened or _widens_byte(x)) else x
        return x if x.dtype is dtype else self._value("convert", (x,), dtype)

    def _as_byte(self, x: Value) -> Value | None:
        """The 8-bit value that `x` is equal to, if it plainly is to one."""
        if x.dtype.is_byte or _widens_byte(x):
            return x if x.dtype.is_byte else x.args[0]
        padded = x.op == "where" and x.args[2].op == "const" and repr(x.args[2].param) in ("0", "0.0")
        inner = self._as_byte(x.args[1]) if padded else None
        return inner and self.op("where", x.args[0], inner, self.const(0, inner.dtype))

    def as_bytes(self, a: Value, b: Value) -> tuple[Value, Value] | None:
        """A product's operands in 8 bits, if both come from there and are both floats or both integers."""
        left, right = self._as_byte(a), self._as_byte(b)
        return (left, right) if left and right and left.dtype.kind == right.dtype.kind else None

    def bitcast(self, x: Value, dtype: DType) -> Value:
        undone = x.op == "bitcast" and x.args[0].dtype is dtype
        return x.args[0] if undone else self._value("bitcast", (x,), dtype)

    def load(self, buffer: Buffer, offset: Size, valid: Value | None = None) -> Value:
        if buffer.by_value:
            return self._value("scalar", (), buffer.dtype, buffer)
        if buffer.size == 0:  # its offset may name no axis, so a load could leave the loop that never runs
            return self.const(0, buffer.dtype)
        args = (self.index(offset),) if valid is None else (self.index(offset), valid)
        return self._value(
            "load", args, buffer.dtype, buffer, scope=self._clock if buffer in self._changing else ()
        )

    def changing(self, buffers: Container[Buffer], loops: Sequence[Axis]) -> None:
        """From here on, `buffers` are read afresh in each iteration of `loops`, whose body stores to them."""
        self._changing, self._clock = buffers, tuple(loops)

    def barrier(self) -> None:
        self.body.append(Barrier())
        stale = [
            key for key, value in self._values.items() if value.op == "load" and value.param in self._changing
        ]
        for key in stale:
            del self._values[key]

    def reduce(self, kind: str, x: Value, axes: Iterable[Axis]) -> Value:
        """Over the current tiles of `axes`."""
        tiled = _ordered(axes)
        if kind == "sum" and x.op == "const" and x.param == 1:
            counts = (sizes.minimum(a.tile, a.extent - a.start) if a.has_tail else a.tile for a in tiled)
            return self.convert(self.index(sizes.product(counts)), x.dtype)
        return self._value("reduce", (x,), x.dtype, (kind, tiled), drops=tiled) if tiled else x

    def prefix(self, kind: str, x: Value, axis: Axis) -> Value:
        return self._value("prefix", (x,), x.dtype, (kind, axis), adds=[axis]) if axis.tile > 1 else x

    def product(
        self,
        a: Value,
        b: Value,
        acc: Value,
        inner: Sequence[Axis],
        dots: int,
        in_range: bool = False,
        lone_row: Sequence[Axis] = (),
    ) -> Value:
        """acc + the sum of a * b over the tiles of `inner`; a dot, if it is one with tiles of `dots` up.

        A dot of integers would saturate, so it takes only an `acc` that is promised to stay `in_range`.
        If `a` is a vector, the axis of one element in `lone_row` makes a matrix of it.
        """
        rows, columns = ([axis for axis in x.axes if axis not in inner] for x in (a, b))
        rows = rows or list(lone_row)
        axes = [*rows, *_ordered(inner), *columns]
        fits = (
            len(rows) == len(columns) == 1 and len(set(axes)) == len(axes) == 3 and set(acc.axes) <= set(axes)
        )
        if fits and 0 < dots <= min(axis.tile for axis in axes):
            (m, k, n), (a, b) = (axes, (a, b)) if rows[0].order < columns[0].order else (axes[::-1], (b, a))
            narrow = self.as_bytes(a, b) if dots >= GPU_DOT and k.tile >= BYTE_DOT else None
            if narrow and not narrow[0].dtype.is_float:
                total = self._integer_dot(*narrow, acc if in_range else self.const(0, dtypes.int32), m, k, n)
                return total if in_range else self._added(acc, self.convert(total, acc.dtype))
            if acc.dtype.is_float and not (dots >= GPU_DOT and acc.dtype is dtypes.float64):
                return self.dot(*(narrow or (a, b)), acc, m, k, n)
        terms = self.op("mul", self.convert(a, acc.dtype), self.convert(b, acc.dtype))
        return self._added(acc, self.reduce("sum", terms, inner))

    def _added(self, acc: Value, total: Value) -> Value:
        return total if acc.op == "const" and acc.param == 0 else self.op("add", acc, total)

    def dot(self, a: Value, b: Value, acc: Value, m: Axis, k: Axis, n: Axis) -> Value:
        return self._value("dot", (a, b, acc), acc.dtype, (m, k, n), adds=(m, n), drops=[k])

    def _integer_dot(self, a: Value, b: Value, acc: Value, m: Axis, k: Axis, n: Axis) -> Value:
        """Triton has none for uint8. Such an operand is an int8 plus 128, which adds the other's sum."""
        operands = [a, b]
        for side, x in enumerate(operands):
            if x.dtype is dtypes.uint8:
                operands[side] = self.convert(self.op("xor", x, self.const(128, x.dtype)), dtypes.int8)
                others = self.reduce("sum", self.convert(operands[1 - side], acc.dtype), [k])
                acc = self._added(acc, self.op("mul", others, self.const(128, acc.dtype)))
        return self.dot(operands[0], operands[1], acc, m, k, n)

    def store(
        self,
        buffer: Buffer,
        offset: Size,
        value: Value,
        axes: Iterable[Axis],
        valid: Value | None = None,
        mode: str = "set",
    ) -> None:
        self.body.append(Store(buffer, self.index(offset), value, valid, _ordered(axes), mode, self.location))

    @contextmanager
    def _block(self, axis: Axis) -> Iterator[list[Statement]]:
        outer, self.body = self.body, []
        self._open.append(axis)
        yield self.body
        self._open.pop()
        self.body = outer

    def loop(
        self,
        axis: Axis,
        step: Callable[[list[Value]], Sequence[Value]],
        inits: Sequence[Value] = (),
        carried: Sequence[Iterable[Axis]] = (),
        span: tuple[Size, Size] | None = None,
        given: Mapping[Sym, Value] | None = None,
    ) -> list[Value]:
        """Runs `step`, which may store, for each tile of `axis`. Each carry varies over its `carried`."""
        lo, hi = span or (0, axis.extent)
        carries = [
            Value("carry", (), init.dtype, _ordered(axes), frozenset({axis, *axes}), None, self.location)
            for init, axes in zip(inits, [list(axes) for axes in carried], strict=True)
        ]
        with self._block(axis) as body:
            updates = tuple(step(carries))
        gathered = given or {s: value for s, value in self._gathered.items() if s in sizes.symbols(lo, hi)}
        loop = Loop(axis, lo, hi, tuple(carries), tuple(inits), updates, tuple(body), gathered)
        bounding = {self._axis_of[s] for s in sizes.symbols(lo, hi) if s in self._axis_of}
        bounding.update(*(value.scope for value in gathered.values()))
        if body:  # its results must not be moved out of the loops around it, for its stores would go along
            self.body.append(loop)
            bounding.update(self._open)
        scope = frozenset(bounding).union(*(value.scope for value in (*inits, *updates, *carries))) - {axis}
        return [
            Value("result", (), carry.dtype, carry.axes, scope, (loop, position), self.location)
            for position, carry in enumerate(carries)
        ]

    def finish(
        self,
        name: str,
        grid: Sequence[Axis],
        buffers: Sequence[Buffer],
        symbols: Sequence[Sym],
        options: Mapping[str, int],
        tf32: bool = False,
    ) -> Launch:
        """The launch of the statements so far, with those of `buffers` that they use."""
        items = list(tile.walk(self.body))
        values = [item for item in items if isinstance(item, Value)]
        used = {value.param for value in values if value.op in ("load", "scalar")}
        used |= {item.buffer for item in items if isinstance(item, Store)}
        spans = [*(buffer.size for buffer in used), *(axis.extent for axis in self.axes), *symbols]
        spans += [value.param[0] for value in values if value.op in ("index", "test") and not value.args]
        for loop in (item for item in items if isinstance(item, Loop)):
            spans += [loop.lo, loop.hi + loop.axis.tile]
        wide = any(self._magnitude(part) >= NARROW for span in spans for part in sizes.parts(span))
        kept = tuple(buffer for buffer in buffers if buffer in used)
        parts = tuple(grid), tuple(self.axes), kept, tuple(symbols), tuple(self.body)
        return Launch(name, *parts, wide, tf32, options, usual=self._usual)
