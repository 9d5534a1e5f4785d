"""Times one decoding step of SmolLM2-135M, as examples/llama.py writes it, beside only reading its weights.

python -m benchmarks.decoding --formats int8
"""

import argparse

import torch

import tdsl
from benchmarks import limits
from benchmarks.run import TOLERANCE, race, worst_error
from examples import llama

#: The share of the read bandwidth that each should reach.
TARGETS = {"float32": None, "float16": 0.7, "bfloat16": 0.7, "int8": 0.7, "int4": 0.45}
CONFIG = llama.Config(heads=9, key_heads=3, theta=100_000, end=0)
WIDTH, HIDDEN, DEPTH, VOCABULARY = 576, 1536, 30, 49152
PAST, SLOTS = 128, 256


def weights(format):
    """Random ones."""
    quantised = {"int8": llama.to_int8, "int4": llama.to_int4}.get(format)
    dtype = torch.float16 if quantised else getattr(torch, format)

    def matrix(rows, columns):
        drawn = torch.randn(rows, columns) / columns**0.5
        return quantised(drawn) if quantised else drawn.to(dtype)

    def block():
        qkv = WIDTH + 2 * WIDTH * CONFIG.key_heads // CONFIG.heads
        attention = torch.ones(WIDTH, dtype=dtype), matrix(qkv, WIDTH), matrix(WIDTH, WIDTH)
        return llama.Block(*attention, attention[0].clone(), matrix(2 * HIDDEN, WIDTH), matrix(WIDTH, HIDDEN))

    torch.manual_seed(0)
    blocks = [block() for _ in range(DEPTH)]
    return llama.Params(matrix(VOCABULARY, WIDTH), blocks, torch.ones(WIDTH, dtype=dtype))


def step(params: llama.Params, token, caches: list[llama.Cache], past: tdsl.int64):
    hidden, caches = llama.transformer(params, CONFIG, token, caches, past)
    return llama.dense(params.tokens, hidden[:, -1]), caches


def stepper(format, tune):
    """A call that takes the same step each time, after its first result has been checked; and its weights."""
    params, token = weights(format), torch.tensor([[17]])
    shape, dtype = (1, CONFIG.key_heads, SLOTS, WIDTH // CONFIG.heads), params.final_norm.dtype
    caches = [llama.Cache(*(torch.randn(shape).to(dtype) for _ in range(2))) for _ in range(DEPTH)]
    function = tdsl.jit(step, donate="caches", tune=tune)
    truth = torch.as_tensor(function.reference(params, token, caches, PAST)[0])
    error = worst_error(function(params, token, caches, PAST)[0], [truth])
    if not error <= TOLERANCE.get(format, TOLERANCE["float16"]):
        raise AssertionError(f"a step in {format} is wrong by {error:.2g}")
    return (lambda: function(params, token, caches, PAST)), params


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", default=list(TARGETS), choices=list(TARGETS))
    parser.add_argument("--tune", default="quick", choices=["off", "quick", "full"])
    parser.add_argument("--seconds", type=float, default=3.0, help="the timing that each row gets")
    options = parser.parse_args(argv)
    print("| Weights | MiB | A step, ms | Reading them, ms | Share | Target |\n|---|--:|--:|--:|--:|--:|")
    for format in options.formats:
        call, params = stepper(format, options.tune)
        count = sum(x.nbytes for x in tdsl.tree_leaves(params))
        own, least = race(
            {"tdsl": call, "read": limits.reading(count)}, torch.device("cpu"), options.seconds
        ).values()
        target = f"{TARGETS[format]:.0%}" if TARGETS[format] else ""
        cells = (
            format,
            f"{count / 2**20:.0f}",
            f"{own * 1e3:.2f}",
            f"{least * 1e3:.2f}",
            f"**{least / own:.0%}**",
        )
        print(f"| {' | '.join(cells)} | {target} |")


if __name__ == "__main__":
    main()
