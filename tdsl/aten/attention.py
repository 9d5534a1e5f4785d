"""Rules for torch's fused attention, in each of its forms, and for what `written_out` makes of the rest."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tdsl import lang, random
from tdsl.aten.rules import Type, as_type, rule, wide
from tdsl.ir import Node, dtypes, formulas, prims, shaping
from tdsl.lang.dims import wrap
from tdsl.lang.operands import counting, in_dtype
from tdsl.lang.tensor import Tensor

#: Each has a backward, whose name only adds to its own.
FUSED = tuple(
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
)


def by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip((argument.name for argument in op._schema.arguments), args)), **kwargs}


def _product(a: Tensor, b: Tensor, transient: bool = False) -> Tensor:
    """In the dtype of `b`, with its batch."""
    batch = a.ndim - 2
    right = prims.reshape(b.node, (*a.node.shape[:batch], a.node.shape[-1], b.node.shape[-1]))
    product = prims.contract(prims.convert(a.node, b.dtype), right, batch, 1)
    return Tensor(prims.transient(product) if transient else product)


@dataclass
class _FusedAttention:
    """What the forward and the backward both compute."""

    given: dict[str, Any]
    draws: Tensor | None
    #: Whether a causal mask ends on the last key, rather than starting on the first.
    from_end: bool

    def __post_init__(self) -> None:
        given = self.given
        self.query = given["query"]
        self.key, self.value = (self._for_each_head(given[name]) for name in ("key", "value"))
        self.scale = lang.rsqrt(self.query.shape[-1]) if given.get("scale") is None else given["scale"]
        scores = wide(_product(self.query, self.key.mT, transient=True)) * self.scale
        shape, bias = scores.node.shape, given.get("attn_mask", given.get("attn_bias"))
        if bias is not None:
            scores = scores + as_type(bias, shape, scores.dtype)
        if given.get("is_causal"):
            rows = counting(shape, len(shape) - 2)
            rows = rows + wrap(shape[-1] - shape[-2]) if self.from_end and shape[-1] != shape[-2] else rows
            scores = lang.where(counting(shape, len(shape) - 1) <= rows, scores, -math.inf)
        self.scores = scores
        #: What multiplies the weights. With one, a row that is all masked gives zeros.
        self.kept = as_type(1, shape, scores.dtype) if bias is not None or self.from_end else None
        if self.draws is not None:
            p = given["dropout_p"]
            scale = as_type(1 / (1 - p) if p < 1 else 0, shape, scores.dtype)
            self.kept = lang.where(random.bernoulli(self.draws, p, scores.shape), 0, scale)

    def _for_each_head(self, x: Tensor) -> Tensor:
        heads, shared = self.query.node.shape[-3], x.node.shape[-3]
        repeated = x if heads == shared else lang.repeat(x, wrap(heads // shared), axis=-3)
        return Tensor(prims.reshape(repeated.node, (*self.query.node.shape[:-2], *x.node.shape[-2:])))

    def shared(self, g: Tensor, name: str) -> Tensor:
        """The gradient of keys or values, from those of their copies."""
        *batch, heads, length, width = g.node.shape
        own = self.given[name].node.shape[-3]
        if own == heads:
            return g
        return lang.sum(Tensor(prims.reshape(g.node, (*batch, own, heads // own, length, width))), -3)


def _attend(scores: Tensor, values: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's peak and the logarithm of its total, which is 0 if the row is empty."""
    node = prims.attend(scores.node, values.node, scores.ndim - 2, None if kept is None else kept.node)
    peak, total = (Tensor(prims.attend_statistic(node, part)) for part in ("peak", "log_total"))
    return Tensor(node), peak, lang.where(total == -math.inf, 0, total)


def _forward(name: str, outs: Sequence[Type], *args: Any, key: Tensor | None = None, **kwargs: Any) -> Any:
    attention = _FusedAttention(
        by_name(getattr(torch.ops.aten, name).default, args, kwargs), key, name == FUSED[1]
    )
    result = _attend(attention.scores, attention.value, attention.kept)[0]
    if outs[1] is None:
        return (result,)
    totals = prims.attend_statistic(result.node, "log_sum")
    row_axis = totals.ndim - 1  # which one form pads
    return result, Tensor(prims.pad_axis(totals, row_axis, 0, outs[1].shape[row_axis]))


def _summed_to(x: Node, shape: Sequence[Any]) -> Tensor:
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    return Tensor(prims.reduce("sum", x, [n for n, size in enumerate(padded) if size == 1 != x.shape[n]]))


def _backward(name: str, outs: Any, *args: Any, key: Tensor | None = None, **kwargs: Any) -> Any:
    given = by_name(getattr(torch.ops.aten, f"{name}_backward").default, args, kwargs)
    attention, g = _FusedAttention(given, key, name == FUSED[1]), args[0]
    shape = attention.scores.node.shape
    totals = prims.slice_axis(given["logsumexp"].node, len(shape) - 2, 0, shape[-2])
    applied = weights = _weights(None, attention.scores, Tensor(totals))
    by_weights = wide(_product(g, attention.value.mT, transient=True))
    if attention.kept is not None:
        applied, by_weights = weights * attention.kept, by_weights * attention.kept
    by_scores = _scores_gradient(None, by_weights, weights, g, given["out"])
    scaled = by_scores * attention.scale
    return (
        _product(scaled, attention.key),
        attention.shared(_product(scaled.mT, attention.query), "key"),
        attention.shared(_product(applied.mT, g), "value"),
        *(_summed_to(by_scores.node, out.shape) for out in outs[3:] if out),
    )


for _name in FUSED:
    rule(f"{_name}.default")(functools.partial(_forward, _name))
    rule(f"{_name}_backward")(functools.partial(_backward, _name))


def _in_each_row(row: Tensor, like: Tensor) -> Tensor:
    shape = like.node.shape
    rows = prims.reshape(prims.convert(row.node, like.dtype), shape[:-1])
    return Tensor(formulas.unreduce(rows, [len(shape) - 1], shape))


@rule("tdsl.attended")
def _attended(
    outs: Sequence[Type], scores: Tensor, values: Tensor, factors: Sequence[Any], safe: bool
) -> Any:
    scores = in_dtype(scores, dtypes.widened(values.dtype))
    kept = as_type(1, scores.node.shape, scores.dtype) if safe or factors else None
    for factor in factors:
        kept = as_type(factor, scores.node.shape, scores.dtype) * kept
    shape = shaping.replaced(outs[0].shape, values.ndim - 1, values.node.shape[-2])
    values = Tensor(prims.reshape(values.node, (*shape[:-2], *values.node.shape[-2:])))
    scores, *scale = (Tensor(prims.reshape(x.node, shape)) for x in (scores, kept) if x is not None)
    return _attend(scores, values, scale[0] if scale else None)


@rule("tdsl.weights")
def _weights(out: Any, scores: Tensor, *statistics: Tensor) -> Tensor:
    scores = wide(scores)
    for row in statistics:
        scores = scores - _in_each_row(row, scores)
    return lang.exp(lang.minimum(scores, 1))  # summed in another order, a huge score can pass its peak


@rule("tdsl.scores_gradient")
def _scores_gradient(out: Any, by_weights: Tensor, weights: Tensor, g: Tensor, result: Tensor) -> Tensor:
    weights = wide(weights)
    expected = lang.sum(wide(g) * as_type(result, g.node.shape, dtypes.widened(g.dtype)), -1)
    return weights * (
        as_type(by_weights, weights.node.shape, weights.dtype) - _in_each_row(expected, weights)
    )


rule("tdsl.late")(lambda out, x, after: x)
