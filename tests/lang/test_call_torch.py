"""`call_torch` runs a user's function between kernels, and holds it to what it promised."""

import gc

import pytest
import torch
from comparing import run, sample
from differences import assert_trees_close

import tdsl
from tdsl import DTypeError, ShapeError, TraceError

B, N = tdsl.dims("B N")


def spectrum(x, options):
    z = torch.fft.rfft(x * options["gain"], options["n"], norm=options["norm"])
    return {"phase": (z.real > 0).long(), "power": z.abs() ** 2}


def analyse(x: tdsl.float32[B, N], gain):
    out = {"power": tdsl.float32[B, N + 1], "phase": tdsl.int64[B, N + 1]}
    found = tdsl.call_torch(spectrum, x + 1, {"n": 2 * N, "norm": "ortho", "gain": gain}, out=out)
    return found["power"].sum(-1), found["phase"]


def test_trees_sizes_and_numbers_cross_in_both_directions(backend, device):
    function = tdsl.jit(analyse, backend=backend)
    for shape, gain in (((3, 5), 2.0), ((1, 1), 0.5), ((2, 8), 3.0)):
        x = sample(*shape)
        expected = spectrum(x + 1, {"n": 2 * shape[1], "norm": "ortho", "gain": gain})
        assert_trees_close(function(x.to(device), gain), (expected["power"].sum(-1), expected["phase"]), 1e-5)
    assert function.cache_info().traces == 1


def test_it_shows_in_the_plan_and_cannot_be_exported(tmp_path):
    plan = tdsl.jit(analyse).lower(sample(3, 5), 2.0, target="cuda:90")
    assert "library call: spectrum" in str(plan)
    with pytest.raises(tdsl.ConfigError, match="spectrum is a library call, which cannot be exported"):
        plan.export(tmp_path / "module.py")


def test_it_runs_outside_a_trace_and_takes_no_tensor_or_an_empty_one():
    assert tdsl.call_torch(torch.det, torch.eye(3) * 2, out=tdsl.float32).item() == 8
    assert tdsl.call_torch(torch.arange, 3, out=tdsl.int64[3]).tolist() == [0, 1, 2]
    assert tdsl.call_torch(torch.mul, torch.ones(0, 2), 0.5, out=tdsl.float32[0, 2]).shape == (0, 2)


def test_it_can_neither_spoil_nor_keep_our_memory(backend, device):
    kept = []

    def careless(x, y):
        kept.append(y)
        return x.zero_() + y.add_(1)

    def function(x):
        y = x * 2
        return tdsl.call_torch(careless, x, y, out=x.dtype[x.shape]) + y + x

    x = torch.ones(4, device=device)
    assert run(function, x, backend=backend, device=device).tolist() == [6] * 4
    run(function, x * 5, backend=backend, device=device)
    assert (x.tolist(), kept[0].tolist()) == ([1] * 4, [3] * 4)


def test_it_may_call_a_jitted_function():
    inner = tdsl.jit(lambda x: (x @ x) @ (x.T @ x))

    def outer(x):
        square = x @ x
        return tdsl.call_torch(inner, square, out=x.dtype[x.shape]) + square

    x = sample(8, 8) / 3
    assert_trees_close(tdsl.jit(outer)(x), inner(x @ x) + x @ x, 1e-5)


@tdsl.custom_vjp
def solve(a, b):
    return tdsl.call_torch(torch.linalg.solve, a, b, out=b.dtype[b.shape])


def _solved(a, b):
    return (x := solve(a, b)), (a, x)


def _pulled_back(residuals, g):
    y = solve(residuals[0].T, g)
    return -y[:, None] * residuals[1], y


solve.defvjp(_solved, _pulled_back)


def test_its_gradient_comes_from_custom_vjp_in_a_scan_and_under_vmap(backend, device):
    def ours(a, rows):
        return tdsl.scan(lambda h, b: (solve(a, h + b), None), rows[0], tdsl.vmap(solve, (None, 0))(a, rows))[
            0
        ].sum()

    def theirs(a, rows):
        h = rows[0]
        for b in rows:
            h = torch.linalg.solve(a, h + torch.linalg.solve(a, b))
        return h.sum()

    args = 2 * torch.eye(3) + sample(3, 3) / 4, sample(4, 3)
    found = run(tdsl.grad(ours, (0, 1)), *args, backend=backend, device=device)
    assert_trees_close(found, torch.func.grad(theirs, (0, 1))(*args), 1e-5)


def test_a_gradient_without_custom_vjp_is_refused():
    def loss(x):
        return tdsl.call_torch(torch.sin, x, out=x.dtype[x.shape]).sum()

    x = sample(3)
    for attempt in (
        lambda: tdsl.grad(loss)(x),
        lambda: tdsl.jvp(loss, (x,), (x,)),
        lambda: tdsl.jit(loss)(x.clone().requires_grad_()).backward(),
    ):
        with pytest.raises(TraceError, match=r"(?s)call_torch of sin.*custom_vjp") as caught:
            attempt()
        assert "torch.sin" in caught.value.location.text
    assert tdsl.grad(lambda x: x.sum() * loss(tdsl.stop_gradient(x)))(x)[0] == pytest.approx(x.sin().sum())


