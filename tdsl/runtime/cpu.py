"""The CPU back end: compiles C into shared libraries, and calls them on torch's threads."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from tdsl.codegen.c import AVX2, AVX512, HEADERS, PORTABLE, InstructionSet, print_c
from tdsl.codegen.target import Target
from tdsl.ir.errors import CompileError
from tdsl.ir.tile import Launch
from tdsl.runtime.backend import Resources, Variant

# No -ffast-math: loading such a library makes the whole process flush subnormals. Products are
# fused into sums only where the source says so, so that a value computed twice is the same twice.
FLAGS: tuple[str, ...] = (
    "-O2",
    "-std=gnu11",
    "-fPIC",
    "-pipe",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fwrapv",
)
FLAGS += ("-fno-strict-aliasing", "-Wno-psabi")


def find_compiler() -> list[str] | None:
    """The command in $CC, else the first of cc, gcc and clang on the path."""
    named = shlex.split(os.environ.get("CC", ""))
    return next((c for c in (named, ["cc"], ["gcc"], ["clang"]) if c and shutil.which(c[0])), None)


def host_instruction_sets() -> list[InstructionSet]:
    """Those that this processor runs, the widest first. $ATEN_CPU_CAPABILITY lowers them, as for torch."""
    wide = {"AVX512": [AVX512, AVX2], "AVX2": [AVX2]}
    return [*wide.get(torch.backends.cpu.get_cpu_capability(), []), PORTABLE]


@cache
def _headers_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HEADERS.glob("*.h")))).hexdigest()


#: The address of GOMP_parallel in the OpenMP runtime that torch loaded: a pool of our own would fight it.
_parallel = ctypes.c_void_p()
with suppress(OSError, AttributeError):
    _parallel.value = ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
if hasattr(os, "register_at_fork"):  # the pool's threads do not survive a fork, and waiting for them hangs
    os.register_at_fork(after_in_child=lambda: setattr(_parallel, "value", None))


class CpuBackend:
    name = "cpu"
    native = True
    device = torch.device("cpu")

    def __init__(self, instructions: InstructionSet | None = None) -> None:
        self.instructions = instructions or host_instruction_sets()[0]
        self.target = Target("cpu", torch.get_num_threads())

    def source(self, launch: Launch, anonymous: bool = False) -> str:
        return print_c(launch, self.instructions, anonymous)

    def fingerprint(self, variant: Variant) -> str:
        machine = platform.system(), platform.machine(), platform.libc_ver()[0]
        return f"c {machine} {self.instructions.flags} {FLAGS} {_headers_digest()}"

    def compile(self, variant: Variant) -> dict[str, bytes]:
        return {"kernel.so": self.run_compiler(self.source(variant.launch), variant.launch.name)}

    def run_compiler(self, source: str, name: str) -> bytes:
        compiler = find_compiler()
        if compiler is None:
            raise CompileError("no C compiler was found", "install gcc or clang, or name one in $CC")
        with tempfile.TemporaryDirectory(prefix="tdsl-") as folder:
            library = Path(folder, "kernel.so")
            command = [*compiler, *FLAGS, *self.instructions.flags, f"-I{HEADERS}"]
            command += ["-shared", "-o", str(library), "-x", "c", "-", "-lm"]
            done = subprocess.run(command, input=source.encode(), capture_output=True)
            if done.returncode or not library.exists():
                complaint = done.stderr.decode(errors="replace").splitlines()[:20]
                raise CompileError(f"{compiler[0]} could not compile kernel {name}", *complaint)
            return library.read_bytes()

    def load(self, variant: Variant, files: dict[str, bytes]) -> CpuBinary:
        return CpuBinary(variant.launch, load_library(files["kernel.so"]))

    def stream(self) -> Any:
        return None

    def capturing(self) -> bool:
        return False


@cache
def load_library(code: bytes) -> ctypes.CDLL:
    """Loads a private copy, so that nothing done to the cache folder can reach running code."""
    try:
        if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):  # needs no writable disk
            with open(os.memfd_create("tdsl"), "wb") as file:
                file.write(code)
                file.flush()
                # The loader knows libraries by their paths, and descriptors are used again.
                digest = int.from_bytes(hashlib.sha256(code).digest()[:12])
                unique = "".join("./" if digest >> bit & 1 else "/" for bit in range(96))
                return ctypes.CDLL(f"/proc/self/fd/{unique}{file.fileno()}")
        with tempfile.TemporaryDirectory(prefix="tdsl-") as folder:
            Path(folder, "kernel.so").write_bytes(code)
            return ctypes.CDLL(os.path.join(folder, "kernel.so"))
    except OSError as error:
        raise CompileError("a compiled kernel could not be loaded", str(error)) from error


class CpuBinary:
    resources = Resources()

    def __init__(self, launch: Launch, library: ctypes.CDLL, suffix: str = "") -> None:
        self.scratch_bytes = ctypes.c_int64.in_dll(library, f"tdsl_scratch_bytes{suffix}").value
        numbers: dict[str, Any] = {"float64": ctypes.c_double, "int64": ctypes.c_int64}
        types = [numbers[b.dtype.name] if b.by_value else ctypes.c_void_p for b in launch.buffers]
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, *types)
        self._run = prototype((f"tdsl_run{suffix}", library))

    def bind(
        self, programs: int, sizes: Sequence[int], extents: Sequence[int], threads: int
    ) -> Callable[..., None]:
        fields = (ctypes.addressof(_parallel), min(threads, programs), programs, *sizes)
        call = (ctypes.c_int64 * len(fields))(*fields)
        bound = partial(self._run, ctypes.addressof(call))
        vars(bound)["call"] = call  # keeps the address valid
        return bound
