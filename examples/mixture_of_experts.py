"""Trains a mixture of experts, in which each token visits only the two that its router prefers.

The visits are sorted by expert, so that each of an expert's three matrices is one `grouped_mm`.
"""

import torch

import tdsl
from tdsl import nn

T, D = tdsl.dims("T D")


def init(width=32, experts=8, hidden=32, dtype=torch.float32):
    shapes = {"router": (width, experts), "gate": (experts, width, hidden), "up": (experts, width, hidden)}
    shapes["down"] = (experts, hidden, width)
    return {name: (torch.randn(shape) / shape[-2] ** 0.5).to(dtype) for name, shape in shapes.items()}


def layer(params, x, visits=2):
    """The result, and a penalty that is least, at 1, when all experts are equally busy."""
    experts = params["router"].shape[1]
    wishes = nn.softmax((x @ params["router"]).astype(tdsl.float32), -1)
    weights, chosen = tdsl.top_k(wishes, visits)
    chosen = chosen.reshape(-1)
    order, counts = tdsl.argsort(chosen), tdsl.bincount(chosen, length=experts)
    offs = tdsl.cumsum(counts)

    rows = x[order // visits]
    gate, up = (nn.grouped_mm(rows, params[name], offs=offs) for name in ("gate", "up"))
    answers = nn.grouped_mm(nn.silu(gate) * up, params["down"], offs=offs)

    places = tdsl.zeros_like(order).at[order].set(tdsl.arange(order.size)).reshape(-1, visits)
    shares = weights / weights.sum(-1, keepdims=True)
    y = (answers[places] * shares[..., None]).sum(1).astype(x.dtype)
    return y, experts * (wishes.mean(0) * counts).sum() / chosen.size


@tdsl.jit
def loss(params, x: tdsl.floating[T, D], targets: tdsl.floating[T, D]):
    y, imbalance = layer(params, x)
    return nn.mse_loss(y, targets) + 0.01 * imbalance


def make_batch(size=256, width=32):
    """The signs of the first two features sort tokens into four kinds. Each is rotated its own way."""
    x = torch.randn(size, width)
    kinds = 2 * (x[:, 0] > 0) + (x[:, 1] > 0)
    return x, x.gather(1, (torch.arange(width) + kinds[:, None]) % width)


def train(steps=600):
    """Yields the loss of each step."""
    opt, params = tdsl.optim.adam(lr=0.01), init()
    state = opt.init(params)

    @tdsl.jit(donate=("params", "state"))
    def step(params, state, batch):
        value, grads = tdsl.value_and_grad(loss)(params, *batch)
        return value, *opt.step(params, grads, state)

    for _ in range(steps):
        value, params, state = step(params, state, make_batch())
        yield value.item()


def full_size_plan(target="cuda:90", tokens=8192, width=2048, experts=64, hidden=1024):
    """That of the gradient in bfloat16. It needs neither the weights nor the GPU."""
    with torch.device("meta"):
        params, x = init(width, experts, hidden, torch.bfloat16), torch.empty(tokens, width).bfloat16()
    return tdsl.jit(tdsl.grad(loss, (0, 1))).lower(params, x, x, target=target)


if __name__ == "__main__":
    for number, value in enumerate(train()):
        if number % 50 == 0:
            print(f"step {number:3}: loss {value:.3f}")
    print(f"The gradient of a full-size layer holds {full_size_plan().peak_bytes / 1e9:.2f} GB at its peak.")
