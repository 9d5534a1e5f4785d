"""A stand-in for the GPU driver: real compiled kernels go down the real launch path as far as the
driver's launcher, which records them. Then the interpreter runs each on what the launcher was given."""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch

from tdsl.codegen.target import gpu_target
from tdsl.ir.tile import Launch
from tdsl.runtime.backend import Variant
from tdsl.runtime.interpreter import InterpretBackend
from tdsl.runtime.triton import TritonBackend, TritonBinary


@dataclass
class Launched:
    grid: tuple
    stream: int
    device: int
    name: str
    warps: int
    types: list
    arguments: tuple
    launch: Launch = None


class Driver:
    def __init__(self):
        self.launched, self.loaded = [], []
        self.stream, self.device, self.most_threads = 7000, 0, 1024
        #: The seconds that a launch takes. Launches between two events are only timed, not run.
        self.script = lambda launched: 1e-5
        self.clock, self.timing, self.flushes = 0.0, False, 0
        self.utils = SimpleNamespace(load_binary=self._load_binary)

    def get_current_device(self):
        return self.device

    def set_current_device(self, device):
        self.device = device

    def get_current_stream(self, device):
        return self.stream + device

    def get_empty_cache_for_benchmark(self):
        return None

    def clear_cache(self, cache):
        self.flushes += 1

    def get_device_interface(self):
        driver = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                self.time, driver.timing = driver.clock, not driver.timing

            def synchronize(self):
                driver.synchronised = self.time

            def elapsed_time(self, end):
                assert end.time <= driver.synchronised
                return 1e3 * (end.time - self.time)

        return SimpleNamespace(Event=Event, device=nullcontext)

    def _load_binary(self, name, code, shared, device):
        assert code.startswith(b"\x7fELF") and name.encode() in code and device == self.device
        self.loaded.append(name)
        return object(), name, 0, 0, self.most_threads

    def launcher_cls(self, source, metadata):
        assert metadata.profile_scratch_size == 0 and not getattr(metadata, "global_scratch_size", 0)
        types = list(source.signature.values())

        def launch(x, y, z, stream, function, packed, about, on_enter, on_exit, *arguments):
            assert len(arguments) == len(types)
            for kind, argument in zip(types, arguments):
                assert type(argument) is (float if kind == "fp64" else int), (kind, argument)
                assert kind != "i32" or abs(argument) < 2**31
            self.launched.append(
                Launched((x, y, z), stream, self.device, function, packed[0], types, arguments)
            )

        return launch


@contextmanager
def stand_in(target="cuda:90"):
    """Meanwhile, jitted functions take CPU tensors for those of a GPU called "stand-in"."""
    import triton

    driver, real_bind, interpreter = Driver(), TritonBinary.bind, InterpretBackend()

    def bind(binary, programs, sizes, extents, threads):
        real, variant = real_bind(binary, programs, sizes, extents, threads), Variant(binary.launch)
        count = len(binary.launch.buffers)

        def run(stream, *buffers):
            before = len(driver.launched)
            real(stream, *buffers)
            for seen in driver.launched[before:]:
                seen.launch = binary.launch
                assert all(
                    b.size == 1 or at % 16 == 0 for b, at in zip(binary.launch.buffers, seen.arguments)
                )
                driver.clock += driver.script(seen)
                if not driver.timing:
                    kernel = interpreter.load(variant, interpreter.compile(variant))
                    kernel.bind(seen.grid[0], seen.arguments[count:], extents, 1)(
                        None, *seen.arguments[:count]
                    )

        return run

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(TritonBinary, "bind", bind))
        backend = TritonBackend(gpu_target(target), torch.device("cpu"))
        stack.enter_context(mock.patch("tdsl.runtime.choose.backend_for_device", lambda *_: backend))
        stack.enter_context(mock.patch("tdsl.autotune.results.gpu_name", lambda _: "stand-in"))
        yield driver
