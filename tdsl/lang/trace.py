"""What a running trace collects beside its nodes: effects, conditions on sizes and captured tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from tdsl.ir import DType, Graph, Node, Size, Sym, control, here, prims, sizes
from tdsl.ir.errors import Error, ShapeError, TraceError
from tdsl.ir.graph import Condition

MAX_RANK = 16
MAX_ELEMENTS = 2**56  # so that offsets in bytes fit in 64 bits
MAX_VALUES = 200_000

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Whereabouts(NamedTuple):
    """Where each call finds a tensor: an object, and the Python that follows its name."""

    root: Any
    path: str
    #: Other paths, which must lead to the same tensor.
    tied: tuple[str, ...] = ()


class Capture(NamedTuple):
    """A real tensor that the function read without being passed it, and the input that stands for it."""

    value: Any
    node: Node
    #: Whether it was made from a Python list, so that nothing can change it.
    constant: bool
    source: Whereabouts | None = None


@dataclass
class Trace:
    #: The dtype of contractions under `torch.autocast`.
    autocast: DType | None = None
    #: The size that each declared name has in the function now running.
    names: Mapping[str, Size] = field(default_factory=dict)
    #: The effects of the innermost graph being built.
    effects: list[Node] = field(default_factory=list)
    conditions: dict[tuple[Size, str, Size], Condition] = field(default_factory=dict)
    captures: dict[Hashable, Capture] = field(default_factory=dict)
    #: For torch modules: the value that each changed input ends with, the key, and how often it was used.
    updates: dict[Node, Node] = field(default_factory=dict)
    key: Node | None = None
    draws: int = 0
    #: How many subgraphs are being built.
    depth: int = 0
    #: The memory of `runtime_sizes.formula`, and the size for each formula that has been sliced by.
    formulas: dict[Any, Size] = field(default_factory=dict)
    runtime_sizes: dict[Any, Sym] = field(default_factory=dict)
    values: int = 0

    def close(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
        """The finished graph. Its inputs are `inputs`, then the captured tensors."""
        inputs = (*inputs, *(capture.node for capture in self.captures.values()))
        graph = Graph(inputs, tuple(outputs), tuple(self.effects), tuple(self.conditions.values()))
        for node in graph.nodes[len(inputs) :]:
            if node.op == "input":
                raise TraceError(
                    "a tensor has escaped from the function, loop or branch that made it",
                    f"It comes from {node['name']}. Return it, rather than storing it outside.",
                    at=next((user.location for user in graph.users[node]), here()),
                )
        if self.formulas and (stray := control.with_unbound_size(graph)):
            raise ShapeError(
                "a size that is known only at run time has escaped from the loop or branch that made it",
                "Slice again outside.",
                at=stray.location,
            )
        return graph


active: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Hooks:
    """What the language's lower parts need from above. The `__init__` files set it."""

    #: The functions of `tdsl.lang`, for the operators of tensors and sizes.
    language: Any

    #: Runs `function(*args, **kwargs)` on real tensors.
    run_eagerly: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
    jit: Callable[..., Any]


hooks = Hooks()


def current() -> Trace:
    trace = active.get()
    if trace is None:
        raise TraceError._here(
            "a traced tensor or size is used outside the jitted function that made it",
            "Return it from that function to get its value.",
        )
    return trace


@contextmanager
def setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def naming(names: Mapping[str, Size]) -> Iterator[None]:
    """Gives declared names these sizes inside; names that it does not mention keep theirs."""
    trace = current()
    outer, trace.names = trace.names, {**trace.names, **names}
    try:
        yield
    finally:
        trace.names = outer


@contextmanager
def scope() -> Iterator[list[Node]]:
    """Collects the effects of a subgraph, whose run-time sizes end with it."""
    trace = current()
    outer = trace.effects, trace.runtime_sizes, trace.depth
    trace.effects, trace.runtime_sizes, trace.depth = [], dict(trace.runtime_sizes), trace.depth + 1
    try:
        yield trace.effects
    finally:
        trace.effects, trace.runtime_sizes, trace.depth = outer


def operation(function: F) -> F:
    """Marks a public function: outside a trace it runs at once, as a jitted function of its own."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if active.get() is None:
            return hooks.run_eagerly(call, args, kwargs)
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            names = ", ".join(inspect.signature(function).parameters)
            raise TraceError._here(str(error), f"It takes {names}.") from None

    # Locations take the operation's name from the outermost frame that is ours.
    call.__code__ = call.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return cast(F, call)


def named(name: str, function: F, doc: str = "") -> F:
    """An `operation` that is one of a family."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc or function.__doc__
    return operation(function)


def constants(pattern: str) -> Callable[[F], F]:
    """Marks the floats that an operation needs when it is traced, by a regular expression for their names.

    Outside a trace, all others are passed at run time.
    """

    def mark(function: F) -> F:
        vars(function)["constant_floats"] = pattern
        return function

    return mark


def need(
    left: Size, relation: str, right: Size, message: str, *details: str, error: type[Error] = ShapeError
) -> None:
    """Requires `left == right` or `left <= right`: now where that can be decided, else at each call."""
    if relation == "==":
        holds = left == right
        fails = not holds and (
            sizes.at_most(left + 1, right)
            or sizes.at_most(right + 1, left)
            or all(isinstance(size, Sym) and size.kind == "symbol" for size in (left, right))
        )
    else:
        holds = sizes.at_most(left, right)
        fails = not holds and sizes.at_most(right + 1, left)
    if fails:
        raise error._here(message, *details)
    if not holds and control.is_runtime(left, right):
        sides = prims.size_value(left), prims.size_value(right)
        current().effects.append(
            prims.require(prims.elementwise("eq" if relation == "==" else "le", *sides), message)
        )
    elif not holds:
        text = "; ".join([message, *(" ".join(detail.split()) for detail in details)])
        condition = Condition(left, relation, right, text, here(), error)
        current().conditions.setdefault((left, relation, right), condition)
