"""Sums a product over quantised weights in the order in which they are stored.

The terms are cut into groups that share a scale, the words of a group, and the fields of a word. The fields
are written out, so each word is loaded once, and no choice among its fields is left to make.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

from tdsl.codegen.geometry import slope
from tdsl.codegen.lower import Lowering
from tdsl.ir import Node, Size, ancestors, sizes
from tdsl.ir.tile import Axis, Value

_MOST_FIELDS = 8
_FEWEST_WORDS = 16  # of a group that fills vectors


def _codes(factors: Sequence[Value], along: Axis) -> list[Value]:
    """The loads of the largest buffer of integers or bytes."""
    loads = [x for x in ancestors(factors) if x.op == "load" and along in x.axes and len(x.axes) > 1]
    loads = [x for x in loads if (x.dtype.kind == "int" or x.dtype.is_byte) and isinstance(x.param.size, int)]
    return [x for x in loads if x.param is max(loads, key=lambda x: x.param.size * x.dtype.itemsize).param]


def _divisors(factors: Sequence[Value], k: Axis, depth: int) -> list[int]:
    """The numbers that its position is divided by, the least first."""
    indices = (x.param[0] for x in ancestors(factors) if x.op in ("index", "test"))
    pairs = (x.operands for index in indices for x in sizes.atoms(index) if x.kind in ("floordiv", "mod"))
    return sorted({by for x, by in pairs if x == k.index and isinstance(by, int) and depth % by == 0})


def sum_by_words(lowering: Lowering, node: Node, k: Axis) -> Value | None:
    """For a contraction whose tile has all the terms, if it has such weights."""
    build, factors, depth = lowering.builder, lowering.factors(node), k.extent
    if not isinstance(depth, int) or not 0 < depth <= k.tile or node["inner"] != 1 or not _codes(factors, k):
        return None
    divisors = _divisors(factors, k, depth)
    # The fields of a word, and how many terms apart they are.
    cuts = [(count, 1) for count in divisors if count <= _MOST_FIELDS]
    cuts += [(2, span // 2) for span in (*divisors, depth) if span > 2 and span % 2 == 0]
    group = max(divisors, default=depth)
    for fields, apart in [*([(1, 1)] if group < depth else []), *cuts]:
        words = group // fields if fields * apart <= group else group
        if words < _FEWEST_WORDS or (depth // fields) % words:
            words = depth // fields
        if words < 2:
            continue
        groups = depth // fields // words
        axes = [
            *([build.axis("group", groups, groups)] if groups > 1 else []),
            build.axis("word", words, words),
        ]
        word: Size = axes[-1].index + (axes[0].index * words if groups > 1 else 0)
        first = word // apart * fields * apart + word % apart
        pairs = [lowering.factors(node, k=(first + field * apart,)) for field in range(fields)]
        codes = _codes([*itertools.chain(*pairs)], axes[-1])
        if (
            len(codes) == 1
            and not codes[0].args[1:]
            and slope(codes[0].args[0].param[0], axes[-1].index) == 1
        ):
            wide = ([build.convert(x, node.dtype) for x in pair] for pair in pairs)
            total = reduce(
                lambda sum_, pair: build.op("fma", *pair, sum_), wide, build.op("mul", *next(wide))
            )
            return build.reduce("sum", total, axes)
    return None
