"""check and arguments: what they draw, what they find, and what they say to bad input."""

import importlib
import math
import runpy
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from faults import FAULTS, seed
from hypothesis import given, settings

import tdsl
from tdsl import floating, nn
from tdsl.testing import arguments, check

B, D, V, T = tdsl.dims("B D V T")


class Layer(NamedTuple):
    w: floating[D, D]
    b: floating[D]


def language_model(tokens: tdsl.int64[B], table: floating[V, D], layers: list[Layer], eps: float = 1e-5):
    x = nn.embedding(tokens, table)
    for layer in layers:
        x = x + nn.gelu(nn.layer_norm(x, (D,), eps=eps) @ layer.w + layer.b)
    return nn.cross_entropy(x @ table.T, tokens), tdsl.argmax(x @ table.T, axis=-1)


def double(x: tdsl.float32[B]):
    return x * 2


def drawn(function, count=200, **options):
    found = []

    @settings(max_examples=count, derandomize=True, database=None, deadline=None)
    @given(arguments(function, **options))
    def collect(args):
        found.append(args)

    collect()
    return found


@pytest.fixture(autouse=True)
def brief_shrinking(monkeypatch):
    monkeypatch.setattr(sys.modules["tdsl.testing.check"], "_SHRINK_SECONDS", 3)


def run_script(text, folder):
    (folder / "repeat.py").write_text(text)
    runpy.run_path(str(folder / "repeat.py"))


