"""Calls of compiled kernels: on the emulator, or under `--gpu real` on the GPU itself."""

import math
import runpy
import threading
from typing import get_args

import numpy as np
import pytest
import torch
from comparing import assert_close, sample

import tdsl
from benchmarks import accuracy, families
from tdsl.autotune import tuner
from tdsl.ir.kernel import Family

M, K, N = tdsl.dims("M K N")


def layer(x: tdsl.floating[M, K], w: tdsl.floating[K, N], scale: float):
    return tdsl.nn.softmax(x @ w * scale, -1)


def operands(gpu, m=64, k=128, n=96):
    return sample(m, k).half().to(gpu.device), sample(k, n, seed=1).half().to(gpu.device)


def assert_right(found, x, w):
    torch.testing.assert_close(found, (x.double() @ w.double() * 0.1).softmax(-1).half())


@pytest.mark.parametrize("sizes", [(64, 128, 96), (37, 19, 50), (1, 768, 96), (0, 4, 4)])
def test_aligned_and_general_variants_agree_with_torch(gpu, sizes):
    x, w = operands(gpu, *sizes)
    assert_right(tdsl.jit(layer)(x, w, 0.1), x, w)


def test_every_family_agrees_with_numpy(gpu):
    assert set().union(*(families.verify(name, gpu.device) for name in families.PROGRAMS)) == {
        *get_args(Family)
    }


def test_a_call_runs_on_the_current_stream_of_any_thread(gpu):
    function, (x, w), stream, found = tdsl.jit(layer), operands(gpu), gpu.cuda.Stream(), []
    function(x, w, 0.1)
    gpu.cuda.synchronize()

    def call():
        with gpu.cuda.stream(stream):
            if not gpu.emulator:
                torch.cuda._sleep(10**8)  # a kernel on another stream would run before the copy
            found.append(function(x.clone(), w, 0.1).cpu())

    (thread := threading.Thread(target=call)).start()
    thread.join()
    assert_right(found[0].to(gpu.device), x, w)
    assert not gpu.emulator or gpu.emulator.launched[-1].stream == stream.cuda_stream


def picked(x, w, rows):
    return layer(x[rows], w, 0.1)


def test_a_call_without_checks_can_be_captured(gpu):
    function, (x, w) = tdsl.jit(picked, checks=False), operands(gpu)
    rows, graph = torch.arange(32, device=gpu.device), gpu.cuda.CUDAGraph()
    function(x, w, rows)
    with gpu.cuda.graph(graph):
        found = function(x, w, rows)
    rows += 7
    graph.replay()
    assert_right(found, x[7:39], w)


def test_a_call_with_checks_refuses_capture_and_spoils_nothing(gpu):
    function, (x, w) = tdsl.jit(picked), operands(gpu)
    rows, graph = torch.arange(32, device=gpu.device), gpu.cuda.CUDAGraph()
    function(x, w, rows)
    unchecked = tdsl.jit(layer)
    unchecked(x, w, 0.1)
    with gpu.cuda.graph(graph):
        with pytest.raises(tdsl.ConfigError, match=r"(?s)CUDA graph.*x\[rows\].*checks=False"):
            function(x, w, rows)
        found = unchecked(x, w, 0.1)
    graph.replay()
    assert_right(found, x, w)


@pytest.mark.parametrize(
    ("program", "checks", "unsafe"),
    [
        (lambda x, rows, scale: x[rows], True, True),
        (lambda x, rows, scale: x[rows], False, False),
        (lambda x, rows, scale: x + 1, True, False),
        (lambda x, rows, scale: x * scale, False, True),
    ],
)
def test_torch_compile_is_told_which_calls_no_cuda_graph_can_hold(gpu, program, checks, unsafe):
    function, operators = tdsl.jit(program, checks=checks), []
    arguments = sample(5, 8).to(gpu.device), torch.tensor([4, 0], device=gpu.device), 0.5 if unsafe else None

    def backend(graph, _):
        operators.extend(node.target for node in graph.graph.nodes if str(node.target).startswith("tdsl."))
        return graph

    torch.compiler.reset()
    found = torch.compile(lambda *args: function(*args), backend=backend, fullgraph=True)(*arguments)
    assert found.equal(program(*arguments))
    assert [torch.Tag.cudagraph_unsafe in operator.default.tags for operator in operators] == [unsafe]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")  # torch's own, when it starts its pool
def test_torchs_cuda_graphs_still_report_a_bad_index(gpu):
    if gpu.emulator:
        pytest.skip("needs --gpu real")
    pick, x = tdsl.jit(lambda x, rows: x[rows]), sample(5, 8).cuda()
    compiled = torch.compile(lambda x, rows: pick(x + 1, rows) * 2, mode="reduce-overhead", fullgraph=True)
    for row in range(4):
        assert compiled(x, torch.tensor([row], device="cuda")).equal((x[row : row + 1] + 1) * 2)
    with pytest.raises(tdsl.CheckError):
        compiled(x, torch.tensor([5], device="cuda"))


