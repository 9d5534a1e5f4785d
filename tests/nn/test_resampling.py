"""Resizing, and the activations and losses that are one formula each, against `torch.nn.functional`."""

import pytest
import torch
import torch.nn.functional as F
from comparing import run, sample
from differences import assert_trees_close

import tdsl
from tdsl import DTypeError, ShapeError, TraceError, nn

B, H, W, M = tdsl.dims("B H W M")


def resized(f, x, count):
    """`x` is `[B, 2, H, W]`, and `count` another size."""
    line, volume = x[:, :, 0], x[:, None]
    blends = ((line, "linear"), (x, "bilinear"), (x, "bicubic"), (volume, "trilinear"))
    return [
        *(f.interpolate(y, count, mode=mode, align_corners=on) for y, mode in blends for on in (False, True)),
        *(f.interpolate(x, (count, 5), mode=mode) for mode in ("nearest", "nearest-exact", "area")),
        *(f.interpolate(x, scale_factor=(2, 2.3), mode=mode) for mode in ("nearest", "bilinear")),
        f.interpolate(line, scale_factor=2.6, mode="linear", recompute_scale_factor=True),
        f.adaptive_avg_pool1d(line[0], 3),
        f.adaptive_avg_pool2d(x, 1),
        f.adaptive_avg_pool2d(x, (None, count)),
        f.adaptive_avg_pool3d(volume, (1, 3, count)),
    ]


def with_gradient(function, grad):
    def loss(x, *rest):
        results = function(x, *rest)
        return sum((y * y).sum() for y in results), results

    return grad(loss, has_aux=True)


def test_one_trace_resizes_to_and_from_every_size():
    specs = tdsl.float64[B, 2, H, W], M
    ours = tdsl.jit(with_gradient(lambda *args: resized(nn, *args), tdsl.grad), specs=specs)
    for *shape, count in ((1, 1, 1, 1), (2, 5, 7, 3), (1, 3, 4, 9), (1, 26, 6, 22)):
        x = sample(shape[0], 2, *shape[1:], dtype=torch.float64)
        expected = with_gradient(lambda *args: resized(F, *args), torch.func.grad)(x, count)
        assert_trees_close(ours.reference(x, count), expected)
    assert ours.cache_info().traces == 1


def test_nearest_takes_torchs_side_of_each_boundary():
    ours = tdsl.jit(nn.interpolate, specs=(tdsl.float32[1, 1, W], M))
    for length in range(1, 48):
        x = torch.arange(float(length))[None, None]
        for count in range(1, 48):
            assert torch.equal(ours(x, count), F.interpolate(x, count)), (length, count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["32", "16"])
def test_kernels_resize_within_their_tolerance(dtype, backend, device):
    def function(x):
        ways = (("nearest", (7, 8)), ("bilinear", (3, 9)), ("bicubic", (5, 3)), ("area", (2, 3)))
        return [nn.interpolate(x, size, mode=mode) for mode, size in ways]

    ours = tdsl.jit(with_gradient(function, tdsl.grad), backend=backend)
    assert not tdsl.testing.verify(ours, sample(2, 3, 5, 4, dtype=dtype).to(device)).unchecked


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing(mode):
    x = sample(1, 2, 11, 7, dtype=torch.float64)
    found = tdsl.jit(lambda x: nn.interpolate(x, (4, 9), mode=mode, antialias=True)).reference(x)
    assert_trees_close(found, F.interpolate(x, (4, 9), mode=mode, antialias=True))


def test_activations_and_losses_with_their_gradients(backend, device):
    def results(f, x, labels, weights):
        logs, target = f.log_softmax(x, 1), (labels[:, None] == labels[None, :4]) * 0.25
        return [
            *(getattr(f, name)(x) / 100 for name in ("elu", "glu", "hardswish", "logsigmoid", "mish")),
            f.nll_loss(logs, labels, weights, ignore_index=2) / 100,
            f.kl_div(logs, target, reduction="batchmean") / 100,
            f.kl_div(logs[3], logs[4], reduction="none", log_target=True),
        ]

    x = sample(5, 4) * 2
    x[0] = torch.tensor([-200.0, -3.5, 3.5, 200])
    args = x, torch.tensor([0, 2, 3, 1, 0]), sample(4).abs()
    ours = with_gradient(lambda *args: results(nn, *args), tdsl.grad)
    expected = with_gradient(lambda *args: results(F, *args), torch.func.grad)(*args)
    assert_trees_close(run(ours, *args, backend=backend, device=device), expected, 2e-6)


@pytest.mark.parametrize(
    ("mistake", "error", "pattern"),
    [
        (lambda x: nn.interpolate(x), TraceError, "either size or scale_factor"),
        (lambda x: nn.interpolate(x, 2, mode="cubic"), TraceError, "Did you mean bicubic"),
        (lambda x: nn.interpolate(x, 2, mode="linear"), ShapeError, "tensor of 3 axes"),
        (lambda x: nn.interpolate(x, 2, align_corners=True), TraceError, "no meaning"),
        (lambda x: nn.interpolate(x, 2, antialias=True), TraceError, "antialias is for"),
        (
            lambda x: nn.interpolate(x, 2, mode="bicubic", antialias=True),
            ShapeError,
            "sizes that are numbers",
        ),
        (lambda x: nn.interpolate(x, (2, 2, 2)), ShapeError, "one number or 2"),
        (lambda x: nn.interpolate(x, 0), ShapeError, "at least 1"),
        (lambda x: nn.interpolate(x, scale_factor=0.1), ShapeError, "leaves nothing"),
        (lambda x: nn.interpolate(x, scale_factor=x.sum()), ShapeError, "positive number"),
        (lambda x: nn.interpolate(x > 0, 2, mode="bilinear"), DTypeError, "takes float"),
        (lambda x: nn.adaptive_avg_pool1d(x, 2), ShapeError, "with or without the batch"),
        (lambda x: nn.adaptive_avg_pool2d(x[:, :, :0], 2), ShapeError, "empty axis"),
        (lambda x: nn.adaptive_avg_pool2d(x, (1, 2, 3)), ShapeError, "one number or 2"),
        (lambda x: nn.glu(x, 2), ShapeError, "2 equal parts"),
        (lambda x: nn.nll_loss(x, x[:, 0]), DTypeError, "takes int"),
        (lambda x: nn.kl_div(x, x, "batch"), TraceError, "reduction is"),
    ],
)
def test_a_mistake_is_reported_at_its_line(mistake, error, pattern):
    spec = tdsl.float32[1, 2, 3, W]
    with pytest.raises(error, match=pattern) as caught:
        tdsl.jit(mistake, specs=(spec,)).trace(spec)
    assert caught.value.location.line == mistake.__code__.co_firstlineno


def test_a_label_out_of_range_fails_a_check():
    with pytest.raises(tdsl.CheckError, match="nll_loss has a target out of range"):
        nn.nll_loss(sample(2, 3), torch.tensor([0, 3]))
