"""nn.grouped_mm."""

import random

import pytest
import torch
from comparing import assert_close, run, sample

import tdsl
from tdsl.function.jit import Options
from tdsl.testing import verify
from tdsl.testing.random_configs import Choices, RandomFunction

M, K, N, G = tdsl.dims("M K N G")


def product(a: tdsl.floating[M, K], b: tdsl.floating[G, K, N], offs: tdsl.int32[G]):
    return tdsl.nn.grouped_mm(a, b, offs=offs)


def with_gradients(
    a: tdsl.floating[M, K], b: tdsl.floating[G, K, N], offs: tdsl.int32[G], g: tdsl.floating[M, N]
):
    y, pull_back = tdsl.vjp(lambda a, b: product(a, b, offs), a, b)
    return y, *pull_back(g)


def in_torch(a, b, offs):
    ends = [0, *offs.tolist()]
    parts = [a[start:end] @ w for start, end, w in zip(ends, ends[1:], b)]
    return torch.cat([*parts, a[ends[-1] :] @ b.sum(0) * 0])


def expected(a, b, offs, g):
    y, pull_back = torch.func.vjp(lambda a, b: in_torch(a, b, offs), a.double(), b.double())
    return y, *pull_back(g.double())


def operands(m, k, n, ends, dtype=torch.float32):
    a, b, g = (sample(*s, dtype=dtype, seed=i) / 4 for i, s in enumerate([(m, k), (len(ends), k, n), (m, n)]))
    return a, b, torch.tensor(ends, dtype=torch.int32), g


CASES = {
    "ragged": (70, 24, 33, [0, 5, 5, 40, 41, 66, 66]),
    "one_group": (9, 1, 5, [9]),
    "many_groups": (6, 16, 16, [0] * 20 + [2] * 20 + [6]),
    "one_row": (1, 20, 1, [0, 1]),
    "no_rows": (0, 4, 4, [0, 0]),
    "no_groups": (3, 4, 4, []),
    "no_depth": (3, 0, 4, [1, 3]),
}


@pytest.mark.parametrize("case", CASES)
def test_it_and_its_gradients_agree_with_torch(backend, device, case):
    args = operands(*CASES[case], dtype=torch.float16 if case == "ragged" else torch.float32)
    for found, wanted in zip(run(with_gradients, *args, backend=backend, device=device), expected(*args)):
        assert_close(found, wanted)


@pytest.mark.parametrize("seed", [1, 2, 3, 7])
def test_every_config_is_right(backend, device, seed):
    chance = random.Random(seed)
    args = operands(37, 18, 20, sorted(chance.randrange(38) for _ in range(5)))
    function = RandomFunction(with_gradients, Options(backend=backend))
    function.choices = Choices(seed)
    for found, wanted in zip(function(*(x.to(device) for x in args)), expected(*args)):
        assert_close(found, wanted)


def test_no_group_sees_what_another_holds(backend, device):
    a, b, offs, g = operands(24, 16, 16, [8, 8, 16, 20])
    wanted = expected(a, b, offs, g)
    b[1], b[2], a[8:16], g[8:16], a[20:], g[20:] = [torch.nan] * 6
    y, by_a, by_b = run(with_gradients, a, b, offs, g, backend=backend, device=device)
    rows = [*range(8), *range(16, 24)]
    for found, clean, places in zip((y, by_a, by_b), wanted, (rows, rows, [0, 1, 3])):
        assert_close(found[places], clean[places])


def test_work_on_its_operands_and_its_result_fuses(backend, device):
    def layer(x, tokens, b, offs):
        return tdsl.nn.silu(tdsl.nn.grouped_mm(x[tokens], b.mT, offs=offs)).reshape(3, 4, -1)

    x, b, offs, _ = operands(5, 16, 16, [3, 3, 11])
    tokens = torch.arange(12) % 5
    wanted = torch.nn.functional.silu(in_torch(x[tokens].double(), b.mT.double(), offs)).reshape(3, 4, -1)
    assert_close(run(layer, x, tokens, b, offs, backend=backend, device=device), wanted)
    assert len(tdsl.jit(layer, checks=False).lower(x, tokens, b, offs, target="cuda:90").kernels) == 1


