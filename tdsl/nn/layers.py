"""Dense layers, activations, normalisations and attention, with `torch.nn.functional`'s meanings."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tdsl import lang
from tdsl.ir import Shape, control, dtypes, prims
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.lang import operands
from tdsl.lang.dims import wrap
from tdsl.lang.linalg import autocast
from tdsl.lang.operands import (
    as_float,
    as_node,
    as_tensor,
    describe,
    in_dtype,
    need_kind,
    need_rank,
    same_size,
)
from tdsl.lang.reductions import peak, reduce
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import constants, need, operation
from tdsl.nn.dropout import dropout

__all__ = [
    "batch_norm", "cosine_similarity", "elu", "embedding", "gelu", "glu", "group_norm", "hardswish",
    "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid", "mish", "normalize", "one_hot", "relu",
    "rms_norm", "scaled_dot_product_attention", "silu", "softmax", "softplus",
]  # fmt: skip


def exactly(value: Any, shape: Shape, what: str, beside: Tensor) -> Tensor:
    """A parameter that must have this shape, which `beside` determines."""
    node = as_node(value)
    problem = f"{what} must have the shape [{', '.join(map(str, shape))}]"
    if node.ndim != len(shape):
        raise ShapeError._here(problem, *map(describe, (beside.node, node)))
    for wanted, size in zip(shape, node.shape):
        same_size(wanted, size, problem, (beside.node, node))
    return Tensor(node)


def _in_range(indices: Any, count: Any, what: str) -> Tensor:
    indices = Tensor(need_kind(as_node(indices), ["int"], what))
    lang.require(
        (indices >= 0) & (indices < count), f"{what} has an index out of range: it takes 0 to {count} - 1"
    )
    return indices


@operation
def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """`input @ weight.T + bias`."""
    x, w = need_rank(as_node(input), 1, "linear"), as_node(weight)
    if w.ndim not in (1, 2):
        raise ShapeError._here(f"linear's weight must be [out, in], not {describe(w)}")
    same_size(
        x.shape[-1], w.shape[-1], "linear needs a weight of [out, in] for an input of [..., in]", (x, w)
    )
    product = Tensor(x) @ Tensor(w).T
    return product if bias is None else product + Tensor(autocast(as_node(bias)))


@operation
def embedding(
    input: Any, weight: Any, padding_idx: int | None = None, *, scale_grad_by_freq: bool = False
) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient.

    With `scale_grad_by_freq`, each row's gradient is divided by how often `input` names it.
    """
    table = as_tensor(weight)
    if table.ndim != 2:
        raise ShapeError._here(f"embedding's weight must be [count, width], not {describe(table.node)}")
    count = table.shape[0]
    indices = in_dtype(_in_range(input, count, "embedding"), dtypes.int64)
    rows = Tensor(prims.gather(table.node, [0], [lang.clip(indices, 0, count - 1).node]))
    if scale_grad_by_freq:
        uses = lang.zeros(count, dtypes.int32).at[indices].add(1)[indices][..., None]
        same = lang.custom_vjp(lambda rows, uses: rows)
        same.defvjp(lambda rows, uses: (rows, uses), lambda uses, g: (g / uses, None))
        rows = same(rows, uses)
    if padding_idx is None:
        return rows
    padding = padding_idx + count if padding_idx < 0 else padding_idx
    row, problem = operands.to_size(padding), f"padding_idx {padding_idx} is not one of {count} rows"
    need(0, "<=", row, problem)
    need(row + 1, "<=", table.node.shape[0], problem)
    return lang.where((indices == padding)[..., None], Tensor(control.stop_gradient(rows.node)), rows)


@operation
def one_hot(tensor: Any, num_classes: Any = -1) -> Tensor:
    """An int64 with a new last axis, which is 1 at each index and 0 elsewhere."""
    if operands.to_size(num_classes) == -1:
        raise ShapeError._here("one_hot needs num_classes: the size of a result cannot depend on values")
    count = wrap(operands.to_length(num_classes, "num_classes"))
    return (_in_range(tensor, count, "one_hot")[..., None] == lang.arange(count)).astype(dtypes.int64)


