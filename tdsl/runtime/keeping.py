"""Holds what was computed from constant weights, until they change or are freed.

Programs that compute the same from the same weights share it, whatever their other sizes.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tdsl.runtime.backend import Backend
from tdsl.runtime.storage import ask_for_huge_pages

_GIVEN = "tdsl_given"
_ADDRESS, _VERSION = torch.Tensor.data_ptr, operator.attrgetter("_version")


class _Kept(NamedTuple):
    memory: torch.Tensor
    versions: list[int]
    #: Each drops the entry when what it refers to dies.
    watchers: list[weakref.ref[Any]]


_entries: dict[Hashable, _Kept] = {}


def standing_for(tensor: torch.Tensor, given: Any) -> torch.Tensor:
    """Notes that a call has made `tensor` from the caller's tensor or array."""
    if tensor is not given:
        vars(tensor)[_GIVEN] = given
    return tensor


def _origin(x: Any) -> tuple[Any, Hashable, int]:
    """What it is a view of, where it lies, and its version."""
    if isinstance(x, torch.Tensor):
        origin = x if x._base is None else x._base
        return origin, (id(origin), x.data_ptr(), x.stride()), 0 if x.is_inference() else x._version
    origin = x.base if isinstance(x.base, type(x)) else x
    return origin, (id(origin), x.ctypes.data, x.strides), 0


class Keeper:
    """For `size` bytes that are computed by the `recipe`."""

    def __init__(self, recipe: Hashable, size: int, backend: Backend) -> None:
        self._recipe, self._size, self._backend = recipe, size, backend
        #: For a quick look: what told the last call's weights, and their memory while it has an entry.
        self._last: tuple[object, Callable[[], torch.Tensor | None]] = None, lambda: None

    def find(self, *weights: torch.Tensor) -> tuple[torch.Tensor, Callable[[], None] | None]:
        """The memory, and if it has yet to be filled, what to call when it has been."""
        try:
            stamp = (*map(id, weights), *map(_ADDRESS, weights), *map(_VERSION, weights))
        except RuntimeError:  # an inference tensor has no version
            stamp = ()
        last, held = self._last
        if stamp == last and (memory := held()) is not None:
            return memory, None
        memory, keep = self._look_up(weights)
        if stamp and not keep and not any(_GIVEN in vars(x) for x in weights):
            self._last = stamp, weakref.ref(memory)
        return memory, keep

    def _look_up(self, weights: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Callable[[], None] | None]:
        origins, places, versions = zip(*[_origin(vars(x).get(_GIVEN, x)) for x in weights])
        key, backend = (self._recipe, places), self._backend
        if (entry := _entries.get(key)) and entry.versions == [*versions]:
            return entry.memory, None
        _entries.pop(key, None)
        del entry
        memory = torch.empty(self._size, dtype=torch.uint8, device=backend.device)
        if backend.device.type == "cpu":
            ask_for_huge_pages(memory.data_ptr(), self._size)

        def keep() -> None:
            if backend.capturing():  # nothing has run yet, and each replay will fill it again
                return
            if backend.device.type == "cuda":  # the next call may be on another stream
                torch.cuda.current_stream(backend.device).synchronize()
            _entries[key] = _Kept(memory, [*versions], _watching(origins, key))

        return memory, keep


def _watching(origins: Sequence[Any], key: Hashable) -> list[weakref.ref[Any]]:
    """A tensor outlives its memory if it is given other data."""
    storages = (x.untyped_storage() for x in origins if isinstance(x, torch.Tensor))
    forget = _entries.pop
    return [weakref.ref(x, lambda _: forget(key, None)) for x in (*origins, *storages)]
