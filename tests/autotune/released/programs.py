"""One program for each kind of kernel. Release af777bd wrote the files beside this one, by

TDSL_TUNING_CACHE=. tdsl warm --budget 60 --script programs.py

For the matmul, the times of its own kernels were multiplied by 9, so that the vendor's GEMM would win.
"""

import torch

import tdsl
from tdsl import float16, float32, nn

B, T, D = tdsl.dims("B T D")


def ones(*shapes, dtype=torch.float32):
    return [torch.ones(shape, dtype=dtype) for shape in shapes]


def norm(x: float16[T, D], w: float16[D]):
    return nn.rms_norm(x, w.shape, w)


def running_sum(x: float32[B, T]):
    return tdsl.cumsum(tdsl.exp(x), axis=1)


def attention(q: float32[B, T, 32]):
    return nn.scaled_dot_product_attention(q, q, q, is_causal=True)


def recurrence(xs: float32[T, B, 64], w: float32[64, 64]):
    return tdsl.scan(lambda h, x: (tdsl.tanh(x + h @ w),) * 2, xs[0], xs)[1]


def loss_gradient(logits: float32[B, 1000], labels: tdsl.int64[B]):
    return tdsl.value_and_grad(nn.cross_entropy)(logits, labels)


def add_to_rows(x: float32[B, 1000], labels: tdsl.int64[B]):
    return (2 * x).at[tdsl.arange(B), labels].add(1.0)


def updates(*params):
    return [0.9 * p + 0.1 for p in params]


LABELS = torch.zeros(200, dtype=torch.int64)
CALLS = {
    "norm": (norm, ones((500, 300), (300,), dtype=torch.float16)),
    "running sum": (running_sum, ones((64, 2000))),
    "matmul": (lambda a, b: a @ b, ones((256, 384), (384, 512))),
    "matrix times vector": (lambda a, b: a @ b, ones((3, 700), (700, 900))),
    "convolution": (lambda x, w: nn.relu(nn.conv2d(x, w, padding=1)), ones((2, 8, 20, 20), (16, 8, 3, 3))),
    "attention": (attention, ones((4, 200, 32))),
    "recurrence": (recurrence, ones((50, 8, 64), (64, 64))),
    "loss gradient": (loss_gradient, [*ones((200, 1000)), LABELS]),
    "add to rows": (add_to_rows, [*ones((200, 1000)), LABELS]),
    "bundle": (updates, ones(*((8 * n, 512) for n in range(10, 15)))),
}

if __name__ == "__main__":
    for function, args in CALLS.values():
        tdsl.jit(function)(*args)
