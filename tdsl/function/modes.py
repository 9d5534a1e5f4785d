"""torch's dispatch modes and tracers, under which a tensor need not be the memory that it seems."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils import _python_dispatch

from tdsl.ir.errors import TraceError


def dispatching() -> bool:
    """Whether this thread has a dispatch mode."""
    early = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    return early or bool(torch._C._len_torch_dispatch_stack())


def only_observed() -> bool:
    """Whether none of the modes is one of torch's tracers: fake, functional or proxy."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    return bool(stack) and not any(mode.is_infra_mode() for mode in stack)


def suspended() -> contextlib.AbstractContextManager[Any]:
    """Turns this thread's dispatch modes off."""
    return _python_dispatch._disable_current_modes() if dispatching() else contextlib.nullcontext()


def unsupported_tracer() -> TraceError:
    return TraceError._here(
        "torch.jit.trace and torch.func.functionalize do not work on a jitted function", "Use torch.compile."
    )


def refuse_tracing() -> None:
    if torch._C._is_tracing():
        raise unsupported_tracer()


def autocast_dtypes() -> tuple[Any, ...]:
    return tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    )
