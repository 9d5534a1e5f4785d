"""Makes tdsl's real `triton` back end take CPU tensors for those of an emulated GPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

from emulator import driver, memory, native
from emulator.driver import Gpu
from emulator.memory import Buffer
from tdsl.codegen.target import gpu_target
from tdsl.runtime import choose, library
from tdsl.runtime.backend import Backend
from tdsl.runtime.triton import TritonBackend, TritonBinary

TARGETS = ("cuda:80", "cuda:86", "cuda:89", "cuda:90")
_CPU = torch.device("cpu")
_real_bind, _real_library, _real_choice = TritonBinary.bind, library.bind, choose.backend_for_device


def _bind(
    binary: TritonBinary, programs: int, sizes: Sequence[int], extents: Sequence[int], threads: int
) -> Callable[..., None]:
    driver.assembly[binary.code] = binary.resources.asm
    real, launch = _real_bind(binary, programs, sizes, extents, threads), binary.launch
    racing = {store.buffer for store in launch.stores if store.mode == "race"}

    def run(stream: Any, *given: Any) -> None:
        described = zip(launch.buffers, given, extents, strict=True)
        buffers = [Buffer(at, n * b.dtype.itemsize, b in racing) for b, at, n in described if not b.by_value]
        with triton.runtime.driver.active.given(buffers):
            real(stream, *given)

    return run


def _bind_library(*arguments: Any) -> Callable[..., None]:
    """The vendor's GEMM is the CPU's, but it moves the emulator's clocks."""
    real, cuda = _real_library(*arguments), triton.runtime.driver.active.cuda

    def run(*given: Any) -> Any:
        cuda.clock += cuda.library_seconds
        cuda.host_clock += cuda.library_host_seconds
        return real(*given)

    return run


def _note_assembly(module: Any, function: Any, name: str, files: Mapping[str, str], *_: Any) -> None:
    """For what Triton compiles by itself, as in an exported module."""
    paths = {Path(path).suffix: Path(path) for path in files.values()}
    driver.assembly[paths[".cubin"].read_bytes()] = paths[".ptx"].read_text()


def _tracked(allocate: Callable[..., torch.Tensor], gpu: Gpu) -> Callable[..., torch.Tensor]:
    @wraps(allocate)
    def tracked(*args: Any, **options: Any) -> torch.Tensor:
        x = allocate(*args, **options)
        if not torch.compiler.is_compiling() and type(x) is torch.Tensor and x.is_cpu and x.numel():
            memory.never_written(storage := x.untyped_storage(), storage.data_ptr(), storage.nbytes())
            if gpu.cuda.current.graph is not None:
                gpu.cuda.current.graph.memory.append(x)
        return x

    return tracked


@contextmanager
def emulated_gpu(target: str = "cuda:90", devices: int = 1, most_threads: int = 1024) -> Iterator[Gpu]:
    """Meanwhile the back ends "triton" and "auto" run on it, and so do plain Triton kernels."""
    if target not in TARGETS:
        raise ValueError(f"the emulator's targets are {', '.join(TARGETS)}, not {target}")
    backend = TritonBackend(gpu_target(target), _CPU)

    def choice(name: str, device: torch.device) -> Backend:
        return backend if name in ("auto", "triton") and device == _CPU else _real_choice(name, device)

    driver.libcuda()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=str(native.folder())))
        if isinstance(outer := triton.runtime.driver._active, Gpu):
            stack.callback(outer.connect)
        gpu = Gpu(backend.target, devices, most_threads)
        triton.knobs.runtime.kernel_load_start_hook.add(_note_assembly)
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", gpu))
        for name, replacement in {
            "tdsl.runtime.triton.TritonBinary.bind": _bind,
            "tdsl.runtime.library.bind": _bind_library,
            "tdsl.runtime.choose.backend_for_device": choice,
            "tdsl.runtime.choose.default_device": lambda name: _CPU,
            "tdsl.function.arrays.on_gpu": lambda device: True,
            "tdsl.autotune.results.gpu_name": lambda device: "emulator" if device == _CPU else None,
            "tdsl.autotune.timing.host_clock": lambda: gpu.cuda.host_clock,
            "torch.empty": _tracked(torch.empty, gpu),
            "torch.empty_like": _tracked(torch.empty_like, gpu),
        }.items():
            stack.enter_context(mock.patch(name, replacement))
        yield gpu
