"""Exact values, signed zeros and infinities; gradients at ties and zeros; comparisons with 16-bit values."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close, name_of, run
from differences import optimised

import tdsl
from tdsl import nn

N = tdsl.dim("N")
HALVES = [torch.float16, torch.bfloat16]


def assert_identical(actual, expected, label=""):
    """Equal, with the signs of zeros."""
    spelled = ([repr(float(x)) for x in torch.as_tensor(values).flatten()] for values in (actual, expected))
    assert next(spelled) == next(spelled), label


@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
def test_a_number_rounds_to_meet_a_stored_half(dtype, backend, device):
    x = torch.tensor([3.14, 0.1, 2049, 0, math.inf], dtype=dtype)

    def compared(x, *numbers):
        return [[x == n, x != n, x < n, x <= n, n < x, n <= x] for n in (*numbers, 3.14, 2049, 1e-50)]

    function = tdsl.jit(compared, backend=backend)
    expected = [[y.tolist() for y in row] for row in compared(x, 0.1)]
    for results in (function(x.to(device), 0.1), function.reference(x, 0.1)):
        assert [[y.tolist() for y in row] for row in results] == expected


def in_scan(xs):
    return tdsl.scan(lambda carry, x: (carry, x == 3.14), None, xs)[1]


def stacked(xs, change):
    return tdsl.scan(lambda carry, x: (carry, change(x)), None, xs)[1]


def in_gradient(x):
    return tdsl.grad(lambda x: tdsl.where(x == 3.14, x, 0).sum())(x) == 1


def through_custom_vjp(x):
    same = tdsl.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return same(x) == 3.14


CAPTURED = torch.full((2, 2), 3.14).half()
STORED = {
    "captured": lambda x: tdsl.equal(CAPTURED, 3.14),
    "astype": lambda x: (x * 1).astype(x.dtype) == 3.14,
    "views": lambda x: tdsl.broadcast_to(x.T[::-1].reshape(-1), (3, 4)) == 3.14,
    "gather": lambda x: x[tdsl.argmax(x, 0)] == 3.14,
    "joined": lambda x: tdsl.concat([tdsl.roll(x, 1), tdsl.concat([x] * 5)]) == 3.14,
    "padded": lambda x: tdsl.pad(x, 1)[1:3, 1:3] == 3.14,
    "inlined": lambda x: tdsl.jit(lambda y: y == 3.14)(tdsl.jit(lambda y: y[0])(x)),
    "xs": in_scan,
    "xs of xs": lambda x: stacked(x, in_scan),
    "ys": lambda x: stacked(x, lambda row: row[::-1]) == 3.14,
    "in cond": lambda x: tdsl.cond(x[0, 0] > 0, lambda y: y == 3.14, lambda y: y < 0, x),
    "from cond": lambda x: tdsl.cond(x[0, 0] > 0, lambda: x, lambda: x.T) == 3.14,
    "in checkpoint": tdsl.checkpoint(lambda x: x == 3.14),
    "from checkpoint": lambda x: tdsl.checkpoint(lambda y: y.T)(x) == 3.14,
    "grad": in_gradient,
    "custom_vjp": through_custom_vjp,
    "stop_gradient": lambda x: tdsl.stop_gradient(x) == 3.14,
    "searchsorted": lambda x: tdsl.searchsorted(x[0], 3.14, side="right") == 2,
}
COMPUTED = {
    "product": lambda x: x * 1 == 3.14,
    "view": lambda x: (x + 0).T[0] == 3.14,
    "promoted": lambda x: x.astype(tdsl.float32) == 3.14,
    "joined": lambda x: tdsl.concat([x, x * 1]) == 3.14,
    "constant": lambda x: tdsl.full_like(x, 3.14) < 3.1398,
    "inlined": lambda x: tdsl.jit(lambda y: y == 3.14)(x * 1),
    "xs": lambda x: in_scan(x * 1),
    "ys": lambda x: stacked(x * 1, lambda row: row) == 3.14,
    "carry": lambda x: tdsl.scan(lambda c, _: (c * 1, c == 3.14), x, length=2)[1],
    "from cond": lambda x: tdsl.cond(x[0, 0] > 0, lambda: x, lambda: x * 1) == 3.14,
    "from checkpoint": lambda x: tdsl.checkpoint(lambda y: y.T)(x * 1) == 3.14,
    "grad": lambda x: in_gradient(x * 1),
}


@pytest.mark.parametrize(("cases", "equal"), [(STORED, True), (COMPUTED, False)], ids=["stored", "computed"])
def test_only_what_is_stored_rounds_a_number(cases, equal):
    function = tdsl.jit(lambda x: {name: case(x) for name, case in cases.items()}, backend="numpy")
    for results in (function(CAPTURED.clone()), function.reference(CAPTURED.clone())):
        assert [name for name, result in results.items() if not (result == equal).all()] == []


@pytest.mark.parametrize("disable", [(), ("simplify",), ("form_fma", "simplify")], ids=str)
def test_astype_parts_a_product_from_a_sum(disable, backend, device):
    def sums(a, c):
        square = a * a
        return [
            square.astype(a.dtype) + c,
            c + (a * (a + 0) * 1)[None].astype(a.dtype)[0],
            ((a + 0) * a).astype(tdsl.float64).astype(a.dtype) + c,
        ]

    a = torch.tensor([1 + 2.0**-12]), torch.tensor([1 + 2.0**-27], dtype=torch.float64)
    pairs = [(x, -(x * x)) for x in a]
    results = run(
        lambda pairs: [sums(*p) for p in pairs], pairs, backend=backend, device=device, disable=disable
    )
    assert [y.item() for y in tdsl.tree_leaves(results)] == [0] * 6


def test_an_astype_that_parts_nothing_leaves_no_trace_in_the_graph():
    def operations(function):
        return [node.op for node in optimised(tdsl.jit(function).trace(tdsl.float32[4])).nodes]

    cast = operations(lambda x: tdsl.exp((x * x).astype(x.dtype)) + x.astype(x.dtype) * 3)
    assert cast == operations(lambda x: tdsl.exp(x * x) + x * 3)


def test_the_bound_of_clip_does_not_round():
    y = run(lambda x: tdsl.log(tdsl.clip(x, 1e-12)), torch.zeros(1).half(), backend="numpy")
    assert_close(y, [math.log(1e-12)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_logarithms_of_powers_are_exact(dtype, backend, device):
    least = -126 if backend == "triton" else -149
    twos, tens = (list(range(*ends)) for ends in ((least, 128), (-37, 39)))
    x = torch.tensor([2.0**n for n in twos], dtype=dtype)
    y = torch.tensor([float(f"1e{n}") for n in tens], dtype=dtype)
    function = tdsl.jit(lambda x, y: (tdsl.log2(x), tdsl.log10(y)), backend=backend)
    for results in (function(x.to(device), y.to(device)), function.reference(x, y.double())[:1]):
        assert [z.tolist() for z in results] == [twos, tens][: len(results)]


def test_logarithms_to_other_bases_are_accurate(backend, device):
    x = torch.cat([torch.logspace(-37.9, 38.5, 2000), 1 + torch.linspace(-0.4, 0.5, 2000)])
    results = run(lambda x: (tdsl.log2(x), tdsl.log10(x)), x, backend=backend, device=device)
    for actual, truth in zip(results, (torch.log2, torch.log10)):
        torch.testing.assert_close(actual.cpu().double(), truth(x.double()), rtol=3 * 2.0**-23, atol=0)


def test_powers_and_odd_functions_keep_zeros_and_infinities(backend, device):
    x = np.array([0.0, -0.0, math.inf, -math.inf, math.nan], np.float32)
    cases = {f"** {p}": lambda xp, x, p=p: x**p for p in (-0.5, 0.5, 1, 2, 3, 4, -1, -2, -3, 1.5)}
    names = "log2 log10 log1p expm1 sin tan tanh asinh trunc round sign square reciprocal"
    for name in names.split():
        cases[name] = lambda xp, x, name=name: getattr(xp, name)(x)
    cases |= {"%": lambda xp, x: x % 2, "% -": lambda xp, x: x % -2, "//": lambda xp, x: x // -2}
    cases |= {"identities": lambda xp, x: xp.stack([x + 0, x - 0, 0 - x, x * 1, x * 0, x / -4, x - -0.0])}
    function = tdsl.jit(lambda x: {name: case(tdsl, x) for name, case in cases.items()}, backend=backend)
    results = function(torch.from_numpy(x).to(device))
    with np.errstate(all="ignore"):
        for name, case in cases.items():
            plain = np.isnan(expected := case(np, x)) | np.isinf(expected) | (expected == 0)
            assert_identical(results[name].cpu()[plain], expected[plain], name)


def derivatives(grad, f):
    """The first derivatives of `sum(f(x, y))`, and the derivatives of the sum of those."""
    first = grad(lambda x, y: f(x, y).sum(), argnums=(0, 1))
    return first, grad(lambda x, y: sum(g.sum() for g in first(x, y)), argnums=(0, 1))


#: Ours, torch's, and how many orders of derivatives must agree.
AT_TIES = {
    "logaddexp": (lambda x, y: tdsl.logaddexp(x, 2 * y), lambda x, y: torch.logaddexp(x, 2 * y), 2),
    "atan2": (tdsl.atan2, torch.atan2, 1),
    "pow": (tdsl.pow, torch.pow, 1),
    "remainder": (tdsl.remainder, torch.remainder, 1),
    "floor_divide": (tdsl.floor_divide, lambda x, y: torch.div(x, y, rounding_mode="floor"), 1),
    "nextafter": (tdsl.nextafter, torch.nextafter, 1),
    **{f"** {p}": (*[lambda x, y, p=p: x**p + y] * 2, 1) for p in (-2, -1, -0.5, 0, 0.5, 3)},
    "std": (
        lambda x, y: tdsl.std(tdsl.stack([x, y]), 0),
        lambda x, y: torch.stack([x, y]).std(0, correction=0),
        1,
    ),
    "prod": (lambda x, y: tdsl.prod(tdsl.stack([x, y]), 0), lambda x, y: x * y, 2),
    **{
        f"normalize {p}": (
            lambda x, y, p=p: nn.normalize(tdsl.stack([x, y], 1), p, eps=0.25),
            lambda x, y, p=p: F.normalize(torch.stack([x, y], 1), p, eps=0.25),
            1,
        )
        for p in (0.0, 0.5, 1.0, 2.0, 3.0, -1.0, math.inf, -math.inf)
    },
}


@pytest.mark.parametrize("name", AT_TIES)
def test_gradients_at_ties_and_zeros_are_torchs(name):
    ours, theirs, orders = AT_TIES[name]
    x, y = torch.tensor(list(itertools.product([0.0, 1.0, -1.0, 2.0], repeat=2))).double().T
    assert_close(run(ours, x, y, backend="numpy"), theirs(x, y))
    for found, wanted in zip(derivatives(tdsl.grad, ours)[:orders], derivatives(torch.func.grad, theirs)):
        for actual, expected in zip(run(found, x, y, backend="numpy"), wanted(x, y)):
            defined = ~(expected.isnan() | theirs(x, y).isnan().reshape(len(x), -1).any(1))
            assert_close(actual[defined], expected[defined])


def test_the_deviation_of_equal_values_has_no_gradient(backend, device):
    x = torch.tensor([1.0, 0.0, 0.1, -7e5 / 3])[:, None].repeat(1, 77)
    found = run(tdsl.grad(lambda x: tdsl.std(x, 1).sum()), x, backend=backend, device=device)
    assert_close(found, torch.zeros_like(x))


def test_a_nan_that_wins_a_maximum_keeps_its_gradient():
    def loss(xp, x):
        return x.max() + 2 * x.min() + (4 * xp.maximum(x, x * 0 + 2) + 8 * xp.minimum(x, -x)).sum()

    x = torch.tensor([1.0, math.nan, 3.0, math.nan])
    found = run(tdsl.grad(lambda x: loss(tdsl, x)), x, backend="numpy")
    assert_close(found, torch.func.grad(lambda x: loss(torch, x))(x))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32], ids=name_of)
def test_linspace_between_tensors_works_in_float64(dtype):
    ends = torch.tensor([-100, 101], dtype=dtype)
    found = run(lambda ends: tdsl.linspace(*ends, 8, tdsl.float64), ends, backend="numpy")
    assert_close(found, np.linspace(-100, 101, 8))


@pytest.mark.parametrize("function", ["normalize", "cosine_similarity"])
def test_a_scalar_is_a_vector_of_one(function):
    args = [torch.tensor(-3.0)] * (1 if function == "normalize" else 2)
    found = run(lambda *xs: getattr(nn, function)(*xs, dim=0), *args, backend="numpy")
    assert_close(found, getattr(F, function)(*args, dim=0))


@pytest.mark.parametrize("p", [0.0, math.inf, -math.inf, 3.0])
def test_normalize_takes_any_p_at_run_time(p):
    x = torch.tensor([[1.0, 0.5, -4.0]])
    assert_close(run(nn.normalize, x, torch.tensor(p), backend="numpy"), F.normalize(x, p))


def test_no_differences_leave_out_what_would_be_joined():
    x = torch.arange(3.0)
    assert run(lambda x: tdsl.diff(x, n=0, prepend=x, append=1.0), x, backend="numpy").tolist() == [0, 1, 2]


def test_padding_never_takes_the_gradient_of_a_pool(backend, device):
    x = torch.full((1, 2, 5, 6), -math.inf)
    x[0, 1, 2:, 1] = 0

    def pooled(module, x):
        return module.max_pool2d(x, 3, 2, 1, ceil_mode=True).sum() + module.max_pool1d(x[0], 2, 1, 1, 2).sum()

    found = run(tdsl.grad(lambda x: pooled(nn, x)), x, backend=backend, device=device)
    assert_close(found, torch.func.grad(lambda x: pooled(F, x))(x))
