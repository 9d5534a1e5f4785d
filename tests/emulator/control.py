"""Branches, calls, barriers, and what the lanes of a warp tell each other."""

from __future__ import annotations

import itertools

import numpy as np

from emulator.errors import Unsupported
from emulator.ptx import SPECIAL, Instruction
from emulator.wave import WARP, Wave, opcodes


@opcodes("bra brx ret fence", "idx|uni|proxy|async|shared")
def _nothing(wave: Wave, one: Instruction) -> None:
    """`Wave.run` moves the lanes."""


@opcodes("bar barrier", "sync|warp|aligned", WARP)
def _barrier(wave: Wave, one: Instruction) -> None:
    if one.operands != ((-1,) if "warp" in one.modifiers else (0,)):
        raise Unsupported("a barrier for some of the threads")
    wave.synchronise(whole_block="warp" not in one.modifiers)


@opcodes("call", "uni")
def _call(wave: Wave, one: Instruction) -> None:
    *results, name, arguments = one.operands
    if name not in wave.module.functions:
        raise Unsupported("a call of an external function")
    callee, caller = wave.module.functions[name], (wave.registers, wave.parameters, wave.active)
    wave.registers = {name: value for name, value in wave.registers.items() if SPECIAL.fullmatch(name)}
    wave.parameters = inner = {own.name: wave.parameters[x] for own, x in zip(callee.parameters, arguments)}
    wave.run(callee, wave.active)
    wave.registers, wave.parameters, wave.active = caller
    wave.parameters |= {x: inner[own.name] for x, own in zip(itertools.chain(*results), callee.results)}


def _whole_warps(wave: Wave, members: object) -> None:
    """The lanes meet, but the manual promises no order between their accesses to memory."""
    if (wave.read(members, "s32")[wave.active] != -1).any():
        raise Unsupported("an exchange within part of a warp")


@opcodes("shfl", "sync|bfly|idx|up|down", WARP)
def _shuffle(wave: Wave, one: Instruction) -> None:
    _whole_warps(wave, one.operands[-1])
    if isinstance(one.operands[0], tuple):
        raise Unsupported("a shuffle that also gives a predicate")
    x, step, control = (wave.read(operand, "s32") for operand in one.operands[1:4])
    lane, step, segment = wave.registers["%laneid"].view(np.int32), step & 31, control >> 8 & 31
    first = lane & segment
    limit, (mode,) = first | control & 31 & ~segment, one.modifiers - {"sync"}
    other = {"bfly": lane ^ step, "idx": first | step & ~segment, "up": lane - step, "down": lane + step}[
        mode
    ]
    inside = other >= limit if mode == "up" else other <= limit
    wave.write(one.operands[0], x.take(wave.lanes + (other - lane) * inside))


_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@opcodes("redux", "|".join(["sync", *_REDUCTIONS]), WARP)
def _reduce(wave: Wave, one: Instruction) -> None:
    _whole_warps(wave, one.operands[-1])
    x, (name,) = wave.read(one.operands[1], one.types[0]), one.modifiers - {"sync"}
    if x.dtype.kind == "f":
        raise Unsupported("a reduction of floats")
    wave.write(one.operands[0], _REDUCTIONS[name].reduce(x.reshape(-1, WARP), 1, x.dtype).repeat(WARP))
