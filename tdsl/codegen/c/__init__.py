"""Prints a launch as C with explicit vectors.

The file's entry point is `tdsl_run(call, scratch, buffers…)`; tiles.h describes `call`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tdsl.codegen.c import syntax
from tdsl.codegen.c.nest import Context
from tdsl.codegen.c.printer import CPrinter
from tdsl.ir import Sym, sizes, tile
from tdsl.ir.tile import Axis, Buffer, Launch, Loop

HEADERS = Path(__file__).parent


@dataclass(frozen=True)
class InstructionSet:
    name: str
    width: int  # float32 lanes in a register
    registers: int
    flags: tuple[str, ...]


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
AVX512 = InstructionSet("avx512", 16, 32, (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"))
AVX2 = InstructionSet("avx2", 8, 16, _AVX2)
PORTABLE = InstructionSet("portable", 4, 16, ())


def print_c(launch: Launch, instructions: InstructionSet, anonymous: bool = False) -> str:
    body, taken = launch.one_job, set[str]()
    names: dict[Buffer | Sym, str] = {}
    for buffer in dict.fromkeys((*body.buffers, *launch.buffers)):
        ending = "arg" if buffer.by_value else "ptr"
        names[buffer] = syntax.identifier("x" if anonymous else buffer.name, ending, taken)
    for symbol in body.symbols:
        names[symbol] = syntax.identifier("n" if anonymous else symbol.name, "size", taken)
    name = syntax.identifier("unnamed" if anonymous else launch.name.removesuffix("_kernel"), "kernel", taken)
    printer = CPrinter(body, Context(instructions.width, names, anonymous), instructions.registers)
    _locate_tiles(body, printer)
    printer.statements(body.body)

    def declared(one: Launch) -> list[str]:
        return [
            f"{b.dtype}_t {names[b]}"
            if b.by_value
            else f"{'' if b in one.written else 'const '}{b.dtype}_t *{names[b]}"
            for b in one.buffers
        ]

    parameters = ["i64 program", "char *scratch", *declared(body), *(f"i64 {names[s]}" for s in body.symbols)]
    # Sums into shared places are made by one thread: that is quicker than atomics, and repeatable.
    serial = any(store.mode == "add" for store in launch.stores)
    lines = [
        *(["#define WIDE"] if launch.wide else []),
        '#include "tdsl.h"',
        *printer.micro_kernels.values(),
        "",
        *syntax.braced(f"INLINE void {name}({', '.join(parameters)})", printer.declarations + printer.lines),
        "",
        f"const i64 tdsl_scratch_bytes = {printer.scratch_bytes};",
        f"struct arguments {{ struct job job; {' '.join(f'{text};' for text in declared(launch))} }};",
        "",
        "static void worker(void *arguments) {",
        "  struct arguments *a = arguments;",
        "  char *scratch = claim_scratch(&a->job, tdsl_scratch_bytes);",
        *(f"  {line}" for line in _run_programs(launch, name, names, declared(body))),
        "}",
        "",
        f"void tdsl_run({', '.join(['const struct call *call', 'char *scratch', *declared(launch)])}) {{",
        f"  struct arguments a = {{{', '.join(['{call, scratch}', *(names[b] for b in launch.buffers)])}}};",
        "  worker(&a);" if serial else "  run_job(worker, &a.job);",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _run_programs(
    launch: Launch, name: str, names: Mapping[Buffer | Sym, str], fields: list[str]
) -> list[str]:
    """The worker's loop. With several jobs, each program finds its own in a table."""
    loop = "for (i64 program, end; claim_programs(&a->job, &program, &end);) for (; program < end; program++)"
    given = {symbol: f"a->job.call->sizes[{position}]" for position, symbol in enumerate(launch.symbols)}
    if not launch.jobs:
        passed = [f"a->{names[b]}" for b in launch.buffers]
        return [loop, f"  {name}({', '.join(['program', 'scratch', *passed, *given.values()])});"]
    rows = (
        [syntax.index(job.length, given.__getitem__), *(f"a->{names[b]}" for b in job.buffers.values())]
        for job in launch.jobs
    )
    passed, step = [f"now->{names[b]}" for b in launch.one_job.buffers], launch.grid[0].tile
    return [
        f"const struct {{ i64 length; {'; '.join(fields)}; }} jobs[] = {{",
        *(f"  {{{', '.join(row)}}}," for row in rows),
        "}, *now = jobs;",
        "i64 first = 0;",
        f"{loop} {{",
        f"  while ((program - first) * {step} >= now->length)",
        f"    first += (now++->length + {step - 1}) / {step};",
        f"  {name}({', '.join(['program - first', 'scratch', *passed, 'now->length'])});",
        "}",
    ]


def _locate_tiles(launch: Launch, printer: CPrinter) -> None:
    """Declares where the tiles of the grid's axes, and of the whole ones, begin."""
    looped = {item.axis for item in tile.walk(launch.body) if isinstance(item, Loop)}
    used: set[Axis] = {axis for value in launch.values for axis in value.scope}
    used |= {axis for store in launch.stores for axis in store.axes}
    program = sizes.symbol("program", 0, launch.programs - 1, "index")
    numbers = dict(zip(launch.grid, sizes.unflatten(program, tuple(axis.tiles for axis in launch.grid))))
    for axis in launch.axes:
        if axis in numbers or (axis in used and axis not in looped):
            start = printer.context.scalar(numbers.get(axis, 0) * axis.tile)
            printer.lines.append(f"const i64 {axis.start.name} = {start};")
            printer.enter_tile(axis)
