"""Teaches einops our tensors, whichever is imported first. tdsl itself never imports it."""

from __future__ import annotations

import functools
import sys
from typing import Any

from tdsl.lang import linalg, manipulation
from tdsl.lang.tensor import Tensor


class _Operations:
    """What einops asks of a framework, beyond the methods that a `Tensor` shares with NumPy's arrays."""

    framework_name = "tdsl"
    transpose = staticmethod(manipulation.permute_dims)
    stack_on_zeroth_dimension = staticmethod(manipulation.stack)
    add_axis = staticmethod(manipulation.expand_dims)
    tile = staticmethod(manipulation.tile)
    concat = staticmethod(manipulation.concat)
    einsum = staticmethod(linalg.einsum)

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.dtype.is_float


@functools.cache  # a class holds its subclasses only weakly
def _subclass(base: type) -> type:
    return type("TdslBackend", (_Operations, base), {})


class _Watcher:
    """It finds no module, but is asked for each. einops imports more of its own after its back ends."""

    @staticmethod
    def find_spec(*_: Any, **__: Any) -> None:
        if base := getattr(sys.modules.get("einops._backends"), "AbstractBackend", None):
            _subclass(base)  # einops looks among the subclasses


def register() -> None:
    _Watcher.find_spec()
    if "einops._backends" not in sys.modules:
        sys.meta_path.insert(0, _Watcher)
