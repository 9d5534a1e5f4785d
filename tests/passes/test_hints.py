"""Symbolic sizes are planned as static ones are, by few plans that `warm` can foresee."""

import itertools
import random

import pytest
import torch
from tuning import cli, folders, forget_binaries  # noqa: F401

import tdsl
from benchmarks.models import MODELS
from benchmarks.workloads import WORKLOADS, gaussian_sum
from tdsl import float32, nn
from tdsl.cli.subject import load
from tdsl.passes import pipeline
from tdsl.testing.exported import run_exported

N, C, D, V = tdsl.dims("N C D V")
CHUNKED = float32[N, C, D], float32[D, V]


def chunked(x, w):
    """The scores of one chunk at a time."""
    return tdsl.scan(lambda total, rows: (total + tdsl.logsumexp(rows @ w, axis=-1).sum(), None), 0.0, x)[0]


def recurrent(x, w):
    def step(h, rows):
        h = tdsl.tanh(h + rows)
        return h, tdsl.logsumexp(h @ w, axis=-1)

    return tdsl.scan(step, x[0], x)[1].sum()


def assert_alike(symbolic, static):
    assert len(symbolic.kernels) == pytest.approx(len(static.kernels), rel=0.1)
    assert symbolic.peak_bytes == pytest.approx(static.peak_bytes, rel=0.1)


@pytest.mark.parametrize("target", ["cpu", "cuda:90"])
@pytest.mark.parametrize("width, words", [(768, 50257), (2560, 32000), (300, 4000), (100, 300)])
@pytest.mark.parametrize("program", [chunked, tdsl.grad(chunked, 1), tdsl.grad(recurrent, 1)])
def test_a_scan_over_chunks_saves_as_much_with_symbolic_sizes(program, width, words, target):
    args = float32[64, 250, width], float32[width, words]
    plans = [tdsl.jit(program, specs=specs).lower(*args, target=target) for specs in (CHUNKED, None)]
    assert_alike(*plans)
    assert (plans[0].peak_bytes < 64 * 250 * words * 4 / 2) == (words > 300)


@pytest.mark.parametrize("heads, width, words", [(12, 80, 8192), (5, 96, 4000), (12, 80, 1000)])
def test_an_axis_that_is_a_product_of_symbols_saves_as_much(heads, width, words):
    def merged(x, w):
        return chunked(x.reshape(*x.shape[:2], w.shape[0]), w)

    args, H = (float32[64, 250, heads, width], float32[heads * width, words]), tdsl.dim("H")
    specs = float32[N, C, H, D], float32[H * D, V]
    assert_alike(*(tdsl.jit(merged, specs=given).lower(*args) for given in (specs, None)))


def test_a_short_reduction_is_costed_by_its_bucket():
    def weighted(x, y):
        return abs(x[:, None] - y[None]).sum(-1) @ y

    args, specs = [float32[4000, 2]] * 2, (float32[N, D], float32[C, D])
    assert_alike(*(tdsl.jit(weighted, specs=given).lower(*args) for given in (specs, None)))


def test_a_difference_of_sizes_in_one_bucket_is_not_taken_for_short():
    def program(x: float32[N], y: float32[C], z: float32[8]):
        return (x[: N - C + 1, None] * z).sum(0)

    plan = tdsl.jit(program).lower(float32[65536], float32[32769], float32[8])
    assert [step.space.kernel.family for step in plan.steps] == ["reduce"]


def test_torchs_autograd_saves_what_suits_the_sizes():
    function = tdsl.jit(recurrent, specs=CHUNKED, backend="numpy")
    for words, saves_scores in ((6, True), (600, False), (7, True)):
        x, w, saved = torch.randn(5, 3, 4), torch.randn(4, words, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x) or x, lambda x: x
        ):
            function(x, w).backward()
        assert any(one.shape == (5, 3, words) for one in saved) == saves_scores
        torch.testing.assert_close(w.grad, tdsl.jit(tdsl.grad(recurrent, 1), backend="numpy")(x, w.detach()))


@pytest.mark.parametrize(
    "row",
    [*WORKLOADS, *(pytest.param(row, marks=pytest.mark.long) for row in MODELS)],
    ids=lambda row: row.name,
)
def test_every_benchmark_row_plans_alike(row):
    def typed(x, size=lambda n: n):
        return (float32 if x.is_floating_point() else tdsl.int64)[tuple(map(size, x.shape))]

    def named(n):  # attention's rows take the root of their heads' width in Python
        return n if n <= 3 or (n == 64 and "attention" in row.name) else tdsl.dim(f"n{n}")

    with torch.device("meta"):
        args = row.make(torch.float32, 1)
    functions = [
        tdsl.jit(row.tdsl, donate=row.donate, specs=specs)
        for specs in (tuple(tdsl.tree_map(lambda x: typed(x, named), args)), None)
    ]
    for target in ("cpu", "cuda:90"):
        assert_alike(*(f.lower(*tdsl.tree_map(typed, args), target=target) for f in functions))


