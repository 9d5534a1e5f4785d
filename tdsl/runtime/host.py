"""What the host does in one call. The launcher prints it over addresses, and `export` over tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from tdsl.codegen.schedule import Schedule
from tdsl.ir import Node
from tdsl.ir.kernel import Kernel, LibraryCall, Repeat, Step
from tdsl.ir.tile import Buffer
from tdsl.runtime.storage import Storage

#: The owner of some memory, a kernel's scratch, or a loop's counter.
Owner = Node | Buffer
_FEW_ARGUMENTS = 16  # ctypes takes far longer to convert each than a chain does to pack it


class Instruction(NamedTuple):
    """
    kind      subject          places                  body
    clear                      the checks' flags
    allocate                   one, at its first use
    launch    (kernel, launch) its arguments
    chain     some launches
    call      a LibraryCall    one for each view       what to do if it declines
    repeat    a Repeat         its counter             one step
    stop      a Repeat         its first carry
    free                       those no longer needed
    check                      the flags

    "stop" leaves the repeat around it if that carry is false, and one with no length if a check has failed.
    """

    kind: Literal["clear", "allocate", "launch", "chain", "call", "repeat", "stop", "free", "check"]
    subject: Any
    places: Sequence[Owner]
    body: Sequence[Instruction] = ()


def host_program(storage: Storage, schedules: Mapping[Kernel, Schedule], for_gpu: bool) -> list[Instruction]:
    def owners(nodes: Iterable[Node]) -> list[Node]:
        return [storage.owners[node] for node in nodes]

    def run(step: Step) -> Iterator[Instruction]:
        if isinstance(step, Repeat):
            yield from (one for start in step.starts for one in run(start))
            body = [one for inner in step.body.steps for one in run(inner)]
            if step.waits if for_gpu else step.conditional:
                body.insert(0, Instruction("stop", step, owners(step.outputs[:1])))
            yield Instruction("repeat", step, step.body.inputs[:1], body)
        elif isinstance(step, LibraryCall):
            yield Instruction("call", step, owners((*step.inputs, *step.outputs)))
        else:
            made = schedules[step]
            places: dict[Owner, Owner] = dict(zip(made.buffers, owners((*step.inputs, *step.outputs))))
            places.update(zip(made.guards, owners(storage.guards[step])))
            for launch in made.launches:
                work = Instruction("launch", (step, launch), [places.get(b, b) for b in launch.buffers])
                if call := made.calls.get(launch):
                    work = Instruction(
                        "call", call, [places.get(x.memory, x.memory) for x in call.views], [work]
                    )
                yield work

    def used(instructions: Iterable[Instruction]) -> list[Owner]:
        return [x for one in instructions for x in (*one.places, *used(one.body))]

    results, own = set(storage.results), {*storage.results, *storage.intermediates, *storage.flow.kept}
    steps = [(step, list(run(step))) for step in storage.flow.steps]
    needs = [dict.fromkeys([*owners(step.outputs), *used(work)]) for step, work in steps]
    first = {place: n for n in reversed(range(len(steps))) for place in needs[n]}
    last = {place: n for n in range(len(steps)) for place in needs[n] if place not in results}
    program = [Instruction("clear", None, storage.flags)] if storage.flags else []
    for n, (_, work) in enumerate(steps):
        held = [place for place in needs[n] if place in own or isinstance(place, Buffer)]
        program += [*(Instruction("allocate", None, [place]) for place in held if first[place] == n), *work]
        if dead := [place for place in held if last.get(place) == n]:
            program.append(Instruction("free", None, dead))
    return [*program, Instruction("check", None, storage.flags)] if storage.flags else program


def prepares(one: Instruction, storage: Storage) -> bool:
    """Whether it is part of making what is kept."""
    launch = one.body[0] if one.kind == "call" and one.body else one
    return launch.kind == "launch" and launch.subject[0] in storage.preparing


def in_chains(program: Sequence[Instruction]) -> list[Instruction]:
    """With each run of several launches as one instruction. So is a launch that has many arguments."""
    found: list[Instruction] = []
    for launches, run in groupby(program, lambda one: one.kind == "launch"):
        each = [one._replace(body=in_chains(one.body)) for one in run]
        chained = launches and (each[1:] or len(each[0].places) > _FEW_ARGUMENTS)
        found += [Instruction("chain", each, ())] if chained else each
    return found


def printed(program: Sequence[Instruction], spell: Callable[[Instruction], Iterable[str]]) -> Iterator[str]:
    """The lines that `spell` gives for each instruction, with its body under them."""
    for one in program:
        yield from spell(one)
        if one.body or one.kind == "repeat":
            yield from (f"    {line}".rstrip() for line in [*printed(one.body, spell)] or ["pass"])
