"""Forward-mode differentiation.

A gradient rule is linear in its cotangent, and its own gradient by that is the tangent. So a primitive needs
a rule here only where that would cost time or memory.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from tdsl.ir import Graph, Hints, Node, control, dtypes, prims
from tdsl.ir.formulas import op, unreduce, zeros_like
from tdsl.passes.gradient_rules import gradient_rule
from tdsl.passes.loops import is_frugal
from tdsl.passes.pullback import Wanted, pull_back, recorded, smooth_ancestors, smooth_in_step
from tdsl.passes.splice import spliced

#: One for each argument of a node or input of a graph. None is zero.
Tangents = Sequence[Node | None]


@dataclass(frozen=True)
class _Pushed:
    """The results of a graph or a node, the tangents of some by their positions, and the effects."""

    results: Sequence[Node]
    tangents: Mapping[int, Node]
    effects: Sequence[Node]

    def with_tangents(self, chosen: Collection[int]) -> control.Fragment:
        dense = (self.tangents.get(n) or zeros_like(self.results[n]) for n in chosen)
        return [*self.results, *dense], self.effects


def expand_jvp(node: Node, hints: Hints) -> control.Fragment:
    """What a `jvp` node stands for. Its body holds no transformation."""
    body = node["body"]
    args, given = node.args[: len(body.inputs)], dict(enumerate(node.args[len(body.inputs) :]))
    every = range(len(body.outputs))
    return _push(body, args, [*map(given.get, range(len(args)))], every, hints).with_tangents(every)


def _push(
    graph: Graph, args: Sequence[Node], given: Tangents, wanted: Collection[int], hints: Hints
) -> _Pushed:
    """`graph` on `args`, with the tangents of the outputs at `wanted`."""
    needed = smooth_ancestors(graph.outputs[n] for n in wanted)
    found = dict(zip(graph.inputs, given))

    def rule(old: Node, node: Node) -> control.Fragment:
        tangents = [found.get(arg) for arg in old.args]
        if old not in needed or old.op == "stop_gradient" or not any(tangents):
            return [node], []
        if not old.primitive.result:
            found[old] = _tangent(node, tangents, hints)
            return [node], []
        picks = [pick for pick in graph.users[old] if pick in needed]
        chosen = sorted({pick["index"] for pick in picks})
        pushed = _SEVERAL.get(old.op, _transposed)(node, tangents, chosen, hints)
        found.update({pick: pushed.tangents.get(pick["index"]) for pick in picks})
        return pushed.results, pushed.effects

    outputs, effects = spliced(graph, args, rule)
    return _Pushed(outputs, {n: t for n in wanted if (t := found.get(graph.outputs[n]))}, effects)


def _tangent(node: Node, tangents: Tangents, hints: Hints) -> Node | None:
    if node.primitive.view or node.op in ("concat", "gather", "windows", "barrier"):
        args = [t or (zeros_like(x) if x.dtype.is_float else x) for x, t in zip(node.args, tangents)]
        unfilled = {"value": 0.0} if "value" in node.params else {}
        return replace(node, args=tuple(args), params={**node.params, **unfilled})
    if node.op in _SINGLE:
        return _SINGLE[node.op](node, *tangents)
    cotangent = control.mark(zeros_like(node))
    return pull_back(
        *_paired(gradient_rule[node.primitive](node, cotangent), tangents), [cotangent], [], hints
    )[0]


def _paired(gradients: Tangents, tangents: Tangents) -> tuple[list[Node], list[Node]]:
    pairs = [(g, t) for g, t in zip(gradients, tangents) if g and t]
    return [g for g, _ in pairs], [t for _, t in pairs]


def _transposed(node: Node, tangents: Tangents, chosen: Sequence[int], hints: Hints) -> _Pushed:
    """As in `_tangent`, for several results. The gradient's checks would see only zeros, and are left out."""
    cotangents = {n: control.mark(zeros_like(control.pick(node, n))) for n in chosen}
    asked = Wanted(cotangents, [t is not None for t in tangents], [], hints)
    gradients = gradient_rule[node.primitive](node, asked)
    found = pull_back(*_paired(gradients, tangents), [*cotangents.values()], asked.effects, hints)
    effects = [effect for effect in asked.effects if effect.op == "bind_size"]
    return _Pushed([node], {n: t for n, t in zip(chosen, found) if t}, effects)


def _total(*terms: Node | None) -> Node:
    return reduce(partial(op, "add"), filter(None, terms))


def _product(node: Node, by_left: Node | None, by_right: Node | None) -> Node:
    """Attention's scores stay transient."""
    left, right = node.args
    return _total(by_left and node.on(by_left, right), by_right and node.on(left, by_right))


def _weights(attention: Node) -> Node:
    """The softmax, which is the gradient of the logarithm of its total."""
    total = prims.attend_statistic(attention, "log_total")
    (weights,) = gradient_rule[total.primitive](total, prims.const(1, total.shape, total.dtype))
    assert weights is not None
    return weights


