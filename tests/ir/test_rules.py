"""Every primitive has its rules, malformed graphs are found, and the manual's new primitive works."""

import ast
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import tdsl
import tdsl.compiler
from tdsl import float32
from tdsl.codegen.lower import lowering_rule
from tdsl.ir import Graph, Hints, Node, control, shaping, sizes
from tdsl.ir import primitives as prims
from tdsl.ir.rules import PRIMITIVES, Rules, primitive
from tdsl.ir.verifier import verify_graph
from tdsl.passes import pipeline
from tdsl.passes.gradient_rules import gradient_rule
from tdsl.runtime.library import library_rule
from tdsl.testing.exported import run_exported

ROOT = Path(__file__).parents[2]
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "tdsl").rglob("*.py")}
MANUAL = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("## Adding an operation")[2]
*STEPS, _ = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
N, T = tdsl.dims("N T")


def test_every_primitive_has_every_rule():
    assert {table.name for table in Rules.tables} >= {"gradient", "batching", "padding", "lowering"}
    for table in Rules.tables:
        for one in filter(table.needs, PRIMITIVES.values()):
            table[one]


@pytest.fixture
def added(own_primitives, tmp_path):
    """Follows the manual, but for the steps that name `without`. Gives the new function."""

    def follow(without="nothing at all"):
        path, names = tmp_path / "manual.py", {}
        path.write_text("\n".join(step for step in STEPS if without not in step))
        exec(compile(path.read_text(), str(path), "exec"), names)
        return names["cummax"]

    return follow


def test_the_manuals_primitive_takes_at_most_six_files():
    assert len(re.findall(r"^\| \d \|", MANUAL, re.MULTILINE)) <= 6


@pytest.mark.parametrize("rule", ["gradient", "padding", "library"])
def test_a_rule_that_is_left_out_is_named(rule, added):
    added(without=f"{rule}_rule")
    with pytest.raises(tdsl.CompileError, match=f"the primitive 'cummax' has no {rule} rule"):
        test_every_primitive_has_every_rule()


@pytest.mark.parametrize(
    "traits, rule",
    [({}, "batching"), ({"along": True}, "padding"), ({"marker": True}, "expansion")],
)
def test_traits_decide_which_rules_are_needed(traits, rule, own_primitives):
    new = primitive("new", prims.same_type, **traits)(None)
    (table,) = (table for table in Rules.tables if table.name == rule)
    assert table.needs(new)
    with pytest.raises(tdsl.CompileError, match=f"'new' has no {rule} rule"):
        table[new]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_library_call_runs_between_kernels_and_under_every_transformation(dtype, added, backend, device):
    cummax = added()

    def program(x, n):
        def step(h, row):
            return cummax(h + cummax(row, 0), 0) / 2, None

        return tdsl.scan(step, x[0], x)[0].sum() + (cummax(x[:, :n] * 2, 1) ** 2).sum()

    def in_torch(x, n):
        h = x[0]
        for row in x:
            h = (h + row.cummax(0).values).cummax(0).values / 2
        return h.sum() + ((x[:, :n] * 2).cummax(1).values ** 2).sum()

    function = tdsl.jit(
        tdsl.value_and_grad(program), specs=(tdsl.floating[T, N], tdsl.int64), backend=backend
    )
    x = (torch.randperm(36).reshape(4, 9) / 16).to(device, dtype)
    exact = x.double().requires_grad_()
    (value := in_torch(exact, 5)).backward()
    torch.testing.assert_close(function(x, 5), (value.to(dtype), exact.grad.to(dtype)))
    assert "library call: cummax" in str(function.lower(x, 5))


def test_a_library_call_is_exported_and_takes_empty_tensors(added, backend, device):
    cummax = added()

    @tdsl.jit(backend=backend)
    def function(x: float32[T, N]):
        return cummax(-x, 1) + 1

    plan = function.lower(float32[3, 4], target="cuda:90")
    for x in (torch.randn(5, 7), torch.randn(0, 7)):
        torch.testing.assert_close(function(x.to(device)).cpu(), (-x).cummax(1).values + 1)
        torch.testing.assert_close(run_exported(plan, (x,), True), (-x).cummax(1).values + 1)


def test_bisect_blames_a_wrong_routine(added):
    cummax = added()
    library_rule("cummax")(lambda x, out, axis: out.copy_(x))
    assert tdsl.testing.bisect(lambda x: cummax(-x, 0) + 1, torch.arange(5.0)).culprit == "cummax"


