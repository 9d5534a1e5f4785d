"""Runs the Triton kernels on Triton's interpreter, over CPU memory, with every access checked."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tdsl.codegen.target import gpu_target
from tdsl.codegen.triton import print_triton
from tdsl.ir.errors import CompileError
from tdsl.ir.tile import Buffer, Launch
from tdsl.runtime.backend import Backend, Resources, Variant
from tdsl.runtime.triton import argument_types, internals

#: The elements loaded so far from buffers of each name, for tests of how often data is read.
loads: Counter[str] = Counter()

#: A kernel sees its n-th buffer at (n + 1) << _SPACING, so each address tells which buffer it is meant for.
_SPACING = 48


class InterpretBackend(Backend):
    name = "interpret"
    native = False
    target = gpu_target("cuda:90")
    device = torch.device("cpu")
    source = staticmethod(print_triton)

    def fingerprint(self, variant: Variant) -> str:
        return f"interpret {argument_types(variant.launch)} {sorted(variant.aligned)}"

    def compile(self, variant: Variant) -> dict[str, bytes]:
        return {"kernel.py": self.source(variant.launch).encode()}

    def load(self, variant: Variant, files: dict[str, bytes]) -> InterpretedBinary:
        return InterpretedBinary(variant, files["kernel.py"].decode())


class InterpretedBinary:
    resources = Resources()
    scratch_bytes = 0

    def __init__(self, variant: Variant, text: str) -> None:
        self.variant = variant
        self.kernel = internals().Interpreted(text, argument_types(variant.launch))

    def bind(
        self, programs: int, sizes: Sequence[int], extents: Sequence[int], threads: int
    ) -> Callable[..., None]:
        launch = self.variant.launch
        if any(sizes[position] % 16 for position in self.variant.aligned):
            raise _fault(launch, f"was compiled for multiples of 16, but got the sizes {list(sizes)}")

        def run(context: Any, *buffers: Any) -> None:
            memory = CheckedMemory(launch, buffers, extents)
            self.kernel.run(programs, [*memory.arguments, *sizes], memory)

        return run


def _fault(launch: Launch, what: str) -> CompileError:
    return CompileError(f"kernel {launch.name} {what}", "this is a fault in tdsl, not in your program")


class CheckedMemory:
    """Refuses an access outside its buffer, or one whose result depends on how a GPU orders its work.

    Time ticks at each new program and each barrier. For every element that may be written we keep
    the time of its first read and of its last write.
    """

    def __init__(self, launch: Launch, addresses: Sequence[Any], extents: Sequence[int]) -> None:
        self.launch, self.addresses, self.extents = launch, addresses, extents
        given = enumerate(zip(launch.buffers, addresses, strict=True))
        self.arguments = [x if buffer.by_value else (n + 1) << _SPACING for n, (buffer, x) in given]
        self.racing = {store.buffer for store in launch.stores if store.mode == "race"}
        self.arrays: dict[int, np.ndarray] = {}
        self.time = self.began = 0
        # By place, because a result may take over the memory of an argument under another name.
        places = {b: (at, b.dtype.itemsize, n) for b, at, n in zip(launch.buffers, addresses, extents)}
        histories = {places[buffer]: np.zeros((2, places[buffer][2]), np.int32) for buffer in launch.written}
        self.histories = {buffer: histories.get(place) for buffer, place in places.items()}

    def enter(self, program: int) -> None:
        self.time = self.began = self.time + 1

    def barrier(self) -> None:
        self.time += 1

    def _locate(self, addresses: np.ndarray, verb: str) -> tuple[Buffer, np.ndarray, np.ndarray]:
        position = ((int(addresses[0]) + (1 << _SPACING - 1)) >> _SPACING) - 1
        if not 0 <= position < len(self.launch.buffers):
            raise _fault(self.launch, f"{verb} far outside its buffers")
        buffer, extent = self.launch.buffers[position], self.extents[position]
        index = (addresses.astype(np.int64) - ((position + 1) << _SPACING)) // buffer.dtype.itemsize
        if index.min() < 0 or index.max() >= extent:
            stray = index.min() if index.min() < 0 else index.max()
            raise _fault(self.launch, f"{verb} element {stray} of {buffer.name}, which has {extent}")
        if position not in self.arrays:
            memory = (ctypes.c_char * (extent * buffer.dtype.itemsize)).from_address(self.addresses[position])
            self.arrays[position] = np.frombuffer(memoryview(memory), buffer.dtype.numpy)
        return buffer, self.arrays[position], index

    def _by_another_program(self, times: np.ndarray) -> bool:
        return bool(((times > 0) & (times < self.began)).any())

    def load(self, addresses: np.ndarray) -> np.ndarray:
        buffer, array, index = self._locate(addresses, "reads")
        loads[buffer.name] += index.size
        if (history := self.histories[buffer]) is not None:
            read, written = history
            if self._by_another_program(written[index]):
                raise _fault(self.launch, f"reads an element of {buffer.name} that another program writes")
            if (written[index] == self.time).any():
                raise _fault(self.launch, f"reads back an element of {buffer.name} with no barrier")
            read[index[read[index] == 0]] = self.time
        return array[index]

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        buffer, array, index = self._locate(addresses, "writes")
        self._note_write(buffer, index, alone=buffer not in self.racing)
        array[index] = values.view(array.dtype)

    def atomically(self, addresses: np.ndarray) -> np.ndarray:
        """The true addresses of places that are about to be updated atomically."""
        buffer, array, index = self._locate(addresses, "updates")
        self._note_write(buffer, index, alone=False)
        return (array.ctypes.data + index * array.itemsize).astype(np.uint64)

    def _note_write(self, buffer: Buffer, index: np.ndarray, alone: bool) -> None:
        if (history := self.histories[buffer]) is None:  # of an exported kernel only its text is known
            return
        read, written = history
        if self._by_another_program(read[index]):
            raise _fault(self.launch, f"writes an element of {buffer.name} that another program reads")
        if alone and (self._by_another_program(written[index]) or np.unique(index).size < index.size):
            raise _fault(self.launch, f"writes an element of {buffer.name} twice")
        written[index] = self.time
