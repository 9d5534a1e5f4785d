"""Gathers anchors into kernels.

Each anchor starts as a group of its own, and is merged with the groups that it reads from or reads
alongside, if their domains can be matched so that every value is read where it is computed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tdsl.ir import sizes
from tdsl.ir.graph import Graph, Node
from tdsl.ir.kernel import Family, Kernel
from tdsl.passes import layouts
from tdsl.passes.anchors import find_anchors
from tdsl.passes.layouts import Layout, Matching, joined, leaves

_MOST_OPERATIONS = 600
_MOST_BUFFERS = 48
_NEIGHBOURS = 3  # earlier readers of a value with which a new reader tries to share its loads


@dataclass(eq=False)
class _Group:
    family: Family | None  # None for a scan, which joins nothing
    domain: Layout
    inner: Layout
    members: dict[Node, Layout]
    reads: list[tuple[Node, Layout | None]]
    operations: int
    position: int  # groups run in this order
    reduced: dict[Node, Layout] = field(default_factory=dict)
    refusals: dict[Node, str] = field(default_factory=dict)

    @property
    def overwritten(self) -> list[Node]:
        return [node.args[0] for node in self.members if node.op == "scatter"]

    @property
    def needs(self) -> list[Node]:
        needed = (*(source for source, _ in self.reads), *self.overwritten)
        return [node for node in dict.fromkeys(needed) if node not in self.members]

    @property
    def only_checks(self) -> bool:
        return all(node.op == "require" for node in self.members)


def fuse(graph: Graph, donated: Collection[Node], enabled: bool = True) -> list[Kernel | Node]:
    """The kernels, and the scan nodes between them, in an order in which they can run."""
    fuser = _Fuser(graph, donated, enabled)
    for node in graph.nodes[len(graph.inputs) :]:
        if node in fuser.anchors:
            fuser.add(node)
    groups = sorted(set(fuser.groups.values()), key=lambda group: group.position)
    stored = {*graph.outputs, *graph.effects, *(node for group in groups for node in group.needs)}
    return [_kernel(group, stored) if group.family else next(iter(group.members)) for group in groups]


class _Fuser:
    def __init__(self, graph: Graph, donated: Collection[Node], enabled: bool) -> None:
        self.anchors = find_anchors(graph, enabled)
        self.enabled = enabled
        self.groups: dict[Node, _Group] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.reused = {*donated, *(node.args[0] for node in graph.nodes if node.op == "scatter")}

    def add(self, node: Node) -> None:
        if node.op == "pick":
            self.groups[node] = self.groups[node.args[0]]
            self.groups[node].members[node] = ()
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

    def _single(self, node: Node) -> _Group:
        position = len(self.groups)
        if node.op == "scan":
            return _Group(None, (), (), {node: ()}, [(arg, None) for arg in node.args], 0, position)
        spanned = {"reduce": 0, "scatter": 1}.get(node.op)
        axes = layouts.fresh(node.shape if spanned is None else node.args[spanned].shape)
        domain = layout = joined(axes)
        family: Family = "map"
        inner: Layout = ()
        starts = layouts.operands(node, domain)
        if node.op == "reduce":
            family, starts = "reduce", [(node.args[0], domain)]
            inner = joined(axes[axis] for axis in node["axes"])
            layout = tuple(axis for axis in domain if axis not in inner)
        elif node.op == "cumulate":
            family, inner = "cumulate", axes[node["axis"]]
        elif node.op == "contract":
            family = "contract"
        elif node.op == "scatter":
            starts = [(arg, joined(axes[: arg.ndim])) for arg in node.args[1:]]
        reads, operations = layouts.reads(starts, self.anchors.__contains__)
        reduced = {node: inner} if node.op == "reduce" else {}
        return _Group(family, domain, inner, {node: layout}, reads, operations, position, reduced)

    def _merge(self, host: _Group, guest: _Group) -> str | None:
        """Moves `guest` into `host`, or says why not."""
        if not self.enabled:
            return "fusion is disabled"
        if host.family is None or guest.family is None:
            return "a loop runs by itself"
        needs = {*host.needs, *guest.needs}
        if host.operations + guest.operations > _MOST_OPERATIONS or len(needs) > _MOST_BUFFERS:
            return "the kernel would be too large"
        touched = {*host.members, *guest.members, *(source for source, _ in host.reads + guest.reads)}
        if not touched.isdisjoint(host.overwritten + guest.overwritten):
            return "it would be overwritten while it is read"
        matching = _match_domains(host, guest)
        if isinstance(matching, str):
            return matching
        if refusal := _check_families(host, guest, matching):
            return refusal
        position = self._position(*sorted((host, guest), key=lambda group: group.position))
        if position is None:
            return "another kernel must run in between"

        for axis, parts in matching.items():
            axis.parts = parts
        host.domain = max(leaves(host.domain), leaves(guest.domain), key=len)
        if host.family == "map":
            host.family, host.inner = guest.family, guest.inner
        host.members |= guest.members
        host.reduced |= guest.reduced
        host.reads += guest.reads
        host.refusals |= guest.refusals
        host.operations += guest.operations
        host.position = position
        self.groups.update(dict.fromkeys(guest.members, host))
        return None

    def _position(self, early: _Group, late: _Group) -> int | None:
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


def _match_domains(host: _Group, guest: _Group) -> Matching | str:
    """Which axes of the host each axis of the guest is, or why there is no such matching."""
    links = [(host.members[source], at, source) for source, at in guest.reads if source in host.members]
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
    if not links and (not shares or "contract" in (host.family, guest.family)):
        return "they share nothing"
    ours, theirs = leaves(host.domain), leaves(guest.domain, matching)
    ours, theirs = tuple(a for a in ours if a not in theirs), tuple(a for a in theirs if a not in ours)
    found = extend(ours, theirs) if ours and theirs else matching
    return "their shapes differ" if found is None else found


def _check_families(host: _Group, guest: _Group, matching: Matching) -> str | None:
    """Whether one schedule can run both, if not why."""
    small, large = sorted((host, guest), key=lambda group: len(leaves(group.domain, matching)))
    extra = set(leaves(large.domain, matching)) - set(leaves(small.domain, matching))
    if extra:
        per_row = large.family == "reduce" and extra == set(leaves(large.inner, matching))
        # A check may be repeated, but must not be skipped for want of elements.
        repeatable = small.only_checks and all(sizes.at_most(1, axis.extent) for axis in extra)
        if small.family != "map" or not (per_row or repeatable):
            return (
                "all of it must be finished first" if small.family != "map" else "it is used many times over"
            )
    elif "map" not in (host.family, guest.family):
        if not host.family == guest.family == "reduce":
            return f"one kernel cannot both {host.family} and {guest.family}"
        if set(leaves(host.inner)) != set(leaves(guest.inner, matching)):
            return "they reduce over different axes"
    return None


def _kernel(group: _Group, stored: set[Node]) -> Kernel:
    assert group.family is not None
    domain = leaves(group.domain)
    inputs = tuple(group.needs)
    outputs = tuple(sorted((node for node in group.members if node in stored), key=lambda node: node.serial))
    places: dict[Node, set[Layout | None]] = defaultdict(set)
    for source, at in group.reads:
        places[source].add(None if at is None else leaves(at))
    in_step = {
        node: tuple(source for source in inputs if places[source] == {leaves(group.members[node])})
        for node in outputs
        if group.family in ("map", "contract") and node.op not in ("scatter", "require")
    }
    return Kernel(
        group.family,
        Graph(inputs, outputs),
        tuple(axis.extent for axis in domain),
        tuple(map(domain.index, leaves(group.inner))),
        {node: tuple(map(domain.index, leaves(at))) for node, at in group.members.items()},
        {node: tuple(map(domain.index, leaves(at))) for node, at in group.reduced.items()},
        in_step,
        tuple((node.location, why) for node, why in group.refusals.items() if node in inputs),
    )
