"""Reductions as states that can be merged: across a tile, across a loop, and across programs.

Two common pairs of dependent reductions have a state of their own, so that they need only one sweep
over a row that does not fit on chip: sum(exp(x - c)) and sum((x - c)²), where c is the same along the row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from tdsl.codegen import weights as quick
from tdsl.codegen.builder import GPU_DOT
from tdsl.codegen.geometry import Geometry
from tdsl.codegen.lower import Lowering
from tdsl.codegen.words import sum_by_words
from tdsl.ir import Node, dtypes, prims, sizes
from tdsl.ir.tile import Axis, Value

Partial = Sequence[Value]
#: Reduces, in the given way, some term of each of the states that are being merged.
Total = Callable[[str, Callable[[Partial], Value]], Value]


class Fold:
    """A plain reduction over the `inner` axes."""

    def __init__(self, node: Node, lowering: Lowering, inner: Sequence[Axis]) -> None:
        self.node = node
        self.lowering = lowering
        self.inner = inner
        self.build = lowering.builder

    @staticmethod
    def reads(node: Node) -> Sequence[Node]:
        """What must be known before the sweep."""
        return node.args

    def number(self, value: float) -> Value:
        return self.build.const(value, self.node.dtype)

    def at_point(self, node: Node) -> Value:
        return self.lowering.value(node, self.lowering.operand_index(self.node))

    def empty(self) -> Partial:
        return [self.number(prims.identity_of(self.node.params.get("kind", "sum"), self.node.dtype))]

    def element(self) -> Partial:
        return [self.at_point(self.node.args[0])]

    def carried(self, outer: Sequence[Axis]) -> list[Sequence[Axis]]:
        """The axes along which each part of the state varies."""
        return [outer] * len(self.empty())

    def skip_when(self) -> tuple[Value, float] | None:
        """A value, and a number such that a tile full of it changes nothing."""
        return None

    def advance(self, state: Partial | None) -> Partial:
        """`state`, with the current tile taken in."""
        element = self.element()
        new = self.merge(lambda kind, term: self.build.reduce(kind, term(element), self.inner))
        return new if state is None else self.joined(state, new)

    def joined(self, first: Partial, second: Partial) -> Partial:
        self.build.location = self.node.location
        return self.merge(lambda kind, term: self.lowering.combine(kind, term(first), term(second)))

    @property
    def drifts(self) -> bool:
        """Whether the order of merging matters to its error."""
        return self.node.dtype.is_float and self.node.params.get("kind", "sum") == "sum"

    @property
    def widens(self) -> bool:
        """Whether it is a plain sum, which can be kept in a wider dtype."""
        return self.drifts and len(self.empty()) == 1 and self.node.dtype is dtypes.float32

    def widened(self, state: Partial) -> Partial:
        return [self.build.convert(x, dtypes.float64) for x in state] if self.widens else state

    def narrowed(self, state: Partial) -> Partial:
        return [self.build.convert(x, self.node.dtype) for x in state]

    def merge(self, total: Total) -> Partial:
        return [total(self.node.params.get("kind", "sum"), lambda state: state[0])]

    def finish(self, state: Partial) -> Value:
        return state[0]

    def learn(self, state: Partial) -> None:
        """Makes the result of the final `state` known."""
        self.build.location = self.node.location
        self.lowering.known[self.node] = self.finish(state)

    def shift(self, peak: Value) -> Value:
        """What to subtract before taking exponentials."""
        finite = self.build.op("lt", self.build.op("abs", peak), self.number(math.inf))
        return self.build.op("where", finite, peak, self.number(0))

    def exp(self, x: Value, shift: Value) -> Value:
        return self.build.op("exp", self.build.op("sub", x, shift))

    def rescaled(self, weight: Value, old: Value, new: Value) -> Value:
        """weight * exp(old - new)"""
        factor = self.exp(old, new)
        return factor if weight is self.number(1) else self.build.op("mul", weight, factor)


class Product(Fold):
    """A contraction."""

    def skip_when(self) -> tuple[Value, float] | None:
        return (self.lowering.factors(self.node)[0], 0) if self.lowering.kernel.family == "attend" else None

    def advance(self, state: Partial | None) -> Partial:
        lowering, plain = (
            self.lowering,
            self.node.dtype.is_float and self.lowering.kernel.family == "contract",
        )
        streams = plain and not (lowering.on_gpu or lowering.dots or state) and len(self.inner) == 1
        if streams and (total := sum_by_words(lowering, self.node, self.inner[0])):
            return [total]
        a, b = lowering.factors(self.node)
        return [lowering.product(a, b, (state or self.empty())[0], self.inner)]


class IntegerProduct(Product):
    """One of 8-bit integers. A GPU's dots keep its sum in 32 bits, unless it could outgrow them."""

    @cached_property
    def in_range(self) -> bool:
        shape = self.node.args[0].shape
        terms = self.build.most(sizes.product(shape[len(shape) - self.node["inner"] :]))
        factors = self.build.as_bytes(*self.lowering.factors(self.node))
        if factors is None or self.lowering.dots < GPU_DOT:
            return False
        return terms * math.prod(256 if x.dtype is dtypes.uint8 else 128 for x in factors) < 2**31

    @property
    def drifts(self) -> bool:
        return super().drifts and not self.in_range

    def empty(self) -> Partial:
        return [self.build.const(0, dtypes.int32)] if self.in_range else super().empty()

    def advance(self, state: Partial | None) -> Partial:
        (a, b), (acc,) = self.lowering.factors(self.node), state or self.empty()
        return [self.build.product(a, b, acc, self.inner, self.lowering.dots, self.in_range)]

    def finish(self, state: Partial) -> Value:
        return self.narrowed(state)[0]


