import itertools
import math

import numpy as np
import pytest
import torch
from comparing import FLOATS, INTS, assert_close, assert_like_numpy, name_of, run, sample

import tdsl

N = tdsl.dim("N")
AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 0.01, 7.25, -20.0, math.inf, -math.inf, math.nan]

EXACT_UNARY = (
    "abs negative positive sign square ceil floor round trunc isnan isinf isfinite logical_not real conj"
)
FLOAT_UNARY = (
    "sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
COMPARISONS = "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"
ARITHMETIC = "add subtract multiply maximum minimum floor_divide remainder"
BITWISE = "bitwise_and bitwise_or bitwise_xor"


def unary(names):
    return {name: lambda xp, x, y, name=name: getattr(xp, name)(x) for name in names.split()}


def binary(names):
    return {name: lambda xp, x, y, name=name: getattr(xp, name)(x, y) for name in names.split()}


def all_pairs(values, dtype):
    return torch.tensor(list(itertools.product(values, values)), dtype=dtype).T.contiguous()


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_float_functions_agree_with_numpy_on_awkward_values(dtype, backend, device):
    cases = {
        **unary(f"{EXACT_UNARY} {FLOAT_UNARY} signbit reciprocal"),
        **binary(f"{COMPARISONS} {ARITHMETIC} divide pow atan2 hypot copysign logaddexp"),
        **{f"** {p}": lambda xp, x, y, p=p: x**p for p in (0, 1, 2, 3, 4, 5, -1, -2, 0.5, 2.0)},
        "2 **": lambda xp, x, y: 2**x,
        "where": lambda xp, x, y: xp.where(x > y, x, 2.0),
        "clip": lambda xp, x, y: (xp.clip(x, -1, 2), xp.clip(x, min=y), xp.clip(x, max=0.5)),
        "reflected": lambda xp, x, y: (1 - x, 2 / x, 7 // x, 7 % x, -x, +x, abs(x), 1 < x),  # noqa: SIM300
    }
    results = assert_like_numpy(cases, *all_pairs(AWKWARD, dtype), backend=backend, device=device)
    assert {x.dtype for x in tdsl.tree_leaves(results)} == {dtype, torch.bool}


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_functions_that_numpy_lacks_agree_with_torch(dtype, backend, device):
    x, y = all_pairs(AWKWARD, dtype)

    def function(x, y):
        return tdsl.rsqrt(x), tdsl.erf(x), tdsl.sigmoid(x), tdsl.nextafter(x, y)

    *smooth, stepped = run(function, x, y, backend=backend, device=device)
    for actual, truth in zip(smooth, (torch.rsqrt, torch.erf, torch.sigmoid)):
        assert_close(actual, truth(x.double()), truth.__name__)
    torch.testing.assert_close(stepped.cpu(), torch.nextafter(x, y), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", INTS, ids=name_of)
def test_integer_functions_agree_with_numpy(dtype, backend, device):
    limits = torch.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 100, limits.max] + ([-1, -2, -7, limits.min + 1] if limits.min else [])
    cases = {
        **unary(f"{EXACT_UNARY} bitwise_invert"),
        **binary(f"{COMPARISONS} {ARITHMETIC} {BITWISE} bitwise_left_shift bitwise_right_shift"),
        "pow": lambda xp, x, y: (x ** (y & 3), x**2, x**5),
        "clip": lambda xp, x, y: (xp.clip(x, 1, 5), xp.clip(x, -1000, 100000)),
        "operators": lambda xp, x, y: (x & 1, 6 | x, x ^ y, ~x, x << 1, x >> 1, 100 // x, 100 % x),
    }
    results = assert_like_numpy(cases, *all_pairs(values, dtype), backend=backend, device=device)
    assert {x.dtype for x in tdsl.tree_leaves(results)} == {dtype, torch.bool}


def test_bool_functions_agree_with_numpy(backend, device):
    cases = {
        **unary("bitwise_invert logical_not"),
        **binary(f"{COMPARISONS} {BITWISE} add multiply maximum minimum"),
    }
    assert_like_numpy(cases, *all_pairs([False, True], torch.bool), backend=backend, device=device)


@pytest.mark.parametrize("source", [torch.bool, *INTS, *FLOATS], ids=name_of)
def test_astype_between_all_dtypes_agrees_with_torch(source, backend, device):
    x = torch.tensor([0, 0.3, 1, 1.7, 2.5, 100.25, 127]).to(source)
    targets = [torch.bool, *INTS, *FLOATS]
    results = run(lambda x: [x.astype(target) for target in targets], x, backend=backend, device=device)
    for actual, target in zip(results, targets):
        torch.testing.assert_close(actual.cpu(), x.to(target), rtol=0, atol=0)


def result_dtype(function, *dtypes):
    return tdsl.jit(function).trace(*(getattr(tdsl, name_of(d))[3] for d in dtypes)).outputs[0].dtype.torch


def test_promotion_is_torchs():
    every = [torch.bool, *INTS, *FLOATS]
    for a, b in itertools.product(every, every):
        for function in (lambda x, y: x * y, lambda x, y: x / y):
            assert (
                result_dtype(function, a, b) == function(torch.ones(3, dtype=a), torch.ones(3, dtype=b)).dtype
            )
    for dtype, number in itertools.product(every, (True, 2, 2.5)):
        assert result_dtype(lambda x, n=number: x * n, dtype) == (torch.ones(3, dtype=dtype) * number).dtype


def test_python_scalars_and_sizes_are_weak_also_after_arithmetic():
    @tdsl.jit(backend="numpy")
    def scaled(x: tdsl.float16[N], rate):
        return x * (1 - rate) / tdsl.sqrt(N) * N**-0.5 + N, rate * 2, tdsl.where(x > 0, rate, 0.0)

    y, doubled, chosen = scaled(torch.ones(4).half(), 0.5)
    assert (y.dtype, doubled.dtype, chosen.dtype) == (torch.float16, torch.float32, torch.float32)
    assert (y.tolist(), doubled.item()) == ([4.125] * 4, 1.0)


def test_a_float_argument_keeps_all_its_digits_beside_float64():
    assert run(lambda x, a: x * a, torch.ones(1).double(), 0.1, backend="numpy").item() == 0.1


def test_a_comparison_with_a_constant_agrees_with_the_reference(backend, device):
    function = tdsl.jit(lambda x, a: (x == 0.1, x > 0.1, x == a), backend=backend)
    x = torch.tensor([0.1], device=device)
    assert (
        [y.item() for y in function(x, 0.1)]
        == [y.item() for y in function.reference(x, 0.1)]
        == [True, False, True]
    )


def test_a_narrow_integer_compares_with_any_python_int():
    x = torch.tensor([0, 200], dtype=torch.uint8)
    assert [y.tolist() for y in run(lambda x: (x < 456, x == -56), x, backend="numpy")] == [
        [True] * 2,
        [False] * 2,
    ]


def test_operands_broadcast_as_in_numpy(backend, device):
    cases = {"all": lambda xp, a, b, c: xp.where(a > 0, b, c) + a * c}
    assert_like_numpy(cases, sample(3, 1, 5), sample(4, 1), sample(), backend=backend, device=device)


def test_require_fails_the_call_though_nothing_reads_it(backend, device):
    def checked(x):
        tdsl.require(x > 0, "x must be positive")
        return x[0]

    assert run(checked, torch.ones(3), backend=backend, device=device) == 1
    with pytest.raises(tdsl.CheckError, match=r"(?s)x must be positive.*tdsl\.require\(x > 0"):
        run(checked, torch.tensor([1.0, 1, -1]), backend=backend, device=device)
    assert run(checked, -torch.ones(3), backend=backend, device=device, checks=False) == -1


def test_dtype_limits_are_numpys():
    assert tdsl.finfo(tdsl.float16).max == 65504
    assert tdsl.finfo(torch.ones(1, dtype=torch.bfloat16)).eps == 2**-7
    assert tdsl.finfo("float32").smallest_normal == np.finfo(np.float32).smallest_normal
    assert tdsl.iinfo(np.int8)[:3] == (8, 127, -128)
