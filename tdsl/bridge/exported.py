"""Turns a torch module into one graph of ours, by way of `torch.export`."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tdsl import random
from tdsl.aten import markers
from tdsl.aten.drawing import give_keys
from tdsl.aten.nodes import SYMBOLIC, is_number, name_of, value_of
from tdsl.aten.numbers import computed
from tdsl.aten.rules import Declined
from tdsl.aten.symbolic import Symbols
from tdsl.aten.translator import Translator, place_of
from tdsl.aten.written_out import find_attention
from tdsl.bridge.exporting import functional_program
from tdsl.bridge.islands import Islands
from tdsl.bridge.options import LibraryCalls, has_effects
from tdsl.ir import Graph, Node, Size, Sym, at, dtypes, prims, sizes
from tdsl.ir.errors import DTypeError, TraceError
from tdsl.lang import trace
from tdsl.lang.tensor import Tensor


@dataclass(frozen=True)
class Imported:
    """The graph takes the tensors among `arguments`, then `state`, then a key if it draws."""

    graph: Graph
    #: For each leaf of the arguments, as torch flattens them: an input of the graph, a size, or None.
    arguments: Sequence[Any]
    #: For each parameter, buffer and constant, its path in the module, and the tensor if it has none there.
    state: Sequence[tuple[str, torch.Tensor | None]]
    draws: bool
    #: The inputs that the graph's last outputs replace.
    updated: Sequence[Node]
    #: The module's result, and its leaves: `Tensor` for the graph's next output, a size, or a constant.
    structure: Any
    results: Sequence[Any]


class _Importer:
    def __init__(self, module: torch.nn.Module, program: ExportedProgram, guards: Sequence[Any]) -> None:
        self.module, self.program, self.graph, self.guards = module, program, program.graph, guards
        self.names: dict[sympy.Expr, Sym] = {}
        self.symbols = Symbols(self._atom)
        self.translator = Translator(self.symbols, self._outside)
        self.held: dict[fx.Node, Callable[[], Any]] = {}
        self.islands, self.library = Islands(self.translator, self.held), LibraryCalls()
        self.arguments: list[Any] = []
        self.state: dict[Node, tuple[str, torch.Tensor | None]] = {}
        self.inputs: dict[str, Node] = {}
        self.key: Node | None = None

    def _atom(self, expr: sympy.Expr) -> Size:
        if expr not in self.names:
            raise Declined("its size depends on values, or has no form in tdsl")
        return self.names[expr]

    def _name_sizes(self, node: fx.Node) -> None:
        """A `Dim` gives its own name. torch reasons as if no size were 0 or 1, but a call may have 1."""
        known = value_of(node)
        is_tensor = torch.is_tensor(known)
        for axis, size in enumerate(known.shape if is_tensor else [known]):
            if not isinstance(size, torch.SymInt):
                continue
            environment: Any = size.node.shape_env
            for symbol in size.node.expr.free_symbols - self.names.keys():
                sources = [source.name for source in environment.var_to_sources[symbol]]
                given = (environment.source_name_to_debug_name.get(source, source) for source in sources)
                name = next(
                    filter(str.isidentifier, given), f"{node.name}_{axis}" if is_tensor else node.name
                )
                bounds = self.program.range_constraints[symbol]
                most = int(bounds.upper) if bounds.upper.is_Integer else None
                self.names[symbol] = sizes.symbol(
                    name, int(bounds.lower) if bounds.lower > 2 else int(is_tensor), most
                )

    def _parameter(self, node: fx.Node, name: str) -> Node:
        self.inputs[name] = prims.parameter(name, *self.symbols.type(value_of(node)))
        self.translator.values[node] = Tensor(self.inputs[name])
        return self.inputs[name]

    def _argument(self, node: fx.Node) -> Any:
        self._name_sizes(node)
        if isinstance(value_of(node), torch.SymInt):
            return self.symbols.size(value_of(node))
        try:
            return self._parameter(node, node.name) if torch.is_tensor(value_of(node)) else None
        except Declined as reason:
            raise DTypeError._here(f"argument {node.name} cannot be jitted: {reason}") from None

    def _state(self, node: fx.Node, path: str) -> None:
        read = functools.partial(operator.attrgetter(path), self.module)
        fixed = self.program.constants[path] if re.fullmatch(r"(.*\.)?lifted_\w+", path) else None
        try:
            self.state[self._parameter(node, f"self.{path}")] = path, fixed
        except (Declined, AttributeError):
            if getattr(value_of(node), "requires_grad", False):
                raise DTypeError._here(f"the parameter {path} is {value_of(node).dtype}, or sparse") from None
            self.held[node] = read if fixed is None else lambda: fixed

    def _outside(self, node: fx.Node, by_value: bool) -> Tensor:
        if not isinstance(value_of(node), SYMBOLIC):
            return self.islands.result(node)
        return computed(node, self.translator.argument)

    def _margin(self, claim: Any) -> Size:
        """What is negative unless the claim about sizes holds."""
        if isinstance(claim, sympy.And | sympy.Or):
            join = sizes.minimum if isinstance(claim, sympy.And) else sizes.maximum
            return functools.reduce(join, map(self._margin, claim.args))
        if not isinstance(claim, sympy.Rel):
            raise Declined(f"tdsl cannot check {claim}")
        gap = self.symbols.converted(claim.rhs) - self.symbols.converted(claim.lhs)
        apart = sizes.maximum(gap, -gap)
        return {"<=": gap, "<": gap - 1, ">=": -gap, ">": -gap - 1, "==": -apart, "!=": apart - 1}[
            claim.rel_op
        ]

    def _assume(self, claim: Any) -> None:
        """What torch took for granted as it traced is checked before anything runs."""
        if claim.free_symbols and claim.free_symbols <= self.names.keys():
            named = claim.xreplace({old: sympy.Symbol(new.name) for old, new in self.names.items()})
            try:
                trace.need(0, "<=", self._margin(claim), f"the module was exported for sizes where {named}")
            except Declined:
                problem = f"the module was exported for sizes where {named}, which tdsl cannot check"
                raise TraceError._here(problem, "Leave those sizes static.") from None

    def _call(self, node: fx.Node) -> None:
        known = value_of(node)
        if node.target is markers.draw_keys:
            self.key = prims.parameter("key", (2,), dtypes.int64)
            self.translator.values[node] = [*random.split(Tensor(self.key), len(known))]
        elif name_of(node) == "_assert_scalar":
            for claim in map(value_of, node.all_input_nodes):
                self._assume(claim.node.expr if isinstance(claim, torch.SymBool) else sympy.true)
        elif has_effects(node):
            self.library.report(node, "it has effects")
            token = next(user for user in node.users if user.args[1] == 0)
            trace.current().effects.append(self.islands.result(token).node.args[0])
        elif not is_number(node):
            try:
                self.translator.add(node)
            except Declined as reason:
                if node.target is not operator.getitem:
                    self.library.report(node, reason)

    def _result(self, node: fx.Node) -> Any:
        try:
            return self.translator.argument(node)
        except Declined as reason:
            raise TraceError(
                f"a jitted function cannot return this result of {name_of(node)}: {reason}",
                'torch.compile(backend="tdsl") takes every dtype, and sizes that depend on values.',
                at=place_of(node),
            ) from None

    def run(self) -> Imported:
        signature = self.program.graph_signature
        for node, spec in zip(self.graph.find_nodes(op="placeholder"), signature.input_specs):
            if spec.kind is InputKind.USER_INPUT:
                self.arguments.append(self._argument(node))
            elif spec.target is None:  # a token, which orders the operators that have effects
                self.held[node] = functools.partial(torch.empty, 0)
            elif node.users or spec.target in signature.buffers_to_mutate.values():
                self._state(node, spec.target)
        for guard in self.guards:
            self._assume(guard)
        give_keys(self.graph, to_all=True)
        find_attention(self.graph, None)
        for node in self.graph.nodes:
            if node.op == "get_attr":
                self.held[node] = functools.partial(
                    operator.attrgetter(node.target), self.program.graph_module
                )
            elif node.op == "call_function" and node not in self.translator.values:
                with at(place_of(node)):
                    self._call(node)
        results, updates = [], {}
        for value, spec in zip(self.graph.output_node().args[0], signature.output_specs):
            result = self._result(value) if isinstance(value, fx.Node) else value
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(result)
            elif spec.kind is not OutputKind.TOKEN:
                own = spec.kind is not OutputKind.USER_INPUT_MUTATION
                updates[self.inputs[f"self.{spec.target}" if own else spec.target]] = result
        inputs = [*(x for x in self.arguments if isinstance(x, Node)), *self.state, *filter(None, [self.key])]
        outputs = [x.node for x in (*results, *updates.values()) if isinstance(x, Tensor)]
        _keep_inside(trace.current().close(inputs, outputs))
        return Imported(
            trace.current().close(inputs, outputs),
            self.arguments,
            [*self.state.values()],
            self.key is not None,
            [*updates],
            self.program.call_spec.out_spec,
            [Tensor if isinstance(x, Tensor) else x for x in results],
        )


def _keep_inside(graph: Graph) -> None:
    """torch takes `x[1]` to exist, since it never thinks of a size of 1."""
    message = "the module was exported for longer axes"
    for node in graph.nodes if graph.symbols else ():
        with at(node.location):
            for size in (size for size in node.shape if isinstance(size, Sym)):
                trace.need(0, "<=", size, message)
            if node.op == "slice" and node["skew"] == 0:
                last = node["start"] + (node.shape[node["axis"]] - 1) * node["step"]
                trace.need(last + 1, "<=", node.args[0].shape[node["axis"]], message)
            elif node.op == "reshape":
                trace.need(node.size, "<=", node.args[0].size, message)


def import_module(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Imported:
    program, guards = functional_program(module, args, kwargs, dynamic_shapes)
    with trace.setting(trace.active, trace.Trace()), at(None):
        return _Importer(module, program, guards).run()
