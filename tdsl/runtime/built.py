"""A kernel under one config, compiled and ready to be bound to sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from tdsl.codegen.configs import Space, bucket_bounds
from tdsl.codegen.schedule import Config, Schedule
from tdsl.ir.errors import CacheMiss, CompileError
from tdsl.ir.sizes import Sym, evaluate
from tdsl.runtime.backend import Binary, Variant
from tdsl.runtime.binaries import Binaries


@dataclass(frozen=True)
class Draft:
    """A config's launches, for every size in the buckets of those that it was made for."""

    space: Space
    config: Config
    schedule: Schedule
    #: The symbols that are promised to be multiples of 16: all that matter, or none.
    aligned: frozenset[Sym] = frozenset()

    @property
    def variants(self) -> list[Variant]:
        return [
            Variant(launch, frozenset(i for i, symbol in enumerate(launch.symbols) if symbol in self.aligned))
            for launch in self.schedule.launches
        ]

    def scratch_bytes(self, sizes: Mapping[Sym, int]) -> int:
        return sum(evaluate(buffer.size, sizes) * buffer.dtype.itemsize for buffer in self.schedule.scratch)


def draft(space: Space, config: Config, sizes: Mapping[Sym, int]) -> Draft:
    aligning = space.geometry.aligning if space.target.is_gpu else frozenset()
    aligned = aligning if all(sizes[symbol] % 16 == 0 for symbol in aligning) else frozenset()
    return Draft(space, config, space.schedule(config, bucket_bounds(sizes)), aligned)


@dataclass(frozen=True)
class Built:
    config: Config
    schedule: Schedule
    binaries: tuple[Binary, ...]

    def bind(self, sizes: Mapping[Sym, int]) -> list[Callable[..., None]]:
        """For each launch, a function of its context and its buffers."""
        return [
            binary.bind(
                evaluate(launch.programs, sizes),
                [sizes[symbol] for symbol in launch.symbols],
                [evaluate(buffer.size, sizes) for buffer in launch.buffers],
                torch.get_num_threads(),
            )
            for launch, binary in zip(self.schedule.launches, self.binaries)
        ]


def build(
    drafts: Sequence[Draft], binaries: Binaries, save: bool = True
) -> list[Built | CompileError | CacheMiss]:
    """Compiles all of them at once."""
    results = iter(binaries.get([variant for one in drafts for variant in one.variants], save))
    built: list[Built | CompileError | CacheMiss] = []
    for one in drafts:
        parts = [next(results) for _ in one.schedule.launches]
        failure = next((part for part in parts if isinstance(part, CompileError | CacheMiss)), None)
        loaded = tuple(part for part in parts if not isinstance(part, CompileError | CacheMiss))
        built.append(failure or Built(one.config, one.schedule, loaded))
    return built
