"""Times torch's operators one at a time through `torch.compile(backend="tdsl")`, beside eager.

    python -m benchmarks.operators --only 'pool|cum'

Each is the text of a call, at a size that a model would use. It prints those under `--below`, and a summary.
"""

import argparse
import re
import statistics
import sys

import torch
import torch.nn.functional as F

import tdsl
from benchmarks.run import race, worst_error

_UNARY = """
abs neg exp expm1 exp2 log log1p log2 log10 sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh tanh
asinh atanh sigmoid logit erf erfc erfinv lgamma digamma i0 sinc floor round trunc frac sign isnan
nan_to_num
"""
_BINARY = """
add mul div pow atan2 hypot fmod remainder maximum logaddexp xlogy copysign floor_divide lt
"""
_LAYERS = """
relu gelu silu mish elu softplus hardswish leaky_relu logsigmoid glu normalize
"""
_ALONG = """
sum mean amax max argmax var std prod logsumexp cumsum cumprod cummax logcumsumexp softmax log_softmax sort
median
"""
_OTHERS = """
(x > 0).any(1); (x > 4).all(0); torch.where(x > 0, x, u); x.masked_fill(u > 0.5, 0); x.clamp(-1, 1)
torch.lerp(x, u, v); x.half(); x.bfloat16(); x.long(); (u * 99).to(torch.uint8); ids // 7; ids % 7
ids // (ids % 5 + 1); ids * ids; ids >> 3 & 5; ids.cumsum(1); ids.sum(1); x.T.contiguous()
image.permute(0, 2, 3, 1).contiguous(); x.flip(0); x.flip(1); x.roll(5, 1); x[:, ::2] + 1; x[:, ::3] + 1
x.repeat(1, 2); x.repeat_interleave(2, 1); torch.cat([x, u], 1); torch.stack([x, u], -1)
torch.cat(x.split(64, 1), 0); x.diff(); x.unfold(1, 8, 4).sum(-1); F.pad(image, (1, 1, 1, 1))
F.pad(image, (2, 2, 2, 2), 'reflect'); F.pad(image, (2, 2, 2, 2), 'replicate'); F.pixel_shuffle(image, 2)
F.pixel_unshuffle(image, 2); F.unfold(image[:2], 3, padding=1)
F.fold(x[None, :576], (32, 32), 3, padding=1); F.channel_shuffle(image, 2); x[rows]; x[:, ids[0]]
F.embedding(rows, x); x.gather(1, ids); x.scatter_add(1, ids, u); x.index_add(0, rows, u)
x.scatter_reduce(1, ids, u, 'amax'); F.one_hot(rows, 2048).float(); F.embedding_bag(ids[:, :16], x)
torch.searchsorted(edges, u); x.topk(8); x.kthvalue(9); F.layer_norm(x, (1024,), w[0], w[1])
F.rms_norm(x, (1024,), w[0]); F.group_norm(image, 8); F.instance_norm(image)
F.batch_norm(image, None, None, training=True); F.local_response_norm(image, 5); F.max_pool2d(image, 2)
F.max_pool2d(image, 3, 2, 1, return_indices=True); F.avg_pool2d(image, 2); F.avg_pool2d(image, 3, 1, 1)
F.adaptive_avg_pool2d(image, 1); F.adaptive_avg_pool2d(image, 5); F.adaptive_max_pool2d(image, 7)
F.max_pool1d(x[None], 3, 2); F.max_pool3d(image[None], 2); F.interpolate(image, scale_factor=2)
F.interpolate(image, scale_factor=2, mode='bilinear'); F.interpolate(image, size=80, mode='bicubic')
F.grid_sample(image, grid, align_corners=False); F.cross_entropy(x, ids[:, 0]); F.mse_loss(x, u)
F.binary_cross_entropy_with_logits(x, u); F.cosine_similarity(x, u); torch.cdist(x[:512], u[:512]); x @ w
x @ w.T; x.T @ u; x[:8] @ w; x[:8] @ w.T; x @ w[0]; x[:, 0] @ u; torch.outer(x[:, 0], w[0])
x.view(512, 64, 64) @ u.view(512, 64, 64); x.view(-1, 4, 4) @ u.view(-1, 4, 4); wide @ wide[:512].T
x.bfloat16() @ w.bfloat16(); F.scaled_dot_product_attention(*[x.view(4, 8, 1024, 64)] * 3)
F.conv1d(x.view(8, 256, 1024), w.view(-1, 256, 4)[:256])
F.conv1d(x.view(8, 256, 1024), w.view(-1, 1, 4)[:256], padding=3, groups=256)
F.conv2d(image, w.view(-1)[:36864].view(64, 64, 3, 3), padding=2, dilation=2)
F.conv2d(image, w.view(-1)[:1728].view(3, 64, 3, 3), padding=1)
"""
CALLS = [
    *(f"torch.{name}(u)" for name in _UNARY.split()),
    *(f"torch.{name}(u, v)" for name in _BINARY.split()),
    *(f"F.{name}(x)" for name in _LAYERS.split()),
    *(f"torch.{name}(x, {axis})" for name in _ALONG.split() for axis in (0, 1)),
    *(f"torch.{name}(x)" for name in ("sum", "max", "argmax", "norm", "tril", "count_nonzero")),
    *(f"torch.{name}(wide)" for name in ("exp", "log", "tanh", "sqrt", "sum")),
    *re.split("; |\n", _OTHERS.strip()),
]
#: Their results are not compared.
RANDOM = ["torch.rand_like(x)", "torch.randn_like(x)", "F.dropout(x, 0.1)", "torch.bernoulli(u)"]
RANDOM += ["torch.randint_like(ids, 99)", "torch.multinomial(u, 1)"]


