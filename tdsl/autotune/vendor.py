"""The vendor's GEMM, through torch, as one more candidate for a contraction with nothing fused into it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from tdsl.codegen.cascade import is_stretch
from tdsl.codegen.configs import Space
from tdsl.codegen.geometry import contraction, slope
from tdsl.codegen.schedule import Config
from tdsl.ir import sizes as symbolic
from tdsl.ir.primitives import DEEPEST_PRODUCT
from tdsl.ir.sizes import Size
from tdsl.ir.tile import Buffer, Launch, Loop, Value, walk
from tdsl.runtime import forks
from tdsl.runtime.backend import Binary, Resources
from tdsl.runtime.built import Built

_SLOPPY_SUMS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_switching = forks.lock()


@dataclass(frozen=True)
class _Matrices:
    """A batch of matrices in a buffer."""

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size


def _operands(launch: Launch) -> tuple[_Matrices, ...] | None:
    """a, b and the result, if the launch does nothing but multiply them."""
    dots = [value for value in launch.values if value.op == "dot"]
    plain = {"dot", "load", "index", "const", "carry", "result", "convert"}
    work = set(launch.values).difference(*(x.updates for x in walk(launch.body) if isinstance(x, Loop)))
    if len(dots) != 1 or len(launch.stores) != 1 or any(value.op not in plain for value in work):
        return None
    (dot,), (store,) = dots, launch.stores
    stored = store.value.args[0] if store.value.op == "convert" else store.value
    loads = dot.args[:2]
    if stored.op not in ("dot", "result") or store.valid is not None or store.mode != "set":
        return None
    if any(x.op != "load" or len(x.args) > 1 or x.dtype is not store.buffer.dtype for x in loads):
        return None
    m, k, n = dot.param
    others = [a for a in launch.axes if a not in dot.param and a.extent != 1 and not is_stretch(a)]
    if len(others) > 1 or not set(others) <= set(launch.grid):
        return None

    def matrices(buffer: Buffer, offset: Value, *inner: Any) -> _Matrices | None:
        axes, expression = [*others, *inner], offset.param[0]
        strides = [slope(expression, axis.index) for axis in axes]
        known = tuple(s for s in strides if s is not None and symbolic.nonnegative(s))
        start = symbolic.substitute(expression, {axis.index: 0 for axis in launch.axes})
        if len(known) < len(axes) or not symbolic.symbols(start, *known) <= set(launch.symbols):
            return None
        return _Matrices(buffer, tuple(axis.extent for axis in axes), known, start)

    found = (
        matrices(loads[0].param, loads[0].args[0], m, k),
        matrices(loads[1].param, loads[1].args[0], k, n),
        matrices(store.buffer, store.offset, m, n),
    )
    return None if None in found else tuple(filter(None, found))


def candidate(space: Space, guess: Config) -> Config | None:
    """The config that stands for the vendor's GEMM, with a launch of our own behind it."""
    node = contraction(space.kernel)
    if node is None or not guess.get("dot") or (node.args[0].dtype.is_half and not space.target.is_gpu):
        return None  # on a CPU torch may accumulate in 16 bits
    config = {**guess, "split": 1}
    return {**config, "vendor": 1} if _operands(space.schedule(config, {}).launches[0]) else None


def admits(space: Space, config: Mapping[str, int]) -> bool:
    own = {name: value for name, value in config.items() if name != "vendor"}
    return space.admits(own) and ("vendor" not in config or candidate(space, own) == config)


def substituted(built: Built, device: torch.device) -> Built:
    """`built`, running on the vendor's GEMM if its config says so."""
    if "vendor" not in built.config:
        return built
    return replace(built, binaries=(_Gemm(built.schedule.launches[0], built.binaries[0], device),))


@contextmanager
def _full_precision_sums() -> Iterator[None]:
    """By default torch lets cuBLAS add partial sums in 16 bits."""
    flags = torch.backends.cuda.matmul
    with _switching:
        raised = [name for name in _SLOPPY_SUMS if getattr(flags, name)]
        try:
            for name in raised:
                setattr(flags, name, False)
            yield
        finally:
            for name in raised:
                setattr(flags, name, True)


class _Gemm:
    resources = Resources()

    def __init__(self, launch: Launch, own: Binary, device: torch.device) -> None:
        self.launch, self.own, self.device = launch, own, device
        self.scratch_bytes = own.scratch_bytes

    def bind(
        self, programs: int, sizes: Sequence[int], extents: Sequence[int], threads: int
    ) -> Callable[..., None]:
        own, device = self.own.bind(programs, sizes, extents, threads), self.device
        values = dict(zip(self.launch.symbols, sizes))
        flags = getattr(torch.backends, "cuda" if device.type == "cuda" else "mkldnn").matmul
        views = []
        for x in _operands(self.launch) or ():
            position, dtype = self.launch.buffers.index(x.buffer), x.buffer.dtype
            shape, strides = ([symbolic.evaluate(n, values) for n in part] for part in (x.shape, x.strides))
            layout = symbolic.evaluate(x.offset, values), shape, strides
            views.append((position, extents[position] * dtype.itemsize, layout))
        multiply, add_to = (torch.mm, torch.addmm) if len(shape) == 2 else (torch.bmm, torch.baddbmm)

        @lru_cache(maxsize=256)  # the same addresses come again and again, and a view owns nothing
        @torch.inference_mode(False)  # or they could serve only such calls
        def tensors(*addresses: int) -> list[torch.Tensor]:
            return [
                torch.empty(0, dtype=dtype.torch, device=device).set_(
                    torch._C._construct_storage_from_data_pointer(addresses[position], device, size), *layout
                )
                for position, size, layout in views
            ]

        def run(context: Any, *addresses: int) -> None:
            if dtype.itemsize == 4 and not self.launch.tf32 and flags.fp32_precision not in ("none", "ieee"):
                return own(context, *addresses)  # the user has told torch to round float32 operands
            a, b, out = tensors(*addresses)
            if dtype.is_half:
                with _full_precision_sums():
                    multiply(a, b, out=out)
            elif a.shape[-1] <= DEEPEST_PRODUCT:
                multiply(a, b, out=out)
            else:
                parts = zip(a.split(DEEPEST_PRODUCT, -1), b.split(DEEPEST_PRODUCT, -2))
                multiply(*next(parts), out=out)
                for left, right in parts:
                    add_to(out, left, right, out=out)

        return own if 0 in extents else run
