"""One small program for each family of kernels, checked against NumPy: what `make gpu` sanitizes.

python -m benchmarks.families
"""

from __future__ import annotations

from functools import partial

import torch

import tdsl
from benchmarks import workloads as rows
from tdsl.runtime import choose


def _updates(params: list[tdsl.Tensor], table: tdsl.Tensor, places: tdsl.Tensor) -> object:
    return [p * 0.5 for p in params], table.at[places].add(table[:3])


def _cached(q: tdsl.Tensor, k: tdsl.Tensor, v: tdsl.Tensor, length: tdsl.Tensor) -> tdsl.Tensor:
    keys = tdsl.arange(k.shape[2])
    return tdsl.nn.scaled_dot_product_attention(q, k, v, (keys < length) & (keys // 64 != 1), enable_gqa=True)


def _decaying(rates: tdsl.Tensor, state: tdsl.Tensor, x: tdsl.Tensor) -> tuple[tdsl.Tensor, tdsl.Tensor]:
    state = tdsl.sigmoid(rates) * state + x
    return state, state.sum(0)


#: Each function, the shapes of its arguments, and the positions of those that are donated.
PROGRAMS = {
    "map": (lambda x, b: rows.gelu(x + b).T, [(37, 50), (50,)], ()),
    "map in place": (lambda a, x: ((x - a).astype(tdsl.float32), x.astype(a.dtype)), [(257,), (257,)], 0),
    "batch and scatter": (_updates, [[(8 * n,) for n in range(1, 5)], (9, 20), torch.tensor([4, 0, 4])], 0),
    "reduce": (
        lambda *x: rows.with_gradient(tdsl, rows.layer_norm, *x),
        [(70, 131), (131,), (131,), (70, 131)],
        (),
    ),
    "split reduce": (lambda x: tdsl.logsumexp(x), [(70_001,)], ()),
    "cumulate": (lambda x: tdsl.cumsum(x, axis=1), [(5, 333)], ()),
    "contract": (lambda x, w: rows.gelu(x @ w), [(70, 400), (400, 80)], ()),
    "convolution": (lambda x, w: rows.convolution(tdsl.nn, x, w), [(1, 8, 9, 9), (16, 8, 3, 3)], ()),
    "attend": (lambda *x: rows.with_gradient(tdsl, rows.attention, *x), [(2, 75, 32)] * 4, ()),
    "attend, from data": (_cached, [(1, 4, 2, 80), *[(1, 2, 400, 80)] * 2, torch.tensor(300)], ()),
    "held loop": (lambda x, w: tdsl.scan(partial(_decaying, w), w, x), [(9, 40, 1), (40, 16)], ()),
    "loop": (
        lambda x, w: tdsl.scan(lambda h, x: (tdsl.tanh(h @ w / 8 + x),) * 2, x[0], x),
        [(3, 20, 32), (32, 32)],
        (),
    ),
}


def _made(shape: object) -> object:
    if isinstance(shape, list):
        return list(map(_made, shape))
    return torch.randn(shape).half() if isinstance(shape, tuple) else shape


def verify(name: str, device: torch.device) -> set[str]:
    """Gives the families of the kernels that ran."""
    program, shapes, donate = PROGRAMS[name]
    torch.manual_seed(0)
    arguments = tdsl.tree_map(lambda x: x.to(device), _made(shapes))
    function = tdsl.jit(program, backend="triton", tune="off", donate=donate)
    print(f"{name}: {tdsl.testing.verify(function, *arguments)}")
    return {step.space.kernel.family for step in function.lower(*arguments).steps}


if __name__ == "__main__":
    for name in PROGRAMS:
        verify(name, choose.default_device("triton"))
