"""The audit names the line where 16 bits hurt, and is silent where they do not."""

import pytest
import torch
from comparing import sample

import tdsl
from tdsl import nn
from tdsl.fp16 import audit


def found(function, *args):
    return [(finding.kind, finding.location.text) for finding in audit(function, *args)]


def test_an_operand_and_a_result_overflow_but_arithmetic_between_them_does_not():
    def model(x, w):
        squares = x * x
        fine = tdsl.sqrt(squares)
        product = squares @ w
        return fine, product, fine * 1000

    x, w = torch.full((2, 4), 300.0).half(), torch.full((4, 2), 1e-3).half()
    assert found(model, x, w) == [
        ("overflow", "product = squares @ w"),
        ("overflow", "return fine, product, fine * 1000"),
    ]
    assert found(model, x.bfloat16(), w.bfloat16()) == []


def test_a_cast_that_overflows_in_a_loop_is_reported_once():
    def step(total, x):
        return (total + x).astype(tdsl.float16), None

    xs = torch.full((9, 3), 3e4).half()
    (finding,) = audit(tdsl.jit(lambda xs: tdsl.scan(step, xs[0], xs)[0]), xs)
    assert (finding.kind, finding.location.line) == ("overflow", step.__code__.co_firstlineno + 1)
    assert "bfloat16" in finding.advice


def test_an_exp_that_overflows_float32_is_reported():
    (finding,) = audit(lambda x: tdsl.exp(x) / tdsl.sum(tdsl.exp(x)), torch.tensor([100.0, 99.0]).half())
    assert finding.kind == "overflow" and "maximum" in finding.advice


def test_gradients_underflow_until_the_loss_is_scaled():
    def gradient(x, scale):
        return tdsl.grad(lambda x: tdsl.mean(x * x) * 1e-5 * scale)(x)

    x = sample(1000, dtype=torch.float16)
    (finding,) = audit(gradient, x, 1.0)
    assert finding.kind == "underflow" and "LossScale" in finding.advice
    assert audit(gradient, x, 65536.0) == []


def test_a_difference_of_close_16_bit_values_cancels():
    def gap(a, b):
        return a - b

    a, b = (1000 + sample(50, dtype=torch.float16, seed=seed) for seed in (1, 2))
    assert found(gap, a, b) == [("cancellation", "return a - b")]
    assert found(gap, a - 1000, b - 1000) == []


def test_a_variance_from_raw_moments_cancels():
    def variance(x):
        return tdsl.mean(x * x) - tdsl.mean(x) ** 2

    assert [kind for kind, _ in found(variance, 500 + sample(256, dtype=torch.float16))] == ["cancellation"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_an_ordinary_block_has_no_findings(dtype):
    def block(x, w):
        h = nn.layer_norm(x, (32,)) @ w
        h = x + nn.softmax(h @ h.T, -1) @ h
        return nn.gelu(h), nn.cross_entropy(h, tdsl.arange(16))

    assert audit(block, sample(16, 32, dtype=dtype), sample(32, 32, dtype=dtype, seed=1)) == []
