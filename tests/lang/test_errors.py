"""Mistakes get the matching error, at the user's line, with a way forward."""

import math
import operator

import numpy as np
import pytest
import torch

import tdsl
from tdsl import DTypeError, ShapeError, TraceError, nn
from tdsl.lang import trace

B, D, H = tdsl.dims("B D H")

# x is float32[B, D], w is float32[H, D], s is float32[3, 4] and i is int8[3].
MISTAKES = [
    (lambda x, w, s, i: x + w, ShapeError, r"B is not H.*float32\[B, D\]  \(argument x\).*\(argument w\)"),
    (lambda x, w, s, i: x @ w, ShapeError, r"inner sizes, but D is not H.*w\.T would fit"),
    (lambda x, w, s, i: s + i, ShapeError, "4 is not 3"),
    (lambda x, w, s, i: s.sum(2), ShapeError, "axis 2 is out of range"),
    (lambda x, w, s, i: s.sum((0, -2)), ShapeError, "one axis twice"),
    (lambda x, w, s, i: s.sum(0.5), ShapeError, "must be an integer"),
    (lambda x, w, s, i: s[:0].max(), ShapeError, "no elements"),
    (lambda x, w, s, i: s.reshape(5, -1), ShapeError, "cannot reshape"),
    (lambda x, w, s, i: s.reshape(-1, -1), ShapeError, "only one size"),
    (lambda x, w, s, i: x.reshape(B, D / 2, 2), ShapeError, "use //"),
    (lambda x, w, s, i: tdsl.zeros(-D - 1), ShapeError, "cannot be negative"),
    (lambda x, w, s, i: tdsl.zeros(tdsl.dim("Z")), ShapeError, "Z has no value"),
    (lambda x, w, s, i: tdsl.concat([x, w], axis=1), ShapeError, "B is not H"),
    (lambda x, w, s, i: tdsl.concat([]), ShapeError, "at least one"),
    (lambda x, w, s, i: tdsl.stack([s, i]), ShapeError, "one rank"),
    (lambda x, w, s, i: tdsl.split(s, 2), ShapeError, "2 equal parts"),
    (lambda x, w, s, i: tdsl.squeeze(s, 0), ShapeError, "not 1"),
    (lambda x, w, s, i: tdsl.broadcast_to(s, (4,)), ShapeError, "fewer axes"),
    (lambda x, w, s, i: tdsl.pad(s, (1, 2, 3)), ShapeError, "pad_width"),
    (lambda x, w, s, i: tdsl.einsum("ij,jk->ik", x, w), ShapeError, "'j', but D is not H"),
    (lambda x, w, s, i: tdsl.einsum("ijk", x), ShapeError, "labels 3 axes"),
    (lambda x, w, s, i: tdsl.einsum("ij->k", x), ShapeError, "label of the result"),
    (lambda x, w, s, i: tdsl.top_k(s, 5), ShapeError, "cannot take 5"),
    (lambda x, w, s, i: tdsl.arange(i[0]), ShapeError, r"tdsl\.arange\(n\)"),
    (lambda x, w, s, i: tdsl.asarray([[1], [2, 3]]), ShapeError, "do not make a tensor"),
    (lambda x, w, s, i: s[0, 0, 0], ShapeError, "too many"),
    (lambda x, w, s, i: s[::0], ShapeError, "step"),
    (lambda x, w, s, i: s.at[0].set(i), ShapeError, "3 is not 4"),
    (lambda x, w, s, i: s[(None,) * 15], ShapeError, "16 axes, not 17"),
    (lambda x, w, s, i: nn.linear(x, w.T), ShapeError, r"\[out, in\]"),
    (lambda x, w, s, i: nn.layer_norm(s, 3), ShapeError, r"ends in \[3\]"),
    (lambda x, w, s, i: nn.cross_entropy(s.T, i), ShapeError, "axis 1 of the input"),
    (lambda x, w, s, i: nn.one_hot(i), ShapeError, "num_classes"),
    (lambda x, w, s, i: s & s, DTypeError, "bitwise_and takes bool or int"),
    (lambda x, w, s, i: -(s > 0), DTypeError, "Use ~"),
    (lambda x, w, s, i: i + 300, DTypeError, "300 does not fit in int8"),
    (lambda x, w, s, i: s[s], DTypeError, "an index takes int"),
    (lambda x, w, s, i: i.at[0].set(0.5), DTypeError, "cannot put 0.5"),
    (lambda x, w, s, i: s.astype("float8"), DTypeError, "The dtypes are"),
    (lambda x, w, s, i: s * 1j, DTypeError, "complex numbers"),
    (lambda x, w, s, i: tdsl.require(s, "why"), DTypeError, "takes bool"),
    (lambda x, w, s, i: s if s.sum() > 0 else x, TraceError, r"tdsl\.where or tdsl\.cond"),
    (lambda x, w, s, i: s if B > 2 else x, TraceError, "whether B > 2"),
    (lambda x, w, s, i: s if B == H else x, TraceError, "whether B == H"),
    (lambda x, w, s, i: s / math.sqrt(D), TraceError, "sqrt"),
    (lambda x, w, s, i: range(B), TraceError, "scan"),
    (lambda x, w, s, i: np.exp(s), TraceError, "not those of math or NumPy"),
    (lambda x, w, s, i: torch.cumsum(s, 0), TraceError, "torch's cumsum"),
    (lambda x, w, s, i: s.view(12), TraceError, r"x\.reshape"),
    (lambda x, w, s, i: s.exp(), TraceError, r"tdsl\.exp\(x\)"),
    (lambda x, w, s, i: s.size(0), TraceError, r"x\.shape\[0\]"),
    (lambda x, w, s, i: operator.setitem(s, 0, 1), TraceError, r"x\.at\[index\]\.set"),
    (lambda x, w, s, i: s.transpose(0, 1), TraceError, r"tdsl\.swapaxes\(x, 0, 1\)"),
    (lambda x, w, s, i: s[None].transpose(-2, -1), TraceError, "swapaxes"),
    (lambda x, w, s, i: s.sum(dim=0), TraceError, "'dim'.*axis"),
    (lambda x, w, s, i: s[s > 0], TraceError, "not supported yet"),
    (lambda x, w, s, i: s + "a", TraceError, "expected a tensor or a number"),
    (lambda x, w, s, i: s + torch.randn(4), TraceError, "draw only once"),
    (lambda x, w, s, i: np.sum(s), TraceError, "'out'"),
    (lambda x, w, s, i: s * 10**400, DTypeError, "does not fit in float32"),
    (lambda x, w, s, i: tdsl.zeros((2**40, 2**40)), ShapeError, r"2\*\*56 elements"),
    (lambda x, w, s, i: s + None, TraceError, "expected a tensor or a number"),
    (lambda x, w, s, i: x.size(0), TraceError, "x.size is the number"),
    (lambda x, w, s, i: torch.arange(D), TraceError, "symbolic size is used as a number"),
    (lambda x, w, s, i: np.sqrt(D), TraceError, r"Use tdsl's functions on it \(sqrt"),
    (lambda x, w, s, i: len(x), TraceError, r"For len\(x\)"),
    (lambda x, w, s, i: min(B, 2), TraceError, r"tdsl\.minimum"),
    (lambda x, w, s, i: tdsl.cat([x, x]), TraceError, r"tdsl\.concat"),
    (lambda x, w, s, i: tdsl.softmax(x), TraceError, r"tdsl\.nn\.softmax\(input, dim\)"),
    (lambda x, w, s, i: nn.sigmoid(x), TraceError, r"tdsl\.sigmoid\(x\)"),
    (lambda x, w, s, i: nn.LayerNorm(4), TraceError, r"tdsl\.nn\.layer_norm\(input, normalized_shape\)"),
    (lambda x, w, s, i: x.pow(2), TraceError, r"tdsl\.pow\(x1, x2\)"),
    (lambda x, w, s, i: x.at[0].mul(2), TraceError, r"has no \.mul.*\.add\(value\)"),
    (lambda x, w, s, i: nn.dropout(x, 0.1, i), TraceError, "key=key"),
    (lambda x, w, s, i: nn.cross_entropy(s, i, None, True), TraceError, "size_average"),
    (lambda x, w, s, i: tdsl.zeros(B, D), DTypeError, "shape as one tuple"),
    (lambda x, w, s, i: tdsl.max(x, 0.0), ShapeError, r"tdsl\.maximum"),
    (lambda x, w, s, i: nn.rms_norm(s, s[0]), ShapeError, "normalized_shape, not a tensor"),
    (lambda x, w, s, i: tdsl.broadcast_shapes(x.shape, w.shape), ShapeError, "broadcast_shapes.*B is not H"),
    (lambda x, w, s, i: nn.scaled_dot_product_attention(x[:, None], w[:, None], w), ShapeError, "enable_gqa"),
]  # fmt: skip
SPECS = (tdsl.float32[B, D], tdsl.float32[H, D], tdsl.float32[3, 4], tdsl.int8[3])


