import math

import numpy as np
import pytest
import torch
from comparing import FLOATS, INTS, assert_close, assert_like_numpy, name_of, run, sample

import tdsl
from tdsl import CheckError, DTypeError, ShapeError, float32, int64
from tdsl.testing import bisect, verify
from tdsl.testing.exported import run_exported

A, B, K = tdsl.dims("A B K")
EVERY = [*FLOATS, *INTS, torch.bool]


def awkward(length, dtype):
    """Rows with many ties, with a dtype's extremes, and with nothing but the first or the last value."""
    x = sample(5, length, dtype=torch.int8).to(dtype)
    if dtype.is_floating_point:
        x[0], x[2], x[3], x[4] = sample(length), x[2] * 0, -math.inf, math.nan
        x[1, ::7], x[1, 1::11], x[1, 2::13], x[1, 3::17] = math.nan, math.inf, -math.nan, -math.inf
    elif dtype is not torch.bool:
        least, greatest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        x[0] = torch.randint(least, greatest, (length,), generator=torch.Generator().manual_seed(0))
        x[1, ::7], x[1, 1::11], x[3], x[4] = least, greatest, least, greatest
    return x


def assert_taken(found, x, indices):
    """Zeros keep their signs."""
    values, wanted = found[0].cpu(), x.gather(-1, indices)
    torch.testing.assert_close((values, found[1].cpu()), (wanted, indices), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values[values == 0].signbit(), wanted[wanted == 0].signbit())


def order(x, descending=False):
    if descending and x.is_floating_point():
        return order(-x)
    return x.sort(stable=True, descending=descending).indices


def top(x, k):
    return x.sort(stable=True, descending=True).indices[..., :k]


def sorts(x):
    return [(tdsl.sort(x, descending=way), tdsl.argsort(x, descending=way)) for way in (False, True)]


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize("dtype", EVERY, ids=name_of)
def test_sorts_are_stable_with_nan_last(dtype, backend):
    x = awkward(70, dtype)
    for found, descending in zip(run(sorts, x, backend=backend), (False, True)):
        assert_taken(found, x, order(x, descending))


def test_sorts_take_any_size(backend, device):
    function = tdsl.jit(sorts, backend=backend, specs=(tdsl.float16[A, B],))
    for rows, length in (5, 50), (5, 1), (5, 0), (0, 4):
        x = awkward(length, torch.float16)[:rows]
        for found, descending in zip(function(x.to(device)), (False, True)):
            assert_taken(found, x, order(x, descending))


def test_the_axis_may_be_passed_by_position():
    x = sample(3, 4)
    assert_taken(run(lambda x: (tdsl.sort(x, 0).T, tdsl.argsort(x, 0).T), x, backend="cpu"), x.T, order(x.T))


def test_sorts_take_any_axis(backend, device):
    cases = {
        f"{name} {axis}": lambda xp, x, name=name, axis=axis: getattr(xp, name)(x, axis=axis, stable=True)
        for name in ("sort", "argsort")
        for axis in (0, -2)
    }
    assert_like_numpy(cases, sample(3, 12, 2, dtype=torch.int16), backend=backend, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.uint8], ids=name_of)
def test_top_k_sifts_long_rows(dtype):
    x, counts = awkward(1301, dtype), (2, 9, 700, 1301)
    results = run(lambda x: [tdsl.top_k(x, k) for k in counts], x, backend="cpu")
    for k, found in zip(counts, results):
        assert_taken(found, x, top(x, k))


@pytest.mark.parametrize("k", [2, 9])
def test_a_plan_for_long_rows_is_right_for_short_ones(k, backend, device):
    @tdsl.jit
    def best(x: float32[A, B]):
        return tdsl.top_k(x, k)

    plan = best.lower(float32[5, 5000], target="cuda:90")
    assert len(plan.storage.calls) == (0 if k == 2 else 2)
    for length in k, 33, 1300:
        x = awkward(length, torch.float32)
        assert_taken(run_exported(plan, (x,), backend != "triton"), x, top(x, k))


def test_k_may_be_symbolic():
    function = tdsl.jit(lambda x, k: tdsl.top_k(x, k.size), specs=(float32[A, B], float32[K]))
    for length, k in (3000, 0), (3000, 1), (3000, 11), (3000, 3000), (0, 0), (7, 5):
        x = awkward(length, torch.float32)
        assert_taken(function(x, torch.zeros(k)), x, top(x, k))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=name_of)
