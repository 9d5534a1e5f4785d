"""Tolerances admit every legal way to compute a result, and little else."""

import math

import numpy as np
import pytest
import torch
from comparing import sample

import tdsl
from tdsl import nn
from tdsl.testing.verify import Expectation, call


def expect(function, *args, **options):
    return Expectation(tdsl.jit(function, backend="numpy", **options), args, {})


def one_by_one(terms):
    return np.cumsum(terms, -1, dtype=np.float32)[..., -1]


ORDERS = {
    "forwards": one_by_one,
    "backwards": lambda x: one_by_one(x[..., ::-1]),
    "lanes": lambda x: one_by_one(one_by_one(x.reshape(*x.shape[:-1], -1, 16).swapaxes(-1, -2))),
    "tiles": lambda x: one_by_one(one_by_one(x.reshape(*x.shape[:-1], 8, -1))),
}
RANDOM = np.random.default_rng(0)
TERMS = {
    "signed": RANDOM.standard_normal((32, 4096)),
    "equal": RANDOM.random((32, 1)).repeat(4096, 1),
    "alternating": (1000 + RANDOM.random((32, 4096))) * (-1) ** np.arange(4096),
    "halves": (1 + RANDOM.random((32, 4096))) * np.sign(np.arange(4096) - 2047.5),
}


def in_stretches(terms, stride):
    """128 at a time one by one, as a kernel may at worst."""
    totals = one_by_one(terms.reshape(*terms.shape[:-1], -1, 128, stride).swapaxes(-1, -2))
    return totals.sum((-1, -2), np.float64).astype(np.float32)


@pytest.mark.parametrize("kind", TERMS)
def test_a_contraction_may_be_taken_in_any_order_and_a_sum_in_short_stretches(kind):
    x = TERMS[kind].astype(np.float32)
    expected = expect(lambda x, ones: (x.sum(axis=-1), x @ ones), x, np.ones(4096, np.float32))
    for order, stride in zip(ORDERS.values(), (1, 4, 16, 32)):
        expected.compare([in_stretches(x, stride), order(x)])


def test_a_large_term_may_absorb_the_small_ones_of_its_stretch_but_not_all():
    x = np.array([1, *[5e-8] * (2**17 - 1)], np.float32)
    expected = expect(tdsl.sum, x)
    expected.compare([in_stretches(x, 1)])
    with pytest.raises(tdsl.NumericsError):
        expected.compare([one_by_one(x)])


@pytest.mark.parametrize("x", [np.full(2**14, 0.1), RANDOM.random(2**22), 1e6 + RANDOM.random(2**20)])
def test_a_sum_that_drifts_fails(x):
    x = x.astype(np.float32)
    for function, drifted in [
        (tdsl.sum, one_by_one(x)),
        (lambda x: tdsl.cumsum(x)[::64], np.cumsum(x)[::64]),
    ]:
        with pytest.raises(tdsl.NumericsError):
            expect(function, x).compare([drifted])


def test_float16_accumulation_and_tf32_operands_are_not_allowed():
    a = sample(32, 64).numpy()
    truncated = (a.view(np.int32) & -(1 << 13)).view(np.float32)
    with pytest.raises(tdsl.NumericsError):
        expect(lambda a: a @ a.T, a).compare([truncated @ truncated.T])
    expect(lambda a: a @ a.T, a, tf32=True).compare([truncated @ truncated.T])
    h = a.astype(np.float16)
    with pytest.raises(tdsl.NumericsError):
        expect(lambda h: h.sum(axis=-1), h).compare([np.cumsum(h, -1, dtype=np.float16)[:, -1]])


def test_cancellation_widens_only_the_elements_that_it_touches():
    x, big = np.float32([0.1, 0.1]), np.float32([1e6, 1])
    expected = expect(lambda x, big: x + big - big, x, big)
    expected.compare([x + big - big])
    assert expected.bounds.tolerance[0][1] < 1e-5 < abs((x + big - big)[0] - 0.1)


