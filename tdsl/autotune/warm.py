"""Tunes and compiles ahead of time, until `tune="frozen"` can serve every size in the buckets asked for."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tdsl.autotune.results import same_buckets, size_list
from tdsl.autotune.search import Dropped
from tdsl.autotune.store import Entry
from tdsl.autotune.tuner import BUDGETS, Request
from tdsl.codegen.schedule import Config
from tdsl.ir import bucket
from tdsl.runtime.built import Draft, build, draft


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
    """In an order that all processes agree on. A kernel's sizes rise, so that each helps the next."""
    found = {}
    for request in requests:
        space, settings = request.space, request.tuner.settings
        folders = str(settings.tuning_cache), str(settings.cache_dir)
        kernel = space.target.name, space.kernel.key, space.tf32
        if request.tuner.backend.native:
            found[kernel, size_list(space, request.sizes), space.aliases, folders] = request
    return [found[key] for key in sorted(found)]


def _variants(request: Request, config: Config) -> list[Draft]:
    """The general one, and the aligned one if some size in the buckets would use it."""
    space, sizes = request.space, request.sizes
    largest = draft(space, config, {symbol: bucket(size) for symbol, size in sizes.items()})
    return [replace(largest, aligned=frozenset()), largest] if largest.aligned else [largest]


def _on_disk(request: Request, config: Config) -> bool:
    variants = [variant for one in _variants(request, config) for variant in one.variants]
    return all([request.tuner.binaries.on_disk(variant) for variant in variants])  # noqa: C419


def _compile(request: Request, report: Warmed) -> None:
    """Whatever a frozen call might take: any entry in these buckets, or else the untuned config."""
    tuner, space, sizes = request.tuner, request.space, request.sizes
    entries = tuner.serving(space, sizes, "frozen")
    configs = [*(entry.config for entry in entries), tuner.untuned(space, sizes).config]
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


def compile_only(request: Request) -> Warmed:
    entries = request.tuner.serving(request.space, request.sizes, "frozen")
    report = Warmed(request, "compiled", next(iter(entries), None))
    _compile(request, report)
    return report


def warm(requests: Sequence[Request], budget: float | None = None) -> Iterator[Warmed]:
    """Each result is on disk before it is yielded, so a run that is stopped loses one search at most."""
    deadline = time.monotonic() + (float("inf") if budget is None else budget)
    large = [bool(r.tuner.results.kind) and r.tuner.worthwhile(r.space, r.sizes, "full") for r in requests]
    share = BUDGETS["full"] if budget is None else min(BUDGETS["full"], budget / max(sum(large), 1))
    due = [worth and _settled(request, share) is None for request, worth in zip(requests, large)]
    for position, (request, worth) in enumerate(zip(requests, large)):
        tuner, space, sizes = request.tuner, request.space, request.sizes
        if tuner.results.kind is None:
            yield compile_only(request)
            continue
        entry = _settled(request, share * worth)  # kernels that differ only in their aliases share one
        report = Warmed(request, "kept", entry)
        if entry is None:
            left = 1 + sum(due[position + 1 :])
            seconds = min(BUDGETS["full"], (deadline - time.monotonic()) / left) if worth else 0
            # One that the budget did not reach is kept as not searched, so that the next run does it.
            allowed = BUDGETS["full"] if not worth else share if seconds > 0 else 0
            if (outcome := tuner.search(tuner.untuned(space, sizes), sizes, seconds)) is None:
                report = Warmed(request, "compiled", notes=["it could not be timed"])
            else:
                entry = tuner.entry(space, sizes, outcome, allowed)
                status = "tuned" if outcome.timed > 1 else "measured"
                report = Warmed(request, status, entry, outcome.timed, outcome.dropped)
                if trouble := tuner.results.save(space, entry, shared=True):
                    report.status, report.notes = "missing", [trouble]
        _compile(request, report)
        yield report


def _settled(request: Request, budget: float) -> Entry | None:
    """The committed entry for just these sizes, unless a search of `budget` seconds might better it."""
    tuner, space, sizes = request.tuner, request.space, request.sizes
    exact = (e for e in tuner.usable(space, sizes, local=False) if e.sizes == size_list(space, sizes))
    return next((entry for entry in exact if tuner.results.settles(entry, space, sizes, budget)), None)
