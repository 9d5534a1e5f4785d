"""Blocks that run together, with each of their threads as one lane of NumPy's arrays."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emulator import races
from emulator.errors import Fault, Unsupported
from emulator.memory import Buffer, Region, check_access
from emulator.ptx import DTYPES, WIDTHS, Address, Function, Instruction, Module, Register

Array = np.ndarray
Handler = Callable[["Wave", Instruction], None]

WARP = 32
#: Where generic addresses find a thread's own memory.
LOCAL_WINDOW = 1 << 62


@dataclass(frozen=True)
class Opcode:
    execute: Handler
    modifiers: re.Pattern[str]
    #: The threads that must all have come to it: 1, a warp's, or four warps'.
    team: int


OPCODES: dict[str, Opcode] = {}


def opcodes(names: str, modifiers: str = "", team: int = 1) -> Callable[[Handler], Handler]:
    """Registers a handler, with a pattern for the modifiers that it understands."""

    def register(handler: Handler) -> Handler:
        OPCODES.update(dict.fromkeys(names.split(), Opcode(handler, re.compile(modifiers), team)))
        return handler

    return register


def listed(operand: Any) -> tuple[Any, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


class Groups:
    """Asynchronous work, which each thread commits in groups, and which ends only when it waits for them."""

    def __init__(self, count: int) -> None:
        self.committed = self.finished = np.zeros(count, np.int32)
        self.work: list[tuple[Array, Array, Callable[[Array], None]]] = []

    def begin(self, lanes: Array, finish: Callable[[Array], None]) -> Array:
        """Gives each lane's number for the group."""
        self.work.append((self.committed + 1, lanes, finish))
        return self.work[-1][0]

    def commit(self, lanes: Array) -> None:
        self.committed = self.committed + lanes

    def wait(self, lanes: Array, newest: int) -> None:
        self.finished = np.maximum(self.finished, (self.committed - newest) * lanes)
        work, self.work = self.work, []
        for group, waiting, finish in work:
            if (done := waiting & (group <= self.finished)).any():
                finish(done)
            if (waiting := waiting & ~done).any():
                self.work.append((group, waiting, finish))


@dataclass(frozen=True)
class Access:
    """The part of an instruction's access that falls in one region."""

    region: Region
    lanes: Array | slice
    rows: Array
    any_may_win: bool = False


