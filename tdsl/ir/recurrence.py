"""Finds the scans whose state can stay on chip: each value of a step spans some of one carry's axes.

Such a step is elementwise work, broadcasts and sums, with short scans within it written out. A program can
run all the steps for a tile of those axes. If it holds only part of an axis that a step sums over, it gets a
*share* of the sum, which will do as long as all that follows is linear in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tdsl.ir import control, dtypes, sizes
from tdsl.ir import primitives as prims
from tdsl.ir.formulas import constant_of, other_axes
from tdsl.ir.graph import Graph, Node, ancestors
from tdsl.ir.location import at
from tdsl.ir.shaping import squeezed

_LONGEST = 16  # steps of a scan within the step
_MOST_HELD = 1 << 14  # elements that no program can do without
_IDENTITIES = ("barrier", "mark", "stop_gradient")

#: One axis of one value.
_Side = tuple[Node, int]


class _Unfit(Exception):
    pass


class Write(NamedTuple):
    """A value of the step that goes into the scan's result number `result`, after the step's number."""

    result: int
    within: tuple[int, ...]
    value: Node


def _unrolled(body: Graph, args: Sequence[Node]) -> list[Node | list[Node]]:
    """The outputs of `body`, where what a scan within it stacks is a list."""
    values: dict[Node, Node | list[Node]] = dict(zip(body.inputs, args))
    results: dict[Node, list[Node | list[Node]]] = {}
    if body.effects:
        raise _Unfit
    for node in body.nodes[len(body.inputs) :]:
        given = [values.get(arg, arg) for arg in node.args]
        with at(node.location):
            if node.op == "scan":
                results[node] = _steps(node, given)
            elif node.op == "pick":
                values[node] = results[node.args[0]][node["index"]]
            elif node.op in _IDENTITIES and not node.params:
                values[node] = given[0]
            elif not (node.primitive.inline or node.op in ("reduce", "contract")) or prims.is_transient(node):
                raise _Unfit
            elif not any(isinstance(x, list) for x in given):
                values[node] = node.on(*map(_single, given))
            elif node.primitive.pointwise:
                parts = zip(*(_slices(x) for x in given))
                values[node] = [replace(node, args=part, shape=node.shape[1:]) for part in parts]
            else:
                raise _Unfit
    return [values[node] for node in body.outputs]


def _single(x: Node | list[Node]) -> Node:
    if isinstance(x, list):
        raise _Unfit
    return x


def _slices(x: Node | list[Node]) -> list[Node]:
    if isinstance(x, list):
        return x
    numbers = range(sizes.evaluate(x.shape[0], {}))
    return [prims.gather(x, [0], [prims.const(n, (), dtypes.int64)]) for n in numbers]


def _steps(loop: Node, args: Sequence[Node | list[Node]]) -> list[Node | list[Node]]:
    length = loop["length"]
    if control.is_conditional(loop) or not isinstance(length, int) or not 0 < length <= _LONGEST:
        raise _Unfit
    starts, xs, consts = control.scan_parts(loop, args)
    carries, slices, ys = [*map(_single, starts)], [*map(_slices, xs)], {}
    for n in control.step_numbers(loop, {}):
        made = [
            *map(_single, _unrolled(loop["body"], [*carries, *(x[n] for x in slices), *map(_single, consts)]))
        ]
        carries, ys[n] = made[: len(carries)], made[len(carries) :]
    return [*carries, *map(list, zip(*(ys[n] for n in range(length))))]


def _long_axes(node: Node) -> list[int]:
    return squeezed(node.shape, range(node.ndim))


def _links(node: Node) -> list[tuple[_Side, _Side]] | None:
    """The pairs of axes that a node takes for one, unless it moves elements in some other way."""
    x = node.args[0]
    if node.primitive.pointwise:
        return [((node, a), (arg, a)) for arg in node.args for a in range(node.ndim)]
    if node.op == "contract":
        rows, y = x.ndim - node["inner"], node.args[1]
        right = [*((x, a) for a in range(node["batch"])), *((x, a) for a in range(rows, x.ndim))]
        right += ((node, a) for a in range(rows, node.ndim))
        return [
            *(((node, a), (x, a)) for a in range(rows)),
            *((place, (y, a)) for a, place in enumerate(right)),
        ]
    if node.op == "reshape" and squeezed(node.shape) == squeezed(x.shape):
        pairs = zip(_long_axes(node), _long_axes(x))
    elif node.op == "broadcast":
        pairs = zip(_long_axes(x), _long_axes(x))
    elif node.op in ("permute", "reduce"):
        pairs = zip(range(node.ndim), node.params.get("order") or other_axes(x.ndim, node["axes"]))
    else:
        return None
    return [((node, a), (x, b)) for a, b in pairs]


class Recurrence:
    """A scan's step as one graph. It reads `number`, `carries` and the scan's own arguments, `outside`."""

    def __init__(self, scan: Node) -> None:
        self.starts, xs, consts = control.scan_parts(scan, scan.args)
        if control.is_conditional(scan) or not self.starts or control.is_runtime(scan["length"]):
            raise _Unfit
        with at(scan.location):
            self.number = prims.parameter("step", (), dtypes.int64, by_value=True)
            self.carries = [control.placeholder(x) for x in self.starts]
            slices = [prims.gather(x, [0], [self.number]) for x in xs]
        made, count = _unrolled(scan["body"], [*self.carries, *slices, *consts]), len(self.starts)
        self.updates = [*map(_single, made[:count])]
        self.writes = [
            Write(result, (n,) if isinstance(y, list) else (), value)
            for result, y in enumerate(made[count:], count)
            for n, value in enumerate(y if isinstance(y, list) else [y])
        ]
        self.outside = {*xs, *consts}
        ends = [*self.updates, *(write.value for write in self.writes)]
        self.nodes = ancestors(ends, stop={*self.outside, *self.carries, self.number}.__contains__)
        #: What cannot be had from memory wherever it is needed, but only along the axes that it spans.
        self.tied = set(self.carries)
        for node in self.nodes:
            if node.op in ("reduce", "contract") or not self.tied.isdisjoint(node.args):
                self.tied.add(node)
        leading = max(self.carries, key=lambda x: len(_long_axes(x)))
        self.extents = squeezed(leading.shape)
        self._numbers = self._numbered(leading)
        operands = (arg for x in self.tied if x.op in ("reduce", "contract") for arg in x.args)
        for node in (*self.tied, *(write.value for write in self.writes), *operands):
            if len(set(self.spans(node)) - {None}) != len(_long_axes(node)):
                raise _Unfit
        #: For each axis, the values that a tile of it has only a share of; None if it must be whole.
        self.shares = [self._shares(axis) for axis in range(len(self.extents))]
        held = sizes.product(extent for extent, shares in zip(self.extents, self.shares) if shares is None)
        if sizes.interval(held)[1] > _MOST_HELD or control.is_runtime(*self.extents):
            raise _Unfit

    def _numbered(self, leading: Node) -> dict[_Side, int]:
        neighbours: dict[_Side, list[_Side]] = {}
        for a, b in self._joined():
            if a[0].shape[a[1]] != 1 and "const" not in (a[0].op, b[0].op):
                neighbours.setdefault(a, []).append(b)
                neighbours.setdefault(b, []).append(a)
        numbers: dict[_Side, int] = {}
        for number, axis in enumerate(_long_axes(leading)):
            pending = [(leading, axis)]
            while pending:
                if numbers.get(place := pending.pop(), number) != number:
                    raise _Unfit
                pending += [] if place in numbers else neighbours.get(place, [])
                numbers[place] = number
        return numbers

    def _joined(self) -> Iterator[tuple[_Side, _Side]]:
        for carry, update in zip(self.carries, self.updates):
            yield from (((carry, axis), (update, axis)) for axis in range(carry.ndim))
        for node in (node for node in self.nodes if node.args):
            if (links := _links(node)) is None and node in self.tied:
                raise _Unfit
            if node in self.tied or node.op != "broadcast":  # one vector from memory may serve several axes
                yield from links or ()

    def spans(self, node: Node) -> list[int | None]:
        """For each axis of a value, which of `extents` it is."""
        return [self._numbers.get((node, axis)) for axis in range(node.ndim)]

    def summed(self, node: Node) -> list[int]:
        """The axes that a reduction or a contraction runs over."""
        if node.op not in ("reduce", "contract"):
            return []
        own = self.spans(node)
        return [axis for axis in self.spans(node.args[0]) if axis is not None and axis not in own]

    def _shares(self, axis: int) -> set[Node] | None:
        shares: set[Node] = set()
        while True:
            for node in self.nodes:
                if axis in self.summed(node) or not shares.isdisjoint(node.args):
                    if axis in self.spans(node) or not _is_linear(node, [arg in shares for arg in node.args]):
                        return None
                    shares.add(node)
            carried = {carry for carry, update in zip(self.carries, self.updates) if update in shares}
            if any(carry.dtype.is_narrow for carry in carried):
                return None
            if carried <= shares:
                break
            shares |= carried
        # What is the same in all programs is left to the first, and an empty axis has none.
        results = [*self.carries, *(write.value for write in self.writes)]
        alone = [x for x in results if x not in shares and axis not in self.spans(x)]
        alone += [
            start
            for start, carry in zip(self.starts, self.carries)
            if carry in shares and not _is_zero(start)
        ]
        alone += [x for node in shares for x in addends(node) if x not in shares and not _is_zero(x)]
        factors = any(node.op == "fma" and shares.isdisjoint(node.args[:2]) for node in shares)
        return None if (alone or factors) and not sizes.at_most(1, self.extents[axis]) else shares


def _is_zero(x: Node) -> bool:
    return constant_of(x) == 0


def addends(node: Node) -> Sequence[Node]:
    """The arguments of an elementwise operation that it only adds or chooses."""
    return {"add": node.args, "sub": node.args, "where": node.args[1:], "fma": node.args[2:]}.get(node.op, ())


def _is_linear(node: Node, shared: Sequence[bool]) -> bool:
    """In the arguments that are `shared`. A share that has been rounded can only be moved."""
    if not node.dtype.is_float or node.params.get("kind", "sum") != "sum":
        return False
    if any(is_shared and x.dtype.is_narrow for x, is_shared in zip(node.args, shared)):
        return node.primitive.view
    if node.op in ("mul", "mul_zero", "fma", "div"):
        return not (shared[1] and (shared[0] or node.op == "div"))
    if node.op == "contract":
        return not any(shared)
    if node.op == "convert":
        return node.args[0].dtype is dtypes.float32 or node.dtype is dtypes.float64
    return node.primitive.view or node.op in ("add", "sub", "neg", "where", "reduce")


def as_recurrence(scan: Node) -> Recurrence | None:
    try:
        return Recurrence(scan)
    except _Unfit:
        return None
