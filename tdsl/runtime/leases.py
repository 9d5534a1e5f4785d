"""Bounds the code that is loaded, however many functions and sizes a process has seen.

Code stays loaded while a launch refers to it. A program holds its launches on a lease, which can be
ended at any time: a call that is running has references of its own, and the next one renews it.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

Launches = tuple[Callable[..., None], ...]

#: A library takes five of the 65,530 memory mappings that Linux allows a process.
MOST_LOADED = 4096
#: Grows towards that only as far as code that was unloaded is wanted again.
_allowed = 256

_loaded: weakref.WeakSet[object] = weakref.WeakSet()
#: By `id`, the oldest first.
_leases: OrderedDict[int, weakref.ref[Lease]] = OrderedDict()


def count_loaded(code: object) -> None:
    """It counts for as long as it lives."""
    _loaded.add(code)


class Lease:
    """Use it as `lease.launches or lease.renew()`."""

    def __init__(self, bind: Callable[[], Launches]) -> None:
        self._bind = bind
        self.launches: Launches = ()
        self._begin(bind())

    def renew(self) -> Launches:
        global _allowed
        before, launches = len(_loaded), self._bind()
        _allowed = min(_allowed + max(len(_loaded) - before, 0), MOST_LOADED)
        self._begin(launches)
        return launches

    def _begin(self, launches: Launches) -> None:
        with suppress(KeyError):  # there is no other lease to end
            while len(_loaded) > _allowed:
                if oldest := _leases.popitem(last=False)[1]():
                    oldest.launches = ()
        self.launches, key, forget = launches, id(self), _leases.pop
        _leases[key] = weakref.ref(self, lambda _: forget(key, None))
