"""Rules for the gates of an LSTM cell, which are one operator on a GPU, and for their gradient."""

from __future__ import annotations

from typing import Any

from tdsl import lang
from tdsl.aten.rules import rule
from tdsl.ir import prims
from tdsl.lang.tensor import Tensor


def _gates(x: Tensor, state: Tensor) -> list[Tensor]:
    width = state.node.shape[1]
    return [Tensor(prims.slice_axis(x.node, 1, n * width, width)) for n in range(4)]


@rule("_thnn_fused_lstm_cell")
def _lstm(outs: Any, x: Tensor, h: Tensor, c: Tensor, x_bias: Any = None, h_bias: Any = None) -> Any:
    entry, forget, new, leave = _gates(x + h if x_bias is None else x + h + x_bias + h_bias, c)
    entry, forget, new, leave = lang.sigmoid(entry), lang.sigmoid(forget), lang.tanh(new), lang.sigmoid(leave)
    c = forget * c + entry * new
    return leave * lang.tanh(c), c, lang.concat([entry, forget, new, leave], 1)


@rule("_thnn_fused_lstm_cell_backward_impl")
def _lstm_backward(
    outs: Any, by_h: Any, by_c: Any, old: Tensor, c: Tensor, saved: Tensor, biased: bool
) -> Any:
    entry, forget, new, leave = _gates(saved, c)
    by_h, by_c = (lang.zeros_like(c) if g is None else g for g in (by_h, by_c))
    shown = lang.tanh(c)
    by_c = by_c + by_h * leave * (1 - shown * shown)
    by_entry, by_forget = by_c * new * (1 - entry) * entry, by_c * old * (1 - forget) * forget
    by_new, by_leave = by_c * entry * (1 - new * new), by_h * shown * (1 - leave) * leave
    by_gates = lang.concat([by_entry, by_forget, by_new, by_leave], 1)
    return by_gates, by_c * forget, lang.sum(by_gates, 0)
