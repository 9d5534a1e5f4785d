"""What leaves a loop, what stays, and that the values do not change."""

import numpy as np
import pytest
from differences import assert_trees_close, lowered, optimised, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import tdsl


def loops(function, *args):
    graph = optimised(tdsl.jit(function).trace(*args), "hoist_loops")
    return [node for node in graph.nodes if node.op == "scan"]


def count(loop, op):
    return sum(node.op == op for node in loop["body"].nodes)


def language_model(params, tokens):
    table, w_in, w_h, bias, w_out = params

    def step(h, token):
        z, n = tdsl.split(table[token] @ w_in + h @ w_h + bias, 2, axis=-1)
        h = h + tdsl.sigmoid(z) * (tdsl.tanh(n) - h)
        return h, h @ w_out.T

    return tdsl.sum(tdsl.scan(step, tdsl.zeros((2, 4), dtype=table.dtype), tokens)[1] ** 2)


MODEL = [randn(7, 3), randn(3, 8), randn(4, 8), randn(8), randn(5, 4)], np.arange(12).reshape(6, 2) % 7


def test_only_the_recurrence_stays_in_a_loop_and_in_its_gradient():
    function = tdsl.value_and_grad(language_model)
    forward, backward = loops(function, *MODEL)
    for loop in forward, backward:
        assert (count(loop, "contract"), loop["body"].effects) == (1, ())
        assert not any(count(loop, op) for op in ("gather", "scatter", "reduce"))
    assert_trees_close(lowered(function, *MODEL), tdsl.jit(function).reference(*MODEL))


def test_the_gradient_of_a_loop_repeats_no_contraction():
    graph = optimised(tdsl.jit(tdsl.value_and_grad(language_model)).trace(*MODEL))
    bodies = [graph, *(node["body"] for node in graph.nodes if node.op == "scan")]
    assert sum(node.op == "contract" for body in bodies for node in body.nodes) == 3 * 3


def test_a_hoisted_check_still_fails():
    with pytest.raises(tdsl.CheckError, match=r"table\[token\]"):
        lowered(language_model, MODEL[0], MODEL[1] + 1)


def test_elementwise_work_stays_in_the_loop():
    def recurrence(xs):
        return tdsl.scan(lambda h, x: (h * tdsl.sigmoid(x) + x, tdsl.tanh(h)), xs[0], xs)

    (loop,) = loops(recurrence, randn(5, 3))
    assert count(loop, "sigmoid") == count(loop, "tanh") == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda w, state, x: (state + tdsl.logsumexp(x @ w), None),  # chunks of a large loss
        lambda w, state, x: (tdsl.sin(state), tdsl.sum(state * state)),  # a large state, a small result
        lambda w, state, x: (tdsl.sin(state), state[0]),
    ],
)
def test_a_loop_that_saves_memory_goes_on_saving_it(step):
    def function(w, xs):
        return tdsl.scan(lambda state, x: step(w, state, x), w[0], xs)

    graph = optimised(tdsl.jit(function).trace(randn(2, 500), randn(100, 2)), "hoist_loops")
    assert max(node.size for node in graph.nodes) <= 1000


def test_a_sum_over_something_large_stays_in_the_step():
    def function(points, xs):
        return tdsl.scan(lambda total, x: (total + tdsl.exp(x[:, None] - points).sum(), None), 0.0, xs)[0]

    (loop,) = loops(function, randn(500), randn(100, 2))
    assert [carry.shape for carry in loop.args[: loop["carries"]]] == [()]


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b.T,
    lambda a, b: tdsl.tanh(a) * b,
    lambda a, b: a @ b / 2,
    lambda a, b: tdsl.einsum("ij,ij->i", a, b)[:, None] + 0 * a,
    lambda a, b: tdsl.broadcast_to(a.sum(0), (2, 2)),
    lambda a, b: tdsl.pad(a[:1], ((1, 0), (0, 0)), constant_values=1),
    lambda a, b: a[::-1].reshape(4).cumsum(0).reshape(2, 2),
    lambda a, b: a[tdsl.argmax(tdsl.sin(b + tdsl.arange(2)), axis=1)],
    lambda a, b: a.at[tdsl.argmin(b + tdsl.arange(2), axis=1)].add(b),
]
picks = st.integers(0, 30)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), picks, picks), max_size=7),
    st.tuples(picks, picks, picks),
    st.booleans(),
    st.integers(0, 3),
)
def test_hoisting_keeps_the_values_of_random_loops(steps, results, reverse, length):
    def loss(h, w, xs):
        def step(carry, x):
            values = [carry[0], w, x]
            for operation, a, b in steps:
                values.append(operation(values[a % len(values)], values[b % len(values)]))
            h, term, y = (values[-1 - i % len(values)] for i in results)
            return (tdsl.tanh(h), carry[1] + term), y

        outputs = tdsl.tree_leaves(tdsl.scan(step, (h, w), xs, reverse=reverse))
        return sum(tdsl.sum(tdsl.sin(y)) for y in outputs), outputs

    args = randn(2, 2), randn(2, 2, seed=1), randn(length, 2, 2)
    for function in loss, tdsl.grad(loss, (0, 1, 2), has_aux=True):
        assert_trees_close(lowered(function, *args), tdsl.jit(function).reference(*args), 1e-9)
