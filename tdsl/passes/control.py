"""The mandatory passes that leave only primitives, `scan`, `pick` and `barrier` in a graph."""

from __future__ import annotations

from tdsl.ir.graph import Graph
from tdsl.passes.branches import flatten_conds
from tdsl.passes.gradients import expand_gradients
from tdsl.passes.runtime_sizes import pad_runtime_sizes


def lower_control(graph: Graph) -> Graph:
    # Padding comes after gradients, so that their reductions and contractions are masked too.
    return pad_runtime_sizes(flatten_conds(expand_gradients(graph)))
