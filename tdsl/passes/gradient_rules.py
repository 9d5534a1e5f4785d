"""The gradient of each primitive that has one result.

A rule takes a node and its cotangent, and gives a cotangent for each leading argument, or None for
zero. It may build them all: those that nobody wants are never reached from the graph's outputs. A
cotangent has its value's dtype and never rounds, except as the operand of a contraction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir import Hints, Node, control, dtypes, prims, sizes, windows
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.formulas import (
    Operand,
    add_by_selection,
    constant_of,
    flip,
    op,
    ordinals,
    other_axes,
    shift,
    spread,
    transposed,
    unpermute,
    unreduce,
    zeros_like,
)
from tdsl.ir.rules import Rules
from tdsl.passes.loops import with_history

Cotangents = Sequence[Node | None]
#: The rule of a primitive with several results takes a `gradients.Wanted` in place of the cotangent.
gradient_rule: Rules[Callable[[Node, Any], Cotangents]] = Rules(
    "gradient", lambda primitive: primitive.name not in ("pick", "gradient", "jvp", "vmap")
)


def scaled(g: Node, factor: Node) -> Node:
    """g * factor, and 0 wherever g is."""
    known, seed = constant_of(factor), constant_of(g)
    finite = known is not None and abs(known) < 2.0**127
    return op("mul" if finite or seed else "mul_zero", g, factor)


def _square(x: Node) -> Node:
    return op("mul", x, x)


def _inverse(x: Node) -> Node:
    return op("div", 1, x)


def _one_minus_square(x: Node) -> Node:
    return op("mul", op("sub", 1, x), op("add", 1, x))


def _if(condition: Node, value: Node, otherwise: Operand = 0) -> Node:
    return op("where", condition, value, otherwise)


#: dy/dx for y = f(x), from x and y.
_SLOPES: dict[str, Callable[[Node, Node], Node]] = {
    "sqrt": lambda x, y: op("div", 0.5, y),
    "rsqrt": lambda x, y: op("mul", op("mul", y, -0.5), _square(y)),
    "exp": lambda x, y: y,
    "expm1": lambda x, y: op("exp", x),
    "log": lambda x, y: _inverse(x),
    "log2": lambda x, y: op("div", 1 / math.log(2), x),
    "log10": lambda x, y: op("div", 1 / math.log(10), x),
    "log1p": lambda x, y: _inverse(op("add", x, 1)),
    "sigmoid": lambda x, y: op("mul", y, op("sub", 1, y)),
    "tanh": lambda x, y: _one_minus_square(y),
    "erf": lambda x, y: op("mul", op("exp", op("neg", _square(x))), 2 / math.sqrt(math.pi)),
    "sin": lambda x, y: op("cos", x),
    "cos": lambda x, y: op("neg", op("sin", x)),
    "tan": lambda x, y: op("add", _square(y), 1),
    "asin": lambda x, y: op("rsqrt", _one_minus_square(x)),
    "acos": lambda x, y: op("neg", op("rsqrt", _one_minus_square(x))),
    "atan": lambda x, y: _inverse(op("add", _square(x), 1)),
    "sinh": lambda x, y: op("cosh", x),
    "cosh": lambda x, y: op("sinh", x),
    "asinh": lambda x, y: _inverse(op("hypot", x, 1)),
    "acosh": lambda x, y: op("mul", op("rsqrt", op("sub", x, 1)), op("rsqrt", op("add", x, 1))),
    "atanh": lambda x, y: _inverse(_one_minus_square(x)),
}


@gradient_rule(*_SLOPES)
def _unary(node: Node, g: Node) -> Cotangents:
    return [scaled(g, _SLOPES[node.op](node.args[0], node))]


@gradient_rule("input", "const", "iota", "size", "bitcast", "require", "bind_size", "stop_gradient")
@gradient_rule("floor", "ceil", "round", "argsort", "least")
@gradient_rule(*(name for name, kind in ELEMENTWISE.items() if kind.compares or "float" not in kind.kinds))
def _flat(node: Node, g: Node) -> Cotangents:
    return []


@gradient_rule("mark", "saved", "barrier", "convert", "astype")
def _identity(node: Node, g: Node) -> Cotangents:
    return [prims.convert(g, node.args[0].dtype)]


@gradient_rule("neg")
def _neg(node: Node, g: Node) -> Cotangents:
    return [op("neg", g)]


def _times_sign(g: Node, x: Node) -> Node:
    return _if(op("lt", 0, x), g, _if(op("lt", x, 0), op("neg", g)))


@gradient_rule("abs")
def _abs(node: Node, g: Node) -> Cotangents:
    return [_times_sign(g, node.args[0])]


@gradient_rule("copysign")
def _copysign(node: Node, g: Node) -> Cotangents:
    return [_times_sign(_times_sign(g, node), node.args[0])]


@gradient_rule("add")
def _add(node: Node, g: Node) -> Cotangents:
    return [g, g]


@gradient_rule("sub")
def _sub(node: Node, g: Node) -> Cotangents:
    return [g, op("neg", g)]


@gradient_rule("mul", "mul_zero", "fma")
def _mul(node: Node, g: Node) -> Cotangents:
    return [scaled(g, node.args[1]), scaled(g, node.args[0]), g]


@gradient_rule("div")
def _div(node: Node, g: Node) -> Cotangents:
    divisor = node.args[1]
    by_dividend = op("div", g, divisor) if constant_of(divisor) else scaled(g, _inverse(divisor))
    return [by_dividend, op("neg", scaled(by_dividend, node))]


@gradient_rule("fmod")
def _fmod(node: Node, g: Node) -> Cotangents:
    a, b = node.args
    return [g, scaled(g, op("round", op("div", op("sub", node, a), b)))]


@gradient_rule("pow")
def _pow(node: Node, g: Node) -> Cotangents:
    base, exponent = node.args
    power = constant_of(exponent)
    if power is None:
        # x**0 is flat at x = 0 too, where 0 * x**-1 would be NaN.
        slope = op("mul_zero", exponent, op("pow", base, op("sub", exponent, 1)))
    else:
        slope = op("mul", base if power == 2 else op("pow", base, power - 1), power)
    flat = op("and", op("eq", base, 0), op("le", 0, exponent))
    by_exponent = scaled(g, op("mul_zero", op("log", op("where", flat, 1, base)), node))
    return [None if power == 0 else scaled(g, slope), by_exponent]


@gradient_rule("atan2")
def _atan2(node: Node, g: Node) -> Cotangents:
    y, x = node.args
    radius = op("hypot", y, x)
    radius = op("where", op("eq", radius, 0), math.inf, radius)  # flat at the origin, as in torch
    part = scaled(g, _inverse(radius))
    return [scaled(part, op("div", x, radius)), op("neg", scaled(part, op("div", y, radius)))]


@gradient_rule("hypot")
def _hypot(node: Node, g: Node) -> Cotangents:
    return [scaled(g, op("div", x, node)) for x in node.args]


@gradient_rule("maximum", "minimum")
def _extreme(node: Node, g: Node) -> Cotangents:
    share = _if(op("eq", *node.args), op("mul", g, 0.5), g)
    a, b = node.args if node.op == "maximum" else node.args[::-1]
    return [op("where", op("lt", a, b), 0, share), op("where", op("lt", b, a), 0, share)]


@gradient_rule("where")
def _where(node: Node, g: Node) -> Cotangents:
    return [None, _if(node.args[0], g), op("where", node.args[0], 0, g)]


@gradient_rule("reshape")
def _reshape(node: Node, g: Node) -> Cotangents:
    return [prims.reshape(g, node.args[0].shape)]


@gradient_rule("permute")
def _permute(node: Node, g: Node) -> Cotangents:
    return [unpermute(g, node["order"])]


@gradient_rule("broadcast")
def _broadcast(node: Node, g: Node) -> Cotangents:
    (x,) = node.args
    stretched = [axis for axis in range(x.ndim) if x.shape[axis] == 1 and node.shape[axis] != 1]
    return [prims.reshape(prims.reduce("sum", g, stretched), x.shape)]


@gradient_rule("slice")
def _slice(node: Node, g: Node) -> Cotangents:
    axis = node["axis"]
    return [prims.pad_axis(g, axis, node["start"], node.args[0].shape[axis], node["step"], node["skew"])]


@gradient_rule("pad")
def _pad(node: Node, g: Node) -> Cotangents:
    """A slice, after padding `g` as far as the elements that the pad dropped."""
    (x,) = node.args
    axis, start, step, skew = node["axis"], node["start"], node["step"], node["skew"]
    if "whole" in node.params:
        return [prims.slice_axis(g, axis, start, x.shape[axis])]
    lowest = highest = start
    for stride, count in ((step, x.shape[axis]), (skew, x.shape[-1])):
        if isinstance(stride, int) and stride < 0:
            lowest += stride * (count - 1)
        else:
            highest += stride * (count - 1)
    before = sizes.maximum(-lowest, 0)
    whole = prims.pad_axis(g, axis, before, before + sizes.maximum(highest + 1, g.shape[axis]))
    return [prims.slice_axis(whole, axis, start + before, x.shape[axis], step, skew)]


@gradient_rule("concat")
def _concat(node: Node, g: Node) -> Cotangents:
    axis = node["axis"]
    return [prims.slice_axis(g, axis, at, x.shape[axis]) for x, at in zip(node.args, prims.part_starts(node))]


@gradient_rule("gather")
def _gather(node: Node, g: Node) -> Cotangents:
    x, *indices = node.args
    parts = g, node["axes"], indices
    return [add_by_selection(None, x.shape, *parts) or prims.scatter(zeros_like(x), *parts, "add", False)]


@gradient_rule("scatter")
def _scatter(node: Node, g: Node) -> Cotangents:
    x, updates, *indices = node.args
    axes = node["axes"]
    by_update = prims.gather(g, axes, indices)
    if node["mode"] == "add":
        return [g, by_update]
    if node["mode"] != "set":
        return _scattered_product(node, g) if node["mode"] == "mul" else _scattered_extreme(node, g)
    if not node["unique"] and indices[0].ndim:  # of the updates to one place, only one has an effect
        numbers, places = ordinals(indices[0].shape, range(indices[0].ndim)), range(len(axes))
        nobody = prims.const(-1, tuple(x.shape[axis] for axis in axes), dtypes.int64)
        winners = prims.gather(prims.scatter(nobody, numbers, places, indices, "set", False), places, indices)
        by_update = _if(spread(op("eq", winners, numbers), range(numbers.ndim), by_update.shape), by_update)
    return [prims.scatter(g, zeros_like(updates), axes, indices, "set", node["unique"]), by_update]


def _read(scatter: Node, x: Node) -> Node:
    """For each update, `x` at its place."""
    return prims.gather(x, scatter["axes"], scatter.args[2:])


def _again(scatter: Node, mode: str, start: Operand, updates: Node) -> Node:
    """The same scatter, of other values."""
    start = start if isinstance(start, Node) else prims.const(start, scatter.shape, updates.dtype)
    return prims.scatter(start, updates, scatter["axes"], scatter.args[2:], mode, scatter["unique"])


def _is_source(x: Node, extreme: Node) -> Node:
    """The elements that a maximum or minimum could have come from."""
    return op("or", op("eq", x, extreme), op("ne", x, x))


def _scattered_extreme(node: Node, g: Node) -> Cotangents:
    """Ties share alike, the old value among them."""
    stays, enters = _is_source(node.args[0], node), _is_source(node.args[1], _read(node, node))
    count = _again(node, "add", *(prims.convert(ties, dtypes.int32) for ties in (stays, enters)))
    share = scaled(g, _inverse(prims.convert(count, g.dtype)))
    return [_if(stays, share), _if(enters, _read(node, share))]


def _scattered_product(node: Node, g: Node) -> Cotangents:
    """The other updates of a place multiply to its product divided by one's own, with zeros kept apart."""
    x, updates = node.args[:2]
    by_x, by_update = scaled(g, _again(node, "mul", 1, updates)), _read(node, scaled(g, x))
    if node["unique"]:
        return [by_x, by_update]
    is_zero = op("eq", updates, 0)
    factors, zeros, ones = (
        op("where", is_zero, 1, updates),
        _if(is_zero, updates),
        prims.convert(is_zero, dtypes.int32),
    )
    rest = op("div", _read(node, _again(node, "mul", 1, factors)), factors)
    # A single other zero is found as a sum, and not written 0, so that second derivatives see it.
    count, other = (op("sub", _read(node, _again(node, "add", 0, own)), own) for own in (ones, zeros))
    others = op("where", op("eq", count, 0), rest, _if(op("eq", count, 1), op("mul_zero", other, rest)))
    return [by_x, scaled(by_update, others)]


