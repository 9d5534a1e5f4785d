"""Runs a row-wise chain in chunks, where it would store a product far larger than what goes in and out.

Linear + cross-entropy is one, with its gradient: the rows are independent, and each result is either small
for each row or a sum over them. A loop takes some rows at a time, fills in the first and adds up the second.
Work that needs such a sum before it can go on gets a further loop, which computes the product again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tdsl.ir import Graph, Hints, Node, Shape, Size, ancestors, at, control, prims, sizes
from tdsl.ir.formulas import counted_axis, op, positions, spread, zeros_like

#: So many times wider than its depth, a product costs more to store than its share of the sums does.
_WIDE = 6


class _Rows(NamedTuple):
    """The neighbouring axes of a value that count the rows. In a chunk they are one."""

    first: int
    end: int

    def of(self, shape: Shape, count: Size) -> Shape:
        return (*shape[: self.first], count, *shape[self.end :])

    def moved(self, axis: int) -> int:
        return axis if axis < self.first else axis - (self.end - self.first - 1)

    def meets(self, axes: Sequence[int]) -> int:
        return sum(self.first <= axis < self.end for axis in axes)

    def starting(self, first: int) -> _Rows:
        return _Rows(first, first + self.end - self.first)


def _reshaped(rows: _Rows, old: Shape, new: Shape) -> _Rows | None:
    cuts = [sizes.product(new[:n]) for n in range(len(new) + 1)]
    before, through = sizes.product(old[: rows.first]), sizes.product(old[: rows.end])
    if before not in cuts or through not in cuts or before == through:
        return None
    return _Rows(len(cuts) - 1 - cuts[::-1].index(before), cuts.index(through))


def _passed(node: Node, position: int, rows: _Rows) -> tuple[_Rows | None, list[_Rows | None]] | None:
    """Given the `rows` of one argument: those of the node, or None if it sums over them, and each argument's.

    It gives None for a node that mixes rows in another way.
    """
    x, count = node.args[position], rows.end - rows.first
    found: _Rows | None = rows
    if node.primitive.pointwise or node.op == "barrier":
        return rows, [rows] * len(node.args)
    if node.op == "reshape":
        found = _reshaped(rows, x.shape, node.shape)
    elif node.op == "permute":
        found = rows.starting(node["order"].index(rows.first))
        found = found if node["order"][found.first : found.end] == tuple(range(*rows)) else None
    elif node.op == "broadcast":
        found = rows if x.shape[rows.first : rows.end] == node.shape[rows.first : rows.end] else None
    elif node.op in ("slice", "pad", "cumulate"):
        found = None if rows.meets([node["axis"]]) or node.params.get("skew", 0) != 0 else rows
    elif node.op == "reduce":
        if rows.meets(node["axes"]) == count and node["kind"] == "sum" and node.dtype.is_float:
            return None, [rows]
        before = sum(axis < rows.first for axis in node["axes"])
        found = None if rows.meets(node["axes"]) else rows.starting(rows.first - before)
    elif node.op == "gather" and position == 0:
        return _picked(node, rows)
    elif node.op == "contract" and not node["batch"] and not prims.is_transient(node):
        return _multiplied(node, position, rows)
    else:
        return None
    return None if found is None else (found, [rows])


def _picked(node: Node, rows: _Rows) -> tuple[_Rows, list[_Rows | None]] | None:
    """A gather in which each row picks among its own elements."""
    x, *indices = node.args
    along = [
        counted_axis(indices[node["axes"].index(a)]) if a in node["axes"] else None for a in range(*rows)
    ]
    own = rows.starting(along[0] or 0)
    if along != list(range(*own)) or node.shape[own.first : own.end] != x.shape[rows.first : rows.end]:
        return None
    return own, [rows, *[own] * len(indices)]


def _multiplied(node: Node, position: int, rows: _Rows) -> tuple[_Rows | None, list[_Rows | None]] | None:
    inner, free = node["inner"], node.args[0].ndim - node["inner"]
    if position == 0 and rows.end <= free:
        return rows, [rows, None]
    if position == 1 and rows.first >= inner:
        return rows.starting(rows.first - inner + free), [None, rows]
    left = rows if position == 0 else rows.starting(rows.first + free)
    summed = left.first >= free and left.end <= free + inner
    return (None, [left, left.starting(left.first - free)]) if summed and node.dtype.is_float else None


def _sides(node: Node) -> tuple[Size, Size, Size]:
    a, free = node.args[0], node.args[0].ndim - node["inner"]
    return sizes.product(node.shape[:free]), sizes.product(a.shape[free:]), sizes.product(node.shape[free:])


def _exceeds_room(hints: Hints, rows: Size, depth: Size, width: Size) -> bool:
    return hints(width) > _WIDE * hints(depth) and 4 * hints(rows) * hints(width) > hints.rates.room


def is_outsized(node: Node, hints: Hints) -> bool:
    """Whether it is a contraction whose result should never be stored whole."""
    plain = node.op == "contract" and not node["batch"] and not prims.is_transient(node)
    return plain and not control.is_runtime(*node.shape) and hints.ask(_exceeds_room, *_sides(node))


def _fits(hints: Hints, count: int, width: Size) -> bool:
    return 4 * count * hints(width) <= hints.rates.room


def _chunk_length(rows: Size, width: Size, hints: Hints) -> int:
    """A known number of rows is shared out evenly, in whole tiles, so that the last chunk wastes little."""
    length = 2
    while hints.ask(_fits, 2 * length, width):
        length *= 2
    tile = min(length, 128)
    return -(-rows // (-(-rows // length) * tile)) * tile if isinstance(rows, int) else length


class _Chain:
    """What follows from one product row by row. Its `ends` are what the rest of the graph reads."""

    def __init__(self, graph: Graph, product: Node, hints: Hints) -> None:
        self.graph, self.product, self.hints = graph, product, hints
        self.count, _, self.width = _sides(product)
        first = _Rows(0, product.args[0].ndim - product["inner"])
        self.rows: dict[Node, _Rows | None] = {product: first}
        self.operands: dict[Node, list[_Rows | None]] = {product: [first, None]}
        #: How many sums over the rows must be finished before each value that follows from the product.
        self.turns: dict[Node, int] = {product: 0}
        for node in graph.nodes[graph.nodes.index(product) + 1 :]:
            self._follow(node)
        for node in reversed(graph.nodes):  # what is small and leads to nothing large is better left outside
            if node in self.rows and not (
                self._has_large_part(node) or self._narrows(node) or self._feeds(node)
            ):
                del self.rows[node]
        needed = {*graph.outputs, *graph.effects}
        self.ends = [
            x for x in self.rows if x in needed or not all(self._reads(u, x) for u in graph.users[x])
        ]

    def _follow(self, node: Node) -> None:
        if turns := [self.turns[x] for x in node.args if x in self.turns]:
            inside = [(n, rows) for n, x in enumerate(node.args) if (rows := self.rows.get(x))]
            found = _passed(node, *inside[0]) if inside else None
            if found and all(found[1][n] == rows for n, rows in inside):
                self.rows[node], self.operands[node] = found
                turns += [self.turns[x] + 1 for x in node.args if x in self.turns and not self.rows.get(x)]
            self.turns[node] = max(turns)

    def _reads(self, user: Node, x: Node) -> bool:
        return user in self.rows and self.rows[x] is not None

    def is_large(self, node: Node) -> bool:
        rows = self.rows.get(node)
        return bool(rows and self.hints.ask(_is_wide, sizes.product(rows.of(node.shape, 1)), self.width))

    def _has_large_part(self, node: Node) -> bool:
        return self.is_large(node) or any(map(self.is_large, node.args))

    def _feeds(self, node: Node) -> bool:
        return any(self._reads(user, node) for user in self.graph.users[node])

    def _narrows(self, node: Node) -> bool:
        """Whether it is what a row-wise product is stored as, which must not be stored twice."""
        x = node
        while x.op in ("convert", "reshape") and x.dtype.itemsize <= x.args[0].dtype.itemsize:
            x = x.args[0]
        return x.op == "contract" and self.rows.get(x) is not None

    def chunked(self) -> Graph:
        length, done = _chunk_length(self.count, self.width, self.hints), {x: x for x in self.graph.inputs}

        def outside(roots: Sequence[Node]) -> None:
            for node in ancestors(roots, stop=done.__contains__):
                done[node] = node.on(*(done[arg] for arg in node.args))

        for turn in sorted({self.turns[x] for x in self.ends}):
            ends = [x for x in self.ends if self.turns[x] == turn]
            nodes = ancestors(ends, follow=lambda x: [y for y in x.args if self.rows.get(y)])
            outside([arg for node in nodes for arg in node.args if not self.rows.get(arg)])
            with at(self.product.location):
                loop = self._loop(nodes, ends, done, length)
                done |= {x: control.pick(loop, n) for n, x in enumerate(ends)}
        outside([*self.graph.outputs, *self.graph.effects])
        return self.graph.renamed(done)

    def _loop(self, nodes: Sequence[Node], ends: Sequence[Node], done: dict[Node, Node], length: int) -> Node:
        steps = sizes.ceildiv(self.count, length)
        summed = {_bare(x) for node in nodes if self.rows[node] is None for x in node.args}

        def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
            chunk = _Chunk(slices[0], length, self.count)
            made: dict[Node, Node] = {}
            for node in nodes:
                given = zip(node.args, self.operands[node])
                args = [made[x] if self.rows.get(x) else chunk.part(done[x], rows) for x, rows in given]
                with at(node.location):
                    made[node] = chunk.computed(node, args, own := self.rows[node], self.operands[node])
                    made[node] = chunk.masked(made[node], own) if own and node in summed else made[node]
            return [chunk.taken_in(whole, made[x], self.rows[x]) for whole, x in zip(carries, ends)], []

        return control.scan(step, [*map(zeros_like, ends)], [prims.iota(steps)], steps)


def _bare(x: Node) -> Node:
    return _bare(x.args[0]) if x.op in ("reshape", "permute") else x


def _is_wide(hints: Hints, each: Size, width: Size) -> bool:
    return 2 * hints(each) > hints(width)


class _Chunk:
    """Some rows. Those past the last read zeros, are not stored, and are left out of sums."""

    def __init__(self, number: Node, length: int, count: Size) -> None:
        self.length = length
        self.numbers = op("add", op("mul", number, length), prims.iota(length))
        is_even = sizes.exact_quotient(count, length) is not None
        self.exist = None if is_even else op("lt", self.numbers, prims.size_value(count))
        self.copies: dict[Node, Node] = {}

    def _indices(self, shape: Shape) -> list[Node]:
        found, rest = list[Node](), self.numbers
        for size in reversed(shape[1:]):
            divisor = prims.size_value(size)
            found.insert(0, op("mod", rest, divisor))
            rest = op("floordiv", rest, divisor)
        return [rest, *found]

    def _copied(self, x: Node) -> Node:
        """`x`, with its cheap operations made again in the loop, so that they are not stored for it."""

        def is_cheap(node: Node) -> bool:
            narrows = node.op == "convert" and node.dtype.itemsize < node.args[0].dtype.itemsize
            return (
                node.primitive.inline
                and not narrows
                and (node.primitive.view or node.size == x.size or not node.args)
            )

        for node in ancestors([x], stop=lambda node: node in self.copies or not is_cheap(node)):
            self.copies[node] = node.on(*(self.copies.get(arg, arg) for arg in node.args))
        return self.copies.get(x, x)

    def part(self, x: Node, rows: _Rows | None) -> Node:
        x = self._copied(x)
        if rows is None:
            return x
        found = prims.gather(
            prims.reshape(x, rows.of(x.shape, sizes.product(x.shape[slice(*rows)]))),
            [rows.first],
            [self.numbers],
        )
        return prims.permute(found, [*range(1, rows.first + 1), 0, *range(rows.first + 1, found.ndim)])

    def masked(self, x: Node, rows: _Rows) -> Node:
        return x if self.exist is None else op("where", spread(self.exist, [rows.first], x.shape), x, 0)

    def computed(
        self, node: Node, args: list[Node], rows: _Rows | None, given: Sequence[_Rows | None]
    ) -> Node:
        params, first = dict(node.params), given[0]
        if node.op == "contract":
            params["inner"] -= node.args[0].ndim - args[0].ndim if rows is None else 0
        elif first is not None and rows is not None and node.op == "gather":
            kept = [(first.moved(a), i) for a, i in zip(node["axes"], args[1:]) if not first.meets([a])]
            axes, indices = zip((first.first, positions(args[1].shape, rows.first)), *kept)
            return prims.gather(args[0], axes, indices)
        elif first is not None:
            for name in {"axes", "order"} & params.keys():
                params[name] = tuple(
                    first.moved(a) if a != first.first else a
                    for a in params[name]
                    if not first.first < a < first.end
                )
            if "axis" in params:
                params["axis"] = first.moved(params["axis"])
        shape = rows.of(node.shape, self.length) if rows else node.shape
        return replace(node, args=tuple(args), shape=shape, params=params)

    def taken_in(self, whole: Node, x: Node, rows: _Rows | None) -> Node:
        if rows is None:
            return op("add", whole, x)
        x = prims.permute(x, [rows.first, *range(rows.first), *range(rows.first + 1, x.ndim)])
        return prims.scatter(whole, x, range(*rows), self._indices(whole.shape[slice(*rows)]), "set", True)


def chunk_rows(graph: Graph, hints: Hints) -> Graph:
    while True:
        outsized = (_Chain(graph, node, hints) for node in graph.nodes if is_outsized(node, hints))
        chain = next((one for one in outsized if one.ends and not any(map(one.is_large, one.ends))), None)
        if chain is None:
            return graph
        graph = chain.chunked()
