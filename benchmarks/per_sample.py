"""Times per-sample gradients beside `torch.func`'s, taking turns within one run.

python -m benchmarks.per_sample --batch 64
"""

import argparse
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F

import tdsl
from examples import per_sample_gradients as example


def perceptron(params, image):
    x = image.flatten()
    for layer in params[:-1]:
        x = F.linear(x, *layer).relu()
    return F.linear(x, *params[-1])


def convnet(params, image):
    x = F.max_pool2d(F.conv2d(image, *params[0], padding=2).relu(), 2)
    x = F.max_pool2d(F.conv2d(x, *params[1], padding=1).relu(), 2)
    return perceptron(params[2:], x)


def per_sample_gradients(model, params, images, labels):
    def loss(params, image, label):
        return F.cross_entropy(model(params, image), label)

    return torch.func.vmap(torch.func.grad_and_value(loss), (None, 0, 0))(params, images, labels)[::-1]


def clipped_sum(model, params, images, labels, limit):
    losses, grads = per_sample_gradients(model, params, images, labels)
    norms = torch.stack([g.flatten(1).norm(dim=1) for g in tdsl.tree_leaves(grads)]).norm(dim=0)
    scales = limit / norms.clamp(min=limit)
    return losses.mean(), tdsl.tree_map(lambda g: torch.tensordot(scales, g, 1), grads)


#: Our model, torch's, and what makes their parameters.
MODELS = {
    "perceptron": (example.perceptron, perceptron, example.init_perceptron),
    "convnet": (example.convnet, convnet, example.init_convnet),
}


def medians(calls, seconds):
    times, end = [[] for _ in calls], time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < end:
        for call, own in zip(calls, times):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    tasks = {
        "clipped sum": (example.clipped_sum, clipped_sum, 1.0),
        "all gradients": (tdsl.jit(example.per_sample_gradients), per_sample_gradients),
    }
    for name, (*models, init) in MODELS.items():
        args = init(), *example.make_batch(options.batch)
        for task, (ours, theirs, *rest) in tasks.items():
            calls = [partial(f, model, *args, *rest) for f, model in zip((ours, theirs), models)]
            torch.testing.assert_close(calls[0](), calls[1](), rtol=1e-3, atol=1e-3)
            own, other = medians(calls, options.seconds)
            times = f"tdsl {own * 1e3:7.2f} ms  torch.func {other * 1e3:7.2f} ms"
            print(f"{name:11} {task:14} {times}  {other / own:5.2f}x")


if __name__ == "__main__":
    main()
