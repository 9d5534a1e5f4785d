"""Grouped contractions: each program reads the offsets, and bounds its loops by them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tdsl.codegen.cascade import Span
from tdsl.codegen.folds import Fold, Partial, Product
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import Config
from tdsl.ir import Hints, Size, bucket, dtypes, sizes
from tdsl.ir.grouped import is_grouped, row_count
from tdsl.ir.kernel import Kernel
from tdsl.ir.tile import Axis, Value

#: Takes in the tiles of the inner axis that lie in its span.
Sweeping = Callable[[dict[Axis, Span]], Partial]

_OFFSETS_AT_ONCE = 32


class Grouped(Product):
    #: Where the operands belong to the group.
    valid: Value | None = None

    def run(self, sweep: Sweeping, spans: Mapping[Axis, Span], outer: Sequence[Axis]) -> Partial:
        raise NotImplementedError

    def advance(self, state: Partial | None) -> Partial:
        a, b = (
            x if self.valid is None or x.op == "load" else self.chosen(self.valid, x, 0)
            for x in self.lowering.grouped_factors(self.node, self.valid)
        )
        return [self.lowering.product(a, b, (state or self.empty())[0], self.inner)]

    def chosen(self, test: Value, x: Value, otherwise: int) -> Value:
        return self.build.op("where", test, x, self.build.const(otherwise, x.dtype))

    @property
    def position(self) -> Size:
        """Along the first axis of the result."""
        return self.lowering.index(self.lowering.kernel.layouts[self.node], self.node.shape)[0]


class _RowsInGroups(Grouped):
    """A tile of rows is multiplied once for each group that has some of them, and each row keeps its own."""

    def owners(self) -> Value:
        """Each row's group: the number of offsets that it has reached."""
        build, offsets = self.build, self.node.args[2]
        axis = build.axis("offset", offsets.shape[0], _OFFSETS_AT_ONCE)
        reached = build.op("le", self.lowering.value(offsets, (axis.index,)), build.index(self.position))
        count = build.reduce("sum", build.convert(reached, dtypes.int32), [axis])
        zero, rows = build.const(0, dtypes.int32), count.scope - {axis}
        return build.loop(axis, lambda old: [build.op("add", old[0], count)], [zero], [rows])[0]

    def run(self, sweep: Sweeping, spans: Mapping[Axis, Span], outer: Sequence[Axis]) -> Partial:
        build, (count,), owners = self.build, self.node.args[2].shape, self.owners()
        group = build.axis("group", count, 1)
        self.lowering.group = group.index

        def step(state: Partial) -> Partial:
            own = build.op("eq", owners, build.convert(build.index(group.index), owners.dtype))
            some = build.as_bound(build.reduce("max", build.convert(own, owners.dtype), own.axes), 1, 1)
            (product,) = sweep({axis: (lo, hi * some) for axis, (lo, hi) in spans.items()})
            return [build.op("where", own, product, state[0])]

        has_one = build.op("lt", owners, build.convert(build.index(count), owners.dtype))
        past = self.chosen(has_one, build.op("add", owners, build.const(1, owners.dtype)), 0)
        usual = sizes.ceildiv(
            sizes.product(axis.tile for axis in owners.axes) * count, row_count(self.node) + 1
        )
        span = (
            build.as_bound(build.reduce("min", owners, owners.axes), count, 0),
            build.as_bound(build.reduce("max", past, owners.axes), count, usual),
        )
        return build.loop(group, step, self.empty(), [outer], span)


class _SumsOfGroups(Grouped):
    """A program belongs to one group, and its loop begins at that group's first row."""

    def run(self, sweep: Sweeping, spans: Mapping[Axis, Span], outer: Sequence[Axis]) -> Partial:
        build, offsets, rows = self.build, self.node.args[2], row_count(self.node)

        def end(group: Size, least: Value) -> Value:
            exists = build.test(group)
            offset = self.chosen(exists, self.lowering.value(offsets, (group,), build.all_of(exists)), 0)
            return build.op("minimum", build.op("maximum", offset, least), build.index(rows))

        first = end(self.position - 1, build.const(0, dtypes.int64))
        usual = rows // sizes.maximum(offsets.shape[0], 1)
        count = build.as_bound(build.op("sub", end(self.position, first), first), rows, usual)
        self.lowering.first_row = build.as_bound(first, rows, 0)
        self.valid = build.test(count - 1 - self.lowering.positions[-1])
        return sweep({axis: (lo, sizes.minimum(hi, count)) for axis, (lo, hi) in spans.items()})


FORMS: Mapping[str, type[Fold]] = {"grouped_rows": _RowsInGroups, "grouped_sums": _SumsOfGroups}


def fitted_config(plain: Callable[[bool], Config], kernel: Kernel, hints: Hints, target: Target) -> Config:
    """The `plain` config, with dots or without, in tiles of rows that waste little where a group ends."""
    for node in filter(is_grouped, kernel.nodes):
        usual = bucket(hints(row_count(node)) // max(hints(node.args[2].size), 1))
        knob = "m" if node.op == "grouped_rows" else "k"
        if usual <= 8 and knob == "m" and not target.is_gpu:  # packing a matrix would cost more than it saves
            return {**plain(False), knob: 1}
        config = plain(True)
        # A GPU's threads hold a second tile of sums for the rows, and with more than 64 would spill.
        most = min(max(usual, 16), 64) if target.is_gpu else max(usual // 4, min(usual, 32), 4)
        return {**config, knob: min(config[knob], most)}
    return plain(True)
