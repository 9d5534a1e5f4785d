"""Turns `argsort` into work on integer keys, of which the library sees as few as can matter."""

from __future__ import annotations

from collections.abc import Callable

from tdsl.ir import Graph, Hints, Node, Size, control, dtypes, prims, sizes
from tdsl.ir.formulas import op, positions, unreduce
from tdsl.ir.sorting import LONGEST, argsort, last_value, least, ordinal, taken
from tdsl.passes.runtime_sizes import Padder, padding_rule

#: Up to this many results are found one by one, in a kernel.
_FEW = 8
#: A long row is sifted in blocks of this many elements.
_BLOCK = 32


padding_rule("least")(Padder.as_it_is)  # none is made until the sizes are padded


@padding_rule("argsort")
def _padded(padder: Padder, old: Node, x: Node) -> Node:
    """The surplus loses every tie, as it comes last."""
    (own,), last = old.args, x.ndim - 1
    x = padder.masked(x, own.shape, [last], last_value(x.dtype, old["descending"]))
    whole = padder.as_it_is(old, x)
    count = sizes.minimum(whole.shape[last], x.shape[last])
    return prims.pad_axis(argsort(x, count, old["descending"]), last, 0, whole.shape[last])


def lower_sorts(graph: Graph, hints: Hints) -> Graph:
    def lowered(old: Node, node: Node) -> Node:
        if node.op != "argsort" or sizes.at_most(LONGEST + 1, node.args[0].shape[-1]):
            return node
        (x,), count, descending = node.args, node.shape[-1], node["descending"]
        if count == 0:
            return prims.const(0, node.shape, node.dtype)
        if hints.ask(_is_long, x.shape[-1], count):
            return _sifted(x, count, descending)
        return _first_of_all(ordinal(x, descending), count)

    return graph.rewrite(lowered) if control.contains(graph, "argsort") else graph


def _is_long(hints: Hints, length: Size, count: Size) -> bool:
    return length != count and hints(length) >= 4 * _BLOCK * max(hints(count), 4)


def _sifted(x: Node, count: Size, descending: bool) -> Node:
    """The first `count` elements lie in the `count` blocks whose own first elements come first."""
    rows, last = x.shape[:-1], x.ndim - 1
    blocks = sizes.ceildiv(x.shape[last], _BLOCK)
    kept = count if _is_few(count) else sizes.minimum(count, blocks)
    blocks = sizes.maximum(blocks, count) if _is_few(count) else blocks
    x = prims.pad_axis(x, last, 0, blocks * _BLOCK, fill=last_value(x.dtype, descending))
    leaders = prims.reduce("min", ordinal(prims.reshape(x, (*rows, blocks, _BLOCK)), descending), [x.ndim])
    shape = (*rows, kept, _BLOCK)
    starts = unreduce(op("mul", _first_of_all(leaders, kept), _BLOCK), [x.ndim], shape)
    places = prims.reshape(op("add", starts, positions(shape, x.ndim)), (*rows, kept * _BLOCK))

    def keys_at(places: Node) -> Node:
        return ordinal(taken(x, places), descending)

    return _first(keys_at(places), places, count, keys_at)


def _is_few(count: Size) -> bool:
    return isinstance(count, int) and count <= _FEW


def _first_of_all(keys: Node, count: Size) -> Node:
    if count == keys.shape[-1] and not _is_few(count):
        return argsort(keys, count)
    return _first(keys, positions(keys.shape, keys.ndim - 1), count, lambda places: taken(keys, places))


def _first(keys: Node, places: Node, count: Size, keys_at: Callable[[Node], Node]) -> Node:
    """The `places` of the `count` least keys. Of equal keys, that with the lower place comes first."""
    last = keys.ndim - 1
    if isinstance(count, int) and _is_few(count):
        return _one_by_one(keys, prims.convert(places, dtypes.int32), count)
    if keys.dtype is dtypes.int32:
        pairs = op("or", op("shl", prims.convert(keys, dtypes.int64), 32), places)
        return op("and", least(pairs, count), LONGEST)
    # No place fits beside these keys, so the last that is wanted is found first, and the rest compared with it.
    cut = unreduce(prims.reduce("max", least(keys, count), [last]), [last], keys.shape)
    above, below = (prims.convert(op("lt", *pair), dtypes.int32) for pair in ((cut, keys), (keys, cut)))
    chosen = _first(op("sub", above, below), places, count, keys_at)
    return taken(chosen, argsort(keys_at(chosen), count))


def _one_by_one(keys: Node, places: Node, count: int) -> Node:
    """Each is the first of those that come after the one before."""
    last, shape = [keys.ndim - 1], (*keys.shape[:-1], count)
    left, result = prims.const(True, keys.shape, dtypes.bool), prims.const(0, shape, places.dtype)
    for rank in range(count):
        best = prims.reduce("min", op("where", left, keys, last_value(keys.dtype, False)), last)
        best = unreduce(best, last, keys.shape)
        tied = op("eq", keys, best)
        place = prims.reduce("min", op("where", op("and", tied, left), places, LONGEST), last)
        later = op("lt", unreduce(place, last, keys.shape), places)
        left = op("or", op("lt", best, keys), op("and", tied, later))
        result = op("where", op("eq", positions(shape, *last), rank), unreduce(place, last, shape), result)
    return prims.convert(result, dtypes.int64)
