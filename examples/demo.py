"""A transformer block in tdsl: compiled, tuned, verified, and timed beside torch. It needs no GPU."""

import argparse
import statistics
import sys
import time

import torch
import torch.nn.functional as F

import tdsl
from tdsl import nn

B, T = tdsl.dims("B T")
WIDTH, HEADS = 512, 8


@tdsl.jit
def block(x: tdsl.floating[B, T, WIDTH], w: dict):
    qkv = nn.rms_norm(x, WIDTH, eps=1e-6) @ w["qkv"]
    q, k, v = qkv.reshape(B, T, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    scores = q @ k.mT * (WIDTH // HEADS) ** -0.5
    visible = tdsl.arange(T) <= tdsl.arange(T)[:, None]
    mixed = nn.softmax(tdsl.where(visible, scores, -tdsl.inf), axis=-1) @ v
    x = x + mixed.transpose(0, 2, 1, 3).reshape(B, T, WIDTH) @ w["out"]
    hidden = nn.gelu(nn.rms_norm(x, WIDTH, eps=1e-6) @ w["up"])
    return x + hidden @ w["down"]


def torch_block(x, w):
    qkv = F.rms_norm(x, [WIDTH], eps=1e-6) @ w["qkv"]
    q, k, v = qkv.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + mixed.transpose(1, 2).flatten(2) @ w["out"]
    return x + F.gelu(F.rms_norm(x, [WIDTH], eps=1e-6) @ w["up"]) @ w["down"]


def arguments(batch, length, dtype, device):
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    weights = {
        name: torch.randn(m * WIDTH, n * WIDTH) / (m * WIDTH) ** 0.5 for name, (m, n) in shapes.items()
    }
    return tdsl.tree_map(lambda x: x.to(device, dtype), (torch.randn(batch, length, WIDTH), weights))


def milliseconds(functions, args, turns):
    """The median for each; they take turns."""
    samples = [[] for _ in functions]
    for _ in range(turns):
        for function, times in zip(functions, samples):
            start = time.perf_counter()
            function(*args)[0, 0, 0].item()  # waits for a GPU
            times.append(1e3 * (time.perf_counter() - start))
    return map(statistics.median, samples)


def main(length=512, turns=15):
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.manual_seed(0)
    args = arguments(1, length, dtype, device)

    plan = block.lower(*arguments(1, length, torch.float16, "cpu"), target="cuda:90")
    print("The attention kernel, as tdsl writes it for an H100 in float16:\n")
    print(plan.kernels[2].source)
    if sys.platform == "linux":  # where triton installs
        print("Every kernel, compiled for an H100:")
        for kernel, needs in zip(plan.kernels, plan.compile()):
            usage = (
                f"{needs.registers:3} registers, {needs.spill_bytes} B spilled, {needs.shared_bytes} B shared"
            )
            print(f"  {kernel.name:36} {usage}")

    print(f"\nCompiling and tuning for this {device.upper()}; the next run finds the results on disk.")
    block(*args)
    print(f"  {block.cache_info()}")
    report = tdsl.testing.verify(block, *args)
    print(f"Against NumPy: error {report.max_error:.1e}, {report.tolerance_used:.0%} of the tolerance.")
    ours, theirs = milliseconds([block, torch_block], args, turns)
    print(f"{length} tokens in {dtype}: tdsl {ours:.2f} ms, torch {theirs:.2f} ms ({theirs / ours:.2f}×).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=512, help="tokens")
    parser.add_argument("--turns", type=int, default=15, help="how often each is timed")
    main(**vars(parser.parse_args()))
