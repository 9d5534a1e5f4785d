"""A concat or stack of many parts is one kernel."""

import numpy as np
import pytest
import torch
from comparing import assert_close, assert_like_numpy, run, sample

import tdsl
from tdsl.codegen.bundles import _MOST_BUFFERS
from tdsl.testing import bisect, verify
from tdsl.testing.exported import run_exported

B, M, N = tdsl.dims("B M N")

CASES = {
    "unequal": lambda xp, x, y: xp.concat([x, y, x[:, :1], y[:, 1:3], x, y[:, :0], x[:, 2:]], axis=1),
    "computed": lambda xp, x, y: xp.concat([x * 3, y * 0.1, -x, y * -0.0, y[::-1], xp.ones_like(x)], axis=1),
    "last axis": lambda xp, x, y: xp.stack([y[:, n] + n for n in range(7)], axis=-1),
    "scalars": lambda xp, x, y: xp.stack([x[n % 3, n % 4] for n in range(6)]),
    "reshaped": lambda xp, x, y: xp.concat([z.T for z in (x, y, x[1:], y[:2, :5], x[:, :3])], axis=None),
    "stretched": lambda xp, x, y: xp.concat(
        [xp.broadcast_to(y[:, :width], (3, n)) for width, n in ((1, 4), (4, 4), (1, 1), (2, 2), (1, 3))],
        axis=1,
    ),
    "bools": lambda xp, x, y: xp.stack([x > n / 4 for n in range(5)], axis=1),
}


def test_parts_of_every_kind(backend, device):
    assert_like_numpy(CASES, sample(3, 4), sample(3, 7, seed=1), backend=backend, device=device)


def test_parts_of_equal_length_that_a_gpu_finds_by_a_jump_table(gpu):
    def joined(xp, x):
        return xp.concat([x, xp.exp(x), x * 2, x + 1, xp.sin(x), -x], axis=1)

    assert_like_numpy({"joined": joined}, sample(3, 4), backend="triton", device=gpu.device)


def test_each_is_one_launch():
    for name, case in CASES.items():
        plan = tdsl.jit(lambda x, y: case(tdsl, x, y)).lower(sample(3, 4), sample(3, 7))  # noqa: B023
        assert len(plan.kernels) == 1, name


