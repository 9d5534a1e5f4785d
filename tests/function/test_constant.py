"""`constant=`: what is computed once, when it is computed again, and when it is freed."""

import gc
import threading

import numpy as np
import pytest
import torch
from comparing import sample
from torch.testing import assert_close

import tdsl
from tdsl import nn
from tdsl.runtime import keeping
from tdsl.testing import bisect, verify

T = tdsl.dim("T")


@pytest.fixture(autouse=True)
def nothing_kept():
    gc.collect()
    keeping._entries.clear()


def layer(x: tdsl.float32[T, 24], w, scale):
    return nn.relu(x @ w.T) * tdsl.rsqrt(scale * scale + 1)


def eager(x, w, scale):
    return (x @ w.T).relu() * (scale * scale + 1).rsqrt()


def arguments(device="cpu", rows=7):
    return [sample(*shape, seed=n).to(device) for n, shape in enumerate([(rows, 24), (40, 24), (40,)])]


def held():
    return [entry.memory.data_ptr() for entry in keeping._entries.values()]


def test_weights_are_prepared_again_only_at_a_sign(backend, device):
    function, (x, w, scale) = tdsl.jit(layer, constant=("w", 2), backend=backend), arguments(device)
    before = eager(x, w, scale)
    assert_close(function(x, w, scale), before)
    scale.data.mul_(2)  # which breaks the promise, and shows that nothing was computed again
    assert_close(function(x, w, scale), before)
    for change in (lambda: scale.add_(1), lambda: w[3].neg_(), lambda: setattr(scale, "data", scale * 3)):
        change()
        assert_close(function(x, w, scale), eager(x, w, scale))
        assert len(held()) == 1
    assert_close(function(x, w, other := scale + 1), eager(x, w, other))
    verify(function, x, w, scale)
    assert bisect(function, x, w, scale) is None


def test_without_it_every_change_is_seen():
    function, (x, w, scale) = tdsl.jit(layer), arguments()
    for _ in range(2):
        assert_close(function(x, w, scale), eager(x, w, scale))
        w.data.add_(1), scale.data.add_(1)
    assert not held() and function.lower(x, w, scale).kept_bytes == 0


def test_all_sizes_share_what_is_kept_and_it_goes_with_the_weights():
    function, (x, w, scale) = tdsl.jit(layer, constant=("w", "scale")), arguments(rows=300)
    function(x, w, scale)
    first = held()
    assert_close(function(x[:9], w, scale), eager(x[:9], w, scale))
    assert held() == first and len(first) == 1
    del w
    assert not held()


def test_each_layer_of_a_stack_keeps_its_own():
    function, (x, w, scale) = tdsl.jit(layer, constant=("w", "scale")), arguments()
    stack = torch.stack([w, -w, 2 * w])
    for _ in range(2):
        for n in range(3):
            assert_close(function(x, stack[n], scale), eager(x, stack[n], scale))
    assert len(held()) == 3


@pytest.mark.parametrize("form", ["array", "gaps", "transposed", "inference"])
def test_a_weight_that_each_call_wraps_or_copies_is_still_prepared_once(form):
    function, (x, w, scale) = tdsl.jit(layer, constant=("w", "scale")), arguments()
    with torch.inference_mode(form == "inference"):
        forms = {
            "array": w.numpy(),
            "gaps": w.repeat_interleave(2, 1)[:, ::2],
            "transposed": w.T.contiguous().T,
        }
        given = forms.get(form, w.clone())
    x, scale = (x.numpy(), scale.numpy()) if form == "array" else (x, scale)
    function(x, given, scale)
    (entry,) = keeping._entries.values()
    assert_close(
        *map(torch.as_tensor, (function(x, given, scale), eager(*map(torch.as_tensor, (x, w, scale)))))
    )
    assert [kept is entry for kept in keeping._entries.values()] == [True]
    del given, forms, w
    gc.collect()
    assert not held()


def test_true_means_the_captured_tensors_and_the_plan_says_what_is_kept():
    x, w, scale = arguments()
    function = tdsl.jit(lambda x: layer(x, w, scale), constant=True)
    assert_close(function(x), eager(x, w, scale))
    plan = function.lower(x)
    assert plan.kept_bytes == 48 * 24 * 4 + 40 * 4  # three panels, and the factors
    assert "4.7 KiB kept between calls" in str(plan) and "runs once for each set of weights" in str(plan)
    assert plan.bytes_moved < tdsl.jit(lambda x: layer(x, w, scale)).lower(x).bytes_moved + 8 * 24 * 4 + 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_nothing_wider_than_the_weights_is_kept(dtype):
    def dense(x, w, scale):
        return x @ (w.astype(tdsl.float32) * scale[:, None]).T + x[:, :1] @ w.astype(tdsl.float32)[:, :1].T

    x, _, scale = arguments()
    w, function = sample(40, 24, dtype=dtype), tdsl.jit(dense, constant=("w", "scale"))
    verify(function, x, w, scale)
    assert function.lower(x, w, scale).kept_bytes <= 48 * 24 * dtype.itemsize


def test_a_result_that_is_constant_is_the_callers_own(backend, device):
    function, w = (
        tdsl.jit(lambda w: (w * 2, w.at[0].add(1.0)), constant="w", backend=backend),
        torch.ones(5, device=device),
    )
    for _ in range(2):
        doubled, raised = function(w)
        assert doubled.tolist() == [2] * 5 and raised.tolist() == [2, 1, 1, 1, 1]
        doubled.zero_(), raised.zero_()


def test_a_result_may_be_a_step_on_the_way_to_what_is_kept(backend, device):
    def outer(a, b, c, spare):
        wide = a @ b
        return wide, tdsl.argmax(wide @ c, axis=1) + spare[:, 0].astype(tdsl.int64)

    args = [sample(*shape, seed=n).to(device) for n, shape in enumerate([(20, 3), (3, 20), (20, 5)])]
    function = tdsl.jit(outer, constant=("a", "b", "c"), donate="spare", backend=backend)
    for _ in range(2):
        wide, places = function(*args, torch.ones(20, 20, device=device))
        assert_close(wide, args[0] @ args[1])
        assert places.equal((wide @ args[2]).argmax(1) + 1)


def test_gradients_still_reach_the_weights():
    x, w, scale = arguments()
    w.requires_grad_()
    found = torch.autograd.grad(tdsl.jit(layer, constant="w")(x, w, scale).sum(), w)
    assert_close(found, torch.autograd.grad(eager(x, w, scale).sum(), w))


def test_threads_may_race_to_prepare():
    function, (x, w, scale), results = tdsl.jit(layer, constant=(1, 2)), arguments(), []
    function(x, w.clone(), scale)
    threads = [threading.Thread(target=lambda: results.append(function(x, w, scale))) for _ in range(6)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close(results, [eager(x, w, scale)] * 6)


def test_an_exported_module_prepares_at_each_call(tmp_path):
    pytest.importorskip("triton")
    from tdsl.testing.exported import run_exported

    args = arguments()
    plan = tdsl.jit(layer, constant=("w", "scale")).lower(*args, target="cuda:90")
    assert plan.kept_bytes
    np.testing.assert_allclose(run_exported(plan, args, interpreting=True), eager(*args), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"constant": "weight"}, "no argument 'weight' to keep constant"),
        ({"constant": 1, "donate": "w"}, "both"),
    ],
)
def test_bad_options_are_refused(options, reason):
    with pytest.raises(tdsl.ConfigError, match=reason):
        tdsl.jit(layer, **options)
