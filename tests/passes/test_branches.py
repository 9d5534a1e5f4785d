"""What a cond skips."""

import pytest
import torch
from comparing import assert_close, run, sample

import tdsl
from tdsl.runtime.interpreter import loads
from tdsl.testing.exported import run_exported


def routed(p, x, up, down):
    def deep():
        return tdsl.scan(lambda h, _: (tdsl.tanh(h @ up), None), x, length=3)[0]

    def shallow():
        return tdsl.cond(p == 1, lambda: tdsl.sin(x @ down) @ down, lambda: x + 1)

    return tdsl.cond(p == 0, deep, shallow) * 2


def in_torch(p, x, up, down):
    x, up, down = x.double(), up.double(), down.double()
    if p == 0:
        return (((x @ up).tanh() @ up).tanh() @ up).tanh() * 2
    return ((x @ down).sin() @ down if p == 1 else x + 1) * 2


def operands(p, size=32):
    return torch.tensor(p), sample(20, size), sample(size, size, seed=1) / 4, sample(size, size, seed=2) / 4


@pytest.mark.parametrize("p", [0, 1, 2])
def test_nested_branches_and_their_gradients_are_right(backend, device, p):
    def both(p, x, up, down):
        return routed(p, x, up, down), tdsl.grad(lambda x: tdsl.sum(routed(p, x, up, down) ** 2))(x)

    p, x, up, down = operands(p)
    y, gradient = run(both, p, x, up, down, backend=backend, device=device)
    assert_close(y, in_torch(p, x, up, down), roundings=8)
    wanted = torch.func.grad(lambda x: in_torch(p, x, up, down).square().sum())(x.double())
    torch.testing.assert_close(gradient.cpu().double(), wanted, rtol=1e-4, atol=1e-4 * wanted.abs().max())


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(("p", "read"), [(0, {"up"}), (1, {"down"}), (2, set())])
def test_a_gpus_kernels_read_only_the_weights_of_the_branch_taken(p, read, exported):
    function, args = tdsl.jit(routed, backend="interpret"), operands(p)
    loads.clear()
    y = run_exported(function.lower(*args, target="cuda:90"), args, True) if exported else function(*args)
    assert {name.removesuffix("_ptr") for name in loads} & {"up", "down"} == read
    assert_close(y, in_torch(*args), roundings=8)


def test_a_cpu_launches_nothing_of_the_branch_not_taken(monkeypatch):
    from tdsl.runtime.built import Built

    ran, bind = [], Built.bind

    def counted(built, sizes):
        family = built.space.kernel.family
        return [lambda *args, f=f: (ran.append(family), f(*args)) for f in bind(built, sizes)]

    monkeypatch.setattr(Built, "bind", counted)
    monkeypatch.setattr("tdsl.runtime.cpu.CpuBackend.chains", False)
    function = tdsl.jit(routed, backend="cpu")
    function(*operands(2))
    assert set(ran) == {"map"}
    function(*operands(1))
    assert ran.count("contract") == 2


def test_a_captured_call_follows_the_predicate_at_each_replay(gpu):
    p, *rest = (x.to(gpu.device) for x in operands(0))
    function, graph = tdsl.jit(routed), gpu.cuda.CUDAGraph()
    function(p, *rest)
    with gpu.cuda.graph(graph):
        found = function(p, *rest)
    for value in (1, 0, 2):
        p.fill_(value)
        graph.replay()
        assert_close(found, in_torch(value, *rest), roundings=8)


def test_a_guarded_kernel_is_tuned_as_if_it_were_taken():
    from tdsl.autotune.trial import Trial

    plan = tdsl.jit(routed).lower(*operands(1), target="cuda:90")
    interpreter = tdsl.runtime.choose.backend_for_device("interpret", torch.device("cpu"))
    (space, *_) = (x.space for x in plan.steps if x.space.guards and x.space.kernel.family == "contract")
    tuner = type(plan.tuner)(interpreter, plan.tuner.settings, plan.tuner.counts)
    assert Trial(space, {}, interpreter).fault(tuner.untuned(space, {})) is None


def test_cheap_branches_are_one_kernel():
    def leaky(p, x):
        return tdsl.cond(p > 0, lambda: tdsl.exp(x), lambda: x * 2) + 1

    assert len(tdsl.jit(leaky).lower(*operands(0)[:2], target="cuda:90").kernels) == 1


@pytest.mark.parametrize(("size", "skips"), [(8, False), (512, True)])
def test_in_a_scan_only_a_large_contraction_is_worth_skipping(size, skips):
    def gated(xs, w):
        def step(h, x):
            return tdsl.cond(x[0] > 0, lambda: tdsl.tanh(h @ w), lambda: h + x), None

        return tdsl.scan(step, xs[0], xs)[0]

    plan = tdsl.jit(gated).lower(sample(5, size), sample(size, size), target="cuda:90")
    assert any(loop.conditional for loop in plan.storage.flow.loops) == skips
