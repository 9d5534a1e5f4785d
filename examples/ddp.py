"""Trains a module whose layer is a jitted function, under DistributedDataParallel.

    torchrun --standalone --nproc-per-node 2 examples/ddp.py

Each process takes its share of every batch, so any number of them reach the same weights.
"""

import argparse
import gc
import os

import torch
import torch.distributed as dist

# Imported any later, as DistributedDataParallel would, this keeps the process group alive for good.
# gloo's threads then outlast the interpreter, and now and then abort the process as it exits.
import torch.distributed.nn
from torch.nn.parallel import DistributedDataParallel

import tdsl
from tdsl import nn

B, D, H, C = tdsl.dims("B D H C")
BATCH, WIDTH, HIDDEN, CLASSES = 96, 16, 64, 4


@tdsl.jit
def gated_loss(
    x: tdsl.float32[B, D], labels: tdsl.int64[B], up: tdsl.float32[D, 2 * H], down: tdsl.float32[H, C]
):
    gate, value = tdsl.split(nn.rms_norm(x, D) @ up, 2, axis=-1)
    return nn.cross_entropy((nn.silu(gate) * value) @ down, labels)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Parameter(torch.randn(WIDTH, 2 * HIDDEN) / WIDTH**0.5)
        self.down = torch.nn.Parameter(torch.randn(HIDDEN, CLASSES) / HIDDEN**0.5)

    def forward(self, x, labels):
        return gated_loss(x, labels, self.up, self.down)


def train(steps, device="cpu"):
    """The trained module. Inside a process group, this process sees only its share of the data."""
    torch.manual_seed(0)
    module = model = Classifier().to(device)
    rank, ranks = 0, 1
    if dist.is_initialized():
        model, rank, ranks = DistributedDataParallel(module), dist.get_rank(), dist.get_world_size()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.3)
    for step in range(steps):
        x = torch.randn(BATCH, WIDTH)[rank::ranks].to(device)
        labels = (x[:, 0] > 0) * 2 + (x[:, 1] * x[:, 2] > 0)
        loss = model(x, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if rank == 0 and (step % 50 == 0 or step == steps - 1):
            print(f"step {step:4}: loss {loss.item():.3f}")
    return module


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", help="where to write the weights")
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    module = train(options.steps, options.device)
    if options.save and int(os.environ.get("RANK", 0)) == 0:
        torch.save(module.state_dict(), options.save)
    if dist.is_initialized():
        dist.barrier()
        gc.collect()  # the wrapper holds the group too, and is in a cycle
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
