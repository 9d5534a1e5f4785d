"""torch's branches, loops and grouped products become ours."""

import pytest
import torch
import torch.nn.functional as F
from bridge.compiling import agrees, compiled
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops import map as map_rows
from torch.testing import assert_close

import tdsl

W = torch.randn(4, 4, generator=torch.Generator().manual_seed(0)) / 2


def branching(x):
    def deep(x):
        return torch.cond(x[0, 0] > 0, lambda x: (x @ W).tanh(), lambda x: x.softmax(-1), (x,))

    return torch.cond(x.sum() > 0, deep, lambda x: x.cos(), (x * 2,)) + x


def halving(x):
    start = torch.zeros((), dtype=torch.int64)
    return while_loop(lambda n, x: x.abs().max() > 0.1, lambda n, x: (n + 1, x @ W / 4), (start, x.detach()))


def recurrent(x):
    return scan(lambda h, row: ((h @ W + row).tanh(), h * 2), x[0].clone(), x)


def mapped(x):
    return map_rows(lambda row, w: (row @ w).sin(), x, W)


def decayed(x):
    def combine(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    return associative_scan(combine, (x.sigmoid(), x), 0, combine_mode="pointwise")


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # of eager torch, which compiles these itself
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [branching, halving, recurrent, mapped])
def test_control_flow_needs_no_library_call(function, dynamic):
    ours, x = compiled(function, dynamic=dynamic), torch.randn(5, 4).abs()
    for signs in (1, -1, torch.tensor([-1, 1, 1, 1])):
        agrees(function, (x * signs).requires_grad_(function is not halving), using=ours)


@pytest.mark.parametrize("function", [branching, halving, decayed])
def test_from_torch_compiles_it_too(backend, device, function):
    if function is decayed and torch.__version__ < "2.12":
        pytest.skip("torch 2.11 scans pointwise only on a GPU")

    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    x = torch.randn(5, 4).abs()
    ours = tdsl.from_torch(Model(), (x,), backend=backend)
    assert_close(ours(x.to(device)), function(x), check_device=False)
    assert not ours.lower(x).storage.calls


def test_a_branch_with_what_we_lack_runs_in_torch_whole():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: torch.fft.fft(x).real.contiguous(), lambda x: x + 1, (x,))

    with pytest.warns(UserWarning, match="cond runs in torch"):
        agrees(function, torch.rand(3, 4), strict=False)


@pytest.mark.parametrize(
    "shapes", [[(32, 8), (3, 8, 16)], [(8, 32), (32, 16)], [(3, 8, 16), (16, 32)], [(3, 8, 16), (3, 16, 8)]]
)
def test_each_form_of_grouped_mm(shapes):
    offs = torch.tensor([8, 8, 32], dtype=torch.int32) if 2 in map(len, shapes) else None
    a, b = (torch.randn(shape).bfloat16().requires_grad_() for shape in shapes)
    agrees(lambda a, b: F.grouped_mm(a, b, offs=offs).contiguous(), a, b, tolerance=2e-2)
