"""examples/mixture_of_experts.py, against a layer in torch in which every token visits every expert."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tdsl
from examples import mixture_of_experts as example


def dense_loss(p, x, targets):
    wishes = (x @ p["router"]).softmax(-1)
    visited = torch.zeros_like(wishes).scatter(1, wishes.topk(2).indices, 1)
    answers = (F.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"]
    y = torch.einsum("te,etd->td", F.normalize(wishes * visited, p=1), answers)
    return F.mse_loss(y, targets) + 0.01 * len(answers) * (wishes.mean(0) * visited.mean(0)).sum() / 2


def check_gradients(backend, device, dtype, tolerance):
    torch.manual_seed(0)
    args = example.init(16, 12, 24, dtype), *(x.to(dtype) for x in example.make_batch(21, 16))
    function = tdsl.jit(tdsl.value_and_grad(example.loss, (0, 1)), backend=backend)
    loss, gradients = function(*tdsl.tree_map(lambda x: x.to(device), args))
    wanted = torch.func.grad_and_value(dense_loss, (0, 1))(*tdsl.tree_map(torch.Tensor.double, args))
    for found, exact in zip(tdsl.tree_leaves((gradients, loss)), tdsl.tree_leaves(wanted), strict=True):
        assert (found.cpu() - exact).abs().max() < tolerance * exact.abs().max()


def test_loss_and_gradients_are_pytorchs(backend, device):
    check_gradients(backend, device, torch.float32, 2e-5)


@pytest.mark.long
def test_they_are_in_float16_on_the_gpu(gpu):
    check_gradients("triton", gpu.device, torch.float16, 1e-2)


@pytest.mark.parametrize("target", ["cpu", "cuda:90"])
def test_the_gradient_of_a_full_size_layer_needs_little_beyond_its_results(target):
    assert example.full_size_plan(target).peak_bytes < 1.25e9


@pytest.mark.long
def test_the_loss_falls():
    torch.manual_seed(0)
    losses = list(example.train(steps=200))
    assert np.mean(losses[-10:]) < 0.5 * np.mean(losses[:3])
