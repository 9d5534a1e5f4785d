"""Once anchors are grouped, chooses which values pass between the groups, by what their bytes cost.

A value that its readers only round is rounded before it is stored. One that follows cheaply from what they
can load anyway is not stored at all, and they compute it again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tdsl.ir import Graph, Hints, Node, ancestors
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.passes import layouts
from tdsl.passes.anchors import runs_alone
from tdsl.passes.layouts import Layout

Read = tuple[Node, Layout | None]

_LARGEST = 32  # operations that are computed again for one value


@dataclass(eq=False)
class Group:
    """Anchors that are to be one kernel."""

    domain: Layout
    members: dict[Node, Layout]
    reads: list[Read]
    operations: int
    position: int  # groups run in this order
    reduced: dict[Node, Layout] = field(default_factory=dict)  # for each reduction and cumulation
    sources: dict[Node, set[Node]] = field(default_factory=dict)  # what each member reads
    refusals: dict[Node, str] = field(default_factory=dict)

    @property
    def overwritten(self) -> list[Node]:
        return [node.args[0] for node in self.members if node.op == "scatter"]

    @property
    def needs(self) -> list[Node]:
        needed = (*(source for source, _ in self.reads), *self.overwritten)
        return [node for node in dict.fromkeys(needed) if node not in self.members]

    @property
    def contractions(self) -> list[Node]:
        return [node for node in self.members if node.primitive.contraction]

    @property
    def alone(self) -> Node | None:
        return next((node for node in self.members if runs_alone(node) or node.op == "concat"), None)


def cheapen_boundaries(graph: Graph, groups: Sequence[Group], hints: Hints) -> list[Group]:
    """The groups that are still needed, with what they now hold and read."""
    boundaries = _Boundaries(graph, groups, hints)
    for node in reversed(graph.nodes):
        if boundaries.is_movable(node):
            boundaries.recompute(node)
    for node in graph.nodes:
        if boundaries.is_movable(node):
            boundaries.narrow(node)
    for group in reversed(groups):
        boundaries.prune(group)
    return [group for group in groups if group.members]


class _Boundaries:
    def __init__(self, graph: Graph, groups: Sequence[Group], hints: Hints) -> None:
        self.graph, self.hints = graph, hints
        self.homes = {node: group for group in groups for node in group.members}
        self.kept = {*graph.inputs, *graph.outputs, *graph.effects}
        self.readers: dict[Node, list[Group]] = defaultdict(list)
        for group in groups:
            for node in group.needs:
                self.readers[node].append(group)
        self.inside: dict[Group, set[Node]] = {}  # what each computes, once nothing more is to be recomputed
        self.updated = {node for group in groups for node in group.overwritten}

    def is_movable(self, node: Node) -> bool:
        """Whether it is stored only for kernels that take its elements as they need them."""
        if node in self.kept or node in self.updated or node not in self.homes or not self.readers[node]:
            return False
        return node.op != "scatter" and not any(x.alone for x in (self.homes[node], *self.readers[node]))

    def _read_instead(self, reader: Group, old: Node, reads: Callable[[Layout | None], list[Read]]) -> None:
        self.readers[old].remove(reader)
        before = set(reader.needs)
        reader.reads = [x for node, at in reader.reads for x in (reads(at) if node is old else [(node, at)])]
        for node in set(reader.needs) - before:
            self.readers[node].append(reader)

    def recompute(self, node: Node) -> None:
        def is_source(other: Node) -> bool:
            return other is not node and (other in self.homes or other in self.kept)

        readers, work = list(self.readers[node]), ancestors([node], stop=is_source)
        plain = all(x.primitive.pointwise or x.primitive.view or not x.args for x in work)
        if not plain or len(work) > _LARGEST or any(self._is_repeated(node, group) for group in readers):
            return
        sources = {arg for x in work for arg in x.args if is_source(arg)}
        if not self.updated.isdisjoint(sources):
            return
        large = [x for x in sources if x.size == node.size]
        stored = sum(x.dtype.itemsize for x in large if x not in self.kept and not self.readers[x])
        loaded = sum(x.dtype.itemsize for x in large for group in readers if group not in self.readers[x])
        additions = len(readers) * sum(ELEMENTWISE[x.op].cost for x in work if x.op in ELEMENTWISE)
        saved = node.dtype.itemsize * (1 + len(readers)) - stored - loaded
        if saved * self.hints.rates.additions > additions:
            for reader in readers:
                self._read_instead(reader, node, lambda at: layouts.reads([(node, at)], is_source)[0])

    def _is_repeated(self, node: Node, reader: Group) -> bool:
        """Whether it reads an element several times, as a contraction does, or in a way that may."""
        places = (at for source, at in reader.reads if source is node)
        return any(
            at is None or len(layouts.leaves(at)) < len(layouts.leaves(reader.domain)) for at in places
        )

    def narrow(self, node: Node) -> None:
        home, readers = self.homes[node], list(self.readers[node])
        chain = [node]
        while chain[-1] is node or chain[-1].op in ("reshape", "permute"):
            users = [user for user in self.graph.users[chain[-1]] if self._is_read_by(user, readers)]
            if len(users) != 1 or users[0] in self.homes:
                return
            chain += users

        def place(at: Layout | None) -> Layout | None:
            return reduce(layouts.shown, chain[1:], at)

        rounded = chain[-1]
        narrows = rounded.op == "convert" and rounded.dtype.itemsize < node.dtype.itemsize
        if narrows and node.op != "attend_statistic" and (own := place(home.members[node])) is not None:
            home.members[rounded], self.homes[rounded] = own, home
            for reader in readers:
                self._read_instead(reader, node, lambda at: [(rounded, place(at))])

    def _is_read_by(self, node: Node, readers: Sequence[Group]) -> bool:
        for reader in readers:
            if reader not in self.inside:
                self.inside[reader] = set(ancestors(reader.members, stop=set(reader.needs).__contains__))
        return any(node in self.inside[reader] for reader in readers)

    def prune(self, group: Group) -> None:
        """Drops the members that nothing reads any more, and what only they read."""
        if group.alone:
            return
        needs = set(group.needs)
        wanted = [node for node in group.members if node in self.kept or self.readers[node]]
        live = ancestors(wanted, stop=needs.__contains__)
        reached = {*live, *(arg for node in live for arg in node.args)}
        group.members = {node: at for node, at in group.members.items() if node in reached}
        group.reads = [(node, at) for node, at in group.reads if node in reached]
        for node in needs - reached:
            self.readers[node].remove(group)
