"""The primitive that runs any function of torch's tensors between kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tdsl.ir import dtypes, sizes
from tdsl.ir.dtypes import DType
from tdsl.ir.errors import TraceError
from tdsl.ir.graph import Node
from tdsl.ir.rules import primitive
from tdsl.ir.sizes import Shape, Size, Sizes


@dataclass(frozen=True, eq=False, repr=False)
class Routine:
    name: str
    #: Takes a list of tensors and one of sizes, changes nothing, and gives a list of tensors.
    function: Callable[[Sequence[torch.Tensor], Sequence[int]], Sequence[torch.Tensor]]
    #: Whether it is a user's, which may be any kernel: torch cannot differentiate it.
    opaque: bool = False

    def __repr__(self) -> str:
        return self.name

    def __call__(self, tensors: Sequence[torch.Tensor], lengths: Sequence[int]) -> Sequence[torch.Tensor]:
        with torch.no_grad(), torch._C._DisableAutocast():
            return self.function(tensors, lengths)

    def pullback(self, wanted: Sequence[int], seeded: Sequence[int]) -> Routine:
        """From the arguments and the cotangents of the results at `seeded`, those of the `wanted` ones."""
        if self.opaque:
            raise TraceError._here(
                f"a gradient is wanted through call_torch of {self.name}, which has none",
                "Give it one with tdsl.custom_vjp, or pass it tdsl.stop_gradient of its arguments.",
            )

        def gradients(tensors: Sequence[torch.Tensor], lengths: Sequence[int]) -> Sequence[torch.Tensor]:
            args, nested = list(tensors[: -len(seeded)]), torch.is_grad_enabled()
            with torch.inference_mode(False), torch.enable_grad():
                for n in wanted:
                    args[n] = args[n] if args[n].requires_grad else args[n].detach().requires_grad_()
                results, variables = self.function(args, lengths), [args[n] for n in wanted]
                pairs = zip((results[n] for n in seeded), tensors[len(args) :])
                if not (terms := [(y * g).sum() for y, g in pairs if y.requires_grad]):
                    return [*map(torch.zeros_like, variables)]
                return torch.autograd.grad(terms, variables, create_graph=nested, materialize_grads=True)

        return Routine(f"the gradient of {self.name}", gradients)


def in_numpy(node: Node, known: Sizes, args: Sequence[np.ndarray]) -> list[np.ndarray]:
    """In the dtypes of `args`, which the reference makes float64, or in the node's if torch refuses those."""
    lengths = [sizes.evaluate(size, known) for size in node["sizes"]]
    given = [dtypes.to_torch(np.array(x)) for x in args]
    own = [x.to(arg.dtype.torch) for x, arg in zip(given, node.args)]
    if node["routine"].opaque:
        return [*map(dtypes.to_numpy, _refined(node["routine"], given, own, lengths))]
    try:
        results = node["routine"](given, lengths)
    except RuntimeError:
        results = node["routine"](own, lengths)
    return [*map(dtypes.to_numpy, results)]


def _refined(
    routine: Routine, given: Sequence[torch.Tensor], own: Sequence[torch.Tensor], lengths: Sequence[int]
) -> Sequence[torch.Tensor]:
    """A user's kernel may need a GPU, or its own dtypes: what it makes of wider ones counts only if close."""
    try:
        results = routine(own, lengths)
    except (RuntimeError, ValueError):
        if not torch.cuda.is_available():
            raise
        given, own = ([x.cuda() for x in tensors] for tensors in (given, own))
        results = routine(own, lengths)
    if all(x.dtype == y.dtype for x, y in zip(given, own)):
        return results
    results = [x.clone() for x in results]  # it may use their memory again
    try:
        finer = routine(given, lengths)
    except Exception:
        return results
    eps = max(torch.finfo(x.dtype).eps for x in (*own, *results) if x.is_floating_point())

    def close(x: torch.Tensor, y: torch.Tensor) -> bool:
        x, y = (z.double().nan_to_num(0, 0, 0) for z in (x, y))
        return bool((x - y).norm() <= eps**0.5 * x.norm())

    return finer if all(map(close, results, finer)) else results


_call_torch = primitive(
    "call_torch", lambda *_: [], result=lambda node, index: node["types"][index], library=True
)(lambda node, run, known, *args: in_numpy(node, known, args))


def call_torch(
    routine: Routine, args: Sequence[Node], types: Sequence[tuple[Shape, DType]], lengths: Sequence[Size]
) -> Node:
    """A node with a result of each of the `types`."""
    params = {"routine": routine, "types": tuple(map(tuple, types)), "sizes": tuple(lengths)}
    return Node(_call_torch, tuple(args), (), dtypes.bool, params)
