"""Cuts one of torch's graphs into segments of our kernels, and the calls that torch makes between them.

The whole graph is translated first. A cut comes only where torch needs a value of ours, and the segment
before it stores what later ones read. A view that torch needs is made by torch, from its base, so that
it shares memory as eager's does.
"""

from __future__ import annotations

import bisect
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tdsl.aten import markers
from tdsl.aten.nodes import is_number, is_view, name_of, value_of
from tdsl.aten.rules import Declined
from tdsl.aten.symbolic import Symbols, memory_order
from tdsl.aten.translator import Translator, place_of
from tdsl.bridge.options import LibraryCalls, has_effects
from tdsl.bridge.segment import Arranged, Compiling, Segment
from tdsl.bridge.weights import is_constant
from tdsl.ir import Graph, Node, Size, Sym, ancestors, at, control, dtypes, formulas, prims, sizes
from tdsl.lang import trace
from tdsl.lang.tensor import Tensor
from tdsl.passes.constants import promised
from tdsl.passes.flow import updated_input

#: What a size is read from: a node, and for a tensor its axis.
Measured = tuple[fx.Node, int | None]


def _only_measures(node: fx.Node) -> bool:
    """Whether it is a number that no tensor's contents decide."""
    reads = any(torch.is_tensor(value_of(arg)) for arg in node.all_input_nodes)
    return is_number(node) and (not reads or name_of(node).startswith("sym_"))


def _computes(node: fx.Node) -> bool:
    """Whether it is work that a kernel could be asked to do, and so a library call if torch does it."""
    if node.target in (operator.getitem, markers.draw_keys) or name_of(node) in ("copy_", "_assert_scalar"):
        return False
    source = node.all_input_nodes[0] if node.all_input_nodes else node
    if name_of(node) == "_to_copy":
        return value_of(node).device == value_of(source).device
    return not (name_of(node) == "_local_scalar_dense" and source.op == "placeholder")


def _shares_memory(a: fx.Node, b: fx.Node) -> bool:
    return torch.is_tensor(value_of(a)) and torch._C._is_alias_of(value_of(a), value_of(b))  # type: ignore[attr-defined]


def _is_free(node: Node) -> bool:
    """Whether a later segment makes it again, rather than having it stored."""
    return node.op != "input" and (node.primitive.view or not node.args)


