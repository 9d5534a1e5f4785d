"""Chooses each kernel's config as the `tune` policy says, and has it compiled."""

from __future__ import annotations

import logging
import os
import shlex
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tdsl.autotune import vendor
from tdsl.autotune.model import predict
from tdsl.autotune.results import Results, distance, same_buckets, size_list
from tdsl.autotune.search import Outcome, Search
from tdsl.autotune.store import Entry
from tdsl.codegen.configs import Space, bucket
from tdsl.codegen.schedule import Config
from tdsl.ir.errors import CacheMiss, CompileError
from tdsl.ir.sizes import Sym
from tdsl.runtime.backend import Backend
from tdsl.runtime.binaries import Binaries
from tdsl.runtime.built import Built, Draft, build, draft
from tdsl.runtime.counts import Counts
from tdsl.runtime.settings import Settings

Sizes = Mapping[Sym, int]

#: The seconds that one search may take.
BUDGETS = {"quick": 2.0, "full": 15.0}
#: A kernel that the model thinks faster than this would not repay the search: on a CPU, and on a GPU.
_TOO_SMALL = {"quick": (50e-6, 6e-6), "full": (3e-6, 2.5e-6)}
#: Without a search, an entry serves sizes up to this many doublings away.
_NEAR = 2.0

_log = logging.getLogger("tdsl.autotune")
#: Two searches at once would spoil each other's timings.
_searching = threading.RLock()
_recorded: list[Request] | None = None


