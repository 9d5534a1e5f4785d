"""Tunes and compiles ahead of time, until `tune="frozen"` can serve every size in the buckets asked for."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any

from tdsl.autotune.results import same_buckets, size_list
from tdsl.autotune.search import Dropped
from tdsl.autotune.store import Entry
from tdsl.autotune.tuner import BUDGETS, Request
from tdsl.codegen.schedule import Config
from tdsl.ir import bucket
from tdsl.runtime.built import Built, Draft, build, draft

#: A shorter search would hardly race a rival.
_FEWEST_SECONDS = 2.0
#: Kernels that are compiled together, which takes far less time than one by one.
_AT_ONCE = 48


@dataclass
class Warmed:
    """What became of one kernel at one set of sizes."""

    request: Request
    #: "tuned", "measured" (too small to search, or no time left), "kept", "compiled" or "missing".
    status: str
    entry: Entry | None = None
    timed: int = 0
    dropped: Sequence[Dropped] = ()
    notes: list[str] = field(default_factory=list)


def distinct(requests: Iterable[Request]) -> list[Request]:
    """In an order that all processes agree on. A kernel's sizes rise, so that each helps the next.

    One that several calls need counts the runs of all.
    """
    found: dict[Any, Request] = {}
    for request in requests:
        space, settings = request.space, request.tuner.settings
        folders = str(settings.tuning_cache), str(settings.cache_dir)
        kernel = space.target.name, space.kernel.key, space.tf32
        if request.tuner.backend.native:
            key = kernel, size_list(space, request.sizes), space.aliases, folders
            found[key] = replace(request, runs=request.runs + (found[key].runs if key in found else 0))
    return [found[key] for key in sorted(found)]


def _variants(request: Request, config: Config) -> list[Draft]:
    """The general one, and the aligned one if some size in the buckets would use it."""
    space, sizes = request.space, request.sizes
    largest = draft(space, config, {symbol: bucket(size) for symbol, size in sizes.items()})
    return [replace(largest, aligned=frozenset()), largest] if largest.aligned else [largest]


def _on_disk(request: Request, config: Config) -> bool:
    variants = [variant for one in _variants(request, config) for variant in one.variants]
    return all([request.tuner.binaries.on_disk(variant) for variant in variants])  # noqa: C419


def _compile(request: Request, report: Warmed, untuned: Built) -> None:
    """Whatever a frozen call might take: any entry in these buckets, or else the untuned config."""
    tuner, space, sizes = request.tuner, request.space, request.sizes
    entries = tuner.serving(space, sizes, "frozen")
    configs = [*(entry.config for entry in entries), untuned.config]
    drafts = [
        one for config in configs if not _on_disk(request, config) for one in _variants(request, config)
    ]
    failures = [str(built) for built in build(drafts, tuner.binaries) if isinstance(built, Exception)]
    report.notes += failures
    if not any(_on_disk(request, config) for config in configs):
        report.status = "missing"
        report.notes += [] if failures else [f"its binary could not be kept in {tuner.settings.cache_dir}"]


def check(request: Request) -> Warmed:
    """Looks for a gap, and changes nothing."""
    tuner, space, sizes = request.tuner, request.space, request.sizes
    entries = tuner.serving(space, sizes, "frozen")
    report = Warmed(request, "kept", next(iter(entries), None))
    shared = tuner.usable(space, sizes, local=False)[:1]
    if tuner.results.kind and not any(same_buckets(e.sizes, size_list(space, sizes)) for e in shared):
        report.notes.append(f"no entry in {tuner.settings.tuning_cache}")
    configs = [entries[0].config] if entries else tuner.configs(space, sizes)
    if not any(_on_disk(request, config) for config in configs):
        report.notes.append(f"no binary in {tuner.settings.cache_dir}")
    return replace(report, status="missing") if report.notes else report


def compile_only(request: Request, untuned: Built | None = None) -> Warmed:
    entries = request.tuner.serving(request.space, request.sizes, "frozen")
    report = Warmed(request, "compiled", next(iter(entries), None))
    _compile(request, report, untuned or request.tuner.untuned(request.space, request.sizes))
    return report


def shares(weights: Sequence[float], budget: float) -> list[float]:
    """Seconds in proportion to the weights, up to a full search's. The lightest go without, or all would."""
    most, seconds = BUDGETS["full"], [0.0] * len(weights)
    ranked = sorted((n for n, weight in enumerate(weights) if weight), key=lambda n: -weights[n])
    for count in range(int(min(len(ranked), max(budget / _FEWEST_SECONDS, 1))), 0, -1):
        left, rest = budget, sum(weights[n] for n in ranked[:count])
        for n in ranked[:count]:
            seconds[n] = min(most, left * min(weights[n] / rest, 1))
            left, rest = left - seconds[n], max(rest - weights[n], math.ulp(0))
        if count == 1 or seconds[ranked[count - 1]] >= _FEWEST_SECONDS:
            break
        seconds[ranked[count - 1]] = 0
    return seconds


