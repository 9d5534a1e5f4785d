"""The benchmark's programs: for each, tdsl in plain operations, and torch and JAX in their best forms.

`scale` multiplies a leading size, so that a GPU's data leave its cache.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import tdsl


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str  # memory, compute, loop or model
    kernels: int | None  # the most that it may take
    target: float  # on a CPU, the fastest peer's time over tdsl's
    make: Callable  # (dtype, scale) -> arguments
    tdsl: Callable
    torch: Callable
    jax: Callable  # gets the module first, so that this file does not need it
    flops: Callable | None = None  # of the arguments
    donate: tuple = ()


def normal(*shape, dtype, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def matrices(*shapes, scale=1.0):
    """Arguments of these shapes; the first grows."""

    def make(dtype, times=1):
        (rows, *rest), *others = shapes
        grown = [(rows * times, *rest) if shape == shapes[0] else shape for shape in (shapes[0], *others)]
        return [normal(*shape, dtype=dtype, scale=scale if n else 1) for n, shape in enumerate(grown)]

    return make


def torch_gradient(function, *positions):
    """The gradients for some arguments, given the cotangent as the last argument."""

    def gradient(*args):
        *args, cotangent = args

        def partial(*chosen):
            given = dict(zip(positions, chosen))
            return function(*(given.get(n, arg) for n, arg in enumerate(args)))

        if torch.compiler.is_compiling():
            out, pull = torch.func.vjp(partial, *(args[n] for n in positions))
            return out, *pull(cotangent)
        leaves = [args[n].detach().requires_grad_() for n in positions]
        out = partial(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, cotangent)

    return gradient


def with_gradient(module, function, *args):
    """For tdsl and JAX alike: the result, and the gradients of all arguments but the last, the cotangent."""
    out, pull = module.vjp(function, *args[:-1])
    return out, *pull(args[-1])


def gelu(x):
    return 0.5 * x * (1 + tdsl.erf(x * math.sqrt(0.5)))


def softmax(x):
    e = tdsl.exp(x - tdsl.max(x, axis=-1, keepdims=True))
    return e / tdsl.sum(e, axis=-1, keepdims=True)


def residual_rms_norm(x, r, w):
    h = x + r
    return h * tdsl.rsqrt(tdsl.mean(h * h, axis=-1, keepdims=True) + 1e-6) * w


def jax_rms_norm(jax, x, r, w):
    h = (x + r).astype("float32")
    return (h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * w).astype(x.dtype)


def layer_norm(x, w, b):
    centred = x - tdsl.mean(x, axis=-1, keepdims=True)
    return centred * tdsl.rsqrt(tdsl.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * w + b


def jax_layer_norm(jax):
    return lambda x, w, b: (jax.nn.standardize(x.astype("float32"), epsilon=1e-5) * w + b).astype(x.dtype)


def logits_and_labels(dtype, times=1):
    return [normal(256 * times, 50257, dtype=dtype), torch.randint(50257, (256 * times,))]


def cross_entropy(logits, labels):
    picked = tdsl.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    return tdsl.mean(tdsl.logsumexp(logits, axis=-1) - picked)


def jax_cross_entropy(jax, logits, labels):
    def loss(logits):
        picked = jax.numpy.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
        return (jax.nn.logsumexp(logits.astype("float32"), axis=-1) - picked).mean().astype(logits.dtype)

    return jax.value_and_grad(loss)(logits)


def torch_cross_entropy(logits, labels):
    return torch_gradient(F.cross_entropy, 0)(logits, labels, logits.new_ones(()))


def rotary(concatenate, x, cos, sin):
    half = x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def column_moments(x):
    mean = tdsl.mean(x, axis=0)
    return mean, tdsl.mean((x - mean) ** 2, axis=0)


def jax_column_moments(jax, x):
    wide = x.astype("float32")
    return wide.mean(0).astype(x.dtype), wide.var(0).astype(x.dtype)


def adamw_arguments(dtype, times=1):
    """Parameters in `dtype`, and their moments too, as torch keeps them."""
    shapes = [(times * (100 + 4 * n), 1010) for n in range(50)]
    params, grads, means = ([normal(*shape, dtype=dtype) for shape in shapes] for _ in range(3))
    return [params, means, [(0.5 + torch.rand(shape)).to(dtype) for shape in shapes], grads]


def adamw(sqrt, params, means, squares, grads):
    """The tenth step, with torch's defaults."""
    means = [0.9 * m + 0.1 * g for m, g in zip(means, grads)]
    squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, grads)]
    rate, unbias = 1e-3 / (1 - 0.9**10), 1 / math.sqrt(1 - 0.999**10)
    params = [
        p * (1 - 1e-5) - rate * m / (sqrt(v) * unbias + 1e-8) for p, m, v in zip(params, means, squares)
    ]
    return params, means, squares


