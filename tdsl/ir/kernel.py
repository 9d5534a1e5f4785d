"""What fusion makes: the kinds of step, and the order and memory in which they run."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from tdsl.ir import sizes
from tdsl.ir.graph import Graph, Node, ancestors
from tdsl.ir.grouped import is_grouped
from tdsl.ir.location import Location
from tdsl.ir.sizes import Shape, Size, Sym
from tdsl.ir.tile import Buffer

Family = Literal["map", "reduce", "cumulate", "contract", "attend", "loop"]
#: The positions of each output and input of a kernel that lie in the same memory.
Aliases = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A step whose code is generated and tuned. It reads its graph's inputs and stores its outputs."""

    family: Family
    graph: Graph
    #: Why each kernel that feeds this one was not fused with it.
    refusals: tuple[tuple[Location, str], ...] = field(default=(), kw_only=True)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.graph.inputs

    @property
    def outputs(self) -> tuple[Node, ...]:
        return self.graph.outputs

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.graph.nodes[len(self.inputs) :]

    @property
    def locations(self) -> tuple[Location, ...]:
        return tuple(dict.fromkeys(node.location for node in self.nodes))

    @cached_property
    def name(self) -> str:
        """The first few things that the user's lines call, as an identifier."""
        working = [node for node in self.nodes if not (node.primitive.view or node.op in _UNNAMED)]
        words = [re.sub(r"[^a-z0-9_]", "", node.location.via.lower()) or node.op for node in working]
        calls = [*dict.fromkeys([word for word in words if word not in _OPERATORS] or words)]
        return "_".join([*(calls[:3] or ["copy"]), "kernel"]).lstrip("0123456789")

    @property
    def symbols(self) -> tuple[Sym, ...]:
        return self.graph.symbols

    @cached_property
    def key(self) -> str:
        """A hash of structure, constants and dtypes, but no name or line. Tuning caches are filed by it."""
        neutral = {s: sizes.symbol(f"n{i}", *s.range) for i, s in enumerate(self.symbols)}
        text = [self.family, [s.range for s in self.symbols], *self._domain(neutral)]
        return hashlib.sha256(repr([*text, _structure(self.graph, neutral)]).encode()).hexdigest()[:32]

    def _domain(self, neutral: Mapping[Sym, Size]) -> list[object]:
        return [[], (), []]


