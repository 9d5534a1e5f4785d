"""Losses, with `torch.nn.functional`'s meanings. Under `torch.autocast` they return float32."""

from __future__ import annotations

from typing import Any

from tdsl import lang
from tdsl.ir import dtypes
from tdsl.ir.errors import TraceError
from tdsl.lang import operands, trace
from tdsl.lang.operands import as_float, as_tensor, in_dtype
from tdsl.lang.reductions import peak
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation
from tdsl.nn.layers import exactly

__all__ = ["binary_cross_entropy_with_logits", "cross_entropy", "mse_loss"]


def _prediction(input: Any) -> Tensor:
    x = as_float(input)
    return in_dtype(x, dtypes.widened(x.dtype)) if trace.current().autocast else x


def _reduced(losses: Tensor, reduction: str, total_weight: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise TraceError._here(f'reduction is "none", "sum" or "mean", not {reduction!r}')
    if reduction == "none":
        return losses
    total = lang.sum(losses)
    return total if reduction == "sum" else total / (losses.size if total_weight is None else total_weight)


@operation
def mse_loss(input: Any, target: Any, reduction: str = "mean", weight: Any = None) -> Tensor:
    """The squared differences."""
    squares = lang.square(_prediction(input) - target)
    if weight is None:
        return _reduced(squares, reduction)
    weights = exactly(weight, squares.node.shape, "mse_loss's weight", squares)
    return _reduced(squares * weights, reduction, lang.sum(weights))


@operation
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """The cross-entropy of `sigmoid(input)` with the probabilities `target`, without overflow."""
    x = _prediction(input)
    y = exactly(target, x.node.shape, "the target", x)
    y = y if y.dtype.is_float else y.astype(x.dtype)
    below = lang.where(x < 0, x, 0)
    surprise = lang.log1p(lang.exp(lang.where(x < 0, x, -x))) - below  # -log(sigmoid(x)), smooth at 0
    losses = (1 - y) * x + (
        surprise if pos_weight is None else (1 + (as_tensor(pos_weight) - 1) * y) * surprise
    )
    return _reduced(losses if weight is None else losses * weight, reduction)


@operation
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Tensor:
    """The loss of logits `[C]` or `[N, C, ...]`, against class indices or against probabilities."""
    if ignore_index is None or isinstance(ignore_index, bool):
        raise TraceError._here(
            f"ignore_index must be an integer, not {ignore_index}",
            "torch's deprecated size_average and reduce are left out: pass the later arguments by name.",
        )
    x = Tensor(operands.need_rank(_prediction(input).node, 1, "cross_entropy"))
    x = lang.moveaxis(x, min(1, x.ndim - 1), -1)
    classes = x.shape[-1]
    weights = None if weight is None else exactly(weight, x.node.shape[-1:], "cross_entropy's weight", x)
    top = peak(x, -1)
    log_total = lang.log(lang.sum(lang.exp(x - top), -1, keepdims=True))
    surprises = log_total - (x - top)
    surprises = surprises if weights is None else surprises * weights
    smooth = not (isinstance(label_smoothing, int | float) and label_smoothing == 0)
    if as_tensor(target).dtype.is_float:
        logits = as_tensor(input)
        y = exactly(target, logits.node.shape, "a target of probabilities", logits)
        y = lang.moveaxis(y, min(1, x.ndim - 1), -1)
        y = y * (1 - label_smoothing) + label_smoothing / lang.multiply(classes, 1.0) if smooth else y
        return _reduced(lang.sum(y * surprises, -1), reduction)
    what = "a target of classes (axis 1 of the input holds the logits)"
    labels = exactly(target, x.node.shape[:-1], what, as_tensor(input))
    operands.need_kind(labels.node, ["int", "float"], "cross_entropy's target")
    counted = labels != ignore_index
    lang.require(~counted | ((labels >= 0) & (labels < classes)), "cross_entropy has a target out of range")
    # Selecting by comparison keeps the loss and its gradient in the kernel that reads the row.
    chosen = lang.arange(classes) == labels[..., None]
    losses = log_total[..., 0] - (lang.sum(lang.where(chosen, x, 0), -1) - top[..., 0])
    shares = in_dtype(counted, x.dtype)
    if weights is not None:
        shares = shares * weights[lang.clip(labels.astype(dtypes.int64), 0, classes - 1)]
        losses = losses * shares
    if smooth:
        losses = (1 - label_smoothing) * losses + label_smoothing * lang.mean(surprises, -1)
    return _reduced(lang.where(counted, losses, 0), reduction, lang.sum(shares))