def _products_before(x: Node, axis: int) -> Node:
    return shift(prims.cumulate("prod", x, axis), axis, 1, fill=1)


def _ties(extreme: Node) -> Node:
    return _is_source(extreme.args[0], unreduce(extreme, extreme["axes"], extreme.args[0].shape))


@gradient_rule("reduce")
def _reduce(node: Node, g: Node) -> Cotangents:
    (x,) = node.args
    axes = node["axes"]
    if node["kind"] == "sum":
        return [unreduce(g, axes, x.shape)]
    if node["kind"] == "prod":  # the product of the others, without dividing by a zero
        order, last = [*other_axes(x.ndim, axes), *axes], node.ndim
        moved = prims.permute(x, order)
        rows = prims.reshape(moved, (*node.shape, sizes.product(moved.shape[last:])))
        others = op("mul", _products_before(rows, last), flip(_products_before(flip(rows, last), last), last))
        return [scaled(unreduce(g, axes, x.shape), unpermute(prims.reshape(others, moved.shape), order))]
    ties = _ties(node)
    count = prims.reduce("sum", prims.convert(ties, x.dtype), axes)
    return [_if(ties, unreduce(scaled(g, _inverse(count)), axes, x.shape))]


@gradient_rule("first_max")
def _first_max(node: Node, g: Node) -> Cotangents:
    x, *eligible = node.args
    axes = node["axes"]
    ties = op("and", _ties(node), *eligible) if eligible else _ties(node)
    place = prims.convert(ordinals(x.shape, axes), dtypes.int32)
    first = prims.reduce("min", _if(ties, place, 2**31 - 1), axes)
    return [_if(op("eq", place, unreduce(first, axes, x.shape)), unreduce(g, axes, x.shape))]


