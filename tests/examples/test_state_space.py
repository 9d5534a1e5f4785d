"""The state-space layer, by `associative_scan` and by `scan`, against a loop in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from differences import on

import tdsl
from examples import state_space


def in_torch(p, tokens, answers):
    u = p["embedding"][tokens]
    x, gate = (u @ p["input"].T).chunk(2, -1)
    x = F.conv1d(x.mT, p["filters"], padding=state_space.TAPS - 1, groups=x.shape[-1])
    x = F.silu(x[..., : tokens.shape[1]].mT)
    paces, (writes, reads) = F.softplus(x @ p["pace"].T - 2), (x @ p["selection"].T).chunk(2, -1)
    h, ys = 0, []
    for t in range(tokens.shape[1]):
        pace = paces[:, t, :, None]
        h = torch.exp(-pace * p["log_rates"].exp()) * h + pace * x[:, t, :, None] * writes[:, t, None]
        ys.append((h * reads[:, t, None]).sum(-1))
    features = u + ((torch.stack(ys, 1) + p["skip"] * x) * F.silu(gate)) @ p["output"].T
    features = F.rms_norm(features, u.shape[-1:], eps=torch.finfo(torch.float32).eps)
    return F.cross_entropy((features @ p["answer"].T).mT, answers)


def assert_is_torchs(found, args, tolerance):
    params, *batch = on("cpu", args, torch.float64)
    slopes, loss = torch.func.grad_and_value(in_torch)(params, *batch)
    for value, expected in zip(tdsl.tree_leaves(found), [loss, *slopes.values()], strict=True):
        assert (torch.as_tensor(value).cpu() - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("recurrence", [state_space.parallel, state_space.sequential])
def test_one_trace_of_each_form_has_torchs_gradient_at_every_length(recurrence):
    function = tdsl.jit(tdsl.value_and_grad(state_space.loss))
    for length in (1, 7, 64, 200):
        args = on("cpu", (state_space.init(4, 3), *state_space.make_batch(2, length)))
        assert_is_torchs(function.reference(*args, recurrence), args, 1e-10)
    assert function.cache_info().traces == 1


@pytest.mark.long
@pytest.mark.parametrize("recurrence", [state_space.parallel, state_space.sequential])
def test_the_kernels_give_torchs_loss_and_gradient(recurrence, backend, device):
    args = on(device, (state_space.init(2, 3), *state_space.make_batch(2, 300 if backend == "cpu" else 70)))
    found = tdsl.jit(tdsl.value_and_grad(state_space.loss), backend=backend)(*args, recurrence)
    assert_is_torchs(found, args, 2e-5)


@pytest.mark.long
def test_it_learns_to_recall():
    assert np.mean(list(state_space.train(steps=100))[-10:]) < 0.2
