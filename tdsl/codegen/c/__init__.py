"""Prints a launch as C with explicit vectors.

The file's entry point is `tdsl_run(call, scratch, buffers…)`. threads.h describes `call`, which names the
file's `tdsl_programs`, and how several launches run in one go.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tdsl.codegen.bundles import Assignment, find_job
from tdsl.codegen.c import syntax
from tdsl.codegen.c.context import Context
from tdsl.codegen.c.printer import CPrinter
from tdsl.ir import Size, Sym, shaping, sizes, tile
from tdsl.ir.tile import Axis, Buffer, Launch, Loop

HEADERS = Path(__file__).parent


@dataclass(frozen=True)
class InstructionSet:
    name: str
    width: int  # float32 lanes in a register
    registers: int
    flags: tuple[str, ...]
    #: Flags that only make the code faster, and that not every compiler knows.
    hints: tuple[str, ...] = ()


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
AVX512 = InstructionSet("avx512", 16, 32, (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"))
# gcc would copy a vector of 64-bit lanes 16 bytes at a time, after which a wider load stalls.
AVX2 = InstructionSet("avx2", 8, 16, _AVX2, ("-mmove-max=256", "-mstore-max=256"))
PORTABLE = InstructionSet("portable", 4, 16, ())


def print_c(launch: Launch, instructions: InstructionSet, anonymous: bool = False) -> str:
    taken: set[str] = set()
    names: dict[Buffer | Sym, str] = {}
    for buffer in dict.fromkeys(buffer for one in (*launch.bodies, launch) for buffer in one.buffers):
        ending = "arg" if buffer.by_value else "ptr"
        names[buffer] = syntax.identifier("x" if anonymous else buffer.name, ending, taken)
    for symbol in dict.fromkeys(symbol for body in launch.bodies for symbol in body.symbols):
        names[symbol] = syntax.identifier("n" if anonymous else symbol.name, "size", taken)

    def declared(one: Launch) -> list[str]:
        return [_declared(buffer, one, names) for buffer in one.buffers]

    functions: dict[Launch, str] = {}
    definitions, scratch_bytes = [], 0
    for body in launch.bodies:
        stem = "unnamed" if anonymous else launch.name.removesuffix("_kernel")
        name = functions[body] = syntax.identifier(stem, "kernel", taken)
        printer = CPrinter(body, Context(instructions.width, names, anonymous), instructions.registers)
        _locate_tiles(body, printer)
        printer.statements(body.body)
        parameters = [
            "i64 program",
            "char *scratch",
            *declared(body),
            *(f"i64 {names[s]}" for s in body.symbols),
        ]
        header = f"INLINE void {name}({', '.join(parameters)})"
        definitions += [
            *printer.micro_kernels.values(),
            "",
            *syntax.braced(header, printer.declarations + printer.lines),
        ]
        scratch_bytes = max(scratch_bytes, printer.scratch_bytes)
    fields = {buffer: buffer.dtype.name if buffer.by_value else "address" for buffer in launch.buffers}
    given = {buffer: f"given[{n}].{field}" for n, (buffer, field) in enumerate(fields.items())}
    packed = (f"{{.{field} = {'' if b.by_value else '(void *)'}{names[b]}}}" for b, field in fields.items())
    lines = [
        *(["#define WIDE"] if launch.wide else []),
        '#include "tdsl.h"',
        *definitions,
        "",
        f"const i64 tdsl_scratch_bytes = {scratch_bytes};",
        "",
        "void tdsl_programs(const i64 *sizes, char *scratch, const argument *given, i64 first, i64 end) {",
        *(f"  {line}" for line in _run_programs(launch, functions, names, given)),
        "}",
        "",
        f"void tdsl_run({', '.join(['const struct call *call', 'char *scratch', *declared(launch)])}) {{",
        f"  run_call(call, scratch, (argument[]){{{', '.join(packed) or '{0}'}}});",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _declared(buffer: Buffer, launch: Launch, names: Mapping[Buffer | Sym, str]) -> str:
    if buffer.by_value:
        return f"{buffer.dtype}_t {names[buffer]}"
    return f"{'' if buffer in launch.written else 'const '}{buffer.dtype}_t *{names[buffer]}"


def _run_programs(
    launch: Launch,
    functions: Mapping[Launch, str],
    names: Mapping[Buffer | Sym, str],
    arguments: Mapping[Buffer, str],
) -> list[str]:
    """The loop over them. With jobs, each program first finds its own."""
    loop = "for (i64 program = first; program < end; program++)"
    given = {symbol: f"sizes[{position}]" for position, symbol in enumerate(launch.symbols)}
    if not launch.jobs:
        passed = ["program", "scratch", *arguments.values(), *given.values()]
        return [loop, f"  {functions[launch]}({', '.join(passed)});"]

    def spelled(value: Size | Buffer | float) -> str:
        if isinstance(value, Buffer):
            return arguments[value]
        return syntax.index(value, given.__getitem__) if isinstance(value, Sym) else repr(value)

    def assign(one: Assignment) -> str:
        return f"{names[one[0]]} {one[1]} {spelled(one[2])};"

    def branch(count: Size, later: list[str], earlier: list[str]) -> list[str]:
        lines = syntax.braced(f"if (rest >= {spelled(count)})", [f"rest -= {spelled(count)};", *later])
        return [*lines[:-1], *syntax.braced("} else", earlier)] if earlier else lines

    lines: list[str] = []
    for body, jobs in reversed([*launch.bodies.items()]):
        own = jobs[0].sizes
        passed = [
            *(names[b] for b in body.buffers),
            *(names[s] if s in own else given[s] for s in body.symbols),
        ]
        run = [
            *(f"{_declared(buffer, body, names)};" for buffer in body.buffers),
            *(f"i64 {names[symbol]};" for symbol in own),
            *find_job(jobs, assign, branch),
            f"{functions[body]}({', '.join(['rest', 'scratch', *passed])});",
        ]
        count = spelled(sizes.total(job.programs for job in jobs))
        first = [*syntax.braced(f"if (rest < {count})", [*run, "continue;"]), f"rest -= {count};"]
        lines = [*first, *lines] if lines else run
    return syntax.braced(loop, ["i64 rest = program;", *lines])


def _locate_tiles(launch: Launch, printer: CPrinter) -> None:
    """Declares where the tiles of the grid's axes, and of the whole ones, begin."""
    looped = {item.axis for item in tile.walk(launch.body) if isinstance(item, Loop)}
    used: set[Axis] = {axis for value in launch.values for axis in value.scope}
    used |= {axis for store in launch.stores for axis in store.axes}
    program = sizes.symbol("program", 0, launch.programs - 1, "index")
    numbers = dict(zip(launch.grid, shaping.unflatten(program, tuple(axis.tiles for axis in launch.grid))))
    for axis in launch.axes:
        if axis in numbers or (axis in used and axis not in looped):
            start = printer.context.scalar(numbers.get(axis, 0) * axis.tile)
            printer.lines.append(f"const i64 {axis.start.name} = {start};")
            printer.enter_tile(axis)
