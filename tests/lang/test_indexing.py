import itertools
import math

import numpy as np
import pytest
import torch
from comparing import FLOATS, INTS, assert_close, assert_like_numpy, exact, name_of, run, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tdsl

A, B, C, T = tdsl.dims("A B C T")
ROWS, COLUMNS = np.array([[2, 0], [-1, 1]]), np.array([3, -4])
INDICES = [
    np.s_[1], np.s_[-1, ::-2], np.s_[..., None, 1:-1], np.s_[:, 2:100, -100:2], np.s_[ROWS],
    np.s_[:, :, [4, 0]],
    np.s_[ROWS, COLUMNS], np.s_[ROWS, 1::2, COLUMNS], np.s_[None, 1, :, COLUMNS], np.s_[:, 0, COLUMNS, None],
    np.s_[:, COLUMNS, ..., 0], np.s_[...], np.s_[3:], np.s_[0, 1, 2], np.s_[[],],
]  # fmt: skip


def updated(xp, x, index, mode):
    """Updates with distinct values, which repeated places would make ambiguous for "set"."""
    values = x[index] * 2 + 1
    if xp is tdsl:
        return getattr(x.at[index], mode)(values)
    x = x.copy()
    np.add.at(x, index, values) if mode == "add" else x.__setitem__(index, values)
    return x


def cases_for(indices, modes=("set", "add")):
    cases = {f"{index}": lambda xp, x, index=index: x[index] for index in indices}
    for index, mode in itertools.product(indices, modes):
        cases[f"{mode} {index}"] = lambda xp, x, index=index, mode=mode: updated(xp, x, index, mode)
    return cases


@pytest.mark.parametrize("specs", [None, (tdsl.float32[A, B, C],)], ids=["static", "symbolic"])
def test_reading_and_updating_mean_what_they_do_in_numpy(specs):
    assert_like_numpy(cases_for(INDICES), sample(3, 4, 5), backend="numpy", specs=specs)


def test_indexing_kernels_agree_with_numpy(backend, device):
    cases = {**cases_for(INDICES, ()), **cases_for([INDICES[1], INDICES[4], INDICES[7]])}
    assert_like_numpy(cases, sample(3, 4, 5), backend=backend, device=device, specs=(tdsl.float32[A, B, C],))


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64], ids=str
)
def test_repeated_indices_add_up_in_every_width(dtype, backend, device):
    found = run(
        lambda x, i: x.at[i].add(2),
        torch.ones(3, dtype=dtype),
        torch.tensor([0, 2, 0, -3]),
        backend=backend,
        device=device,
    )
    assert (found.tolist(), found.dtype) == ([7, 1, 3], dtype)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data(), hnp.array_shapes(min_dims=3, max_dims=3, min_side=0, max_side=4), st.booleans())
def test_any_basic_index_is_numpys(data, shape, symbolic):
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    specs = (tdsl.float32[A, B, C],) if symbolic else None
    assert_like_numpy(cases_for([index], ["set"]), sample(*shape), backend="numpy", specs=specs)


def test_numbers_as_bounds_clamp_on_a_symbolic_axis():
    bounds = [None, 0, 2, 5, -1, -3]
    slices = [slice(*parts) for parts in itertools.product(bounds, bounds, [1, 2, -1, -3])]
    function = tdsl.jit(lambda x: [x[part] for part in slices], specs=(tdsl.int64[A],))
    for x in map(np.arange, (0, 1, 3, 6)):
        assert [y.tolist() for y in function.reference(x)] == [x[part].tolist() for part in slices]


def test_slices_that_are_always_as_long_match_without_a_condition():
    function = tdsl.jit(lambda x: (x[1:] - x[:-1], x[:3] + x[-3:], x[::-1] * x), specs=(tdsl.float32[A],))
    assert function.trace(tdsl.float32[A]).conditions == ()


def test_a_slice_of_one_broadcasts_on_a_symbolic_axis():
    cases = {"first": lambda xp, x: x - x[:, :1], "last": lambda xp, x: x[-1:] * x}
    assert_like_numpy(cases, sample(3, 4), backend="numpy", specs=(tdsl.float32[A, B],))


def test_a_symbolic_bound_is_checked_and_does_not_clamp():
    @tdsl.jit(backend="numpy")
    def ends(x: tdsl.int64[A], count: T):
        assert x[:T].shape == x[-T:].shape == (T,)
        return x[:T], x[-T:], x[T - 1 :: -1]

    assert [y.tolist() for y in ends(torch.arange(5), 2)] == [[0, 1], [3, 4], [1, 0]]
    with pytest.raises(tdsl.ShapeError, match=r"(?s)does not fit.*x\[:T\].*A = 5, T = 6"):
        ends(torch.arange(5), 6)


def test_a_window_at_a_tensor_has_a_known_size(backend, device):
    @tdsl.jit(backend=backend)
    def window(x: tdsl.int64[A], starts: tdsl.int32[1], count: T):
        i = starts[0]
        assert x[i * T : (i + 1) * T].shape == (T,)
        return x[starts[0] : starts[0] + T], x.at[i : i + T].set(0)

    def at(start):
        return [
            y.tolist()
            for y in window(torch.arange(5, device=device), torch.tensor([start], device=device).int(), 2)
        ]

    assert at(1) == [[1, 2], [0, 0, 0, 3, 4]]
    for start in (4, -1, -2, -6):
        with pytest.raises(tdsl.CheckError, match="does not fit"):
            at(start)


