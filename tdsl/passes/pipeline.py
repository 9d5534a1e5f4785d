"""The passes, in the order in which they run."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from tdsl.fp16.widen import widen
from tdsl.ir import control
from tdsl.ir.errors import ConfigError
from tdsl.ir.graph import Graph
from tdsl.passes import simplify
from tdsl.passes.attention import recognise_attention
from tdsl.passes.control import lower_control
from tdsl.passes.hoist import hoist_loops
from tdsl.passes.loops import prune_loops


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph], Graph]
    optional: bool = True


def _everywhere(run: Callable[[Graph], Graph]) -> Callable[[Graph], Graph]:
    """`run`, on the bodies of loops too."""

    def nested(graph: Graph) -> Graph:
        if control.contains(graph, "scan"):
            graph = graph.rewrite(lambda old, node: control.map_subgraphs(node, nested))
        return run(graph)

    return nested


PASSES = [
    Pass("recognise_attention", recognise_attention),
    Pass("lower_control", lower_control, optional=False),
    Pass("apply_equalities", simplify.apply_equalities),
    Pass("select_rows", _everywhere(simplify.select_rows)),
    Pass("hoist_loops", hoist_loops),
    Pass("widen", widen, optional=False),
    Pass("prune_loops", prune_loops),
    Pass("simplify", _everywhere(simplify.simplify)),
    Pass("form_fma", _everywhere(simplify.form_fma)),
]


def optional_names() -> list[str]:
    """What `disable` takes. Fusion is not a function from graph to graph, but can be skipped too."""
    return [*(step.name for step in PASSES if step.optional), "fuse"]


def check_names(disable: Collection[str]) -> None:
    for name in sorted(set(disable) - set(optional_names())):
        close = difflib.get_close_matches(name, optional_names(), n=1)
        raise ConfigError(
            f"disable names {name!r}, which is not an optional pass",
            *(f"did you mean {match!r}?" for match in close),
            f"the optional passes are {', '.join(optional_names())}",
        )


def warn_skipped(name: str, error: Exception) -> None:
    warnings.warn(
        f"tdsl: the pass {name!r} failed and was skipped, which only costs speed "
        f"({type(error).__name__}: {error}). disable=[{name!r}] silences this.",
        stacklevel=2,
    )


def stages(graph: Graph, disable: Collection[str] = ()) -> Iterator[tuple[str, Graph]]:
    """The name of each pass that ran, with the graph after it."""
    check_names(disable)
    for step in PASSES:
        if step.name in disable:
            continue
        try:
            graph = step.run(graph)
        except Exception as error:
            if not step.optional:
                raise
            warn_skipped(step.name, error)
        else:
            yield step.name, graph


def optimise(graph: Graph, disable: Collection[str] = ()) -> Graph:
    *_, (_, graph) = stages(graph, disable)
    return graph
