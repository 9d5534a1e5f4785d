"""Python integers near and beyond the limits of 32 and 64 bits never wrap in index arithmetic."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close, assert_like_numpy, run, sample

import tdsl
from tdsl import nn

N, M = tdsl.dims("N M")
HUGE = [2**31 - 1, 2**32 + 1, 2**55, sys.maxsize, 2**70]
SPECS = {"static": None, "symbolic": (tdsl.float32[N, M],)}


def slices(n):
    ends = [(n, None), (None, n), (-n, None), (None, -n), (-n, n)]
    return [slice(*pair, step) for pair in ends for step in (1, -1)] + [slice(1, None, n), slice(-2, 0, -n)]


@pytest.mark.parametrize("sizes", SPECS)
@pytest.mark.parametrize("n", HUGE)
def test_slices_and_diagonals_take_any_number(n, sizes):
    x = sample(5, 3)
    cases = {str(part): lambda xp, x, part=part: x[part] for part in slices(n)}
    assert_like_numpy(cases, x, backend="numpy", specs=SPECS[sizes])

    def others(x):
        rows = x.shape[0]
        return [tdsl.tril(x, n), tdsl.triu(x, -n), x + tdsl.eye(*x.shape, n), x + tdsl.triu(x, n)], [
            tdsl.arange(2, rows, n),
            tdsl.arange(rows - 3, 0, -n),
        ]

    whole, twos = run(others, x, backend="numpy", specs=SPECS[sizes])
    assert all(torch.equal(y, x) for y in whole) and [y.tolist() for y in twos] == [[2], [2]]


@pytest.mark.parametrize("n", [2**31 - 1, 2**40, sys.maxsize])
def test_kernels_take_huge_steps_and_bounds(n, backend, device):
    @tdsl.value_and_grad
    def both(x):
        y = x[1::n].sum(0) + 2 * x[::-n].sum(0) + x[-n:n] + tdsl.roll(x, -n, 0) + tdsl.roll(x, n, 1)
        return (y**2).sum() + tdsl.tril(x, n).sum()

    def truth(x):
        return ((x[1] + 2 * x[-1] + x + x.roll(-n % 5, 0) + x.roll(n % 3, 1)) ** 2).sum() + x.sum()

    def rows(x):
        return tdsl.concat([x[1::n], x[::-n], x[n:], x[:-n]]), x.at[::-n].set(0)

    x, options = sample(5, 3), {"backend": backend, "device": device, "specs": (tdsl.float32[N, 3],)}
    picked, cleared = run(rows, x, **options)
    assert picked.tolist() == x[[1, 4]].tolist() and cleared.tolist() == [*x[:4].tolist(), [0] * 3]
    for actual, expected in zip(run(both, x, **options), torch.func.grad_and_value(truth)(x.double())[::-1]):
        assert_close(actual, expected)


def test_offsets_in_tensors_do_not_wrap(backend, device):
    def function(x, far):
        return tdsl.tril(x, far[1]), tdsl.triu(x, far[0]), tdsl.roll(x, far[0], 0)

    x, far = sample(5, 3), torch.tensor([-(2**63), 2**63 - 1])
    results = run(function, x, far, backend=backend, device=device)
    assert [y.tolist() for y in results] == [x.tolist(), x.tolist(), x.roll(-(2**63) % 5, 0).tolist()]


def test_a_narrow_index_meets_a_size_that_it_cannot_hold():
    def function(x, i):
        return x[i], x[i % N], x[tdsl.minimum(i, N - 1)], x[tdsl.clip(i, 0, N - 1)], x[100 + (i // N)]

    x, i = torch.arange(300.0), torch.tensor([100, 127], dtype=torch.int8)
    results = run(function, x, i, backend="numpy", specs=(tdsl.float32[N], None))
    assert [y.tolist() for y in results] == [[100, 127]] * 4 + [[100, 100]]


@pytest.mark.parametrize("specs", [None, (tdsl.float32[1, 2, N], None)], ids=SPECS)
def test_windows_take_any_stride(specs, backend, device):
    def loss(module, stride, x, w):
        pooled = module.max_pool1d(x, 2, stride, 1) * module.avg_pool1d(x, 3, stride, ceil_mode=True)
        return (pooled * module.conv1d(x, w, stride=stride, dilation=stride)).sum()

    x, w = sample(1, 2, 7), sample(2, 2, 1)
    gradient = tdsl.grad(lambda x, w: loss(nn, 2**63, x, w))
    found = run(gradient, x, w, backend=backend, device=device, specs=specs)
    assert_close(found, torch.func.grad(lambda x: loss(F, 100, x, w))(x))


TOO_LARGE = {
    "pad": lambda x: tdsl.pad(x, (2**63, 0))[-2:],
    "wrap": lambda x: tdsl.pad(x, 2**70, "wrap")[-2:],
    "tile": lambda x: tdsl.tile(x, 2**55)[-2:],
    "repeat": lambda x: tdsl.repeat(x, 2**55)[-2:],
    "broadcast": lambda x: tdsl.broadcast_to(x, (2**55, *x.shape))[-1],
    "arange": lambda x: tdsl.arange(2**64)[-1],
    "arange's values": lambda x: tdsl.arange(0, 2**64, 2**62),
    "arange to a size": lambda x: tdsl.arange(sys.maxsize, sys.maxsize + x.shape[0]),
    "linspace": lambda x: tdsl.linspace(0, 1, 2**64)[-1],
    "index": lambda x: x[2**64],
    "padding": lambda x: nn.conv1d(x[None], x[None, None], padding=2**62)[:, -1],
    "transposed": lambda x: nn.conv_transpose1d(x[None], x[None, None], stride=2**62)[:, -1],
}


@pytest.mark.parametrize("specs", [None, (tdsl.float32[N],)], ids=SPECS)
@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_cannot_be_indexed_is_an_error(name, specs):
    with pytest.raises(tdsl.Error, match=r"2\*\*56 elements|does not fit in int64|out of range"):
        run(TOO_LARGE[name], sample(5), backend="cpu", specs=specs)


@pytest.mark.parametrize(
    "use", [lambda x, n: x[::n], lambda x, n: tdsl.roll(x, n), lambda x, n: tdsl.tril(x[None], n)[0]]
)
def test_a_size_is_checked_where_numbers_make_it_huge(use):
    function = tdsl.jit(lambda x: use(x, N * 2**61), specs=(tdsl.float32[N],), backend="numpy")
    assert function(torch.tensor([7.0, 8.0]))[0] == 7
    with pytest.raises(tdsl.ShapeError, match="does not fit in int64"):
        function(torch.ones(8))


def test_arange_counts_in_floats_beyond_int64():
    assert_close(run(lambda: tdsl.arange(0.0, 1e30, 3e29), backend="numpy"), np.arange(0, 1e30, 3e29))
