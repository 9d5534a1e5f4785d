"""`tdsl warm` and `tdsl cache`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tuning import entries, forget_binaries, only_candidates

import tdsl
from tdsl.autotune.tuner import Tuner
from tdsl.autotune.warm import shares
from tdsl.cli import warm
from tdsl.cli.subject import load, parse_assignments

pytestmark = pytest.mark.usefixtures("folders")
ROOT = str(Path(__file__).parents[2])


def frozen(name):
    forget_binaries()
    return load(name).with_options(tune="frozen")


def sizes_in(folder):
    return sorted(entry.sizes for entry in entries(folder))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["B=1,8"], [1, 8]),
        (["B=1,", "8"], [1, 8]),
        (["B=1, 8"], [1, 8]),
        (["B=1,8,"], [1, 8]),
        (["B=1", ",8,8"], [1, 8]),
        (["B=128..1000"], [128, 256, 512, 1000]),
        (["B=0..4,7"], [0, 1, 2, 4, 7]),
        (["B=true,tanh,0.5,(1, 2)"], [True, "tanh", 0.5, (1, 2)]),
    ],
)
def test_values_may_be_typed_loosely(words, expected):
    assert parse_assignments(words) == {"B": expected}


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["model.py:norm", "t=4"], "no size or argument t\n  Did you mean T?"),
        (["model.py:norm", "T=8..2"], "is reversed"),
        (["model.py:norm", "T=-1"], "must be a whole number"),
        (["model.py:norm", "T=1.5"], "must be a whole number"),
        (["model.py:norm", "T="], "is not NAME=VALUE"),
        (["model.py:norm", "T=1", "T=2"], "given twice"),
        (["model.py:norm"], "needs the size T"),
        (["model.py:scale", "B=1..9999999999", "T=1..9999999999", "factor=1..9999"], "the most is 10,000"),
        (["model.py:nrom", "T=1"], "Did you mean norm?"),
        (["missing.py:norm"], "there is no file missing.py"),
        (["model.py"], "names no function"),
        (["model.py:norm", "T=1", "--dtype", "int8"], "--dtype cannot be"),
        (["model.py:norm", "T=1", "--target", "cuda"], "unknown target"),
        (["model.py:norm", "T=1", "--shard", "3/2"], "--shard cannot be"),
        (["model.py:norm", "T=1", "--backend", "gpu"], "backend cannot be"),
        ([], "warm needs"),
    ],
)
def test_bad_usage_is_refused_at_once_with_the_reason(words, reason, cli, folders):
    done = cli("warm", *words)
    assert done.status == 2 and reason in done.err
    assert not folders.shared.exists() and not folders.cache.exists()


def test_moved_caches_serve_a_frozen_process_that_has_no_compiler(cli, folders):
    done = cli("warm", "model.py:norm", "T=1..4096", "--budget", "2", "--json")
    assert done.status == 0 and sizes_in(folders.shared) == [(2**n,) for n in range(13)]
    moved = folders.root / "elsewhere"
    moved.mkdir()
    for folder in (folders.cache, folders.shared):
        shutil.move(folder, moved)
    (moved / "renamed.py").write_text("\n\n" + Path("model.py").read_text())
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    script = """
import torch, renamed
for x in (torch.randn(37, 64), torch.randn(64, 3000).T):
    torch.testing.assert_close(renamed.norm(x, torch.ones(64)), torch.rms_norm(x, [64], eps=1e-6))
