"""A stand-in for the GPU driver: real compiled kernels go down the real launch path as far as the
driver's launcher, which records them. Then the interpreter runs each on what the launcher was given."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from tdsl.ir.tile import Launch
from tdsl.runtime.backend import Variant
from tdsl.runtime.interpreter import InterpretBackend
from tdsl.runtime.triton import TritonBinary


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
        self.execute = True
        self.utils = SimpleNamespace(load_binary=self._load_binary)

    def get_current_device(self):
        return self.device

    def set_current_device(self, device):
        self.device = device

    def get_current_stream(self, device):
        return self.stream + device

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
                assert kind[0] != "*" or argument % 16 == 0
                assert kind != "i32" or abs(argument) < 2**31
            self.launched.append(
                Launched((x, y, z), stream, self.device, function, packed[0], types, arguments)
            )

        return launch


@contextmanager
def stand_in():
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
                if driver.execute:
                    kernel = interpreter.load(variant, interpreter.compile(variant))
                    kernel.bind(seen.grid[0], seen.arguments[count:], extents, 1)(
                        None, *seen.arguments[:count]
                    )

        return run

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(TritonBinary, "bind", bind))
        yield driver
