"""Runs a CPU's launches one after another in one call from Python, for which threads are woken once."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tdsl.runtime.cpu import address, words

_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)
_SCRATCH_BYTES, _THREADS = 2, 3  # in a `struct call`


class LaunchChain:
    """Each launch is given by its position among the bound ones, and each of its arguments by two more: that
    of a value, which every call passes, and that of an offset. `formats` are the values', as in `struct`.
    """

    def __init__(self, launches: Sequence[tuple[int, Sequence[tuple[int, int]]]], formats: str) -> None:
        self._used = {number: n for n, number in enumerate(dict.fromkeys(number for number, _ in launches))}
        rows = ((self._used[n], len(wires), *itertools.chain(*wires)) for n, wires in launches)
        self._wiring, self._pack = words(*itertools.chain(*rows)), struct.Struct(formats).pack

    def bind(
        self, launches: Sequence[Any], works: Sequence[int], offsets: Sequence[int]
    ) -> Callable[..., None]:
        """The result takes the address of the scratch, and the values. `works` are in additions."""
        used, pack = [launches[number] for number in self._used], self._pack
        calls = words(*(ctypes.addressof(x.call) for x in used))
        tables = calls, self._wiring, words(*offsets), words(*(min(works[n], 2**62) for n in self._used))
        most = (max(x.call[field] for x in used) for field in (_THREADS, _SCRATCH_BYTES))
        chain = words(*map(ctypes.addressof, tables), len(self._wiring), *most)
        go_on = partial(_RUN(address(used[0].library, "tdsl_run_chain")), ctypes.addressof(chain))
        vars(go_on).update(held=(used, tables, chain))  # keeps the addresses valid

        def run(scratch: int, *values: float) -> None:
            packed, position = pack(*values), 0
            while position := go_on(scratch, packed, position):
                pass

        return run