def test_the_approximate_exp_of_a_gpu_is_allowed():
    x = np.linspace(-87, 88, 20_001, dtype=np.float32)
    two_to_the = np.exp2((x * np.float32(math.log2(math.e))).astype(np.float64))
    expect(tdsl.exp, x).compare([(two_to_the * (1 + 2.0**-22)).astype(np.float32)])


def test_subnormals_may_be_flushed():
    x = np.float32([1e-20])
    expect(lambda x: x * x * 1e30, x).compare([np.float32([0])])


def test_only_a_decision_that_rounding_could_tip_may_go_either_way():
    x = np.float32([[0.1, 0.2, 0.3], [0.3, 0.2, 0.1], [0.1, 0.1, 0.1]])

    def decide(x):
        totals = x.sum(axis=1)
        return tdsl.argmax(totals), totals > totals[0], tdsl.floor(totals * 5 + 1e-7)

    expected = expect(decide, x)
    right = [np.array(0), np.array([False, False, False]), np.float32([3, 3, 1])]
    expected.compare(right)
    expected.compare([np.array(1), np.array([False, True, False]), np.float32([2, 3, 1])])
    with pytest.raises(tdsl.NumericsError, match=r"result\[1\]\[2\]"):
        expected.compare([right[0], np.array([False, False, True]), right[2]])
    with pytest.raises(tdsl.NumericsError, match=r"result\[2\]\[2\]"):
        expected.compare([*right[:2], np.float32([3, 3, 2])])
    with pytest.raises(tdsl.NumericsError):
        expect(lambda x: tdsl.argmax(x[1:].sum(axis=1)), x).compare([np.array(1)])


def test_an_index_in_doubt_may_read_any_of_its_candidates():
    x, table = torch.ones(64, 3), torch.zeros(64).index_fill(0, torch.tensor(41), 100)
    expected = Expectation(tdsl.jit(lambda x, table: table[tdsl.argmax(x.sum(1) / 7)]), (x, table), {})
    assert expected.compare([np.float32(100)]).unchecked == 1
    with pytest.raises(tdsl.NumericsError):
        expected.compare([np.float32(1000)])


def test_an_index_that_is_not_in_doubt_reads_one_place():
    x, table = torch.ones(64, 3), torch.zeros(64).index_fill(0, torch.tensor(41), 100)
    x[5] = 2
    expected = Expectation(tdsl.jit(lambda x, table: table[tdsl.argmax(x.sum(1) / 7)]), (x, table), {})
    with pytest.raises(tdsl.NumericsError):
        expected.compare([np.float32(100)])


def test_a_tie_between_exact_values_has_one_answer():
    with pytest.raises(tdsl.NumericsError):
        expect(tdsl.argmax, np.float32([1, 3, 3])).compare([np.array(2)])


def test_any_of_several_updates_of_one_place_may_be_kept():
    expected = expect(
        lambda x, i, v: x.at[i].set(v), np.zeros(2, "f"), np.array([0, 0, 0]), np.float32([5, 90, 6])
    )
    for kept in (5, 90, 6):
        expected.compare([np.float32([kept, 0])])
    with pytest.raises(tdsl.NumericsError):
        expected.compare([np.float32([5, 1])])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_tolerance_stays_within_a_hundred_times_the_error_through_24_layers(dtype):
    def deep(x, weights):
        for w in weights:
            x = x + nn.relu(nn.layer_norm(x, (64,)) @ w)
        return x.astype(tdsl.float32)

    args = sample(16, 64, dtype=dtype), [sample(64, 64, dtype=dtype, seed=n + 1) / 8 for n in range(24)]
    function = tdsl.jit(deep, backend="numpy")
    expected, results = Expectation(function, args, {}), call(function, args, {})
    assert expected.compare(results).unchecked == 0
    assert np.median(expected.bounds.tolerance[0] / np.abs(results[0] - expected.truth[0])) < 100


def test_the_places_that_a_scatter_leaves_alone_are_checked():
    args = np.float32([3, 5, 7]), np.array([0, 0]), np.float32([0.1, 0.2])
    expected = expect(lambda x, i, v: x.at[i].add(v), *args)
    assert expected.compare([np.float32([3.3, 5, 7])]).unchecked == 0