class Attention(Fold):
    """The state is the greatest score, and two sums of exp(score - that): by itself, and times the values."""

    def empty(self) -> Partial:
        return [self.number(-math.inf), self.number(0), self.number(0)]

    def exp(self, x: Value, shift: Value) -> Value:
        if not self.lowering.quick_weights:
            return super().exp(x, shift)
        return quick.weight(self.build, self.build.op("sub", x, shift), narrow=False)

    def scores(self) -> Value:
        return self.lowering.factors(self.node)[0]

    def weights(self, shift: Value) -> Value:
        return self.exp(self.scores(), shift)

    def statistics(self, peak: Value, total: Value) -> dict[str, Value]:
        return {"peak": self.shift(peak), "log_total": self.build.op("log", total)}

    def carried(self, outer: Sequence[Axis]) -> list[Sequence[Axis]]:
        rows = [axis for axis in outer if axis in self.scores().scope]
        return [rows, rows, outer]

    def skip_when(self) -> tuple[Value, float] | None:
        return self.lowering.factors(self.node)[0], -math.inf

    def advance(self, state: Partial | None) -> Partial:
        build = self.build
        _, values, *scales = self.lowering.factors(self.node)
        peak = build.reduce("max", self.scores(), self.inner)
        peak = peak if state is None else build.op("maximum", state[0], peak)
        weights = self.weights(self.shift(peak))
        total, acc = build.reduce("sum", weights, self.inner), self.number(0)
        if state is not None:
            total = build.op("add", self.rescaled(state[1], state[0], self.shift(peak)), total)
            acc = self.rescaled(state[2], state[0], self.shift(peak))
        for scale in scales:
            weights = build.op("mul", weights, build.convert(scale, weights.dtype))
        weights = build.convert(weights, values.dtype)
        return [peak, total, self.lowering.product(weights, values, acc, self.inner)]

    def merge(self, total: Total) -> Partial:
        peak = total("max", lambda state: state[0])

        def summed(part: int) -> Value:
            return total("sum", lambda state: self.rescaled(state[part], state[0], self.shift(peak)))

        return [peak, summed(1), summed(2)]

    def finish(self, state: Partial) -> Value:
        build, (peak, total, acc) = self.build, state
        parts, is_empty = self.statistics(peak, total), build.op("eq", total, self.number(0))
        logarithm = build.op("where", is_empty, self.number(0), parts["log_total"])
        parts["log_sum"] = build.op("add", parts["peak"], logarithm)
        for node in self.lowering.kernel.layouts:
            if node.op == "attend_statistic":
                self.lowering.known[node] = parts[node["part"]]
        some = build.test(self.node.args[0].shape[-1] - 1)  # with no keys at all, the result is an empty sum
        some = build.op("ne", total, self.number(0)) if self.node.args[2:] else some
        return build.op("div", acc, build.op("where", some, self.divisor(peak, total), self.number(1)))

    def divisor(self, peak: Value, total: Value) -> Value:
        return total


