"""Makes one kernel of a concat: a bundle in which each part is a map that fills its own place."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tdsl.ir import Graph, Hints, Node, Size, Sym, at, dtypes, prims, sizes
from tdsl.ir.kernel import Bundle, Fused, Member
from tdsl.passes import layouts

#: The parameters that are sizes, and that parts with one form may differ in.
_PLACES = ("start", "size")
_MOST_TERMS = 2  # a longer sum, such as that of the parts' lengths, is worked out once for each program


def joined(concat: Node, inputs: tuple[Node, ...]) -> Bundle:
    """`inputs` are the stored values from which the parts are computed."""
    stored = set(inputs).__contains__
    maps = [_map(concat, part, start, stored) for part, start in zip(concat.args, prims.part_starts(concat))]
    alike: dict[object, list[Fused]] = defaultdict(list)
    for one in maps:
        alike[_outline(one)].append(one)
    members = tuple(member for group in alike.values() for member in _members(group, concat))
    return Bundle("map", Graph(inputs, (concat,)), members, _typical(maps))


def _map(concat: Node, part: Node, start: Size, stored: Callable[[Node], bool]) -> Fused:
    domain = layouts.joined(layouts.fresh(part.shape))
    sources = tuple(dict.fromkeys(source for source, _ in layouts.reads([(part, domain)], stored)[0]))
    extents = tuple(axis.extent for axis in layouts.leaves(domain))
    placed = replace(concat, args=(part,), params={**concat.params, "start": start})
    return Fused("map", Graph(sources, (placed,)), extents, (), {placed: tuple(range(len(extents)))}, {})


def _typical(maps: Sequence[Fused]) -> Fused:
    """Half of the elements lie in parts that are no larger."""
    counts = {one: Hints({})(sizes.product(one.extents)) for one in maps}
    ordered, total = sorted(maps, key=counts.__getitem__), sum(counts.values())
    below = itertools.accumulate(counts[one] for one in ordered)
    return next(one for one, count in zip(ordered, below) if 2 * count >= total)


def _can_be_passed(node: Node) -> bool:
    """Whether it is a constant that a number passed by value gives exactly."""
    if node.op != "const" or node.dtype.is_narrow or node.dtype is dtypes.bool:
        return False
    return abs(node["value"]) < 2**63 and repr(node["value"]) != "-0.0"


def _outline(kernel: Fused) -> object:
    """All of a map but its sizes and the constants that can be passed."""
    numbers = {node: number for number, node in enumerate(kernel.graph.nodes)}
    rows: list[object] = [len(kernel.extents), *((x.dtype, x.ndim, x.by_value) for x in kernel.inputs)]
    for node in kernel.nodes:
        fixed = {} if _can_be_passed(node) else {k: v for k, v in node.params.items() if k not in _PLACES}
        stretched = (
            [a == 1 != b for a, b in zip(node.args[0].shape, node.shape)] if node.op == "broadcast" else []
        )
        rows.append((node.op, node.dtype, node.ndim, repr(fixed), *stretched, *map(numbers.get, node.args)))
    return tuple(rows)


def _common_factor(values: Sequence[Size]) -> Size:
    terms = [term for value in values for term in sizes.terms(value)]
    shared = set.intersection(*(set(atoms) for _, atoms in terms))
    return math.gcd(*(coefficient for coefficient, _ in terms)) * sizes.product(shared)


class _Unknowns:
    """Symbols for the sizes in which maps differ."""

    def __init__(self) -> None:
        self.symbols: dict[tuple[Size, ...], Sym] = {}

    def size(self, values: Sequence[Size]) -> Size:
        """What stands for each map's value. Common factors stay in sight, for alignment and for reshapes."""
        if len(set(values)) == 1 and len(sizes.terms(values[0])) <= _MOST_TERMS:
            return values[0]
        factor = _common_factor(values)
        rest = tuple(sizes.split_multiples(value, factor)[0] for value in values)
        if rest not in self.symbols:
            lows, highs = zip(*map(sizes.interval, rest))
            most = None if math.isinf(max(highs)) else int(max(highs))
            self.symbols[rest] = sizes.symbol(f"job size {len(self.symbols)}", min(lows), most)
        return factor * self.symbols[rest]

    def shape(self, shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
        return tuple(map(self.size, zip(*shapes)))


def _members(maps: Sequence[Fused], concat: Node) -> Iterator[Member]:
    """Maps of one outline share a form, so that their number adds no code."""
    first, unknowns = maps[0], _Unknowns()
    done: dict[Node, Node] = {}
    inputs: dict[Node, Sequence[Node | float]] = {}
    for nodes in zip(*(one.graph.nodes for one in maps)):
        node, shape = nodes[0], unknowns.shape([x.shape for x in nodes])
        if node in first.inputs:
            done[node] = prims.parameter(node.params.get("name", "part"), shape, node.dtype, node.by_value)
            inputs[done[node]] = nodes
        elif _can_be_passed(node) and len({x["value"] for x in nodes}) > 1:
            number = prims.parameter(
                "number", (), dtypes.float64 if node.dtype.is_float else dtypes.int64, True
            )
            with at(node.location):
                done[node] = prims.broadcast(prims.convert(number, node.dtype), shape)
            inputs[number] = [x["value"] for x in nodes]
        else:
            places = {
                name: unknowns.size([x[name] for x in nodes]) for name in _PLACES if name in node.params
            }
            args = tuple(done[arg] for arg in node.args)
            done[node] = replace(node, args=args, shape=shape, params={**node.params, **places})
    placed, extents = done[first.outputs[0]], unknowns.shape([one.extents for one in maps])
    layout = {placed: tuple(range(len(extents)))}
    form = Fused("map", Graph(tuple(inputs), (placed,)), extents, (), layout, {})
    for n, one in enumerate(maps):
        own = {symbol: values[n] for values, symbol in unknowns.symbols.items()}
        yield Member(one, form, own, (*(given[n] for given in inputs.values()), concat))