class _Cutter:
    def __init__(self, module: fx.GraphModule, library: LibraryCalls, may_guard: bool) -> None:
        """A backward comes too late to add to Dynamo's guards."""
        self.module, self.library, self.may_guard = module, library, may_guard
        self.sources: dict[sympy.Expr, Measured] = {}
        self.atoms: dict[Sym, Measured] = {}
        self.symbols = Symbols(self._atom)
        self.translator = Translator(self.symbols, self._outside)
        #: Each input of ours, with its node and the calls that bring that node's tensor to its form.
        self.inputs: dict[Node, tuple[fx.Node, list[tuple[Any, ...]]]] = {}
        self._read: dict[tuple[fx.Node, bool], Tensor] = {}
        #: The serial by which each translated node had been made, and the device of each serial up to there.
        self.made: dict[fx.Node, int] = {}
        self.devices: list[tuple[int, torch.device]] = []
        #: The nodes that torch runs, the results of ours that they need, and the serial of each cut.
        self.theirs: dict[fx.Node, None] = {}
        self.wanted: dict[fx.Node, None] = {}
        self.cuts: list[int] = []
        #: For each cut, the node that comes after it.
        self.before: dict[fx.Node, int] = {}
        self._current: Any = None

    def _atom(self, expr: sympy.Expr) -> Size:
        if expr not in self.sources and free_unbacked_symbols(expr):
            raise Declined("its size depends on values")
        if expr not in self.sources:
            raise Declined(f"tdsl has no form of the size {expr}")
        node, axis = self.sources[expr]
        value = value_of(node) if axis is None else value_of(node).shape[axis]
        name = str(expr) if expr.is_Symbol else f"size{len(self.atoms)}"
        bounds = value.node.shape_env.bound_sympy(expr)
        least, sign = (1, -1) if bounds.upper < 0 else (bounds.lower, 1)
        if least < 0 and axis is None:
            if not self.may_guard or value.node.hint is None:
                raise Declined(f"{expr} may be negative")
            least, sign = (0, 1) if value >= 0 else (1, -1)
        symbol = sizes.symbol(name, int(max(least, 0)))
        self.atoms[symbol] = node, axis
        return sign * symbol

    def _note_sizes(self, node: fx.Node) -> None:
        known = value_of(node)
        if isinstance(known, torch.SymInt):
            self.sources.setdefault(known.node.expr, (node, None))
        for axis, size in enumerate(known.shape) if torch.is_tensor(known) and not known.is_nested else ():
            if isinstance(size, torch.SymInt):
                _, earlier_axis = self.sources.get(size.node.expr, (None, None))
                if earlier_axis is None:  # an axis is better than an int, which may be negative
                    self.sources[size.node.expr] = node, axis

    def _outside(self, node: fx.Node, by_value: bool) -> Tensor:
        if (node, by_value) not in self._read:
            with at(place_of(node) if node.op == "call_function" else None):
                self._read[node, by_value] = self._number(node) if by_value else self._tensor(node)
        return self._read[node, by_value]

    def _number(self, node: fx.Node) -> Tensor:
        known = value_of(node)
        floating = known.is_floating_point() if torch.is_tensor(known) else isinstance(known, torch.SymFloat)
        self._need(node)
        number = prims.parameter(node.name, (), dtypes.float64 if floating else dtypes.int64, by_value=True)
        self.inputs[number] = node, []
        value = Tensor(number, weak=True)
        return value != 0 if isinstance(known, torch.SymBool) else value

    def _tensor(self, node: fx.Node) -> Tensor:
        """It is read where it lies, and only once along an axis that is broadcast."""
        known = value_of(node)
        (shape, dtype), order = self.symbols.type(known), memory_order(known)
        strides = zip(known.stride(), shape)
        repeated = [
            n for n, (step, size) in enumerate(strides) if str(step) == "0" and sizes.at_most(2, size)
        ]
        calls: list[tuple[Any, ...]] = [("narrow", axis, 0, 1) for axis in repeated]
        calls += [("permute", order)] if order != sorted(order) else []
        stored = prims.parameter(
            node.name, tuple(1 if axis in repeated else shape[axis] for axis in order), dtype
        )
        self.inputs[stored] = node, calls
        return Tensor(prims.broadcast(formulas.unpermute(stored, order), shape))

    def _need(self, node: fx.Node) -> None:
        """Has torch hold the node's value before the current node runs."""
        if node in self.theirs or node in self.wanted:
            return
        if node in self.made and not is_view(node):
            self.wanted[node] = None
            if not self.cuts or self.made[node] > self.cuts[-1]:
                self._cut()
            return
        if not (is_number(node) and self.size_of(node) is not None):
            for arg in node.all_input_nodes:
                self._need(arg)
        self.theirs[node] = None

    def size_of(self, node: fx.Node) -> Size | None:
        """For a measure of a tensor of ours, which then need not be stored."""
        is_ours = any(arg in self.made for arg in node.all_input_nodes)
        if not is_ours or name_of(node) not in ("sym_size", "sym_numel"):
            return None
        size = self.symbols.size(value_of(node))
        for symbol in sizes.symbols(size):
            self._need(self.atoms[symbol][0])
        return size

    def _cut(self) -> None:
        self.before[self._current] = len(self.cuts)
        self.cuts.append(self.devices[-1][0])

    def translate(self) -> None:
        for node in self.module.graph.nodes:
            self._current = node
            if node.op == "get_attr":
                self.translator.add_constant(node, operator.attrgetter(node.target)(self.module))
            if node.op == "call_function" and _only_measures(node):
                self._note_sizes(node)
            elif node.op != "call_function" or not self._translated(node):
                schema = getattr(node.target, "_schema", None)
                changes = node.op == "output" or (schema is not None and schema.is_mutable)
                if changes and self.devices and self.devices[-1][0] not in self.cuts[-1:]:
                    self._cut()
                self._need(node)
                self._note_sizes(node)

    def _translated(self, node: fx.Node) -> bool:
        try:
            if has_effects(node):
                raise Declined("it has effects")
            self.translator.add(node)
        except Declined as reason:
            if _computes(node):
                self.library.report(node, reason)
            return False
        self.made[node] = control.now()
        tensors = torch.utils._pytree.tree_leaves([value_of(x) for x in (node, *node.all_input_nodes)])
        self.devices.append(
            (self.made[node], next((x.device for x in tensors if torch.is_tensor(x)), torch.device("cpu")))
        )
        return True

    def place(self, serial: int) -> tuple[int, torch.device]:
        """The segment that computes what has this serial."""
        device = self.devices[bisect.bisect_left(self.devices, serial, key=operator.itemgetter(0))][1]
        return bisect.bisect_left(self.cuts, serial), device