class _NarrowAttention(Attention):
    """On a GPU, for 16-bit operands. The state's peak has yet to be scaled."""

    @cached_property
    def unscaled(self) -> tuple[Value, float]:
        return quick.unscaled(self.build, self.lowering.factors(self.node)[0])

    def scores(self) -> Value:
        return self.unscaled[0]

    def rate_and_base(self, peak: Value) -> tuple[Value, Value]:
        return quick.rate_and_base(self.build, peak, self.unscaled[1])

    def exp(self, x: Value, shift: Value) -> Value:
        """From one peak to another, both at the new one's rate, or the lesser could get the greater base."""
        rate, base = self.rate_and_base(shift)
        return self.build.exp2(self.build.op("sub", self.build.op("mul", x, rate), base))

    def weights(self, shift: Value) -> Value:
        rate, base = self.rate_and_base(shift)
        return self.build.exp2(self.build.op("fma", self.scores(), rate, self.build.op("neg", base)))

    def excess(self, peak: Value) -> Value:
        """By which the rounding of the base has made each weight's exponent too large."""
        rate, base = self.rate_and_base(peak := self.shift(peak))
        return self.build.op("fma", peak, rate, self.build.op("neg", base))

    def statistics(self, peak: Value, total: Value) -> dict[str, Value]:
        op = self.build.op
        log_total = op("fma", self.excess(peak), self.number(-math.log(2)), op("log", total))
        return {"peak": op("mul", self.shift(peak), self.number(self.unscaled[1])), "log_total": log_total}

    def divisor(self, peak: Value, total: Value) -> Value:
        """The greatest weight is not quite 1, and so rounds. A row with no other must not show that."""
        build, greatest = self.build, self.build.exp2(self.excess(peak))
        rounded = build.convert(build.convert(greatest, self.node.args[1].dtype), total.dtype)
        return build.op("mul", build.op("div", total, greatest), rounded)


class _Centred(Fold):
    @staticmethod
    def reads(node: Node) -> Sequence[Node]:
        return _difference(node).args[:1]

    def x(self) -> Value:
        return self.at_point(_difference(self.node).args[0])

    def centre(self) -> Value:
        return self.at_point(_difference(self.node).args[1])


class SumOfExp(_Centred):
    """The state is the greatest x, and the sum of exp(x - that)."""

    def empty(self) -> Partial:
        return [self.number(-math.inf), self.number(0)]

    def element(self) -> Partial:
        return [self.x(), self.number(1)]

    def merge(self, total: Total) -> Partial:
        peak = total("max", lambda state: state[0])
        return [peak, total("sum", lambda state: self.rescaled(state[1], state[0], self.shift(peak)))]

    def finish(self, state: Partial) -> Value:
        return self.rescaled(state[1], self.shift(state[0]), self.centre())


