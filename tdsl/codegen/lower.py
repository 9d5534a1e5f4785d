"""Gives a kernel's nodes their tile values. Views vanish here, into the offsets of loads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce

from tdsl.codegen import weights
from tdsl.codegen.builder import Builder
from tdsl.ir import Node, Shape, Size, ancestors, dtypes, prims, shaping, sizes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.formulas import constant_of
from tdsl.ir.kernel import Fused, Kernel
from tdsl.ir.rules import Rules
from tdsl.ir.shaping import replaced, squeezed, unsqueezed
from tdsl.ir.tile import Axis, Buffer, Value

_WIDEST_CAP = 128
#: A rule takes a `Lowering`, a node, an index into it and where that is valid, and gives the element.
lowering_rule: Rules[Callable[..., Value] | None] = Rules("lowering", lambda x: not (x.marker or x.library))
# The schedules and the planner see to these.
lowering_rule("input", "scatter", "concat", "require", "scan", "pick")(None)
lowering_rule("cumulate", "attend", "attend_statistic", "grouped_rows", "grouped_sums")(None)


def kernel_buffers(kernel: Kernel) -> dict[Node, Buffer]:
    """The inputs' buffers, then the outputs'. A `require` has a flag, which it sets when it fails."""
    buffers = {}
    for node in kernel.inputs:
        name = node["name"] if node.op == "input" else node.location.via or "value"
        buffers[node] = Buffer(name, node.dtype, node.size, node.by_value)
    for node in kernel.outputs:
        failed = node.op == "require"
        buffers[node] = Buffer("failed", dtypes.int32, 1) if failed else Buffer("out", node.dtype, node.size)
    return buffers


def _varies(position: Size) -> bool:
    return any(symbol.role in ("index", "value") for symbol in sizes.symbols(position))


def _conjuncts(valid: Value | None) -> list[Value]:
    if valid is None:
        return []
    return [*_conjuncts(valid.args[0]), *_conjuncts(valid.args[1])] if valid.op == "and" else [valid]


class Lowering:
    """`positions` gives, for each axis of the kernel's domain, the index along it.

    The schedule puts the values of reductions and contractions into `known` before they are needed.
    """

    def __init__(
        self, kernel: Fused, builder: Builder, buffers: Mapping[Node, Buffer], positions: Sequence[Size]
    ) -> None:
        self.kernel = kernel
        self.builder = builder
        self.buffers = buffers
        self.positions = positions
        self.known: dict[Node, Value] = {}
        #: For the factors of a grouped contraction: the group, and the first of its rows.
        self.group: Size = 0
        self.first_row: Size = 0
        #: Each element of an input that is read, and of an output that is written.
        self.accesses: list[tuple[Node, Shape]] = []
        #: Those of the contractions that come from memory.
        self.operands: list[Value] = []
        #: For transient contractions: the tile of an axis that they sum over, and the least tile of a dot.
        self.depth: Callable[[Size], int] = lambda extent: 2
        self.dots = 0
        self.lone_row: Sequence[Axis] = ()
        self.on_gpu = False
        self._inputs = set(kernel.inputs)
        self._values: dict[tuple[Node, Shape, Value | None], Value] = {}
        #: Positions that have only one possible value, each with the size of its axis.
        self._pinned = {pair for pair in zip(positions, kernel.extents) if not _varies(pair[0])}

    def _unflattened(self, offset: Size, shape: Shape) -> Shape:
        index = shaping.unflatten(offset, shape)
        if _varies(offset):
            self._pinned.update(pair for pair in zip(index, shape) if not _varies(pair[0]))
        return index

    def _existing(self, node: Node, index: Shape, valid: Value | None) -> Value | None:
        """`valid`, and no pinned axis is empty: a load that names no loop is made even if that never runs."""
        pinned = [pair for pair in zip(index, node.shape) if pair in self._pinned]
        tests = [test for pair in pinned for test in _conjuncts(self.builder.inside(*pair))]
        return self.builder.all_of(*_conjuncts(valid), *tests) if tests else valid

    def offset(self, layout: Iterable[int]) -> Size:
        pairs = [(self.positions[axis], self.kernel.extents[axis]) for axis in layout]
        return shaping.flatten(tuple(index for index, _ in pairs), tuple(extent for _, extent in pairs))

    def index(self, layout: Iterable[int], shape: Shape) -> Shape:
        """The index into `shape` of the element at the current point of the `layout` axes."""
        pending = list(layout)
        index = []
        for size in shape:
            spans = (
                sizes.product(self.kernel.extents[a] for a in pending[:n]) for n in range(len(pending) + 1)
            )
            count = next((n for n, span in enumerate(spans) if span == size), None)
            if count is None:  # the axes cannot be cut to fit this shape
                return self._unflattened(self.offset(layout), shape)
            index.append(self.offset(pending[:count]))
            del pending[:count]
        return tuple(index)

    def operand_index(self, node: Node) -> Shape:
        """Where a reduction or cumulation reads its argument, at the current point of the domain."""
        (x,) = node.args
        if node.op == "cumulate":
            return self.index(self.kernel.layouts[node], x.shape)
        kept = iter(self.index(self.kernel.layouts[node], node.shape))
        reduced = iter(self.index(self.kernel.reduced[node], tuple(x.shape[axis] for axis in node["axes"])))
        return tuple(next(reduced if axis in node["axes"] else kept) for axis in range(x.ndim))

    def factors(self, node: Node, index: Shape | None = None, k: Shape | None = None) -> list[Value]:
        """A contraction's operands, by default at the current point: its k axes follow the domain's."""
        index = self.index(self.kernel.layouts[node], node.shape) if index is None else index
        k = tuple(self.positions[len(self.kernel.extents) :]) if k is None else k
        rows = node.args[0].ndim - len(k)
        left, right = (*index[:rows], *k), (*index[: node["batch"]], *k, *index[rows:])
        found = [self.value(arg, right if n == 1 else left) for n, arg in enumerate(node.args)]
        self.operands += (x for x, arg in zip(found[:2], node.args) if not self._holds_scores(arg))
        return found

    def grouped_factors(self, node: Node, valid: Value | None = None) -> list[Value]:
        """Those of `group` at the current point. The rows that a sum runs over count from `first_row`."""
        *_, m, n = self.index(self.kernel.layouts[node], node.shape)
        k = self.first_row + self.positions[-1]
        right = (self.group, k, n) if node.op == "grouped_rows" else (k, n)
        return [self.value(node.args[0], (m, k), valid), self.value(node.args[1], right, valid)]

    def product(self, a: Value, b: Value, acc: Value, inner: Sequence[Axis]) -> Value:
        return self.builder.product(a, b, acc, inner, self.dots, lone_row=self.lone_row)

    @lowering_rule("contract")
    def _contracted(self, node: Node, index: Shape, valid: Value | None) -> Value:
        return self._added_to(self.builder.const(0, node.dtype), node, index)

    def _added_to(self, start: Value, node: Node, index: Shape) -> Value:
        """A transient contraction or an addend, which has its own axis to sum over."""
        build, shape = self.builder, node.args[0].shape[node.args[0].ndim - node["inner"] :]
        extent = sizes.product(shape)
        axis = build.axis("d", extent, self.depth(extent))
        a, b = self.factors(node, index, self._unflattened(axis.index, shape))
        if build.covers(axis):
            return self.product(a, b, start, [axis])
        carried = [other for other in (*a.scope, *b.scope, *start.axes, *self.lone_row) if other is not axis]
        return build.loop(axis, lambda acc: [self.product(a, b, acc[0], [axis])], [start], [carried])[0]

    def member(self, node: Node) -> Value:
        """The value of a node that has a layout."""
        if node not in self.known:
            # In order, so that recursion goes no deeper than one anchor's expression.
            for needed in self.kernel.members_behind(node, self.known):
                if needed in self.kernel.addends and needed is not node:
                    continue
                index = self.index(self.kernel.layouts[needed], needed.shape)
                self.known[needed] = self.compute(needed, index, self._existing(needed, index, None))
        return self.known[node]

    def value(self, node: Node, index: Shape, valid: Value | None = None) -> Value:
        """The element of `node` at `index`. Where not `valid` it is arbitrary, and nothing is loaded."""
        if node in self.kernel.layouts or node in self.known:
            return self.member(node)
        if node.size == 0:
            return self.builder.const(0, node.dtype)
        valid = self._existing(node, index, valid)
        key = (node, index, valid)
        if key not in self._values:
            if node in self._inputs:
                self.accesses.append((node, index))
                self._values[key] = self.builder.load(
                    self.buffers[node], shaping.flatten(index, node.shape), valid
                )
            else:
                self._values[key] = self.compute(node, index, valid)
        return self._values[key]

    def compute(self, node: Node, index: Shape, valid: Value | None) -> Value:
        outer, self.builder.location = self.builder.location, node.location
        rule = lowering_rule[node.primitive]
        assert rule is not None
        value = rule(self, node, index, valid)
        self.builder.location = outer
        return value

    @lowering_rule("const", "iota", "size")
    def _source(self, node: Node, index: Shape, valid: Value | None) -> Value:
        if node.op == "const":
            return self.builder.const(node["value"], node.dtype)
        return self.builder.index(index[0] if index else node["size"])

    @lowering_rule("pad", "gather")
    def _filled(self, node: Node, index: Shape, valid: Value | None) -> Value:
        source, inside = self._padded(node, index) if node.op == "pad" else self._indexed(node, index, valid)
        value = self.value(node.args[0], source, self.builder.all_of(valid, inside))
        fill = self.builder.const(node.params.get("value", 0), node.dtype)
        is_filled = value.op == "load" and repr(fill.param) in ("0", "0.0", "False")
        if inside is None or is_filled:
            return value
        padded = node.op == "pad" and value.op == "where" and value.args[2] is fill
        if padded and all(part.op == "test" for part in _conjuncts(value.args[0])):
            # Padding along two axes then has one mask, which is that of its loads.
            inside, value = self.builder.op("and", inside, value.args[0]), value.args[1]
        return self.builder.op("where", inside, value, fill)

    @lowering_rule("convert", "bitcast", *ELEMENTWISE)
    def _pointwise(self, node: Node, index: Shape, valid: Value | None) -> Value:
        build = self.builder
        if node.op == "add" and node.args[1] in self.kernel.addends:  # which goes on in the same registers
            return self._added_to(self.value(node.args[0], index, valid), node.args[1], index)
        test = self.value(node.args[0], index, valid)
        if node.op == "where" and test.op == "test" and not test.scope:
            # The sizes alone decide, and where they say no, what it would read may never have been stored.
            chosen = self.value(node.args[1], index, build.all_of(valid, test))
            return build.op("where", test, chosen, self.value(node.args[2], index, valid))
        args = [self.value(arg, index, valid) for arg in node.args]
        if node.op in ("convert", "bitcast"):
            return (build.convert if node.op == "convert" else build.bitcast)(args[0], node.dtype)
        if node.op == "exp" and self.quick_weights and self._holds_scores(node):
            return weights.weight(build, args[0], self.narrow_scores)
        if node.op == "tanh" and self.narrow_scores and self._holds_scores(node) and self._is_cap(node):
            return weights.capped(build, args[0])
        if node.op == "mul" and self.narrow_scores and self._holds_scores(node):
            return weights.scaled_once(build, build.op("mul", *args))
        return build.op(node.op, *args)

    @property
    def quick_weights(self) -> bool:
        """Whether attention's weights are computed as `weights.py` has it."""
        product = self.kernel.contraction
        return (
            self.on_gpu and self.kernel.family == "attend" and bool(product and product.dtype.itemsize == 4)
        )

    @property
    def narrow_scores(self) -> bool:
        products = (node for node in self.kernel.nodes if node.primitive.contraction)
        return self.quick_weights and all(node.args[1].dtype.is_narrow for node in products)

    def _is_cap(self, node: Node) -> bool:
        """Whether it is only added to numbers or multiplied by modest ones, so that a tiny error stays so."""
        users = self.kernel.graph.users[node]
        others = [constant_of(x) for user in users for x in user.args if x is not node]
        plain = all(user.op in ("add", "sub", "mul", "fma") for user in users)
        return plain and all(x is not None and abs(x) <= _WIDEST_CAP for x in others)

    def _holds_scores(self, node: Node) -> bool:
        """Whether this kernel computes `node` from attention's scores, as its gradient does the weights."""
        stored = {*self._inputs, *self.kernel.layouts}
        behind = ancestors([node], stop=stored.__contains__) if self.kernel.family == "attend" else []
        return any(map(prims.is_transient, behind))

    @lowering_rule("permute", "broadcast", "slice", "reshape", "barrier")
    def _viewed(self, node: Node, index: Shape, valid: Value | None) -> Value:
        (x,) = node.args
        if node.op == "permute":
            index = tuple(index[node["order"].index(axis)] for axis in range(x.ndim))
        elif node.op == "broadcast":
            index = unsqueezed(x.shape, squeezed(x.shape, index), 0)
        elif node.op == "slice":
            position = node["start"] + index[node["axis"]] * node["step"] + index[-1] * node["skew"]
            index = replaced(index, node["axis"], position)
        else:
            index = reshaped(index, node.shape, x.shape, self._unflattened)
        return self.value(x, index, valid)

    def _padded(self, node: Node, index: Shape) -> tuple[Shape, Value | None]:
        axis, step = node["axis"], node["step"]
        distance = index[axis] - node["start"] - index[-1] * node["skew"]
        if isinstance(step, int) and step < 0:
            distance, step = -distance, -step
        lands = self.builder.inside(distance, node.args[0].shape[axis] * step)
        return replaced(index, axis, distance // step), self.builder.all_of(
            lands, self.builder.test(-(distance % step))
        )

    def _indexed(self, node: Node, index: Shape, valid: Value | None) -> tuple[Shape, Value | None]:
        """For a gather or scatter: the place that `index` names, and whether it exists."""
        x, indices = node.args[0], node.args[-len(node["axes"]) :]
        leading, rest = index[: indices[0].ndim], iter(index[indices[0].ndim :])
        chosen = {
            a: self.builder.as_index(self.value(i, leading, valid)) for a, i in zip(node["axes"], indices)
        }
        inside = self.builder.all_of(*(self.builder.inside(chosen[axis], x.shape[axis]) for axis in chosen))
        return tuple(chosen[axis] if axis in chosen else next(rest) for axis in range(x.ndim)), inside

    @lowering_rule("reduce")
    def _short_reduction(self, node: Node, index: Shape, valid: Value | None) -> Value:
        """It is written out for the most terms that there can be; with no bound, eight at a time."""
        (x,), build, kind = node.args, self.builder, node["kind"]
        shape = tuple(x.shape[axis] for axis in node["axes"])
        empty = prims.identity_of(kind, node.dtype)

        def term_at(place: Shape) -> Value:
            kept, reduced = iter(index), iter(place)
            there = build.all_of(*(build.inside(*pair) for pair in zip(place, shape)))
            at = tuple(next(reduced if axis in node["axes"] else kept) for axis in range(x.ndim))
            term = self.value(x, at, build.all_of(valid, there))
            return build.op("where", there, term, build.const(empty, node.dtype)) if there else term

        # Few lengths are written out, so that many sizes share a binary.
        most = [
            n if isinstance(n, int) else min((m for m in (4, 16, 32) if build.most(n) <= m), default=0)
            for n in shape
        ]
        if 0 < math.prod(most) <= 128:
            return self._total(kind, [term_at(place) for place in itertools.product(*map(range, most))])
        axis = build.axis("terms", sizes.ceildiv(sizes.product(shape), 8), 1)
        part = self._total(kind, [term_at(self._unflattened(8 * axis.index + n, shape)) for n in range(8)])
        part = build.convert(part, dtypes.float64 if node.dtype.is_float else node.dtype)  # or it would drift
        start, scope = [build.const(empty, part.dtype)], [part.scope - {axis}]
        (total,) = build.loop(axis, lambda old: [self.combine(kind, old[0], part)], start, scope)
        return build.convert(total, node.dtype)

    def _total(self, kind: str, terms: Sequence[Value]) -> Value:
        """In stretches, so that few additions wait for one another, and few sums are held at once."""

        def taken_in(total: Value, term: Value) -> Value:
            fuses = kind == "sum" and term.op == "mul" and term.dtype.is_float
            return self.builder.op("fma", *term.args, total) if fuses else self.combine(kind, total, term)

        length = -(-len(terms) // (1 + len(terms) // 8))
        stretches = (
            reduce(taken_in, terms[first : first + length]) for first in range(0, len(terms), length)
        )
        return reduce(partial(self.combine, kind), stretches)

    def combine(self, kind: str, total: Value, term: Value) -> Value:
        return self.builder.op(prims.COMBINERS[kind], total, term)

    def store(self, node: Node, axes: Iterable[Axis], valid: Value | None = None) -> None:
        """Stores an output, for each position of `axes`."""
        build, buffer, layout = self.builder, self.buffers[node], self.kernel.layouts[node]
        build.location = node.location
        if node.op == "require":
            failed = build.op("not", self.value(node.args[0], self.index(layout, node.shape)))
            build.store(buffer, 0, build.const(1, buffer.dtype), axes, failed, "race")
        elif node.op == "concat":
            index = self.index(layout, node.args[0].shape)
            place = replaced(index, node["axis"], node["start"] + index[node["axis"]])
            value = self.value(node.args[0], index)
            self.accesses.append((node, place))
            build.store(buffer, shaping.flatten(place, node.shape), value, axes, valid)
        elif node.op == "scatter":
            index = self.index(layout, node.args[1].shape)
            value = self.value(node.args[1], index)
            place, inside = self._indexed(node, index, None)
            self.accesses.append((node, place))
            offset, valid = shaping.flatten(place, node.shape), build.all_of(valid, inside)
            updater = prims.UPDATERS.get(node["mode"])
            if updater and node["unique"]:
                value = build.op(updater, build.load(buffer, offset, valid), value)
            build.store(buffer, offset, value, axes, valid, "set" if node["unique"] else updater or "race")
        else:
            self.accesses.append((node, self.index(layout, node.shape)))
            build.store(buffer, self.offset(layout), self.member(node), axes, valid)


def reshaped(index: Shape, shape: Shape, target: Shape, unflatten: Callable[[Size, Shape], Shape]) -> Shape:
    """The index into `target` of the same element. Axes that both shapes share at either end pass through."""
    pairs, wanted = squeezed(shape, zip(index, shape)), squeezed(target)
    head: list[Size] = []
    tail: list[Size] = []
    while pairs and wanted and pairs[0][1] == wanted[0]:
        head.append(pairs.pop(0)[0])
        del wanted[0]
    while pairs and wanted and pairs[-1][1] == wanted[-1]:
        tail.insert(0, pairs.pop()[0])
        del wanted[-1]
    offset = shaping.flatten(tuple(i for i, _ in pairs), tuple(size for _, size in pairs))
    return unsqueezed(target, [*head, *unflatten(offset, tuple(wanted)), *tail], 0)
