"""Runs the demo's block, or a training step of a small GPT-2, and checks it against NumPy."""

import sys

import torch

import tdsl
from benchmarks import models
from examples import demo, finetune_gpt2
from tdsl.runtime import choose


def small_gpt2(device):
    """Its weights, heads and a batch of tokens."""
    torch.manual_seed(0)
    params = tdsl.tree_map(lambda x: x.to(device), models.weights(torch.float32, 64, 2, 100))
    return params._replace(positions=params.positions[:32]), 2, torch.randint(100, (2, 25), device=device)


def block(device):
    torch.manual_seed(0)
    function = tdsl.jit(demo.block.function)
    assert tdsl.testing.verify(function, *demo.arguments(1, 72, torch.float16, device)).unchecked == 0
    return function


def training(device):
    params, heads, tokens = small_gpt2(device)
    optimiser = finetune_gpt2.make_optimiser(params, 1e-3)
    step = finetune_gpt2.make_step(optimiser, heads, "float16")
    report = tdsl.testing.verify(step, params, optimiser.init(params), tdsl.fp16.LossScale(1024.0), tokens)
    print(report)
    assert report.unchecked < report.elements / 100
    return step


if __name__ == "__main__":
    counts = {"block": block, "training": training}[sys.argv[1]](choose.default_device("triton")).cache_info()
    print(f"{counts.compiles} compiles, {counts.tunings} searches")
