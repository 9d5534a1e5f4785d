"""Finds attention that is written as softmax between two products, in a graph with or without its backward.

torch's backward would have the weights saved. Here it computes them again from each row's statistics, so
that neither half stores a score.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tdsl.aten import markers
from tdsl.aten.drawing import tell
from tdsl.aten.nodes import name_of, operator_of, value_of

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_VIEWS: tuple[str, ...] = (
    "view",
    "_unsafe_view",
    "expand",
    "permute",
    "transpose",
    "t",
    "unsqueeze",
    "squeeze",
)
_VIEWS += ("alias", "detach")
_COPIES = ("clone", "_to_copy")
_SCALINGS = ("mul", "native_dropout_backward")
#: The most operations between a product and the softmax.
_LONGEST = 48


def _same(a: Any, b: Any) -> bool:
    return statically_known_true(sym_eq(a, b))


def _inputs(node: fx.Node) -> list[Any]:
    return list(node.args[2:] if node.target is markers.told else node.args)


def _in_order(node: fx.Node) -> bool:
    return torch._prims_common.is_contiguous_or_false(value_of(node))


def _keeps_elements(node: fx.Node) -> bool:
    elementwise = torch.Tag.pointwise in getattr(operator_of(node), "tags", ())
    return elementwise or name_of(node) in (*_VIEWS, *_COPIES, "masked_fill", "native_dropout_backward")


def _made_from(end: fx.Node, is_root: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The roots of the size of `end` that reach it element by element, and the nodes on the way, in order."""
    count, seen, pending = value_of(end).numel(), {end}, [end]
    while pending and len(seen) <= _LONGEST:
        node = pending.pop()
        for arg in node.all_input_nodes if not is_root(node) and _keeps_elements(node) else ():
            if arg not in seen and torch.is_tensor(value_of(arg)) and _same(value_of(arg).numel(), count):
                seen.add(arg)
                pending.append(arg)
    found: list[fx.Node] = []
    for node in sorted(() if pending else seen):
        if is_root(node) or (_keeps_elements(node) and any(arg in found for arg in node.all_input_nodes)):
            found.append(node)
    return found


def _is_product(node: fx.Node) -> bool:
    return name_of(node) in _PRODUCTS


def _unaliased(x: Any) -> Any:
    while isinstance(x, fx.Node) and name_of(x) in ("alias", "detach"):
        x = x.args[0]
    return x


def _is_turned(node: fx.Node, values: fx.Node) -> bool:
    turns = name_of(node) == "t" or (name_of(node) == "transpose" and node.args[1:] == (1, 2))
    return turns and _unaliased(node.args[0]) is _unaliased(values)


def _is_draw(node: fx.Node) -> bool:
    return node.target is markers.told and name_of(node) == "rand_like"


def _applied(
    softmax: fx.Node, forward: Collection[fx.Node]
) -> tuple[list[fx.Node], list[Any], fx.Node] | None:
    """The nodes from `softmax` to the product that alone reads it, their factors, and that product.

    All of them are contiguous, so that none has moved an element.
    """
    chain, factors, known = [softmax], list[Any](), value_of(softmax)
    while True:
        last = chain[-1]
        users = [user for user in last.users if user in forward and not _is_draw(user)]
        if len(users) != 1 or not _same(value_of(last).numel(), known.numel()):
            return None
        (user,), name = users, name_of(users[0])
        if not _in_order(last):
            return None
        others = [x for x in user.args if x is not last]
        if name in ("mm", "bmm") and others == [user.args[1]]:
            wide = {value_of(x).dtype == torch.float64 for x in (softmax, user)}
            fits = _same(value_of(last).shape[-1], known.shape[-1]) and len(wide) == 1
            return (chain, factors, user) if fits else None
        if name == "mul" and _same(value_of(user).shape, known.shape) and others:
            factors += others
        elif name not in (*_VIEWS, *_COPIES) or not value_of(user).is_floating_point():
            return None
        chain.append(user)


