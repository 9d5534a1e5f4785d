"""`constant=True` for torch's models, and the layout in which a convolutional one saves its values."""

import copy

import pytest
import torch
from bridge.compiling import agrees, compiled, plan_of
from torch import nn
from torch.testing import assert_close

import tdsl


def network():
    model = nn.Sequential(
        *(nn.Conv2d(3, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(48, 48, 3, padding=1, groups=48), nn.SiLU(), nn.Conv2d(48, 24, 3, 2, 1), nn.Flatten()),
        nn.Linear(24 * 16, 20),
    )
    model[1].running_var.uniform_(0.5, 2)
    return model


def ways(model, x, backend):
    return {
        "compile": lambda: compiled(model, backend, constant=True),
        "from_torch": lambda: tdsl.from_torch(model, (x,), constant=True, backend=backend),
    }


@pytest.mark.parametrize("way", ["compile", "from_torch"])
@torch.no_grad()
def test_parameters_and_buffers_are_prepared_again_when_they_change(way, backend, device, full_precision):
    model, x = network().eval().to(device), torch.randn(4, 3, 16, 16, device=device)
    function, before = ways(model, x, backend)[way](), model(x)
    assert_close(function(x), before)
    model[1].running_var.data.mul_(4)  # which breaks the promise, and shows that its root was kept
    assert_close(function(x), before)
    model.load_state_dict(network().state_dict())
    assert_close(function(x), model(x))
    assert_close(function(x := x * 2), model(x))


@pytest.mark.parametrize("way", ["compile", "from_torch"])
@torch.no_grad()
def test_buffers_that_a_call_updates_are_not_constant(way):
    model, x = network(), torch.randn(4, 3, 16, 16)
    eager, function = copy.deepcopy(model), ways(model, x, "cpu")[way]()
    for _ in range(3):
        assert_close(function(x), eager(x))
    assert_close(model.state_dict(), eager.state_dict())


@torch.no_grad()
def test_other_tensors_are_read_afresh():
    linear, factor, x = nn.Linear(8, 20), torch.ones(20), torch.randn(5, 8)
    function = compiled(lambda x: linear(x) * factor.exp(), "cpu", constant=True)
    for _ in range(2):
        assert_close(function(x), linear(x) * factor.exp())
        factor.data.add_(1), x.data.add_(1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_saves_images_with_their_channels_last(dynamic, segments):
    agrees(
        network(), torch.randn(4, 3, 16, 16), backend="cpu", constant=True, dynamic=dynamic, tolerance=1e-4
    )
    if not dynamic:
        assert (4, 16, 16, 48) in [x.shape for x in segments[-1].graph.inputs]
        assert not any(plan_of(segment, "cpu").kept_bytes for segment in segments)
