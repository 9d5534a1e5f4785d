"""What `lower` gives: a program's kernels for one target and one set of sizes, to read or to compile."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tdsl.autotune.model import moved_bytes
from tdsl.autotune.tuner import Tuner
from tdsl.codegen.configs import Space
from tdsl.codegen.schedule import Config
from tdsl.ir import Location, Size, Sizes, Sym, sizes
from tdsl.ir.kernel import Kernel
from tdsl.ir.tile import Launch
from tdsl.passes import pipeline
from tdsl.runtime.backend import Backend, Resources
from tdsl.runtime.built import Draft, draft
from tdsl.runtime.storage import Storage


@dataclass(frozen=True)
class PlannedKernel:
    """One launch."""

    name: str
    source: str = field(repr=False)
    config: Config
    locations: tuple[Location, ...]
    bytes_moved: int
    launch: Launch = field(repr=False)
    step: Draft = field(repr=False)


def _bytes(count: int) -> str:
    power = min((count.bit_length() - 1) // 10, 4)
    return f"{count} B" if power <= 0 else f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB"


@dataclass(frozen=True, repr=False)
class Plan:
    name: str
    tf32: Callable[[Kernel], bool]
    storage: Storage
    backend: Backend
    tuner: Tuner
    sizes: Sizes
    assumed: tuple[Sym, ...]  # sizes that were not given, and have a nominal value
    #: Writes a plan as a module. It knows the function's arguments and results, which a graph does not.
    exporter: Callable[[Plan, Path], None] | None = None
    #: Those of the arguments whose strides no kernel takes, which a call copies first.
    copied_bytes: int = 0

    @cached_property
    def steps(self) -> list[Draft]:
        target, storage = self.backend.target, self.storage
        spaces = (
            Space(x, target, self.tf32(x), storage.aliases(x), len(storage.guards[x]))
            for x in storage.kernels
        )
        return [draft(space, self.tuner.config(space, self.sizes), self.sizes) for space in spaces]

    @cached_property
    def kernels(self) -> list[PlannedKernel]:
        return [
            PlannedKernel(
                launch.name,
                self.backend.source(launch),
                dict(step.config),
                step.space.kernel.locations,
                self._moved(launch, self.storage.runs[step.space.kernel]),
                launch,
                step,
            )
            for step in self.steps
            for launch in step.schedule.launches
        ]

    def _moved(self, launch: Launch, runs: Size) -> int:
        """A loop's step counts each time, but only for the part of each buffer that it can touch."""
        if runs == 1:
            return sizes.byte_count(launch.buffers, self.sizes)
        return sizes.evaluate(runs, self.sizes) * moved_bytes(launch, self.sizes)

    @property
    def bytes_moved(self) -> int:
        """The distinct inputs and outputs of each launch and library call, and both sides of each copy."""
        calls = (
            sizes.evaluate(self.storage.runs[call], self.sizes) * sizes.byte_count([view.memory], self.sizes)
            for call in self.storage.calls
            for view in call.views
        )
        return sum(kernel.bytes_moved for kernel in self.kernels) + sum(calls) + 2 * self.copied_bytes

    @property
    def peak_bytes(self) -> int:
        """The most that live intermediates and results hold at one time."""
        scratch = (sizes.byte_count(step.schedule.scratch, self.sizes) for step in self.steps)
        return self.storage.peak_bytes(self.sizes) + max(scratch, default=0)

    @property
    def kept_bytes(self) -> int:
        """What is computed once from constant weights, and held for as long as they are."""
        return sizes.byte_count(self.storage.flow.kept, self.sizes)

    def compile(self) -> list[Resources]:
        """What each kernel needs of the device, which need not be present."""
        builds = self.tuner.build(self.steps)
        return [binary.resources for built in builds for binary in built.binaries]

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes a module that needs only torch and triton, with one function named like the jitted one."""
        assert self.exporter is not None
        self.exporter(self, Path(path))

    def summary(self) -> Iterator[str]:
        given = [f"{s} = {n}{' (assumed)' if s in self.assumed else ''}" for s, n in self.sizes.items()]
        yield ", ".join([f"{self.name} for {self.backend.target.name}", *given])
        count = f"{len(self.kernels)} kernel{'' if len(self.kernels) == 1 else 's'}"
        yield f"{count}, {_bytes(self.bytes_moved)} moved, {_bytes(self.peak_bytes)} at the peak"
        if kept := self.storage.flow.kept:
            yield f"{_bytes(self.kept_bytes)} kept between calls, made from the constant weights"
        yield f"optional passes: {', '.join(pipeline.optional_names())}"
        for number, kernel in enumerate(self.kernels):
            fused = kernel.step.space.kernel
            config = " ".join(f"{name}={value}" for name, value in kernel.config.items())
            yield f"\n[{number}] {kernel.name}: {fused.family}, {_bytes(kernel.bytes_moved)}, {config}"
            yield from (f"    {place}  {place.text}".rstrip() for place in kernel.locations)
            yield from (f"    not fused with {place}: {why}" for place, why in dict.fromkeys(fused.refusals))
            if fused in self.storage.preparing:
                results = ", ".join(node.type for node in fused.outputs if node in kept)
                yield f"    runs once for each set of weights{results and f', and keeps {results}'}"
            if kernel.launch in kernel.step.schedule.calls:
                yield "    runs on the vendor's GEMM, which was faster"
        for call in self.storage.calls:
            yield f"\nlibrary call: {call.name}\n    {call.node.location}  {call.node.location.text}".rstrip()

    def __str__(self) -> str:
        sources = dict.fromkeys(kernel.source for kernel in self.kernels)
        return "\n".join([*self.summary(), "", *sources])

    def __repr__(self) -> str:
        return f"<Plan of {self.name} for {self.backend.target.name}: {len(self.kernels)} kernels>"
