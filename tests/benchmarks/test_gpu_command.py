"""`make gpu`: how it keeps the outcomes of its steps, and a rehearsal of all its stages on the emulator."""

import json
import os
import signal
import sys
import tarfile

import pytest
import torch

from benchmarks import gpu, run
from benchmarks.steps import Record, Step


def python(name, code, seconds=600):
    return Step(name, [sys.executable, "-c", code], seconds)


def run_steps(folder, archive, *stages, seconds=600):
    folder.mkdir()
    Record(folder, archive, os.environ, seconds).run(stages, 2)
    return statuses(archive)


def read(archive, name):
    with tarfile.open(archive) as files:
        return files.extractfile(f"gpu-results/{name}").read().decode()


def statuses(archive):
    return {name: outcome["status"] for name, outcome in json.loads(read(archive, "summary.json")).items()}


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "NEEDED", ("torch",))
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu.main([])


def test_each_outcome_is_called_what_it_is_and_costs_only_its_step(tmp_path):
    bad = [
        python("hangs", "import time; time.sleep(600)", 0.1),
        python("own alarm", f"import os; os.kill(os.getpid(), {int(signal.SIGALRM)})"),
        python("crashes", "import os; print('hello', flush=True); os.abort()"),
        Step("lacks a tool", [], 1, obstacle="no such tool"),
    ]
    assert run_steps(tmp_path / "a", tmp_path / "out.tar.gz", bad, [python("later", "")]) == {
        **{"hangs": "timed out", "own alarm": "timed out", "crashes": "failed"},
        **{"lacks a tool": "skipped", "later": "passed"},
    }
    assert read(tmp_path / "out.tar.gz", "crashes.log") == "hello\n"


def test_a_second_run_goes_on_from_the_archive_alone(tmp_path):
    def noting(name, then=""):
        return python(name, f"open({str(tmp_path / 'ran')!r}, 'a').write({name!r}); print({name!r}); {then}")

    archive, first = tmp_path / "out.tar.gz", [[noting("a")], [noting("b", "exit(1)")]]
    assert run_steps(tmp_path / "0", archive, *first, seconds=0) == dict.fromkeys("ab", "not reached")
    assert run_steps(tmp_path / "1", archive, *first) == {"a": "passed", "b": "failed"}
    assert run_steps(tmp_path / "2", archive, *([noting(x)] for x in "abc")) == dict.fromkeys("abc", "passed")
    assert (tmp_path / "ran").read_text() == "abbc" and read(archive, "a.log") == "a\n"


def test_the_demo_and_the_sanitizers_come_first_and_then_a_model(tmp_path):
    first, headline, *_ = stages = gpu.stages(tmp_path, 16, None)
    assert [step.name for step in first] == ["doctor", "demo", *gpu.SANITIZERS]
    assert headline[0].name.startswith("distilgpt2") and len(headline) == 2 * len(gpu.HEADLINE)
    names = [step.name for stage in stages for step in stage]
    assert len(set(names)) == len(names) and all(f"{row.name}, float32" in names for row in run.ROWS)


def test_a_bad_row_costs_the_benchmark_only_that_row(tmp_path, monkeypatch):
    softmax, *rest = run.TINY_ROWS
    monkeypatch.setattr(run, "TINY_ROWS", [run.replace(softmax, tdsl=lambda x: x), *rest])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    words = "--tiny --only max|mul --dtypes float32 --peers eager --tune off --seconds 0 --device cpu --json"
    with pytest.raises(SystemExit, match=r"softmax, float32 failed.*wrong by"):
        run.main([*words.split(), str(tmp_path / "figures.json")])
    assert [row["name"] for row in json.loads((tmp_path / "figures.json").read_text())["rows"]] == ["matmul"]
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.slow
@pytest.mark.usefixtures("emulate")
def test_every_stage_passes_on_the_emulator(tmp_path, monkeypatch, request, capsys):
    archive, target = tmp_path / "out.tar.gz", request.config.getoption("--gpu")
    words = ["--rehearse", target, "--output", str(archive), "--minutes", "30"]
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="True"):
        patch.setenv("PATH", "")
        gpu.main([*words, "--only", "memcheck"])
    assert statuses(archive) == {"memcheck": "skipped"}

    # The emulator does the sanitizer's work, so this one has only to start the program after its options.
    (tool := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\nshift 4\nexec "$@"\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(SystemExit) as stop:
        gpu.main(words)
    assert not stop.value.code, capsys.readouterr().out
    assert len(json.loads(read(archive, "figures.json"))["rows"]) == len(run.TINY_ROWS)
    with tarfile.open(archive) as files:
        assert any(f"tuning_cache/{target.replace(':', '-')}-emulator/" in name for name in files.getnames())
