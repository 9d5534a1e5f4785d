"""Optimisers with torch's arguments and defaults, as pure functions of parameters and state."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from tdsl import lang
from tdsl.ir import DType, dtypes, prims
from tdsl.ir.errors import ConfigError, DTypeError, TraceError
from tdsl.lang import pytree, trace
from tdsl.lang.control import need_same_type
from tdsl.lang.operands import Array, as_node, as_tensor, fit, to_dtype
from tdsl.lang.tensor import Tensor

__all__ = ["adadelta", "adam", "adamw", "sgd"]


class State(NamedTuple):
    """The number of steps taken, and for each kind of running value a list with one for each parameter."""

    steps: Any
    slots: dict[str, list[Any]]


torch.serialization.add_safe_globals([State])  # so that torch.load takes a checkpoint that holds one

#: (parameter, gradient, weight decay, *slots) -> (parameter, *slots)
Update = Callable[..., Sequence[Tensor]]


class Optimiser:
    """`prepare(lr, step)` works out one step's scalars, and gives the update of one parameter."""

    def __init__(
        self,
        prepare: Callable[[Tensor, Tensor], Update],
        slots: Sequence[str],
        lr: Any,
        weight_decay: Any,
        maximize: bool,
    ) -> None:
        for decay in pytree.tree_leaves(weight_decay):
            _check("weight_decay", decay)
        _check("lr", lr)
        self._prepare, self._slots, self._maximize = prepare, tuple(slots), maximize
        self._lr, self._weight_decay = lr, weight_decay

    def init(self, params: Any) -> State:
        """The state before the first step: zeros of at least float32, where the parameters are."""
        leaves, structure = pytree.flatten(params)
        for leaf, name in zip(leaves, pytree.paths(structure, "params")):
            if not isinstance(leaf, Tensor | Array) or not to_dtype(leaf.dtype).is_float:
                found = getattr(leaf, "dtype", repr(leaf))
                raise DTypeError._here(f"only float tensors can be optimised, but {name} is {found}")
        slots = {
            name: [_zeros(leaf, leaf.shape, dtypes.widened(to_dtype(leaf.dtype))) for leaf in leaves]
            for name in self._slots
        }
        return State(_zeros(leaves[0] if leaves else torch.empty(0), (), dtypes.int64), slots)

    def step(self, params: Any, grads: Any, state: State, lr: Any = None) -> tuple[Any, State]:
        """The next parameters and state. `lr`, a number or a tensor, replaces the optimiser's own."""
        if not isinstance(state, State) or set(state.slots) != set(self._slots):
            raise TraceError._here("the state is not this optimiser's", "Make it with opt.init(params).")
        return _step(self, params, grads, state, lr)


def _zeros(like: Any, shape: Sequence[Any], dtype: DType) -> Any:
    if trace.active.get() is not None:
        return lang.zeros(tuple(shape), dtype=dtype)
    if isinstance(like, torch.Tensor):
        return torch.zeros(shape, dtype=dtype.torch, device=like.device)
    return np.zeros(shape, dtype.numpy)


@trace.operation
def _step(optimiser: Optimiser, params: Any, grads: Any, state: State, lr: Any) -> tuple[Any, State]:
    leaves, structure = pytree.flatten(params)
    columns = [state.slots[name] for name in optimiser._slots]
    if any(len(column) != len(leaves) for column in columns):
        raise TraceError._here(f"the state is for {len(columns[0])} parameters, not {len(leaves)}")
    steps = as_tensor(state.steps) + 1
    rate = optimiser._lr if lr is None else lr

    @functools.cache
    def update_in(dtype: DType) -> Update:
        return optimiser._prepare(*(Tensor(fit(x, (), dtype, "an optimiser")) for x in (rate, steps)))

    rows = []
    names, decays = pytree.paths(structure), _for_each_leaf(optimiser._weight_decay, params)
    for leaf, gradient, decay, name, *slots in zip(
        leaves, pytree.flatten_like(structure, grads, "grads"), decays, names, *columns
    ):
        dtype = dtypes.widened(as_node(leaf).dtype)
        p, g, *slots = (Tensor(prims.convert(as_node(x), dtype)) for x in (leaf, gradient, *slots))
        for what, other in (("gradient", g), *(("state", slot) for slot in slots)):
            need_same_type(
                p.node, other.node, f"params{name} does not fit its {what}", ("param:", f"{what}:")
            )
        p, *slots = update_in(dtype)(p, -g if optimiser._maximize else g, decay, *slots)
        rows.append([Tensor(prims.convert(p.node, as_node(leaf).dtype)), *slots])
    slots_by_name = {name: [row[i] for row in rows] for i, name in enumerate(optimiser._slots, 1)}
    return pytree.unflatten(structure, (row[0] for row in rows)), State(steps, slots_by_name)


