"""What every back end offers: a launch becomes source, source a binary, and a binary a callable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tdsl.codegen.target import Target
from tdsl.ir.tile import Launch


@dataclass(frozen=True)
class Resources:
    """What the compiler says that a kernel needs."""

    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    asm: str = ""


@dataclass(frozen=True)
class Variant:
    """A launch, with the positions of those of its symbols that are promised to be multiples of 16."""

    launch: Launch
    aligned: frozenset[int] = frozenset()


class Binary(Protocol):
    resources: Resources
    #: The private memory that each CPU thread needs; 0 on a GPU.
    scratch_bytes: int

    def bind(
        self, programs: int, sizes: Sequence[int], extents: Sequence[int], threads: int
    ) -> Callable[..., None]:
        """Fixes the grid, the symbols' values and each buffer's length in elements.

        The result takes a context (the stream on a GPU, the address of the scratch on a CPU), and
        then for each buffer its address, or its number if it goes by value. GPU addresses are
        multiples of 16. It never synchronises, and does nothing when there are no programs.
        """


class Backend(Protocol):
    name: str
    target: Target
    device: torch.device
    #: Whether binaries are real machine code: worth keeping on disk, and worth timing.
    native: bool

    def source(self, launch: Launch, anonymous: bool = False) -> str:
        """`anonymous` leaves out users' names and lines, so that equal kernels have equal text."""

    def fingerprint(self, variant: Variant) -> str:
        """All besides the source that decides the binary. Finding it needs no compiler."""

    def compile(self, variant: Variant) -> dict[str, bytes]:
        """Runs the compiler, from any thread, and gives the files to keep; else raises CompileError."""

    def load(self, variant: Variant, files: dict[str, bytes]) -> Binary:
        """Needs no compiler, and no device until the binary is bound."""

    def stream(self) -> Any:
        """The current stream's handle on a GPU, else None."""
        return None

    def capturing(self) -> bool:
        """Whether that stream is recording a CUDA graph, so that nothing may wait for it."""
        return False
