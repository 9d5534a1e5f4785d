"""`make gpu`'s driver, as far as it goes without a GPU."""

import json
import tarfile
import time

import pytest
import torch

from benchmarks import gpu


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "NEEDED", ("torch",))
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu.main([])


def test_a_step_that_overruns_is_stopped_and_its_log_kept(tmp_path):
    session = gpu.Session(tmp_path, tmp_path / "out.tar.gz")
    assert session.run("slow", ["-c", "import time; time.sleep(600)"], time.monotonic()) is None
    assert session.run("quick", ["-c", "print('hello'); exit(3)"], time.monotonic() + 600) == 3
    session.record("first", ok=False)
    with tarfile.open(tmp_path / "out.tar.gz") as archive:
        assert archive.extractfile("gpu-results/quick.log").read() == b"hello\n"
        assert json.load(archive.extractfile("gpu-results/summary.json")) == {"first": {"ok": False}}


def test_it_counts_the_tests_that_ran(tmp_path):
    session = gpu.Session(tmp_path, tmp_path / "out.tar.gz")
    gpu.kernel_tests(session, 600, "cpu", "without_a_gpu_it_says_so", "test_gpu_command.py")
    assert session.summary["tests"] == {"ok": True, "passed": 1, "failed": [], "unfinished": []}
