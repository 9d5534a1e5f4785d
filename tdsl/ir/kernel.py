"""What fusion makes: kernels, and the order and memory in which they run."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from tdsl.ir import sizes
from tdsl.ir.graph import Graph, Node, ancestors
from tdsl.ir.location import Location
from tdsl.ir.primitives import VIEWS
from tdsl.ir.sizes import Shape, Size, Sym

Family = Literal["map", "reduce", "cumulate", "contract", "attend", "loop"]
#: The positions of each output and input of a kernel that lie in the same memory.
Aliases = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A piece of the graph that runs over one domain, reading its inputs and storing its outputs.

    The domain is a list of axes, of which reductions run over the `inner` ones. A node with a layout
    is computed once for each point of those axes, which in row-major order span its elements (for
    a scatter, its updates). Every other node is computed wherever it is needed.
    """

    family: Family
    graph: Graph
    extents: Shape
    inner: tuple[int, ...]
    layouts: Mapping[Node, tuple[int, ...]]
    #: For a reduction or cumulation with a layout, the axes that it runs over: `inner`, or all the others.
    reduced: Mapping[Node, tuple[int, ...]]
    #: For an output, the inputs that are read only at the place where it is written.
    in_step: Mapping[Node, tuple[Node, ...]] = field(default_factory=dict)
    #: Why each kernel that feeds this one was not fused with it.
    refusals: tuple[tuple[Location, str], ...] = ()
    #: For the loop family, which has no domain of its own, the scan that it runs.
    loop: Repeat | None = None
    #: Likewise for several maps that share a launch.
    batch: Batch | None = None

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.graph.inputs

    @property
    def outputs(self) -> tuple[Node, ...]:
        return self.graph.outputs

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.graph.nodes[len(self.inputs) :]

    @cached_property
    def across(self) -> frozenset[Node]:
        """The reductions that run over the outer axes."""
        return frozenset(node for node, axes in self.reduced.items() if set(axes) != set(self.inner))

    def members_behind(self, node: Node, known: Container[Node] = ()) -> list[Node]:
        """`node`, and the nodes with a layout that it needs, in order, as far back as those `known`."""
        needed = ancestors([node], stop=lambda other: other in known or other in self.inputs)
        return [other for other in needed if other in self.layouts]

    @cached_property
    def locations(self) -> tuple[Location, ...]:
        inside = (place for stage in self.loop.stages for place in stage.locations) if self.loop else ()
        return tuple(dict.fromkeys((*(node.location for node in self.nodes), *inside)))

    @cached_property
    def name(self) -> str:
        """The first few things that the user's lines call, as an identifier."""
        working = [node for node in self.nodes if node.op not in {*VIEWS, "const", "convert", "size"}]
        words = [re.sub(r"[^a-z0-9_]", "", node.location.via.lower()) or node.op for node in working]
        calls = [word for word in dict.fromkeys(words) if word not in _OPERATORS] or list(
            dict.fromkeys(words)
        )
        return "_".join([*(calls[:3] or ["copy"]), "kernel"]).lstrip("0123456789")

    @cached_property
    def symbols(self) -> tuple[Sym, ...]:
        """The size symbols, in the order in which they appear."""
        found: dict[Sym, None] = {}

        def note(size: Sym) -> Size:
            found.update(dict.fromkeys(sorted(size.symbols, key=str)))
            return size

        for node in self.graph.nodes:
            node.map_sizes(note)
        return tuple(found)

    @cached_property
    def key(self) -> str:
        """A hash of structure, constants and dtypes, in which no name or line plays a part."""
        neutral = {s: sizes.symbol(f"n{i}", *s.range) for i, s in enumerate(self.symbols)}
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        text = [
            self.family,
            [s.range for s in self.symbols],
            [sizes.substitute(extent, neutral) for extent in self.extents],
            self.inner,
            sorted((numbers[node], layout, self.reduced.get(node)) for node, layout in self.layouts.items()),
            _structure(self.graph, neutral),
        ]
        return hashlib.sha256(repr(text).encode()).hexdigest()[:32]


_OPERATORS = frozenset({"add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "neg", "pow"})


def _structure(graph: Graph, neutral: Mapping[Sym, Size]) -> list[object]:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    rows: list[object] = [[numbers[node] for node in graph.outputs]]
    for number, node in enumerate(graph.nodes):
        renamed = node.map_sizes(lambda size: sizes.substitute(size, neutral))
        if number < len(graph.inputs):
            rows.append((renamed.type, by_value(node)))
            continue
        params = {
            name: _structure(value, {}) if isinstance(value, Graph) else value
            for name, value in sorted(renamed.params.items())
            if name != "message"
        }
        rows.append((node.op, [numbers[arg] for arg in node.args], renamed.type, params))
    return rows


def by_value(node: Node) -> bool:
    return node.op == "input" and bool(node["by_value"])


@dataclass(frozen=True, eq=False)
class Batch:
    """Kernels that do the same to vectors of different lengths."""

    members: tuple[Kernel, ...]
    lengths: tuple[int, ...]
    each: Kernel  # that work, for a symbolic length
    whole: Kernel  # …and for the sum of the lengths


@dataclass(frozen=True, eq=False)
class Repeat:
    """A scan. Its `body` takes the step's number, then `outputs`, which it updates in place, then `reads`.

    The first outputs are the carries. Each of `starts` stores the first value of one.
    """

    body: Flow
    length: Size
    reverse: bool
    starts: tuple[Kernel, ...]
    reads: tuple[Node, ...]
    outputs: tuple[Node, ...]
    #: As one kernel, it may go on to run these, each of which converts a carry.
    ends: tuple[Kernel, ...] = ()

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys((*(node for start in self.starts for node in start.inputs), *self.reads)))

    @property
    def stages(self) -> tuple[Kernel, ...]:
        return tuple(step for step in self.body.steps if isinstance(step, Kernel))

    def as_kernel(self) -> Kernel | None:
        """The whole scan as one kernel, unless it holds another or a check."""
        plain = all(isinstance(step, Kernel) and step.family != "loop" for step in self.body.steps)
        if not plain or any(node.op == "require" for stage in self.stages for node in stage.outputs):
            return None
        outputs = (*self.outputs, *(end.outputs[0] for end in self.ends))
        return Kernel("loop", Graph(self.inputs, outputs), (), (), {}, {}, loop=self)


@dataclass(frozen=True, eq=False)
class Flow:
    """Steps in order. A stored value that is not in `homes` has memory of its own."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    steps: tuple[Kernel | Repeat, ...]
    homes: Mapping[Node, Node]
    #: Updates of donated inputs that could not be made in place.
    copied: tuple[Node, ...] = ()

    @property
    def loops(self) -> list[Repeat]:
        """At any depth."""
        return [loop for step in self.steps if isinstance(step, Repeat) for loop in (step, *step.body.loops)]

    def home(self, node: Node) -> Node:
        """The value that first had the memory that `node` is in."""
        return self.homes.get(node, node)
