"""Launches that run in one call from Python, and how threads share their programs."""

import pytest
import torch
from comparing import assert_close, sample

import tdsl
from tdsl.runtime import built, chains


@pytest.fixture(params=[1, 2, 5])
def threads(request, monkeypatch):
    """Even tiny kernels use them all, and with 5 on few cores some are held up."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    monkeypatch.setattr(built, "_WORTH_THREADS", 0)
    yield request.param
    torch.set_num_threads(before)


def layers(xp, x, w, rate, shift, index):
    for _ in range(6):
        x = xp.tanh(x @ w * rate)[index] + x.sum() / 999 + shift
    return x


def test_a_step_is_one_call_from_python(threads, monkeypatch):
    calls, bind = [], chains.LaunchChain.bind

    def counting(*args):
        run = bind(*args)
        return lambda *values: calls.append(run(*values))

    monkeypatch.setattr(chains.LaunchChain, "bind", counting)
    args = sample(300, 70), sample(70, 70) / 9, 0.3, -2, torch.arange(300).flip(0)
    function = tdsl.jit(lambda *x: layers(tdsl, *x), specs=(None, None, tdsl.float32, tdsl.int64, None))
    first = function(*args)
    assert len(calls) == 1 and len(function.lower(*args).kernels) >= 12
    assert_close(first, layers(torch, args[0].double(), args[1].double(), *args[2:]), roundings=40)
    assert all(torch.equal(function(*args), first) for _ in range(30))


def test_python_gets_a_turn_after_much_work(monkeypatch):
    turns, run_chain = [], chains._RUN
    monkeypatch.setattr(built.Built, "work", lambda *args: 2**32)
    monkeypatch.setattr(chains, "_RUN", lambda at: lambda *v: turns.append(v) or run_chain(at)(*v))
    x = sample(40, 40) / 9
    found = tdsl.jit(lambda x: x @ x @ x @ x @ x @ x)(x)
    assert len(turns) == 3
    assert_close(found, torch.linalg.matrix_power(x.double(), 6))


def test_threads_share_updates_only_where_they_cannot_meet(threads):
    def updates(x, y, rows, columns):
        places = tdsl.arange(len(x))[:, None], columns
        return tdsl.zeros_like(x).at[rows].add(x), tdsl.zeros_like(x).at[places].add(y)

    x, rows, columns = (
        sample(600, 512, dtype=torch.int32),
        torch.arange(600) % 3,
        torch.randint(5, (600, 512)),
    )
    function = tdsl.jit(updates)
    for _ in range(5):
        by_rows, by_columns = function(x, -x, rows, columns)
        assert torch.equal(by_rows, torch.zeros_like(x).index_add(0, rows, x))
        assert torch.equal(by_columns, torch.zeros_like(x).scatter_add(1, columns, -x))
    launches = [kernel.launch for kernel in function.lower(x, -x, rows, columns).kernels]
    assert threads == 1 or sum(launch.in_turn < launch.programs for launch in launches if launch.apart) == 2
