"""Decides which values are computed in one place, and which again wherever they are read.

The first kind are *anchors*. Fusion then gathers anchors into kernels, and stores one only if
another kernel reads it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.graph import Graph, Node
from tdsl.ir.primitives import CONTRACTIONS, VIEWS, is_transient

_RECOMPUTE = 12  # the work, in additions, that a second reader repeats rather than loads
_IN_OPERAND = 16  # …that a contraction repeats for each tile of its other operand
_IN_BROADCAST = 40  # …that is repeated along a broadcast axis, once for each tile
_LARGEST = 128  # operations in one anchor's expression, which also bounds the depth of lowering
_UNROLLED = 32  # elements in a reduction that is written out term by term

_STREAMING = CONTRACTIONS | {"attend_statistic"}
_POINTWISE = {*ELEMENTWISE, "convert", "permute", "reshape", "barrier"}
_FREE = VIEWS | {"barrier"}
_INLINE = _FREE | {*ELEMENTWISE, "const", "iota", "size", "convert", "bitcast", "gather"}


@dataclass(frozen=True)
class _Expression:
    """What computing one element of a value takes, as far back as the anchors."""

    operations: int = 1
    work: int = 0
    loads: frozenset[Node] = frozenset()  # the anchors that it reads, but for those that are broadcast
    follows: bool = False  # whether it could be computed by the kernel of an anchor that it reads
    sources: frozenset[Node] = frozenset()
    transient: bool = False  # whether it holds a contraction

    @property
    def bytes(self) -> int:
        return sum(node.dtype.itemsize for node in self.loads)


def find_anchors(graph: Graph, fuse: bool) -> set[Node]:
    """Without `fuse`, every operation is one."""
    anchors = {*graph.inputs, *graph.outputs, *graph.effects}
    readers = _count_readers(graph)
    streamed = _streamed(graph) if fuse else set()
    expressions: dict[Node, _Expression] = {}

    def read(node: Node) -> _Expression:
        if node not in anchors:
            return expressions[node]
        return _Expression(1, 0, frozenset({node}), node.op not in ("input", "pick"), frozenset({node}))

    def stays_inline(node: Node) -> bool:
        """Attention's scores are never stored, nor are the masks and biases that positions give."""
        if node not in streamed or node in anchors:
            return False
        expression = expressions[node]
        return expression.transient or (not expression.bytes and expression.operations <= 4 * _LARGEST)

    def anchor_behind_views(node: Node) -> None:
        """Anchors what the views that end in `node` show, and measures them again."""
        views = []
        while node.op in _FREE and node not in anchors:
            views.append(node)
            node = node.args[0]
        anchors.add(node)
        for view in reversed(views):
            expressions[view] = _measure(view, [read(view.args[0])])

    for node in graph.nodes[len(graph.inputs) :]:
        for position, arg in enumerate(stored_arguments(node) if node.op == "scan" else node.args):
            if _needs_buffer(node, position, read(arg)):
                anchors.add(arg)
            elif _too_dear(node, arg, read(arg)) and not stays_inline(arg):
                anchor_behind_views(arg)
        if _measure(node, [read(arg) for arg in node.args]).operations > _LARGEST and node.op != "reduce":
            anchors.update(x for x in node.args if read(x).operations > _LARGEST // 4 and not stays_inline(x))
        expression = expressions[node] = _measure(node, [read(arg) for arg in node.args])
        if node.op in _FREE or (node.op in _INLINE and not node.args) or stays_inline(node):
            continue
        dear = expression.work > _RECOMPUTE or expression.bytes > node.dtype.itemsize
        if not (fuse and _can_inline(node, expression)) or (readers[node] > 1 and dear and node.size != 1):
            anchors.add(node)
    return anchors - _only_starts(graph)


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
        return not is_transient(user) if user.op in _STREAMING else user in reaching and user.op in _POINTWISE

    def is_fed(user: Node) -> bool:
        return node in user.args[2:] if user.op == "attend" else user in streamed and user.op != "contract"

    for node in reversed(graph.nodes):
        if all_users(node, reaches):
            reaching.add(node)
    for node in graph.nodes:
        if node in reaching and (is_transient(node) or (node.op in _POINTWISE and streamed & {*node.args})):
            streamed.add(node)
    for node in reversed(graph.nodes):
        if node.op in _INLINE and all_users(node, is_fed):
            streamed.add(node)
    return streamed


def _count_readers(graph: Graph) -> dict[Node, int]:
    """How many operations read each node, directly or through views."""
    readers: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        readers[node] = sum(max(readers[user], 1) if user.op in _FREE else 1 for user in graph.users[node])
    return readers


def start_source(start: Node) -> tuple[Node, ...]:
    """What a loop reads to make the first value of a carry, which it fills or converts by itself."""
    return start.args if start.op in ("const", "convert") else (start,)


def stored_arguments(scan: Node) -> list[Node]:
    starts, rest = scan.args[: scan["carries"]], scan.args[scan["carries"] :]
    return [*(source for start in starts for source in start_source(start)), *rest]


def _needs_buffer(node: Node, position: int, arg: _Expression) -> bool:
    if node.op == "scan":
        return True
    # A scatter overwrites its first argument, so what it reads from there must be read beforehand.
    return node.op == "scatter" and (position == 0 or node.args[0] in arg.sources)


def _too_dear(node: Node, arg: Node, expression: _Expression) -> bool:
    """Whether `node` would repeat more of the work behind `arg` than storing it costs."""
    if node.op in CONTRACTIONS:
        return expression.work > _IN_OPERAND or (expression.work > 0 and expression.follows)
    if node.op == "reduce":  # what follows from another reduction is best finished in its kernel
        after_reduction = any(source.op == "reduce" for source in expression.loads)
        return after_reduction and expression.follows and expression.bytes > arg.dtype.itemsize
    if node.op == "broadcast":
        return expression.work > _IN_BROADCAST and arg.size != 1 and not expression.follows
    return False


def _terms(node: Node) -> int:
    """How many times an operation reads its argument for one element, if that is a small number."""
    if node.op != "reduce":
        return 1
    count = 1
    for axis in node["axes"]:
        size = node.args[0].shape[axis]
        count *= size if isinstance(size, int) else _LARGEST
    return count


def _can_inline(node: Node, expression: _Expression) -> bool:
    """A short reduction over windows or broadcasts counts as elementwise work."""
    if node.op == "reduce":
        return (
            0 < _terms(node) <= _UNROLLED and not expression.bytes and expression.operations <= 4 * _LARGEST
        )
    return node.op in _INLINE


def _measure(node: Node, args: list[_Expression]) -> _Expression:
    args = list(dict(zip(node.args, args)).values())
    own = ELEMENTWISE[node.op].cost if node.op in ELEMENTWISE else int(node.op not in _FREE and bool(args))
    return _Expression(
        operations=(_terms(node) + 3) // 4 * (1 + sum(arg.operations for arg in args)),
        work=_terms(node) * (own + sum(arg.work for arg in args)),
        loads=frozenset().union(*(arg.loads for arg in args if node.op != "broadcast")),
        follows=node.op not in ("slice", "pad", "gather", "reduce") and any(arg.follows for arg in args),
        sources=frozenset().union(*(arg.sources for arg in args)),
        transient=is_transient(node) or any(arg.transient for arg in args),
    )
