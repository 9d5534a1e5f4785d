"""What a torch module has and a jitted function lacks: tensors that a call changes, and torch's generator.

A trace's graph stays pure. The new values are further outputs of the one that a call runs, and the key is an
input that looks at the generator without moving it. So only a call changes anything.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from tdsl import random
from tdsl.function import arrays
from tdsl.ir import Node, control, prims
from tdsl.ir.errors import TraceError
from tdsl.lang import operands, trace
from tdsl.lang.tensor import Tensor


def _draw(generator: torch.Generator | None = None) -> torch.Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (2,), generator=generator, device="cpu")


def _next_key() -> torch.Tensor:
    return _draw(torch.default_generator.clone_state())


def _follow(root: Any, path: str) -> Any:
    try:
        return eval(f"root{path}", {"root": root})
    except (LookupError, AttributeError):
        return None


def read(source: trace.Whereabouts, name: str) -> Node:
    """The input for a tensor that each call looks up again."""
    captures, place = trace.current().captures, (id(source.root), source.path)
    if place not in captures:
        with torch._C.DisableTorchFunction():
            value, *tied = (_follow(source.root, path) for path in (source.path, *source.tied))
        if not torch.is_tensor(value) or any(other is not value for other in tied):
            problem = "is no longer tied" if torch.is_tensor(value) else "is gone"
            raise TraceError._here(f"the module's {name} {problem}", "Call from_torch again.")
        dtype = operands.dense_dtype(value, "a module's tensor")
        node = prims.parameter(f"captured{len(captures)}", tuple(value.shape), dtype)
        captures[place] = trace.Capture(value, node, False, source)
    return captures[place].node


def _refuse_in_subgraph(what: str) -> None:
    if trace.current().depth:
        raise TraceError._here(
            f"a module that {what} cannot run in a loop, a branch or a checkpoint, nor under vmap or jvp"
        )


def key() -> Node:
    """A new key each time, all from one draw."""
    _refuse_in_subgraph("draws random numbers")
    running = trace.current()
    running.key, running.draws = read(trace.Whereabouts(_next_key, "()"), "key"), running.draws + 1
    return random.fold_in(Tensor(running.key), running.draws).node


def update(node: Node, value: Node) -> None:
    _refuse_in_subgraph("changes its buffers")
    if node.op != "input":
        raise TraceError._here("the module changes its argument, so that must come from outside the trace")
    is_own = any(node is capture.node for capture in trace.current().captures.values())
    trace.current().updates[node] = control.stop_gradient(value) if is_own else value


class Changes(NamedTuple):
    """What a call does besides giving results. Each number is a position among the graph's inputs."""

    updated: tuple[int, ...]
    key: int | None
    #: How many of the inputs are arguments.
    arguments: int

    def __bool__(self) -> bool:
        return bool(self.updated) or self.key is not None

    def around(self, run: Callable[..., Any], differentiated: bool) -> Callable[..., Any]:
        """`run`, after which its last results are copied to the updated inputs."""

        def call(*inputs: Any) -> Any:
            self._check(inputs)
            given = list(inputs)
            if self.key is not None:  # the key that was looked at, unless another thread has taken that
                given[self.key] = _draw()
            for n in self.updated if differentiated else ():  # the backward reads the old values
                given[n] = arrays.copied(given[n])
            results = run(*given)
            count = len(results) - len(self.updated)
            for n, new in zip(self.updated, results[count:]):
                with torch.set_grad_enabled(differentiated and n < self.arguments):
                    inputs[n].copy_(new)
            return results[:count]

        return call

    def _check(self, inputs: Sequence[Any]) -> None:
        changed = {n for n in self.updated if n < self.arguments}
        if not all(torch.is_tensor(inputs[n]) for n in changed):
            raise TraceError._here("the module changes an argument, so that must be a torch tensor")
        spans = [(*arrays.span(x), n) for n, x in enumerate(inputs) if changed and torch.is_tensor(x)]
        if changed & arrays.overlapping(spans):
            raise TraceError._here("the module changes an argument that shares memory with another")


@contextmanager
def restoring(tensors: Sequence[Any]) -> Iterator[None]:
    """Leaves the tensors and torch's generator as they were."""
    before = [(x, x.clone()) for x in tensors if torch.is_tensor(x)]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        with torch.no_grad():
            for x, old in before:
                x.copy_(old)
