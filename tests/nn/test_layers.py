"""Each function is called the same way on `tdsl.nn` and on `torch.nn.functional`."""

import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import FLOATS, assert_close, name_of, run, sample

import tdsl
from tdsl import nn

LABELS = np.array([[3, 0, -100, 1, 2], [1, 1, 3, 0, -100], [2, 2, 0, 1, 3]])
MASK = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 1]], bool)


def table(f, array):
    """tdsl takes a captured array on any device."""
    return torch.from_numpy(array) if f is F else array


# x and y are [3, 4, 5]; w is [5]; c is [4] and positive.
ROWWISE = {
    "activations": lambda f, x, y, w, c: (f.relu(x), f.leaky_relu(x), f.leaky_relu(x, 0.3), f.silu(x)),
    "gelu": lambda f, x, y, w, c: (f.gelu(x), f.gelu(x, approximate="tanh")),
    "softplus": lambda f, x, y, w, c: (f.softplus(x * 64), f.softplus(x, 2, 1)),
    "softmax": lambda f, x, y, w, c: (f.softmax(x * 64, -1), f.log_softmax(x, dim=2)),
    "layer_norm": lambda f, x, y, w, c: f.layer_norm(x, (5,), w, w),
    "rms_norm": lambda f, x, y, w, c: f.rms_norm(x, (5,), w, 1e-3),
    "normalize": lambda f, x, y, w, c: f.normalize(x, dim=-1),
}
OTHERS = {
    "linear": lambda f, x, y, w, c: (f.linear(x, y[0], c), f.linear(x, w)),
    "norms": lambda f, x, y, w, c: (f.layer_norm(x, (4, 5), eps=0.1), f.group_norm(x, 2, c, c)),
    "batch_norm": lambda f, x, y, w, c: (
        f.batch_norm(x, -c, c, c, c),
        f.batch_norm(x, None, None, training=True),
    ),
    "p-norms": lambda f, x, y, w, c: [f.normalize(z, p) for p in (1, 3, math.inf) for z in (x, x * 0)],
    "cosine": lambda f, x, y, w, c: (f.cosine_similarity(x, y), f.cosine_similarity(x, w * 0, dim=-1)),
    "mse": lambda f, x, y, w, c: [f.mse_loss(x, y, reduction=how) for how in ("mean", "sum", "none")],
    "weighted mse": lambda f, x, y, w, c: f.mse_loss(x, y, weight=y * y),
    "bce": lambda f, x, y, w, c: (
        f.binary_cross_entropy_with_logits(x * 32, f.softmax(y, 0)),
        f.binary_cross_entropy_with_logits(x, f.softmax(y, 0), w, reduction="sum", pos_weight=w * w),
    ),
    "cross_entropy": lambda f, x, y, w, c: [
        f.cross_entropy(x, table(f, LABELS), weight, reduction=how, label_smoothing=smoothing)
        for weight, how, smoothing in [
            (None, "mean", 0),
            (c, "mean", 0.25),
            (c, "none", 0),
            (None, "sum", 0.25),
        ]
    ],
    "one row": lambda f, x, y, w, c: f.cross_entropy(w, table(f, LABELS[0, 0, ...])),
    "soft targets": lambda f, x, y, w, c: f.cross_entropy(x, f.softmax(y, 1), c, label_smoothing=0.25),
    "embedding": lambda f, x, y, w, c: f.embedding(table(f, LABELS % 4), x[0]),
}
ATTENTION = {
    "plain": lambda f, x, y, w, c: f.scaled_dot_product_attention(x, y, x),
    "causal": lambda f, x, y, w, c: f.scaled_dot_product_attention(
        x[:, :3], y, x, is_causal=True, scale=0.25
    ),
    "masked": lambda f, x, y, w, c: f.scaled_dot_product_attention(x, y, x, table(f, MASK)),
    "biased": lambda f, x, y, w, c: f.scaled_dot_product_attention(x, y, x, y[..., :4]),
    "grouped": lambda f, x, y, w, c: f.scaled_dot_product_attention(
        x.reshape(1, 6, 2, 5), y[None], x[None], enable_gqa=True
    ),
}


def arguments(dtype):
    x, y, w, c = (sample(*shape, seed=i) for i, shape in enumerate([(3, 4, 5), (3, 4, 5), (5,), (4,)]))
    return [tensor.to(dtype) for tensor in (x, y, w, c.abs() + 0.5)]


