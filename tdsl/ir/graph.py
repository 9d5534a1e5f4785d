"""Immutable dataflow graphs, and the one way to rewrite them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeVar

from tdsl.ir import sizes
from tdsl.ir.dtypes import DType
from tdsl.ir.errors import Error, ShapeError
from tdsl.ir.location import Location, at, here
from tdsl.ir.rules import Primitive
from tdsl.ir.sizes import Shape, Size, Sizes, Sym

T = TypeVar("T")
_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value.

    A node is made after its arguments, so `serial` orders any set of nodes topologically.
    Parameters are hashable: numbers, text, dtypes, sizes, graphs and tuples of these.
    """

    primitive: Primitive
    args: tuple[Node, ...]
    shape: Shape
    dtype: DType
    params: Mapping[str, Any] = field(default_factory=dict)
    location: Location = field(default_factory=here)
    serial: int = field(default_factory=_serials.__next__, init=False)
    #: The primitive's name, which the passes ask for more than for anything else.
    op: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "op", self.primitive.name)

    def __getitem__(self, parameter: str) -> Any:
        return self.params[parameter]

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"

    @property
    def by_value(self) -> bool:
        """Whether it is an input that arrives as a Python number."""
        return bool(self.params.get("by_value"))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def on(self, *args: Node) -> Node:
        """The same operation on other arguments."""
        return Node(self.primitive, args, self.shape, self.dtype, self.params, self.location)

    def map_sizes(self, change: Callable[[Sym], Size]) -> Node:
        """The node with `change` applied to each symbolic size of its shape, parameters and subgraphs."""
        if _is_fixed(self.shape) and _is_fixed(self.params.values()):
            return self
        params = {name: _map_sizes(value, change) for name, value in self.params.items()}
        return replace(self, shape=_map_sizes(self.shape, change), params=params)


def _is_fixed(values: Iterable[Any]) -> bool:
    """Whether they hold no symbolic size and no graph."""
    for value in values:
        if type(value) is not int and (
            not _is_fixed(value) if isinstance(value, tuple) else isinstance(value, Sym | Graph)
        ):
            return False
    return True


def _map_sizes(value: Any, change: Callable[[Sym], Size]) -> Any:
    if isinstance(value, Sym):
        return change(value)
    if isinstance(value, Graph):
        return value.map_sizes(change)
    return tuple(_map_sizes(item, change) for item in value) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Condition:
    """`left == right`, or `left <= right`: a fact about sizes that each call must check."""

    left: Size
    relation: str
    right: Size
    message: str
    location: Location
    error: type[Error] = ShapeError

    def check(self, margin: int, values: Sizes) -> None:
        """`margin` is `right - left` for these sizes."""
        if margin == 0 or (margin > 0 and self.relation == "<="):
            return
        used = sorted(sizes.symbols(self.left, self.right), key=str)
        raise self.error(
            self.message,
            f"this needs {self.left} {self.relation} {self.right}",
            f"but in this call {', '.join(f'{s} = {values[s]}' for s in used)}",
            at=self.location,
        )


@dataclass(frozen=True, eq=False)
class Graph:
    """A closed program: it reads nothing but its inputs and size symbols.

    `effects` are kept although no output needs them: requirements, and loops that hold some.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    effects: tuple[Node, ...] = ()
    conditions: tuple[Condition, ...] = ()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The inputs, then every node that an output or effect needs, in the order of their making."""
        return (*self.inputs, *ancestors((*self.outputs, *self.effects), stop=set(self.inputs).__contains__))

    @cached_property
    def users(self) -> Mapping[Node, Sequence[Node]]:
        """The nodes that take each node as an argument, once each."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes[len(self.inputs) :]:
            for arg in dict.fromkeys(node.args):
                users[arg].append(node)
        return users

    @cached_property
    def symbols(self) -> tuple[Sym, ...]:
        """The size symbols, in the order in which they appear."""
        found: dict[Sym, None] = {}

        def note(size: Sym) -> Size:
            found.update(dict.fromkeys(sorted(size.symbols, key=str)))
            return size

        for node in self.nodes:
            node.map_sizes(note)
        return tuple(found)

    def evaluate(self, inputs: Iterable[T], step: Callable[[Node, list[T]], T]) -> list[T]:
        """The outputs' values, where `step` gives a node's from its arguments'. Dead ones are freed."""
        values, outputs = dict(zip(self.inputs, inputs, strict=True)), set(self.outputs)
        for node in self.nodes[len(self.inputs) :]:
            values[node] = step(node, [values[arg] for arg in node.args])
            for arg in set(node.args) - outputs:
                if self.users[arg][-1] is node:
                    del values[arg]
        return [values[node] for node in self.outputs]

    def rewrite(self, rule: Callable[[Node, Node], Node]) -> Graph:
        """Replaces each node but the inputs, in order, with `rule(old, new)`.

        `new` is `old` on the rewritten arguments. Nodes that the rule makes inherit the location.
        An effect that is rewritten to a constant is dropped.
        """
        graph = self.renamed(self.apply(self.inputs, rule))
        return replace(graph, effects=tuple(dict.fromkeys(x for x in graph.effects if x.op != "const")))

    def apply(
        self, args: Sequence[Node], rule: Callable[[Node, Node], Node] = lambda old, new: new
    ) -> dict[Node, Node]:
        """Builds the graph again on `args` in place of its inputs; gives each node's counterpart."""
        done = dict(zip(self.inputs, args, strict=True))
        for node in self.nodes[len(self.inputs) :]:
            with at(node.location):
                done[node] = rule(node, node.on(*[done[arg] for arg in node.args]))
        return done

    def map_sizes(self, change: Callable[[Sym], Size]) -> Graph:
        inputs = tuple(node.map_sizes(change) for node in self.inputs)
        return self.renamed(self.apply(inputs, lambda old, new: new.map_sizes(change)))

    def renamed(self, done: Mapping[Node, Node]) -> Graph:
        """The graph of each node's counterpart."""
        ends = self.inputs, self.outputs, self.effects
        inputs, outputs, effects = (tuple(done[node] for node in nodes) for nodes in ends)
        return Graph(inputs, outputs, effects, self.conditions)

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            words = [names[arg] for arg in node.args]
            words += [
                f"{key}={value!r}" for key, value in node.params.items() if not isinstance(value, Graph)
            ]
            lines.append(f"{names[node]}: {node.type} = {node.op}({', '.join(words)})  # {node.location}")
            for key, value in node.params.items():
                if isinstance(value, Graph):
                    lines += [f"  {key}:", *(f"    {line}" for line in str(value).splitlines())]
        lines += [f"check {c.left} {c.relation} {c.right}  # {c.location}" for c in self.conditions]
        return "\n".join([*lines, f"return {', '.join(names[node] for node in self.outputs)}"])


def ancestors(
    roots: Iterable[T],
    stop: Callable[[T], bool] = lambda item: False,
    follow: Callable[[Any], Iterable[T]] = attrgetter("args"),
) -> list[T]:
    """`roots` and all that they need, in order. The search does not enter those that `stop` picks."""
    seen: set[T] = set()
    pending = list(roots)
    while pending:
        item = pending.pop()
        if item not in seen and not stop(item):
            seen.add(item)
            pending += follow(item)
    return sorted(seen, key=attrgetter("serial"))
