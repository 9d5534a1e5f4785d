"""Decides which values are computed in one place, and which again wherever they are read.

The first kind are *anchors*. Fusion then gathers anchors into kernels, and stores one only if
another kernel reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tdsl.ir import Graph, Hints, Node, Size, ancestors, control
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.primitives import is_transient
from tdsl.ir.shaping import squeezed
from tdsl.ir.sizes import at_most, minimum, product
from tdsl.ir.windows import is_sliding
from tdsl.passes.unpacking import unpacking

_RECOMPUTE = 12  # the work, in additions, that a second reader repeats rather than loads
_IN_OPERAND = 16  # …that a contraction repeats for each tile of its other operand
_IN_BROADCAST = 40  # …that is repeated along a broadcast axis, once for each tile
_LARGEST = 128  # operations in one anchor's expression, which also bounds the depth of lowering
_SHORT = 32  # terms of a reduction that is computed wherever it is read
TAPS = 64  # …and of one that is computed only where it is stored


def _is_free(node: Node) -> bool:
    return node.primitive.view or (node.op == "barrier" and not control.is_stored(node))


def _keeps_rows(node: Node) -> bool:
    return node.primitive.pointwise or node.op in ("permute", "reshape", "barrier")


def runs_alone(node: Node) -> bool:
    """Whether it is a step by itself, which takes its arguments from memory."""
    return node.op == "scan" or node.primitive.library


@dataclass(frozen=True)
class _Cost:
    """What computing one element of a value takes, as far back as the anchors."""

    operations: int = 1
    work: int = 0
    loads: frozenset[Node] = frozenset()  # the anchors that it reads, but for those that are broadcast
    follows: bool = False  # whether it could be computed by the kernel of an anchor that it reads
    sources: frozenset[Node] = frozenset()
    transient: bool = False  # whether it holds a contraction
    inline: bool = False  # whether it can be computed wherever it is read
    reduces: bool = False  # whether it holds a short reduction
    traffic: int = 0  # the bytes of its loads, however often it reads one anchor

    @property
    def bytes(self) -> int:
        return sum(node.dtype.itemsize for node in self.loads)


def find_anchors(graph: Graph, fuse: bool, hints: Hints, given: Iterable[Node] = ()) -> set[Node]:
    """Those `given` and more. Without `fuse`, every operation is one."""
    anchors = {*graph.inputs, *graph.outputs, *graph.effects, *given}
    inputs, readers = set(graph.inputs), _count_readers(graph)
    streamed = _streamed(graph) if fuse else set()
    unpacked = unpacking(graph) if fuse else set()
    expressions: dict[Node, _Cost] = {}

    def read(node: Node) -> _Cost:
        if node not in anchors:
            return expressions[node]
        return _Cost(
            1,
            0,
            frozenset({node}),
            node.op not in ("pick", "concat") and node not in inputs and not runs_alone(node),
            frozenset({node}),
            traffic=node.dtype.itemsize,
        )

    def stays_inline(node: Node) -> bool:
        """Attention's scores are never stored, nor are the masks and biases that positions give.

        Nor is the wide form of quantised weights.
        """
        if (node not in streamed and node not in unpacked) or node in anchors:
            return False
        expression = expressions[node]
        small = expression.inline and node in unpacked if expression.bytes else True
        return expression.transient or (small and expression.operations <= 4 * _LARGEST)

    def anchor_behind_views(node: Node) -> None:
        """Anchors what the views that end in `node` show, and measures them again."""
        views = []
        while _is_free(node) and node not in anchors:
            views.append(node)
            node = node.args[0]
        anchors.add(node)
        for view in reversed(views):
            expressions[view] = _measure(view, [read(view.args[0])], hints)

    def repeated_in(product: Node, position: int) -> Node | None:
        """The value that this operand only moves, if computing it for each tile is dearer than storing it."""
        x = product.args[position]
        while x not in anchors and (_is_free(x) or x.op == "gather"):
            x = x.args[0]
        if x in anchors or stays_inline(x) or not expressions[x].traffic:
            return None
        cost, reads = expressions[x], _reads(product, position)
        rides = cost.follows and any(_domain(y) == x.size and read(y).follows for y in cost.sources)
        facts = x.size, x.dtype.itemsize, cost.work, cost.traffic, rides
        return x if hints.ask(_worth_storing, *reads, *facts) else None

    def overlapped(view: Node) -> Node | None:
        """What windows read, if an earlier kernel can do that work, and they overlap or it is an epilogue."""
        x = view
        while x not in anchors and _is_free(x):
            x = x.args[0]
        if x in anchors or x in streamed or x in unpacked or not expressions[x].follows:
            return None
        loads = expressions[x].loads
        is_epilogue = any(load.op == "contract" and readers[load] == 1 for load in loads)
        return x if loads and (is_epilogue or not at_most(view.size, x.size)) else None

    def anchor_operand(arg: Node, x: Node) -> None:
        anchors.add(x)
        for move in ancestors([arg], stop=anchors.__contains__):
            expressions[move] = _measure(move, [read(other) for other in move.args], hints)

    for node in graph.nodes[len(graph.inputs) :]:
        for position, arg in enumerate(node.args[:2] if node.primitive.contraction and fuse else ()):
            if x := repeated_in(node, position):
                anchor_operand(arg, x)
        if fuse and is_sliding(node) and (x := overlapped(node)):
            anchor_operand(node.args[0], x)
        for position, arg in enumerate(stored_arguments(node)):
            if _needs_buffer(node, position, read(arg)):
                anchors.add(arg)
            elif node in unpacked and arg not in unpacked and arg.dtype.is_byte and not read(arg).transient:
                anchor_behind_views(arg)  # what has just been quantised
            elif _too_dear(node, arg, read(arg)) and not stays_inline(arg):
                anchor_behind_views(arg)
        operations = _measure(node, [read(arg) for arg in node.args], hints).operations
        if operations > _LARGEST and node.op not in ("reduce", "concat") and not control.is_stored(node):
            anchors.update(x for x in node.args if read(x).operations > _LARGEST // 4 and not stays_inline(x))
        expression = expressions[node] = _measure(node, [read(arg) for arg in node.args], hints)
        if _is_free(node) or (node.primitive.inline and not node.args) or stays_inline(node):
            continue
        if fuse and _is_written_out(node, graph) and not expression.loads:
            continue
        dear = expression.work > _RECOMPUTE or expression.bytes > node.dtype.itemsize
        if not (fuse and expression.inline) or (readers[node] > 1 and dear and node.size != 1):
            anchors.add(node)
    return anchors - _only_starts(graph)


def _is_written_out(node: Node, graph: Graph) -> bool:
    if node.op != "reduce" or not all(map(control.is_stored, graph.users[node])):
        return False
    return at_most(product(node.args[0].shape[axis] for axis in node["axes"]), TAPS)


def _only_starts(graph: Graph) -> set[Node]:
    """The first values of carries that their loops make by themselves, and that nothing else reads."""
    scans = [node for node in graph.nodes if node.op == "scan"]
    starts = {x for scan in scans for x in scan.args} - {*graph.outputs}
    starts -= {x for scan in scans for x in stored_arguments(scan)}
    return {x for x in starts if all(user.op == "scan" for user in graph.users[x])}


def _streamed(graph: Graph) -> set[Node]:
    """Attention's scores and what they are made of, where only contractions read them in the end."""
    outputs = {*graph.outputs, *graph.inputs}
    reaching: set[Node] = set()  # read only by contractions, through elementwise work
    streamed: set[Node] = set()

    def all_users(node: Node, test: Callable[[Node], bool]) -> bool:
        return node not in outputs and bool(graph.users[node]) and all(map(test, graph.users[node]))

    def reaches(user: Node) -> bool:
        streams = user.primitive.contraction or user.op == "attend_statistic"
        return not is_transient(user) if streams else user in reaching and _keeps_rows(user)

    def is_fed(user: Node) -> bool:
        return node in user.args[2:] if user.op == "attend" else user in streamed and user.op != "contract"

    for node in reversed(graph.nodes):
        if all_users(node, reaches):
            reaching.add(node)
    for node in graph.nodes:
        if node in reaching and (is_transient(node) or (_keeps_rows(node) and streamed & {*node.args})):
            streamed.add(node)
    for node in reversed(graph.nodes):
        if node.primitive.inline and all_users(node, is_fed):
            streamed.add(node)
    return streamed


