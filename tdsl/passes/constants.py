"""Finds what depends only on inputs that the caller has promised to keep, so that it is computed once."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tdsl.ir import Graph, Hints, Node, Size, control, prims, sizes
from tdsl.ir.windows import viewed
from tdsl.passes.unpacking import unpacking


def promised(graph: Graph, positions: Collection[int]) -> Graph:
    """The same program, in which the inputs at `positions` are constant."""
    if not positions:
        return graph
    inputs = [
        replace(node, params={**node.params, "constant": True}) if n in positions else node
        for n, node in enumerate(graph.inputs)
    ]
    return graph.renamed(graph.apply(inputs))


def constant_sources(graph: Graph) -> dict[Node, frozenset[Node]]:
    """The constant inputs behind each value that has some and no others, nor any size but theirs."""
    found = {node: frozenset({node}) for node in graph.inputs if "constant" in node.params}
    symbols = sizes.symbols(*(size for node in found for size in node.shape))
    for node in graph.nodes[len(graph.inputs) :] if found else ():
        plain = node.primitive.inline or node.op in ("reduce", "cumulate", "concat", "contract")
        known = plain and not prims.is_transient(node) and all(arg in found for arg in node.args)
        if known and symbols.issuperset(Graph((node,), ()).symbols):
            found[node] = frozenset().union(*(found[arg] for arg in node.args))
    return {node: sources for node, sources in found.items() if sources}


def _bytes(nodes: Collection[Node]) -> Size:
    return sizes.total(node.size * node.dtype.itemsize for node in nodes)


def is_no_wider(node: Node, sources: Collection[Node]) -> bool:
    """Whether it takes no more bytes than these inputs, nor a wider dtype than the largest of them.

    Views that pad or reorder it do not count.
    """
    shown, hints = viewed(node), Hints({})
    largest = max(sources, key=lambda source: (hints(source.size), source.dtype.itemsize))
    return node.dtype.itemsize <= largest.dtype.itemsize and sizes.at_most(_bytes([shown]), _bytes(sources))


def keep_constants(graph: Graph) -> Graph:
    """Marks as kept the last such values that are no wider than their inputs."""
    if not (behind := constant_sources(graph)):
        return graph
    unpacked = unpacking(graph)

    def is_worth_keeping(node: Node) -> bool:
        sources = behind.get(node)
        if not sources or node.op == "input" or node.primitive.view or node in unpacked:
            return False
        if node.op == "barrier":
            return control.is_stored(node) and is_no_wider(node.args[0], sources)
        return is_no_wider(node, sources)

    needed, kept = {*graph.outputs, *graph.effects}, set()
    for node in reversed(graph.nodes):
        if node in needed and is_worth_keeping(node):
            kept.add(node)
        elif node in needed:
            needed.update(node.args)

    def keep(old: Node, node: Node) -> Node:
        return control.kept(node.args[0] if control.is_stored(node) else node) if old in kept else node

    return graph.rewrite(keep)
