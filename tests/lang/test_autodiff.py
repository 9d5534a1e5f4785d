"""grad, vjp, custom_vjp and checkpoint, as users meet them."""

import sys

import numpy as np
import pytest
import torch
from differences import assert_trees_close, check_compiled, check_gradients, optimised, randn

import tdsl
from tdsl import nn

N, M = tdsl.dims("N M")
X = randn(4)


def reference(function, *args):
    return tdsl.jit(function).reference(*args)


def test_known_pitfalls_of_gradients(backend, device):
    def untaken_branch(x):
        r = tdsl.sqrt(tdsl.sum(x * x))
        return tdsl.where(r > 0.5, r, 1)

    def first_three_squares(x):
        def step(total, item):
            return total + tdsl.where(item[1] < 3, item[0] ** 2, 0), None

        return tdsl.scan(step, 0.0, (x, tdsl.arange(6)))[0]

    @tdsl.jit(backend=backend)
    def gradients(zeros, last, image, steps, key):
        def summed(f):
            return tdsl.grad(lambda x: tdsl.sum(f(x)))

        return {
            "untaken branch": tdsl.grad(untaken_branch)(zeros),
            "negative index": tdsl.grad(lambda x: x[last])(zeros),
            "repeated index": summed(lambda x: x[[0, 0]])(zeros[:1]),
            "ties": summed(lambda x: nn.max_pool2d(x, 2))(image),
            "sum pool": nn.sum_pool2d(image, 2),
            "sum pool gradient": summed(lambda x: nn.sum_pool2d(x, 2))(image),
            "last window": nn.max_pool1d(steps[None], 1, 2, ceil_mode=True),
            "transposed": nn.conv_transpose1d(image[0, :1], image[:, :1, :3], None, 2, 1, 1),
            "masked steps": tdsl.grad(first_three_squares)(steps),
            "dropout": nn.dropout(image, key=key),
            "dropout gradient": summed(lambda x: nn.dropout(x, key=key))(image),
        }

    args = torch.zeros(3), torch.tensor(-1), torch.ones(1, 2, 4), torch.arange(6.0), tdsl.random.key(0)
    found = {name: x.tolist() for name, x in gradients(*(x.to(device) for x in args)).items()}
    dropped = found.pop("dropout")
    assert set(np.ravel(dropped)) == {0, 2}
    assert found == {
        "untaken branch": [0, 0, 0],
        "negative index": [0, 0, 1],
        "repeated index": [2],
        "ties": [[[1, 0, 1, 0], [0, 0, 0, 0]]],
        "sum pool": [[[4, 4]]],
        "sum pool gradient": [[[1] * 4] * 2],
        "last window": [[0, 2, 4]],
        "transposed": [[1, 2, 1, 2, 1, 2, 1, 1]],
        "masked steps": [0, 2, 4, 0, 0, 0],
        "dropout gradient": dropped,
    }


def test_a_size_that_is_one_only_at_run_time_is_an_error_and_not_a_gradient():
    @tdsl.jit
    @tdsl.grad
    def gradient(x: tdsl.float32[N], y: tdsl.float32[M]):
        return tdsl.sum(x * y)

    with pytest.raises(tdsl.ShapeError, match="N is not M"):
        gradient(torch.ones(1), torch.ones(3))


def test_gradient_of_a_sum_of_a_thousand_terms_needs_no_recursion():
    gradient = tdsl.jit(tdsl.grad(lambda x: sum(tdsl.sin(x * i) for i in range(1000))), backend="numpy")
    assert gradient(np.array(0.0)) == sum(range(1000))
    assert len(gradient.lower(np.array(0.0), target="cpu").kernels) >= 1


@pytest.mark.long
def test_ten_times_the_steps_take_about_ten_times_the_calls_to_compile():
    def calls(steps):
        def unrolled(x):
            for _ in range(steps):
                x = tdsl.tanh(x) * 0.9 + x
            return tdsl.sum(x)

        count = 0

        def counter(frame, event, arg):
            nonlocal count
            count += 1

        sys.setprofile(counter)
        try:
            tdsl.jit(tdsl.grad(unrolled)).lower(tdsl.float32[8], target="cpu")
        finally:
            sys.setprofile(None)
        return count

    calls(2)
    assert calls(1500) <= 12 * calls(150)


def test_pytrees_argnums_and_aux():
    def loss(params, x, scale, *, power):
        return tdsl.sum(params["w"] * x**power) * scale + params["b"][0], {"x": x, "name": "aux"}

    def run(params, x):
        (value, aux), grads = tdsl.value_and_grad(loss, (0, -2), has_aux=True)(params, x, 3.0, power=2)
        assert aux["name"] == "aux"
        return value, grads, tdsl.grad(loss, has_aux=True)(params, x, 1.0, power=1)[0]["w"]

    w = randn(4, seed=1)
    found = reference(run, {"w": w, "b": [np.array(1.0), X]}, X)
    assert_trees_close(found, [3 * w @ X**2 + 1, 3 * X**2, 1, 0 * X, 6 * w * X, X])


