"""Differentially private SGD: each sample's gradient is clipped before the batch is summed and noise added.

`vmap(grad(loss))` gives all of those gradients at once, for a perceptron or a small convolutional network.
"""

import torch

import tdsl
from tdsl import nn, random

B, S = tdsl.dims("B S")
CLASSES = 10


def _layer(*shape):
    """A weight and a bias."""
    weight = torch.randn(shape)
    return weight / weight[0].numel() ** 0.5, torch.zeros(shape[0])


def init_perceptron(side=28, width=256):
    return [_layer(width, side * side), _layer(width, width), _layer(CLASSES, width)]


def perceptron(params, image):
    x = image.reshape(-1)
    for layer in params[:-1]:
        x = nn.relu(nn.linear(x, *layer))
    return nn.linear(x, *params[-1])


def init_convnet(side=28, width=16):
    features = 2 * width * (side // 4) ** 2
    layers = (width, 1, 5, 5), (2 * width, width, 3, 3), (4 * width, features), (CLASSES, 4 * width)
    return [_layer(*shape) for shape in layers]


def convnet(params, image):
    x = nn.max_pool2d(nn.relu(nn.conv2d(image, *params[0], padding=2)), 2)
    x = nn.max_pool2d(nn.relu(nn.conv2d(x, *params[1], padding=1)), 2)
    return perceptron(params[2:], x)


def per_sample_gradients(model, params, images, labels):
    """The loss of each sample, and a tree like `params` with a gradient for each."""

    def loss(params, image, label):
        return nn.cross_entropy(model(params, image), label)

    return tdsl.vmap(tdsl.value_and_grad(loss), in_axes=(None, 0, 0))(params, images, labels)


@tdsl.jit
def clipped_sum(model, params, images: tdsl.floating[B, 1, S, S], labels: tdsl.int64[B], limit):
    """The mean loss, and the sum of the samples' gradients, each scaled to a norm of at most `limit`."""
    losses, grads = per_sample_gradients(model, params, images, labels)
    squares = sum((g * g).sum(tuple(range(1, g.ndim))) for g in tdsl.tree_leaves(grads))
    scales = limit / tdsl.maximum(tdsl.sqrt(squares), limit)
    return losses.mean(), tdsl.tree_map(lambda g: tdsl.tensordot(scales, g, axes=1), grads)


def make_batch(size=64, side=28):
    """Noise with a bright row in it. The label says which."""
    images, labels = 0.5 * torch.randn(size, 1, side, side), torch.randint(CLASSES, (size,))
    images[torch.arange(size), 0, labels * side // CLASSES] += 2
    return images, labels


def train(steps=100, limit=1.0, noise=0.5):
    """Yields the loss of each step. The noise has the deviation `noise * limit`."""
    opt, params = tdsl.optim.sgd(lr=0.5), init_convnet()
    state = opt.init(params)

    @tdsl.jit(donate=("params", "state"))
    def step(params, state, images, labels, key):
        value, sums = clipped_sum(convnet, params, images, labels, limit)
        key, *keys = random.split(key, 1 + len(tdsl.tree_leaves(sums)))
        noisy = tdsl.tree_map(lambda g: g + noise * limit * random.normal(keys.pop(), g.shape), sums)
        return value, *opt.step(params, tdsl.tree_map(lambda g: g / len(labels), noisy), state), key

    key = random.key(0)
    for _ in range(steps):
        value, params, state, key = step(params, state, *make_batch(), key)
        yield value.item()


if __name__ == "__main__":
    for number, value in enumerate(train()):
        if number % 10 == 0:
            print(f"step {number:3}: loss {value:.3f}")