print(renamed.norm.cache_info())
"""
    environment = {"PATH": "", "PYTHONPATH": ROOT, "TDSL_TUNE": "frozen", "TDSL_CACHE_DIR": "cache"}
    ran = subprocess.run(
        [sys.executable, "-B", "-c", script], env=environment, cwd=moved, capture_output=True, text=True
    )
    assert ran.stdout == "Counts(traces=1, compiles=0, tunings=0)\n", ran.stderr
    assert {path: path.stat().st_mtime_ns for path in moved.rglob("*")} == before


def test_check_finds_gaps_and_changes_nothing(cli, folders):
    words = "warm", "model.py:norm", "T=4,64"
    assert cli(*words, "--check").status == 1 and not folders.shared.exists() and not folders.cache.exists()
    assert cli(*words, "--budget", "0").status == 0
    assert cli(*words, "--check").status == cli("warm", "model.py:norm", "T=37", "--check").status == 0
    assert cli("warm", "model.py:norm", "T=64,65", "--check", "--json").data["gaps"] == 1
    shutil.rmtree(folders.cache)
    assert "no binary" in cli(*words, "--check").out
    assert [row["status"] for row in cli(*words, "--json", "--budget=0").data["kernels"]] == ["kept"] * 2
    assert cli(*words, "--check").status == 0


def test_warm_goes_on_after_ctrl_c_and_betters_only_searches_that_were_cut_short(cli, folders, monkeypatch):
    only_candidates(monkeypatch, {"prefetch": 0})
    real, words = Tuner.search, ("warm", "model.py:norm", "T=2,4,8", "--json")

    def interrupted(tuner, space, sizes, seconds):
        if 8 in sizes.values():
            raise KeyboardInterrupt
        return real(tuner, space, sizes, seconds)

    def statuses(*more):
        return [row["status"] for row in cli(*words, *more).data["kernels"]]

    with monkeypatch.context() as patch:
        patch.setattr(Tuner, "search", interrupted)
        assert cli(*words, "--budget", "0").data["stopped"] and sizes_in(folders.shared) == [(2,), (4,)]
    assert statuses("--budget", "0") == ["kept", "kept", "measured"]
    assert statuses() == ["tuned"] * 3
    assert statuses() == ["kept"] * 3


@pytest.mark.parametrize("shards", [("0/2", "1/2"), ("1/2", "2/2")])
def test_shards_divide_the_work_and_merge_joins_it(shards, cli, folders, monkeypatch):
    for name, shard in zip("ab", shards):
        with monkeypatch.context() as patch:
            patch.setenv("TDSL_TUNING_CACHE", name)
            cli("warm", "model.py:norm", "T=1..8", "--shard", shard)
        assert len(entries(folders.root / name)) == 2
    assert len(cli("cache", "merge", "a", "b", "--json").data["changed"]) == 1
    assert cli("cache", "merge", "a", "--json").data["changed"] == []
    assert [row["sizes"] for row in cli("cache", "ls", "--json").data["entries"]] == [[1], [2], [4], [8]]
    assert "4 entries" in cli("cache", "ls").out and cli("cache", "merge", "nowhere").status == 2
    (kind,) = folders.shared.iterdir()
    cli("cache", "prune", "--device", kind.name, "--keep", "0")
    assert cli("cache", "ls", "--json").data == {
        "entries": [],
        "problems": [],
        "binaries": 0,
        "binary_bytes": 0,
    }


def test_under_torchrun_a_rank_takes_its_share(cli, folders, monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "3"}.items():
        monkeypatch.setenv(name, value)
    cli("warm", "model.py:norm", "T=1..32")
    assert sizes_in(folders.shared) == [(2,), (16,)]


def test_grad_warms_the_backward_too(cli):
    x, w = torch.randn(3, 64, requires_grad=True), torch.ones(64, requires_grad=True)
    cli("warm", "model.py:norm", "T=4")
    with pytest.raises(tdsl.CacheMiss):
        frozen("model.py:norm")(x, w).sum().backward()
    cli("warm", "model.py:norm", "T=4", "--grad")
    frozen("model.py:norm")(x, w).sum().backward()
    torch.testing.assert_close(w.grad, torch.rms_norm(x, [64], eps=1e-6).sum(0))


def test_a_script_has_every_call_warmed(cli, folders, monkeypatch):
    Path("train.py").write_text(
        "import sys, torch, model\n"
        "if __name__ == '__main__':\n"
        "    print(model.scale(torch.ones(2, int(sys.argv[2])), 7).sum())\n"
        "    sys.exit(0)\n"
    )
    monkeypatch.setenv("TDSL_TUNE", "frozen")
    words = "--script", "train.py", "--json", "--", "--steps", "5"
    assert cli("warm", "--check", *words).status == 1 and not folders.cache.exists()
    del sys.modules["model"]
    assert cli("warm", *words).status == 0 and sizes_in(folders.shared) == [(2, 5)]
    assert frozen("model.py:scale")(torch.ones(2, 7), 7).eq(7).all()


def test_a_bucket_is_warmed_at_a_size_that_the_function_takes(cli, folders):
    Path("picky.py").write_text(
        "import tdsl\n"
        "T = tdsl.dim('T', min=2, max=12)\n"
        "def step(x: tdsl.float32[T], rate: tdsl.float32):\n"
        "    return x * rate\n"
    )
    done = cli("warm", "picky.py:step", "T=1..16")
    assert done.status == 0 and "skipped T=1: " in done.out
    assert sorted(set(sizes_in(folders.shared))) == [(2,), (4,), (8,), (12,)]
    for rate in (0.5, torch.tensor(0.5)):
        assert frozen("picky.py:step")(torch.ones(11), rate).eq(0.5).all()


def test_for_a_gpu_that_is_not_here_warm_only_compiles_both_variants(cli, folders):
    pytest.importorskip("triton")
    words = "warm", "model.py:scale", "B=16", "T=32", "--target", "hip:gfx90a", "--json"
    assert [row["status"] for row in cli(*words).data["kernels"]] == ["compiled"]
    assert not folders.shared.exists() and len(os.listdir(folders.cache / "binaries")) == 2
    assert cli(*words, "--check").status == 0


def test_sizes_too_large_to_time_are_still_compiled(cli, folders):
    with pytest.warns(UserWarning, match="MemoryError: its trials would need"):
        done = cli("warm", "model.py:norm", f"T={2**36}", "--json")
    assert [row["status"] for row in done.data["kernels"]] == ["compiled"] and not folders.shared.exists()


def test_the_budget_goes_where_the_time_does():
    assert shares([1, 100, 0, 20, 30], 60) == pytest.approx([15, 15, 0, 15, 15])
    assert shares([1, 60, 0, 20, 20], 10) == pytest.approx([0, 6, 0, 2, 2])
    assert shares([1, 3], 0.5) == [0, 0.5] and shares([1, 3], 0) == [0, 0] and shares([], 9) == []


def test_a_log_gets_progress_and_a_short_summary(cli, monkeypatch):
    monkeypatch.setenv("TDSL_PROGRESS", "on")
    monkeypatch.setattr(warm, "_BETWEEN_LINES", 0)
    monkeypatch.setattr(warm, "_MOST_ROWS", 2)
    done = cli("warm", "model.py:norm", "T=1,2,4,4096", "--budget", "0")
    assert "warming 4 kernels" in done.err and "warmed 3 of 4" in done.err
    assert done.out.count("_kernel") == 2 and "T=4096" in done.out and "and 2 more" in done.out
