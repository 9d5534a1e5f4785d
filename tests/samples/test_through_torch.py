"""A seeded draw of `make samples-torch`, and that its comparison can fail."""

import random

import pytest
import torch

from samples.compiled import Call
from tdsl import lang
from tdsl.aten.rules import RULES, Declined

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_draw_of_samples_agrees_with_eager():
    from samples.through_torch import OPERATORS, Tally, parse, run

    tally, options = Tally(), parse(["--most", "1"])
    for name in random.Random(0).sample(sorted(OPERATORS), 20):
        for dtype in ("float32", "int64"):
            tally.add(run(name, dtype, options))
    assert not [key for key in tally.outcomes if key[0] == "FAIL"]
    assert sum(count for key, count in tally.outcomes.items() if key[0] == "agree") >= 20


def declines(out, x):
    raise Declined("of this test")


@pytest.mark.parametrize(
    ("name", "rule", "kind", "detail"),
    [
        ("sin", lambda out, x: lang.sin(x) * 1.0001, "FAIL", "values of result 0"),
        ("cos", lambda out, x: x, "FAIL", "values of gradient 0"),
        ("sin", lambda out, x: x.shape[1], "FAIL", "a fault in tdsl"),
        ("sin", declines, "agree", ""),
    ],
)
def test_a_fault_in_a_rule_shows(monkeypatch, name, rule, kind, detail):
    monkeypatch.setitem(RULES, name, rule)
    call = Call(torch.sin, (torch.tensor([0.5, -2.0], requires_grad=True),))
    found = call.outcome("numpy")
    assert found[0] == kind and detail in found[1]
    assert bool(call.reached.library) == (not detail.startswith("values"))


def test_random_results_are_compared_by_their_distribution(monkeypatch):
    call, right = Call(torch.rand_like, (torch.zeros(50),)), RULES["rand_like"]
    assert call.outcome("numpy")[0] == "agree"
    monkeypatch.setitem(RULES, "rand_like", lambda *args, **options: right(*args, **options) ** 2)
    assert call.outcome("numpy")[0] == "FAIL"
