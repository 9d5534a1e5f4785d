"""A `checkpoint` in a scan's step leaves only the carries to be kept for every step."""

import pytest
import torch
from differences import assert_trees_close, lowered, optimised, randn

import tdsl
from tdsl import float32, nn

T, B, D = tdsl.dims("T B D")


def outer_products(wrap, xs, w):
    def step(h, x):
        h = tdsl.exp(-tdsl.abs(x) * w[0]) * h + x
        return h, h.sum()

    return tdsl.scan(wrap(step), xs[0], xs)[1].sum()


def three_layers(wrap, xs, w):
    def step(h, x):
        for _ in range(3):
            h = h + nn.gelu(tdsl.tanh(h + x) @ w.T) @ w
        return h, None

    return tdsl.scan(wrap(step), xs[0], xs)[0].sum()


def part_of_a_step(wrap, xs, w):
    branch = wrap(lambda x: nn.gelu(x @ w.T) @ w)
    return tdsl.scan(lambda h, x: (tdsl.tanh(h + branch(x)), None), xs[0], xs)[0].sum()


def beside_a_run_time_size(wrap, xs, w):
    return three_layers(wrap, xs, w) + w[: tdsl.argmax(w[:, 0])].sum()


LOSSES = [outer_products, three_layers, part_of_a_step, beside_a_run_time_size]


@pytest.mark.parametrize("specs", [None, (float32[T, B, D], float32[4 * D, D])], ids=["static", "symbolic"])
@pytest.mark.parametrize("loss", LOSSES)
def test_only_the_carries_are_kept(loss, specs):
    args, carries = (float32[1024, 32, 64], float32[256, 64]), 1024 * 32 * 64 * 4

    def checkpointed(xs, w):
        return loss(tdsl.checkpoint, xs, w)

    gradient = tdsl.jit(lambda xs, w: tdsl.grad(checkpointed, argnums=1)(xs, w), specs=specs)
    assert gradient.lower(*args, target="cuda:90").peak_bytes < 1.1 * carries

    function = tdsl.jit(checkpointed, specs=specs)
    call = function.prepare(args)
    forward, backward = function.differentiable(call.traced, (1,)).programs(call.sizes)
    assert forward.plan(call.sizes, "cpu").peak_bytes < 1.1 * carries
    assert backward.plan(call.sizes, "cpu").peak_bytes < 0.1 * carries


@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradients_are_those_without_it(loss):
    args = randn(4, 2, 3), randn(12, 3) / 4
    plain, saving = (
        tdsl.grad(lambda xs, w, wrap=wrap: loss(wrap, xs, w), argnums=(0, 1))
        for wrap in (lambda f: f, tdsl.checkpoint)
    )
    assert_trees_close(lowered(saving, *args), tdsl.jit(plain).reference(*args))


def test_torch_saves_the_carries_and_the_arguments():
    xs, w, saved = torch.randn(16, 2, 3), torch.randn(12, 3, requires_grad=True), []
    function = tdsl.jit(lambda xs, w: three_layers(tdsl.checkpoint, xs, w), backend="numpy")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        function(xs, w)
    assert sorted(saved) == [w.numel(), xs.numel(), xs.numel()]


def test_without_a_gradient_work_still_leaves_the_loop():
    graph = tdsl.jit(lambda xs, w: part_of_a_step(tdsl.checkpoint, xs, w)).trace(randn(4, 2, 3), randn(12, 3))
    (loop,) = (node for node in optimised(graph).nodes if node.op == "scan")
    assert not any(node.op == "contract" for node in loop["body"].nodes)
