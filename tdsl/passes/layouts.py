"""Tracks where a kernel reads each value, as a list of its axes in row-major order.

Reshapes, permutes and broadcasts only regroup, reorder and drop axes, splitting them where needed.
Any other access is irregular and has no layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tdsl.ir import Node, Size, shaping, sizes


@dataclass(eq=False)
class Factor:
    """An axis of a domain while it is fused; once split or matched with others, it stands for its `parts`."""

    extent: Size
    parts: Sequence[Factor] = ()


Layout = tuple[Factor, ...]
Matching = Mapping[Factor, Sequence[Factor]]


def leaves(axes: Iterable[Factor], matching: Matching | None = None) -> Layout:
    axes = tuple(axes)
    for axis in axes:
        if axis.parts or (matching and axis in matching):
            break
    else:
        return axes
    found = []
    pending = list(axes[::-1])
    while pending:
        axis = pending.pop()
        if parts := axis.parts or (matching or {}).get(axis):
            pending += parts[::-1]
        else:
            found.append(axis)
    return tuple(found)


def fresh(shape: Sequence[Size]) -> list[Layout]:
    return [() if size == 1 else (Factor(size),) for size in shape]


def joined(groups: Iterable[Layout]) -> Layout:
    return tuple(axis for group in groups for axis in group)


def regroup(layout: Layout, shape: Sequence[Size]) -> list[Layout] | None:
    """The axes that make up each size of `shape`, if they can be cut to fit."""
    pending = list(leaves(layout))[::-1]
    groups = []
    for needed in shape:
        group = []
        while needed != 1:
            if not pending:
                return None
            axis = pending.pop()
            rest = 1 if needed == axis.extent else sizes.exact_quotient(needed, axis.extent)
            if rest is None:
                if (low := sizes.exact_quotient(axis.extent, needed)) is None:
                    return None
                axis.parts = (Factor(needed), Factor(low))
                pending += axis.parts[::-1]
            else:
                group.append(axis)
                needed = rest
        groups.append(tuple(group))
    return None if pending else groups


def match(ours: Layout, theirs: Layout, matching: Matching, own: set[Factor]) -> Matching | None:
    """`matching`, extended so that `theirs` names the same places as `ours`; `own` axes stay as they are."""
    theirs = leaves(theirs, matching)
    groups = regroup(ours, [axis.extent for axis in theirs])
    if groups is None:
        return None
    extended = dict(matching)
    fixed = set(leaves(own))
    for axis, group in zip(theirs, groups):
        if leaves([axis]) != leaves(group):
            if not fixed.isdisjoint(leaves([axis])):
                return None
            extended[axis] = group
    return extended


def reads(
    starts: Iterable[tuple[Node, Layout | None]], is_source: Callable[[Node], bool]
) -> tuple[list[tuple[Node, Layout | None]], int]:
    """The sources behind `starts`, each with where it is read, and the number of operations on the way."""
    seen: set[tuple[Node, Layout | None]] = set()
    found = []
    pending = list(starts)
    while pending:
        access = pending.pop()
        if access not in seen:
            seen.add(access)
            if is_source(access[0]):
                found.append(access)
            else:
                pending += operands(*access)
    return found, len(seen)


def operands(node: Node, layout: Layout | None) -> list[tuple[Node, Layout | None]]:
    """Where `node`, computed at `layout`, reads each argument."""
    if node.primitive.pointwise or node.op in ("reshape", "barrier", "require", "cumulate") or not node.args:
        return [(arg, layout) for arg in node.args]
    regular = layout is not None and node.op in ("permute", "broadcast", "gather")
    groups = regroup(layout or (), node.shape) if regular else None
    x, *indices = node.args
    if groups is None:
        return [(arg, None) for arg in node.args]
    if node.op == "permute":
        return [(x, joined(groups[node["order"].index(axis)] for axis in range(x.ndim)))]
    if node.op == "broadcast":
        return [(x, joined(shaping.squeezed(x.shape, groups)))]
    return [(x, None), *((index, joined(groups[: index.ndim])) for index in indices)]


def shown(layout: Layout | None, node: Node) -> Layout | None:
    """Where a permute, a reshape or elementwise work has the elements of its argument at `layout`."""
    if layout is None or node.op != "permute":
        return layout
    groups = regroup(layout, node.args[0].shape)
    return None if groups is None else joined(groups[axis] for axis in node["order"])