def compare(cases, dtype, backend, device):
    args = arguments(dtype)
    function = tdsl.jit(lambda *a: {name: case(nn, *a) for name, case in cases.items()}, backend=backend)
    results = function(*(x.to(device) for x in args))
    for name, case in cases.items():
        expected = tdsl.tree_leaves(case(F, *(x.double() for x in args)))
        for actual, wanted in zip(tdsl.tree_leaves(results[name]), expected, strict=True):
            assert actual.dtype == dtype, name
            assert_close(actual, wanted, name)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_layers_agree_with_torch(dtype, backend, device):
    compare(ROWWISE, dtype, backend, device)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_every_option_means_what_it_does_in_torch(dtype):
    compare({**OTHERS, **ATTENTION} if dtype.itemsize > 2 else OTHERS, dtype, "numpy", "cpu")


def test_losses_and_attention_kernels_agree_with_torch(backend, device):
    compare({**OTHERS, **ATTENTION}, torch.float32, backend, device)


def test_gradients_agree_with_torch():
    for name, case in {**ROWWISE, **OTHERS, **ATTENTION}.items():
        if name == "batch_norm":
            case = lambda f, x, y, w, c: f.batch_norm(x, None, None, c, c, True)  # noqa: E731
        if name in ("bce", "cross_entropy", "soft targets"):  # torch has no gradient for their weights
            case = lambda f, x, y, w, c, case=case: case(f, x, y, *arguments(torch.float64)[2:])  # noqa: E731
        args = [x.requires_grad_() for x in arguments(torch.float64)]
        found = []
        for function in (
            tdsl.jit(lambda *a, case=case: case(nn, *a), backend="numpy"),
            lambda *a, case=case: case(F, *a),
        ):
            total = sum(
                (y * sample(*y.shape, dtype=y.dtype)).sum() for y in tdsl.tree_leaves(function(*args))
            )
            found.append(torch.autograd.grad(total, args, materialize_grads=True))
        torch.testing.assert_close(*found, msg=lambda text, name=name: f"{name}: {text}")


def test_gradients_at_kinks_are_torchs():
    for case in (
        lambda f, x: f.relu(x),
        lambda f, x: f.leaky_relu(x),
        lambda f, x: f.binary_cross_entropy_with_logits(x, x * 0),
    ):
        x = torch.zeros(2, requires_grad=True)
        ours = tdsl.jit(lambda x, case=case: case(nn, x), backend="numpy")(x)
        torch.testing.assert_close(
            torch.autograd.grad(ours.sum(), x), torch.autograd.grad(case(F, x).sum(), x)
        )


def test_the_padding_row_of_an_embedding_gets_no_gradient():
    table = torch.ones(3, 1, requires_grad=True)
    run(lambda i, w: nn.embedding(i, w, -1), torch.tensor([0, 2, 0]), table, backend="numpy").sum().backward()
    assert table.grad.tolist() == [[2], [0], [0]]


def test_an_embeddings_gradient_may_be_scaled_by_frequency():
    indices, table = torch.tensor([[2, 0], [2, 2]]), sample(3, 2).requires_grad_()

    def loss(table, functions):
        return (functions.embedding(indices, table, scale_grad_by_freq=True) ** 2).sum()

    found = tdsl.jit(lambda table: tdsl.grad(loss)(table, nn), backend="numpy")(table.detach())
    assert_close(found, torch.autograd.grad(loss(table, F), table)[0])


def test_one_hot_and_the_default_epsilon_agree_with_torch():
    labels = table(F, LABELS % 4)
    assert torch.equal(run(nn.one_hot, labels, 6, backend="numpy"), F.one_hot(labels, 6))
    for dtype in FLOATS:
        x = (sample(2, 8) * 1e-3).to(dtype)
        torch.testing.assert_close(run(nn.rms_norm, x, (8,), backend="numpy"), F.rms_norm(x, (8,)))


@pytest.mark.parametrize("label", [-1, 4])
def test_a_class_out_of_range_is_an_error(label, backend, device):
    for function in (nn.cross_entropy, lambda x, i: nn.embedding(i, x.T), lambda x, i: nn.one_hot(i, 4)):
        with pytest.raises(tdsl.CheckError, match="out of range"):
            run(function, sample(1, 4), torch.tensor([label]), backend=backend, device=device)


def test_arguments_come_in_torchs_order_with_its_defaults():
    names = ["embedding", "leaky_relu", "layer_norm", "rms_norm", "group_norm", "batch_norm", "cross_entropy"]
    for name in [*names, "binary_cross_entropy_with_logits", "mse_loss", "log_softmax"]:
        theirs = inspect.signature(getattr(F, name)).parameters
        ours = [p for p in inspect.signature(getattr(nn, name)).parameters.values() if p.name != "axis"]
        assert [p.default for p in ours] == [theirs[p.name].default for p in ours], name
        positional = [p.name for p in ours if p.kind is not p.KEYWORD_ONLY]
        kept = [name for name in theirs if name not in ("size_average", "reduce")]
        assert positional == kept[: len(positional)], name
