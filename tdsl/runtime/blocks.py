"""The host's memory for a call's intermediates. Fresh pages cost more than most kernels, so it is reused.

Each thread keeps one small block. Large ones are lent from a pool, which keeps them only while the
calls that need them keep coming.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from contextlib import suppress

import numpy as np

from tdsl.runtime import forks
from tdsl.runtime.storage import ALIGNMENT, aligned

THREAD_KEEPS = 16 << 20
#: The seconds for which the pool keeps a block: the least, and the most.
_KEPT = (1.0, 30.0)
_TICK = 0.25


class Block:
    def __init__(self, size: int) -> None:
        self.size = size + size // 8
        self.memory = np.empty(self.size + ALIGNMENT, np.uint8)
        self.address = aligned(self.memory.ctypes.data)
        self.expiry = -math.inf
        #: The `id` of the borrower for whose sake it is kept.
        self.keeper = 0


class _Own(threading.local):
    block: Block | None = None
    size = address = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self.size, self.block = 0, None  # the old block goes before the new one comes
            self.block = Block(size)
            self.size, self.address = self.block.size, self.block.address
        return self.address


own = _Own()

_lock = forks.lock()
#: The blocks that no call is using. It is replaced, never changed, since a finaliser may run at any line.
_idle: tuple[Block, ...] = ()
_sweeping = False


def _forget() -> None:
    """A child would only copy the parent's pages."""
    global _idle, _sweeping
    _idle, _sweeping = (), False


forks.in_child.append(_forget)


def _drop(keeper: int | None = None) -> None:
    """Frees the blocks that have expired, and those kept for `keeper`."""
    global _idle
    with _lock:
        now, before = time.monotonic(), _idle  # which are freed after the lock is
        _idle = tuple(block for block in before if block.expiry > now and block.keeper != keeper)


def _sweep() -> None:
    global _sweeping
    while True:
        time.sleep(_TICK)
        _drop()
        with _lock:
            if not _idle:
                _sweeping = False
                return


class Borrower:
    """One program's use of the pool. Its block is kept for twice as long as it last went without."""

    def __init__(self) -> None:
        self._returned, self._pause = -math.inf, math.inf
        weakref.finalize(self, _drop, id(self)).atexit = False

    def borrow(self, size: int) -> Block:
        global _idle
        self._pause = max(time.monotonic() - self._returned, 0)
        with _lock:
            block = min((x for x in _idle if x.size >= size), key=lambda x: x.size, default=None)
            _idle = tuple(x for x in _idle if x is not block) if block else ()  # all are too small
        return block or Block(size)

    def give_back(self, block: Block, used: int) -> None:
        global _idle, _sweeping
        now = self._returned = time.monotonic()
        least, most = _KEPT
        expiry = now + min(least + 2 * self._pause, most)
        if self._pause < most and 2 * used >= block.size and expiry > block.expiry:
            block.expiry, block.keeper = expiry, id(self)
        if block.expiry > now:
            with _lock, suppress(RuntimeError):  # Python is exiting, and starts no thread
                _idle += (block,)
                if not _sweeping:
                    threading.Thread(target=_sweep, name="tdsl-memory", daemon=True).start()
                    _sweeping = True