def torch_adamw(params, means, squares, grads):
    if torch.compiler.is_compiling():
        for old, new in zip((params, means, squares), adamw(torch.sqrt, params, means, squares, grads)):
            torch._foreach_copy_(old, new)
    else:
        steps = [torch.full((), 10.0, device=params[0].device)] * len(params)
        options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 1e-2, "eps": 1e-8}
        torch._fused_adamw_(
            params, grads, means, squares, [], steps, amsgrad=False, maximize=False, **options
        )
    return params, means, squares


def attention(q, k, v, window=None):
    """Causal; with a window, also biased against distant keys."""
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    positions = tdsl.arange(q.shape[-2])
    distance = positions[:, None] - positions[None, :]
    if window is None:
        return softmax(tdsl.where(distance >= 0, scores, -tdsl.inf)) @ v
    biased = scores - 0.05 * distance.astype(tdsl.float32).astype(q.dtype)
    return softmax(tdsl.where((distance >= 0) & (distance < window), biased, -tdsl.inf)) @ v


def torch_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def torch_windowed(q, k, v):
    positions = torch.arange(q.shape[-2], device=q.device)
    distance = positions[:, None] - positions[None, :]
    bias = torch.where((distance >= 0) & (distance < 128), -0.05 * distance.to(q.dtype), -math.inf)
    return F.scaled_dot_product_attention(q, k, v, bias)


def jax_attention(jax, q, k, v, window=None):
    positions = jax.numpy.arange(q.shape[-2])
    distance = positions[:, None] - positions[None, :]
    scores = (q @ k.mT).astype("float32") / math.sqrt(q.shape[-1]) - (0.05 * distance if window else 0)
    seen = (distance >= 0) & (distance < (window or q.shape[-2]))
    return jax.nn.softmax(jax.numpy.where(seen, scores, -math.inf)).astype(q.dtype) @ v


def attention_flops(share):
    return lambda q, *_: 4 * share * q.numel() * q.shape[-2]


def convolution(module, x, w):
    convolve, pool = (module.conv2d, module.max_pool2d) if x.ndim == 4 else (module.conv3d, module.max_pool3d)
    return pool(module.relu(convolve(x, w, padding=1)), 2)


def jax_convolution(jax, x, w):
    ones, twos = (1,) * (x.ndim - 2), (1, 1) + (2,) * (x.ndim - 2)
    y = jax.nn.relu(jax.lax.conv(x, w, ones, "SAME"))
    return jax.lax.reduce_window(y, -math.inf, jax.lax.max, twos, twos, "VALID")


def convolution_flops(x, w):
    return 2 * w.numel() * x.numel() // x.shape[1]


def gaussian_sum(module, x, y):
    return module.exp(-0.5 * ((x[:, None] - y[None]) ** 2).sum(-1)).sum(1)


def torch_gaussian_sum(x, y):
    if torch.compiler.is_compiling():
        return gaussian_sum(torch, x, y)
    return torch.exp(-0.5 * torch.cdist(x.float(), y.float()) ** 2).sum(1).to(x.dtype)


def gru(module, sigmoid, scan, x, h, w_x, w_h, b_x, b_h):
    width = h.shape[-1]

    def step(h, x):
        from_x, from_h = x @ w_x.T + b_x, h @ w_h.T + b_h
        reset = sigmoid(from_x[:, :width] + from_h[:, :width])
        update = sigmoid(from_x[:, width : 2 * width] + from_h[:, width : 2 * width])
        new = module.tanh(from_x[:, 2 * width :] + reset * from_h[:, 2 * width :])
        h = new + update * (h - new)
        return h, h

    return scan(step, h, x)[1]


def tdsl_gru(*args):
    return gru(tdsl, tdsl.sigmoid, tdsl.scan, *args)


