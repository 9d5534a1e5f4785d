"""Times this checkout's tdsl beside that of another commit.

    python -m benchmarks.beside af777bd --only softmax

Each runs the benchmark's rows in a process of its own, and the two take turns.
"""

import argparse
import importlib
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
_prepared = {}


def _begin(checkout, caches):
    """Runs in the worker, before anything imports tdsl."""
    sys.path.insert(0, str(checkout))
    os.environ.update(TDSL_CACHE_DIR=f"{caches}/binaries", TDSL_TUNING_CACHE=f"{caches}/tuning")
    assert Path(importlib.import_module("tdsl").__file__).is_relative_to(checkout)


def _rows():
    from benchmarks.models import MODELS
    from benchmarks.workloads import WORKLOADS

    return {row.name: row for row in (*WORKLOADS, *MODELS)}


def _names():
    return list(_rows())


def _prepare(name, dtype, tune):
    import torch

    import tdsl

    _prepared.clear()
    torch.manual_seed(0)
    row = _rows()[name]
    function = tdsl.jit(row.tdsl, donate=row.donate, tune=tune)
    _prepared.update(function=function, arguments=list(row.make(getattr(torch, dtype), 1)), donate=row.donate)
    _time(0)


def _time(seconds):
    """The median of the calls that fit in so long, and of at least one."""
    function, arguments, donate = _prepared.values()
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        results = function(*arguments)
        times.append(time.perf_counter() - start)
        for position in donate:
            arguments[position] = results[position if len(donate) > 1 else -1]
    time.sleep(0.02)  # lets this process's threads stop spinning
    return statistics.median(times)


def compare(workers, name, dtype, options):
    """Each worker's time, and the median over the turns of the first's over the second's."""
    for worker in workers:
        worker.submit(_prepare, name, dtype, options.tune).result()
    turns = []
    for turn in range(options.turns):
        order = workers[:: 1 if turn % 2 else -1]
        seconds = {worker: worker.submit(_time, 0.06).result() for worker in order}
        turns.append([seconds[worker] for worker in workers])
    return *map(statistics.median, zip(*turns)), statistics.median(old / new for old, new in turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("--only", default="", help="a regular expression that the rows' names must contain")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16"])
    parser.add_argument("--tune", default="quick", choices=["off", "quick", "full"])
    parser.add_argument("--turns", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.commit, "tdsl"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        spawn = multiprocessing.get_context("spawn")
        with (
            ProcessPoolExecutor(1, spawn, _begin, (folder, f"{folder}/old")) as old,
            ProcessPoolExecutor(1, spawn, _begin, (ROOT, f"{folder}/new")) as new,
        ):
            names = [name for name in new.submit(_names).result() if re.search(options.only, name)]
            print(f"| Workload | dtype | {options.commit}, ms | This checkout, ms | Speed-up |")
            print("|---|---|--:|--:|--:|")
            ratios = {dtype: [] for dtype in options.dtypes}
            for name, dtype in ((name, dtype) for name in names for dtype in options.dtypes):
                before, now, ratio = compare([old, new], name, dtype, options)
                ratios[dtype].append(ratio)
                print(
                    f"| {name} | {dtype} | {before * 1e3:.3g} | {now * 1e3:.3g} | {ratio:.2f} |", flush=True
                )
    for dtype, found in ratios.items():
        print(f"{dtype}: geometric mean {statistics.geometric_mean(found):.3f}")


if __name__ == "__main__":
    main()
