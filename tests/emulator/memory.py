"""Memory that knows its bounds, which of its bytes hold a value, and who has touched them."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from emulator import races
from emulator.errors import Fault

Array = np.ndarray

#: What a byte holds.
VALUE, NOTHING, ARRIVING = range(3)
#: Fills new memory, two bytes at a time: a NaN in every float.
_JUNK = np.uint16(0x7FF9)
#: By address, what the bytes of each live block that `never_written` was told of hold.
_allocations: dict[int, Array] = {}


def _padded(size: int) -> int:
    return -(-size // 16) * 16


def _host(address: int, size: int) -> Array:
    return (
        np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8) if size else np.zeros(0, "u1")
    )


def _junk(size: int) -> Array:
    return np.full(_padded(size) // 2, _JUNK).view(np.uint8)


@cache
def _row(size: int) -> np.dtype:
    return np.dtype(f"u{size}" if size <= 8 else f"V{size}")


def never_written(owner: object, address: int, size: int) -> None:
    """Declares new host memory, which lives as long as `owner`."""
    _host(address, size)[:] = _junk(size)[:size]
    _allocations[address] = np.where(np.arange(_padded(size)) < size, NOTHING, VALUE).astype(np.uint8)
    weakref.finalize(owner, _allocations.pop, address, None)


class Region:
    """Accesses name `rows`: offsets divided by the access's size. Values are arrays of bytes."""

    def __init__(self, name: str, data: Array, holds: Array | None, private: bool = False) -> None:
        self.name, self.data, self.holds = name, data, holds
        self.history = None if private else races.History(name, len(data))
        #: By the size of the rows, how many asynchronous copies and `wgmma`s may still be reading each.
        self.readers: dict[int, Array] = {}

    @staticmethod
    def fresh(name: str, size: int, private: bool = False) -> Region:
        return Region(name, _junk(size), np.full(_padded(size), NOTHING, np.uint8), private)

    @staticmethod
    def of_host(origin: int, end: int) -> Region:
        data = _host(origin, _padded(end - origin))
        for start, holds in list(_allocations.items()):
            if start <= origin < start + len(holds) and (holds := holds[origin - start :][: len(data)]).any():
                # The host writes unseen, but where it has, the junk is gone.
                holds.view(np.uint64)[
                    ((data != _junk(len(data))) & (holds != VALUE)).view(np.uint64) != 0
                ] = VALUE
                return Region("global memory", data, holds)
        return Region("global memory", data, None)

    def _note(self, kind: str, rows: Array, size: int, stamps: Array, changes: Array | None = None) -> None:
        if self.holds is not None:
            worst = self.holds.view(_row(size)).take(rows).view(np.uint8).max()
            if worst == ARRIVING:
                raise Fault(f"a {kind} of {self.name} before the wait for an asynchronous copy into it")
            if worst == NOTHING and kind != "write":
                raise Fault(f"a read of {self.name} that was never written")
        for lent, counts in self.readers.items() if kind != "read" else ():
            wider = max(size, lent)
            if counts.reshape(-1, wider // lent)[rows * size // wider].any():
                raise Fault(f"a write of {self.name} before the wait for a copy or a wgmma that reads it")
        if self.history is not None:
            self.history.note(kind, rows, size, stamps, changes)

    def mark(self, rows: Array, size: int, holds: int) -> None:
        if self.holds is not None:
            self.holds.view(_row(size))[rows] = np.full(size, holds, np.uint8).view(_row(size))[0]

    def load(self, rows: Array, size: int, stamps: Array, kind: str = "read") -> Array:
        self._note(kind, rows, size, stamps)
        return self.data.view(_row(size)).take(rows).view(np.uint8).reshape(-1, size)

    def store(self, rows: Array, values: Array, stamps: Array, any_may_win: bool = False) -> None:
        size = values.shape[1]
        data, new = self.data.view(_row(size)), np.ascontiguousarray(values).view(_row(size)).ravel()
        self._note("write", rows, size, stamps, (data.take(rows) != new) & (not any_may_win))
        data[rows] = new
        if self.history is not None and not any_may_win and (lost := data.take(rows) != new).any():
            rivals = stamps[rows == rows[lost][0]]
            races.refuse(self.name, "write", "write", rivals[:1], rivals)
        self.mark(rows, size, VALUE)

    def lend(self, rows: Array, size: int, change: int) -> None:
        if size not in self.readers:
            self.readers[size] = np.zeros(len(self.data) // size, np.int64)
        np.add.at(self.readers[size], rows, change)


@dataclass
class Buffer:
    """Host memory that a launch is given. With `any_may_win`, its stores are allowed to collide."""

    address: int
    size: int
    any_may_win: bool = False
    #: The bytes that threads have loaded from it, each time that they did.
    read: int = 0


def check_access(name: str, offsets: Array, size: int, start: int, end: int) -> None:
    if offsets.min() < start or offsets.max() > end - size:
        stray = (offsets.min() if offsets.min() < start else offsets.max()) - start
        raise Fault(f"an access is out of bounds: {size} bytes at {stray} in {name}, which has {end - start}")
    if np.bitwise_or.reduce(offsets) & size - 1:
        raise Fault(f"an access of {size} bytes to {name} is misaligned")


def regions_of(buffers: Sequence[Buffer]) -> list[tuple[Region, int]]:
    """For each buffer, its region and that region's address. Those that overlap share one."""
    groups: list[list[int]] = []
    reach: list[int] = []
    for number, buffer in sorted(enumerate(buffers), key=lambda pair: pair[1].address):
        if not groups or buffer.address >= reach[-1]:
            groups.append([])
            reach.append(0)
        groups[-1].append(number)
        reach[-1] = max(reach[-1], buffer.address + buffer.size)
    found = {}
    for group, end in zip(groups, reach):
        origin = buffers[group[0]].address // 16 * 16
        found |= dict.fromkeys(group, (Region.of_host(origin, end), origin))
    return [found[number] for number in range(len(buffers))]
