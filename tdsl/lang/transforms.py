"""`vmap`, forward mode and Jacobians, as in JAX. These only record what is wanted; a pass works it out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from tdsl.ir import Node, Size, control, prims, transforms
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.formulas import op, ordinals, other_axes, unpermute
from tdsl.lang import autodiff, pytree, trace
from tdsl.lang.control import need_callable, results_of
from tdsl.lang.operands import Array, as_node, describe
from tdsl.lang.runtime_sizes import forbid_escape
from tdsl.lang.specs import Signature
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation

__all__ = ["hessian", "jacfwd", "jacrev", "jvp", "vmap"]


def _check_axes(axes: Any, what: str) -> None:
    if not all(isinstance(x, Integral) and not isinstance(x, bool) for x in pytree.tree_leaves(axes)):
        raise TraceError._here(f"{what} must be an integer, None, or a pytree of those, not {axes!r}")


def _leaf_axes(axes: Any, structure: pytree.Structure, path: str) -> list[int | None]:
    """The axis of each leaf of a tree. One axis, or None, serves every leaf below it."""
    parts = None if axes is None else pytree.split(axes)
    if parts is None:
        return [axes] * len(pytree.paths(structure))
    if structure is None or set(parts[1]) != set(structure.keys):
        found = f"a {structure.kind.__name__} with {list(structure.keys)}" if structure else "one value"
        raise TraceError._here(f"vmap has the axes {axes!r} for {path}, which is {found}")
    children = dict(zip(parts[1], parts[2]))
    return [
        axis
        for key, child in zip(structure.keys, structure.children)
        for axis in _leaf_axes(children[key], child, pytree.step(path, structure.kind, key))
    ]


def _lanes_first(value: Any, axis: int, name: str) -> Node:
    advice = "To hand it to every call as it is, give it None in in_axes."
    if not isinstance(value, Tensor | Array):
        raise TraceError._here(f"vmap cannot map {name}, which is {value!r}", advice)
    x = as_node(value)
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError._here(f"vmap cannot map axis {axis} of {name}, which is {x.type}", advice)
    return prims.permute(x, [axis % x.ndim, *other_axes(x.ndim, [axis % x.ndim])])


def _lanes_at(y: Node, axis: int, name: str) -> Node:
    if not -y.ndim <= axis < y.ndim:
        raise ShapeError._here(f"out_axes is {axis} for {name}, which with the mapped axis is {y.type}")
    return unpermute(y, [axis % y.ndim, *other_axes(y.ndim, [axis % y.ndim])])


def _common_length(xs: Sequence[Node], names: Sequence[str]) -> Size:
    if not xs:
        raise TraceError._here("vmap needs a tensor to map", "Give one an axis in in_axes.")
    first, source = min(zip(xs, names), key=lambda pair: not isinstance(pair[0].shape[0], int))
    for x, name in zip(xs, names):
        problem = f"vmap maps an axis of {first.shape[0]} in {source}, but one of {x.shape[0]} in {name}"
        trace.need(x.shape[0], "==", first.shape[0], problem)
    return first.shape[0]


def _mapped(f: Callable[[list[Any]], Any], xs: Sequence[Node], length: Size, out_axes: Any) -> Any:
    """`f` of a slice along the first axis of each of `xs`, with the results stacked along `out_axes`."""
    leaves: list[Any] = []
    structure: pytree.Structure = None
    axes: dict[int, int | None] = {}  # of the leaves that are outputs of the body

    def body(slices: list[Node]) -> control.Fragment:
        nonlocal leaves, structure, axes
        with trace.scope() as effects:
            leaves, structure = pytree.flatten(f([*map(Tensor, slices)]))
            every = enumerate(_leaf_axes(out_axes, structure, "the result"))
            axes = {n: axis for n, axis in every if axis is not None or isinstance(leaves[n], Tensor)}
            outputs = [as_node(leaves[n]) for n in axes]
            forbid_escape(outputs, "the result of a vmap")
        return outputs, effects

    xs = [prims.reshape(x, (length, *x.shape[1:])) for x in xs]
    node = transforms.vmap(body, xs, length, lambda: [n for n, x in enumerate(axes.values()) if x is None])
    names = pytree.paths(structure, "the result")
    for (n, axis), y in zip(axes.items(), results_of(node, len(axes))):
        leaves[n] = Tensor(y if axis is None else _lanes_at(y, axis, names[n]))
    return pytree.unflatten(structure, leaves)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Any:
    """The function that applies `f` to each slice of its arguments along `in_axes`, and stacks the results.

    `in_axes` is one axis for all arguments, or a tuple with an entry for each positional one; keywords
    then have 0. An entry, and `out_axes`, may be a pytree. With None a value is the same for all slices.
    """
    need_callable(f, "what is mapped")
    _check_axes(in_axes, "in_axes")
    _check_axes(out_axes, "out_axes")
    each = isinstance(in_axes, tuple | list)
    if not each and not isinstance(in_axes, Integral):
        raise TraceError._here(
            f"in_axes must be an integer, or a tuple with an entry for each argument, not {in_axes!r}"
        )
    signature = Signature(f, by_class=False)

    def call(*args: Any, **kwargs: Any) -> Any:
        if each and len(in_axes) != len(args):
            raise TraceError._here(
                f"in_axes has {len(in_axes)} entries, but the call has {len(args)} positional arguments"
            )
        labels = [*signature.positional[: len(args)], *range(len(args))[len(signature.positional) :], *kwargs]
        given = [*in_axes, *[0] * len(kwargs)] if each else [in_axes] * len(labels)
        leaves, structure = pytree.flatten((args, kwargs))
        axes, names = [], []
        for label, tree, axis in zip(labels, (*args, *kwargs.values()), given):
            part = pytree.flatten(tree)[1]
            axes += _leaf_axes(axis, part, f"argument {label}")
            names += pytree.paths(part, f"argument {label}")
        xs = {n: _lanes_first(leaves[n], axis, names[n]) for n, axis in enumerate(axes) if axis is not None}

        def one(slices: list[Any]) -> Any:
            lane = dict(zip(xs, slices))
            return signature.inline(
                f, *pytree.unflatten(structure, (lane.get(n, x) for n, x in enumerate(leaves)))
            )

        return _mapped(one, [*xs.values()], _common_length([*xs.values()], [names[n] for n in xs]), out_axes)

    function = autodiff.transformed(f, call)
    function.__signature__ = signature.mapped(in_axes)
    return function


@operation
def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative along `tangents`, a tree like `primals` in which None is zero."""
    need_callable(f, "what is differentiated")
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TraceError._here(
            "jvp takes the primals and the tangents as tuples", "Write jvp(f, (x,), (t,))."
        )
    leaves, tree = pytree.flatten(tuple(primals))
    given, names = _tangents_like(tree, tuple(tangents)), pytree.paths(tree)
    varied = {n: as_node(leaves[n]) for n, tangent in enumerate(given) if tangent is not None}
    for n, x in varied.items():
        if not x.dtype.is_float:
            problem = f"only floats have tangents, but primals{names[n]} is {x.type}"
            raise DTypeError._here(problem, "Use astype, or give it the tangent None.")
    directions = [
        autodiff.derivative_of(x, given[n], f"tangents{names[n]}", "tangent") for n, x in varied.items()
    ]
    structure: pytree.Structure = None

    def body(own: list[Node]) -> control.Fragment:
        nonlocal structure
        moving = dict(zip(varied, map(Tensor, own)))
        with trace.scope() as effects, autodiff.differentiating():
            results, structure = pytree.flatten(
                f(*pytree.unflatten(tree, (moving.get(n, x) for n, x in enumerate(leaves))))
            )
            outputs = [as_node(y) for y in results]
            forbid_escape(outputs, "the result of a jvp")
        return outputs, effects

    node = transforms.jvp(body, [*varied.values()], directions)
    results = map(Tensor, results_of(node, 2 * len(node["body"].outputs)))
    return pytree.unflatten(structure, results), pytree.unflatten(structure, results)


