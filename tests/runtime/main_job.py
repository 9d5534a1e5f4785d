"""Runs the demo's block, or a training step of a small GPT-2, and checks it against NumPy."""

import sys

import numpy as np
import torch

import tdsl
from benchmarks import models
from examples import demo, finetune_gpt2
from tdsl.function.arrays import to_numpy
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


def _arrays(tree):
    return [to_numpy(x).astype(float).ravel() for x in tdsl.tree_leaves(tree)]


def _error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def training(device):
    """`verify` would leave nearly all of it unchecked, so the bounds are stated: float16 rounds by 5e-4."""
    params, heads, tokens = small_gpt2(device)
    optimiser = finetune_gpt2.make_optimiser(params, 1e-3)
    step, before = finetune_gpt2.make_step(optimiser, heads, "float16"), np.concatenate(_arrays(params))
    arguments = params, optimiser.init(params), tdsl.fp16.LossScale(1024.0), tokens
    wanted, found = (list(map(_arrays, run(*arguments))) for run in (step.reference, step))
    loss, moments = (max(map(_error, found[n], wanted[n])) for n in (0, 2))
    # Adam's first step is the gradient's sign, which rounding tips wherever the gradient is nearly 0.
    update = _error(*(np.concatenate(results[1]) - before for results in (found, wanted)))
    print(f"Errors: loss {loss:.1e}, worst of the gradients' moments {moments:.1e}, update {update:.1e}")
    assert loss < 1e-4 and moments < 5e-3 and update < 5e-2
    return step


if __name__ == "__main__":
    counts = {"block": block, "training": training}[sys.argv[1]](choose.default_device("triton")).cache_info()
    print(f"{counts.compiles} compiles, {counts.tunings} searches")
