"""Seeded inputs, and comparison with a truth from NumPy or torch."""

import numpy as np
import torch

import tdsl

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]

#: One rounding of a 16-bit result; some tens of roundings of the others.
_TOLERANCE = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 4e-6, torch.float64: 1e-13}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def sample(*shape, dtype=torch.float32, seed=0):
    """Normal floats, or integers and bools over a small range."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
    low, high = (0, 2) if dtype is torch.bool else (0 if dtype is torch.uint8 else -9, 10)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def exact(value):
    """A tensor as an array, with floats as float64."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = value.detach().cpu()
    return (value.double() if value.is_floating_point() else value).numpy()


def assert_close(actual, expected, label="", roundings=1):
    """The same shape and values, but for the rounding of `actual`'s dtype."""
    found, wanted = exact(actual), exact(expected)
    assert found.shape == wanted.shape, f"{label}: shape {found.shape}, not {wanted.shape}"
    if not actual.is_floating_point():
        np.testing.assert_array_equal(found, wanted, err_msg=label)
        return
    tolerance = roundings * _TOLERANCE[actual.dtype]
    with np.errstate(all="ignore"):
        wanted = np.where(np.abs(wanted) > torch.finfo(actual.dtype).max * 1.001, wanted * np.inf, wanted)
    floor = roundings * min(_TOLERANCE[actual.dtype], _TOLERANCE[torch.float32])
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=floor, err_msg=label)


def run(function, *args, backend, device="cpu", **options):
    moved = tdsl.tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, args)
    return tdsl.jit(function, backend=backend, **options)(*moved)


def assert_like_numpy(cases, *args, backend, device="cpu", **options):
    """Each case is `f(xp, *args)`. They run as one function with `xp = tdsl`, and one by one with NumPy."""

    def together(*traced):
        return {name: case(tdsl, *traced) for name, case in cases.items()}

    results = run(together, *args, backend=backend, device=device, **options)
    arrays = [exact(x) if isinstance(x, torch.Tensor) else x for x in args]
    for name, case in cases.items():
        with np.errstate(all="ignore"):
            expected = tdsl.tree_leaves(case(np, *arrays))
        for actual, wanted in zip(tdsl.tree_leaves(results[name]), expected, strict=True):
            assert_close(actual, wanted, name)
    return results