def test_arguments_cover_sizes_dtypes_layouts_and_awkward_values():
    def f(x: floating[B, D]):
        return x

    xs = [x for (x,) in drawn(f, 400)]
    assert {0, 1, 31, 32, 33} <= {n for x in xs for n in x.shape}
    assert {x.dtype for x in xs} == {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    xs = [x for x in xs if min(x.shape) > 1]
    assert {"transposed", "sliced", "broadcast", "misaligned"} == {
        kind
        for x in xs
        for kind, holds in {
            "transposed": x.stride(0) == 1 and x.stride(1) > 1,
            "sliced": x.stride(1) == 2,
            "broadcast": 0 in x.stride(),
            "misaligned": x.data_ptr() % 16,
        }.items()
        if holds
    }
    assert all(x.isfinite().all() for x in xs)
    assert any(x.abs().max() > 1e3 for x in xs) and any(0 < x.abs().max() < 1e-4 for x in xs)
    assert any(x.is_contiguous() and x.numel() > 100 and len(x.unique()) < 10 for x in xs)


def test_ranges_and_sizes_are_inclusive_and_may_name_sizes():
    def f(p: floating[B, V], y: tdsl.int32[B], z: tdsl.float32[B], rate: float, n: int = 9):
        return p

    ranges = {"p": (1e-6, 1), "y": (0, V - 1), "z": (-math.inf, math.inf), "rate": (0.25, 0.5), "n": (1, 2)}
    found = drawn(f, 400, ranges=ranges, sizes={"V": (2, 6), "B": (1, 9)})
    assert {p.shape[1] for p, *_ in found} == {2, 3, 4, 5, 6}
    for p, y, _, rate, n in found:
        assert 1e-6 <= p.double().min() <= p.max() <= 1 and 0 <= y.min() <= y.max() < p.shape[1]
        assert 0.25 <= rate <= 0.5 and n in (1, 2)
    assert any(p.max() == 1 for p, *_ in found)
    assert {"nan", "inf", "-inf"} <= {str(value) for _, _, z, *_ in found for value in z.tolist()}


def test_sizes_meet_the_conditions_that_tracing_found():
    def heads(x: tdsl.float32[B, D], table: tdsl.float32[100, 12], n: T):
        return x.reshape(B, 3, D // 3), table[:n]

    found = drawn(heads, 40)
    assert all(x.shape[1] % 3 == 0 and n <= 100 for x, _, n in found)
    assert len({x.shape[1] for x, _, _ in found}) > 4


@pytest.mark.long
def test_an_ordinary_model_passes_with_the_defaults():
    summary = check(language_model, seed=0, backend="numpy")
    assert summary.examples == 100 and summary.discarded.total() < 50
    assert check(language_model, seed=2, backend="numpy", grad=True, examples=15).examples == 15


def test_small_examples_also_run_on_the_interpreter_unless_a_backend_is_named(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("a GPU runs the Triton kernels itself")

    def halves(x: tdsl.int32[B]):
        return x // 2

    seed(FAULTS["truncating division in Triton"], monkeypatch)
    assert check(halves, examples=6, seed=0, backend="cpu").interpreted == 0
    with pytest.raises(tdsl.NumericsError, match="backend='interpret'"):
        check(halves, examples=20, seed=0)


def test_a_failure_shrinks_to_a_script_that_imports_the_function(tmp_path, monkeypatch):
    (tmp_path / "their_model.py").write_text(
        "import tdsl\nB, = tdsl.dims('B')\n\n@tdsl.jit(backend='numpy')\n"
        "def softmax(x: tdsl.float32[B]):\n    return tdsl.exp(x) / tdsl.sum(tdsl.exp(x))\n"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        with pytest.raises(tdsl.NumericsError, match="overflows float32") as caught:
            check(importlib.import_module("their_model").softmax, seed=0, examples=500)
    del sys.modules["their_model"]
    assert "import their_model" in caught.value.script and len(caught.value.script) < 700
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(tdsl.NumericsError, match="overflows float32"):
        run_script(caught.value.script, tmp_path)


def test_the_script_of_a_local_function_rebuilds_its_graph(tmp_path, monkeypatch):
    def local(xs: tdsl.float32[T, 2 * D], n: tdsl.int64, scale: float = 2.0):
        tdsl.require(scale > 0, 'a message with "quotes"\nand a second line')
        total = tdsl.scan(lambda c, x: (tdsl.sin(c) - x[::2], None), tdsl.zeros(D), xs[:, ::-1])[0]
        return total * scale + tdsl.sum(xs[:n])

    with monkeypatch.context() as patch:
        seed(FAULTS["a wrong gradient rule"], patch)
        with pytest.raises(tdsl.NumericsError, match="the gradient of") as caught:
            check(local, grad=True, seed=0, backend="numpy", ranges={"n": (0, T)})
        with pytest.raises(tdsl.NumericsError, match="the gradient of"):
            run_script(caught.value.script, tmp_path)
    run_script(caught.value.script, tmp_path)


def test_a_wrong_custom_gradient_is_found_at_its_line():
    @tdsl.custom_vjp
    def cube(x):
        return x**3

    cube.defvjp(lambda x: (x**3, x), lambda x, g: (2 * x * x * g,))

    def f(x: tdsl.float32[B]):
        y = cube(tdsl.sin(x))
        return tdsl.tanh(y.astype(tdsl.float16))

    check(f, examples=10, seed=0, backend="numpy")
    with pytest.raises(tdsl.NumericsError, match=r"y = cube\(tdsl.sin\(x\)\)"):
        check(f, seed=0, backend="numpy", grad=True)


def test_against_gets_float64_and_is_the_truth(tmp_path):
    def variance(x: tdsl.float16[B]):
        return tdsl.var(x)

    def truth(x):
        assert x.dtype == np.float64
        return np.var(x)

    check(variance, against=truth, examples=30, seed=0, backend="numpy")
    with pytest.raises(tdsl.NumericsError) as caught:
        check(variance, against=lambda x: np.var(x, ddof=1), seed=0, backend="numpy", sizes={"B": (2, 99)})
    with pytest.raises(tdsl.NumericsError):
        run_script(caught.value.script, tmp_path)


def test_discarding_most_examples_is_an_error_that_says_why():
    def f(x: tdsl.float32[B]):
        tdsl.require(x > 5, "x must be above 5")
        return x

    with pytest.raises(tdsl.ConfigError, match=r"(?s)discarded.*ranges=.*x must be above 5"):
        check(f, examples=20, seed=0, backend="numpy")
    assert not check(f, examples=20, seed=0, backend="numpy", ranges={"x": (6, math.inf)}).discarded.total()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x, {}, "argument x has no spec"),
        (double, {"ranges": {"x": (2, 1)}}, "impossible"),
        (language_model, {"ranges": {"table": (2, 1)}}, "impossible"),
        (language_model, {"ranges": {"tokens": (0.25, 0.75)}}, "holds no int64"),
        (double, {"ranges": {"x": 3}}, r"must be \(least, greatest\)"),
        (double, {"ranges": {"x": (0, V)}}, "V, which is no size of double"),
        (language_model, {"ranges": {"tabel": (0, 1)}}, "Did you mean table"),
        (double, {"sizes": {"b": (0, 1)}}, "Did you mean B"),
        (double, {"sizes": {"B": (3, 2)}}, "impossible"),
        (double, {"examples": 0}, "examples must be"),
        (double, {"against": lambda x: 1 / int("no")}, "against raised ValueError"),
        (double, {"against": lambda x: x[None]}, r"against returns the shapes \[\[1, \d+\]\]"),
    ],
)
def test_bad_input_is_named(function, options, message):
    with pytest.raises(tdsl.Error, match=message) as caught:
        check(function, seed=0, backend="numpy", **options)
    assert not isinstance(caught.value, tdsl.NumericsError)


def test_an_example_gives_the_arguments_that_have_no_spec():
    def example(B, width=3):
        return torch.randn(B, width), {"w": torch.randn(width, 2)}, "tanh"

    @tdsl.jit(example=example)
    def f(x: tdsl.float32[B, D], params, how):
        return getattr(tdsl, how)(x @ params["w"])

    state = torch.get_rng_state()
    assert check(f, examples=12, seed=0, backend="numpy", grad=True).examples == 12
    assert torch.equal(state, torch.get_rng_state())
    found = drawn(f, 60, sizes={"B": (2, 3), "width": 4}, ranges={"x": (0, 1)})
    assert {(*x.shape, *params["w"].shape) for x, params, _ in found} == {(n, 4, 4, 2) for n in (2, 3)}
    assert all(0 <= x.min() <= x.max() <= 1 for x, *_ in found)
    assert len({params["w"].sum().item() for _, params, _ in found}) > 5


def test_an_example_is_checked_where_drawn_arguments_are_refused(tmp_path):
    def f(x: tdsl.float32[B]):
        tdsl.require(tdsl.sum(x) == 200, "x must sum to 200")
        return tdsl.log(tdsl.sum(tdsl.exp(x)))

    def jitted(*values):
        return tdsl.jit(f, backend="numpy", example=lambda: torch.tensor(values))

    assert check(jitted(70.0, 70.0, 60.0), examples=25, seed=0).examples == 25
    with pytest.raises(tdsl.NumericsError, match="overflows float32") as caught:
        check(jitted(150.0, 50.0), seed=0)
    with pytest.raises(tdsl.NumericsError, match="overflows float32"):
        run_script(caught.value.script, tmp_path)


def test_an_example_may_take_any_size_and_fill_any_number_of_arguments():
    def f(x: floating[B], *rest):
        return x * sum(y.sum() for y in rest)

    def example(dtype, **sizes):
        return torch.ones(sizes["B"], dtype=dtype), np.ones(2), torch.ones(3)

    assert check(tdsl.jit(f, example=example), examples=8, seed=0, backend="numpy").examples == 8
    with pytest.raises(tdsl.ConfigError, match="example returns too many"):
        check(tdsl.jit(double, example=lambda: (1, 2)))


def test_check_counts_and_warns_of_what_it_could_not_check():
    def lost(x: tdsl.float32[B]):
        return (x + 1e9) - 1e9

    with pytest.warns(UserWarning, match="that lost gave are unchecked") as caught:
        summary = check(lost, examples=10, seed=0, backend="numpy", sizes={"B": 9}, ranges={"x": (1, 2)})
    assert summary.unchecked > 45 and f"{summary.unchecked} unchecked" in str(summary)
    assert [warning.filename for warning in caught] == [__file__]
    assert check(double, examples=10, seed=0, backend="numpy").unchecked == 0