def _count_readers(graph: Graph) -> dict[Node, int]:
    """How many operations read each node, directly or through views."""
    readers: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        readers[node] = sum(max(readers[user], 1) if _is_free(user) else 1 for user in graph.users[node])
    return readers


def start_source(start: Node) -> tuple[Node, ...]:
    """What a loop reads to make the first value of a carry, which it fills or converts by itself."""
    return start.args if start.op in ("const", "convert") else (start,)


def sequence_views(x: Node) -> list[Node]:
    """What a loop reads for one of its xs, and then the views of that through which it does.

    Those are the ones that would need a copy: no kernel can store them as it computes their source.
    """
    chain = [x]
    while (
        chain[0].primitive.view and chain[0].params.get("order", [chain[0].ndim - 1])[-1] == chain[0].ndim - 1
    ):
        chain.insert(0, chain[0].args[0])
    pads = (place - 1 for place, view in enumerate(chain) if place and view.op == "pad")
    return chain[0 if chain[0].op in ("input", "pick") else next(pads, -1) :]


def stored_arguments(node: Node) -> list[Node]:
    if node.op != "scan":
        return list(node.args)
    starts, xs, consts = control.scan_parts(node, node.args)
    return [
        *(x for start in starts for x in start_source(start)),
        *(sequence_views(x)[0] for x in xs),
        *consts,
    ]


