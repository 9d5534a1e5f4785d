"""while_loop."""

import signal

import numpy as np
import pytest
import torch
from comparing import assert_close, run, sample

import tdsl
from tdsl.testing import bisect, verify
from tdsl.testing.exported import run_exported

N = tdsl.dim("N")


def collatz(n):
    def step(state):
        n, count = state
        return tdsl.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1

    return tdsl.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def power_method(a: tdsl.floating[N, N], v: tdsl.floating[N], most: int):
    def step(state):
        w = (a @ a.T) @ state["v"]
        w = w / tdsl.sqrt(tdsl.sum(w * w))
        return {"v": w, "change": tdsl.max(tdsl.abs(w - state["v"])), "turns": state["turns"] + 1}

    def goes_on(state):
        return (state["change"] > 1e-3) & (state["turns"] < most)

    return tdsl.while_loop(goes_on, step, {"v": v, "change": 1.0, "turns": 0})


@pytest.mark.parametrize(("start", "steps"), [(1, 0), (2, 1), (27, 111)])
def test_it_runs_until_the_condition_fails(backend, device, start, steps):
    assert run(collatz, torch.tensor(start), backend=backend, device=device).item() == steps


@pytest.mark.parametrize("size", [1, 19])
def test_it_carries_a_tree_with_symbolic_sizes(backend, device, size):
    a, v = sample(size, size), sample(size, seed=1)
    found = run(power_method, a, v, torch.tensor(50), backend=backend, device=device)
    v, change, turns = v.double(), 1.0, 0
    while change > 1e-3 and turns < 50:
        v, old = torch.nn.functional.normalize((a @ a.T).double() @ v, dim=0), v
        change, turns = (v - old).abs().max(), turns + 1
    assert found["turns"].item() == turns
    assert_close(found["v"], v, roundings=8)


def test_what_is_the_same_at_each_turn_leaves_the_loop():
    plan = tdsl.jit(power_method).lower(sample(8, 8), sample(8), torch.tensor(3), target="cpu")
    (loop,) = plan.storage.flow.loops
    assert [stage.family for stage in loop.stages].count("contract") == 1


def test_loops_nest_in_each_other_and_in_branches(backend, device):
    def nested(starts):
        def step(total, n):  # for 0 the loop would never end
            return total + tdsl.cond(n > 0, lambda: collatz(n), lambda: 0), None

        def again(state):
            return state[0] + 1, tdsl.scan(step, state[1], starts)[0]

        return tdsl.while_loop(lambda state: state[0] < 2, again, (0, 0))[1]

    assert run(nested, torch.tensor([3, 0, 6]), backend=backend, device=device).item() == 2 * (7 + 8)


def test_steps_past_a_run_time_length_start_no_loop(backend, device):
    def total(starts, n):
        return tdsl.scan(lambda total, x: (total + collatz(x), None), 0, starts[:n])[0]

    assert run(total, torch.tensor([3, 6, 0]), torch.tensor(2), backend=backend, device=device).item() == 15


def test_a_failed_check_ends_a_loop_that_would_go_on(backend, device):
    def search(x):
        return tdsl.while_loop(lambda i: x[i] <= 0, lambda i: i + 1, 0)

    assert run(search, torch.tensor([0.0, 0.0, 2.0]), backend=backend, device=device).item() == 2
    with pytest.raises(tdsl.CheckError, match="test_while"):
        run(search, torch.zeros(3), backend=backend, device=device)


def fill(cache, x):
    def step(state):
        i, cache = state
        return i + 1, cache.at[i].set((cache[i - 1] + x).astype(cache.dtype))

    return tdsl.while_loop(lambda state: state[0] < 4, step, (1, cache))[1]


def test_a_16_bit_cache_stays_so_and_is_updated_in_place(backend, device):
    cache, x = torch.zeros(512, 32, dtype=torch.float16), sample(32, dtype=torch.float16)
    expected = cache.clone()
    for i in (1, 2, 3):
        expected[i] = expected[i - 1] + x
    assert torch.equal(run(fill, cache, x, backend=backend, device=device).cpu(), expected)
    assert tdsl.jit(fill).lower(cache, x, target="cpu").peak_bytes < 1.1 * cache.nbytes


def test_a_signal_stops_an_endless_loop():
    spin = tdsl.jit(lambda x, end: tdsl.while_loop(lambda x: x < end, lambda x: x + 1, x), backend="cpu")
    assert spin(torch.tensor(0.0), 3.0).item() == 3
    old = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            spin(torch.tensor(0.0), np.inf)
    finally:
        signal.signal(signal.SIGVTALRM, old)
    assert spin(torch.tensor(0.0), 5.0).item() == 5


def test_verify_bisect_and_export_go_through_it():
    function, args = tdsl.jit(power_method, backend="cpu"), (sample(9, 9), sample(9), torch.tensor(4))
    assert verify(function, *args).unchecked == 0
    assert bisect(function, *args) is None
    exported = run_exported(function.lower(*args, target="cuda:90"), args, interpreting=True)
    assert_close(exported["v"], function(*args)["v"], roundings=8)


def test_a_cuda_graph_refuses_it(gpu):
    function, n = tdsl.jit(collatz), torch.tensor(6, device=gpu.device)
    assert function(n).item() == 8
    with pytest.raises(tdsl.ConfigError, match="while_loop") as caught, gpu.cuda.graph(gpu.cuda.CUDAGraph()):
        function(n)
    assert "test_while.py" in str(caught.value)


@pytest.mark.parametrize(
    ("cond_fun", "body_fun", "error", "text"),
    [
        (lambda x: x > 0, lambda x: x - 1, tdsl.ShapeError, "scalar predicate"),
        (lambda x: None, lambda x: x - 1, tdsl.TraceError, "scalar predicate"),
        (lambda x: x[0] > 0, lambda x: x[1:], tdsl.ShapeError, "changes the type of carry"),
        (lambda x: x[0] > 0, lambda x: x > 0, tdsl.DTypeError, "changes the type of carry"),
        (lambda x: x[0] > 0, lambda x: {"x": x}, tdsl.TraceError, "expected a tensor"),
        (True, lambda x: x, tdsl.TraceError, "cond_fun must be a function"),
    ],
)
def test_wrong_arguments_are_located(cond_fun, body_fun, error, text):
    with pytest.raises(error, match=text) as caught:
        tdsl.jit(lambda x: tdsl.while_loop(cond_fun, body_fun, x)).trace(sample(3))
    assert "test_while.py" in str(caught.value)
