"""Long sums are as accurate as pairwise ones, in every layout and config."""

import math

import numpy as np
import pytest
import torch
from comparing import run, sample

import tdsl
from tdsl.codegen import cascade
from tdsl.codegen.configs import Space
from tdsl.function.jit import Options
from tdsl.testing.random_configs import Choices, RandomFunction

CONFIGS = {
    "untuned": {},
    "small tiles": {"inner": 16, "outer": 4, "lane": 4, "split": 1},
    "one tile": {"inner": 16384, "outer": 2, "lane": 2, "split": 1, "warps": 4},
    "shared rows": {"inner": 64, "outer": 4, "lane": 4, "split": 4},
}


def force(monkeypatch, config):
    guess = Space.guess
    monkeypatch.setattr(
        Space, "guess", lambda space, sizes: {k: config.get(k, v) for k, v in guess(space, sizes).items()}
    )


def assert_within(found, exact, share):
    torch.testing.assert_close(found.cpu().double(), exact, rtol=share, atol=0)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("config", CONFIGS)
def test_sums_variances_and_softmaxes_do_not_drift(config, axis, backend, device, monkeypatch):
    force(monkeypatch, CONFIGS[config])
    length = 1_000_003 if backend == "cpu" else {"small tiles": 1203, "shared rows": 5003}.get(config, 16_001)
    shape = (length, 2) if axis == 0 else (2, length)
    tenths, far = torch.full(shape, 0.1), sample(*shape) + 1234567
    rising = torch.linspace(0, 1, 2 * length).reshape(shape)

    def program(tenths, far, rising):
        return tenths.sum(axis), tdsl.var(far, axis=axis), tdsl.logsumexp(rising, axis=axis)

    total, variance, lse = run(program, tenths, far, rising, backend=backend, device=device)
    assert_within(total, tenths.double().sum(axis), 1.5e-6)
    assert_within(lse, rising.double().logsumexp(axis), 2e-7)
    # All that is left is the rounding of the mean, whose steps are 1/8.
    assert_within(variance, far.double().var(axis, correction=0), 0.04)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("config", ["untuned", "one tile"])
def test_a_running_sum_does_not_drift(config, axis, backend, device, monkeypatch):
    force(monkeypatch, CONFIGS[config] | {"warps": 16})  # with fewer, one tile takes a minute to compile
    x = torch.full((300_001 if backend == "cpu" else 9001, 2), 0.1).movedim(0, axis).contiguous()
    found = run(lambda x: tdsl.cumsum(x, axis=axis), x, backend=backend, device=device)
    assert_within(found, x.double().cumsum(axis), 4e-6)  # a GPU thread adds its terms in a row


def test_the_numpy_back_end_does_not_drift():
    x = torch.full((500_000, 2), 0.1)
    total, running = run(lambda x: (x.sum(0), tdsl.cumsum(x, axis=0)), x, backend="numpy")
    assert_within(total, x.double().sum(0), 1e-6)
    assert_within(running, x.double().cumsum(0), 1e-6)


def test_a_sum_of_float64_does_not_drift():
    x = torch.full((2_000_000, 2), 0.1, dtype=torch.float64)
    assert_within(run(lambda x: x.sum(0), x, backend="cpu"), x[0] * len(x), 5e-15)


@pytest.mark.parametrize("inner", [2, 64])
def test_sums_across_the_rows_of_a_reduction_do_not_drift(inner, backend, device, monkeypatch):
    force(monkeypatch, {"inner": inner, "outer": 2, "lane": 2, "split": 1})
    x = torch.full((200_001 if backend == "cpu" else 701, 3), 0.1)

    def program(x):
        shares = x / x.sum(1)[:, None]
        return shares, shares.sum(0)

    assert tdsl.jit(program).lower(x, target="cuda:90").kernels[-1].name.endswith("_columns")
    shares, total = run(program, x, backend=backend, device=device)
    assert_within(total, shares.cpu().double().sum(0), 3e-7)


@pytest.mark.parametrize("config", [{}, {"k": 4}, {"k": 4096}, {"dot": 0, "k": 8}])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_long_contraction_does_not_drift(rows, config, monkeypatch):
    force(monkeypatch, config)
    a, b = torch.full((rows, 500_000), 0.1), torch.full((500_000, 5), 0.3)
    assert_within(run(tdsl.matmul, a, b, backend="cpu"), a.double() @ b.double(), 4e-6)


