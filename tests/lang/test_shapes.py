"""Creation, manipulation, reductions and contractions, against NumPy."""

import math

import numpy as np
import pytest
import torch
from comparing import FLOATS, INTS, assert_close, assert_like_numpy, name_of, run, sample

import tdsl

A, B, C = tdsl.dims("A B C")
EVERY = [torch.bool, *INTS, *FLOATS]

MANIPULATION = {
    "reshape": lambda xp, x: (x.reshape(-1), xp.reshape(x, (x.shape[1], -1)), x.reshape(1, -1, x.shape[2])),
    "transpose": lambda xp, x: (
        x.T,
        x.mT,
        x.transpose(1, 0, 2),
        x.transpose(),
        xp.permute_dims(x, (2, 0, 1)),
    ),
    "move": lambda xp, x: (xp.swapaxes(x, 0, -1), xp.moveaxis(x, 0, -1), xp.moveaxis(x, (0, 1), (2, 0))),
    "expand": lambda xp, x: (xp.expand_dims(x, axis=-1), xp.squeeze(x[None], axis=0)),
    "broadcast": lambda xp, x: (xp.broadcast_to(x[0], x.shape), *xp.broadcast_arrays(x[0, 0], x[:, :1, :1])),
    "flip": lambda xp, x: (xp.flip(x), xp.flip(x, axis=1)),
    "concat": lambda xp, x: (xp.concat([x, x[:, 1:]], axis=1), xp.concatenate([x[0], x[1]], axis=None)),
    "concat many": lambda xp, x: xp.concat([x[..., i:] for i in range(6)], axis=-1),
    "stack": lambda xp, x: (xp.stack([x, xp.flip(x)], axis=2), xp.stack([x[0], x[1]] * 3)),
    "split": lambda xp, x: (xp.split(x, 2, axis=1), xp.split(x, [1, 3], axis=-1)),
    "roll": lambda xp, x: (xp.roll(x, 7), xp.roll(x, (1, -2), axis=(0, 2))),
    "repeat": lambda xp, x: (xp.repeat(x, 2, axis=1), xp.repeat(x[0, 0], 3), xp.repeat(x, [2, 0, 1], axis=0)),
    "tile": lambda xp, x: (xp.tile(x, (2, 1)), xp.tile(x[0], (2, 1, 3))),
    "triangles": lambda xp, x: (xp.tril(x), xp.triu(x, k=1), xp.tril(x, k=-2)),
    "pad": lambda xp, x: (xp.pad(x, 1), xp.pad(x, ((0, 0), (1, 2), (3, 0)), constant_values=(True, False))),
    "pad modes": lambda xp, x: [
        xp.pad(x[0], (2, 7), mode) for mode in ("edge", "reflect", "symmetric", "wrap")
    ],
}

REDUCTIONS = {
    **{
        f"{name} {axis}": lambda xp, x, name=name, axis=axis: getattr(xp, name)(
            x, axis=axis, keepdims=axis == 1
        )
        for name in (
            "sum",
            "prod",
            "max",
            "min",
            "mean",
            "var",
            "std",
            "any",
            "all",
            "count_nonzero",
            "argmax",
            "argmin",
        )
        for axis in (None, 1, -1, (0, 2))
        if not (name.startswith("arg") and axis == (0, 2))
        and (name, axis) not in (("prod", None), ("prod", (0, 2)))
    },
    "methods": lambda xp, x: (x.sum(), x.max(0), x.mean(axis=1), x.argmin(2), x.var(1, ddof=1), x.any(0)),
    "correction": lambda xp, x: xp.std(x, axis=0, correction=1),
    "running": lambda xp, x: (xp.cumsum(x), xp.cumsum(x, 1), xp.cumulative_prod(x, axis=2)),
    "initial": lambda xp, x: (
        xp.cumulative_sum(x, axis=0, include_initial=True),
        xp.cumulative_prod(x[0, 0], include_initial=True),
    ),
    "diff": lambda xp, x: (xp.diff(x), xp.diff(x, axis=1, n=2), xp.diff(x, axis=0, prepend=x[:1], append=x)),
}

