"""Brings the caller's tensors and arrays to the form that compiled programs take, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tdsl.ir import dtypes
from tdsl.ir.dtypes import DType
from tdsl.ir.errors import DTypeError, TraceError
from tdsl.ir.location import here
from tdsl.lang import operands

CPU = torch.device("cpu")
#: Kernels for a GPU assume that every tensor starts on a multiple of this many bytes.
ALIGNMENT = 16


def to_torch(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory where torch can, else copies it."""
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W", "E"])
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):  # on an axis of size 1
        array = array.copy()
    if array.dtype == dtypes.bfloat16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(value: Any) -> np.ndarray:
    """A tensor, an array or a number as an array."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype is torch.bfloat16:
        return value.detach().view(torch.int16).numpy(force=True).view(dtypes.bfloat16.numpy)
    return value.numpy(force=True)


def dense(value: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """A contiguous, aligned tensor on `device`: the value itself if it is one."""
    tensor = to_torch(value) if isinstance(value, np.ndarray) else value
    tensor = tensor.to(device).resolve_neg().contiguous()
    return aligned(tensor) if on_gpu(device) else tensor


def on_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def written_back(result: torch.Tensor, donated: torch.Tensor | np.ndarray) -> torch.Tensor:
    """Puts a result that took over the `dense` form of `donated` into `donated` itself, if that can hold it.

    Gives `donated` where that is as good a result, and otherwise `result`.
    """
    if _may_overlap_itself(donated):
        return result
    if isinstance(donated, torch.Tensor):
        with torch.inference_mode(donated.is_inference()):
            donated.copy_(result)
        return donated if donated.is_contiguous() and donated.device == result.device else result
    if donated.flags.writeable and _bounds(donated) != _bounds(result):
        donated[...] = to_numpy(result)
    return result


def _may_overlap_itself(value: torch.Tensor | np.ndarray) -> bool:
    """As a broadcast does, or a sliding window."""
    strides, reach = (value.strides, value.itemsize) if isinstance(value, np.ndarray) else (value.stride(), 1)
    for stride, size in sorted(zip(map(abs, strides), value.shape)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def integer(value: Any, name: str, dtype: DType) -> int:
    """A run-time int argument, checked to fit the dtype of its spec."""
    if not operands.holds(dtype, value):
        raise DTypeError(f"argument {name} is {value}, which does not fit in {dtype}", at=here())
    return int(value)


def goes_anywhere(value: Any) -> bool:
    """Whether this is a random key or a 0-d CPU tensor."""
    if tuple(value.shape) == (2,) and dtypes.lookup(value.dtype) is dtypes.int64:
        return True
    return value.ndim == 0 and device_of(value) == CPU


def device_of(value: Any) -> torch.device:
    return value.device if isinstance(value, torch.Tensor) else CPU


def common_device(named: Sequence[tuple[str, Any]]) -> torch.device:
    """The device on which a call with these tensors and arrays runs."""
    devices = {device_of(value): name for name, value in reversed(named) if not goes_anywhere(value)}
    if len(devices) > 1:
        places = [f"{name} is on {device}" for device, name in reversed(devices.items())]
        raise TraceError(
            "the tensors are on different devices", *places, "Move them with .to(device).", at=here()
        )
    loose = sorted((device_of(value) for _, value in named), key=CPU.__eq__)
    return next(iter([*devices, *loose, torch.get_default_device()]))


def _bounds(value: torch.Tensor | np.ndarray) -> tuple[int, int]:
    """The first address that a tensor or array uses, and the one after its last."""
    if isinstance(value, np.ndarray):
        return np.lib.array_utils.byte_bounds(value)
    start = value.data_ptr()
    if value.is_contiguous():
        return start, start + value.nbytes
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride()))
    return start, start + (last + 1) * value.itemsize


def apart(tensors: Sequence[torch.Tensor]) -> bool:
    """A quick test that no two of these contiguous tensors overlap."""
    reach = 0
    for start, length in sorted([(x.data_ptr(), x.nbytes) for x in tensors]):
        if start < reach:
            return False
        reach = start + length
    return True


def overlapping(values: Sequence[Any]) -> set[int]:
    """The positions of the tensors and arrays that may share memory with another."""
    spans = sorted(
        (*_bounds(x), i) for i, x in enumerate(values) if isinstance(x, (torch.Tensor, np.ndarray))
    )
    shared: set[int] = set()
    reach, owner = 0, -1
    for start, end, i in spans:
        if start < min(end, reach):
            shared |= {i, owner}
        if end > reach:
            reach, owner = end, i
    return shared
