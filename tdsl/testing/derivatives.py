"""The transformations for random programs' plain NumPy: `vmap` is a loop, and derivatives are torch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from tdsl.lang.pytree import tree_map


def _vmap(f: Callable[..., Any], in_axes: Sequence[int | None], out_axis: int) -> Callable[..., Any]:
    def mapped(*args: Any) -> Any:
        """With no lanes, one of zeros tells the shapes."""
        pairs = [*zip(args, in_axes)]
        length = next(x.shape[axis] for x, axis in pairs if axis is not None)

        def lane(x: Any, axis: int, n: int) -> Any:
            return np.take(x, n, axis) if length else np.zeros_like(x.sum(axis), x.dtype)

        lanes = [
            f(*(x if axis is None else lane(x, axis, n) for x, axis in pairs)) for n in range(length or 1)
        ]
        return tree_map(lambda *ys: np.moveaxis(np.stack(ys)[:length], 0, out_axis), *lanes)

    return mapped


def _scan(step: Callable[..., Any], carry: Any, xs: Any) -> tuple[Any, Any]:
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def _while_loop(goes_on: Callable[[Any], Any], body: Callable[[Any], Any], value: Any) -> Any:
    while goes_on(value):
        value = body(value)
    return value


def _attention(q: Any, k: Any, v: Any, is_causal: bool) -> Any:
    hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(1) & is_causal
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(hidden, -math.inf).softmax(-1) @ v


_TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("sin", "tanh", "cumsum", "vmap")},
    grad=torch.func.grad,
    scan=_scan,
    while_loop=_while_loop,
    cond=lambda holds, yes, no: yes() if holds else no(),
    checkpoint=lambda function: function,
    nn=SimpleNamespace(softmax=torch.softmax, scaled_dot_product_attention=_attention),
)


def _by_torch(transform: Callable[..., Any], f: Any, *args: Any) -> Any:
    """`transform(f, *args)` on torch's tensors. `f` captures nothing, and finds torch under the name `xp`."""
    tensors = tree_map(lambda x: torch.tensor(np.array(x)), args)
    in_torch = FunctionType(f.__code__, {**f.__globals__, "xp": _TORCH})
    return tree_map(lambda y: y.clone().numpy(), transform(in_torch, *tensors))


def _jacobian(name: str) -> Callable[..., Any]:
    def transform(f: Callable[..., Any], argnums: int) -> Callable[..., Any]:
        return lambda *args: _by_torch(lambda g, *xs: getattr(torch.func, name)(g, argnums)(*xs), f, *args)

    return transform


TRANSFORMS = {
    "vmap": _vmap,
    "while_loop": _while_loop,
    "jvp": lambda *args: _by_torch(torch.func.jvp, *args),
    **{name: _jacobian(name) for name in ("jacfwd", "jacrev", "hessian")},
}
