"""Contractions over groups of consecutive rows, whose ends are data.

Group g has the rows from `offsets[g - 1]`, or 0, up to `offsets[g]`. The offsets are int64. Those that
fall or leave the rows have a meaning too, so that no kernel strays where they are not checked.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tdsl.ir import dtypes
from tdsl.ir import primitives as prims
from tdsl.ir.graph import Node
from tdsl.ir.rules import primitive
from tdsl.ir.sizes import Size


def grouped_rows(a: Node, b: Node, offsets: Node) -> Node:
    """out[m, n] = sum over k of a[m, k] * b[g, k, n], where g offsets are at most m; 0 if all of them are."""
    return Node(_rows, (a, b, offsets), (a.shape[0], b.shape[2]), a.dtype, {"batch": 0, "inner": 1})


def grouped_sums(a: Node, b: Node, offsets: Node) -> Node:
    """out[g, k, n] = sum over the rows m of group g of a[k, m] * b[m, n]."""
    shape = (*offsets.shape, a.shape[0], b.shape[1])
    return Node(_sums, (a, b, offsets), shape, a.dtype, {"batch": 1, "inner": 1})


def is_grouped(node: Node) -> bool:
    return node.primitive is _rows or node.primitive is _sums


def row_count(node: Node) -> Size:
    """How many rows the offsets share out."""
    return node.args[0].shape[node.primitive is _sums]


def pieces(node: Any, shape: Sequence[int], offsets: np.ndarray) -> Iterator[tuple[Node, Any, Any, Any]]:
    """For each group that has rows: a plain contraction, and where it lies in the operands and the result.

    `shape` is that of the first operand.
    """
    every, (a, b, _) = slice(None), node.args
    if node.primitive is _rows:
        offsets = np.sort(offsets)
    ends = np.clip(offsets, 0, shape[node.primitive is _sums]).tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends)):
        rows = slice(start, end)
        if start < end and node.primitive is _rows:
            plain = replace(prims.contract(a, b, 0, 1), shape=(end - start, node.shape[1]), dtype=node.dtype)
            yield plain, (rows, every), (group, every, every), (rows, every)
        elif start < end:
            plain = replace(prims.contract(a, b, 0, 1), shape=node.shape[1:], dtype=node.dtype)
            yield plain, (every, rows), (rows, every), (group, every, every)


def _type(node: Node, a: Node, b: Node, offsets: Node) -> list[tuple[Any, Any]]:
    (rows, inner), columns = a.shape, b.shape[-1]
    stacked, single = (b, node) if node.primitive is _rows else (node, b)
    shapes = (node.shape[-2:], b.shape[-2], stacked.shape[:-2], single.ndim)
    return [
        (shapes, ((rows, columns), inner, offsets.shape, 2)),
        ((a.dtype, offsets.dtype), (b.dtype, dtypes.int64)),
    ]


def _meaning(node: Any, a: np.ndarray, b: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    out = np.zeros(node.shape, np.float32 if a.dtype.itemsize == 2 else a.dtype)
    for plain, left, right, place in pieces(node, a.shape, offsets):
        out[place] = plain.primitive.meaning(plain, a[left], b[right])
    return out


_rows = primitive("grouped_rows", _type, contraction=True)(_meaning)
_sums = primitive("grouped_sums", _type, contraction=True)(_meaning)
