"""What tdsl uses of `torch.cuda`: devices, streams, events and graphs. Work runs as soon as it is given."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from emulator.errors import Fault

_handles = itertools.count(7000)


class _Current(threading.local):
    device = 0
    stream: Stream | None = None
    graph: Graph | None = None


class Stream:
    def __init__(self) -> None:
        self.cuda_stream = next(_handles)


class Graph:
    def __init__(self) -> None:
        self.launches: list[Callable[[], object]] = []
        self.memory: list[torch.Tensor] = []

    def replay(self) -> None:
        for launch in self.launches:
            launch()


class Event:
    def __init__(self, cuda: Cuda) -> None:
        self.cuda = cuda

    def record(self) -> None:
        self.time, self.cuda.timing = self.cuda.clock, not self.cuda.timing

    def synchronize(self) -> None:
        self.cuda.synchronize()

    def elapsed_time(self, end: Event) -> float:
        if end.time > self.cuda.synchronised:
            raise Fault("an event is read before anything has waited for it")
        return 1e3 * (end.time - self.time)


class Cuda:
    """Its clocks move only as the tests' scripts say, and tell nothing of a real GPU's speed."""

    Stream, CUDAGraph = Stream, Graph

    def __init__(self, devices: int) -> None:
        self.devices, self.current = devices, _Current()
        #: The devices on which torch would have made a context.
        self.contexts: set[int] = set()
        self.clock = self.host_clock = self.synchronised = 0.0
        #: Whether the first of a pair of events has been recorded.
        self.timing = False
        #: What the vendor's GEMM takes of the GPU's time, and of the host's.
        self.library_seconds, self.library_host_seconds = 1.0, 0.0

    def device_count(self) -> int:
        return self.devices

    def current_device(self) -> int:
        return self.current.device

    def set_device(self, index: int) -> None:
        self.current.device = index
        self.contexts.add(index)

    @contextmanager
    def _with(self, name: str, value: Any) -> Iterator[None]:
        before = getattr(self.current, name)
        setattr(self.current, name, value)
        try:
            yield
        finally:
            setattr(self.current, name, before)

    def device(self, device: int | torch.device) -> Any:
        self.contexts.add(index := device if isinstance(device, int) else device.index or 0)
        return self._with("device", index)

    def stream(self, stream: Stream) -> Any:
        return self._with("stream", stream)

    def stream_handle(self, device: int) -> int:
        """That of a device's default stream is the device's number."""
        return device if self.current.stream is None else self.current.stream.cuda_stream

    def graph(self, graph: Graph) -> Any:
        return self._with("graph", graph)

    def is_current_stream_capturing(self) -> bool:
        return self.current.graph is not None

    def Event(self, enable_timing: bool) -> Event:
        return Event(self)

    def synchronize(self) -> None:
        if self.is_current_stream_capturing():
            raise Fault("the host waits for a stream that is being captured")
        self.synchronised = self.clock
