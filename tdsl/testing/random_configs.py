"""A jitted function whose kernels are built in any way that is legal, for the fuzzer."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tdsl.autotune.tuner import Tuner
from tdsl.codegen.c.joining import joinable
from tdsl.codegen.configs import Space
from tdsl.codegen.schedule import Config
from tdsl.codegen.target import Target
from tdsl.compiler import Program
from tdsl.function.jit import Function
from tdsl.ir import Graph, Size, Sizes
from tdsl.ir import sizes as symbolic
from tdsl.ir.hints import CPU, GPU, Rates
from tdsl.runtime import choose, cpu
from tdsl.runtime.backend import Backend, Binary, Variant
from tdsl.runtime.binaries import Binaries, Failure
from tdsl.runtime.built import Built, Draft, build, draft

#: What the interpreter's kernels must also compile for, since it accepts code that the compiler rejects.
GPU_TARGET = "cuda:90"
#: Small tiles make small tensors have tails, loops and splits.
_LARGEST_TILE, _LARGEST_SPLIT = 64, 4
#: The interpreter takes about a millisecond for each tile, and the emulator does not take much less.
_MOST_INTERPRETED_TILES, _MOST_GPU_TILES = 48, 4096
#: For the C compiler: no optimising, and the header's functions are called rather than inlined.
#: Without optimising, gcc 12 crashes on widening 16 integers that are not in a register.
_QUICKLY = (
    "-O0",
    "-Dalways_inline=unused",
    "-D__builtin_convertvector(x,t)=({register __auto_type held_ = (x); __builtin_convertvector(held_, t);})",
)
#: A GPU's code is unrolled over a thread's share of a tile, and can take minutes to compile.
_MOST_PER_THREAD = 32


@dataclass(frozen=True)
class Choices:
    #: For the configs, the rates, the width of offsets and the instruction set; 0 takes the untuned ones.
    seed: int = 0
    #: Whether each contraction that can go to the vendor's GEMM does.
    vendor: bool = False


def _rates(choices: Choices, usual: Rates) -> Rates:
    """Mostly ones at which small values are planned as large ones are, and for either kind of target."""
    if choices.seed % 4 == 0:
        return usual
    other = GPU if usual is CPU else CPU
    return (other if choices.seed % 4 == 3 else usual)._replace(launch=0, tile=4, room=1024)


class _RandomTuner(Tuner):
    choices = Choices()

    def config(self, space: Space, sizes: Sizes) -> Config:
        return self._drawn(space, space.own(sizes)).config

    def prepare(self, spaces: Sequence[Space], sizes: Sizes, runs: Sequence[Size] = ()) -> list[Built]:
        drafts = [self._draft(space, space.own(sizes)) for space in spaces]
        builders = [self.binaries]
        if self.backend.name == "interpret" and self.settings.tune != "off":
            gpu = choose.backend_for_target(GPU_TARGET)
            builders.insert(0, Binaries(gpu, self.settings.cache_dir, self.counts))
        for binaries in builders:
            results = build(drafts, binaries, save=False)
            if failure := next((x for x in results if isinstance(x, Exception)), None):
                raise failure
        return [x for x in results if isinstance(x, Built)]

    def _drawn(self, space: Space, sizes: Sizes) -> Draft:
        chance = random.Random(f"{self.choices.seed} {space.kernel.family} {len(space.kernel.nodes)}")
        most = _MOST_GPU_TILES if self.settings.backend == "triton" else _MOST_INTERPRETED_TILES
        for _ in range(12 if self.choices.seed else 0):
            one = draft(space, _any_config(space, chance), sizes)
            if not space.target.is_gpu or (
                _tiles(one, sizes) <= most and _per_thread(one) <= _MOST_PER_THREAD
            ):
                return one
        return draft(space, space.guess(sizes), sizes)

    def _draft(self, space: Space, sizes: Sizes) -> Draft:
        one = self._drawn(space, sizes)
        gemm = {**one.config, "dot": 1, "m": 16, "n": 16, "k": 16, "split": 1, "vendor": 1}
        if self.choices.vendor and self.backend.native and space.admits(gemm):
            one = other if (other := draft(space, gemm, sizes)).schedule.calls else one
        if self.choices.seed % 8 == 7:
            return replace(one, schedule=one.schedule.with_launches(lambda x: replace(x, wide=True)))
        return one


def _any_config(space: Space, chance: random.Random) -> Config:
    config = {}
    for name, values in space.choices.items():
        small = [x for x in values if x <= (_LARGEST_SPLIT if name in ("split", "warps") else _LARGEST_TILE)]
        if name != "vendor":
            config[name] = chance.choice([*small, 1] if name == "split" else small or values[:1])
    return config


def _tiles(one: Draft, sizes: Sizes) -> int:
    launch = next(x for x in one.schedule.launches if not x.name.endswith("_survey"))
    if launch.jobs:
        return symbolic.evaluate(launch.programs, sizes)
    axes = {axis.order: axis for axis in launch.axes[::-1]}  # without those that stand in
    return math.prod(max(symbolic.evaluate(a.tiles, sizes), 1) for a in axes.values() if a.extent != a.tile)


def _per_thread(one: Draft) -> float:
    values = (value for launch in one.schedule.launches for value in launch.values)
    tiles = (
        math.prod(a.tile for a in v.param) / 16 if v.op == "dot" else math.prod(a.tile for a in v.axes)
        for v in values
    )
    return max(tiles, default=1) / (one.config["warps"] * one.space.target.warp_size)


#: By the compiler's flags and the source.
_known: dict[tuple[tuple[str, ...], str], Binary] = {}


class _Together(Binaries):
    """Compiles all of a program's C kernels in one run, which halves the cost. Keeps nothing on disk."""

    backend: cpu.CpuBackend

    def get(self, variants: Iterable[Variant], count: int, save: bool = True) -> list[Binary | Failure]:
        flags = self.backend.instructions.flags
        wanted = [(self.backend.source(variant.launch, anonymous=True), variant) for variant in variants]
        missing = {text: variant for text, variant in wanted if (flags, text) not in _known}
        for texts in joinable({text: text for text in missing}):
            for text, files in zip(texts, self.backend.compile_together(texts, "of a random program")):
                _known[flags, text] = self.backend.load(missing[text], files)
        return [_known[flags, text] for text, _ in wanted]


class _RandomProgram(Program):
    choices = Choices()

    def rates(self, target: Target) -> Rates:
        return _rates(self.choices, super().rates(target))

    def tuner(self, backend: Backend) -> Tuner:
        tuner = _RandomTuner(backend, self.settings, self.counts)
        tuner.choices = self.choices
        if backend.name == "cpu":
            chance, known = random.Random(self.choices.seed), cpu.host_instruction_sets()
            chosen = chance.choice([*known[:1] * 5, *known])
            # Our source is under test more than the compiler's optimiser, which takes most of the time.
            chosen = replace(chosen, flags=(*chosen.flags, *chance.choice([(), *[_QUICKLY] * 7])))
            tuner.binaries = _Together(cpu.CpuBackend(chosen), self.settings.cache_dir, self.counts)
        return tuner


class RandomFunction(Function):
    choices = Choices()

    @property
    def saving_rates(self) -> Rates:
        return _rates(self.choices, GPU)

    def _compiled(self, graph: Graph, suffix: str, donated: tuple[int, ...] = ()) -> Program:
        program = _RandomProgram(graph, self.__name__, self.settings, self.counts, donated=donated)
        program.choices = self.choices
        return program
