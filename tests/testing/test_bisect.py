"""bisect on functions as users write them. test_fuzz.py has it blame every seeded fault."""

import runpy

import pytest
import torch
from comparing import sample
from faults import FAULTS, Fault, seed

import tdsl
from tdsl.passes import pipeline
from tdsl.testing import bisect


def model(x, w):
    h = tdsl.tanh(x)
    gap = h * w - x
    return tdsl.sum(tdsl.exp(gap), axis=0)


def lines(found):
    return [place.text for place in found.locations]


def test_nothing_is_blamed_for_a_right_call(backend, device):
    assert bisect(tdsl.jit(model, backend=backend), sample(5, 3).to(device), w=sample(3).to(device)) is None


def test_a_pass_is_blamed_with_its_line_and_a_script_and_disable_skips_it(monkeypatch, tmp_path):
    args = sample(50, 3).T.contiguous().T, sample(3)
    with monkeypatch.context() as patch:
        seed(FAULTS["a subtraction fused as an addition"], patch)
        found = bisect(tdsl.jit(lambda x, w: model(x, w), backend="numpy"), *args)
        assert (found.culprit, lines(found)) == ("form_fma", ["gap = h * w - x"])
        assert "disable=['form_fma']" in str(found)
        assert bisect(tdsl.jit(model, backend="numpy", disable=[found.culprit]), *args) is None
        (tmp_path / "repeat.py").write_text(found.script)
        with pytest.raises(AssertionError, match="form_fma"):
            runpy.run_path(str(tmp_path / "repeat.py"))
    runpy.run_path(str(tmp_path / "repeat.py"))


def test_a_pass_that_raises_is_blamed_at_the_node_that_it_was_on(monkeypatch):
    def broken(graph):
        return graph.rewrite(lambda old, node: node if node.op != "exp" else node["axis"])

    monkeypatch.setattr(pipeline, "PASSES", [*pipeline.PASSES, pipeline.Pass("broken", broken)])
    found = bisect(model, sample(5, 3), sample(3))
    assert (found.culprit, lines(found)) == ("broken", ["return tdsl.sum(tdsl.exp(gap), axis=0)"])
    assert "KeyError" in found.symptom


def test_a_wrong_gradient_rule_is_blamed_at_its_operation(monkeypatch):
    seed(FAULTS["a wrong gradient rule"], monkeypatch)
    found = bisect(
        tdsl.jit(tdsl.grad(lambda x, w: model(x, w).sum()), backend="numpy"), sample(5, 3), sample(3)
    )
    assert (found.culprit, lines(found)) == ("expand_gradients", ["gap = h * w - x"])


@pytest.mark.parametrize("disable", [[], ["fuse"]])
def test_only_the_wrong_kernel_is_blamed_in_a_loop_too(disable, monkeypatch):
    def step(h, x):
        return tdsl.repeat(tdsl.sin(h[::2] + x), 2), None

    def f(xs, w):
        start = tdsl.cos(w @ w)[0]
        return tdsl.scan(step, start + tdsl.arange(8), xs)[0]

    seed(FAULTS["a wrong stride"], monkeypatch)
    found = bisect(tdsl.jit(f, backend="cpu", disable=disable), sample(3, 4), sample(8, 8))
    assert found.kind == "kernel" and not any("w @ w" in line for line in lines(found))


def test_memory_is_blamed_when_every_kernel_is_right_by_itself(monkeypatch):
    def f(x):
        return x.at[0].set(7), x.sum(axis=0)

    seed(Fault("tdsl.passes.flow:_plan", "not is_dead(base, number) or", "False and", "memory"), monkeypatch)
    assert bisect(tdsl.jit(f, backend="cpu"), torch.ones(3, 2)).culprit == "memory"


def test_a_call_that_could_not_be_checked_is_not_cleared_without_a_warning():
    with pytest.warns(UserWarning, match="are unchecked"):
        assert bisect(tdsl.jit(lambda x: (x + 1e9) - 1e9, backend="numpy"), sample(9)) is None