def _unlock() -> None:
    global _searching
    _searching = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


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

    def config(self, space: Space, sizes: Sizes) -> Config:
        """What a call would use if it did not search."""
        return self._choices(space, _own(space, sizes), self.settings.tune)[0]

    def build(self, spaces: Sequence[Space], configs: Sequence[Config], sizes: Sizes) -> list[Built]:
        """Exactly these configs."""
        drafts = [draft(space, config, _own(space, sizes)) for space, config in zip(spaces, configs)]
        built = []
        for one in build(drafts, self.binaries):
            if isinstance(one, Exception):
                raise one
            built.append(vendor.substituted(one, self.backend.device))
        return built

    def prepare(self, spaces: Sequence[Space], sizes: Sizes) -> list[Built]:
        """Each kernel, tuned as far as the policy allows."""
        policy = self.settings.tune
        if _recorded is not None:
            _recorded.extend(Request(self, space, _own(space, sizes)) for space in spaces)
        if _recorded is not None or not self.backend.native:
            policy = "off"
        choices: dict[object, list[Config]] = {}
        keys = [(space.kernel.key, space.tf32, size_list(space, sizes)) for space in spaces]
        for key, space in zip(keys, spaces):
            if key not in choices:
                self._search_if_worthwhile(space, _own(space, sizes), policy)
                choices[key] = self._choices(space, _own(space, sizes), policy)
        binaries = Binaries(self.backend, self.settings.cache_dir, self.counts, frozen=policy == "frozen")
        firsts = [draft(space, choices[key][0], _own(space, sizes)) for key, space in zip(keys, spaces)]
        built = [
            first
            if isinstance(first, Built)
            else self._first_that_builds(space, _own(space, sizes), choices[key][1:], binaries, first)
            for key, space, first in zip(keys, spaces, build(firsts, binaries))
        ]
        return [vendor.substituted(one, self.backend.device) for one in built]

    def fits(self, one: Draft, sizes: Sizes) -> bool:
        """Whether its scratch is within the limit, for every size in these buckets."""
        limit = self.settings.workspace_limit
        return limit is None or one.scratch_bytes({s: bucket(n) for s, n in sizes.items()}) <= limit

    def _allows(self, space: Space, config: Config, sizes: Sizes) -> bool:
        return self.settings.workspace_limit is None or self.fits(draft(space, config, sizes), sizes)

    def usable(self, space: Space, sizes: Sizes, local: bool = True) -> list[Entry]:
        """The kernel's entries within the workspace limit, best suited first."""
        entries = self.results.entries(space, sizes, local) if self.backend.native else []
        return [entry for entry in entries if self._allows(space, entry.config, sizes)]

    def guess(self, space: Space, sizes: Sizes) -> Config:
        config = space.guess(sizes)
        while config.get("split", 1) > 1 and not self._allows(space, config, sizes):
            config = {**config, "split": config["split"] // 2}
        return config

    def _choices(self, space: Space, sizes: Sizes, policy: str) -> list[Config]:
        """In order of preference; the untuned config is last."""
        wanted, entries = size_list(space, sizes), self.usable(space, sizes)
        found = [entry for entry in entries if same_buckets(entry.sizes, wanted)]
        if not found and policy == "off":
            found = [entry for entry in entries[:1] if distance(entry.sizes, wanted) <= _NEAR]
        return [*(entry.config for entry in found), self.guess(space, sizes)]

    def _first_that_builds(
        self, space: Space, sizes: Sizes, configs: Sequence[Config], binaries: Binaries, failure: Exception
    ) -> Built:
        for config in (*configs, *_smaller(space, self.guess(space, sizes))):
            (built,) = build([draft(space, config, sizes)], binaries)
            if isinstance(built, Built):
                return built
        raise _miss(space, sizes, self.settings) if isinstance(failure, CacheMiss) else failure

    def untuned(self, space: Space, sizes: Sizes) -> Built:
        """The guess, or the nearest smaller config that this device can hold."""
        (built,) = build([draft(space, self.guess(space, sizes), sizes)], self.binaries)
        return (
            built
            if isinstance(built, Built)
            else self._first_that_builds(space, sizes, (), self.binaries, built)
        )

    def worthwhile(self, space: Space, sizes: Sizes, policy: str) -> bool:
        schedule = draft(space, self.guess(space, sizes), sizes).schedule
        return predict(schedule, sizes, space.target) >= _TOO_SMALL[policy][space.target.is_gpu]

    def _search_if_worthwhile(self, space: Space, sizes: Sizes, policy: str) -> None:
        if policy not in BUDGETS or self.results.kind is None or not self.worthwhile(space, sizes, policy):
            return
        if self.backend.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        with _searching:
            if any(self.results.is_hit(entry, space, sizes) for entry in self.usable(space, sizes)[:1]):
                return
            outcome = self.search(space, sizes, BUDGETS[policy])
            if outcome and (
                trouble := self.results.save(space, self.entry(space, sizes, outcome), shared=False)
            ):
                warnings.warn(f"tdsl cannot keep a tuning result: {trouble}", stacklevel=1)

    def entry(self, space: Space, sizes: Sizes, outcome: Outcome) -> Entry:
        times = (float(f"{seconds * 1e6:.4g}") for seconds in (outcome.seconds, outcome.untuned_seconds))
        return Entry(size_list(space, sizes), space.target.units, dict(outcome.config), *times)

    def search(self, space: Space, sizes: Sizes, seconds: float) -> Outcome | None:
        """None if there is not the memory for a second copy of the kernel's data."""
        deadline = time.monotonic() + seconds
        untuned = self.untuned(space, sizes)
        starts = [entry.config for entry in self.usable(space, sizes)[:3]]
        self.counts.tunings += 1
        try:
            with torch.no_grad():
                search = Search(space, sizes, self.binaries, lambda one: self.fits(one, sizes))
                outcome = search.run(untuned, starts, deadline)
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(
                error
            ):
                raise
            _log.info("%s is left untuned: %s", space.kernel.name, error)
            return None
        for dropped in outcome.dropped:
            message = f"{space.kernel.name}: dropped {dict(dropped.config)}, because {dropped.reason}"
            _log.info(message)
            if dropped.wrong:
                warnings.warn(f"tdsl's tuner, on {message}", stacklevel=1)
        return outcome


def _own(space: Space, sizes: Sizes) -> Sizes:
    return {symbol: sizes[symbol] for symbol in space.kernel.symbols}


def _smaller(space: Space, config: Config) -> Iterator[Config]:
    """Ever less shared memory, for a GPU that cannot hold the guess."""
    for name in ("stages", "k", "n", "m", "stages", "k", "inner", "outer") * space.target.is_gpu:
        if name in config and (position := space.choices[name].index(config[name])):
            config = {**config, name: space.choices[name][position - 1]}
            yield config


def _miss(space: Space, sizes: Sizes, settings: Settings) -> CacheMiss | CompileError:
    values = " ".join(f"{symbol}={size}" for symbol, size in sizes.items())
    script = shlex.join([sys.argv[0], *["--"] * (len(sys.argv) > 1), *sys.argv[1:]]) if sys.argv else "SCRIPT"
    return CacheMiss(
        f'tune="frozen", but {settings.cache_dir} has no binary of {space.kernel.name} {values}'.rstrip(),
        f"run: tdsl warm FILE.py:FUNCTION {values}",
        f"or:  tdsl warm --script {script}",
        at=next(iter(space.kernel.locations), None),
    )