def test_the_reference_is_float64_where_that_means_the_same():
    def function(x):
        exponents = tdsl.call_torch(lambda x: x.view(torch.int32)[:3] >> 23, x, out=tdsl.int32[3])
        return tdsl.call_torch(torch.exp, x, out=tdsl.float32[3]), exponents

    x = torch.tensor([0.1, 1, 4])
    assert_trees_close(tdsl.jit(function).reference(x), (x.double().exp(), [torch.tensor([123, 127, 129])]))
    assert not tdsl.testing.verify(tdsl.jit(function), x).unchecked


def test_16_bit_values_round_on_their_way_to_it(backend, device):
    def function(x):
        return tdsl.call_torch(torch.square, x + 1, out=x.dtype[x.shape])

    ours, x = tdsl.jit(function, backend=backend), (sample(50) * 9).half().to(device)
    assert torch.equal(ours(x), (x + 1).square())
    assert not tdsl.testing.verify(ours, x).unchecked


def test_check_holds_a_gradient_to_its_differences():
    def checked(loss):
        tdsl.testing.check(tdsl.jit(loss, specs=(tdsl.float32[3],)), examples=3, seed=0, grad=True)

    a = 2 * torch.eye(3) + sample(3, 3) / 4
    checked(lambda b: solve(a, b).sum())
    wrong = tdsl.custom_vjp(lambda x: tdsl.call_torch(torch.sin, x, out=x.dtype[x.shape]))
    wrong.defvjp(lambda x: (wrong(x), x), lambda x, g: (g * tdsl.sin(x),))
    with pytest.raises(tdsl.NumericsError, match="gradient of custom_vjp is wrong"):
        checked(lambda x: wrong(x).sum())


def test_a_triton_kernel_runs_between_ours(gpu):
    triton = pytest.importorskip("triton")
    from bridge.test_users_kernels import add_squares

    kernel = triton.jit(add_squares)

    def launch(x, total):
        kernel[(triton.cdiv(x.numel(), 32),)](x, total, x.numel(), 32, num_warps=1)
        return total

    @tdsl.jit(backend="triton")
    def function(x: tdsl.float32[N]):
        return tdsl.call_torch(launch, x + 1, x, out=tdsl.float32[N]) - x

    x = sample(45).to(gpu.device)
    try:
        assert_trees_close(function(x), (x + 1) ** 2, 1e-6)
        tdsl.testing.verify(function, x)
    finally:  # it must be unloaded before an emulated GPU goes
        kernel.device_caches.clear()
        gc.collect()


SPEC = tdsl.float32[N]


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize(
    ("mistake", "error", "pattern"),
    [
        (lambda x: tdsl.call_torch(torch.sum, x, out=SPEC), ShapeError, r"float32\[3\], but sum gave .*\[\]"),
        (lambda x: tdsl.call_torch(torch.Tensor.double, x, out=SPEC), DTypeError, "gave torch.float64"),
        (lambda x: tdsl.call_torch(torch.sort, x, out=(SPEC, SPEC)), DTypeError, r"out\[1\] .*int64"),
        (lambda x: tdsl.call_torch(torch.sort, x, out=SPEC), TraceError, "not a torch tensor"),
        (lambda x: tdsl.call_torch(torch.sin, x, out=(SPEC, SPEC)), TraceError, "structures differ"),
        (lambda x: tdsl.call_torch(torch.Tensor.to_sparse, x, out=SPEC), DTypeError, "not dense"),
        (lambda x: tdsl.call_torch(torch.sin, x, out=x), TraceError, "Write a spec"),
        (lambda x: tdsl.call_torch(torch.sin, x, out=tdsl.floating[N]), TraceError, "needs a dtype"),
        (lambda x: tdsl.call_torch(torch.sin, x, out=tdsl.float32[B]), ShapeError, "B has no value"),
        (lambda x: tdsl.call_torch(torch.sin, x, out=None), TraceError, "at least one spec"),
        (lambda x: tdsl.call_torch(x, x, out=SPEC), TraceError, "must be a function"),
    ],
)
def test_a_mistake_is_reported_at_its_line(mistake, error, pattern, backend):
    with pytest.raises(error, match=pattern) as caught:
        run(mistake, torch.ones(3), backend=backend, specs=(SPEC,))
    assert caught.value.location.line == mistake.__code__.co_firstlineno


def test_the_functions_own_error_says_who_called_it():
    with pytest.raises(torch.linalg.LinAlgError) as caught:
        tdsl.call_torch(torch.linalg.inv, torch.zeros(2, 2), out=tdsl.float32[2, 2])
    assert __file__ in caught.value.__notes__[0]
