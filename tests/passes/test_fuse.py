"""Which operations share a kernel, and which values share memory."""

import numpy as np
import pytest
import torch
from comparing import assert_close, assert_like_numpy, run, sample

import tdsl
from tdsl import nn
from tdsl.passes import pipeline

X, W = tdsl.float32[64, 96], tdsl.float32[96, 96]


def plan(function, *specs, **options):
    return tdsl.jit(function, **options).lower(*specs, target="cuda:90")


def norm_of_groups(x):
    groups = x.reshape(64, 4, 24)
    return (groups / tdsl.sum(groups * groups, axis=-1, keepdims=True)).reshape(64, 96) + x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (tdsl.exp(x) + 1, tdsl.exp(x) * 2, x - w[0]),
        lambda x, w: (x + w[0], nn.layer_norm(x + w[0], 96)),
        lambda x, w: (tdsl.mean(x, axis=0), tdsl.max(x, axis=0)),
        lambda x, w: tdsl.argmax(x, axis=1),
        lambda x, w: norm_of_groups(x),
        lambda x, w: tdsl.cumsum(x * 2, axis=1) - x,
        lambda x, w: nn.gelu(nn.relu(x * 2) @ w.T + x).reshape(64, 4, 24).transpose(1, 0, 2),
        lambda x, w: tdsl.exp(((x[:, None, :8] - w[None, :, :8]) ** 2).sum(-1)).sum(1),
    ],
)
def test_these_are_one_kernel(function):
    assert len(plan(function, X, W).kernels) == 1


def test_a_refusal_is_explained_with_its_line():
    def chained(x, w):
        hidden = x @ w
        return hidden @ w

    text = str(plan(chained, X, W))
    assert f"test_fuse.py:{chained.__code__.co_firstlineno + 1}: each contraction needs a kernel" in text


def test_values_read_at_other_places_are_stored_first(backend, device):
    cases = {
        "transposed": lambda xp, x: xp.tanh(xp.sin(x)) + xp.tanh(xp.sin(x)).T,
        "sums on the other axis": lambda xp, x: x - xp.sum(x, axis=1),
        "rows and columns": lambda xp, x: x - xp.sum(x, axis=1, keepdims=True) * xp.max(x, axis=0),
        "cut differently": lambda xp, x: xp.sum(xp.exp(x).reshape(9, 4), axis=1)[:6] + xp.exp(x),
    }
    assert_like_numpy(cases, sample(6, 6), backend=backend, device=device)


def test_16_bit_values_pass_between_kernels_only_where_every_reader_rounds_them():
    x, w = tdsl.float16[64, 96], tdsl.float16[96, 96]
    read_by_contraction = plan(lambda x, w: nn.gelu(x @ w) @ w, x, w)
    read_by_reduction = plan(lambda x, w: tdsl.sum(x @ w, axis=1), x, w)
    assert read_by_contraction.kernels[0].launch.buffers[-1].dtype is tdsl.float16
    assert read_by_reduction.kernels[0].launch.buffers[-1].dtype is tdsl.float32


def test_a_chain_of_layers_reuses_two_buffers_and_one_binary():
    def layers(x, w):
        for _ in range(10):
            x = tdsl.tanh(x @ w)
        return x

    assert plan(layers, X, W).peak_bytes == 2 * 64 * 96 * 4
    function, x, w = tdsl.jit(layers), sample(37, 41), sample(41, 41) / 8
    expected = x.double()
    for _ in range(10):
        expected = torch.tanh(expected @ w.double())
    assert_close(function(x, w), expected)
    assert function.cache_info().compiles <= 1


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for step in range(1500):
            x = x * 0.999 + step
        return x

    kernels = plan(chain, X).kernels
    assert 1 < len(kernels) < 30
    assert max(len(kernel.launch.values) for kernel in kernels) < 1000


def test_elementwise_results_take_over_donated_memory(backend, device):
    a, b = sample(50).to(device), sample(50, seed=1).to(device)
    expected, addresses = (a + b, a - b), {a.data_ptr(), b.data_ptr()}
    results = run(lambda a, b: (a + b, a - b), a, b, backend=backend, device=device, donate=(0, 1))
    assert {x.data_ptr() for x in results} == addresses
    for found, wanted in zip(results, expected):
        assert_close(found, wanted)


def test_a_donated_input_that_is_read_elsewhere_is_not_overwritten(backend, device):
    x = sample(70, 70)
    assert_close(run(lambda x: x + x.T, x.clone(), backend=backend, device=device, donate=0), x + x.T)


def test_an_update_whose_old_value_is_read_later_warns_and_is_still_right(backend, device):
    def late_reader(x):
        updated = x.at[0].set(9)
        return updated, x + updated[::-1]

    with pytest.warns(UserWarning, match="donated 'x' needs a copy"):
        updated, mixed = run(late_reader, torch.arange(3), backend=backend, device=device, donate=0)
    assert (updated.tolist(), mixed.tolist()) == ([9, 1, 2], [2, 2, 11])


def test_a_pass_that_fails_costs_a_warning_and_not_the_program(monkeypatch):
    def broken(graph):
        raise RuntimeError("no")

    monkeypatch.setattr(pipeline, "PASSES", [*pipeline.PASSES, pipeline.Pass("broken", broken)])
    with pytest.warns(UserWarning, match="'broken' failed"):
        np.testing.assert_array_equal(tdsl.jit(lambda x: x + 1)(np.arange(3)), [1, 2, 3])


def test_an_unknown_pass_is_refused_with_a_suggestion():
    with pytest.raises(tdsl.ConfigError, match="simplify"):
        tdsl.jit(lambda x: x + 1, disable=["simplfy"])(np.arange(3))


def test_a_checked_equality_is_used_by_the_kernels():
    (D,) = tdsl.dims("D")
    function = tdsl.jit(lambda x, w: x * w, specs=[tdsl.float32[8, D], tdsl.float32[64]])
    (kernel,) = function.lower(sample(8, 64), sample(64), target="cuda:90").kernels
    assert kernel.launch.symbols == ()


def test_updates_of_many_sizes_share_one_launch_and_one_body(backend, device):
    def step(params, grads, rate):
        return [p - rate * tdsl.tanh(g) for p, g in zip(params, grads)]

    shapes = [(8,), (3, 4000), (16, 1), (40, 8, 3), (24,), (1024,)]
    params, grads = ([sample(*shape, seed=seed).to(device) for shape in shapes] for seed in (0, 1))
    expected, addresses = [p - 0.5 * g.tanh() for p, g in zip(params, grads)], [p.data_ptr() for p in params]
    function = tdsl.jit(step, backend=backend, donate="params")
    (kernel,) = function.lower(params, grads, 0.5).kernels
    assert len(kernel.launch.stores) == 1
    updated = function(params, grads, 0.5)
    assert [p.data_ptr() for p in updated] == addresses
    for found, wanted in zip(updated, expected):
        assert_close(found, wanted)