@gradient_rule("cumulate")
def _cumulate(node: Node, g: Node) -> Cotangents:
    (x,) = node.args
    axis = node["axis"]
    if node["kind"] == "sum":
        return [flip(prims.cumulate("sum", flip(g, axis), axis), axis)]

    # s[i] = g[i] + s[i + 1] * x[i + 1] has no division, so it holds where x has zeros.
    def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
        total = op("add", slices[0], carries[0])
        return [scaled(total, slices[1]), total], []

    order = [axis, *other_axes(x.ndim, [axis])]
    xs = [prims.permute(g, order), prims.permute(x, order)]
    loop = control.scan(step, [prims.const(0, xs[0].shape[1:], x.dtype)], xs, x.shape[axis], reverse=True)
    totals = control.pick(with_history(loop, Hints({})), 1)  # with no contraction, no size matters
    return [scaled(unpermute(totals, order), shift(node, axis, 1, fill=1))]


@gradient_rule("contract")
def _contract(node: Node, g: Node) -> Cotangents:
    a, b = node.args
    batch, inner = node["batch"], node["inner"]
    rows, columns = a.ndim - batch - inner, b.ndim - batch - inner
    by_a = prims.contract(g, transposed(b, batch, inner), batch, columns)
    if prims.is_transient(node):  # with g on the left, the keys' gradient can share the values' kernel
        return [by_a, transposed(prims.contract(transposed(g, batch, rows), a, batch, rows), batch, columns)]
    return [by_a, prims.contract(transposed(a, batch, rows), g, batch, rows)]


