"""Prints a launch's values and statements as the body of a Triton kernel."""

from __future__ import annotations

import itertools
import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tdsl.codegen.builder import BYTE_DOT
from tdsl.codegen.triton import expressions as ex
from tdsl.codegen.triton.expressions import ATOM, PRODUCT, SUM, Axes, Expr
from tdsl.codegen.triton.names import Names, assigned_at, identifier
from tdsl.codegen.triton.neighbours import side_by_side
from tdsl.codegen.triton.scopes import Indexer, Scope
from tdsl.ir import DType, Location, ancestors, dtypes
from tdsl.ir.primitives import COMBINERS, identity_of
from tdsl.ir.tile import Axis, Barrier, Buffer, Launch, Loop, Statement, Store, Value, walk

_LONGEST_INLINED = 64
_IN_A_ROW = 128  # terms that a thread adds one by one, before the threads add theirs as a tree
_STEMS = {"sum": "total", "prod": "product", "max": "largest", "min": "smallest"}


class KernelNames:
    """The names of a kernel and its parameters, which all of its bodies share."""

    def __init__(self, launch: Launch, anonymous: bool, name: str) -> None:
        self.launch, self.anonymous, self.name = launch, anonymous, name
        self.names = names = Names(name)
        self.size_type = "tl.int64" if launch.wide else "tl.int32"
        buffers = dict.fromkeys(buffer for one in (*launch.bodies, launch) for buffer in one.buffers)
        symbols = dict.fromkeys(symbol for one in (*launch.bodies, launch) for symbol in one.symbols)
        self.stems = {b: f"arg{i}" if anonymous else b.name for i, b in enumerate(buffers)}
        self.buffers = {
            b: names.fresh(identifier(s) + ("" if b.by_value else "_ptr")) for b, s in self.stems.items()
        }
        self.symbols = {s: names.fresh(f"N{i}" if anonymous else s.name) for i, s in enumerate(symbols)}