def test_torch_sorts_where_it_has_many_threads(dtype, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    x = awkward(40, dtype).repeat(2, 1)
    assert_taken(tdsl.top_k(x, 12), x, top(x, 12))
    assert_taken(tdsl.top_k(x, 40), x, top(x, 40))


def test_the_pass_is_optional():
    x = awkward(40, torch.float16)
    assert_taken(run(lambda x: tdsl.top_k(x, 3), x, backend="cpu", disable=["lower_sorts"]), x, top(x, 3))


def test_nothing_is_checked_so_no_call_waits():
    def function(x):
        return tdsl.sort(x), tdsl.top_k(x, 50), tdsl.median(x, -1), tdsl.isin(x, x[0])

    plan = tdsl.jit(function, specs=(float32[4, B],)).lower(float32[4, 50_000], target="cuda:90")
    assert not plan.storage.flags


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=name_of)
def test_a_runtime_size_is_sorted_without_its_surplus(dtype, backend, device):
    def function(x, n):
        found = *sorts(x[:, :n]), tdsl.top_k(x[:, :n], (x[:, :n].shape[1] + 1) // 2)
        return tdsl.tree_map(lambda y: tdsl.zeros(x.shape, dtype=y.dtype).at[:, : y.shape[1]].set(y), found)

    x, function = awkward(20, dtype), tdsl.jit(function, backend=backend)
    for n in 0, 1, 13, 20:
        wanted = order(x[:, :n]), order(x[:, :n], True), top(x[:, :n], (n + 1) // 2)
        for found, indices in zip(function(x.to(device), torch.tensor(n, device=device)), wanted):
            assert_taken([y[:, : indices.shape[1]] for y in found], x, indices)


def test_gradients_go_where_the_values_came_from(backend, device):
    def loss(x, w):
        return (tdsl.sort(x, descending=True) * w).sum() + (tdsl.top_k(x, 10)[0] ** 2).sum()

    x, w = sample(3, 20).requires_grad_(), sample(20, seed=1)
    total = (x.sort(descending=True).values * w).sum() + (x.topk(10).values ** 2).sum()
    found = run(
        tdsl.grad(lambda x, w: loss(x, w) + tdsl.median(x)), x.detach(), w, backend=backend, device=device
    )
    assert_close(found, torch.autograd.grad(total + x.quantile(0.5), x)[0])


def test_all_of_them_are_mapped_and_have_tangents(backend, device):
    def function(x, i):
        places = tdsl.argsort(x, axis=0), tdsl.isin(i[:, None] * 2, tdsl.tile(i, 9))
        updated = [
            x[0].at[i].max(x[1, :4]),
            x[0].at[i].multiply(x[1, :4]),
            tdsl.bincount(i, x[1, :4], length=5),
        ]
        return [tdsl.top_k(x, 10)[0], tdsl.sort(x, descending=True), tdsl.median(x, 0), *updated], places

    def everything(x, i, t):
        return function(x, i), tdsl.jvp(lambda x: function(x, i)[0], (x,), (t,))[1]

    x, i, t = sample(3, 2, 12), sample(3, 4, dtype=torch.uint8).long() % 3, sample(3, 2, 12, seed=1)
    found = run(tdsl.vmap(everything), x, i, t, backend=backend, device=device)
    one = tdsl.jit(function, backend="numpy")
    for n in range(3):
        here, nearby = (one(x[n].double() + step * t[n].double(), i[n]) for step in (0, 1e-7))
        wanted = here, [(b - a) / 1e-7 for a, b in zip(here[0], nearby[0])]
        for actual, expected in zip(*map(tdsl.tree_leaves, (found, wanted)), strict=True):
            assert_close(actual[n], expected)


def test_a_router_is_verified_with_its_gradient(backend, device):
    def loss(w, x):
        gates, experts = tdsl.top_k(tdsl.tanh(x) @ w, 9)
        return (tdsl.sort(gates, axis=0) ** 2).sum(), experts

    function = tdsl.jit(tdsl.value_and_grad(loss, has_aux=True), backend=backend)
    args = sample(16, 20).to(device), sample(30, 16, seed=1).to(device)
    assert verify(function, *args).unchecked == 0
    assert bisect(function, *args) is None


def test_sorts_run_in_scans(backend, device):
    def step(best, row):
        return tdsl.top_k(tdsl.concat([best, row]), 10)[0], tdsl.sort(row)

    x = sample(4, 12)
    best, rows = run(lambda x: tdsl.scan(step, tdsl.full(10, -9.0), x), x, backend=backend, device=device)
    assert torch.equal(best.cpu(), x.flatten().topk(10).values)
    assert torch.equal(rows.cpu(), x.sort().values)


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_median_is_numpys(backend, device):
    cases = {
        "all": lambda xp, x: xp.median(x[1:]),
        "last": lambda xp, x: xp.median(x, -1),
        "two": lambda xp, x: xp.median(x, (2, 0), keepdims=True),
        "none": lambda xp, x: xp.median(x, ()),
        "integers": lambda xp, x: xp.median(xp.astype(x[1:] * 9, xp.int8), 1),
    }
    x = sample(3, 4, 11)
    x[0, 1, 2], x[0, 2, :7] = math.nan, math.inf
    assert_like_numpy(cases, x, backend=backend, device=device)


def test_median_takes_any_size():
    function = tdsl.jit(lambda x: tdsl.median(x, 1), specs=(float32[2, B],))
    assert function(torch.zeros(2, 0)).isnan().all()
    for length in 1, 2, 3, 30:
        assert_close(function(x := sample(2, length)), x.quantile(0.5, 1))
    assert function(torch.full((2, 3), 3e38)).isfinite().all()


@pytest.mark.parametrize("count", [0, 5, 60])
def test_isin_is_numpys(count, backend, device):
    cases = {
        "floats": lambda xp, x, y: xp.isin(x, y),
        "mixed": lambda xp, x, y: xp.isin(xp.arange(-20, 20), y, invert=True),
        "in a number": lambda xp, x, y: xp.isin(x, 3),
        "of a number": lambda xp, x, y: xp.isin(-4.0, y),
    }
    x, y = awkward(30, torch.float32), -sample(count, 1, dtype=torch.int8).abs().float()
    y[1::9], y[2::9] = math.nan, -math.inf
    assert_like_numpy(cases, x, y, backend=backend, device=device)


def test_nothing_is_in_an_empty_set():
    function = tdsl.jit(lambda x, y: tdsl.isin(x, y), specs=(int64[A], int64[B]))
    assert function(torch.arange(-1, 2), torch.arange(0)).tolist() == [False] * 3
    assert function(torch.arange(-1, 2), torch.tensor([-1])).tolist() == [True, False, False]


def test_bincount_counts_and_weighs(backend, device):
    def function(x, w, like):
        return [tdsl.bincount(x, weights, length=like.size) for weights in (None, w, w > 0)]

    function = tdsl.jit(function, backend=backend, specs=(tdsl.uint8[A], tdsl.float16[A], float32[B]))
    for count, length in (50, 300), (0, 3), (0, 0):
        x, w = sample(count, dtype=torch.uint8), sample(count, dtype=torch.float16)
        found = function(x.to(device), w.to(device), torch.zeros(length, device=device))
        assert [y.dtype for y in found] == [torch.int64, torch.float16, torch.int64]
        for y, weights in zip(found, (None, w.double().numpy(), w.numpy() > 0)):
            assert_close(y, np.bincount(x.numpy(), weights, length))


@pytest.mark.parametrize("index", [-1, 4])
def test_bincount_refuses_an_index_out_of_range(index, backend, device):
    with pytest.raises(CheckError, match="out of range for bincount's length 4"):
        run(lambda x: tdsl.bincount(x, length=4), torch.tensor([0, index]), backend=backend, device=device)


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda x, i: tdsl.sort(x, axis=2), ShapeError, "axis 2 is out of range"),
        (lambda x, i: tdsl.argsort(x[0, 0]), ShapeError, "out of range for 0 axes"),
        (lambda x, i: tdsl.sort(x.astype(tdsl.float8_e5m2)), DTypeError, "a storage format"),
        (lambda x, i: tdsl.top_k(x.astype(tdsl.float8_e5m2), 1), DTypeError, "a storage format"),
        (lambda x, i: tdsl.median(x.astype(tdsl.float8_e5m2)), DTypeError, "a storage format"),
        (lambda x, i: tdsl.isin(*[x.astype(tdsl.float8_e5m2)] * 2), DTypeError, "a storage format"),
        (lambda x, i: x.astype(tdsl.float8_e5m2).at[i].max(1), DTypeError, "a storage format"),
        (lambda x, i: i.at[i].multiply(0.5), DTypeError, r"at\[\].multiply cannot put 0.5"),
        (lambda x, i: tdsl.median(x, (0, 0)), ShapeError, "one axis twice"),
        (lambda x, i: tdsl.bincount(x[0], length=3), DTypeError, "takes int or bool"),
        (lambda x, i: tdsl.bincount(i[None], length=3), ShapeError, "1-d"),
        (lambda x, i: tdsl.bincount(i, x[0], length=3), ShapeError, "a weight for each"),
        (lambda x, i: tdsl.bincount(i, length=-1), ShapeError, "cannot be negative"),
        (lambda x, i: tdsl.bincount(i, length=i[0]), ShapeError, "must be an integer"),
    ],
)
def test_wrong_arguments_are_located(function, error, text):
    with pytest.raises(error, match=text) as caught:
        tdsl.jit(function).trace(sample(2, 3), torch.arange(4))
    assert "test_sorting.py" in str(caught.value)


@pytest.mark.parametrize("step", [1, 1 << 20], ids=["in their last bits", "in their first"])
def test_wide_keys_that_differ(step):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(40, (3, 400), generator=generator) * step + torch.tensor([[2**62], [-(2**62)], [0]])
    results = run(lambda x: [tdsl.top_k(x, k) for k in (60, 400)], x, backend="cpu")
    for k, found in zip((60, 400), results):
        assert_taken(found, x, top(x, k))
