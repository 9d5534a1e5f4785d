"""Every use of Triton's private interfaces: compiling, loading, and driving its interpreter.

Only functions that need triton import this module.
"""

from __future__ import annotations

import hashlib
import json
import linecache
import re
import subprocess
import tempfile
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tdsl.codegen.target import Target
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.errors import CompileError
from tdsl.runtime import forks, jobs
from tdsl.runtime.ptx import with_split_descriptors

#: The interpreter patches `triton.language` for the whole process, which would derail the front end.
_language = forks.lock()


def driver() -> Any:
    return triton.runtime.driver.active


def gpus() -> Any:
    return driver().get_device_interface()


@contextmanager
def _defined(text: str) -> Iterator[list[Any]]:
    """The `@triton.jit` functions of a module, whose source Triton can read meanwhile."""
    file = f"<tdsl-{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    namespace = {"__name__": "tdsl_kernel"}
    with forks.postponed(), _language:
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        try:
            exec(compile(text, file, "exec"), namespace)
            yield [item for item in namespace.values() if hasattr(item, "arg_names")]
        finally:
            linecache.cache.pop(file, None)


def _gpu(target: Target) -> GPUTarget:
    vendor, architecture = target.name.split(":")
    lanes = 32 if architecture.startswith("gfx1") else target.warp_size
    return GPUTarget(vendor, int(architecture) if vendor == "cuda" else architecture, lanes)


def _run_tool(command: Sequence[str], **options: Any) -> str:
    status, said = jobs.run(command)
    if status:
        raise CompileError(f"{command[0]} failed with status {status}", *said.splitlines()[:20])
    return said


def _confine_ptxas(backend: Any, folder: str) -> None:
    """Triton would run it with no time limit, and leave its files behind if it did not finish."""
    made = type(backend).make_cubin
    modules = {
        "subprocess": SimpleNamespace(**vars(subprocess) | {"run": _run_tool}),
        "tempfile": SimpleNamespace(NamedTemporaryFile=partial(tempfile.NamedTemporaryFile, dir=folder)),
    }
    confined = FunctionType(made.__code__, made.__globals__ | modules, None, made.__defaults__)
    backend.make_cubin = MethodType(confined, backend)


def compile_kernel(
    text: str, types: Sequence[str], aligned: Iterable[int], target: Target, options: Mapping[str, Any]
) -> tuple[bytes, str, dict[str, Any]]:
    """The machine code, assembly and metadata of a module's last function.

    `triton.compile` runs the same stages, but only through Triton's own disk cache, which must be
    writable, grows without bound, and costs each process a hash of the whole compiler.
    """
    gpu = _gpu(target)
    with forks.postponed():  # here and in the stages, LLVM holds locks of its own
        backend = make_backend(gpu)
        parsed = backend.parse_options(dict(options))
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
    with _defined(text) as (*_, kernel):
        hints = {(position,): [["tt.divisibility", 16]] for position in aligned}
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), {}, hints)
        hooks = backend.get_codegen_implementation(parsed)
        module = source.make_ir(gpu, parsed, hooks, backend.get_module_map(), context)
    metadata = {"hash": hashlib.sha256(text.encode()).hexdigest(), "target": gpu, **vars(parsed)}
    stages: dict[str, Callable[..., Any]] = {}
    backend.add_stages(stages, parsed, source.language)
    for name, stage in stages.items():
        jobs.check_stop()
        if name == "cubin":
            assembly = with_split_descriptors(module)
            with jobs.scratch_folder() as folder:
                _confine_ptxas(backend, str(folder))
                module = stage(assembly, metadata)
        else:
            with forks.postponed():
                assembly, module = module, stage(module, metadata)
    metadata.pop("extern_libs", None)  # paths of this machine
    return module, assembly, json.loads(json.dumps(metadata, default=vars))


