"""Runs torch's models. Each way in loads the rest when it is called, since Dynamo takes seconds to import."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tdsl.bridge.collecting import without_full_collections

if TYPE_CHECKING:
    from tdsl.function.jit import Function

#: By the options, the library calls that have been warned of. Dynamo compiles a line again for new guards.
_told: dict[str, set[Any]] = {}


def torch_backend(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="tdsl")` calls. Pass it as `backend=` where tdsl is not installed."""
    with without_full_collections():
        from tdsl.bridge.backend import compile_model

        return compile_model(module, inputs, mode, options or {}, _told)


vars(torch_backend)["reset"] = _told.clear  # which `torch.compiler.reset` calls


def from_torch(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **jit_options: Any,
) -> Function:
    """The module as a jitted function. It takes the arguments of `torch.export.export`, and of `jit`."""
    from tdsl.bridge.modules import jitted_module

    return jitted_module(module, args, dict(kwargs or {}), dynamic_shapes, jit_options)
