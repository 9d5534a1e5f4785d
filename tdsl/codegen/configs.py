"""Each family's config space, and the config to use when nothing has been measured."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from tdsl.codegen import guess_cpu, guess_gpu
from tdsl.codegen.geometry import Geometry, contraction
from tdsl.codegen.loops import LoopGeometry, schedule_loop
from tdsl.codegen.schedule import Bounds, Config, Schedule, schedule, schedule_batch
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import power_of_two
from tdsl.ir.dtypes import DType
from tdsl.ir.kernel import Aliases, Kernel
from tdsl.ir.sizes import Sym


def _powers(first: int, last: int) -> tuple[int, ...]:
    return tuple(1 << n for n in range(first.bit_length() - 1, last.bit_length()))


def bucket(size: int) -> int:
    """The power of two that stands for `size`, and for every size down to half of it."""
    return power_of_two(size)


def bucket_bounds(sizes: Mapping[Sym, int]) -> Bounds:
    """Bounds for which a schedule serves the buckets of `sizes`, and every smaller size."""
    return {symbol: (symbol.range[0], bucket(size)) for symbol, size in sizes.items()}


class Space:
    """The ways to run one kernel on one target."""

    def __init__(self, kernel: Kernel, target: Target, tf32: bool = False, aliases: Aliases = ()) -> None:
        self.kernel = kernel
        self.target = target
        self.aliases = aliases
        self.tf32 = tf32 and kernel.family in ("contract", "attend", "loop")

    @cached_property
    def geometry(self) -> Geometry | LoopGeometry:
        kernel = self.kernel
        return (
            LoopGeometry(kernel) if kernel.loop else Geometry(kernel.batch.whole if kernel.batch else kernel)
        )

    @cached_property
    def choices(self) -> Mapping[str, tuple[int, ...]]:
        """The values of each parameter. Any combination is right, though it may be too large to compile.

        outer, inner   elements in a tile of the axes that are kept, and of those that are reduced
        lane           the most of `outer` that the innermost axis takes
        m, n, k        a contraction's tile
        dot            1 for matrix instructions; 0 for a product and a sum, which suits few rows
        d              the tile of the axis that attention's scores sum over
        turn           1 puts attention's rows in a CPU's lanes
        split          programs that share one reduction
        rows, side     a loop's tile of its batch; on a GPU, the tile of its contractions
        """
        gpu = self.target.is_gpu
        largest = 16384 if gpu else 65536
        choices: dict[str, tuple[int, ...]] = {"warps": (1, 2, 4, 8, 16)} if gpu else {"prefetch": (0, 1)}
        if isinstance(self.geometry, LoopGeometry):
            dtypes = {node.dtype for stage in self.geometry.products if (node := contraction(stage.kernel))}
            choices |= {"dot": (0, 1) if dtypes and all(map(self._has_dots, dtypes)) else (0,)}
            choices |= {"rows": _powers(1, 1024), "inner": _powers(256, largest)}
            stages = (1,) if self.geometry.products else (1, 2, 4, 8)
            return choices | ({"side": _powers(16, 128), "stages": stages} if gpu else {})
        if (node := contraction(self.kernel)) is not None:
            choices |= {"dot": (0, 1) if self._has_dots(node.dtype) else (0,), "split": _powers(1, 64)}
            if self.kernel.family == "attend":
                choices |= {"d": _powers(16, 256)} | ({} if gpu else {"turn": (0, 1)})
            choices |= {"m": _powers(1, 512), "n": _powers(1, 4096), "k": _powers(4, 4096)}
            return choices | ({"stages": (1, 2, 3, 4, 5), "group": (1, 4, 8)} if gpu else {})
        choices |= {"outer": _powers(1, largest), "lane": _powers(1, largest)}
        if self.kernel.family != "map":
            choices["inner"] = _powers(1, largest)
        if self.kernel.family == "reduce":
            choices["split"] = _powers(1, 512)
        return choices

    def _has_dots(self, dtype: DType) -> bool:
        return dtype.is_float and not (self.target.is_gpu and dtype.itemsize == 8)

    def admits(self, config: object) -> bool:
        return (
            isinstance(config, Mapping)
            and config.keys() == self.choices.keys()
            and all(type(value) is int and value in self.choices[name] for name, value in config.items())
        )

    def guess(self, sizes: Mapping[Sym, int]) -> Config:
        """Depends only on the buckets of `sizes`."""
        buckets = {symbol: bucket(size) for symbol, size in sizes.items()}
        wanted = (guess_gpu if self.target.is_gpu else guess_cpu).guess(self, buckets)
        return {
            name: min(values, key=lambda value: abs(value - wanted.get(name, values[0])))
            for name, values in self.choices.items()
        }

    def schedule(self, config: Config, bounds: Bounds) -> Schedule:
        if isinstance(self.geometry, LoopGeometry):
            made = schedule_loop(self.geometry, config, self.target, bounds, self.tf32)
        elif self.kernel.batch:
            made = schedule_batch(self.kernel, config, self.target)
        else:
            made = schedule(self.geometry, config, self.target, bounds, self.tf32)
        outputs = made.buffers[len(self.kernel.inputs) :]
        pairs = {(outputs[output], made.buffers[read]) for output, read in self.aliases}
        return replace(made, launches=tuple(launch.aliasing(pairs) for launch in made.launches))
