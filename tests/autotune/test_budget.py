"""The time that a whole call spends on quick searches. The clock moves only when a test says so."""

from types import SimpleNamespace

import pytest
import torch
from tuning import entries, forget_binaries, only_candidates

import tdsl
from tdsl.autotune import budget, search, timing, tuner
from tdsl.autotune.budget import Budget, spending
from tdsl.autotune.trial import Trial
from tdsl.runtime import jobs

LENGTHS = (3000, 9000, 1000, 7000, 5000, 8000, 2000)
XS = [torch.ones(length, 8) for length in LENGTHS]


def sums(*xs):
    return [x.sum(0) for x in xs]


@pytest.fixture
def clock(folders, monkeypatch):
    fake = SimpleNamespace(now=0.0, sleep=jobs.time.sleep)
    fake.monotonic = lambda: fake.now
    for module in (budget, search, tuner, jobs):
        monkeypatch.setattr(module, "time", fake)
    return fake


@pytest.fixture
def searched(clock, monkeypatch):
    """The rows of each kernel that is searched. A search takes the time that it aims at."""
    rows = []

    def pretend(self, untuned, sizes, seconds, most=None):
        rows.append(untuned.space.kernel.inputs[0].shape[0])
        clock.now += seconds
        return search.Winner(untuned.config, 1.0, 1.0, timed=2)

    monkeypatch.setattr(tuner.Tuner, "search", pretend)
    monkeypatch.setattr(tuner, "_TOO_SMALL", {"quick": (0, 0), "full": (0, 0)})
    monkeypatch.setattr(tuner, "predict", lambda schedule, *_: schedule.buffers[0].size * 1e-9)
    return rows


def test_the_longest_kernels_get_the_ten_seconds_and_the_rest_cost_later_processes_nothing(
    searched, clock, folders, cli
):
    assert [x[0] for x in tdsl.jit(sums)(*XS)] == list(LENGTHS)
    assert searched == [9000, 8000, 7000, 5000, 3000] and clock.now == 10
    assert len(entries(folders.cache / "tuning")) == 5
    for policy in ("quick", "frozen"):
        forget_binaries()
        again = tdsl.jit(sums, tune=policy)
        assert [x[0] for x in again(*XS)] == list(LENGTHS)
        assert again.cache_info().compiles == 0 and clock.now == 10
    assert cli("cache", "verify").status == 0
    searched.clear()
    tdsl.jit(sums, tune="full")(*XS)
    assert searched == sorted(LENGTHS, reverse=True)


def test_warm_searches_what_a_call_had_no_time_for_and_prune_forgets_it(searched, folders, cli):
    program = "import tdsl, torch\ntdsl.jit(lambda x: x.sum(0))(torch.ones(500, 8))\n"
    (folders.root / "script.py").write_text(program)
    with spending(Budget(0)):
        exec(program, {})
    assert not searched
    assert cli("warm", "--script", "script.py").status == 0 and searched == [500]
    (device,) = (folders.cache / "tuning").iterdir()
    cli("cache", "prune", "--device", device.name)
    exec(program, {})
    assert searched == [500, 500]


def test_a_kernel_weighs_as_often_as_it_runs(searched):
    with spending(Budget(2)):
        tdsl.jit(sums)(XS[1], XS[0], XS[0] + 1, XS[0] + 2, XS[0] + 3)
    assert searched == [3000]

    def looped(x, y):
        return x.sum(0), tdsl.scan(lambda z, _: (z - z.mean(0), None), y, tdsl.arange(50))[0]

    with spending(Budget(2)):
        tdsl.jit(looped, disable=["fuse"])(XS[3], XS[2])
    assert searched == [3000, 1000]


def test_programs_share_a_budget_only_within_spending(searched, clock):
    shared = Budget(7.5)
    with spending(Budget(2.5, shared)):
        tdsl.jit(sums)(*XS[:2])
    assert searched == [9000] and shared.left == 5.5
    with spending(shared):
        for x in XS[2:6]:
            tdsl.jit(sums)(x)
    assert searched == [9000, 1000, 7000, 5000] and clock.now == 7.5
    tdsl.jit(sums)(XS[6])
    assert searched[-1] == 2000


@pytest.mark.parametrize(("one_run", "found"), [(0.9, [32]), (2.5, [])])
def test_a_search_stops_before_the_calls_time_is_up(one_run, found, clock, folders, monkeypatch):
    """With what its races have shown by then, or else as one that there was no time for."""
    only_candidates(monkeypatch, {"inner": 32})
    real = Trial.runner

    def runner(trial, built):
        run = real(trial, built)

        def slowly():
            run()
            clock.now += one_run
            return 1 if built.config["inner"] == 32 else 2

        return slowly

    monkeypatch.setattr(Trial, "runner", runner)
    monkeypatch.setattr(timing, "stopwatch", lambda backend: lambda works: [work() for work in works])
    x = torch.randn(64, 100)
    for searches in (1, 0):
        function = tdsl.jit(lambda x: tdsl.nn.softmax(x, -1))
        with spending(Budget(10)):
            torch.testing.assert_close(function(x), x.softmax(-1))
        assert function.cache_info().tunings == searches and clock.now <= 10
    assert [entry.config["inner"] for entry in entries(folders.cache / "tuning")] == found
