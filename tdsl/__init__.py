"""A small dataflow language for tensor programs, compiled to fused, tuned Triton and C kernels."""

import importlib as _importlib
import typing as _typing
from math import inf, nan, pi

from tdsl import lang as _lang
from tdsl import nn
from tdsl.bridge import from_torch, torch_backend
from tdsl.function.jit import jit
from tdsl.function.jit import run_eagerly as _run_eagerly
from tdsl.ir.dtypes import (
    bfloat16,
    bool,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)
from tdsl.ir.errors import (
    CacheMiss,
    CheckError,
    CompileError,
    ConfigError,
    DTypeError,
    Error,
    NumericsError,
    ShapeError,
    TraceError,
)
from tdsl.lang import *  # noqa: F403
from tdsl.lang import trace as _trace
from tdsl.lang import unsupported as _unsupported
from tdsl.lang.dims import dim, dims

_trace.hooks.run_eagerly = _run_eagerly
_trace.hooks.jit = jit

# fmt: off
__all__ = [  # noqa: RUF022
    "CacheMiss", "CheckError", "CompileError", "ConfigError", "DTypeError", "Error", "NumericsError",
    "ShapeError", "TraceError", "bfloat16", "bool", "dim", "dims", "float16", "float32", "float64",
    "float8_e4m3fn", "float8_e5m2", "from_torch", "inf", "int8", "int16", "int32", "int64", "jit", "nan",
    "nn", "pi", "torch_backend", "uint8",
]
# fmt: on
__all__ += vars(_lang)["__all__"]


def __getattr__(name: str) -> _typing.Any:
    if name in ("fp16", "optim", "random", "testing"):  # loaded at first use: testing needs Hypothesis
        return _importlib.import_module(f"tdsl.{name}")
    return _unsupported.missing(__name__, name)
