"""Finds what an operator that has no rule is made of, in terms of torch's other operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table

aten = torch.ops.aten


def _scaled(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, a, b, value=1: function(x, a, b, value=value)


#: What `_foreach_name` does to each tensor, where that is not `torch.name`.
_FOR_EACH: dict[str, Callable[..., Any]] = {
    "addcdiv": _scaled(torch.addcdiv),
    "addcmul": _scaled(torch.addcmul),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype).abs().pow(ord).sum(),
    "zero": torch.zeros_like,
}


def _encoder_layer(x: torch.Tensor, width: int, heads: int, *args: Any) -> torch.Tensor:
    """What `nn.TransformerEncoderLayer` calls in inference. Its mask drops whatever is not zero."""
    (gelu, norm_first, eps), (mask, mask_type) = args[4:7], (*args, None, None)[15:17]
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == 1 else mask) == 0

    def attend(x: torch.Tensor) -> torch.Tensor:
        query, key, value = F.linear(x, *args[:2]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return F.linear(
            F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2), *args[2:4]
        )

    def feed(x: torch.Tensor) -> torch.Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, *args[11:13])), *args[13:15])

    for block, (weight, bias) in ((attend, args[7:9]), (feed, args[9:11])):
        norm = functools.partial(F.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


def _renorm(table: torch.Tensor, index: torch.Tensor, most: float, p: float) -> torch.Tensor:
    norms = torch.linalg.vector_norm(table, p, 1, keepdim=True)
    named = torch.zeros_like(norms, dtype=torch.bool).index_fill(0, index.flatten(), True)
    return torch.where(named & (norms > most), table * (most / (norms + 1e-7)), table)


def _vector_norm(
    x: torch.Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """The root is kept away from 0, where torch's gradient is 0 and a root's is not finite."""
    if ord != 2 or x.is_complex():
        return decomposition_table[aten.linalg_vector_norm.default](x, ord, dim, keepdim, dtype=dtype)
    wide = x.to(torch.promote_types(dtype or x.dtype, torch.float32))
    squares = (wide * wide).sum(dim, keepdim)
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt()).to(dtype or x.dtype)


_OURS: dict[Any, Callable[..., Any]] = {
    aten.linalg_vector_norm.default: _vector_norm,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten.embedding_renorm.default: _renorm,
}


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """That of a `_foreach_` operator takes the `nth` of its arguments."""
    if not isinstance(op, torch._ops.OpOverload):
        return None
    if op.namespace == "aten" and op._opname.startswith("_foreach_"):
        name = op._opname.removeprefix("_foreach_")
        packed = name.startswith("addc") and op._overloadname == "Tensor"  # its factors are one tensor
        return None if packed else _FOR_EACH.get(name) or getattr(torch, name, None)
    return _OURS.get(op) or decomposition_table.get(op) or (op.decompose if op._can_decompose() else None)


def nth(args: Sequence[Any], n: int) -> list[Any]:
    return [x[n] if isinstance(x, list | tuple) else x for x in args]