CONTRACTIONS = {
    "matrices": lambda xp, a, b: (a[0] @ b[0], a @ b, a @ b[0], a[0] @ b, a[:, None] @ b[None]),
    "vectors": lambda xp, a, b: (a[0, 0] @ b, a @ b[0, :, 0], a[0, 0] @ b[0, :, 0]),
    "tensordot": lambda xp, a, b: (xp.tensordot(a, b[0], axes=1), xp.tensordot(a, b, axes=([0, 2], [0, 1]))),
    "outer": lambda xp, a, b: xp.tensordot(a[0], b[0, 0], axes=0),
    "vecdot": lambda xp, a, b: (xp.vecdot(a, a[0]), xp.vecdot(b, b, axis=-2)),
    **{
        text: lambda xp, a, b, text=text: xp.einsum(text, a, b)
        for text in ("bik,bkj->jbi", "...ik,...kj", "bik,ckj->bc", "bik,bkj", "b i k, b k j -> bikj")
    },
    "one operand": lambda xp, a, b: [
        xp.einsum(text, a[:, :3, :3]) for text in ("ijj->ij", "iij", "iii", "kji", "ijk->")
    ],
}


def symbolic(dtype):
    return (getattr(tdsl, name_of(dtype))[A, B, C],)


@pytest.mark.parametrize("dtype", EVERY, ids=name_of)
@pytest.mark.parametrize("cases", [MANIPULATION, REDUCTIONS], ids=["manipulation", "reductions"])
def test_the_meaning_is_numpys_in_every_dtype(cases, dtype):
    assert_like_numpy(cases, sample(3, 4, 5, dtype=dtype), backend="numpy", specs=symbolic(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32], ids=name_of)
def test_manipulation_kernels_agree_with_numpy(dtype, backend, device):
    specs = symbolic(dtype) if dtype.is_floating_point else None
    results = assert_like_numpy(
        MANIPULATION, sample(3, 4, 5, dtype=dtype), backend=backend, device=device, specs=specs
    )
    assert {x.dtype for x in tdsl.tree_leaves(results)} == {dtype}


@pytest.mark.parametrize("dtype", EVERY, ids=name_of)
def test_reduction_kernels_agree_with_numpy(dtype, backend, device):
    some = {name: case for name, case in REDUCTIONS.items() if name.endswith(" -1")}
    some["running"] = lambda xp, x: (xp.cumsum(x, 2), xp.cumulative_prod(x, axis=2))
    cases = REDUCTIONS if dtype is torch.float32 else some
    assert_like_numpy(cases, sample(3, 4, 5, dtype=dtype), backend=backend, device=device)


@pytest.mark.parametrize("dtype", [*INTS, *FLOATS], ids=name_of)
def test_contractions_agree_with_numpy(dtype, backend, device):
    a, b = sample(3, 4, 5, dtype=dtype), sample(3, 5, 6, dtype=dtype, seed=1)
    assert_like_numpy(CONTRACTIONS, a, b, backend="numpy")
    cases = CONTRACTIONS if dtype is torch.float32 else {"batched": lambda xp, a, b: a @ b}
    results = assert_like_numpy(cases, a, b, backend=backend, device=device)
    assert {x.dtype for x in tdsl.tree_leaves(results)} == {dtype}


def test_einsum_of_three_multiplies_neighbours_before_strangers():
    function = tdsl.jit(lambda a, b, c: tdsl.einsum("ij,kl,jk->il", a, b, c), backend="numpy")
    args = [sample(4, 4, dtype=torch.float64, seed=seed) for seed in range(3)]
    assert_close(function(*args), torch.einsum("ij,kl,jk->il", *args))
    assert max(node.ndim for node in function.trace(*args).nodes) == 2


def test_creation_agrees_with_numpy(backend, device):
    cases = {
        "filled": lambda xp, x: (
            xp.zeros((2, len_of(x))),
            xp.ones(3),
            xp.full((2,), 7),
            xp.full_like(x, 2.5),
        ),
        "like": lambda xp, x: (xp.zeros_like(x), xp.ones_like(x, dtype=xp.int8), xp.empty_like(x) * 0 == 5),
        "arange": lambda xp, x: (
            xp.arange(len_of(x)),
            xp.arange(2, len_of(x), 2),
            xp.arange(len_of(x), 0, -2),
        ),
        "arange floats": lambda xp, x: (xp.arange(0.5, 2, 0.25), xp.arange(0.0, len_of(x)), xp.arange(3, 1)),
        "linspace": lambda xp, x: (
            xp.linspace(-1, 2, len_of(x)),
            xp.linspace(0, 1, 4, endpoint=False),
            xp.linspace(3, 4, 1),
        ),
        "eye": lambda xp, x: (xp.eye(len_of(x)), xp.eye(2, 4, k=1, dtype=xp.int32)),
        "asarray": lambda xp, x: (
            xp.asarray([[1, 2], [3, 4]]),
            xp.asarray([x[0], 2.0]),
            xp.asarray(len_of(x)),
        ),
        "meshgrid": lambda xp, x: (*xp.meshgrid(x, x[:2], x[1:]), *xp.meshgrid(x, x[:2], indexing="ij")),
    }
    results = assert_like_numpy(cases, sample(5), backend=backend, device=device, specs=(tdsl.float32[A],))
    assert [x.dtype for x in results["filled"]] == [torch.float32, torch.float32, torch.int64, torch.float32]


