"""A kernel under one config, compiled and ready to be bound to sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import length_hint
from typing import Any

from tdsl.codegen.configs import Space
from tdsl.codegen.schedule import Config, Schedule
from tdsl.ir import Sizes, Sym
from tdsl.ir.sizes import evaluator
from tdsl.runtime.backend import Binary, Variant
from tdsl.runtime.binaries import Binaries, Failure

#: The work, in additions, below which waking a CPU's other threads costs more than it saves.
_WORTH_THREADS = 200_000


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


def aligned_symbols(space: Space, sizes: Sizes) -> frozenset[Sym]:
    aligning = space.geometry.aligning if space.target.is_gpu else frozenset()
    return aligning if all(sizes[symbol] and sizes[symbol] % 16 == 0 for symbol in aligning) else frozenset()


def draft(space: Space, config: Config, sizes: Sizes) -> Draft:
    return Draft(space, config, space.schedule(config, sizes), aligned_symbols(space, sizes))


@dataclass(frozen=True)
class Built(Draft):
    binaries: tuple[Binary, ...] = ()

    @cached_property
    def _evaluate(self) -> Callable[..., tuple[int, ...]]:
        geometry = self.space.geometry
        needed = [geometry.work]
        for launch in self.schedule.launches:
            needed += (launch.programs, *(buffer.size for buffer in launch.buffers))
        return evaluator(needed, self.space.kernel.symbols)

    def work(self, sizes: Sizes) -> int:
        """Roughly, in additions."""
        return self._evaluate(*(sizes[symbol] for symbol in self.space.kernel.symbols))[0]

    def bind(self, sizes: Sizes) -> list[Callable[..., None]]:
        """For each launch, a function of its context and its buffers."""
        numbers = iter(self._evaluate(*(sizes[symbol] for symbol in self.space.kernel.symbols)))
        threads = self.space.target.units if next(numbers) > _WORTH_THREADS else 1
        return [
            binary.bind(
                next(numbers),
                [sizes[symbol] for symbol in launch.symbols],
                [next(numbers) for _ in launch.buffers],
                threads,
            )
            for launch, binary in zip(self.schedule.launches, self.binaries)
        ]


def build(
    drafts: Iterable[Draft], binaries: Binaries, save: bool = True, count: int = 0
) -> list[Built | Failure]:
    """Compiles all of them at once. Drafts that are made as they are asked for come with their `count`."""
    made: list[Draft] = []

    def variants() -> Iterator[Variant]:
        for one in drafts:
            made.append(one)
            yield from one.variants

    results = iter(binaries.get(variants(), length_hint(drafts, count), save))
    built: list[Built | Failure] = []
    for one in made:
        parts: list[Any] = [next(results) for _ in one.schedule.launches]
        failures = [part for part in parts if isinstance(part, Failure)]
        built.append(failures[0] if failures else Built(**vars(one), binaries=tuple(parts)))
    return built
