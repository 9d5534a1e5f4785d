"""Keeps captured tensors live: nothing may freeze their values while the function is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tdsl import lang
from tdsl.function import arrays
from tdsl.function.functorch import is_transformed
from tdsl.ir.errors import TraceError
from tdsl.lang import pytree
from tdsl.lang.dims import Dim
from tdsl.lang.operands import Array
from tdsl.lang.tensor import Tensor

_UNARY = ["abs", "exp", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "sin", "cos", "square", "reciprocal"]
_CASTS = {"float": "float32", "half": "float16", "bfloat16": "bfloat16", "double": "float64"}
_OPERATORS = ["add", "sub", "mul", "matmul", "pow", "floordiv", "and", "or", "xor", "lshift", "rshift"]
_OPERATORS += ["eq", "ne", "lt", "le", "gt", "ge", "getitem"]
#: torch's functions that turn a tensor's values into Python's.
_READS = (
    "item",
    "tolist",
    "__float__",
    "__int__",
    "__index__",
    "__bool__",
    "is_nonzero",
    "equal",
    "allclose",
)
#: All that torch may do with a tensor of one of its transforms, whose views would not follow it.
_DESCRIPTIONS = ("__get__", "size", "dim", "numel", "is_floating_point", "__len__")
#: By the name of an attribute that Python may branch on, the one that decides it.
_FACTS = {"requires_grad": "requires_grad"} | dict.fromkeys(("device", "is_cuda", "is_cpu"), "device")

#: By torch's name and the number of arguments, the same function of tdsl's tensors.
_TRANSLATIONS: dict[tuple[str, int], Callable[..., Any]] = {
    **{(name, 1): getattr(lang, name) for name in (*_UNARY, "sum", "mean")},
    **{(name, 1): operator.methodcaller("astype", dtype) for name, dtype in _CASTS.items()},
    **{(name, 1): operator.attrgetter(ours) for name, ours in (("T", "T"), ("t", "T"), ("mT", "mT"))},
    **{(name, 2): getattr(operator, f"__{name}__") for name in _OPERATORS},
    **{(name, count): Tensor.reshape for name in ("reshape", "view") for count in range(2, 10)},
    ("neg", 1): operator.neg,
    ("invert", 1): operator.invert,
    ("div", 2): operator.truediv,
    ("remainder", 2): operator.mod,
    ("rsub", 2): lambda x, y: y - x,
    ("rdiv", 2): lambda x, y: y / x,
    ("rpow", 2): lambda x, y: y**x,
}


class LiveCaptures(TorchFunctionMode):
    """While a function is traced, torch would compute `w * 2` just once. This puts it in the graph."""

    def __init__(self) -> None:
        super().__init__()
        #: Tensors that the traced code made from nothing, which nobody else can change.
        self._own: dict[int, torch.Tensor] = {}
        #: The others that it used, and by their ids, what it may have learnt of each.
        self._others: list[Any] = []
        self.used: dict[int, dict[str, Any]] = {}

    def use(self, value: Array) -> dict[str, Any]:
        if id(value) not in self.used:
            self._others.append(value)
            nested = getattr(value, "is_nested", False)  # which has no shape, and is refused later
            self.used[id(value)] = {} if nested else {"dtype": value.dtype, "shape": value.shape}
        return self.used[id(value)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = pytree.tree_leaves((args, kwargs))
        outside = [x for x in leaves if isinstance(x, torch.Tensor) and id(x) not in self._own]
        traced = any(isinstance(x, Tensor | Dim) for x in leaves)
        name = getattr(function, "__name__", "")
        name = (function.__self__.__name__ if name == "__get__" else name).strip("_")
        for x in outside:
            self.use(x).update({_FACTS[name]: getattr(x, _FACTS[name])} if name in _FACTS else {})
        if outside and function.__name__ in _READS:
            raise _frozen(name)
        translation = _TRANSLATIONS.get((name, len(args)))
        in_place = function.__name__.endswith("_") and not function.__name__.endswith("__")
        plain = not kwargs and not in_place
        if (outside or traced) and translation and plain and isinstance(args[0], torch.Tensor):
            return translation(lang.asarray(args[0]), *args[1:])
        if traced:
            raise TraceError._here(
                f"torch's {name} cannot take a traced tensor or size",
                "Use the functions of tdsl and tdsl.nn.",
            )
        draws = name.startswith("rand") or name in ("normal", "uniform", "bernoulli", "multinomial")
        if draws and kwargs.get("generator") is None:  # with a generator of its own, it makes a constant
            raise TraceError._here(
                f"torch's {name} would draw only once, when the function is traced",
                "Pass a key from tdsl.random.key, and use tdsl.random.",
            )
        if any(map(is_transformed, outside)) and function.__name__ not in _DESCRIPTIONS:
            raise _frozen(name)
        result = function(*args, **kwargs)
        if any(map(is_transformed, outside)) and isinstance(result, torch.Tensor):  # such as `.data`
            raise _frozen(name)
        for made in (x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)):
            if not outside:
                self._own[id(made)] = made
            elif not any(_follows(made, x, name) for x in outside):
                raise _frozen(name)
        if isinstance(result, Array | tuple | list) and not isinstance(result, torch.Size):
            for x in filter(arrays.has_memory, outside):  # a view does not follow `x.data = ...`
                self.use(x)["data_ptr()"] = x.data_ptr()
        return result


def _frozen(name: str) -> TraceError:
    return TraceError._here(
        f"torch's {name} of a captured tensor would run only once, when the function is traced",
        "Use tdsl's functions on it, or compute this outside and capture the result.",
    )


def _follows(made: torch.Tensor, source: torch.Tensor, name: str) -> bool:
    """Whether `made` shows every later change to `source`, and loses none of its gradient by accident."""
    shared = torch._C._is_alias_of(made, source)  # type: ignore[attr-defined]
    return made is source or (shared and (not source.requires_grad or name in ("detach", "data")))
