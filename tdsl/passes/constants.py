"""Finds what depends only on inputs that the caller has promised to keep, so that it is computed once."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tdsl.ir import Graph, Node, Size, control, prims, sizes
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


class Constants:
    """The constant inputs behind each value that has no others, nor any size but theirs. Made as asked."""

    def __init__(self, graph: Graph) -> None:
        given = [node for node in graph.inputs if "constant" in node.params]
        self._symbols = sizes.symbols(*(size for node in given for size in node.shape))
        self._behind: dict[Node, frozenset[Node] | None] = {node: frozenset({node}) for node in given}
        self.exist = bool(given)

    def note(self, node: Node) -> frozenset[Node] | None:
        """Its arguments must have been noted."""
        if node not in self._behind:
            parts = [self._behind.get(arg) for arg in node.args]
            plain = node.primitive.inline or node.op in ("reduce", "cumulate", "concat", "contract")
            fits = plain and None not in parts and not prims.is_transient(node) and self._is_fixed(node)
            self._behind[node] = frozenset().union(*filter(None, parts)) if fits else None
        return self._behind[node]

    def _is_fixed(self, node: Node) -> bool:
        return self._symbols.issuperset(Graph((node,), ()).symbols)


def _bytes(nodes: Collection[Node]) -> Size:
    return sizes.total(node.size * node.dtype.itemsize for node in nodes)


def keep_constants(graph: Graph) -> Graph:
    """Marks as kept the last such values that are no larger than their inputs, and no wider.

    Weights that have been laid out anew may be larger by their padding.
    """
    constants = Constants(graph)
    if not constants.exist:
        return graph
    behind, unpacked = {node: constants.note(node) for node in graph.nodes}, unpacking(graph)

    def is_worth_keeping(node: Node) -> bool:
        sources = behind[node]
        if not sources or node.op == "input" or node.primitive.view or node in unpacked:
            return False
        narrow = node.dtype.itemsize <= max(source.dtype.itemsize for source in sources)
        if node.op == "barrier":
            return narrow and control.is_stored(node)
        return narrow and sizes.at_most(_bytes([node]), _bytes(sources))

    needed, kept = {*graph.outputs, *graph.effects}, set()
    for node in reversed(graph.nodes):
        if node in needed and is_worth_keeping(node):
            kept.add(node)
        elif node in needed:
            needed.update(node.args)

    def keep(old: Node, node: Node) -> Node:
        return control.kept(node.args[0] if control.is_stored(node) else node) if old in kept else node

    return graph.rewrite(keep)
