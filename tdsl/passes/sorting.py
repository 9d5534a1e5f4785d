"""Turns `argsort` into work on integer keys, of which the library sees as few as can matter."""

from __future__ import annotations

from typing import TypeGuard

from tdsl.ir import Graph, Hints, Node, Size, control, dtypes, prims, sizes
from tdsl.ir.formulas import op, positions, unreduce
from tdsl.ir.sorting import LONGEST, argsort, last_value, least, ordinal, taken
from tdsl.passes.runtime_sizes import Padder, padding_rule

#: Up to this many results are found one by one, in a kernel.
_FEW = 8
#: A long row is sifted in blocks, of the first of these lengths that it is long enough for.
_BLOCKS = (256, 64, 16)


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
        for block in _BLOCKS:
            if hints.ask(_is_long, x.shape[-1], count, block):
                return _sifted(x, count, descending, block)
        return _first(ordinal(x, descending), count)

    return graph.rewrite(lowered) if control.contains(graph, "argsort") else graph


def _is_long(hints: Hints, length: Size, count: Size, block: int) -> bool:
    """Sifting looks at length / block leaders and count * block elements, and a leader costs more."""
    return 4 * hints(length) >= block * block * max(hints(count), 4)


def _is_few(count: Size) -> TypeGuard[int]:
    return isinstance(count, int) and count <= _FEW


def _sifted(x: Node, count: Size, descending: bool, block: int) -> Node:
    """The first `count` elements lie in the `count` blocks whose own first elements come first."""
    rows, last = x.shape[:-1], x.ndim - 1
    blocks = sizes.maximum(sizes.ceildiv(x.shape[last], block), count)
    x = prims.pad_axis(x, last, 0, blocks * block, fill=last_value(x.dtype, descending))
    x = prims.reshape(x, (*rows, blocks, block))
    if descending:  # a maximum treats NaN as this order does, and saves making a key of each element
        leaders = ordinal(prims.reduce("max", prims.convert(x, dtypes.widened(x.dtype)), [last + 1]), True)
    else:
        leaders = prims.reduce("min", ordinal(x), [last + 1])
    chosen = _first(leaders, count)
    if leaders.dtype is dtypes.int64 and not _is_few(count):
        chosen = least(chosen, count)
    keys = prims.gather(x, range(last + 1), [*(positions(chosen.shape, a) for a in range(last)), chosen])
    starts = unreduce(op("mul", chosen, block), [last + 1], keys.shape)
    places = op("add", starts, positions(keys.shape, last + 1))
    keys, places = (prims.reshape(one, (*rows, count * block)) for one in (keys, places))
    return _first(ordinal(keys, descending), count, places)


def _first(keys: Node, count: Size, given: Node | None = None) -> Node:
    """The places of the `count` least keys, the lower first among equals.

    They are counted along the row unless they are `given`, and then must rise for many keys of 64 bits.
    """
    places = given or positions(keys.shape, keys.ndim - 1)
    if _is_few(count):
        return _one_by_one(keys, prims.convert(places, dtypes.int32), count)
    if keys.dtype is dtypes.int64 or (count == keys.shape[-1] and not given):
        return taken(given, argsort(keys, count)) if given else argsort(keys, count)
    pairs = op("or", op("shl", prims.convert(keys, dtypes.int64), 32), places)
    return op("and", least(pairs, count), LONGEST)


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
