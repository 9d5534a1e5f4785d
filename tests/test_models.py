"""Two models written as a user would write them, against the same models in torch."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from comparing import sample

import tdsl
from tdsl import nn

B, T, D, H, S, W = tdsl.dims("B T D H S W")
HEADS, SHARED, WIDTH = 4, 2, 8


def assert_trees_close(actual, expected):
    torch.testing.assert_close(tdsl.tree_leaves(actual), tdsl.tree_leaves(expected), rtol=1e-4, atol=1e-5)


def assert_trains_like_torch(loss, torch_loss, params, specs, *batches):
    """Steps of SGD with momentum, from one trace."""
    optimiser = tdsl.optim.sgd(0.1, momentum=0.9, weight_decay=0.01)

    @tdsl.jit(specs=(None, None, *specs), donate=(0, 1), backend="cpu")
    def step(params, state, x, y):
        value, grads = tdsl.value_and_grad(loss)(params, x, y)
        return value, *optimiser.step(params, grads, state)

    theirs = tdsl.tree_map(lambda p: p.clone().requires_grad_(), params)
    their_optimiser = torch.optim.SGD(tdsl.tree_leaves(theirs), 0.1, momentum=0.9, weight_decay=0.01)
    state = optimiser.init(params)
    for batch in batches:
        value, params, state = step(params, state, *batch)
        their_optimiser.zero_grad()
        (expected := torch_loss(theirs, *batch)).backward()
        their_optimiser.step()
        assert_trees_close((value, params), (expected, theirs))
    assert step.cache_info().traces == 1


def resnet_loss(nn, p, images, labels):
    def layer(x, name, stride):
        weight, gain = p[name]
        x = nn.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        return nn.batch_norm(x, None, None, gain, training=True)

    x = nn.max_pool2d(nn.relu(layer(images, "stem", 1)), 3, 2, 1)
    x = nn.relu(layer(x, "down", 2) + layer(x, "shortcut", 2))
    return nn.cross_entropy(nn.linear(x.mean((2, 3)), p["head"]), labels, label_smoothing=0.1)


@pytest.mark.long
def test_a_resnet_trains_like_torchs():
    shapes = {"stem": (4, 3, 3, 3), "down": (6, 4, 3, 3), "shortcut": (6, 4, 1, 1)}
    params = {name: (sample(*s, seed=1) / 3, 1 + sample(s[0], seed=2) / 5) for name, s in shapes.items()}
    params["head"] = sample(5, 6, seed=3)
    assert_trains_like_torch(
        lambda *args: resnet_loss(nn, *args),
        lambda *args: resnet_loss(F, *args),
        params,
        (tdsl.float32[B, 3, H, W], tdsl.int64[B]),
        *((sample(3, 3, 11, 12, seed=seed), torch.tensor([4, 0, 2])) for seed in (1, 2)),
    )


class Block(NamedTuple):
    norm: tdsl.float32[D]
    qkv: tdsl.float32[(HEADS + 2 * SHARED) * WIDTH, D]
    out: tdsl.float32[D, HEADS * WIDTH]
    gate_up: tdsl.float32[2 * H, D]
    down: tdsl.float32[D, H]


def rotary(x, positions):
    angles = positions[:, None] * 10000.0 ** (-tdsl.arange(0, WIDTH, 2) / WIDTH)
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], tdsl.cos(angles), tdsl.sin(angles)
    return tdsl.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


def llama(p, x, cache=None, start=0):
    batch, length, _ = x.shape
    positions = start + tdsl.arange(length)
    qkv = nn.linear(nn.rms_norm(x, x.shape[-1:], p.norm), p.qkv).reshape(batch, length, -1, WIDTH)
    q, k, v = tdsl.split(tdsl.swapaxes(qkv, 1, 2), [HEADS, HEADS + SHARED], axis=1)
    q, k, mask = rotary(q, positions), rotary(k, positions), None
    if cache is not None:
        cache = [old.at[:, :, start : start + length].set(new) for old, new in zip(cache, (k, v))]
        k, v = (kept[:, :, : start + length] for kept in cache)
        mask = tdsl.arange(k.shape[2]) <= positions[:, None]
    mixed = nn.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    x = x + nn.linear(tdsl.swapaxes(mixed, 1, 2).reshape(batch, length, -1), p.out)
    gate, up = tdsl.split(nn.linear(x, p.gate_up), 2, axis=-1)
    return x + nn.linear(nn.silu(gate) * up, p.down), cache


def torch_llama(p, x):
    angles = torch.outer(torch.arange(x.shape[1]), 10000.0 ** (-torch.arange(0, WIDTH, 2) / WIDTH))
    qkv = F.linear(F.rms_norm(x, x.shape[-1:], p.norm), p.qkv).unflatten(-1, (-1, WIDTH)).transpose(1, 2)
    q, k, v = qkv.split([HEADS, SHARED, SHARED], 1)
    pairs = (torch.view_as_complex(y.unflatten(-1, (-1, 2))) for y in (q, k))
    q, k = (torch.view_as_real(y * torch.exp(1j * angles)).flatten(-2) for y in pairs)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + F.linear(mixed.transpose(1, 2).flatten(2), p.out)
    gate, up = F.linear(x, p.gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, p.down)


@pytest.fixture
def block():
    shapes = [(64, 12), (12, 32), (40, 12), (12, 20)]
    return Block(1 + sample(12) / 5, *(sample(*shape, seed=i) / 5 for i, shape in enumerate(shapes)))


def test_a_llama_block_decodes_through_a_cache_like_torchs(block):
    @tdsl.jit(donate="cache", backend="cpu")
    def decode(
        p, x: tdsl.float32[B, T, D], cache: list[tdsl.float32[B, SHARED, S, WIDTH]], start: tdsl.int64
    ):
        return llama(p, x, cache, start)

    x, cache = sample(2, 7, 12), [torch.full((2, SHARED, 16, WIDTH), torch.nan) for _ in "kv"]
    expected, addresses = torch_llama(block, x), [kept.data_ptr() for kept in cache]
    for start, stop in (0, 5), (5, 6), (6, 7):
        y, cache = decode(block, x[:, start:stop], cache, start)
        assert_trees_close(y, expected[:, start:stop])
    assert [kept.data_ptr() for kept in cache] == addresses
    assert decode.cache_info().traces == 1


def test_a_llama_block_trains_like_torchs(block):
    assert_trains_like_torch(
        lambda p, x, y: nn.mse_loss(llama(p, x)[0], y),
        lambda p, x, y: F.mse_loss(torch_llama(p, x), y),
        block,
        (tdsl.float32[B, T, D], tdsl.float32[B, T, D]),
        *((sample(2, length, 12, seed=1), sample(2, length, 12, seed=2)) for length in (7, 6)),
    )