def jax_gru(jax, *args):
    return gru(jax.numpy, jax.nn.sigmoid, jax.lax.scan, *args)


def torch_gru(x, h, *weights):
    """What nn.GRU calls."""
    return torch.gru(x, h[None], list(weights), True, 1, 0.0, torch.is_grad_enabled(), False, False)[0]


def gru_arguments(dtype, times=1, cotangent=False):
    x, h = normal(128, 16 * times, 128, dtype=dtype), normal(16 * times, 128, dtype=dtype)
    weights = [normal(*shape, dtype=dtype, scale=0.08) for shape in [(384, 128)] * 2 + [(384,)] * 2]
    return [x, h, *weights, *([normal(*x.shape, dtype=dtype)] if cotangent else [])]


def gru_flops(times):
    return lambda x, *_: times * 2 * 2 * 384 * x.numel()


def recurrence(module, sigmoid, scan, x, gates):
    def step(h, inputs):
        keep = sigmoid(inputs[1])
        h = keep * h + (1 - keep) * inputs[0]
        return h, h

    return scan(step, module.zeros_like(x[0]), (x, gates))[1]


def torch_recurrence(x, gates):
    keep = torch.sigmoid(gates)
    new = (1 - keep) * x
    h, states = torch.zeros_like(x[0]), []
    for keep_now, new_now in zip(keep, new):
        states.append(h := torch.addcmul(new_now, keep_now, h))
    return torch.stack(states)


def matmul_flops(x, w, *_):
    return 2 * x.numel() * w.shape[1]


def _softmax_row(name, rows, columns):
    return Workload(
        name, "memory", 1, 1.7, matrices((rows, columns)),
        softmax,
        lambda x: torch.softmax(x, -1),
        lambda jax, x: jax.nn.softmax(x.astype("float32")).astype(x.dtype),
    )  # fmt: skip


def _linear_row(name, make):
    return Workload(
        name, "compute", 1, 1.15, make,
        lambda x, w, b: gelu(x @ w + b),
        lambda x, w, b: F.gelu(torch.addmm(b, x, w)),
        lambda jax, x, w, b: jax.nn.gelu(x @ w + b, approximate=False),
        matmul_flops,
    )  # fmt: skip


def _convolution_row(name, *shapes):
    return Workload(
        name, "compute", 4, 1.0, matrices(*shapes, scale=0.05),  # two of them put a GPU's channels last
        lambda x, w: convolution(tdsl.nn, x, w),
        lambda x, w: convolution(F, x, w),
        jax_convolution,
        convolution_flops,
    )  # fmt: skip


_HEADS = (1, 12, 1024, 64)

