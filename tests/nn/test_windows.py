"""Convolution and pooling against torch, forward and backward."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from differences import assert_trees_close, on, optimised, randn
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tdsl
from tdsl import nn

B, H, W = tdsl.dims("B H W")


def drawn(strategy):
    """Runs a test on many drawn options with the reference, and on a few with compiled kernels."""

    def decorate(check):
        @pytest.mark.parametrize(
            ("compiled", "examples"), [(False, 150), (True, 5)], ids=["reference", "compiled"]
        )
        @pytest.mark.filterwarnings("ignore:Using padding='same'")
        def test(compiled, examples):
            @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
            @given(st.data(), st.integers(1, 3), st.booleans(), strategy)
            def run(data, rank, symbolic, kind):
                check(data, rank, symbolic, kind, compiled)

            run()

        return test

    return decorate


def with_gradients(function):
    def both(*args):
        result, pullback = tdsl.vjp(function, *args)
        return result, pullback(tdsl.sin(result))

    return both


def by_torch(function, args):
    args = [torch.as_tensor(x).detach().double().requires_grad_() for x in args]
    result = function(*args)
    return result, torch.autograd.grad(result, args, result.detach().sin())


def compare(name, args, options, symbolic, compiled, theirs=None):
    """Both refuse the options, or both give the same."""
    spec = tdsl.float64[tuple(tdsl.dim(f"S{axis}") for axis in range(args[0].ndim))] if symbolic else None
    both = with_gradients(lambda *xs: getattr(nn, name)(*xs, **options))
    ours = tdsl.jit(lambda x, rest: both(x, *rest), specs=[spec, None])
    run = ours if compiled else ours.reference
    try:
        expected = by_torch(lambda *xs: (theirs or getattr(F, name))(*xs, **options), args)
    except RuntimeError as error:
        assume("smaller than" not in str(error) or "pool3d" not in name)  # it overlooks the padding there
        with pytest.raises(tdsl.ShapeError):
            run(args[0], args[1:])
    else:
        assume(expected[0].numel() and expected[0].isfinite().all())  # a window may hold only padding
        assert_trees_close(run(args[0], args[1:]), expected)


def sizes(data, rank, low, high):
    return data.draw(st.tuples(*[st.integers(low, high)] * rank))


def image(data, rank, channels):
    return randn(*data.draw(st.sampled_from([(2,), (1,), ()])), channels, *sizes(data, rank, 2, 7))


@drawn(st.booleans())
def test_convolutions_match_torch(data, rank, symbolic, transposed, compiled):
    groups = data.draw(st.integers(1, 3))
    inner, outer = sizes(data, 2, 1, 2)
    options = {"stride": sizes(data, rank, 1, 3), "dilation": sizes(data, rank, 1, 2), "groups": groups}
    options["padding"] = sizes(data, rank, 0, 2)
    if transposed:
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = [data.draw(st.integers(0, limit - 1)) for limit in limits]
    elif named := data.draw(st.sampled_from([None, None, "same", "valid"])):
        options.update(padding=named, stride=1)
    channels = (groups * inner, outer) if transposed else (groups * outer, inner)
    args = [
        image(data, rank, groups * inner),
        randn(*channels, *sizes(data, rank, 1, 3)),
        randn(groups * outer),
    ]
    compare(
        f"conv{'_transpose' * transposed}{rank}d",
        args[: data.draw(st.integers(2, 3))],
        options,
        symbolic,
        compiled,
    )


def torch_sum_pool(x, **options):
    if len(options["kernel_size"]) > 1:
        return getattr(F, f"avg_pool{len(options['kernel_size'])}d")(x, **options, divisor_override=1)
    wide = {
        name: v and (int(name != "padding"), *v) if name != "ceil_mode" else v for name, v in options.items()
    }
    return torch_sum_pool(x[..., None, :], **wide)[..., 0, :]


@drawn(st.sampled_from(["max", "avg", "sum"]))
def test_pooling_matches_torch(data, rank, symbolic, kind, compiled):
    kernel = sizes(data, rank, 1, 4)
    options = {"kernel_size": kernel, "ceil_mode": data.draw(st.booleans())}
    options["stride"] = sizes(data, rank, 1, 3) if data.draw(st.booleans()) else None
    options["padding"] = [data.draw(st.integers(0, width // 2)) for width in kernel]
    if kind == "max":
        options["dilation"] = sizes(data, rank, 1, 2)
    if kind == "avg":
        options["count_include_pad"] = data.draw(st.booleans())
    options = {name: value for name, value in options.items() if value is not None}
    x = image(data, rank, 2).round()  # with ties
    compare(
        f"{kind}_pool{rank}d", [x], options, symbolic, compiled, torch_sum_pool if kind == "sum" else None
    )


def test_max_pooling_gives_torchs_indices():
    x, options = (
        randn(2, 3, 5, 6).round(),
        {"stride": 2, "padding": 1, "ceil_mode": True, "return_indices": True},
    )
    found = tdsl.jit(lambda x: nn.max_pool2d(x, 3, **options)).reference(x)
    assert_trees_close(found, F.max_pool2d(torch.tensor(x), 3, **options))


def test_a_window_may_have_a_symbolic_size():
    def pooled(x: tdsl.float64[B, H, W]):
        return nn.avg_pool2d(x, (H, W)), nn.avg_pool2d(x, (H, 1), divisor_override=2)

    x = randn(2, 3, 4)
    assert_trees_close(
        tdsl.jit(pooled).reference(x), [x.mean((1, 2), keepdims=True), x.sum(1, keepdims=True) / 2]
    )


def test_a_depthwise_convolution_may_have_a_symbolic_number_of_groups():
    def depthwise(lib):
        return lambda x, w: lib.conv1d(x, w, groups=x.shape[1])

    args, both = (randn(2, 3, 5), randn(6, 1, 2)), with_gradients(depthwise(nn))
    function = tdsl.jit(lambda x, w: both(x, w), specs=[tdsl.float64[B, H, W], tdsl.float64[2 * H, 1, 2]])
    assert_trees_close(function(*args), by_torch(depthwise(F), args))


def network(lib):
    def forward(x, w, up):
        x = lib.max_pool2d(lib.conv2d(x, w, None, (2, 1), 1, (1, 2), 2), 3, 2, 1, ceil_mode=True)
        x = lib.conv_transpose2d(x, up, None, 2, 1, 1)
        return lib.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)

    return forward


def test_windows_in_bfloat16_match_torch(backend, device):
    # Small whole numbers, so that rounding cannot change which element is a maximum.
    args = on(
        device, [randn(2, 4, 7, 9).round(), randn(6, 2, 3, 2).round(), randn(6, 3, 3, 3) / 16], torch.bfloat16
    )
    function = tdsl.jit(
        lambda x, w, up: with_gradients(network(nn))(x, w, up),
        backend=backend,
        specs=[tdsl.floating[B, 4, H, W], None, None],
    )
    assert_trees_close(function(*args), by_torch(network(F), args), 2e-2)


def test_every_derivative_of_a_convolution_is_a_contraction_that_stores_no_windows():
    def loss(x, w):
        return tdsl.sum(nn.conv2d(x, w, stride=2, padding=2) ** 2)

    def penalty(x, w):
        return sum(tdsl.sum(g * g) for g in tdsl.grad(loss, (0, 1))(x, w))

    specs = tdsl.float16[8, 32, 32, 32], tdsl.float16[32, 32, 5, 5]
    function, image_size = tdsl.jit(tdsl.grad(penalty, (0, 1))), 8 * 32 * 32 * 32
    kernels = (step.space.kernel for step in function.lower(*specs, target="cuda:90").steps)
    products = [kernel.contraction for kernel in kernels if kernel.contraction]
    assert products and all(
        node.size <= 1.1 * image_size and node.args[0].dtype is tdsl.float16 for node in products
    )
    for target in ("cpu", "cuda:90"):
        assert function.lower(*specs, target=target).peak_bytes < 25 / 4 * 2 * image_size * 1.5


def test_a_stride_does_not_multiply_the_work_of_a_gradient():
    def patches(x, w):
        return tdsl.sum(nn.conv2d(x, w, stride=8) ** 2) + tdsl.sum(nn.avg_pool2d(x, 8) ** 2)

    x, w = tdsl.float32[2, 3, 32, 32], tdsl.float32[5, 3, 8, 8]
    nodes = optimised(tdsl.jit(tdsl.grad(patches)).trace(x, w)).nodes
    products = [node for node in nodes if node.op == "contract"]
    assert [node.size * math.prod(node.args[1].shape[: node["inner"]]) for node in products] == [
        2 * 3 * 32 * 32 * 5
    ] * 2
    assert all(node.args[0].size <= 2 * 3 * 32 * 32 for node in nodes if node.op == "reduce")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x, w: nn.conv2d(x, w, dilation=3), "spans 7, but the padded input has only 5"),
        (lambda x, w: nn.max_pool2d(x, (2, 6)), "spans 6"),
        (lambda x, w: nn.conv2d(x[:, :3], w), "3 is not 4"),
        (lambda x, w: nn.conv2d(x, w[:, :1], groups=4), "4 groups do not divide"),
        (lambda x, w: nn.conv2d(x, w, x[0, :, 0, 0]), "bias"),
        (lambda x, w: nn.conv2d(x, w[0]), "4 axes"),
        (lambda x, w: nn.conv1d(x, w), r"\[batch, channels, length\]"),
        (lambda x, w: nn.conv2d(x, w, stride=0), "stride must be at least 1"),
        (lambda x, w: nn.conv2d(x, w, stride=(1, 1, 1)), "one number or 2"),
        (lambda x, w: nn.conv2d(x, w, stride=2, padding="same"), "stride of 1"),
        (lambda x, w: nn.conv_transpose2d(x, w[:4], output_padding=1), "output_padding"),
        (lambda x, w: nn.conv_transpose2d(x, w[:4], padding=4), "less padding"),
        (lambda x, w: nn.avg_pool2d(x, 2, padding=2), "half the kernel"),
    ],
)
def test_mistakes_are_reported_at_their_line(mistake, words):
    with pytest.raises(tdsl.ShapeError, match=words) as caught:
        tdsl.jit(mistake).trace(np.ones((2, 4, 5, 5)), np.ones((6, 4, 3, 3)))
    assert caught.value.location.file == __file__


def test_a_window_too_large_for_a_symbolic_size_is_reported_at_the_call():
    @tdsl.jit
    def pooled(x: tdsl.float32[B, W]):
        return nn.sum_pool1d(x, 5)

    with pytest.raises(tdsl.ShapeError, match=r"sum_pool1d\(x, 5\)(.|\n)*W = 4"):
        pooled(torch.ones(1, 4))