def test_axes_that_only_a_reshape_makes():
    def joined(xp, *xs):
        return xp.concat(
            [x.reshape(x.shape[0] // b, b * x.shape[1]).T for x, b in zip(xs, (2, 3, 5, 2, 3))], axis=None
        )

    def turned(xp, *xs):
        return xp.concat([x.T.reshape(x.shape[1] * b, -1) for x, b in zip(xs, (2, 3, 5, 2, 3))], axis=0)

    xs = [sample(2 * b, c, seed=c) for b, c in ((2, 3), (3, 2), (5, 4), (2, 7), (3, 5))]
    assert_like_numpy({"joined": joined, "turned": turned}, *xs, backend="cpu")


def test_more_parts_add_no_bodies_and_launches_only_past_the_limit_on_arguments():
    f = tdsl.jit(lambda xs: tdsl.concat([x * (2 + n) for n, x in enumerate(xs)], axis=1))
    for count, target, launches in ((1000, "cuda:90", 1), (410, "hip:gfx942", 2)):
        plan = f.lower([tdsl.float32[B, 2 + n % 5] for n in range(count)], target=target)
        assert [kernel.source.count("tl.store(") for kernel in plan.kernels] == [1] * launches


@pytest.mark.long
def test_as_many_parts_as_one_launch_takes(backend, device):
    f = tdsl.jit(lambda xs: tdsl.concat(xs, axis=1), backend=backend)
    xs = [sample(2, 1 + n % 7, seed=n).to(device) for n in range(_MOST_BUFFERS - 1)]
    assert len(f.lower(xs).kernels) == 1 and torch.equal(f(xs), torch.cat(xs, 1))


def test_parts_with_lengths_of_their_own_take_code_in_proportion():
    f = tdsl.jit(lambda xs: tdsl.concat(xs, axis=1))
    plans = (f.lower([tdsl.float32[B, tdsl.dim(f"n{n}")] for n in range(count)]) for count in (16, 64))
    few, many = (len(kernel.source) for plan in plans for kernel in plan.kernels)
    assert many < 6 * few


@pytest.mark.long
def test_a_sum_of_hundreds_of_lengths_compiles(gpu):
    specs = [tdsl.float32[2, tdsl.dim(f"n{n}")] for n in range(400)]
    f = tdsl.jit(lambda xs: -tdsl.concat(xs, axis=1), specs=(specs,), backend="triton")
    xs = [sample(2, n % 4, seed=n).to(gpu.device) for n in range(400)]
    assert torch.equal(f(xs), -torch.cat(xs, 1))


def test_launches_share_the_result(monkeypatch, backend, device):
    monkeypatch.setattr("tdsl.codegen.bundles._MOST_BUFFERS", 5)
    f = tdsl.jit(lambda xs: tdsl.concat(xs, axis=1), backend=backend)
    xs = [sample(2, 1 + n, dtype=torch.float16, seed=n).to(device) for n in range(9)]
    assert len(f.lower(xs).kernels) == 3 and torch.equal(f(xs), torch.cat(xs, 1))


def symbolic(x: tdsl.float32[B, M], y: tdsl.float32[B, N], scale: float):
    return tdsl.concat([x, y, x * scale, y[:, ::2], x, y], axis=1)


def test_symbolic_lengths_gradients_and_export(backend, device):
    f = tdsl.jit(symbolic, backend=backend)
    for rows, m, n in ((3, 5, 0), (1, 16, 32), (2, 0, 1100 if backend == "cpu" else 9)):
        x, y = (sample(rows, size, seed=size).to(device).requires_grad_() for size in (m, n))
        found, expected = f(x, y, 0.5), torch.cat([x, y, x * 0.5, y[:, ::2], x, y], 1)
        assert torch.equal(found, expected)
    assert len((plan := f.lower(x, y, 0.5)).kernels) == 1
    if backend == "cpu":
        g = sample(*found.shape)
        assert_close(torch.autograd.grad(found, y, g)[0], torch.autograd.grad(expected, y, g)[0])
    else:
        assert torch.equal(
            run_exported(plan, [x.detach(), y.detach(), 0.5], backend == "interpret"), expected
        )


@pytest.mark.parametrize("disable", [(), ("fuse",)])
def test_in_a_scan(disable, backend, device):
    def step(xp, h, x):
        h = xp.tanh(xp.concat([x, h[:, :2], -x, h[:, 4:6] * 2, x * 3], axis=1))
        return h, h

    f = tdsl.jit(
        lambda h, xs: tdsl.scan(lambda h, x: step(tdsl, h, x), h, xs)[0], backend=backend, disable=disable
    )
    h, xs = sample(2, 7), sample(3, 2, 1, seed=1)
    expected = h.double().numpy()
    for x in xs.double().numpy():
        expected = step(np, expected, x)[0]
    assert_close(f(h.to(device), xs.to(device)), expected)
    assert disable or len(f.lower(h, xs).kernels) == 1


def test_lengths_that_come_from_data():
    def f(x, n):
        joined = tdsl.concat([x[:n], x, x[n:], x[:2], -x[:n]])
        return tdsl.zeros(20).at[: joined.shape[0]].set(joined)

    x = sample(4)
    expected = torch.cat([x[:3], x, x[3:], x[:2], -x[:3], torch.zeros(7)])
    assert torch.equal(run(f, x, torch.tensor(3), backend="cpu"), expected)


def test_a_concat_of_the_steps_inputs_leaves_its_scan():
    def f(xs, w):
        def step(h, x):
            return h * 0.5 + tdsl.concat([x, w, -x, x[:1], w * 2]), h

        return tdsl.scan(step, tdsl.zeros(11), xs)[0]

    xs, w = sample(4, 3), sample(2, seed=1)
    expected = sum(0.5 ** (3 - n) * torch.cat([x, w, -x, x[:1], w * 2]).double() for n, x in enumerate(xs))
    assert_close(run(f, xs, w, backend="cpu"), expected)


def test_verify_bisect_and_audit_see_through_it():
    def f(x, y):
        return tdsl.concat([x, y, x, y, x * 3], axis=1).sum(1), tdsl.stack([x] * 5) - tdsl.stack([x] * 5).mT

    x, y = sample(4, 4, dtype=torch.float16), sample(4, 7, dtype=torch.float16, seed=1).T.contiguous().T
    assert verify(f, x, y, backend="cpu").unchecked == 0
    assert bisect(tdsl.jit(f, backend="cpu"), x, y) is None
    (finding,) = tdsl.fp16.audit(f, x + 500, y)
    assert finding.kind == "cancellation" and "16 bits" in finding.detail


def test_channels_last_features_on_a_gpu(gpu):
    f = tdsl.jit(lambda xs: tdsl.concat([tdsl.maximum(x, 0) for x in xs], axis=1), backend="triton")
    xs = [sample(2, n, 3, 5, dtype=torch.float16, seed=n).to(gpu.device) for n in (8, 3, 16, 1, 4, 8)]
    xs[::2] = [x.to(memory_format=torch.channels_last) for x in xs[::2]]
    assert len(f.lower(xs).kernels) == 1 and torch.equal(f(xs), torch.cat(xs, 1).relu())


def test_a_gpu_moves_whole_vectors():
    pytest.importorskip("triton")
    xs = [tdsl.float16[B, 8 * n, 7, 7] for n in (4, 1, 2, 2, 3, 1)]
    (compiled,) = tdsl.jit(lambda xs: tdsl.concat(xs, axis=1)).lower(xs, target="cuda:90").compile()
    moves = [
        line for line in compiled.asm.splitlines() if ".global" in line and ("ld." in line or "st." in line)
    ]
    assert moves and all(".v4.b32" in line for line in moves)
