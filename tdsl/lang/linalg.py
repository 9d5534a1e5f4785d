"""Contractions: each labels the axes of its operands, and one routine turns labels into primitives."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any

import opt_einsum

from tdsl.ir import Hints, Node, Size, dtypes, prims
from tdsl.ir.errors import ShapeError
from tdsl.lang import operands, trace
from tdsl.lang.operands import as_node, describe, same_size, to_axes, to_axis
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation

__all__ = ["einsum", "matmul", "tensordot", "vecdot"]

Labels = list[Hashable]
#: Among this many operands the best order is searched for. That takes too long for more.
_SEARCHED = 10


def autocast(x: Node) -> Node:
    """`x` in the dtype that `torch.autocast` gives to the operands of contractions."""
    dtype = trace.current().autocast
    return prims.convert(x, dtype) if dtype and x.dtype.is_float and x.dtype is not dtypes.float64 else x


def contract(a: Tensor, b: Tensor, batch: int, inner: int) -> Tensor:
    """The primitive, on operands whose dtypes may differ."""
    left, right = (
        autocast(operands.need_kind(x, ["int", "float"], "a contraction")) for x in operands.promote(a, b)
    )
    if inner:
        return Tensor(prims.contract(left, right, batch, inner))
    # With nothing to add up this is a product, of operands that round as a contraction's do.
    left, right = prims.as_stored(left), prims.as_stored(right)
    columns = right.shape[batch:]
    right = prims.reshape(right, (*right.shape[:batch], *[1] * (left.ndim - batch), *columns))
    return Tensor(prims.reshape(left, (*left.shape, *[1] * len(columns)))) * Tensor(right)


def _arranged(x: Node, labels: Labels, wanted: Labels) -> Node:
    """`x` with its axes in the order `wanted`, and summed over the others."""
    x = prims.reduce("sum", x, [axis for axis, label in enumerate(labels) if label not in wanted])
    left = [label for label in labels if label in wanted]
    return prims.permute(x, [left.index(label) for label in wanted])


def _product(terms: Sequence[tuple[Node, Labels]], result: Labels, what: str) -> Tensor:
    """The sum of products. An axis of literal size 1 is dropped where another operand stretches it."""
    nodes = [node for node, _ in terms]
    extents: dict[Hashable, Size] = {}
    for node, labels in terms:
        for label, size in zip(labels, node.shape):
            if extents.setdefault(label, size) == 1:
                extents[label] = size
            elif size != 1:
                name = repr(label) if isinstance(label, str) else "a batch axis"
                extents[label] = same_size(extents[label], size, f"{what} needs one size for {name}", nodes)
    pending = []
    for node, labels in terms:
        labels = [label for label, size in zip(labels, node.shape) if size != 1 or extents[label] == 1]
        pending.append(_diagonal(prims.reshape(node, [extents[label] for label in labels]), labels))
    for group in _order([labels for _, labels in pending], result, extents):
        (a, mine), *others = [pending[i] for i in sorted(group)]
        pending = [term for i, term in enumerate(pending) if i not in group]
        while others:
            b, theirs = others.pop(0)
            needed = {*result, *(label for _, labels in pending + others for label in labels)}
            a, mine = _pair(a, mine, b, theirs, needed)
        pending.append((a, mine))
    return Tensor(_arranged(*pending[0], result))


def _order(terms: Sequence[Labels], result: Labels, extents: dict[Hashable, Size]) -> list[tuple[int, ...]]:
    """The operands to multiply at each step, whose product then comes last. Symbols have nominal sizes."""
    if len(terms) < 3:
        return [tuple(range(len(terms)))]
    letters = {label: opt_einsum.get_symbol(n) for n, label in enumerate(extents)}
    *texts, out = ("".join(map(letters.__getitem__, labels)) for labels in (*terms, result))
    # Among axes of 1, an outer product would seem to cost nothing.
    shapes = [tuple(max(Hints({})(extents[label]), 2) for label in labels) for labels in terms]
    search = "dp" if len(terms) <= _SEARCHED else "greedy"
    return opt_einsum.contract_path(f"{','.join(texts)}->{out}", *shapes, shapes=True, optimize=search)[0]


def _pair(a: Node, mine: Labels, b: Node, theirs: Labels, needed: set[Hashable]) -> tuple[Node, Labels]:
    """The product of two operands, summed over all but the `needed` labels."""
    batch = [label for label in mine if label in theirs and label in needed]
    inner = [label for label in mine if label in theirs and label not in needed]
    rows = [label for label in mine if label not in theirs and label in needed]
    columns = [label for label in theirs if label not in mine and label in needed]
    left, right = _arranged(a, mine, batch + rows + inner), _arranged(b, theirs, batch + inner + columns)
    return contract(Tensor(left), Tensor(right), len(batch), len(inner)).node, batch + rows + columns


def _diagonal(x: Node, labels: Labels) -> tuple[Node, Labels]:
    """`x` with one axis for each label."""
    for label in dict.fromkeys(labels):
        axes = [axis for axis, other in enumerate(labels) if other == label]
        if len(axes) > 1:
            x = prims.gather(x, axes, [prims.iota(x.shape[axes[0]])] * len(axes))
            labels = [label, *(other for other in labels if other != label)]
    return x, labels


def _batch(count: int) -> Labels:
    """Labels for leading axes, which line up from the right."""
    return list(range(-count, 0))


@operation
def matmul(x1: Any, x2: Any, /) -> Tensor:
    """The matrix product over the last two axes; the others broadcast."""
    a, b = (operands.need_rank(as_node(x), 1, "matmul") for x in (x1, x2))
    inner, given = a.shape[-1], b.shape[max(b.ndim - 2, 0)]
    advice = []
    if b.ndim > 1 and inner != given and inner == b.shape[-1]:
        advice = [f"{b.params.get('name', 'The right operand')}.{'T' if b.ndim == 2 else 'mT'} would fit."]
    same_size(inner, given, "matmul needs equal inner sizes", (a, b), *advice)
    rows: Labels = ["rows"] if a.ndim > 1 else []
    columns: Labels = ["columns"] if b.ndim > 1 else []
    terms = [(a, [*_batch(a.ndim - 2), *rows, "inner"]), (b, [*_batch(b.ndim - 2), "inner", *columns])]
    return _product(terms, _batch(max(a.ndim, b.ndim) - 2) + rows + columns, "matmul")


@operation
def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> Tensor:
    """The sum of products over `x1`'s last `axes` axes and `x2`'s first, or over a pair of lists of axes."""
    a, b = as_node(x1), as_node(x2)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) and axes >= 0 else operands.listed(axes)
    if len(pair) != 2 or len(operands.listed(pair[0])) != len(operands.listed(pair[1])):
        raise ShapeError._here(f"tensordot takes a count, or two lists of as many axes, not {axes}")
    mine, theirs = to_axes(pair[0], a.ndim), to_axes(pair[1], b.ndim)
    left: Labels = list(range(a.ndim))
    right: Labels = list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip(mine, theirs):
        same_size(a.shape[i], b.shape[j], f"tensordot needs axes {i} and {j} to be equal", (a, b))
        right[j] = i
    return _product(
        [(a, left), (b, right)], [label for label in left + right if label not in mine], "tensordot"
    )


@operation
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The dot products along `axis`; the other axes broadcast."""
    a, b = as_node(x1), as_node(x2)
    i, j = to_axis(axis, a.ndim), to_axis(axis, b.ndim)
    same_size(a.shape[i], b.shape[j], "vecdot needs vectors of one length", (a, b))
    left, right = _batch(a.ndim - 1), _batch(b.ndim - 1)
    left.insert(i, "inner")
    right.insert(j, "inner")
    return _product([(a, left), (b, right)], _batch(max(a.ndim, b.ndim) - 1), "vecdot")


