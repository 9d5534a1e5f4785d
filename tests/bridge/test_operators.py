"""The rules for ATen's operators, where torch's samples found a fault or do not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from bridge.compiling import KEEPS_CHECKS, agrees, compiled

aten = torch.ops.aten
NAN, INF = math.nan, math.inf


def floats(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_()


def ints(*values):
    return torch.tensor(values)


def tied():
    return torch.tensor([[1, NAN, -0.0, 1, INF, 0, NAN, -INF, 1, 3e38, -2, -2]]).requires_grad_()


def bags(table, index, weights):
    offsets = torch.arange(4, device=index.device) ** 2 // 2
    summed = F.embedding_bag(index, table, offsets, mode="sum", per_sample_weights=weights, padding_idx=2)
    return summed, *(
        F.embedding_bag(index, table, offsets, mode=mode, padding_idx=1) for mode in ("mean", "max")
    )


def medians(x):
    return x.median(1), x.nanmedian(1), x[:, 7:].median(1, True), x.nanmedian(), x[:, 7:].median(), x.median()


def histograms(x):
    """The values lie on the edges of bins."""
    return (
        torch.histc(x, 30, -1, 2),
        torch.histc(x, 7, 0.1, 0.8),
        torch.histc(x, 60),
        torch.histc(x * 0 + 3, 4),
    )


def special(x):
    return x.erfc(), (x / 8).erfinv(), x.lgamma(), x.digamma()


def lists(a, b):
    xs = torch._foreach_addcdiv([a, b], [a, b], torch._foreach_exp([a, b]), [0.5, 2])
    torch._foreach_lerp_(xs, torch._foreach_pow(2.0, [a, b]), 0.25)
    torch._foreach_mul_(xs, a.sum())
    return torch._foreach_maximum(xs, 0.5), torch._foreach_norm(xs)


def scatters(x, index, new):
    kinds = [("amax", True), ("amin", False), ("prod", False), ("mean", False)]
    return [x.scatter_reduce(0, index, new, kind, include_self=own) for kind, own in kinds]


#: These run as kernels.
KERNELS = {
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, "bilinear", "reflection", False),
        floats(2, 3, 4, 5),
        floats(2, 3, 2, 2),
    ),
    "pads": (
        lambda x: F.pad(F.pad(x, (2, -1), "reflect"), (1, 3), "replicate"),
        floats(2, 3, 4),
    ),
    "bags": (bags, floats(5, 3), ints(1, 2, 4, 4, 0, 1), floats(6)),
    "sort": (
        lambda x: (x.sort(descending=True, stable=True), x.repeat(2, 9).T.sort(dim=0, stable=True)),
        tied(),
    ),
    "topk": (
        lambda x: (x.topk(12), x.topk(9, largest=False), x.topk(2, largest=False), x.kthvalue(10)),
        floats(2, 1100),
    ),
    "histc": (histograms, torch.arange(-30, 31) / 10),
    "scatters": (scatters, floats(40, 3), ints([0, 3], [0, 1], [2, 3]), floats(3, 2)),
    "special": (
        special,
        torch.tensor([-INF, -8, -2.5, -1, -0.0, 0, 1e-6, 0.4, 1, 2, 7.99, 8, 1e30, INF, NAN]),
    ),
}
#: These only check a rule, for which the NumPy back end is enough.
RULES = {
    "a piece that nothing reads": (lambda x: x.chunk(3, 1)[1] + x.split([1, 3, 2], 1)[2], floats(2, 6)),
    "the inverse root": (lambda x: x**-0.5, torch.tensor([-INF, -0.0, 4])),
    "a number out of range": (lambda x: (x == -1, x < 300), ints(0, 100, 255).byte()),
    "bits": (lambda x: (x.view(torch.uint8) + 1).view(torch.int16) + 1, floats(2, 3).detach()),
    "pooled NaNs": (
        lambda x: (F.max_pool2d(x, 2, return_indices=True), F.adaptive_max_pool2d(x, 1, True)),
        tied().detach().reshape(1, 2, 6)[..., [1, 0]],
    ),
    "named results": (lambda x: (*torch.std_mean(x), *x.detach().aminmax(), F.logsigmoid(x)), floats(3, 4)),
    "nll_loss": (lambda x, y: F.nll_loss(x, y, ignore_index=1), floats(3, 4), ints(3, 1, 0)),
    "a list that is changed": (
        lambda x, i: aten._unsafe_masked_index(x, i < 3, [i], 2.0),
        floats(3),
        ints(0, 7, 2),
    ),
    "whole numbers in linspace": (lambda x: x + torch.linspace(4.3, -3, 50, dtype=x.dtype), ints(1)),
    "linspace between tensors": (lambda x: torch.linspace(x, -3, 50, dtype=torch.int64), torch.tensor(4.3)),
    "as_strided of a transpose": (lambda x: (x.T * 2).as_strided((2, 2), (1, 3), 1) + 1, floats(3, 4)),
    "the least": (lambda x: x.topk(2, largest=False), torch.tensor([NAN, INF, torch.finfo().max])),
    "running extremes": (lambda x: (x.cummax(1), x.flip(1)[:, 6:].cummin(1)), tied()),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), floats(5, 2)),
    "long prefixes": (lambda x: (x.logcumsumexp(0), x.round().cummax(0), x.T.cummin(1)), floats(150, 2)),
    "searches": (
        lambda t, x: (torch.searchsorted(t, x), torch.bucketize(x, t[0], right=True)),
        torch.tensor([[-2, 0, 1, 1, INF]]),
        tied().detach(),
    ),
    "repeats": (lambda x, n: x.repeat_interleave(n, output_size=5), floats(3), ints(2, 0, 3)),
    "medians": (medians, tied()),
    "medians of only NaN": (
        lambda x: (x.median(1), x.nanmedian(1).values, x.nanmedian()),
        torch.full((2, 8), NAN),
    ),
    "isin": (
        lambda x, y: (torch.isin(x, y), torch.isin(y, x, invert=True)),
        tied().detach(),
        torch.arange(50),
    ),
    "bags of NaN": (
        lambda table, index: F.embedding_bag(index, table, mode="max"),
        tied().detach().reshape(6, 2).requires_grad_(),
        ints([0, 2, 3], [3, 0, 1], [1, 4, 0]),
    ),
    "take and put": (lambda x, i: x.put(i, x.take(i), accumulate=True), floats(2, 3), ints(-1, 2, 5)),
    "values under a mask": (
        lambda x, m, v: (aten.index_put(x, [None, m], v, True), aten.index_put(x, [None, m], v[:1])),
        floats(2, 2, 3, 4).detach(),
        ints([1, 0, 1], [0, 1, 0]).bool(),
        floats(3, 4).detach(),
    ),
    "masked_scatter": (lambda x, y: x.masked_scatter(x > 0, y), floats(2, 3), floats(7)),
    "adaptive_max_pool": (lambda x: F.adaptive_max_pool2d(x.round(), (3, 2), True), floats(2, 5, 7)),
    "antialias": (lambda x: F.interpolate(x, (3, 9), mode="bicubic", antialias=True), floats(1, 2, 8, 5)),
    "bicubic grid": (
        lambda x, grid: F.grid_sample(x, grid, "bicubic", "border", True),
        floats(1, 2, 4, 5),
        floats(1, 3, 2, 2),
    ),
    "renormalised rows": (lambda x, i: F.embedding(i, x, max_norm=1.5), floats(4, 3).detach(), ints(0, 2, 2)),
    "no distances": (lambda a, b: torch.cdist(a, b, 1).sum(), floats(0, 4, 5), floats(3, 5)),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), floats(3, 4), floats(3, 1)),
    "cdist": (lambda a, b: torch.cdist(a, b, 1.5) + torch.cdist(a, b, INF), floats(3, 4), floats(2, 4)),
    "lists": (lists, floats(2, 3).detach(), floats(4).detach()),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_agree_with_eager(name, backend, device):
    function, *args = KERNELS[name]
    agrees(function, *(x.to(device) for x in args), backend=backend)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_agrees_with_eager(name):
    agrees(*RULES[name])


def test_rules_take_symbolic_sizes():
    def function(x):
        return F.adaptive_max_pool2d(F.group_norm(x, 2), (2, 3))

    ours = compiled(function, dynamic=True)
    for shape in ((3, 4, 5, 7), (2, 4, 9, 6)):
        agrees(function, floats(*shape), using=ours)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_encoder_layer_of_inference_is_taken_apart(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0, activation, batch_first=True, norm_first=norm_first)
    padding, causal = torch.arange(5) > ints([2], [4]), torch.ones(5, 5).bool().triu(1)
    with torch.no_grad():
        for x in layer.eval().parameters():
            x.normal_(0, 0.5)
        agrees(layer, floats(2, 5, 8).detach(), causal if norm_first else None, padding)


def test_erfc_keeps_its_digits_in_the_tail():
    x = torch.linspace(-1, 9, 200)
    torch.testing.assert_close(compiled(torch.erfc)(x), x.erfc(), rtol=5e-6, atol=0)


def test_a_cast_to_integers_sees_what_eager_rounded():
    agrees(lambda x: (x * 10).long(), torch.tensor([0.3, 0.7, 0.9], dtype=torch.bfloat16))


def test_the_lstm_cell_of_a_gpu_agrees_with_that_of_a_cpu():
    """Eager has no such operator on a CPU, so the backward is called by hand."""
    cell, x, h, c, g = torch.nn.LSTMCell(3, 4), floats(2, 3), floats(2, 4), floats(4, 2).T, floats(2, 4).cos()

    def fused(xs, hs, c, g, *biases):
        y, new, saved = aten._thnn_fused_lstm_cell(xs, hs, c, *biases)
        return y, new, *aten._thnn_fused_lstm_cell_backward_impl(g, g * 2, c, new, saved, True)[1:]

    results = cell(x, (h, c))
    wanted = *results, *torch.autograd.grad(results, (c, cell.bias_hh), (g, g * 2))
    given = x @ cell.weight_ih.T, h @ cell.weight_hh.T, c, g, cell.bias_ih, cell.bias_hh
    torch.testing.assert_close(compiled(fused)(*(x.detach() for x in given)), wanted)


def test_multinomial_follows_its_weights_and_checks_them():
    draw, weights = compiled(lambda p: p.multinomial(1)), torch.tensor([1.0, 0, 3]).expand(4000, 3)
    counts = draw(weights).flatten().bincount(minlength=3)
    assert counts[1] == 0 and abs(counts[0] - 1000) < 140
    for bad in (-weights, weights * 0, weights / weights):
        with pytest.raises(RuntimeError, match="probabilit"):
            draw(bad[:1].expand(4000, 3))


def test_multinomial_draws_several_with_and_without_replacement():
    weights = torch.tensor([1.0, 0, 3, 0])
    counts = compiled(lambda p: p.multinomial(4000, replacement=True))(weights).bincount(minlength=4)
    assert counts[[1, 3]].tolist() == [0, 0] and abs(counts[0] - 1000) < 140
    pairs = compiled(lambda p: p.multinomial(2))(weights.expand(4000, 4))
    assert (pairs.sort().values == torch.tensor([0, 2])).all() and abs((pairs[:, 0] == 0).sum() - 1000) < 140


#: Each takes a 3 by 3 matrix and two indices. The second number is the least index that it allows.
INDEXED = {
    "index": (lambda x, i: x[:, i], -3),
    "index_put": (lambda x, i: x.index_put((i,), x[:2]), -3),
    "index_select": (lambda x, i: x.index_select(1, i), 0),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), 0),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2]), 0),
    "index_fill": (lambda x, i: x.index_fill(0, i, 2), -3),
    "index_reduce": (lambda x, i: x.index_reduce(0, i, x[:2], "amax"), 0),
    "gather": (lambda x, i: x.gather(0, i[None]), 0),
    "scatter": (lambda x, i: x.scatter(0, i[None], 2), 0),
    "take": (lambda x, i: x[0].take(i), -3),
    "put": (lambda x, i: x[0].put(i, x[1, :2]), -3),
    "embedding": (lambda x, i: F.embedding(i, x), 0),
    "embedding_bag": (lambda x, i: F.embedding_bag(i[None], x), 0),
    "cross_entropy": (lambda x, i: F.cross_entropy(x[:2], i), 0),
    "weighted nll_loss": (lambda x, i: F.nll_loss(x[:2], i, x[2]), 0),
    "multi_margin_loss": (lambda x, i: F.multi_margin_loss(x[:2], i), 0),
    "max_unpool": (lambda x, i: F.max_unpool1d(x[:1, :2], i[None], 2, 1), 0),
    "one_hot": (lambda x, i: F.one_hot(i, 3), 0),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", INDEXED)
def test_an_index_is_bad_where_eager_finds_it_so(name):
    if name == "one_hot" and not KEEPS_CHECKS:
        pytest.skip("torch drops the check")
    function, least = INDEXED[name]
    ours, x = compiled(function), floats(3, 3).detach()
    agrees(function, x, ints(least, 2), using=ours)
    for bad in (3, least - 1):
        for one in (function, ours):
            with pytest.raises((IndexError, RuntimeError)):
                one(x, ints(0, bad))
