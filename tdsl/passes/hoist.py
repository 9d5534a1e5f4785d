"""Moves out of each `scan` the work that is no part of its recurrence, and does it for all steps at once.

Before the loop goes what needs no carry, such as an input projection. After it goes what no carry
needs, such as an output projection, and the running sums that no step reads, such as weight
gradients. Elementwise work stays, since it costs less than storing its result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tdsl.ir import control
from tdsl.ir import primitives as prims
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.formulas import constant_of, other_axes, positions
from tdsl.ir.graph import Graph, Node, ancestors
from tdsl.ir.location import at
from tdsl.passes.loops import prune_loops, worth_stacking
from tdsl.passes.splice import splice

_HEAVY = frozenset({"contract", "reduce", "cumulate", "gather"})
_BATCHABLE = frozenset({*ELEMENTWISE, *prims.VIEWS, *_HEAVY, "convert", "astype", "bitcast", "require"})


def hoist_loops(graph: Graph) -> Graph:
    """Takes a graph that `lower_control` has been through."""
    return prune_loops(_hoisted(prune_loops(graph))) if control.contains(graph, "scan") else graph


def _hoisted(graph: Graph) -> Graph:
    def hoist(node: Node) -> control.Traced:
        return _Loop(control.map_subgraphs(node, _hoisted)).split() if node.op == "scan" else ([node], [])

    return splice(graph, hoist)


def _move_first(x: Node, place: int) -> Node:
    return prims.permute(x, [*range(1, place + 1), 0, *range(place + 1, x.ndim)])


class _Loop:
    def __init__(self, node: Node) -> None:
        self.node, self.length, self.count = node, node["length"], node["carries"]
        self.body: Graph = node["body"]
        self.init, self.xs, self.consts = control.scan_parts(node, node.args)
        self.carries, slices, consts = control.scan_parts(node, self.body.inputs)
        self.small = worth_stacking((*slices, *self.body.outputs[self.count :]))
        self.uses = Counter((*self.body.outputs, *(arg for value in self.body.nodes for arg in value.args)))
        #: Outside the loop: the values that are the same at each step, and others for all steps at once.
        self.fixed, self.stacks = dict(zip(consts, self.consts)), dict(zip(slices, self.xs))
        for value in self.body.nodes[len(self.body.inputs) :]:
            if all(arg in self.fixed for arg in value.args) and (value.op in _BATCHABLE or not value.args):
                if value.op != "require":
                    self.fixed[value] = value.on(*(self.fixed[arg] for arg in value.args))
            elif all(map(self.outside, value.args)) and self.movable(value):
                self.stacks[value] = self.batched(value)

    def outside(self, value: Node) -> bool:
        return value in self.fixed or value in self.stacks

    def movable(self, value: Node) -> bool:
        return value.op in prims.VIEWS or (value.op in _BATCHABLE and self.small(value))

    def stack(self, value: Node) -> Node:
        if value in self.fixed:
            return prims.broadcast(self.fixed[value], (self.length, *value.shape))
        return self.stacks[value]

    def batched(self, value: Node) -> Node:
        """`value` for all steps, along a new first axis."""
        with at(value.location):
            args = [self.stack(arg) for arg in value.args]
            if value.op == "contract":
                return self.batched_contract(value, *args)
            if value.op == "gather":
                if value.args[0] in self.fixed:
                    return prims.gather(self.fixed[value.args[0]], value["axes"], args[1:])
                axes = [0, *(axis + 1 for axis in value["axes"])]
                return prims.gather(args[0], axes, [positions(args[1].shape, 0), *args[1:]])
        params = dict(value.params)
        if "axis" in params:
            params["axis"] += 1
        if "axes" in params:
            params["axes"] = tuple(axis + 1 for axis in params["axes"])
        if "order" in params:
            params["order"] = (0, *(axis + 1 for axis in params["order"]))
        return replace(value, args=tuple(args), shape=(self.length, *value.shape), params=params)

    def batched_contract(self, value: Node, a: Node, b: Node) -> Node:
        (left, right), batch, inner = value.args, value["batch"], value["inner"]
        if right in self.fixed:
            place, product = batch, prims.contract(_move_first(a, batch), self.fixed[right], batch, inner)
        elif left in self.fixed:
            place = left.ndim - inner
            product = prims.contract(self.fixed[left], _move_first(b, batch + inner), batch, inner)
        else:
            place, product = 0, prims.contract(a, b, batch + 1, inner)
        return prims.permute(replace(product, dtype=value.dtype), [place, *other_axes(product.ndim, [place])])

    def additions(self, index: int) -> list[Node]:
        """The additions that lead from a carry to its next value, if the step does nothing else with it."""
        value, chain = self.carries[index], []
        while self.uses[value] == 1 and self.body.users[value]:
            (user,) = self.body.users[value]
            if user.op != "add" and not (_is_sum(user) and value in _terms(user)[0]):
                return []
            chain.append(value := user)
        alone = value is self.body.outputs[index] and self.uses[value] == 1
        return chain if alone and value.dtype.is_float else []

    def split(self) -> control.Traced:
        """The scan's results and effects, from a smaller scan with work before and after it."""
        body = self.body
        sums = {index: chain for index in range(self.count) if (chain := self.additions(index))}
        moved_effects = [self.stacks[effect] for effect in body.effects if effect in self.stacks]
        effects = [effect for effect in body.effects if effect not in self.stacks]
        roots = [*(body.outputs[index] for index in range(self.count) if index not in sums), *effects]
        recurrent = set(ancestors(roots, stop=self.outside))

        late: set[Node] = set()  # can be computed after the loop, and is worth it
        storable: set[Node] = set()  # can be had after the loop
        linear: set[Node] = set()  # its sum over the steps is better had from its arguments
        for value in body.nodes:
            ready = all(arg in storable for arg in value.args)
            if self.outside(value) or self.small(value) or (ready and value.op in prims.VIEWS):
                storable.add(value)
            if value in recurrent or value in self.fixed:
                continue
            worth = value.op in _HEAVY or not late.isdisjoint(value.args)
            if ready and worth and self.movable(value) and value.op != "require":
                late.add(value)
            terms, operands = _terms(value)
            if (_is_sum(value) and storable.issuperset(operands)) or not linear.isdisjoint(terms):
                linear.add(value)

        def parts(index: int) -> tuple[list[Node], list[Node]]:
            """The linear nodes of a running sum, and the values that they read at every step."""
            inner = _reach([body.outputs[index]], lambda value: _terms(value)[0] if value in linear else [])
            read = [x for value in inner for x in (_terms(value)[1] if value in linear else [value])]
            return inner, [x for x in read if x is not self.carries[index]]

        for chain in sums.values():
            if not linear.isdisjoint(chain):
                linear.update(chain)
        summed = {index: parts(index) for index in sums if body.outputs[index] in linear}
        summed = {index: found for index, found in summed.items() if storable.issuperset(found[1])}
        kept = [index for index in range(self.count) if index not in summed]

        def computed(value: Node) -> bool:
            view = value.op in prims.VIEWS and value.args[0] in storable
            return not self.outside(value) and (value in late or view)

        ys = body.outputs[self.count :]
        wanted = [*(y for y in ys if y in late), *(x for _, read in summed.values() for x in read)]
        after = _reach(wanted, lambda value: value.args if computed(value) else [])
        stored = [value for value in after if not computed(value) and not self.outside(value)]
        stored += [y for y in ys if y not in late]
        loop = self.remainder(kept, stored, effects)

        results = {index: control.pick(loop, place) for place, index in enumerate(kept)}
        for place, value in enumerate(stored, len(kept)):
            self.fixed.pop(value, None)
            self.stacks[value] = control.pick(loop, place)
        for value in filter(computed, after):
            self.stacks[value] = self.batched(value)
        for index, (inner, _) in summed.items():
            results[index] = self.total(index, inner, linear)
        finals = [results[index] for index in range(self.count)]
        return [*finals, *map(self.stack, ys)], [*moved_effects, *control.effects_of(loop)]

    def remainder(self, kept: Sequence[int], stored: Sequence[Node], effects: Sequence[Node]) -> Node:
        """The scan with the carries `kept` and the ys `stored`, reading what was computed before it."""
        body = self.body
        early = [value for value in self.stacks if value.op in _HEAVY]
        from_consts = control.between(body.inputs[self.count + len(self.xs) :], self.fixed)

        def step(carries: list[Node], slices: list[Node]) -> control.Traced:
            given = dict(zip(early, slices[len(self.xs) :]))

            def use(old: Node, new: Node) -> Node:
                widens = old.op == "convert" and old.dtype.itemsize > old.args[0].dtype.itemsize
                once = old in self.fixed and old in from_consts and old.op not in prims.VIEWS and not widens
                return self.fixed[old] if once else given.get(old, new)

            current = {**dict(enumerate(self.init)), **dict(zip(kept, carries))}
            done = body.apply([*current.values(), *slices[: len(self.xs)], *self.consts], use)
            outputs = [*(body.outputs[index] for index in kept), *stored]
            return [done[value] for value in outputs], [done[effect] for effect in effects]

        xs = [*self.xs, *(self.stacks[value] for value in early)]
        return control.scan(step, [self.init[index] for index in kept], xs, self.length, self.node["reverse"])

    def total(self, index: int, inner: Sequence[Node], linear: Collection[Node]) -> Node:
        """The last value of a running sum."""
        totals = {self.carries[index]: self.init[index]}
        for value in inner:
            if value not in totals:
                with at(value.location):
                    totals[value] = self.summed(value, totals) if value in linear else self.plain_sum(value)
        return totals[self.body.outputs[index]]

    def plain_sum(self, value: Node) -> Node:
        if constant_of(value) == 0:
            return prims.const(0, value.shape, value.dtype)
        return prims.reduce("sum", self.stack(value), [0])

    def summed(self, value: Node, totals: dict[Node, Node]) -> Node:
        terms, operands = _terms(value)
        stacks = [self.stack(operand) for operand in operands]
        if value.op == "reduce":
            return prims.reduce("sum", stacks[0], [0, *(axis + 1 for axis in value["axes"])])
        if value.op == "scatter":
            return prims.scatter(totals[terms[0]], stacks[0], value["axes"], stacks[1:], "add", unique=False)
        if value.op == "contract":
            batch, inner = value["batch"], value["inner"]
            a, b = _move_first(stacks[0], operands[0].ndim - inner), _move_first(stacks[1], batch)
            return replace(prims.contract(a, b, batch, inner + 1), dtype=value.dtype)
        return value.on(*(totals[term] for term in terms))


def _is_sum(value: Node) -> bool:
    """Whether `value` sums over something, so that it can sum over the steps as well."""
    kind = value.params.get("kind") or value.params.get("mode")
    return value.op == "contract" or (value.op, kind) in (("reduce", "sum"), ("scatter", "add"))


def _terms(value: Node) -> tuple[Sequence[Node], Sequence[Node]]:
    """The arguments that `value` is a linear function of, and the operands of the sum that it takes."""
    if _is_sum(value):
        return (value.args[:1], value.args[1:]) if value.op == "scatter" else ((), value.args)
    exact = value.op == "convert" and value.args[0].dtype.is_float and not value.dtype.is_half
    view = value.op in prims.VIEWS and value.params.get("value", 0) == 0
    return (value.args if exact or view or value.op in ("add", "sub", "neg") else ()), ()


def _reach(roots: Sequence[Node], follow: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """`roots` and all that `follow` leads to from them, in order."""
    seen, pending = set(), list(roots)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += follow(value)
    return sorted(seen, key=lambda value: value.serial)
