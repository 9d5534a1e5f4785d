"""What tdsl costs besides its kernels' run time, each as a ratio within this run.

python -m benchmarks.costs
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from unittest import mock

import torch

import tdsl
from benchmarks import workloads

FIRST_CALL = """
import time, torch, tdsl
from benchmarks.workloads import WORKLOADS
workload = WORKLOADS[2]
arguments = [x[:64] if x.ndim > 1 else x for x in workload.make(torch.float32)]
function = {function}
start = time.perf_counter()
function(*arguments)
print(time.perf_counter() - start, *{counts})
"""


def cached_call():
    def add(a, b):
        return a + b

    a, through_torch = torch.ones(8), torch.compile(lambda a, b: a + b, backend=tdsl.torch_backend)
    functions = tdsl.jit(add), torch.compile(add), through_torch
    calls = [lambda: a + a, *(lambda f=f: f(a, a) for f in functions)]
    rounds = [[timeit.timeit(call, number=200) / 200 for call in calls] for _ in range(120)]
    eager, ours, compiled, as_backend = map(statistics.median, zip(*rounds[1:]))
    yield f"A cached call on tiny tensors: {ours * 1e6:.1f} µs, over eager `a + b`", ours / eager, 5
    yield "The same, over torch.compile's", ours / compiled, 0.5
    yield 'The same through `backend="tdsl"`, over Inductor\'s', as_backend / compiled, 1


def first_call():
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            name: f"{folder}/{name}"
            for name in ("TDSL_CACHE_DIR", "TDSL_TUNING_CACHE", "TORCHINDUCTOR_CACHE_DIR")
        }

        def in_new_process(function, counts="()"):
            command = [sys.executable, "-c", FIRST_CALL.format(function=function, counts=counts)]
            return [*map(float, subprocess.check_output(command, env=os.environ | caches).split())]

        (theirs,) = in_new_process("torch.compile(workload.torch)")
        (ours,) = in_new_process("tdsl.jit(workload.tdsl, tune='off')")
        counts = "(function.cache_info().compiles, function.cache_info().tunings)"
        warm, *runs = in_new_process("tdsl.jit(workload.tdsl, tune='off')", counts)
    yield (
        f"First call, empty caches, untuned: {ours:.2f} s, over torch.compile's {theirs:.1f} s",
        ours / theirs,
        0.2,
    )
    yield f"First call in a new process, warm caches: {warm:.2f} s; compiler runs and searches", sum(runs), 0


def graph_size():
    def seconds(layers):
        def model(x, w):
            for layer in range(layers):
                x = workloads.layer_norm(x + workloads.gelu(x @ w + layer), w[0], w[1])
            return x

        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TDSL_CACHE_DIR=folder):
            start = time.perf_counter()
            tdsl.jit(model, tune="off")(torch.randn(8, 64), torch.randn(64, 64))
            return time.perf_counter() - start

    seconds(2)
    yield "Ten times the graph (100 layers that all differ), compile time", seconds(100) / seconds(10), 12


def data_size():
    function = tdsl.jit(workloads.softmax, tune="off")
    inputs = [torch.randn(rows, 1024) for rows in (16384, 163840)]
    rounds = [[timeit.timeit(lambda x=x: function(x), number=1) for x in inputs] for _ in range(6)]
    small, large = map(statistics.median, zip(*rounds[1:]))
    yield "Ten times the data (softmax, 64 MiB to 640 MiB), run time", large / small, 12


def extra_memory():
    def attention(length):
        gradient = tdsl.jit(lambda *args: workloads.with_gradient(tdsl, workloads.attention, *args))
        return gradient.lower(*[tdsl.float32[1, 12, length, 64]] * 4).peak_bytes

    yield (
        "Ten times the length, peak memory of attention with its gradient",
        attention(10240) / attention(1024),
        10,
    )
    plan = tdsl.jit(tdsl.value_and_grad(workloads.cross_entropy)).lower(
        tdsl.float32[256, 50257], tdsl.int64[256]
    )
    yield "Cross-entropy's peak memory, over one gradient buffer", plan.peak_bytes / (256 * 50257 * 4), 1.01


def main():
    print("| Cost | Measured | At most |\n|---|--:|--:|")
    for rows in (cached_call, first_call, graph_size, data_size, extra_memory):
        for text, figure, limit in rows():
            print(f"| {text} | {figure:.3g} | {limit:g}{' missed' * (figure > limit)} |", flush=True)


if __name__ == "__main__":
    main()
