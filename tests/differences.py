"""Truths for gradients and for the passes over loops, none of which compiles a kernel."""

import numpy as np
import torch

import tdsl
from tdsl.function import arrays
from tdsl.ir.hints import Hints
from tdsl.ir.reference import Evaluator
from tdsl.passes import pipeline


def randn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def assert_trees_close(found, expected, tolerance=1e-10):
    """Within `tolerance` times each expected tensor's largest element, or 1."""
    found, expected = tdsl.tree_leaves(found), tdsl.tree_leaves(expected)
    assert len(found) == len(expected)
    for a, b in zip(found, expected):
        a, b = (np.asarray(x.detach().double().cpu() if torch.is_tensor(x) else x, float) for x in (a, b))
        assert a.shape == b.shape
        scale = max(1, np.abs(b[np.isfinite(b)]).max(initial=0))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def optimised(graph, last=""):
    return pipeline.optimise(graph, Hints({}), last=last)


def lowered(function, *args, specs=None):
    """What NumPy makes of the graph once its control flow is lowered and its loops are hoisted."""
    invocation = tdsl.jit(function, specs=specs).prepare(args)
    skipped = "recognise_attention", "apply_equalities", "select_rows"
    graph = pipeline.optimise(invocation.traced.graph, Hints(invocation.sizes), skipped, "hoist_loops")
    outputs = Evaluator(invocation.sizes)(graph, [arrays.to_numpy(x) for x in invocation.inputs()])
    return invocation.traced.packer(invocation.sizes)([np.array(x) for x in outputs])


def _scalar(function):
    """A number that depends on every element of every result, and not linearly."""

    def total(*args):
        results = [y.reshape(-1) for y in tdsl.tree_leaves(function(*args))]
        return sum(tdsl.sum(tdsl.hypot(y + 0.3, 1) * tdsl.cos(tdsl.arange(y.size))) for y in results)

    return total


def check_gradients(function, *args, order=2, specs=None):
    """Compares the gradients by all float arguments with central differences, up to `order`."""
    argnums = tuple(i for i, arg in enumerate(args) if arg.dtype.kind == "f")
    loss = _scalar(function)
    gradient = tdsl.grad(loss, argnums)
    found, value = tdsl.jit(gradient, specs=specs).reference(*args), tdsl.jit(loss, specs=specs).reference
    for position, slope in zip(argnums, found):
        assert slope.shape == args[position].shape
        for seed in range(2):
            direction, step = randn(*slope.shape, seed=seed + 100), 1e-6
            above, below = (
                value(*(np.asarray(x + h * direction) if i == position else x for i, x in enumerate(args)))
                for h in (step, -step)
            )
            expected = (above - below) / (2 * step)
            np.testing.assert_allclose(np.sum(slope * direction), expected, rtol=1e-5, atol=1e-7)
    assert_trees_close(lowered(gradient, *args, specs=specs), found)
    if order > 1:
        check_gradients(gradient, *args, order=order - 1, specs=specs)


def on(device, tree, dtype=torch.float32):
    """NumPy arrays as torch tensors, with floats in `dtype`."""

    def move(array):
        tensor = torch.as_tensor(array, device=device)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tdsl.tree_map(move, tree)


def check_compiled(function, args, backend, device, dtype=torch.float32, specs=None):
    """Compares a compiled call with the reference."""
    compiled, args = tdsl.jit(function, backend=backend, specs=specs), on(device, args, dtype)
    tolerance = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    assert_trees_close(compiled(*args), compiled.reference(*args), tolerance)
