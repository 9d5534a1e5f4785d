"""Prints a host program as straight-line Python over raw addresses, and binds that to sizes."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, zip_longest
from typing import Any

import torch

from tdsl.codegen.schedule import Schedule
from tdsl.ir import Graph, Node, Sizes, Sym, sizes
from tdsl.ir.errors import CheckError, ConfigError
from tdsl.ir.kernel import LibraryCall, digest
from tdsl.runtime import blocks, host, library
from tdsl.runtime.backend import Backend
from tdsl.runtime.built import Built
from tdsl.runtime.chains import LaunchChain
from tdsl.runtime.cpu import CpuBackend
from tdsl.runtime.keeping import Keeper
from tdsl.runtime.leases import Launches, Lease
from tdsl.runtime.storage import LARGE_RESULT, Storage, aligned, ask_for_huge_pages

#: A program for one set of sizes. It takes contiguous tensors, and numbers for by-value inputs.
Executable = Callable[..., tuple[torch.Tensor, ...]]


def _wiring(schedule: Schedule) -> object:
    """All of a schedule that the launcher's source depends on."""
    buffers = (*schedule.buffers, *schedule.scratch, *schedule.guards)
    calls = ((schedule.launches.index(launch), call.views) for launch, call in schedule.calls.items())
    viewed = tuple((place, *(buffers.index(view.memory) for view in views)) for place, views in calls)
    return viewed, tuple(tuple(map(buffers.index, launch.buffers)) for launch in schedule.launches)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a result. As in torch, an empty axis counts as one element."""
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _allocator(shape: tuple[int, ...], dtype: torch.dtype, backend: Backend) -> Callable[[], torch.Tensor]:
    """For C kernels it goes round torch's dispatcher, which would take a third of a tiny call."""
    if backend.name != "cpu":
        return partial(torch.empty, shape, dtype=dtype, device=backend.device)
    return partial(torch._C._dynamo.guards._empty_strided_cpu, shape, dense_strides(shape), dtype)  # type: ignore[attr-defined]


def _holds(address: int, device: torch.device) -> bool:
    """The bool at `address`. On a GPU this waits for the kernels so far."""
    if device.type == "cpu":
        return ctypes.c_bool.from_address(address).value
    memory = torch._C._construct_storage_from_data_pointer(address, device, 1)
    return bool(torch.empty(0, dtype=torch.bool, device=device).set_(memory))


