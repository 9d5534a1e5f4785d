"""The gradients and the batching of grouped contractions."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir import Node, prims
from tdsl.ir.formulas import op, positions, spread, transposed
from tdsl.ir.grouped import grouped_rows, grouped_sums, row_count
from tdsl.passes.batching import batching_rule
from tdsl.passes.gradient_rules import Cotangents, gradient_rule


@gradient_rule("grouped_rows")
def _rows(node: Node, g: Node) -> Cotangents:
    a, b, offsets = node.args
    return [grouped_rows(g, transposed(b, 1, 1), offsets), grouped_sums(transposed(a, 0, 1), g, offsets)]


@gradient_rule("grouped_sums")
def _sums(node: Node, g: Node) -> Cotangents:
    a, b, offsets = node.args
    by_a = grouped_rows(b, transposed(g, 1, 1), offsets)
    return [transposed(by_a, 0, 1), grouped_rows(transposed(a, 0, 1), g, offsets)]


def _joined(x: Node) -> Node:
    """With its first two axes as one."""
    return prims.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


@batching_rule("grouped_rows", "grouped_sums")
def _batched(node: Node, unbatched: Sequence[Node | None], a: Node, b: Node, offsets: Node) -> Node:
    """Each set's groups follow those of the set before, whose rows past its last group are masked."""
    count, rows, (_, weights, shared) = a.shape[0], row_count(node), unbatched
    if node.op == "grouped_rows" and weights and shared:  # the groups stay, and grow
        grown = op("mul", shared, prims.size_value(count))
        product = grouped_rows(_joined(prims.permute(a, (1, 0, 2))), weights, grown)
        return prims.permute(prims.reshape(product, (rows, count, node.shape[1])), (1, 0, 2))
    ends = _joined(op("add", offsets, op("mul", positions(offsets.shape, 0), prims.size_value(rows))))

    def masked(x: Node) -> Node:
        last = spread(prims.reduce("max", offsets, [1]), [0], x.shape)
        return op("where", op("lt", positions(x.shape, 1), last), x, 0)

    if node.op == "grouped_rows":
        return masked(prims.reshape(grouped_rows(_joined(a), _joined(b), ends), (count, *node.shape)))
    left, right = (_joined(masked(x)) for x in (transposed(a, 1, 1), b))
    return prims.reshape(grouped_sums(transposed(left, 0, 1), right, ends), (count, *node.shape))
