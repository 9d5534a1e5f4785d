"""`make samples` leaves no public function out, and its comparison can fail."""

import pytest
import torch

import tdsl
from samples.compare import Case, Mismatch
from samples.twins import TWINS, WITHOUT_TWIN, Twin


def test_each_public_function_has_a_twin_or_a_reason():
    names = {name: getattr(tdsl, name) for name in tdsl.__all__}
    names |= {f"nn.{name}": getattr(tdsl.nn, name) for name in tdsl.nn.__all__}
    functions = {name for name, value in names.items() if callable(value) and not isinstance(value, type)}
    paired, unpaired = {twin.ours for twin in TWINS}, set(" ".join(WITHOUT_TWIN.values()).split())
    assert paired | unpaired == functions | {"Tensor"}
    assert not paired & unpaired


class Cube:
    name = "cube"

    def __call__(self, x):
        return x**3


def with_flat_slope(x):
    fixed = tdsl.stop_gradient(x)
    return fixed**3 + 3 * fixed**2 * (x - fixed)


@pytest.mark.parametrize(
    ("ours", "order", "aspect"),
    [
        (lambda x: x**3 * (1 + 1e-9), 0, "values"),
        (lambda x: (x**3)[None], 0, "shape"),
        (lambda x: (x**3).astype(tdsl.float32), 0, "dtype"),
        (lambda x: tdsl.stop_gradient(x) * x**2, 1, "values"),
        (with_flat_slope, 2, "values"),
    ],
)
def test_a_fault_shows_at_its_own_order(ours, order, aspect):
    x = torch.tensor([0.5, -2.0, 3.0], dtype=torch.float64)
    case = Case(Twin("pow", "cube", lambda _, x: ours(x)), Cube(), x.dtype, (x,), {})
    for lower in range(order):
        case.check(lower, "numpy")
    with pytest.raises(Mismatch, match=aspect):
        case.check(order, "numpy")
