"""Statements that rearrange and join."""

from __future__ import annotations

from tdsl.ir import Size, sizes
from tdsl.ir.shaping import replaced
from tdsl.testing.writer import (
    NUMBER,
    Writer,
    promoted,
)


def on(axis: int, index: object) -> str:
    return "[" + ":, " * axis + f"{index}]"


def permute(w: Writer) -> None:
    x = w.pick(least=2)
    order = tuple(w.shuffled(range(x.ndim)[::-1]))
    w.let(f"xp.permute_dims({x}, {order})", [x.shape[axis] for axis in order], x.dtype)


def reshape(w: Writer) -> None:
    x = w.pick(least=1)
    factors: list[Size] = []
    for size in x.shape:
        if len(terms := sizes.terms(size)) != 1:
            factors.append(size)
            continue
        ((scale, atoms),) = terms
        part = next((n for n in (4, 2, 3) if scale % n == 0 and scale > n), 1)
        factors += [n for n in (scale // part, part) if n != 1]
        factors += sorted(atoms, key=str)
    shape: list[Size] = []
    for factor in w.shuffled(factors) if w.one_in(4) else factors:
        if shape and not w.one_in(2):
            shape[-1] *= factor
        else:
            shape += [1, factor] if w.one_in(8) else [factor]
    w.let(f"xp.reshape({x}, {tuple(shape)})", shape, x.dtype)


def span(w: Writer, size: Size) -> tuple[str, Size]:
    """A slice of an axis, with its length."""
    options = [
        ("::-1", size),
        ("::2", (size + 1) // 2),
        (f":{size // 2}", size // 2),
        ("::-3", (size + 2) // 3),
    ]
    if w.one_in(8 if w.number(size) else 2):
        options = [(":1", sizes.minimum(size, 1)), (":0", 0), (f"{size}:", 0)]
    elif w.number(size):
        options += [("1:", size - 1), (":-1", size - 1), ("1::2", size // 2)]
    return w.choose(options)


def cut(w: Writer) -> None:
    x = w.pick(least=1)
    axis = w.below(x.ndim)
    if w.number(x.shape[axis]) and w.one_in(4):
        w.let(f"{x}{on(axis, w.choose((0, -1)))}", replaced(x.shape, axis), x.dtype)
    else:
        text, size = span(w, x.shape[axis])
        w.let(f"{x}{on(axis, text)}", replaced(x.shape, axis, size), x.dtype)


def interleaved(w: Writer) -> None:
    x, count = w.pick(NUMBER, least=1, most=3), w.choose((2, 4, 8))
    y = w.beside((*x.shape, count), [x.dtype.kind], whole=True)
    terms = " ".join(f"{w.choose('+-')} {y}[..., {n}]" for n in w.shuffled(range(count)))
    w.let(f"{x} {terms}", x.shape, promoted(x, y))


def extend(w: Writer) -> None:
    x = w.pick(NUMBER, least=1)
    axis, way = w.below(x.ndim), w.below(6)
    size = x.shape[axis]
    if way < 2:
        before, after = w.below(3), w.below(3)
        widths = [(before, after) if a == axis else (0, 0) for a in range(x.ndim)]
        modes = ("", ", constant_values=1", ", mode='edge'", ", mode='wrap'")
        text = f"xp.pad({x}, {widths}{w.choose(modes[: 4 if w.number(size) > 1 else 2])})"
        w.let(text, replaced(x.shape, axis, size + before + after), x.dtype)
    elif way < 4:
        more = w.size() if w.one_in(2) else size
        y = w.beside(replaced(x.shape, axis, more), [x.dtype.kind], whole=True)
        w.let(f"xp.concat([{x}, {y}], axis={axis})", replaced(x.shape, axis, size + more), promoted(x, y))
    elif way == 4:
        w.let(f"xp.roll({x}, {w.choose((1, -2))}, axis={axis})", x.shape, x.dtype)
    else:
        w.let(f"xp.repeat({x}, 2, axis={axis})", replaced(x.shape, axis, 2 * size), x.dtype)


#: {1} is a small number, and {2} an axis.
_PARTS = (
    *("{0}", "{0} * {1}", "{0}", "xp.flip({0})", "xp.roll({0}, {1}, axis={2})", "xp.full_like({0}, {1})"),
    *("xp.reshape(xp.transpose({0}), {0}.shape)", "xp.where(xp.arange({0}.shape[-1]) < {1}, {0}, 0)"),
    "{0} - xp.astype(xp.sum({0}, axis={2}, keepdims=True) > 0, {0}.dtype)",
)


def join(w: Writer) -> None:
    """More parts than are joined by selection."""
    x, stacking = w.pick(NUMBER, least=1, most=3), w.one_in(3)
    axis = w.below(x.ndim + stacking)
    shapes = (x.shape if stacking or w.one_in(2) else replaced(x.shape, axis, w.size()) for _ in range(2))
    sources = [x, *(w.beside(shape, [x.dtype.kind], whole=True, dtype=x.dtype) for shape in shapes)]
    parts = [w.choose(sources) for _ in range(5 + w.below(4))]
    forms = [w.choose(_PARTS) for _ in range(2)]  # few, so that parts of different sizes share one
    listed = ", ".join(w.choose(forms).format(part, 1 + w.below(3), w.below(x.ndim)) for part in parts)
    if stacking:
        w.let(f"xp.stack([{listed}], axis={axis})", (*x.shape[:axis], len(parts), *x.shape[axis:]), x.dtype)
    else:
        length = sum(part.shape[axis] for part in parts)
        w.let(f"xp.concat([{listed}], axis={axis})", replaced(x.shape, axis, length), x.dtype)