def _untuned(requests: Sequence[Request], drafts: Sequence[Draft]) -> Iterator[Built]:
    """Each one's draft, built; or what its tuner has in place of one that fails."""
    for _, run in groupby(zip(requests, drafts), lambda pair: _where(pair[0])):
        while some := list(islice(run, _AT_ONCE)):
            for (request, _), built in zip(some, build([one for _, one in some], some[0][0].tuner.binaries)):
                yield (
                    built if isinstance(built, Built) else request.tuner.untuned(request.space, request.sizes)
                )


def _where(request: Request) -> object:
    return request.tuner.backend.name, request.space.target, request.tuner.settings.cache_dir


def warm(requests: Sequence[Request], budget: float | None = None) -> Iterator[Warmed]:
    """Each result is on disk before it is yielded, so a run that is stopped loses one search at most."""
    left = math.inf if budget is None else budget
    drafts = [draft(r.space, r.tuner.guess(r.space, r.sizes), r.sizes) for r in requests]
    once = [r.tuner.at_stake(one, r.sizes) if r.tuner.results.kind else 0 for r, one in zip(requests, drafts)]
    weights = [seconds * request.runs for seconds, request in zip(once, requests)]
    # One that an earlier run did not reach is due, however light it is.
    wanted = [
        max(fair, min(_FEWEST_SECONDS, left)) * bool(w) for fair, w in zip(shares(weights, left), weights)
    ]
    due = [w if w and _settled(r, least) is None else 0 for r, w, least in zip(requests, weights, wanted)]
    planned = shares(due, left)
    for n, (request, untuned) in enumerate(zip(requests, _untuned(requests, drafts))):
        tuner, space, sizes = request.tuner, request.space, request.sizes
        if tuner.results.kind is None:
            yield compile_only(request, untuned)
            continue
        entry = _settled(request, planned[n])  # kernels that differ only in their aliases share one
        report = Warmed(request, "kept", entry)
        if entry is None:
            # What earlier searches have left or overdrawn goes to the later ones.
            seconds = min(BUDGETS["full"], left * planned[n] / sum(planned[n:])) if planned[n] else 0
            began, outcome = time.monotonic(), tuner.search(untuned, sizes, seconds)
            left -= time.monotonic() - began if seconds > 0 else 0
            if outcome is None:
                report = Warmed(request, "compiled", notes=["it could not be timed"])
            else:
                # One that the budget did not reach is kept as not searched, so that the next run does it.
                allowed = BUDGETS["full"] if not once[n] else planned[n] * (seconds > 0)
                entry = tuner.entry(space, sizes, outcome, allowed)
                status = "tuned" if outcome.timed > 1 else "measured"
                report = Warmed(request, status, entry, outcome.timed, outcome.dropped)
                if trouble := tuner.results.save(space, entry, shared=True):
                    report.status, report.notes = "missing", [trouble]
        _compile(request, report, untuned)
        yield report


def _settled(request: Request, budget: float) -> Entry | None:
    """The committed entry for just these sizes, unless a search of `budget` seconds might better it."""
    tuner, space, sizes = request.tuner, request.space, request.sizes
    exact = (e for e in tuner.usable(space, sizes, local=False) if e.sizes == size_list(space, sizes))
    return next((entry for entry in exact if tuner.results.settles(entry, space, sizes, budget)), None)
