"""Regroups contractions, so that what several of them share is summed or loaded in one place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir import Graph, Hints, Node, Size, prims, sizes
from tdsl.ir.formulas import other_axes
from tdsl.passes import layouts
from tdsl.passes.layouts import Layout, fresh, joined, leaves, regroup

_FEW_QUERIES = 64  # with more, each head's own fill a tile
_MOST_ADDENDS = 4


def is_plain(node: Node) -> bool:
    """Whether it is a stored contraction of 16-bit floats, which tensor cores add up in one go."""
    return node.op == "contract" and not prims.is_transient(node) and node.args[0].dtype.is_narrow


def summed(graph: Graph) -> dict[Node, Node]:
    """For contractions that are only added to one another, one after the other, their total."""
    outputs, found = set(graph.outputs), dict[Node, list[Node]]()

    def is_own(node: Node) -> bool:
        return node not in outputs and len(graph.users[node]) == 1

    def is_term(node: Node) -> bool:
        if not (is_plain(node) and is_own(node)):
            return False
        behind = layouts.reads([(x, None) for x in node.args], lambda x: not x.primitive.inline)[0]
        return not any(prims.is_transient(x) for x, _ in behind)

    def sides(node: Node) -> tuple[int, int]:
        return node["batch"], node.args[0].ndim - node["inner"]

    for node in graph.nodes:
        if node.op == "add" and is_term(term := node.args[1]) and is_own(before := node.args[0]):
            terms = found.get(before, [before] if is_term(before) else [])
            if (
                0 < len(terms) < _MOST_ADDENDS
                and sides(terms[0]) == sides(term)
                and terms[0].serial < term.serial
            ):
                found.pop(before, None)
                found[node] = [*terms, term]
    return {term: total for total, terms in found.items() for term in terms}


def _extents(axes: Layout) -> list[Size]:
    return [axis.extent for axis in axes]


def _with_batch(x: Node, batch: int, axes: Layout) -> Node:
    """`x` with an axis for each of `axes` in place of its batch."""
    return prims.reshape(x, (*_extents(axes), *x.shape[batch:]))


def merge_sums(graph: Graph) -> Graph:
    """A sum over part of a contraction's batch becomes part of its own, as for grouped heads' gradients."""
    outputs = set(graph.outputs)

    def merge(old: Node, node: Node) -> Node:
        if node.op != "reduce" or node["kind"] != "sum":
            return node
        axes = fresh(node.args[0].shape)
        before, product, at = old.args[0], node.args[0], joined(axes)
        while before not in outputs and len(graph.users[before]) == 1:
            if before.op == "contract" and not prims.is_transient(before):
                return _merged(node, product, axes, at) or node
            if (
                before.op not in ("reshape", "permute")
                or (moved := layouts.operands(product, at)[0][1]) is None
            ):
                break
            before, product, at = before.args[0], product.args[0], moved
        return node

    return graph.rewrite(merge) if any(node.op == "contract" for node in graph.nodes) else graph


def _merged(total: Node, product: Node, axes: Sequence[Layout], at: Layout) -> Node | None:
    """`axes` span the argument of `total`, and `at` the `product`."""
    (a, b), batch, inner = product.args, product["batch"], product["inner"]
    if (own := regroup(at, product.shape)) is None:
        return None
    before, gone = leaves(joined(own[:batch])), leaves(joined(axes[axis] for axis in total["axes"]))
    if not gone or not set(gone) <= set(before):
        return None
    a, b, count = _with_batch(a, batch, before), _with_batch(b, batch, before), len(before)
    summing = [before.index(axis) for axis in gone]
    kept = other_axes(count, summing)
    a = prims.permute(a, [*kept, *range(count, a.ndim - inner), *summing, *range(a.ndim - inner, a.ndim)])
    b = prims.permute(b, [*kept, *summing, *range(count, b.ndim)])
    result = replace(prims.contract(a, b, len(kept), inner + len(gone)), dtype=product.dtype)
    have, wanted = ([axis for axis in leaves(x) if axis not in gone] for x in (at, joined(axes)))
    result = prims.permute(prims.reshape(result, _extents(tuple(have))), [*map(have.index, wanted)])
    return prims.reshape(result, total.shape)


def _is_below(hints: Hints, size: Size, limit: int) -> bool:
    return hints(size) < limit


def _varying(x: Node, at: Layout) -> set[layouts.Factor]:
    """Those of the axes that span `x` along which it is not plainly repeated."""
    found = layouts.reads([(x, at)], lambda y: y.op not in ("reshape", "permute", "broadcast", "convert"))[0]
    return {axis for _, place in found for axis in leaves(at if place is None else place)}


def _shared_axes(attention: Node) -> tuple[Layout, list[int]]:
    """The axes of the batch, and the places among them of those over which keys and values are repeated."""
    (scores, values), batch = attention.args[:2], attention["batch"]
    axes, rest = fresh(scores.shape), fresh(values.shape[batch:])
    varying = _varying(values, joined([*axes[:batch], *rest]))
    for product, at in layouts.reads([(scores, joined(axes))], lambda x: not x.primitive.inline)[0]:
        if prims.is_transient(product):
            own = regroup(at, product.shape) if at is not None else None
            if own is None:
                return (), []
            (a, b), first, inner = product.args, product["batch"], product["inner"]
            rows, depth = a.ndim - inner, fresh(a.shape[a.ndim - inner :])
            for x, place in ((a, [*own[:rows], *depth]), (b, [*own[:first], *depth, *own[rows:]])):
                if set(leaves(axes[-1])) & set(leaves(joined(place))):
                    varying |= _varying(x, joined(place))
    heads, varying = leaves(joined(axes[:batch])), set(leaves(varying))
    return heads, [place for place, axis in enumerate(heads) if axis not in varying]


def share_heads(graph: Graph, hints: Hints) -> Graph:
    """Where attention has few queries, the heads that share keys and values become rows of one tile."""

    def share(old: Node, node: Node) -> Node:
        if node.op != "attend" or any(user.op == "attend_statistic" for user in graph.users[old]):
            return node
        (scores, values, *scales), batch = node.args, node["batch"]
        heads, shared = _shared_axes(node)
        if not shared or not hints.ask(_is_below, sizes.product(scores.shape[batch:-1]), _FEW_QUERIES):
            return node
        if not all(sizes.at_most(1, heads[place].extent) for place in shared):
            return node
        order = [*other_axes(len(heads), shared), *shared]

        def arranged(x: Node) -> Node:
            x = _with_batch(x, batch, heads)
            return prims.permute(x, [*order, *range(len(heads), x.ndim)])

        values, kept = arranged(values), len(heads) - len(shared)
        for axis in range(kept, len(heads)):
            values = prims.slice_axis(values, axis, 0, 1)
        values = prims.reshape(values, (*values.shape[:kept], *values.shape[len(heads) :]))
        result = replace(
            prims.attend(arranged(scores), values, kept, *map(arranged, scales)), dtype=node.dtype
        )
        back = [*map(order.index, range(len(heads))), *range(len(heads), result.ndim)]
        return prims.reshape(prims.permute(result, back), node.shape)

    return graph.rewrite(share) if any(node.op == "attend" for node in graph.nodes) else graph
