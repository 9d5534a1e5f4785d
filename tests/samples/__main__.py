"""Runs torch's operator samples against each function of ours that has a twin, and counts every outcome."""

import argparse
import collections
import fnmatch
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map

from samples.compare import Case, NothingToCompare
from samples.differences import DIFFERENCES
from samples.twins import TWINS, WITHOUT_TWIN
from tdsl.ir import dtypes

STAGES = ("values", "gradients", "second derivatives")
#: The highest derivative that is compared in each dtype.
ORDERS = {torch.float64: 2, torch.float32: 1}


def parse():
    names = [dtype.name for dtype in dtypes.ALL]
    parser = argparse.ArgumentParser("samples", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="our names or torch's, such as 'nn.conv*'")
    parser.add_argument("--backend", default="numpy", choices=["numpy", "cpu", "interpret"])
    parser.add_argument("--dtypes", nargs="+", default=names, choices=names, metavar="DTYPE")
    parser.add_argument("--extended", action="store_true", help="torch's longer lists, with extreme values")
    parser.add_argument("--ties", action="store_true", help="-1, 0 and 1 in place of the tensors' floats")
    parser.add_argument("--most", type=int, metavar="N", help="draw N samples for each twin and dtype")
    parser.add_argument("--seed", type=int, default=0, help="for that draw")
    return parser.parse_args()


def tied(x):
    """Keeps the order of a tensor's floats, which a search needs."""
    return (x / 6).round().clamp(-1, 1) + 0 if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def cases(twin, op, options, counts):
    for dtype in (dtypes.lookup(name).torch for name in options.dtypes):
        if dtype not in op.supported_dtypes("cpu"):
            counts["not run", "dtypes that torch's operator does not take"] += 1
            continue
        samples = list((op.reference_inputs if options.extended else op.sample_inputs)("cpu", dtype))
        generator = torch.Generator().manual_seed(options.seed + dtype.itemsize)
        drawn = sorted(torch.randperm(len(samples), generator=generator)[: options.most].tolist())
        counts["not run", "samples left out by --most"] += len(samples) - len(drawn)
        for sample in (samples[index] for index in drawn):
            args = (sample.input, *sample.args)
            yield Case(twin, op, dtype, tree_map(tied, args) if options.ties else args, sample.kwargs)


def outcome(case, order, backend):
    try:
        case.check(order, backend)
    except NothingToCompare as why:
        return "not run", f"{STAGES[order]} {why}"
    except Exception as error:
        for difference in DIFFERENCES:
            if difference.explains(case, order, error):
                return "differ on purpose", difference.reason
        print(f"FAILS {STAGES[order]} of {case}\n    {type(error).__name__}: {error}", flush=True)
        return "FAIL", f"{case.twin.ours} as {case.twin.theirs}"
    return "agree", STAGES[order]


def main():
    options, ops, counts = parse(), {op.full_name: op for op in op_db}, collections.Counter()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "tdsl: the pass")
    for name in " ".join(WITHOUT_TWIN.values()).split():
        if name.replace("nn.", "nn.functional.") in ops:
            counts["FAIL", f"{name} is listed without a twin, but has one"] += 1
    chosen = [t for t in TWINS if any(fnmatch.filter((t.ours, t.theirs), p) for p in options.patterns)]
    for twin in chosen:
        for case in cases(twin, ops[twin.theirs], options, counts):
            for order in range(ORDERS.get(case.dtype, 0) + 1):
                kind, detail = outcome(case, order, options.backend)
                counts[kind, detail] += 1
                if kind != "agree":
                    break
            counts["not run", "elements of gradients where torch has NaN"] += case.undefined
    print(f"{len(chosen)} twins of {len({twin.ours for twin in chosen})} names, on {options.backend}")
    for kind in ("agree", "differ on purpose", "not run", "FAIL"):
        lines = [
            f"{count:9,}  {detail}" for (other, detail), count in counts.items() if other == kind and count
        ]
        print(f"{kind}:", *(lines or ["     none"]), sep="\n")
    sys.exit(not chosen or any(kind == "FAIL" for kind, _ in counts))


main()
