"""One kernel's work inside one launch: its axes, its loops, and the sweeps over them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from tdsl.codegen import groups
from tdsl.codegen.builder import Builder
from tdsl.codegen.cascade import Cascade, Partials, Span, Spans, most_steps
from tdsl.codegen.folds import Fold, Partial, plan_sweeps
from tdsl.codegen.geometry import Geometry, Run
from tdsl.codegen.lower import Lowering
from tdsl.codegen.routes import Leg, Listing, Router, share
from tdsl.codegen.skipping import Mask, repeats
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import Config, Tiles, fitted, least_dot
from tdsl.ir import Node, Size, shaping, sizes
from tdsl.ir.tile import Axis, Buffer, Value

Sweep = Mapping[Node, type[Fold]]

#: A loop over fewer tiles would not repay a survey of its mask.
_WORTH_SURVEYING = 6
#: …nor would fewer programs that add the same floats, which may hold no -inf at all.
_WORTH_READING = 4
#: …nor, in a plain contraction, a loop of its own for the tail.
_WORTH_PEELING = 4


def advanced(folds: Sequence[Fold], states: Partials | None) -> Partials:
    """`states`, with the current tile taken in."""
    following = {}
    for fold in folds:
        fold.build.location = fold.node.location
        following[fold] = fold.advance(states[fold] if states else None)
    return following


class Stage:
    """The inner axes are whole where a tile covers them, and otherwise looped over, once for each sweep.

    With a `part` axis, each of its programs takes a share of the first of them.
    """

    def __init__(
        self,
        build: Builder,
        geometry: Geometry,
        buffers: Mapping[Node, Buffer],
        tiles: Tiles,
        config: Config,
        target: Target,
        tf32: bool,
        given: Mapping[Run, Axis] | None = None,
        part: Axis | None = None,
    ) -> None:
        self.build, self.geometry, self.kernel, self.part = build, geometry, geometry.kernel, part
        self.target, self.tf32 = target, tf32
        self.axes: dict[Run, Axis] = {}
        positions: list[Size] = [0] * len(geometry.extents)
        for number, (run, tile) in enumerate(tiles.items(), 1):
            name = "col" if number == len(tiles) else "row"
            name = run.role.replace("inner", "k") if self.kernel.contraction else name
            axis = self.axes[run] = (given or {}).get(run) or build.axis(name, run.extent, tile)
            extents = tuple(geometry.extents[n] for n in run.axes)
            for n, position in zip(run.axes, shaping.unflatten(axis.index, extents)):
                positions[n] = position
        self.lowering = Lowering(self.kernel, build, buffers, positions)
        self.lowering.dots, self.lowering.on_gpu = least_dot(config, target), target.is_gpu
        self.lowering.lone_row = [axis for run, axis in self.axes.items() if not run.axes]
        #: The survey of the mask, if a launch before this one has made it.
        self.listing: Listing | None = None
        depth = config.get("d") or config.get("k", 16)
        self.lowering.depth = lambda extent: fitted(depth, extent, target, self.lowering.dots)
        self.outer = [axis for run, axis in self.axes.items() if run.role != "inner"]
        self.inner = [axis for run, axis in self.axes.items() if run.role == "inner"]
        self.grouped = self.kernel.grouped
        self.looped = self.inner if part or self.grouped else self.uncovered(self.inner)

        members = sorted(self.kernel.layouts, key=lambda node: node.serial)
        reductions = [node for node in members if node.op == "reduce" or node.primitive.contraction]
        reductions = [node for node in reductions if node not in self.kernel.addends]
        #: Reductions over the outer axes, and the outputs that wait for them.
        self.across = [node for node in reductions if node in self.kernel.across]
        self.early: list[Node] = []  # outputs that the first sweep stores as it goes
        self.late = [x for x in self.kernel.outputs if self.kernel.across & {*self.kernel.members_behind(x)}]
        self.sweeps = plan_sweeps(
            geometry, self.lowering, [x for x in reductions if x not in self.across], bool(self.looped)
        )
        if self.kernel.family == "reduce" and self.looped and len(self.sweeps) == 1 and not self.across:
            behind = {x.op for node in self.full_outputs for x in self.kernel.members_behind(node)}
            self.early = self.full_outputs if behind.isdisjoint(("reduce", "scatter", "require")) else []

    def uncovered(self, axes: Sequence[Axis]) -> list[Axis]:
        return [axis for axis in axes if axis.tile == 1 or not self.build.covers(axis)]

    def visit(self, axes: Sequence[Axis], work: Callable[[], object], spans: Spans | None = None) -> None:
        """Does `work` inside loops over `axes`."""

        def inside(_: Partial) -> Partial:
            self.visit(axes[1:], work, spans)
            return ()

        if axes:
            self.build.loop(axes[0], inside, span=(spans or {}).get(axes[0]))
        else:
            work()

    def _spans(self) -> dict[Axis, Span]:
        shared = self.looped[:1] if self.part else []
        return {a: share(a, self.part) if self.part and a in shared else (0, a.extent) for a in self.looped}

    def folds(self, forms: Sweep) -> list[Fold]:
        forms = {node: groups.FORMS[node.op] for node in forms} if self.grouped else forms
        return [form(node, self.lowering, self.inner) for node, form in forms.items()]

    def run_sweep(self, forms: Sweep) -> Partials:
        folds = self.folds(forms)
        if isinstance(fold := folds[0], groups.Grouped):
            return {fold: fold.run(lambda spans: self._sweep(folds, spans)[fold], self._spans(), self.outer)}
        return self._sweep(folds, self._spans())

    def _sweep(self, folds: Sequence[Fold], spans: dict[Axis, Span]) -> Partials:
        if not self.looped:
            return advanced(folds, None)
        router, states = self.router(folds, spans), None
        *others, (_, count) = self.steps(self.looped, self.part).items()
        legs = router.by_listing(self.listing, self.part is not None) if self.listing else router.by_limits()
        for leg in legs:
            steps, inside = {**dict(others), leg.axis: count}, {**spans, leg.axis: leg.span}
            states = self._along(leg, folds).run(steps, inside, self.stretch(folds), states)
        assert states is not None
        return states

    def router(self, folds: Sequence[Fold], spans: Spans | None = None) -> Router:
        last = self.looped[-1]
        mask = Mask(self.build, last, [fold.skip_when() for fold in folds])
        if self.part and mask.limits and last is self.looped[0]:  # the programs share what the mask leaves
            span = share(last, self.part, mask.span(0, last.extent))
        else:
            span = mask.span(*(spans or self._spans())[last])
        is_long = most_steps(self.build, last) >= _WORTH_PEELING and not self.grouped
        peels = (self.kernel.family == "attend" or is_long) and math.isinf(self.stretch(folds))
        return Router(mask, span, peels, [axis for run, axis in self.axes.items() if run.role == "m"])

    def _along(self, leg: Leg, folds: Sequence[Fold]) -> Cascade:
        def take(states: Partials | None) -> Partials:
            self.store(self.early)
            return {fold: [*map(leg.rewrite, state)] for fold, state in advanced(folds, states).items()}

        def take_at_start(states: Partials | None) -> Partials:
            assert leg.start is not None
            states = states or {fold: fold.empty() for fold in folds}
            return cascade.loop(leg.tiled, (leg.start, leg.start + 1), states, take)

        cascade = Cascade(self.build, folds, self.outer, take if leg.start is None else take_at_start)
        return cascade

    def surveyed(self) -> list[Axis] | None:
        """The axes along which the mask's lists differ, if it is worth making them."""
        if self.kernel.family != "attend" or not self.looped:
            return None
        last, router = self.looped[-1], self.router(self.folds(self.sweeps[0]))
        tests = (
            not x.value.dtype.is_float or self.build.most(repeats(x, self.outer)) >= _WORTH_READING
            for x in router.mask.irregular
        )
        scope = {axis for need in router.mask.needs for axis in need.value.scope} - {last}
        if not any(tests) or most_steps(self.build, last) < _WORTH_SURVEYING:
            return None
        shared = [self.part] if self.part else []
        return (
            [*shared, *(a for a in self.axes.values() if a in scope)]
            if scope <= {*self.axes.values()}
            else None
        )

    def steps(self, axes: Sequence[Axis], part: Axis | None) -> dict[Axis, int]:
        """The most tiles that a program visits along each axis, if those of `part` share the first."""
        programs = [sizes.evaluate(part.extent, {}) if part else 1, *[1] * len(axes)]
        return {axis: most_steps(self.build, axis, count) for axis, count in zip(axes, programs)}

    def stretch(self, folds: Sequence[Fold]) -> float:
        """How many tiles may be added one by one. Fewer are more accurate, and more are quicker."""
        terms = math.prod(axis.tile for axis in folds[0].inner)
        if (product := self.kernel.contraction) is not None:
            if not self.target.is_gpu:
                return min(max(4096 // terms, 1), 64)
            dtype = self.geometry.bytes or product.args[1].dtype
            if self.lowering.dots and (self.tf32 or dtype.is_narrow):
                return math.inf  # as in cuBLAS and flash attention: no registers are left for a second sum
            return max(4096 // terms, 16)
        if self.target.is_gpu and all(type(fold) is Fold for fold in folds):
            return 16  # each thread sums its own elements, and they meet only after a stretch
        return min(max(256 // terms, 1), 16)

    def store(self, nodes: Sequence[Node], valid: Value | None = None) -> None:
        # Checks come first, since they read what an update in place would overwrite.
        for node in sorted(nodes, key=lambda node: node.op != "require"):
            layout = set(self.kernel.layouts[node])
            axes = [axis for run, axis in self.axes.items() if layout & set(run.axes) or not run.axes]
            # Where several programs compute the same value, the first stores it.
            once = [self.build.test(-axis.start) for axis in self.uncovered(self.outer) if axis not in axes]
            first = once if node.op == "attend_statistic" else []
            self.lowering.store(node, axes, self.build.all_of(valid, *first))

    @property
    def full_outputs(self) -> list[Node]:
        """Those that span the inner axes."""
        spanning = (x for x in self.kernel.outputs if set(self.kernel.layouts[x]) & set(self.kernel.inner))
        return [node for node in spanning if node not in (*self.late, *self.early)]

    def store_outputs(self, also: Callable[[], None] | None = None) -> None:
        """Once the reductions are known. `also` runs with the stores of each tile of the inner axes."""
        full = self.full_outputs
        first = self.build.test(-self.part.index) if self.part and full else None
        self.store(
            [node for node in self.kernel.outputs if node not in (*full, *self.late, *self.early)], first
        )

        def step() -> None:
            self.store(full)
            if also is not None:
                also()

        if full or also:
            self.visit(self.looped, step, self._spans())

    def run(self, also: Callable[[], None] | None = None) -> None:
        """All the work for the current tile of the outer axes."""
        for node in self.kernel.reduced:
            if node.op == "cumulate":
                return self._cumulate(node)
        for forms in self.sweeps:
            for fold, state in self.run_sweep(forms).items():
                fold.learn(state)
        return self.store_outputs(also)

    def _cumulate(self, node: Node) -> None:
        build, lowering, kind = self.build, self.lowering, node["kind"]
        fold = Fold(node, lowering, self.inner)
        (x,) = fold.element()
        build.location = node.location

        def step(before: Partial) -> Partial:
            running = build.prefix(kind, x, self.inner[-1]) if self.inner else x
            for total in before:
                running = lowering.combine(kind, build.convert(total, node.dtype), running)
            lowering.known[node] = running
            self.store(self.kernel.outputs)
            return fold.joined(before, fold.widened(fold.advance(None))) if before else ()

        if self.looped:
            (axis,) = self.looped
            build.loop(axis, step, fold.widened(fold.empty()), [self.outer])
        else:
            step(())