def test_a_long_contraction_that_drifts_fails():
    x = np.full(1_000_000, 0.1, np.float32)
    expected = expect(lambda x: x @ x, x)
    expected.compare(call(tdsl.jit(lambda x: x @ x, backend="numpy"), [x], {}))
    with pytest.raises(tdsl.NumericsError):
        expected.compare([one_by_one(x * x)])


def test_the_bias_of_tf32_is_allowed_in_a_sum_of_positive_terms():
    a = RANDOM.random((4, 6000)).astype(np.float32)
    truncated = (a.view(np.int32) & -(1 << 13)).view(np.float32)
    expect(lambda a: a @ a.T, a, tf32=True).compare([truncated @ truncated.T])


def close_scores(count):
    """Sums that are equal but for their rounding, among others that are far apart."""
    x = np.random.default_rng(0).standard_normal(64).astype(np.float32)
    rows = [np.random.default_rng(n).permutation(x) for n in range(count)]
    return np.stack([*rows, *(x + step for step in (1, 2, -1))])


@pytest.mark.parametrize("count", [2, 7, 30])
def test_any_of_the_nearly_tied_may_take_a_place_and_no_other(count):
    def function(x):
        def third(scores):
            return tdsl.top_k(scores, 3)[0][2]

        return *tdsl.top_k(x.sum(-1), 3), tdsl.grad(third)(x.sum(-1))

    x = close_scores(count)
    expected, scores = expect(function, x), x.sum(-1)

    def results(indices):
        return [scores[indices], np.array(indices), np.eye(len(x), dtype=np.float32)[indices[2]]]

    for winner in range(count):
        expected.compare(results([count + 1, count, winner]))
    right = results([count + 1, count, 0])
    for wrong in (
        [right[0] + np.float32([0, 0, 0.01]), *right[1:]],
        [right[0], right[1][[1, 0, 2]], right[2]],
    ):
        with pytest.raises(tdsl.NumericsError):
            expected.compare(wrong)


def test_equal_values_of_one_formula_must_stay_in_order():
    x = np.float32([0.3, 0.1, 0.3, 0.1])
    expected = expect(lambda x: tdsl.argsort(tdsl.exp(x)), x)
    expected.compare([np.array([1, 3, 0, 2])])
    with pytest.raises(tdsl.NumericsError):
        expected.compare([np.array([3, 1, 0, 2])])


def test_sorted_values_are_checked_although_their_order_is_in_doubt():
    x, w = sample(2000, 32), sample(32, dtype=torch.float16)
    expected = expect(lambda x, w: tdsl.sort(tdsl.tanh(x.astype(w.dtype)) @ w), x, w)
    found = (x.half().float().tanh().half().float() @ w.float()).sort().values
    assert not expected.compare([found.half().numpy()]).unchecked
    with pytest.raises(tdsl.NumericsError):
        expected.compare([(found + 0.1).half().numpy()])


def test_any_of_the_nearly_tied_updates_may_get_the_gradient():
    def function(x):
        places = tdsl.zeros(len(x), dtype=tdsl.int64)
        return tdsl.grad(lambda v: tdsl.full(1, -99.0).at[places].max(v).sum())(x.sum(-1))

    expected = expect(function, close_scores(4)[[0, 1, 2, 3, 6]])
    for winner in np.eye(5, dtype=np.float32)[:4]:
        expected.compare([winner])
    with pytest.raises(tdsl.NumericsError):
        expected.compare([np.eye(5, dtype=np.float32)[4]])


def test_a_product_of_updates_may_be_taken_in_any_order():
    v = (1 + RANDOM.standard_normal(4000) / 100).astype(np.float32)
    expected = expect(lambda v: tdsl.ones(2).at[tdsl.zeros(v.shape, dtype=tdsl.int64)].multiply(v), v)
    for factors in v, v[::-1], RANDOM.permutation(v):
        expected.compare([np.float32([np.cumprod(factors)[-1], 1])])
    with pytest.raises(tdsl.NumericsError):
        expected.compare([np.float32([v.prod() * 1.001, 1])])
