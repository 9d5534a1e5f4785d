"""What a search costs, what it gains over the untuned config, and how near it comes to a sweep of the space.

    python -m benchmarks.tuning --json tuning.json

Each search begins with empty caches. The winners then race each other, so their times are from one run.
"""

import argparse
import itertools
import json
import random
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

import tdsl
from benchmarks.run import machine
from benchmarks.workloads import WORKLOADS
from tdsl.autotune import search, timing
from tdsl.autotune.model import predict
from tdsl.autotune.trial import Trial
from tdsl.autotune.tuner import BUDGETS, Tuner
from tdsl.runtime import choose
from tdsl.runtime.built import draft
from tdsl.runtime.counts import Counts

ROWS = r"^(bias \+ GELU|softmax|transpose \+ scale|column mean and variance|matmul \+ bias \+ GELU.*)$"


def sweep(space, most):
    """Distinct configs in random order, but for those that the model puts at over twice the untuned time."""
    configs = list(itertools.product(*space.choices.values()))
    random.Random(0).shuffle(configs)
    limit = 2 * predict(draft(space, space.guess({}), {}).schedule, {}, space.target)
    found = {}
    for values in configs[: 30 * most]:
        one = draft(space, dict(zip(space.choices, values)), {})
        if predict(one.schedule, {}, space.target) <= limit:
            found.setdefault(search.identity(one), one.config)
        if len(found) == most:
            return list(found.values()), False
    return list(found.values()), len(configs) <= 30 * most


def measure(workload, device, options):
    function = tdsl.jit(workload.tdsl)
    invocation = function.prepare(
        workload.make(getattr(torch, options.dtype), 16 if device.type == "cuda" else 1)
    )
    backend = choose.backend_for_device("auto", device)
    (space,) = function.program(invocation.traced).spaces({}, backend.target)
    row, configs = {"name": workload.name}, {"untuned": space.guess({})}
    for policy in ("quick", "full", "sweep"):
        with tempfile.TemporaryDirectory() as folder:
            settings = replace(function.settings, cache_dir=Path(folder), tuning_cache=Path(folder))
            tuner, start = Tuner(backend, settings, Counts()), time.monotonic()
            if policy == "sweep":
                starts, row["whole_space"] = sweep(space, options.most)
                searching = search.Search(space, {}, tuner.binaries, lambda _: True)
                # It tries all of these first, and then goes on from the best as any search does.
                deadline = time.monotonic() + BUDGETS["full"] + 0.4 * len(starts)
                outcome = searching.run(tuner.untuned(space, {}), starts, deadline)
                row["whole_space"] &= outcome.timed + len(outcome.dropped) >= len(starts)
            else:
                outcome = tuner.search(tuner.untuned(space, {}), {}, BUDGETS[policy])
            configs[policy] = outcome.config
            row[policy] = {"search_seconds": time.monotonic() - start, "timed": outcome.timed}
    with tempfile.TemporaryDirectory() as folder:
        tuner, trial = (
            Tuner(backend, replace(settings, cache_dir=Path(folder)), Counts()),
            Trial(space, {}, backend),
        )
        drafts = [draft(space, config, {}) for config in configs.values()]
        runs = [trial.runner(built) for built in tuner.build(drafts)]
    samples = timing.stopwatch(backend)(runs * 100)
    for position, (name, config) in enumerate(configs.items()):
        row.setdefault(name, {}).update(config=dict(config), seconds=sorted(samples[position::4])[50])
    return row


def line(row):
    def searched(name):
        cell = row[name]
        gain = row["untuned"]["seconds"] / cell["seconds"]
        return f"{gain:.2f}× ({cell['timed']} in {cell['search_seconds']:.1f} s)"

    cells = (
        row["name"],
        f"{1e6 * row['untuned']['seconds']:.0f} µs",
        *map(searched, ("quick", "full", "sweep")),
    )
    behind = row["full"]["seconds"] / row["sweep"]["seconds"] - 1
    return f"| {' | '.join(cells)}{', all' * row['whole_space']} | {behind:+.0%} |"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression that the rows' names must contain")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16"])
    parser.add_argument("--most", type=int, default=200, help="the configs with which a sweep begins")
    parser.add_argument("--json", type=Path, help="where to save the figures, after each row")
    options = parser.parse_args(argv)
    device, rows = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"), []
    print(
        "| Kernel | Untuned | `quick` | `full` and `warm` | Sweep | `full` behind the sweep |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for workload in WORKLOADS:
        if re.search(ROWS, workload.name) and re.search(options.only, workload.name):
            rows.append(measure(workload, device, options))
            print(line(rows[-1]), flush=True)
            if options.json:
                options.json.write_text(
                    json.dumps({"machine": machine(device), "rows": rows}, indent=1) + "\n"
                )
    print(machine(device))


if __name__ == "__main__":
    main()
