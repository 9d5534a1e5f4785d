"""Finds the work that widens quantised weights, so that it is done inside the contractions that read them.

Storing its result would undo the quantisation, so it is repeated instead: by each reader, and in each step
of a loop.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from enum import IntEnum

from tdsl.ir import Graph, Node, ancestors, control, prims, sizes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.formulas import op, positions
from tdsl.ir.shaping import squeezed
from tdsl.passes.integers import Cheapener

_CHEAP = 4  # the cost of the dearest operation that is repeated, but for those that cut fields out of words
_CUTS = ("shr", "and", "floordiv", "mod")
_TABLE = 4096  # entries of a table that codes look up
_MOST_PARTS = 16


class _Origin(IntEnum):
    """What a value's elements come from. Of two, the greater decides."""

    SHARED = 0  # positions, and what many elements share, such as a scale
    WORDS = 1  # stored integers, which may hold several codes each
    CODES = 2  # 8 bits or fewer
    WIDE = 3


def _origin(node: Node, args: list[_Origin]) -> _Origin:
    """WIDE for what is not worth computing again."""
    most = max(args, default=_Origin.SHARED)
    if node.op == "broadcast":
        return _Origin.SHARED if most is _Origin.WIDE else most
    if node.op == "gather":
        if _Origin.CODES in args and sizes.at_most(node.args[0].size, _TABLE):
            return _Origin.CODES
        if args[0] in (_Origin.WORDS, _Origin.CODES):
            # Some rows of an embedding are activations. Whole matrices, or all rows reordered, are weights.
            matrices = len(squeezed(node.shape[node.args[1].ndim :])) > 1
            some_rows = node.dtype.is_float and not matrices and node.size != node.args[0].size
            return _Origin.WIDE if some_rows and not node.dtype.is_byte else args[0]
        return _Origin.SHARED if sizes.at_most(4 * node.args[0].size, node.size) else _Origin.WIDE
    if node.op == "concat":
        return most if len(args) <= _MOST_PARTS else _Origin.WIDE
    dear = node.op in ELEMENTWISE and ELEMENTWISE[node.op].cost > _CHEAP and node.op not in _CUTS
    if dear or not node.primitive.inline:
        return _Origin.WIDE
    if most is _Origin.WORDS and node.primitive.pointwise:
        cuts = node.dtype.kind == "int" and (node.op in _CUTS or node.dtype.is_byte)
        return _Origin.CODES if cuts else most if node.dtype.kind == "int" else _Origin.WIDE
    return most


def _contracted(graph: Graph) -> set[Node]:
    """The values from which contractions, gathers and checks take elements, in this graph or in its loops."""
    found: set[Node] = set()
    for node in reversed(graph.nodes[len(graph.inputs) :]):
        if node.op == "scan":
            inside = _contracted(node["body"])
            pairs = list(zip(node.args, node["body"].inputs))[node["carries"] :]
            found.update(arg for arg, own in pairs if own in inside)
        elif node.primitive.contraction or (node in found and (node.primitive.inline or node.op == "concat")):
            found.update(node.args)
        elif node.op in ("gather", "require"):
            found.add(node.args[0])
    return found


def unpacking(graph: Graph) -> set[Node]:
    """The operations that make wide operands out of codes. What they read is stored, and is smaller."""
    origins: dict[Node, _Origin] = {}
    repeatable = set()
    for number, node in enumerate(graph.nodes):
        is_input = number < len(graph.inputs) or node.op == "pick"
        origin = _Origin.WIDE if is_input else _origin(node, [origins[arg] for arg in node.args])
        if origin is not _Origin.WIDE:
            repeatable.add(node)
        elif node.dtype.is_byte:
            origin = _Origin.CODES
        elif is_input and node.dtype.kind == "int":
            origin = _Origin.WORDS
        origins[node] = origin
    coded = {node for node in repeatable if origins[node] is _Origin.CODES}
    found = coded & _contracted(graph) if coded else coded
    for node in reversed(graph.nodes):
        if node in found:
            found.update(repeatable.intersection(node.args[: 1 if _picks_codes(node, origins) else None]))
    return found


def _picks_codes(node: Node, origins: dict[Node, _Origin]) -> bool:
    """Whether it is a gather whose indices only choose among the weights, as an expert's number does."""
    return node.op == "gather" and all(origins[index] is not _Origin.CODES for index in node.args[1:])


def keep_packed(graph: Graph) -> Graph:
    """Moves unpacking into the loops that read its result, and writes it in the form that fuses best."""
    found, cheapen = unpacking(graph), Cheapener()
    if not found and not any(node.op == "scan" for node in graph.nodes):
        return graph
    repeated: set[Node] = set()  # the counterparts of those found, with all that they are now made of

    def improve(old: Node, node: Node) -> Node:
        if node.op == "scan":
            return control.map_subgraphs(_taken_in(node, repeated), keep_packed)
        if old not in found:
            return node
        better = _selected(node) or cheapen(node)
        repeated.update(ancestors([better], stop=lambda other: other.serial < node.serial))
        return better

    return graph.rewrite(improve)


def _selected(node: Node) -> Node | None:
    """A stack as a choice among broadcasts, which share one load with no mask; a concat as one among pads."""
    if node.op not in ("pad", "concat"):
        return None
    axis, shape = node["axis"], node.shape
    place = positions(shape, axis)
    if node.op == "pad":
        if node.args[0].shape[axis] != 1 or node["skew"] != 0:
            return None
        lands = op("eq", place, prims.size_value(node["start"]))
        return op("where", lands, prims.broadcast(node.args[0], shape), node["value"])
    result = None
    for start, part in zip(prims.part_starts(node), node.args):
        single = part.shape[axis] == 1
        part = prims.broadcast(part, shape) if single else prims.pad_axis(part, axis, start, shape[axis])
        result = op("where", op("lt", place, prims.size_value(start)), result, part) if result else part
    return result


def _taken_in(loop: Node, repeated: Container[Node]) -> Node:
    """The scan that computes for itself those of its xs and consts that are `repeated`."""
    body = loop["body"]
    init, xs, consts = control.scan_parts(loop, loop.args)
    if not any(arg in repeated for arg in (*xs, *consts)):
        return loop
    kept = [x for x in xs if x not in repeated]
    counter = [prims.iota(loop["length"])] if len(kept) < len(xs) else []

    def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
        copies: dict[Node, Node] = {}
        for node in ancestors([*xs, *consts], stop=lambda node: node not in repeated):
            copies[node] = node.on(*(copies.get(arg, arg) for arg in node.args))
        given = dict(zip(kept, slices))
        sliced = (given.get(x) or prims.gather(copies[x], [0], slices[-1:]) for x in xs)
        return control.inline(body, [*carries, *sliced, *(copies.get(x, x) for x in consts)])

    made = control.scan(step, init, [*kept, *counter], loop["length"], loop["reverse"])
    return replace(made, params={**loop.params, **made.params})