def _expectation(weights: Node, x: Node, batch: int) -> Node:
    """Each row's sum of weights * x, as a contraction, so as to store neither. It does not round them."""
    terms = prims.convert(op("mul", weights, x), dtypes.widened(x.dtype))
    ones = prims.const(1, (*x.shape[:batch], x.shape[-1]), terms.dtype)
    return prims.convert(prims.contract(terms, ones, batch, 1), x.dtype)


def _attend(node: Node, by_scores: Node | None, by_values: Node | None, by_scale: Node | None = None) -> Node:
    (scores, values, *scales), batch, weights = node.args, node["batch"], _weights(node)

    def scaled(x: Node, *factors: Node) -> Node:
        return reduce(partial(op, "mul"), (prims.convert(factor, x.dtype) for factor in factors), x)

    def applied(x: Node, to: Node) -> Node:
        return prims.contract(prims.convert(x, to.dtype), to, batch, 1)

    changes = [scaled(weights, by_scale)] if by_scale else []
    if by_scores:
        mean = unreduce(_expectation(weights, by_scores, batch), [scores.ndim - 1], scores.shape)
        changes.append(scaled(weights, op("sub", by_scores, mean), *scales))
    by_weights = applied(_total(*changes), values) if changes else None
    return _total(by_weights, by_values and applied(scaled(weights, *scales), by_values))


def _attend_statistic(node: Node, by_scores: Node | None, _: Node | None) -> Node | None:
    attention = node.args[1]
    if by_scores is None or node["part"] == "peak":
        return None
    return _expectation(_weights(attention), by_scores, attention["batch"])


def _parted(node: Node, count: int, varying: Sequence[int]) -> _Pushed:
    """From a node whose results are `count` values, and then the tangents of those at `varying`."""
    picks = [control.pick(node, n) for n in range(count + len(varying))]
    return _Pushed(picks[:count], dict(zip(varying, picks[count:])), control.effects_of(node))


def _checkpoint(node: Node, tangents: Tangents, chosen: Sequence[int], hints: Hints) -> _Pushed:
    body = node["body"]
    both = control.checkpoint(lambda: _push(body, node.args, tangents, chosen, hints).with_tangents(chosen))
    return _parted(both, len(body.outputs), chosen)


def _cond(node: Node, tangents: Tangents, chosen: Sequence[int], hints: Hints) -> _Pushed:
    def branch(name: str) -> control.Fragment:
        return _push(node[name], node.args[1:], tangents[1:], chosen, hints).with_tangents(chosen)

    both = control.cond(node.args[0], lambda: (branch("if_true"), branch("if_false")))
    return _parted(both, len(node["if_true"].outputs), chosen)


def _scan(node: Node, tangents: Tangents, chosen: Sequence[int], hints: Hints) -> _Pushed:
    """One loop for values and tangents. It is built again until no further carry comes to have a tangent."""
    body, count, needed = node["body"], node["carries"], smooth_in_step(node, chosen)
    init, xs, consts = control.scan_parts(node, node.args)
    by_init, by_xs, by_consts = control.scan_parts(node, tangents)
    wanted = sorted({*chosen, *(n for n in range(count) if body.inputs[n] in needed)})
    sequences = {count + n: t for n, t in enumerate(by_xs) if t}
    carried, varying = list[int](), [n for n in wanted if n < count and by_init[n]]

    def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
        given = dict(zip([*carried, *sequences], [*carries[count:], *slices[len(xs) :]]))
        args = [*carries[:count], *slices[: len(xs)], *consts]
        pushed = _push(body, args, [*map(given.get, range(count + len(xs))), *by_consts], wanted, hints)
        varying[:] = sorted({*carried, *pushed.tangents})
        values, effects = pushed.with_tangents([*carried, *(n for n in varying if n >= count)])
        ends = len(body.outputs), len(body.outputs) + len(carried)
        return [*values[:count], *values[slice(*ends)], *values[count : ends[0]], *values[ends[1] :]], effects

    while True:
        carried = [n for n in varying if n < count]
        start = [*init, *(by_init[n] or zeros_like(init[n]) for n in carried)]
        loop = control.scan(step, start, [*xs, *sequences.values()], node["length"], node["reverse"])
        if carried == [n for n in varying if n < count]:
            break
    loop = recorded(loop, hints, is_frugal(node))
    picks = [control.pick(loop, n) for n in range(len(body.outputs) + len(varying))]
    ys = slice(len(start), len(body.outputs) + len(carried))
    found = dict(zip(varying, [*picks[count : ys.start], *picks[ys.stop :]]))
    return _Pushed([*picks[:count], *picks[ys]], found, control.effects_of(loop))


_SINGLE: dict[str, Callable[..., Node | None]] = {
    "contract": _product,
    "attend": _attend,
    "attend_statistic": _attend_statistic,
}
#: Each takes a node, the tangents of its arguments, the results whose tangents are wanted, and the hints.
_SEVERAL: dict[str, Callable[..., _Pushed]] = {"checkpoint": _checkpoint, "cond": _cond, "scan": _scan}
