"""Makes library calls of what an exported graph has and we lack, inside one graph of ours.

An island is all that torch must run between values of ours. So a complex tensor, or one whose size depends
on values, never leaves it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tdsl.aten.nodes import SYMBOLIC, value_of
from tdsl.aten.rules import Declined, Type
from tdsl.aten.symbolic import memory_order
from tdsl.aten.translator import Translator, place_of
from tdsl.bridge.options import called
from tdsl.ir import Size, at, control, prims
from tdsl.ir.routines import Routine, call_torch
from tdsl.lang.tensor import Tensor


def _laid_out(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """With the strides that torch's views of it count on."""
    return x.permute(order).contiguous().permute(sorted(range(x.ndim), key=order.__getitem__))


class Islands:
    """`held` gives the values that only torch can take: subgraphs, and tensors of other kinds."""

    def __init__(self, translator: Translator, held: Mapping[fx.Node, Callable[[], Any]]) -> None:
        self.translator, self.held = translator, held

    def _type(self, node: fx.Node) -> Type | None:
        try:
            return self.translator.symbols.type(value_of(node)) if torch.is_tensor(value_of(node)) else None
        except Declined:
            return None

    def _size(self, node: fx.Node) -> Size | None:
        try:
            known = value_of(node)
            return self.translator.symbols.size(known) if isinstance(known, int | torch.SymInt) else None
        except Declined:
            return None

    def _is_outside(self, node: fx.Node) -> bool:
        return isinstance(self.translator.values.get(node), Tensor) or self._size(node) is not None

    def result(self, node: fx.Node) -> Tensor:
        """Calls torch for `node`, and for the other results of the same operation."""
        if node in self.translator.values:
            return self.translator.values[node]
        self.translator.symbols.type(value_of(node))  # declines what we cannot hold
        source = node.all_input_nodes[0] if node.target is operator.getitem else None
        wanted = [x for x in source.users if self._type(x)] if source else [node]
        inside, pending, outside = set(wanted), list(wanted), dict[fx.Node, None]()
        while pending:
            for arg in pending.pop().all_input_nodes:
                if self._is_outside(arg):
                    outside[arg] = None
                elif arg not in inside:
                    inside.add(arg)
                    pending.append(arg)
        tensors = [x for x in outside if x in self.translator.values]
        lengths = {x: size for x in outside if x not in tensors and (size := self._size(x)) is not None}
        routine = self._routine(sorted(inside), tensors, [*lengths], wanted)
        with at(place_of(source or node)):
            args = [prims.as_stored(self.translator.values[x].node) for x in tensors]
            call = call_torch(routine, args, [*filter(None, map(self._type, wanted))], [*lengths.values()])
            self.translator.values.update(
                (x, Tensor(prims.as_stored(control.pick(call, n)))) for n, x in enumerate(wanted)
            )
        return self.translator.values[node]

    def _routine(
        self, nodes: list[fx.Node], tensors: list[fx.Node], lengths: list[fx.Node], results: list[fx.Node]
    ) -> Routine:
        """It holds only torch's operators and their arguments, and runs wherever its tensors are."""
        places = {node: n for n, node in enumerate((*tensors, *lengths, *nodes))}
        orders, ends = [memory_order(value_of(x)) for x in tensors], [places[x] for x in results]
        steps: list[Any] = [
            (self.held[x], (), {}) if x in self.held else (x.target, x.args, x.kwargs) for x in nodes
        ]

        def run(given: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
            values: list[Any] = [*map(_laid_out, given, orders), *sizes]
            for function, *arguments in steps:
                args, kwargs = fx.map_arg(tuple(arguments), lambda x: values[places[x]])
                device = {"device": given[0].device} if given and "device" in kwargs else {}
                values.append(function(*args, **{**kwargs, **device}))
            return [values[n] for n in ends]

        named = (x for x in nodes if x not in self.held and x.target is not operator.getitem)
        names = (called(x) for x in named if not isinstance(value_of(x), SYMBOLIC))
        return Routine(", ".join(dict.fromkeys(names)), run)
