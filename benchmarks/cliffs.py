"""Single pieces of work that are easy to be slow at, and three larger ones, beside torch's best form of each.

python -m benchmarks.run --rows cliffs --dtypes float32
"""

import torch
import torch.nn.functional as F

import tdsl
from benchmarks.workloads import Workload, matrices, normal, torch_gradient, with_gradient
from tdsl import nn

TARGET = 0.9


def _row(name, make, ours, theirs, kind="memory", **more):
    return Workload(name, kind, None, TARGET, make, ours, theirs, None, **more)


def _layer(name, function, *shapes, **options):
    """Contiguous arguments and results, so a layout of its own costs either side its copies."""
    ours, theirs = (getattr(module, function) for module in (nn, F))
    make = matrices(*shapes, scale=0.1)
    return _row(name, make, lambda *x: ours(*x, **options), lambda *x: theirs(*x, **options), "compute")


def _elementwise(name, count):
    def make(dtype, times):
        return [normal(2048 * times, 1024, dtype=dtype).abs() for _ in range(count)]

    return _row(name, make, lambda *x: getattr(tdsl, name)(*x), lambda *x: getattr(torch, name)(*x))


def _segments(dtype, times):
    return normal(200_000 * times, 64, dtype=dtype), torch.randint(4096, (200_000 * times,)).sort().values


def _labelled(dtype, times):
    x, weight = matrices((2048, 576), (49152, 576), scale=0.04)(dtype, times)
    return x, weight, torch.randint(len(weight), (len(x),)), torch.ones((), dtype=dtype)


def _experts(dtype, times):
    tokens = 4096 * times
    ends = torch.cat([torch.randint(tokens, (15,)).sort().values, torch.tensor([tokens])]).int()
    x, up, down = matrices((tokens, 512), (16, 512, 1024), (16, 1024, 512), scale=0.04)(dtype, 1)
    return x, up, down, ends, normal(tokens, 512, dtype=dtype)


def _mixture(x, up, down, ends):
    return nn.grouped_mm(nn.silu(nn.grouped_mm(x, up, offs=ends)), down, offs=ends)


def _torch_mixture(x, up, down, ends):
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([F.silu(part @ a) @ b for part, a, b in zip(parts, up.unbind(), down.unbind())])


def _states(dtype, times):
    x, pace, b, c = (normal(512, 2 * times, width, dtype=dtype) for width in (768, 768, 16, 16))
    rates = -normal(768, 16, dtype=dtype).abs()
    return x, pace.abs() / 4, b, c, rates, normal(*x.shape, dtype=dtype)


def _selective_step(xp, rates, h, x, pace, b, c):
    h = xp.exp(pace[..., None] * rates) * h + (pace * x)[..., None] * b[:, None]
    return h, (h * c[:, None]).sum(-1)


def _selective(x, pace, b, c, rates):
    start = tdsl.zeros((x.shape[1], *rates.shape), x.dtype)
    return tdsl.scan(lambda h, now: _selective_step(tdsl, rates, h, *now), start, (x, pace, b, c))[1]


def _torch_selective(x, pace, b, c, rates):
    h, ys = x.new_zeros(x.shape[1], *rates.shape), []
    for now in zip(*(one.unbind() for one in (x, pace, b, c))):
        h, y = _selective_step(torch, rates, h, *now)
        ys.append(y)
    return torch.stack(ys)


_IMAGE = (8, 64, 56, 56)

# fmt: off
CLIFFS = [
    _layer("depthwise 3×3", "conv2d", (8, 144, 56, 56), (144, 1, 3, 3), padding=1, groups=144),
    _layer("depthwise 5×5, stride 2", "conv2d", (8, 240, 28, 28), (240, 1, 5, 5), padding=2, stride=2,
           groups=240),
    _layer("depthwise 7×7", "conv2d", (8, 384, 14, 14), (384, 1, 7, 7), padding=3, groups=384),
    _layer("7×7 stem, stride 2", "conv2d", (8, 3, 224, 224), (64, 3, 7, 7), padding=3, stride=2),
    _layer("3×3, stride 2", "conv2d", _IMAGE, (128, 64, 3, 3), padding=1, stride=2),
    _layer("grouped 3×3", "conv2d", (8, 256, 28, 28), (256, 8, 3, 3), padding=1, groups=32),
    _layer("3×3", "conv2d", _IMAGE, (64, 64, 3, 3), padding=1),
    _layer("3×3, 7×7 pixels", "conv2d", (8, 512, 7, 7), (512, 512, 3, 3), padding=1),
    _layer("1×1", "conv2d", _IMAGE, (256, 64, 1, 1)),
    _layer("transposed 4×4, stride 2", "conv_transpose2d", (8, 128, 28, 28), (128, 64, 4, 4), padding=1,
           stride=2),
    _layer("3×3×3", "conv3d", (2, 32, 16, 32, 32), (64, 32, 3, 3, 3), padding=1),
    _layer("max pooling", "max_pool2d", (8, 64, 112, 112), kernel_size=3, stride=2, padding=1),
    _row(
        "3×3 with gradient", matrices(_IMAGE, (64, 64, 3, 3), _IMAGE, scale=0.1),
        lambda *x: with_gradient(tdsl, lambda x, w: nn.conv2d(x, w, padding=1), *x),
        torch_gradient(lambda x, w: F.conv2d(x, w, padding=1), 0, 1), "compute",
    ),
    _row("top_k, k = 50", matrices((64, 50_000)), lambda x: tdsl.top_k(x, 50)[0], lambda x: x.topk(50)[0]),
    _row(
        "a transposed input", lambda dtype, times: [normal(2048, 2048 * times, dtype=dtype).T],
        lambda x: (x * x).sum(-1), lambda x: (x * x).sum(-1),
    ),
    _row(  # each draws other numbers, so only a bound on them is checked here
        "random.normal", matrices((2048, 1024)),
        lambda x: x + 1e-4 * tdsl.random.normal(tdsl.random.key(0), x.shape, x.dtype),
        lambda x: torch.add(x, torch.randn_like(x), alpha=1e-4),
    ),
    _elementwise("atan", 1),
    _elementwise("pow", 2),
    _row(
        "reversed cumsum", matrices((2048, 2048)),
        lambda x: tdsl.cumsum(x[:, ::-1], axis=1)[:, ::-1], lambda x: x.flip(1).cumsum(1).flip(1),
    ),
    _row(
        "segment sum", _segments,
        lambda x, i: tdsl.zeros((4096, 64), x.dtype).at[i].add(x),
        lambda x, i: x.new_zeros(4096, 64).index_add_(0, i, x),
    ),
    _row(
        "linear + cross-entropy with gradient", _labelled,
        lambda x, w, y, g: with_gradient(tdsl, lambda x, w: nn.cross_entropy(x @ w.T, y), x, w, g),
        torch_gradient(lambda x, w, y: F.cross_entropy(x @ w.T, y), 0, 1), "compute",
    ),
    _row(  # torch.compile would have to read the offsets, as it would unroll the scan
        "16 experts with gradient", _experts,
        lambda x, up, down, ends, g: with_gradient(tdsl, lambda *w: _mixture(*w, ends), x, up, down, g),
        torch_gradient(_torch_mixture, 0, 1, 2), "loop",
    ),
    _row(
        "selective scan with gradient", _states,
        lambda *x: with_gradient(tdsl, _selective, *x), torch_gradient(_torch_selective, *range(5)), "loop",
    ),
]
# fmt: on
