"""The CPU back end: compiles C into shared libraries, and calls them on torch's threads."""

from __future__ import annotations

import _ctypes
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from tdsl.codegen.c import AVX2, AVX512, HEADERS, PORTABLE, InstructionSet, print_c
from tdsl.codegen.c.joining import joined
from tdsl.codegen.target import Target
from tdsl.ir.errors import CompileError
from tdsl.ir.sizes import evaluator
from tdsl.ir.tile import Launch
from tdsl.runtime import forks, jobs, leases
from tdsl.runtime.backend import Backend, Resources, Variant

# No -ffast-math: loading such a library makes the whole process flush subnormals. Products are
# fused into sums only where the source says so, so that a value computed twice is the same twice.
FLAGS: tuple[str, ...] = ("-O2", "-std=gnu11", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-math-errno")
FLAGS += ("-fwrapv", "-fno-strict-aliasing", "-Wno-psabi")
# A short inner loop that lies across two cache lines can take twice as long.
FLAGS += ("-falign-loops=64",)


def find_compiler() -> list[str] | None:
    """The command in $CC, else the first of cc, gcc and clang on the path."""
    text, named = os.environ.get("CC", "").strip(), []
    with suppress(ValueError):  # an open quotation
        named = shlex.split(text)
    found = next((c for c in (named, ["cc"], ["gcc"], ["clang"]) if c and shutil.which(c[0])), None)
    if text and found is not named:
        instead = f", so it uses {found[0]}" if found else ""
        warnings.warn(
            f"tdsl: $CC is {text!r}, which is not a program that can be run{instead}.", stacklevel=1
        )
    return found


def host_instruction_sets() -> list[InstructionSet]:
    """Those that this processor runs, the widest first. $ATEN_CPU_CAPABILITY lowers them, as for torch."""
    wide = {"AVX512": [AVX512, AVX2], "AVX2": [AVX2]}
    return [*wide.get(torch.backends.cpu.get_cpu_capability(), []), PORTABLE]


@cache
def _headers_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HEADERS.glob("*.h")))).hexdigest()


#: A `struct openmp`, for the runtime that torch loaded: a pool of our own would fight it.
_openmp = (ctypes.c_void_p * 3)()
if hasattr(forks.openmp, "GOMP_parallel") and not forks.is_child:
    _names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
    _openmp[:] = [ctypes.cast(getattr(forks.openmp, name), ctypes.c_void_p).value for name in _names]
# Forked workers share the cores among them.
forks.in_child.append(lambda: _openmp.__setitem__(0, None))


#: The compilers that have refused an instruction set's hints.
_take_no_hints: set[tuple[str, ...]] = set()


class CpuBackend(Backend):
    name = "cpu"
    native = True
    device = torch.device("cpu")
    #: The most launches for one run of the compiler.
    together = 12
    #: Whether several launches can run in one call, as `chains.py` has it.
    chains = True

    def __init__(self, instructions: InstructionSet | None = None) -> None:
        self.instructions = instructions or host_instruction_sets()[0]
        self.target = Target("cpu", torch.get_num_threads())

    def source(self, launch: Launch, anonymous: bool = False) -> str:
        return print_c(launch, self.instructions, anonymous)

    def fingerprint(self, variant: Variant) -> str:
        machine = platform.system(), platform.machine(), platform.libc_ver()[0]
        return f"c {machine} {self.instructions} {FLAGS} {_headers_digest()}"

    def compile(self, variant: Variant) -> dict[str, bytes]:
        return {"kernel.so": self._run_compiler(self.source(variant.launch), variant.launch.name)}

    def compile_together(self, sources: Sequence[str], name: str) -> list[dict[str, bytes]]:
        """The files for each of some `joinable` sources. Each holds the whole library, so needs no other."""
        code = self._run_compiler(joined(sources), name)
        return [{"kernel.so": code, "suffix": b"_%d" % number} for number in range(len(sources))]

    def _run_compiler(self, source: str, name: str) -> bytes:
        compiler = find_compiler()
        if compiler is None:
            raise CompileError("no C compiler was found", "install gcc or clang, or name one in $CC")
        with jobs.scratch_folder() as folder:
            library = folder / "kernel.so"
            command = [*compiler, *FLAGS, *self.instructions.flags, f"-I{HEADERS}"]
            command += ["-shared", "-o", str(library), "-x", "c", "-", "-lm"]
            hints = () if tuple(compiler) in _take_no_hints else self.instructions.hints
            status, said = jobs.run([*command, *hints], source.encode())
            if status and any(hint in said for hint in hints):
                _take_no_hints.add(tuple(compiler))
                status, said = jobs.run(command, source.encode())
            if status or not library.exists():
                raise CompileError(f"{compiler[0]} could not compile kernel {name}", *said.splitlines()[:20])
            return library.read_bytes()

    def load(self, variant: Variant, files: dict[str, bytes]) -> CpuBinary:
        return CpuBinary(variant.launch, files["kernel.so"], files.get("suffix", b"").decode())


def _open(code: bytes) -> ctypes.CDLL:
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
        with jobs.scratch_folder() as folder:
            (folder / "kernel.so").write_bytes(code)
            return ctypes.CDLL(str(folder / "kernel.so"))
    except OSError as error:
        raise CompileError("a compiled kernel could not be loaded", str(error)) from error


_libraries: weakref.WeakValueDictionary[bytes, ctypes.CDLL] = weakref.WeakValueDictionary()


def _library(code: bytes) -> ctypes.CDLL:
    """It is unloaded as soon as nothing refers to it."""
    if (library := _libraries.get(code)) is None:
        library = _libraries[code] = _open(code)
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
        leases.count_loaded(library)
    return library


class CpuBinary:
    """Its library is loaded only while something that `bind` gave is alive."""

    resources = Resources()

    def __init__(self, launch: Launch, code: bytes, suffix: str) -> None:
        self._code, self._suffix = code, suffix
        # Updates of a shared place are made by one thread: that is quicker than atomics, and repeatable.
        self._in_turn = evaluator([launch.in_turn], launch.symbols)
        library = _library(code)
        self.scratch_bytes = ctypes.c_int64.in_dll(library, f"tdsl_scratch_bytes{suffix}").value
        numbers: dict[str, Any] = {"float64": ctypes.c_double, "int64": ctypes.c_int64}
        types = [numbers[b.dtype.name] if b.by_value else ctypes.c_void_p for b in launch.buffers]
        self._prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, *types)

    def bind(
        self, programs: int, sizes: Sequence[int], extents: Sequence[int], threads: int
    ) -> Callable[..., None]:
        library, in_turn = _library(self._code), max(*self._in_turn(*sizes), 1)
        programs //= in_turn
        head = ctypes.addressof(_openmp), address(library, f"tdsl_programs{self._suffix}")
        call = words(*head, self.scratch_bytes, min(threads, programs), in_turn, programs, *sizes)
        bound = partial(self._prototype(address(library, f"tdsl_run{self._suffix}")), ctypes.addressof(call))
        vars(bound).update(call=call, library=library)  # keeps the addresses valid
        return bound


def address(library: ctypes.CDLL, name: str) -> int:
    """A function that ctypes finds by name would hold its library in a cycle."""
    return ctypes.addressof(ctypes.c_char.in_dll(library, name))


def words(*numbers: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(numbers))(*numbers)
