"""verify on right and wrong calls, up to distilgpt2."""

import math

import numpy as np
import pytest
import torch
from comparing import sample

import tdsl
from examples import gpt2
from tdsl.codegen.lower import Lowering
from tdsl.ir.rules import PRIMITIVES
from tdsl.testing import verify
from tdsl.testing.verify import Expectation, call


def test_the_report_gives_the_error_and_the_share_of_the_tolerance(backend, device):
    x = torch.tensor([1.0, 2049.0], device=device)
    report = verify(lambda x, by: {"y": (x * by).astype(tdsl.float16) / 3}, x, by=1.0, backend=backend)
    assert report.max_error == pytest.approx(2048 / 3 - 682.5)
    assert report.tolerance_used == pytest.approx((2048 / 3 - 682.5) / 0.25, rel=0.01)


def test_donated_arguments_are_left_alone():
    x = np.zeros(3, np.float32)
    verify(tdsl.jit(lambda x: x.at[0].add(1), donate="x", backend="numpy"), x)
    assert not x.any()


def test_nan_and_infinity_must_be_where_the_reference_has_them():
    x = torch.tensor([math.nan, math.inf, 300, 1]).half()
    expected = Expectation(tdsl.jit(lambda x: x * x), (x,), {})
    expected.compare([np.float16([math.nan, math.inf, math.inf, 1])])
    for place, wrong in [(0, 0), (1, math.nan), (1, -math.inf), (2, 65504), (3, math.inf), (3, math.nan)]:
        result = np.float16([math.nan, math.inf, math.inf, 1])
        result[place] = wrong
        with pytest.raises(AssertionError, match=rf"test_verify.py:\d+: the result\[{place}\] is"):
            expected.compare([result])


def test_a_result_lost_to_overflow_names_the_line_that_overflows():
    def softmax(x):
        powers = tdsl.exp(x)
        return powers / tdsl.sum(powers)

    with pytest.raises(tdsl.NumericsError, match=r"overflows float32 at .*: powers = tdsl.exp\(x\)"):
        verify(softmax, torch.tensor([100.0, 99.0]), backend="numpy")


@pytest.mark.parametrize("total", [lambda x: tdsl.sum(x, axis=1), lambda x: x @ tdsl.ones(4, dtype=x.dtype)])
def test_a_float64_sum_that_overflows_in_some_orders_is_unchecked_but_an_infinite_term_is_not(total):
    most = np.finfo(np.float64).max
    x = np.array([[most, most, -most, -most], [math.inf, 1, 2, 3], [0, 1, 2, 3]])
    expected = Expectation(tdsl.jit(total), (x,), {})
    for first in (0, math.inf, -math.inf, math.nan):
        assert expected.compare([np.array([first, math.inf, 6])]).unchecked == 1
    with pytest.raises(tdsl.NumericsError, match=r"result\[1\] is nan"):
        expected.compare([np.array([0, math.nan, 6])])


def test_what_the_reference_rejects_is_the_callers_error():
    with pytest.raises(tdsl.CheckError):
        verify(lambda x, i: x[i], sample(3), torch.tensor([3]))


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float16, 1.05), (torch.float32, 1.001)])
@pytest.mark.long
def test_distilgpt2_passes_and_fails_once_its_first_mlp_is_off(dtype, factor, device, monkeypatch):
    params, heads = gpt2.load(dtype=dtype, device=device)
    args = params, torch.tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931]], device=device), heads
    # The work of each matrix product, of which one in float32 is half.
    products, contract = [], PRIMITIVES["contract"]
    with monkeypatch.context() as patch:
        meaning = contract.meaning
        patch.setitem(vars(contract), "meaning", lambda *a: products.append(a[1].itemsize / 8) or meaning(*a))
        expected = Expectation(gpt2.logits, args, {})
    results = call(gpt2.logits, args, {})
    assert expected.compare(results).unchecked == 0
    assert np.median(expected.bounds.tolerance[0] / np.abs(results[0] - expected.truth[0])) < 100
    assert sum(products) <= 10 * sum(node.op == "contract" for node in expected.graph.nodes)

    apply, spoiled = Lowering.compute, gpt2.logits.with_options()
    steps = spoiled.lower(*args).storage.kernels
    kernel = next(k for k in steps if any(".down.weight" in x.params.get("name", "") for x in k.inputs))
    vars(kernel)["key"] = "the first MLP"  # so that the other blocks do not share it

    def scaled(self, node, index, valid):
        value = apply(self, node, index, valid)
        if self.kernel is kernel and node.op == "add" and node.location.text.startswith("return x @ layer"):
            return self.builder.op("mul", value, self.builder.const(factor, value.dtype))
        return value

    monkeypatch.setattr(Lowering, "compute", scaled)
    with pytest.raises(tdsl.NumericsError):
        expected.compare(call(spoiled, args, {}))


def test_a_tolerance_that_a_wrong_value_would_pass_counts_as_unchecked_and_warns():
    def swamped(x):
        return x + 1e8 - 1e8

    with pytest.warns(UserWarning, match="40 of the 40 elements that swamped gave are unchecked"):
        report = verify(swamped, sample(40), backend="numpy")
    assert report.unchecked == 40
    assert "40 unchecked" in str(report) and "%" not in str(report)


def test_large_elements_do_not_vouch_for_a_small_one_that_is_lost():
    x, big = np.float32([1, 1e6, 1e6]) / 3, np.float32([1e7, 0, 0])
    report = verify(lambda x, big: x + big - big, x, big, backend="numpy")
    assert report.unchecked == 1
    assert "1 unchecked" in str(report) and "% of the tolerance used" in str(report)


@pytest.mark.parametrize("masked", [1, 30])
def test_a_large_mask_does_not_vouch_for_the_elements_beside_it(masked):
    args = sample(40), torch.arange(40) >= masked
    function = tdsl.jit(lambda x, kept: tdsl.where(kept, x + 1e8 - 1e8, -1e9), backend="numpy")
    assert Expectation(function, args, {}).compare(call(function, args, {})).unchecked == 40 - masked


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_element_that_is_zero_or_near_it_by_chance_is_checked(dtype):
    x, w = sample(300, 64, dtype=dtype), sample(64, 300, dtype=dtype, seed=1)
    report = verify(lambda x, w: (tdsl.tanh(x) @ w, x * 0, x * 1e-30 * 1e-30), x, w, backend="numpy")
    assert report.unchecked == 0
    assert "0 unchecked" in str(report)
