"""Loops and branches: `scan`, `while_loop` and `cond`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir import DType, Node, Size, control, prims
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.formulas import op
from tdsl.lang import pytree, trace
from tdsl.lang.operands import as_node, common_dtype, converted, held, is_weak, operand, to_length
from tdsl.lang.runtime_sizes import forbid_escape
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation

__all__ = ["cond", "scan", "while_loop"]


def need_callable(function: Any, what: str) -> None:
    if not callable(function):
        raise TraceError._here(f"{what} must be a function, not {function!r}")


def need_pair(value: Any, problem: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TraceError._here(f"{problem}, not {value!r}")
    return value[0], value[1]


def need_same_type(a: Node, b: Node, problem: str, labels: tuple[str, str]) -> None:
    sides = f"{labels[0]} {a.type}", f"{labels[1]} {b.type}"
    if a.dtype is not b.dtype:
        raise DTypeError._here(problem, *sides, "Use astype on one of them.")
    advice = "Give both one shape, for example with tdsl.broadcast_to."
    if a.ndim != b.ndim:
        raise ShapeError._here(problem, *sides, advice)
    for left, right in zip(a.shape, b.shape):
        trace.need(left, "==", right, problem, *sides, advice)


def adapted(value: Any, dtype: DType) -> Node:
    """`value` as a node. A Python number takes `dtype`, if that can hold it."""
    value = operand(value)
    fits = is_weak(value) and common_dtype([Tensor(prims.const(0, (), dtype)), value]) is dtype
    return converted(value, dtype) if fits else as_node(value)


def results_of(node: Node, count: int) -> list[Node]:
    """The results of a node that has several, whose effects now count."""
    trace.current().effects += control.effects_of(node)
    return [control.pick(node, index) for index in range(count)]


@operation
def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each `x` along the first axis of `xs`.

    Gives the last carry and the stacked ys. All three may be pytrees. Without `xs`, `length` counts
    the steps. The step is traced and compiled once, whatever the length.
    """
    need_callable(step, "the step of scan")
    starts, carry_tree = pytree.flatten(init)
    leaves, xs_tree = pytree.flatten(xs)
    sequences, names = [as_node(x) for x in leaves], pytree.paths(carry_tree, "carry")
    count = _length(sequences, pytree.paths(xs_tree, "xs"), length)
    ys_tree: pytree.Structure = None

    def call(carries: Sequence[Tensor], slices: Sequence[Node]) -> tuple[list[Any], Any]:
        result = step(pytree.unflatten(carry_tree, carries), pytree.unflatten(xs_tree, map(Tensor, slices)))
        carry, y = need_pair(result, "the step of scan must return (carry, y), where y may be None")
        return pytree.flatten_like(carry_tree, carry, "carry"), y

    def body(carries: list[Node], slices: list[Node]) -> control.Fragment:
        nonlocal ys_tree
        with trace.scope() as effects:
            after, y = call([Tensor(node) for node in carries], slices)
            after = _next_carries(after, carries, names, "step", "scan")
            ys, ys_tree = pytree.flatten(y)
            ys = [as_node(value) for value in ys]
            forbid_escape(ys, "the ys of a scan")
        return [*after, *ys], effects

    first = _typed([operand(value) for value in starts], sequences, call)
    loop = control.scan(body, first, sequences, count, bool(reverse))
    results = _without_unchanged_carries(loop)
    carry, ys = results[: len(first)], results[len(first) :]
    return pytree.unflatten(carry_tree, map(Tensor, carry)), pytree.unflatten(ys_tree, map(Tensor, ys))


