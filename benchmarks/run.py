"""Times tdsl beside torch eager, torch.compile and JAX.

    python -m benchmarks.run --only softmax --json figures.json

Every contender's results are checked before it is timed. Contenders then take turns, and a row's
figure is the median time of the fastest peer over that of tdsl.
"""

import argparse
import fcntl
import functools
import importlib.util
import json
import math
import platform
import re
import signal
import statistics
import sys
import tempfile
import time
import timeit
import traceback
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

import tdsl
from benchmarks import limits, real_rows, report
from benchmarks.cliffs import CLIFFS
from benchmarks.models import MODELS, TINY, weights
from benchmarks.workloads import WORKLOADS, matrices

ROWS = [*WORKLOADS, *MODELS]
#: Too large for a CPU, and in float32 beside the point.
GPU_ROWS = [*real_rows.rows()]
_TINY_ARGUMENTS = {
    "softmax": matrices((5, 100)),
    "matmul": matrices((20, 32), (32, 48)),
    "distilgpt2, 128-token prompt": lambda dtype, _: [weights(dtype, *TINY), torch.arange(8)[None]],
}
#: A few rows at sizes that suit the emulator. Their times mean nothing.
TINY_ROWS = [replace(row, make=_TINY_ARGUMENTS[row.name]) for row in ROWS if row.name in _TINY_ARGUMENTS]
PEERS = ("eager", "compile", "jax", "max-autotune")
#: The error allowed, as a share of a result's largest element. Only the peers round their intermediates.
TOLERANCE = {"float32": 1e-3, "float16": 2e-2}


def copied(arguments, dtype=None):
    return tdsl.tree_map(
        lambda x: x.to(dtype if dtype and x.is_floating_point() else x.dtype, copy=True), arguments
    )


def caller(function, arguments, donate=(), wait=lambda results: None):
    """A function of no arguments. The results that take over donated arguments are passed in next time."""
    arguments = list(arguments)

    def call():
        results = function(*arguments)
        for position in donate:
            arguments[position] = results[position if len(donate) > 1 else -1]
        wait(results)
        return results

    return call


@functools.cache
def slow_in_float16():
    """Most CPUs have no float16 arithmetic."""
    squares = (torch.ones(256, 256, dtype=dtype) for dtype in (torch.float16, torch.float32))
    half, single = (min(timeit.repeat(lambda x=x: x @ x, number=1)) for x in squares)
    return half > 2 * single


def contenders(workload, arguments, peers, tune):
    """Each contender's name, with a function that makes its call."""

    first = tdsl.tree_leaves(arguments)[0]
    # Where torch multiplies float16 slowly, it gets float32 copies of the arguments, made beforehand.
    slow = (
        first.dtype == torch.float16 and not first.is_cuda and workload.kind != "memory" and slow_in_float16()
    )

    def in_torch(function):
        given = copied(arguments, torch.float32 if slow else None) if slow or workload.donate else arguments
        return caller(function, given)

    def compiled(mode):
        torch.compiler.reset()
        return in_torch(torch.compile(workload.torch, dynamic=False, mode=mode))

    def in_jax():
        import jax

        given = tdsl.tree_map(lambda x: jax.numpy.array(x.cpu().numpy()), arguments)
        function = jax.jit(functools.partial(workload.jax, jax), donate_argnums=workload.donate)
        return caller(function, given, workload.donate, jax.block_until_ready)

    ours = tdsl.jit(workload.tdsl, donate=workload.donate, tune=tune)
    makers = {
        "tdsl": lambda: caller(ours, copied(arguments) if workload.donate else arguments, workload.donate)
    }
    if "eager" in peers:
        makers["eager"] = lambda: in_torch(workload.torch)
    # torch.compile would unroll every step of a loop, which takes it minutes.
    modes = {"compile": None} | ({"max-autotune": "max-autotune-no-cudagraphs"} if first.is_cuda else {})
    makers |= {
        n: functools.partial(compiled, m) for n, m in modes.items() if n in peers and workload.kind != "loop"
    }
    if "jax" in peers and workload.jax and importlib.util.find_spec("jax") and not first.is_cuda:
        makers["jax"] = in_jax
    return ours, makers


def worst_error(results, truth):
    errors = []
    for found, expected in zip(tdsl.tree_leaves(results), truth, strict=True):
        found = found if isinstance(found, torch.Tensor) else torch.tensor(found.__array__())
        errors.append(
            float((found.to(expected) - expected).abs().max() / expected.abs().max().clamp(min=1e-3))
        )
    return math.nan if any(map(math.isnan, errors)) else max(errors)


def race(calls, device, seconds, pause=0.02):
    """The median time of each call. A peer that is far behind tdsl gets fewer turns."""

    def timed(call, count):
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    samples = {name: [timed(call, 1)] for name, call in calls.items()}
    rounds = 5
    share = seconds / rounds / len(calls)
    for number in range(rounds):
        for name, call in calls.items():
            known = min(samples[name])
            if number and known > max(0.3, 4 * min(samples.get("tdsl", [math.inf]))):
                continue
            time.sleep(pause)  # lets the last contender's threads stop spinning
            if known < 0.1:
                timed(call, 2)
            together = min(max(int(2e-3 / known), 1), 20) if device.type == "cuda" else 1
            samples[name] += [
                timed(call, together) for _ in range(min(max(int(share / known / together), 1), 200))
            ]
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


@functools.cache
def arithmetic_limit(device, dtype):
    """A call that does nothing but multiply and add, and its count of operations."""
    if device.type == "cuda":
        square = torch.randn(4096, 4096, device=device).to(dtype)
        return lambda: square @ square, 2 * 4096**3
    return limits.multiplying()