# fmt: off
WORKLOADS = [
    Workload(
        "bias + GELU", "memory", 1, 2.0, matrices((2048, 3072), (3072,)),
        lambda x, b: gelu(x + b),
        lambda x, b: F.gelu(x + b),
        lambda jax, x, b: jax.nn.gelu(x + b, approximate=False),
    ),
    _softmax_row("softmax", 4096, 1024),
    Workload(
        "residual + RMS norm", "memory", 1, 1.6, matrices((4096, 1024), (4096, 1024), (1024,)),
        residual_rms_norm,
        lambda x, r, w: F.rms_norm(x + r, w.shape, w, 1e-6),
        jax_rms_norm,
    ),
    _linear_row("matmul + bias + GELU", matrices((512, 768), (768, 3072), (3072,), scale=0.04)),
    Workload(
        "causal attention", "compute", 1, 1.1, matrices(*[_HEADS] * 3),
        attention, torch_attention, jax_attention, attention_flops(0.5),
    ),
    Workload(
        "matmul", "compute", 1, 0.95, matrices((512, 768), (768, 3072), scale=0.04),
        lambda x, w: x @ w, torch.matmul, lambda jax, x, w: x @ w, matmul_flops,
    ),
    _softmax_row("softmax, long rows", 32, 50257),
    Workload(
        "layer norm gradient", "memory", 2, 1.3, matrices((4096, 1024), (1024,), (1024,), (4096, 1024)),
        lambda *args: with_gradient(tdsl, layer_norm, *args)[1:],
        lambda *args: torch_gradient(lambda x, w, b: F.layer_norm(x, w.shape, w, b), 0, 1, 2)(*args)[1:],
        lambda jax, *args: with_gradient(jax, jax_layer_norm(jax), *args)[1:],
    ),
    Workload(
        "cross-entropy with gradient", "memory", 2, 1.7,
        logits_and_labels,
        tdsl.value_and_grad(cross_entropy), torch_cross_entropy, jax_cross_entropy,
    ),
    Workload(
        "rotary embedding", "memory", 1, 1.3, matrices((8, 12, 512, 64), (512, 32), (512, 32)),
        lambda *args: rotary(lambda parts, axis: tdsl.concat(parts, axis=axis), *args),
        lambda *args: rotary(torch.cat, *args),
        lambda jax, *args: rotary(jax.numpy.concatenate, *args),
    ),
    Workload(
        "column mean and variance", "memory", 2, 1.5, matrices((16384, 512)),
        column_moments, lambda x: torch.var_mean(x, 0, correction=0)[::-1], jax_column_moments,
    ),
    Workload(
        "transpose + scale", "memory", 1, 1.3, matrices((2048, 2048)),
        lambda x: x.T * 1.5, lambda x: (x.T * 1.5).contiguous(), lambda jax, x: x.T * 1.5,
    ),
    Workload(
        "AdamW step", "memory", 2, 1.2, adamw_arguments,
        lambda params, means, squares, grads: adamw(tdsl.sqrt, params, means, squares, grads),
        torch_adamw,
        lambda jax, *args: adamw(jax.numpy.sqrt, *args),
        donate=(0, 1, 2),
    ),
    _linear_row(
        "matmul + bias + GELU, one row",
        lambda dtype, times=1: matrices((1, 768), (768, 3072 * times), (3072 * times,), scale=0.04)(dtype),
    ),
    Workload(
        "causal attention with gradient", "compute", 4, 1.1, matrices(*[_HEADS] * 4),
        lambda *args: with_gradient(tdsl, attention, *args),
        torch_gradient(torch_attention, 0, 1, 2),
        lambda jax, *args: with_gradient(jax, lambda *qkv: jax_attention(jax, *qkv), *args),
        attention_flops(1.75),
    ),
    Workload(
        "windowed attention with bias", "compute", 1, 2.0, matrices(*[_HEADS] * 3),
        lambda q, k, v: attention(q, k, v, 128),
        torch_windowed,
        lambda jax, q, k, v: jax_attention(jax, q, k, v, 128),
        attention_flops(0.125),
    ),
    _convolution_row("convolution + ReLU + pooling", (16, 64, 56, 56), (64, 64, 3, 3)),
    _convolution_row("3-D convolution + ReLU + pooling", (4, 32, 16, 32, 32), (32, 32, 3, 3, 3)),
    Workload(
        "Gaussian kernel sum", "compute", 1, 2.0,
        lambda dtype, times=1: [normal(rows, 16, dtype=dtype) for rows in (4096 * times, 4096)],
        lambda x, y: gaussian_sum(tdsl, x, y),
        torch_gaussian_sum,
        lambda jax, x, y: gaussian_sum(jax.numpy, x.astype("float32"), y.astype("float32")).astype(x.dtype),
        lambda x, y: 3 * x.numel() * len(y),
    ),
    Workload("GRU", "loop", 2, 2.5, gru_arguments, tdsl_gru, torch_gru, jax_gru, gru_flops(1)),
    Workload(
        "GRU with gradient", "loop", 8, 2.5,
        lambda dtype, times=1: gru_arguments(dtype, times, cotangent=True),
        lambda *args: with_gradient(tdsl, tdsl_gru, *args),
        torch_gradient(torch_gru, *range(6)),
        lambda jax, *args: with_gradient(jax, lambda *rest: jax_gru(jax, *rest), *args),
        gru_flops(3),
    ),
    Workload(
        "gated linear recurrence", "loop", 1, 1.5,
        lambda dtype, times=1: [normal(2048, 4 * times, 512, dtype=dtype) for _ in range(2)],
        lambda *args: recurrence(tdsl, tdsl.sigmoid, tdsl.scan, *args),
        torch_recurrence,
        lambda jax, *args: recurrence(jax.numpy, jax.nn.sigmoid, jax.lax.scan, *args),
    ),
]
# fmt: on
