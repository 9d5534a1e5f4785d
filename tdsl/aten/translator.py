"""Walks an ATen graph. An operator goes by its rule, or else by its decomposition, or is declined."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tdsl.aten.decompositions import decomposition_of, nth
from tdsl.aten.locations import location_of
from tdsl.aten.markers import told
from tdsl.aten.nodes import SYMBOLIC, is_number, name_of, operator_of, value_of
from tdsl.aten.numbers import computed
from tdsl.aten.rules import RULES, Declined, Type, as_type, names_of
from tdsl.aten.symbolic import Symbols, whole_order
from tdsl.ir import Location, at, prims
from tdsl.ir.errors import Error
from tdsl.lang import trace
from tdsl.lang.dims import wrap
from tdsl.lang.operands import in_dtype
from tdsl.lang.tensor import Tensor

#: These only describe the result, which a rule is told of anyway.
_DESCRIPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}
_DEEPEST = 8


def place_of(node: fx.Node) -> Location:
    return location_of(node, name_of(node).strip("_"))


def _rule_for(op: Any) -> Callable[..., Any] | None:
    if isinstance(op, torch._ops.OpOverload):
        return next((RULES[name] for name in names_of(op) if name in RULES), None)
    if isinstance(op, torch._ops.HigherOrderOperator):
        return RULES.get(f"higher_order.{op.name()}")
    return RULES.get(f"tdsl.{op.__name__}") if getattr(op, "__module__", "") == told.__module__ else None


def _read(node: fx.Node) -> Container[Any]:
    """Which of a node's several results are used."""
    if any(user.target is not operator.getitem for user in node.users):
        return range(len(value_of(node)))
    return {user.args[1] for user in node.users if user.users}


def _mutable(tree: Any) -> Any:
    """With plain lists: a decomposition may change one, and fx would record a named tuple as a call."""
    if isinstance(tree, dict):
        return {name: _mutable(x) for name, x in tree.items()}
    return [*map(_mutable, tree)] if isinstance(tree, tuple | list) else tree


def _fitted(value: Any, wanted: Type) -> Tensor:
    if 0 in wanted.shape:
        return as_type(0, *wanted)
    if not isinstance(value, Tensor):
        raise Declined("a result that we do not compute is used")
    node = prims.reshape(value.node, wanted.shape)
    surplus = node.size - value.node.size
    assert not isinstance(surplus, int) or surplus == 0, (value, wanted)
    return in_dtype(Tensor(node), wanted.dtype)