def _tangents_like(structure: pytree.Structure, tangents: Any, path: str = "tangents") -> list[Any]:
    """`flatten_like`, where None also stands for a whole subtree."""
    if tangents is None or structure is None:
        return [tangents] * len(pytree.paths(structure))
    kind, keys, children = structure
    parts = pytree.flatten_like(pytree.Branch(kind, keys, (None,) * len(keys)), tangents, path)
    return [
        t
        for key, child, part in zip(keys, children, parts)
        for t in _tangents_like(child, part, pytree.step(path, kind, key))
    ]


def _floats(tree: Any, name: str, what: str) -> tuple[list[Node], pytree.Structure]:
    leaves, structure = pytree.flatten(tree)
    nodes = [as_node(leaf) for leaf in leaves]
    for node, path in zip(nodes, pytree.paths(structure, name)):
        if not node.dtype.is_float:
            raise DTypeError._here(
                f"{what} takes floats, but {path} is {describe(node)}", "Use astype first."
            )
    return nodes, structure


def _along_basis(
    linear: Callable[[Any], Any], nodes: Sequence[Node], structure: pytree.Structure, axis: int
) -> Any:
    """`linear` of each unit vector in a tree like `nodes`.

    In place of each leaf of its result is such a tree, whose axes come first (`axis` 0) or last (-1).
    """
    *starts, total = itertools.accumulate((x.size for x in nodes), initial=0)

    def unit(x: Node, place: Node) -> Tensor:
        return Tensor(prims.convert(op("eq", ordinals(x.shape, range(x.ndim)), place), x.dtype))

    def one(index: list[Any]) -> Any:
        places = (op("sub", index[0].node, prims.size_value(start)) for start in starts)
        return linear(pytree.unflatten(structure, map(unit, nodes, places)))

    def blocks(stack: Tensor) -> Any:
        y, along = stack.node, axis % stack.ndim
        parts = [prims.slice_axis(y, along, start, x.size) for x, start in zip(nodes, starts)]
        shapes = [(*y.shape[:along], *x.shape, *y.shape[along + 1 :]) for x in nodes]
        return pytree.unflatten(structure, map(Tensor, map(prims.reshape, parts, shapes)))

    return pytree.tree_map(blocks, _mapped(one, [prims.iota(total)], total, axis))


