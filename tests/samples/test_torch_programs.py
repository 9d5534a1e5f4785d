"""A seeded draw of `make fuzz-torch`, and that it can fail."""

import pytest

from samples.torch_programs import WAYS, Program, draw
from tdsl.aten.rules import RULES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:tdsl. the pass")


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 24))]
)
def test_a_random_program_agrees_with_eager(seed):
    program, backend = draw(seed), "cpu" if seed % 4 else "interpret"
    outcomes = [way(program, backend) for way in WAYS]
    assert "FAIL" not in dict(outcomes) and "agree" in dict(outcomes), (outcomes, str(program))


@pytest.mark.parametrize("way", WAYS)
def test_a_small_error_beside_attention_shows(way, monkeypatch):
    lines = ["v0 = F.scaled_dot_product_attention(x0, x0, x0)", "v1 = v0.tanh()"]
    program, right = Program(1, [("abca", [0, 1, 2, 3], False, True)], lines, ["v1"]), RULES["tanh"]
    assert way(program, "numpy") == ("agree", "")
    monkeypatch.setitem(RULES, "tanh", lambda *args: right(*args) + 1e-6)
    assert way(program, "numpy")[0] == "FAIL"
