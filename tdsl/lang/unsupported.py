"""Errors for names that tdsl lacks: what is not supported yet, and what it spells differently."""

from __future__ import annotations

import difflib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from tdsl.ir.errors import DTypeError, TraceError

_REASONS = {
    "imag": "there are no complex numbers.",
    **dict.fromkeys(
        ("nonzero", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
        "the size of its result depends on values. tdsl.where keeps the shape.",
    ),
}

_SPELLINGS = {
    "view": "x.reshape(shape)",
    "flatten": "x.reshape(-1)",
    "ravel": "x.reshape(-1)",
    "permute": "x.transpose(order)",
    "t": "x.T",
    "unsqueeze": "tdsl.expand_dims(x, axis=axis) or x[:, None]",
    "expand": "tdsl.broadcast_to(x, shape)",
    "cat": "tdsl.concat(tensors, axis)",
    "repeat_interleave": "tdsl.repeat(x, count, axis)",
    "repeat": "tdsl.tile(x, counts) for torch's meaning, or tdsl.repeat(x, count, axis) for NumPy's",
    "split": "tdsl.split(x, number_of_parts, axis)",
    "outer": "a[:, None] * b",
    "norm": "tdsl.sqrt(tdsl.sum(x * x, axis))",
    "chunk": "tdsl.split(x, count, axis)",
    "gather": "tdsl.take_along_axis(x, indices, axis=axis)",
    "masked_fill": "tdsl.where(mask, value, x)",
    "clamp": "tdsl.clip(x, min, max)",
    "detach": "tdsl.stop_gradient(x)",
    "backward": "tdsl.grad(f)",
    "numel": "x.size",
    "dim": "x.ndim",
    "to": "x.astype(dtype)",
    "type_as": "x.astype(other.dtype)",
    "float": "x.astype(tdsl.float32)",
    "half": "x.astype(tdsl.float16)",
    "double": "x.astype(tdsl.float64)",
    "long": "x.astype(tdsl.int64)",
    **dict.fromkeys(("array", "tensor"), "tdsl.asarray(values)"),
    **dict.fromkeys(("dot", "mm", "bmm"), "a @ b"),
    **dict.fromkeys(("rand", "randn"), "tdsl.random.uniform(key, shape) or tdsl.random.normal(key, shape)"),
    **dict.fromkeys(("values", "indices"), "tdsl.max for the values, and tdsl.argmax for the indices"),
    **dict.fromkeys(("contiguous", "clone", "copy"), "x itself: tensors have no layout and never change"),
    **dict.fromkeys(("device", "cpu", "cuda"), "nothing: a function runs on the device of its arguments"),
    **dict.fromkeys(("item", "numpy", "tolist"), "return x: it has no value until the function has run"),
}


class _NoSuchAttribute(TraceError, AttributeError):
    """Lets `hasattr` and `getattr` with a default work."""

    __qualname__ = "TraceError"


class _NoSuchDType(DTypeError, AttributeError):
    __qualname__ = "DTypeError"


def spelling(name: str) -> str:
    """How tdsl writes what torch or NumPy calls `name`; "" if nothing is like it."""
    if name.startswith("_"):
        return ""
    name = name.rstrip("_")
    modules = [module for module in map(sys.modules.get, ("tdsl", "tdsl.nn")) if module]
    homes = {public.replace("_", ""): (m, public) for m in modules for public in vars(m).get("__all__", ())}
    close = difflib.get_close_matches(name.lower().replace("_", ""), homes, 1, cutoff=0.8)
    if name in _SPELLINGS or not close:
        return _SPELLINGS.get(name, "")
    module, public = homes[close[0]]
    found = vars(module)[public]
    if not inspect.isfunction(found):
        return f"{module.__name__}.{public}"
    parameters = inspect.signature(found).parameters.values()
    needed = ", ".join(p.name for p in parameters if p.default is p.empty or p.name == "dim")
    return f"{module.__name__}.{public}({needed})"


def no_attribute(owner: str, name: str, instead: str) -> AttributeError:
    if name.startswith("_"):  # libraries probe for these
        return AttributeError(f"{owner} has no attribute {name!r}")
    return _NoSuchAttribute._here(f"{owner} has no .{name}", f"Write {instead}." if instead else "")


def missing(module: str, name: str) -> Callable[..., NoReturn]:
    """What a module gives for a name that is not there."""
    if name in ("complex64", "complex128"):
        raise _NoSuchDType._here("complex numbers are not supported yet")
    if name not in _REASONS:
        raise no_attribute(module, name, spelling(name))

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError._here(f"{name} is not supported yet: {_REASONS[name]}")

    return refuse