class Launcher:
    """`shared[i]` is the position, among those that `bind` gets, of what runs the storage's i-th kernel."""

    def __init__(self, storage: Storage, shared: Sequence[int], symbols: Sequence[Sym], waits: bool) -> None:
        """Unless it `waits`, a failed check on a GPU is an assertion there, and no call reads the flags."""
        self.waits = waits
        self.storage, self.shared, self.symbols, self.loops = storage, shared, symbols, storage.flow.loops
        self.counts = [node.size * node.dtype.itemsize for node in storage.intermediates]
        shapes = (size for node in storage.results for size in node.shape)
        self.lengths = [sys.maxsize if loop.length is None else loop.length for loop in self.loops]
        self.kept = [node.size * node.dtype.itemsize for node in storage.flow.kept]
        self.needed = list(dict.fromkeys([*shapes, *self.lengths, *self.counts, *self.kept]))
        self.evaluate = sizes.evaluator(self.needed, symbols)
        self.borrower = blocks.Borrower()
        self.factories: dict[object, tuple[Callable[..., Executable], list[LaunchChain]]] = {}

    @cached_property
    def preparation(self) -> Graph:
        """From the constant inputs that it reads to what is kept."""
        flow = self.storage.flow
        read = {node for step in flow.steps[: flow.once] for node in step.inputs}
        return Graph(tuple(node for node in flow.inputs if node in read), flow.kept)

    @cached_property
    def _digest(self) -> str:
        return digest(self.preparation)

    def _recipe(self, backend: Backend, values: Sizes) -> Hashable:
        return self._digest, backend.name, *(values[symbol] for symbol in self.preparation.symbols)

    def bind(self, backend: Backend, builds: Sequence[Built], values: Sizes) -> Executable:
        results, schedules = self.storage.results, [built.schedule for built in builds]
        numbers = dict(zip(self.needed, self.evaluate(*(values[symbol] for symbol in self.symbols))))
        shapes = [tuple(numbers[size] for size in node.shape) for node in results]
        steps = [range(numbers[n])[:: -1 if x.reverse else 1] for x, n in zip(self.loops, self.lengths)]
        offsets, end = self.storage.share([numbers[count] for count in self.counts])
        # A kernel's scratch is dead once it has run, so all of them share theirs.
        partials = ([sizes.byte_count([b], values) for b in x.scratch] for x in schedules)
        rooms = [aligned(max(counts)) for counts in zip_longest(*partials, fillvalue=0)]
        private = max((binary.scratch_bytes for built in builds for binary in built.binaries), default=0)
        *places, kept = accumulate((aligned(numbers[count]) for count in self.kept), initial=0)
        offsets += [*places, *accumulate([*rooms, private * backend.target.units], initial=end)]

        on_gpu = backend.target.is_gpu and backend.native
        counts = (math.prod(shape) * node.dtype.itemsize for shape, node in zip(shapes, results))
        large = tuple(n for n, count in enumerate(counts) if count >= LARGE_RESULT and not on_gpu)
        # A user's routine may call a jitted function, which would take the thread's block too.
        nests = any(call.node.op == "call_torch" for call in self.storage.calls)
        source = "torch" if on_gpu else "pool" if nests or offsets[-1] > blocks.THREAD_KEEPS else "thread"
        calls = [*self.storage.calls, *(call for schedule in schedules for call in schedule.calls.values())]
        form = on_gpu, source if offsets[-1] else None, large, len(offsets)
        if (key := (*map(_wiring, schedules), form)) not in self.factories:
            scope: dict[str, Any] = {"torch": torch, "reserve": blocks.own.reserve, "fail": self._fail}
            scope |= {"borrow": self.borrower.borrow, "give_back": self.borrower.give_back}
            scope |= {"huge": ask_for_huge_pages, "refuse": self._refuse_capture}
            scope |= {"refuse_loop": self._refuse_loop, "holds": _holds}
            chains: list[LaunchChain] = []
            lines = self._source(schedules, calls, backend, chains, *form)
            exec(compile("\n".join(lines), "<tdsl launcher>", "exec"), scope)
            self.factories[key] = scope["bind"], chains
        factory, chains = self.factories[key]

        def launches() -> Launches:
            each = [launch for built in builds for launch in built.bind(values)]
            works = [built.work(values) for built in builds for _ in built.binaries if chains]
            return (*each, *(chain.bind(each, works, [*offsets, 0]) for chain in chains))

        keepers = [Keeper(self._recipe(backend, values), kept, backend).find] if self.kept else []
        routines = (library.bind(call, values, backend.device) for call in calls)
        empties = (_allocator(shape, node.dtype.torch, backend) for shape, node in zip(shapes, results))
        of_backend = backend.device, backend.stream, backend.capturing
        return factory(*of_backend, Lease(launches), *empties, *steps, *offsets, *routines, *keepers)

    def _refuse_capture(self) -> None:
        raise ConfigError(
            "this line has a check, whose outcome cannot be read while a CUDA graph is being captured",
            "Pass checks=False to tdsl.jit.",
            at=self.storage.flags[0].location,
        )

    def _refuse_loop(self) -> None:
        raise ConfigError(
            "this while_loop reads its condition at each turn, so a CUDA graph cannot capture it",
            "Use tdsl.scan, with the most turns that it can take.",
            at=next(loop for loop in self.loops if loop.length is None).outputs[0].location,
        )

    def _fail(self, flags: Sequence[int]) -> None:
        node = self.storage.flags[list(flags).index(1)]
        raise CheckError(node["message"], at=node.location)

    def _source(
        self,
        schedules: Sequence[Schedule],
        calls: Sequence[LibraryCall],
        backend: Backend,
        chains: list[LaunchChain],
        on_gpu: bool,
        memory: str | None,
        large: Sequence[int],
        offsets: int,
    ) -> Iterator[str]:
        """It adds to `chains` those that it names."""
        storage, flow = self.storage, self.storage.flow
        launches = _numbered("launch", [launch for schedule in schedules for launch in schedule.launches])
        tensors, results = _numbered("x", flow.inputs), _numbered("y", storage.results)
        routines, size = _numbered("call", calls), f"offset{offsets - 1}"
        places = {node: x if node.by_value else f"{x}_at" for node, x in (tensors | results).items()}
        inside: dict[host.Owner, tuple[str, int]] = {}  # a block, and the number of an offset
        for schedule in schedules:
            first = len(storage.intermediates) + len(flow.kept)
            inside |= {buffer: ("arena", n) for n, buffer in enumerate(schedule.scratch, first)}
        inside |= {node: ("arena", n) for n, node in enumerate(storage.intermediates)}
        inside |= {node: ("kept", n) for n, node in enumerate(flow.kept, len(storage.intermediates))}
        places |= {owner: f"{block} + offset{n}" for owner, (block, n) in inside.items()}
        places |= _numbered("step", [loop.body.inputs[0] for loop in self.loops])
        places |= {node: f"flags_at + {4 * n}" for n, node in enumerate(storage.flags)}

        positions = {launch: n for n, launch in enumerate(launches)}

        def chained(run: Sequence[host.Instruction]) -> str:
            """The last offset is 0."""
            wires = {x: inside.get(x, (places[x], offsets)) for one in run for x in one.places}
            floats = {places[x] for x in wires if x.by_value and x.dtype.is_float}
            values = {name: n for n, name in enumerate(dict.fromkeys(name for name, _ in wires.values()))}
            rows = [
                (positions[one.subject[1]], [(values[wires[x][0]], wires[x][1]) for x in one.places])
                for one in run
            ]
            chains.append(LaunchChain(rows, "".join("d" if name in floats else "q" for name in values)))
            return f"chain{len(chains) - 1}({', '.join(['context', *values])})"

        def spell(one: host.Instruction) -> Iterator[str]:
            given = [places[place] for place in one.places]
            if one.kind == "chain":
                yield chained(one.subject)
            elif one.kind == "clear":
                yield from ["if capturing(): refuse()"] if on_gpu and self.waits else ()
                yield f"flags = torch.zeros({len(given)}, dtype=torch.int32, device=device)"
                yield "flags_at = flags.data_ptr()"
            elif one.kind == "allocate" and (node := one.places[0]) in results and isinstance(node, Node):
                n = storage.results.index(node)
                yield f"y{n} = empty{n}()"
                yield f"y{n}_at = y{n}.data_ptr()"
                yield from [f"huge(y{n}_at, y{n}.nbytes)"] if n in large else ()
            elif one.kind == "launch":
                yield f"{launches[one.subject[1]]}({', '.join(['context', *given])})"
            elif one.kind == "call":
                call = f"{routines[one.subject]}({', '.join(given)})"
                yield f"if {call}:" if one.body else call
            elif one.kind == "repeat":
                yield f"for {given[0]} in steps{self.loops.index(one.subject)}:"
            elif one.kind == "stop":
                failed = " or 1 in flags.tolist()" if storage.flags and one.subject.length is None else ""
                yield f"if not holds({given[0]}, device){failed}: break"
            elif one.kind == "check" and on_gpu and not self.waits:
                failures = dict.fromkeys(f"{node.location}: {node['message']}" for node in storage.flags)
                message = ascii(", or ".join(failures))[:250]  # the longest that torch takes
                yield f"torch._assert_async(flags.count_nonzero() == 0, {message!r})"
            elif one.kind == "check":
                yield "if 1 in (failed := flags.tolist()): fail(failed)"

        counts = {"empty": len(results), "steps": len(self.loops), "offset": offsets, "call": len(calls)}
        parameters = [f"{stem}{n}" for stem, count in counts.items() for n in range(count)]
        parameters += ["find"] if flow.kept else []
        each = dict(zip(storage.kernels, (schedules[n] for n in self.shared)))
        program = [
            one for one in host.host_program(storage, each, backend.target.is_gpu) if one.kind != "free"
        ]
        # Results come first, so that running out of memory leaves what was donated as it is.
        program.sort(key=lambda one: one.kind not in ("clear", "allocate"))

        def printed(part: Sequence[host.Instruction]) -> Iterator[str]:
            chained = isinstance(backend, CpuBackend) and backend.chains
            return host.printed(host.in_chains(part) if chained else part, spell)

        once = [one for one in program if host.prepares(one, storage)]
        body = [*printed([one for one in program if not host.prepares(one, storage)])]
        addresses = {node: f"{x}_at = {x}.data_ptr()" for node, x in tensors.items() if not node.by_value}
        if flow.kept:
            weights = ", ".join(tensors[node] for node in self.preparation.inputs)
            head = [f"held, keep = find({weights})", "kept = held.data_ptr()", "if keep:"]
            read = {node for step in flow.steps[flow.once :] for node in step.inputs}
            seldom = [addresses.pop(node) for node in self.preparation.inputs if node not in read]
            body = [*head, *(f"    {line}" for line in (*seldom, *printed(once), "keep()")), *body]
        yield f"def bind(device, stream, capturing, lease, {', '.join(parameters)}):"
        yield f"  def run({', '.join(tensors.values())}):"
        if on_gpu and any(loop.waits for loop in self.loops):
            yield "    if capturing(): refuse_loop()"
        if launches:
            names = [*launches.values(), *(f"chain{n}" for n in range(len(chains)))]
            yield f"    {', '.join(names)}, = lease.launches or lease.renew()"
        yield from (f"    {line}" for line in addresses.values())
        if memory == "torch":  # its allocator knows about streams and graph capture
            yield f"    arena = (memory := torch.empty({size}, dtype=torch.uint8, device=device)).data_ptr()"
        elif memory == "pool":
            yield f"    arena = (block := borrow({size})).address"
        else:
            yield f"    arena = {f'reserve({size})' if memory else 0}"
        yield f"    context = {'stream()' if on_gpu else f'arena + offset{offsets - 2}'}"
        yield from (f"    {line}" for line in body)
        if memory == "pool":
            yield f"    give_back(block, {size})"
        named = tensors | results
        yield f"    return ({''.join(f'{named[storage.owners[node]]}, ' for node in flow.outputs)})"
        yield "  return run"


def _numbered(stem: str, items: Sequence[Any], first: int = 0) -> dict[Any, str]:
    return {item: f"{stem}{n}" for n, item in enumerate(items, first)}
