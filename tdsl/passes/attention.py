"""Finds attention in plain operations: weights that are a softmax, contracted along its axis.

A softmax has many spellings, so none is matched as such. The weights are read as exp(scores) times
a factor that is the same along each row, and the logarithm of that factor is worked out as a sum
of terms. Whatever was subtracted for safety cancels, and a softmax leaves minus the log-sum-exp.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from tdsl.ir import Graph, Node, control, prims
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.formulas import axis_before, constant_of, op, transposed
from tdsl.ir.shaping import squeezed

_LOG_SUM_EXP = "log-sum-exp"
_LONGEST = 64  # operations between the scores' contraction and the softmax, or in one factor
_CASTS = ("convert", "astype")

Terms = Counter[object]


def _plus(a: Terms, b: Terms, sign: int = 1) -> Terms:
    total = Counter(a)
    total.update({term: sign * count for term, count in b.items()})
    return Counter({term: count for term, count in total.items() if count})


def _bare(node: Node) -> Node:
    """`node` without what changes neither its values nor their order."""
    while node.op in ("stop_gradient", "convert", "reshape") and squeezed(node.shape) == squeezed(
        node.args[0].shape
    ):
        if node.op == "convert" and not node.args[0].dtype.is_float:
            break
        (node,) = node.args
    return node


class _RowReader:
    """Reads expressions over the rows along one axis."""

    def __init__(self, axis: int) -> None:
        self.axis = axis
        self.scores: Node | None = None
        self.sums: list[Node] = []  # of the scores and something per row
        self.budget = _LONGEST

    def per_row(self, node: Node) -> Node | None:
        """The one value for each row that `node` repeats."""
        rows = tuple(1 if axis == self.axis else size for axis, size in enumerate(node.shape))
        return node.args[0] if node.op == "broadcast" and node.args[0].shape == rows else None

    def exponent(self, node: Node) -> Terms | None:
        """For scores plus something per row, that something."""
        if node.op in ("sub", "add") and (row := self.per_row(node.args[1])):
            self.sums.append(node)
            rest = self.exponent(node.args[0]) if self.spend() else None
            return None if rest is None else _plus(rest, self.terms(row), -1 if node.op == "sub" else 1)
        self.scores = self.scores or node
        return Counter() if node is self.scores else None

    def factor(self, node: Node) -> Terms | None:
        """For exp(scores) times something per row, the logarithm of that something."""
        if node.op == "exp":
            return self.exponent(node.args[0])
        orders = {"div": [node.args], "mul": [node.args, node.args[::-1]]}.get(node.op, [])
        for x, other in orders if self.spend() else []:
            if (row := self.per_row(other)) and (rest := self.factor(x)) is not None:
                return _plus(rest, self.logarithm(row), -1 if node.op == "div" else 1)
        return None

    def terms(self, node: Node) -> Terms:
        node = _bare(node)
        if self.spend():
            if node.op in ("add", "sub"):
                return _plus(
                    self.terms(node.args[0]), self.terms(node.args[1]), -1 if node.op == "sub" else 1
                )
            if node.op == "log":
                return self.logarithm(node.args[0])
            if node.op == "where" and _tests_infinity(node.args[0], node.args[1]):  # logsumexp's special case
                return self.terms(node.args[2])
        return Counter([node])

    def logarithm(self, node: Node) -> Terms:
        node = _bare(node)
        if node.op == "div" and constant_of(node.args[0]) == 1 and self.spend():
            return _plus(Counter(), self.logarithm(node.args[1]), -1)
        summed = node.op == "reduce" and (node["kind"], node["axes"]) == ("sum", (self.axis,))
        if summed and (inner := self.factor(node.args[0])) is not None:
            return _plus(inner, Counter([_LOG_SUM_EXP]))
        return Counter([("log", node)])

    def spend(self) -> bool:
        self.budget -= 1
        return self.budget > 0


def _with_row_masks(scores: Node, sums: Collection[Node]) -> Node:
    """`scores` with what `sums` add to whole rows before anything made from the scores is subtracted.

    That would cancel in exact arithmetic, but a large mask absorbs the scores, and an infinite one is NaN.
    """
    for node in sorted(sums, key=lambda node: node.serial):
        if node.args[0] is scores and node.args[1] not in control.between([scores], [node.args[1]]):
            scores = node
    return scores


def _tests_infinity(condition: Node, x: Node) -> bool:
    """Whether `condition` is abs(x) == inf."""
    if condition.op != "eq" or constant_of(condition.args[1]) != math.inf:
        return False
    return condition.args[0].op == "abs" and condition.args[0].args[0] is x


@dataclass(frozen=True)
class _Match:
    product: Node
    side: int  # which of its operands the weights are
    scores: Node
    views: tuple[Node, ...]  # from the scores' shape to the operand's
    changes: tuple[tuple[Node, int], ...]  # what scales or drops weights, and their position in it


def _scaled_argument(node: Node) -> int | None:
    """The argument in which `node` is linear, if it only scales that or zeroes it, as dropout does."""
    if node.op == "where":
        return next((n for n in (1, 2) if constant_of(node.args[3 - n]) == 0), None)
    if node.op not in ("mul", "div"):
        return None
    reaches = [any(x.op == "exp" for x in _behind(arg, 6)) for arg in node.args]
    return 0 if reaches[0] else 1 if reaches[1] and node.op == "mul" else None


def _behind(node: Node, depth: int) -> list[Node]:
    follows = depth and (node.op in ELEMENTWISE or node.op in _CASTS)
    return [node, *(x for arg in node.args if follows for x in _behind(arg, depth - 1))]


def _match(product: Node, side: int, divisor: Node | None = None) -> _Match | None:
    """With a `divisor`, the weights need only become a softmax once they are divided by it."""
    weights = product.args[side]
    if product["inner"] != 1 or not product.dtype.is_float or any(arg.size == 0 for arg in product.args):
        return None
    axis: int | None = product["batch"] if side else weights.ndim - 1
    views: list[Node] = []
    while axis is not None and (weights.op in ("permute", "reshape") or _is_spare_cast(weights, product)):
        if weights.op not in _CASTS:
            views.insert(0, weights)
            axis = axis_before(weights, axis)
        (weights,) = weights.args
    if axis is None or control.is_runtime(*weights.shape, *product.shape):
        return None
    changes: list[tuple[Node, int]] = []
    while len(changes) < 4:
        rows = _RowReader(axis)
        factor = rows.factor(weights)
        if factor is not None and divisor is not None:
            factor = None if views else _plus(factor, rows.logarithm(divisor), -1)
        if factor == Counter({_LOG_SUM_EXP: -1}) and rows.scores is not None:
            if (rows.scores.dtype.itemsize == 8) != (product.dtype.itemsize == 8):
                return None  # attention keeps its scores and its sums in one dtype
            scores = _with_row_masks(rows.scores, rows.sums)
            return _Match(product, side, scores, tuple(views), tuple(changes))
        if _is_spare_cast(weights, product):
            (weights,) = weights.args
        elif (position := _scaled_argument(weights)) is not None:
            changes.insert(0, (weights, position))
            weights = weights.args[position]
        else:
            break
    return None


def _is_spare_cast(node: Node, product: Node) -> bool:
    """Whether `node` changes the weights' dtype, and rounds them no more than `product` would anyway."""
    kept = node.op == "convert" or node.dtype is product.dtype or node.dtype.itemsize > product.dtype.itemsize
    return node.op in _CASTS and node.args[0].dtype.is_float and node.dtype.is_float and kept


