"""Slices whose size comes from a tensor."""

import numpy as np
import pytest
import torch
from differences import assert_trees_close, check_gradients, lowered, on, randn

import tdsl
from tdsl import nn

N, M = tdsl.dims("N M")
X, Y = randn(6, 3), randn(8, 3)
SPECS = tdsl.float64[N, 3], tdsl.float64[M, 3], None


def store(xp, table, index, rows):
    if xp is tdsl:
        return table.at[index].set(rows)
    table = table.copy()
    table[index] = rows
    return table


def summary(xp, x):
    """A number that depends on the order and the count of the elements."""
    flat = xp.reshape(x, (-1,))
    return xp.sum(flat * xp.cos(xp.arange(flat.shape[0]) + 0 * flat)) + flat.shape[0]


# Each runs on NumPy too, which gives the truth.
PROGRAMS = {
    "reductions": lambda xp, x, y, n: [x[:n].sum(0), x[:n].prod(0), x[: n + 1].max(0), x[: n + 1].mean()],
    "two tensors": lambda xp, x, y, n: xp.sum(x[:n] * y[:n], axis=0),
    "contraction": lambda xp, x, y, n: x[:n].T @ xp.exp(y[1 : n + 1]),
    "square": lambda xp, x, y, n: summary(xp, x[:n] @ y[:n].T),
    "tail": lambda xp, x, y, n: summary(xp, x[n:]),
    "middle": lambda xp, x, y, n: summary(xp, y[n // 2 : n, 1:]),
    "step": lambda xp, x, y, n: summary(xp, y[:n:2].T),
    "flip and cumsum": lambda xp, x, y, n: summary(xp, xp.cumsum(x[:n][::-1], axis=0)),
    "concatenate": lambda xp, x, y, n: summary(xp, xp.concatenate([x[:n], y[:2], x[n:]])),
    "slice of a slice": lambda xp, x, y, n: summary(xp, x[: n + 1][1:]) + x[: n + 1][-1],
    "gather": lambda xp, x, y, n: summary(xp, y[: n + 1][xp.argmax(x[: n + 1], axis=0)]),
    "scatter": lambda xp, x, y, n: store(xp, y, slice(None, n), 2 * x[:n]),
    "equal by a check": lambda xp, x, y, n: summary(xp, xp.concatenate([x[:n], y[:1]]) * y[: n + 1]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_those_of_numpy(name):
    def program(x, y, n):
        return PROGRAMS[name](tdsl, x, y, n)

    for n in (0, 1, 3, 5):
        expected = PROGRAMS[name](np, X, Y, n)
        assert_trees_close(tdsl.jit(program, specs=SPECS).reference(X, Y, np.array(n)), expected)
        assert_trees_close(lowered(program, X, Y, np.array(n), specs=SPECS), expected)
    check_gradients(program, X, Y, np.array(3), specs=SPECS, order=1)


def growing(x, y, n):
    def step(carry, row):
        table, count = carry
        weights = nn.softmax(table[:count] @ row, -1)
        return (table.at[count].set(tdsl.tanh(weights @ table[:count])), count + 1), weights.max()

    (table, _), peaks = tdsl.scan(step, (x, n), y[:3])
    return table, peaks


def loop_over_a_slice(x, y, n):
    def step(h, row):
        tdsl.require(tdsl.isfinite(row), "only true rows are checked")
        return tdsl.tanh(h + row * tdsl.sum(y[:n], 0)), h

    h, hs = tdsl.scan(step, y[0], x[:n], reverse=True)
    return h, summary(tdsl, hs)


def in_a_branch(x, y, n):
    return tdsl.cond(n > 9, lambda: x[: n + 20].sum(), tdsl.checkpoint(lambda: tdsl.sin(x[:n] * y[:n]).sum()))


def windows(x, y, n):
    image = x[: n + 1].T
    return [summary(tdsl, z) for z in (nn.conv1d(image, y[None, :2].mT), nn.avg_pool1d(image, 2, padding=1))]


@pytest.mark.parametrize("program", [growing, loop_over_a_slice, in_a_branch, windows])
def test_run_time_sizes_have_gradients_in_loops_branches_and_windows(program):
    check_gradients(program, X, Y, np.array(2), specs=SPECS)


def test_what_lies_past_the_size_has_no_effect(backend, device):
    def loss(x, y, n):
        return tdsl.sum(tdsl.log(x[:n] ** 2) @ y[:n].T) + tdsl.sum(loop_over_a_slice(x, y, n)[0])

    function = tdsl.jit(tdsl.value_and_grad(loss, (0, 1)), backend=backend)
    for n in (0, 4):
        x = np.where(np.arange(6)[:, None] < n, X, np.nan)
        expected = function.reference(*on(device, (X, Y, n)))
        assert_trees_close(function(*on(device, (x, Y, n))), expected, 2e-5)


@pytest.mark.parametrize("n", [7, -7])
def test_a_bound_out_of_range_is_an_error(backend, device, n):
    with pytest.raises(tdsl.CheckError, match="does not fit"):
        tdsl.jit(lambda x, n: x[:n].sum(), backend=backend)(torch.ones(6, device=device), torch.tensor(n))


def test_a_negative_bound_cannot_make_unequal_sizes_pass_for_equal():
    with pytest.raises(tdsl.CheckError, match="differs in size"):
        lowered(lambda x, y, n: tdsl.sum(x[:n] * y[:n]), X, Y, np.array(-1))


def smuggled(x, n):
    box = []
    tdsl.scan(lambda _, row: (box.append(x[:n]), None), None, x)
    return box[0].sum()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (smuggled, "has escaped"),
        (lambda x, n: x[:n], "run time"),
        (lambda x, n: tdsl.scan(lambda c, _: (c[:n], None), x, length=2)[0], "cannot reach the carry"),
        (lambda x, n: tdsl.scan(lambda c, _: (c, None), x[:n], length=2)[0].sum(), "cannot reach the carry"),
        (lambda x, n: tdsl.scan(lambda i, _: (i + 1, x[:i]), n, length=2)[1].sum(), "cannot reach the ys"),
        (lambda x, n: tdsl.cond(n > 0, lambda: x[:n], lambda: x[:n]).sum(), "result of a cond"),
        (lambda x, n: tdsl.sum(x[:n] + x[n:]), "equal"),
    ],
)
def test_a_run_time_size_cannot_escape_or_pass_for_another(mistake, words):
    with pytest.raises(tdsl.ShapeError, match=words) as caught:
        tdsl.jit(mistake).trace(X, np.array(2))
    assert caught.value.location.file == __file__
