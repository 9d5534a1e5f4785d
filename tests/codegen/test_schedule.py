"""Every config is right for every shape: configs drawn from each family's space, at sizes off the tiles."""

import math
import random

import pytest
import torch
from comparing import assert_close, run, sample

import tdsl
from tdsl.codegen.configs import Space


def softmax(xp, x):
    e = xp.exp(x - (x.amax if xp is torch else x.max)(-1)[..., None])
    return e / e.sum(-1)[..., None]


def moments(xp, x):
    mean = x.mean(0)
    return mean, ((x - mean) ** 2).mean(0)


def rows_and_columns(xp, x, y):
    centred = x - x.mean(-1)[..., None]
    return centred * (centred * y).mean(-1)[..., None], (centred * y).sum(0), y.sum(0)


def attention(xp, q, k, v):
    visible = xp.arange(k.shape[1]) <= xp.arange(q.shape[1])[:, None] + 5
    return softmax(xp, xp.where(visible, q @ k.mT / 4, -math.inf)) @ v


def convolved(xp, x, w):
    return (tdsl.nn if xp is tdsl else torch.nn.functional).conv2d(x / 8, w, padding=1)


def scan(xp, step, h, xs):
    if xp is tdsl:
        return tdsl.scan(step, h, xs)
    ys = [(h := step(h, x)[0]) for x in xs]
    return h, torch.stack(ys)


def recurrent(xp, h, xs, w):
    return scan(xp, lambda h, x: (softmax(xp, h @ w + x),) * 2, h, xs)


def decaying(xp, h, xs):
    return scan(xp, lambda h, x: (h * 0.5 + xp.tanh(x),) * 2, h, xs)


PROGRAMS = {
    "map": (lambda xp, x, y: x.mT * y[:, None] + 1, [(3, 21, 37), (37,)]),
    "softmax": (softmax, [(5, 77)]),
    "whole": (lambda xp, x: x / (x * x).sum(), [(7, 45)]),
    "moments": (moments, [(70, 19)]),
    "rows and columns": (rows_and_columns, [(23, 41), (23, 41)]),
    "cumulate": (lambda xp, x: xp.cumsum(x, axis=1) * x, [(3, 45, 5)]),
    "contract": (lambda xp, a, b: xp.tanh((a / 8) @ b.mT), [(2, 19, 45), (2, 35, 45)]),
    "convolve": (convolved, [(2, 7, 5, 9), (11, 7, 2, 3)]),
    "attend": (attention, [(2, 21, 20), (2, 45, 20), (2, 45, 18)]),
    "loop": (recurrent, [(19, 21), (3, 19, 21), (21, 21)]),
    "elementwise loop": (decaying, [(3, 37), (4, 3, 37)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_drawn_configs_agree_with_torch(name, backend, device, monkeypatch):
    program, shapes = PROGRAMS[name]
    args = [sample(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    expected = tdsl.tree_leaves(program(torch, *(x.double() for x in args)))
    draws, guess = random.Random(name), Space.guess

    def drawn(space, sizes):
        limits = {"split": (1, 4), "warps": (4, 4), "stages": (1, 2)}
        small = {
            key: [
                v for v in values if v <= 1 or limits.get(key, (8, 32))[0] <= v <= limits.get(key, (8, 32))[1]
            ]
            for key, values in space.choices.items()
        }
        tiles = {key: values[len(values) > 2 and key != "split" :] for key, values in small.items() if values}
        return {**guess(space, sizes), **{key: draws.choice(values) for key, values in tiles.items()}}

    monkeypatch.setattr(Space, "guess", drawn)
    for _ in range(4 if backend == "cpu" else 2):
        found = run(lambda *x: program(tdsl, *x), *args, backend=backend, device=device)
        for actual, wanted in zip(tdsl.tree_leaves(found), expected, strict=True):
            assert_close(actual, wanted, roundings=3)


def test_a_one_pass_variance_survives_a_large_mean(backend, device):
    x = sample(20000, 3) + 1000
    variance = run(lambda x: moments(tdsl, x)[1], x, backend=backend, device=device)
    torch.testing.assert_close(variance.cpu().double(), x.double().var(0, correction=0), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: tdsl.var(x, axis=0),
        lambda x: tdsl.cumsum(x, axis=0),
        lambda x: rows_and_columns(tdsl, x.T, x.T),
        lambda x: x.T @ x,
        lambda x: attention(tdsl, x.T[None], x.T[None], x.T[None]),
        lambda x: attention(tdsl, x[None], x[None], x[None]),
    ],
)
@pytest.mark.parametrize("width", [1, 3, 20])
def test_untuned_gpu_tiles_fit_in_registers_where_a_symbolic_axis_is_short(program, width):
    function = tdsl.jit(program, specs=[tdsl.float32[tdsl.dims("H W")]])
    for kernel in function.lower(tdsl.float32[70_001, width], target="cuda:90").kernels:
        largest = max(math.prod(axis.tile for axis in value.axes) for value in kernel.launch.values)
        assert largest <= 64 * 32 * kernel.config["warps"]


def families(function, *specs):
    return [
        kernel.step.space.kernel.family
        for kernel in tdsl.jit(function).lower(*specs, target="cuda:90").kernels
    ]


def test_a_scan_is_one_kernel_until_its_weights_outgrow_the_cache():
    def specs(width):
        return tdsl.float32[16, width], tdsl.float32[50, 16, width], tdsl.float32[width, width]

    assert families(lambda *x: recurrent(tdsl, *x), *specs(64)) == ["loop"]
    assert families(lambda *x: recurrent(tdsl, *x), *specs(2048)) == ["map", "contract", "reduce"]


def test_a_step_that_mixes_rows_is_still_right(backend, device):
    def mixing(xp, h, xs):
        return scan(xp, lambda h, x: (xp.tanh(h.T + x - h.mean(0)),) * 2, h, xs)

    h, xs = sample(20, 20), sample(3, 20, 20)
    found = run(lambda *x: mixing(tdsl, *x), h, xs, backend=backend, device=device)
    assert_close(found[1], mixing(torch, h.double(), xs.double())[1])


def test_new_sizes_compile_nothing_more():
    B, D = tdsl.dims("B D")
    function = tdsl.jit(lambda x: softmax(tdsl, x), specs=[tdsl.float32[B, D]])
    function(sample(3, 5))
    before = function.cache_info()
    for shape in [(1, 1), (0, 9), (40, 16), (7, 300), (129, 1000)]:
        assert_close(function(sample(*shape)), sample(*shape).double().softmax(-1))
    assert function.cache_info() == before