def _for_each_leaf(option: Any, params: Any) -> list[Any]:
    """`option` is a tree like `params`, in which one value may stand for a whole subtree."""
    spread = pytree.tree_map(lambda value, part: pytree.tree_map(lambda _: value, part), option, params)
    return pytree.flatten_like(pytree.flatten(params)[1], spread, "weight_decay")


def _check(name: str, value: Any, below: float = math.inf) -> None:
    if isinstance(value, Tensor | Array) and name in ("lr", "weight_decay"):
        return
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        wanted = f"at least 0 and below {below}" if below < math.inf else "at least 0"
        raise ConfigError._here(f"{name} must be a number {wanted}, not {value!r}")


def _decayed(p: Tensor, g: Tensor, decay: Any) -> Tensor:
    return g if isinstance(decay, Real) and decay == 0 else g + decay * p


def sgd(
    lr: Any = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: Any = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Optimiser:
    """Stochastic gradient descent, as `torch.optim.SGD`."""
    _check("momentum", momentum)
    _check("dampening", dampening)
    if nesterov and (not momentum or dampening):
        raise ConfigError._here("nesterov needs a momentum, and no dampening")

    def prepare(rate: Tensor, step: Tensor) -> Update:
        share = lang.where(step == 1, lang.ones_like(step), 1 - dampening) if dampening else 1

        def update(p: Tensor, g: Tensor, decay: Any, *slots: Tensor) -> Sequence[Tensor]:
            g = _decayed(p, g, decay)
            if not momentum:
                return [p - rate * g]
            velocity = momentum * slots[0] + share * g
            return p - rate * (g + momentum * velocity if nesterov else velocity), velocity

        return update

    return Optimiser(prepare, ["momentum_buffer"] if momentum else [], lr, weight_decay, maximize)


def _adam(
    lr: Any, betas: Any, eps: float, weight_decay: Any, amsgrad: bool, maximize: bool, decoupled: bool
) -> Optimiser:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ConfigError._here(f"betas must be two numbers, not {betas!r}")
    for beta in betas:
        _check("each of betas", beta, below=1)
    _check("eps", eps)

    def prepare(rate: Tensor, step: Tensor) -> Update:
        # 1 - beta**step, which as written would lose half its digits.
        first, second = (-lang.expm1(step * (math.log(beta) if beta else -math.inf)) for beta in betas)
        size, unbias = rate / first, lang.rsqrt(second)

        def update(p: Tensor, g: Tensor, decay: Any, mean: Tensor, square: Tensor, *peak: Tensor) -> Any:
            if not decoupled:
                g = _decayed(p, g, decay)
            elif not isinstance(decay, Real) or decay != 0:
                p = p * (1 - rate * decay)
            mean = betas[0] * mean + (1 - betas[0]) * g
            square = betas[1] * square + (1 - betas[1]) * g * g
            squares = [square, *(lang.maximum(largest, square) for largest in peak)]
            return p - size * mean / (lang.sqrt(squares[-1]) * unbias + eps), mean, *squares

        return update

    slots = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if amsgrad else 2]
    return Optimiser(prepare, slots, lr, weight_decay, maximize)


def adam(
    lr: Any = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Any = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Optimiser:
    """Adam, as `torch.optim.Adam`."""
    return _adam(lr, betas, eps, weight_decay, amsgrad, maximize, decoupled=False)


def adamw(
    lr: Any = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Any = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Optimiser:
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""
    return _adam(lr, betas, eps, weight_decay, amsgrad, maximize, decoupled=True)


def adadelta(
    lr: Any = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: Any = 0, *, maximize: bool = False
) -> Optimiser:
    """Adadelta, as `torch.optim.Adadelta`."""
    if rho != 1:
        _check("rho", rho, below=1)
    _check("eps", eps)

    def prepare(rate: Tensor, step: Tensor) -> Update:
        def update(p: Tensor, g: Tensor, decay: Any, square: Tensor, moved: Tensor) -> Sequence[Tensor]:
            g = _decayed(p, g, decay)
            square = rho * square + (1 - rho) * g * g
            delta = lang.sqrt(moved + eps) * lang.rsqrt(square + eps) * g
            return p - rate * delta, square, rho * moved + (1 - rho) * delta * delta

        return update

    return Optimiser(prepare, ["square_avg", "acc_delta"], lr, weight_decay, maximize)
