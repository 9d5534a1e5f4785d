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
from tdsl.nn.layers import exactly, surprise

__all__ = ["binary_cross_entropy_with_logits", "cross_entropy", "kl_div", "mse_loss", "nll_loss"]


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
    misses = surprise(x)
    losses = (1 - y) * x + (misses if pos_weight is None else (1 + (as_tensor(pos_weight) - 1) * y) * misses)
    return _reduced(losses if weight is None else losses * weight, reduction)


@operation
def kl_div(input: Any, target: Any, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - input)`. The reduction "batchmean" is the sum over the batch size."""
    x, y = _prediction(input), _prediction(target)
    losses = lang.exp(y) * (y - x) if log_target else y * (lang.log(lang.where(y == 0, 1, y)) - x)
    if reduction == "batchmean":
        return lang.sum(losses) / (x.shape[0] if x.ndim else 1)
    return _reduced(losses, reduction)


def _by_class(input: Any, weight: Any, ignore_index: Any, what: str) -> tuple[Tensor, Tensor | None]:
    """The input with its classes last, and their weights."""
    if ignore_index is None or isinstance(ignore_index, bool):
        raise TraceError._here(
            f"ignore_index must be an integer, not {ignore_index}",
            "torch's deprecated size_average and reduce are left out: pass the later arguments by name.",
        )
    x = Tensor(operands.need_rank(_prediction(input).node, 1, what))
    x = lang.moveaxis(x, min(1, x.ndim - 1), -1)
    return x, None if weight is None else exactly(weight, x.node.shape[-1:], f"{what}'s weight", x)


def _labels(x: Tensor, input: Any, target: Any, ignore_index: int, what: str) -> tuple[Tensor, ...]:
    """For each row of `x`: its class, whether it counts, and a mask of its element of that class."""
    name, classes = "a target of classes (axis 1 of the input holds the logits)", x.shape[-1]
    labels = exactly(target, x.node.shape[:-1], name, as_tensor(input))
    operands.need_kind(labels.node, ["int"], f"{what}'s target of classes")
    counted = labels != ignore_index
    lang.require(~counted | ((labels >= 0) & (labels < classes)), f"{what} has a target out of range")
    # Selecting by comparison keeps the loss and its gradient in the kernel that reads the row.
    return labels, counted, lang.arange(classes) == labels[..., None]


def _shares(x: Tensor, labels: Tensor, counted: Tensor, weights: Tensor | None) -> Tensor:
    """How much each row of `x` counts."""
    shares = in_dtype(counted, x.dtype)
    if weights is None:
        return shares
    return shares * weights[lang.clip(labels.astype(dtypes.int64), 0, x.shape[-1] - 1)]


@operation
def nll_loss(
    input: Any, target: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The loss of log-probabilities `[C]` or `[N, C, ...]`, against class indices."""
    x, weights = _by_class(input, weight, ignore_index, "nll_loss")
    labels, counted, chosen = _labels(x, input, target, ignore_index, "nll_loss")
    shares = _shares(x, labels, counted, weights)
    losses = -lang.sum(lang.where(chosen, x, 0), -1) * shares
    return _reduced(lang.where(counted, losses, 0), reduction, lang.sum(shares))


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
    x, weights = _by_class(input, weight, ignore_index, "cross_entropy")
    classes = x.shape[-1]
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
    labels, counted, chosen = _labels(x, input, target, ignore_index, "cross_entropy")
    losses = log_total[..., 0] - (lang.sum(lang.where(chosen, x, 0), -1) - top[..., 0])
    shares = _shares(x, labels, counted, weights)
    losses = losses if weights is None else losses * shares
    if smooth:
        losses = (1 - label_smoothing) * losses + label_smoothing * lang.mean(surprises, -1)
    return _reduced(lang.where(counted, losses, 0), reduction, lang.sum(shares))
