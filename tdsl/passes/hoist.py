"""Moves out of each `scan` the work that is no part of its recurrence, and does it for all steps at once.

Before the loop goes what needs no carry, such as an input projection. After it goes what no carry
needs, such as an output projection, and the running sums that no step reads, such as weight
gradients. Elementwise work stays, since it costs less than storing its result. A differentiated scan
with a `checkpoint` in its step loses only what is the same at every step, and so does one with no length.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tdsl.ir import Graph, Hints, Node, ancestors, at, control, prims
from tdsl.ir.formulas import constant_of, op, zeros_like
from tdsl.passes.batching import batched, can_batch, move_first
from tdsl.passes.loops import is_frugal, prune_loops, worth_stacking
from tdsl.passes.splice import splice


def hoist_loops(graph: Graph, hints: Hints) -> Graph:
    def hoisted(graph: Graph) -> Graph:
        return splice(graph, lambda node: _Scan(node, hints).split() if _repeats(node) else ([node], []))

    if not control.contains(graph, "scan"):
        return graph
    return prune_loops(control.everywhere(prune_loops(graph), hoisted))


def _repeats(node: Node) -> bool:
    return node.op == "scan" and "optional" not in node.params


def _is_heavy(value: Node) -> bool:
    traits = value.primitive
    return can_batch(value) and not (traits.pointwise or traits.view or traits.effect)


class _Sum(NamedTuple):
    """The nodes of a running sum, the values that it needs of every step, and those that it just adds."""

    nodes: list[Node]
    stacked: list[Node]
    tallied: list[Node]


class _Scan:
    """One scan, whose body's nodes are sorted by where they can be computed."""

    def __init__(self, node: Node, hints: Hints) -> None:
        self.node, self.length, self.count = node, node["length"], node["carries"]
        self.body: Graph = node["body"]
        self.init, self.xs, self.consts = control.scan_parts(node, node.args)
        self.carries, slices, consts = control.scan_parts(node, self.body.inputs)
        stacked = (*slices, *self.body.outputs[self.count :])
        self.small: Callable[[Node], bool] = (
            (lambda value: False) if is_frugal(node) else worth_stacking(stacked, hints)
        )
        self.uses = Counter((*self.body.outputs, *(arg for value in self.body.nodes for arg in value.args)))
        self.storable: set[Node] = set()  # can be had after the loop
        self.late: set[Node] = set()  # can be computed after the loop, and is worth it
        self.linear: set[Node] = set()  # its sum over the steps is better had from its arguments
        #: Outside the loop: the values that are the same at each step, and others for all steps at once.
        self.fixed, self.stacks = dict(zip(consts, self.consts)), dict(zip(slices, self.xs))
        for value in self.body.nodes[len(self.body.inputs) :]:
            if all(arg in self.fixed for arg in value.args) and (can_batch(value) or not value.args):
                if value.op != "require":
                    self.fixed[value] = value.on(*(self.fixed[arg] for arg in value.args))
            elif all(map(self.outside, value.args)) and self.movable(value):
                self.stacks[value] = self.batched(value)

    def outside(self, value: Node) -> bool:
        return value in self.fixed or value in self.stacks

    def movable(self, value: Node) -> bool:
        return value.primitive.view or (can_batch(value) and self.small(value))

    def stack(self, value: Node) -> Node:
        if value in self.fixed:
            return prims.broadcast(self.fixed[value], (self.length, *value.shape))
        return self.stacks[value]

    def batched(self, value: Node) -> Node:
        return batched(value, [self.fixed.get(arg) or self.stacks[arg] for arg in value.args], self.length)

    def additions(self, index: int) -> list[Node]:
        """The additions that lead from a carry to its next value, if the step does nothing else with it."""
        value, chain = self.carries[index], []
        while self.uses[value] == 1 and self.body.users[value]:
            (user,) = self.body.users[value]
            if user.op != "add" and not (user.op == "scatter" and value in _terms(user)[0]):
                return []
            chain.append(value := user)
        alone = value is self.body.outputs[index] and self.uses[value] == 1
        return chain if alone and value.dtype.is_float else []

    def classify(self, chains: Sequence[Sequence[Node]], recurrent: Collection[Node]) -> None:
        """Fills `storable`, `late` and `linear`. Each of `chains` holds the additions of a running sum."""
        for value in self.body.nodes:
            ready = self.storable.issuperset(value.args)
            if self.outside(value) or self.small(value) or (ready and value.primitive.view):
                self.storable.add(value)
            if value in recurrent or value in self.fixed:
                continue
            worth = _is_heavy(value) or not self.late.isdisjoint(value.args)
            if ready and worth and self.movable(value) and value.op != "require":
                self.late.add(value)
            terms, operands = _terms(value)
            affordable = _is_sum(value) and self.storable.issuperset(operands or terms)
            if affordable or not self.linear.isdisjoint(terms):
                self.linear.add(value)
        for chain in chains:
            if not self.linear.isdisjoint(chain):
                self.linear.update(chain)

    def parts(self, index: int) -> _Sum:
        """A running sum, taken apart as far as it is linear."""
        nodes = ancestors(
            [self.body.outputs[index]], follow=lambda x: _terms(x)[0] if x in self.linear else ()
        )
        nodes.remove(self.carries[index])
        ends = [value for value in nodes if value not in self.linear]
        operands = [x for value in nodes if value in self.linear for x in _terms(value)[1]]
        early = [value for value in ends if self.outside(value) or value in self.late]
        return _Sum(nodes, [*operands, *early], [value for value in ends if value not in early])

    def computed_after(self, value: Node) -> bool:
        view = value.primitive.view and value.args[0] in self.storable
        return not self.outside(value) and (value in self.late or view)

    def split(self) -> control.Fragment:
        """The scan's results and effects, from a smaller scan with work before and after it."""
        body, ys = self.body, self.body.outputs[self.count :]
        summable = range(0 if self.length is None else self.count)
        chains = {index: chain for index in summable if (chain := self.additions(index))}
        moved_effects = [self.stacks[effect] for effect in body.effects if effect in self.stacks]
        effects = [effect for effect in body.effects if effect not in self.stacks]
        roots = [*(body.outputs[index] for index in range(self.count) if index not in chains), *effects]
        self.classify([*chains.values()], set(ancestors(roots, stop=self.outside)))

        sums = {index: self.parts(index) for index in chains if body.outputs[index] in self.linear}
        sums = {index: parts for index, parts in sums.items() if self.storable.issuperset(parts.stacked)}
        kept = [index for index in range(self.count) if index not in sums]
        tallied = list(dict.fromkeys(value for parts in sums.values() for value in parts.tallied))
        wanted = [*self.late.intersection(ys), *(x for parts in sums.values() for x in parts.stacked)]
        after = ancestors(wanted, follow=lambda value: value.args if self.computed_after(value) else ())
        stored = [value for value in after if not self.computed_after(value) and not self.outside(value)]
        stored += [y for y in ys if y not in self.late]

        loop = self.remainder(kept, tallied, stored, effects)
        picks = (control.pick(loop, place) for place in itertools.count())
        finals, tallies = dict(zip(kept, picks)), dict(zip(tallied, picks))
        for value, stack in zip(stored, picks):
            self.fixed.pop(value, None)
            self.stacks[value] = stack
        for value in filter(self.computed_after, after):
            self.stacks[value] = self.batched(value)
        for index, parts in sums.items():
            totals = {**tallies, self.carries[index]: self.init[index]}
            for value in parts.nodes:
                with at(value.location):
                    totals[value] = totals.get(value) or self.summed(value, totals)
            finals[index] = totals[body.outputs[index]]
        results = [*(finals[index] for index in range(self.count)), *map(self.stack, ys)]
        return results, [*moved_effects, *control.effects_of(loop)]

    def remainder(
        self, kept: Sequence[int], tallied: Sequence[Node], stored: Sequence[Node], effects: Sequence[Node]
    ) -> Node:
        """The scan that carries `kept` and the sums of `tallied`, and stacks `stored`."""
        body = self.body
        early = [value for value in self.stacks if _is_heavy(value)]
        from_consts = control.between(body.inputs[self.count + len(self.xs) :], self.fixed)

        def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
            given = dict(zip(early, slices[len(self.xs) :]))

            def use(old: Node, new: Node) -> Node:
                widens = old.op == "convert" and old.dtype.itemsize > old.args[0].dtype.itemsize
                once = old in self.fixed and old in from_consts and not old.primitive.view and not widens
                return self.fixed[old] if once else given.get(old, new)

            current = {**dict(enumerate(self.init)), **dict(zip(kept, carries))}
            done = body.apply([*current.values(), *slices[: len(self.xs)], *self.consts], use)
            outputs = [done[body.outputs[index]] for index in kept]
            outputs += [op("add", total, done[value]) for total, value in zip(carries[len(kept) :], tallied)]
            return [*outputs, *(done[value] for value in stored)], [done[effect] for effect in effects]

        init = [*(self.init[index] for index in kept), *map(zeros_like, tallied)]
        xs = [*self.xs, *(self.stacks[value] for value in early)]
        return control.scan(step, init, xs, self.length, self.node["reverse"])

    def summed(self, value: Node, totals: dict[Node, Node]) -> Node:
        """The sum of `value` over the steps, given those of its terms."""
        if value not in self.linear:
            return (
                zeros_like(value) if constant_of(value) == 0 else prims.reduce("sum", self.stack(value), [0])
            )
        terms, operands = _terms(value)
        stacks = [self.stack(operand) for operand in operands]
        if value.op == "scatter":
            return prims.scatter(totals[terms[0]], stacks[0], value["axes"], stacks[1:], "add", unique=False)
        if value.op == "contract":
            batch, inner = value["batch"], value["inner"]
            a, b = move_first(stacks[0], operands[0].ndim - inner), move_first(stacks[1], batch)
            return replace(prims.contract(a, b, batch, inner + 1), dtype=value.dtype)
        return value.on(*(totals[term] for term in terms))


def _is_sum(value: Node) -> bool:
    """Whether `value` sums over something, which then need not happen at every step."""
    kind = value.params.get("kind") or value.params.get("mode")
    return value.op == "contract" or (value.op, kind) in (("reduce", "sum"), ("scatter", "add"))


def _terms(value: Node) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The arguments that `value` is a linear function of, and the operands of the sum that it takes."""
    if _is_sum(value):
        count = int(value.op != "contract")
        return value.args[:count], value.args[count:]
    exact = value.op == "convert" and value.args[0].dtype.is_float and not value.dtype.is_narrow
    view = value.primitive.view and value.params.get("value", 0) == 0
    return (value.args if exact or view or value.op in ("add", "sub", "neg") else ()), ()
