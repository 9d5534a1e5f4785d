"""Compiles all of a program's C kernels in one run of the compiler, which halves the fuzzer's cost."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tdsl.ir.errors import CacheMiss, CompileError
from tdsl.ir.tile import Launch
from tdsl.runtime import cpu
from tdsl.runtime.backend import Binary, Variant
from tdsl.runtime.binaries import Binaries

_FILE_SCOPE = re.compile(r"\b(unnamed_kernel|arguments|worker|tdsl_\w+|dot_\w+)\b")


#: By the compiler's flags and the source.
_known: dict[tuple[tuple[str, ...], str], Binary] = {}


class Together(Binaries):
    """Keeps nothing on disk."""

    backend: cpu.CpuBackend

    def get(self, variants: Sequence[Variant], save: bool = True) -> list[Binary | CompileError | CacheMiss]:
        flags = self.backend.instructions.flags
        sources = [self.backend.source(variant.launch, anonymous=True) for variant in variants]
        missing = {text: x.launch for text, x in zip(sources, variants) if (flags, text) not in _known}
        for wide in {launch.wide for launch in missing.values()}:  # which is a setting of the header
            self._compile_all({text: launch for text, launch in missing.items() if launch.wide == wide})
        return [_known[flags, text] for text in sources]

    def _compile_all(self, launches: dict[str, Launch]) -> None:
        first, *rest = (_FILE_SCOPE.sub(rf"\1_{n}", text) for n, text in enumerate(launches))
        source = "".join([first, *(text.partition('#include "tdsl.h"')[2] for text in rest)])
        code = self.backend.run_compiler(source, "of a random program")
        for n, (text, launch) in enumerate(launches.items()):
            _known[self.backend.instructions.flags, text] = cpu.CpuBinary(launch, code, f"_{n}")
