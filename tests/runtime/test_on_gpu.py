"""What only a real GPU can show. These run under `--device cuda`, as `make gpu` does."""

import runpy
import threading

import pytest
import torch

import tdsl

M, K, N = tdsl.dims("M K N")


@pytest.fixture(autouse=True)
def needs_a_gpu(device, tmp_path, monkeypatch):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    monkeypatch.setenv("TDSL_CACHE_DIR", str(tmp_path))


def layer(x: tdsl.floating[M, K], w: tdsl.floating[K, N], scale: float):
    return tdsl.nn.softmax(x @ w * scale, -1)


def operands(m=512, k=256, n=1024):
    return torch.randn(m, k, device="cuda").half(), torch.randn(k, n, device="cuda").half()


def assert_right(found, x, w):
    torch.testing.assert_close(found, (x.double() @ w.double() * 0.1).softmax(-1).half())


@pytest.mark.parametrize("sizes", [(512, 256, 1024), (37, 19, 50), (1, 768, 3072), (0, 4, 4)])
def test_aligned_and_general_variants_agree_with_torch(sizes):
    x, w = operands(*sizes)
    assert_right(tdsl.jit(layer)(x, w, 0.1), x, w)


def test_a_call_runs_on_the_current_stream_of_any_thread():
    function, (x, w), found = tdsl.jit(layer), operands(), []
    function(x, w, 0.1)
    torch.cuda.synchronize()

    def call():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a kernel on another stream would run before the copy
            found.append(function(x.clone(), w, 0.1).cpu())

    (thread := threading.Thread(target=call)).start()
    thread.join()
    assert_right(found[0].cuda(), x, w)


def test_a_call_without_checks_can_be_captured():
    function, (x, w) = tdsl.jit(lambda x, w, rows: layer(x[rows], w, 0.1), checks=False), operands()
    rows, graph = torch.arange(64, device="cuda"), torch.cuda.CUDAGraph()
    function(x, w, rows)
    with torch.cuda.graph(graph):
        found = function(x, w, rows)
    rows += 7
    graph.replay()
    assert_right(found, x[7:71], w)


def test_a_search_times_real_candidates_and_keeps_a_right_one():
    function, (x, w) = tdsl.jit(layer, tune="quick"), operands(4096, 1024, 4096)
    assert_right(function(x, w / 8, 0.1), x, w / 8)
    assert function.cache_info().tunings > 0 and function.cache_info().compiles > 4


def test_an_exported_module_runs(tmp_path):
    x, w = operands()
    tdsl.jit(layer).lower(x, w, 0.1).export(tmp_path / "exported.py")
    exported = runpy.run_path(str(tmp_path / "exported.py"))["layer"]
    for x, w in (operands(), operands(1, 19, 50)):
        assert_right(exported(x, w, 0.1), x, w)
