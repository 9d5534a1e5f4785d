"""verify and check catch the seeded faults that need tall columns, large masks or edge values."""

import math
import sys

import numpy as np
import pytest
import torch
from comparing import sample
from faults import RARE_FAULTS, seed

import tdsl
from tdsl import nn
from tdsl.testing import check, verify
from tdsl.testing.check import examine

(N,) = tdsl.dims("N")


def masked_gradient(q, k, v, allowed):
    return tdsl.grad(lambda v: (nn.softmax(tdsl.where(allowed, q @ k.T, -1e9), -1) @ v).sum())(v)


CALLS = [
    ("a sum that drifts", lambda x: x.sum(0), lambda: [torch.full((1_000_000, 4), 0.1)]),
    ("a sum that drifts", lambda x: tdsl.var(x, axis=0), lambda: [sample(400_000, 2) + 54321]),
    ("a sum that drifts within a tile", lambda x: x.mean(1), lambda: [torch.full((4, 65536), 0.1)]),
    (
        "a peak that swallows attention's total",
        masked_gradient,
        lambda: [*sample(3, 16, 8), torch.arange(16)[:, None] != 3],
    ),
]


@pytest.mark.parametrize(("name", "function", "arguments"), CALLS)
def test_verify_fails_with_the_fault_and_checks_every_element_without(name, function, arguments, monkeypatch):
    backend, args = RARE_FAULTS[name].backend, arguments()
    assert verify(function, *args, backend=backend).unchecked == 0
    seed(RARE_FAULTS[name], monkeypatch)
    with pytest.raises(tdsl.NumericsError):
        verify(function, *args, backend=backend)


def test_a_fault_that_widens_its_own_tolerance_is_not_vouched_for(monkeypatch):
    seed(RARE_FAULTS["a gradient rule that adds the two"], monkeypatch)
    with pytest.warns(UserWarning, match="128 of the 128 elements"):
        verify(masked_gradient, *CALLS[-1][2](), backend="numpy")


def test_check_finds_a_sum_that_drifts(monkeypatch):
    def total(x: tdsl.float32[N, 4]):
        return x.sum(0)

    options = {
        "examples": 2,
        "seed": 0,
        "backend": "cpu",
        "sizes": {"N": 400_000},
        "ranges": {"x": (0.1, 0.1001)},
    }
    assert check(total, **options).report.unchecked == 0
    seed(RARE_FAULTS["a sum that drifts"], monkeypatch)
    monkeypatch.setattr(sys.modules["tdsl.testing.check"], "_SHRINK_SECONDS", 0)
    with pytest.raises(tdsl.NumericsError):
        check(total, **options)


#: The reference shares these faults, so only `against=` can show them.
SHARED = {
    "a root for a power, at the edges too": (
        lambda x: x**-0.5,
        lambda x: np.power(x, -0.5),
        np.float32([-0.0, -math.inf]),
    ),
    "a number that is not rounded for a stored half": (
        lambda x: x == 3.14,
        lambda x: x.astype(np.float16) == 3.14,
        np.float16([3.14]),
    ),
    "padding that wins a tie": (
        lambda x: tdsl.grad(lambda x: nn.max_pool1d(x, 3, 2, 1).sum())(x).sum(),
        lambda x: np.float64(2),
        np.full((1, 1, 4), -math.inf, np.float32),
    ),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_fault_at_an_edge_fails_against_numpy(name, monkeypatch):
    function, truth, x = SHARED[name]
    assert examine(function, [x], backend="numpy", against=truth).unchecked == 0
    seed(RARE_FAULTS[name], monkeypatch)
    with pytest.raises(tdsl.NumericsError):
        examine(function, [x], backend="numpy", against=truth)
