"""Faults that other tensor compilers have had, in precision, layouts and index arithmetic."""

import math

import numpy as np
import pytest
import torch
from comparing import run, sample

import tdsl
from tdsl import nn

N, M = tdsl.dims("N M")


@pytest.fixture(params=["kernels", "numpy"])
def call(request, backend, device):
    if request.param == "numpy":
        backend, device = "numpy", "cpu"
    return lambda function, *args, **options: run(function, *args, backend=backend, device=device, **options)


def test_a_pair_of_casts_rounds(call):
    found = call(lambda x: x.astype(tdsl.float16).astype(tdsl.float32), torch.tensor([2049.0, 70000]))
    assert found.tolist() == [2048, math.inf]


def test_float16_accumulates_in_float32(call):
    assert call(tdsl.mean, torch.full((1000,), 100.0).half()).item() == 100


def test_float16_rounds_only_at_the_return_astype_and_contractions(call):
    inlined = tdsl.jit(lambda x: x + 1)

    def function(x):
        odd = inlined(x)
        return odd - x, odd.astype(tdsl.float16) - x, odd @ tdsl.ones(1, tdsl.float16) - x, odd

    assert [y.item() for y in call(function, torch.tensor([2048.0]).half())] == [1, 0, 0, 2048]


def test_float32_contractions_do_not_use_tf32(call):
    a = torch.full((32, 32), 1 + 2**-12)
    assert torch.equal(call(tdsl.matmul, a, torch.eye(32)).cpu(), a)


def test_reductions_keep_nan(call):
    top, place = call(lambda x: (x.max(), x.argmax()), torch.tensor([math.nan, 6, 8]))
    assert (math.isnan(top), place.item()) == (True, 0)


def test_cross_entropy_survives_a_long_run_of_minus_infinity(call):
    logits = torch.full((1, 100_000), -math.inf)
    logits[0, -1] = 3
    assert call(nn.cross_entropy, logits, torch.tensor([99_999])).item() == 0


def test_an_empty_contraction_gives_zeros(call):
    for specs in (None, (tdsl.float32[N, M], tdsl.float32[M])):
        assert call(lambda a, b: a @ b, torch.ones(5, 0), torch.ones(0), specs=specs).tolist() == [0] * 5


def test_a_size_that_is_1_only_at_run_time_does_not_broadcast(call):
    for specs in [(tdsl.float32[N], tdsl.float32[M]), (tdsl.float32[N], None)]:
        with pytest.raises(tdsl.ShapeError):
            call(lambda x, y: x + y, torch.ones(1), torch.ones(3), specs=specs)


def test_negative_strides_are_followed(backend, device):
    reversed_view = np.array([3.0, 2.0, 1.0])[::-1]
    weights = torch.tensor([100.0, 10, 1], dtype=torch.float64)
    assert run(lambda w: tdsl.vecdot(reversed_view, w), weights, backend=backend, device=device) == 123
    assert (
        run(tdsl.vecdot, reversed_view, weights.numpy(), backend="cpu" if backend == "triton" else backend)
        == 123
    )


def test_a_broadcast_view_multiplies_like_its_copy(backend, device):
    view, other = sample(1, 5).to(device).expand(4, 5), sample(5, 3).to(device)
    product = tdsl.jit(tdsl.matmul, backend=backend)
    assert torch.equal(product(view, other), product(view.contiguous(), other))


def test_alignment_is_not_assumed(backend, device):
    increment = tdsl.jit(lambda x: x + 1, backend=backend)
    assert increment(torch.arange(128.0, device=device)).tolist() == list(range(1, 129))
    assert increment(torch.arange(129.0, device=device)[1:]).tolist() == list(range(2, 130))


@pytest.mark.filterwarnings("ignore:.*in place")
def test_a_donated_shift_reads_before_it_writes(call):
    assert call(lambda x: x.at[1:].set(x[:-1]), torch.arange(4), donate="x").tolist() == [0, 0, 1, 2]


def test_division_floors(call):
    assert [y.tolist() for y in call(lambda x: (x // 2, x % 2), torch.tensor([-7, 7]))] == [[-4, 3], [1, 1]]


def test_a_nested_modulo_in_a_size_is_not_simplified_away(call):
    assert call(lambda x: tdsl.ones((2 * (N % 3)) % 8), torch.ones(2), specs=(tdsl.float32[N],)).shape == (4,)


@pytest.mark.parametrize("specs", [None, (tdsl.float16[N, M],)], ids=["static", "symbolic"])
@pytest.mark.parametrize("function", [lambda x: x.sum(1), lambda x: x[60000:60002] * 2], ids=["sum", "slice"])
def test_offsets_past_two_to_the_31_are_64_bit(function, specs):
    plan = tdsl.jit(function, specs=specs).lower(tdsl.float16[70000, 40000], target="cuda:90")
    assert "int64" in plan.kernels[0].source


def test_a_slice_that_starts_past_two_to_the_31_reads_the_right_elements():
    x = torch.empty(2**31 + 64, dtype=torch.uint8)  # only the pages that are touched become real
    x[-64:] = torch.arange(64)
    for specs in (None, (tdsl.uint8[N],)):
        assert run(lambda x: x[2**31 + 60 :] + 1, x, backend="cpu", specs=specs).tolist() == [61, 62, 63, 64]


def test_a_batch_of_70000_matrices_has_a_legal_grid(backend, device):
    specs = (tdsl.float32[70000, 2, 2],) * 2
    source = tdsl.jit(tdsl.matmul).lower(*specs, target="cuda:90").kernels[0].source
    assert "program_id(0)" in source
    assert "program_id(1)" not in source and "program_id(2)" not in source  # only axis 0 may exceed 65,535
    if backend != "interpret":
        a = sample(70000, 2, 2)
        torch.testing.assert_close(run(tdsl.matmul, a, a, backend=backend, device=device).cpu(), a @ a)