class Translator:
    """`outside(node, by_value)` gives the tensor for a node that was not translated, or that a kernel takes
    as a number."""

    def __init__(self, symbols: Symbols, outside: Callable[[fx.Node, bool], Tensor]) -> None:
        self.symbols, self._outside = symbols, outside
        self.values: dict[fx.Node, Any] = {}
        self._decompositions: dict[str, fx.GraphModule] = {}

    def add(self, node: fx.Node) -> None:
        """Translates a call, or raises `Declined` and leaves nothing behind."""
        running = trace.current()
        effects, running.values = len(running.effects), 0
        try:
            with at(place_of(node)):
                self._add(node, 0)
        except Exception as error:  # torch can still run it
            del running.effects[effects:]
            problem = str(error).partition("\n")[0].removeprefix(f"{place_of(node)}: ")
            expected = isinstance(error, Declined | Error)
            raise Declined(problem if expected else f"of a fault in tdsl, {error!r}") from error

    def argument(self, node: fx.Node, device: torch.device | None = None) -> Any:
        """`device` is that of the operator that reads it."""
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(node.graph.owning_module)  # type: ignore[arg-type]
            if isinstance(held, fx.GraphModule):
                return lambda *inputs: self._inline(held, inputs, 1)
        known = value_of(node)
        if isinstance(known, int | float):
            return known
        if isinstance(known, torch.SymInt):
            try:
                return wrap(self.symbols.size(known))
            except Declined:
                pass
        if isinstance(known, SYMBOLIC):
            return self._outside(node, True)
        if not isinstance(known, torch.Tensor):
            raise Declined("an argument is not a tensor")
        if device is not None and known.device != device:
            if known.ndim or known.device.type != "cpu":
                raise Declined("its tensors are on several devices")
            return in_dtype(self._outside(node, True), self.symbols.type(known).dtype)
        return self.values[node] if node in self.values else self._outside(node, False)

    def _add(self, node: fx.Node, depth: int) -> None:
        if node.target is operator.getitem:
            whole, index = cast(tuple[fx.Node, int], node.args)
            if whole not in self.values:
                raise Declined("it is a result of a library call")
            self.values[node] = self.values[whole][index]
            return
        op, known = operator_of(node), value_of(node)
        several = isinstance(known, tuple | list)
        results = list(known) if several else [known]
        read = _read(node) if several else {0}
        types = [
            self.symbols.type(x) if n in read and torch.is_tensor(x) else None for n, x in enumerate(results)
        ]
        if isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable:
            raise Declined("it changes its argument")
        made: Sequence[Any] = []
        is_empty = any(types) and all(0 in one.shape for one in types if one)
        if not is_empty or getattr(op, "namespace", "aten") not in (
            "aten",
            "prims",
        ):  # which may have effects
            device = next((x.device for x in results if torch.is_tensor(x)), None)
            result = self._applied(node, types if several else types[0], device, depth)
            made = result if several else [result]
        fitted = [one and _fitted(made[n] if n < len(made) else None, one) for n, one in enumerate(types)]
        self.values[node] = fitted if several else fitted[0]

    def _applied(self, node: fx.Node, out: Any, device: torch.device | None, depth: int) -> Any:
        op, name = operator_of(node), name_of(node)
        extras, *args = node.args[1:] if node.target is told else ({}, *node.args)
        rule, function = _rule_for(op), decomposition_of(op)
        if rule is None and (function is None or depth >= _DEEPEST):
            raise Declined("tdsl has no such operation" if not depth else f"tdsl has no {op}")
        given: Any = fx.map_arg((args, node.kwargs, extras), lambda x: self.argument(x, device))
        if rule is not None:
            options = {key: x for key, x in given[1].items() if key not in _DESCRIPTIONS and x is not None}
            if "as_strided" in name:
                options["order"] = whole_order(value_of(cast(fx.Node, args[0])))
            return rule(out, *given[0], **options, **given[2])
        result = value_of(node)
        if not name.startswith("_foreach_"):
            return self._decomposed(op, function, ((args, node.kwargs), given[:2]), result, depth)
        calls = (
            [(nth(x, n), kwargs) for x, kwargs in ((args, node.kwargs), given[:2])] for n in range(len(out))
        )
        return [self._decomposed(op, function, call, one, depth) for call, one in zip(calls, result)]

    def _decomposed(self, op: Any, function: Any, call: Sequence[Any], result: Any, depth: int) -> Any:
        """`call` is the arguments as the graph has them, and then as ours.

        torch traces a decomposition once for each kind of arguments, so equal layers share one.
        """
        (leaves, structure), values = pytree.tree_flatten(_mutable(call[0])), pytree.tree_leaves(call[1])
        varying = [n for n, x in enumerate(leaves) if isinstance(x, fx.Node)]
        known = [value_of(x) if isinstance(x, fx.Node) else x for x in leaves]
        key = repr(
            [op, structure, [(x.shape, x.dtype, x.device) if torch.is_tensor(x) else x for x in known]]
        )

        def traced(*inputs: Any) -> Any:
            given = dict(zip(varying, inputs))
            args, kwargs = pytree.tree_unflatten([given.get(n, x) for n, x in enumerate(known)], structure)
            return _mutable(function(*args, **kwargs))

        if key not in self._decompositions:
            mode: Any = detect_fake_mode(pytree.tree_leaves((known, result)))
            with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
                fresh = [
                    x.new_empty(x.shape) if torch.is_tensor(x) else x for x in map(known.__getitem__, varying)
                ]
                try:
                    self._decompositions[key] = make_fx(traced)(*fresh)
                except Exception as error:
                    raise Declined(f"torch cannot decompose it here ({type(error).__name__})") from error
        return self._inline(self._decompositions[key], [values[n] for n in varying], depth + 1)

    def _inline(self, module: fx.GraphModule, inputs: Sequence[Any], depth: int) -> Any:
        def outside(node: fx.Node, by_value: bool) -> Tensor:
            return inner.values[node] if node in inner.values else computed(node, inner.argument)

        inner: Translator = Translator(self.symbols, outside)
        inner._decompositions = self._decompositions
        inner.values.update(zip(module.graph.find_nodes(op="placeholder"), inputs))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                inner.add_constant(node, getattr(module, node.target))
            elif node.op == "call_function" and not is_number(node):
                seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
                is_attention = name_of(node).startswith("_scaled_dot_product")  # never with dropout here
                if seeded and not is_attention:
                    raise Declined("tdsl has no such distribution")
                inner._add(node, depth)
        return fx.map_arg(module.graph.output_node().args[0], inner.argument)

    def add_constant(self, node: fx.Node, value: Any) -> None:
        """A single number that the model wrote as `torch.tensor(x)` becomes one of ours."""
        lifted = all(name_of(user) == "lift_fresh_copy" for user in node.users)
        if lifted and type(value) is torch.Tensor and value.numel() == 1 and not value.is_complex():
            with _disable_current_modes():
                self.values[node] = as_type(value.item(), *self.symbols.type(value))
