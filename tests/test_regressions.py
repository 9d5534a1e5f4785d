"""What the fuzzer has found. The truth for each case is NumPy's."""

import math

import numpy as np
import pytest
import torch

import tdsl
from tdsl.codegen.configs import Space
from tdsl.testing.differences import with_gradients
from tdsl.testing.fuzz import Case, Data, prepared, run_case
from tdsl.testing.verify import Expectation

A, B = tdsl.dims("A B")


def case(parameters, *lines, sizes=None, **options):
    """`parameters` maps a name to its dtype and shape, and perhaps its kind of data and its limit."""
    head, arguments = [f"{name}: {name}" for name in sizes or {}], dict(sizes or {})
    for name, (dtype, shape, *kind) in parameters.items():
        head.append(f"{name}: xp.{dtype}[{', '.join(map(str, shape)) or '()'}]")
        arguments[name] = Data(dtype, tuple(arguments.get(n, n) for n in shape), *kind or ["normal"])
    body = "".join(f"    {line}\n" for line in lines)
    return Case(f"def program({', '.join(head)}):\n{body}", arguments, **options)


@pytest.fixture
def config(monkeypatch):
    """Overrides the untuned config, where a kernel has these choices."""
    guess, forced = Space.guess, {}

    def overridden(space, sizes):
        return {name: forced.get(name, value) for name, value in guess(space, sizes).items()}

    monkeypatch.setattr(Space, "guess", overridden)
    return forced


