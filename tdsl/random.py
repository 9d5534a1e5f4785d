"""Random numbers from explicit keys.

Element i of a draw is Philox4x32-10 of the counter (i, key[1]) under the key key[0]. It depends on
nothing else, so every back end gives the same bits, however it fuses and tiles.
"""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

import numpy as np
import torch

from tdsl import lang
from tdsl.ir import DType, Node, Shape, dtypes, prims
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.formulas import op, ordinals, positions
from tdsl.lang import trace
from tdsl.lang.operands import as_float, as_node, describe, fit, need_kind, to_dtype, to_length, to_shape
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation

__all__ = ["bernoulli", "categorical", "fold_in", "key", "normal", "randint", "split", "uniform"]

# Mixed into the key, so that the keys derived from one share no bits with its draws, nor with each other.
_SPLIT, _FOLD = 0x243F6A8885A308D3, 0x13198A2E03707344
_PRECISION = {dtypes.float16: 11, dtypes.bfloat16: 8, dtypes.float32: 24, dtypes.float64: 53}


def key(seed: Any) -> Any:
    """The key for an integer `seed`: an `int64[2]` tensor."""
    if isinstance(seed, Integral):
        if not -(2**63) <= int(seed) < 2**64:
            raise DTypeError._here(f"a seed must fit in 64 bits, and {seed} does not")
        seed = (int(seed) + 2**63) % 2**64 - 2**63
        if trace.active.get() is None:
            return torch.tensor([seed, 0], device="cpu")
    return _key_of(seed)


@operation
def _key_of(seed: Any) -> Tensor:
    return Tensor(prims.pad_axis(prims.reshape(_integer(seed, "a seed"), (1,)), 0, 0, 2))


def _integer(value: Any, what: str) -> Node:
    node = as_node(value)
    if node.dtype.kind != "int" or node.ndim:
        raise DTypeError._here(f"{what} must be one integer, not {describe(node)}")
    return prims.convert(node, dtypes.int64)


def _philox(key: Any, counter: Node, half: Node | int = 0, purpose: int = 0) -> Node:
    node = as_node(key)
    if node.dtype is not dtypes.int64 or node.shape != (2,):
        raise (ShapeError if node.dtype is dtypes.int64 and node.ndim else DTypeError)._here(
            f"a key is an int64[2] tensor, not {describe(node)}",
            "Make one with tdsl.random.key(seed), or take one row of tdsl.random.split(key).",
        )
    first, second = (prims.reshape(prims.slice_axis(node, 0, index, 1), ()) for index in (0, 1))
    return op("philox", op("xor", first, purpose) if purpose else first, counter, second, half)


def _bits(key: Any, shape: Shape, half: int = 0) -> Node:
    return _philox(key, ordinals(shape, range(len(shape))), half)


def _fraction(bits: Node, count: int, dtype: DType, skip: int = 0) -> Tensor:
    """A multiple of 2**-count in [0, 1), from `count` bits below the `skip` highest."""
    whole = op("and", op("shr", bits, 64 - skip - count), 2**count - 1)
    whole = prims.convert(whole, dtypes.int32) if count < 32 else whole  # which has a vector conversion
    return Tensor(op("mul", prims.convert(whole, dtype), 2.0**-count))


def _float_dtype(dtype: Any, what: str) -> DType:
    found = to_dtype(dtype)
    if not found.is_float:
        raise DTypeError._here(f"{what} draws floats, not {found}", "tdsl.random.randint draws integers.")
    return found


@operation
def split(key: Any, n: Any = 2) -> Tensor:
    """`n` independent keys, as an `int64[n, 2]` tensor."""
    shape = (to_length(n, "the number of keys"), 2)
    return Tensor(_philox(key, positions(shape, 0), positions(shape, 1), _SPLIT))


@operation
def _fold_in(key: Any, i: Any) -> Tensor:
    return Tensor(_philox(key, _integer(i, "what is folded into a key"), prims.iota(2), _FOLD))


def fold_in(key: Any, i: Any) -> Any:
    """An independent key for each integer `i`, such as a step's number."""
    if trace.active.get() is None and isinstance(i, int) and abs(i) < 2**63:
        # One kernel for all.
        i = np.array(i) if isinstance(key, np.ndarray) else torch.tensor(i, device="cpu")
    return _fold_in(key, i)


@operation
def uniform(key: Any, shape: Any = (), dtype: Any = dtypes.float32) -> Tensor:
    """Uniform in [0, 1). Each value is exact in `dtype`."""
    dtype = _float_dtype(dtype, "uniform")
    return _fraction(_bits(key, to_shape(shape)), _PRECISION[dtype], dtype)


@operation
def normal(key: Any, shape: Any = (), dtype: Any = dtypes.float32) -> Tensor:
    """Standard normal, by the Box–Muller transform."""
    dtype, shape = _float_dtype(dtype, "normal"), to_shape(shape)
    bits = _bits(key, shape)
    if dtype is dtypes.float64:
        radius, turn = _fraction(bits, 53, dtype), _fraction(_bits(key, shape, half=1), 53, dtype)
    else:
        radius, turn = _fraction(bits, 24, dtype), _fraction(bits, 24, dtype, skip=32)
    return lang.sqrt(-2 * lang.log1p(-radius)) * lang.sin(2 * math.pi * (turn - 0.5))


@operation
def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Tensor:
    """True with probability `p`, which broadcasts to `shape` and gives it by default."""
    chance = as_float(p).node
    dtype = dtypes.widened(chance.dtype)
    shape = chance.shape if shape is None else to_shape(shape)
    # Rounded as the kernels round it, so that the float64 reference makes the same choices.
    threshold = prims.astype(chance, dtype)
    draws = _fraction(_bits(key, shape), _PRECISION[dtype], dtype)
    return draws < Tensor(fit(Tensor(threshold), shape, dtype, "bernoulli"))


@operation
def randint(key: Any, shape: Any, low: Any, high: Any) -> Tensor:
    """Uniform int64 values in `low..high - 1`."""
    shape = to_shape(shape)
    least, span = (Tensor(fit(x, as_node(x).shape, dtypes.int64, "randint")) for x in (low, high))
    span = span - least
    message = "randint needs low < high, less than 2**63 apart"
    if isinstance(low, int) and isinstance(high, int):
        trace.need(1, "<=", high - low if high - low < 2**63 else 0, f"{message}, not {low} and {high}")
    else:
        lang.require(span > 0, message)
    draws = Tensor(op("and", _bits(key, shape), 2**63 - 1))
    return draws % Tensor(fit(span, shape, dtypes.int64, "randint")) + least


@operation
def categorical(key: Any, logits: Any, axis: int = -1) -> Tensor:
    """An index along `axis`, drawn with the probabilities `softmax(logits)`."""
    scores = need_kind(as_node(logits), ["float"], "categorical")
    inside = _fraction(_bits(key, scores.shape), 23, dtypes.float32) + 2.0**-24
    return lang.argmax(Tensor(scores) - lang.log(-lang.log(inside)), axis=axis)
