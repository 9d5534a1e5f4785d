"""`tdsl run`, `explain`, `bench`, `export` and `doctor`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("folders")

PROGRAMS = """
from typing import NamedTuple
import torch, tdsl

B, D, S = tdsl.dims("B D S")

class Layer(NamedTuple):
    w: tdsl.floating[D, D]

def mlp(x: tdsl.floating[..., D], layers: list[Layer], slots: S, shift: tdsl.float32):
    for layer in layers:
        x = tdsl.tanh(x @ layer.w)
    return {"y": x + shift, "slots": tdsl.zeros(slots)}

@tdsl.jit(example=lambda B, width=3: (torch.ones(B, width), torch.arange(B)), donate="x")
def bump(x, rows):
    return x.at[rows].add(1)

def strict(x: tdsl.float32[B]):
    tdsl.require(x > 100, "x is too small")
    return x
"""


@pytest.fixture(autouse=True)
def programs(folders, monkeypatch):
    Path("programs.py").write_text(PROGRAMS)
    monkeypatch.setenv("TDSL_TUNE", "off")
    yield
    sys.modules.pop("programs", None)


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_run_builds_arguments_from_specs_and_checks_the_result(backend, cli):
    words = "batch0=2", "batch1=3", "D=8", "layers=2", "slots=5", "shift=10.0"
    done = cli("run", "programs:mlp", *words, "--dtype", "float16", "--backend", backend, "--json")
    y, slots = done.data["results"]
    assert (y["name"], y["shape"], slots["shape"]) == ("result['y']", [2, 3, 8], [5])
    assert 9 <= y["min"] < y["max"] <= 11 and done.data["tolerance_used"] <= 1 and done.status == 0


def test_run_takes_an_example_and_does_not_let_donation_spoil_it(cli):
    (result,) = cli("run", "programs.py:bump", "B=4", "--dtype", "float64", "--json").data["results"]
    assert (result["dtype"], result["shape"], result["min"], result["max"]) == ("float64", [4, 3], 2, 2)
    assert "missing a required argument: 'B'" in cli("run", "programs.py:bump").err


def test_run_reads_inputs_and_keeps_the_users_prints_out_of_the_json(cli):
    np.savez("inputs.npz", x=np.array([[1, 2, 6]], np.float32))
    done = cli("run", "model.py:scale", "factor=3", "--inputs", "inputs.npz", "--json")
    assert done.data["results"][0]["mean"] == 9 and "tracing" in done.err
    assert "float32[1, 3]" in cli("run", "model.py:scale", "--inputs", "inputs.npz").out
    np.savez("wrong.npz", x=np.ones((1, 1), np.float32), y=np.ones(1))
    assert "hold y, which is no argument" in cli("run", "model.py:scale", "--inputs", "wrong.npz").err
    assert "not an .npz file" in cli("run", "model.py:scale", "--inputs", "model.py").err


def test_a_failed_check_exits_with_1_and_bad_usage_with_2(cli):
    failed = cli("run", "programs.py:strict", "B=2", "--json")
    assert (failed.status, failed.data["error"]) == (1, "CheckError")
    assert cli("run", "programs.py:strict", "B=2,3").status == cli("run", "--what").status == 2
    assert "layers=COUNT" in cli("run", "programs.py:mlp", "D=2", "S=1").err
    Path("broken.py").write_text("1 / 0\n")
    assert "ZeroDivisionError: division by zero\n  at " in cli("run", "broken.py:f").err


def test_explain_shows_lines_bytes_registers_source_and_the_graph(cli):
    pytest.importorskip("triton")
    words = "explain", "model.py:norm", "T=8", "--target", "cuda:90", "--dtype", "float16"
    data = cli(*words, "--json", "--dot", "graph.dot").data
    (kernel,) = data["kernels"]
    assert data["bytes_moved"] == 2 * (2 * 8 * 64 + 64) and kernel["registers"] > 0
    assert kernel["locations"][0].endswith("model.py:8") and "fuse" in data["optional_passes"]
    assert (
        "subgraph cluster0" in Path("graph.dot").read_text() and "input0 -> " in Path("graph.dot").read_text()
    )
    assert "@triton.jit" in cli(*words, "--source").out and "@triton.jit" not in cli(*words).out
    assert "T = 1024 (assumed)" in cli("explain", "model.py:norm").out


def test_bench_times_each_kernel_against_the_limits(cli):
    words = "bench", "programs.py:mlp", "batch0=64", "D=32", "layers=1", "S=7", "--backend", "cpu"
    product = next(kernel for kernel in cli(*words, "--json").data["kernels"] if "flops" in kernel)
    assert (product["flops"], product["bytes"]) == (2 * 64 * 32 * 32, 4 * (2 * 64 * 32 + 32 * 32 + 1))
    assert min(product["seconds"], product["share_of_copy"], product["share_of_matmul"]) > 0
    assert "GB/s" in cli(*words).out


def test_export_writes_a_module(cli):
    assert cli("export", "model.py:norm", "T=8", "--target", "cuda:80", "-o", "out.py").status == 0
    assert "def norm(x, w):\n    T = x.shape[0]" in Path("out.py").read_text()
    assert cli("export", "model.py:norm", "--target", "cpu", "-o", "out.py").status == 2
    assert cli("export", "model.py:norm", "-o", "nowhere/out.py").status == 2


def test_doctor_says_where_each_setting_came_from(cli):
    Path("pyproject.toml").write_bytes('[tool.tdsl]\r\nworkspace_limit = "1KiB"\r\n'.encode("utf-8-sig"))
    settings = cli("doctor", "--json").data["settings"]
    assert settings["tune"] == {"value": "off", "source": "TDSL_TUNE"}
    assert settings["workspace_limit"] == {"value": 1024, "source": str(Path("pyproject.toml").absolute())}
    ran = subprocess.run(
        [sys.executable, "-m", "tdsl", "doctor"], cwd=Path(__file__).parents[2], capture_output=True
    )
    assert ran.returncode == 0 and b"C compiler: " in ran.stdout