class _Assembler:
    """Writes the graph that torch runs."""

    def __init__(self, cutter: _Cutter, name: str, how: Compiling) -> None:
        self.cutter, self.name, self.how = cutter, name, how
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, Any] = {}
        self.stored: dict[Node, fx.Node] = {}
        self.segments: list[Segment] = []
        self.wanted: dict[Any, list[fx.Node]] = defaultdict(list)
        self.effects: dict[Any, list[Node]] = defaultdict(list)
        #: For each segment, what it stores for later ones, and what it reads.
        self.passed: dict[Any, dict[Node, None]] = defaultdict(dict)
        self.reads: dict[Any, list[Node]] = {}
        for node in cutter.wanted:
            self.wanted[cutter.place(cutter.made[node])].append(node)
        for effect in trace.current().effects if how.checks else ():
            self.effects[cutter.place(effect.serial)].append(effect)
        self.devices = dict.fromkeys(device for _, device in cutter.devices)
        for place in ((n, device) for n in reversed(range(len(cutter.cuts))) for device in self.devices):
            self._find_reads(place)

    def _find_reads(self, place: tuple[int, torch.device]) -> None:
        cutter = self.cutter
        roots = [
            *(cutter.translator.values[x].node for x in self.wanted[place]),
            *self.passed[place],
            *self.effects[place],
        ]

        def is_given(node: Node) -> bool:
            return node.op == "input" or (not _is_free(node) and cutter.place(node.serial)[0] < place[0])

        if roots:
            used = (*roots, *(arg for node in ancestors(roots, stop=is_given) for arg in node.args))
            self.reads[place] = list(dict.fromkeys(filter(is_given, used)))
            for node in self.reads[place]:
                if node.op != "input":
                    self.passed[cutter.place(node.serial)][node] = None

    def assemble(self) -> fx.GraphModule:
        cutter = self.cutter
        for node in cutter.module.graph.nodes:
            for device in self.devices if node in cutter.before else ():
                if (place := (cutter.before[node], device)) in self.reads:
                    self._call_segment(place, node)
            runs = node in cutter.theirs and node not in cutter.made and not _only_measures(node)
            if runs or node.op == "placeholder":
                self._copy(node)
        self.graph.set_codegen(fx.graph._BoxedCodeGen())
        return fx.GraphModule(cutter.module, self.graph)

    def _copy(self, node: fx.Node) -> Any:
        if node not in self.copies:
            if is_number(node) and (size := self.cutter.size_of(node)) is not None:
                symbols = sorted(sizes.symbols(size), key=str)
                evaluate = sizes.evaluator([size], symbols)
                self.copies[node] = self.graph.call_function(
                    lambda *n: evaluate(*n)[0], (*map(self._size, symbols),)
                )
            else:
                self.copies[node] = self.graph.node_copy(node, self._copy)
                self.copies[node].meta, self.copies[node].type = {}, None
        return self.copies[node]

    def _size(self, symbol: Sym) -> fx.Node:
        node, axis = self.cutter.atoms[symbol]
        if axis is None:  # a negative int is minus its symbol
            return self.graph.call_function(abs, (self._copy(node),))
        return self.graph.call_method("size", (self._copy(node), axis))

    def _input(self, node: Node) -> fx.Node:
        if node.op != "input":
            return self.stored[node]
        source, calls = self.cutter.inputs[node]
        value = self._copy(source)
        for method, *args in calls:
            value = self.graph.call_method(method, (value, *args))
        return value

    def _arranged(self, node: fx.Node) -> Arranged:
        known = value_of(node)
        try:
            return Arranged(memory_order(known), tuple(map(self.cutter.symbols.size, known.stride())))
        except Declined:
            return Arranged(memory_order(known), None)

    def _donations(self, reads: list[Node], outputs: dict[fx.Node, Node], after: fx.Node) -> Iterator[int]:
        """The inputs that only scatters change, if nothing but torch's copying back is left to read them."""
        rest = [node for node in self.cutter.theirs if not node < after and node.op == "call_function"]
        if all(name_of(node) == "copy_" or is_view(node) or is_number(node) for node in rest):
            given: dict[Any, Any] = self.cutter.inputs
            copies: list[Any] = [node.args[:2] for node in rest if name_of(node) == "copy_"]
            for target, source in copies:
                origin = updated_input(outputs[source]) if source in outputs else None
                if origin is None or origin is outputs[source] or given.get(origin) != (target, []):
                    continue
                if [x for x in reads if x in given and _shares_memory(given[x][0], target)] == [origin]:
                    yield reads.index(origin)

    def _call_segment(self, place: tuple[int, torch.device], after: fx.Node) -> None:
        cutter, reads, wanted = self.cutter, self.reads[place], self.wanted[place]
        results, outputs = [self._arranged(node) for node in wanted], {}
        for node, result in zip(wanted, results):
            with at(place_of(node)):
                outputs[node] = prims.permute(cutter.translator.values[node].node, result.order)
        stored = [*outputs.values(), *(node for node in self.passed[place] if node not in outputs.values())]
        graph = Graph(tuple(reads), tuple(stored), tuple(self.effects[place]))
        if any(node.op != "input" for node in reads):
            fresh = [node if node.op == "input" else control.placeholder(node) for node in reads]
            graph = graph.renamed(graph.apply(fresh))
        tensors = [
            (n, cutter.inputs[x][0]) for n, x in enumerate(reads) if x in cutter.inputs and not x.by_value
        ]
        doubted = [n for n, source in tensors if source.op == "call_function" or self.name == "backward"]
        donated = tuple(self._donations(reads, outputs, after))
        graph = promised(graph, {n for n, source in tensors if is_constant(source)})
        segment = Segment(graph, self.name, place[1], self.how, results, donated, doubted)
        self.segments.append(segment)
        segment.siblings = self.segments
        call = self.graph.call_function(
            segment.function(), (*map(self._input, reads), *map(self._size, segment.symbols))
        )
        picks = [self.graph.call_function(operator.getitem, (call, n)) for n in range(len(stored))]
        self.copies.update(zip(wanted, picks))
        self.stored.update(zip(stored, picks))


def compile_graph(
    module: fx.GraphModule, name: str, how: Compiling, library: LibraryCalls
) -> Callable[..., Any]:
    """What runs the graph, on a list of its inputs. Nothing is compiled until it is called."""
    with trace.setting(trace.active, trace.Trace()), at(None):
        cutter = _Cutter(module, library, name != "backward")
        cutter.translate()
        assembler = _Assembler(cutter, name, how)
        run = functools.partial(assembler.assemble().forward)
    vars(run).update(_boxed_call=True, segments=assembler.segments)
    return run
