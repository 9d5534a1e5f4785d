"""Dynamic loss scaling."""

import pytest
import torch

import tdsl
from tdsl.fp16 import LossScale


def test_scaling_saves_small_gradients_and_backs_off_from_overflow(backend, device):
    @tdsl.jit(backend=backend)
    def step(scale, w, x):
        def loss(w):
            return scale.scale(tdsl.sum(x @ w.astype(tdsl.float16)) * 2.0**-30)

        grads, finite = scale.unscale(tdsl.grad(loss)(w))
        return grads, finite, scale.update(finite)

    w, x = torch.ones(2, 2, device=device), torch.eye(2, dtype=torch.float16, device=device)
    assert step(LossScale(1.0), w, x)[0][0, 0] == 0
    scale, history = LossScale(2.0**47), []
    for _ in range(4):
        grads, finite, scale = step(scale, w, x)
        history.append((finite.item(), scale.factor.log2().item()))
    assert history == [(False, 46), (False, 45), (True, 45), (True, 45)]
    assert (grads[0, 0], step.cache_info().traces) == (2.0**-30, 1)


@pytest.mark.parametrize(
    ("start", "flags", "factor"),
    [
        (8.0, [True] * 1999, 8),
        (8.0, [True] * 2000, 16),
        (8.0, [True] * 10 + [False] + [True] * 1999, 4),
        (2.0**-126, [False], 2.0**-126),
    ],
)
def test_the_factor_doubles_after_2000_good_steps_and_never_reaches_zero(start, flags, factor):
    run = tdsl.jit(lambda scale, flags: tdsl.scan(lambda s, flag: (s.update(flag), None), scale, flags)[0])
    assert run(LossScale(start), torch.tensor(flags)).factor == factor


def test_mistakes_are_errors():
    with pytest.raises(tdsl.ConfigError, match="positive"):
        LossScale(0)
    with pytest.raises(tdsl.DTypeError, match="flag that unscale gives"):
        LossScale().update(torch.ones(2))
