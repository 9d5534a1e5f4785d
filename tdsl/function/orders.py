"""Lets a program read a transposed or channels-last input where it lies.

The program takes `x.permute(order)`, which is contiguous, and its graph begins by undoing that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from tdsl.function import arrays
from tdsl.ir import Graph, at, formulas

#: A tensor's axes, from the outermost in memory to the innermost. Empty for one that is taken as contiguous.
Order = tuple[int, ...]
#: The inputs of a graph that have an order, by their positions.
Orders = tuple[tuple[int, Order], ...]


def memory_order(value: Any) -> Order:
    """The order in which its elements fill their memory, unless it is contiguous or has to be copied."""
    if type(value) is np.ndarray:
        return () if value.flags.c_contiguous else _order(value.shape, value.strides, value.itemsize)
    if not isinstance(value, torch.Tensor) or not arrays.is_addressable(value) or value.is_contiguous():
        return ()
    return _order(value.shape, value.stride(), 1)


@lru_cache(maxsize=1024)
def _order(shape: tuple[int, ...], strides: tuple[int, ...], reach: int) -> Order:
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != reach:
            return ()
        reach *= shape[axis]
    return tuple(order)


def reordered(graph: Graph, orders: Orders) -> Graph:
    """The same program, for inputs that come `permuted`."""
    inputs, views = list(graph.inputs), list(graph.inputs)
    for n, order in orders:
        inputs[n] = replace(inputs[n], shape=tuple(inputs[n].shape[axis] for axis in order))
        with at(next((user.location for user in graph.users[views[n]]), views[n].location)):
            views[n] = formulas.unpermute(inputs[n], order)
    return replace(graph.renamed(graph.apply(views)), inputs=tuple(inputs)) if orders else graph


def permuted(value: Any, order: Order) -> Any:
    """A view of a tensor or an array with its axes in this order."""
    if not order:
        return value
    return value.transpose(order) if isinstance(value, np.ndarray) else value.permute(order)


def restored(inputs: Sequence[Any], orders: Orders) -> list[Any]:
    """From the tensors that a `reordered` graph takes, those for the original: copies, where they differ."""
    found = list(inputs)
    for n, order in orders:
        found[n] = found[n].permute(sorted(range(len(order)), key=order.__getitem__)).contiguous()
    return found
