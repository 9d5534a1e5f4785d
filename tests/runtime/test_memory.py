"""Loaded code and the memory for intermediates are bounded, and given back."""

import gc
import sys
import threading
import time
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tuning import only_candidates

import tdsl
from tdsl.runtime import blocks, leases, triton

N = tdsl.dim("N")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def mapped():
    """The kernels' libraries that the system says are loaded."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:tdsl" in line or "/kernel.so" in line}


@pytest.fixture
def fresh(monkeypatch):
    """Counts only the test's own code, and gives the libraries that it has loaded."""
    monkeypatch.setattr(leases, "_loaded", weakref.WeakSet())
    monkeypatch.setattr(leases, "_leases", OrderedDict())
    monkeypatch.setattr(leases, "_allowed", leases._allowed)
    gc.collect()
    before = mapped()
    return lambda: len(mapped() - before)


def adders(count, **options):
    return [tdsl.jit(lambda x, n=n: x + (n + 0.375), **options) for n in range(count)]


@on_linux
def test_libraries_go_with_their_functions(fresh):
    functions = adders(3)
    assert [f(torch.zeros(1)).item() for f in functions] == [0.375, 1.375, 2.375] and fresh() == 3
    del functions
    gc.collect()
    assert fresh() == 0


@on_linux
def test_a_search_leaves_only_the_winner_loaded(fresh, folders, monkeypatch):
    only_candidates(monkeypatch, {"outer": 4}, {"outer": 16})
    function = tdsl.jit(lambda x: x * 1.375)
    function(torch.ones(40, 600))
    gc.collect()
    assert function.cache_info().compiles == 3 and fresh() == 1


@on_linux
def test_libraries_are_bounded_while_threads_run_them(fresh, monkeypatch):
    monkeypatch.setattr(leases, "_allowed", 2)
    monkeypatch.setattr(leases, "MOST_LOADED", 2)
    functions, x = adders(5, specs=(tdsl.float32[N],)), torch.zeros(50_000)

    def work(start):
        return all(functions[n % 5](x)[-1] == n % 5 + 0.375 for n in range(start, start + 200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert work(0) and fresh() <= 2
    assert sum(f.cache_info().compiles for f in functions) <= 5


@on_linux
def test_code_that_is_wanted_again_stays(fresh, monkeypatch):
    monkeypatch.setattr(leases, "_allowed", 1)
    functions = adders(3)
    for loaded in (1, 3, 3):
        assert all(f(torch.zeros(1)) for f in functions) and fresh() == loaded


def test_unused_gpu_modules_are_unloaded_unless_a_graph_may_hold_them(emulate, folders, monkeypatch):
    monkeypatch.setattr(triton, "_MOST_UNUSED", 1)
    monkeypatch.setattr(triton, "_on_devices", set())
    monkeypatch.setenv("TDSL_TUNE", "off")
    unloaded, x = [], torch.zeros(16)
    monkeypatch.setattr(triton.internals(), "unload", unloaded.extend)
    with emulate() as gpu:
        kept, dropped, captured = adders(3)
        kept(x), dropped(x)
        with gpu.cuda.stream(gpu.cuda.Stream()):
            captured(x)
        del dropped, captured
        gc.collect()
        assert tdsl.jit(lambda x: x - 1)(x)[0] == -1 and len(unloaded) == 1
        assert [f(x)[0] for f in adders(3)] == [0.375, 1.375, 2.375] and len(gpu.loaded) == 5


@pytest.fixture
def pool(monkeypatch):
    """A clock that the test moves, and the blocks that have been made, by weak references."""
    state = SimpleNamespace(now=0.0, made=[])

    class Noted(blocks.Block):
        def __init__(self, size):
            super().__init__(size)
            state.made.append(weakref.ref(self.memory))

    monkeypatch.setattr(blocks, "Block", Noted)
    monkeypatch.setattr(blocks, "THREAD_KEEPS", 100_000)
    monkeypatch.setattr(blocks, "_idle", ())
    monkeypatch.setattr(blocks, "time", SimpleNamespace(monotonic=lambda: state.now, sleep=time.sleep))
    state.alive = lambda: [memory().size for memory in state.made if memory() is not None]
    return state


def with_an_intermediate():
    function = tdsl.jit(lambda x: x.cumsum(0)[::-1].cumsum(0), specs=(tdsl.int32[N],))

    def call(size):
        assert function(torch.ones(size, dtype=torch.int32))[1] == 2 * size - 1

    return call


def test_one_large_call_keeps_nothing_and_repeated_ones_share_a_block(pool):
    call = with_an_intermediate()
    call(100_000)
    assert len(pool.made) == 1 and not pool.alive()
    for _ in range(5):
        pool.now += 3
        call(100_000)
    with ThreadPoolExecutor(1) as other:
        other.submit(call, 90_000).result()
    assert len(pool.made) == 2 and pool.alive()
    del call
    gc.collect()
    assert not pool.alive()


def test_a_large_block_goes_when_calls_get_smaller_and_when_they_stop(pool):
    call = with_an_intermediate()
    call(4_000_000), call(4_000_000)
    (large,) = pool.alive()
    for _ in range(4):
        pool.now += 0.6
        call(40_000)
    assert pool.alive() and max(pool.alive()) < large / 2
    pool.now += 31
    deadline = time.monotonic() + 60
    while pool.alive():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_threads_own_block_goes_with_it(pool):
    call = with_an_intermediate()
    (thread := threading.Thread(target=lambda: [call(1000) for _ in range(3)])).start()
    thread.join()
    assert len(pool.made) == 1 and not pool.alive()
