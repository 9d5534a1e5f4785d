"""Reverse-mode differentiation, and its rules for the primitives that have several results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tdsl.ir import Graph, Hints, Node, ancestors, at, control, routines
from tdsl.ir.errors import TraceError
from tdsl.ir.formulas import constant_of, op, zeros_like
from tdsl.passes.gradient_rules import Cotangents, gradient_rule
from tdsl.passes.loops import is_frugal, with_history


@dataclass(frozen=True)
class Wanted:
    """What the rule of a node with several results gets."""

    cotangents: dict[int, Node]  # by the index of the result; the others are zero
    arguments: list[bool]  # whether the cotangent of each is wanted
    effects: list[Node]  # the rule appends those that it makes
    hints: Hints


def recorded(loop: Node, hints: Hints, frugal: bool) -> Node:
    """The scan as its gradient needs it. A `while_loop` has none, and can stack nothing."""
    return loop if loop["length"] is None else with_history(loop, hints, frugal)


def smooth_ancestors(roots: Iterable[Node], feeds: Mapping[Node, Node] | None = None) -> set[Node]:
    """The values whose derivatives can reach `roots`. `feeds` gives a loop's next value for each carry."""

    def follow(node: Node) -> Sequence[Node]:
        if feeds and node in feeds:
            return [feeds[node]]
        if node.op == "custom_vjp":
            return node.args[node["outputs"] : node["outputs"] + node["primals"] + node["closed"]]
        return () if node.op == "stop_gradient" else node.args

    return set(ancestors(roots, lambda node: not (node.dtype.is_float or node.primitive.result), follow))


def smooth_in_step(loop: Node, results: Iterable[int]) -> set[Node]:
    """The values of a scan's body whose derivatives can reach these results."""
    body, count = loop["body"], loop["carries"]
    roots = (body.inputs[index] if index < count else body.outputs[index] for index in results)
    return smooth_ancestors(roots, dict(zip(body.inputs[:count], body.outputs)))


def pull_back(
    outputs: Sequence[Node],
    cotangents: Cotangents,
    variables: Sequence[Node],
    effects: list[Node],
    hints: Hints,
) -> list[Node | None]:
    """The cotangents of `variables`, given those of `outputs`. None stands for zero on both sides."""
    first = min((x.serial for x in variables), default=0)
    ends = set(variables)
    active, path = set(variables), []
    for node in ancestors(outputs, stop=lambda node: node.serial < first or node in ends):
        carries_floats = node.dtype.is_float or node.primitive.result
        if carries_floats and node.op != "stop_gradient" and not active.isdisjoint(node.args):
            active.add(node)
            path.append(node)

    totals: dict[Node, Node] = {}
    picked: dict[Node, dict[int, Node]] = {}

    def give(nodes: Sequence[Node], terms: Cotangents) -> None:
        for node, term in zip(nodes, terms):
            if term is not None and node in active:
                totals[node] = _sum(totals.get(node), term)

    give(outputs, cotangents)
    for node in reversed(path):
        with at(node.location):
            if node in picked:
                asked = Wanted(picked.pop(node), [arg in active for arg in node.args], effects, hints)
                give(node.args, gradient_rule[node.primitive](node, asked))
            elif node in totals and node.op == "pick":
                parts = picked.setdefault(node.args[0], {})
                parts[node["index"]] = _sum(parts.get(node["index"]), totals.pop(node))
            elif node in totals:
                give(node.args, gradient_rule[node.primitive](node, totals.pop(node)))
    return [totals.get(x) for x in variables]


def _sum(total: Node | None, term: Node) -> Node:
    """total + term. What would be scattered into zeros goes into the other, saving a whole table."""
    if total is None:
        return term
    for sparse, other in ((term, total), (total, term)):
        if sparse.op == "scatter" and sparse["mode"] == "add" and constant_of(sparse.args[0]) == 0:
            return sparse.on(other, *sparse.args[1:])
    return op("add", total, term)


def _pull_back_through(
    graph: Graph,
    args: Sequence[Node],
    cotangents: dict[int, Node],
    wanted: Sequence[bool],
    hints: Hints,
    known: Mapping[Node, Node] | None = None,
) -> tuple[list[Node | None], list[Node]]:
    """Computes `graph` on `args` again, but for `known` values; gives the wanted cotangents, and effects."""
    marked = [control.mark(arg) if want else arg for arg, want in zip(args, wanted)]
    done = graph.apply(
        marked, lambda old, new: control.saved(new, known[old]) if known and old in known else new
    )
    effects = [done[node] for node in graph.effects if node.op == "bind_size"]  # the rest were checked before
    variables = [x for x, want in zip(marked, wanted) if want]
    outputs = [done[graph.outputs[index]] for index in cotangents]
    found = iter(pull_back(outputs, [*cotangents.values()], variables, effects, hints))
    return [next(found) if want else None for want in wanted], effects