@pytest.mark.parametrize(("mistake", "error", "pattern"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_reported_at_its_line(mistake, error, pattern):
    with pytest.raises(error, match=f"(?s){pattern}") as caught:
        tdsl.jit(mistake, specs=SPECS).trace(*SPECS)
    first, quoted, *_ = str(caught.value).splitlines()
    assert first.startswith(f"{__file__}:{mistake.__code__.co_firstlineno}: ")
    assert quoted.startswith("    (lambda x, w, s, i:")


def test_a_tensor_that_escapes_its_trace_is_refused():
    kept = []
    tdsl.jit(lambda x: kept.append(x * 2)).trace(torch.ones(2))
    with pytest.raises(TraceError, match="outside the jitted function"):
        kept[0] + 1
    with pytest.raises(TraceError, match="outside the jitted function"):
        tdsl.exp(kept[0])
    with pytest.raises(TraceError, match="escaped"):
        tdsl.jit(lambda x: x + kept[0]).trace(torch.ones(2))


def test_an_endless_loop_stops_at_the_limit_on_operations(monkeypatch):
    monkeypatch.setattr(trace, "MAX_VALUES", 1000)

    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(TraceError, match=r"(?s)more than 1,000 operations.*tdsl\.scan"):
        tdsl.jit(endless).trace(torch.ones(2))


@pytest.mark.parametrize("function", [lambda x: {x}, lambda x: x.at[0], lambda x: (y for y in [x])])
def test_a_result_that_could_hide_a_traced_tensor_is_refused(function):
    with pytest.raises(TraceError, match="cannot return"):
        tdsl.jit(function).trace(torch.ones(2))


def test_a_list_that_contains_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(TraceError, match="contains itself"):
        tdsl.jit(lambda x: x)(endless)
