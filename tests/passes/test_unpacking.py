"""Quantised weights are widened inside the contractions that read them, and never stored wide."""

import re

import numpy as np
import pytest
import torch
from comparing import assert_close, run, sample
from quantised import FORMS, in_numpy, weights

import tdsl
from tdsl.ir import dtypes

ROWS, COLUMNS = 512, 1024
each_form = pytest.mark.parametrize("form", FORMS)


def once(x, w, unpack):
    return x @ unpack(w).T


def shared(x, w, unpack):
    """As tied embeddings are, and a weight that a gradient reads again."""
    matrix = unpack(w)
    first = (x + matrix[tdsl.argmax(x[:, :8], -1)]) @ matrix.T
    return first, tdsl.grad(lambda x: tdsl.tanh(x @ matrix.T).sum())(x)


def turn(x, matrix):
    return tdsl.tanh(x @ matrix.T / 16) @ matrix


def in_a_scan(x, w, unpack):
    return tdsl.scan(lambda x, _: (turn(x, unpack(w)), None), x, length=3)[0]


def before_a_scan(x, w, unpack):
    matrix = unpack(w)
    return tdsl.scan(lambda x, _: (turn(x, matrix), None), x, length=3)[0]


def in_a_while_loop(x, w, unpack):
    return tdsl.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, turn(s[1], unpack(w))), (0, x))[1]


def in_a_branch_of_a_loop(x, w, unpack):
    def step(x, n):
        return tdsl.cond(n > 0, lambda: turn(x, unpack(w)), lambda: x), None

    return tdsl.scan(step, x, tdsl.arange(4))[0]


def layers(x, stacked, unpack):
    return tdsl.scan(lambda x, w: (turn(x, unpack(w)), None), x, stacked)[0]


def layers_unpacked_first(x, stacked, unpack):
    return tdsl.scan(lambda x, matrix: (turn(x, matrix), None), x, tdsl.vmap(unpack)(stacked), reverse=True)[
        0
    ]


LOOPS = [in_a_scan, before_a_scan, in_a_while_loop, in_a_branch_of_a_loop]
STACKED = [layers, layers_unpacked_first]


def planned(use, form, rows, target, dtype=torch.float16):
    w = weights(ROWS, COLUMNS, dtype, (3,) if use in STACKED else ())
    function = tdsl.jit(lambda x, w: use(x, w, lambda w: FORMS[form](tdsl, w)))
    return function.lower(dtypes.lookup(dtype)[rows, COLUMNS], w, target=target)


def assert_stores_no_weight(plan):
    assert plan.peak_bytes < ROWS * COLUMNS


@each_form
@pytest.mark.parametrize("rows, target", [(1, "cpu"), (24, "cpu"), (1, "cuda:90"), (24, "cuda:90")])
def test_unpacking_and_the_contraction_are_one_kernel(form, rows, target):
    plan = planned(once, form, rows, target)
    assert [step.space.kernel.family for step in plan.steps] == ["contract"]
    assert_stores_no_weight(plan)


@each_form
def test_one_row_on_a_cpu_is_read_along_its_vectors(form):
    (kernel,) = planned(once, form, 1, "cpu").kernels
    assert set(re.findall(r"gather_\w+\((?:\w+, )?(\w+_ptr)", kernel.source)) <= {
        "x_ptr"
    }  # once for many rows


@each_form
def test_no_reader_stores_the_wide_weight(form):
    assert_stores_no_weight(planned(shared, form, 2, "cuda:90"))


@pytest.mark.parametrize("use", [*LOOPS, *STACKED])
@pytest.mark.parametrize(
    "form, target",
    [("int8 by row", "cpu"), ("float8 by group", "cuda:90"), ("table", "cpu"), ("eight parts", "cuda:90")],
)
def test_no_loop_stores_the_wide_weight(use, form, target):
    assert_stores_no_weight(planned(use, form, 2, target))


