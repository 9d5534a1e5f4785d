"""The operators that only CUDA traces hold. They are traced on fake CUDA tensors, and the graph that they
give is compiled for a GPU and run on real numbers."""

import math

import pytest
import torch
from bridge.compiling import families, plan_of
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close

from tdsl.aten.drawing import give_keys
from tdsl.bridge.cutting import compile_graph
from tdsl.bridge.options import LibraryCalls
from tdsl.bridge.segment import Compiling
from tdsl.runtime import settings

aten = torch.ops.aten


def as_on_cuda(function, args, backend):
    """Gives the results for `args`, wherever they are, and the segments."""
    with FakeTensorMode(), enable_python_dispatcher():
        fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0") for x in args]
        module = make_fx(function)(*fakes)
    module.graph.eliminate_dead_code()
    give_keys(module.graph)
    for node in module.graph.nodes:  # what torch itself runs must run where the real tensors are
        node.args = tuple(args[0].device if isinstance(x, torch.device) else x for x in node.args)
    run = compile_graph(
        module, "traced", Compiling(settings.resolve(backend=backend), True, False), LibraryCalls(strict=True)
    )
    for segment in run.segments:
        assert segment.device.type == "cuda"
        segment.device = args[0].device
    return run(list(args)), run.segments


def flash(g, q, k, v, bias, p, causal):
    out, total, *lengths, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, p, causal)
    backward = aten._scaled_dot_product_flash_attention_backward
    return out, *backward(g, q, k, v, out, total, *lengths, p, causal, seed, offset)


def efficient(g, q, k, v, bias, p, causal):
    out, total, seed, offset = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, p, causal)
    wanted = [True, True, True, bias is not None]
    backward = aten._scaled_dot_product_efficient_attention_backward
    return out, *backward(g, q, k, v, bias, out, total, seed, offset, p, wanted, causal)[: sum(wanted)]


def cudnn(g, q, k, v, bias, p, causal):
    forward = aten._scaled_dot_product_cudnn_attention
    out, total, *lengths, seed, offset, _ = forward(q, k, v, bias, True, p, causal)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return out, *backward(g, q, k, v, out, total, seed, offset, bias, *lengths, p, causal)


def heads(count, length, device):
    return torch.randn(2, length, count, 16, device=device).half().transpose(1, 2)


@pytest.mark.parametrize(
    "form, shared, biased, causal",
    [
        (flash, 2, False, True),
        (efficient, 4, True, False),
        (efficient, 4, False, True),
        (cudnn, 4, True, False),
        (cudnn, 1, False, True),
    ],
)
def test_fused_attention(form, shared, biased, causal, device):
    args = [heads(4, 21, device), heads(4, 21, device), heads(shared, 21, device), heads(shared, 21, device)]
    args += [torch.randn(2, 4, 21, 24, device=device).half()[..., :21]] if biased else []
    found, segments = as_on_cuda(
        lambda g, q, k, v, *bias: form(g, q, k, v, bias[0] if bias else None, 0.0, causal), args, "numpy"
    )
    g, *exact = (x.double().requires_grad_() for x in args)
    out = F.scaled_dot_product_attention(*exact, is_causal=causal, enable_gqa=True)
    want = (out, *torch.autograd.grad(out, exact, g))[: len(found)]
    assert_close([x.double() for x in found], [*want], rtol=5e-3, atol=5e-3)
    assert "attend" in families(segments)


@pytest.mark.parametrize("form", [flash, efficient, cudnn])
def test_fused_attention_draws_the_same_mask_for_its_gradient(form, backend, device):
    g, q, k = (heads(2, 16, device) for _ in range(3))
    identity = torch.eye(16, device=device).half().expand(2, 2, -1, -1).contiguous()
    (out, *found), _ = as_on_cuda(lambda *args: form(*args, None, 0.25, False), [g, q, k, identity], backend)
    q, k, v = (x.double().requires_grad_() for x in (q, k, identity))
    want = ((q @ k.mT / math.sqrt(16)).softmax(-1) * (out != 0) / 0.75) @ v
    assert 0.2 < (out == 0).float().mean() < 0.3
    assert_close(
        [x.double() for x in (out, *found)],
        [want, *torch.autograd.grad(want, (q, k, v), g.double())],
        rtol=5e-3,
        atol=5e-3,
    )


def _cudnn_batch_norm(g, x, weight, bias, mean, variance):
    y, *saved = aten.cudnn_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    return y, *aten.cudnn_batch_norm_backward(x, g, weight, mean, variance, *saved[:2], 1e-5, saved[2])


def _with_update(g, x, weight, bias, mean, variance):
    y, *saved, reserve, _, _ = aten._batch_norm_with_update_functional(
        x, weight, bias, mean, variance, 0.1, 1e-5
    )
    return y, *aten.batch_norm_backward(g, x, weight, mean, variance, *saved, True, 1e-5, [True] * 3, reserve)


@pytest.mark.parametrize("function", [_cudnn_batch_norm, _with_update])
def test_batch_norm(function, backend, device, monkeypatch):
    monkeypatch.setattr(torch._C, "_get_cudnn_batch_norm_reserve_space_size", lambda *_: 0, raising=False)
    g, x = torch.randn(2, 4, 3, 5, 5, device=device)
    weight, bias, mean, variance = torch.rand(4, 3, device=device)
    found, segments = as_on_cuda(
        function, [g, x, weight.clone(), bias.clone(), mean.clone(), variance.clone()], backend
    )
    exact = [t.detach().requires_grad_() for t in (x, weight, bias)]
    y = F.batch_norm(exact[0], None, None, *exact[1:], training=True)
    assert_close([*found], [y, *torch.autograd.grad(y, exact, g)], rtol=1e-4, atol=1e-4)
    assert all(plan_of(segment).kernels for segment in segments)


def test_a_number_on_the_cpu_meets_tensors_on_a_gpu():
    with FakeTensorMode():
        module = make_fx(lambda x, n: (x * (m := n + 1), m))(torch.empty(3, device="cuda:0"), torch.empty(()))
    run = compile_graph(
        module, "mixed", Compiling(settings.resolve(backend="numpy"), True, False), LibraryCalls(strict=True)
    )
    assert [segment.device.type for segment in run.segments] == ["cpu", "cuda"]
    run.segments[1].device = torch.device("cpu")
    assert_close(run([torch.ones(3), torch.tensor(2.0)]), (torch.full((3,), 3.0), torch.tensor(3.0)))
