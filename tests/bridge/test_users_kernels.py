"""A model's own Triton kernels run between ours."""

import gc

import pytest
import torch
from bridge.compiling import agrees, families

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.filterwarnings("ignore:tdsl.*runs in torch")


def add_squares(x, total, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values, before = tl.load(x + places, places < count), tl.load(total + places, places < count)
    tl.store(total + places, before + values * values, places < count)


@pytest.fixture
def kernel(gpu):
    """It is loaded on one GPU, and must be unloaded before an emulated one goes."""
    yield (made := triton.jit(add_squares))
    made.device_caches.clear()
    gc.collect()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_triton_kernel_changes_a_value_between_our_kernels(dynamic, kernel, gpu, segments, monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # torch cannot see the emulator

    def with_a_kernel(x):
        y, total = x.sin(), x * 2
        before = total + 1
        kernel[(triton.cdiv(x.numel(), 32),)](y, total, x.numel(), 32, num_warps=1)
        return total.sum(0) * before

    x = torch.randn(9, 5, device=gpu.device).T
    agrees(with_a_kernel, x, backend="triton", strict=False, dynamic=dynamic)
    assert len(segments) == 2 and families(segments)
