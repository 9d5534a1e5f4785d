"""Chooses each kernel's config as the `tune` policy says, and has it compiled."""

from __future__ import annotations

import itertools
import logging
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tdsl.autotune import budget, misses
from tdsl.autotune.model import predict
from tdsl.autotune.results import Results, distance, same_buckets, size_list
from tdsl.autotune.search import Search, Winner
from tdsl.autotune.store import Entry
from tdsl.codegen.configs import Space
from tdsl.codegen.schedule import Config
from tdsl.ir import Hints, Size, Sizes, bucket
from tdsl.ir.errors import CacheMiss, CompileError
from tdsl.ir.sizes import byte_count, evaluate
from tdsl.runtime import forks, progress
from tdsl.runtime.backend import Backend
from tdsl.runtime.binaries import Binaries
from tdsl.runtime.built import Built, Draft, aligned_symbols, build, draft
from tdsl.runtime.counts import Counts
from tdsl.runtime.jobs import OutOfTime, Overrun
from tdsl.runtime.settings import Settings

#: The seconds that one search may take.
BUDGETS = {"quick": 2.0, "full": 15.0}
#: A kernel that the model thinks faster than this would not repay the search: on a CPU, and on a GPU.
_TOO_SMALL = {"quick": (50e-6, 6e-6), "full": (5e-6, 2.5e-6)}
#: A quick search is not begun unless the call has this many seconds left, and time for so many runs.
_FEWEST_SECONDS, _FEWEST_RUNS = 1.0, 16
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
    #: How often the call runs it.
    runs: int = 1


@contextmanager
def recording() -> Iterator[list[Request]]:
    """Lists the kernels that calls on any thread prepare meanwhile. None is searched, and none is frozen."""
    global _recorded
    _recorded = []
    try:
        yield _recorded
    finally:
        _recorded = None


def is_recording() -> bool:
    return _recorded is not None


