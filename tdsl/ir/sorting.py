"""The primitives that order the last axis, and the formulas that go with them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tdsl.ir import dtypes
from tdsl.ir import primitives as prims
from tdsl.ir.dtypes import DType
from tdsl.ir.formulas import op, positions
from tdsl.ir.graph import Node
from tdsl.ir.rules import primitive
from tdsl.ir.sizes import Size

#: The longest axis whose places fit in half of an int64, beside a key.
LONGEST = 2**31 - 1


def argsort(x: Node, count: Size, descending: bool = False) -> Node:
    """The places of the first `count` elements of each row, in a stable order in which NaN is greatest."""
    return Node(_argsort, (x,), (*x.shape[:-1], count), dtypes.int64, {"descending": descending})


def _rows_of(dtype: DType | None) -> Any:
    return lambda node, x: [(node.shape[:-1], x.shape[:-1]), (node.dtype, dtype or x.dtype)]


@primitive("argsort", _rows_of(dtypes.int64), along=True, library=True)
def _argsort(node: Any, x: np.ndarray) -> Any:
    x = x.astype(np.float64) if node.args[0].dtype.is_float else x
    if node["descending"]:
        return x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1][..., : node.shape[-1]]
    return np.argsort(x, stable=True)[..., : node.shape[-1]]


def least(keys: Node, count: Size) -> Node:
    """The `count` least integers of each row, in order."""
    return Node(_least, (keys,), (*keys.shape[:-1], count), keys.dtype)


@primitive("least", _rows_of(None), along=True, library=True)
def _least(node: Any, keys: np.ndarray) -> Any:
    return np.sort(keys)[..., : node.shape[-1]]


def last_value(dtype: DType, descending: bool) -> float:
    """What no element comes after, and so may be appended to a row."""
    if dtype.is_float and not descending:
        return math.nan
    return prims.identity_of("max" if descending else "min", dtype)


def ordinal(x: Node, descending: bool = False) -> Node:
    """Integers of 32 or 64 bits that rise in the order of `argsort`, and are equal where it sees a tie."""
    integer = dtypes.int64 if x.dtype.itemsize == 8 else dtypes.int32
    if x.dtype.is_float:
        x, greatest = prims.convert(x, dtypes.widened(x.dtype)), prims.identity_of("min", integer)
        size = op("and", bits := prims.bitcast(x, integer), greatest)
        x = op("where", op("ne", x, x), greatest, op("where", op("lt", bits, 0), op("neg", size), size))
    x = prims.convert(x, integer)
    return op("xor", x, -1) if descending else x


def taken(x: Node, places: Node) -> Node:
    """Each row of `x` at the `places` in the same row of those."""
    rows = [positions(places.shape, axis) for axis in range(x.ndim - 1)]
    return prims.gather(x, range(x.ndim), [*rows, places])
