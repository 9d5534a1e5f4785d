"""Schedules a bundle as jobs, and works out how each program finds its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tdsl.codegen.builder import NARROW
from tdsl.codegen.geometry import Geometry
from tdsl.codegen.lower import kernel_buffers
from tdsl.codegen.schedule import Bounds, Schedule, schedule
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import Config
from tdsl.ir import Node, Size, Sym, sizes
from tdsl.ir.kernel import Bundle, Fused, Member
from tdsl.ir.tile import Buffer, Job, Launch

_MOST_BUFFERS = 1020  # ctypes passes 1,024 arguments; CUDA takes 32 KiB of them since 12.1
_MOST_ON_AMD = 400  # which takes 4 KiB


def schedule_bundle(
    kernel: Bundle, forms: Mapping[Fused, Geometry], config: Config, target: Target, bounds: Bounds
) -> Schedule:
    """One body serves all the members of a form."""
    own, jobs = kernel_buffers(kernel), list[Job]()
    for form, geometry in forms.items():
        members = [member for member in kernel.members if member.form is form]
        spans = dict(bounds)
        for symbol in members[0].sizes:
            lows, highs = zip(*(sizes.interval(member.sizes[symbol], bounds) for member in members))
            spans[symbol] = min(lows), max(highs)
        made = schedule(geometry, config, target, spans, False)
        jobs += (_job(member, made, own) for member in members)
    buffers = tuple(own.values())
    shares = _shares(jobs, _MOST_ON_AMD if target.name.startswith("hip") else _MOST_BUFFERS)
    return Schedule(tuple(_launch(kernel, share, buffers, bounds) for share in shares), buffers)


def _job(member: Member, made: Schedule, own: Mapping[Node, Buffer]) -> Job:
    (body,) = made.launches
    given = dict(zip(made.buffers, (own[x] if isinstance(x, Node) else x for x in member.arguments)))
    values = {symbol: member.sizes[symbol] for symbol in body.symbols if symbol in member.sizes}
    return Job(body, values, {buffer: given[buffer] for buffer in body.buffers})


def _shares(jobs: Sequence[Job], most: int) -> list[list[Job]]:
    """The jobs of each launch, which has at most so many buffers."""
    shares: list[list[Job]] = [[]]
    taken: set[Buffer] = set()
    for job in jobs:
        if taken and len(taken) + len(job.arguments - taken) > most:
            shares.append([])
            taken = set()
        shares[-1].append(job)
        taken |= job.arguments
    return shares


def _launch(kernel: Bundle, jobs: Sequence[Job], buffers: Sequence[Buffer], bounds: Bounds) -> Launch:
    bodies = list(dict.fromkeys(job.body for job in jobs))
    used = set().union(*(job.arguments for job in jobs))
    spans = {*kernel.symbols, *(size for job in jobs for size in job.sizes.values())}
    parts = {part for span in spans for part in sizes.parts(span)}
    far = any(max(map(abs, sizes.interval(part, bounds))) >= NARROW for part in parts)
    return replace(
        bodies[0],
        name=kernel.name,
        grid=(),
        axes=tuple(axis for body in bodies for axis in body.axes),
        buffers=tuple(buffer for buffer in buffers if buffer in used),
        symbols=kernel.symbols,
        body=tuple(statement for body in bodies for statement in body.body),
        wide=far or any(body.wide for body in bodies),
        jobs=tuple(jobs),
    )


#: One of a body's symbols or buffers, "=" or "+=", and a size, an argument or a number.
Assignment = tuple[Sym | Buffer, str, Size | Buffer | float]


def _assignments(old: Job | None, new: Job) -> Iterator[Assignment]:
    for symbol, size in new.sizes.items():
        if old is None:
            yield symbol, "=", size
        elif (step := size - old.sizes[symbol]) != 0:
            # Sums of many symbols, as the starts of a concat's parts are, would make the code quadratic.
            yield (
                (symbol, "+=", step)
                if len(sizes.terms(step)) < len(sizes.terms(size))
                else (symbol, "=", size)
            )
    yield from ((b, "=", given) for b, given in new.buffers.items() if not old or old.buffers[b] != given)


def find_job(
    jobs: Sequence[Job],
    assign: Callable[[Assignment], str],
    branch: Callable[[Size, list[str], list[str]], list[str]],
) -> list[str]:
    """The lines of a binary search among jobs of one body, after which its names stand for a program's own.

    `branch` prints: if the program's number is at least a size, take that off and run the first lines,
    else the second.
    """

    def among(some: Sequence[Job]) -> list[str]:
        if not (half := len(some) // 2):
            return []
        later = [*map(assign, _assignments(some[0], some[half])), *among(some[half:])]
        return branch(sizes.total(job.programs for job in some[:half]), later, among(some[:half]))

    return [*map(assign, _assignments(None, jobs[0])), *among(jobs)]