def _find(node: Node) -> _Match | None:
    if node.op == "contract":
        return _match(node, 0) or _match(node, 1)
    if node.op == "div" and node.args[0].op == "contract":  # (e @ v) / sum(e)
        product = node.args[0]
        divisor = _RowReader(product.ndim - 1).per_row(node.args[1])
        return _match(product, 0, divisor) if divisor and product.args[0].ndim == product.ndim else None
    return None


def _score_chain(scores: Node) -> list[Node]:
    """The operations between `scores` and the contractions that they are made from, those included."""
    chain = {scores: None}
    pending = [scores]
    while pending and len(chain) <= _LONGEST:
        node = pending.pop()
        if node.op in ELEMENTWISE or node.op in (*_CASTS, "permute", "reshape"):
            fresh = [arg for arg in node.args if arg not in chain]
            chain.update(dict.fromkeys(fresh))
            pending += fresh
    return [] if pending else list(chain)


def _masks_again(change: Node, position: int, scores: Node) -> bool:
    """Whether `change` zeroes just the weights whose scores were set to -inf, for the sake of empty rows."""

    def source(mask: Node) -> Node:
        return mask.args[0] if mask.op == "broadcast" else mask

    scores = _bare(scores)
    if (change.op, scores.op) != ("where", "where") or constant_of(scores.args[3 - position]) != -math.inf:
        return False
    first, second = source(scores.args[0]), source(change.args[0])
    return first is second or (
        first.op == second.op == "reshape" and (first.args, first.shape) == (second.args, second.shape)
    )


def _attend(match: _Match, new: Callable[[Node], Node]) -> Node:
    def viewed(x: Node) -> Node:
        for view in match.views:
            x = replace(view, args=(x,), dtype=x.dtype)
        return transposed(x, batch, 1) if match.side else x

    scores, values, batch = new(match.scores), new(match.product.args[1 - match.side]), match.product["batch"]
    scale = None
    for change, position in match.changes:
        scale = scale or prims.const(1, scores.shape, change.dtype)
        if _masks_again(change, position, match.scores):
            continue
        scale = change.on(
            *(prims.convert(scale, x.dtype) if n == position else new(x) for n, x in enumerate(change.args))
        )
    values = transposed(values, batch, values.ndim - batch - 1) if match.side else values
    weighted = viewed(scores)
    result = prims.attend(weighted, values, batch, scale and viewed(scale))
    return transposed(result, batch, weighted.ndim - batch - 1) if match.side else result


def recognise_attention(graph: Graph) -> Graph:
    """Runs before gradients are expanded, which would scatter the pattern."""
    matches = {node: match for node in graph.nodes if (match := _find(node))}
    if not matches:
        return graph
    scoring = {node for match in matches.values() for node in _score_chain(match.scores)}
    done = {node: node for node in graph.inputs}

    def change(old: Node, node: Node) -> Node:
        if old in matches:
            node = _attend(matches[old], done.__getitem__)
        elif old in scoring and node.op == "contract" and node.dtype.is_float:
            node = prims.transient(node)
        elif old in scoring and node.op == "div" and _is_uniform(node.args[1]):
            node = op("mul", node.args[0], op("div", 1, node.args[1]))  # one division, not one for each score
        done[old] = node
        return node

    return graph.rewrite(change)


def _is_uniform(node: Node) -> bool:
    known = constant_of(node)
    return (
        1e-30 < abs(known) < 1e30 if known is not None else node.op == "broadcast" and node.args[0].size == 1
    )