@pytest.mark.slow
def test_a_search_times_real_candidates_and_keeps_a_right_one(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TDSL_CACHE_DIR", str(tmp_path))
    function, (x, w) = tdsl.jit(layer, tune="quick"), operands(gpu, *[128 if gpu.emulator else 4096] * 3)
    monkeypatch.setattr(tuner, "_TOO_SMALL", {"quick": (0, 0)})
    assert_right(function(x, w / 8, 0.1), x, w / 8)
    assert function.cache_info().tunings > 0 and function.cache_info().compiles > 4


def test_an_exported_module_runs_on_the_device_of_its_tensors(gpu, tmp_path, monkeypatch):
    x, w = operands(gpu)
    tdsl.jit(layer).lower(x, w, 0.1, target=gpu.target).export(tmp_path / "exported.py")
    exported = runpy.run_path(str(tmp_path / "exported.py"))["layer"]
    for x, w in (operands(gpu), operands(gpu, 1, 19, 50)):
        assert_right(exported(x, w, 0.1), x, w)
    guards = []

    class Guard(torch.cuda.device):
        def __init__(self, device):
            guards.append(device)
            super().__init__(device)

    monkeypatch.setattr(torch.cuda, "device", Guard)
    exported(x, w, 0.1)
    assert guards[0] == (-1 if gpu.emulator else x.device)


def test_a_donated_tensor_that_is_not_aligned_is_still_updated_in_place(gpu):
    put, memory = tdsl.jit(lambda x: x.at[1].set(5), donate=0), torch.zeros(41, device=gpu.device)
    cache = memory[1:]
    assert put(cache).data_ptr() == cache.data_ptr()
    assert memory.tolist() == [0, 0, 5, *[0] * 38]


#: In each, the second result takes the memory of `last`, which other threads may be reading for the first.
OVERWRITING = {
    "two widths": lambda last, x: ((x - last).astype(x.dtype), x.astype(last.dtype)),
    "positions": lambda last, x: (last > x, (x * 0 + tdsl.arange(len(x))).astype(last.dtype)),
    "a broadcast": lambda last, x: ((x - last).astype(x.dtype), x.astype(last.dtype) * x[0]),
}


@pytest.mark.parametrize("types", [(torch.float64, torch.float32), (torch.float32, torch.float16)])
@pytest.mark.parametrize(("name", "length"), list(zip(OVERWRITING, (257, 2048, 1024))))
def test_no_thread_overwrites_what_another_has_yet_to_read(gpu, name, length, types):
    function = tdsl.jit(OVERWRITING[name], donate=0)
    last, x = (sample(length, dtype=dtype, seed=n).to(gpu.device) for n, dtype in enumerate(types))
    expected, found = function.reference(last, x), function(last, x)
    assert found[1].data_ptr() == last.data_ptr()
    for actual, wanted in zip(found, expected):
        assert_close(actual, wanted)


def test_kernels_that_share_a_launch_do_not_race_either(gpu):
    function = tdsl.jit(lambda lasts, xs: list(map(OVERWRITING["two widths"], lasts, xs)), donate=0)
    xs = [sample(1024 * n, seed=n).to(gpu.device) for n in range(1, 5)]
    lasts = [x.double() * 3 for x in xs]
    assert len(function.lower(lasts, xs).kernels) == 1
    assert all(a.equal(-2 * x) and b.equal(x) for (a, b), x in zip(function(lasts, xs), xs))


def test_a_replayed_scan_does_not_race_on_its_carry(gpu):
    def step(carry, x):
        tdsl.require(carry[2] < 100, "a check keeps the scan from being one kernel")
        return (*OVERWRITING["two widths"](carry[1], x), carry[2] + 1), None

    xs = sample(3, 257).to(gpu.device)
    function = tdsl.jit(lambda xs: tdsl.scan(step, (xs[0], tdsl.zeros(257, dtype=tdsl.float64), 0), xs)[0])
    assert function(xs)[0].equal(xs[2] - xs[1])


def test_only_a_kernel_whose_result_really_takes_over_an_input_waits_for_its_threads():
    def barriers(**options):
        twice = tdsl.jit(lambda a, b: (a * 2 + 1, b * 2 + 1), **options)
        plan = twice.lower(tdsl.float32[3, 5], tdsl.float32[7], target="cuda:90")
        return [kernel.source.count("debug_barrier") for kernel in plan.kernels]

    assert barriers() == [0, 0] and barriers(donate="b") == [0, 1]


def test_exp_and_sigmoid_are_accurate_for_large_arguments(gpu):
    errors = accuracy.measure("triton", 20_000, ["exp", "sigmoid"])
    assert errors["exp"] < 4 and errors["sigmoid"] < 8
    ends = [-math.inf, -3e38, -1e30, -200, 0, 88.72283, 88.72284, 1e30, 3e38, math.inf, math.nan]
    x = torch.tensor(ends, device=gpu.device)
    for found, wanted in zip(tdsl.jit(lambda x: (tdsl.exp(x), tdsl.sigmoid(x)))(x), (x.exp(), x.sigmoid())):
        np.testing.assert_allclose(found.cpu(), wanted.cpu(), rtol=5e-7)
        assert not found[:-1].signbit().any()
