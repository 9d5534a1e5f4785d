"""Chooses each kernel's config as the `tune` policy says, and has it compiled."""

from __future__ import annotations

import itertools
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tdsl.autotune import misses
from tdsl.autotune.model import predict
from tdsl.autotune.results import Results, distance, same_buckets, size_list
from tdsl.autotune.search import Search, Winner
from tdsl.autotune.store import Entry
from tdsl.codegen.configs import Space
from tdsl.codegen.schedule import Config
from tdsl.ir import Hints, Sizes, bucket
from tdsl.ir.errors import CacheMiss, CompileError
from tdsl.ir.sizes import byte_count
from tdsl.runtime import forks
from tdsl.runtime.backend import Backend
from tdsl.runtime.binaries import Binaries
from tdsl.runtime.built import Built, Draft, aligned_symbols, build, draft
from tdsl.runtime.counts import Counts
from tdsl.runtime.jobs import Overrun
from tdsl.runtime.settings import Settings

#: The seconds that one search may take.
BUDGETS = {"quick": 2.0, "full": 15.0}
#: A kernel that the model thinks faster than this would not repay the search: on a CPU, and on a GPU.
_TOO_SMALL = {"quick": (50e-6, 6e-6), "full": (5e-6, 2.5e-6)}
#: Without a search, an entry serves sizes up to this many doublings away.
_NEAR = 2.0
_SHRINKING = ("stages", "k", "n", "m", "stages", "k", "inner", "outer")

_log = logging.getLogger("tdsl.autotune")
#: Two searches at once would spoil each other's timings.
_searching = forks.lock()
_recorded: list[Request] | None = None


@dataclass(frozen=True)
class Request:
    """A kernel that some call needs."""

    tuner: Tuner
    space: Space
    sizes: Sizes


@contextmanager
def recording() -> Iterator[list[Request]]:
    """Lists the kernels that calls on any thread prepare meanwhile. None is searched, and none is frozen."""
    global _recorded
    _recorded = []
    try:
        yield _recorded
    finally:
        _recorded = None


