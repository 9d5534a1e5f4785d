import pytest
import torch
from bridge.compiling import keep_segments
from tuning import cli, folders  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def segments(monkeypatch):
    return keep_segments(monkeypatch)


@pytest.fixture
def full_precision(monkeypatch):
    """By default a GPU gives TF32 to convolutions, eager's and ours."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