CASES = {
    "a maximum of attention's scores keeps its gradient under torch's autograd": case(
        {"q": ("float32", ("B", "A")), "k": ("float32", (7, "A")), "v": ("float32", (7, 70))},
        "s = xp.where(xp.arange(7) <= 5, xp.tanh(q) @ k.mT * 0.25, -xp.inf)",
        "return xp.exp(s - xp.logsumexp(s, axis=-1, keepdims=True)) @ v, xp.max(s, axis=-1)",
        sizes={"A": 9, "B": 20},
        results=("float32", "float32"),
        order=1,
        tuning=3,
        by_torch=1,
    ),
    "the sign of a NaN is not defined": case(
        {"x": ("float32", (300,), "tied")},
        "return xp.copysign(xp.ceil(x), xp.exp(-xp.abs(xp.minimum(xp.acos(xp.sin(x) * 0.9), x))) - 0.3),",
        special=True,
    ),
    "two roundings in doubt whose effects on a mean cancel": case(
        {"x1": ("float32", (7, 17, 19)), "x3": ("float32", (1, 19, 19))},
        "v = xp.repeat(xp.astype(xp.max(x1, axis=0, keepdims=True) @ x3, xp.float16), 2, axis=1)",
        "v = v * v + v",
        "return (v - xp.mean(v)) * xp.rsqrt(xp.var(v) + 0.01),",
        seed=2,
    ),
    "a second cast keeps the doubt of the first": case(
        {"x1": ("float32", (33, 3)), "x2": ("float32", (33, 2), "tied"), "x5": ("float32", (33,))},
        "v = xp.where(xp.arange(33)[:, None] >= xp.arange(33), x1 @ x1.mT / 3, -1e9) + x5[:, None]",
        "return xp.astype(xp.astype(xp.nn.softmax(v, -1), xp.float16), xp.float32) @ x2,",
        seed=2,
    ),
    "casts in a loop keep the doubt of the first": case(
        {"x1": ("float32", (4, 8)), "x13": ("float64", (4, 2), "tied")},
        "v = xp.cumsum(x1 + xp.astype((xp.arange(8) * 2**27 + 2147483645) // 3 % 5, xp.float32), axis=0)",
        "step = lambda c, x: (xp.astype(c + xp.sin(x13[..., None]), xp.float32), x)",
        "return xp.scan(step, xp.broadcast_to(v[:, None], (4, 2, 8)), x1, reverse=False)[0],",
        seed=5,
    ),
    "short rows of short sums, whose noise may cancel": case(
        {"x1": ("float32", (4099, 3), "offset", 1000), "x5": ("float32", (3, 3))},
        "return x1 @ x5,",
        seed=3,
        order=1,
        vendor=True,
    ),
    "the second best of two values that are both in doubt": case(
        {"x": ("float32", (8000, 2), "tied")},
        "return xp.top_k(xp.cumulative_prod(1 + xp.sin(x) / 4, axis=0), 2)[1],",
        seed=2,
    ),
    "a gradient of a function that swings within a finite difference": case(
        {"x": ("float32", (300,))}, "return xp.sin(x * 1e24),", order=1
    ),
    "a cast to float32 keeps the doubt of its argument": case(
        {"x1": ("float32", (7, 70))},
        "return xp.astype(x1 - xp.logsumexp(x1, axis=(1,), keepdims=True), xp.float32),",
        seed=6,
    ),
    "the gradient of steps that are finer than a finite difference": case(
        {"x": ("float32", (3,))}, "return xp.round(x * 1e12),", order=1
    ),
    "the gradient of a bias that attention cancels": case(
        {"q": ("float32", (19, 5)), "bias": ("float32", (19, 1))},
        "return xp.nn.softmax(q @ q.mT + bias, -1) @ q,",
        order=1,
    ),
    "a reduction over one element beside one over all": case(
        {"x": ("float32", (1, 19))},
        "return xp.max(x), x / (xp.sum(xp.abs(x), axis=0, keepdims=True) + 1)",
        disable=("simplify",),
    ),
    "the gradient of attention whose values have no width": case(
        {"q": ("float32", (3, 2)), "v": ("float32", (3, "C"))},
        "return xp.nn.softmax(q @ q.mT * 100, -1) @ v,",
        sizes={"C": 0},
        order=1,
    ),
    "the greater of an integer and 0, which is one instruction on a GPU": case(
        {"x": ("int32", (9, 3))}, "return xp.maximum(xp.max(x, axis=1), 0),"
    ),
    "a carry that only its loop converts": case(
        {"h": ("float16", (6,)), "xs": ("float16", (3, 6))},
        "return xp.scan(lambda h, x: (h + xp.sin(x), x), h, xs, reverse=False)[0],",
        disable=("fuse",),
    ),
    "a reduction over one element": case(
        {"x": ("float32", (1,))}, "return xp.min(x, axis=0, keepdims=True),", disable=("simplify",)
    ),
    "a gather whose result is empty": case(
        {"x": ("float32", ("C", 33)), "i": ("int64", ("A", 0, 33), "indices", 5)},
        "return xp.take_along_axis(xp.broadcast_to(x[:, None], (C, 0, 33)), i, axis=0),",
        sizes={"A": 16, "C": 5},
    ),
    "attention keeps a cast that rounds more than its product": case(
        {"q": ("float32", (20, 16))},
        "return xp.astype(xp.astype(xp.nn.softmax(q @ q.mT / 9, -1), xp.float16), xp.float32) @ q,",
    ),
    "a carry is rounded as the operand of a contraction": case(
        {"xs": ("bfloat16", (9, 9)), "w": ("bfloat16", (9, 9))},
        "return xp.scan(lambda h, x: (xp.tanh(h @ w * 0.25), h), xs[0], xs, reverse=True)[0],",
    ),
    "the gradient of attention with one key in a row": case(
        {"q": ("bfloat16", (2, 2, 2)), "v": ("bfloat16", (2, 2, 8))},
        "return xp.nn.scaled_dot_product_attention(q, q, v, is_causal=True),",
        order=1,
    ),
    "a loop that is kept only for a check of no elements": case(
        {"xs": ("float32", (4,)), "e": ("float32", (3, 0)), "i": ("int64", (2, 0), "indices", 3)},
        "def step(carry, x):",
        "    xp.take_along_axis(e, i, axis=0)",
        "    return carry, x",
        "return xp.scan(step, xs[0], xs, reverse=False)[1],",
    ),
    "a loop that reads nothing, for its gradient is zero": case(
        {"xs": ("float32", (4, 3))},
        "return xp.scan(lambda h, x: (xp.tanh(h + x), xp.floor(x)), xs[0], xs, reverse=True)[1],",
        order=1,
    ),
    "a loop that reads nothing, within another": case(
        {"xs": ("float16", (4, 3))},
        "def step(h, x):",
        "    ones = xp.scan(lambda c, y: (c, xp.ones_like(y)), x[0], x, reverse=False)[1]",
        "    return xp.tanh(h) + ones, h",
        "return xp.scan(step, xs[0], xs, reverse=False)",
    ),
    "a softmax that weighs wider values": case(
        {"x": ("float32", (3, 5)), "v": ("float64", (5, 4))}, "return xp.nn.softmax(x, -1) @ v,", order=1
    ),
    "a softmax that weighs narrower values": case(
        {"x": ("float64", (3, 5)), "v": ("float32", (5, 4))},
        "return xp.astype(xp.nn.softmax(x, -1), xp.float32) @ v,",
    ),
    "a sum of no elements loads none": case(
        {"e": ("float32", (3, 0))}, "return xp.sum(e) + 1,", disable=("simplify",)
    ),
    "a contraction over two axes, one of them empty": case(
        {"v": ("float32", ("B", 0)), "w": ("float32", (0, "B", "C"))},
        "return xp.einsum('ab,abn->n', v.T, w),",
        sizes={"B": 2, "C": 32},
        disable=("simplify",),
    ),
    "an empty slice loads nothing past the end": case(
        {"x": ("float32", (2, 3))},
        "return xp.sum(xp.reshape(x[2:].T, (0, 4)), axis=0),",
        disable=("simplify",),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_program_that_once_failed(name, backend):
    run_case(CASES[name], backend, compiling=False)


@pytest.mark.parametrize("rows", [0, 3])
def test_an_axis_with_at_most_one_position_may_have_none(rows, backend):
    program = case(
        {"x": ("float32", ("A", "B")), "flat": ("float32", ("A", 4))},
        "twice = xp.repeat(x[:1], 2, axis=0)",
        "second = xp.repeat(xp.reshape(xp.reshape(flat, (4 * A,)), (A, 4))[1:][:1], 2, axis=0)",
        "return twice.T @ twice, xp.cumulative_sum(twice + 1, axis=0), second.T @ second,",
        sizes={"A": rows, "B": 5},
    )
    run_case(program, backend, compiling=False)


def test_split_attention_stores_its_statistics_once_for_each_row(backend, config):
    config["split"] = 2
    program = case({"x": ("float16", (16, 3))}, "return xp.nn.softmax(x @ x.mT / 4, -1) @ x,", order=1)
    run_case(program, backend, compiling=False)


@pytest.mark.parametrize("kind", ["sum", "prod"])
def test_a_running_total_over_several_tiles_of_several_rows_compiles(kind, config):
    config.update(outer=2, lane=2, inner=64, warps=1)
    program = case({"x": ("float32", (2, 144))}, f"return xp.cumulative_{kind}(x, axis=1),")
    run_case(program, "interpret")


def test_float64_is_rounded_to_float16_only_once(backend, device):
    halfway = np.array([1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 65520])
    x = np.concatenate([*(halfway * (1 + n * 2**-40) for n in (-1, 0, 1)), [0, 1e-300, 1e300, math.inf]])
    x = np.concatenate([x, -x, [math.nan]])
    found = tdsl.jit(lambda x: x.astype(tdsl.float16), backend=backend)(torch.from_numpy(x).to(device))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found.cpu(), x.astype(np.float16))


def test_float64_is_rounded_to_bfloat16_only_once(backend, device):
    x = torch.tensor([1 + 2**-8 + 2**-40, 1 + 3 * 2**-8 - 2**-40, 1 + 2**-8], dtype=torch.float64)
    found = tdsl.jit(lambda x: x.astype(tdsl.bfloat16), backend=backend)(x.to(device))
    assert found.tolist() == [1 + 2**-7, 1 + 2**-7, 1]


def test_finite_differences_see_no_slope_in_a_floats_bits():
    cleared = "xp.bitcast(xp.bitcast(x, xp.int64) & -4, xp.float64)"
    run_case(case({"x": ("float64", (3, 4))}, f"return x * {cleared},", order=1), "numpy")


def test_an_axis_that_is_a_multiple_of_its_tile_may_be_empty(backend, device, config):
    config["inner"] = 16
    total = tdsl.jit(lambda x: tdsl.sum(x + 1), specs=[tdsl.float32[A, 16]], backend=backend)
    assert [total(torch.ones(rows, 16, device=device)).item() for rows in (1, 0)] == [32, 0]


def test_a_masked_load_of_one_element_gives_zero(backend, config):
    config.update(outer=1, lane=1)
    program = case({"x": ("float32", (3,))}, "return xp.pad(x, [(2, 1)]),")
    run_case(program, backend, compiling=False)


def test_squares_about_a_maximum_are_exact_far_from_zero(backend, device, config):
    config["inner"] = 4
    x = 100_000 + torch.arange(77.0, device=device) % 3
    assert tdsl.jit(lambda x: tdsl.sum((x - x.max()) ** 2), backend=backend)(x) == 26 * 4 + 26


def test_a_sum_of_squares_in_one_pass_is_infinite_or_nan_where_numpy_is(backend, device, config):
    config["inner"] = 2

    @tdsl.jit(backend=backend)
    def squares(x: tdsl.float32[A, B]):
        return tdsl.sum((x - tdsl.max(x, axis=1, keepdims=True)) ** 2, axis=1), tdsl.var(x, axis=1)

    inf = math.inf
    x = np.array([[1, -inf, 2, 3, 4], [1, 2, inf, 3, 4], [-inf, 1, 2, inf, 0], [1, 2, 3, 4, 5]], np.float32)
    about_max, variance = squares(torch.from_numpy(x).to(device))
    np.testing.assert_array_equal(about_max.cpu(), [inf, math.nan, math.nan, 30])
    np.testing.assert_array_equal(variance.cpu(), [math.nan, math.nan, math.nan, 2])


@pytest.mark.parametrize("results", ["second, first", "first, second", "first, other", "other, second"])
def test_two_updates_of_a_donated_input_do_not_end_in_the_same_memory(backend, results):
    program = case(
        {"x": ("float32", (4, 3))},
        "first = at(x)[0].set(5)",
        "second = at(first)[1].add(7)",
        "other = at(x)[2].set(9)",
        f"return {results},",
        donate=("x",),
    )
    run_case(program, backend, compiling=False)


def test_huge_scores_that_are_summed_in_another_order_leave_attentions_gradient_finite(gpu):
    arguments = {
        "q": ("float32", ("C", 32), "mask", 1e9),
        "k": ("float32", (5, 32)),
        "v": ("float32", (5, 33), "tied"),
    }
    line = "return xp.nn.scaled_dot_product_attention(q, k, v, is_causal=True),"
    program = case(arguments, line, sizes={"C": 19}, order=1)
    assert run_case(program, "triton").unchecked >= 5 * 33
    function, args = prepared(program, "triton")
    assert all(x.isfinite().all() for x in function(*args)["gradient"].values())


def test_a_scatter_may_add_zero(backend):
    arguments = {"x": ("float16", (2, 2)), "rows": ("int32", (12,), "indices", 2)}
    run_case(case(arguments, "return at(x)[rows].add(0),", tuning=208), backend, compiling=False)


@pytest.mark.parametrize(("a", "b"), [(0, 0), (2, 0), (2, 3)])
def test_two_first_rows_meet_even_if_both_are_missing(a, b, backend):
    arguments = {"x": ("float32", ("A", 3)), "y": ("float32", ("B", 3))}
    program = case(arguments, "return x[:1] * y[-1:], at(y)[:1].add(x[:1])", sizes={"A": a, "B": b}, order=1)
    run_case(program, backend, compiling=False)


@pytest.mark.parametrize(
    "view",
    ["xp.reshape(d, (-1,))", "xp.reshape(d, (A, 1, A))", "d[:, None, :] + xp.zeros((A, 3, A))", "d[1]"],
)
def test_a_long_sum_of_a_view_of_a_difference_is_not_taken_for_a_variance(view, backend, config):
    config["inner"] = 2
    lines = "d = x - x.T * 2", f"return xp.sum({view}, axis=-1),"
    run_case(case({"x": ("float32", ("A", "A"))}, *lines, sizes={"A": 19}), backend, compiling=False)


def test_a_constant_mask_that_ends_in_zeros_is_stored_whole():
    """gcc 12.2 with AVX-512 spoiled that of this strided convolution's gradient, when it optimised."""

    def loss(x, w):
        return tdsl.nn.conv2d(x, w, stride=2).sum() + (tdsl.nn.conv2d(x, w) ** 2).sum()

    x, w = (torch.arange(math.prod(n)).cos().reshape(n) for n in ((2, 16, 8, 8), (16, 16, 1, 1)))
    tdsl.testing.verify(tdsl.jit(tdsl.grad(loss), tune="off"), x, w, backend="cpu")


def test_equal_weights_of_attention_need_not_cancel_if_they_lie_in_different_tiles():
    """Each is rounded to 16 bits under the maximum so far."""
    k, v = torch.full((1, 64, 16), -30.0), torch.zeros(1, 64, 16)
    k[:, 20], v[:, 0], v[:, 63] = 0.0, 1.0, -1.0
    q = torch.linspace(0.01, 0.05, 16).diag()[None]

    def attention(q, k, v):
        return tdsl.nn.softmax(q @ k.mT * 16, -1) @ v

    given = [x.bfloat16() for x in (q, k, v)]
    expected = Expectation(tdsl.jit(attention), given, {})
    weight = torch.softmax(given[0].double() @ given[1].double().mT * 16, -1)[..., :1].numpy()
    expected.compare([np.broadcast_to(weight * 2.0**-9, (1, 16, 16))])
    with pytest.raises(tdsl.NumericsError):
        expected.compare([np.broadcast_to(weight / 8, (1, 16, 16))])


def test_a_cotangent_of_attention_that_overflows_is_no_fault_of_the_compiler():
    def gradient(x, scale):
        return tdsl.grad(lambda x: tdsl.sum(tdsl.nn.scaled_dot_product_attention(x, x, x) * scale * scale))(x)

    x = torch.arange(64.0).cos().reshape(1, 8, 8).half()
    expected = Expectation(tdsl.jit(gradient), (x, torch.tensor(1000.0).half()), {})
    lost = [np.full(x.shape, np.nan, np.float16)]
    assert expected.compare(lost, finite=False).unchecked == x.numel()


def test_ties_that_a_rounding_makes_do_not_pass_for_a_wrong_gradient():
    """Over many ties, the slopes to the left and to the right can agree by chance."""

    def largest(x):
        rounded = tdsl.astype(tdsl.astype(x, tdsl.float8_e5m2), tdsl.float32)
        return tdsl.top_k(rounded, 1)[0] * tdsl.cos(tdsl.arange(40.0) * 2)[:, None]

    function = with_gradients(tdsl.jit(largest))
    for x in np.random.default_rng(0).uniform(1, 1.3, (30, 40, 4)).astype(np.float32):
        Expectation(function, (x,), {}).check_gradients()


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("mode", ["linear", "bilinear", "bicubic"])
def test_the_truth_of_a_blend_keeps_its_digits_far_along_an_axis(mode, aligned):
    shape, counts = ((2, 3, 320), (91,)) if mode == "linear" else ((2, 3, 5, 320), (7, 91))
    blended = f"xp.nn.interpolate(x, {counts}, mode={mode!r}, align_corners={aligned})"
    assert run_case(case({"x": ("float64", shape)}, f"return {blended},"), "numpy").unchecked == 0


def test_the_fuzzer_exports_for_the_gpu_that_runs_the_module(emulate):
    """cuda:80 lacks the type through which cuda:90 reads float8_e4m3fn."""
    line = "return xp.astype(xp.astype(x, xp.float8_e4m3fn)[::-1], xp.float16),"
    with emulate("cuda:80"):
        run_case(
            case({"x": ("float16", (8, 8))}, line, exported=True, disable=("fuse",), tuning=246), "triton"
        )


def test_two_swaps_in_a_sort_that_cancel_together_may_each_happen_alone():
    def places(x):
        order = tdsl.argsort(tdsl.exp(x), axis=1)
        return order[:, 0] - order[:, 2]

    x = np.tile(np.float32([0.5, 0.5 + 2**-21, 1, 1 + 2**-21]), (200, 1))
    (tolerance,) = Expectation(tdsl.jit(places), (x,), {}).bounds.tolerance
    assert (tolerance >= 1).mean() > 0.9


@pytest.mark.parametrize("wave", [tdsl.sin, tdsl.cos])
def test_angles_that_rounding_has_lost_may_all_give_the_same_value(wave):
    def growth(x):
        return tdsl.prod(1 + wave(x * x) / 4)

    x = np.random.default_rng(0).uniform(1e6, 2e6, 40).astype(np.float32)
    (tolerance,) = Expectation(tdsl.jit(growth), (x,), {}).bounds.tolerance
    assert tolerance > 1.25**40
