"""Tuning caches that a release wrote are still found and used."""

import json
import runpy
import shutil
from functools import cached_property
from pathlib import Path

import pytest
import torch
from tuning import only_candidates

import tdsl
from tdsl.autotune.results import device_kind
from tdsl.codegen import configs
from tdsl.codegen.configs import Space
from tdsl.runtime.cpu import CpuBackend

HERE = Path(__file__).parent / "released"
FILES = {path.stem: json.loads(path.read_text())["entries"] for path in HERE.glob("*/*.json")}
CALLS = runpy.run_path(str(HERE / "programs.py"))["CALLS"]
#: Those of af777bd, on any target. Never add to them: a later knob has a default instead.
KNOBS = {"warps", "stages", "group", "prefetch", "outer", "lane", "inner", "split", "rows", "side"}
KNOBS |= {"dot", "m", "n", "k", "d", "turn"}


@pytest.fixture
def released(folders, monkeypatch):
    """The files, as if this machine had made them. Any kernel without one would be searched."""
    shutil.copytree(next(HERE.glob("cpu-*")), folders.shared / device_kind(CpuBackend()))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    only_candidates(monkeypatch)


@pytest.fixture(params=["as it is", "with a new knob"])
def knob(request, monkeypatch):
    if request.param == "with a new knob":
        old = Space.choices.func
        choices = cached_property(lambda space: {**old(space), "unroll": (4, 1)})
        choices.__set_name__(Space, "choices")
        monkeypatch.setattr(Space, "choices", choices)
        monkeypatch.setitem(configs.DEFAULTS, "unroll", 1)


def test_every_entry_is_used_and_nothing_is_searched(released, knob, monkeypatch):
    used, products, mm = set(), [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: products.append(mm(a, b, out=out)))
    for program, args in CALLS.values():
        function = tdsl.jit(program)
        tdsl.testing.verify(function, *args)
        assert function.cache_info().tunings == 0
        for step in function.lower(*args).steps:
            assert [step.config] == [entry["config"] for entry in FILES[step.space.kernel.key]]
            used.add(step.space.kernel.key)
    assert used == FILES.keys()
    assert len(products) == 1  # the entry that names the vendor's GEMM


def test_a_config_that_lacks_a_knob_is_scheduled_with_its_default(knob, monkeypatch):
    seen, schedule = [], configs.schedule
    monkeypatch.setattr(configs, "schedule", lambda *args: seen.append(args[1]) or schedule(*args))
    program, args = CALLS["matmul"]
    (kernel,) = tdsl.jit(program).lower(*args).kernels
    defaults = {name: value for name, value in configs.DEFAULTS.items() if name in kernel.step.space.choices}
    assert seen == [{**defaults, **kernel.config}] and "vendor" in defaults
    assert configs.DEFAULTS.keys().isdisjoint(kernel.config)


@pytest.mark.parametrize("target", ["cpu", "cuda:90"])
def test_every_later_knob_has_a_default(target):
    for program, args in CALLS.values():
        for step in tdsl.jit(program).lower(*args, target=target).steps:
            assert step.space.kernel.key in FILES
            for name in step.space.choices.keys() - KNOBS:
                assert configs.DEFAULTS[name] in step.space.choices[name]
