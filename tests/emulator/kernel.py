"""A loaded kernel: refuses what is not modelled, and runs a grid."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from emulator import accesses, arithmetic, control, floats, tensor_cores  # noqa: F401 (they fill OPCODES)
from emulator.errors import Unsupported
from emulator.memory import Buffer, regions_of
from emulator.ptx import Module, pointer
from emulator.wave import OPCODES, Wave

#: The most that a wave has. An instruction takes much the same time for one block as for so many threads.
_THREADS, _SHARED_BYTES = 8192, 1 << 21


class Kernel:
    def __init__(self, text: str) -> None:
        self.module = Module(text)
        code = (one for function in self.module.functions.values() for one in function.code)
        for (opcode, modifiers), one in {(one.opcode, one.modifiers): one for one in code}.items():
            if opcode not in OPCODES or not all(map(OPCODES[opcode].modifiers.fullmatch, modifiers)):
                raise Unsupported(f"{self.module.name} has the unknown instruction `{one.text[:200]}`")

    def launch(
        self, grid: Sequence[int], shared_bytes: int, arguments: Sequence[bytes], given: Mapping[int, Buffer]
    ) -> int:
        """`given` has the buffer at each pointer. Gives the number of instructions in the longest wave."""
        module, values = self.module, {}
        buffers = [Buffer(table.ctypes.data, table.size) for table in module.tables]
        for parameter, data in zip(module.entry.parameters, arguments, strict=True):
            if parameter.is_pointer:
                address = int.from_bytes(data, "little")
                data = pointer(len(buffers), address).to_bytes(8, "little")
                buffers.append(given.get(address) or Buffer(address, 0))
            values[parameter.name] = np.frombuffer(data, np.uint8)
        placed = [(buffer, *place) for buffer, place in zip(buffers, regions_of(buffers))]
        blocks, steps = math.prod(grid), 0
        together = max(min(_THREADS // module.threads, _SHARED_BYTES // max(shared_bytes, 1)), 1)
        for first in range(0, blocks, together):
            wave = Wave(module, grid, range(first, min(first + together, blocks)), shared_bytes, placed)
            wave.parameters = {name: np.broadcast_to(x, (wave.count, len(x))) for name, x in values.items()}
            with np.errstate(all="ignore"):
                wave.run(module.entry, wave.everyone)
            steps = max(steps, wave.steps)
        return steps
