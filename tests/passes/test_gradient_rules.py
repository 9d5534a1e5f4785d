"""Every gradient rule, against finite differences in float64, to the second order."""

import numpy as np
import pytest
import torch
from differences import check_compiled, check_gradients, optimised, randn

import tdsl
from tdsl.ir import control, grouped
from tdsl.ir import primitives as prims
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.rules import PRIMITIVES
from tdsl.passes.gradient_rules import gradient_rule

X, Y = randn(3, 4), randn(3, 4, seed=1)
UNIT = 0.1 + 0.4 * (1 + np.tanh(X))
ZEROS = X * [[1, 1, 1, 1], [1, 0, 1, 1], [0, 1, 0, 1]]
ROWS, ENDS = np.array([2, 0, 2, -1]), np.array([2, 2, 3])


def primitive(constructor, *first, **params):
    return lambda *xs: tdsl.Tensor(constructor(*first, *(x.node for x in xs), **params))


FLOAT_OPS = {
    name: (primitive(prims.elementwise, name), *(UNIT + (name == "acosh"), Y, X)[: kind.arity])
    for name, kind in ELEMENTWISE.items()
    if "float" in kind.kinds and not kind.compares and name != "where"
}
CASES = {
    **FLOAT_OPS,
    "abs of both signs": (tdsl.abs, X),
    "copysign of both signs": (tdsl.copysign, X, Y),
    "constant powers": (
        lambda x: [primitive(prims.elementwise, "pow")(x, tdsl.full_like(x, p)) for p in (0, 2, 3)],
        ZEROS,
    ),
    "constant factors": (lambda x: [x * 3, x / 4, 2 / x, 2.0**x], UNIT),
    "where": (lambda x, y: tdsl.where(x > y, x * y, y), X, Y),
    "convert": (lambda x: x.astype(tdsl.float64) * tdsl.arange(4), X),
    "barrier": (primitive(control.barrier), X),
    "reshape and permute": (lambda x: x.reshape(2, 3, 2).transpose(2, 0, 1), X),
    "broadcast": (lambda x, y: x[:, None, :1] * y[0], X, Y),
    "slice": (lambda x: [x[1:, ::2], x[::-1, 3:0:-2], x[0]], X),
    "skewed slice": (primitive(prims.slice_axis, axis=0, start=0, size=3, step=2, skew=3), randn(9, 2)),
    "pad": (lambda x: tdsl.pad(x, ((1, 2), (0, 1)), constant_values=3), X),
    "pad that drops": (primitive(prims.pad_axis, axis=0, start=-2, size=5, step=2, skew=1), X),
    "backward pad that drops": (primitive(prims.pad_axis, axis=1, start=4, size=4, step=-2), X),
    "concatenate": (lambda x, y: tdsl.concatenate([x, y, x], axis=1), X, Y),
    "concat of many": (lambda x, y: tdsl.concat([x, y * 2, x[:, :1], y, x], axis=1), X, Y),
    "gather": (lambda x, i: [x[i], x[:, i], x[i, i], x[i[0]], x[i[:, None], i[None]]], X, ROWS),
    "gather in each row": (lambda x, i: [x[i, tdsl.arange(4)], x[tdsl.arange(3), i[:3]]], X, ROWS),
    "gather of a diagonal": (lambda x: [x[tdsl.arange(3), tdsl.arange(3)], x[tdsl.arange(2)]], X),
    "take along an axis": (
        lambda x, i: tdsl.take_along_axis(x, i, axis=1),
        randn(2, 3, 2),
        ROWS.reshape(2, 1, 2),
    ),
    "scatter add": (lambda x, y, i: x.at[:, i].add(y), X, Y, ROWS),
    "scatter set": (lambda x, y: x.at[1:, ::2].set(y[:2, :2]), X, Y),
    "scatter set of repeats": (lambda x, y, i: x.at[:, i].set(y), X, Y, ROWS),
    "scatter of extremes": (lambda x, y, i: [x.at[:, i].max(y), x.at[:, i].min(y)], X, Y, ROWS),
    "scatter of products with zeros": (lambda x, y, i: x.at[:, i].multiply(y), Y, ZEROS, ROWS),
    "sum": (lambda x: [x.sum(), x.sum(0), x.mean(1)], X),
    "max and min": (lambda x: [x.max(), x.max(0), x.min(1)], X),
    "prod with zeros": (lambda x: [x.prod(), x.prod(0), x.reshape(3, 2, 2).prod((0, 2))], ZEROS),
    "cumulative sum": (lambda x: [x.cumsum(0), x.cumsum(1)], X),
    "cumulative prod with zeros": (lambda x: [tdsl.cumulative_prod(x, axis=a) for a in (0, 1)], ZEROS),
    "contract": (lambda x, y: [x @ y.T, x[0] @ y[0], x @ y[0]], X, Y),
    "contract of many axes": (
        primitive(prims.contract, batch=1, inner=2),
        randn(2, 3, 1, 2, 4),
        randn(2, 2, 4, 5, 3),
    ),
    "grouped rows": (primitive(grouped.grouped_rows), X.T, randn(3, 3, 2), ENDS),
    "grouped sums": (primitive(grouped.grouped_sums), X, randn(4, 2), ENDS),
    "convolve": (lambda x, w: tdsl.nn.conv1d(x, w, None, 2, 1, 2, 2) / 4, randn(2, 4, 7), randn(6, 2, 3)),
    "windows": (lambda x: tdsl.nn.sum_pool2d(x, (3, 1), 2, (1, 0)), randn(1, 5, 4)),
    "first max": (lambda x: tdsl.nn.max_pool2d(x[None], 2, 1, 1), X),
}


