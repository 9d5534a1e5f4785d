"""Attention is one kernel however it is spelled, and agrees with torch."""

import math

import pytest
import torch
from comparing import assert_close, run, sample

import tdsl
from tdsl import nn
from tdsl.runtime import interpreter


def causal(xp, scores, window=10**6):
    rows, columns = scores.shape[-2:]
    distance = xp.arange(rows)[:, None] + (columns - rows) - xp.arange(columns)
    return xp.where((distance >= 0) & (distance < window), scores, -math.inf)


def by_hand(scores):
    e = tdsl.exp(scores - scores.max(axis=-1, keepdims=True))
    return e, e.sum(axis=-1, keepdims=True)


def divided_afterwards(s, v):
    e, total = by_hand(s)
    return (e @ v) / total


def times_the_reciprocal(s, v):
    e, total = by_hand(s)
    return (1 / total * e) @ v


SPELLINGS = {
    "library": lambda s, v: nn.softmax(s, -1) @ v,
    "divided afterwards": divided_afterwards,
    "reciprocal": times_the_reciprocal,
    "logsumexp": lambda s, v: tdsl.exp(s - tdsl.logsumexp(s, axis=-1, keepdims=True)) @ v,
    "log_softmax": lambda s, v: tdsl.exp(nn.log_softmax(s, -1)) @ v,
    "no maximum": lambda s, v: tdsl.exp(s) / tdsl.exp(s).sum(axis=-1, keepdims=True) @ v,
    "cast": lambda s, v: nn.softmax(s.astype(tdsl.float32), -1).astype(v.dtype) @ v,
    "keys first": lambda s, v: tdsl.einsum("hkd,hkq->hqd", v, nn.softmax(s.mT, -2)),
}


def families(function, *args):
    return [kernel.step.space.kernel.family for kernel in function.lower(*args, target="cuda:90").kernels]


def qkv(dtype=torch.float32, queries=37, keys=70):
    return [sample(2, n, 24, dtype=dtype, seed=seed) for seed, n in enumerate((queries, keys, keys))]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_kernel(spelling):
    function = tdsl.jit(lambda q, k, v: SPELLINGS[spelling](causal(tdsl, q @ k.mT / 5), v))
    q, k, v = qkv()
    assert families(function, q, k, v) == ["attend"]
    assert_close(function(q, k, v), causal(torch, q.double() @ k.double().mT / 5).softmax(-1) @ v.double())


def test_weights_normalised_along_the_other_axis_are_not_attention():
    q, k, v = qkv(queries=30, keys=30)
    for weights, expected in (
        (lambda s: nn.softmax(s, -2), lambda s: s.softmax(-2)),
        (
            lambda s: tdsl.exp(s) / tdsl.exp(s).sum(axis=-1)[:, None],
            lambda s: s.exp() / s.exp().sum(-1)[:, None],
        ),
    ):
        function = tdsl.jit(lambda q, k, v, weights=weights: weights(q @ k.mT / 5) @ v)
        assert "attend" not in families(function, q, k, v)
        assert_close(function(q, k, v), expected(q.double() @ k.double().mT / 5) @ v.double(), roundings=4)


def capped_with_dropout(xp, softmax, q, k, v, keep):
    weights = softmax(causal(xp, 3 * xp.tanh(q @ k.mT / 15), window=20), -1)
    return xp.where(keep, weights * 2, 0) @ v


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_gradient_is_three_more_kernels_and_matches_torch(dtype, backend, device):
    (q, k, v), g, keep = qkv(dtype), sample(2, 37, 24, dtype=dtype, seed=5), sample(37, 70, dtype=torch.bool)

    def both(q, k, v, g, keep):
        out, pull = tdsl.vjp(lambda *x: capped_with_dropout(tdsl, nn.softmax, *x, keep), q, k, v)
        return out, *pull(g)

    assert families(tdsl.jit(both), q, k, v, g, keep) == ["attend", "reduce", "attend", "attend"]
    wide = [x.double() for x in (q, k, v)]
    out, pull = torch.func.vjp(lambda *x: capped_with_dropout(torch, torch.softmax, *x, keep), *wide)
    for found, wanted in zip(
        run(both, q, k, v, g, keep, backend=backend, device=device), (out, *pull(g.double()))
    ):
        assert (found.cpu() - wanted).abs().max() <= 8 * torch.finfo(dtype).eps * wanted.abs().max()


def test_second_derivatives_match_torch():
    q, k, v = qkv(torch.float64, 5, 7)

    def curvature(xp, grad, softmax, q, k, v):
        def loss(q):
            return xp.sum(xp.sin(softmax(causal(xp, q @ k.mT), -1) @ v))

        return grad(lambda q: xp.sum(grad(loss)(q) ** 2))(q)

    found = tdsl.jit(lambda *x: curvature(tdsl, tdsl.grad, nn.softmax, *x))(q, k, v)
    assert_close(found, curvature(torch, torch.func.grad, torch.softmax, q, k, v), roundings=1000)


def test_grouped_heads_and_a_mask_that_empties_a_row(backend, device):
    q, (k, v) = sample(1, 4, 19, 16), (sample(1, 2, 33, 16, seed=n) for n in (1, 2))
    mask = sample(19, 33, dtype=torch.bool).index_fill(0, torch.tensor([3]), False)

    def attend(q, k, v, mask):
        return nn.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    assert families(tdsl.jit(attend), q, k, v, mask) == ["attend"]
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    assert_close(run(attend, q, k, v, mask, backend=backend, device=device), expected)