@operation
def relu(input: Any) -> Tensor:
    """`max(input, 0)`, with a gradient of 0 at 0."""
    x = as_tensor(input)
    return lang.where(x <= 0, 0, x)


@operation
def leaky_relu(input: Any, negative_slope: Any = 0.01) -> Tensor:
    """`input` where it is positive, else `input * negative_slope`."""
    x = as_float(input)
    return lang.where(x > 0, x, x * negative_slope)


@operation
def gelu(input: Any, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it, exactly or with the "tanh" formula."""
    x = as_float(input)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel
        scale = 2 * math.sqrt(2 / math.pi)
        return x * lang.sigmoid(x * (scale + (scale * 0.044715) * (x * x)))
    if approximate != "none":
        raise TraceError._here(f'gelu\'s approximate is "none" or "tanh", not {approximate!r}')
    return 0.5 * x * (1 + lang.erf(x * math.sqrt(0.5)))


@operation
def silu(input: Any) -> Tensor:
    """`input * sigmoid(input)`."""
    x = as_float(input)
    return x * lang.sigmoid(x)


@operation
def softplus(input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`; `input` itself where `beta * input` exceeds `threshold`."""
    x = as_float(input)
    return lang.where(x * beta > threshold, x, lang.log1p(lang.exp(x * beta)) / beta)


@operation
def elu(input: Any, alpha: Any = 1.0) -> Tensor:
    """`input` where it is positive, else `alpha * (exp(input) - 1)`."""
    x = as_float(input)
    return lang.where(x > 0, x, alpha * lang.expm1(x))


@operation
def hardswish(input: Any) -> Tensor:
    """`input * clip(input + 3, 0, 6) / 6`. At -3 and 3 the gradient is that of the straight side."""
    x = as_float(input)
    return x * lang.where(x <= -3, 0, lang.where(x >= 3, 1, (x + 3) / 6))


@operation
def mish(input: Any) -> Tensor:
    """`input * tanh(softplus(input))`."""
    x = as_float(input)
    return x * lang.tanh(softplus(x))


def surprise(x: Tensor) -> Tensor:
    """`-log(sigmoid(x))`, smooth at 0."""
    below = lang.where(x < 0, x, 0)
    return lang.log1p(lang.exp(lang.where(x < 0, x, -x))) - below


@operation
def logsigmoid(input: Any) -> Tensor:
    """The logarithm of `sigmoid(input)`, without overflow."""
    return -surprise(as_float(input))


@operation
def glu(input: Any, dim: Any = None, *, axis: Any = None) -> Tensor:
    """The first half along the axis (the last by default), times the sigmoid of the second."""
    values, gates = lang.split(as_float(input), 2, _axis(dim, axis, -1))
    return values * lang.sigmoid(gates)


def _axis(dim: Any, axis: Any, default: int) -> Any:
    if dim is not None and axis is not None:
        raise TraceError._here("give dim or axis, not both")
    return axis if axis is not None else dim if dim is not None else default


def _shifted(input: Any, dim: Any, axis: Any, dtype: Any) -> tuple[Tensor, Any]:
    x = as_float(input if dtype is None else lang.asarray(input, dtype))
    axis = _axis(dim, axis, 0 if x.ndim in (0, 1, 3) else 1)  # torch's choice
    axis = axis if x.ndim else None
    return x - peak(x, axis), axis


@operation
def softmax(input: Any, dim: Any = None, *, dtype: Any = None, axis: Any = None) -> Tensor:
    """Exponentials that sum to 1 along the axis."""
    x, axis = _shifted(input, dim, axis, dtype)
    weights = lang.exp(x)
    return weights / lang.sum(weights, axis, keepdims=True)


@operation
def log_softmax(input: Any, dim: Any = None, *, dtype: Any = None, axis: Any = None) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    x, axis = _shifted(input, dim, axis, dtype)
    return x - lang.log(lang.sum(lang.exp(x), axis, keepdims=True))


def _unit_rms(x: Tensor, axes: Any, eps: Any) -> Tensor:
    return x * lang.rsqrt(lang.mean(x * x, axes, keepdims=True) + eps)


def _standardised(x: Tensor, axes: Any, eps: Any) -> Tensor:
    return _unit_rms(x - lang.mean(x, axes, keepdims=True), axes, eps)


def _affine(x: Tensor, weight: Any, bias: Any, shape: Shape, trailing: int, what: str) -> Tensor:
    """`x * weight + bias` in the dtype of `x`. Each has `shape`, which `trailing` axes follow in `x`."""
    y = x
    for value, name, combine in ((weight, "weight", lang.multiply), (bias, "bias", lang.add)):
        if value is not None:
            y = combine(y, exactly(value, shape, f"{what}'s {name}", x)[(..., *[None] * trailing)])
    return in_dtype(y, x.dtype)


def _last_axes(x: Tensor, normalized_shape: Any, what: str) -> tuple[Shape, range]:
    if isinstance(normalized_shape, Tensor):
        raise ShapeError._here(
            f"{what}'s second argument is normalized_shape, not a tensor",
            f"Write {what}(x, x.shape[-1:], weight).",
        )
    shape = operands.to_shape(normalized_shape)
    need_rank(x.node, len(shape), what)
    for size, wanted in zip(x.node.shape[::-1], shape[::-1]):
        need(size, "==", wanted, f"{what} needs an input that ends in {list(shape)}", describe(x.node))
    return shape, range(-len(shape), 0)


@operation
def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    """Mean 0 and variance 1 over the last axes, whose sizes are `normalized_shape`."""
    x = as_float(input)
    shape, axes = _last_axes(x, normalized_shape, "layer_norm")
    return _affine(_standardised(x, axes, eps), weight, bias, shape, 0, "layer_norm")


@operation
def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    """A mean square of 1 over the last axes. `eps` defaults to that of the dtype of the arithmetic."""
    x = as_float(input)
    shape, axes = _last_axes(x, normalized_shape, "rms_norm")
    eps = lang.finfo(dtypes.widened(x.dtype)).eps if eps is None else eps
    return _affine(_unit_rms(x, axes, eps), weight, None, shape, 0, "rms_norm")


@operation
def group_norm(input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Tensor:
    """Mean 0 and variance 1 within each group of channels of each sample of `[N, C, ...]`."""
    x = Tensor(need_rank(as_float(input).node, 2, "group_norm"))
    batch, channels, *rest = x.node.shape
    groups = operands.to_size(num_groups, "num_groups")
    problem = f"group_norm cannot split the channels of {x.node.type} into {groups} groups"
    need(1, "<=", groups, problem)
    need(channels // groups * groups, "==", channels, problem)
    grouped = Tensor(prims.reshape(x.node, (batch, groups, channels // groups, *rest)))
    y = Tensor(prims.reshape(_standardised(grouped, range(2, grouped.ndim), eps).node, x.node.shape))
    return _affine(y, weight, bias, (channels,), len(rest), "group_norm")


@operation
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Tensor:
    """Each channel of `[N, C, ...]` normalised by the given statistics, or if `training` by the batch's."""
    x = Tensor(need_rank(as_float(input).node, 2, "batch_norm"))
    channels, trailing = x.node.shape[1:2], x.ndim - 2
    if any((statistic is None) != bool(training) for statistic in (running_mean, running_var)):
        raise TraceError._here(
            "batch_norm takes both statistics, or neither with training=True: it cannot update them in place",
            "Keep running statistics with tdsl.mean and tdsl.var, and return them.",
        )
    if training:
        y = _standardised(x, [0, *range(2, x.ndim)], eps)
    else:
        mean, variance = (
            exactly(statistic, channels, "batch_norm's statistics", x)[(..., *[None] * trailing)]
            for statistic in (running_mean, running_var)
        )
        y = in_dtype((x - mean) * lang.rsqrt(variance + eps), x.dtype)
    return _affine(y, weight, bias, channels, trailing, "batch_norm")


def _along(x: Tensor, axis: Any) -> Any:
    """As in torch, a 0-d tensor is a vector along its axis 0."""
    return None if not x.ndim and axis in (0, -1) else axis


def _norm(x: Tensor, p: Any, axis: Any, least: Any) -> Tensor:
    """The p-norm, with its axes kept, or `least` if that is more."""

    def total(terms: Tensor) -> Tensor:
        return lang.sum(terms, axis, keepdims=True)

    special: dict[float, Callable[[], Tensor]] = {
        0: lambda: total(in_dtype(x != 0, x.dtype)),
        math.inf: lambda: reduce("max", lang.abs(x).node, axis, keepdims=True),
        -math.inf: lambda: reduce("min", lang.abs(x).node, axis, keepdims=True),
    }
    if not isinstance(p, Tensor) and p in special:
        return lang.clip(special[p](), least)
    if not isinstance(p, Tensor) and p == 2:
        return lang.clip(lang.sqrt(total(x * x)), least)
    norm = total(lang.abs(x) ** p) ** (1 / p)
    for power, formula in special.items() if isinstance(p, Tensor) else ():
        norm = lang.where(p == power, formula(), norm)
    return lang.clip(norm, least)


@constants("p")
@operation
def normalize(input: Any, p: Any = 2.0, dim: Any = None, eps: Any = 1e-12, *, axis: Any = None) -> Tensor:
    """`input` divided by its p-norm along the axis (1 by default), or by `eps` if that is more."""
    x = as_float(input)
    return x / _norm(x, p, _along(x, _axis(dim, axis, 1)), eps)


@operation
def cosine_similarity(x1: Any, x2: Any, dim: Any = None, eps: Any = 1e-8, *, axis: Any = None) -> Tensor:
    """The cosine of the angle between the vectors along the axis (1 by default)."""
    a, b = lang.broadcast_arrays(as_float(x1), as_float(x2))
    axis = _along(a, _axis(dim, axis, 1))
    cosine = lang.sum(a * b, axis, keepdims=True) / (_norm(a, 2, axis, eps) * _norm(b, 2, axis, eps))
    return lang.squeeze(cosine, axis)


@constants("dropout_p")
@operation
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
    *,
    dropout_key: Any = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`. A row that the mask empties gives zeros.

    A bool mask is True where attention is allowed. Dropout draws from the random key `dropout_key`.
    """
    what = "scaled_dot_product_attention"
    q, k, v = (Tensor(need_rank(as_float(x).node, 2 + enable_gqa, what)) for x in (query, key, value))
    if enable_gqa:
        k, v = (_for_each_head(x, q) for x in (k, v))
    elif min(q.ndim, k.ndim) > 2 and 1 not in (heads := (q.node.shape[-3], k.node.shape[-3])):
        advice = "Heads are axis -3. For fewer key and value heads than query heads, pass enable_gqa=True."
        same_size(*heads, "attention needs equal numbers of heads", (q.node, k.node), advice)
    scores = q @ k.mT * (lang.rsqrt(q.shape[-1]) if scale is None else scale)
    allowed = lang.arange(k.shape[-2]) <= lang.arange(q.shape[-2])[:, None] if is_causal else None
    if attn_mask is not None:
        mask = as_tensor(attn_mask)
        if mask.dtype.kind == "int":
            raise DTypeError._here(f"attn_mask must be bool or float, not {describe(mask.node)}")
        operands.stretch(mask.node, scores.node.shape, "attn_mask")
        if mask.dtype.is_float:
            scores, mask = in_dtype(scores + mask, scores.dtype), mask != -math.inf
        allowed = mask if allowed is None else allowed & mask
    weights = softmax(scores if allowed is None else lang.where(allowed, scores, -math.inf), -1)
    if attn_mask is not None:  # an empty row's NaNs must reach neither the result nor a gradient
        weights = lang.where(allowed, weights, 0)
    if not (isinstance(dropout_p, int | float) and dropout_p == 0):
        if dropout_key is None:
            raise TraceError._here("attention with dropout needs dropout_key=tdsl.random.key(seed)")
        weights = dropout(weights, dropout_p, key=dropout_key)
    return weights @ v


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, with each head repeated for the query heads that share it."""
    heads, shared = query.node.shape[-3], x.node.shape[-3]
    if shared in (1, heads):
        return x
    problem = f"the {heads} query heads are not a multiple of the {shared} key and value heads"
    need(1, "<=", shared, problem)
    need(heads // shared * shared, "==", heads, problem)
    repeated = lang.repeat(x, wrap(heads // shared), axis=-3).node
    return Tensor(prims.reshape(repeated, (*x.node.shape[:-3], heads, *x.node.shape[-2:])))