def arguments():
    torch.manual_seed(0)
    return {
        "x": torch.randn(2048, 1024),
        "u": torch.rand(2048, 1024) * 0.98 + 0.01,
        "v": torch.rand(2048, 1024) + 0.5,
        "wide": torch.rand(1024, 1024, dtype=torch.float64) + 0.01,
        "w": torch.randn(1024, 1024) / 32,
        "image": torch.randn(8, 64, 56, 56),
        "grid": torch.rand(8, 56, 56, 2) * 2 - 1,
        "ids": torch.randint(1024, (2048, 1024)),
        "rows": torch.randint(2048, (2048,)),
        "edges": torch.linspace(0, 1, 256),
    }


def ratio(text, given, options):
    """Eager's time over tdsl's."""
    given = {name: x for name, x in given.items() if re.search(rf"(?<![.\w]){name}\b", text)}
    eager = eval(f"lambda {', '.join(given)}: {text}", {"torch": torch, "F": F})
    torch.compiler.reset()
    ours = torch.compile(eager, backend=tdsl.torch_backend, dynamic=False, options={"tune": options.tune})
    found, truth = (y[0] if isinstance(y, tuple) else y for y in (ours(**given), eager(**given)))
    # Of a result with places, ties may have others.
    if text not in RANDOM and not (error := worst_error(found, [truth.double()])) <= 1e-2:
        raise AssertionError(f"{text} is wrong by {error:.2g}")
    calls = {"tdsl": lambda: ours(**given), "eager": lambda: eager(**given)}
    seconds = race(calls, torch.device("cpu"), options.seconds, pause=0)
    return seconds["eager"] / seconds["tdsl"], seconds["tdsl"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression that the calls must contain")
    parser.add_argument(
        "--below", type=float, default=0.9, help="the speed-up from which a call is not shown"
    )
    parser.add_argument("--tune", default="off", choices=["off", "quick", "full"])
    parser.add_argument("--seconds", type=float, default=0.15, help="the timing that each call gets")
    options = parser.parse_args(argv)
    given, ratios, failed = arguments(), [], []
    print("| Call | tdsl, ms | Speed-up |\n|---|--:|--:|")
    for text in (text for text in (*CALLS, *RANDOM) if re.search(options.only, text)):
        try:
            found, seconds = ratio(text, given, options)
        except Exception as error:
            failed.append(f"{text} failed: {error!r}")
            continue
        ratios.append(found)
        if found < options.below:
            print(f"| `{text}` | {seconds * 1e3:.2f} | {found:.2f} |", flush=True)
    mean, slow = statistics.geometric_mean(ratios or [1]), sum(found < 0.7 for found in ratios)
    print(f"\n{len(ratios)} calls: geometric mean {mean:.2f}; {slow} under 0.7")
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