class Tuner:
    def __init__(self, backend: Backend, settings: Settings, counts: Counts) -> None:
        self.backend, self.settings, self.counts = backend, settings, counts
        self.results = Results(backend, settings)
        self.binaries = Binaries(backend, settings.cache_dir, counts)
        # By kernel and buckets, so that a new size reads no file and prints no source.
        self._entries: dict[object, list[Entry]] = {}
        self._built: dict[object, Built] = {}
        self._considered: set[object] = set()  # for a search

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

    def prepare(self, spaces: Sequence[Space], sizes: Sizes, runs: Sequence[Size] = ()) -> list[Built]:
        """Each kernel, tuned as far as the policy allows. `runs` says how often a call runs each."""
        recorded = _recorded
        policy = self.settings.tune if recorded is None and self.backend.native else "off"
        counts = [evaluate(count, sizes) for count in runs] or [1] * len(spaces)
        if recorded is not None:
            recorded += (Request(self, space, space.own(sizes), n) for space, n in zip(spaces, counts))
        builds = self._as_things_stand(spaces, sizes, policy, save=recorded is None)
        if policy not in BUDGETS or self.results.kind is None:
            return builds
        places = [_place(space, sizes) for space in spaces]
        new = [n for n, place in enumerate(places) if place not in self._considered]
        if new and not self.backend.capturing():
            self._search_all([(builds[n], counts[n]) for n in new if counts[n]], sizes, policy)
            self._considered.update(places)
        return self._as_things_stand(spaces, sizes, policy) if new else builds

    def _as_things_stand(
        self, spaces: Sequence[Space], sizes: Sizes, policy: str, save: bool = True
    ) -> list[Built]:
        keys, pending = [], {}
        for space in spaces:
            own, place = space.own(sizes), _place(space, sizes)
            if place not in self._entries:
                self._entries.setdefault(place, self.serving(space, own, policy))
            entries = self.results.nearest_first(self._entries[place], size_list(space, own))
            keys.append((place, entries[0].place if entries else None, aligned_symbols(space, own)))
            if keys[-1] not in self._built:
                pending[keys[-1]] = (space, sizes, self.configs(space, own, entries))
        if pending:
            binaries = Binaries(self.backend, self.settings.cache_dir, self.counts, policy == "frozen")
            found = self._first_that_build(list(pending.values()), binaries, save)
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
        def drafts() -> Iterator[Draft]:
            for number, (space, sizes, configs) in enumerate(kernels, 1):
                progress.doing(f"building kernel {number} of {len(kernels)}")
                yield draft(space, next(configs), sizes)

        firsts = build(drafts(), binaries, save, len(kernels))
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

    def at_stake(self, untuned: Draft, sizes: Sizes) -> float:
        """The predicted seconds of one run, or 0 if that is too short to repay a full search."""
        target = untuned.space.target
        seconds = predict(untuned.schedule, sizes, target)
        return seconds if seconds >= _TOO_SMALL["full"][target.is_gpu] else 0

    def _is_settled(self, space: Space, sizes: Sizes, policy: str) -> bool:
        """To a quick call any entry is a hit, however brief the search that made it."""
        own, wanted = space.own(sizes), BUDGETS[policy] * (policy == "full")
        self._entries[_place(space, own)] = entries = self.serving(space, own, policy)
        if any(self.results.settles(entry, space, own, wanted) for entry in entries):
            return True
        return policy == "quick" and self.results.was_passed_over(space, own)

    def _search_all(self, kernels: Sequence[tuple[Built, int]], sizes: Sizes, policy: str) -> None:
        """Those that take most of the call's time come first. Each is given with how often it runs."""
        target, due = self.backend.target, []
        for built, runs in kernels:
            if not self._is_settled(built.space, sizes, policy):
                once = predict(built.schedule, built.space.own(sizes), target)
                due += [(once * runs, once, built)] if once >= _TOO_SMALL[policy][target.is_gpu] else []
        due.sort(key=lambda one: -one[0])
        allowed = budget.current() if policy == "quick" else budget.Budget(math.inf)
        for number, (_, once, built) in enumerate(due, 1):
            space, own = built.space, built.space.own(sizes)
            if allowed.left < max(_FEWEST_SECONDS, _FEWEST_RUNS * once):
                self.results.pass_over(space, own)
                continue
            with _searching:
                if not self._is_settled(space, own, policy):  # by another thread, or an equal kernel
                    untuned = self.untuned(space, own) if self._entries[_place(space, own)] else built
                    rest = f", for at most {allowed.left:.0f} s more" if policy == "quick" else ""
                    progress.doing(f"tuning kernel {number} of {len(due)}{rest}")
                    with allowed.charged():
                        self._search_and_keep(untuned, own, min(BUDGETS[policy], allowed.left), allowed.left)
                    self._entries[_place(space, own)] = self.serving(space, own, policy)

    def _search_and_keep(self, untuned: Built, sizes: Sizes, seconds: float, most: float) -> None:
        space = untuned.space
        try:
            outcome = self.search(untuned, sizes, seconds, most)
        except OutOfTime:
            return self.results.pass_over(space, sizes)
        trouble = outcome and self.results.save(
            space, self.entry(space, sizes, outcome, seconds), shared=False
        )
        if trouble:
            warnings.warn(f"tdsl cannot keep a tuning result: {trouble}", stacklevel=1)

    def entry(self, space: Space, sizes: Sizes, outcome: Winner, seconds: float) -> Entry:
        tuned, untuned = (float(f"{x * 1e6:.4g}") for x in (outcome.seconds, outcome.untuned_seconds))
        config, units = dict(outcome.config), self.results.units
        return Entry(size_list(space, sizes), units, config, tuned, untuned, round(seconds, 2))

    def search(self, untuned: Built, sizes: Sizes, seconds: float, most: float = math.inf) -> Winner | None:
        """None if it fails, as when there is no room for a second copy of the kernel's data.

        It aims at `seconds`. If it has raced no rival in the `most` that it may take, it raises OutOfTime.
        """
        space, now = untuned.space, time.monotonic()
        deadline = now + seconds if seconds > 0 else None
        binaries = Binaries(self.backend, self.settings.cache_dir, self.counts, deadline=now + most)
        starts = [entry.config for entry in self.usable(space, sizes)[:3]]
        self.counts.tunings += 1
        try:
            with torch.no_grad():
                search = Search(space, sizes, binaries, lambda one: self.fits(one, sizes))
                outcome = search.run(untuned, starts, deadline)
        except OutOfTime:
            raise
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


def _place(space: Space, sizes: Sizes) -> tuple[object, ...]:
    return (space, *(bucket(sizes[symbol]) for symbol in space.kernel.symbols))


def _miss(space: Space, sizes: Sizes, settings: Settings) -> CacheMiss:
    values = " ".join(f"{symbol}={size}" for symbol, size in sizes.items())
    problem = f'tune="frozen", but {settings.cache_dir} has no binary of {space.kernel.name} {values}'
    return misses.miss(problem.rstrip(), next(iter(space.kernel.locations), None))
