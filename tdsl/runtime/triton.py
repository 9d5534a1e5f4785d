"""The GPU back end: compiles Triton kernels with or without a device, and launches them by address."""

from __future__ import annotations

import importlib.metadata
import json
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from types import ModuleType
from typing import Any

import torch

from tdsl.codegen.target import Target, gpu_target
from tdsl.codegen.triton import print_triton
from tdsl.ir.errors import CompileError
from tdsl.ir.tile import Barrier, Launch, walk
from tdsl.runtime import forks, jobs, leases, ptx
from tdsl.runtime.backend import Resources, Variant

_TYPES = {
    **{"bool": "u1", "int8": "i8", "uint8": "u8", "int16": "i16", "int32": "i32", "int64": "i64"},
    **{"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"},
    **{"float8_e4m3fn": "u8", "float8_e5m2": "u8"},
}
_MOST_PROGRAMS = 2**31 - 1
_TENSOR_MEMORY_COLUMNS = 512
#: How many unused modules make it worth waiting for the device, to unload them.
_MOST_UNUSED = 32


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def triton_version() -> str | None:
    """Found without importing triton, which is slow."""
    packages = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
    return next(filter(None, map(installed_version, packages)), None)


@cache
def internals() -> ModuleType:
    try:
        from tdsl.runtime import triton_internals
    except ImportError as error:
        raise CompileError(
            f"GPU kernels need triton 3.6 to 3.8, which cannot be imported: {error}",
            "install it with `pip install triton` (Linux only)",
        ) from error
    return triton_internals


def argument_types(launch: Launch) -> list[str]:
    types = [("" if buffer.by_value else "*") + _TYPES[buffer.dtype.name] for buffer in launch.buffers]
    return types + ["i64" if launch.wide else "i32"] * len(launch.symbols)


def _aligned(variant: Variant) -> list[int]:
    """The arguments that are multiples of 16. A single element, such as a check's flag, may lie anywhere."""
    buffers = variant.launch.buffers
    pointers = [position for position, buffer in enumerate(buffers) if buffer.size != 1]
    return pointers + [len(buffers) + position for position in sorted(variant.aligned)]


def compiler_options(launch: Launch) -> dict[str, Any]:
    # Fusing a multiply into an add would let one value, computed twice, differ from itself.
    warps, stages = launch.options.get("warps", 4), launch.options.get("stages", 2)
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}


