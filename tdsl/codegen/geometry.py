"""How a kernel's axes lie in memory: which can be treated as one, and which are contiguous."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import TypeGuard, cast

from tdsl.codegen.builder import Builder
from tdsl.codegen.lower import Lowering, kernel_buffers
from tdsl.ir import DType, Hints, Node, Size, Sizes, Sym, sizes, tile
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.grouped import is_grouped
from tdsl.ir.hints import PANEL
from tdsl.ir.kernel import Fused
from tdsl.ir.tile import Axis, Store, Value
from tdsl.ir.windows import has_windows

#: A symbolic size counts as at least this, so that its stride never looks contiguous.
_LEAST = 16


@dataclass(frozen=True)
class Run:
    """Axes of the domain, outermost first, that a schedule treats as one."""

    axes: tuple[int, ...]
    extent: Size
    role: str  # "outer" or "inner"; for a contraction "batch", "m", "n" or "inner"
    stride: float  # the least with which a large access moves along it
    contiguous: float  # the share of the traffic that is contiguous along it
    stored: bool  # whether some store is contiguous along it

    def then(self, inner: Run) -> Run:
        extent = self.extent * inner.extent
        return Run((*self.axes, *inner.axes), extent, self.role, inner.stride, inner.contiguous, inner.stored)


def slope(expression: Size, symbol: Sym) -> Size | None:
    """How `expression` grows with `symbol`, if it is affine in it."""
    if isinstance(expression, int) or symbol not in expression.symbols:
        return 0
    return _slope(expression, symbol)


@lru_cache(maxsize=1 << 14)
def _slope(expression: Sym, symbol: Sym) -> Size | None:
    factor, rest = sizes.split_multiples(expression, symbol)
    return None if symbol in sizes.symbols(factor, rest) else factor


class Geometry:
    """Found by lowering the kernel once with every axis by itself. A contraction's k axes extend the domain.

    The axes in `apart` stay runs of their own. With `tables`, dots can read windows where they lie.
    """

    def __init__(self, kernel: Fused, apart: Container[int] = (), tables: bool = False) -> None:
        self.kernel = kernel
        self.extents, roles = _roles(kernel)
        build = Builder({})
        axes = [build.axis("i", extent, 2) for extent in self.extents]
        positions = [0 if axis.extent == 1 else axis.index for axis in axes]
        lowering = Lowering(kernel, build, kernel_buffers(kernel), positions)
        self.inner = [axis for axis, role in zip(axes, roles) if role == "inner"]
        #: The dtype of a contraction's second operand, if both come from 8 bits.
        self.bytes: DType | None = None
        for node in sorted(kernel.layouts, key=lambda node: node.serial):
            if node in kernel.addends:
                continue
            if node.primitive.contraction:
                operands = lowering.grouped_factors(node) if is_grouped(node) else lowering.factors(node)
                narrow = build.as_bytes(*operands) if node.op != "attend" else None
                self.bytes = narrow and narrow[1].dtype
                factors = (build.convert(x, node.dtype) for x in operands)
                lowering.known[node] = build.reduce(
                    "sum", reduce(partial(build.op, "mul"), factors), self.inner
                )
            elif node.op == "attend_statistic":
                lowering.known[node] = build.const(0, node.dtype)
            elif node.op in ("reduce", "cumulate"):
                x = lowering.value(node.args[0], lowering.operand_index(node))
                lowering.known[node] = build.reduce(
                    "max", x, [axes[a] for a in kernel.reduced[node] if node.op == "reduce"]
                )
        for node in kernel.outputs:
            lowering.store(node, [axes[axis] for axis in kernel.layouts[node]])
        self.probe, self.axes, self.roles = lowering, axes, roles

        items = list(tile.walk(build.body))
        values = [item for item in items if isinstance(item, Value)]
        #: Roughly, in additions: that of one point, and of all.
        self.cost = sum(ELEMENTWISE[v.op].cost if v.op in ELEMENTWISE else v.op == "load" for v in values) + 1
        self.work = self.cost * sizes.product(self.extents)
        accesses = [(v.args[0], v.dtype.itemsize, False) for v in values if v.op == "load"]
        accesses += [(s.offset, s.value.dtype.itemsize, True) for s in items if isinstance(s, Store)]
        self._accesses, self._loads = accesses, [v for v in values if v.op == "load"]
        singles = self._singles(Hints({}))
        expressions = [value.param[0] for value in values if value.op in ("index", "test")]
        offsets = [offset.param[0] for offset, _, _ in accesses]
        #: Whether a contraction's first operand is such that its dot reads it by tables, where it lies.
        self.listed = tables and kernel.family == "contract" and self._suits_tables(lowering.operands)
        if self.listed:  # a table has no mask along its terms
            tests = [value.param[0] for value in values if value.op == "test"]
            others = [x.param[0] for x, _, _ in accesses if x is not lowering.operands[0].args[0]]
            terms = {axis.index: 0 for axis in axes if axis not in self.inner}
            expressions = [*others, *(sizes.substitute(test, terms) for test in tests)]
        elif kernel.family == "contract":  # full tiles are worth dividing positions for, as a mask must
            expressions = offsets
        self._order(_merge([*singles.values()], axes, expressions, kernel, apart))
        #: Whether some access spans the domain; if none does, the arithmetic outweighs the traffic.
        self.dense = any(len(offset.axes) == len(singles) for offset, _, _ in accesses)
        streamed = (x for x in lowering.operands if not x.scope.isdisjoint(self.inner))
        #: Whether a contraction's operands go from memory to its tiles as they are.
        self.direct = all(x.op == "load" or _is_padded_load(x) for x in streamed)
        second = lowering.operands[1] if kernel.family == "contract" and lowering.operands[1:] else None
        steps = [slope(second.args[0].param[0], a.index) for a in self.inner] if _is_wide_load(second) else []
        #: Whether a contraction's second operand lies in panels, so that no program packs it.
        self.in_panels = bool(steps) and steps[-1] == PANEL
        #: What is loaded for each of its results, once it has them.
        self.epilogue_bytes = sum(
            x.dtype.itemsize
            for x in self._loads
            if {"m", "n"} <= {r for a, r in zip(axes, roles) if a in x.axes}
            and x.scope.isdisjoint(self.inner)
        )
        #: Whether each of a contraction's operands lies along an axis that has whole vectors and no mask.
        masked = {axis for value in values if value.op == "test" for axis in value.axes}
        long = [a for a in axes if a not in masked and not (isinstance(a.extent, int) and a.extent % 8)]
        operands_ = [x.args[0] for x in self._loads if len(x.axes) > 1 and not x.scope.isdisjoint(self.inner)]
        self.in_vectors = all(any(slope(x.param[0], a.index) == 1 for a in long) for x in operands_)
        slopes = (slope(offset, axis.index) for offset in offsets for axis in axes)
        strides = [stride for stride in slopes if stride is not None]
        edges = [run.extent for run in self.runs if run.contiguous]
        #: The symbols on whose divisibility the alignment of rows depends.
        self.aligning = sizes.symbols(*(n for n in (*strides, *edges) if sizes.exact_quotient(n, 16) is None))

    def _suits_tables(self, operands: Sequence[Value]) -> bool:
        """Whether the first is loaded by windows, in short steps along some terms that no mask cuts."""
        if not operands or not _is_wide_load(operands[0]):
            return False
        offset, *valid = operands[0].args
        free = (axis for axis in self.inner if not any(axis in mask.axes for mask in valid))
        along = any(slope(offset.param[0], axis.index) in ((1,) if valid else (1, 2, 4)) for axis in free)
        return along and not offset.args and has_windows(cast(Node, self.kernel.contraction).args[0])

    def _singles(self, hints: Hints) -> dict[int, Run]:
        long = ((n, axis) for n, axis in enumerate(self.axes) if axis.extent != 1)
        return {n: _run(n, axis, self.roles[n], self._accesses, hints) for n, axis in long}

    def _order(self, runs: list[Run]) -> None:
        self._merged = runs
        #: Outermost first.
        self.runs = sorted(runs, key=lambda run: (-run.stride, run.contiguous))

    def hinted(self, hints: Hints) -> Geometry:
        """With the same runs, in the order that suits these sizes."""
        other, singles = copy.copy(self), self._singles(hints)
        other._order([reduce(Run.then, (singles[n] for n in run.axes)) for run in self._merged])
        return other

    def of(self, *roles: str) -> list[Run]:
        return [run for run in self.runs if run.role in roles]

    def streamed_bytes(self, tiles: Mapping[str, int]) -> int:
        """What one turn of a contraction's loop loads, with these tiles for each role. A head's is "n"."""
        roles = dict(zip(self.axes, self.roles))
        own = "n" if self.kernel.family == "attend" else "inner"  # a transient's axis, or an addend's
        ways: dict[object, dict[bool, int]] = defaultdict(lambda: defaultdict(int))
        for load in self._loads:
            spanned = {roles.get(axis, own) for axis in load.axes}
            if "inner" in spanned:
                size = load.dtype.itemsize * math.prod(tiles.get(role, 1) for role in spanned)
                ways[load.param][roles.keys() >= {*load.axes}] += size
        if own == "n":  # what attention's gradient reads both ways is loaded once
            return sum(max(way.values()) for way in ways.values())
        first, later = (sum(way[shared] for way in ways.values()) for shared in (True, False))
        return max(first, later // max(len(self.kernel.addends), 1))

    def count(self, values: Sizes, *roles: str) -> int:
        """The points along all the axes with these roles."""
        return math.prod(sizes.evaluate(run.extent, values) for run in self.of(*roles))


def _is_wide_load(x: Value | None) -> TypeGuard[Value]:
    return x is not None and x.op == "load" and x.dtype.itemsize >= 4


def _is_padded_load(x: Value) -> bool:
    return x.op == "where" and x.args[1].op == "load" and x.args[2].op == "const"


def _roles(kernel: Fused) -> tuple[list[Size], list[str]]:
    extents = list(kernel.extents)
    roles = ["inner" if axis in kernel.inner else "outer" for axis in range(len(extents))]
    if (node := kernel.contraction) is not None:
        a = node.args[0]
        rows = a.ndim - node["inner"]
        columns = node.ndim - 1 if is_grouped(node) else rows  # where they begin
        pending = list(kernel.layouts[node])
        for position, size in enumerate(node.shape):
            spanned: Size = 1
            while spanned != size:
                spanned *= extents[pending[0]]
                roles[pending.pop(0)] = (
                    "batch" if position < node["batch"] else "m" if position < columns else "n"
                )
        extents += a.shape[rows:]
        roles += ["inner"] * node["inner"]
    return extents, roles


def _run(
    number: int, axis: Axis, role: str, accesses: Sequence[tuple[Value, int, bool]], hints: Hints
) -> Run:
    def at(size: Size, position: int = 0) -> int:
        values = {
            s: max(hints(s), _LEAST) if s.role == "size" else position * (s == axis.index)
            for s in sizes.symbols(size)
        }
        return sizes.evaluate(size, values)

    def stride(offset: Size) -> int:
        """What creeps, as `i // 2` does, is as good as contiguous."""
        return abs(at(offset, 1) - at(offset)) or int(0 < at(offset, _LEAST) - at(offset) <= _LEAST)

    def sharing(offset: Size) -> int:
        """How many points read one element, such as a group's scale, by dividing an index."""
        divisions = [atom.operands for atom in sizes.atoms(offset) if atom.kind == "floordiv"]
        direct = any(isinstance(i, Sym) and i.kind == "symbol" for i, _ in divisions)
        return max(min(at(n) for _, n in divisions), 1) if direct else 1

    weights = [
        size * math.prod(at(a.extent) for a in x.axes) / sharing(x.param[0]) for x, size, _ in accesses
    ]
    strides = [stride(offset.param[0]) for offset, _, _ in accesses]
    moving = [(weight, step) for weight, step in zip(weights, strides) if step]
    heaviest = max((weight for weight, _ in moving), default=0)
    least = min((stride for weight, stride in moving if 8 * weight >= heaviest), default=math.inf)
    share = sum(weight for weight, stride in moving if stride == 1) / (sum(weights) or 1)
    stored = any(stride == 1 and is_store for stride, (_, _, is_store) in zip(strides, accesses))
    return Run((number,), axis.extent, role, least, share, stored)


def _merge(
    runs: list[Run], axes: Sequence[Axis], expressions: Sequence[Size], kernel: Fused, apart: Container[int]
) -> list[Run]:
    """Joins runs across which every index moves evenly."""
    slopes = [[slope(expression, axis.index) for expression in expressions] for axis in axes]

    def continues(outer: Run, inner: Run) -> bool:
        ends = outer.axes[-1], inner.axes[0]
        together = all((ends[0] in layout) == (ends[1] in layout) for layout in kernel.layouts.values())
        pairs = zip(slopes[ends[0]], slopes[ends[1]])
        even = all(a is not None and b is not None and a == b * axes[ends[1]].extent for a, b in pairs)
        alike = outer is not inner and outer.role == inner.role
        return alike and together and even and not any(end in apart for end in ends)

    while pair := next(((a, b) for a in runs for b in runs if continues(a, b)), None):
        runs = [pair[0].then(pair[1]) if run is pair[0] else run for run in runs if run is not pair[1]]
    return runs
