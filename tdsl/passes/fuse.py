"""Gathers anchors into kernels.

Each anchor starts as a group of its own, and is merged with the groups that it reads from or reads
alongside, if their domains can be matched so that every value is read where it is computed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from tdsl.ir import Graph, Hints, Node
from tdsl.ir.kernel import Bundle, Fused, are_twins
from tdsl.ir.primitives import is_transient
from tdsl.passes import families, joins, layouts, products
from tdsl.passes.anchors import find_anchors, runs_alone, stored_arguments
from tdsl.passes.boundaries import Group, cheapen_boundaries
from tdsl.passes.layouts import Layout, Matching, joined, leaves

_MOST_OPERATIONS = 600
_MOST_BUFFERS = 48
_NEIGHBOURS = 3  # earlier readers of a value with which a new reader tries to share its loads
_ALONE = {"scan": "loop", "concat": "concat of many parts"}


def fuse(
    graph: Graph, donated: Collection[Node], hints: Hints, enabled: bool = True
) -> list[Fused | Bundle | Node]:
    """The kernels, and the nodes that run alone between them, in an order in which they can run."""
    fuser = _Fuser(graph, donated, hints, enabled)
    for node in graph.nodes[len(graph.inputs) :]:
        if node in fuser.anchors:
            fuser.add(node)
    groups = sorted(set(fuser.groups.values()), key=lambda group: group.position)
    if enabled:
        groups = cheapen_boundaries(graph, groups, hints)
    stored = {*graph.outputs, *graph.effects, *(node for group in groups for node in group.needs)}
    return [_step(group, stored) for group in groups]


class _Fuser:
    def __init__(self, graph: Graph, donated: Collection[Node], hints: Hints, enabled: bool) -> None:
        self.sums = products.summed(graph) if enabled and hints.rates.tensor_cores else {}
        self.anchors = find_anchors(graph, enabled, hints, self.sums.values())
        self.hints = hints
        self.enabled = enabled
        self.groups: dict[Node, Group] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.reused = {*donated, *(node.args[0] for node in graph.nodes if node.op == "scatter")}

    def add(self, node: Node) -> None:
        if node.op in ("pick", "attend_statistic"):  # another result of the same work
            group = self.groups[node] = self.groups[node.args[-1]]
            rows = layouts.regroup(group.members[node.args[-1]], node.args[-1].shape) or []
            group.members[node], group.sources[node] = joined(rows[: node.ndim]), {node.args[-1]}
            return
        group = self.groups[node] = self._single(node)
        sources = group.needs
        producers = sorted((s for s in sources if s in self.groups), key=lambda s: -self.groups[s].position)
        neighbours = [other for s in sources for other in self.readers[s][: -_NEIGHBOURS - 1 : -1]]
        for source in sources:
            self.readers[source].append(node)
        for other in (*producers, *neighbours):
            if self.groups[other] is not self.groups[node]:
                refusal = self._merge(self.groups[other], self.groups[node])
                if refusal and other in producers:
                    self.groups[node].refusals[other] = refusal

    def _single(self, node: Node) -> Group:
        position = len(self.groups)
        if runs_alone(node):
            return Group((), {node: ()}, [(x, None) for x in stored_arguments(node)], 0, position)
        if node.op == "concat":
            parts, operations = layouts.reads(((x, None) for x in node.args[::-1]), self.anchors.__contains__)
            return Group((), {node: ()}, parts, operations, position)
        spanned = {"reduce": 0, "scatter": 1}.get(node.op)
        axes = layouts.fresh(node.shape if spanned is None else node.args[spanned].shape)
        domain = layout = joined(axes)
        reduced = {}
        starts = layouts.operands(node, domain)
        if node.op == "reduce":
            starts = [(node.args[0], domain)]
            reduced[node] = joined(axes[axis] for axis in node["axes"])
            layout = tuple(axis for axis in domain if axis not in reduced[node])
        elif node.op == "cumulate":
            reduced[node] = axes[node["axis"]]
        elif node.op == "scatter":
            starts = [(arg, joined(axes[: arg.ndim])) for arg in node.args[1:]]
        reads, operations = layouts.reads(starts, self.anchors.__contains__)
        sources = {node: {source for source, _ in reads}}
        return Group(domain, {node: layout}, reads, operations, position, reduced, sources)

    def _share_scores(self, host: Group, guest: Group) -> list[tuple[Layout, Layout, Node]]:
        """Two contractions of the same shape over the same transient one can run side by side."""

        def scores(node: Node) -> set[tuple[Node, tuple[int, ...]]]:
            """Each with the order in which the operand's axes run through it."""
            domain = joined(layouts.fresh(node.args[0].shape))
            found = layouts.reads([(node.args[0], domain)], lambda x: x in self.anchors or is_transient(x))[0]
            return {
                (x, tuple(map(leaves(domain).index, leaves(at))))
                for x, at in found
                if at and x not in self.anchors
            }

        return [
            (host.members[a], guest.members[b], a)
            for a in host.contractions[:1]
            for b in guest.contractions[:1]
            if a.op == b.op == "contract"
            and (a.type, a.args[0].type, a.params) == (b.type, b.args[0].type, b.params)
            and scores(a) & scores(b)
        ]

    def _share_operand(self, host: Group, guest: Group) -> list[tuple[Layout, Layout, Node]]:
        """So can two on tensor cores that have an operand in common, and need nothing of each other."""
        pair = [*host.contractions, *guest.contractions]
        if not (host.contractions and guest.contractions and self.hints.rates.tensor_cores) or len(pair) > 2:
            return []
        if not (are_twins(*pair) and all(products.is_plain(x) and x not in self.sums for x in pair)):
            return []
        reads, _ = layouts.reads([(x, None) for node in pair for x in node.args], self.anchors.__contains__)
        apart = not any(source in host.members or source in guest.members for source, _ in reads)
        return [(host.members[pair[0]], guest.members[pair[1]], pair[0])] if apart else []

    def _merge(self, host: Group, guest: Group) -> str | None:
        """Moves `guest` into `host`, or says why not."""
        if not self.enabled:
            return "fusion is disabled"
        if alone := host.alone or guest.alone:
            return f"a {_ALONE.get(alone.op, 'library call')} runs by itself"
        needs = {*host.needs, *guest.needs}
        if host.operations + guest.operations > _MOST_OPERATIONS or len(needs) > _MOST_BUFFERS:
            return "the kernel would be too large"
        touched = {*host.members, *guest.members, *(source for source, _ in host.reads + guest.reads)}
        if not touched.isdisjoint(host.overwritten + guest.overwritten):
            return "it would be overwritten while it is read"
        twins = self._share_scores(host, guest) or self._share_operand(host, guest)
        totals = {self.sums.get(node) for node in (*host.contractions, *guest.contractions)}
        added = len(totals) == 1 and totals <= {*host.members, *guest.members}
        if host.contractions and guest.contractions and not (twins or added):
            return "each contraction needs a kernel"
        matching = _match_domains(host, guest, twins, self.hints.rates.tensor_cores)
        if isinstance(matching, str):
            return matching
        domain = max(leaves(host.domain), leaves(guest.domain, matching), key=len)
        reduced, sources = host.reduced | guest.reduced, host.sources | guest.sources
        if refusal := families.refusal(domain, host.members | guest.members, reduced, sources, matching):
            return refusal
        position = self._position(*sorted((host, guest), key=lambda group: group.position))
        if position is None:
            return "another kernel must run in between"

        for axis, parts in matching.items():
            axis.parts = parts
        host.domain, host.reduced, host.sources = domain, reduced, sources
        host.members |= guest.members
        host.reads += guest.reads
        host.refusals |= guest.refusals
        host.operations += guest.operations
        host.position = position
        self.groups.update(dict.fromkeys(guest.members, host))
        return None

    def _position(self, early: Group, late: Group) -> int | None:
        """The place of either group, if the other can move there."""
        before = {self.groups.get(node) for node in late.needs}
        # Memory that `late` may overwrite must first be read by everything else that needs it.
        before |= {self.groups[r] for node in late.needs if node in self.reused for r in self.readers[node]}
        if all(group.position <= early.position for group in before if group and group is not late):
            return early.position
        after = {self.groups[reader] for node in early.members for reader in self.readers[node]}
        if all(group.position >= late.position for group in after - {early}):
            return late.position
        return None


