"""`tdsl check` and `tdsl bisect`."""

import multiprocessing
import os
import sys

import pytest
from faults import FAULTS, seed

from tdsl.testing import fuzz

MODELS = """
import tdsl
B, D = tdsl.dims("B D")

def scaled(x: tdsl.floating[B, D], power: int):
    return x * x - x * 10**power

def softmax(x: tdsl.float32[B]):
    return tdsl.exp(x) / tdsl.sum(tdsl.exp(x))

def lost(x: tdsl.float32[B]):
    return (tdsl.sin(x) + 1e9) - 1e9

def bare(x):
    return x
"""


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("TDSL_BACKEND", "numpy")
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "checked.py").write_text(MODELS)
    yield tmp_path / "checked.py"
    sys.modules.pop("checked", None)


def test_check_counts_its_examples_and_lists_the_audit(cli, models):
    done = cli(
        "check", f"{models}:scaled", "power=5", "B=1,8", "--examples", 12, "--seed", 0, "--grad", "--json"
    )
    assert (done.status, done.data["examples"], done.data["failures"]) == (0, 12, 0)
    assert [(f["kind"], f["location"]) for f in done.data["findings"]] == [("overflow", f"{models}:6")]


def test_a_failed_check_exits_with_1_and_writes_its_script(cli, models, tmp_path):
    done = cli(
        "check", f"{models}:softmax", "--seed", 0, "--examples", 500, "--script", tmp_path / "repeat.py"
    )
    assert done.status == 1 and f"{models}:9" in done.out
    assert "checked.softmax" in (tmp_path / "repeat.py").read_text()


@pytest.mark.parametrize("words", [("check", "--examples", 5, "--seed", 0), ("bisect",)])
def test_what_was_not_checked_is_counted_and_warned_of(cli, models, words):
    with pytest.warns(UserWarning, match="are unchecked"):
        data = cli(*words, f"{models}:lost", "B=50", "--json").data
        shown = cli(*words, f"{models}:lost", "B=50")
    assert data["elements"] / 2 < data["unchecked"] <= data["elements"]
    assert shown.status == 0 and f"{data['unchecked']} unchecked" in shown.out


def test_a_function_without_specs_is_bad_usage(cli, models):
    done = cli("check", f"{models}:bare")
    assert done.status == 2 and "argument x has no spec" in done.err


def test_without_a_function_it_fuzzes_the_compiler(cli):
    done = cli("check", "--backend", "numpy", "--examples", 7, "--json")
    assert (done.status, done.data["examples"], done.data["failures"]) == (0, 7, 0)
    assert 0 <= done.data["unchecked_share"] < 0.5


def test_a_program_that_ends_the_process_is_reported_with_its_script(cli, monkeypatch):
    forking = multiprocessing.get_context("fork")  # so that the worker has the patch
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: forking)
    monkeypatch.setattr(fuzz, "run_case", lambda *_: os._exit(9))
    done = cli("check", "--backend", "numpy", "--json")
    assert (done.status, done.data["failures"]) == (1, 1)
    assert "status 9" in done.data["failure"] and "def program(" in done.data["script"]


def test_bisect_names_the_pass_or_says_that_all_is_well(cli, models, monkeypatch):
    words = "bisect", f"{models}:scaled", "B=3", "D=4", "power=1"
    assert (done := cli(*words, "--json")).status == 0 and done.data["culprit"] is None
    seed(FAULTS["a subtraction fused as an addition"], monkeypatch)
    assert (done := cli(*words)).status == 1 and "'form_fma'" in done.out and f"{models}:6" in done.out
