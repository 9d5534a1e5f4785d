"""The emulator's values: against arithmetic done by hand, the PTX manual's bounds, and a real GPU."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from comparing import sample

import tdsl
from tdsl.ir import sizes

pytest.importorskip("triton")
from emulator.by_hand import launch
from emulator.kernel import Kernel
from emulator.memory import Buffer

X = np.random.default_rng(0).uniform(2.1, 60, 128).astype(np.float32)


def applied(instruction, x=X):
    return launch(f"ld.global.b32 %r1, [%own]; {instruction}; st.global.b32 [%own], %r2;", x)


@pytest.mark.parametrize(
    ("instruction", "function", "ulps", "relative"),
    [
        ("ex2.approx.ftz.f32 %r2, %r1", np.exp2, 2.5, 0),
        ("rcp.approx.ftz.f32 %r2, %r1", np.reciprocal, 1, 0),
        ("div.full.f32 %r2, %r1, 0f40400000", lambda x: x / 3, 2, 0),
        ("lg2.approx.f32 %r2, %r1", np.log2, 0, 2**-22),
        ("sqrt.approx.f32 %r2, %r1", np.sqrt, 0, 2**-23),
        ("rsqrt.approx.f32 %r2, %r1", lambda x: x**-0.5, 0, 2**-22.9),
    ],
)
def test_an_approximation_errs_to_both_sides_as_far_as_the_manual_allows(
    instruction, function, ulps, relative
):
    exact = function(X.astype(np.float64))
    step = np.spacing(exact.astype(np.float32))
    error, allowed = applied(instruction) - exact, ulps * step + relative * exact
    assert (np.abs(error) <= allowed).all() and (np.abs(error) > allowed - step).all()
    assert 32 < (error > 0).sum() < 96


def test_a_multiply_and_add_rounds_once_in_each_mode():
    exact = [Fraction(float(x)) ** 2 + Fraction(2**-60) for x in X]
    down, up, near = (applied(f"fma.{how}.f32 %r2, %r1, %r1, 0f21800000") for how in ("rm", "rp", "rn"))
    assert all(Fraction(float(a)) < x < Fraction(float(b)) for a, x, b in zip(down, exact, up))
    assert (np.nextafter(down, np.inf) == up).all() and ((near == down) | (near == up)).all()
    tie = np.full(128, 1 + 2**-12, np.float32)  # its square is half way between two floats
    assert (applied("fma.rn.f32 %r2, %r1, %r1, 0f21800000", tie) == np.float32(1 + 2**-11 + 2**-23)).all()


def test_threads_that_loop_for_different_times_meet_again():
    body = """
        mov.b32 %r1, 0; mov.b32 %r2, 0;
        $again: add.s32 %r2, %r2, %r1; add.s32 %r1, %r1, 1; setp.le.u32 %p1, %r1, %thread; @%p1 bra $again;
        shfl.sync.bfly.b32 %r3, %r2, 1, 31, -1; st.global.b32 [%own], %r3;"""
    assert launch(body).tolist() == [sum(range((n ^ 1) + 1)) for n in range(128)]


def test_each_atomic_sees_those_before_it():
    body = "atom.global.add.u32 %r1, [%next], 2; st.global.b32 [%own], %r1;"
    assert sorted(launch(body)) == list(range(0, 256, 2))


def whole(*shape):
    """Tensor cores add these exactly, however they round."""
    return sample(*shape, dtype=torch.int8).half()


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        (lambda x, y: tdsl.sqrt(abs(x)) / y + x * y, [sample(999), sample(999, seed=1)]),
        (lambda x: tdsl.log(abs(x)) + tdsl.sin(x * 1e6), [sample(999)]),
        (lambda x: tdsl.cos(x * 1e12), [sample(999, dtype=torch.float64)]),
        (lambda x: (x * 1e3).astype(tdsl.int32) // 7 % 5 + x.astype(tdsl.bfloat16), [sample(999)]),
        (lambda x: tdsl.sum(x, axis=1), [sample(9, 3000)]),
        (lambda x: tdsl.cumsum(x, axis=1), [sample(9, 3000)]),
        (lambda x: x.T + 1, [sample(130, 200).half()]),
        (lambda x, w: x @ w, [sample(70, 96), sample(96, 50)]),
        (lambda x, w: x @ w, [whole(200, 320), whole(320, 96)]),
        (lambda x, w: x.T @ w.T, [whole(320, 200), whole(96, 320)]),
        (lambda x, w: x @ w, [whole(16, 320), whole(320, 96)]),
        (lambda key: tdsl.random.uniform(key, (999,)), [torch.tensor([3, 4])]),
    ],
)
def test_a_real_gpu_gives_the_same_bits(gpu, program, arguments):
    if gpu.emulator:
        pytest.skip("needs --gpu real")
    function, given = tdsl.jit(program), [x.cuda() for x in arguments]
    plan, expected = function.lower(*given), function(*given).cpu()
    (kernel,), (resources,), found = plan.kernels, plan.compile(), torch.zeros_like(expected)
    tensors = dict(zip(plan.storage.flow.inputs, arguments))
    used = [*(tensors[node] for node in kernel.step.space.kernel.inputs), found]
    buffers = {x.data_ptr(): Buffer(x.data_ptr(), x.nbytes) for x in used}
    addresses = [address.to_bytes(8, "little") for address in (*buffers, 0, 0)]  # Triton adds two for scratch
    grid = sizes.evaluate(kernel.launch.programs, {}), 1, 1
    Kernel(resources.asm).launch(grid, resources.shared_bytes, addresses, buffers)
    assert found.view(torch.uint8).equal(expected.view(torch.uint8))