def _match_domains(
    host: Group, guest: Group, twins: list[tuple[Layout, Layout, Node]], checks: bool
) -> Matching | str:
    """Which axes of the host each axis of the guest is, or why there is no such matching.

    With `checks`, two kernels that check indices are worth merging for the launch alone.
    """
    links: list[tuple[Layout | None, Layout | None, Node]] = [*twins]
    links += [(host.members[source], at, source) for source, at in guest.reads if source in host.members]
    links += [(at, guest.members[source], source) for source, at in host.reads if source in guest.members]
    own = set(host.domain)
    matching: Matching = {}

    def extend(ours: Layout | None, theirs: Layout | None) -> Matching | None:
        found = None if ours is None or theirs is None else layouts.match(ours, theirs, matching, own)
        axes = leaves(guest.domain, found)
        return found if len(set(axes)) == len(axes) else None

    for ours, theirs, source in links:
        found = None if source.op == "scatter" else extend(ours, theirs)
        if found is None:
            return "it is read at other places than it is computed"
        matching = found
    shares = False
    for source, theirs in guest.reads:
        for ours in (at for other, at in host.reads if other is source):
            if (found := extend(ours, theirs)) is not None:
                matching = found
                spanned = len(leaves(ours or ()))
                shares |= spanned == min(len(leaves(g.domain, matching)) for g in (host, guest))
    shares |= checks and all(any(node.op == "require" for node in group.members) for group in (host, guest))
    if not links and (not shares or host.contractions or guest.contractions):
        return "they share nothing"
    ours, theirs = leaves(host.domain), leaves(guest.domain, matching)
    ours, theirs = tuple(a for a in ours if a not in theirs), tuple(a for a in theirs if a not in ours)
    found = extend(ours, theirs) if ours and theirs else matching
    return "their shapes differ" if found is None else found