@gradient_rule("checkpoint")
def _checkpoint(node: Node, asked: Wanted) -> Cotangents:
    args = [control.barrier(arg) for arg in node.args]
    found, effects = _pull_back_through(node["body"], args, asked.cotangents, asked.arguments, asked.hints)
    asked.effects.extend(effects)
    return found


@gradient_rule("custom_vjp")
def _custom_vjp(node: Node, asked: Wanted) -> Cotangents:
    outputs = node["outputs"]
    closed, residuals = outputs + node["primals"], outputs + node["primals"] + node["closed"]
    if any(asked.arguments[closed:residuals]):
        raise TraceError(
            "a gradient is wanted for a tensor that this custom_vjp function captures",
            "pass that tensor as an argument, or capture tdsl.stop_gradient of it",
            at=node.location,
        )
    cotangents = [asked.cotangents.get(i) or zeros_like(node.args[i]) for i in range(outputs)]
    found, effects = control.inline(node["backward"], [*cotangents, *node.args[residuals:]])
    asked.effects.extend(effects)
    return [*[None] * outputs, *found]


@gradient_rule("call_torch")
def _call_torch(node: Node, asked: Wanted) -> Cotangents:
    wanted = [n for n, want in enumerate(asked.arguments) if want]
    routine = node["routine"].pullback(wanted, [*asked.cotangents])
    types = [(node.args[n].shape, node.args[n].dtype) for n in wanted]
    call = routines.call_torch(routine, (*node.args, *asked.cotangents.values()), types, node["sizes"])
    return [control.pick(call, wanted.index(n)) if n in wanted else None for n in range(len(node.args))]


@gradient_rule("cond")
def _cond(node: Node, asked: Wanted) -> Cotangents:
    """Another cond, so that nothing of the branch not taken reaches the gradient."""
    (predicate, *args), wanted = node.args, asked.arguments[1:]

    def branch(name: str) -> control.Fragment:
        found, effects = _pull_back_through(node[name], args, asked.cotangents, wanted, asked.hints)
        return [g or zeros_like(arg) for g, arg, want in zip(found, args, wanted) if want], effects

    backward = control.cond(predicate, lambda: (branch("if_true"), branch("if_false")))
    asked.effects.extend(control.effects_of(backward))
    results = (control.pick(backward, index) for index in range(sum(wanted)))
    return [None, *(next(results) if want else None for want in wanted)]


@gradient_rule("scan")
def _scan(node: Node, asked: Wanted) -> Cotangents:
    """A scan the other way, whose step computes the original one again from its history.

    It carries the cotangents of the carries, and the running totals of those of the consts.
    """
    body, count = node["body"], node["carries"]
    init, xs, consts = control.scan_parts(node, node.args)
    needed = smooth_in_step(node, asked.cotangents)
    if not any(want and x in needed for x, want in zip(body.inputs, asked.arguments)):
        return []
    if node["length"] is None:
        raise TraceError(
            "a reverse gradient cannot pass through a while_loop, which keeps none of its steps",
            "Use tdsl.scan with a bound on the length, or tdsl.jvp, or tdsl.stop_gradient of the result.",
            at=node.location,
        )
    wanted = [
        x in needed and (index < count or asked.arguments[index]) for index, x in enumerate(body.inputs)
    ]
    by_carry, by_slice, by_const = (
        [index for index in part if wanted[index]] for part in control.scan_parts(node, range(len(wanted)))
    )
    seeded = [index for index in asked.cotangents if index >= count]
    products = {y: index for index, y in enumerate(body.outputs) if index >= count and y.op == "contract"}
    history = [control.pick(node, len(body.outputs) - count + index) for index in range(count)]

    def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
        primals, rest = slices[: count + len(xs)], slices[count + len(xs) :]
        seeds, known = rest[: len(seeded)], dict(zip(products, rest[len(seeded) :]))
        cotangents = dict(zip([*by_carry, *seeded], [*carries[: len(by_carry)], *seeds]))
        found, effects = _pull_back_through(body, [*primals, *consts], cotangents, wanted, asked.hints, known)
        dense = [g or zeros_like(x) for g, x in zip(found, body.inputs)]
        totals = [_sum(total, dense[index]) for total, index in zip(carries[len(by_carry) :], by_const)]
        return [*(dense[i] for i in by_carry), *totals, *(dense[i] for i in by_slice)], effects

    start = [asked.cotangents.get(index) or zeros_like(init[index]) for index in by_carry]
    start += [zeros_like(node.args[index]) for index in by_const]
    sequences = [*history, *xs, *(asked.cotangents[index] for index in seeded)]
    sequences += [control.pick(node, index) for index in products.values()]
    backward = control.scan(step, start, sequences, node["length"], not node["reverse"])
    backward = with_history(backward, asked.hints, is_frugal(node))
    asked.effects.extend(control.effects_of(backward))
    order = [*by_carry, *by_const, *by_slice]
    results = {index: control.pick(backward, place) for place, index in enumerate(order)}
    return [results.get(index) for index in range(len(node.args))]
