"""`torch.func` and forward-mode autograd on jitted functions, against the same functions in torch."""

import pytest
import torch
from comparing import sample
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import tdsl
from tdsl import float64, jit

N = tdsl.dim("N")


def model(xp, x, w, scale):
    y = xp.tanh(x @ w) * scale
    return {"y": y, "loss": (y * y).sum() + xp.sin(x).sum(), "best": y.argmax()}


def pair(backend="numpy"):
    def ours(x: float64[N], w: float64[N, 2], scale):
        return model(tdsl, x, w, scale)

    return jit(ours, backend=backend), lambda *args: model(torch, *args)


def part(f, name):
    return lambda x, w: f(x, w, 1.5)[name]


def doubles(*shape, seed=0):
    return sample(*shape, dtype=torch.float64, seed=seed)


X, W, XS, WS = doubles(3), doubles(3, 2, seed=1), doubles(4, 3, seed=2), doubles(3, 2, 4, seed=3)
USES = {
    "grad": lambda f: func.grad(part(f, "loss"), (0, 1))(X, W),
    "vjp": lambda f: func.vjp(part(f, "y"), X, W)[1](W[0]),
    "vmap": lambda f: func.vmap(f, (0, 2, None))(XS, WS, 2.0),
    "vmap of vmap": lambda f: func.vmap(func.vmap(part(f, "y"), (0, None)), (None, -1))(XS, WS),
    "jvp": lambda f: func.jvp(part(f, "y"), (X, W), (XS[0], WS[..., 0])),
    "jacrev": lambda f: func.jacrev(part(f, "y"), (0, 1))(X, W),
    "jacfwd": lambda f: func.jacfwd(part(f, "y"), 1)(X, W),
    "hessian": lambda f: func.hessian(part(f, "loss"))(X, W),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(part(f, "y")))(X, W),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(part(f, "y")), 1)(X, W),
    "grad of grad": lambda f: func.grad(lambda x: func.grad(part(f, "loss"))(x, W).square().sum())(X),
    "vmap of grad": lambda f: func.vmap(func.grad(part(f, "loss"), 1), (0, None))(XS, W),
    "grad of vmap": lambda f: func.grad(lambda w: func.vmap(part(f, "loss"), (0, None))(XS, w).sum())(W),
    "no input is mapped": lambda f: func.vmap(lambda x: x * part(f, "loss")(X, W))(XS),
}


@pytest.mark.parametrize("name", USES)
def test_each_transform_gives_torchs_values(name):
    assert_close(*map(USES[name], pair()))


def test_the_kernels_serve_every_number_of_lanes(backend, device):
    ours, theirs = pair(backend)
    for lanes, width in ((4, 3), (0, 3), (1, 3), (3, 4)):
        xs, w = doubles(lanes, width).to(device), doubles(width, 2).to(device)
        found = func.vmap(func.grad(part(ours, "loss"), 1), (0, None))(xs, w)
        expected = [func.grad(part(theirs, "loss"), 1)(x, w) for x in xs]
        assert_close(found, torch.stack(expected) if lanes else w.new_zeros(0, width, 2))
    assert ours.cache_info().traces == 1


def test_autograd_goes_through_a_transform_and_under_one():
    def use(f):
        w = W.clone().requires_grad_()
        func.vmap(part(f, "loss"), (0, None))(XS, w).sum().backward()
        y = part(f, "y")(X, w)
        return w.grad, func.vmap(lambda g: torch.autograd.grad(y, w, g, retain_graph=True))(W)

    assert_close(*map(use, pair()))


def test_dual_tensors_are_followed_as_arguments_and_captured():
    def use(f, xp):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(X, XS[0])
            captured = jit(lambda w: tdsl.sin(x) @ w) if xp is tdsl else lambda w: x.sin() @ w
            return [
                tuple(forward_ad.unpack_dual(y)) for y in (part(f, "y")(x, W), captured(W), f(X, W, 1.0)["y"])
            ]

    assert_close(*map(use, pair(), (tdsl, torch)))


class Layer(torch.nn.Module):
    def __init__(self, xp):
        super().__init__()
        self.xp, self.w = xp, torch.nn.Parameter(W.clone())

    def plain(self, x):
        return self.xp.tanh(x @ self.w).sum()

    compiled = jit(plain, backend="numpy")

    def forward(self, x):
        return self.compiled(x) if self.xp is tdsl else self.plain(x)


def test_functional_call_swaps_captured_parameters_without_tracing_again():
    def per_sample(layer, w):
        return func.vmap(func.grad(lambda p, x: func.functional_call(layer, p, x)), (None, 0))({"w": w}, XS)

    ours, theirs = Layer(tdsl), Layer(torch)
    assert_close(ours(X), theirs(X))
    for w in WS.unbind(-1):
        assert_close(per_sample(ours, w), per_sample(theirs, w))
    assert_close(ours(X), theirs(X))
    assert Layer.compiled.cache_info().traces == 2


@pytest.mark.parametrize("transform", [func.vmap, func.jacfwd, func.jacrev])
@pytest.mark.parametrize("view", [lambda w: w.unsqueeze(0), lambda w: w.real, torch.Tensor.detach])
def test_torchs_view_of_a_transformed_tensor_is_refused_rather_than_frozen(transform, view):
    with pytest.raises(tdsl.TraceError, match="of a captured tensor"):
        transform(lambda w: jit(lambda x: x * view(w))(X))(XS)


def test_checks_and_donation_under_a_transform():
    @jit(donate="x")
    def bump(x):
        tdsl.require(x < 9, "too large")
        return x + 1

    xs = XS.clone()
    with pytest.warns(UserWarning, match="copies what is donated"):
        assert_close((func.vmap(bump)(xs), xs), (XS + 1, XS))
    with pytest.raises(tdsl.CheckError, match="too large"):
        func.vmap(bump)(XS + 9)


def halved(x, w):
    return tdsl.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, tdsl.abs(x * w) + 1), (x * w).sum()


def in_torch(x, w):
    return tdsl.call_torch(torch.exp, x * w, out=float64[3]), (x * w).sum()


@pytest.mark.parametrize("function, problem", [(halved, "while_loop(.|\n)*scan"), (in_torch, "call_torch")])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_result_without_a_gradient_raises_only_once_one_is_asked_for(function, problem, compiled):
    plain = jit(function, backend="numpy")
    run = (
        torch.compile(lambda *args: plain(*args), backend="aot_eager", fullgraph=True) if compiled else plain
    )
    w = XS[0].clone().requires_grad_()
    stuck, loss = run(X, w)
    assert_close(stuck, plain(X, XS[0])[0])
    loss.backward()
    assert_close(w.grad, X)
    assert_close(func.grad(lambda w: plain(X, w)[1])(XS[0]), X)
    for use in (lambda: run(X, w)[0].sum().backward(), lambda: func.jacrev(plain)(X, XS[0])):
        with pytest.raises(tdsl.TraceError, match=problem):
            use()
