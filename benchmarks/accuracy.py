"""Measures each elementary function's greatest error in float32, and prints the table in docs/precision.md.

python -m benchmarks.accuracy [--backends cpu interpret] [--points N]
"""

import argparse

import numpy as np
import torch

import tdsl
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.runtime import choose

FAR = 3e38
#: For each function, the least and the greatest of each argument.
DOMAINS = {
    **{name: [(0, FAR)] for name in ("sqrt", "rsqrt", "log", "log2", "log10")},
    **{name: [(-87, 88)] for name in ("exp", "expm1", "sigmoid", "sinh", "cosh")},
    **{name: [(-FAR, FAR)] for name in ("tanh", "erf", "sin", "cos", "tan", "atan", "asinh")},
    **{name: [(-1, 1)] for name in ("asin", "acos", "atanh")},
    "log1p": [(-1, FAR)],
    "acosh": [(1, FAR)],
    "pow": [(0, 1000), (-10, 10)],
    **{name: [(-1e18, 1e18)] * 2 for name in ("atan2", "hypot")},
}


def points(low, high, count, random):
    """Half of them even in the exponent, and half even in the part of the range that models use."""
    spread = random.choice([-1, 1], 8 * count) * 2 ** random.uniform(-40, 127, 8 * count)
    spread = spread[(spread > low) & (spread < high)][: count // 2]
    near = random.uniform(max(low, -12), min(high, 12), count - len(spread))
    return random.permutation(np.concatenate([spread, near])).astype(np.float32)


def measure(backend, count, names=DOMAINS):
    """The greatest distance from NumPy's float64 result, in steps of float32 there."""
    random, device = np.random.default_rng(0), choose.default_device(backend)
    data = {name: [points(*ends, count, random) for ends in DOMAINS[name]] for name in names}
    every = tdsl.jit(
        lambda data: {k: getattr(tdsl, k)(*x) for k, x in data.items()}, backend=backend, tune="off"
    )
    results = every(tdsl.tree_map(lambda x: torch.from_numpy(x).to(device), data))
    errors = {}
    for name, args in data.items():
        with np.errstate(all="ignore"):
            exact = ELEMENTWISE[name].meaning(*(x.astype(np.float64) for x in args))
        normal = (np.abs(exact) > 2.0**-126) & (np.abs(exact) < FAR)
        exact, found = exact[normal], results[name].cpu().numpy()[normal]
        errors[name] = float(np.max(np.abs(found - exact) / 2.0 ** (np.frexp(exact)[1] - 24)))
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["cpu", "interpret"])
    parser.add_argument("--points", type=int, default=1_000_000)
    options = parser.parse_args()
    columns = [measure(backend, options.points) for backend in options.backends]
    print(f"| Function | Arguments | {' | '.join(options.backends)} |\n|---|---|{'---:|' * len(columns)}")
    for name, domain in DOMAINS.items():
        ranges = "; ".join(f"{low:g} to {high:g}" for low, high in domain)
        print(f"| `{name}` | {ranges} | {' | '.join(f'{column[name]:.1f}' for column in columns)} |")


if __name__ == "__main__":
    main()