@contextmanager
def turn(options, alone):
    """Processes that share `--turns` prepare side by side, and time alone. Waiting is outside `--limit`."""
    with open(options.turns, "a") if options.turns else tempfile.TemporaryFile() as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        signal.alarm(options.limit)  # ends even a process that is stuck in a kernel
        try:
            yield
        finally:
            signal.alarm(0)
            fcntl.flock(file, fcntl.LOCK_UN)  # torch.compile's workers may have inherited the file


def prepare(workload, dtype_name, device, options):
    """The calls to time, the work of the limit's and of the others, and what else the row says."""
    dtype = getattr(torch, dtype_name)
    torch.manual_seed(0)
    arguments = tdsl.tree_map(lambda x: x.to(device), workload.make(dtype, options.scale))
    truth = tdsl.tree_leaves(workload.torch(*copied(arguments, torch.float32)))
    ours, makers = contenders(workload, arguments, options.peers, options.tune)
    calls, left_out = {}, {}
    for name, make in makers.items():
        try:
            call = make()
            error = worst_error(call(), truth)
        except Exception as failure:
            if name == "tdsl":
                raise
            left_out[name] = f"{type(failure).__name__}: {failure}"[:200]
            continue
        if error <= TOLERANCE[dtype_name]:
            calls[name] = call
        elif name == "tdsl":
            raise AssertionError(f"{workload.name} in {dtype_name} is wrong by {error:.2g}")
        else:
            left_out[name] = f"wrong by {error:.2g}"

    plan = ours.lower(*arguments)
    moved = sum(x.nbytes for x in (*tdsl.tree_leaves(arguments), *tdsl.tree_leaves(calls["tdsl"]())))
    flops = workload.flops(*arguments) if workload.flops and moved * 4 < workload.flops(*arguments) else None
    if flops:
        calls["limit"], work = arithmetic_limit(device, dtype)
    else:
        source, target = torch.ones(2, moved // 8, device=device)
        calls["limit"], work = (lambda: target.copy_(source)), moved
    calls["limit"]()
    facts = {"kernels": len(plan.kernels), "left_out": left_out, "limit": "FMA" if flops else "copy"}
    return calls, work, flops or moved, facts


def measure(workload, dtype_name, device, options):
    with turn(options, alone=False):
        calls, limits_work, own_work, facts = prepare(workload, dtype_name, device, options)
    with turn(options, alone=True):
        seconds = race(calls, device, options.seconds)
    limit, own = limits_work / seconds.pop("limit"), seconds["tdsl"]
    fastest = min((name for name in seconds if name != "tdsl"), key=seconds.get)
    return {
        "name": workload.name,
        "kind": workload.kind,
        "dtype": dtype_name,
        **facts,
        "seconds": seconds,
        "fastest_peer": fastest,
        "ratio": seconds[fastest] / own,
        "target": 1.2 if device.type == "cuda" else workload.target,
        "limit_per_second": limit,
        "share_of_limit": own_work / own / limit,
    }


def machine(device):
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu = f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    hardware = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{cpu}, {torch.get_num_threads()} threads"
    )
    versions = {
        name: sys.modules[name].__version__ for name in ("torch", "triton", "jax") if name in sys.modules
    }
    return {"hardware": hardware, **versions}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression that the rows' names must contain")
    parser.add_argument("--rows", default="workloads", choices=["workloads", "cliffs"])
    parser.add_argument("--dtypes", nargs="+", default=list(TOLERANCE), choices=list(TOLERANCE))
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tune", default="quick", choices=["off", "quick", "full"])
    parser.add_argument("--scale", type=int, help="multiplies the leading sizes; by default 16 on a GPU")
    parser.add_argument("--seconds", type=float, default=2.0, help="the timing that each row gets")
    parser.add_argument("--budget", type=float, default=math.inf, help="begin no row after this many seconds")
    parser.add_argument("--json", type=Path, help="where to save the figures, after each row")
    parser.add_argument("--plot", type=Path, help="where to save a chart")
    parser.add_argument(
        "--tiny", action="store_true", help="only a few rows, at sizes that suit the emulator"
    )
    parser.add_argument("--turns", type=Path, help="a file by which several processes take turns to time")
    parser.add_argument("--limit", type=int, default=0, help="die if preparing or timing a row takes longer")
    options = parser.parse_args(argv)
    device, start, rows, failed = torch.device(options.device), time.monotonic(), [], []
    # By default cuDNN rounds float32 to 10 bits in convolutions and recurrent layers, which tdsl does not.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    options.scale = options.scale or (16 if device.type == "cuda" else 1)
    known = TINY_ROWS if options.tiny else [*ROWS, *GPU_ROWS] if device.type == "cuda" else ROWS
    known = CLIFFS if options.rows == "cliffs" else known
    chosen = [workload for workload in known if re.search(options.only, workload.name)]
    if not chosen:
        parser.error(f"no row's name contains {options.only!r}")
    print(report.HEADER)
    for workload, dtype in ((workload, dtype) for workload in chosen for dtype in options.dtypes):
        if time.monotonic() - start >= options.budget:
            print(f"The budget ran out before {workload.name}, {dtype}.")
            break
        try:
            rows.append(measure(workload, dtype, device, options))
        except Exception as error:
            traceback.print_exc()
            failed.append(f"{workload.name}, {dtype} failed: {error!r}")
            continue
        print(report.line(rows[-1]), flush=True)
        if options.json:
            figures = {"machine": machine(device), "tune": options.tune, "scale": options.scale, "rows": rows}
            options.json.write_text(json.dumps(figures, indent=1) + "\n")
    print("", *report.summary(rows), machine(device), sep="\n")
    if options.plot:
        report.plot(rows, machine(device)["hardware"], options.plot)
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
