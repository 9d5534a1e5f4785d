"""Matrix instructions. In each register, lane 4 * r + c of a warp holds the c-th quarter of row r of 8."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from emulator import floats, races
from emulator.errors import Unsupported
from emulator.memory import check_access
from emulator.ptx import DTYPES, Instruction
from emulator.wave import WARP, Wave, listed, opcodes

Array = np.ndarray

_GROUP = 4 * WARP
_FLOAT8 = ("e4m3", "e5m2")


@opcodes("ldmatrix stmatrix", "sync|aligned|m8n8|x[124]|trans|shared", WARP)
def _move_matrices(wave: Wave, one: Instruction) -> None:
    """Lane 8 * i + r gives the address of row r of the i-th matrix of 8 by 8 halves."""
    registers, place = one.operands[:: 1 if one.opcode == "ldmatrix" else -1]
    registers, addresses = listed(registers), wave.address(place)
    givers = wave.active & (wave.thread % WARP < 8 * len(registers))
    axes = (0, 1, 3, 2) if "trans" in one.modifiers else (0, 1, 2, 3)
    wave.synchronise()
    if one.opcode == "ldmatrix":
        matrices = (
            wave.load("shared", addresses, 16, givers).view(np.uint16).reshape(-1, 4, 8, 8).transpose(axes)
        )
        for index, register in enumerate(registers):
            wave.write(register, matrices[:, index].ravel())
    else:
        held = [wave.read(x, "b32").view(np.uint16).reshape(-1, 8, 8) for x in registers]
        wave.store("shared", addresses, np.stack(held * (4 // len(held)), 1).transpose(axes), givers)
    wave.synchronise()


def _numbers(bits: Array, kind: str) -> Array:
    """Tensor cores ignore the last 13 bits of a tf32."""
    bits = bits.view(np.int32) & -(1 << 13) if kind == "tf32" else bits
    return bits.view(DTYPES[kind]).astype(np.float64)


def _held(wave: Wave, registers: Sequence[Any], kind: str, rows: int) -> Array:
    """Each warp's matrix of `rows` by k."""
    held = _numbers(np.stack([wave.read(x, "b32") for x in registers]), kind)
    parts = held.reshape(len(registers) * 8 // rows, rows // 8, wave.count // WARP, 8, -1)
    return parts.transpose(2, 1, 3, 0, 4).reshape(wave.count // WARP, rows, -1)


def _by_lane(wave: Wave, matrices: Array) -> Array:
    """Each warp has 16 rows. A lane holds pairs of neighbours of each 8 by 8 part."""
    parts = matrices.reshape(wave.count // WARP, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    return parts.reshape(-1, wave.count)


def _coarse_sums(products: Sequence[Array], starts: Array) -> Array:
    """For 8-bit floats an H100 keeps 13 bits after the largest term's first, and as few of the sum."""

    def cut(x: Array, largest: Array) -> Array:
        unit = np.ldexp(1.0, np.frexp(largest)[1] - 14)
        return np.trunc(x / unit) * unit

    terms = np.stack([*products, starts])
    sums = cut(terms, np.abs(terms).max(0)).sum(0)
    return cut(sums, sums)


def _accumulate(wave: Wave, one: Instruction, a: Array, b: Array, starts: Array) -> None:
    """Adds the products of `a`'s rows and `b`'s.

    The manual leaves the rounding open. The hardware truncates, which makes a long sum drift.
    """
    if one.types[0] not in ("f32", "s32"):
        raise Unsupported("a sum that is not in 32 bits")
    if one.types[1] in _FLOAT8:
        sums = _coarse_sums([_by_lane(wave, a[..., [k]] * b[..., None, :, k]) for k in range(32)], starts)
    else:
        sums = _by_lane(wave, a @ b.mT) + starts
    if one.types[0] == "f32":
        sums = floats.rounded(sums, DTYPES["f32"], "rz")
    else:
        sums = np.clip(sums, -(2**31), 2**31 - 1) if "satfinite" in one.modifiers else sums
        sums = sums.astype(np.int64).astype(np.int32)
    for register, values in zip(one.operands[0], sums, strict=True):
        wave.write(register, values)


@opcodes("mma", r"sync|aligned|row|col|m16n8k\d+|satfinite", WARP)
def _multiply_in_a_warp(wave: Wave, one: Instruction) -> None:
    _, a, b, c = one.operands
    factors = _held(wave, a, one.types[1], 16), _held(wave, b, one.types[2], 8)
    _accumulate(wave, one, *factors, np.stack([wave.read(x, one.types[3]) for x in c]))


def _described(wave: Wave, descriptor: Any, kind: str, count: int, transposed: int) -> Array:
    """For each four warps, the matrix that a descriptor points to: `count` rows by 32 bytes of k."""
    running = wave.active[::_GROUP]
    bits = wave.read(descriptor, "s64")[::_GROUP][running, None, None]
    start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = (16, 128, 64, 32)[bits.flat[0] >> 62 & 3]
    if swizzle == 16 or (bits >> 49 & 7).any():
        raise Unsupported("a matrix without swizzling, or with a base offset")
    if transposed:  # in pieces of 16 bytes, which swizzling keeps whole
        k, along = np.arange(16)[:, None], np.arange(0, 2 * count, 16)
        offsets = start + along % swizzle + along // swizzle * leading + k % 8 * swizzle + k // 8 * stride
    else:
        row = np.arange(count)[:, None]
        offsets = start + row % 8 * swizzle + row // 8 * stride + np.array([0, 16])
    offsets = (offsets ^ (offsets >> 7 & swizzle // 16 - 1) << 4).reshape(len(bits), -1)
    check_access("shared memory", offsets.ravel(), 16, 0, wave.shared_bytes)
    rows = np.zeros((len(running), offsets.shape[1]), np.int64)
    rows[running] = (offsets + wave.shared_start[::_GROUP][running, None]) // 16

    def read(lanes: Array, change: int) -> Array:
        """It may read at any time from its start to its wait, so it counts as a read at both."""
        groups = lanes[::_GROUP]
        wave.shared.lend(rows[groups].ravel(), 16, change)
        stamps = races.of_several_warps(wave.stamps[::_GROUP][groups]).repeat(rows.shape[1])
        return wave.shared.load(rows[groups].ravel(), 16, stamps)

    numbers = _numbers(read(wave.active, 1), kind).reshape(len(bits), 16 if transposed else count, -1)
    wave.products.begin(wave.active, lambda lanes: read(lanes, -1))
    matrices = np.zeros((len(running), *numbers.shape[1:]))
    matrices[running] = numbers
    return matrices.mT if transposed else matrices


@opcodes("wgmma", r"mma_async|fence|commit_group|wait_group|sync|aligned|m64n\d+k\d+|satfinite", _GROUP)
def _multiply_in_four_warps(wave: Wave, one: Instruction) -> None:
    if "commit_group" in one.modifiers:
        wave.products.commit(wave.active)
    elif "wait_group" in one.modifiers:
        wave.products.wait(wave.active, one.operands[0])
        if not wave.products.work:
            wave.sums, wave.factors = {}, {}
    elif "mma_async" in one.modifiers:
        _begin_product(wave, one)


def _begin_product(wave: Wave, one: Instruction) -> None:
    sums, a, b, keep, *flags = one.operands
    if any(sign != 1 for sign in flags[:2]):
        raise Unsupported("a negated factor")
    *_, transpose_a, transpose_b = 0, 0, *flags[2:]
    (kind, left, right), group = one.types, wave.products.committed + 1
    if isinstance(a, tuple):
        rows = _held(wave, a, left, 16).reshape(wave.count // _GROUP, 64, -1)
        wave.factors |= {x.name: np.where(wave.active, group, wave.factors.get(x.name, 0)) for x in a}
    else:
        rows = _described(wave, a, left, 64, transpose_a)
    columns = _described(wave, b, right, 2 * len(sums), transpose_b)
    busy, wave.sums = wave.sums, {}  # one wgmma may add to the sums of the one before it
    starts = np.where(wave.read(keep, "pred"), np.stack([wave.read(x, kind) for x in sums]), 0)
    _accumulate(wave, one, rows, columns, starts)
    if left in _FLOAT8 and not wave.read(keep, "pred").any():
        wave.sums = busy  # Triton adds such a partial sum at once, and ptxas puts in the wait
        return
    whole = wave.active is wave.everyone
    wave.sums = busy | {
        x.name: group if whole else np.where(wave.active, group, busy.get(x.name, 0)) for x in sums
    }
