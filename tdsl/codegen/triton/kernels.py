"""Prints a launch as a Triton kernel, around its bodies, and kernels as a module."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from tdsl.codegen.bundles import Assignment, find_job
from tdsl.codegen.triton import expressions as ex
from tdsl.codegen.triton import helpers
from tdsl.codegen.triton.expressions import Expr
from tdsl.codegen.triton.names import identifier
from tdsl.codegen.triton.printer import BodyPrinter, KernelNames, indented
from tdsl.codegen.triton.scopes import Indexer, Scope
from tdsl.ir import Size, Sym, sizes
from tdsl.ir.tile import Buffer, Job, Launch


@dataclass(frozen=True)
class Source:
    """One `@triton.jit` function."""

    name: str
    parameters: tuple[str, ...]
    text: str


def kernel_source(launch: Launch, anonymous: bool = False, name: str | None = None) -> Source:
    name = name or ("kernel" if anonymous else identifier(launch.name).removesuffix("_kernel") + "_kernel")
    return _KernelPrinter(launch, anonymous, name).source()


def module_text(kernels: Sequence[Source], imports: Sequence[str] = ()) -> str:
    """The kernels after the imports and helpers that they need."""
    texts = [kernel.text for kernel in kernels]
    header = [*imports, "import triton", "import triton.language as tl"]
    if any(re.search(r"^[^#\n]*\blibdevice\.", text, re.MULTILINE) for text in texts):
        header.append("from triton.language.extra import libdevice")
    return "\n\n\n".join(["\n".join(header), *helpers.needed_by(texts), *texts]) + "\n"


def print_triton(launch: Launch, anonymous: bool = False) -> str:
    """A module whose last function is the kernel. `anonymous` leaves out users' names and lines."""
    return module_text([kernel_source(launch, anonymous)])


class _KernelPrinter(KernelNames):
    """Prints the parameters, and the way to each body."""

    def source(self) -> Source:
        if self.launch.jobs:
            body = self.jobs()
        else:
            body = [line for lines in BodyPrinter(self.launch, self).printed() for line in lines] or ["pass"]
        for guard in reversed(self.launch.guards):
            body = [f"if tl.load({self.buffers[guard]}) == 0:", "    return", *body]
        buffers = {buffer: self.buffers[buffer] for buffer in self.launch.buffers}
        symbols = [self.symbols[symbol] for symbol in self.launch.symbols]
        parameters = [f"{n}: {ex.type_name(b.dtype)}" if b.by_value else n for b, n in buffers.items()]
        parameters += (f"{name}: {self.size_type}" for name in symbols)
        listed = ", ".join(parameters)
        if len(self.name) + len(listed) > 100:
            lines = textwrap.wrap(listed.replace(": ", ":"), 96, break_long_words=False)
            listed = "\n" + "".join(f"    {line.replace(':', ': ')}\n" for line in lines)
        text = "\n".join(["@triton.jit", f"def {self.name}({listed}):", *indented(body)])
        return Source(self.name, (*buffers.values(), *symbols), text)

    def jobs(self) -> list[str]:
        """Each program runs one body, after pointing its names at its own job."""
        rest, bodies = self.names.fresh("program"), self.launch.bodies
        constants, lines = list[str](), [f"{rest} = tl.program_id(0).to({self.size_type})"]
        for body, jobs in bodies.items():
            program = self.names.fresh("program") if len(bodies) > 1 else rest
            blocks, work = BodyPrinter(body, self).printed(Expr(program))
            constants += blocks
            work = [*self.find(jobs, program), *work]
            if len(bodies) > 1:
                count = self.size(sizes.total(job.programs for job in jobs))
                inside = indented([f"{program} = {rest}", *work])
                work = ["", f"if ({rest} >= 0) & ({rest} < {count}):", *inside, f"{rest} -= {count}"]
            lines += work
        return [*constants, *(lines[:-1] if len(bodies) > 1 else lines)]

    @cached_property
    def indexer(self) -> Indexer:
        """For expressions over the parameters alone."""
        return Indexer(replace(self.launch, axes=(), body=()), self.names, self.symbols)

    def size(self, size: Size) -> str:
        return self.indexer.size(size, Scope()).text

    def find(self, jobs: Sequence[Job], program: str) -> list[str]:
        def assign(one: Assignment) -> str:
            name, operator, value = one
            if isinstance(name, Sym):
                size = self.size(cast(Size, value))
                return f"{self.symbols[name]} {operator} tl.full((), {size}, {self.size_type})"
            if isinstance(value, Buffer):
                return f"{self.buffers[name]} = {self.buffers[value]}"
            return f"{self.buffers[name]} = {ex.constant(cast(float, value), name.dtype)}"

        def branch(count: Size, later: list[str], earlier: list[str]) -> list[str]:
            text = self.size(count)
            lines = [f"if {program} >= {text}:", *indented([f"{program} -= {text}", *later])]
            return [*lines, "else:", *indented(earlier)] if earlier else lines

        return find_job(jobs, assign, branch)