class Tuner:
    def __init__(self, backend: Backend, settings: Settings, counts: Counts) -> None:
        self.backend, self.settings, self.counts = backend, settings, counts
        self.results = Results(backend, settings)
        self.binaries = Binaries(backend, settings.cache_dir, counts)
        # By kernel and buckets, so that a new size reads no file and prints no source.
        self._entries: dict[object, list[Entry]] = {}
        self._built: dict[object, Built] = {}

    def config(self, space: Space, sizes: Sizes) -> Config:
        """What a call would use if it did not search."""
        sizes = space.own(sizes)
        entries = self.serving(space, sizes, self.settings.tune)
        return entries[0].config if entries else self.guess(space, sizes)

    def build(self, drafts: Sequence[Draft]) -> list[Built]:
        built = []
        for one in build(drafts, self.binaries):
            if isinstance(one, Exception):
                raise CompileError(str(one))
            built.append(one)
        return built

    def prepare(self, spaces: Sequence[Space], sizes: Sizes) -> list[Built]:
        """Each kernel, tuned as far as the policy allows."""
        recorded = _recorded
        policy = self.settings.tune if recorded is None and self.backend.native else "off"
        keys, pending = [], {}
        for space in spaces:
            own = space.own(sizes)
            if recorded is not None:
                recorded.append(Request(self, space, own))
            place = (space, *map(bucket, own.values()))
            if place not in self._entries:
                self._search_if_worthwhile(space, own, policy)
                self._entries[place] = self.serving(space, own, policy)
            entries = self.results.nearest_first(self._entries[place], size_list(space, own))
            keys.append((place, entries[0].place if entries else None, aligned_symbols(space, own)))
            if keys[-1] not in self._built:
                pending[keys[-1]] = (space, sizes, self.configs(space, own, entries))
        if pending:
            binaries = Binaries(self.backend, self.settings.cache_dir, self.counts, policy == "frozen")
            found = self._first_that_build(list(pending.values()), binaries, save=recorded is None)
            self._built.update(zip(pending, found))
        return [self._built[key] for key in keys]

    def fits(self, one: Draft, sizes: Sizes) -> bool:
        """Whether its scratch is within the limit, for every size in these buckets."""
        limit = self.settings.workspace_limit
        return limit is None or byte_count(one.schedule.scratch, Hints(sizes).buckets) <= limit

    def _allows(self, space: Space, config: Config, sizes: Sizes) -> bool:
        return self.settings.workspace_limit is None or self.fits(draft(space, config, sizes), sizes)

    def usable(self, space: Space, sizes: Sizes, local: bool = True) -> list[Entry]:
        """The kernel's entries within the workspace limit, best suited first."""
        entries = self.results.entries(space, sizes, local) if self.backend.native else []
        return [entry for entry in entries if self._allows(space, entry.config, sizes)]

    def serving(self, space: Space, sizes: Sizes, policy: str) -> list[Entry]:
        """The entries that a call may use, best first."""
        wanted, entries = size_list(space, sizes), self.usable(space, sizes)
        found = [entry for entry in entries if same_buckets(entry.sizes, wanted)]
        if found or policy != "off":
            return found
        return [entry for entry in entries[:1] if distance(entry.sizes, wanted) <= _NEAR]

    def guess(self, space: Space, sizes: Sizes) -> Config:
        config = space.guess(sizes)
        while config.get("split", 1) > 1 and not self._allows(space, config, sizes):
            config = {**config, "split": config["split"] // 2}
        return config

    def configs(self, space: Space, sizes: Sizes, entries: Sequence[Entry] = ()) -> Iterator[Config]:
        """By preference: the entries', the guess, and smaller ones for a GPU that cannot hold that."""
        yield from (entry.config for entry in entries)
        config = self.guess(space, sizes)
        yield config
        for name in _SHRINKING if space.target.is_gpu else ():
            if name in config and (position := space.choices[name].index(config[name])):
                config = {**config, name: space.choices[name][position - 1]}
                yield config

    def _first_that_build(
        self, kernels: Sequence[tuple[Space, Sizes, Iterator[Config]]], binaries: Binaries, save: bool = True
    ) -> list[Built]:
        firsts = build(
            [draft(space, next(configs), sizes) for space, sizes, configs in kernels], binaries, save
        )
        found = []
        for (space, sizes, configs), first in zip(kernels, firsts):
            others = (build([draft(space, config, sizes)], binaries, save)[0] for config in configs)
            tried = itertools.chain([first], others)
            built = next((one for one in tried if isinstance(one, Built | Overrun)), first)
            if isinstance(built, CacheMiss):
                raise _miss(space, sizes, self.settings)
            if not isinstance(
                built, Built
            ):  # threads share a compiler's error, and must not share a traceback
                raise CompileError(str(built))
            found.append(built)
        return found

    def untuned(self, space: Space, sizes: Sizes) -> Built:
        return self._first_that_build([(space, sizes, self.configs(space, sizes))], self.binaries)[0]

    def worthwhile(self, space: Space, sizes: Sizes, policy: str) -> bool:
        schedule = draft(space, self.guess(space, sizes), sizes).schedule
        return predict(schedule, sizes, space.target) >= _TOO_SMALL[policy][space.target.is_gpu]

    def _search_if_worthwhile(self, space: Space, sizes: Sizes, policy: str) -> None:
        if policy not in BUDGETS or self.results.kind is None or self.backend.capturing():
            return
        budget = BUDGETS[policy]

        def settled() -> bool:
            # To a quick call any entry is a hit, however brief the search that made it.
            entries, wanted = self.usable(space, sizes), budget * (policy == "full")
            return any(self.results.settles(entry, space, sizes, wanted) for entry in entries)

        if settled() or not self.worthwhile(space, sizes, policy):
            return
        with _searching:
            if not settled() and (outcome := self.search(space, sizes, budget)):
                trouble = self.results.save(space, self.entry(space, sizes, outcome, budget), shared=False)
                if trouble:
                    warnings.warn(f"tdsl cannot keep a tuning result: {trouble}", stacklevel=1)

    def entry(self, space: Space, sizes: Sizes, outcome: Winner, budget: float) -> Entry:
        tuned, untuned = (float(f"{x * 1e6:.4g}") for x in (outcome.seconds, outcome.untuned_seconds))
        config, units = dict(outcome.config), self.results.units
        return Entry(size_list(space, sizes), units, config, tuned, untuned, round(budget, 2))

    def search(self, space: Space, sizes: Sizes, seconds: float) -> Winner | None:
        """None if it fails, as when there is no room for a second copy of the kernel's data."""
        deadline = time.monotonic() + seconds if seconds > 0 else None
        untuned = self.untuned(space, sizes)
        starts = [entry.config for entry in self.usable(space, sizes)[:3]]
        self.counts.tunings += 1
        try:
            with torch.no_grad():
                search = Search(space, sizes, self.binaries, lambda one: self.fits(one, sizes))
                outcome = search.run(untuned, starts, deadline)
        except Exception as error:  # the call can do without
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            warnings.warn(f"tdsl leaves {space.kernel.name} untuned, after {reason}", stacklevel=1)
            return None
        for dropped in outcome.dropped:
            message = f"{space.kernel.name}: dropped {dict(dropped.config)}, because {dropped.reason}"
            _log.info(message)
            if dropped.wrong:
                warnings.warn(f"tdsl's tuner, on {message}", stacklevel=1)
        return outcome


def _miss(space: Space, sizes: Sizes, settings: Settings) -> CacheMiss:
    values = " ".join(f"{symbol}={size}" for symbol, size in sizes.items())
    problem = f'tune="frozen", but {settings.cache_dir} has no binary of {space.kernel.name} {values}'
    return misses.miss(problem.rstrip(), next(iter(space.kernel.locations), None))