@pytest.mark.parametrize("target", ["cpu", "cuda:90"])
def test_each_of_the_three_is_one_kernel_that_stores_only_its_result(target):
    a, b, offs, g = operands(512, 64, 64, [*range(8, 513, 8)], dtype=torch.bfloat16)
    plan = tdsl.jit(with_gradients, checks=False).lower(a, b, offs, g, target=target)
    assert (len(plan.kernels), plan.storage.calls) == (3, [])
    assert plan.peak_bytes == a.nbytes + b.nbytes + g.nbytes


def test_a_program_loads_only_the_weights_of_its_own_groups():
    from tdsl.runtime.interpreter import loads

    a, b, offs, _ = operands(16, 32, 32, [4] * 50 + [16] * 50)
    loads.clear()
    run(product, a, b, offs, backend="interpret")
    assert loads["b"] == 2 * b[0].numel()


def test_second_gradients_and_torchs_autograd():
    a, b, offs, _ = operands(7, 3, 2, [2, 2, 6], dtype=torch.float64)
    function = tdsl.jit(product, backend="numpy")
    assert torch.autograd.gradcheck(
        lambda a, b: function(a, b, offs), (a.requires_grad_(), b.requires_grad_())
    )

    def penalty(xp, product):
        def first(a, b):
            return sum(xp.sum(x * x) for x in (tdsl if xp is tdsl else torch.func).grad(loss, (0, 1))(a, b))

        def loss(a, b):
            return xp.sum(xp.sin(product(a, b, offs)))

        return (tdsl if xp is tdsl else torch.func).grad(first, (0, 1))

    a, b = a.detach(), b.detach()
    for found, wanted in zip(tdsl.jit(penalty(tdsl, product))(a, b), penalty(torch, in_torch)(a, b)):
        assert_close(found, wanted)


def test_rows_may_be_counted_at_run_time(backend, device):
    a, b, offs, _ = operands(12, 5, 3, [2, 7])
    found = run(
        lambda a, b, n: product(a[:n], b, offs).sum(0), a, b, torch.tensor(9), backend=backend, device=device
    )
    assert_close(found, in_torch(a.double(), b.double(), offs).sum(0))


def test_verify_checks_every_element():
    args = operands(*CASES["ragged"], dtype=torch.bfloat16)
    assert verify(tdsl.jit(with_gradients), *args).unchecked == 0


@pytest.mark.parametrize("ends", [[3, 2, 8], [-1, 2, 8], [1, 2, 9], [2**31 - 1, -(2**31), 5]])
def test_offsets_that_fall_or_pass_the_rows_fail_a_check(backend, device, ends):
    with pytest.raises(tdsl.CheckError, match="offsets of grouped_mm") as caught:
        run(with_gradients, *operands(8, 4, 4, ends), backend=backend, device=device)
    assert "test_grouped.py" in str(caught.value)


@pytest.mark.parametrize(
    ("shapes", "dtype", "error", "text"),
    [
        ([(2, 4, 3), (2, 3, 5), (2,)], torch.int32, tdsl.ShapeError, r"mat_a\[M, K\]"),
        ([(4, 3), (2, 4, 5), (2,)], torch.int32, tdsl.ShapeError, "one size for K"),
        ([(4, 3), (2, 3, 5), (3,)], torch.int32, tdsl.ShapeError, "one offset for each"),
        ([(4, 3), (2, 3, 5), (2,)], torch.float32, tdsl.DTypeError, "integers for offs"),
    ],
)
def test_wrong_arguments_are_located(shapes, dtype, error, text):
    a, b, offs = map(torch.zeros, shapes)
    with pytest.raises(error, match=text) as caught:
        tdsl.jit(lambda a, b, offs: tdsl.nn.grouped_mm(a, b, offs=offs)).trace(a, b, offs.to(dtype))
    assert "test_grouped.py" in str(caught.value)


@pytest.mark.parametrize("mapped", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_it_and_its_gradients_can_be_mapped(mapped):
    sets = [operands(9, 3, 4, ends, torch.float64) for ends in ([2, 2, 7], [0, 9, 9], [1, 3, 4])]
    sets = [[x + n * x.is_floating_point() for x in one] for n, one in enumerate(sets)]
    axes = (*mapped, 0)
    args = [torch.stack(xs) if axis == 0 else xs[0] for xs, axis in zip(zip(*sets), axes)]
    found = tdsl.jit(tdsl.vmap(with_gradients, axes), backend="numpy")(*args)
    for n in range(3):
        wanted = expected(*(x[n] if axis == 0 else x for x, axis in zip(args, axes)))
        for x, exact in zip(found, wanted):
            assert_close(x[n], exact)
