"""Sends torch's operator samples through `torch.compile(backend="tdsl")`, and compares them with eager."""

import argparse
import fnmatch
import gc
import logging
import multiprocessing
import random
import signal
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass, field

import torch
from torch.testing._internal import common_methods_invocations as invocations

from samples.compiled import Call
from tdsl.ir import dtypes

OPERATORS = {op.full_name: op for op in invocations.op_db}
DTYPES = ("float32", "bfloat16", "float16", "float64", "int64", "int32", "uint8", "bool")
KINDS = ("agree", "torch's own", "not run", "FAIL")
LEAST_SHARE = 0.9
#: Gradients for which eager is no reference, each with the reason.
INEXACT = {
    ("nn.functional.hardsigmoid", "float64"): "its CPU kernel takes 1/6 in float32",
    **dict.fromkeys(
        [("pow", "bfloat16"), ("ldexp", "float16")],
        "its gradient sums terms that cancel, made from a result saved in 16 bits",
    ),
    **dict.fromkeys(
        [("logcumsumexp", "bfloat16"), ("logcumsumexp", "float16")],
        "its gradient takes the exponential of 10,000 less a 16-bit result",
    ),
}
#: A sample that takes longer has hung. To bound memory, a process runs only so many operators.
_SECONDS, _TURNS = 600, 100


def parse(arguments=None):
    parser = argparse.ArgumentParser("samples.through_torch", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="torch's names, such as 'nn.functional.conv*'"
    )
    parser.add_argument("--without", nargs="+", default=[], metavar="PATTERN", help="leave these out")
    parser.add_argument("--backend", default="numpy", choices=["numpy", "cpu", "interpret", "triton"])
    names = [dtype.name for dtype in dtypes.ALL]
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=names, metavar="DTYPE")
    parser.add_argument("--dynamo", action="store_true", help="for every sample, not only those that differ")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--extended", action="store_true", help="torch's longer lists, with extreme values")
    parser.add_argument("--strided", action="store_true", help="arguments that are not contiguous")
    parser.add_argument("--in-place", action="store_true", help="the forms that change their argument")
    parser.add_argument("--inference", action="store_true", help="no gradients")
    parser.add_argument("--most", type=int, metavar="N", help="draw N samples for each operator and dtype")
    parser.add_argument("--seed", type=int, default=0, help="for that draw")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="every N-th operator, from the I-th")
    return parser.parse_args(arguments)


@dataclass
class Tally:
    #: For each kind of outcome and its detail, how many samples of each operator had it.
    outcomes: Counter = field(default_factory=Counter)
    library: Counter = field(default_factory=Counter)
    #: The Core ATen operators that were reached, and those that a library call ran.
    core: set = field(default_factory=set)
    left: set = field(default_factory=set)
    #: Those that a library call ran only for complex or sparse tensors.
    excused: set = field(default_factory=set)

    def add(self, other):
        for name, value in vars(other).items():
            getattr(self, name).update(value)

    def note(self, reached):
        self.core |= {str(op) for op in reached.operators if torch.Tag.core in getattr(op, "tags", ())}
        for (op, reason, ordinary), count in reached.library.items():
            ordinary |= "_fft_" in str(op)
            (self.left if ordinary else self.excused).add(str(op))
            self.library[reason if ordinary else "its tensors are complex or sparse", str(op)] += count

    @property
    def share(self):
        return len(self.core - self.left) / len(self.core) if self.core else 1


def _without_ties(x, k, dim=-1, *_):
    """Which of equal elements `topk` or `kthvalue` picks is not specified, so each gives way to its rank."""
    return x.detach().argsort(dim).argsort(dim).to(x.dtype).requires_grad_(x.requires_grad)


def _has_no_one_order(name, sample):
    """Unless it is asked to, eager keeps equal elements in order only along an axis of up to 16."""
    x, unstable = sample.input, name in ("sort", "argsort", "msort") and not sample.kwargs.get("stable")
    return unstable and max(x.shape, default=0) > 16 and x.detach().unique().numel() < x.numel()


