"""Rewrites that keep every value as it is. Each rule gives a better node, or None."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tdsl.ir import Graph, Node, Size, Sym, dtypes, prims, sizes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.formulas import add_by_selection


def _value(node: Node) -> Any:
    return node["value"] if node.op == "const" else None


def _like(node: Node, value: Any) -> Node:
    return prims.const(value, node.shape, node.dtype)


def drop_empty(node: Node) -> Node | None:
    """A value with no elements, or made from none, is a constant."""
    if node.op == "const" or node.op == "pick" or node.primitive.result:
        return None
    if node.op == "scatter" and node.args[1].size == 0:
        return node.args[0]
    if node.size == 0 or (node.op in ("contract", "gather") and any(arg.size == 0 for arg in node.args)):
        return _like(node, 0)
    if node.op in ("reduce", "pad") and node.args[0].size == 0:
        return _like(node, node["value"] if node.op == "pad" else prims.identity_of(node["kind"], node.dtype))
    return None


def fold_constants(node: Node) -> Node | None:
    """op(constants) -> constant"""
    if node.op == "size" and isinstance(node["size"], int):
        return _like(node, node["size"])
    if not node.args or any(arg.op != "const" for arg in node.args):
        return None
    if (node.primitive.view and node.op != "pad") or (node.op == "require" and _value(node.args[0])):
        return _like(node, _value(node.args[0]))
    if node.op not in ELEMENTWISE and node.op != "convert":
        return None
    with np.errstate(all="ignore"):
        operands = (dtypes.cast(_value(arg), arg.dtype) for arg in node.args)
        return _like(node, dtypes.cast(node.primitive.meaning(node, *operands), node.dtype).item())


def drop_identities(node: Node) -> Node | None:
    """x*1, x/1, x - 0, x & True, where(True, x, y) -> x; and x + 0, but not for a float, which may be -0"""
    if node.op == "where" and _value(node.args[0]) is not None:
        return node.args[1 if _value(node.args[0]) else 2]
    neutral: dict[str, Any] = {"mul": 1, "mul_zero": 1, "div": 1, "sub": 0, "or": 0}
    if not node.dtype.is_float:
        neutral |= {"add": 0, "and": True if node.dtype is dtypes.bool else -1}
    if node.op not in neutral:
        return None
    a, b = node.args
    if repr(_value(b)) != "-0.0" and _value(b) == neutral[node.op]:
        return a
    return b if _value(a) == neutral[node.op] and node.op not in ("div", "sub") else None


def cheapen(node: Node) -> Node | None:
    """x / 2ⁿ -> x * 2⁻ⁿ, and mul_zero -> mul where a constant rules out 0 * inf"""
    if node.op not in ("div", "mul_zero"):
        return None
    a, b = map(_value, node.args)
    if node.op == "div":
        exact = b is not None and abs(math.frexp(b)[0]) == 0.5 and 2.0**-100 < abs(b) < 2.0**100
        return prims.elementwise("mul", node.args[0], _like(node, 1 / b)) if exact else None
    safe = (a is not None and abs(a) > 1e-30) or (b is not None and abs(b) < 1e38)
    return prims.elementwise("mul", *node.args) if safe else None


def merge_converts(node: Node) -> Node | None:
    """convert(convert(x)) -> convert(x), where the inner one loses nothing and the outer can start there"""
    if node.op != "convert" or node.args[0].op != "convert":
        return None
    middle, x = node.args[0].dtype, node.args[0].args[0]
    lossless = x.dtype.kind == middle.kind and np.can_cast(x.dtype.numpy, middle.numpy)
    direct = node.dtype is x.dtype or not (x.dtype.is_narrow or node.dtype.is_narrow)
    return node.on(x) if lossless and direct else None


def _only_rounds(node: Node) -> bool:
    """Whether this is a conversion to the same dtype, whose one effect is that no fma forms across it."""
    return node.op == "convert" and node.dtype is node.args[0].dtype


def drop_roundings(node: Node) -> Node | None:
    """convert(x) -> x, where the dtype stays and x is not a product of floats"""
    if not _only_rounds(node):
        return None
    (x,) = node.args
    while x.primitive.view:
        (x,) = x.args
    return None if x.op == "mul" and x.dtype.is_float else node.args[0]


def merge_views(node: Node) -> Node | None:
    """reshape(reshape(x)) -> reshape(x), permute(permute(x, p), q) -> permute(x, p∘q)"""
    if node.op not in ("reshape", "permute"):
        return None
    (x,) = node.args
    if x.op != node.op:
        return x if node.op == "reshape" and x.shape == node.shape else None
    if node.op == "reshape":
        return prims.reshape(x.args[0], node.shape)
    return prims.permute(x.args[0], [x["order"][axis] for axis in node["order"]])


def drop_unit_axes(node: Node) -> Node | None:
    """Reducing or cumulating over single elements only reshapes."""
    if node.op not in ("reduce", "cumulate"):
        return None
    axes = node["axes"] if node.op == "reduce" else [node["axis"]]
    return prims.reshape(node.args[0], node.shape) if all(node.args[0].shape[a] == 1 for a in axes) else None


def multiply_outer(node: Node) -> Node | None:
    """A contraction of one term -> a product, which fuses: weight gradients for each sample are such."""
    if node.op != "contract" or prims.is_transient(node):
        return None
    (a, b), batch, rows = node.args, node["batch"], node.args[0].ndim - node["inner"]
    if any(size != 1 for size in a.shape[rows:]):
        return None
    left = (*a.shape[:rows], *[1] * (node.ndim - rows))
    right = (*b.shape[:batch], *[1] * (rows - batch), *node.shape[rows:])
    factors = (prims.reshape(prims.convert(x, node.dtype), shape) for x, shape in ((a, left), (b, right)))
    return prims.elementwise("mul", *(prims.broadcast(x, node.shape) for x in factors))


RULES: tuple[Callable[[Node], Node | None], ...] = (
    drop_empty,
    fold_constants,
    drop_identities,
    cheapen,
    merge_converts,
    drop_roundings,
    merge_views,
    drop_unit_axes,
    multiply_outer,
)


def simplify(graph: Graph) -> Graph:
    """Applies the rules, and shares equal nodes."""
    shared: dict[object, Node] = {}

    def improve(old: Node, node: Node) -> Node:
        while better := next(filter(None, (rule(node) for rule in RULES)), None):
            node = better
        if node.op in ("input", "barrier"):
            return node
        # repr tells 0.0 from -0.0, and makes NaN equal itself.
        params = tuple(repr(value) if isinstance(value, float) else value for value in node.params.values())
        return shared.setdefault((node.op, node.args, node.shape, node.dtype, params), node)

    return graph.rewrite(improve)


def form_fma(graph: Graph) -> Graph:
    """a*b + c -> fma(a, b, c), where nothing else sees the product and no `astype` has rounded it"""
    outputs = set(graph.outputs)

    def fuse(old: Node, node: Node) -> Node:
        if _only_rounds(node):
            return node.args[0]
        if node.op == "add" and node.dtype.is_float and old.args[0] is not old.args[1]:
            for before, term, other in zip(old.args, node.args, node.args[::-1]):
                if before.op == "mul" and len(graph.users[before]) == 1 and before not in outputs:
                    return prims.elementwise("fma", *term.args, other)
        return node

    return graph.rewrite(fuse)


def select_rows(graph: Graph) -> Graph:
    """Adding one update to each row of a computed value -> where(position == index, x + update, x)

    That is the gradient of picking a label's logit, which can then join the rest of its loss's kernel.
    """

    def select(old: Node, node: Node) -> Node:
        if node.op != "scatter" or node["mode"] != "add" or len(node["axes"]) < node.ndim:
            return node
        x, updates, *indices = node.args
        if x.op in ("input", "scatter"):
            return node
        return add_by_selection(x, x.shape, updates, node["axes"], indices) or node

    return graph.rewrite(select) if any(node.op == "scatter" for node in graph.nodes) else graph


def apply_equalities(graph: Graph) -> Graph:
    """Where each call checks `D == 768` or `D == H * K`, writes the right side for D throughout."""
    known: dict[Sym, Size] = {}
    for condition in graph.conditions:
        sides = [sizes.substitute(side, known) for side in (condition.left, condition.right)]
        for name, value in (sides, sides[::-1]) if condition.relation == "==" else ():
            if isinstance(name, Sym) and name.kind == "symbol" and name not in {*known, *sizes.atoms(value)}:
                known = {s: sizes.substitute(size, {name: value}) for s, size in known.items()} | {
                    name: value
                }
                break
    return graph.map_sizes(lambda size: sizes.substitute(size, known)) if known else graph
