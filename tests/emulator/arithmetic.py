"""Instructions from registers to a register. Those on floats get their results from `floats`."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from emulator import floats
from emulator.errors import Unsupported
from emulator.ptx import DTYPES, WIDTHS, Instruction, Register
from emulator.wave import Wave, listed, opcodes

Array = np.ndarray

_ON_INTEGERS = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "rem": np.fmod},
    **{"min": np.minimum, "max": np.maximum, "div": lambda a, b: (a - np.fmod(a, b)) // b},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
}
_WITH_CARRY = ("addc", "subc", "madc")


@opcodes("mov")
def _move(wave: Wave, one: Instruction) -> None:
    """A sum that is still being made may change its name, since ptxas keeps it in the one register."""
    target, source = one.operands
    if not wave.sums:
        return wave.write(target, wave.read(source, one.types[0]))
    sums, wave.sums = wave.sums, {}
    wave.write(target, wave.read(source, one.types[0]))
    groups = [sums[x.name] for x in listed(source) if type(x) is Register and x.name in sums]
    for register in listed(target):
        if type(register) is Register and (groups or register.name in sums):
            sums[register.name] = np.where(
                wave.active, reduce(np.maximum, groups, 0), sums.get(register.name, 0)
            )
    wave.sums = sums


@opcodes(
    " ".join({*floats.NAMES, *_ON_INTEGERS, *_WITH_CARRY}),
    "r[nzmp]|ftz|sat|approx|full|NaN|lo|hi|wide|cc|relu",
)
def _arithmetic(wave: Wave, one: Instruction) -> None:
    if ("relu" if "f" in one.types[0] else "sat") in one.modifiers:
        raise Unsupported("this clamping")
    if "f" in one.types[0]:
        result = floats.result(one, wave.sources(one))
    elif "cc" in one.modifiers or one.opcode in _WITH_CARRY:
        result = _with_carry(wave, one)
    elif one.opcode in ("mul", "mad"):
        result = _product(wave, one)
        if one.opcode == "mad":
            result = result + wave.read(one.operands[3], f"{one.types[0][0]}{8 * result.itemsize}")
    else:
        result = _ON_INTEGERS[one.opcode](*wave.sources(one))
        if one.opcode in ("div", "rem"):  # by zero, the result is anything
            result = np.where(
                wave.read(one.operands[2], one.types[0]) == 0, wave.constant(-1, one.types[0]), result
            )
    wave.write(one.operands[0], np.maximum(result, 0) if "relu" in one.modifiers else result)


def _product(wave: Wave, one: Instruction) -> Array:
    a, b = wave.read(one.operands[1], one.types[0]), wave.read(one.operands[2], one.types[0])
    if "lo" in one.modifiers:
        return a * b
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}{2 * a.itemsize}"
    whole = a.astype(wide) * b.astype(wide)
    return whole if "wide" in one.modifiers else (whole >> 8 * a.itemsize).astype(a.dtype)


def _with_carry(wave: Wave, one: Instruction) -> Array:
    bits = 8 * WIDTHS[one.types[0]]
    wide = np.int64 if bits < 64 else object
    a, b = (wave.read(operand, f"u{bits}").astype(wide) for operand in (one.operands[1], one.operands[-1]))
    if one.opcode.startswith("mad"):
        a = _product(wave, one).view(f"u{bits // 8}").astype(wide)
    b = b + wave.carry * (one.opcode in _WITH_CARRY)
    total = a - b if one.opcode.startswith("sub") else a + b
    if "cc" in one.modifiers:
        wave.carry = np.where(wave.active, total >> bits != 0, wave.carry)
    return (total % 2**bits).astype(f"u{bits // 8}")


_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@opcodes("setp", "(eq|ne|lt|le|gt|ge)u?|nan|num|ftz")
def _compare(wave: Wave, one: Instruction) -> None:
    (test,), (a, b) = one.modifiers - {"ftz"}, wave.sources(one)
    if isinstance(one.operands[0], tuple) != one.types[0].endswith("x2"):
        raise Unsupported("a comparison that also gives its opposite")
    if "f" not in one.types[0]:
        return wave.write(one.operands[0], _COMPARISONS[test](a, b))
    a, b = floats.flushed(a, one), floats.flushed(b, one)
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        return wave.write(one.operands[0], unordered == (test == "nan"))
    wave.write(one.operands[0], np.where(unordered, test.endswith("u"), _COMPARISONS[test[:2]](a, b)))


@opcodes("selp")
def _select(wave: Wave, one: Instruction) -> None:
    result, a, b, condition = one.operands
    kind = one.types[0]
    wave.write(result, np.where(wave.read(condition, "pred"), wave.read(a, kind), wave.read(b, kind)))


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@opcodes("cvt", "r[nzmp]i?|rna|ftz|sat")
def _convert(wave: Wave, one: Instruction) -> None:
    kind, source = one.types
    dtype, sources = DTYPES[kind], wave.sources(one)
    x = floats.flushed(np.stack(sources[::-1], 1).ravel() if len(sources) > 1 else sources[0], one)
    if kind == "tf32":
        if "rna" not in one.modifiers:
            raise Unsupported("rounding to tf32, but to the nearest with ties away from zero")
        return wave.write(
            one.operands[0], np.where(np.isfinite(x), x.view("i4") + 0x1000 & -0x2000, x.view("i4"))
        )
    if "f" not in kind + source and "sat" not in one.modifiers:
        return wave.write(one.operands[0], x.astype(dtype))
    x = x.astype(np.longdouble if x.dtype.kind in "iu" and x.itemsize == 8 else np.float64)
    for mode in one.modifiers & _TO_WHOLE.keys():
        x = _TO_WHOLE[mode](x)
    if "f" in kind:
        return wave.write(one.operands[0], floats.finished(floats.rounded(x, dtype, floats.mode(one)), one))
    limits = np.iinfo(dtype)
    whole = np.clip(x.astype(np.longdouble), limits.min, limits.max).astype(dtype)
    for_nan = wave.constant(1 << limits.bits - 1 if "64" in kind + source else 0, kind)
    wave.write(one.operands[0], np.where(np.isnan(x), for_nan, whole))


@opcodes("shl shr")
def _shift(wave: Wave, one: Instruction) -> None:
    x, count = wave.read(one.operands[1], one.types[0]), one.operands[2]
    count = min(count, 64) if type(count) is int else np.minimum(wave.read(count, "u32"), 64).astype(x.dtype)
    wave.write(one.operands[0], x << count if one.opcode == "shl" else x >> count)


@opcodes("shf", "l|r|wrap|clamp")
def _funnel_shift(wave: Wave, one: Instruction) -> None:
    low, high, count = (x.astype(np.uint64) for x in wave.sources(one))
    both, steps = high << 32 | low, count & 31 if "wrap" in one.modifiers else np.minimum(count, 32)
    wave.write(one.operands[0], (both >> (32 - steps if "l" in one.modifiers else steps)).astype(np.uint32))


@opcodes("bfe")
def _extract_bits(wave: Wave, one: Instruction) -> None:
    x = wave.read(one.operands[1], one.types[0])
    start, length = (np.minimum(wave.read(y, "u32") & 255, 64).astype(x.dtype) for y in one.operands[2:])
    unused = 8 * x.itemsize - np.minimum(length, 8 * x.itemsize)
    wave.write(one.operands[0], x >> start << unused >> unused)


@opcodes("bfi")
def _insert_bits(wave: Wave, one: Instruction) -> None:
    piece, x = (wave.read(y, one.types[0]) for y in one.operands[1:3])
    start, length = ((wave.read(y, "u32") & 255).astype(x.dtype) for y in one.operands[3:])
    mask = (1 << length) - 1 << start
    wave.write(one.operands[0], x & ~mask | piece << start & mask)


@opcodes("clz popc")
def _count_bits(wave: Wave, one: Instruction) -> None:
    (x,) = wave.sources(one)
    if one.opcode == "clz":
        x = ~reduce(lambda y, shift: y | y >> shift, (1, 2, 4, 8, 16, 32), x)
    wave.write(one.operands[0], np.bitwise_count(x).astype(np.uint32))


@opcodes("prmt")
def _permute_bytes(wave: Wave, one: Instruction) -> None:
    low, high, selectors = wave.sources(one)
    both = np.stack([low, high], 1).view(np.int8)
    picks = selectors[: 1 if type(one.operands[3]) is int else None, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(both, picks & 7, 1)
    wave.write(one.operands[0], np.where(picks & 8, picked >> 7, picked).ravel())
