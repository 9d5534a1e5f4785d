"""Brings the caller's tensors and arrays to the form that compiled programs take, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from tdsl.ir import DType, dtypes
from tdsl.ir.dtypes import to_numpy, to_torch
from tdsl.ir.errors import DTypeError, TraceError
from tdsl.lang import operands
from tdsl.lang.operands import Array

CPU = torch.device("cpu")
#: Kernels for a GPU assume that every tensor starts on a multiple of this many bytes.
ALIGNMENT = 16
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def is_stand_in(value: Any) -> bool:
    """Whether this is one of the tensors with which torch works out shapes."""
    return isinstance(value, FakeTensor | FunctionalTensor) or (
        isinstance(value, torch.Tensor) and value.is_meta
    )


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def check_kind(value: Array, what: str) -> None:
    """Refuses a subclass that means more than the numbers in its memory."""
    kind: Any = type(value)
    if kind is np.ndarray or kind in _ORDINARY:
        return
    if isinstance(value, torch.Tensor):
        if (_is_wrapper(value) and not is_stand_in(value)) or torch.nn.parameter.is_lazy(value):
            advice = "Pass the plain tensor that it stands for, as a DTensor's to_local() gives."
            raise DTypeError._here(f"{what} is a {kind.__name__}, not a dense tensor", advice)
    elif np.ma.is_masked(value):
        advice = "Pass x.filled(value), and x.mask beside it."
        raise DTypeError._here(f"{what} is a masked array, whose mask a kernel cannot see", advice)
    elif kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
        advice = "Pass np.asarray(x) if its numbers are all that matters."
        raise DTypeError._here(f"{what} is a {kind.__name__}, which has arithmetic of its own", advice)


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether there is an address for each element."""
    if _is_wrapper(tensor) or tensor.is_meta:
        return False
    try:
        memory = tensor.untyped_storage()
        return sum(span(tensor)) <= memory.data_ptr() + memory.nbytes()
    except RuntimeError:
        return False


def alignment(device: torch.device, itemsize: int) -> int:
    return ALIGNMENT if on_gpu(device) else itemsize


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether a kernel could take the tensor as it is, but for its strides."""
    try:
        if type(tensor) not in _ORDINARY or tensor.is_neg() or tensor.is_meta:
            return False
        start, memory = tensor.data_ptr(), tensor.untyped_storage()
        aligned = not start % alignment(tensor.device, tensor.itemsize)
        return aligned and start + tensor.nbytes <= memory.data_ptr() + memory.nbytes()
    except RuntimeError:
        return False


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a kernel can take the tensor as it is."""
    return is_addressable(tensor) and tensor.is_contiguous()


def plain_condition(x: str, device: torch.device, itemsize: int) -> str:
    """`is_plain(x)` as source, for an ordinary tensor. It may raise, which means no."""
    step = alignment(device, itemsize)
    return (
        f"{x}.is_contiguous() and not {x}.is_neg() and not (start := {x}.data_ptr()) % {step}"
        f" and start + {x}.nbytes <= (memory := {x}.untyped_storage()).data_ptr() + memory.nbytes()"
    )


def readable(value: Any, what: str) -> Any:
    """The value, if it is not a tensor; else an ordinary tensor with memory, and with any strides."""
    if isinstance(value, Array):
        check_kind(value, what)
    if not isinstance(value, torch.Tensor):
        return value
    if type(value) not in _ORDINARY and not _is_wrapper(value):
        claimed = value.shape, value.dtype
        with torch._C.DisableTorchFunctionSubclass():
            value = value.as_subclass(torch.Tensor)
        if claimed != (value.shape, value.dtype):
            raise DTypeError._here(f"{what} has another shape or dtype than its memory")
    if value._is_zerotensor():
        return value.clone()
    if not has_memory(value):
        raise DTypeError._here(
            f"{what} has no memory for a kernel to read",
            "It is a fake, meta or functional tensor, or one of vmap's, or its storage was freed or shrunk.",
        )
    return value


def dense(value: Array, device: torch.device, what: str = "a tensor") -> torch.Tensor:
    """A plain tensor on `device`: the value itself if it is one."""
    if isinstance(value, torch.Tensor) and is_plain(value) and value.device == device:
        return value
    tensor = to_tensor(readable(value, what)).to(device).resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % alignment(tensor.device, tensor.itemsize) else tensor


def to_tensor(x: Any) -> Any:
    return to_torch(x) if isinstance(x, np.ndarray) else x


def copied(x: Any) -> Any:
    return x.clone() if isinstance(x, torch.Tensor) else x.copy("K") if isinstance(x, np.ndarray) else x


def requiring_grad(inputs: Sequence[Any]) -> tuple[int, ...]:
    return tuple(n for n, x in enumerate(inputs) if getattr(x, "requires_grad", False))


def on_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def written_back(result: torch.Tensor, donated: Array) -> torch.Tensor:
    """Puts a result that took over the `dense` form of `donated` into `donated` itself, if that can hold it.

    Gives `donated` where that is as good a result, and otherwise `result`.
    """
    if _may_overlap_itself(donated):
        return result
    if isinstance(donated, torch.Tensor):
        with torch.inference_mode(donated.is_inference()):
            donated.copy_(result)
        return donated if donated.is_contiguous() and donated.device == result.device else result
    if donated.flags.writeable and span(donated) != span(result):
        donated[...] = to_numpy(result)
    return result


def _may_overlap_itself(value: Array) -> bool:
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
        raise DTypeError._here(f"argument {name} is {value}, which does not fit in {dtype}")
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
    if len(every := {device_of(value) for _, value in named}) == 1:  # without a look at a symbolic size
        return every.pop()
    devices = {device_of(value): name for name, value in reversed(named) if not goes_anywhere(value)}
    if len(devices) > 1:
        places = [f"{name} is on {device}" for device, name in reversed(devices.items())]
        raise TraceError._here("the tensors are on different devices", *places, "Move them with .to(device).")
    loose = sorted((device_of(value) for _, value in named), key=CPU.__eq__)
    return next(iter([*devices, *loose, torch.get_default_device()]))


def span(value: Array) -> tuple[int, int]:
    """The first address that a tensor or array uses, and the bytes from there to its end."""
    if isinstance(value, np.ndarray):
        start, end = np.lib.array_utils.byte_bounds(value)
        return start, end - start
    if value.is_contiguous() or not value.numel():
        return value.data_ptr(), value.nbytes
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride()))
    return value.data_ptr(), (last + 1) * value.itemsize


def overlapping(spans: Sequence[tuple[int, int, int]]) -> set[int]:
    """Each is a `span` and a number. Gives the numbers of those that share memory with another."""
    shared: set[int] = set()
    reach, owner = 0, -1
    for start, length, number in sorted(spans):
        if start < reach and length:
            shared |= {number, owner}
        if start + length > reach:
            reach, owner = start + length, number
    return shared
