"""Contractions of 8-bit operands: on the tensor cores for 8 bits, and as exact as in the wide dtype."""

import re

import numpy as np
import pytest
import torch
from comparing import name_of, run

import tdsl
from tdsl.testing.verify import verify

pytest.importorskip("triton")
E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2


def drawn(dtype, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return (4 * torch.randn(shape, generator=generator)).to(dtype)
    return torch.randint(256, shape, generator=generator).to(dtype)


def product(wide):
    return tdsl.jit(lambda a, b: a.astype(wide) @ b.astype(wide).T)


def instructions(function, *args, target):
    asm = "".join(kernel.asm for kernel in function.lower(*args, target=target).compile())
    return " ".join(set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)[\w.:]+", asm)))


@pytest.mark.parametrize(
    "target, dtype, wanted",
    [
        ("cuda:80", tdsl.int8, r"mma\.sync\S+s32\.s8\.s8\.s32"),
        ("cuda:80", tdsl.float8_e4m3fn, r"mma\.sync\S+f32\.f16\.f16\.f32"),
        ("cuda:90", tdsl.int8, r"wgmma\S+s32\.s8\.s8"),
        ("cuda:90", tdsl.float8_e4m3fn, r"wgmma\S+f32\.e4m3\.e4m3"),
        ("cuda:100", tdsl.int8, r"tcgen05\S+i8"),
        ("cuda:100", tdsl.float8_e5m2, r"tcgen05\S+f8f6f4"),
        ("hip:gfx942", tdsl.int8, r"v_mfma_i32\S+i8"),
        ("hip:gfx942", tdsl.float8_e4m3fn, r"v_mfma_f32\S+f16"),
    ],
)
def test_each_target_uses_its_narrowest_instructions(target, dtype, wanted):
    assert re.fullmatch(
        wanted, instructions(product(tdsl.float32), dtype[64, 256], dtype[64, 256], target=target)
    )


@pytest.mark.parametrize(
    "left, right, wide, shape",
    [
        (torch.int8, torch.int8, torch.int32, (70, 200, 40)),
        (torch.uint8, torch.int8, torch.float32, (17, 45, 33)),
        (torch.int8, torch.uint8, torch.int64, (5, 7, 9)),
        (torch.uint8, torch.uint8, torch.float64, (64, 130, 20)),
        (torch.int8, torch.int8, torch.int8, (20, 33, 20)),
        (torch.uint8, torch.int8, torch.int16, (1, 70, 20)),
    ],
    ids=name_of,
)
@pytest.mark.parametrize("target", ["cuda:80", "cuda:90"])
def test_integers_are_exact(left, right, wide, shape, target, emulate):
    a, b = drawn(left, *shape[:2]), drawn(right, *shape[:0:-1], seed=1)
    assert ("s8.s8" in instructions(product(wide), a, b, target=target)) == (len(a) > 1)
    with emulate(target):
        assert torch.equal(product(wide)(a, b), (a.long() @ b.long().T).to(wide))


@pytest.mark.long
@pytest.mark.parametrize("wide", [torch.int32, torch.int64, torch.float32], ids=name_of)
@pytest.mark.parametrize("dtype, value, terms", [(torch.int8, -128, 2**17 + 64), (torch.uint8, 255, 34_000)])
def test_a_sum_past_32_bits_is_right_and_wraps_only_in_32(dtype, value, terms, wide, backend, device):
    a = torch.full((4, terms), value, dtype=dtype)
    got = run(product(wide), a, a, backend=backend, device=device).cpu()
    wanted = torch.full((4, 4), value * value * terms).to(wide)
    assert torch.allclose(got, wanted, rtol=2e-6 * wide.is_floating_point, atol=0)


def test_a_sum_that_may_pass_32_bits_is_not_left_to_the_dot():
    def source(terms):
        spec = tdsl.int8[4096, terms]
        return product(tdsl.int32).lower(spec, spec, target="cuda:80").kernels[0].source

    assert re.search(r"tl.dot\(a, b, acc", source(2**17 - 128))
    assert re.search(r"tl.dot\(a, b, out_dtype", source(2**17))


@pytest.mark.parametrize(
    "left, right, wide", [(E4, E4, torch.float32), (E4, E5, torch.bfloat16)], ids=name_of
)
@pytest.mark.parametrize("target", ["cuda:80", "cuda:90"])
def test_floats_keep_the_tolerance_however_long_the_sum(left, right, wide, target, emulate):
    a, b = (
        drawn(dtype, rows, 1000, seed=rows).float().abs().to(dtype)
        for dtype, rows in ((left, 64), (right, 16))
    )
    with emulate(target):
        assert verify(product(wide), a, b).unchecked == 0
        got = product(tdsl.float32)(a, b).double()
    # With the whole sum in the tensor cores' 14 bits, the error would be over 20 times this.
    assert (got / (a.double() @ b.double().T) - 1).abs().max() < (2**-11 if target == "cuda:90" else 2**-17)


def quantised(x, dtype):
    scale = tdsl.max(abs(x), -1, keepdims=True) / 127
    return tdsl.round(x / scale).astype(dtype).astype(tdsl.float32), scale


@tdsl.jit
def two_layers(x, first, second):
    codes, scale = quantised(x, first.dtype)
    return [codes @ w.astype(tdsl.float32).T * scale for w in (first, second)]


@pytest.mark.parametrize("dtype, wanted", [(torch.int8, "s8.s8"), (E4, "e4m3.e4m3")], ids=str)
def test_what_is_quantised_on_the_way_is_stored_in_8_bits(dtype, wanted, backend, device):
    args = drawn(torch.float32, 64, 96), drawn(dtype, 24, 96), drawn(dtype, 40, 96)
    plan = two_layers.lower(*args, target="cuda:90")
    assert len(plan.kernels) == 3 and plan.peak_bytes < 64 * (96 + 4 * 65) + 1024
    assert all(wanted in kernel.asm for kernel in plan.compile()[1:])
    verify(two_layers, *(x.to(device) for x in args), backend=backend)


def test_a_padded_convolution_of_bytes_is_exact(gpu):
    convolve = tdsl.jit(
        lambda x, w: tdsl.nn.conv2d(x.astype(tdsl.float32), w.astype(tdsl.float32), padding=1)
    )
    x, w = drawn(torch.uint8, 1, 5, 6, 7), drawn(torch.int8, 16, 5, 3, 3)
    assert "s8.s8" in instructions(convolve, x, w, target="cuda:90")
    wanted = torch.nn.functional.conv2d(x.double(), w.double(), padding=1)
    assert torch.equal(convolve(x.to(gpu.device), w.to(gpu.device)).cpu().double(), wanted)


@pytest.mark.parametrize("dtype", [torch.int8, E4], ids=name_of)
def test_bytes_are_multiplied_in_loops_groups_and_attention(dtype, backend, device):
    def program(a, b, values):
        a, b = a.astype(tdsl.float32), b.astype(tdsl.float32)
        weights = tdsl.nn.softmax(a @ b[0] / 65536, -1)
        grouped = tdsl.nn.grouped_mm(a, b, offs=tdsl.asarray([7, 18]))
        return weights @ values, grouped, tdsl.scan(lambda total, w: (total / 2 + a @ w, None), grouped, b)[0]

    args = drawn(dtype, 20, 40), drawn(dtype, 2, 40, 24), drawn(torch.float32, 24, 16)
    assert verify(program, *(x.to(device) for x in args), backend=backend).unchecked == 0


@pytest.mark.parametrize("sizes", [(0, 3), (3, 0), (1, 1), (33, 65)])
def test_symbolic_sizes(sizes, backend, device):
    M, K = tdsl.dims("M K")
    a, b = drawn(torch.uint8, *sizes), drawn(torch.int8, 16, sizes[1])
    got = run(
        product(tdsl.int32), a, b, backend=backend, device=device, specs=(tdsl.uint8[M, K], tdsl.int8[16, K])
    )
    np.testing.assert_array_equal(got.cpu(), a.long() @ b.long().T)