def _labels(term: str, dots: int) -> Labels:
    before, found, after = term.partition("...")
    return [*before, *(_batch(dots) if found else []), *after]


@operation
def einsum(subscripts: str, /, *tensors: Any, optimize: Any = None) -> Tensor:
    """NumPy's Einstein summation. It picks the order of the products by itself, whatever `optimize` is."""
    nodes = [operands.need_kind(as_node(x), ["int", "float"], "einsum") for x in tensors]
    if len(nodes) > 2:  # or the order would decide where integers wrap round
        nodes = operands.promote(*map(Tensor, nodes))
    sides, arrow, out = str(subscripts).replace(" ", "").partition("->")
    texts = sides.split(",")

    def wrong(problem: str, *details: str) -> ShapeError:
        return ShapeError._here(f"einsum {subscripts!r} {problem}", *details)

    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text) for text in (*texts, out)):
        raise wrong("takes letters and at most one ... for each operand, as in 'ij,jk->ik'")
    if len(texts) != len(nodes):
        raise wrong(f"names {len(texts)} operands, but has {len(nodes)}")
    terms = [(node, _labels(text, node.ndim - len(text) + 3)) for node, text in zip(nodes, texts)]
    for text, (node, labels) in zip(texts, terms):
        if len(labels) != node.ndim:
            raise wrong(
                f"labels {len(labels)} axes with {text!r}, for a tensor of {node.ndim}", describe(node)
            )
    every = [label for _, labels in terms for label in labels]
    dots = len({label for label in every if isinstance(label, int)})
    once = sorted(label for label in every if isinstance(label, str) and every.count(label) == 1)
    result = _labels(out if arrow else "..." + "".join(once), dots)
    if len(set(result)) != len(result) or not set(result) <= set(every):
        raise wrong("needs each label of the result to be there once, and in some operand")
    return _product(terms, result, "einsum")
