"""Statements that spell attention, with its masks."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from tdsl.ir import DType, Shape, Size, dtypes
from tdsl.testing.statements.reductions import ROWS
from tdsl.testing.writer import (
    BOOL,
    FLOAT,
    FLOATS,
    LONG,
    Abandoned,
    Variable,
    Writer,
)

_MASKS = (
    "{rows} >= {columns}",
    "{rows} + ({n}) - ({m}) >= xp.where({columns} == 0, -99, {columns})",
    "xp.abs({rows} % ({n}) - {columns}) < 3",
    "{columns} <= {length}",
)
#: These leave some rows nothing, which is an average of the values if what fills them is finite.
_EMPTYING = ("{rows} > {columns}", "({rows} % 3 != 1) & ({columns} <= {length})", "{columns} < {length}")
#: What stands for minus infinity, and its size.
_FILLS = (("-1e4", 1e4), ("-1e9", 1e9), ("xp.finfo(xp.{0}).min", sys.float_info.max))
_SOFTMAXES = (ROWS[0], ROWS[4], "xp.exp({0} - xp.logsumexp({0}, {1}))")


def _allowed(w: Writer, masks: Sequence[str], m: Size, n: Size) -> str:
    mask = w.choose(masks)
    length = w.argument((), dtypes.int64, "bound", w.number(n)) if "length" in mask else ""
    return mask.format(rows=f"xp.arange({m})[:, None]", columns=f"xp.arange({n})", m=m, n=n, length=length)


def _additive_mask(w: Writer, shape: Shape, dtype: DType) -> Variable:
    w.masked = True
    return w.argument(w.choose((shape[-2:], shape, (shape[-2], 1))), dtype, "mask", w.choose(_FILLS)[1])


def _finitely_masked(w: Writer, scores: Variable) -> str:
    if (way := w.below(4)) == 3:
        return f"{scores} + {_additive_mask(w, scores.shape, scores.dtype)}"
    w.masked, fill = True, w.choose(_FILLS)[0].format(scores.dtype)
    allowed = _allowed(w, (*_EMPTYING, _MASKS[0]), *scores.shape[-2:])
    if way == 2:
        return f"{scores} + (1 - xp.astype({allowed}, xp.{scores.dtype})) * {fill}"
    return f"xp.where({allowed}, {scores}, {fill})"


def attend(w: Writer) -> None:
    q = w.pick(FLOAT, least=2)
    *batch, m, d = q.shape
    n, e = w.choose((m, w.size())), w.choose((d, w.size()))
    w.filled(n, d)
    if max(w.number(d), w.number(e)) > min(LONG):
        raise Abandoned  # each tile of a head computes the scores anew, so small tiles take minutes
    shared = [*batch[:-1], 1] if batch and w.one_in(4) else batch  # grouped heads
    k = w.beside((*shared, n, d), FLOAT, whole=True, dtype=q.dtype)
    if w.masked:  # what comes of an earlier mask may be so large that its sum over the keys overflows
        v = w.argument((*shared, n, e), q.dtype)
    else:
        v = w.beside((*shared, n, e), FLOAT, whole=True, dtype=q.dtype)
    shape, result = w.fit((*batch, m, n)), (*batch, m, e)
    if shared is batch and w.one_in(4):
        options = (
            f"attn_mask={_additive_mask(w, shape, q.dtype)}" if w.one_in(3) else f"is_causal={w.one_in(2)}"
        )
        w.let(f"xp.nn.scaled_dot_product_attention({q}, {k}, {v}, {options})", result, q.dtype)
        return
    scores = w.let(f"{q} @ {k}.mT {w.choose(('* 0.25', '/ 3', '* s'))}", shape, q.dtype)
    steps, finite = w.below(3), w.one_in(3)
    for step in range(max(steps, finite)):
        if finite and step == 0:
            text = _finitely_masked(w, scores)
        elif (way := w.below(6)) < 3:
            text = f"xp.where({_allowed(w, _MASKS, m, n)}, {scores}, -xp.inf)"
        elif way == 3:
            text = f"{scores} + {w.beside(shape, FLOAT, dtype=q.dtype)}"
        else:
            text = (f"xp.tanh({scores}) * 3", f"xp.where({w.beside(shape, BOOL)}, {scores}, -30.0)")[way - 4]
        w.values.remove(scores)  # it may hold -inf
        scores = w.let(text, shape, q.dtype)
    w.values.remove(scores)
    softmax = w.choose(_SOFTMAXES[: 2 if finite else 3])  # a large logsumexp has lost the logarithm
    weights = f"({softmax.format(scores, 'axis=-1, keepdims=True', -1)})"
    if (way := w.below(6)) == 5:
        powers = w.let(f"xp.exp({scores} - xp.max({scores}, axis=-1, keepdims=True))", shape, q.dtype)
        w.let(f"({powers} @ {v}) / xp.sum({powers}, axis=-1, keepdims=True)", result, q.dtype)
        return
    if way == 2 and w.one_in(2):
        weights = f"xp.astype(xp.astype({weights}, xp.{w.choose(FLOATS)}), xp.{q.dtype})"
    if way == 4:
        weights = f"xp.where({w.beside(shape, BOOL)}, {weights} / 0.75, 0)"
    w.let(f"{w.let(weights, shape, q.dtype) if way == 3 else weights} @ {v}", result, q.dtype)
    if w.one_in(6):
        w.let(f"xp.max({scores}, axis=-1)", (*batch, m), q.dtype)
