"""Times `top_k` and `sort` beside torch's on the CPU, and prints torch's time over ours.

    python -m benchmarks.sorting --dtypes float32 --shapes 1x50000

Both give values and indices. The two take turns, and each ratio is the median over the turns.
"""

import argparse
import itertools
import statistics
import time
from functools import partial

import torch

import tdsl

COUNTS = ("1", "2", "8", "9", "50", "1000", "n/2", "n", "sort")
DATA = {"normal": torch.randn, "ties": lambda shape: torch.randint(0, 10, shape)}


def _sort(x):
    return tdsl.sort(x), tdsl.argsort(x)


def _seconds(function, x):
    """Of one call, among as many as fit in 10 ms."""
    start = time.perf_counter()
    for calls in itertools.count(1):
        function(x)
        if (spent := time.perf_counter() - start) > 0.01:
            return spent / calls


def ratio(x, count, options):
    """None if the rows are too short for this `count`."""
    length = x.shape[-1]
    k = {"n/2": length // 2, "n": length, "sort": length}.get(count) or int(count)
    if k > length:
        return None
    ours, theirs = (
        (_sort, torch.sort) if count == "sort" else (lambda x: tdsl.top_k(x, k), partial(torch.topk, k=k))
    )
    specs = (getattr(tdsl, str(x.dtype).removeprefix("torch."))[tdsl.dims("B N")],)
    ours = tdsl.jit(ours, specs=specs if options.symbolic else None, tune=options.tune)
    assert torch.equal(ours(x)[0], theirs(x)[0])
    return statistics.median(_seconds(theirs, x) / _seconds(ours, x) for _ in range(options.turns))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--shapes", nargs="+", default=["1x50000", "1x1000000", "64x50000", "2048x2048", "8192x64"]
    )
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--data", nargs="+", default=list(DATA), choices=list(DATA))
    parser.add_argument("--counts", nargs="+", default=COUNTS, help="values of k; `sort` stands for a sort")
    parser.add_argument("--symbolic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--tune", default="off", choices=["off", "quick", "full"])
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"| Shape | dtype | Data | {' | '.join(options.counts)} |")
    print(f"|---|---|---|{'--:|' * len(options.counts)}")
    found = []
    for shape, dtype, data in itertools.product(options.shapes, options.dtypes, options.data):
        x = DATA[data](tuple(map(int, shape.split("x")))).to(getattr(torch, dtype))
        ratios = [ratio(x, count, options) for count in options.counts]
        cells = ["" if one is None else f"{one:.2f}" for one in ratios]
        print(f"| {shape} | {dtype} | {data} | {' | '.join(cells)} |", flush=True)
        found += filter(None, ratios)
    print(f"least {min(found):.2f}; geometric mean {statistics.geometric_mean(found):.2f}")


if __name__ == "__main__":
    main()
