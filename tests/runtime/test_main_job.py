"""What tdsl is for, on compiled kernels from end to end: tune, keep, and serve frozen in a new process."""

import runpy
from pathlib import Path

import pytest
import torch
from tuning import entries, in_new_process, only_candidates

import tdsl
from examples import gpt2
from tdsl.autotune import tuner
from tdsl.testing.verify import Expectation

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("main_job.py")


@pytest.mark.parametrize("job", ["block", "training"])
def test_a_model_is_tuned_cached_and_served_frozen(gpu, job, folders, cli, monkeypatch):
    if job == "training":  # it has many kernels, so each gets one rival
        only_candidates(monkeypatch, {"warps": 8})
    monkeypatch.setattr(tuner, "_TOO_SMALL", {"quick": (0, 0), "full": (0, 0)})
    if gpu.emulator:  # so that rivals win
        gpu.emulator.script = lambda launched: 1e-4 / launched.warps + 1e-9 * launched.steps
    budget = ["--budget", 40] * (job == "block")
    warmed = cli("warm", *budget, "--json", "--script", JOB, "--", job)
    assert warmed.status == 0 and warmed.data["gaps"] == 0, warmed.err
    assert any(row["status"] == "tuned" for row in warmed.data["kernels"])
    assert not gpu.emulator or any(e.microseconds < e.untuned_microseconds for e in entries(folders.shared))
    served = in_new_process([JOB, job], gpu.emulator and gpu.target, TDSL_TUNE="frozen")
    assert served.splitlines()[-1] == "0 compiles, 0 searches"


def test_gpt2s_exported_forward_module_agrees_with_numpy(gpu, tmp_path):
    params, heads, tokens = runpy.run_path(str(JOB))["small_gpt2"](gpu.device)
    params, function = tdsl.tree_map(torch.Tensor.half, params), tdsl.jit(gpt2.logits.function)
    function.lower(params, tokens, heads, target=gpu.target).export(tmp_path / "forward.py")
    exported = runpy.run_path(str(tmp_path / "forward.py"))["logits"]
    for batch in (tokens, tokens[:1, :7]):
        expected = Expectation(function, (params, batch, heads), {})
        assert expected.compare([exported(params, batch, heads).cpu().numpy()]).unchecked == 0
