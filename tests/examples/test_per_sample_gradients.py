"""Clipped gradients for each sample, against `torch.func`'s."""

import numpy as np
import pytest
import torch
from differences import assert_trees_close, on

import tdsl
from benchmarks import per_sample
from examples import per_sample_gradients as example


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compare(name, width, size, side, backend, device):
    ours, theirs, init = per_sample.MODELS[name]
    args = on(device, (init(side, width), *example.make_batch(size, side)))
    exact = on("cpu", args, torch.float64)
    _, grads = expected = per_sample.per_sample_gradients(theirs, *exact)
    assert_trees_close(tdsl.jit(example.per_sample_gradients, backend=backend)(ours, *args), expected, 2e-5)

    norms = sum(g.flatten(1).square().sum(1) for g in tdsl.tree_leaves(grads)).sqrt()
    limit = norms.mean().item()  # so that some are clipped and some are not
    found = example.clipped_sum.with_options(backend=backend)(ours, *args, limit)
    assert_trees_close(found, per_sample.clipped_sum(theirs, *exact, limit), 2e-5)


@pytest.mark.parametrize("name", per_sample.MODELS)
def test_the_graph_gives_torchs_gradients(name):
    compare(name, 3, 5, 9, "numpy", "cpu")


@pytest.mark.long
@pytest.mark.parametrize("name", per_sample.MODELS)
def test_small_kernels_give_torchs_gradients(name, backend, device):
    compare(name, 2, 3, 8, backend, device)


@pytest.mark.long
@pytest.mark.parametrize("name, width", [("perceptron", 256), ("convnet", 16)])
def test_the_whole_models_give_torchs_gradients(name, width):
    compare(name, width, 32, 28, "cpu", "cpu")


@pytest.mark.parametrize("target", ["cpu", "cuda:90"])
def test_a_perceptrons_gradients_are_clipped_without_being_stored(target):
    params, batch = example.init_perceptron(), example.make_batch(64)
    plan = example.clipped_sum.lower(example.perceptron, params, *batch, 1.0, target=target)
    assert plan.peak_bytes < 3 * sum(p.nbytes for p in tdsl.tree_leaves(params))


@pytest.mark.long
def test_the_loss_falls():
    losses = list(example.train(steps=40))
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:3])
