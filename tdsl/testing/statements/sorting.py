"""Statements that sort or count."""

from __future__ import annotations

from tdsl.ir import dtypes
from tdsl.ir.shaping import replaced
from tdsl.testing.writer import ANY, FLOAT, INT, NUMBER, Writer


def order(w: Writer) -> None:
    x, way = w.pick(least=1), w.below(6)
    axis, (name, dtype) = w.below(x.ndim), w.choose((("sort", x.dtype), ("argsort", dtypes.int64)))
    size = x.shape[axis]
    if way < 2:
        w.let(f"xp.{name}({x}, axis={axis}, descending={w.one_in(2)})", x.shape, dtype)
    elif way < 5:
        k = w.choose([k for k in (1, 2, 9, 3, 8, 50, size // 2, size, 0) if w.number(k) <= w.number(size)])
        w.let(f"xp.top_k({x}, {k}, {axis})[{int(name == 'argsort')}]", replaced(x.shape, axis, k), dtype)
    else:
        part = f"[:{w.argument((), dtypes.int64, 'bound', w.number(x.shape[0]))}]"
        w.let(
            f"at({x}){part}.set(xp.sort({x}{part}, axis={axis}, descending={w.one_in(2)}))", x.shape, x.dtype
        )


def median(w: Writer) -> None:
    x, keepdims = w.pick(FLOAT, least=1), w.one_in(2)
    axes = tuple(w.shuffled(range(x.ndim))[: 1 + w.below(x.ndim)])
    w.filled(*x.shape)
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdims or axis not in axes]
    w.let(f"xp.median({x}, {axes}, keepdims={keepdims})", shape, x.dtype)


def membership(w: Writer) -> None:
    x = w.pick(ANY if w.one_in(2) else INT)
    members = f"{x}[::2]" if x.ndim and w.one_in(2) else w.argument([w.size()], x.dtype, "tied")
    w.let(f"xp.isin({x}, {members}, invert={w.one_in(2)})", x.shape, dtypes.bool)


def bincount(w: Writer) -> None:
    x, length = w.pick(INT, least=1, most=1), w.size()
    w.filled(length)
    weights = w.beside(x.shape, NUMBER, whole=True) if w.below(3) else None
    text = f"xp.bincount(xp.astype({x}, xp.int64) % ({length}), {weights}, length={length})"
    w.let(text, [length], weights.dtype if weights else dtypes.int64)