def _jacobian(
    f: Callable[..., Any], argnums: Any, what: str, of: Callable[[Callable[[Any], Any], Any], Any]
) -> Any:
    """The function that gives `of(g, x)`, where `g(x)` is `f` as a function of the arguments `argnums`."""
    need_callable(f, "what is differentiated")

    def call(*args: Any, **kwargs: Any) -> Any:
        places, single = autodiff.positions(argnums, len(args), "argnums"), isinstance(argnums, int)
        for n in places:
            _floats(args[n], f"argument {n}", what)

        def restricted(x: Any) -> Any:
            chosen = dict(zip(places, [x] if single else x))
            result = f(*(chosen.get(n, arg) for n, arg in enumerate(args)), **kwargs)
            _floats(result, "the result", what)
            return result

        return of(restricted, args[places[0]] if single else tuple(args[n] for n in places))

    return autodiff.transformed(f, call)


def jacfwd(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Any:
    """A function for the Jacobian of `f` by the arguments `argnums`, from a `jvp` for each element.

    In place of each leaf of f's result is a tree like those arguments, with its axes and then theirs.
    """

    def columns(g: Callable[[Any], Any], x: Any) -> Any:
        return _along_basis(lambda t: jvp(g, (x,), (t,))[1], *_floats(x, "x", "jacfwd"), -1)

    return _jacobian(f, argnums, "jacfwd", columns)


def jacrev(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Any:
    """As `jacfwd`, from a `vjp` for each element of the result."""

    def rows(g: Callable[[Any], Any], x: Any) -> Any:
        y, pullback = autodiff.vjp(g, x)
        (nodes, structure), inner = _floats(y, "y", "jacrev"), pytree.flatten(x)[1]
        blocks = pytree.tree_leaves(_along_basis(lambda g: pullback(g)[0], nodes, structure, 0))
        return pytree.unflatten(
            structure, (pytree.unflatten(inner, blocks[n :: len(nodes)]) for n in range(len(nodes)))
        )

    return _jacobian(f, argnums, "jacrev", rows)


def hessian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Any:
    """`jacfwd(jacrev(f, argnums), argnums)`."""
    return jacfwd(jacrev(f, argnums), argnums)
