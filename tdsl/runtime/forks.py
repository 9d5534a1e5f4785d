"""Makes `fork` safe. The child has only the forking thread, so it must never wait for another."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import filelock  # noqa: F401 (its hooks must not be added by an import that a fork is waiting for)
import torch

#: The seconds for which a fork waits for other threads.
_PATIENCE = 60.0
#: The packages of which a first call imports some part.
_IMPORTED_LATE = ("tdsl", "torch", "triton", "numpy", "sympy", "encodings")
_PAUSE_SOFT = 1

#: Finds the symbols of the OpenMP runtime that torch loaded, if it has one.
openmp = ctypes.CDLL(torch._C.__file__)
is_child = False
#: What other modules do in a new child.
in_child: list[Callable[[], None]] = []

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_door = threading.RLock()
#: A thread's identity for each `postponed` block that it is in.
_inside: list[int] = []


def lock() -> threading.RLock:
    """One that a child finds free, unless the forking thread holds it."""
    _locks.add(made := threading.RLock())
    return made


@contextmanager
def postponed() -> Iterator[None]:
    """Other threads' forks wait for the end of this block, whose state a child could not mend."""
    me = threading.get_ident()
    with threading.RLock() if me in _inside else _door:
        _inside.append(me)
    try:
        yield
    finally:
        _inside.remove(me)


def _others_are_busy() -> bool:
    imports = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    ours = (held() for name, held in imports.items() if name.partition(".")[0] in _IMPORTED_LATE)
    busy = {*_inside, *(held.owner for held in ours if held)}
    return bool(busy - {threading.get_ident(), None})


def _before() -> None:
    _door.acquire()
    # GNU OpenMP keeps a team for each thread, and a child would wait for its team for ever. Once it
    # is ended, each process starts another when it needs one.
    if hasattr(openmp, "omp_pause_resource_all"):
        openmp.omp_pause_resource_all(_PAUSE_SOFT)
    deadline = time.monotonic() + _PATIENCE
    while _others_are_busy() and time.monotonic() < deadline:
        time.sleep(0.001)


def _property_locks() -> Iterator[Any]:
    """In Python 3.11 each `cached_property` has one."""
    for name, module in sys.modules.copy().items():
        for kind in vars(module).values() if name.startswith("tdsl.") else ():
            for member in vars(kind).values() if issubclass(type(kind), type) else ():
                if type(member) is functools.cached_property and hasattr(member, "lock"):
                    yield member.lock


def _in_child() -> None:
    global is_child
    is_child = True
    _inside[:] = [thread for thread in _inside if thread == threading.get_ident()]
    for held in (*_locks, *_property_locks()):
        if not held._is_owned():
            held._at_fork_reinit()
    _door._at_fork_reinit()  # type: ignore[attr-defined]
    if hasattr(openmp, "GOMP_parallel") and not hasattr(openmp, "omp_pause_resource_all"):
        torch.set_num_threads(1)  # a runtime from before OpenMP 5 cannot end its team
    for reset in in_child:
        reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_door.release, after_in_child=_in_child)