def test_memory_is_linear_in_the_length_with_the_gradient_too():
    def loss(q, k, v):
        return nn.scaled_dot_product_attention(q, k, v, is_causal=True).sum()

    gradient = tdsl.jit(tdsl.grad(loss, argnums=(0, 1, 2)))
    short, long = (
        gradient.lower(*[tdsl.float16[8, n, 64]] * 3, target="cuda:90").peak_bytes for n in (4096, 40960)
    )
    assert long == 10 * short


def test_tiles_that_a_mask_empties_are_never_loaded():
    def keys_loaded(mask):
        interpreter.loads.clear()
        q, k, v = (sample(512, 16, seed=seed) for seed in range(3))
        run(lambda q, k, v: nn.softmax(mask(q @ k.T), -1) @ v, q, k, v, backend="interpret")
        return interpreter.loads["k"]

    everything = keys_loaded(lambda s: s)
    assert keys_loaded(lambda s: causal(tdsl, s)) <= 0.65 * everything
    assert (
        keys_loaded(lambda s: s + tdsl.where(tdsl.tril(tdsl.ones((512, 512))) == 0, -math.inf, 0))
        <= 0.65 * everything
    )
    assert keys_loaded(lambda s: causal(tdsl, s, window=32)) <= 0.4 * everything


@pytest.mark.parametrize("given", ["with is_causal", "from positions", "added"])
def test_attn_mask_leaves_the_skipping_on_in_the_gradient_too(given):
    def keys_loaded(causal):
        def loss(q, k, v, padding):
            allowed = tdsl.arange(256) <= tdsl.arange(256)[:, None] + (0 if causal else 256)
            mask = {"from positions": allowed & padding, "added": tdsl.where(allowed, 0.0, -math.inf)}
            is_causal = causal and given not in mask
            return nn.scaled_dot_product_attention(q, k, v, mask.get(given, padding), 0, is_causal).sum()

        interpreter.loads.clear()
        q, k, v = (sample(256, 16, seed=seed) for seed in range(3))
        run(tdsl.grad(loss, argnums=(0, 1, 2)), q, k, v, torch.arange(256) > 2, backend="interpret")
        return interpreter.loads["k"]

    assert keys_loaded(True) <= 0.65 * keys_loaded(False)


@pytest.mark.parametrize("same_mask", [True, False])
def test_weights_selected_after_the_softmax_leave_an_empty_row_zero(same_mask, backend, device):
    (q, k, v), mask = qkv(queries=5, keys=9), sample(5, 9, dtype=torch.bool)
    mask[3] = False

    def attend(xp, softmax, q, k, v, mask):
        weights = softmax(xp.where(mask, q @ k.mT, -math.inf), -1)
        return xp.where(mask if same_mask else mask.any(-1)[:, None], weights, 0) @ v

    found = run(lambda *x: attend(tdsl, nn.softmax, *x), q, k, v, mask, backend=backend, device=device)
    assert_close(found, attend(torch, torch.softmax, q.double(), k.double(), v.double(), mask), roundings=4)


@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("spelling", [name for name in SPELLINGS if name != "no maximum"])
def test_a_mask_of_whole_rows_does_not_cancel(spelling, low, backend, device):
    (q, k, v), mask = qkv(queries=6, keys=19), torch.tensor([0, low, 0, 0, 0, 0]).expand(2, 6)[..., None]

    def attend(q, k, v, mask):
        return SPELLINGS[spelling](q @ k.mT + mask, v)

    found = run(attend, q, k, v, mask, backend=backend, device=device)
    expected = torch.softmax(q @ k.mT + mask, -1) @ v
    if spelling == "logsumexp" and low != -math.inf:  # the mask absorbs the logarithm of the sum as well
        found, expected = found[:, 2:], expected[:, 2:]
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert families(tdsl.jit(attend), q, k, v, mask) == ["attend"]


@pytest.mark.parametrize("how", ["added", "selected", "attn_mask"])
@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_the_gradient_is_right_in_a_row_that_a_large_finite_mask_covers(low, how, backend, device):
    (q, k, v), g = qkv(queries=6, keys=19), sample(2, 6, 24, seed=7)
    allowed = (torch.arange(19) <= torch.arange(6)[:, None]) & (torch.arange(19) > 1)  # padded on the left

    def attend(xp, layers, allowed, q, k, v):
        bias = xp.where(allowed, 0.0, low)
        if how == "attn_mask" and xp is tdsl:
            return layers.scaled_dot_product_attention(q, k, v, bias, scale=0.2)
        scores = q @ k.mT * 0.2
        return layers.softmax(xp.where(allowed, scores, low) if how == "selected" else scores + bias, -1) @ v

    def gradients(allowed, g, *x):
        return tdsl.vjp(lambda *x: attend(tdsl, nn, allowed, *x), *x)[1](g)

    expected = torch.func.vjp(lambda *x: attend(torch, torch.nn.functional, allowed, *x), q, k, v)[1](g)
    for found, wanted in zip(run(gradients, allowed, g, q, k, v, backend=backend, device=device), expected):
        torch.testing.assert_close(found.cpu(), wanted, rtol=1e-4, atol=1e-5)
