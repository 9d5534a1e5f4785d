"""Finds two accesses to one byte that nothing puts in order.

Each access has a stamp of five fields: its block, the barriers that the block has passed, its warp, the
times that the warp has synchronised, and its lane. Two accesses are in order if the first field in which they
differ is one of the two counts, or if there is none. So a race is found whichever of the two runs first.
"""

from __future__ import annotations

import numpy as np

from emulator.errors import Fault

Array = np.ndarray

_SYNCS, _WARP, _BARRIERS, _BLOCK = 6, 21, 27, 43
_FIELDS = np.array([1, 1 << _SYNCS, 1 << _WARP, 1 << _BARRIERS, 1 << _BLOCK])
#: By the first field that differs. All ones stand for several threads, and differ from every real one.
_SEVERAL = np.array([0, (1 << _SYNCS) - 1, 0, (1 << _BARRIERS) - 1, 0, (1 << 63) - 1])
_BETWEEN = {1: "lanes of a warp", 3: "warps of a block", 5: "blocks"}
_CONFLICTS = {"read": ("write", "atomic"), "write": ("read", "write", "atomic"), "atomic": ("read", "write")}


def stamp(block: Array, barriers: Array, warp: Array, syncs: Array, lane: Array) -> Array:
    return (
        block + 1 << _BLOCK
        | (barriers & 0xFFFF) << _BARRIERS
        | warp << _WARP
        | (syncs & 0x7FFF) << _SYNCS
        | lane
    )


def of_several_warps(stamps: Array) -> Array:
    return stamps | _SEVERAL[3]


def _field(old: Array, new: Array) -> Array:
    """Odd where the two are not in order."""
    return _FIELDS.searchsorted((old ^ new) * (old != 0), "right")


def refuse(name: str, earlier: str, later: str, old: Array, new: Array) -> None:
    fields = _field(old, new)
    if (fields & 1).any():
        between = _BETWEEN[fields[fields & 1 == 1].max()]
        raise Fault(f"a race in {name} between {between}: {earlier}, then {later}")


class History:
    """The last accesses of each kind to each cell of some memory, which is the size of the least access."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size, self.cell = name, size, 16
        self.last: dict[str, Array] = {}
        #: Most memory is only read, so reads wait here until something else happens.
        self.early: list[tuple[Array, int, Array]] | None = []

    def note(self, kind: str, rows: Array, size: int, stamps: Array, changes: Array | None = None) -> None:
        """Accesses to `rows` of `size` bytes. Two writes race only where the later `changes` the value."""
        if self.early is not None:
            if kind == "read":
                return self.early.append((rows, size, stamps))
            early, self.early = self.early, None
            for read in early:
                self.note("read", *read)
        cells, count = self.cells(rows, size)
        stamps = stamps.repeat(count) if count > 1 else stamps
        for earlier in _CONFLICTS[kind]:
            if earlier in self.last:
                old = self.last[earlier].take(cells)
                refuse(
                    self.name, earlier, kind, old * changes.repeat(count) if earlier == kind else old, stamps
                )
        if kind not in self.last:
            self.last[kind] = np.zeros(self.size // self.cell, np.int64)
        last = self.last[kind]
        last[cells] = stamps = stamps | _SEVERAL.take(_field(last.take(cells), stamps))
        kept = last.take(cells)
        if (lost := kept != stamps).any():  # several threads at once
            np.maximum.at(last, cells[lost], kept[lost] | _SEVERAL.take(_field(kept[lost], stamps[lost])))

    def cells(self, rows: Array, size: int) -> tuple[Array, int]:
        if size < self.cell:
            self.last = {kind: stamps.repeat(self.cell // size) for kind, stamps in self.last.items()}
            self.cell = size
        count = size // self.cell
        return (rows if count == 1 else (rows[:, None] * count + np.arange(count)).ravel()), count
