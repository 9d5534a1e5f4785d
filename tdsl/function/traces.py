"""A function's traces: bounded in number, and dropped with the objects that they were made for."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tdsl.function.tracing import Traced

_MOST_TRACES = 1024
#: How many states of the program, such as training and evaluation, are kept for one kind of arguments.
MOST_STATES = 32


class Traces:
    """The garbage collector may drop one at any time and in any thread, so nothing here takes a lock."""

    def __init__(self, on_drop: Callable[[Traced], None]) -> None:
        self._on_drop = on_drop
        #: By the kind of arguments, a trace for each state of the program, the newest first.
        self._states: dict[Hashable, tuple[Traced, ...]] = {}
        #: Each trace's key, and the references that report the end of what it needs. The oldest is first.
        self._all: dict[Traced, tuple[Hashable, list[weakref.ref[Any]]]] = {}

    def all(self) -> list[Traced]:
        return list(self._all)

    def states(self, key: Hashable) -> Sequence[Traced]:
        return self._states.get(key, ())

    def add(self, key: Hashable, traced: Traced) -> None:
        for old in {*self.states(key)[MOST_STATES - 1 :], *self.all()[: -_MOST_TRACES + 1]}:
            self._drop(key, old)
        drop = functools.partial(self._drop, traced=traced)
        needed = [x for x in (need() for need in traced.guard.needs) if x is not None]
        self._all[traced] = key, [weakref.ref(x, drop) for x in needed]
        self._states[key] = (traced, *self.states(key))

    def _drop(self, _: Any, traced: Traced) -> None:
        key, _ = self._all.pop(traced, (None, None))
        if kept := tuple(other for other in self.states(key) if other is not traced):
            self._states[key] = kept
        else:
            self._states.pop(key, None)
        self._on_drop(traced)
