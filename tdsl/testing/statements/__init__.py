"""The statements of random programs. Each is valid, and keeps values in its functions' domains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hypothesis import strategies as st

from tdsl.ir import dtypes
from tdsl.testing.statements import (
    attention,
    composed,
    elementwise,
    indexing,
    layers,
    quantised,
    reductions,
    shapes,
    sorting,
    transforms,
)
from tdsl.testing.writer import FLOAT, Abandoned, Variable, Writer, promoted


@st.composite
def _one(draw: Any, w: Writer) -> bool:
    """A strategy of its own, so that shrinking can delete it whole."""
    if more := draw(st.integers(0, 7)) > 0:
        w.attempt(w.choose(_STATEMENTS))
    return more


def write_statements(w: Writer, most: int) -> None:
    sums = (w.long or w.offset) and not w.one_in(4)  # which is where length and offsets hurt
    w.attempt(w.choose(_SUMS if sums else _STATEMENTS))
    for _ in range(most - 1):
        if not w.draw(_one(w)):
            break


def _result(w: Writer, like: Variable) -> str:
    """Writes a nested function's statements, and gives a value with the type of `like`."""
    if w.below(3):
        write_statements(w, 3)
    other = w.beside(like.shape, FLOAT)
    text = w.choose(("{0} * 0.5 + {1}", "xp.tanh({0} + {1})", "{0} + xp.sin({1})", "xp.maximum({0}, {1})"))
    text = text.format(like, other)
    return text if promoted(like, other) is like.dtype else f"xp.astype({text}, xp.{like.dtype})"


def loop(w: Writer) -> None:
    xs = w.pick(FLOAT, least=1)
    if w.depth > 1 or w.number(xs.shape[0]) > (3 if w.depth else 9):
        raise Abandoned
    init = w.beside(xs.shape[1:], FLOAT, whole=True) if w.below(3) < 2 else w.pick(FLOAT)
    carry, x = Variable(w.name("c"), init.shape, init.dtype), Variable(w.name("x"), xs.shape[1:], xs.dtype)
    with w.function(carry, x) as name:
        if carry.shape == x.shape and carry.dtype is x.dtype and w.one_in(2):
            carry = w.let(f"{carry} + {x}", x.shape, x.dtype)
        if carry.ndim and w.one_in(3):
            weight = w.beside((carry.shape[-1],) * 2, FLOAT, whole=True, dtype=carry.dtype)
            carry = w.let(f"xp.tanh({carry} @ {weight} * 0.25)", carry.shape, carry.dtype)
        following = _result(w, carry)
        y = w.pick(most=3)
        w.write(f"return {following}, {y}")
    pair, name = w.name("r"), f"xp.checkpoint({name})" if w.one_in(4) else name
    w.write(f"{pair} = xp.scan({name}, {init}, {xs}, reverse={w.one_in(3)})")
    results: Sequence[Any] = ((0, init.shape, init.dtype), (1, (xs.shape[0], *y.shape), y.dtype))
    for position, shape, dtype in w.choose((results, results[:1], results[1:])):
        w.let(f"{pair}[{position}]", shape, dtype)


def until(w: Writer) -> None:
    """Its condition is on integers, so that no rounding changes the number of turns."""
    if w.depth > 1:
        raise Abandoned
    init, most = w.pick(FLOAT), w.argument((), dtypes.int64, "bound", 4)
    state, carry = Variable(w.name("c"), (), None), Variable(w.name("c"), init.shape, init.dtype)
    with w.function(state) as name:
        w.values[-1] = carry
        w.write(f"{carry} = {state}[1]")
        w.write(f"return {state}[0] + 1, {_result(w, carry)}")
    w.let(f"xp.while_loop(lambda c: c[0] < {most}, {name}, (0, {init}))[1]", init.shape, init.dtype)


def branch(w: Writer) -> None:
    x, names = w.pick(FLOAT), []
    for _ in range(0 if w.depth else w.choose((2, 1))):
        with w.function() as name:
            if w.one_in(3):  # which makes it worth skipping
                w.attempt(reductions.contract)
            w.write(f"return {_result(w, x)}")
        names.append(name)
    if len(names) == 2:
        w.let(f"xp.cond(xp.sum({w.pick()}) > 0.25, {', '.join(names)})", x.shape, x.dtype)
    elif names:
        w.let(f"xp.checkpoint({names[0]})()", x.shape, x.dtype)
    else:
        w.write(f"xp.require(~(xp.abs({x}) < 0), 'a size is negative')")


#: How many times more likely each is than the rarest.
_WEIGHTS: dict[Callable[[Writer], None], int] = {
    elementwise.binary: 5,
    elementwise.unary: 4,
    elementwise.compare: 2,
    elementwise.cast: 2,
    elementwise.outer: 1,
    elementwise.generate: 1,
    shapes.permute: 3,
    shapes.reshape: 4,
    shapes.cut: 3,
    shapes.interleaved: 1,
    shapes.extend: 3,
    shapes.join: 1,
    reductions.reduction: 7,
    reductions.rows: 4,
    reductions.cumulate: 2,
    reductions.contract: 6,
    reductions.grouped: 2,
    attention.attend: 4,
    reductions.window: 2,
    layers.cached_attention: 2,
    layers.products: 2,
    layers.wide_loss: 1,
    layers.channels: 1,
    layers.network: 2,
    layers.selective_scan: 2,
    indexing.gather: 3,
    indexing.scatter: 4,
    indexing.far_positions: 1,
    indexing.run_time_size: 1,
    sorting.order: 3,
    sorting.median: 1,
    sorting.membership: 1,
    sorting.bincount: 1,
    composed.prefixes: 2,
    composed.foreign: 1,
    composed.activation: 1,
    composed.loss: 1,
    composed.resize: 1,
    composed.chain: 1,
    quantised.bitcast: 1,
    quantised.float8: 1,
    quantised.byte_product: 2,
    quantised.weights: 2,
    partial(transforms.mapped, result=_result): 4,
    transforms.derivative: 2,
    loop: 3,
    until: 2,
    branch: 2,
}
_STATEMENTS = [statement for statement, weight in _WEIGHTS.items() for _ in range(weight)]
_SUMS = (
    reductions.reduction,
    reductions.rows,
    reductions.reduction,
    reductions.contract,
    reductions.cumulate,
)
