"""Statements that reduce and contract."""

from __future__ import annotations

from tdsl.ir import dtypes
from tdsl.testing.writer import (
    FLOAT,
    INT,
    Variable,
    Writer,
    promoted,
)

_REDUCTIONS = {
    "float": ("sum", "max", "mean", "min", "var", "logsumexp", "sum", "prod", "argmax"),
    "int": ("sum", "max", "min", "prod", "argmin"),
    "bool": ("sum", "any", "all"),
}
#: Dependent reductions, which fusion and the one-pass forms look for. {1} is the axes, with keepdims.
ROWS = (
    "xp.nn.softmax({0}, {2})",
    "{0} - xp.logsumexp({0}, {1})",
    "({0} - xp.mean({0}, {1})) * xp.rsqrt(xp.var({0}, {1}) + 0.01)",
    "{0} * xp.rsqrt(xp.mean({0} * {0}, {1}) + 0.01)",
    "xp.exp({0} - xp.max({0}, {1})) / xp.sum(xp.exp({0} - xp.max({0}, {1})), {1})",
    "{0} / (xp.sum(xp.abs({0}), {1}) + 1)",
    "{0} - xp.sum(xp.exp(xp.tanh({0}) - xp.mean(xp.tanh({0}), {1})), {1})",
    "{0} * xp.sum(({0} - xp.max({0}, {1})) ** 2, {1})",
    "xp.where({0} == xp.min({0}, {1}), {0}, 0)",
)


def _axes(w: Writer, x: Variable) -> tuple[int, ...]:
    if w.one_in(3):
        return tuple(axis for axis in range(x.ndim) if not w.one_in(3)) or (0,)
    return (x.ndim - 1 - w.below(x.ndim),)


def reduction(w: Writer) -> None:
    x = w.pick(least=1)
    axes, keep = _axes(w, x), w.one_in(2)
    name = w.choose(_REDUCTIONS[x.dtype.kind])
    if name not in ("sum", "prod", "any", "all"):
        w.filled(*(x.shape[axis] for axis in axes))
    axes = axes[:1] if "arg" in name else axes
    text = f"(1 + xp.sin({x}) / 4)" if name == "prod" and x.dtype.is_float else x
    counts = "arg" in name or (name in ("sum", "prod") and not x.dtype.is_float)
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes]
    text = f"xp.{name}({text}, axis={axes if len(axes) > 1 else axes[0]}{', keepdims=True' * keep})"
    w.let(text, shape, dtypes.int64 if counts else x.dtype)


def rows(w: Writer) -> None:
    x = w.pick(FLOAT, least=1)
    axes = _axes(w, x)
    w.filled(*(x.shape[axis] for axis in axes))
    y = w.let(w.choose(ROWS).format(x, f"axis={axes}, keepdims=True", axes[0]), x.shape, x.dtype)
    if w.one_in(3):  # as in a norm, whose gradient sums over rows and over columns
        weight = w.beside(tuple(n if a in axes else 1 for a, n in enumerate(x.shape)), FLOAT, whole=True)
        z = w.let(f"{y} * {weight}", x.shape, promoted(x, weight))
        if others := tuple(a for a in range(x.ndim) if a not in axes and w.one_in(2)):
            w.let(
                f"xp.sum({z}, axis={others})", [n for a, n in enumerate(x.shape) if a not in others], z.dtype
            )
            w.let(f"-{z}", z.shape, z.dtype)


def cumulate(w: Writer) -> None:
    x = w.pick(least=1)
    kind = w.choose(("sum", "sum", "prod"))
    text = f"1 + xp.sin({x}) / 4" if kind == "prod" and x.dtype.is_float else x
    dtype = x.dtype if x.dtype.is_float else dtypes.int64
    w.let(f"xp.cumulative_{kind}({text}, axis={w.below(x.ndim)})", x.shape, dtype)


def contract(w: Writer) -> None:
    x = w.pick(INT if w.one_in(12) else FLOAT, least=1)
    own = dict(zip("abcd", x.shape))
    if plain := not w.one_in(2):
        summed, shared = [*own][-1:], [*own][:-2] if w.one_in(2) else []
    else:
        summed = [[*own][axis] for axis in _axes(w, x)]
        shared = [letter for letter in own if letter not in summed and w.one_in(3)]
    new = [] if w.one_in(8) and not shared else ["n"]
    own["n"] = w.choose(x.shape) if w.one_in(3) else w.size()
    right = [*shared, *summed, *new]
    out = [letter for letter in own if letter not in summed][: None if new else -1]
    y = w.beside(tuple(own[letter] for letter in right), [x.dtype.kind], whole=True)
    out = w.shuffled(out) if not plain and w.one_in(2) else out
    text = (
        f"{x} @ {y}"
        if plain
        else f"xp.einsum('{'abcd'[: x.ndim]},{''.join(right)}->{''.join(out)}', {x}, {y})"
    )
    w.let(text, [own[letter] for letter in out], promoted(x, y))


def grouped(w: Writer) -> None:
    x = w.pick(INT if w.one_in(12) else FLOAT, least=2, most=2)
    groups, columns = w.size(), w.size()
    weights = w.beside((groups, x.shape[1], columns), [x.dtype.kind], whole=True)
    offsets = w.argument((groups,), w.choose((dtypes.int32, dtypes.int64)), "offsets", w.number(x.shape[0]))
    w.let(f"xp.nn.grouped_mm({x}, {weights}, offs={offsets})", (x.shape[0], columns), promoted(x, weights))


def window(w: Writer) -> None:
    x = w.pick(FLOAT, least=3, most=3)
    batch, channels, length = x.shape
    width, stride, way = w.choose((2, 3, 1)), w.choose((1, 2)), w.below(4)
    padding, dilation = w.below(width // 2 + 1), w.choose((1, 2)) if way < 2 else 1
    room = length + 2 * padding - (width - 1) * dilation - 1
    w.filled(length, max(w.number(room) + 1, 0))
    if way < 2:
        channels = w.size()
        weight = w.beside((channels, x.shape[1], width), FLOAT, whole=True, dtype=x.dtype)
        text = f"xp.nn.conv1d({x}, {weight}, stride={stride}, padding={padding}, dilation={dilation})"
    else:
        text = f"xp.nn.{('max', 'avg')[way - 2]}_pool1d({x}, {width}, {stride}, {padding})"
    w.let(text, (batch, channels, room // stride + 1), x.dtype)