def _is_tame(scores: Node) -> bool:
    """Whether no finite mask, which could swallow a row's other digits, is among the scores."""
    if scores.op == "where":
        rest = [x for x in scores.args[1:] if constant_of(x) != -math.inf]
    elif scores.op in ("mul", "convert", "reshape", "permute"):
        rest = [x for x in scores.args if constant_of(x) is None]
    else:
        return scores.op in ("contract", "tanh")
    return len(rest) == 1 and _is_tame(rest[0])


def _attention_weights(attention: Node) -> Node:
    """The softmax again, from the scores and each row's statistics; 0 in a row that a mask has emptied."""
    scores = attention.args[0]
    if attention.args[1].dtype.is_narrow and _is_tame(scores):
        rows = [prims.attend_statistic(attention, "log_sum")]
    else:
        peak, total = (prims.attend_statistic(attention, part) for part in ("peak", "log_total"))
        rows = [peak, _if(op("ne", total, -math.inf), total)]
    width = sizes.product(attention.shape[scores.ndim - 1 :])
    if not sizes.at_most(1, width):  # with no result to compute, no program stores them
        some = op("lt", 0, prims.size_value(width))
        rows = [op("where", some, row, math.inf if row is rows[-1] else 0) for row in rows]
    for row in rows:
        scores = op("sub", scores, unreduce(row, [scores.ndim - 1], scores.shape))
    # Summed in another order, huge scores can pass their peak by enough to overflow. Others never reach 1.
    return op("exp", op("minimum", scores, 1))


