"""torch's branches and loops. Each of their subgraphs arrives as a function that gives a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tdsl import lang
from tdsl.aten.rules import rule
from tdsl.lang.operands import as_node
from tdsl.lang.tensor import Tensor

Subgraph = Callable[..., Any]
Leaves = Sequence[Any]


def _scalar(predicate: Any) -> Tensor:
    return Tensor(as_node(predicate)).reshape(())


@rule("higher_order.cond")
def _cond(out: Any, predicate: Any, yes: Subgraph, no: Subgraph, operands: Leaves) -> Leaves:
    return lang.cond(_scalar(predicate), lambda: [*yes(*operands)], lambda: [*no(*operands)])


@rule("higher_order.while_loop")
def _while_loop(out: Any, goes_on: Subgraph, body: Subgraph, carries: Leaves, rest: Leaves) -> Leaves:
    return lang.while_loop(lambda c: _scalar(goes_on(*c, *rest)), lambda c: [*body(*c, *rest)], [*carries])


@rule("higher_order.scan")
def _scan(out: Any, body: Subgraph, carries: Leaves, xs: Leaves, rest: Leaves) -> Leaves:
    def step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        results = [*body(*carry, *x, *rest)]
        return results[: len(carry)], results[len(carry) :]

    last, ys = lang.scan(step, [*carries], [*xs])
    return [*last, *ys]


@rule("higher_order.map_impl")
def _map(out: Any, body: Subgraph, xs: Leaves, rest: Leaves) -> Leaves:
    return _scan(out, body, [], xs, rest)


@rule("higher_order.associative_scan")
def _associative_scan(out: Any, combine: Subgraph, xs: Leaves, rest: Leaves) -> Leaves:
    return lang.associative_scan(lang.vmap(lambda a, b: [*combine(*a, *b, *rest)]), [*xs])
