"""Picks the back end for a call, or for a target's name."""

from __future__ import annotations

import torch

from tdsl.codegen.target import gpu_target
from tdsl.ir.errors import ConfigError
from tdsl.runtime.backend import Backend
from tdsl.runtime.cpu import CpuBackend
from tdsl.runtime.interpreter import InterpretBackend
from tdsl.runtime.triton import TritonBackend, device_target


def backend_for_device(name: str, device: torch.device) -> Backend:
    """`name` is the `backend` setting, but not "numpy"."""
    if device.type == "cuda" and name in ("auto", "triton"):
        return TritonBackend(device_target(device), device)
    if device.type == "cpu" and name != "triton":
        return InterpretBackend() if name == "interpret" else CpuBackend()
    raise ConfigError(
        f"backend={name!r} cannot run tensors that are on {device}",
        '"triton" takes tensors on a GPU; "cpu" and "interpret" take tensors on the CPU',
    )


def default_device(name: str) -> torch.device:
    """Where to make tensors for this `backend` setting."""
    if name in ("auto", "triton") and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name == "triton":
        raise ConfigError(
            "the triton back end needs a GPU", "--backend interpret runs its kernels on the CPU."
        )
    return torch.device("cpu")


def backend_for_target(name: str) -> Backend:
    """One that compiles for `name`, and can also run if that is this machine."""
    if name == "cpu":
        return CpuBackend()
    target = gpu_target(name)
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        if (found := device_target(device)).name == name:
            return TritonBackend(found, device)
    return TritonBackend(target, torch.device("meta"))
