"""Attention, however torch spells it, runs on the attend family and stores no scores."""

import math

import pytest
import torch
from bridge.compiling import agrees, compiled, families, plan_of
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

sdpa = F.scaled_dot_product_attention
LENGTH = 37


def keep(q):
    places = torch.arange(q.shape[-2], device=q.device)
    return (places[:, None] + 2 * places) % 5 != 1


def by_math(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v, is_causal=True)


def as_gpt2(q, k, v):
    scores = q @ k.transpose(-1, -2) / torch.full([], q.shape[-1] ** 0.5, device=q.device)
    scores = torch.where(keep(q), scores, torch.finfo(q.dtype).min)
    return F.dropout(F.softmax(scores, dim=-1).type(v.dtype), 0.0) @ v


def as_llama(q, k, v):
    k, v = (x[:, :1, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    scores = torch.matmul(q, k.transpose(2, 3)) * 0.3 + torch.where(keep(q), 0.0, -1e9)
    return torch.matmul(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), v).transpose(1, 2)


def by_bmm(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.baddbmm(keep(q).float().log(), q, k.mT, alpha=0.3).softmax(-1), v)


SPELLINGS = {
    "plain": sdpa,
    "causal": lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.2),
    "mask": lambda q, k, v: sdpa(q, k, v, keep(q)),
    "empty rows": lambda q, k, v: sdpa(q, k, v, keep(q) & keep(q)[:, :1]),
    "bias": lambda q, k, v: sdpa(q, k, v, k.detach()[..., 0].unsqueeze(-2)),
    "grouped": lambda q, k, v: sdpa(q, k[:, :1], v[:, :1], enable_gqa=True),
    "three axes": lambda q, k, v: sdpa(q[0], k[0], v[0]),
    "narrow values": lambda q, k, v: sdpa(q[:, :, 3:], k, v[..., :4]),
    "math": by_math,
    "written out": lambda q, k, v: (q @ k.mT / math.sqrt(8)).softmax(-1) @ v,
    "masked_fill": lambda q, k, v: (q @ k.mT).masked_fill(~keep(q), -math.inf).softmax(-1) @ v,
    "einsum": lambda q, k, v: torch.einsum(
        "bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v
    ),
    "capped": lambda q, k, v: ((q @ k.mT / 5).tanh() * 5).softmax(-1) @ v,
    "gpt2": as_gpt2,
    "llama": as_llama,
    "bmm": by_bmm,
}


def arguments(device="cpu", length=LENGTH, grad=True, **options):
    return [torch.randn(3, 2, length, 8, device=device, requires_grad=grad, **options) for _ in range(3)]


def stored_scores(segments, length=LENGTH):
    storages = [plan_of(segment).storage for segment in segments]
    nodes = [node for storage in storages for node in (*storage.intermediates, *storage.results)]
    return [node for node in nodes if isinstance(node.size, int) and node.size >= 2 * length * (length - 3)
            and node.size % (length * length) == 0]  # fmt: skip


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling(name, grad, segments):
    agrees(SPELLINGS[name], *arguments(grad=grad), tolerance=1e-4)
    assert all("attend" in families([segment]) for segment in segments)
    assert not stored_scores(segments)


@pytest.mark.parametrize("name", ["causal", "empty rows", "llama"])
def test_the_kernels(name, backend, device):
    agrees(SPELLINGS[name], *arguments(device), backend=backend, tolerance=1e-4)


@pytest.mark.parametrize("name", ["grouped", "gpt2"])
def test_with_symbolic_sizes(name, segments):
    ours = compiled(SPELLINGS[name], dynamic=True)
    for length in (5, 19):
        agrees(SPELLINGS[name], *arguments(length=length), using=ours, tolerance=1e-4)
    assert len(segments) == 2 and all("attend" in families([segment]) for segment in segments)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: sdpa(q, k, v, dropout_p=0.3),
        lambda q, k, v: F.dropout((q @ k.mT / 8**0.5).softmax(-1), 0.3) @ v,
    ],
    ids=["sdpa", "written out"],
)
def test_dropout_is_drawn_again_for_the_gradient(function, segments):
    q, k, _ = arguments()
    identity = torch.eye(LENGTH).expand(3, 2, -1, -1).contiguous().requires_grad_()
    applied, seed = compiled(function)(q, k, identity), torch.randn_like(identity)
    assert 0.27 < (applied == 0).float().mean() < 0.33
    want = ((q @ k.mT / 8**0.5).softmax(-1) * (applied != 0) / 0.7) @ identity
    gradients = (torch.autograd.grad(y, (q, k, identity), seed) for y in (applied, want))
    assert_close(applied, want)
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
    segments.clear()
    compiled(function)(*arguments(length=LENGTH + 4)[:2], torch.randn(3, 2, LENGTH + 4, 8)).sum().backward()
    assert len(segments) == 2 and all("attend" in families([segment]) for segment in segments)


def test_a_learned_bias(segments):
    agrees(sdpa, *arguments(), torch.randn(2, LENGTH, LENGTH, requires_grad=True), tolerance=1e-4)
    assert "attend" in families(segments[:1])


def _weights(q, k):
    return (q @ k.mT).softmax(-1)


def _hooked(q, k, v):
    weights = _weights(q, k)
    weights.register_hook(lambda g: g * g)
    return weights @ v


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g * -2


LOOKALIKES = {
    "hook": _hooked,
    "reversed gradient": lambda q, k, v: Reversed.apply(_weights(q, k)) @ v,
    "one query and key": lambda q, k, v: _weights(q[0, :1], k[0, :1]) @ v[0, :1],
    "transposed product": lambda q, k, v: (v.detach().mT * _weights(q, k)).mT @ v,
    "scores returned": lambda q, k, v: ((scores := (q @ k.mT).tanh()).softmax(-1) @ v, scores),
    "weights returned": lambda q, k, v: ((weights := _weights(q, k)) @ v, weights),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_attention(name):
    agrees(LOOKALIKES[name], *torch.randn(3, 2, 4, 4, requires_grad=True), tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:tdsl.*runs in torch", "ignore:flex_attention called without")
def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def function(q, k, v):
        return flex_attention(q * 2, k, v, lambda score, b, h, i, j: score + (i - j) / 8) + 1

    agrees(function, *arguments(grad=False), strict=False, tolerance=1e-4)
