"""Finds whether a dot can read an operand where it lies, and how. Any other is packed into scratch."""

from __future__ import annotations

from typing import NamedTuple

from tdsl.codegen.geometry import slope
from tdsl.ir import Size, dtypes, sizes
from tdsl.ir.tile import Axis, Value

_WIDEST_PANEL = 64
ZERO_ROW = 4096  # its length in vector.h


class Left(NamedTuple):
    """A `struct left`: the offset of its tile, and for the rows and the terms either a stride or a table."""

    corner: Size
    rows: Size | Value
    terms: Size | Value


class Right(NamedTuple):
    """A `struct right`, whose panels have `width` columns."""

    corner: Size
    width: int
    panel: Size
    beside: Size  # how far on the next tile of columns lies


def _offset(x: Value) -> Size | None:
    """That of a load of the dot's own dtype, if it depends on no data."""
    return x.args[0].param[0] if x.op == "load" and not x.args[0].args and x.dtype.itemsize >= 4 else None


def _table(expression: Size, along: Axis, load: Value, valid: Value | None = None) -> Value:
    """`expression` in 32 bits, and -1 where it is not `valid`."""
    used, place = sizes.symbols(expression), load.location
    scope = frozenset(axis for axis in load.scope if axis.index in used or axis.start in used) | {along}
    axes = (along,) if along.index in used else ()
    index = Value("index", (), dtypes.int64, axes, scope, (expression, ()), place)
    table = Value("convert", (index,), dtypes.int32, axes, scope, None, place)
    if valid is None:
        return table
    nothing = Value("const", (), dtypes.int32, (), frozenset(), -1, place)
    return Value("where", (valid, table, nothing), dtypes.int32, (along,), scope | valid.scope, None, place)


def left_in_place(a: Value, m: Axis, k: Axis, wide: bool, any_stride: bool) -> Left | None:
    """Tables serve an offset that is a part for the row plus a part for the term, as a window's is."""
    if (offset := _offset(a)) is None:
        return None
    row, step, valid = slope(offset, m.index), slope(offset, k.index), next(iter(a.args[1:]), None)
    first_terms = sizes.substitute(offset, {k.index: k.start})
    if row is not None and step is not None and valid is None:
        # A stride along k is as good as none only while it is short, and the tile stays in the cache.
        near = any_stride or (isinstance(step, int) and abs(step) <= (128 if row == 1 else 32))
        return Left(sizes.substitute(first_terms, {m.index: m.start}), row, step) if near else None
    if wide:
        return None
    if step == 1 and (valid is None or (k not in valid.axes and k.tile <= ZERO_ROW)):
        return Left(0, _table(first_terms, m, a, valid), 1)
    rows = sizes.substitute(offset, {k.index: 0})
    if step is None and valid is None and m.index not in sizes.symbols(offset - rows):
        return Left(0, _table(rows, m, a), _table(offset - rows, k, a))
    return None


def right_in_place(b: Value, k: Axis, n: Axis, lanes: int, any_stride: bool) -> Right | None:
    """If it lies in panels of whole vectors, or in rows, which must be short to stay in the cache."""
    if (offset := _offset(b)) is None or b.args[1:]:
        return None
    width = slope(offset, k.index)
    if not isinstance(width, int) or width < lanes or (width > _WIDEST_PANEL and not any_stride):
        return None
    whole = sizes.exact_quotient(n.extent, lanes) is not None
    corner = sizes.substitute(offset, {k.index: k.start, n.index: n.start})
    if slope(offset, n.index) == 1:
        return Right(corner, width, 0, n.tile) if whole and sizes.at_most(n.extent, width) else None
    if width % lanes or (n.tiles != 1 and n.tile % width):
        return None
    number, column = sizes.symbol("panel", 0, None, "index"), sizes.symbol("column", 0, width - 1, "index")
    cut = sizes.substitute(offset, {n.index: number * width + column})
    if slope(cut, column) != 1 or (panel := slope(cut, number)) is None:
        return None
    end = sizes.substitute(offset, {n.index: sizes.ceildiv(n.extent, lanes) * lanes - 1})
    if not (whole or (sizes.nonnegative(panel) and sizes.at_most(end + 1, b.param.size))):
        return None  # the last vector is read whole
    return Right(corner, width, panel, n.tile // width * panel)
