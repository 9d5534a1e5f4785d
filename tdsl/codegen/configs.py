"""Each family's config space, and the config to use when nothing has been measured."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import cast

from tdsl.codegen import groups, guess_cpu, guess_gpu
from tdsl.codegen.bundles import schedule_bundle
from tdsl.codegen.gemm import as_gemm, taken_apart
from tdsl.codegen.geometry import Geometry
from tdsl.codegen.held import HeldGeometry, schedule_held
from tdsl.codegen.loops import LoopGeometry, loop_geometry, schedule_loop
from tdsl.codegen.lower import kernel_buffers
from tdsl.codegen.schedule import Schedule, schedule
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import Bounds, Config
from tdsl.ir import Hints, Node, Sizes, bucket, dtypes
from tdsl.ir.grouped import is_grouped
from tdsl.ir.kernel import Aliases, Bundle, Fused, FusedLoop, Kernel
from tdsl.ir.sizes import product, total
from tdsl.ir.tile import Buffer

AnyGeometry = Geometry | LoopGeometry | HeldGeometry

#: The knobs that a config may leave out. A new knob needs an entry that means what the schedule did before
#: it, or stored configs would no longer be admitted.
DEFAULTS = {"vendor": 0, "steps": 1, "vectors": 0, "across": 0, "packs": 0}


def _powers(first: int, last: int) -> tuple[int, ...]:
    return tuple(1 << n for n in range(first.bit_length() - 1, last.bit_length()))


class Space:
    """The ways to run one kernel on one target."""

    def __init__(
        self, kernel: Kernel, target: Target, tf32: bool = False, aliases: Aliases = (), guards: int = 0
    ) -> None:
        self.kernel = kernel
        self.target = target
        self.aliases = aliases
        self.guards = guards if target.is_gpu else 0  # a CPU's host skips the launch
        self.tf32 = tf32 and kernel.family in ("contract", "attend", "loop")
        self._geometries: dict[tuple[int, ...], AnyGeometry] = {}

    @cached_property
    def geometry(self) -> AnyGeometry:
        """For nominal sizes."""
        if isinstance(kernel := self.kernel, Bundle):
            geometry = Geometry(kernel.typical)
            geometry.work = geometry.cost * total(product(x.kernel.extents) for x in kernel.members)
            return geometry
        looped = isinstance(kernel, FusedLoop) and loop_geometry(kernel)
        return looped or Geometry(cast(Fused, kernel), tables=not self.target.is_gpu)

    @cached_property
    def _forms(self) -> Mapping[Fused, Geometry]:
        forms = dict.fromkeys(member.form for member in cast(Bundle, self.kernel).members)
        return {form: Geometry(form) for form in forms}

    def own(self, sizes: Sizes) -> Sizes:
        return {symbol: sizes[symbol] for symbol in self.kernel.symbols}

    def _hinted(self, sizes: Sizes) -> AnyGeometry:
        key = tuple(bucket(sizes[symbol]) for symbol in self.kernel.symbols)
        if key not in self._geometries:
            self._geometries[key] = self.geometry.hinted(Hints(sizes)) if key else self.geometry
        return self._geometries[key]

    @cached_property
    def choices(self) -> Mapping[str, tuple[int, ...]]:
        """The values of each knob. Any combination is right, though it may be too large to compile.

        outer, inner   elements in a tile of the axes that are kept, and of those that are reduced
        lane           the most of `outer` that the innermost axis takes
        m, n, k        a contraction's tile
        dot            1 for matrix instructions; 0 for a product and a sum, which suits few rows
        d              the tile of the axis that attention's scores sum over
        turn           1 puts attention's rows in a CPU's lanes
        vectors        on a CPU, the vectors of sums in a row of a dot's registers, where 0 leaves it to the
                       printer; or without dots, the results that are summed side by side
        packs          a CPU's dot packs its operands: 0 where that usually pays, 1 always, 2 only if it must
        across         1 has a CPU's next program keep its columns and take other rows, and 0 the reverse
        split          programs that share one reduction
        rows, side     a loop's tile of its batch; on a GPU, the tile of its contractions
        steps          those of a loop that are written out together, and load before any of them stores
        vendor         1 calls the vendor's GEMM, with the work that was fused on it in launches of its own
        """
        gpu = self.target.is_gpu
        largest = 16384 if gpu else 65536
        choices: dict[str, tuple[int, ...]] = {"warps": (1, 2, 4, 8, 16)} if gpu else {"prefetch": (0, 1)}
        if not isinstance(self.geometry, Geometry):
            products = self.geometry.products if isinstance(self.geometry, LoopGeometry) else []
            contracts = any(stage.contraction for stage in self.geometry.kernel.loop.stages)
            choices |= {"dot": (0, 1) if contracts and all(map(self._has_dots, products)) else (0,)}
            choices |= {"rows": _powers(1, 1024), "inner": _powers(4, largest)}
            if isinstance(self.geometry, HeldGeometry):
                choices["steps"] = _powers(1, self.geometry.most_steps)
            stages = (1,) if products else (1, 2, 4, 8)
            return choices | ({"side": _powers(16, 128), "stages": stages} if gpu else {})
        if (node := self.geometry.kernel.contraction) is not None:
            choices |= {"dot": (0, 1) if self._has_dots(self.geometry) else (0,), "split": _powers(1, 64)}
            if self.kernel.family == "attend":
                choices |= {"d": _powers(16, 256)} | ({} if gpu else {"turn": (0, 1)})
            elif not is_grouped(node) and (gpu or not node.args[0].dtype.is_narrow):
                # On a CPU torch may accumulate in 16 bits.
                choices["vendor"] = (0, 1)
            choices |= {"m": _powers(1, 512), "n": _powers(1, 4096), "k": _powers(4, 4096 if gpu else 32768)}
            on_cpu = {"vectors": (0, 2, 3, 4, 5, 6), "across": (0, 1), "packs": (0, 1, 2)}
            return choices | ({"stages": (1, 2, 3, 4, 5), "group": (1, 4, 8)} if gpu else on_cpu)
        choices |= {"outer": _powers(1, largest), "lane": _powers(1, largest)}
        if self.kernel.family != "map":
            choices["inner"] = _powers(1, largest)
        if self.kernel.family == "reduce":
            choices["split"] = _powers(1, 512)
        return choices

    def _has_dots(self, product: Geometry) -> bool:
        dtype = cast(Node, product.kernel.contraction).dtype
        if not self.target.is_gpu:
            return dtype.is_float
        return dtype is dtypes.float32 or product.bytes in (dtypes.int8, dtypes.uint8)

    def admits(self, config: Config) -> bool:
        complete = self.choices.keys() - DEFAULTS.keys() <= config.keys()
        return complete and all(value in self.choices.get(name, ()) for name, value in config.items())

    def guess(self, sizes: Sizes) -> Config:
        """Depends only on the buckets of `sizes`."""
        hints, geometry = Hints(sizes), self._hinted(sizes)

        def plain(dots: bool) -> Config:
            facts = geometry, hints.buckets, self.target, dots and 1 in self.choices.get("dot", ())
            return guess_gpu.guess(*facts, self.tf32) if self.target.is_gpu else guess_cpu.guess(*facts)

        wanted = groups.fitted_config(plain, self.kernel, hints, self.target)
        return {
            name: min(values, key=lambda value: abs(value - wanted.get(name, values[0])))
            for name, values in self.choices.items()
            if name in wanted or name not in DEFAULTS
        }

    def schedule(self, config: Config, sizes: Sizes, bounded: bool = True) -> Schedule:
        """It serves all sizes up to the tops of these buckets, or unless it is `bounded` all sizes."""
        config = {name: DEFAULTS[name] for name in self.choices if name in DEFAULTS} | dict(config)
        bounds = {s: (s.range[0], bucket(sizes[s])) for s in self.kernel.symbols if bounded}
        if isinstance(self.kernel, Bundle):
            made = schedule_bundle(self.kernel, self._forms, config, self.target, bounds)
        elif isinstance(geometry := self._hinted(sizes), HeldGeometry):
            made = schedule_held(geometry, config, self.target, bounds)
        elif isinstance(geometry, LoopGeometry):
            made = schedule_loop(geometry, config, self.target, bounds, self.tf32)
        else:
            apart = config.get("vendor") and not self.guards and self._by_vendor(config, sizes, bounds)
            made = apart or schedule(geometry, config, self.target, bounds, self.tf32)
        if guess_gpu.has_float8(self.target) and any(x.dtype.is_float8 for x in self.kernel.graph.nodes):
            made = made.with_launches(lambda x: replace(x, options={**x.options, "float8": 1}))
        outputs = made.buffers[len(self.kernel.inputs) :]
        pairs = {(outputs[output], made.buffers[read]) for output, read in self.aliases}
        return made.with_launches(lambda x: x.aliasing(pairs)).guarded(self.guards)

    def _by_vendor(self, config: Config, sizes: Sizes, bounds: Bounds) -> Schedule | None:
        """`config` is for the launches that run if the GEMM declines."""
        kernel = cast(Fused, self.kernel)
        buffers = kernel_buffers(kernel)
        own = tuple(buffers.values())

        @cache
        def scheduled(part: Fused) -> Schedule:
            for x in (*part.inputs, *part.outputs):
                buffers.setdefault(x, Buffer("between", x.dtype, x.size))
            space = Space(part, self.target, self.tf32)
            tiles = config if part.contraction else space.guess(sizes)
            return schedule(
                cast(Geometry, space._hinted(sizes)), tiles, self.target, bounds, space.tf32, buffers
            )

        parts = taken_apart(
            kernel, Hints(sizes), bool(self.aliases), lambda x: bool(as_gemm(x, scheduled(x)))
        )
        if parts is None:
            return None
        launches = {part: scheduled(part).launches[0] for part in parts}
        calls = {x: call for part, x in launches.items() if (call := as_gemm(part, scheduled(part)))}
        scratch = (buffers[x] for part in parts for x in part.outputs if x not in kernel.outputs)
        return Schedule(tuple(launches.values()), own, tuple(scratch), calls)
