"""The command in a `CacheMiss` is run as it is printed, and must fill the gap."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tuning import forget_binaries

import tdsl
from tdsl.cli.subject import load

SERVED = """
from typing import NamedTuple
import tdsl

T, S = tdsl.dims("T S")

class Layer(NamedTuple):
    w: tdsl.floating[4]

@tdsl.jit
def stack(x: tdsl.floating[..., T, 4], layers: list[Layer], slots: S, rate: float, mode="plain", axes=(0,)):
    for layer in layers:
        x = x * layer.w * rate
    return (tdsl.tanh(x) if mode == "two words" else x).sum(axes)[..., None] + tdsl.arange(slots)

def plain(x: tdsl.float32[T], w: tdsl.float32[T]):
    return tdsl.exp(x * w)

def bare(x):
    return x - 7
"""


@pytest.fixture
def served(folders, monkeypatch):
    (folders.root / "my app").mkdir()
    (folders.root / "my app" / "served.py").write_text(SERVED)
    monkeypatch.setenv("TDSL_TUNE", "frozen")
    load("my app/served.py:stack")
    yield sys.modules["served"]
    del sys.modules["served"]


def commands(call):
    with pytest.raises(tdsl.CacheMiss) as missed:
        call()
    return [shlex.split(line) for line in re.findall(r"^  (?:run:|or: ) tdsl (.*)", str(missed.value), re.M)]


def follow(call, cli, position=0):
    words = commands(call)[position]
    done = cli(*words)
    assert done.status == 0, done.err
    forget_binaries()
    call()
    return words


def test_the_command_gives_sizes_dtype_and_static_arguments(served, cli):
    x, layers = torch.ones(2, 5, 4).half(), [served.Layer(torch.ones(4).half())] * 2
    words = follow(lambda: served.stack(x, layers, 3, 0.5, axes=(0, 1), mode="two words"), cli)
    assert words[1].endswith("my app/served.py:stack") and words[-2:] == ["--dtype", "float16"]


def test_the_command_warms_the_backward_too(served, cli):
    x = torch.ones(3, requires_grad=True)
    assert "--grad" in follow(lambda: tdsl.jit(served.plain)(x, x * 2).sum().backward(), cli)


def test_no_command_names_a_function_that_would_get_other_kernels(served, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace())  # as at a prompt
    x = torch.ones(3)
    assert len(commands(lambda: tdsl.jit(served.plain)(x, x))) == 1
    assert commands(lambda: tdsl.jit(served.plain)(x.clone().requires_grad_(), x)) == []
    assert commands(lambda: tdsl.jit(served.plain, donate=0)(x, x)) == []
    with pytest.raises(tdsl.CacheMiss, match="Make this call once"):
        tdsl.jit(served.bare)(x)


@pytest.mark.parametrize("how", ["file", "module", "function"])
def test_the_command_for_a_program_runs_it_again(how, folders, cli, monkeypatch):
    Path("shop").mkdir()
    Path("shop/__init__.py").write_text("")
    Path("shop/serve.py").write_text(
        "import sys, torch, tdsl\n"
        + ("from . import __name__ as package\n" if how == "module" else "")
        + "def f(x: tdsl.float32[tdsl.dim('N')]):\n    return x * x + 3\n"
        "if __name__ == '__main__':\n    tdsl.jit(f)(torch.ones(len(sys.argv[2])))\n"
    )
    monkeypatch.setenv("TDSL_TUNE", "frozen")
    monkeypatch.setattr(sys, "argv", ["serve.py", "--name", "it's long"])
    monkeypatch.syspath_prepend(folders.root)

    def program():
        if how == "module":
            runpy.run_module("shop.serve", run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(folders.root / "shop/serve.py"), run_name="__main__")

    try:
        assert ("--script" in follow(program, cli, int(how == "function"))) == (how != "function")
    finally:
        for name in ("shop", "serve"):
            sys.modules.pop(name, None)


def test_a_module_that_makes_a_frozen_call_as_it_is_imported_can_be_warmed(served, cli):
    Path("eager.py").write_text(SERVED + "import torch\ntdsl.jit(plain)(torch.ones(3), torch.ones(3))\n")
    try:
        follow(lambda: load("eager.py:plain"), cli)
    finally:
        del sys.modules["eager"]
