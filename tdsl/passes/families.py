"""Which sets of anchors one schedule can run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from tdsl.ir import Node, sizes
from tdsl.ir.kernel import Family
from tdsl.passes.layouts import Layout, Matching, leaves


def family(members: Collection[Node], nodes: Iterable[Node]) -> Family:
    """The attend family also has attention's gradients: contractions with transient ones inside."""
    if any(node.op == "attend" or (node.op == "contract" and node not in members) for node in nodes):
        return "attend"
    if any(node.primitive.contraction for node in members):
        return "contract"
    families: tuple[Family, ...] = ("reduce", "cumulate")
    return next((name for name in families if any(node.op == name for node in members)), "map")


def inner_axes(domain: Layout, reduced: Mapping[Node, Layout], matching: Matching) -> Layout:
    """Where some reductions run along rows and others across them, those of the rows."""
    choices = [leaves(axes, matching) for axes in reduced.values()]
    along_rows = (leaves(axes, matching) for node, axes in reduced.items() if _reduces_last_axis(node))
    return next(along_rows, choices[0]) if choices else ()


def _reduces_last_axis(node: Node) -> bool:
    return node.op == "reduce" and node.args[0].ndim - 1 in node["axes"]


def refusal(
    domain: Layout,
    members: Mapping[Node, Layout],
    reduced: Mapping[Node, Layout],
    sources: Mapping[Node, set[Node]],
    matching: Matching,
) -> str | None:
    """Why no family can compute these members together, if none can."""
    kinds = {"contract" if node.primitive.contraction else node.op for node in members}
    kinds &= {"contract", "reduce", "cumulate"}
    if len(kinds) > 1:
        return f"one kernel cannot both {' and '.join(sorted(kinds))}"
    if "cumulate" in kinds and len(reduced) > 1:
        return "each cumulation needs a kernel"
    if not all(reduced.values()):
        return "it reduces over a single element"
    everything, inner = set(domain), set(inner_axes(domain, reduced, matching))
    rows = everything - inner if "reduce" in kinds else everything
    late: set[Node] = set()  # reductions across the rows, and what is computed from them
    for node in sorted(members, key=lambda node: node.serial):
        axes, over = set(leaves(members[node], matching)), set(leaves(reduced.get(node, ()), matching))
        if not late.isdisjoint(sources[node]):
            if over or axes != inner:
                return "all of it must be finished first"
            late.add(node)
        elif node.op == "reduce":
            if axes | over != everything:
                return "all of it must be finished first"
            if over != inner and (over != rows or not any(map(_reduces_last_axis, reduced))):
                return "they reduce over different axes"
            late.update([node] if over != inner else [])
        elif node.op == "require" and axes not in (everything, rows):
            if not all(sizes.at_most(1, axis.extent) for axis in everything - axes):
                return "a check must run even when the rest has no elements"
        elif (
            axes != everything
            and (axes != rows or node.primitive.contraction)
            and node.op != "attend_statistic"
        ):
            return "it is used many times over"
    return None
