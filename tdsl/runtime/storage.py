"""Where each stored value lives during a call. Intermediates that are never alive together share memory."""

from __future__ import annotations

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from tdsl.ir import Node, Size, Sizes, sizes
from tdsl.ir.kernel import Aliases, Flow, Kernel, LibraryCall, Repeat

ALIGNMENT = 256
LARGE_RESULT = 4 << 20
_HUGE_PAGE = 2 << 20
_USUAL_TURNS = 32  # of a loop with no length, for the tuner to weigh its kernels by


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


class Storage:
    """Each value has an *owner*, the first value in its memory: an input, result, flag or intermediate.

    Or it is one that the flow keeps between calls.
    """

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.owners: dict[Node, Node] = {node: node for node in flow.inputs}
        #: In the order in which they first run.
        self.steps: list[Kernel | LibraryCall] = []
        #: The `require` nodes, each of which has one word that it sets on failure.
        self.flags: list[Node] = []
        #: How often a call runs each step, once it has what is kept.
        self.runs: dict[Kernel | LibraryCall, Size] = {}
        #: For each kernel, the carries that let a GPU skip it, outermost first.
        self.guards: dict[Kernel | LibraryCall, tuple[Node, ...]] = {}
        self._lives: dict[Node, list[int]] = {}
        self._visit(flow)
        #: Those that make what is kept.
        self.preparing = frozenset(self.steps[: flow.once])
        self.runs |= dict.fromkeys(self.preparing, 0)
        self.results = [
            node for node in map(self.owners.__getitem__, flow.outputs) if node not in flow.inputs
        ]
        elsewhere = {*flow.inputs, *self.results, *self.flags, *flow.kept}
        self.intermediates = [node for node in self._lives if node not in elsewhere and node.op != "input"]
        self.kernels = [step for step in self.steps if isinstance(step, Kernel)]
        self.calls = [step for step in self.steps if isinstance(step, LibraryCall)]

    def _touch(self, nodes: Sequence[Node], flow: Flow) -> None:
        for node in nodes:
            first = flow.storage_of(node)
            owner = self.owners[node] = self.owners.get(first, first)
            self._lives.setdefault(owner, [len(self.steps)] * 2)[1] = len(self.steps)

    def _visit(self, flow: Flow, runs: Size = 1, guards: tuple[Node, ...] = ()) -> None:
        for step in flow.steps:
            self._touch((*step.inputs, *step.outputs), flow)
            if isinstance(step, Repeat):
                for start, carry in zip(step.starts, step.outputs):
                    self.owners[start.outputs[0]] = self.owners[carry]
                    self.steps.append(start)
                    self.runs[start], self.guards[start] = runs, guards
                outside = (self.owners[node] for node in (*step.outputs, *step.reads))
                self.owners.update(zip(step.body.inputs[1:], outside))
                turns = _USUAL_TURNS if step.length is None else step.length
                self._visit(step.body, runs * turns, (*guards, step.outputs[0]) if step.guards else guards)
                self._touch((*step.inputs, *step.outputs), flow)
            else:
                self.steps.append(step)
                self.runs[step], self.guards[step] = runs, guards
                self.flags += [node for node in step.outputs if node.op == "require"]

    def share(self, counts: Sequence[int]) -> tuple[list[int], int]:
        """For intermediates of so many bytes: their offsets in one block, the *arena*, and its size.

        Each gets, as it is born, the free slot that fits it best.
        """
        slots = []
        room: list[int] = []
        free: set[int] = set()
        freed_after: dict[int, list[int]] = defaultdict(list)
        now = 0
        for node, count in zip(self.intermediates, counts):
            first, last = self._lives[node]
            for time in range(now, first):
                free.update(freed_after.pop(time, ()))
            now = first
            needed = max(count, 1)
            slot = min(
                free, key=lambda s: (max(room[s] / needed, 2 * needed / room[s]), s), default=len(room)
            )
            if slot == len(room):
                room.append(needed)
            free.discard(slot)
            slots.append(slot)
            room[slot] = max(room[slot], needed)
            freed_after[last].append(slot)
        starts = list(accumulate(map(aligned, room), initial=0))
        return [starts[slot] for slot in slots], starts[-1]

    def aliases(self, kernel: Kernel) -> Aliases:
        readers = defaultdict(list)
        for position, node in enumerate(kernel.inputs):
            readers[self.owners[node]].append(position)
        return tuple(
            (n, read) for n, node in enumerate(kernel.outputs) for read in readers[self.owners[node]]
        )

    def peak_bytes(self, values: Sizes) -> int:
        """The most that intermediates and results hold at one time."""
        changes = [0] * (len(self.steps) + 2)
        for n, node in enumerate((*self.intermediates, *self.results)):
            first, last = self._lives[node]
            count = sizes.byte_count([node], values)
            changes[first] += count
            changes[last + 1 if n < len(self.intermediates) else -1] -= count
        return max(accumulate(changes))


def ask_for_huge_pages(address: int, size: int) -> None:
    """Faulting in a large fresh result page by page takes several times as long as computing it."""
    if size >= LARGE_RESULT and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-address // _HUGE_PAGE) * _HUGE_PAGE
        length = (address + size - start) // _HUGE_PAGE * _HUGE_PAGE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