def len_of(x):
    return x.shape[0]


def test_unstack_and_iteration_give_the_rows():
    cases = {"unstack": lambda xp, x: xp.unstack(x, axis=1), "iterate": lambda xp, x: list(x)}
    assert_like_numpy(cases, sample(2, 3), backend="numpy")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_empty_and_zero_dimensional_tensors_just_work(backend, device):
    cases = {
        "empty": lambda xp, e, s: (
            e + s,
            e.sum(0),
            e.sum(1),
            e.mean(0),
            e.all(),
            e.max(1),
            e.T @ e,
            xp.cumsum(e, 0),
        ),
        "moved": lambda xp, e, s: (
            xp.concat([e, e]),
            xp.flip(e),
            xp.roll(e, 1, 0),
            e.reshape(-1),
            e[1:],
            xp.pad(e, 1),
        ),
        "scalar": lambda xp, e, s: (s.sum(), s.argmax(), s[None], s[...], xp.stack([s, s]), xp.cumsum(s)),
    }
    specs = (tdsl.float32[A, 3], tdsl.float32)
    assert_like_numpy(cases, sample(0, 3), sample(), backend=backend, device=device, specs=specs)


def test_eight_axes_just_work(backend, device):
    cases = {"rank 8": lambda xp, x: (x + x.T).sum(axis=(1, 4))}
    assert_like_numpy(cases, sample(2, 3, 1, 2, 2, 1, 3, 2), backend=backend, device=device)


def test_logsumexp_agrees_with_torch_on_infinities(backend, device):
    x = torch.tensor([[1000.0, 1000], [-math.inf, -math.inf], [math.inf, 0], [math.nan, 0], [-math.inf, 2]])
    assert_close(
        run(lambda x: tdsl.logsumexp(x, axis=1), x, backend=backend, device=device), x.double().logsumexp(1)
    )


def test_searchsorted_agrees_with_numpy(backend, device):
    table = torch.tensor([-math.inf, -1, 0, 0, 2, 2, 5, math.nan])
    values = torch.tensor([[-math.inf, -2, 0, 1], [2, 6, math.inf, math.nan]])
    cases = {side: lambda xp, t, v, side=side: xp.searchsorted(t, v, side=side) for side in ("left", "right")}
    assert_like_numpy(cases, table, values, backend=backend, device=device)
    assert_like_numpy(cases, table, values, backend="numpy", specs=(tdsl.float32[A], None))


def stable_top(x, k):
    values, indices = torch.sort(x, dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]


def tied(dtype):
    x = sample(3, 40, dtype=torch.int8).to(dtype)
    if dtype.is_floating_point:
        x[0, 3:], x[1, 5], x[1, 9], x[2] = -math.inf, math.nan, math.inf, x[2] * 0
    return x


@pytest.mark.parametrize("dtype", EVERY, ids=name_of)
@pytest.mark.parametrize("k", [0, 1, 5, 20, 40])
def test_top_k_is_the_start_of_a_stable_sort(k, dtype):
    x = tied(dtype)
    values, indices = run(lambda x: tdsl.top_k(x.T, k, axis=0), x, backend="numpy")
    torch.testing.assert_close((values.T, indices.T), stable_top(x, k), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [3, 12])
def test_top_k_kernels_break_ties_towards_the_lower_index(k, backend, device):
    x = tied(torch.float16)
    found = run(lambda x: tdsl.top_k(x, k), x, backend=backend, device=device, specs=(tdsl.float16[A, B],))
    torch.testing.assert_close([y.cpu() for y in found], stable_top(x, k), rtol=0, atol=0, equal_nan=True)


def test_every_name_of_the_standard_is_there_or_says_that_it_is_not():
    for name in (
        "nonzero",
        "unique_all",
        "unique_counts",
        "unique_inverse",
        "unique_values",
        "imag",
    ):
        assert hasattr(np, name)
        with pytest.raises(tdsl.TraceError, match="not supported yet"):
            getattr(tdsl, name)(torch.ones(2))
    with pytest.raises(tdsl.DTypeError, match="complex numbers are not supported yet"):
        tdsl.abs(torch.ones(2, dtype=torch.complex64))