def _step(group: Group, stored: set[Node]) -> Fused | Bundle | Node:
    if group.alone and group.alone.op != "concat":
        return group.alone
    kernel = joins.joined(group.alone, tuple(group.needs)) if group.alone else _kernel(group, stored)
    refusals = ((node.location, why) for node, why in group.refusals.items() if node in kernel.inputs)
    return replace(kernel, refusals=tuple(refusals))


def _kernel(group: Group, stored: set[Node]) -> Fused:
    domain = leaves(group.domain)
    inputs = tuple(group.needs)
    outputs = tuple(sorted((node for node in group.members if node in stored), key=lambda node: node.serial))
    graph = Graph(inputs, outputs)
    family = families.family(group.members, graph.nodes[len(inputs) :])
    places: dict[Node, set[Layout | None]] = defaultdict(set)
    for source, at in group.reads:
        places[source].add(None if at is None else leaves(at))
    in_step = {
        node: tuple(source for source in inputs if places[source] == {leaves(group.members[node])})
        for node in outputs
        if family in ("map", "contract") and node.op not in ("scatter", "require")
    }
    return Fused(
        family,
        graph,
        tuple(axis.extent for axis in domain),
        tuple(map(domain.index, families.inner_axes(domain, group.reduced, {}))),
        {node: tuple(map(domain.index, leaves(at))) for node, at in group.members.items()},
        {node: tuple(map(domain.index, leaves(at))) for node, at in group.reduced.items()},
        in_step,
    )