_UNNAMED = ("const", "convert", "size")
_OPERATORS = frozenset({"add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "neg", "pow"})


def digest(graph: Graph) -> str:
    """A hash of structure, constants and dtypes."""
    return hashlib.sha256(repr(_structure(graph, {})).encode()).hexdigest()


def _structure(graph: Graph, neutral: Mapping[Sym, Size]) -> list[object]:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    rows: list[object] = [[numbers[node] for node in graph.outputs]]
    for number, node in enumerate(graph.nodes):
        renamed = node.map_sizes(lambda size: sizes.substitute(size, neutral))
        if number < len(graph.inputs):
            rows.append((renamed.type, node.by_value))
            continue
        params = {
            name: _structure(value, {}) if isinstance(value, Graph) else value
            for name, value in sorted(renamed.params.items())
            if name != "message"
        }
        rows.append((node.op, [numbers[arg] for arg in node.args], renamed.type, params))
    return rows


def are_twins(a: Node, b: Node) -> bool:
    """Whether two contractions are alike and have an operand in common, so that one loop can load it."""
    alike = (a.op, a.params, a.type, a.args[0].type) == (b.op, b.params, b.type, b.args[0].type)
    return alike and (a.args[0] is b.args[0] or a.args[1] is b.args[1])


@dataclass(frozen=True, eq=False)
class Fused(Kernel):
    """A piece of the graph that runs over one domain.

    The domain is a list of axes, of which reductions run over the `inner` ones. A node with a layout
    is computed once for each point of those axes, which in row-major order span its elements (for
    a scatter, its updates). Every other node is computed wherever it is needed. A concat here has one
    part, which the axes span, and stores only that, from its "start".
    """

    extents: Shape
    inner: tuple[int, ...]
    layouts: Mapping[Node, tuple[int, ...]]
    #: For a reduction or cumulation with a layout, the axes that it runs over: `inner`, or all the others.
    reduced: Mapping[Node, tuple[int, ...]]
    #: For an output, the inputs that are read only at the place where it is written.
    in_step: Mapping[Node, tuple[Node, ...]] = field(default_factory=dict)

    @cached_property
    def symbols(self) -> tuple[Sym, ...]:
        """In a bundle's form, an axis may have a symbol of its own."""
        return tuple(dict.fromkeys((*self.graph.symbols, *sorted(sizes.symbols(*self.extents), key=str))))

    @cached_property
    def across(self) -> frozenset[Node]:
        """The reductions that run over the outer axes."""
        return frozenset(node for node, axes in self.reduced.items() if set(axes) != set(self.inner))

    @cached_property
    def contraction(self) -> Node | None:
        return next(iter(self.contractions), None)

    @cached_property
    def contractions(self) -> list[Node]:
        return [node for node in self.nodes if node in self.layouts and node.primitive.contraction]

    @property
    def combines(self) -> bool:
        """Whether several of its updates may meet in one place."""
        return any(x.op == "scatter" and x["mode"] != "set" and not x["unique"] for x in self.outputs)

    @property
    def grouped(self) -> bool:
        return self.contraction is not None and is_grouped(self.contraction)

    @cached_property
    def addends(self) -> list[Node]:
        """The contractions that have loops of their own, after the first's. The others share that one."""
        later = self.contractions[1:] if self.family == "contract" else []
        return [node for node in later if not are_twins(self.contractions[0], node)]

    def members_behind(self, node: Node, known: Container[Node] = ()) -> list[Node]:
        """`node`, and the nodes with a layout that it needs, in order, as far back as those `known`."""
        needed = ancestors([node], stop=lambda other: other in known or other in self.inputs)
        return [other for other in needed if other in self.layouts]

    def _domain(self, neutral: Mapping[Sym, Size]) -> list[object]:
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        members = sorted((numbers[x], layout, self.reduced.get(x)) for x, layout in self.layouts.items())
        return [[sizes.substitute(extent, neutral) for extent in self.extents], self.inner, members]


class Member(NamedTuple):
    """One of a bundle's maps."""

    kernel: Fused
    #: The same work for all the members that are like it, with symbols of its own where their sizes differ.
    form: Fused
    sizes: Mapping[Sym, Size]
    #: For each input and output of the form, one of the bundle's, or a number to pass by value.
    arguments: tuple[Node | float, ...]


@dataclass(frozen=True, eq=False)
class Bundle(Kernel):
    """Maps in one launch: those that do the same to vectors of different lengths, or a concat's parts."""

    members: tuple[Member, ...]
    typical: Fused  # a map whose untuned config suits them


@dataclass(frozen=True, eq=False)
class FusedLoop(Kernel):
    """A whole scan, which goes on to run its `ends`, each of which converts or views one of its results."""

    loop: Repeat
    ends: tuple[Fused, ...] = ()

    @property
    def length(self) -> Size:
        assert self.loop.length is not None
        return self.loop.length

    @property
    def locations(self) -> tuple[Location, ...]:
        inside = (place for stage in self.loop.stages for place in stage.locations)
        return tuple(dict.fromkeys((*super().locations, *inside)))


class Strided(NamedTuple):
    """Elements of a stored value, as a tensor of torch's."""

    memory: Node | Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """Runs the routine for `node`'s primitive and parameters. Its last `views` are the results."""

    node: Node
    views: tuple[Strided, ...]
    #: The results, if the node has several.
    picks: tuple[Node, ...] = ()

    @property
    def name(self) -> str:
        return str(self.node.params.get("routine", self.node.op))

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.node.args

    @property
    def outputs(self) -> tuple[Node, ...]:
        return self.picks or (self.node,)


@dataclass(frozen=True, eq=False)
class Repeat:
    """A scan. Its `body` takes the step's number, then `outputs`, which it updates in place, then `reads`.

    The first outputs are the carries. Each of `starts` stores the first value of one. If it is
    `conditional`, a step is needed only while the first carry holds; with no `length`, that ends it.
    """

    body: Flow
    length: Size | None
    reverse: bool
    conditional: bool
    starts: tuple[Fused, ...]
    reads: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys((*(node for start in self.starts for node in start.inputs), *self.reads)))

    @property
    def stages(self) -> tuple[Fused, ...]:
        each = (
            [x.kernel for x in step.members] if isinstance(step, Bundle) else getattr(step, "stages", [step])
            for step in self.body.steps
        )
        return tuple(stage for stages in each for stage in stages if isinstance(stage, Fused))

    @property
    def waits(self) -> bool:
        """Whether the host must read the first carry, even from a GPU."""
        return self.conditional and any(loop.length is None for loop in (self, *self.body.loops))

    @property
    def guards(self) -> bool:
        """Whether a GPU's kernels read the first carry instead. A user's routine must get real arguments."""
        steps = (step for loop in (self, *self.body.loops) for step in loop.body.steps)
        routines = any(isinstance(step, LibraryCall) and step.node.op == "call_torch" for step in steps)
        return self.conditional and not self.waits and not routines

    def as_kernel(self, ends: tuple[Fused, ...] = (), unread: Container[Node] = ()) -> FusedLoop | None:
        """The whole scan as one kernel, unless it holds a check, groups or a library call."""
        unfit = any(x.op == "require" or is_grouped(x) for stage in self.stages for x in stage.layouts)
        if unfit or self.conditional or any(isinstance(x, LibraryCall) for x in self.body.steps):
            return None
        outputs = (*(x for x in self.outputs if x not in unread), *(end.outputs[0] for end in ends))
        return FusedLoop("loop", Graph(self.inputs, outputs), self, ends)


Step = Kernel | LibraryCall | Repeat


@dataclass(frozen=True, eq=False)
class Flow:
    """Steps in order. A stored value that is not in `reused` has memory of its own."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    steps: tuple[Step, ...]
    reused: Mapping[Node, Node]
    #: Updates of donated inputs that could not be made in place.
    copied: tuple[Node, ...] = ()
    #: Values that outlast a call, and how many of the first steps make them. Later calls skip those.
    kept: tuple[Node, ...] = ()
    once: int = 0

    @property
    def loops(self) -> list[Repeat]:
        """At any depth."""
        return [loop for step in self.steps if isinstance(step, Repeat) for loop in (step, *step.body.loops)]

    def storage_of(self, node: Node) -> Node:
        """The value that first had the memory that `node` is in."""
        return self.reused.get(node, node)