@pytest.mark.long
@pytest.mark.parametrize(
    "program, most", [(lambda x, w: nn.softmax(x * w[:, 0], -1), 3), (chunked, 10)], ids=["rows", "chunks"]
)
def test_fifteen_thousand_shapes_need_a_handful_of_plans_and_compiles(program, most, monkeypatch):
    plans, fused = [], pipeline.fused
    monkeypatch.setattr(pipeline, "fused", lambda *args: plans.append(1) or fused(*args))
    function = tdsl.jit(program, specs=CHUNKED)
    for rows, words in itertools.product(range(17, 47), range(9, 509)):
        function(torch.ones(2, rows, 16), torch.ones(16, words))
    assert len(plans) <= 2 and function.cache_info().compiles <= most


def test_a_plan_depends_on_the_buckets_and_not_on_earlier_calls():
    def plans(order):
        function = tdsl.jit(chunked, specs=CHUNKED)
        lowered = {words: function.lower(float32[9, 30, 16], float32[16, words]) for words in order}
        return {words: [step.space.kernel.key for step in plan.steps] for words, plan in lowered.items()}

    words = [1, 60, 65, 128, 129, 256, 5000]
    found = plans(words)
    assert found == plans(words[::-1])
    assert found[65] == found[128] != found[129] == found[256]


MODEL = """
import tdsl
C, V = tdsl.dims("C V")

def loss(x: tdsl.float32[3, C, 4], w: tdsl.float32[4, V]):
    def step(h, rows):
        return tdsl.tanh(h + rows), tdsl.logsumexp(h @ w, axis=-1)
    return tdsl.scan(step, x[0], x)[1].sum()
"""


@pytest.mark.long
def test_warm_leaves_no_gap_where_the_plan_changes(cli, folders):  # noqa: F811
    (folders.root / "model.py").write_text(MODEL)
    assert cli("warm", "model.py:loss", "C=3", "V=20,40", "--grad", "--budget", "0").status == 0
    forget_binaries()
    frozen = load("model.py:loss").with_options(tune="frozen")
    compiled = torch.compile(lambda x, w: frozen(x, w), backend="aot_eager", dynamic=True, fullgraph=True)
    for words in random.Random(0).sample(range(17, 65), 48):
        x, w = torch.randn(3, 3 + words % 2, 4), torch.randn(4, words)
        for function in (frozen, compiled):
            function(x.requires_grad_(), w.requires_grad_()).backward()
        frozen(x.detach(), w.detach())
    assert frozen.cache_info().compiles == 0


@pytest.mark.parametrize("width", [0, 1, 3, 8, 17, 40])
def test_a_short_reduction_of_symbolic_length_is_not_stored(width, backend, device):
    def distances(x, y):
        return gaussian_sum(tdsl, x, y), tdsl.prod(x[:, None] - y[None], axis=-1).max(0)

    function = tdsl.jit(distances, specs=(float32[N, D], float32[C, D]), backend=backend)
    x, y = (torch.randn(rows, width, device=device) / 4 for rows in (19, 21))
    assert tdsl.testing.verify(function, x, y).unchecked == 0
    assert (function.lower(x, y).peak_bytes < 19 * 21 * 4) == (width <= 32)


def test_an_exported_short_reduction_takes_any_length():
    @tdsl.jit
    def function(x: float32[N, D], y: float32[C, D]):
        return gaussian_sum(tdsl, x, y)

    plan = function.lower(float32[5, 4], float32[6, 4], target="cuda:90")
    for width in (0, 3, 150):
        x, y = torch.randn(5, width) / 8, torch.randn(6, width) / 8
        torch.testing.assert_close(run_exported(plan, (x, y), True), gaussian_sum(torch, x, y))


@pytest.mark.parametrize("lengths", [(0, 5, 0, 2500, 1), (1024, 16, 2048, 32, 0)])
def test_maps_of_symbolic_lengths_share_a_launch(lengths, backend, device):
    @tdsl.jit(specs=[[float32[size] for size in tdsl.dims("a b c d e")]], backend=backend, donate=0)
    def function(xs):
        return [2 * x + 1 for x in xs]

    xs = [torch.randn(length, device=device) for length in lengths]
    expected = [2 * x + 1 for x in xs]
    assert len(function.lower(xs).kernels) == 1
    if backend == "interpret":
        plan = function.lower([float32[7]] * 5)
        torch.testing.assert_close(run_exported(plan, ([x.clone() for x in xs],), True), expected)
    torch.testing.assert_close(function(xs), expected)