def registers_and_spills(binary: bytes, assembly: str, target: Target) -> tuple[int, int]:
    """Registers, and spilled bytes, per thread."""

    def number(pattern: str, text: str) -> int:
        return max(map(int, re.findall(pattern, text)), default=0)

    if target.name.startswith("hip"):
        return number(r"\.vgpr_count:\s+(\d+)", assembly), 4 * number(
            r"\.vgpr_spill_count:\s+(\d+)", assembly
        )
    with jobs.scratch_folder() as folder:
        (file := folder / "kernel.cubin").write_bytes(binary)
        usage = _run_tool([triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(file)])
    arrays = -(-number(r"__local_depot\d+\[(\d+)\]", assembly) // 8) * 8  # sin's table is no spill
    return number(r"REG:(\d+)", usage), max(0, number(r"STACK:(\d+)", usage) - arrays)


class Loaded(NamedTuple):
    """To call as `launch(x, y, z, stream, *handles, *arguments)`."""

    launch: Callable[..., None]
    handles: tuple[Any, ...]
    module: Any


def load_kernel(binary: bytes, metadata: Mapping[str, Any], types: Sequence[str], device: int) -> Loaded:
    """`device` is current."""
    gpu = GPUTarget(**metadata["target"])
    fields = {**metadata, "target": gpu}
    kernel: Any = namedtuple("KernelMetadata", fields)(**fields)
    signature = {f"arg{position}": kind for position, kind in enumerate(types)}
    source = ASTSource(SimpleNamespace(__name__=kernel.name, arg_names=list(signature)), signature)
    launch = driver().launcher_cls(source, kernel)
    module, function, _, _, most_threads = driver().utils.load_binary(
        kernel.name, binary, kernel.shared, device
    )
    if kernel.num_warps * gpu.warp_size > most_threads:
        unload([module])
        raise RuntimeError(f"its registers leave room for only {most_threads} threads")
    return Loaded(launch, (function, make_backend(gpu).pack_metadata(kernel), None, None, None), module)


def unload(modules: Iterable[Any]) -> None:
    """Their device is current, and has finished with them. Not every release of Triton can."""
    for module in modules if hasattr(driver().utils, "unload_module") else ():
        driver().utils.unload_module(module)


class Interpreted:
    """The last function of a module, on Triton's interpreter with its faults mended."""

    def __init__(self, text: str, types: Sequence[str]) -> None:
        self.types = [tl.str_to_ty(kind, None) for kind in types]
        with _defined(text) as functions:
            self.bodies = {f.fn: interpreter.FunctionRewriter(f.fn).rewrite_ast() for f in functions}
        self.kernel = self.bodies[functions[-1].fn]
        self.kernel.__globals__["range"] = _counters

    def run(self, programs: int, arguments: Sequence[float], memory: Any) -> None:
        """`memory` is a `CheckedMemory`, which gets only the addresses that are not masked off."""

        def call(function: Any, *args: Any, **options: Any) -> Any:
            body = self.bodies.get(function.fn) or interpreter.InterpretedFunction(function.fn).rewrite()
            return body(*args, **options)

        builder = interpreter.interpreter_builder
        with forks.postponed(), _language, np.errstate(all="ignore"):
            patches = [interpreter._patch_lang(fn) for fn in (tl.sum.fn, self.kernel)]
            try:
                patch = patches[-1].set_attr
                patch(JITFunction, "__call__", call)
                patch(tl, "range", _counters)
                patch(tl, "reduce", _reduce_by_halves)
                patch(interpreter.ReduceOps, "sum", _sum_by_halves)
                patch(interpreter.ScanOps, "cumsum", _running_sum)
                patch(tl.tensor, "__index__", lambda x: x.handle.data.item())
                patch(builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
                for name, method in {**_ARITHMETIC, **_accesses(memory)}.items():
                    patch(builder, name, method)
                for op, entry in ELEMENTWISE.items():
                    patch(libdevice, "nearbyint" if op == "round" else op, _from_numpy(entry.meaning))
                values = [_scalar(*pair) for pair in zip(arguments, self.types, strict=True)]
                builder.set_grid_dim(programs, 1, 1)
                for program in range(programs):
                    builder.set_grid_idx(program, 0, 0)
                    memory.enter(program)
                    self.kernel(*values)
            finally:
                for scope in reversed(patches):
                    scope.restore()


_Handle = interpreter.TensorHandle


def _scalar(number: float, kind: Any) -> Any:
    return _tensor(np.array(number, interpreter._get_np_dtype(kind)), kind, ())


def _tensor(data: np.ndarray, kind: Any, shape: Sequence[int]) -> Any:
    handle = _Handle(data.reshape(tuple(shape) or (1,)), kind)
    return tl.tensor(handle, tl.block_type(kind, list(shape)) if shape else kind)


def _counters(*bounds: Any, num_stages: int = 1) -> Iterator[Any]:
    """`range` as compiled code has it: the counter is a tensor, which wraps and truncates."""
    wide = any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds)
    return (_scalar(number, tl.int64 if wide else tl.int32) for number in range(*bounds))


def _reduce_by_halves(x: Any, axis: int, combine: Any) -> Any:
    """The interpreter would call `combine` once for each element."""
    data, kind = x.handle.data, x.dtype
    while data.shape[axis] > 1:
        data = combine(*(_tensor(half, kind, half.shape) for half in np.split(data, 2, axis))).handle.data
    return _tensor(data, kind, data.squeeze(axis).shape)


def _sum_by_halves(reduction: Any, x: Any) -> Any:
    """NumPy would add one by one along any axis but the last, where a GPU adds as a tree."""
    data, axis = x.handle.data, reduction.axis
    while axis is not None and data.shape[axis] > 1:
        data = np.add(*np.split(data, 2, axis))
    return reduction.to_tensor(data.sum(axis, keepdims=reduction.keep_dims), x.dtype)


def _running_sum(scan: Any, x: Any) -> list[Any]:
    """A GPU's is a tree too, whose error does not grow with the length."""
    wide = np.float64 if x.dtype.is_floating() else None
    return [scan.to_tensor(np.cumsum(x.handle.data, scan.axis, wide), x.dtype)]


def _from_numpy(meaning: Callable[..., np.ndarray]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        data = meaning(*(arg.handle.data for arg in args))
        return _tensor(data, args[0].dtype, data.shape if any(arg.type.is_block() for arg in args) else ())

    return function


#: The interpreter keeps these as their bits.
_AS_BITS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}


def _numbers(x: Any) -> np.ndarray:
    return x.data.view(_AS_BITS.get(x.dtype.scalar.name, x.data.dtype))


def _cast(x: Any, kind: Any) -> Any:
    if kind.scalar == tl.bfloat16:
        return _Handle(_numbers(x).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return _Handle(_numbers(x).astype(interpreter._get_np_dtype(kind)), kind.scalar)


def _binary(a: Any, b: Any, function: Callable[..., np.ndarray]) -> Any:
    """The interpreter gives a comparison the type of its operands."""
    data = function(a.data, b.data)
    return _Handle(data, tl.int1 if data.dtype == bool else a.dtype.scalar)


def _dot(a: Any, b: Any, acc: Any, precision: Any, _: Any) -> Any:
    left, right = (_numbers(x).astype(acc.data.dtype) for x in (a, b))
    if a.dtype.scalar == tl.float32 and precision != ir.INPUT_PRECISION.IEEE:
        # Tensor cores ignore the last 13 bits.
        left, right = ((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (left, right))
    return _Handle(left @ right + acc.data, acc.dtype.scalar)


def _fma(a: Any, b: Any, c: Any) -> Any:
    return _Handle(ELEMENTWISE["fma"].meaning(a.data, b.data, c.data).astype(c.data.dtype), c.dtype.scalar)


_ARITHMETIC = {
    "cast_impl": _cast,
    "create_fp_to_fp": lambda x, kind, rounding: _cast(x, kind),
    "binary_op": _binary,
    "create_dot": _dot,
    "create_fma": _fma,
    "create_erf": lambda x: _Handle(ELEMENTWISE["erf"].meaning(x.data), x.dtype.scalar),
    "create_maxnumf": lambda a, b: _binary(a, b, np.fmax),
    "create_minnumf": lambda a, b: _binary(a, b, np.fmin),
}


def _accesses(memory: Any) -> dict[str, Callable[..., Any]]:
    def load(pointers: Any, mask: Any, other: Any, *_: Any) -> Any:
        kind = pointers.get_element_ty()
        data = np.empty(pointers.data.shape, interpreter._get_np_dtype(kind))
        # Without `other`, a GPU gives anything. But the interpreter also drops one that is a single 0.
        data[...] = other.data if other is not None else 85 * (data.size > 1)
        if mask.data.any():
            data[mask.data] = memory.load(pointers.data[mask.data]).view(data.dtype)
        return _Handle(data, kind)

    def store(pointers: Any, value: Any, mask: Any, *_: Any) -> None:
        if mask.data.any():
            memory.store(pointers.data[mask.data], value.data[mask.data])

    def true(pointers: Any, mask: np.ndarray) -> Any:
        addresses = np.array(pointers.data)
        if mask.any():
            addresses[mask] = memory.atomically(pointers.data[mask])
        return _Handle(addresses, pointers.dtype)

    def update(op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        return own.create_atomic_rmw(builder, op, true(pointers, mask.data), value, mask, *rest)

    def swap(pointers: Any, *rest: Any) -> Any:
        return own.create_atomic_cas(builder, true(pointers, np.ones(pointers.data.shape, bool)), *rest)

    own, builder = interpreter.InterpreterBuilder, interpreter.interpreter_builder

    return {
        "create_masked_load": load,
        "create_masked_store": store,
        "create_atomic_rmw": update,
        "create_atomic_cas": swap,
        "create_barrier": memory.barrier,
    }