def test_each_gradient_treats_the_others_variable_as_a_constant():
    def outer(x):
        return x * tdsl.grad(lambda y: x + y)(x)

    assert reference(tdsl.grad(outer), np.array(3.0)) == 1


def test_grad_keeps_the_specs():
    def loss(x: tdsl.float64[N]):
        return tdsl.sum(x * x) / N

    for gradient in tdsl.jit(tdsl.grad(loss)), tdsl.jit(tdsl.grad(tdsl.jit(loss))):
        for n in (1, 3, 5):
            assert_trees_close(gradient.reference(randn(n)), 2 * randn(n) / n)
        assert gradient.cache_info().traces == 1


def test_gradient_nodes_keep_the_line_of_what_they_differentiate():
    def loss(x):
        y = tdsl.sin(x)
        return tdsl.sum(y)

    (cosine,) = (
        node
        for node in optimised(tdsl.jit(tdsl.grad(loss)).trace(X), "expand_gradients").nodes
        if node.op == "cos"
    )
    assert cosine.location.text == "y = tdsl.sin(x)"


def test_a_cotangent_is_not_rounded_by_astype(backend, device):
    gradient = tdsl.grad(lambda x: tdsl.sum(x.astype(tdsl.float16) * 2.0**-30 * (1 + 2.0**-20)))
    found = tdsl.jit(gradient, backend=backend)(torch.ones(2, device=device))
    assert found.tolist() == [2.0**-30 * (1 + 2.0**-20)] * 2


def test_transformations_run_outside_a_trace():
    x = torch.tensor([1.0, 2.0])
    assert tdsl.grad(lambda x: tdsl.sum(x * x))(x).tolist() == [2, 4]
    result, pullback = tdsl.vjp(lambda x: x * x, x)
    assert (result.tolist(), pullback(x)[0].tolist()) == ([1, 4], [2, 8])


def test_a_pullback_serves_many_cotangents_even_inside_a_scan():
    def jacobian(x, w):
        _, pullback = tdsl.vjp(lambda x: (tdsl.tanh(w @ x), tdsl.argmax(x)), x)
        return tdsl.scan(lambda _, row: (None, pullback((row, None))[0]), None, tdsl.eye(3))[1]

    w = randn(3, 4)
    assert_trees_close(reference(jacobian, X, w), (1 - np.tanh(w @ X) ** 2)[:, None] * w)
    check_gradients(jacobian, X, w, order=1)


def test_stop_gradient_takes_a_pytree():
    assert_trees_close(reference(tdsl.grad(lambda x: tdsl.sum(x * tdsl.stop_gradient([x])[0])), X), X)


def test_custom_vjp_replaces_the_gradient():
    clipped = tdsl.custom_vjp(lambda limit, x, y, index: x * y[index], nondiff_argnums=(0,))
    clipped.defvjp(
        lambda limit, x, y, index: (clipped(limit, x, y, index), y[index]),
        lambda limit, factor, g: (tdsl.clip(g * factor, -limit, limit), None, None),
    )

    def loss(x, y):
        return tdsl.sum(tdsl.scan(lambda _, i: (None, clipped(0.5, x, y, i)), None, tdsl.arange(4))[1])

    value, grads = reference(tdsl.value_and_grad(loss, (0, 1)), X, 3 * X)
    assert_trees_close(
        [value, *grads], [3 * X.sum() ** 2, np.full(4, np.clip(3 * X, -0.5, 0.5).sum()), 0 * X]
    )


def test_custom_vjp_applies_again_in_a_second_derivative():
    exp = tdsl.custom_vjp(lambda x: tdsl.exp(tdsl.stop_gradient(x)))
    exp.defvjp(lambda x: (exp(x),) * 2, lambda y, g: (g * y,))
    check_gradients(exp, X, order=3)


def test_custom_vjp_may_keep_a_pullback_as_its_residual():
    doubled = tdsl.custom_vjp(lambda x: tdsl.sin(x))
    doubled.defvjp(lambda x: tdsl.vjp(tdsl.sin, x), lambda pullback, g: pullback(2 * g))
    assert_trees_close(reference(tdsl.grad(lambda x: tdsl.sum(doubled(x))), X), 2 * np.cos(X))


def test_a_requirement_in_bwd_holds_only_when_differentiating():
    checked = tdsl.custom_vjp(lambda x: x)
    checked.defvjp(lambda x: (x, None), lambda _, g: (tdsl.require(g > 0, "uphill"), (g,))[1])
    assert reference(lambda x: -checked(x), np.array(1.0)) == -1
    with pytest.raises(tdsl.CheckError, match="uphill"):
        reference(tdsl.grad(lambda x: -checked(x)), np.array(1.0))


