"""Statements with `vmap`, `jvp` and Jacobians."""

from __future__ import annotations

import math
from collections.abc import Callable

from tdsl.ir import shaping
from tdsl.testing.writer import ANY, FLOAT, Abandoned, Variable, Writer

#: Functions of two matrices of one type, to that type, which `testing/derivatives.py` can run in torch.
_SMOOTH = (
    "xp.tanh({0} * {1})",
    "xp.sin({0}) * {1} + {0} / ({1} * {1} + 1)",
    "xp.nn.softmax({0}, -1) * {1}",
    "({0} @ {1}.mT * 0.125) @ {0}",
    "xp.nn.scaled_dot_product_attention({0}, {1}, {0}, is_causal=True)",
    "xp.cumsum({0} * {1}, 0) * 0.25",
    "xp.scan(lambda h, row: (xp.tanh(h * row + 0.5),) * 2, {1}[0], {0})[1]",
    "xp.cond({1}[0, 0] > 0.3, lambda: xp.sin({0}), lambda: {0} * {1})",
    "xp.checkpoint(lambda z: xp.sin(z * {1}))({0})",
    "xp.grad(lambda z: xp.sin(z * {1}).sum())({0})",
    "xp.vmap(lambda column: xp.sin(column) * column.mean(), 1, 1)({0})",
)
_ONLY_FORWARD = "xp.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, xp.sin(s[1]) * {1}), (0, {0}))[1]"
#: The most elements that a Jacobian is taken by.
_MOST_COLUMNS = 70


def mapped(w: Writer, result: Callable[[Writer, Variable], str]) -> None:
    """`result` writes a function's statements, which may be any."""
    xs = [w.pick(FLOAT, least=1)]
    axes: list[int | None] = [axis := w.below(xs[0].ndim)]
    length, inner = xs[0].shape[axis], shaping.replaced(xs[0].shape, axis)
    if w.depth > 1 or w.number(length) > (3 if w.depth else 19):
        raise Abandoned
    own = [Variable(w.name("x"), inner, xs[0].dtype)]
    if w.one_in(2):
        shape = inner[w.below(len(inner) + 1) :]
        axes.append(w.choose((0, -1, None)))
        xs.append(
            w.beside({0: (length, *shape), -1: (*shape, length), None: shape}[axes[1]], ANY, whole=True)
        )
        own.append(Variable(w.name("x"), shape, xs[1].dtype))
    with w.function(*own) as name:
        w.write(f"return {result(w, own[0])}, {(y := w.pick(most=3))}")
    place, pair = w.choose((0, -1)), w.name("r")
    w.write(f"{pair} = xp.vmap({name}, {tuple(axes)}, {place})({', '.join(map(str, xs))})")
    results = list(enumerate((own[0], y)))
    for position, like in w.choose((results, results[:1], results[1:])):
        w.let(f"{pair}[{position}]", (*like.shape, length) if place else (length, *like.shape), like.dtype)


def derivative(w: Writer) -> None:
    """Of bounded arguments, since torch gives NaN for a zero times what is not finite."""
    x, kind = w.pick(FLOAT, least=2, most=2), w.choose(("jvp", "jacfwd", "jacrev", "jvp", "hessian"))
    w.filled(*x.shape)
    if w.long or (kind != "jvp" and math.prod(map(w.number, x.shape)) > _MOST_COLUMNS):
        raise Abandoned
    others = [w.beside(x.shape, FLOAT, whole=True, dtype=x.dtype) for _ in range(2)]
    a, b, t = (f"xp.where(xp.abs({one}) < 2, {one}, 1)" for one in (x, *others))
    forms = (*_SMOOTH, _ONLY_FORWARD) if kind in ("jvp", "jacfwd") else _SMOOTH
    own = [Variable(w.name("x"), x.shape, x.dtype) for _ in range(2)]
    kept = 0 if kind == "hessian" else w.choose((2, 1, 0))
    with w.function(*own) as name:
        y = own[0]
        for _ in range(1 + w.below(2)):
            y = w.let(w.choose(forms).format(*w.shuffled([y, own[1]])), x.shape, x.dtype)
        w.write(f"return {y}{('.sum()', '.sum(1)', '')[kept]}")
    if kind == "jvp":
        w.let(f"xp.jvp({name}, ({a}, {b}), ({t}, {a}))[1]", x.shape[:kept], x.dtype)
    else:
        rows = x.shape if kind == "hessian" else x.shape[:kept]
        w.let(f"xp.{kind}({name}, {w.below(2)})({a}, {b})", (*rows, *x.shape), x.dtype)