class BodyPrinter:
    """Prints one body."""

    def __init__(self, launch: Launch, function: KernelNames) -> None:
        self.launch, self.anonymous, self.names = launch, function.anonymous, function.names
        self.stems, self.buffers = function.stems, function.buffers
        self.has_float8 = "float8" in function.launch.options
        self.indexer = Indexer(launch, self.names, function.symbols)
        self.neighbours = side_by_side(launch)
        #: The loads printed since the last barrier.
        self.unsettled: set[Value] = set()
        self.users: dict[Value, list[Value | Store | Loop]] = defaultdict(list)
        for item in walk(launch.body):
            if isinstance(item, Barrier):
                continue
            if isinstance(item, Loop):
                operands = (*item.gathered.values(), *item.inits, *item.updates)
            else:
                operands = item.args if isinstance(item, Value) else item.operands
            for operand in operands:
                self.users[operand].append(item)

    def printed(self, program: Expr | None = None) -> tuple[list[str], list[str]]:
        """The lines that give the tiles' sizes, and the others."""
        root = Scope()
        self.indexer.enter_grid(root, program)
        self.statements(self.launch.body, root)
        return self.indexer.constants("\n".join(root.lines)), root.lines

    def where(self, item: Value | Store) -> Location | None:
        return None if self.anonymous else item.location

    # Statements

    def statements(self, body: Sequence[Statement], scope: Scope) -> None:
        for _, run in itertools.groupby(body, type):
            statements = list(run)
            if stores := [statement for statement in statements if isinstance(statement, Store)]:
                self.need((operand for store in stores for operand in store.operands), scope)
                if self.may_overwrite_unread(stores):
                    scope.write("tl.debug_barrier()  # every thread reads before any overwrites")
            for statement in statements:
                if isinstance(statement, Store):
                    self.store(statement, scope)
                elif isinstance(statement, Loop):
                    self.loop(statement, scope)
                else:
                    scope.write("tl.debug_barrier()")
                    self.unsettled.clear()

    def may_overwrite_unread(self, stores: Sequence[Store]) -> bool:
        """Whether one thread could store where another has yet to load.

        Triton chooses anew for each load and store which threads take an element, and may give it to several.
        """
        loads = self.unsettled | {x for x in walk(stores) if isinstance(x, Value) and x.op == "load"}
        read = {load.param for load in loads}
        read |= {output for output, given in self.launch.aliases if given in read}
        return any(store.buffer in read for store in stores)

    def store(self, store: Store, scope: Scope) -> None:
        axes = ex.union(store.axes)
        pointer, mask = self.access(store.buffer, (store.offset, *store.operands[2:]), axes, scope)
        value = self.operand(store.value, scope)
        if len(f"{pointer}{value}{mask or ''}") > 84 and not value.text.isidentifier():
            value = scope.assign(self.names.fresh(self.stems[store.buffer]), value, self.where(store))
        arguments = f"{pointer}, {value.over(axes)}" + (f", mask={mask}" if mask else "")
        if not store.combines:
            line = f"tl.store({arguments})"
        elif store.mode == "add" or not (store.mode == "mul" or store.buffer.dtype.is_float):
            line = f'tl.atomic_{store.mode[:3]}({arguments}, sem="relaxed")'
        else:
            base = f"{self.buffers[store.buffer]}, " if store.mode == "mul" else ""
            line = f"atomic_{store.mode}({base}{arguments}{'' if mask else ', mask=tl.full((), 1, tl.int1)'})"
        scope.write(line, self.where(store))

    def access(
        self, buffer: Buffer, at: Sequence[Value], axes: Axes, scope: Scope
    ) -> tuple[Expr, Expr | None]:
        """The pointers over `axes` and any mask, for an offset and perhaps a test of where it is valid."""
        index, *valid = (self.get(value, scope) for value in at)
        text = self.buffers[buffer]
        if index.shift:
            text = f"{text} + {index.shift} + {index.over(axes).bound(PRODUCT)}"
        elif index.number != 0:
            text = f"{text} + {index.over(axes).bound(SUM)}"
        pointer = Expr(text, axes if index.axes else (), SUM)
        if index.axes != axes:
            pointer = Expr(f"tl.broadcast_to({pointer}, {self.indexer.shape(axes)})", axes)
        mask = self.indexer.mask(tuple(a for a in axes if a not in index.clamped), scope, *valid)
        return pointer, mask and mask.over(axes)

    def loop(self, loop: Loop, scope: Scope) -> None:
        self.need((*loop.gathered.values(), *loop.inits), scope)
        size_type = dtypes.int64 if self.launch.wide else dtypes.int32
        gathered = {s: ex.cast(self.get(value, scope), size_type) for s, value in loop.gathered.items()}
        header, inner = self.indexer.enter_loop(loop, scope, gathered)
        deferred = [self.deferred_reduction(loop, *pair) for pair in zip(loop.carries, loop.updates)]
        starts = []
        for carry, init, update, reduce in zip(loop.carries, loop.inits, loop.updates, deferred):
            axes, start = carry.axes, self.operand(init, scope)
            if reduce is not None:
                axes = ex.union(reduce.axes, reduce.param[1])
                start = ex.constant(identity_of(reduce.param[0], carry.dtype), carry.dtype)
            name = self.names.fresh(self.carry_stem(update))
            starts.append(f"{name} = {self.filled(start, carry.dtype, axes)}")
            inner.known[carry] = Expr(name, axes)
        self.statements(loop.body, inner)
        self.need((u if r is None else r.args[0] for u, r in zip(loop.updates, deferred)), inner)
        self.advance(loop, deferred, inner)
        where = next((self.where(update) for update in loop.updates), None)
        for line in [
            *starts,
            header,
            *(inner.lines if loop.is_single else indented(inner.lines or ["pass"])),
        ]:
            scope.write(line, where)
        scope.commented = None
        for position, (carry, init, reduce) in enumerate(zip(loop.carries, loop.inits, deferred)):
            result = inner.known[carry]
            if reduce is not None:
                kind = reduce.param[0]
                result = self.reduced(reduce, result)
                if self.get(init, scope).number != identity_of(kind, carry.dtype):
                    result = ex.elementwise(COMBINERS[kind], carry.dtype, self.operand(init, scope), result)
                result = self.filled(result, carry.dtype, carry.axes)
                result = scope.assign(self.names.fresh(_STEMS[kind]), result)
            scope.known[loop, position] = result

    def carry_stem(self, update: Value) -> str:
        kind = next((kind for kind, op in COMBINERS.items() if op == update.op), None)
        return "acc" if update.op == "dot" else "state" if kind is None else f"{kind}_so_far"

    def deferred_reduction(self, loop: Loop, carry: Value, update: Value) -> Value | None:
        """The `reduce` in `carry = combine(carry, reduce(x))`, if it can wait until after the loop."""
        if len(update.args) != 2 or self.users[carry] != [update] or self.users[update] != [loop]:
            return None
        other = update.args[update.args[0] is carry]
        fits = other.op == "reduce" and COMBINERS[other.param[0]] == update.op and len(self.users[other]) == 1
        return other if fits and ex.union(other.param[1]) else None

    def advance(self, loop: Loop, deferred: Sequence[Value | None], scope: Scope) -> None:
        """Gives every carry its next value, as if all at once."""
        steps = []
        for carry, update, reduce in zip(loop.carries, loop.updates, deferred):
            old = scope.known[carry]
            if reduce is None:
                new = self.operand(update, scope)
                if any(x.op == "reduce" and x.args[0].op in ("load", "where") for x in update.args):
                    # Triton would move the reduction out of the loop, though something else reads the carry.
                    always = ex.infix(scope.known[loop.axis.start], ">=", Expr("0"), ex.COMPARISON)
                    new = ex.call("tl.where", always, new, old)
            else:
                new = ex.elementwise(update.op, carry.dtype, old, self.reducible(reduce, scope))
            steps.append((old.text, self.filled(new, carry.dtype, old.axes), self.where(update)))
        postponed = []
        last_read = {word: i for i, (_, new, _) in enumerate(steps) for word in re.findall(r"\w+", new.text)}
        for position, (name, new, where) in enumerate(steps):
            if last_read.get(name, 0) > position:
                postponed.append((name, scope.assign(self.names.fresh(f"next_{name}"), new, where)))
            else:
                scope.assign(name, new, where)
        for name, new in postponed:
            scope.assign(name, new)

    # Values

    def get(self, value: Value, scope: Scope) -> Expr:
        return scope.home(value.scope).known[value]

    def operand(self, value: Value, scope: Scope) -> Expr:
        """The value in its own dtype, even if it is an index."""
        x = self.get(value, scope)
        if x.narrow and x.number is not None:
            return ex.constant(x.number, dtypes.int64)
        return ex.cast(x, dtypes.int64) if x.narrow else x

    def filled(self, x: Expr, dtype: DType, axes: Axes) -> Expr:
        """`x` broadcast to all of `axes`."""
        if x.axes == axes:
            return x
        shape = self.indexer.shape(axes)
        if x.number is not None:
            return Expr(ex.constant(x.number, dtype, shape).text, axes)
        return Expr(f"tl.broadcast_to({x.over(axes)}, {shape})", axes)

    def need(self, values: Iterable[Value], scope: Scope) -> None:
        """Prints those of `values` and of what they need that are not yet in scope."""
        missing = ancestors(values, stop=lambda value: value in scope.home(value.scope).known)
        for value in sorted(missing, key=lambda value: value.op != "result"):
            home = scope.home(value.scope)
            if value in home.known:  # a loop printed meanwhile has needed it
                continue
            if value in self.neighbours:
                self.load_together(self.neighbours[value], home)
                continue
            x = self.expression(value, home)
            if not self.inlined(value, x):
                x = self.assigned(value, x, home)
            home.known[value] = x

    def assigned(self, value: Value, x: Expr, scope: Scope) -> Expr:
        """Whole axes that are alike share a name, so a tile that is read along each is loaded once."""
        steady = value.op == "index" or (value.op == "load" and value.param not in self.launch.written)
        if not (steady and x.text in scope.known):
            scope.known[x.text] = scope.assign(self.names.fresh(self.stem(value)), x, self.where(value))
        return replace(x, text=scope.known[x.text].text, binding=ATOM)

    def load_together(self, loads: Sequence[Value], scope: Scope) -> None:
        """One wide load, with a last dimension for the neighbours, which is halved until they are apart."""
        first, where = loads[0], self.where(loads[0])
        self.need(first.args, scope)
        self.unsettled.update(loads)
        pointer, mask = self.access(first.param, first.args, first.axes, scope)
        widen = f"[{':, ' * len(first.axes)}None]"
        pointers = f"{pointer.bound(ATOM)}{widen} + tl.arange(0, {len(loads)})"
        text = _load(first.dtype, pointers, Expr(mask.bound(ATOM) + widen) if mask and mask.axes else mask)
        shape = [*(self.indexer.blocks[axis] for axis in first.axes), *"2" * (len(loads).bit_length() - 1)]
        text = f"tl.reshape({text}, ({', '.join(shape)}))" if len(loads) > 2 else text
        parts = [(scope.assign(self.names.fresh(self.stem(first)), Expr(text), where).text, loads)]
        for name, held in parts:
            if len(held) == 1:
                scope.known[held[0]] = Expr(name, first.axes, zero_tails=frozenset(first.axes))
                continue
            even, odd = (self.names.fresh(self.stem(first)) for _ in range(2))
            scope.write(f"{even}, {odd} = tl.split({name})", where)
            parts += [(even, held[::2]), (odd, held[1::2])]

    def inlined(self, value: Value, x: Expr) -> bool:
        users = self.users[value]
        if value.op in ("const", "result") or x.number is not None or x.text.isidentifier():
            return True
        if value.op == "index" and len(x.text) < 40:
            return True
        if value.op == "load" or len(users) > 1:
            return False
        (user,) = users
        if isinstance(user, Loop):
            return user.axis in value.scope and value not in user.gathered.values()
        if value.op == "dot" or len(x.text) > _LONGEST_INLINED or value.axes not in ((), user.axes):
            return False
        if isinstance(user, Value) and not (user.scope - value.scope).isdisjoint(self.indexer.looped):
            return False
        return value.op in ("index", "test", "convert") or self.where(value) == self.where(user)

    def stem(self, value: Value) -> str:
        if value.op == "load":
            return self.stems[value.param]
        if value.op == "convert" and value.args[0].op in ("load", "scalar"):
            return f"{self.stems[value.args[0].param]}_{value.dtype.name[0]}{8 * value.dtype.itemsize}"
        if value.op in ("index", "test"):
            return "offsets" if value.op == "index" else "inside"
        others = (user for user in self.users[value] if isinstance(user, Value))
        name = assigned_at(self.where(value))
        if name and all(user.location != value.location for user in others):
            return name
        return _STEMS[value.param[0]] if value.op == "reduce" else "v"

    def expression(self, value: Value, scope: Scope) -> Expr:
        op, args = value.op, value.args
        match op:
            case "const":
                return ex.constant(value.param, value.dtype)
            case "scalar":
                return Expr(self.buffers[value.param])
            case "index" | "test":
                size, symbols = value.param
                gathered = {symbol: self.get(arg, scope) for symbol, arg in zip(symbols, args)}
                size, users = self.indexer.by_tiles(size), self.users[value]
                loads = [x for x in users if isinstance(x, Value) and x.op == "load"]
                if op == "index" and loads == users:
                    plain = not args and all(len(x.args) == 1 and x not in self.neighbours for x in loads)
                    x = self.indexer.offset(size, scope, gathered, clamps=plain)
                else:
                    x = (self.indexer.size if op == "index" else self.indexer.test)(size, scope, gathered)
                filled = self.filled(x, value.dtype, value.axes)
                return replace(
                    x,
                    text=filled.text,
                    axes=filled.axes,
                    binding=filled.binding,
                    narrow=op == "index",
                    zero_tails=frozenset(),
                )
            case "load":
                self.unsettled.add(value)
                pointer, mask = self.access(value.param, args, value.axes, scope)
                text = _load(value.dtype, pointer.text, mask)
                return Expr(
                    text, value.axes, zero_tails=frozenset(value.axes) - self.get(args[0], scope).clamped
                )
            case "convert":
                return ex.convert(self.get(args[0], scope), args[0].dtype, value.dtype, self.has_float8)
            case "bitcast":
                return ex.cast(self.operand(args[0], scope), value.dtype, ", bitcast=True")
            case "reduce":
                return self.reduced(value, self.reducible(value, scope))
            case "prefix":
                kind, axis = value.param
                if axis.tile == 1:
                    return self.operand(args[0], scope)
                x = self.filled(self.operand(args[0], scope), value.dtype, ex.union(args[0].axes, (axis,)))
                if kind == "sum" and self.would_drift(value.dtype, x, (axis,)):
                    x = ex.prefix(kind, dtypes.float64, ex.cast(x, dtypes.float64), axis)
                    return ex.cast(x, value.dtype)
                return ex.prefix(kind, value.dtype, x, axis)  # the tail comes last, and so affects nothing
            case "exp" if value.param == "binary":
                return ex.call("tl.exp2", self.operand(args[0], scope))
            case "dot":
                return self.dot(value, scope)
            case "result":
                known = ChainMap(*(outer.known for outer in scope.outwards()))
                if value.param not in known:
                    self.loop(value.param[0], scope)
                return known[value.param]
        return ex.elementwise(op, args[-1].dtype, *(self.operand(arg, scope) for arg in args))

    def masked(self, value: Value, axes: Axes, fill: float, scope: Scope) -> Expr:
        """`value` over its own axes and `axes`, with `fill` in the tails of the latter."""
        x = self.operand(value, scope)
        mask = self.indexer.mask(tuple(a for a in axes if fill != 0 or a not in x.zero_tails), scope)
        if mask is not None:
            half = value.dtype.is_narrow and not value.dtype.is_float8
            other = Expr("0.0") if half else ex.constant(fill, value.dtype)
            x = ex.elementwise("where", value.dtype, mask, x, other)
        return self.filled(x, value.dtype, ex.union(x.axes, axes))

    def reducible(self, reduce: Value, scope: Scope) -> Expr:
        kind, axes = reduce.param
        return self.masked(reduce.args[0], ex.union(axes), identity_of(kind, reduce.dtype), scope)

    def reduced(self, reduce: Value, x: Expr) -> Expr:
        kind, axes = reduce.param
        wide = kind == "sum" and self.would_drift(reduce.dtype, x, axes)
        x = ex.cast(x, dtypes.float64) if wide else x
        for axis in reversed(ex.union(axes)):
            x = ex.reduction(kind, reduce.dtype, x, axis)
        return ex.cast(x, reduce.dtype) if wide else x

    def would_drift(self, dtype: DType, x: Expr, axes: Axes) -> bool:
        """Whether a thread may hold so many terms of one sum that it must not add them up in float32."""
        held = math.prod(axis.tile for axis in x.axes) // (32 * self.launch.options.get("warps", 4))
        return dtype is dtypes.float32 and min(held, math.prod(axis.tile for axis in axes)) > _IN_A_ROW

    def dot(self, value: Value, scope: Scope) -> Expr:
        (a, b, acc), (m, k, n) = value.args, value.param
        if m.order > n.order:
            a, b, m, n = b, a, n, m

        def matrix(operand: Value, rows: Axis, columns: Axis) -> str:
            x = self.filled(self.masked(operand, (k,), 0, scope), operand.dtype, ex.union((rows, columns)))
            if (dtype := operand.dtype).is_float8:  # float16 holds them too
                x = ex.as_float8(x, dtype) if self.has_float8 else ex.convert(x, dtype, dtypes.float16)
            return x.text if x.axes == (rows, columns) else f"tl.trans({x})"

        arguments = [matrix(a, m, k), matrix(b, k, n)]
        if (start := self.operand(acc, scope)).number != 0:
            arguments.append(self.filled(start, value.dtype, (m, n)).text)
        if not a.dtype.on_tensor_cores:
            tf32 = self.launch.tf32 and a.dtype is dtypes.float32
            arguments.append(f'input_precision="{"tf32" if tf32 else "ieee"}"')
        if value.dtype is not dtypes.float32:
            arguments.append(f"out_dtype={ex.type_name(value.dtype)}")
        if a.dtype.is_float8 and self.has_float8:  # or cuda:90 would keep the whole sum in 14 bits
            arguments.append(f"max_num_imprecise_acc={BYTE_DOT}")
        return Expr(f"tl.dot({', '.join(arguments)})", (m, n))


def _load(dtype: DType, pointers: str, mask: Expr | None) -> str:
    masking = f", mask={mask}, other={0.0 if dtype.is_float and not dtype.is_float8 else 0}" if mask else ""
    return f"tl.load({pointers}{masking})"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]
