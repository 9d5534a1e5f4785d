"""Runs a row-wise chain in chunks, where it would store a product far larger than what goes in and out.

Linear + cross-entropy is one, with its gradient: the rows are independent, and each result is either small
for each row or a sum over them. A loop takes some rows at a time, fills in the first and adds up the second.
Work that needs such a sum before it can go on gets a further loop, which computes the product again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir import Graph, Hints, Node, Shape, Size, ancestors, at, control, prims, sizes
from tdsl.ir.formulas import op, other_axes, positions, spread, unpermute, zeros_like
from tdsl.passes.rowwise import Passage, Rows, passage

#: So many times wider than its depth, a product costs more to store than its share of the sums does.
_WIDE = 6


def chunk_rows(graph: Graph, hints: Hints) -> Graph:
    while True:
        chains = (_Chain(graph, node, hints) for node in graph.nodes if is_outsized(node, hints))
        chain = next((one for one in chains if one.ends and not any(map(one.is_large, one.ends))), None)
        if chain is None:
            return graph
        graph = chain.chunked()


def is_outsized(node: Node, hints: Hints) -> bool:
    """Whether it is a contraction whose result should never be stored whole."""
    if node.op != "contract" or node["batch"] or prims.is_transient(node) or control.is_runtime(node.size):
        return False
    rows, depth, width = map(sizes.product, _sides(node))
    return rows != 1 and not control.is_runtime(depth) and hints.ask(_exceeds_room, rows, depth, width)


def _sides(node: Node) -> tuple[Shape, Shape, Shape]:
    free = node.args[0].ndim - node["inner"]
    return node.shape[:free], node.args[0].shape[free:], node.shape[free:]


def _exceeds_room(hints: Hints, rows: Size, depth: Size, width: Size) -> bool:
    return hints(width) > _WIDE * hints(depth) and not _fits(hints, rows, width)


def _fits(hints: Hints, rows: Size, width: Size) -> bool:
    return 4 * hints(rows) * hints(width) <= hints.rates.room


def _is_wide(hints: Hints, each: Size, width: Size) -> bool:
    return 2 * hints(each) > hints(width)


def _chunk_length(rows: Size, width: Size, hints: Hints) -> int:
    """A known number of rows is shared out evenly, in whole tiles, so that the last chunk wastes little."""
    length = 2
    while hints.ask(_fits, 2 * length, width):
        length *= 2
    tile = min(length, hints.rates.tile)
    return -(-rows // (-(-rows // length) * tile)) * tile if isinstance(rows, int) else length


def _bare(x: Node) -> Node:
    return _bare(x.args[0]) if x.op in ("reshape", "permute") else x


class _Chain:
    """What follows from one product row by row. Its `ends` are what the rest of the graph reads."""

    def __init__(self, graph: Graph, product: Node, hints: Hints) -> None:
        self.graph, self.product, self.hints = graph, product, hints
        self.whole, _, columns = _sides(product)
        self.width = sizes.product(columns)
        first = Rows(range(len(self.whole)), (0,) * len(self.whole), self.whole)
        self.passages = {product: Passage(first, [first, None])}
        #: How many sums over the rows must be finished before each value that follows from the product.
        self.turns = {product: 0}
        for node in graph.nodes:
            self._follow(node)
        for node in [*self.passages][::-1]:  # what is small and leads to nothing large is better left outside
            large = any(map(self.is_large, (node, *node.args)))
            if not (
                large or self._is_stored_product(node) or any(self._reads(x, node) for x in graph.users[node])
            ):
                del self.passages[node]
        needed = {*graph.outputs, *graph.effects}
        self.ends = [
            x for x in self.passages if x in needed or not all(self._reads(u, x) for u in graph.users[x])
        ]

    def rows(self, node: Node) -> Rows | None:
        return self.passages[node].rows if node in self.passages else None

    def _follow(self, node: Node) -> None:
        if turns := [self.turns[x] for x in node.args if x in self.turns]:
            inside = [(n, rows) for n, x in enumerate(node.args) if (rows := self.rows(x))]
            found = passage(node, *inside[0], self.whole) if inside else None
            if found and all(found.operands[n] == rows for n, rows in inside):
                self.passages[node] = found
                turns += [self.turns[x] + 1 for x in node.args if x in self.turns and not self.rows(x)]
            self.turns[node] = max(turns)

    def _reads(self, user: Node, x: Node) -> bool:
        """Whether `user` takes `x` chunk by chunk."""
        return user in self.passages and self.rows(x) is not None

    def is_large(self, node: Node) -> bool:
        rows = self.rows(node)
        return bool(rows and self.hints.ask(_is_wide, sizes.product(rows.of(node.shape, 1)), self.width))

    def _is_stored_product(self, node: Node) -> bool:
        """Whether it only rounds or reshapes a row-wise product, which must not be stored twice."""
        while node.op in ("convert", "reshape") and node.dtype.itemsize <= node.args[0].dtype.itemsize:
            node = node.args[0]
        return node.op == "contract" and self.rows(node) is not None

    def chunked(self) -> Graph:
        done = {x: x for x in self.graph.inputs}

        def outside(roots: Sequence[Node]) -> None:
            for node in ancestors(roots, stop=done.__contains__):
                done[node] = node.on(*(done[arg] for arg in node.args))

        for turn in sorted({self.turns[x] for x in self.ends}):
            ends = [x for x in self.ends if self.turns[x] == turn]
            nodes = ancestors(ends, follow=lambda x: filter(self.rows, x.args))
            outside([arg for node in nodes for arg in node.args if not self.rows(arg)])
            with at(self.product.location):
                loop = self._loop(nodes, ends, done)
                done |= {x: control.pick(loop, n) for n, x in enumerate(ends)}
        outside([*self.graph.outputs, *self.graph.effects])
        return self.graph.renamed(done)

    def _loop(self, nodes: Sequence[Node], ends: Sequence[Node], done: dict[Node, Node]) -> Node:
        length = _chunk_length(sizes.product(self.whole), self.width, self.hints)
        steps = sizes.ceildiv(sizes.product(self.whole), length)
        summed = {_bare(x) for node in nodes if not self.rows(node) for x in node.args}

        def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
            chunk, made = _Chunk(slices[0], length, self.whole), dict[Node, Node]()
            for node in nodes:
                rows, operands = self.passages[node]
                with at(node.location):
                    args = [
                        made[x] if self.rows(x) else chunk.part(done[x], own)
                        for x, own in zip(node.args, operands)
                    ]
                    if node.op == "contract":  # a copy of a few rows spares each tile their masks
                        args = [
                            control.stored(x) if own and not self.rows(old) else x
                            for x, old, own in zip(args, node.args, operands)
                        ]
                    x = chunk.computed(node, args, self.passages[node])
                    made[node] = chunk.masked(x, rows) if rows and node in summed else x
            return [chunk.taken_in(whole, made[x], self.rows(x)) for whole, x in zip(carries, ends)], []

        return control.scan(step, [*map(zeros_like, ends)], [prims.iota(steps)], steps)


def _unflattened(numbers: Node, shape: Shape) -> list[Node]:
    found = list[Node]()
    for size in map(prims.size_value, shape[:0:-1]):
        found.insert(0, op("mod", numbers, size))
        numbers = op("floordiv", numbers, size)
    return [numbers, *found]


class _Chunk:
    """Some of the product's rows. Those that a value lacks read zeros, and are neither stored nor summed."""

    def __init__(self, number: Node, length: int, whole: Shape) -> None:
        self.length, self.whole = length, whole
        self.all = op("add", op("mul", number, length), prims.iota(length))
        self.copies: dict[Node, Node] = {}
        self.found: dict[tuple[Shape, Shape], tuple[Node, Node | None]] = {}

    def numbers(self, rows: Rows) -> tuple[Node, Node | None]:
        """Each row's number among `rows`, out of range if it has none; and which have, unless all do."""
        if (key := (rows.starts, rows.counts)) not in self.found:
            self.found[key] = self._numbers(*key)
        return self.found[key]

    def _numbers(self, starts: Shape, counts: Shape) -> tuple[Node, Node | None]:
        total = sizes.product(self.whole)
        exist = op("lt", self.all, prims.size_value(total))
        if counts == self.whole:
            return self.all, exist if sizes.exact_quotient(total, self.length) is None else None
        numbers = zeros_like(self.all)
        for index, start, count in zip(
            _unflattened(self.all, self.whole), starts, map(prims.size_value, counts)
        ):
            index = op("sub", index, prims.size_value(start))
            exist = op("and", exist, op("and", op("le", 0, index), op("lt", index, count)))
            numbers = op("add", op("mul", numbers, count), index)
        return op("where", exist, numbers, -1), exist

    def _copied(self, x: Node) -> Node:
        """`x`, with its views and elementwise work done in the loop, so that they are not stored for it."""

        def is_cheap(node: Node) -> bool:
            narrows = node.op == "convert" and node.dtype.itemsize < node.args[0].dtype.itemsize
            spans = node.primitive.view or node.size == x.size or not node.args
            return node.primitive.inline and spans and not narrows and not control.is_stored(node)

        for node in ancestors([x], stop=lambda node: node in self.copies or not is_cheap(node)):
            self.copies[node] = node.on(*(self.copies.get(arg, arg) for arg in node.args))
        return self.copies.get(x, x)

    def part(self, x: Node, rows: Rows | None) -> Node:
        x = self._copied(x)
        if rows is None:
            return x
        flat, first = prims.reshape(x, rows.of(x.shape, sizes.product(rows.counts))), rows.axes.start
        return unpermute(
            prims.gather(flat, [first], [self.numbers(rows)[0]]), [first, *other_axes(flat.ndim, [first])]
        )

    def masked(self, x: Node, rows: Rows, fill: float = 0) -> Node:
        exist = self.numbers(rows)[1]
        return x if exist is None else op("where", spread(exist, [rows.axes.start], x.shape), x, fill)

    def computed(self, node: Node, args: list[Node], passed: Passage) -> Node:
        params, rows, given = dict(node.params), passed.rows, passed.operands[0]
        if node.op == "contract":
            params["inner"] -= 0 if rows else node.args[0].ndim - args[0].ndim
        elif given and rows and node.op == "gather":
            picks = {given.in_chunk([a])[0]: i for a, i in zip(node["axes"], args[1:]) if a not in given.axes}
            picks[given.axes.start] = positions(args[1].shape, rows.axes.start)
            return prims.gather(args[0], [*picks], [*picks.values()])
        elif given and params.get("axis") in given.axes:
            return self.masked(args[0], given, node["value"]) if node.op == "pad" else args[0]
        elif given:
            params |= {name: given.in_chunk(params[name]) for name in {"axes", "order"} & params.keys()}
            params |= {name: given.in_chunk([params[name]])[0] for name in {"axis"} & params.keys()}
        return replace(
            node,
            args=tuple(args),
            shape=rows.of(node.shape, self.length) if rows else node.shape,
            params=params,
        )

    def taken_in(self, whole: Node, x: Node, rows: Rows | None) -> Node:
        if rows is None:
            return op("add", whole, x)
        x = prims.permute(x, [rows.axes.start, *other_axes(x.ndim, [rows.axes.start])])
        indices = _unflattened(self.numbers(rows)[0], rows.within(whole.shape))
        return prims.scatter(whole, x, rows.axes, indices, "set", True)
