"""Differentiation, as in JAX. These only record what is wanted; a pass works out the gradients."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeGuard

from tdsl.ir import Node, control, prims
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.formulas import zeros_like
from tdsl.lang import pytree, trace
from tdsl.lang.control import adapted, need_callable, need_pair, need_same_type, results_of
from tdsl.lang.operands import Array, as_node, describe, listed, operand
from tdsl.lang.runtime_sizes import forbid_escape
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation

__all__ = ["checkpoint", "custom_vjp", "grad", "stop_gradient", "value_and_grad", "vjp"]

#: How many times the code being traced may yet be differentiated: twice by torch's autograd, and once
#: by each enclosing `grad` or `jvp`. It ends the recursion of a `custom_vjp` whose rules call the function.
_orders: ContextVar[int] = ContextVar("orders", default=2)


def differentiating() -> AbstractContextManager[int]:
    return trace.setting(_orders, _orders.get() + 1)


def transformed(f: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    """`wrapper`, with the name and the specs of `f`."""
    return operation(functools.wraps(f, updated=())(wrapper))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | Array)


def positions(argnums: Any, count: int, what: str) -> list[int]:
    numbers = listed(argnums)
    if not all(isinstance(number, int) and -count <= number < count for number in numbers):
        raise TraceError._here(f"{what} is {argnums!r}, but the call has {count} positional arguments")
    return [number % count for number in numbers]


def _variables(tree: Any, name: str) -> tuple[list[Node], Any]:
    """A mark for each leaf of `tree`, and the tree of those."""
    leaves, structure = pytree.flatten(tree)
    marks = [control.mark(as_node(leaf)) for leaf in leaves]
    for node, path in zip(marks, pytree.paths(structure, name)):
        if not node.dtype.is_float:
            raise DTypeError._here(
                f"only floats have gradients, but {path} is {node.type}",
                "Use astype, or pass it in an argument that is not differentiated (see argnums).",
            )
    return marks, pytree.unflatten(structure, map(Tensor, marks))


def _traced(
    f: Callable[..., Any], args: Sequence[Any], places: Sequence[int], has_aux: bool
) -> tuple[Any, Callable[[Sequence[Node], Sequence[Node]], tuple[Any, ...]], Any]:
    """f's result; what takes outputs and cotangents to those of the arguments at `places`; any aux."""
    marked = {position: _variables(args[position], f"argument {position}") for position in places}
    with differentiating():
        result = f(*(marked[i][1] if i in marked else arg for i, arg in enumerate(args)))
    result, *aux = need_pair(result, "with has_aux, the function must return a pair") if has_aux else [result]

    def pull_back(outputs: Sequence[Node], cotangents: Sequence[Node]) -> tuple[Any, ...]:
        variables = [node for position in places for node in marked[position][0]]
        found = control.gradient(outputs, cotangents, variables)
        return pytree.unflatten(pytree.flatten(tuple(args[i] for i in places))[1], map(Tensor, found))

    return result, pull_back, aux


def _loss(result: Any) -> Node:
    if pytree.split(result) is not None:
        raise TraceError._here(
            f"grad needs a function that returns one scalar, not {result!r}",
            "To return more, return (loss, aux) and pass has_aux=True.",
        )
    loss = as_node(result)
    if loss.ndim:
        raise ShapeError._here(
            f"grad needs a function that returns a scalar, not {describe(loss)}",
            "Reduce it with tdsl.sum or tdsl.mean, or use tdsl.vjp.",
        )
    if not loss.dtype.is_float:
        raise DTypeError._here(f"grad needs a function that returns a float, not {loss.dtype}")
    return loss


