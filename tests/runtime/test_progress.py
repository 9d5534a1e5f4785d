"""What long work says on stderr. The clock moves only when a test says so."""

import io
import math
import sys
from types import SimpleNamespace

import pytest
import torch

import tdsl
from tdsl.runtime import progress
from tdsl.runtime.cpu import CpuBackend


@pytest.fixture
def clock(folders, monkeypatch):
    fake = SimpleNamespace(now=0.0)
    fake.monotonic = lambda: fake.now
    monkeypatch.setattr(progress, "time", fake)
    monkeypatch.setattr(progress, "_thread", progress._Thread())
    monkeypatch.setattr(progress, "_last_shown", -math.inf)
    monkeypatch.delenv("TDSL_PROGRESS")
    return fake


@pytest.fixture
def slow_printing(clock, monkeypatch):
    real = CpuBackend.source

    def source(*arguments, anonymous=False):
        clock.now += 4 * anonymous
        return real(*arguments, anonymous)

    monkeypatch.setattr(CpuBackend, "source", source)


def work(clock, seconds, pause=0, name="model"):
    clock.now += pause
    with progress.working(name):
        for step in range(1, seconds + 1):
            clock.now += 1
            progress.doing(f"step {step}")


def test_a_log_gets_a_line_after_three_seconds_and_then_every_ten(clock, capsys):
    work(clock, 2)
    assert capsys.readouterr() == ("", "")
    work(clock, 22, pause=5)
    assert capsys.readouterr() == ("", "tdsl: model: step 3 (3 s)\ntdsl: model: step 13 (13 s)\n")


def test_short_pieces_of_work_add_up_and_the_pauses_do_not(clock, capsys):
    for name in "abcd":
        work(clock, 1, name=name)
    for _ in range(4):
        work(clock, 1, pause=1.5)
    assert capsys.readouterr().err == "tdsl: model: step 1 (3 s)\n"


def test_a_terminal_gets_one_line_that_is_erased(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "20")
    terminal.isatty = lambda: True
    work(clock, 4)
    assert terminal.getvalue().split("\r\x1b[K") == ["", "tdsl: model: step 3\r", "tdsl: model: step 4\r", ""]


def two_kernels(x):
    return x.sum(0), x.reshape(-1).cumsum(0)


def test_a_slow_call_shows_progress_unless_told_not_to(slow_printing, clock, capsys, monkeypatch):
    tdsl.jit(two_kernels)(torch.ones(2, 3))
    assert capsys.readouterr().err == "tdsl: two_kernels: building kernel 2 of 2 (4 s)\n"
    clock.now += 100
    monkeypatch.setenv("TDSL_PROGRESS", "off")
    tdsl.jit(two_kernels)(torch.ones(2, 3))
    assert capsys.readouterr().err == ""


def test_a_call_needs_no_stderr(slow_printing, monkeypatch):
    (closed := io.StringIO()).close()
    for stream in (None, closed):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "_last_shown", -math.inf)
        assert tdsl.jit(two_kernels)(torch.ones(2, 3))[1][-1] == 6


def test_a_commands_own_bar_stands_alone(slow_printing, capsys):
    from tdsl.cli import output

    with output.progress():
        tdsl.jit(two_kernels)(torch.ones(2, 3))
    assert capsys.readouterr().err == ""
