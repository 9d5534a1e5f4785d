"""The plans that large values get, on small ones: chunks, shared loops, layouts, and what is stored."""

import pytest
import torch
from comparing import sample
from tuning import untuned

import tdsl
from tdsl import bfloat16, nn
from tdsl.compiler import Program
from tdsl.function.definition import Definition
from tdsl.ir.hints import GPU
from tdsl.ir.tile import Barrier, walk
from tdsl.testing import verify

T = tdsl.dim("T")


@pytest.fixture
def large(monkeypatch):
    rates = GPU._replace(launch=0, tile=4, room=4096)
    monkeypatch.setattr(Program, "rates", lambda program, target: rates)
    monkeypatch.setattr(Definition, "saving_rates", rates)


def half(*shapes, device="cpu"):
    return [sample(*shape, dtype=torch.bfloat16, seed=n).to(device) for n, shape in enumerate(shapes)]


def largest(plan):
    return max(tdsl.ir.sizes.evaluate(node.size, plan.sizes) for node in plan.storage.intermediates)


def kernels(plan, family):
    return [step.space.kernel for step in plan.steps if step.space.kernel.family == family]


def picked(logits, labels):
    return tdsl.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]


LOSSES = {
    "library": lambda z, y: nn.cross_entropy(
        z.reshape(-1, 70), y.reshape(-1), ignore_index=3, label_smoothing=0.1
    ),
    "classes second": lambda z, y: nn.cross_entropy(z.mT, y),
    "by hand": lambda z, y: tdsl.mean(tdsl.logsumexp(z, axis=-1) - picked(z, y)),
    "capped": lambda z, y: -tdsl.sum(picked(nn.log_softmax(tdsl.tanh(z / 9).astype(bfloat16) * 9, -1), y)),
    "of the mean": lambda z, y: tdsl.log(tdsl.mean(tdsl.logsumexp(z, axis=-1) - picked(z, y))),
    "shifted": lambda z, y: nn.cross_entropy(z[:, :-1].reshape(-1, 70), y[:, 1:].reshape(-1)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_runs_in_chunks_however_it_is_spelled(name, large, backend, device):
    def gradient(x: bfloat16[2, T, 4], w, bias, labels: tdsl.int64[2, T]):
        return tdsl.value_and_grad(lambda *v: LOSSES[name](v[0] @ v[1].T + v[2], labels), (0, 1, 2))(
            x, w, bias
        )

    args = (
        *half((2, 13, 4), (70, 4), (70,), device=device),
        (torch.arange(26).reshape(2, 13) * 5 % 70).to(device),
    )
    function = tdsl.jit(gradient, backend=backend)
    verify(function, *args)
    plan = function.lower(*args)
    loops = len(plan.storage.flow.loops) + len(kernels(plan, "loop"))
    assert largest(plan) <= 8 * 70 and loops == 1 + (name == "of the mean")


def test_logits_that_are_a_result_are_not_chunked(large):
    plan = tdsl.jit(lambda x, w: (x @ w, tdsl.logsumexp(x @ w, axis=-1))).lower(*half((26, 4), (4, 70)))
    assert not plan.storage.flow.loops


def saved_by(function, *args):
    saved, args = [], [x.requires_grad_(x.is_floating_point()) for x in args]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = tdsl.jit(function)(*args)
    floats = [x for x in args if x.requires_grad]
    truth = tdsl.jit(
        lambda *x: tdsl.grad(lambda *v: function(*v, *x[len(floats) :]), range(len(floats)))(
            *x[: len(floats)]
        )
    )
    for found, wanted in zip(
        torch.autograd.grad(result, floats), truth.reference(*(x.detach() for x in args))
    ):
        assert (found.double() - torch.as_tensor(wanted)).abs().max() <= 0.03 * abs(wanted).max()
    return [(x.dtype, x.numel()) for x in saved if not any(x is arg for arg in args)]


def test_torch_is_not_left_holding_the_logits(large):
    saved = saved_by(lambda x, w, y: nn.cross_entropy(x @ w, y), *half((26, 4), (4, 70)), torch.arange(26))
    assert max(count for _, count in saved) == 26


def test_the_maximum_of_a_product_that_is_computed_again_is_not_saved(large):
    """The second product may round otherwise, and then no element would equal the maximum."""
    assert not saved_by(lambda x, w: tdsl.max(x @ w, axis=-1).sum(), *half((26, 4), (4, 70)))


@pytest.mark.parametrize(
    ("then", "dtype"),
    [
        (lambda y, w: y @ w, torch.bfloat16),
        (lambda y, w: tdsl.sin(y.astype(bfloat16)) @ w, torch.bfloat16),
        (lambda y, w: tdsl.sin(y) @ w, torch.float32),
    ],
)
def test_a_saved_value_is_as_narrow_as_its_readers_allow(then, dtype):
    saved = saved_by(lambda x, a, b: then(x @ a, b).sum(), *half((5, 8), (8, 12), (12, 3)))
    assert saved == [(dtype, 5 * 12)]


def test_a_checkpoint_saves_its_argument_and_not_the_terms_of_that():
    def loss(x, a, b, c):
        return tdsl.checkpoint(lambda y: tdsl.sin(y @ c))(x @ a + x @ b + x @ c).sum()

    assert saved_by(loss, *(x / 3 for x in half((5, 8), (8, 8), (8, 8), (8, 8)))) == [(torch.bfloat16, 40)]


def test_a_gated_layer_stores_only_its_two_products_and_their_gradients(large, backend, device):
    def gradient(x, gate, up, down):
        return tdsl.grad(lambda *v: tdsl.sum(((nn.silu(v[0] @ v[1]) * (v[0] @ v[2])) @ v[3]) ** 2), range(4))(
            x, gate, up, down
        )

    args, function = (
        half((20, 70), (70, 24), (70, 24), (24, 16), device=device),
        tdsl.jit(gradient, backend=backend),
    )
    verify(function, *(x / 4 for x in args))
    plan = function.lower(*args)
    assert sorted(len(kernel.contractions) for kernel in kernels(plan, "contract")) == [1, 1, 1, 2, 2, 2]
    assert sum(node.type == "float32[20, 24]" for node in plan.storage.intermediates) == 2


def test_what_is_rounded_after_views_is_stored_narrow():
    def program(x, w):
        y = (x @ w).reshape(8, 4, 8).transpose(1, 0, 2).astype(bfloat16)
        return y[:, :, :4] * y[:, :, 4:]

    function, args = tdsl.jit(program), half((8, 16), (16, 32))
    verify(function, *args)
    assert [node.dtype for node in function.lower(*args).storage.intermediates] == [bfloat16]


@pytest.mark.parametrize(("rows", "launches"), [(1, 1), (4096, 2)])
def test_an_operand_is_stored_where_many_tiles_would_compute_it(rows, launches):
    function = tdsl.jit(lambda x, w: x @ w.astype(bfloat16))
    plan = function.lower(bfloat16[rows, 1024], tdsl.float32[1024, 8192], target="cuda:90")
    assert len(plan.kernels) == launches


@pytest.mark.parametrize("target", ["cuda:80", "cuda:86", "cuda:90"])
def test_an_operand_of_many_loads_gets_tiles_that_fit(target):
    pytest.importorskip("triton")
    function = tdsl.jit(lambda q, v, *keys: nn.softmax(q @ sum(keys).astype(bfloat16).mT, -1) @ v)
    specs = bfloat16[200, 16, 128], bfloat16[200, 256, 128], *[tdsl.float32[200, 256, 128]] * 6
    plan = function.lower(*specs, target=target)
    assert len(plan.compile()) == 1


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "groups": 2}], ids=str)
def test_convolutions_pass_their_channels_last(options, large, backend, device):
    def layers(x, a, b):
        return nn.conv2d(nn.relu(nn.conv2d(x, a, padding=1)), b, **options)

    def gradient(*args):
        out, pull = tdsl.vjp(layers, *args)
        return pull(out)

    args = half((2, 8, 5, 5), (16, 8, 3, 3), (16, 16 // options.get("groups", 1), 3, 3), device=device)
    verify(tdsl.jit(gradient, backend=backend), *args)
    plan = tdsl.jit(layers, backend=backend).lower(*args)
    assert [node.shape for node in kernels(plan, "contract")[0].outputs] == [(2, 5, 5, 16)]
    last = [x.contiguous(memory_format=torch.channels_last) for x in args]
    assert len(tdsl.jit(layers, backend=backend).lower(*last).kernels) == 2


def test_the_gradients_of_shared_heads_are_summed_in_their_own_kernel():
    def gradient(q, k, v):
        return tdsl.vjp(lambda *x: nn.scaled_dot_product_attention(*x, enable_gqa=True), q, k, v)[1](q)

    function, args = tdsl.jit(gradient), half((2, 6, 20, 16), (2, 2, 30, 16), (2, 2, 30, 16))
    verify(function, *args)
    assert len(function.lower(*args, target="cuda:90").kernels) == 4


def selective(read, x, pace, b, c, rates):
    def step(h, now):
        x, pace, b, c = now
        h = tdsl.exp(-tdsl.abs(pace[..., None] * rates)) * h + (pace * x)[..., None] * b[:, None]
        return h, read(h, c)

    last, ys = tdsl.scan(
        step, tdsl.ones((len(x), *rates.shape)), [y.transpose(1, 0, 2) for y in (x, pace, b, c)]
    )
    return last, ys.transpose(1, 0, 2)


READS = {
    "sum": lambda h, c: (h * c[:, None]).sum(-1),
    "einsum": lambda h, c: tdsl.einsum("bws,bs->bw", h, tdsl.log(c * c)),  # which is -inf in a padded step
    "normalised": lambda h, c: (nn.softmax(h, -1) * c[:, None]).sum(-1),
}


@pytest.mark.parametrize("read", READS)
def test_a_scans_gradient_keeps_one_state_in_eight(read, large, backend, device, monkeypatch):
    def gradient(
        x: tdsl.float32[2, T, 5],
        pace: tdsl.float32[2, T, 5],
        b: tdsl.float32[2, T, 4],
        c: tdsl.float32[2, T, 4],
        rates,
    ):
        out, pull = tdsl.vjp(lambda *v: selective(READS[read], *v), x, pace, b, c, rates)
        return out, pull(out)

    untuned(monkeypatch, "loop", inner=16)
    shapes = (2, 11, 5), (2, 11, 5), (2, 11, 4), (2, 11, 4), (5, 4)
    args, function = [x.float() for x in half(*shapes, device=device)], tdsl.jit(gradient, backend=backend)
    assert verify(function, *args).unchecked < 10
    plan = function.lower(*args)
    assert len(kernels(plan, "loop")) == 2 and largest(plan) < 11 * 2 * 5 * 4 / 2
    assert any(kernel.name.endswith("_shares") for kernel in plan.kernels)
    assert not any(isinstance(item, Barrier) for kernel in plan.kernels for item in walk(kernel.launch.body))


def test_a_copy_of_an_argument_counts_among_the_bytes_moved():
    function, x = tdsl.jit(lambda x: x + 1), torch.ones(64, 64)
    assert [function.lower(y).bytes_moved / x.nbytes for y in (x, x.T, x.repeat(1, 2)[:, ::2])] == [2, 2, 4]
