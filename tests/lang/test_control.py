"""scan and cond, with their gradients."""

import numpy as np
import pytest
import torch
from differences import assert_trees_close, check_compiled, check_gradients, lowered, on, optimised, randn

import tdsl
from tdsl.ir import control

T, B, D = tdsl.dims("T B D")
XS, H, W = randn(5, 2, 3), randn(2, 3), randn(3, 3) / 2
SPECS = tdsl.floating[T, B, D], tdsl.floating[B, D], tdsl.floating[D, D]


def rnn(xs, h, w, reverse=False):
    def step(h, x):
        h = tdsl.tanh(h @ w + x @ w.T)
        return h, {"h": h, "energy": tdsl.sum(h * h)}

    return tdsl.scan(step, h, xs, reverse=reverse)


def nested(xs, h, w):
    def outer(h, x):
        row, ys = tdsl.scan(
            lambda row, item: (tdsl.sin(row @ w) * item, row + h[0]), x[0], x * h, reverse=True
        )
        return h / 2 + row, ys

    return tdsl.scan(outer, h, xs)


def branching(xs, h, w):
    def step(h, x):
        def loop():
            return tdsl.scan(lambda h, _: (tdsl.tanh(h @ w), None), h, length=2)[0]

        return tdsl.cond(x[0, 0] > 0, lambda: h * tdsl.sqrt(x[0, 0]), loop), h

    return tdsl.scan(step, h, xs)


def odd_carries(xs, h, w):
    """Carries that swap, are never read, never change, or count."""

    def step(carry, x):
        a, b, _, weights, count = carry
        return (b, tdsl.sin(a @ weights) + x * count, x, weights, count + 1), (x, h)

    (a, _, last, weights, _), ys = tdsl.scan(step, (h, h, h, w, 0), xs)
    return a, last, weights, ys


PROGRAMS = [rnn, lambda *args: rnn(*args, reverse=True), nested, branching, odd_carries]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 5])
def test_scan_is_a_python_loop(length, reverse):
    h, hs = H, np.zeros((length, 2, 3))
    for t in range(length)[:: -1 if reverse else 1]:
        h = hs[t] = np.tanh(h @ W + XS[t] @ W.T)

    def function(xs, h, w):
        return rnn(xs, h, w, reverse)

    expected = h, hs, (hs**2).sum((1, 2))
    assert_trees_close(tdsl.jit(function, specs=SPECS).reference(XS[:length], H, W), expected)
    assert_trees_close(lowered(function, XS[:length], H, W, specs=SPECS), expected)


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_of_loops_and_branches_agree_with_finite_differences(program):
    check_gradients(program, XS, H, W, specs=SPECS)
    check_gradients(program, XS[:0], H, W, specs=SPECS, order=1)


def with_gradient(program):
    def loss(*args):
        return sum(tdsl.sum(y * y) for y in tdsl.tree_leaves(program(*args)))

    return tdsl.value_and_grad(loss, (0, 1, 2))


@pytest.mark.parametrize("program", [nested, branching])
def test_compiled_nested_control_matches_the_reference(backend, device, program):
    check_compiled(with_gradient(program), (XS[:3], H, W), backend, device, specs=SPECS)


def test_one_compiled_loop_serves_every_length(backend, device):
    function, counts, loops = tdsl.jit(with_gradient(rnn), specs=SPECS, backend=backend), [], set()
    for length in (3, 0, 5, 4):
        args = on(device, (XS[:length], H, W))
        kernels = function.lower(*args).kernels
        loops.add(tuple(kernel.source for kernel in kernels if kernel.step.space.kernel.family == "loop"))
        assert_trees_close(function(*args), function.reference(*args), 2e-5)
        counts.append(function.cache_info())
    assert list(map(len, loops)) == [2] and counts[2] == counts[3] and counts[3].traces == 1
    # On a GPU the sums over all the steps get tiles to suit each power-of-two bucket of lengths.
    assert backend == "triton" or counts[1] == counts[2]


def test_memory_of_a_gradient_is_linear_in_the_length():
    function = tdsl.jit(with_gradient(rnn), specs=SPECS)
    short, long = (
        function.lower(tdsl.float32[n, 16, 64], tdsl.float32[16, 64], tdsl.float32[64, 64], target="cpu")
        for n in (100, 1000)
    )
    assert len(long.kernels) < 20
    assert long.peak_bytes <= 10 * short.peak_bytes


def test_the_forward_loop_runs_once_and_weights_in_a_carry_are_not_stacked():
    graph = optimised(tdsl.jit(with_gradient(odd_carries)).trace(XS, H, W))
    assert [node["reverse"] for node in graph.nodes if node.op == "scan"] == [False, True]
    assert not any(node.shape == (5, 3, 3) for node in graph.nodes if node.op == "pick")