def layers(wrap, count):
    def loss(x, w):
        for _ in range(count):
            x = wrap(lambda x: tdsl.tanh(tdsl.tanh(x @ w) @ w.T))(x)
        return tdsl.sum(x)

    return tdsl.value_and_grad(loss, (0, 1))


def test_checkpoint_leaves_gradients_as_they_are(backend, device):
    args = randn(3, 4), randn(4, 5) / 2
    assert_trees_close(reference(layers(tdsl.checkpoint, 2), *args), reference(layers(lambda f: f, 2), *args))
    check_gradients(tdsl.checkpoint(lambda x, w: tdsl.checkpoint(tdsl.tanh)(x @ w) * x[0, 0]), *args)
    check_compiled(layers(tdsl.checkpoint, 1), args, backend, device)


def test_checkpoint_lowers_peak_memory():
    specs = tdsl.float32[4096, 32], tdsl.float32[32, 1024]
    plain, saving = (
        tdsl.jit(layers(wrap, 8)).lower(*specs, target="cpu") for wrap in (lambda f: f, tdsl.checkpoint)
    )
    assert saving.peak_bytes < plain.peak_bytes / 2


def test_recomputed_values_survive_the_simplifier():
    def contractions(wrap):
        graph = optimised(tdsl.jit(layers(wrap, 1)).trace(randn(3, 4), randn(4, 5)))
        return sum(node.op == "contract" for node in graph.nodes)

    assert (contractions(lambda f: f), contractions(tdsl.checkpoint)) == (6, 8)


def capturing(x):
    scaled = tdsl.custom_vjp(lambda y: y * x)
    scaled.defvjp(lambda y: (y * x, None), lambda _, g: (g,))
    return tdsl.sum(scaled(x))


def with_bwd(bwd):
    function = tdsl.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), bwd)
    return function


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x: tdsl.grad(tdsl.sin)(x), tdsl.ShapeError, r"scalar, not float64\[4\](.|\n)*tdsl.sum"),
        (lambda x: tdsl.grad(lambda x: (x[0], x))(x), tdsl.TraceError, "has_aux=True"),
        (lambda x: tdsl.grad(tdsl.sum, has_aux=True)(x), tdsl.TraceError, "must return a pair"),
        (lambda x: tdsl.grad(tdsl.argmax)(x), tdsl.DTypeError, "returns a float"),
        (lambda x: tdsl.grad(lambda p: x[0])({"n": tdsl.argmax(x)}), tdsl.DTypeError, r"0\['n'\] is int64"),
        (lambda x: tdsl.grad(tdsl.sum, 1)(x), tdsl.TraceError, "argnums is 1"),
        (lambda x: tdsl.grad(x), tdsl.TraceError, "must be a function"),
        (lambda x: tdsl.vjp(tdsl.sin, x)[1](x[:2]), tdsl.ShapeError, r"cotangent: float64\[2\]"),
        (lambda x: tdsl.custom_vjp(tdsl.sin)(x), tdsl.TraceError, "defvjp"),
        (lambda x: with_bwd(lambda _, g: g)(x), tdsl.TraceError, "tuple of 1"),
        (lambda x: with_bwd(lambda _, g: (g[0],))(x), tdsl.ShapeError, "bwd's cotangent 0"),
        (tdsl.grad(capturing), tdsl.TraceError, "captures"),
    ],
)
def test_mistakes_are_reported_at_their_line(mistake, error, words):
    with pytest.raises(error, match=words) as caught:
        reference(mistake, X)
    assert caught.value.location.file == __file__


def test_torchs_second_derivative_follows_a_rule_that_a_rule_calls():
    tripled = tdsl.custom_vjp(lambda x: x * 2)
    tripled.defvjp(lambda x: (x * 2, None), lambda _, g: (g * 3,))
    square = tdsl.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (g * tripled(x),))
    x = torch.tensor(5.0, requires_grad=True)
    (slope,) = torch.autograd.grad(tdsl.jit(square)(x), x, create_graph=True)
    assert (slope, *torch.autograd.grad(slope, x)) == (10, 3)


def test_a_rule_may_call_a_function_that_refuses_a_gradient():
    def refuse(_, g):
        raise NotImplementedError

    doubled = tdsl.custom_vjp(lambda x: x * 2)
    doubled.defvjp(lambda x: (x * 2, None), refuse)
    square = tdsl.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (g * doubled(x),))
    x = torch.tensor(5.0, requires_grad=True)
    assert torch.autograd.grad(tdsl.jit(square)(x), x) == (10,)