class Wave:
    """A register's array is replaced, never changed, so arrays can be shared."""

    def __init__(
        self,
        module: Module,
        grid: Sequence[int],
        blocks: range,
        shared_bytes: int,
        buffers: Sequence[tuple[Buffer, Region, int]],
    ) -> None:
        self.module, self.buffers, self.shared_bytes = module, buffers, shared_bytes
        self.count = len(blocks) * module.threads
        self.lanes = np.arange(self.count)
        self.everyone = self.active = self.alive = np.ones(self.count, bool)
        block, self.thread = np.divmod(self.lanes, module.threads)
        self.block = block + blocks.start
        room = -(-shared_bytes // 16) * 16
        self.shared, self.shared_start = Region.fresh("shared memory", len(blocks) * room), block * room
        self.local = Region.fresh("local memory", self.count * module.local_bytes, private=True)
        self.barriers = self.syncs = np.zeros(self.count, np.int64)
        special: dict[str, Any] = {"%laneid": self.thread % WARP}
        place = np.unravel_index(self.block, grid[::-1])[::-1]
        for name, values in (
            *(("tid", (self.thread, 0, 0)), ("ntid", (module.threads, 1, 1))),
            *(("ctaid", place), ("nctaid", grid)),
        ):
            special |= {f"%{name}.{axis}": value for axis, value in zip("xyz", values)}
        self.registers = {name: np.full(self.count, value, np.uint32) for name, value in special.items()}
        #: For each, its bytes in every thread.
        self.parameters: dict[str, Array] = {}
        self.carry = np.zeros(self.count, np.int64)
        self.copies, self.products = Groups(self.count), Groups(self.count)
        #: The registers that a `wgmma` may still be writing, and reading, with each lane's group.
        self.sums: dict[str, Array] = {}
        self.factors: dict[str, Array] = {}
        self.steps = 0
        self._constants: dict[tuple[int, str], Array] = {}

    # Control

    def run(self, function: Function, lanes: Array) -> None:
        """Threads that have parted go on from the earliest place first, so that they meet again."""
        paths, waiting, code = {0: lanes}, dict[int, Array](), function.code

        def send(position: int, lanes: Array) -> None:
            if lanes.any():
                paths[position] = paths[position] | lanes if position in paths else lanes

        while paths:
            lanes = paths.pop(position := min(paths))
            lanes = self.everyone if lanes.all() else lanes
            while position not in paths:
                one = code[position]
                if lanes is not self.everyone and (team := self._team(one)) > 1:
                    lanes = lanes | waiting.pop(position, False)
                    whole = (lanes | ~self.alive).reshape(-1, team).all(1).repeat(team)
                    if (early := lanes & ~whole).any():
                        waiting[position] = early
                    if not (lanes := lanes & whole).any():
                        break
                self._execute(one, lanes)
                position += 1
                if one.opcode in ("bra", "brx", "ret"):
                    if one.opcode == "bra":
                        send(function.labels[one.operands[0]], self.active)
                    elif one.opcode == "brx":
                        index, targets = self.read(one.operands[0], "u32"), function.targets[one.operands[1]]
                        if (self.active & (index >= len(targets))).any():
                            raise Fault(self._located(one, "a jump past the end of its table"))
                        for n, label in enumerate(targets):
                            send(function.labels[label], self.active & (index == n))
                    elif function is self.module.entry:  # a barrier does not wait for those that have left
                        self.alive = self.alive & ~self.active
                        while waiting:
                            send(*waiting.popitem())
                    send(position, lanes & ~self.active)
                    break
            else:
                send(position, lanes)
        for position in waiting:
            raise Fault(self._located(code[position], "threads wait for ever for others"))

    def _team(self, one: Instruction) -> int:
        is_barrier = one.opcode in ("bar", "barrier") and "warp" not in one.modifiers
        return self.module.threads if is_barrier else OPCODES[one.opcode].team

    def _located(self, one: Instruction, what: object) -> str:
        return f"{self.module.name}, line {one.line}: {what}, in `{one.text[:200]}`"

    def _execute(self, one: Instruction, lanes: Array) -> None:
        self.active = lanes
        self.steps += 1
        if one.guard is not None:
            chosen = self.read(one.guard, "pred") != one.negated
            chosen = chosen if lanes is self.everyone else chosen & lanes
            count = np.count_nonzero(chosen)
            self.active = self.everyone if count == self.count else chosen
            if not count:
                return
        try:
            OPCODES[one.opcode].execute(self, one)
        except (Fault, Unsupported) as error:
            raise type(error)(self._located(one, error)) from None

    @cached_property
    def stamps(self) -> Array:
        return races.stamp(self.block, self.barriers, self.thread // WARP, self.syncs, self.thread % WARP)

    def synchronise(self, whole_block: bool = False) -> None:
        """Puts the earlier accesses of the active warps, or blocks, before their later ones."""
        self.__dict__.pop("stamps", None)
        if whole_block:
            self.barriers = self.barriers + self.active
        else:
            self.syncs = self.syncs + self.active

    # Registers

    def constant(self, bits: int, kind: str) -> Array:
        if (bits, kind) not in self._constants:
            number = bits != 0 if kind == "pred" else bits % 256 ** WIDTHS[kind]
            self._constants[bits, kind] = np.full(self.count, number, f"u{WIDTHS[kind]}").view(DTYPES[kind])
        return self._constants[bits, kind]

    def refuse_busy(self, busy: dict[str, Array], name: str, what: str) -> None:
        if name in busy and ((busy[name] > self.products.finished) & self.active).any():
            raise Fault(f"{name} is {what} before the wait for its wgmma")

    def read(self, operand: Any, kind: str) -> Array:
        if type(operand) is Register:
            if self.sums:
                self.refuse_busy(self.sums, operand.name, "read")
            if (value := self.registers.get(operand.name)) is None:
                return self.constant(-1, kind)  # the compiler reads undefined values that it will not use
            size = WIDTHS[kind]
            return (value if value.itemsize == size else value.astype(f"u{size}")).view(DTYPES[kind])
        if type(operand) is int:
            return self.constant(operand, kind)
        if (
            type(operand) is str
        ):  # the address of one of the entry's parameters, for which its position stands
            return self.constant([x.name for x in self.module.entry.parameters].index(operand), kind)
        parts = [self.read(part, f"b{8 * WIDTHS[kind] // len(operand)}") for part in operand]
        return np.stack(parts, 1).view(DTYPES[kind]).ravel()

    def sources(self, one: Instruction) -> list[Array]:
        return [self.read(operand, one.types[-1]) for operand in one.operands[1:]]

    def write(self, operand: Any, value: Array) -> None:
        """Sets the active lanes. A register wider than `value` gets it extended by its own sign."""
        if type(operand) is Register:
            if self.sums:
                self.refuse_busy(self.sums, operand.name, "written")
                self.refuse_busy(self.factors, operand.name, "written")
            if value.nbytes == operand.dtype.itemsize * self.count:
                value = value.view(operand.dtype)
            else:
                value = value if value.dtype.kind in "iu" else value.view(f"u{value.itemsize}")
                value = value.astype(operand.dtype)
            if self.active is not self.everyone:
                old = self.registers.get(operand.name)
                value = np.where(self.active, value, ~value.dtype.type(0) if old is None else old)
            self.registers[operand.name] = value
        elif operand != "_":
            parts = np.ascontiguousarray(value).view(f"u{value.nbytes // self.count // len(operand)}")
            for part, piece in zip(operand, parts.reshape(self.count, -1).T.copy()):
                self.write(part, piece)

    # Memory

    def address(self, operand: Address) -> Array:
        return self.read(operand.base, "b64").view(np.int64) + operand.offset

    def accesses(self, space: str | None, addresses: Array, size: int, lanes: Array) -> Iterator[Access]:
        """Checks the bounds and alignment of what `lanes` access. With no `space`, addresses are generic."""
        chosen = slice(None) if lanes is self.everyone else lanes
        if not len(addresses := addresses[chosen]):
            return
        space = space or ("local" if addresses.min() >= LOCAL_WINDOW else "global")
        if space != "global":
            region, room = (
                (self.shared, self.shared_bytes)
                if space == "shared"
                else (self.local, self.module.local_bytes)
            )
            check_access(region.name, offsets := addresses & 2**32 - 1, size, 0, room)
            starts = self.shared_start if space == "shared" else self.lanes * room
            yield Access(region, chosen, (offsets + starts[chosen]) // size)
            return
        numbers = (addresses >> 48) - 1
        first, last = int(numbers.min()), int(numbers.max())
        if first < 0 or last >= len(self.buffers):
            raise Fault("an access is out of bounds, far from any buffer")
        for number in [first] if first == last else np.unique(numbers).tolist():
            (buffer, region, origin), own = (
                self.buffers[number],
                slice(None) if first == last else numbers == number,
            )
            host = addresses[own] & 2**48 - 1
            name = f"the buffer of pointer {number - len(self.module.tables)}"
            check_access(name, host, size, buffer.address, buffer.address + buffer.size)
            some = chosen if first == last else self.lanes[chosen][own]
            yield Access(region, some, (host - origin) // size, buffer.any_may_win)

    def load(self, space: str | None, addresses: Array, size: int, lanes: Array, kind: str = "read") -> Array:
        """`size` bytes for each thread: zeros, but in `lanes`."""
        loaded = np.zeros((self.count, size), np.uint8)
        for access in self.accesses(space, addresses, size, lanes):
            loaded[access.lanes] = access.region.load(access.rows, size, self.stamps[access.lanes], kind)
        return loaded

    def store(self, space: str | None, addresses: Array, values: Array, lanes: Array) -> None:
        values = np.ascontiguousarray(values).view(np.uint8).reshape(self.count, -1)
        for access in self.accesses(space, addresses, values.shape[1], lanes):
            access.region.store(
                access.rows, values[access.lanes], self.stamps[access.lanes], access.any_may_win
            )