def test_a_float16_carry_is_not_rounded_between_steps(backend, device):
    total = tdsl.jit(lambda xs: tdsl.scan(lambda c, x: (c + x, None), 2048.0, xs)[0], backend=backend)
    found = total(torch.full((8,), 0.5, dtype=torch.float16, device=device))
    assert (found.item(), found.dtype) == (2052, torch.float16)


def test_python_numbers_in_a_carry_take_the_dtype_that_the_step_gives_them():
    def function(xs):
        return tdsl.scan(
            lambda c, x: ((c[0] + x, c[0], c[2] + 1, c[3] * 0.5, False), 7), (0, 0.0, 0, 1, True), xs
        )

    graph = tdsl.jit(function).trace(tdsl.float64[3])
    assert [str(node.dtype) for node in graph.outputs] == [
        "float64",
        "float64",
        "int64",
        "float32",
        "bool",
        "int64",
    ]
    assert_trees_close(tdsl.jit(function).reference(np.arange(3.0)), [3, 1, 3, 0.125, False, np.full(3, 7)])


def test_scan_and_cond_run_outside_a_trace():
    assert tdsl.scan(lambda c, x: (c + x, c), 0, torch.arange(4))[1].tolist() == [0, 0, 1, 3]
    assert tdsl.cond(torch.tensor(0), tdsl.square, tdsl.negative, torch.tensor(3)).item() == -3


def test_only_the_branch_taken_can_fail_or_give_nan(backend, device):
    def loss(x, table, index):
        def risky():
            def step(total, i):
                return total + table[i], None

            return tdsl.sum(tdsl.log(x) @ table) + tdsl.scan(step, table[index], index + tdsl.arange(2))[0]

        return tdsl.cond(x[0] > 0, risky, lambda: 2 * x[0])

    function = tdsl.jit(tdsl.value_and_grad(loss, (0, 1)), backend=backend)
    x, table = torch.tensor([-1.0, 0, 1], device=device), torch.ones(3, device=device)
    assert_trees_close(function(x, table, torch.tensor(9)), [-2, np.array([2, 0, 0]), np.zeros(3)])
    with pytest.raises(tdsl.CheckError, match=r"table\[i\]"):
        function(table, table, torch.tensor(2))


def test_a_requirement_in_a_loop_holds_although_nothing_reads_the_loop(backend, device):
    @tdsl.jit(backend=backend)
    def function(xs):
        tdsl.scan(lambda total, x: (total + x, tdsl.require(total < 3, "too much")), 0, xs)
        return xs

    assert function(torch.tensor([1, 1, 9], device=device)).tolist() == [1, 1, 9]
    with pytest.raises(tdsl.CheckError, match="too much"):
        function(torch.tensor([1, 9, 1], device=device))


def test_no_cond_reaches_a_back_end():
    assert not control.contains(optimised(tdsl.jit(with_gradient(branching)).trace(XS, H, W)), "cond")


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x: tdsl.scan(lambda c, r: (c + r, None), 0.0, x), tdsl.ShapeError, r"returns: float64\[3\]"),
        (
            lambda x: tdsl.scan(lambda c, r: ([c[0][1:]], None), [x], x),
            tdsl.ShapeError,
            r"type of carry\[0\]",
        ),
        (lambda x: tdsl.scan(lambda c, r: (c > r, None), x[0], x), tdsl.DTypeError, "astype"),
        (lambda x: tdsl.scan(lambda c, r: ((c, c), None), [x], x), tdsl.TraceError, "differ at carry"),
        (lambda x: tdsl.scan(lambda c, r: c, x, x), tdsl.TraceError, r"\(carry, y\)"),
        (lambda x: tdsl.scan(lambda c, r: (c, r), x), tdsl.TraceError, "xs or a length"),
        (lambda x: tdsl.scan(lambda c, r: (c, r), x, (x, x.T)), tdsl.ShapeError, r"2 steps .* xs\[1\]"),
        (lambda x: tdsl.scan(lambda c, r: (c, r), x, x[0, 0]), tdsl.ShapeError, "first axis"),
        (lambda x: tdsl.scan(lambda c, r: (c, r), x, length=-1), tdsl.ShapeError, "negative"),
        (lambda x: tdsl.scan(lambda c, r: (c, r), x, length=x.argmax()), tdsl.ShapeError, r"\[:n\]"),
        (lambda x: tdsl.cond(x > 0, tdsl.sin, tdsl.cos, x), tdsl.ShapeError, "tdsl.where"),
        (lambda x: tdsl.cond(True, tdsl.sin, tdsl.sum, x), tdsl.ShapeError, r"if_false: float64\[\]"),
        (lambda x: tdsl.cond(True, tdsl.sum, tdsl.argmax, x), tdsl.DTypeError, "disagree"),
        (lambda x: tdsl.cond(True, x, x), tdsl.TraceError, "must be a function"),
    ],
)
def test_mistakes_are_reported_at_their_line(mistake, error, words):
    with pytest.raises(error, match=words) as caught:
        tdsl.jit(mistake).trace(H)
    assert caught.value.location.file == __file__