def value_and_grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Any:
    """The function that gives `(f(*args), gradient)`; see `grad`."""
    need_callable(f, "what is differentiated")

    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        places = positions(argnums, len(args), "argnums")
        result, pull_back, aux = _traced(functools.partial(f, **kwargs), args, places, has_aux)
        loss = _loss(result)
        grads = pull_back([loss], [prims.const(1, (), loss.dtype)])
        value = (Tensor(loss), *aux) if has_aux else Tensor(loss)
        return value, grads[0] if isinstance(argnums, int) else grads

    return transformed(f, both)


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Any:
    """A function for the gradient of the scalar `f` by the arguments `argnums`, which may be pytrees.

    With `has_aux`, `f` returns `(loss, aux)` and the new function `(gradient, aux)`.
    """
    both = value_and_grad(f, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return transformed(f, gradient)


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), pullback)`, and the aux if `has_aux`.

    `pullback(cotangent)` takes a tree like f's result, and gives a tuple with a cotangent for each primal.
    """
    need_callable(f, "what is differentiated")
    if trace.active.get() is None:
        result, *aux = _result_and_aux(f, primals, has_aux)
        return result, functools.partial(_pulled_back, f, primals, has_aux), *aux
    result, pull_back, aux = _traced(f, primals, range(len(primals)), has_aux)
    leaves, structure = pytree.flatten(result)
    outputs = [as_node(leaf) for leaf in leaves]

    def traced_pullback(cotangent: Any) -> tuple[Any, ...]:
        given = pytree.flatten_like(structure, cotangent, "cotangent")
        floats = [item for item in zip(outputs, given, pytree.paths(structure)) if item[0].dtype.is_float]
        cotangents = [derivative_of(node, value, f"cotangent{path}") for node, value, path in floats]
        return pull_back([node for node, _, _ in floats], cotangents)

    return result, traced_pullback, *aux


@operation
def _result_and_aux(f: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> Any:
    result, _, *aux = vjp(f, *primals, has_aux=has_aux)
    return result, *aux


@operation
def _pulled_back(f: Callable[..., Any], primals: Sequence[Any], has_aux: bool, cotangent: Any) -> Any:
    return vjp(f, *primals, has_aux=has_aux)[1](cotangent)


def derivative_of(primal: Node, value: Any, name: str, kind: str = "cotangent") -> Node:
    """A tangent or cotangent that the user gives. None is zero, and any float dtype will do."""
    if value is None:
        return zeros_like(primal)
    node = adapted(value, primal.dtype)
    node = prims.convert(node, primal.dtype) if node.dtype.is_float else node
    labels = "value:".ljust(len(kind) + 1), f"{kind}:"
    need_same_type(primal, node, f"{name} must have the type of its value", labels)
    return node


@operation
def stop_gradient(x: Any) -> Any:
    """`x`, a tensor or a pytree, as a constant to differentiation."""
    return _wrapped(control.stop_gradient, x)


def _wrapped(marker: Callable[[Node], Node], tree: Any) -> Any:
    def wrap(leaf: Any) -> Any:
        value = operand(leaf) if _is_tensor(leaf) else leaf
        return Tensor(marker(value.node), value.weak) if _is_float(value) else value

    return pytree.tree_map(wrap, tree)


def _tensor_nodes(tree: Any) -> list[Node]:
    return [as_node(leaf) for leaf in pytree.tree_leaves(tree) if _is_tensor(leaf)]


def _with_tensors(tree: Any, nodes: Sequence[Node]) -> Any:
    remaining = iter(nodes)
    return pytree.tree_map(lambda leaf: Tensor(next(remaining)) if _is_tensor(leaf) else leaf, tree)


def checkpoint(f: Callable[..., Any]) -> Any:
    """`f`, whose gradient computes its inner values again rather than keeping them in memory."""
    need_callable(f, "what is checkpointed")

    def call(*args: Any, **kwargs: Any) -> Any:
        result = None

        def body() -> control.Fragment:
            nonlocal result
            with trace.scope() as effects:
                result = f(*args, **kwargs)
                outputs = _tensor_nodes(result)
                forbid_escape(outputs, "the result of a checkpoint")
            return outputs, effects

        node = control.checkpoint(body)
        return _with_tensors(result, results_of(node, len(node["body"].outputs)))

    return transformed(f, call)


def custom_vjp(f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> Any:
    """`f`, with the gradient that `.defvjp(fwd, bwd)` then gives it.

    `fwd(*args)` returns `(result, residuals)`. `bwd(*nondiff_args, residuals, cotangent)` returns a
    tuple with a cotangent, or None, for each other argument.
    """
    need_callable(f, "what custom_vjp is given")
    rules: list[Callable[..., Any]] = []

    def defvjp(fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        need_callable(fwd, "fwd")
        need_callable(bwd, "bwd")
        rules[:] = fwd, bwd

    def call(*args: Any, **kwargs: Any) -> Any:
        if not rules:
            raise TraceError._here("this custom_vjp has no rules yet", "Call its .defvjp(fwd, bwd) first.")
        if not _orders.get():
            return f(*args, **kwargs)
        try:
            bound = inspect.signature(f).bind(*args, **kwargs)
        except TypeError as error:
            raise TraceError._here(f"the arguments do not fit the function: {error}") from None
        bound.apply_defaults()
        fixed = positions(nondiff_argnums, len(bound.args), "nondiff_argnums")
        plain, fwd = (functools.partial(function, **bound.kwargs) for function in (f, rules[0]))
        try:
            with trace.setting(_orders, _orders.get() - 1):
                return _with_rules(plain, fwd, rules[1], bound.args, fixed)
        except Exception:
            if _orders.get() > 1:
                raise
        # The last order is traced only in case torch takes a second derivative, which some rules refuse.
        with trace.setting(_orders, 0):
            return f(*args, **kwargs)

    function = transformed(f, call)
    function.defvjp = defvjp
    return function


def _with_rules(
    f: Callable[..., Any],
    fwd: Callable[..., Any],
    bwd: Callable[..., Any],
    args: Sequence[Any],
    fixed: list[int],
) -> Any:
    # Marks tell an argument from the same tensor captured.
    args = _wrapped(control.mark, args)
    varying = [arg for position, arg in enumerate(args) if position not in fixed]
    primals = [leaf.node for leaf in pytree.tree_leaves(varying) if _is_float(leaf)]
    own, since = set(primals), control.now()
    result, residuals = need_pair(fwd(*args), "fwd must return (result, residuals)")
    if _orders.get() < 2:  # no grad encloses this call
        result = f(*args)
    outputs = _tensor_nodes(result)
    closed = [node for node in control.captures([], outputs, since) if node not in own]

    def backward(cotangents: list[Node]) -> control.Fragment:
        with trace.scope() as effects:
            given = bwd(*(args[position] for position in fixed), residuals, _with_tensors(result, cotangents))
            if not isinstance(given, tuple | list) or len(given) != len(varying):
                raise TraceError._here(
                    f"bwd must return a tuple of {len(varying)}, a cotangent per argument, not {given!r}"
                )
            found = []
            for position, (arg, tree) in enumerate(zip(varying, given)):
                leaves, structure = pytree.flatten(arg)
                name = f"bwd's cotangent {position}"
                values = [None] * len(leaves) if tree is None else pytree.flatten_like(structure, tree, name)
                found += [
                    derivative_of(leaf.node, g, name) for leaf, g in zip(leaves, values) if _is_float(leaf)
                ]
        return found, effects

    node = control.custom_vjp(outputs, primals, closed, backward)
    return _with_tensors(result, results_of(node, len(outputs)))


def _is_float(leaf: Any) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and leaf.dtype.is_float
