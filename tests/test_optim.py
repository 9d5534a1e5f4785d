"""The optimisers, against torch's."""

import numpy as np
import pytest
import torch
from differences import assert_trees_close, on, randn

import tdsl
from tdsl import optim

PARAMS = {"w": randn(3, 4), "b": [randn(4)]}
GRADS = [{"w": randn(3, 4, seed=step), "b": [randn(4, seed=step)]} for step in range(1, 5)]
THEIRS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "adadelta": "Adadelta"}


def by_torch(name, groups=({}, {}), **options):
    params = [torch.tensor(x) for x in tdsl.tree_leaves(PARAMS)]
    opt = getattr(torch.optim, THEIRS[name])(
        [{"params": [p], **g} for p, g in zip(params, groups)], **options
    )
    for grads in GRADS:
        for p, g in zip(params, tdsl.tree_leaves(grads)):
            p.grad = torch.tensor(g)
        opt.step()
    return params


def trained(opt):
    def run(params, all_grads):
        state = opt.init(params)
        for grads in all_grads:
            params, state = opt.step(params, grads, state)
        return params

    return tdsl.jit(run).reference(PARAMS, GRADS)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in THEIRS),
        *((name, {"lr": 0.1, "weight_decay": 0.3, "maximize": True}) for name in THEIRS),
        ("sgd", {"momentum": 0.9, "dampening": 0.2}),
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("adam", {"betas": (0.0, 0.5), "eps": 0.1, "amsgrad": True}),
        ("adadelta", {"rho": 0.5, "eps": 0.1}),
    ],
)
def test_steps_are_torchs(name, options):
    assert_trees_close(trained(getattr(optim, name)(**options)), by_torch(name, **options), 1e-13)


def test_weight_decay_may_be_a_pytree():
    expected = by_torch("adamw", ({"weight_decay": 0.5}, {"weight_decay": 0}))
    assert_trees_close(trained(optim.adamw(weight_decay={"b": 0, "w": 0.5})), expected, 1e-13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_donated_step_with_a_changing_rate_is_traced_once(backend, device, dtype):
    opt, params = optim.adamw(lr=99), on(device, PARAMS, dtype)
    state = opt.init(params)
    assert {(x.dtype, x.device) for x in tdsl.tree_leaves(state.slots)} == {
        (torch.float32, params["w"].device)
    }
    step = tdsl.jit(opt.step, donate=("params", "state"), backend=backend)
    for grads in GRADS:
        params, state = step(params, on(device, grads, dtype), state, 0.1)
    assert_trees_close(params, by_torch("adamw", lr=0.1), 1e-6 if dtype is torch.float32 else 2e-3)
    assert (params["w"].dtype, state.steps.item(), step.cache_info().traces) == (dtype, 4, 1)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_step_runs_outside_a_trace(make):
    opt, params = optim.sgd(momentum=0.5), make([1.0, 2.0])
    state = opt.init(params)
    for rate in (0.5, 0.25):
        params, state = opt.step(params, make([1.0, 1.0]), state, lr=rate)
    assert params.tolist() == [0.125, 1.125]


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda p: optim.adam(lr=-1), tdsl.ConfigError, "lr must be"),
        (lambda p: optim.adam(p), tdsl.ConfigError, "lr must be"),
        (lambda p: optim.adam(betas=(0.9, 1)), tdsl.ConfigError, "below 1"),
        (lambda p: optim.sgd(nesterov=True), tdsl.ConfigError, "momentum"),
        (lambda p: optim.sgd().init({"n": tdsl.arange(3)}), tdsl.DTypeError, r"params\['n'\] is int64"),
        (lambda p: optim.adam().step(p, p, optim.sgd().init(p)), tdsl.TraceError, "opt.init"),
        (lambda p: optim.adam().step(p, p, optim.adam().init(p["b"])), tdsl.TraceError, "for 1 parameters"),
        (lambda p: optim.sgd().step(p, p["b"], optim.sgd().init(p)), tdsl.TraceError, "differ at grads"),
        (lambda p: optim.sgd().step(p["w"], p["b"][0], optim.sgd().init(p)), tdsl.ShapeError, "its gradient"),
    ],
)
def test_mistakes_are_reported_at_their_line(mistake, error, words):
    with pytest.raises(error, match=words) as caught:
        tdsl.jit(mistake).trace(PARAMS)
    assert caught.value.location.file == __file__


def test_a_checkpoint_loads_with_torchs_defaults(tmp_path):
    opt, params = optim.adam(), {"w": torch.ones(3)}
    params, state = opt.step(params, params, opt.init(params))
    torch.save((state, tdsl.fp16.LossScale(8.0)), tmp_path / "checkpoint.pt")
    loaded, scale = torch.load(tmp_path / "checkpoint.pt")
    assert scale.scale(torch.tensor(2.0)) == 16
    assert opt.step(params, params, loaded)[0]["w"].equal(opt.step(params, params, state)[0]["w"])
