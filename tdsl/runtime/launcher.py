"""Generates the straight-line Python that allocates a call's results and launches its kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, count
from typing import Any

import torch

from tdsl.ir import sizes
from tdsl.ir.errors import CheckError, ConfigError
from tdsl.ir.kernel import Kernel, Repeat, by_value
from tdsl.ir.sizes import Sym
from tdsl.runtime import blocks
from tdsl.runtime.arena import LARGE_RESULT, Layout, aligned, ask_for_huge_pages
from tdsl.runtime.backend import Backend
from tdsl.runtime.built import Built
from tdsl.runtime.leases import Lease

Run = Callable[..., tuple[torch.Tensor, ...]]
#: For each launch of a kernel, the positions of its arguments among the schedule's buffers, then its scratch.
Wiring = tuple[tuple[int, ...], ...]


def _wiring(built: Built) -> Wiring:
    buffers = (*built.schedule.buffers, *built.schedule.scratch)
    return tuple(tuple(map(buffers.index, launch.buffers)) for launch in built.schedule.launches)


class Launcher:
    """`shared[i]` is the position, among those that `bind` gets, of what runs the layout's i-th kernel."""

    def __init__(self, layout: Layout, shared: Sequence[int], symbols: Sequence[Sym]) -> None:
        self.layout = layout
        self.symbols = symbols
        self.shared = dict(zip(layout.kernels, shared))
        self.loops = layout.flow.loops
        needed = [size for node in layout.results for size in node.shape]
        needed += [*(loop.length for loop in self.loops), *(n for slot in layout.slot_sizes for n in slot)]
        self.evaluate = sizes.evaluator(needed, symbols)
        self.borrower = blocks.Borrower()
        self.factories: dict[object, Callable[..., Run]] = {}

    def bind(self, backend: Backend, builds: Sequence[Built], values: Mapping[Sym, int]) -> Run:
        layout = self.layout
        numbers = iter(self.evaluate(*(values[symbol] for symbol in self.symbols)))
        shapes = [tuple(next(numbers) for _ in node.shape) for node in layout.results]
        steps = [range(next(numbers))[:: -1 if loop.reverse else 1] for loop in self.loops]
        rooms = [aligned(max(next(numbers) for _ in slot)) for slot in layout.slot_sizes]
        # A kernel's scratch is dead once it has run, so all of them share theirs.
        partials = [
            [sizes.evaluate(b.size, values) * b.dtype.itemsize for b in x.schedule.scratch] for x in builds
        ]
        for position in range(max(map(len, partials), default=0)):
            rooms.append(aligned(max(counts[position] for counts in partials if position < len(counts))))
        private = max((binary.scratch_bytes for built in builds for binary in built.binaries), default=0)
        offsets = list(accumulate([*rooms, private * backend.target.units], initial=0))
        on_gpu = backend.target.is_gpu and backend.native
        counts = (math.prod(shape) * node.dtype.itemsize for shape, node in zip(shapes, layout.results))
        large = tuple(n for n, count in enumerate(counts) if count >= LARGE_RESULT and not on_gpu)
        source = "torch" if on_gpu else "thread" if offsets[-1] <= blocks.THREAD_KEEPS else "pool"
        key = (tuple(map(_wiring, builds)), on_gpu, source if offsets[-1] else None, large)
        if key not in self.factories:
            scope: dict[str, Any] = {"torch": torch, "reserve": blocks.own.reserve, "fail": self._fail}
            scope |= {"borrow": self.borrower.borrow, "give_back": self.borrower.give_back}
            scope |= {"huge": ask_for_huge_pages, "refuse": self._refuse_capture}
            exec(compile("\n".join(self._source(*key, len(offsets))), "<tdsl launcher>", "exec"), scope)
            self.factories[key] = scope["bind"]
        lease = Lease(lambda: tuple(launch for built in builds for launch in built.bind(values)))
        of_backend = backend.device, backend.stream, backend.capturing
        return self.factories[key](*of_backend, *shapes, *steps, *offsets, lease)

    def _refuse_capture(self) -> None:
        raise ConfigError(
            "this line has a check, whose outcome cannot be read while a CUDA graph is being captured",
            "Pass checks=False to tdsl.jit.",
            at=self.layout.flags[0].location,
        )

    def _fail(self, flags: Sequence[int]) -> None:
        node = self.layout.flags[list(flags).index(1)]
        raise CheckError(node["message"], at=node.location)

    def _source(
        self, wirings: Sequence[Wiring], on_gpu: bool, memory: str | None, large: Sequence[int], offsets: int
    ) -> Iterator[str]:
        layout, flow = self.layout, self.layout.flow
        launches = [[f"launch{n}_{i}" for i in range(len(wiring))] for n, wiring in enumerate(wirings)]
        given = [f"shape{n}" for n in range(len(layout.results))] + [
            f"steps{n}" for n in range(len(self.loops))
        ]
        given += [*(f"offset{n}" for n in range(offsets)), "lease"]
        tensors = {node: f"x{n}" for n, node in enumerate(flow.inputs)}
        yield f"def bind(device, stream, capturing, {', '.join(given)}):"
        yield f"  def run({', '.join(tensors.values())}):"
        if names := "".join(f"{name}, " for names in launches for name in names):
            yield f"    {names}= lease.launches or lease.renew()"
        if layout.flags and on_gpu:
            yield "    if capturing(): refuse()"
        for n, node in enumerate(layout.results):
            twin = next((x for x in flow.inputs[:8] if x.type == node.type and not by_value(x)), None)
            made = (
                f"empty_like({tensors[twin]})"
                if twin
                else f"empty(shape{n}, dtype=torch.{node.dtype}, device=device)"
            )
            tensors[node] = f"y{n}"
            yield f"    y{n} = torch.{made}"
        places = {node: name if by_value(node) else f"{name}_at" for node, name in tensors.items()}
        yield from (
            f"    {name}_at = {name}.data_ptr()" for node, name in tensors.items() if not by_value(node)
        )
        yield from (f"    huge(y{n}_at, y{n}.nbytes)" for n in large)
        size = f"offset{offsets - 1}"
        if memory == "torch":  # its allocator knows about streams and graph capture
            yield f"    memory = torch.empty({size}, dtype=torch.uint8, device=device)"
            yield "    arena = memory.data_ptr()"
        elif memory == "pool":
            yield f"    block = borrow({size})"
            yield "    arena = block.address"
        else:
            yield f"    arena = {f'reserve({size})' if memory else 0}"
        yield f"    context = {'stream()' if on_gpu else f'arena + offset{offsets - 2}'}"
        places |= {node: f"arena + offset{slot}" for node, slot in layout.slots.items()}
        if layout.flags:
            yield f"    flags = torch.zeros({len(layout.flags)}, dtype=torch.int32, device=device)"
            yield "    flags_at = flags.data_ptr()"
            places |= {node: f"flags_at + {4 * n}" for n, node in enumerate(layout.flags)}

        def steps(sequence: Sequence[Kernel | Repeat], indent: str) -> Iterator[str]:
            for step in sequence:
                if isinstance(step, Repeat):
                    yield from steps(step.starts, indent)
                    number = self.loops.index(step)
                    places[step.body.inputs[0]] = f"step{number}"
                    yield f"{indent}for step{number} in steps{number}:"
                    yield from (
                        steps(step.body.steps, indent + "  ") if step.body.steps else [f"{indent}  pass"]
                    )
                    continue
                shared = self.shared[step]
                buffers = [places[layout.owners[node]] for node in (*step.inputs, *step.outputs)]
                scratch = (f"arena + offset{n}" for n in count(len(layout.slot_sizes)))
                buffers += [next(scratch) for _ in range(offsets - 2 - len(layout.slot_sizes))]
                for name, wiring in zip(launches[shared], wirings[shared]):
                    yield f"{indent}{name}({', '.join(['context', *(buffers[n] for n in wiring)])})"

        yield from steps(flow.steps, "    ")
        if memory == "pool":
            yield f"    give_back(block, {size})"
        if layout.flags:
            yield "    if 1 in (failed := flags.tolist()): fail(failed)"
        yield f"    return ({''.join(f'{tensors[layout.owners[node]]}, ' for node in flow.outputs)})"
        yield "  return run"
