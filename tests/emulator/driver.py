"""Triton's own driver and launcher, over a stub of libcuda whose kernels run on the emulator."""

from __future__ import annotations

import ctypes
import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from triton.backends.nvidia import driver as nvidia

from emulator import native
from emulator.errors import Fault
from emulator.kernel import Kernel
from emulator.memory import Buffer
from emulator.runtime import Cuda
from tdsl.codegen.target import Target

_LOAD = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p, ctypes.c_char_p)
_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_size_t,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_size_t,
    ctypes.POINTER(ctypes.c_void_p),
)
#: A handle is a position here, from 1. Loaded kernels outlive any one emulated GPU, as tdsl keeps them.
_loaded: list[tuple[str, int]] = []
#: The driver is given only machine code, so whoever compiles some leaves its PTX here.
assembly: dict[bytes, str] = {}


class RealDriver(Exception):
    """The process has already loaded NVIDIA's libcuda, so Triton would never reach the stub."""


@cache
def libcuda() -> ctypes.CDLL:
    """Once it is loaded, its soname answers every request for libcuda, and hides any real GPU."""
    headers = Path(nvidia.__file__).with_name("include")
    stub = native.library("cuda.c", "libcuda.so.1", "-Wl,-soname,libcuda.so.1", f"-I{headers}")
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "emulator_connect"):
        raise RealDriver("put tests/emulator/site on PYTHONPATH, which loads the stub first")
    with warnings.catch_warnings(action="ignore"):  # torch asks once, and complains of the stub
        torch.cuda.is_available()
    (native.folder() / "libcuda.so").symlink_to("libcuda.so.1")
    return stub


@lru_cache(maxsize=256)
def _kernel(text: str) -> Kernel:
    return Kernel(text)


@dataclass
class Launched:
    name: str
    grid: tuple[int, ...]
    warps: int
    stream: int
    device: int
    #: Each as an unsigned integer.
    arguments: tuple[int, ...]
    #: The instructions that its longest wave took; 0 until it has run.
    steps: int = 0


class Gpu(nvidia.CudaDriver):
    """Triton's driver, with its questions to `torch.cuda` put to `cuda`."""

    def __init__(self, target: Target, devices: int, most_threads: int) -> None:
        self.target, self.cuda = target, Cuda(devices)
        self.launched: list[Launched] = []
        self.loaded: list[str] = []
        #: By a buffer's address, the bytes that kernels have loaded from it.
        self.read: Counter[int] = Counter()
        self.flushes = 0
        #: The seconds that a launch takes by the emulator's clock.
        self.script: Callable[[Launched], float] = self._seconds
        self._steps: dict[object, int] = {}
        self._lock = threading.RLock()
        self._error: BaseException | None = None
        self._buffers: Mapping[int, Buffer] = {}
        callbacks = _LOAD(self._guarded(self._load)), _LAUNCH(self._guarded(self._launch))
        self.connect = partial(libcuda().emulator_connect, *callbacks, target.shared_bytes, most_threads)
        self.connect()
        super().__init__()
        self.get_current_device, self.set_current_device = self.cuda.current_device, self.cuda.set_device
        self.get_current_stream = self.cuda.stream_handle
        self.get_device_capability = lambda device: divmod(int(target.name.removeprefix("cuda:")), 10)
        real_load, real_launcher = self.utils.load_binary, self.launcher_cls
        self.utils = SimpleNamespace(
            **{**vars(self.utils), "load_binary": partial(self._load_binary, real_load)}
        )
        self.launcher_cls = lambda *about: partial(self._through_launcher, real_launcher(*about))

    def get_device_interface(self) -> Cuda:
        return self.cuda

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: None) -> None:
        self.flushes += 1

    def _seconds(self, launched: Launched) -> float:
        rounds = math.prod(launched.grid) * launched.warps / (4 * self.target.units)
        return 2e-6 + 1e-9 * launched.steps * (1 + rounds)

    @contextmanager
    def given(self, buffers: list[Buffer]) -> Iterator[None]:
        """Tells the launches meanwhile what addresses cannot: the bounds of their buffers."""
        with self._lock:
            before = self._buffers
            ordered = sorted(buffers, key=lambda buffer: (buffer.size, buffer.any_may_win))
            self._buffers = {**before, **{buffer.address: buffer for buffer in ordered}}
            try:
                yield
            finally:
                self.read.update({buffer.address: buffer.read for buffer in ordered})
                self._buffers, error, self._error = before, self._error, None
                if error is not None:
                    raise error from None

    def _guarded(self, callback: Callable[..., int]) -> Callable[..., int]:
        """No exception can cross C, so `given` raises it afterwards."""

        def guarded(*arguments: Any) -> int:
            try:
                return callback(*arguments)
            except BaseException as error:
                self._error = error
                return 0

        return guarded

    def _load_binary(self, real: Callable[..., Any], name: str, code: bytes, *rest: Any) -> Any:
        with self.given([]):
            self._code = code
            return real(name, code, *rest)

    def _load(self, image: int, name: bytes) -> int:
        text = assembly[ctypes.string_at(image, len(self._code))]
        if _kernel(text).module.name != name.decode():
            raise Fault(f"the binary has no kernel {name.decode()}")
        self.loaded.append(name.decode())
        _loaded.append((text, self.cuda.current_device()))
        return len(_loaded)

    def _through_launcher(self, real: Callable[..., None], *arguments: Any) -> None:
        with self.given([Buffer(x.data_ptr(), x.nbytes) for x in arguments if isinstance(x, torch.Tensor)]):
            real(*arguments)

    def _launch(self, handle: int, shape: Any, stream: int, pointers: Any) -> int:
        (text, device), cuda, grid = _loaded[handle - 1], self.cuda, tuple(shape[:3])
        kernel = _kernel(text)
        module = kernel.module
        if shape[3:6] != [module.threads, 1, 1]:
            raise Fault(f"{module.name} needs {module.threads} threads, but is launched with {shape[3:6]}")
        if device != cuda.current_device():
            raise Fault(
                f"{module.name} was loaded on GPU {device}, but is launched on {cuda.current_device()}"
            )
        arguments = [ctypes.string_at(pointers[n], x.size) for n, x in enumerate(module.entry.parameters)]
        numbers = tuple(int.from_bytes(data, "little") for data in arguments)
        launched = Launched(module.name, grid, module.threads // 32, stream, device, numbers)
        self.launched.append(launched)
        run = partial(kernel.launch, grid, shape[6], arguments, self._buffers)
        if cuda.current.graph is not None:
            cuda.current.graph.launches.append(run)
            return 1
        key = handle, grid, numbers
        if not cuda.timing or key not in self._steps:  # what is only timed again need not run again
            self._steps[key] = run()
        launched.steps = self._steps[key]
        cuda.clock += self.script(launched)
        cuda.host_clock += 4e-6
        return 1
