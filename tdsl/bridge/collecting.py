"""Keeps Python's garbage collector from walking all of torch again and again while a model is compiled."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def without_full_collections() -> Iterator[None]:
    """They would take a sixth of a large model's first call. Young garbage is still collected."""
    first, second, old = gc.get_threshold()
    if old == _NEVER:  # the block that was there first, perhaps in another thread, restores it
        yield
        return
    gc.set_threshold(first, second, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(first, second, old)
