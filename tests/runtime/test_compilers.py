"""Compilers that are slow, hang, are interrupted, or are not there."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tuning import entries, forget_binaries, forked, in_new_process, only_candidates

import tdsl
from tdsl.autotune.search import Search
from tdsl.passes import pipeline
from tdsl.runtime import jobs
from tdsl.runtime.cpu import CpuBackend, CpuBinary

pytestmark = pytest.mark.usefixtures("folders")
X = torch.arange(6.0).reshape(2, 3)


def two_kernels(x):
    return (x * 2).sum(0), (x.reshape(-1) * 3).cumsum(0)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Hanging:
    """A tool that starts a process of its own, writes half a file, and never ends."""

    def __init__(self, root):
        self.path, self.log, self.temporary = root / "hanging", root / "pids", root / "temporary"
        self.log.touch()
        self.temporary.mkdir()
        self.path.write_text(
            '#!/bin/sh\n[ "$1" = --version ] && [ -z "$CC" ] && echo "release 12.8" && exit\n'
            f'echo half > "$TMPDIR/part.o"\nsleep 100 &\necho $$ $! >> {self.log}\nwait\n'
        )
        self.path.chmod(0o755)

    @property
    def pids(self):
        return self.log.read_text().split()

    def check_nothing_is_left(self):
        assert self.pids
        until(lambda: not any(map(is_running, self.pids)) and not list(self.temporary.iterdir()))


@pytest.fixture
def hanging(folders, monkeypatch):
    tool = Hanging(folders.root)
    monkeypatch.setattr(tempfile, "tempdir", str(tool.temporary))
    monkeypatch.setenv("CC", str(tool.path))
    return tool


def test_a_compiler_that_hangs_is_stopped_once(hanging, folders, monkeypatch):
    monkeypatch.setattr(jobs, "TIME_LIMIT", 0.5)
    monkeypatch.setattr(jobs, "compilers", lambda: 1)
    function = tdsl.jit(two_kernels)
    with pytest.raises(tdsl.CompileError, match=r"did not (finish|compile) in 0\.5 s"):
        function(X)
    hanging.check_nothing_is_left()
    assert len(hanging.pids) == 2 and not folders.cache.exists()


def test_ptxas_has_the_time_limit_too(hanging, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC")
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(hanging.path))
    real = jobs.run
    monkeypatch.setattr(jobs, "run", lambda command: real(command, limit=0.5))
    with pytest.raises(tdsl.CompileError, match=r"hanging did not finish"):
        tdsl.jit(lambda x: x + 1).lower(X, target="cuda:80").compile()
    hanging.check_nothing_is_left()


def test_doctor_reports_a_compiler_that_hangs(hanging, cli, monkeypatch):
    real = jobs.run
    monkeypatch.setattr(jobs, "run", lambda command, limit: real(command, limit=limit / 20))
    assert "did not finish" in cli("doctor").out
    hanging.check_nothing_is_left()


def test_a_compiler_within_the_process_cannot_hold_the_caller(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(jobs, "TIME_LIMIT", 0.01)
    monkeypatch.setattr(jobs, "_GRACE", 0.01)
    outcome = jobs.in_parallel([(0, "slow", lambda: released.wait(60))])[0]
    released.set()
    assert isinstance(outcome, tdsl.CompileError) and "slow did not compile" in str(outcome)


def test_compilers_are_stopped_at_a_deadline(hanging, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 20 * bool(hanging.pids), sleep=time.sleep)
    monkeypatch.setattr(jobs, "time", clock)
    with pytest.raises(jobs.OutOfTime):
        jobs.in_parallel([(0, "slow", lambda: jobs.run([str(hanging.path)]))], time.monotonic() + 19)
    hanging.check_nothing_is_left()


@pytest.mark.parametrize("broken", [False, True])
def test_kernels_share_a_run_of_the_compiler_and_each_binary_stands_alone(broken, folders, monkeypatch):
    """If the joined file does not compile, each kernel is compiled by itself."""
    real, runs = jobs.run, []

    def run(command, source):
        runs.append(source)
        return (1, "error") if broken and b"tdsl_run_1" in source else real(command, source)

    monkeypatch.setattr(jobs, "compilers", lambda: 1)
    monkeypatch.setattr(jobs, "run", run)
    assert tdsl.jit(two_kernels)(X)[1].tolist() == [0, 3, 9, 18, 30, 45]
    assert len(runs) == (3 if broken else 1)
    kept = {path: path.read_bytes() for path in (folders.cache / "binaries").iterdir()}
    for lost in kept:
        forget_binaries()
        lost.unlink()
        sums, running = (again := tdsl.jit(two_kernels))(X)
        assert (sums.tolist(), running[-1], again.cache_info().compiles) == ([6, 10, 14], 45, 1)
        lost.write_bytes(kept[lost])
    assert len(kept) == 2


def test_kernels_with_several_bodies_can_share_a_run(monkeypatch):
    def parts(x):
        return [x, -x, x * x, x + 1, x[::-1], x / 2]

    real, runs = jobs.run, []
    monkeypatch.setattr(jobs, "compilers", lambda: 1)
    monkeypatch.setattr(jobs, "run", lambda *given: runs.append(given[1]) or real(*given))
    found = tdsl.jit(lambda x: [tdsl.concat(parts(x), axis=axis) for axis in (0, 1)])(X.numpy())
    assert [x.tolist() for x in found] == [np.concatenate(parts(X.numpy()), axis).tolist() for axis in (0, 1)]
    assert len(runs) == 1 and b"unnamed1_kernel_1" in runs[0]


def test_ctrl_c_ends_the_compilers_and_the_call_can_be_made_again(hanging, monkeypatch):
    def interrupt():
        until(lambda: hanging.pids)
        os.kill(os.getpid(), signal.SIGINT)

    function, before = tdsl.jit(two_kernels), signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            function(X)
    finally:
        signal.signal(signal.SIGINT, before)
    hanging.check_nothing_is_left()
    monkeypatch.delenv("CC")
    assert function(X)[0].tolist() == [6, 10, 14]


def test_ctrl_c_need_not_wait_for_a_long_candidate(monkeypatch):
    """Native code that holds its thread is played by a wait during which the signal is blocked."""
    released, ended, real = threading.Event(), [], CpuBinary.bind

    def long_kernel(*_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        ended.append(released.wait(20))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    only_candidates(monkeypatch, {"outer": 4})
    monkeypatch.setattr("tdsl.autotune.trial._LONG", 0)
    monkeypatch.setattr(CpuBinary, "bind", lambda *_: long_kernel)
    function, before = tdsl.jit(lambda x: x * 5), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            function(x := torch.ones(40, 600))
        assert not ended
    finally:
        signal.signal(signal.SIGINT, before)
        released.set()
    monkeypatch.setattr(CpuBinary, "bind", real)
    assert function(x).eq(5).all() and function.cache_info().tunings == 2


def test_a_search_ends_at_a_candidate_that_overruns(folders, monkeypatch):
    tdsl.jit(lambda x: x * 5, tune="off")(x := torch.ones(40, 600))
    only_candidates(monkeypatch, *({"outer": 2**n} for n in range(10)))
    monkeypatch.setattr(jobs, "compilers", lambda: 1)
    monkeypatch.setattr("tdsl.autotune.search.compilers", lambda: 1)
    tried = []

    def overrun(command, source):
        tried.append(source)
        raise jobs.Overrun("too slow")

    monkeypatch.setattr(jobs, "run", overrun)
    assert tdsl.jit(lambda x: x * 5)(x).eq(5).all()
    assert len(tried) == len(entries(folders.cache / "tuning")) == 1


@pytest.mark.parametrize("shared", [True, False], ids=["one function", "a function each"])
def test_eight_threads_compile_each_kernel_once(shared, monkeypatch):
    real, compiled, start = jobs.run, [], threading.Barrier(8)
    monkeypatch.setattr(jobs, "run", lambda *given: compiled.append(given[1]) or real(*given))
    functions = [tdsl.jit(two_kernels)] * 8 if shared else [tdsl.jit(two_kernels) for _ in range(8)]

    def call(function):
        start.wait()
        return function(X)[0].tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, functions)) == [[6, 10, 14]] * 8
    assert (
        b"".join(compiled).count(b"void tdsl_run")
        == sum(f.cache_info().compiles for f in set(functions))
        == 2
    )


@pytest.fixture
def held_up(monkeypatch):
    """`held_up(owner, name, call)` makes `call` on another thread, which stops in that method."""
    entered, released, parent = threading.Event(), threading.Event(), os.getpid()

    def hold(owner, name, call):
        real = getattr(owner, name)

        def held(*arguments):
            if os.getpid() == parent and not entered.is_set():
                entered.set()
                released.wait(60)
            return real(*arguments)

        monkeypatch.setattr(owner, name, held)
        future = pool.submit(call)
        assert entered.wait(60)
        return future

    with ThreadPoolExecutor(1) as pool:
        yield hold
        released.set()


def test_a_search_holds_up_no_call_that_needs_none(held_up, monkeypatch):
    function = tdsl.jit(lambda x: x * 5, specs=(tdsl.float32[tdsl.dim("N")],))
    function(torch.ones(3))
    searching = held_up(Search, "run", lambda: function(torch.ones(1 << 21)))
    assert function(torch.ones(3)).sum() == 15 and function(torch.ones(9)).sum() == 45
    assert tdsl.jit(lambda x: x * 6)(X).sum() == 90
    assert not searching.done()
    monkeypatch.setattr("tdsl.autotune.search.neighbours", lambda *_: [])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("moment", ["optimising", "compiling", "searching"])
def test_a_child_forked_at_any_moment_can_tune_the_same_call(moment, held_up, folders, monkeypatch):
    only_candidates(monkeypatch)
    place = {
        "optimising": (pipeline, "optimise"),
        "compiling": (CpuBackend, "compile"),
        "searching": (Search, "run"),
    }
    function, x = tdsl.jit(lambda a, b: a @ b), torch.ones(300, 300).T
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        want = x @ (x + x) / 2  # which starts this thread's team
        held_up(*place[moment], lambda: function(x, x))
        child = forked(lambda: torch.testing.assert_close(function(x, x), want))
        child.join(50)
        child.kill()
        assert child.exitcode == 0 and torch.get_num_threads() == 2
        assert [entry.units for entry in entries(folders.cache / "tuning")] == [1]
    finally:
        torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_an_import_that_the_child_would_need(folders, monkeypatch):
    Path("late.py").write_text("import time\ntime.sleep(0.3)\nready = True\n")
    monkeypatch.syspath_prepend(folders.root)
    monkeypatch.setattr("tdsl.runtime.forks._IMPORTED_LATE", ("late",))
    threading.Thread(target=__import__, args=["late"]).start()
    until(lambda: "late" in sys.modules)
    child = forked(lambda: __import__("late").ready)
    child.join(50)
    child.kill()
    del sys.modules["late"]
    assert child.exitcode == 0


def test_a_call_compiles_where_python_starts_no_more_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert tdsl.jit(two_kernels)(X)[0].tolist() == [6, 10, 14]


def test_a_thread_can_make_a_first_call_after_the_main_one_has_returned():
    program = (
        "import threading, torch, tdsl\n"
        "def serve():\n"
        "    threading.main_thread().join()\n"
        "    print(tdsl.jit(lambda x: (x.sum(0), x.reshape(-1).cumsum(0)))(torch.ones(2, 3))[1][-1].item())\n"
        "threading.Thread(target=serve).start()"
    )
    assert in_new_process(["-c", program]) == "6.0\n"


@pytest.mark.parametrize("wrong", ["/no/such/cc -O1", "'cc"])
def test_a_wrong_cc_is_named(wrong, monkeypatch):
    monkeypatch.setenv("CC", wrong)
    with pytest.warns(UserWarning, match=r"\$CC is .*cc.* so it uses"):
        assert tdsl.jit(lambda x: x + 1)(X).sum() == 21


def test_a_cc_that_is_no_program_is_a_compile_error(folders, monkeypatch):
    (file := folders.root / "cc").write_text("not a program")
    file.chmod(0o755)
    monkeypatch.setenv("CC", str(file))
    with pytest.raises(tdsl.CompileError, match="could not be run"):
        tdsl.jit(lambda x: x + 1)(X)


def test_deleted_folders_break_no_call(backend, device, folders, cli, monkeypatch):
    x = X.to(device)
    function = tdsl.jit(lambda x: x + 1, backend=backend)
    function(x)
    only_candidates(monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(folders.root / "temporary"))
    shutil.rmtree(folders.root)
    assert function(x[:1]).sum() == 6 and tdsl.jit(lambda x: x + 2, backend=backend)(x).sum() == 27
    assert cli("doctor").status == 0