@operation
def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Runs `value = body_fun(value)`, from the pytree `init_val`, for as long as `cond_fun(value)` holds.

    The value keeps its shapes and dtypes. On a GPU each turn waits for the condition. `jvp` goes through
    it, but `grad` does not: use `scan` for that.
    """
    need_callable(cond_fun, "cond_fun")
    need_callable(body_fun, "body_fun")
    starts, tree = pytree.flatten(init_val)
    names = pytree.paths(tree, "carry")

    def goes_on(carries: Sequence[Node]) -> Node:
        return _predicate(cond_fun(pytree.unflatten(tree, map(Tensor, carries))), "while_loop")

    def call(carries: Sequence[Tensor], slices: Sequence[Node] = ()) -> tuple[list[Any], None]:
        return pytree.flatten_like(tree, body_fun(pytree.unflatten(tree, carries)), "carry"), None

    def body(carries: list[Node], slices: list[Node]) -> control.Fragment:
        with trace.scope() as effects:
            after = call([Tensor(node) for node in carries[1:]])[0]
            after = _next_carries(after, carries[1:], names, "body", "while_loop")
            going = goes_on(after)
        return [going, *after], effects

    first = _typed([operand(value) for value in starts], [], call)
    loop = control.scan(body, [goes_on(first), *first], [], None)
    return pytree.unflatten(tree, map(Tensor, _without_unchanged_carries(loop)[1:]))


def _next_carries(
    values: Sequence[Any], carries: Sequence[Node], names: Sequence[str], part: str, loop: str
) -> list[Node]:
    after = [adapted(value, node.dtype) for value, node in zip(values, carries)]
    for name, old, new in zip(names, carries, after):
        forbid_escape([old, new], f"the {name} of a {loop}", always=True)
        problem = f"the {part} of {loop} changes the type of {name}"
        need_same_type(old, new, problem, ("it gets:   ", "it returns:"))
    return after


def _predicate(value: Any, user: str) -> Node:
    if pytree.split(value) is not None or value is None:
        raise TraceError._here(f"{user} needs a scalar predicate, not {value!r}")
    predicate = as_node(value)
    if predicate.ndim:
        raise ShapeError._here(
            f"{user} needs a scalar predicate, not {predicate.type}",
            "Use tdsl.any or tdsl.all, or tdsl.where to choose for each element.",
        )
    return predicate if predicate.dtype.kind == "bool" else op("ne", predicate, 0)


def _length(sequences: Sequence[Node], names: Sequence[str], length: Any) -> Size:
    for node, name in zip(sequences, names):
        if not node.ndim:
            raise ShapeError._here(f"scan runs along the first axis of {name}, but it is {node.type}")
    if isinstance(length, Tensor):
        advice = "For a count n that is known only at run time, scan over tdsl.arange(limit)[:n]."
        raise ShapeError._here("the length of scan must be an integer or a symbolic size", advice)
    if length is None and not sequences:
        raise TraceError._here("scan needs xs or a length")
    count, source = (sequences[0].shape[0], names[0]) if length is None else (to_length(length), "length")
    for node, name in zip(sequences, names):
        problem = f"scan has {count} steps (from {source}), but {name} is {node.type}"
        trace.need(node.shape[0], "==", count, problem, "Every xs needs the steps on its first axis.")
    return count


def _typed(starts: list[Any], sequences: Sequence[Node], call: Callable[..., Any]) -> list[Node]:
    """The first carries. A Python number takes the dtype that the step makes of it."""
    while weak := [index for index, value in enumerate(starts) if is_weak(value)]:
        with trace.scope():
            probes = [x if isinstance(x, Tensor) else Tensor(held(x), weak=True) for x in starts]
            after = call(probes, [prims.parameter("x", x.shape[1:], x.dtype) for x in sequences])[0]
            after = [operand(value) for value in after]
        settled = [index for index in weak if not is_weak(after[index])] or weak
        for index in settled:
            starts[index] = Tensor(adapted(starts[index], as_node(after[index]).dtype))
    return [value.node for value in starts]


def _without_unchanged_carries(loop: Node) -> list[Node]:
    """The loop's results. Carries that it only hands on (weights) become consts, which are never stacked."""
    body = loop["body"]
    init, xs, consts = control.scan_parts(loop, loop.args)
    same = {index: node for index, node in enumerate(init) if body.outputs[index] is body.inputs[index]}
    if not same:
        return results_of(loop, len(body.outputs))

    def step(carries: list[Node], slices: list[Node]) -> control.Fragment:
        others = iter(carries)
        current = [same.get(index) or next(others) for index in range(len(init))]
        outputs, effects = control.inline(body, [*current, *slices, *consts])
        return [node for index, node in enumerate(outputs) if index not in same], effects

    changing = [node for index, node in enumerate(init) if index not in same]
    smaller = control.scan(step, changing, xs, loop["length"], loop["reverse"])
    results = iter(results_of(smaller, len(body.outputs) - len(same)))
    return [same.get(index) or next(results) for index in range(len(body.outputs))]


@operation
def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if the scalar `pred` holds, else `if_false(*operands)`.

    A branch with a contraction or a loop is skipped unless it is taken, and a cheaper one is computed and
    selected. The host never waits for a GPU's `pred`. Nothing of the branch not taken shows: not its
    failed checks, nor its NaNs, in the results or in gradients.
    """
    need_callable(if_true, "if_true")
    need_callable(if_false, "if_false")
    predicate = _predicate(pred, "cond")
    structure: pytree.Structure = None

    def branches() -> tuple[control.Fragment, control.Fragment]:
        nonlocal structure
        with trace.scope() as yes_effects:
            yes, structure = pytree.flatten(if_true(*operands))
            forbid_escape(map(as_node, yes), "the result of a cond")
        with trace.scope() as no_effects:
            no = pytree.flatten_like(structure, if_false(*operands), "result")
            forbid_escape(map(as_node, no), "the result of a cond")
        for index, name in enumerate(pytree.paths(structure, "result")):
            dtype = common_dtype([operand(yes[index]), operand(no[index])])
            yes[index], no[index] = adapted(yes[index], dtype), adapted(no[index], dtype)
            problem = f"the branches of cond disagree on the type of {name}"
            need_same_type(yes[index], no[index], problem, ("if_true: ", "if_false:"))
        return (yes, yes_effects), (no, no_effects)

    node = control.cond(predicate, branches)
    return pytree.unflatten(structure, map(Tensor, results_of(node, len(node["if_true"].outputs))))