def _as_operand(x: Node) -> Node:
    """`x` rounded before its views, as for a contraction, so that one stored copy serves both."""
    return x.on(_as_operand(x.args[0])) if x.op in ("reshape", "permute") else prims.as_stored(x)


@gradient_rule("attend")
def _attend(node: Node, g: Node) -> Cotangents:
    scores, values, *scales = node.args
    batch, keys = node["batch"], scores.ndim - 1
    weights = _attention_weights(node)
    product = prims.contract(g, transposed(values, batch, 1), batch, node.ndim - keys)
    by_applied = by_weights = prims.convert(prims.transient(product), scores.dtype)
    applied = weights
    for scale in scales:
        applied, by_weights = (op("mul", x, prims.convert(scale, x.dtype)) for x in (weights, by_applied))
    terms = scaled(_as_operand(g), node)  # as in the product whose mean this is
    expected = prims.convert(prims.reduce("sum", terms, range(keys, node.ndim)), scores.dtype)
    turned = transposed(prims.convert(applied, g.dtype), batch, keys - batch)
    return [
        op("mul", weights, op("sub", by_weights, unreduce(expected, [keys], scores.shape))),
        prims.contract(turned, g, batch, keys - batch),
        *(prims.convert(op("mul", weights, by_applied), scale.dtype) for scale in scales),
    ]


@gradient_rule("attend_statistic")
def _attend_statistic(node: Node, g: Node) -> Cotangents:
    """The peak counts as a constant: whatever it is, the weights are the same."""
    scores, attention = node.args
    if node["part"] == "peak":
        return [None]
    return [op("mul", _attention_weights(attention), unreduce(g, [node.ndim], scores.shape))]


@gradient_rule("windows")
def _windows(node: Node, g: Node) -> Cotangents:
    return [windows.overlap_add(node, g)]


@gradient_rule("convolve")
def _convolve(node: Node, g: Node) -> Cotangents:
    roles = [role for role in windows.ROLES if role != node["role"]]
    tensors = {**dict(zip(roles, node.args)), node["role"]: g}
    results = []
    for role in roles:
        a, b = (tensors[other] for other in windows.ROLES if other != role)
        results.append(windows.convolve(role, a, b, tensors[role].shape, node["slides"], node["groups"]))
    return results
