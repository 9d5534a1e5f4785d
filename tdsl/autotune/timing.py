"""Times functions against each other: in turn, so that noise falls on all of them alike."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from tdsl.runtime.backend import Backend
from tdsl.runtime.triton import internals

K = TypeVar("K")
Work = Callable[[], object]
#: Runs each function once more, and gives the seconds that each took.
Stopwatch = Callable[[Sequence[Work]], list[float]]

_SHORTEST_SAMPLE = 2e-4
_LONGEST_ROUND = 0.06

#: Times what a launch on a GPU costs the host.
host_clock = time.perf_counter


def _cpu_seconds(works: Sequence[Work]) -> list[float]:
    seconds = []
    for work in works:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _SHORTEST_SAMPLE or not calls:
            work()
            calls += 1
        seconds.append(elapsed / calls)
    return seconds


def stopwatch(backend: Backend) -> Stopwatch:
    if not (backend.target.is_gpu and backend.native):
        return _cpu_seconds
    driver = internals().driver()
    gpu = driver.get_device_interface()
    with gpu.device(backend.device):
        larger_than_l2 = driver.get_empty_cache_for_benchmark()

    def gpu_seconds(works: Sequence[Work]) -> list[float]:
        """A GPU waits for a host that is slower than it. What the cheapest launch costs, all must pay."""
        on_host = []
        with gpu.device(backend.device):
            events = [(gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)) for _ in works]
            for work, (start, end) in zip(works, events):
                driver.clear_cache(larger_than_l2)  # which also keeps the GPU busy while we launch
                start.record()
                began = host_clock()
                work()
                on_host.append(host_clock() - began)
                end.record()
            events[-1][1].synchronize()
        least = min(on_host)
        return [max(a.elapsed_time(b) / 1e3, host - least, 1e-9) for (a, b), host in zip(events, on_host)]

    return gpu_seconds


def race(works: Mapping[K, Work], watch: Stopwatch, incumbent: K | None = None) -> dict[K, float]:
    """Successive halving: each round, the faster half get twice the samples. Fastest first.

    The incumbent runs in every round. A time is the lower quartile of its samples, since noise only adds.
    """
    samples: dict[K, list[float]] = {key: [] for key in works}

    def typical(key: K) -> float:
        return sorted(samples[key])[len(samples[key]) // 4]

    alive, repeats = list(works), 3
    # The first run pays for loading the code and touching its memory.
    once = sum(watch(list(works.values())))
    while True:
        count = max(min(repeats, math.ceil(_LONGEST_ROUND / once)), 1)
        for key, seconds in zip(alive * count, watch([works[key] for key in alive] * count)):
            samples[key].append(seconds)
        alive.sort(key=typical)
        if len(alive) <= 2 and repeats > 3:
            return {key: typical(key) for key in sorted(works, key=typical)}
        rivals = [key for key in alive if key != incumbent]
        alive = rivals[: max(len(rivals) // 2, 2 - (incumbent in works))] + [
            k for k in alive if k == incumbent
        ]
        once, repeats = sum(map(typical, alive)), 2 * repeats