def test_a_long_contraction_in_triton_does_not_drift(backend, device, monkeypatch):
    force(monkeypatch, {"dot": 0, "m": 1, "n": 2, "k": 64, "split": 1})
    a, b = torch.full((1, 40001), 0.1), torch.full((40001, 2), 0.3)
    assert_within(run(tdsl.matmul, a, b, backend=backend, device=device), a.double() @ b.double(), 1.5e-6)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_vendors_gemm_takes_a_long_contraction_in_parts(batch, monkeypatch):
    a, b = sample(*batch, 17, 20_000), sample(*batch, 20_000, 18, seed=1)
    function, depths = RandomFunction(lambda a, b: a @ b, Options(backend="cpu")), []
    function.choices = Choices(vendor=True)
    name = "bmm" if batch else "mm"
    multiply = getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda a, b, **out: depths.append(a.shape[-1]) or multiply(a, b, **out))
    found = function(a, b)
    assert depths == [8192, 8192, 3616]
    torch.testing.assert_close(found.double(), a.double() @ b.double(), rtol=0, atol=1e-3)


def test_the_vendors_gemm_does_not_drift_where_its_result_is_small():
    x, function = sample(1_000_000, 3), RandomFunction(lambda x: x.T @ x, Options(backend="cpu"))
    function.choices = Choices(vendor=True)
    torch.testing.assert_close(function(x).double(), x.double().T @ x.double(), rtol=0, atol=10)


def test_every_state_survives_being_cut_at_every_level(backend, device, monkeypatch):
    """With stretches of two, small sizes meet deep cascades, over two axes and under a mask that skips."""
    monkeypatch.setattr("tdsl.codegen.stage.Stage.stretch", lambda self, folds: 2)
    monkeypatch.setattr(cascade, "_MERGED", 3)
    force(monkeypatch, {"inner": 2, "k": 4, "dot": 0, "m": 2, "split": 2})
    x, (q, k, v) = sample(7, 3, 11), (sample(n, 4, seed=n) for n in (5, 70, 70))
    x[2, 1, 3], x[4, 2, 1] = math.inf, math.nan

    def program(xp, x, q, k, v):
        keys, rows = xp.arange(70), xp.arange(5)[:, None] * 13
        scores = xp.where((keys <= rows + 9) & (keys >= rows - 21), q @ k.T, -math.inf)
        weights = xp.exp(scores - xp.logsumexp(scores, axis=1)[:, None])
        centred = x - x.mean((0, 2))[:, None]
        return (centred * centred).sum((0, 2)), xp.logsumexp(x, axis=(0, 2)), weights @ v

    found = run(lambda *args: program(tdsl, *args), x, q, k, v, backend=backend, device=device)
    for actual, exact in zip(found, program(torch, *(y.double() for y in (x, q, k, v))), strict=True):
        np.testing.assert_allclose(actual.cpu(), exact, rtol=1e-5, atol=1e-6)


def test_a_variance_of_equal_values_is_zero_and_never_negative(backend, device, monkeypatch):
    force(monkeypatch, CONFIGS["small tiles"])
    x = (sample(1, 37) * 1e4).repeat(301, 1)
    variance = run(lambda x: tdsl.var(x, axis=0), x, backend=backend, device=device).cpu()
    assert (variance >= 0).all() and (variance.sqrt() <= 6e-7 * x[0].abs()).all()


@pytest.mark.parametrize("target", ["cpu", "cuda:90"])
@pytest.mark.parametrize("dtype", [tdsl.float32, tdsl.float64])
@pytest.mark.parametrize("k", [4, 256, 4096])
def test_a_stored_choice_of_the_vendors_gemm_holds_for_any_depth(target, dtype, k):
    (depth,) = tdsl.dims("K")
    function = tdsl.jit(lambda a, b: a @ b, specs=(dtype[64, depth], dtype[depth, 64]))
    plan = function.lower(dtype[64, 64], dtype[64, 64], target=target)
    (kernel,) = plan.kernels
    config = {**kernel.config, "k": k, "split": 1, "vendor": 1}
    assert kernel.step.space.admits(config)
    assert bool(kernel.step.space.schedule(config, plan.sizes, bounded=False).calls) == bool(config["dot"])
