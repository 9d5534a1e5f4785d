"""Transposed and channels-last inputs are read where they lie."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from comparing import assert_close, sample
from tuning import cli, folders, forget_binaries  # noqa: F401

import tdsl
from tdsl.cli.subject import load
from tdsl.function import arrays
from tdsl.function.orders import memory_order
from tdsl.testing.exported import run_exported

M, N = tdsl.dims("M N")


def turned(x):
    return x.mT.contiguous().mT


def copies(call):
    """How many tensors a call makes contiguous."""
    seen, real = [], torch.Tensor.contiguous
    with mock.patch.object(torch.Tensor, "contiguous", lambda x: seen.append(x) or real(x)):
        call()
    return sum(not x.is_contiguous() for x in seen)


def test_only_a_tensor_that_fills_its_memory_has_an_order():
    x = torch.zeros(2, 3, 4, 6)
    assert memory_order(x.to(memory_format=torch.channels_last)) == (0, 2, 3, 1)
    assert memory_order(x.to(memory_format=torch.channels_last)[:1]) == (0, 2, 3, 1)
    assert (
        memory_order(x.permute(1, 2, 3, 0)) == memory_order(x.numpy().transpose(1, 2, 3, 0)) == (3, 0, 1, 2)
    )
    freed = torch.zeros(3, 4).T
    freed.untyped_storage().resize_(0)
    odd = (
        x[..., ::2].mT,
        x[:, :2].mT,
        x[0, 0, 0].expand(6, 6),
        x.numpy()[::-1].T,
        torch._neg_view(x.mT),
        freed,
    )
    assert not any(map(memory_order, (x, x[:1, :1, :1].mT, *odd)))


def test_each_layout_gives_the_same_contiguous_results_from_one_trace(backend, device):
    @tdsl.jit(backend=backend)
    def f(x: tdsl.float32[2, M, N]):
        return x, x.reshape(-1) * 2

    x = sample(2, 5, 5).to(device)
    cycled = x.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    for given in (
        x.repeat(1, 1, 2)[..., :5],
        cycled,
        x,
        turned(x),
        cycled[:, :3],
        x[:, :3].mT.contiguous().mT,
    ):
        same, flat = f(given)
        assert same.is_contiguous() and same.data_ptr() != given.data_ptr()
        assert torch.equal(same, given) and torch.equal(flat, given.reshape(-1) * 2)
    assert f.cache_info().traces == 1


def test_arguments_and_captures_are_copied_only_if_their_strides_are_odd(monkeypatch):
    layer = torch.nn.Linear(4, 4).requires_grad_(False)
    f = tdsl.jit(lambda x: x * layer.weight, backend="cpu")
    x, weight = sample(4, 4), layer.weight.data
    for given, held, count in ((sample(4, 8)[:, ::2], weight, 1), (x.T, weight, 0), (x, weight.T, 0)):
        layer.weight.data = held
        assert torch.equal(f(given), given * held)
        assert copies(lambda: f(given)) == count  # noqa: B023

    array, taken, real = x.numpy().T, [], arrays.to_torch
    monkeypatch.setattr(arrays, "to_torch", lambda x: taken.append(real(x)) or taken[-1])
    for given in (np.ascontiguousarray(array), array):
        np.testing.assert_array_equal(f(given), given * weight.T.numpy())
        assert taken[-1].data_ptr() == given.ctypes.data


def test_gradients_of_any_order_come_in_the_layout_of_their_variable():
    def gradients(f, x, w):
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
        first = torch.autograd.grad(f(x, w).sum(), (x, w))
        again = torch.autograd.grad(f(x, w).sum(), x, create_graph=True)[0]
        return *first, again, *torch.autograd.grad((again * again).sum(), (x, w))

    def f(x, w):
        return x * x * w

    x, w = sample(2, 3, 4).permute(2, 0, 1), sample(4, 2, 3, seed=1)
    found = gradients(tdsl.jit(f, backend="cpu"), x, w)
    for actual, expected in zip(found, gradients(f, x.double(), w.double())):
        assert_close(actual, expected)
    assert found[0].stride() == x.stride()


def test_parts_in_three_layouts_do_not_crash_gcc():
    """gcc 12 did, on choosing between zero and a vector that `memcpy` had loaded."""
    xs = [sample(2, 8, 6, 6).to(memory_format=torch.channels_last)]
    xs += (sample(4, 2, 6, 6, seed=n).transpose(0, 1) for n in (1, 2))
    assert torch.equal(tdsl.jit(lambda xs: tdsl.concat(xs, axis=1), backend="cpu")(xs), torch.cat(xs, 1))


def test_a_donation_is_not_overwritten_under_a_transposed_reader():
    f = tdsl.jit(lambda x, y: x + y, backend="cpu", donate="x")
    x = sample(40, 40)
    expected = x + x.T
    assert torch.equal(f(x.clone().T, x), expected) and torch.equal(f(x, x.T), expected)


def test_a_plan_is_for_the_layouts_given_and_its_module_takes_any():
    pytest.importorskip("triton")
    w = sample(3, 2, 4).permute(2, 0, 1)

    @tdsl.jit
    def f(x):
        return x * w

    x = sample(2, 4, 3, seed=1).permute(1, 2, 0)
    plan = f.lower(x, target="cuda:90")
    assert [node.shape for node in plan.storage.flow.inputs] == [(2, 4, 3), (3, 2, 4)]
    for given in (x, x.contiguous()):
        assert torch.equal(run_exported(plan, [given], interpreting=True), x * w)


SCRIPT = """
import sys, torch, tdsl

@tdsl.jit
def square(x: tdsl.float32[4, 8]):
    return x * x

if __name__ == "__main__":
    y = square(torch.randn(8, 4).T.requires_grad_())
    if sys.argv[1:]:
        y.sum().backward()
"""


@pytest.fixture
def warm(cli, folders):  # noqa: F811
    Path("squaring.py").write_text(SCRIPT)
    yield lambda *words: cli("warm", "--budget", "0", *words).status
    sys.modules.pop("squaring", None)


def frozen_copies(x):
    """Takes a gradient as a new process would, and gives the copies that the forward makes."""
    forget_binaries()
    x, square = x.detach().requires_grad_(), load("squaring.py:square").with_options(tune="frozen")
    square(x).sum().backward()
    assert torch.equal(x.grad, 2 * x)
    return copies(lambda: square(x))


def test_a_script_that_was_warmed_on_one_layout_serves_contiguous_inputs_too(warm):
    assert warm("--script", "squaring.py", "--", "backward") == 0
    assert frozen_copies(sample(4, 8)) == frozen_copies(sample(8, 4).T) == 0


def test_a_frozen_call_copies_if_its_layout_lacks_a_forward_or_a_backward(warm):
    for words in (["squaring.py:square", "--grad"], ["--script", "squaring.py"]):
        assert warm(*words) == 0
        assert frozen_copies(sample(8, 4).T) == 1
