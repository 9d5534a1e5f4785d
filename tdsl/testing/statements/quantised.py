"""Statements on bits: `bitcast`, 8-bit floats, and contractions of quantised operands."""

from __future__ import annotations

from tdsl.ir import dtypes
from tdsl.testing.writer import FLOAT, FLOATS, INT, INTS, NUMBER, Writer, promoted

FLOAT8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)
#: Each cuts the elements of {0} into so many codes.
_FIELDS = (
    (2, "xp.stack([{0} & 15, {0} >> 4 & 15], axis=-1)"),
    (2, "xp.concat([{0} & 15, {0} >> 4 & 15], axis=-1)"),
    (2, "xp.stack([{0} % 16, {0} // 16 % 16], axis=-1)"),
    (4, "({0}[..., None] >> xp.arange(0, 8, 2) & 3)"),
    (8, "xp.stack([{0} >> n & 1 for n in range(8)], axis=-1)"),
    (1, "({0} >> 3 & 15)"),
)


def bitcast(w: Writer) -> None:
    """Only what is exact is cut into digits, whose last would be anything otherwise."""
    if w.one_in(3):
        x, dtype = w.pick(FLOAT), w.choose((*FLOATS, *FLOAT8))
        finite = f"xp.astype(xp.where(xp.abs({x}) < 100, xp.abs({x}), 1), xp.{dtype})"
        last_cleared = f"xp.bitcast({finite}, xp.{dtypes.INTEGERS[dtype.itemsize]}) & -4"
        w.let(f"xp.astype(xp.bitcast({last_cleared}, xp.{dtype}), xp.{w.float})", x.shape, w.float)
        return
    source, dtype = w.choose(INTS), w.choose(INTS)
    shape, count = (
        w.pick(INT, most=3).shape,
        max(source.itemsize, dtype.itemsize) // min(source.itemsize, dtype.itemsize),
    )
    x = w.argument((*shape, count) if dtype.itemsize > source.itemsize else shape, source)
    w.let(
        f"xp.bitcast({x}, xp.{dtype})", (*shape, count) if dtype.itemsize < source.itemsize else shape, dtype
    )


def float8(w: Writer) -> None:
    """No other statement may meet an 8-bit float, so it is moved and widened at once."""
    x, dtype = w.pick(NUMBER, least=1), w.choose(FLOAT8)
    small = f"xp.astype({x} * {w.choose((1.0, 1.0, 300.0, 0.01))}, xp.{dtype})"
    moves = ("{0}", "{0}[::-1]", "xp.roll({0}, 1, axis=-1)", "at({0})[:1].set({0}[:1][..., ::-1])")
    w.let(f"xp.astype({w.choose(moves).format(small)}, xp.{w.float})", x.shape, w.float)


def byte_product(w: Writer) -> None:
    x, size = w.pick(FLOAT, least=1), w.size()
    if w.one_in(3):
        other, wide = w.beside((x.shape[-1], size), FLOAT, whole=True), w.float
        a, b = (f"xp.astype({one}, xp.{w.choose(FLOAT8)})" for one in (x, other))
    else:
        shapes, wide = (
            (x.shape, (x.shape[-1], size)),
            w.choose((w.float, dtypes.int32, dtypes.int64, dtypes.int8)),
        )
        a, b = (w.argument(shape, w.choose((dtypes.int8, dtypes.uint8))).text for shape in shapes)
    w.let(f"xp.astype({a}, xp.{wide}) @ xp.astype({b}, xp.{wide})", (*x.shape[:-1], size), wide)


def weights(w: Writer) -> None:
    """A matrix of packed codes with scales, which later statements may read again, in loops too."""
    (count, fields), rows, groups, words = (
        w.choose(_FIELDS),
        w.size(),
        w.choose((1, 2, 3)),
        w.choose((8, 1, 3, 16)),
    )
    packed = w.argument((rows, groups, words), w.choose((dtypes.uint8, dtypes.int8, dtypes.int32)))
    codes = f"xp.reshape({fields.format(packed)}, {(rows, groups, words * count)})"
    if w.one_in(3):
        values = f"{w.argument((16,), w.float)}[{codes}]"
    else:
        values = f"(xp.astype({codes}, xp.{w.float}) - {w.argument((rows, groups, 1), w.float, 'tied')})"
    shape = rows, groups * words * count
    matrix = w.let(
        f"xp.reshape({values} * {w.argument((rows, groups, 1), w.float)}, {shape})", shape, w.float
    )
    turned = w.one_in(2)
    x = w.beside((w.size(), shape[turned]), FLOAT, whole=True)
    w.let(f"{x} @ {matrix}{'.T' if turned else ''}", (x.shape[0], shape[not turned]), promoted(x, matrix))