def test_an_experts_weights_are_unpacked_where_they_are_read():
    def experts(x, w):
        stack = tdsl.vmap(lambda w: FORMS["stacked"](tdsl, w))(w).mT
        chosen = tdsl.argmax(x[:, :3], -1)
        return tdsl.nn.grouped_mm(x, stack, offs=tdsl.asarray([1, 1, 4])), (x[:, None] @ stack[chosen])

    for target in ("cpu", "cuda:90"):
        assert_stores_no_weight(
            tdsl.jit(experts).lower(sample(4, COLUMNS), weights(ROWS, COLUMNS, layers=(3,)), target=target)
        )


def test_torchs_autograd_saves_no_wide_weight():
    w, saved = weights(ROWS, COLUMNS), []
    x = sample(2, COLUMNS).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = tdsl.jit(lambda x, w: x @ FORMS["eight parts"](tdsl, w).T)(x, w)
    y.sum().backward()
    assert max(x.nbytes for x in saved) <= ROWS * COLUMNS
    assert_close(x.grad, np.tile(in_numpy("eight parts", w).sum(0), (2, 1)))


@pytest.mark.parametrize("rows", [1, 18])
def test_every_form_gives_numpys_product(rows, backend, device):
    x, w = sample(rows, 96), weights(21, 96)
    every = lambda x, w: {name: x @ form(tdsl, w).T for name, form in FORMS.items()}  # noqa: E731
    for name, y in run(every, x, w, backend=backend, device=device).items():
        assert_close(y, x.double().numpy() @ in_numpy(name, w).T, name, roundings=4)


@pytest.mark.parametrize("use", [*LOOPS, *STACKED])
def test_loops_give_numpys_values(use, backend, device):
    x, w = sample(2, 64), weights(9, 64, layers=(3,) if use in STACKED else ())
    wanted = x.double().numpy()
    for n in (2, 1, 0) if use is layers_unpacked_first else range(3):
        matrix = in_numpy("table", {name: one[n] for name, one in w.items()} if use in STACKED else w)
        wanted = np.tanh(wanted @ matrix.T / 16) @ matrix
    got = run(lambda x, w: use(x, w, lambda w: FORMS["table"](tdsl, w)), x, w, backend=backend, device=device)
    np.testing.assert_allclose(got.cpu(), wanted, rtol=1e-4, atol=1e-5 * abs(wanted).max())


def test_a_code_outside_its_table_is_still_an_error(backend, device):
    x, w = sample(1, 32), {"codes": torch.full((4, 32), 0x3F).byte(), "table": sample(15)}
    with pytest.raises(tdsl.CheckError, match="out of range"):
        run(lambda x, w: x @ w["table"][w["codes"] & 15].T, x, w, backend=backend, device=device)


def test_bounds_change_no_integer(backend, device):
    cases = [
        lambda xp, w: w // 4 + w % 8,
        lambda xp, w: (w.astype(xp.int64) << 30) >> 29,
        lambda xp, w: (w.astype(xp.int64) * 2**25) >> xp.arange(32, 48),
        lambda xp, w: xp.where((w >> 7) < 0, w & -16, xp.maximum(w & 3, 3)),
        lambda xp, w: xp.minimum((w & 127) + 100, 50) | 1,
        lambda xp, w: (w & 15).astype(xp.int64) - 8 <= (w >> 4),
        lambda xp, w: xp.pad(w[:, :1] | 1, ((0, 0), (3, 12)), constant_values=-7) < -6,
    ]
    w = torch.arange(-128, 128).to(torch.int8).reshape(16, 16)
    every = lambda w: [tdsl.eye(16, dtype=tdsl.float64) @ f(tdsl, w).astype(tdsl.float64) for f in cases]  # noqa: E731
    for case, got in zip(cases, run(every, w, backend=backend, device=device)):
        np.testing.assert_array_equal(got.cpu(), case(np, w.numpy()))
