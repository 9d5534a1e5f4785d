"""Trains a generator of 28×28 images against a small discriminator.

A transposed convolution of 13×13 with kernel 3 and stride 2 gives 27×27, not 28×28. The example
first shows how that mistake is reported, then mends it with `output_padding=1`.
"""

import torch

import tdsl
from tdsl import nn, random


def init(hidden=1200):
    def weights(*shape, inputs):
        return torch.randn(shape) / inputs**0.5

    generator = {
        "first": weights(10, hidden, inputs=10),
        "second": weights(hidden, 1690, inputs=hidden),
        "up": weights(10, 1, 3, 3, inputs=90),
    }
    return generator, {"down": weights(4, 1, 4, 4, inputs=16), "verdict": weights(196, inputs=196)}


def generate(params, noise, output_padding):
    features = nn.relu(nn.relu(noise @ params["first"]) @ params["second"]).reshape(-1, 10, 13, 13)
    return tdsl.tanh(nn.conv_transpose2d(features, params["up"], stride=2, output_padding=output_padding))


def judge(params, images):
    """The logit that each image is real."""
    return (
        nn.leaky_relu(nn.conv2d(images, params["down"], stride=4), 0.2).reshape(-1, 196) @ params["verdict"]
    )


@tdsl.jit
def losses(generator, discriminator, noise, real, output_padding=1):
    """The generator's loss, which also draws its mean image to the real one, and the discriminator's."""
    fake = generate(generator, noise, output_padding)
    on_fake, on_real = tdsl.split(judge(discriminator, tdsl.concatenate([fake, real])), 2)
    fooling = tdsl.mean(nn.softplus(-on_fake)) + 20 * nn.mse_loss(fake.mean(0), real.mean(0))
    return fooling, tdsl.mean(nn.softplus(on_fake) + nn.softplus(-on_real))


def make_batch(size=100):
    """Bright discs of several sizes on a dark ground."""
    distance = torch.hypot(*torch.meshgrid(*[torch.arange(28) - 13.5] * 2, indexing="ij"))
    return 0.9 * torch.tanh(5 + 4 * torch.rand(size, 1, 1, 1) - distance)


def train(steps=200):
    """Yields the generator's loss at each step. It falls, then creeps up as the discriminator learns."""
    opt, params = tdsl.optim.adam(lr=1e-3, betas=(0.5, 0.999)), init()
    state = opt.init(params)

    @tdsl.jit(donate=("params", "state"))
    def step(params, state, real, key, number: tdsl.int64):
        noise = random.normal(random.fold_in(key, number), (100, 10))
        (value, _), pullback = tdsl.vjp(lambda *params: losses(*params, noise, real), *params)
        grads = pullback((1.0, None))[0], pullback((None, 1.0))[1]
        return value, *opt.step(params, grads, state)

    for number in range(steps):
        value, params, state = step(params, state, make_batch(), random.key(0), number)
        yield value.item()


if __name__ == "__main__":
    arguments = *init(), tdsl.float32[100, 10], tdsl.float32[100, 1, 28, 28]
    try:
        losses.trace(*arguments, output_padding=0)
    except tdsl.ShapeError as error:
        print(f"Without output_padding:\n{error}\n")
    print(f"With it, the graph is\n{losses.trace(*arguments)}")
    print(f"and needs {losses.lower(*arguments).peak_bytes:,} bytes.\n")
    for number, value in enumerate(train()):
        if number % 20 == 0:
            print(f"step {number:3}: loss {value:.3f}")