def _added(graph: fx.Graph, like: fx.Node, value: Any, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(target, args, kwargs)
    node.meta = {**like.meta, "val": value}
    return node


class _WrittenOut:
    def __init__(self, graph: fx.Graph, softmax: fx.Node, forward: set[fx.Node]) -> None:
        self.graph, self.softmax, self.forward = graph, softmax, forward
        self.scores: Any = softmax.args[0]
        self.scoring = _made_from(softmax.all_input_nodes[0], _is_product)

    def rewrite(self, chain: list[fx.Node], factors: list[Any], product: fx.Node) -> None:
        graph, known = self.graph, value_of(self.softmax)
        for node in filter(_is_product, self.scoring):
            tell(node, transient=True)
        tensors = [x for x in factors if isinstance(x, fx.Node) and torch.is_tensor(value_of(x))]
        masks = [node for factor in tensors for node in _made_from(factor, _is_draw)]
        for draw in filter(_is_draw, masks):  # it takes only its shape from the weights
            draw.update_arg(2, self.scores if _same(value_of(draw).shape, known.shape) else _inputs(draw)[0])
        with known.fake_mode:
            dtype = torch.promote_types(known.dtype, torch.float32)
            values = value_of(product), *(known.new_empty(known.shape[:-1], dtype=dtype) for _ in range(2))
        with graph.inserting_before(product):
            safe = name_of(self.softmax) == "_safe_softmax"
            whole = _added(
                graph, product, values, markers.attended, self.scores, product.args[1], factors, safe
            )
            self.result, *self.statistics = (
                _added(graph, product, value, operator.getitem, whole, n) for n, value in enumerate(values)
            )
        self.values, self.factors = product.all_input_nodes[-1], factors
        product.replace_all_uses_with(self.result)
        graph.erase_node(product)
        self.forward |= {whole, self.result, *self.statistics}
        self._compute_again(sorted({*self.scoring, *masks, *chain}), self.statistics[-1])

    def _compute_again(self, region: list[fx.Node], after: fx.Node) -> None:
        """Gives the backward its own copies, behind `after`, of the values with an element for each score."""
        graph = self.graph
        readers = {x for node in region for x in node.users if x not in self.forward and x.op != "output"}
        tangent = next((x for x in graph.find_nodes(op="placeholder") if "tangents" in x.name), None)
        if not readers or tangent is None:
            return
        for reader in sorted((x for x in readers if x < after), reverse=True):  # each is a `detach`
            after.append(reader)
        copies: dict[fx.Node, fx.Node] = {}

        def copy_of(node: fx.Node, is_root: bool) -> fx.Node:
            if node not in copies and is_root and torch.is_tensor(value_of(node)):
                return self._late(_added(graph, node, value_of(node), markers.late, node, tangent))
            return copies.get(node, node)

        with graph.inserting_before(after.next):
            for node in region:
                if node is self.softmax:
                    made = _added(
                        graph, node, value_of(node), markers.weights, copies[self.scores], *self.statistics
                    )
                else:
                    is_root = _is_product(node) or _is_draw(node)
                    made = graph.node_copy(node, lambda arg: copy_of(arg, is_root))  # noqa: B023
                copies[node] = self._late(made)
        for reader in readers:
            for node in region:
                reader.replace_input_with(node, copies[node])
        self.factors = [copies.get(x, x) for x in self.factors]
        self._stream(copies.values())

    def _late(self, node: fx.Node) -> fx.Node:
        node.meta = {name: x for name, x in node.meta.items() if name not in ("recompute", "partitioner_tag")}
        return node

    def _stream(self, copies: Iterable[fx.Node]) -> None:
        """Follows the copies through the backward, as far as the products that sum over the scores."""
        pending, seen = list(copies), set(copies)
        while pending:
            node = pending.pop()
            for user in [x for x in node.users if x not in seen]:
                if name_of(user) == "_softmax_backward_data" and node is user.args[1]:
                    self._without_row_sums(user)
                if _is_product(user):
                    if user.args[-1] is node:
                        tell(user, turned=True)
                elif _keeps_elements(user) or user.target is markers.scores_gradient:
                    seen.add(user)
                    pending.append(user)

    def _without_row_sums(self, gradient: fx.Node) -> None:
        """Only if the weights' cotangent is what the forward implies, and no hook has changed it."""
        by_weights, weights = _inputs(gradient)[:2]
        chain = _made_from(by_weights, lambda x: _is_product(x) and _is_turned(_inputs(x)[-1], self.values))
        factors: list[Any] = []
        for before, node in itertools.pairwise(chain):
            if before not in node.all_input_nodes or name_of(node) not in (*_VIEWS, *_COPIES, *_SCALINGS):
                return
            others = list(node.args) if name_of(node) in _SCALINGS else [before]
            others.remove(before)
            factors += others
        mirrors = Counter(map(_unaliased, factors)) == Counter(map(_unaliased, self.factors))
        plain = chain and name_of(chain[0]) in ("mm", "bmm") and all(map(_in_order, chain))
        if mirrors and plain and value_of(gradient).dtype == value_of(weights).dtype:
            g = _inputs(chain[0])[0]
            tell(chain[0], transient=True)
            gradient.target, gradient.args = markers.scores_gradient, (by_weights, weights, g, self.result)


def forward_nodes(graph: fx.Graph, results: int | None) -> set[fx.Node]:
    """Those that the first `results` outputs need, or the changes of inputs."""
    outputs: Any = graph.output_node().args[0]
    pending = [x for x in outputs[:results] if isinstance(x, fx.Node)]
    pending += graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    found = set(pending)
    while pending:
        fresh = [arg for arg in pending.pop().all_input_nodes if arg not in found]
        found.update(fresh)
        pending += fresh
    return found


def find_attention(graph: fx.Graph, results: int | None) -> None:
    """In a graph with its backward, the forward gives the first `results` outputs."""
    softmaxes = [node for node in graph.nodes if name_of(node) in ("_softmax", "_safe_softmax")]
    forward = forward_nodes(graph, results) if softmaxes else set()
    returned = graph.output_node().all_input_nodes
    for softmax in softmaxes:
        rank = value_of(softmax).ndim
        if softmax in forward and rank > 1 and softmax.args[1] % rank == rank - 1:
            attention, applied = _WrittenOut(graph, softmax, forward), _applied(softmax, forward)
            if attention.scoring and applied and not any(node in returned for node in applied[0]):
                attention.rewrite(*applied)
    if softmaxes:
        graph.eliminate_dead_code()
