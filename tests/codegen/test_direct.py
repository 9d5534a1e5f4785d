"""A CPU's convolutions, which read windows and weights where they lie, and its products of one row."""

import re

import pytest
import quantised
import torch
import torch.nn.functional as F
from comparing import assert_close, sample

import tdsl
from tdsl import nn
from tdsl.codegen.configs import Space
from tdsl.compiler import Program
from tdsl.ir.hints import CPU
from tdsl.runtime import choose, cpu
from tdsl.testing import verify

B, H = tdsl.dims("B H")


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr(Program, "rates", lambda program, target: CPU._replace(launch=0, tile=32))


@pytest.fixture(params=cpu.host_instruction_sets(), ids=lambda one: one.name)
def instructions(request, monkeypatch):
    backend = cpu.CpuBackend(request.param)
    monkeypatch.setattr(choose, "backend_for_device", lambda *_: backend)
    monkeypatch.setattr(choose, "backend_for_target", lambda *_: backend)
    return request.param


def network(xp, x, stem, wide, depthwise, point, grouped, up):
    x = xp.max_pool2d(xp.relu(xp.conv2d(x, stem, stride=2, padding=2)), 3, 1, 1)
    x = x + xp.relu(xp.conv2d(x, wide, padding=2, dilation=2))
    x = xp.conv2d(xp.hardswish(xp.conv2d(x, depthwise, stride=2, padding=2, groups=48)), point)
    return xp.conv_transpose2d(xp.silu(xp.conv2d(x, grouped, padding=1, groups=2)), up, stride=2, padding=1)


def arguments(dtype=torch.float32, batch=2, height=13):
    shapes = (48, 3, 5, 5), (48, 48, 3, 3), (48, 1, 5, 5), (40, 48, 1, 1), (48, 20, 3, 3), (48, 7, 3, 3)
    weights = [
        sample(*shape, seed=n) / torch.Size(shape[1:]).numel() ** 0.5 for n, shape in enumerate(shapes)
    ]
    return [x.to(dtype) for x in (sample(batch, 3, height, 19), *weights)]


def slides(kernel):
    """Whether it has a loop over blocks of neighbours. A transposition's blocks are spelled otherwise."""
    return bool(re.search(r"_i = least\(\w+_block, ", kernel.source))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planes", "pixels"])
@pytest.mark.parametrize(
    ("side", "taps", "stride", "padding", "dtype"),
    [(7, 5, 1, 2, torch.float32), (19, 7, 1, 3, torch.float16), (23, 7, 2, 0, torch.float32)],
)
def test_neighbours_share_the_loads_of_a_large_window(
    side, taps, stride, padding, dtype, layout, instructions
):
    def layer(x, w):
        y = nn.relu(nn.conv2d(x, w, stride=stride, padding=padding, groups=24))
        return y, y.mean((2, 3))

    x = sample(2, 24, side, side + 2).to(dtype).contiguous(memory_format=layout)
    w, function = sample(24, 1, taps, taps, seed=1).to(dtype), tdsl.jit(layer, tune="off")
    verify(function, x, w)
    assert any(slides(one) and "fma_f" in one.source for one in function.lower(x, w).kernels)


def test_a_stencil_may_update_another_buffer_in_place(instructions):
    """Its last block overlaps the one before."""

    def smoothed(total, x):
        return total + sum(x[n : n + 29, 1:] * (n + 1) for n in range(24))

    function = tdsl.jit(smoothed, donate="total", tune="off")
    verify(function, sample(29, 40), sample(52, 41, seed=1))
    assert slides(function.lower(sample(29, 40), sample(52, 41)).kernels[0])


def packs_windows(kernel):
    """Whether a dot's first operand comes from scratch."""
    return "(struct left){tile" in kernel.source