def test_a_routine_may_err_as_its_problem_is_conditioned(own_primitives):
    one = primitive("solve", lambda node, a, b: [(node.shape, b.shape)], library=True)(
        lambda node, a, b: np.linalg.solve(a, b)
    )

    def solve(a, b):
        return tdsl.Tensor(Node(one, (a.node, b.node), b.node.shape, b.dtype))

    random = torch.Generator().manual_seed(0)
    a, b = (torch.randn(50, columns, generator=random) for columns in (50, 3))
    library_rule("solve")(lambda a, b, out: out.copy_(torch.linalg.solve(a, b)))
    assert tdsl.testing.verify(solve, a, b).unchecked == 0
    with pytest.raises(tdsl.ConfigError, match="solve is not a def that uses only torch"):
        run_exported(tdsl.jit(solve).lower(a, b, target="cuda:90"), (a, b), True)
    library_rule("solve")(lambda a, b, out: out.copy_(torch.linalg.solve(a, b) * 1.02))
    with pytest.raises(tdsl.NumericsError):
        tdsl.testing.verify(solve, a, b)


def test_a_primitive_with_a_lowering_fuses(own_primitives, backend, device):
    one = primitive("mirror", prims.same_type, inline=True, along=True, moves=True)(
        lambda node, x: np.flip(x, node["axis"])
    )

    def mirror(x):
        return Node(one, (x,), x.shape, x.dtype, {"axis": 0})

    @lowering_rule("mirror")
    def _(lowering, node, index, valid):
        return lowering.value(node.args[0], shaping.replaced(index, 0, node.shape[0] - 1 - index[0]), valid)

    gradient_rule("mirror")(lambda node, g: [mirror(g)])
    function = tdsl.jit(
        tdsl.grad(lambda x: (tdsl.Tensor(mirror(tdsl.sin(x).node)) * x).sum()), backend=backend
    )
    x = torch.randn(37, device=device)
    torch.testing.assert_close(function(x), x.sin().flip(0) + x.cos() * x.flip(0))
    assert len(function.lower(x).kernels) == 1


X, Y = (prims.parameter("x", shape, float32) for shape in ((3, 4), (4, 5)))
LOOP = control.scan(lambda carries, slices: (carries, []), [Y], [X], 3)
MALFORMED = {
    "operands of two shapes": prims.elementwise("add", X, Y),
    "operands of two dtypes": prims.elementwise("add", prims.convert(X, tdsl.float16), X),
    "too few operands": prims.elementwise("add", X),
    "a reshape that loses elements": prims.reshape(X, (11,)),
    "a view that converts": replace(prims.permute(X, (1, 0)), dtype=tdsl.int32),
    "a contraction of unequal axes": prims.contract(Y, X, 0, 1),
    "indices that are floats": prims.gather(X, [0], [Y]),
    "a wrong reduced shape": replace(prims.reduce("sum", X, [0]), shape=(3,)),
    "a carry of another type": control.pick(LOOP.on(X, X), 0),
    "another graph's input": prims.elementwise("neg", prims.parameter("z", (), float32)),
    "an input escaped into a body": control.pick(
        replace(LOOP, params={**LOOP.params, "body": replace(LOOP["body"], outputs=(Y,))}), 0
    ),
    "an unbound run-time size": prims.iota(sizes.symbol("n", 0, 9, control.RUNTIME)),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_the_verifier_refuses(fault):
    verify_graph(Graph((X, Y), (prims.contract(X, Y, 0, 1), control.pick(LOOP, 0))))
    with pytest.raises(tdsl.CompileError):
        verify_graph(Graph((X, Y), (MALFORMED[fault],)))


def test_the_verifier_runs_after_every_pass(monkeypatch):
    graphs = []
    monkeypatch.setattr(pipeline, "verify_graph", graphs.append)
    pipeline.optimise(Graph((X,), (X,)), Hints({}))
    assert len(graphs) == len(pipeline.PASSES)


def test_the_passes_match_only_primitives_that_exist():
    named = {
        text.value
        for path, tree in SOURCES.items()
        if path.parent.name in ("passes", "lang", "fp16", "function")
        for test in ast.walk(tree)
        if isinstance(test, ast.Compare) and getattr(test.left, "attr", None) == "op"
        for side in test.comparators
        for text in getattr(side, "elts", [side])
        if isinstance(text, ast.Constant)
    }
    assert len(named) > 30 and named - PRIMITIVES.keys() == set()


def test_no_two_types_have_one_name():
    homes = defaultdict(list)
    for path, tree in SOURCES.items():
        for item in tree.body:
            target = item.targets[0] if isinstance(item, ast.Assign) else getattr(item, "target", item)
            name = getattr(target, "name", getattr(target, "id", "")).lstrip("_")
            if re.fullmatch(r"[A-Z][a-z]\w*", name):
                homes[name].append(path.name)
    assert len(homes) > 150 and {name: files for name, files in homes.items() if len(files) > 1} == {}
