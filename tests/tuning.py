"""What the tests of the tuner and of the command line share."""

import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tdsl.autotune import budget, search, store, tuner
from tdsl.cli import main
from tdsl.codegen.configs import Space
from tdsl.runtime import binaries

MODEL = """
import tdsl

B, T, D = tdsl.dims("B T D")

@tdsl.jit
def norm(x: tdsl.floating[T, 64], w: tdsl.floating[64]):
    return x * tdsl.rsqrt(tdsl.mean(x * x, axis=-1, keepdims=True) + 1e-6) * w

@tdsl.jit
def scale(x: tdsl.floating[B, T], factor: int = 2):
    print("tracing")
    return x * factor
"""


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Empty caches, the default policy, and `model.py` in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TDSL_TUNING_CACHE", str(tmp_path / "tuning_cache"))
    monkeypatch.delenv("TDSL_TUNE", raising=False)
    (tmp_path / "model.py").write_text(MODEL)
    yield SimpleNamespace(root=tmp_path, cache=tmp_path / "cache", shared=tmp_path / "tuning_cache")
    sys.modules.pop("model", None)


def forget_binaries():
    """As a new process would."""
    binaries._held.clear()


def entries(folder):
    return [entry for path in store.record_paths(folder) for entry in store.read(path).entries]


def only_candidates(monkeypatch, *changes):
    """Every kernel gets a search, which tries just these changes to its config, however long it takes."""
    monkeypatch.setattr(search, "neighbours", lambda space, config: [(1, {**config, **x}) for x in changes])
    monkeypatch.setattr(search, "_HOPELESS", float("inf"))
    monkeypatch.setattr(tuner, "_TOO_SMALL", {"quick": (0, 0), "full": (0, 0)})
    monkeypatch.setattr(budget, "CALL_SECONDS", 1000)
    monkeypatch.setitem(tuner.BUDGETS, "quick", 100)
    monkeypatch.setitem(tuner.BUDGETS, "full", 1000)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. With --json, `.data` is what it printed."""

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(
            status=stop.value.code, out=out, err=err, data="--json" in words and json.loads(out)
        )

    return run


def in_new_process(words, emulated=None, **environment):
    """What Python prints. `emulated` is the target of the GPU that it gets."""
    tests = Path(__file__).parent
    paths = [tests.parent, emulated and tests / "emulator" / "site", os.environ.get("PYTHONPATH")]
    environment |= {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "EMULATED_GPU": emulated or "",
    }
    ran = subprocess.run(
        [sys.executable, *words], env=os.environ | environment, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def forked(function, *args):
    """A real process that need not import torch again."""
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    return process


def untuned(monkeypatch, family, **knobs):
    """Changes the untuned configs of one family."""
    guess = Space.guess

    def changed(space, sizes):
        return {**guess(space, sizes), **(knobs if space.kernel.family == family else {})}

    monkeypatch.setattr(Space, "guess", changed)