@pytest.mark.parametrize("constant", [(), range(1, 7)], ids=["afresh", "constant"])
def test_a_network_keeps_its_channels_last_and_packs_no_windows(constant, instructions):
    def layers(x: tdsl.float32[B, 3, H, 19], a, b, c, d, e, f):
        return network(nn, x, a, b, c, d, e, f)

    function = tdsl.jit(layers, constant=tuple(constant))
    for args in (arguments(), arguments(batch=1, height=16)):
        assert_close(function(*args), network(F, *(x.double() for x in args)), roundings=4)
    plan = function.lower(*arguments())
    dots = [kernel for kernel in plan.kernels if "DEFINE_DOT" in kernel.source]
    assert len(dots) == 5 and not any(map(packs_windows, dots))
    assert not constant or not any("(struct right){tile" in kernel.source for kernel in dots[:4])
    images = [
        node for node in plan.storage.intermediates if node.ndim == 4 and len(set(node.shape) & {40, 48})
    ]
    assert len(images) >= 5 and all(node.shape[1] not in (40, 48) for node in images)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_its_gradients(dtype, backend, device):
    def gradients(*args):
        out, pull = tdsl.vjp(lambda *args: network(nn, *args), *args)
        return pull(tdsl.cos(out))

    verify(tdsl.jit(gradients, backend=backend), *(x.to(device) for x in arguments(dtype, 1, 7)))


def test_padding_stays_zero_beside_what_is_not_finite():
    x, _, w, *_ = arguments()
    x = sample(2, 9, 9, 48).permute(0, 3, 1, 2)
    x[0, :, :, -1], x[1, :, 0] = torch.inf, torch.nan  # next in memory to other rows' padding
    for weight, groups in ((w, 1), (w[:, :1], 48)):
        found = tdsl.jit(lambda x, w, g=groups: nn.conv2d(x, w, padding=1, groups=g), constant=1)(x, weight)
        assert torch.equal(
            found.isfinite(), F.conv2d(x.double(), weight.double(), padding=1, groups=groups).isfinite()
        )


@pytest.mark.parametrize(
    "knobs", [{"packs": 1}, {"packs": 2, "vectors": 3}, {"across": 1, "vectors": 6}], ids=str
)
def test_the_tuners_choices_change_the_code_and_not_the_product(knobs, instructions, monkeypatch):
    a, b, guess = sample(150, 70), sample(70, 272, seed=1), Space.guess
    before = tdsl.jit(lambda a, b: a @ b).lower(a, b).kernels[0].source
    monkeypatch.setattr(Space, "guess", lambda *args: {**guess(*args), **knobs})
    function = tdsl.jit(lambda a, b: a @ b)
    assert_close(function(a, b), a.double() @ b.double(), roundings=4)
    assert function.lower(a, b).kernels[0].source != before


@pytest.mark.parametrize("form", quantised.FORMS)
def test_one_row_reads_each_word_of_quantised_weights_once(form, instructions):
    w, x = quantised.weights(37, 512, torch.float16), sample(1, 512, dtype=torch.float16)
    function = tdsl.jit(lambda x, w: x @ quantised.FORMS[form](tdsl, w).T)
    verify(function, x, w)
    (kernel,) = function.lower(x, w).kernels
    codes = [
        v for v in kernel.launch.values if v.op == "load" and v.param.size * v.dtype.itemsize >= 37 * 256
    ]
    assert len(codes) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_row_rounds_every_code_times_every_scale(dtype, instructions):
    """Each row has one code among zeros, so its sum is that weight. The largest overflow."""
    scales = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    function = tdsl.jit(lambda x, codes, scales: (x @ (codes * scales).T).astype(tdsl.float32))
    x, codes = torch.ones(1, 256, dtype=dtype), torch.zeros(len(scales), 256, dtype=torch.int8)
    for code in range(-128, 128):
        codes[:, 5] = code
        expected = (codes[:, 4:6].float() * scales.float()).to(dtype).float().sum(1)
        torch.testing.assert_close(function(x, codes, scales)[0], expected, rtol=0, atol=0, equal_nan=True)
    assert "isfinite" in function.lower(x, codes, scales).kernels[0].source


@pytest.mark.parametrize("results", [1, 3, 5, 33, 130])
def test_one_row_gives_every_result_of_a_ragged_tile(results, instructions):
    x, w = sample(1, 70), sample(results, 70, seed=1)
    assert_close(tdsl.jit(lambda x, w: x @ w.T)(x, w), x.double() @ w.double().T, roundings=4)


@pytest.mark.parametrize("stride", [1, 2])
def test_windows_of_a_padded_copy(stride, instructions):
    def layer(xp, x, w):
        return xp.conv2d(x, w, stride=stride, padding=1)

    x, w = sample(1, 5, 11, 256).permute(0, 3, 1, 2), sample(6, 256, 3, 3, seed=1)
    function = tdsl.jit(lambda x, w: layer(nn, x, w))
    assert_close(function(x, w), layer(F, x.double(), w.double()), roundings=8)
