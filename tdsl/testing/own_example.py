"""Arguments from the `example=` that a function was jitted with, for where its specs are not enough."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tdsl.function.jit import Function
from tdsl.ir import DType, Spec
from tdsl.ir.errors import ConfigError
from tdsl.lang import pytree
from tdsl.lang.dims import Dim


def can_be_drawn(function: Function, name: str, made: Any) -> bool:
    """Only a single tensor or number with a spec is: a model's floats may be real weights."""
    return function.signature.templates.get(name) is not None and not pytree.split(made)


class OwnExample:
    """`named` are the sizes that the user has bounded."""

    def __init__(self, function: Function, named: Collection[str]) -> None:
        assert function.options.example is not None
        self.function, self.make = function, function.options.example
        parameters = inspect.signature(self.make).parameters.values()
        fixed = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        wanted = [p.name for p in fixed if p.default is p.empty or p.name in named]
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            leaves = pytree.tree_leaves(list(function.signature.templates.values()))
            axes = [n for x in leaves for n in (x.sizes if isinstance(x, Spec) else [x])]
            wanted += [*named, *(s.name for n in axes if isinstance(n, Dim) for s in n.size.symbols)]
        self.takes_dtype = "dtype" in wanted
        #: The sizes that it must be given.
        self.sizes = sorted(set(wanted) - {"dtype"})

    def __call__(self, sizes: Mapping[str, int], dtype: DType, seed: int) -> dict[str, Any]:
        """The arguments by parameter. `seed` decides what it gets from torch's generator for the CPU."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            made = self.make(**sizes, **({"dtype": dtype.torch} if self.takes_dtype else {}))
        args = tuple(made) if type(made) in (tuple, list) else (made,)
        signature = self.function.signature.python
        try:
            found = dict(signature.bind_partial(*args).arguments)
        except TypeError as error:
            raise ConfigError(f"{self.function.__name__}'s example returns {error}") from None
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                found |= {f"{name}[{n}]": x for n, x in enumerate(found.pop(name, ()))}
        return found