def test_take_agrees_with_numpy(backend, device):
    cases = {
        "take": lambda xp, x, i: (xp.take(x, i[0], axis=1), xp.take(x, i[:, 0])),
        "along": lambda xp, x, i: (xp.take_along_axis(x, i, axis=1), xp.take_along_axis(x, i[:1], axis=-1)),
        "rows": lambda xp, x, i: x[xp.arange(x.shape[0]), i[:, 0]],
    }
    indices = torch.tensor([[3, 0], [-1, 1], [2, 2]], dtype=torch.int16)
    assert_like_numpy(
        cases,
        sample(3, 4),
        indices,
        backend=backend,
        device=device,
        specs=(tdsl.float32[A, B], tdsl.int16[A, C]),
    )


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_an_index_out_of_range_raises_or_without_checks_clamps(index, backend, device):
    x, i = torch.tensor([1.0, 2, 3]), torch.tensor([index])
    for function in (lambda x, i: x[i], lambda x, i: x.at[i].set(0)):
        with pytest.raises(tdsl.CheckError, match=r"(?s)out of range for axis 0.*lambda x, i"):
            run(function, x, i, backend=backend, device=device)
    assert_close(
        run(lambda x, i: x[i], x, i, backend=backend, device=device, checks=False), [3 if index > 0 else 1]
    )


def test_a_number_out_of_range_raises_when_traced_or_else_when_called():
    with pytest.raises(tdsl.CheckError, match="index -4 is out of range"):
        tdsl.jit(lambda x: x[-4]).trace(torch.ones(3))
    with pytest.raises(tdsl.CheckError, match=r"(?s)index 3 is out of range.*A = 3"):
        run(lambda x: x[3], torch.ones(3), backend="numpy", specs=(tdsl.float32[A],))


UFUNCS = {"max": np.maximum, "min": np.minimum, "multiply": np.multiply}


@pytest.mark.parametrize("dtype", [*FLOATS, *INTS, torch.bool], ids=name_of)
def test_updates_take_in_every_value_of_a_place(dtype, backend, device):
    def function(x, v, i):
        places = (i, v), (np.s_[1:3], v[:2]), (..., v[0])
        return [getattr(x.at[index], name)(new) for name in UFUNCS for index, new in places]

    x, v, i = (
        sample(5, 3, dtype=dtype),
        sample(7, 3, dtype=dtype, seed=1),
        torch.tensor([0, 3, 0, -2, 1, 0, 2]),
    )
    if dtype.is_floating_point:
        x[0, 0], v[1, 1], v[5, 2], v[4, 0], x[2, 1] = math.nan, -math.nan, math.nan, -math.inf, math.inf
    found = run(function, x, v, i, backend=backend, device=device)
    places = (i.numpy(), v), (np.s_[1:3], v[:2]), (..., v[0])
    for actual, (ufunc, (index, new)) in zip(found, itertools.product(UFUNCS.values(), places), strict=True):
        wanted = exact(x).copy()
        with np.errstate(all="ignore"):
            ufunc.at(wanted, index, exact(new))
        assert actual.dtype is dtype
        assert_close(actual, wanted, f"{ufunc} at {index}")


@pytest.mark.parametrize(("name", "sign"), [("max", 1), ("min", -1)])
def test_ties_share_the_gradient_of_an_update(name, sign, backend, device):
    def loss(x, v, i):
        return (getattr(x.at[i], name)(v) * tdsl.asarray([6.0, 4, 5, 7])).sum()

    x, v, i = (
        sign * torch.tensor([2.0, 0, 9, 1]),
        sign * torch.tensor([2.0, 2, 1, 3, 3, 8]),
        [0, 0, 0, 1, 1, 2],
    )
    by_x, by_v = run(tdsl.grad(loss, (0, 1)), x, v, torch.tensor(i), backend=backend, device=device)
    assert_close(by_x, [2, 0, 5, 7])
    assert_close(by_v, [2, 2, 0, 2, 2, 0])


def test_a_product_of_updates_has_two_derivatives_where_it_has_zeros(backend, device):
    places = [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    x, v = torch.tensor([2.0, 3, 4, 5, 6]), torch.tensor([2.0, 3, 4, 0, 2, 3, 0, 5, 0, 0, 0, 0])

    def loss(x, v):
        return x.at[tdsl.asarray(places)].multiply(v).sum() + x.at[1:3].multiply(v[2:4]).sum()

    def plainly(x, v):
        return (
            (x[:4] * v[::3] * v[1::3] * v[2::3]).sum() + x[4] + x[0] + x[3:].sum() + (x[1:3] * v[2:4]).sum()
        )

    found = run(
        lambda x, v: (*tdsl.grad(loss, (0, 1))(x, v), tdsl.hessian(loss, 1)(x, v)),
        x,
        v,
        backend=backend,
        device=device,
    )
    wanted = *torch.func.grad(plainly, (0, 1))(x, v), torch.func.hessian(plainly, 1)(x, v)
    for actual, expected in zip(found, wanted):
        assert_close(actual, expected)