def test_every_rule_that_can_give_a_gradient_has_a_case():
    """Loops, branches and attention have tests of their own."""
    met = {node.op for function, *args in CASES.values() for node in tdsl.jit(function).trace(*args).nodes}
    elsewhere = {
        "mark",
        "saved",
        "attend",
        "attend_statistic",
        *(name for name, one in PRIMITIVES.items() if one.result),
    }
    rules = gradient_rule.named
    assert {op for op, rule in rules.items() if rule is not rules["const"]} - elsewhere <= met


@pytest.mark.parametrize("name", CASES)
def test_gradient_agrees_with_finite_differences(name):
    check_gradients(*CASES[name])


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_zero_cotangent_stays_zero_through_non_finite_values(name):
    function, *args = FLOAT_OPS[name]
    awkward = np.meshgrid(*[np.array([0, -1, 1, np.inf, -np.inf, np.nan])] * len(args))

    def masked(keep, *xs):
        return tdsl.sum(tdsl.where(keep, function(*xs), 0))

    gradient = tdsl.jit(tdsl.grad(masked, tuple(range(1, len(args) + 1))))
    for found in gradient.reference(np.zeros(awkward[0].shape, bool), *awkward):
        assert (found == 0).all()


@pytest.mark.parametrize("reduction", [tdsl.max, tdsl.prod, tdsl.cumulative_prod, tdsl.logsumexp])
def test_zero_cotangent_stays_zero_through_reductions(reduction):
    gradient = tdsl.jit(tdsl.grad(lambda x: reduction(x, axis=1)[0].sum()))
    assert gradient.reference(np.array([[1, 2], [np.nan, np.inf]]))[1].tolist() == [0, 0]


def test_max_and_min_share_the_gradient_among_ties():
    def extremes(x):
        return tdsl.max(x) + 10 * tdsl.sum(tdsl.minimum(x, 1))

    assert tdsl.jit(tdsl.grad(extremes)).reference(np.array([2.0, 2, 1, 0])).tolist() == [0.5, 0.5, 5, 10]


def test_second_derivative_is_right_where_the_cotangent_is_zero():
    second = tdsl.grad(tdsl.grad(lambda x: tdsl.square(tdsl.sin(x))))
    assert tdsl.jit(second).reference(np.array(0.0)) == 2


def test_picking_one_element_of_each_row_needs_no_scatter():
    gradient = tdsl.jit(tdsl.grad(lambda x, i: tdsl.sum(x[tdsl.arange(3), i])))
    assert not control.contains(optimised(gradient.trace(X, ROWS[:3]), "expand_gradients"), "scatter")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_elementwise_gradients_match_the_reference(backend, device, dtype):
    def gradients(*args):
        return [
            tdsl.grad(lambda xs, f=f: tdsl.sum(f(*xs)))([args[0] + (name == "acosh"), *args[1 : len(own)]])
            for name, (f, *own) in FLOAT_OPS.items()
        ]

    check_compiled(gradients, (UNIT, Y, X), backend, device, dtype)


def test_compiled_structural_gradients_match_the_reference(backend, device):
    names = ["slice", "pad that drops", "gather", "scatter set of repeats", "max and min", "cumulative sum"]
    names += ["cumulative prod with zeros"]

    def gradients(arguments):
        def loss(name, *args):
            return sum(tdsl.sum(y * y) for y in tdsl.tree_leaves(CASES[name][0](*args)))

        return [tdsl.grad(loss, 1)(name, *args) for name, args in zip(names, arguments)]

    check_compiled(gradients, ([CASES[name][1:] for name in names],), backend, device)
