"""`tdsl explain` and `tdsl export`: looking at a function's plan, with no need for its device."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tdsl.cli import output
from tdsl.cli.output import Result, TargetOption
from tdsl.cli.subject import Subject
from tdsl.passes import pipeline
from tdsl.plan import Plan
from tdsl.runtime import choose
from tdsl.runtime.triton import triton_version


def _plan(subject: Subject, target: str | None) -> Plan:
    bound = subject.arguments(subject.only(), symbolic=True)
    if target is None and subject.function.settings.backend == "auto":
        target = choose.backend_for_device("auto", subject.device).target.name
    return subject.function.lower(*bound.args, target=target, **bound.kwargs)


def _graphviz(plan: Plan) -> Iterator[str]:
    """A box for each kernel around its operations. One that several kernels compute appears in each."""

    def label(*lines: object) -> str:
        return "label=" + json.dumps("\n".join(map(str, lines)), ensure_ascii=False)

    flow = plan.storage.flow
    makers = {node: f"input{number}" for number, node in enumerate(flow.inputs)}
    yield "digraph {\n  node [shape=box]"
    yield from (f"  {name} [shape=ellipse {label(node['name'], node.type)}]" for node, name in makers.items())
    for number, kernel in enumerate(plan.storage.kernels):
        names = {node: f"kernel{number}_{position}" for position, node in enumerate(kernel.nodes)}
        yield f"  subgraph cluster{number} {{\n    {label(kernel.name)}"
        yield from (
            f"    {name} [{label(node.op, node.type, node.location)}]" for node, name in names.items()
        )
        yield "  }"
        for node, name in names.items():
            sources = (names.get(arg) or makers.get(arg) for arg in dict.fromkeys(node.args))
            yield from (f"  {source} -> {name}" for source in sources if source)
        makers |= {node: names[node] for node in kernel.outputs}
    yield "}"


def explain(
    subject: Subject,
    target: TargetOption = None,
    source: Annotated[bool, typer.Option("--source", help="Also print the kernels' source.")] = False,
    dot: Annotated[Path | None, typer.Option(help="Write the graph here, for Graphviz.")] = None,
) -> Result:
    """Show which lines became which kernel, why each fusion stopped, and what the kernels need."""
    plan = _plan(subject, target)
    kernels: list[dict[str, Any]] = [
        {
            "name": kernel.name,
            "config": dict(kernel.config),
            "bytes_moved": kernel.bytes_moved,
            "locations": [str(place) for place in kernel.locations],
            "not_fused": [
                f"{place}: {why}" for place, why in dict.fromkeys(kernel.step.space.kernel.refusals)
            ],
            **({"source": kernel.source} if source else {}),
        }
        for kernel in plan.kernels
    ]
    shown: list[Any] = [*plan.summary(), ""]
    if plan.backend.target.is_gpu and triton_version():
        needs = ("registers", "spill_bytes", "shared_bytes")
        for kernel, resources in zip(kernels, plan.compile()):
            kernel |= {name: getattr(resources, name) for name in needs}
        rows = (
            [f"[{n}] {kernel['name']}", *(kernel[name] for name in needs)] for n, kernel in enumerate(kernels)
        )
        shown.append(output.table(["kernel", "registers ", "spilled bytes ", "shared bytes "], rows))
    shown += (f"\n{text}" for text in dict.fromkeys(kernel.source for kernel in plan.kernels) if source)
    if dot:
        dot.write_text("\n".join(_graphviz(plan)) + "\n", encoding="utf-8")
    data = {
        "function": plan.name,
        "target": plan.backend.target.name,
        "sizes": {str(symbol): size for symbol, size in plan.sizes.items()},
        "bytes_moved": plan.bytes_moved,
        "peak_bytes": plan.peak_bytes,
        "kept_bytes": plan.kept_bytes,
        "optional_passes": list(pipeline.optional_names()),
        "kernels": kernels,
    }
    return Result(data, shown)


def export(
    subject: Subject,
    out: Annotated[Path, typer.Option("--output", "-o", help="The module to write.")],
    target: TargetOption = None,
) -> Result:
    """Write a module that needs only torch and triton. Its configs suit these sizes, and it takes any."""
    plan = _plan(subject, target or (None if subject.device.type == "cuda" else "cuda:90"))
    plan.export(out)
    name, count = plan.backend.target.name, len(plan.kernels)
    data = {"function": plan.name, "target": name, "path": out, "kernels": count}
    return Result(data, [f"wrote {plan.name} for {name} to {out}"])
