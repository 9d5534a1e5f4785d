"""Runs compilers: side by side, each within a time limit, and so that Ctrl-C ends them at once."""

from __future__ import annotations

import atexit
import math
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tdsl.ir.errors import CompileError
from tdsl.runtime import forks, progress
from tdsl.runtime.settings import working_folder

#: The seconds that compiling one kernel may take.
TIME_LIMIT = 120.0
_POLL = 0.005
#: The seconds in which a job that is told to stop ends its process and removes its files.
_GRACE = 0.4

K = TypeVar("K")
R = TypeVar("R")


class Overrun(CompileError):
    """A compiler that was stopped at the time limit."""


class OutOfTime(Exception):
    """Work that was given up, because it would have gone on past its caller's deadline."""


class Stopped(BaseException):
    """Ends a job whose result nobody waits for any more."""


class _Current(threading.local):
    stop = threading.Event()


_current = _Current()
#: What each of this process's jobs would leave behind, with how to remove it.
_litter: dict[Any, Callable[[Any], None]] = {}
forks.in_child.append(_litter.clear)


def _remove(thing: Any) -> None:
    if remove := _litter.pop(thing, None):
        remove(thing)


@atexit.register
def _remove_all() -> None:
    """A daemon thread ends without running its `finally`."""
    for thing in reversed(list(_litter)):
        _remove(thing)


def compilers() -> int:
    """How many to run at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 16)


def check_stop() -> None:
    """For a job to call between its steps."""
    if _current.stop.is_set():
        raise Stopped


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Unlike a TemporaryDirectory, it is not deleted when a forked child exits."""
    try:
        with forks.postponed():
            os.makedirs(tempfile.gettempdir(), exist_ok=True)  # it may have been deleted
            folder = Path(tempfile.mkdtemp(prefix="tdsl-"))
            _litter[folder] = lambda path: shutil.rmtree(path, ignore_errors=True)
    except OSError as error:
        raise CompileError(f"a compiler needs a temporary folder: {error}", "name one in $TMPDIR") from None
    try:
        yield folder
    finally:
        _remove(folder)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With all that it has started: a compiler's driver does none of the work itself."""
    if process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(command: Sequence[str], given: bytes = b"", limit: float | None = None) -> tuple[int, str]:
    """A tool's exit status and all that it printed, with `given` as its input."""
    limit, process = limit or TIME_LIMIT, None
    began = time.monotonic()
    # Files, because a pipe would stay open in any child that is forked meanwhile.
    with scratch_folder() as folder:
        try:
            (folder / "input").write_bytes(given)
            with open(folder / "input") as source, open(folder / "output", "w") as sink, forks.postponed():
                process = subprocess.Popen(
                    command,
                    stdin=source,
                    stdout=sink,
                    stderr=sink,
                    cwd=working_folder() or folder,
                    env=os.environ | {"TMPDIR": str(folder)},
                    start_new_session=True,
                )
                _litter[process] = _kill
            while process.poll() is None:
                if (taken := time.monotonic() - began) > limit:
                    raise Overrun(f"{command[0]} did not finish in {limit:g} s, and was stopped")
                check_stop()
                time.sleep(min(_POLL + taken / 50, _GRACE / 8))
            return process.returncode, (folder / "output").read_text(errors="replace")
        except OSError as error:
            raise CompileError(f"{command[0]} could not be run: {error.strerror}") from None
        finally:
            _remove(process)


def detached(error: CompileError) -> CompileError:
    """A traceback holds every caller's frame, and with them a search's tensors, in a cycle."""
    return type(error)(str(error))


@dataclass(eq=False)
class _Task:
    name: str
    work: Callable[[], Any]
    stop: threading.Event = field(default_factory=threading.Event)
    began: float = math.inf
    #: Its result, or what it raised.
    outcome: Any = None
    done: bool = False

    def start(self, changed: threading.Event) -> bool:
        """False if it had to be done here and now."""
        try:
            threading.Thread(target=self._perform, args=[changed], name="tdsl-job").start()
        except RuntimeError:  # Python is exiting, or the process may have no more threads
            self._perform(changed)
            return False
        return True

    def _perform(self, changed: threading.Event) -> None:
        self.began, _current.stop = time.monotonic(), self.stop
        try:
            self.outcome = self.work()
        except CompileError as error:
            self.outcome = detached(error)
        except BaseException as error:
            self.outcome = error
        finally:
            del _current.stop
            self.done = True
            changed.set()


def aside(work: Callable[[], None]) -> None:
    """Waits for native code that takes long. After Ctrl-C it runs to its end, unseen."""
    job, ended = _Task("", work), threading.Event()
    job.start(ended)
    while not ended.wait(0.1):  # the signal may have gone to another thread, which wakes nobody
        pass
    if job.outcome is not None:
        raise job.outcome


def in_parallel(
    works: Iterable[tuple[K, str, Callable[[], R]]], deadline: float = math.inf
) -> dict[K, R | CompileError]:
    """Each kernel's compilation, given with its name. After an overrun, those not begun share its error.

    The next is asked for when there is room for it, so the caller makes it while the others run.
    Otherwise the caller only waits, and sees Ctrl-C and the time limit even while a job is in native code.
    """
    waiting, changed = iter(works), threading.Event()
    running: dict[K, _Task] = {}
    outcomes: dict[K, Any] = {}
    try:
        while True:
            while len(running) < compilers() and (work := next(waiting, None)):
                job = running[work[0]] = _Task(*work[1:])
                if not job.start(changed):
                    break
            if not running:
                return outcomes
            if time.monotonic() + _GRACE > deadline:
                raise OutOfTime
            progress.tick()
            changed.wait(0.1)
            changed.clear()
            for key, job in list(running.items()):
                if job.done:
                    outcome = job.outcome
                elif time.monotonic() > job.began + TIME_LIMIT + _GRACE:
                    _stop([job])
                    outcome = Overrun(f"kernel {job.name} did not compile in {TIME_LIMIT:g} s")
                else:
                    continue
                del running[key]
                if isinstance(outcome, BaseException) and not isinstance(outcome, CompileError):
                    raise outcome
                outcomes[key] = outcome
                if isinstance(outcome, Overrun):
                    outcomes |= {other: outcome for other, _, _ in waiting}
    finally:
        _stop(list(running.values()))


def _stop(jobs: Sequence[_Task]) -> None:
    """One that is in native code goes on to the end of its step, unseen."""
    deadline = time.monotonic() + _GRACE
    for job in jobs:
        job.stop.set()
    while not all(job.done for job in jobs) and time.monotonic() < deadline:
        time.sleep(_POLL)
