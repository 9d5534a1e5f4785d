"""Classifies volumes with 3-D convolutions, max pooling and dropout, computing in float16.

The weights are kept in float32 and cast to the volumes' dtype at each step; the loss is scaled so
that small gradients survive the casts.
"""

import torch

import tdsl
from tdsl import nn, random

B, S = tdsl.dims("B S")


def init(channels=8):
    return {
        "first": torch.randn(channels, 1, 3, 3, 3) / 27**0.5,
        "bias": torch.zeros(channels),
        "second": torch.randn(2 * channels, channels, 3, 3, 3) / (27 * channels) ** 0.5,
        "output": torch.randn(3, 2 * channels) / (2 * channels) ** 0.5,
    }


@tdsl.jit
def loss(params, volumes: tdsl.floating[B, 1, S, S, S], labels: tdsl.int64[B], key):
    params = tdsl.tree_map(lambda p: p.astype(volumes.dtype), params)
    x = nn.max_pool3d(nn.relu(nn.conv3d(volumes, params["first"], params["bias"], padding=1)), 2)
    x = nn.max_pool3d(nn.relu(nn.conv3d(x, params["second"], padding=1)), 2)
    features = nn.dropout(x, 0.25, key=key).mean(axis=(2, 3, 4))
    return nn.cross_entropy(nn.linear(features, params["output"]).astype(tdsl.float32), labels)


def make_batch(size=16, side=8):
    """Noise with a bright slab in it. The label is the axis that the slab cuts."""
    volumes, labels = 0.3 * torch.randn(size, 1, side, side, side), torch.randint(3, (size,))
    for volume, axis in zip(volumes, labels.tolist()):
        volume.select(1 + axis, torch.randint(side, ()).item()).add_(2)
    return volumes.half(), labels


def train(steps=100):
    """Yields the loss of each step."""
    opt, params, scale = tdsl.optim.adam(lr=0.01), init(), tdsl.fp16.LossScale(1024.0)
    state = opt.init(params)

    @tdsl.jit
    def step(params, state, scale, batch, key):
        key, dropout_key = random.split(key)
        value, grads = tdsl.value_and_grad(lambda p: scale.scale(loss(p, *batch, dropout_key)))(params)
        grads, finite = scale.unscale(grads)
        params, state = tdsl.cond(finite, lambda: opt.step(params, grads, state), lambda: (params, state))
        return value / scale.factor, params, state, scale.update(finite), key

    key = random.key(0)
    for _ in range(steps):
        value, params, state, scale, key = step(params, state, scale, make_batch(), key)
        yield value.item()


if __name__ == "__main__":
    for number, value in enumerate(train()):
        if number % 10 == 0:
            print(f"step {number:3}: loss {value:.3f}")