def _needs_buffer(node: Node, position: int, arg: _Cost) -> bool:
    if runs_alone(node):
        return True
    # A scatter overwrites its first argument, so what it reads from there must be read beforehand.
    return node.op == "scatter" and (position == 0 or node.args[0] in arg.sources)


def _too_dear(node: Node, arg: Node, expression: _Cost) -> bool:
    """Whether `node` would repeat more of the work behind `arg` than storing it costs."""
    if node.primitive.contraction:
        epilogue = expression.follows and expression.bytes > 0  # an outer product is larger than its sources
        return expression.work > _IN_OPERAND or (expression.work > 0 and epilogue)
    if node.op == "reduce":  # what follows from another reduction is best finished in its kernel
        after_reduction = any(source.op == "reduce" for source in expression.loads)
        return after_reduction and expression.follows and expression.bytes > arg.dtype.itemsize
    if node.op == "broadcast":
        dear = expression.reduces or (expression.work > _IN_BROADCAST and not expression.follows)
        finishes = expression.follows and any(x.op == "contract" for x in expression.loads)
        return (dear or (finishes and expression.work > _RECOMPUTE)) and arg.size != 1
    return False


def _domain(node: Node) -> Size:
    """The elements that its kernel could store something for, as it goes."""
    return node.args[0].size if node.op == "reduce" else node.size


def _reads(node: Node, position: int) -> tuple[Size, Size]:
    """The elements of a contraction's operand, and the rows or columns of the other that each meets."""
    (a, b), (batch, inner) = node.args[:2], (node["batch"], node["inner"])
    rows, columns = product(a.shape[batch : a.ndim - inner]), product(b.shape[batch + inner :])
    if position == 1:
        return b.size, rows
    # Attention keeps its queries on chip, but computed ones take registers that only a few rows leave.
    return a.size, minimum(rows, columns) if is_transient(node) else columns if node.op == "contract" else 1


def _worth_storing(
    hints: Hints, read: Size, others: Size, size: Size, itemsize: int, work: int, traffic: int, rides: bool
) -> bool:
    """Both sides are in bytes: what the tiles do beyond loading a stored value, and what storing it takes.

    A value that `rides` in an earlier kernel needs no loads and no launch of its own.
    """
    rates, tiles = hints.rates, -(-hints(others) // hints.rates.tile)
    staged = itemsize * rates.tensor_cores  # what is computed takes a further trip through shared memory
    repeated = hints(read) * tiles * (work / rates.additions + max(traffic - itemsize, 0) + staged)
    once = work / rates.additions + (itemsize if rides else traffic + itemsize)
    return repeated > hints(size) * once + rates.launch * (not rides)


def _at_most(hints: Hints, size: Size, limit: int) -> bool:
    return hints.range(size)[1] <= limit


def _terms(node: Node, hints: Hints) -> int:
    """How many terms a reduction has, if it is short; else 0."""
    count = product(node.args[0].shape[axis] for axis in node["axes"])
    if not hints.ask(_at_most, count, _SHORT):
        return 0
    return (
        count if isinstance(count, int) else next(2**n for n in range(6) if hints.ask(_at_most, count, 2**n))
    )


def _measure(node: Node, args: list[_Cost], hints: Hints) -> _Cost:
    args = list(dict(zip(node.args, args)).values())
    own = ELEMENTWISE[node.op].cost if node.op in ELEMENTWISE else int(not _is_free(node) and bool(args))
    loads = frozenset().union(*(arg.loads for arg in args if node.op != "broadcast"))
    # A short reduction over windows or broadcasts counts as elementwise work.
    terms = int(node.primitive.inline) if node.op != "reduce" or loads else _terms(node, hints)
    operations = (max(terms, 1) + 3) // 4 * (1 + sum(arg.operations for arg in args))
    traffic = sum(arg.traffic for arg in args[: 1 if node.op == "gather" else None])
    traffic *= node.op != "broadcast" or len(squeezed(node.args[0].shape)) > 1
    return _Cost(
        operations=operations,
        inline=terms > 0
        and not control.is_stored(node)
        and (node.op != "reduce" or operations <= 4 * _LARGEST),
        work=max(terms, 1) * (own + sum(arg.work for arg in args)),
        loads=loads,
        follows=not (node.primitive.along or node.op == "gather") and any(arg.follows for arg in args),
        sources=frozenset().union(*(arg.sources for arg in args)),
        reduces=node.op == "reduce" or any(arg.reduces for arg in args),
        traffic=traffic,
        transient=is_transient(node) or any(arg.transient for arg in args),
    )
