"""Scatters that take a maximum, a minimum or a product, where several updates name one place."""

import numpy as np
import pytest
import torch
from comparing import exact, name_of, run, sample

import tdsl
from tdsl.ir import prims


def scattered(x, updates, index):
    return {
        (mode, axis): tdsl.Tensor(prims.scatter(a.node, b.node, [0], [i.node], mode, unique=False))
        for mode in ("max", "min", *(() if x.dtype.kind == "bool" else ("mul",)))
        for axis, (a, b, i) in enumerate(
            [(x, updates, index), (x[:, 0], updates[:, 0], index), (x[:, 0], updates[0, 0], index[0])]
        )
    }


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.int8, torch.int64, torch.bool], ids=name_of
)
def test_each_update_is_taken_in(backend, device, dtype):
    x, updates = sample(6, 19, dtype=dtype), sample(21, 19, dtype=dtype, seed=1)
    index = torch.arange(21) % 8 - 1  # two of them out of range
    if dtype.is_floating_point:  # powers of two, whose product has one value in any order
        x, updates = (y.sign() * 2 ** y.round() for y in (x, updates))
        x[1, :2], updates[3, :3], updates[12, 0] = torch.tensor([np.nan, -np.nan]), -np.nan, np.nan
        x[4, 0] = -np.nan
    found = run(scattered, x, updates, index, backend=backend, device=device)
    for key, wanted in tdsl.jit(scattered).reference(x, updates, index).items():
        np.testing.assert_array_equal(exact(found[key]), wanted, err_msg=str(key))
