"""Makes integer work cheaper, where masks, shifts and dtypes bound its values."""

from __future__ import annotations

import numpy as np

from tdsl.ir import DType, Node, ancestors, dtypes, prims, sizes
from tdsl.ir.formulas import constant_of, op
from tdsl.ir.sizes import Interval

#: Their results in 32 bits are those in 64, if the operands and the result fit.
_ANY_WIDTH = ("add", "sub", "mul", "and", "or", "xor", "shr", "where", "maximum", "minimum", "lt", "le")


def _limits(dtype: DType) -> Interval:
    return (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max) if dtype.kind == "int" else (0, 1)


def _fits(bounds: Interval, dtype: DType) -> bool:
    return _limits(dtype)[0] <= bounds[0] and bounds[1] <= _limits(dtype)[1]


def _enclosed(node: Node, args: list[Interval]) -> Interval | None:
    """The values of `node`, were its dtype wide enough, from those of its arguments."""
    if node.op == "const":
        return node["value"], node["value"]
    if node.op == "iota":
        return 0, max(sizes.interval(node.size)[1] - 1, 0)
    if node.primitive.view or node.op in ("convert", "astype", "gather"):
        fill = [node.params.get("value", 0)] if node.op in ("pad", "gather") else []
        return min([args[0][0], *fill]), max([args[0][1], *fill])
    if len(args) < 2:
        return None
    (a, b), (c, d) = args[-2:]
    if node.op == "and" and max(a, c) >= 0:
        return (min(a, c) if node.dtype is dtypes.bool else 0), min(y for x, y in args if x >= 0)
    if node.op in ("or", "xor") and min(a, c) >= 0:
        return 0, 2 ** int(max(b, d)).bit_length() - 1
    if node.op == "shr":
        least = int(c) if 0 <= c < 64 else 0
        return min(int(a) >> least, 0), max(int(b) >> least, -1 if a < 0 else 0)
    if node.op in ("lt", "le"):
        return (b < c, a < d) if node.op == "lt" else (b <= c, a <= d)
    products = a * c, a * d, b * c, b * d
    return {
        "add": (a + c, b + d),
        "sub": (a - d, b - c),
        "mul": (min(products), max(products)),
        "where": (min(a, c), max(b, d)),
        "maximum": (max(a, c), max(b, d)),
        "minimum": (min(a, c), min(b, d)),
    }.get(node.op)


class Cheapener:
    """Gives for each node an equal one."""

    def __init__(self) -> None:
        self.known: dict[Node, Interval] = {}

    def bounds(self, value: Node) -> Interval:
        def is_whole(node: Node) -> bool:
            return node.primitive.inline and not any(x.dtype.is_float for x in node.args)

        for node in ancestors([value], self.known.__contains__, lambda x: x.args if is_whole(x) else ()):
            found = _enclosed(node, [self.known[x] for x in node.args]) if is_whole(node) else None
            self.known[node] = found if found and _fits(found, node.dtype) else _limits(node.dtype)
        return self.known[value]

    def __call__(self, node: Node) -> Node:
        if node.op == "where" and (choice := constant_of(node.args[0])) is not None:
            return node.args[1 if choice else 2]
        if not node.primitive.pointwise or any(x.dtype.is_float for x in (node, *node.args)):
            return node
        if node.op in ("floordiv", "mod") and (n := int(constant_of(node.args[1]) or 0)) > 0 == n & n - 1:
            x = node.args[0]
            node = op("shr", x, n.bit_length() - 1) if node.op == "floordiv" else op("and", x, n - 1)
        own, *args = map(self.bounds, (node, *node.args))
        if own[0] == own[1]:
            return prims.const(own[0], node.shape, node.dtype)
        if node.op in ("maximum", "minimum"):
            for lesser, greater in (node.args, node.args[::-1]):
                if self.bounds(lesser)[1] <= self.bounds(greater)[0]:
                    return greater if node.op == "maximum" else lesser
        narrows = node.op in _ANY_WIDTH and all(_fits(bounds, dtypes.int32) for bounds in (own, *args))
        if narrows and node.args[-1].dtype is dtypes.int64:
            narrow = (prims.convert(x, dtypes.int32) if x.dtype is dtypes.int64 else x for x in node.args)
            return prims.convert(prims.elementwise(node.op, *narrow), node.dtype)
        return node
