"""Compiles all of a program's C kernels in one run of the compiler, which halves the fuzzer's cost."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

from tdsl.ir.errors import CacheMiss, CompileError
from tdsl.runtime import cpu
from tdsl.runtime.backend import Binary, Variant
from tdsl.runtime.binaries import Binaries

_FILE_SCOPE = re.compile(r"\b(unnamed_kernel|arguments|worker|tdsl_\w+|dot_\w+)\b")


class Together(Binaries):
    """Keeps nothing, so that a change to a printer or a header is always seen."""

    backend: cpu.CpuBackend

    def get(self, variants: Sequence[Variant], save: bool = True) -> list[Binary | CompileError | CacheMiss]:
        found: dict[int, Binary] = {}
        numbered = sorted(enumerate(variant.launch for variant in variants), key=lambda pair: pair[1].wide)
        for _, run in groupby(numbered, key=lambda pair: pair[1].wide):  # that is a setting of the header
            launches = dict(run)
            texts = [_FILE_SCOPE.sub(rf"\1_{n}", self.backend.source(x, True)) for n, x in launches.items()]
            text = "".join([texts[0], *(text.partition('#include "tdsl.h"')[2] for text in texts[1:])])
            library = cpu.load_library(self.backend.run_compiler(text, "of a random program"))
            found |= {n: cpu.CpuBinary(launch, library, f"_{n}") for n, launch in launches.items()}
        return [found[n] for n in range(len(variants))]
