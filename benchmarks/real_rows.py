"""The programs of `real_sizes.py` as rows of the benchmark, beside torch's best forms. They need a GPU."""

from functools import partial

import torch
import torch.nn.functional as F

import tdsl
from benchmarks import real_sizes
from benchmarks.workloads import Workload, normal


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def layer(s, x, w, cos, sin):
    def rotated(y):
        a, b = y.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    h = F.rms_norm(x, (s.width,), w.attention_norm, 1e-5)
    q, k, v = (
        F.linear(h, m).unflatten(-1, (-1, s.head_size)).transpose(1, 2) for m in (w.query, w.key, w.value)
    )
    x = x + F.linear(attend(rotated(q), rotated(k), v).transpose(1, 2).flatten(2), w.out)
    h = F.rms_norm(x, (s.width,), w.mlp_norm, 1e-5)
    return x + F.linear(F.silu(F.linear(h, w.gate)) * F.linear(h, w.up), w.down)


def with_gradient(function, count):
    def both(cotangent, *args):
        result, pullback = torch.func.vjp(lambda *varied: function(*varied, *args[count:]), *args[:count])
        return result, pullback(cotangent)

    return both


def loss_gradient(x, w, labels):
    def loss(x, w):
        return F.cross_entropy(F.linear(x, w).flatten(0, 1).float(), labels.flatten())

    return torch.func.grad_and_value(loss, (0, 1))(x, w)[::-1]


def documents(q, k, v, document):
    allowed = (document[:, None, :, None] == document[:, None, None, :]).tril()
    return F.scaled_dot_product_attention(q, k, v, allowed, enable_gqa=True)


def _arguments(specs, dtype, times=1):
    """Weights keep their products near 1, and integers rise through eight documents or labels."""

    def made(spec):
        if not spec.dtype.is_float:
            return torch.randint(8, spec.sizes, dtype=spec.dtype.torch).sort().values
        terms = spec.sizes[-1] if len(spec.sizes) == 2 else 1
        return normal(*spec.sizes, dtype=dtype, scale=terms**-0.5)

    return tdsl.tree_map(made, specs)


def rows(s=real_sizes.LLAMA):
    convolution = partial(F.conv2d, padding=1)
    in_torch = {
        "matmul": F.linear,
        "attention": attend,
        "attention, gradient": with_gradient(attend, 3),
        "head 96": attend,
        "documents": documents,
        "block": partial(layer, s),
        "block, gradient": with_gradient(partial(layer, s), 2),
        "linear + loss, gradient": loss_gradient,
        "convolution": convolution,
        "convolution, gradient": with_gradient(convolution, 2),
    }
    for name, peer in in_torch.items():
        function, specs = real_sizes.ROWS[name](s)
        yield Workload(
            f"Llama-sized {name}", "compute", None, 1.2, partial(_arguments, specs), function, peer, None
        )
