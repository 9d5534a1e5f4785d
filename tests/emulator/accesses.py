"""Loads, stores, atomics and asynchronous copies."""

from __future__ import annotations

import numpy as np

from emulator.errors import Unsupported
from emulator.memory import ARRIVING, VALUE
from emulator.ptx import DTYPES, WIDTHS, Address, Instruction
from emulator.wave import LOCAL_WINDOW, Wave, listed, opcodes

_CACHE_HINTS = r"nc|ca|cg|cs|wb|wt|L[12]::(evict_\w+|\d+B)"
_PLAIN = f"param|global|shared|local|v[24]|{_CACHE_HINTS}"


def _space(one: Instruction) -> str | None:
    return next(iter(one.modifiers & {"global", "shared", "local"}), None)


def _side_by_side(wave: Wave, operand: object, kind: str) -> np.ndarray:
    return np.hstack([wave.read(x, kind).reshape(wave.count, -1) for x in listed(operand)])


@opcodes("cvta", "to|global|local")
def _convert_address(wave: Wave, one: Instruction) -> None:
    (address,) = wave.sources(one)
    wave.write(one.operands[0], address ^ LOCAL_WINDOW if "local" in one.modifiers else address)


def _parameter(wave: Wave, place: Address, size: int) -> np.ndarray:
    if type(place.base) is str:
        return wave.parameters[place.base][:, place.offset : place.offset + size].copy()
    positions, loaded = wave.read(place.base, "b64"), np.zeros((wave.count, size), np.uint8)
    for position in np.unique(positions[wave.active]):
        name = wave.module.entry.parameters[position].name
        loaded[positions == position] = wave.parameters[name][0, place.offset : place.offset + size]
    return loaded


def _count(wave: Wave, addresses: np.ndarray, size: int) -> None:
    for (buffer, *_), count in zip(wave.buffers, np.bincount((addresses >> 48) - 1).tolist()):
        buffer.read += count * size


@opcodes("ld", f"{_PLAIN}|gpu|relaxed")
def _load(wave: Wave, one: Instruction) -> None:
    results, place, kind = listed(one.operands[0]), one.operands[1], one.types[0]
    size = WIDTHS[kind] * len(results)
    if "param" in one.modifiers:
        loaded = _parameter(wave, place, size)
    else:
        # Triton turns an atomic addition of zero into a relaxed load.
        access = "atomic" if "relaxed" in one.modifiers else "read"
        loaded = wave.load(_space(one), wave.address(place), size, wave.active, access)
        if _space(one) == "global":
            _count(wave, wave.address(place)[wave.active], size)
    for result, column in zip(results, loaded.view(DTYPES[kind]).T.copy()):
        wave.write(result, column)


@opcodes("st", _PLAIN)
def _store(wave: Wave, one: Instruction) -> None:
    place, values = one.operands[0], _side_by_side(wave, one.operands[1], one.types[0]).view(np.uint8)
    if "param" in one.modifiers:
        slot = wave.parameters.setdefault(place.base, np.zeros((wave.count, 32), np.uint8))
        slot[wave.active, place.offset : place.offset + values.shape[1]] = values[wave.active]
    else:
        wave.store(_space(one), wave.address(place), values, wave.active)


@opcodes("atom red", "global|shared|gpu|cta|sys|relaxed|noftz|v[248]|add|max|min|cas")
def _atomic(wave: Wave, one: Instruction) -> None:
    place, *given = one.operands[one.opcode == "atom" :]
    *expected, values = (_side_by_side(wave, operand, one.types[0]) for operand in given)
    size, old = values[0].nbytes, np.zeros_like(values)
    combine = np.maximum if "max" in one.modifiers else np.minimum if "min" in one.modifiers else np.add
    for access in wave.accesses(_space(one), wave.address(place), size, wave.active):
        access.region.load(access.rows, size, wave.stamps[access.lanes], "atomic")
        data = access.region.data.view(values.dtype).reshape(-1, values.shape[1])
        lanes, rows = wave.lanes[access.lanes], access.rows
        while len(lanes):  # in each turn, one thread for each place
            places, firsts = np.unique(rows, return_index=True)
            turn = lanes[firsts]
            old[turn] = before = data[places]
            data[places] = (
                np.where(before == expected[0][turn], values[turn], before)
                if expected
                else combine(before, values[turn])
            )
            lanes, rows = np.delete(lanes, firsts), np.delete(rows, firsts)
    if one.opcode == "atom":
        wave.write(one.operands[0], old.ravel())


@opcodes("cp", f"async|shared|global|commit_group|wait_group|{_CACHE_HINTS}")
def _copy(wave: Wave, one: Instruction) -> None:
    """A copy may be made at any time from its start to its thread's wait, so it counts as made at both."""
    if "commit_group" in one.modifiers:
        return wave.copies.commit(wave.active)
    if "wait_group" in one.modifiers:
        return wave.copies.wait(wave.active, one.operands[0])
    target, size, wanted = wave.address(one.operands[0]), one.operands[2], wave.read(one.operands[-1], "u32")
    if (wanted[wave.active] % size).any():
        raise Unsupported("a copy of part of a vector")
    source = wave.address(one.operands[1])

    def move(lanes: np.ndarray, change: int) -> None:
        values = np.zeros((wave.count, size), np.uint8)
        for access in wave.accesses("global", source, size, lanes & (wanted > 0)):
            access.region.lend(access.rows, size, change)
            values[access.lanes] = access.region.load(access.rows, size, wave.stamps[access.lanes])
        wave.store("shared", target, values, lanes)

    def mark(lanes: np.ndarray, holds: int) -> None:
        wave.shared.mark(((target & 2**32 - 1) + wave.shared_start)[lanes] // size, size, holds)

    def finish(lanes: np.ndarray) -> None:
        mark(lanes, VALUE)
        move(lanes, -1)

    move(wave.active, 1)
    _count(wave, source[wave.active & (wanted > 0)], size)
    mark(wave.active, ARRIVING)
    wave.copies.begin(wave.active, finish)
