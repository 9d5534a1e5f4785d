"""How much noise a sum, a product, a contraction or a scatter of sums or products may have."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from tdsl.ir import DType, Node, dtypes
from tdsl.ir.primitives import DEEPEST_PRODUCT
from tdsl.ir.rules import PRIMITIVES

#: The most terms of a float32 sum that a kernel adds one by one, and a stride at which it may take them.
_IN_A_ROW, _STRIDE = 128, 32


def roundoff(dtype: DType) -> float:
    """Half the gap above 1; more for float64, in which the reference errs as much as a kernel."""
    return 2.0**-51 if dtype is dtypes.float64 else float(ml_dtypes.finfo(dtype.numpy).eps) / 2


def scattered(node: Node, *args: np.ndarray, mode: str = "add") -> np.ndarray:
    return PRIMITIVES["scatter"].meaning(
        replace(node, params={**node.params, "mode": mode}), *map(np.asarray, args)
    )


def accumulated(node: Node, exact: np.ndarray, args: list[np.ndarray], reach: float) -> np.ndarray:
    """The size of the noise, which is known to go as far as `reach` times that.

    Atomic additions may take all the terms of a scatter one by one.
    """
    dtype, x = dtypes.widened(node.dtype), args[0]
    unit = roundoff(dtype)

    def total(*terms: np.ndarray) -> Any:
        return node.primitive.meaning(replace(node, params={**node.params, "kind": "sum"}), *terms)

    count: Any
    if node.op == "contract":
        count = math.prod(x.shape[x.ndim - node["inner"] :])
        mass = total(*(np.abs(operand, dtype=dtype.numpy) for operand in args)).astype(np.float64)
    elif node.op == "scatter":
        count = scattered(node, np.zeros(x.shape), np.ones(args[1].shape), *args[2:])
        mass = scattered(node, np.abs(x), np.abs(args[1]), *args[2:]) * (count > 0)
    else:
        count, mass = total(np.broadcast_to(1.0, x.shape)), total(np.abs(x))
    limits = np.finfo(dtype.numpy)
    if node.params.get("kind") == "prod" or node.params.get("mode") == "mul":
        logs = [np.log(np.where(factors == 0, 1, np.abs(factors))) for factors in args[:2]]
        least, most = (
            scattered(node, *parts, *args[2:]) * (count > 0) if node.op == "scatter" else total(*parts)
            for parts in ([side(one, 0) for one in logs] for side in (np.minimum, np.maximum))
        )
        may_vanish = least < np.log(limits.smallest_normal)
        size = np.abs(exact) * np.where(may_vanish, 1, unit * (np.sqrt(count) / 2 + count / 32))
        return np.where(most > np.log(limits.max), math.inf, size)
    cascaded = node.op in ("reduce", "cumulate") and dtype is dtypes.float32
    in_a_row = np.minimum(count, _IN_A_ROW) if cascaded else count
    if node.op == "contract" and dtype is dtypes.float32:
        # Tensor cores go through all of a 16-bit product, 16 terms at a time, and round towards zero.
        in_a_row = max(min(count, DEEPEST_PRODUCT), count // 4 if node.args[0].dtype.on_tensor_cores else 0)
    root = np.sqrt(in_a_row)
    swing = mass / 8  # how far partial sums may stray, were the terms sorted by sign
    if node.op == "contract" and node["inner"]:
        # A contraction takes its terms in runs or in strides, so only those orders need allowing for.
        place = np.arange(x.shape[-1])
        signs = (place < len(place) / 2) - place % 2.0
        swing = np.abs(total((x * signs).astype(dtype.numpy), args[1].astype(dtype.numpy)))
    size = unit * (0.15 * mass + 0.1 * root * (np.abs(exact) + swing))
    size = size + np.where(mass > 0, count * float(limits.smallest_normal), 0) / reach  # flushed terms
    if node.op == "contract" and all(map(_is_float8, node.args)):
        # The tensor cores of cuda:90 add these 32 at a time, and cut each 13 bits after the largest's first.
        size = size + 2.0**-14 * (np.abs(exact) + 4 * mass / math.sqrt(max(count, 1)))
    if node.op in ("contract", "scatter"):
        # Errors add up, rather than cancel, as far as the terms resemble each other.
        alike = np.where(mass > 0, np.nan_to_num(exact / mass) * exact, 0)
        alike = alike * (_flatness(x, node) / 3 if node.op == "contract" else 1)
        size = size + unit * in_a_row / 8 * alike
    else:
        absorbed = np.minimum(_absorbed(node, x, unit, in_a_row, total), unit * in_a_row * mass / 2)
        size = size + (_drift(node, x, dtype, _IN_A_ROW if cascaded else x.size) + absorbed) / 3
    return np.where(mass > limits.max, math.inf, size)


def _is_float8(operand: Node) -> bool:
    while not operand.dtype.is_float8 and (operand.primitive.moves or operand.op in ("astype", "convert")):
        operand = operand.args[0]
    return operand.dtype.is_float8


def _flatness(x: np.ndarray, node: Node) -> np.ndarray:
    """For each row of a contraction's first operand: 1 if its elements are equal in size, less if not."""
    axes = tuple(range(x.ndim - node["inner"], x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    flatness = np.nan_to_num(np.abs(x).sum(axes) ** 2 / (count * np.square(x).sum(axes)), posinf=1)
    return flatness.reshape(flatness.shape + (1,) * (node.ndim - flatness.ndim))


def _drift(node: Node, x: np.ndarray, dtype: DType, in_a_row: int) -> Any:
    """The greatest error on the way, when so many terms at a time are added one by one."""
    axes = node["axes"] if node.op == "reduce" else (node["axis"],)
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    kept, count = rows.shape[: -len(axes)], math.prod(rows.shape[-len(axes) :])
    rows = rows.reshape(*kept, count)
    wider = np.float64 if dtype is dtypes.float32 else np.longdouble

    def errors(stride: int) -> np.ndarray:
        """After each term, of each of `stride` totals that take the terms in turn."""
        length = max(min(in_a_row, -(-count // stride)), 1)
        blocks = -(-count // (length * stride))
        terms = np.pad(rows, [*[(0, 0)] * len(kept), (0, blocks * length * stride - count)])
        terms = terms.reshape(*kept, blocks, length, stride)
        within = np.cumsum(terms, -2, dtype.numpy) - np.cumsum(terms, -2, wider)
        within[..., 1:, :, :] += np.cumsum(within[..., :-1, -1:, :], -3)
        return np.abs(within).reshape(*kept, blocks * length, stride).astype(np.float64)

    if node.op == "cumulate":
        return np.moveaxis(np.maximum.accumulate(errors(1)[..., :count, 0], -1), -1, axes[0])
    strides = (1, _STRIDE) if count > in_a_row else (1,)
    return np.max([errors(stride).max(-2, initial=0).sum(-1) for stride in strides], 0)


def _absorbed(node: Node, x: np.ndarray, unit: float, in_a_row: Any, total: Callable[..., Any]) -> Any:
    """The terms that would vanish if the large ones came first."""
    size = np.abs(x)
    if node.op == "cumulate":
        mass, largest = total(size), np.maximum.accumulate(size, node["axis"])
    else:
        mass = size.sum(node["axes"], keepdims=True)
        largest = size.max(node["axes"], keepdims=True, initial=0)
    return total(np.where(size < unit * np.minimum(mass, np.max(in_a_row, initial=0) * largest), size, 0))
