"""Stores a contraction's weights in the panels that a CPU's micro-kernel reads, where that repays the copy.

Otherwise each program packs the tile that it needs.
"""

from __future__ import annotations

from tdsl.ir import Graph, Hints, Node, Size, control, prims, sizes
from tdsl.ir.hints import PANEL
from tdsl.ir.windows import has_windows, is_sliding, views_behind
from tdsl.passes import layouts
from tdsl.passes.channels import has_many_rows
from tdsl.passes.constants import constant_sources, is_no_wider
from tdsl.passes.unpacking import unpacking

_FEWEST_ROWS = 3  # with fewer, weights are only streamed, in any layout


def _has_dots(hints: Hints, rows: Size) -> bool:
    return hints(rows) >= _FEWEST_ROWS


def in_panels(b: Node, batch: int, inner: int) -> Node:
    """The same second operand, read from a copy."""
    outer, terms = b.shape[:batch], sizes.product(b.shape[batch : batch + inner])
    columns = sizes.product(b.shape[batch + inner :])
    if sizes.at_most(columns, PANEL):
        return control.stored(b)
    count, swap = sizes.ceildiv(columns, PANEL), [*range(batch), batch + 1, batch, batch + 2]
    padded = prims.pad_axis(prims.reshape(b, (*outer, terms, columns)), batch + 1, 0, count * PANEL)
    copy = control.stored(prims.permute(prims.reshape(padded, (*outer, terms, count, PANEL)), swap))
    matrix = prims.reshape(prims.permute(copy, swap), padded.shape)
    return prims.reshape(prims.slice_axis(matrix, batch + 1, 0, columns), b.shape)


def lay_out_weights(graph: Graph, hints: Hints) -> Graph:
    behind = constant_sources(graph)
    if hints.rates.tensor_cores or not (behind or any(map(is_sliding, graph.nodes))):
        return graph
    unpacked = unpacking(graph)
    copies: dict[tuple[Node, int, int], Node] = {}

    def lay_out(old: Node, node: Node) -> Node:
        if node.op != "contract" or not node.dtype.is_float or prims.is_transient(node) or old in behind:
            return node
        (a, b), batch, inner, weights = node.args, node["batch"], node["inner"], old.args[1]
        if b.op == "convert" and b.args[0].dtype.is_narrow:  # the copy is no wider than they are
            b, weights = b.args[0], weights.args[0]
        rows, columns = (
            sizes.product(a.shape[batch : a.ndim - inner]),
            sizes.product(b.shape[batch + inner :]),
        )
        repeats = has_windows(b) or any(view.op == "broadcast" for view in views_behind(b))
        if repeats or weights in unpacked or sizes.at_most(columns, _FEWEST_ROWS - 1):
            return node
        if weights in behind and is_no_wider(weights, behind[weights]):
            repays = hints.ask(_has_dots, rows)
        else:
            repays = has_windows(a) and (_is_reordered(b, batch, inner) or hints.ask(has_many_rows, rows))
        if repays and (b, batch, inner) not in copies:
            copies[b, batch, inner] = in_panels(b, batch, inner)
        return node.on(a, prims.convert(copies[b, batch, inner], a.dtype)) if repays else node

    return graph.rewrite(lay_out)


def _is_reordered(b: Node, batch: int, inner: int) -> bool:
    """Whether neither its terms nor its columns lie in a row, so that packing it would have to gather."""
    axes = layouts.fresh(b.shape)
    at: layouts.Layout | None = layouts.joined(axes)
    for view in views_behind(b):
        at = layouts.operands(view, at)[0][1]
    sides = (
        layouts.leaves(layouts.joined(part)) for part in (axes[batch : batch + inner], axes[batch + inner :])
    )
    return at is None or not any(side and layouts.leaves(at)[-len(side) :] == side for side in sides)