def _all_options(launch: Launch) -> dict[str, Any]:
    options = {**compiler_options(launch), "sanitize_overflow": False}
    if any(isinstance(item, Barrier) for item in walk(launch.body)):
        # ptxas would spill to fit more programs on a multiprocessor, but a whole scan has few.
        options["maxnreg"] = min(2048 // options["num_warps"], 255)
    return options


def device_target(device: torch.device) -> Target:
    found = torch.cuda.get_device_properties(device)
    name = (
        f"hip:{found.gcnArchName.split(':')[0]}" if torch.version.hip else f"cuda:{found.major}{found.minor}"
    )
    shared = getattr(found, "shared_memory_per_block_optin", 0) or gpu_target(name).shared_bytes
    return Target(name, found.multi_processor_count, shared)


def gpu_name(device: torch.device) -> str | None:
    """None where kernels are only compiled."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


class TritonBackend:
    name = "triton"
    native = True
    source = staticmethod(print_triton)

    def __init__(self, target: Target, device: torch.device) -> None:
        self.target, self.device, self.index = target, device, device.index or 0

    def fingerprint(self, variant: Variant) -> str:
        launch = variant.launch
        facts = argument_types(launch), _aligned(variant), _all_options(launch)
        may_be_rewritten = self.target.name == "cuda:90" and sum(x.op == "dot" for x in launch.values) > 1
        revision = f" ptx {ptx.REVISION}" if may_be_rewritten else ""
        return f"triton {triton_version()} {self.target.name} {facts}{revision}"

    def compile(self, variant: Variant) -> dict[str, bytes]:
        launch, triton = variant.launch, internals()
        text, options = self.source(launch), _all_options(launch)
        try:
            binary, assembly, metadata = triton.compile_kernel(
                text, argument_types(launch), _aligned(variant), self.target, options
            )
            registers, spill_bytes = triton.registers_and_spills(binary, assembly, self.target)
        except jobs.Overrun:
            raise
        except Exception as error:  # Triton, MLIR and ptxas each have their own kinds
            raise CompileError(
                f"Triton could not compile kernel {launch.name} for {self.target.name}", str(error)
            ) from error
        facts = {"metadata": metadata, "registers": registers, "spill_bytes": spill_bytes}
        return {
            "kernel.bin": binary,
            "kernel.asm": assembly.encode(),
            "kernel.json": json.dumps(facts).encode(),
        }

    def load(self, variant: Variant, files: dict[str, bytes]) -> TritonBinary:
        binary = TritonBinary(self, variant.launch, files)
        for needed, limit, what in (  # GPUs of one architecture differ in these
            (binary.metadata["shared"], self.target.shared_bytes, "bytes of shared memory"),
            (binary.metadata.get("tmem_size") or 0, _TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
        ):
            if needed > limit:
                raise CompileError(
                    f"kernel {variant.launch.name} needs {needed} {what}, but {self.target.name} has {limit}"
                )
        return binary

    def stream(self) -> Any:
        return internals().driver().get_current_stream(self.index)

    def capturing(self) -> bool:
        with self.current():
            return bool(internals().gpus().is_current_stream_capturing())

    def current(self) -> AbstractContextManager[Any]:
        """Makes this device the current one, which the driver needs to load and to launch.

        Unlike `set_device`, going back makes no context on a device that the process has never used.
        """
        return internals().gpus().device(self.index)


class _Use:
    """Alive while anything can launch a module."""


_loading = forks.lock()
#: The binaries whose modules are loaded.
_on_devices: set[TritonBinary] = set()


def _unload_unused(backend: TritonBackend) -> None:
    """On the current device. Not when a module's last use ends, which may be during a graph's capture."""
    unused = [x for x in _on_devices if x.backend.index == backend.index and not (x.pinned or x.use())]
    if len(unused) >= _MOST_UNUSED and not backend.capturing():
        internals().gpus().synchronize()
        modules = [binary.loaded.module for binary in unused]
        _on_devices.difference_update(unused)
        internals().unload(modules)


class TritonBinary:
    scratch_bytes = 0

    def __init__(self, backend: TritonBackend, launch: Launch, files: dict[str, bytes]) -> None:
        self.backend, self.launch, self.code = backend, launch, files["kernel.bin"]
        facts = json.loads(files["kernel.json"])
        self.metadata = facts["metadata"]
        needs = facts["registers"], facts["spill_bytes"], self.metadata["shared"]
        self.resources = Resources(*needs, files["kernel.asm"].decode())
        self.loaded: Any = None
        self.use: Callable[[], _Use | None] = lambda: None
        #: Whether it has run on a stream that can be captured. A CUDA graph may then launch it at any time.
        self.pinned = False

    def _on_device(self) -> _Use:
        with _loading, self.backend.current():
            if self not in _on_devices:
                _unload_unused(self.backend)
                try:
                    self.loaded = internals().load_kernel(
                        self.code, self.metadata, argument_types(self.launch), self.backend.index
                    )
                except RuntimeError as error:
                    raise CompileError(
                        f"kernel {self.launch.name} could not be loaded", str(error)
                    ) from error
                _on_devices.add(self)
            if (use := self.use()) is None:
                self.use = weakref.ref(use := _Use())
                leases.count_loaded(use)
            return use

    def bind(
        self, programs: int, sizes: Sequence[int], extents: Sequence[int], threads: int
    ) -> Callable[..., None]:
        if programs == 0:
            return lambda stream, *buffers: None
        if programs > _MOST_PROGRAMS:
            raise CompileError(
                f"kernel {self.launch.name} needs {programs} programs, more than a GPU can launch"
            )
        use, backend = self._on_device(), self.backend
        launch, handles, _ = self.loaded
        gpus, index = internals().gpus(), backend.index

        def run(stream: Any, *buffers: Any) -> None:
            if stream:
                self.pinned = True
            launch(programs, 1, 1, stream, *handles, *buffers, *sizes)

        vars(run)["use"] = use

        def run_on_its_device(stream: Any, *buffers: Any) -> None:
            if gpus.current_device() == index:
                return run(stream, *buffers)
            with backend.current():
                return run(stream, *buffers)

        return run if index == 0 and gpus.device_count() < 2 else run_on_its_device