def calls(name, dtype, options, tally):
    op, dtype = OPERATORS[name], dtypes.lookup(dtype).torch
    function = op.inplace_variant if options.in_place else op.op
    if function is None or dtype not in op.supported_dtypes("cpu"):
        return
    varies = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    varies = varies and not (options.inference or options.in_place)
    torch.manual_seed(options.seed)
    samples = list((op.reference_inputs if options.extended else op.sample_inputs)("cpu", dtype, varies))
    count = min(options.most or len(samples), len(samples))
    tally.outcomes["not run", "left out by --most", name] += len(samples) - count
    for index in sorted(random.Random(f"{name} {dtype} {options.seed}").sample(range(len(samples)), count)):
        sample = samples[index].noncontiguous() if options.strided else samples[index]
        if _has_no_one_order(name, sample):
            tally.outcomes["not run", "the order of ties is not specified", name] += 1
            continue
        first = _without_ties(sample.input, *sample.args) if name in ("topk", "kthvalue") else sample.input
        initialised = "empty" not in name and not name.startswith("resize")
        yield index, Call(function, (first, *sample.args), sample.kwargs, varies, initialised)


def run(name, dtype, options):
    tally = Tally()
    for index, call in calls(name, dtype, options, tally):
        if multiprocessing.parent_process():
            signal.alarm(_SECONDS)
        kind, detail = call.outcome(options.backend, options.dynamic, options.dynamo)
        if (name, dtype) in INEXACT and detail.startswith("values of gradient"):  # results are told first
            kind, detail = "torch's own", INEXACT[name, dtype]
        if kind == "FAIL":
            print(f"FAILS {name} in {dtype}, sample {index}: {call}\n    {detail}", flush=True)
        tally.outcomes[kind, dtype if kind in ("agree", "FAIL") else detail, name] += 1
        tally.note(call.reached)
    return tally


def run_apart(tasks, options):
    """In a process of its own, so that a crash ends only the operator that has it."""
    tally, pending = Tally(), list(tasks)
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            for _ in range(min(_TURNS, len(pending))):
                name, dtype = pending.pop(0)
                try:
                    tally.add(pool.submit(run, name, dtype, options).result())
                except Exception as error:
                    print(f"FAILS {name} in {dtype}\n    {error!r}", flush=True)
                    tally.outcomes[
                        "FAIL", "crashed" if isinstance(error, BrokenProcessPool) else dtype, name
                    ] += 1
                    break
    return tally


def _grouped(counts, named=True):
    groups = defaultdict(Counter)
    for (detail, name), count in (+counts).items():
        groups[detail][name.removeprefix("aten.").removesuffix(".default")] += count
    lines = [f"{x.total():9,}  {detail}" + f": {' '.join(x)}" * named for detail, x in groups.items()]
    return lines or ["     none"]


def report(tally):
    print("library calls:", *_grouped(tally.library), sep="\n")
    for kind in KINDS:
        counts = Counter({key[1:]: count for key, count in tally.outcomes.items() if key[0] == kind})
        print(f"{kind}:", *_grouped(counts, named=kind in ("torch's own", "FAIL")), sep="\n")
    left, excused = tally.core & tally.left, tally.core & tally.excused - tally.left
    print(
        f"Core ATen: {len(tally.core - left)} of {len(tally.core)} overloads reached, or {tally.share:.1%},"
    )
    print("    made no library call in any sample with real, dense tensors.")
    print(f"    These did: {' '.join(sorted(left)) or 'none'}")
    print(f"    Another {len(excused)} made one for complex or sparse tensors.")


def _matching(patterns):
    return {name for pattern in patterns for name in fnmatch.filter(OPERATORS, pattern)}


def main():
    options = parse()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "tdsl: the pass")
    logging.disable(logging.CRITICAL)
    invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # Dynamo cannot trace it
    first, step = map(int, options.shard.split("/"))
    names = sorted(_matching(options.patterns) - _matching(options.without))[first - 1 :: step]
    Call(torch.sin, (torch.ones(2, requires_grad=True),)).outcome("numpy")  # loads what every process needs
    gc.freeze()
    tally = run_apart([(name, dtype) for dtype in options.dtypes for name in names], options)
    print(f"{len(names)} operators, on {options.backend}")
    report(tally)
    failed = any(kind == "FAIL" for kind, _, _ in tally.outcomes)
    sys.exit(not names or failed or (options.patterns == ["*"] and tally.share < LEAST_SHARE))


if __name__ == "__main__":
    main()
