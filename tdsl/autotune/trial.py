"""Runs a kernel's candidates on made-up data of our own, and tells whether their results are right."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch

from tdsl.autotune.model import predict
from tdsl.autotune.sample import Sampler, TooLarge
from tdsl.codegen.configs import Space
from tdsl.ir import DType, Node, Size, Sizes, ancestors, control, dtypes
from tdsl.ir.grouped import is_grouped, row_count
from tdsl.ir.kernel import Fused, FusedLoop, Kernel
from tdsl.ir.sizes import byte_count, evaluate
from tdsl.ir.tile import Buffer
from tdsl.runtime import jobs, library
from tdsl.runtime.backend import Backend
from tdsl.runtime.built import Built

#: The error allowed, relative to an element plus the typical element, by the narrowest float involved.
_TOLERANCES = {dtypes.bfloat16: 2**-5, dtypes.float16: 2**-8, dtypes.float32: 2**-12, dtypes.float64: 2**-30}
_TOLERANCES |= {dtypes.float8_e4m3fn: 2**-3, dtypes.float8_e5m2: 2**-2}
_ROUNDINGS = ("floor", "ceil", "round", "fmod", "copysign")
#: For each operation that has no value below zero, or a pole there, the position of that operand.
_WANTS_POSITIVE = {"sqrt": 0, "rsqrt": 0, "log": 0, "log2": 0, "log10": 0, "log1p": 0, "pow": 0, "div": 1}
_SAMPLED_WORK = 1 << 19
_MOST_SAMPLES = 1024
#: Where rounding can tip a comparison, one element in so many may differ by any amount.
_TIPPED = 10_000
#: Integers that are made of a sum's bits, as a sort's keys are, may differ by this share of their range.
_BLURRED = 2**-12
#: The elements in one step of torch's, between which Python can notice Ctrl-C.
_PIECE = 1 << 22
#: The predicted seconds from which a CPU's candidates run on another thread, for the same reason.
_LONG = 0.1


def _host_bytes() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def _steps(kernel: Kernel) -> Iterator[Node]:
    """What can jump with the last bit of a sum, whose order a config chooses."""
    summed: set[Node] = set()
    for node in kernel.nodes:
        sums = node.primitive.contraction or node.op == "cumulate" or node.params.get("kind") == "sum"
        if not summed.isdisjoint(node.args) and (not node.dtype.is_float or node.op in _ROUNDINGS):
            yield node
        if node.dtype.is_float and (sums or not summed.isdisjoint(node.args)):
            summed.add(node)
    for stage in kernel.loop.stages if isinstance(kernel, FusedLoop) else ():
        yield from _steps(stage)


def _kept_positive(kernel: Kernel) -> set[Node]:
    """The inputs whose signs would reach a root, a logarithm or a divisor.

    There they would give NaN, which checks nothing, or magnify rounding until right results differ.
    """
    signs = {node: {node} for node in kernel.inputs}
    kept: set[Node] = set()
    for node in kernel.nodes:
        operands = [signs.get(arg, set()) for arg in node.args]
        if node.op in _WANTS_POSITIVE:
            kept |= operands[_WANTS_POSITIVE[node.op]]
        if node.op in ("mul", "fma") and operands[0] == operands[1]:  # taken for a square
            operands = operands[2:]
        if node.dtype.is_float and node.op not in ("exp", "sigmoid"):
            signs[node] = set().union(*operands)
    return kept


def _poison(tensor: torch.Tensor) -> torch.Tensor:
    """Fills it with what no kernel is likely to write."""
    for piece in tensor.split(_PIECE):
        piece.fill_(math.nan) if piece.is_floating_point() else piece.view(torch.uint8).fill_(0x55)
    return tensor


def _copy(into: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    for piece, source in zip(into.split(_PIECE), tensor.split(_PIECE)):
        piece.copy_(source)
    return into


class Trial:
    def __init__(self, space: Space, sizes: Sizes, backend: Backend) -> None:
        self.space, self.kernel, self.sizes, self.backend = space, space.kernel, sizes, backend
        needed = byte_count((*self.kernel.inputs, *self.kernel.outputs), sizes)
        if backend.device.type == "cpu" and needed > _host_bytes() / 8:  # the system would kill, not refuse
            raise MemoryError(f"its trials would need {needed >> 20} MiB")
        self.random = torch.Generator(backend.device).manual_seed(0)
        self.positive = _kept_positive(self.kernel)
        self.inputs = {node: self._made_up(node) for node in self.kernel.inputs}
        self.outputs = {node: self._empty(node.size, node.dtype) for node in self.kernel.outputs}
        self.results = [node for node in self.kernel.outputs if node.op != "require"]
        self.flag = self._empty(1, dtypes.int32)
        # Reading 8-bit floats is exact, but tensor cores add their products with few digits, as in TF32.
        rounded = {node.dtype for node in self.kernel.nodes if node.op == "convert"}
        involved = {
            dtypes.float16 if node.dtype.is_float8 and node.dtype not in rounded else node.dtype
            for node in self.kernel.graph.nodes
        } | ({dtypes.float16} if space.tf32 else set())
        self.tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in involved)
        self._long: bool | None = None
        self._trusted: dict[Node, torch.Tensor] = {}
        self._reset()

    def _empty(self, size: Size, dtype: DType) -> torch.Tensor:
        return torch.empty(evaluate(size, self.sizes), dtype=dtype.torch, device=self.backend.device)

    def _made_up(self, node: Node) -> torch.Tensor:
        tensor = self._empty(node.size, node.dtype)
        for number, piece in enumerate(tensor.split(_PIECE)):
            self._fill(piece, node, number * _PIECE)
        return tensor

    def _fill(self, tensor: torch.Tensor, node: Node, start: int) -> torch.Tensor:
        """Signed floats show a misplaced term in a contraction; elsewhere positive ones suit log and sqrt.

        Integers are distinct as far as they can be, and within the axes that they may index. Offsets make
        even groups, and the lengths and numbers in attention's masks leave most of the keys.
        """
        if tensor.itemsize == 1 and node.dtype.is_float:  # torch draws none of these
            return tensor.copy_(self._fill(tensor.float(), node, start))
        if node.dtype.is_float:
            signed = self.kernel.family in ("contract", "attend", "loop") and node.ndim >= 2
            if not signed or node in self.positive:
                return tensor.uniform_(0.25, 1, generator=self.random)
            # Larger weights would make a recurrence chaotic, so that right results differ.
            sides = node.shape[-2:] if self.kernel.family == "loop" else (4,)
            most = max(evaluate(size, self.sizes) for size in sides)
            return tensor.uniform_(-1, 1, generator=self.random).div_(math.sqrt(most or 1))
        if node.dtype is dtypes.bool:
            return tensor.bernoulli_(0.9, generator=self.random)
        for product in filter(is_grouped, self.kernel.nodes):
            if node in ancestors(product.args[2:], stop=lambda x: x is not node and x in self.kernel.inputs):
                ends = torch.arange(start + 1, start + 1 + len(tensor), device=tensor.device)
                return tensor.copy_(ends * evaluate(row_count(product), self.sizes) // (start + len(tensor)))
        indexed = [n for n in self.kernel.nodes if n.op in ("gather", "scatter")]
        picking = ancestors(
            [x for n in indexed for x in n.args[1:]],
            follow=lambda x: () if x in self.kernel.inputs else x.args,
        )
        if self.kernel.family == "attend" and node not in picking:
            keys = cast(Node, cast(Fused, self.kernel).contraction).args[0].shape[-1]
            return tensor.fill_(min(evaluate(keys, self.sizes) * 3 // 4, torch.iinfo(tensor.dtype).max))
        extents = [evaluate(n.args[0].shape[axis], self.sizes) for n in indexed for axis in n["axes"]]
        domain = self.kernel.extents if isinstance(self.kernel, Fused) else ()
        limit = min(extents, default=max((evaluate(n, self.sizes) for n in domain), default=1)) or 1
        positions = torch.arange(start, start + len(tensor), device=tensor.device)
        return tensor.copy_((positions * 1_000_003 + limit // 2) % limit)

    def _reset(self) -> None:
        for node, tensor in self.outputs.items():
            if node.op == "scatter":  # it updates its first operand in place
                _copy(tensor, self.inputs[node.args[0]])
            else:
                _poison(tensor)

    def runner(self, built: Built) -> Callable[[], None]:
        """Runs all of a candidate's launches once."""
        schedule = built.schedule
        given: dict[Node | Buffer, torch.Tensor] = dict(zip(schedule.buffers, self.inputs.values()))
        for buffer, (node, tensor) in zip(schedule.buffers[len(self.inputs) :], self.outputs.items()):
            given[buffer] = self.flag if node.op == "require" else tensor
        given |= {buffer: _poison(self._empty(buffer.size, buffer.dtype)) for buffer in schedule.scratch}
        given |= {guard: self._empty(1, dtypes.bool).fill_(True) for guard in schedule.guards}
        private = max(binary.scratch_bytes for binary in built.binaries) * self.backend.target.units
        memory = [_poison(self._empty(-(-private // 4), dtypes.float32)), *given.values()]
        context = self.backend.stream() if self.backend.target.is_gpu else memory[0].data_ptr()
        steps = []
        for launch, run in zip(schedule.launches, built.bind(self.sizes)):
            call = schedule.calls.get(launch)
            viewed = [given[view.memory].data_ptr() for view in call.views] if call else []
            declines = call and partial(library.bind(call, self.sizes, self.backend.device), *viewed)
            arguments = [given[b].item() if b.by_value else given[b].data_ptr() for b in launch.buffers]
            steps.append((declines, run, arguments))

        def run_all(keep_alive: object = memory) -> None:
            for declines, run, arguments in steps:
                if not declines or declines():
                    run(context, *arguments)

        if self._long is None:  # the same for all, so that they are timed alike
            target = self.backend.target
            self._long = not target.is_gpu and predict(schedule, self.sizes, target) > _LONG
        return partial(jobs.aside, run_all) if self._long else run_all

    @cached_property
    def _reference(self) -> dict[Node, tuple[torch.Tensor, torch.Tensor]]:
        """For each result, some offsets, the first and last among them, and the right values there."""
        sampler = Sampler(self.kernel.graph, self.sizes, {})
        for node, tensor in self.inputs.items():
            sampler.whole[node] = dtypes.to_numpy(tensor).reshape(
                () if node.by_value else sampler.shape(node)
            )
        rows = max(self.space.geometry.count(self.sizes, "inner"), 1)
        count = min(
            max(_SAMPLED_WORK // rows // (64 if self.kernel.family == "attend" else 1), 2), _MOST_SAMPLES
        )
        reference = {}
        for node in self.results:
            size = len(self.outputs[node])
            some = np.random.default_rng(0).integers(max(size, 1), size=count)
            offsets = np.arange(size) if size <= count else np.concatenate([[0, size - 1], some])
            try:
                values = sampler.at(
                    node, np.unravel_index(offsets, sampler.shape(node)) if node.shape else ()
                )
            except TooLarge:
                continue
            with np.errstate(all="ignore"):
                stored = dtypes.cast(values, node.dtype).astype(values.dtype).reshape(-1)
            reference[node] = torch.from_numpy(offsets).to(self.backend.device), torch.from_numpy(stored)
        return reference

    @cached_property
    def _jumps(self) -> list[Node]:
        return [*_steps(self.kernel)]

    def _agree(self, node: Node, got: torch.Tensor, expected: torch.Tensor) -> bool:
        steps = self._jumps
        excused = 1 + len(got) // _TIPPED if len(got) >= 100 and steps else 0
        pieces = zip(got.split(_PIECE), expected.split(_PIECE))
        casts = [step for step in steps if step.op == "bitcast"]
        if casts and node.dtype.kind == "int" and len(got) and node in control.between(casts, [node]):
            blur = _BLURRED * (expected.max().item() - expected.min().item())
            return sum(int(((a.double() - b.double()).abs() > blur).sum()) for a, b in pieces) <= excused
        if not got.is_floating_point():  # a poisoned bool is neither true nor false
            bits = torch.uint8 if got.dtype is torch.bool else got.dtype
            return sum(int((a.view(bits) != b.view(bits)).sum()) for a, b in pieces) <= excused
        wide = torch.float64 if expected.dtype is torch.float64 else torch.float32
        some = expected[:: max(len(expected) // 4099, 1)].double()
        typical = some.nan_to_num(0, 0, 0).abs().mean().nan_to_num().item()
        allowed = self.tolerance * typical + torch.finfo(torch.float32).tiny
        for a, b in ((a.to(wide), b.to(wide)) for a, b in pieces):
            if not torch.equal(a, b):
                wrong = ~torch.isclose(a, b, self.tolerance, allowed, equal_nan=True)
                excused -= int(wrong.sum())
                if excused < 0 or a[wrong].isnan().any():
                    return False
        return True

    def fault(self, built: Built) -> str | None:
        """What is wrong with a candidate, if anything.

        A sample is held against the NumPy meaning, and every element against the first right candidate.
        """
        self._reset()
        self.runner(built)()
        for node in self.results:
            got = self.outputs[node]
            if node in self._reference:
                offsets, expected = self._reference[node]
                if not self._agree(node, got[offsets].cpu(), expected):
                    return "its results differ from NumPy's"
            if node in self._trusted and not self._agree(node, got, self._trusted[node]):
                return "its results differ from another config's"
        self._trusted = self._trusted or {
            node: _copy(self._empty(node.size, node.dtype), self.outputs[node]) for node in self.results
        }
        return None