class SumOfSquares(_Centred):
    """The state is the count, a rough mean, and the sums of the distances from it and of their squares.

    The first of those sums makes up for the rounding of the mean, however large that is beside the spread.
    """

    def _moved(self, state: Partial, step: Value) -> tuple[Value, Value]:
        """The two sums, once each distance has grown by `step`."""
        op, (count, _, distances, squares) = self.build.op, state
        if count is self.number(1):
            return step, op("mul", step, step)
        # Where the mixed term is not finite, one of the others is not either, and decides.
        mixed = self.shift(op("mul", op("add", step, step), distances))
        gained = op("add", op("mul_zero", count, op("mul", step, step)), mixed)
        return op("add", distances, op("mul_zero", count, step)), op("add", squares, gained)

    def empty(self) -> Partial:
        return [self.number(0)] * 4

    def element(self) -> Partial:
        return [self.number(1), self.x(), self.number(0), self.number(0)]

    def merge(self, total: Total) -> Partial:
        def added(state: Partial) -> Value:
            return state[1] if state[0] is self.number(1) else self.build.op("mul", state[0], state[1])

        def about(state: Partial) -> tuple[Value, Value]:
            return self._moved(state, self.build.op("sub", state[1], centre))

        count = total("sum", lambda state: state[0])
        divisor = self.build.op("maximum", count, self.number(1))
        centre = self.shift(self.build.op("div", total("sum", added), divisor))
        distances = total("sum", lambda state: about(state)[0])
        return [count, centre, distances, total("sum", lambda state: about(state)[1])]

    def finish(self, state: Partial) -> Value:
        op, centre = self.build.op, self.centre()
        # An infinite centre gives NaN if some x is the same infinity, as the sum of the distances then is.
        old = op("where", op("eq", self.shift(centre), centre), state[1], state[2])
        return op("maximum", self._moved(state, op("sub", old, centre))[1], self.number(0))


def _difference(node: Node) -> Node:
    return node.args[0].args[0]


def _one_sweep_form(node: Node, geometry: Geometry) -> type[Fold] | None:
    term, inputs = node.args[0], geometry.kernel.inputs
    if node.params.get("kind") != "sum" or not node.dtype.is_float or term in inputs:
        return None
    is_square = term.op == "mul" and term.args[0] is term.args[1]
    if not (is_square or term.op == "exp"):
        return None
    difference = _difference(node)
    if difference in inputs or difference.op != "sub":
        return None
    probe = geometry.probe
    centre = probe.value(difference.args[1], probe.operand_index(node))
    if not set(geometry.inner).isdisjoint(centre.axes):
        return None
    if not is_square:
        return SumOfExp
    # The tiles' means are rounded, which would spoil the exact differences from a centre such as a maximum.
    behind = geometry.kernel.members_behind(difference.args[1])
    rounded = all(other["kind"] == "sum" for other in behind if other.op == "reduce")
    return SumOfSquares if rounded else None


def plan_sweeps(
    geometry: Geometry, lowering: Lowering, nodes: Sequence[Node], streaming: bool
) -> list[dict[Node, type[Fold]]]:
    """Sorts reductions, given in order, into the fewest sweeps over their rows."""
    kernel = geometry.kernel
    numbers: dict[Node, int] = {}
    sweeps: list[dict[Node, type[Fold]]] = []

    def first_sweep_after(needed: Sequence[Node]) -> int:
        return max(
            (numbers[r] + 1 for x in needed for r in kernel.members_behind(x) if r in numbers), default=0
        )

    for node in nodes:
        form = {"contract": Product, "attend": Attention}.get(node.op, Fold)
        form = IntegerProduct if form is Product and geometry.bytes and not geometry.bytes.is_float else form
        form = _NarrowAttention if form is Attention and lowering.narrow_scores else form
        number = first_sweep_after(node.args)
        shorter = _one_sweep_form(node, geometry) if streaming else None
        if shorter and first_sweep_after(shorter.reads(node)) < number:
            form, number = shorter, number - 1
        if number == len(sweeps):
            sweeps.append({})
        numbers[node], sweeps[number][node] = number, form
    return sweeps
