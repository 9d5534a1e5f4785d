"""The function that a command names, and arguments for it from `NAME=VALUE` words."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import inspect
import itertools
import math
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tdsl.function import arrays
from tdsl.function.jit import Function, dotted, jit
from tdsl.ir import DType, Spec, dtypes, sizes
from tdsl.ir.errors import ConfigError, Error, suggestion
from tdsl.lang import pytree
from tdsl.lang.annotations import Each, Fields, axes_in, symbols_in
from tdsl.lang.dims import Dim, wrap
from tdsl.runtime import choose
from tdsl.runtime.settings import FIRST_FOLDER, working_folder

MOST_COMBINATIONS = 10_000
_BATCH = re.compile(r"batch\d")

Values = Mapping[str, Any]


def load(name: str) -> Function:
    """The function for `FILE.py:FUNCTION` or `module:FUNCTION`; a plain one is jitted."""
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise ConfigError(f"{name!r} names no function", "Write FILE.py:FUNCTION or module:FUNCTION.")
    if place.endswith(".py") and not Path(place).is_file():
        raise ConfigError(f"there is no file {place}")
    try:
        module = _import(place)
    except Error:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = [f"at {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:]]
        raise ConfigError(
            f"{place} could not be imported: {type(error).__name__}: {error}", *where
        ) from error
    found = dotted(module, attribute)
    if not callable(found):
        jitted = [key for key, value in vars(module).items() if isinstance(value, Function)]
        raise ConfigError(
            f"{place} has no function {attribute}", suggestion(attribute, jitted) if jitted else ""
        )
    return found if isinstance(found, Function) else jit(found)


def _import(place: str) -> Any:
    if not place.endswith(".py"):
        sys.path.insert(0, str(working_folder() or FIRST_FOLDER))
        return importlib.import_module(place)
    path = Path(place).absolute()
    sys.path.insert(0, str(path.parent))
    taken = getattr(sys.modules.get(path.stem), "__file__", str(path)) != str(path)
    spec: Any = importlib.util.spec_from_file_location(f"{path.stem}_script" if taken else path.stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def parse_assignments(words: Sequence[str]) -> dict[str, list[Any]]:
    """`B=1,8` is a list, and `T=128..2048` doubles from end to end. The shell may cut a list at spaces."""
    joined: list[str] = []
    for word in words:
        if "=" not in word and joined and (joined[-1].rstrip().endswith((",", "=")) or word.startswith(",")):
            joined[-1] += word
        else:
            joined.append(word)
    found: dict[str, list[Any]] = {}
    for word in joined:
        name, _, text = (part.strip() for part in word.partition("="))
        items = [item.strip() for item in re.split(r",(?![^(\[]*[)\]])", text) if item.strip()]
        if not name.isidentifier() or not items:
            raise ConfigError(f"{word!r} is not NAME=VALUE", "Write sizes as B=8, B=1,8 or T=128..2048.")
        if name in found:
            raise ConfigError(f"{name} is given twice", f"Write several values as {name}=1,8.")
        values = [value for item in items for value in _values(name, item)]
        found[name] = list({repr(value): value for value in values}.values())
    if (count := math.prod(map(len, found.values()))) > MOST_COMBINATIONS:
        raise ConfigError(f"these sizes make {count:,} combinations, and the most is {MOST_COMBINATIONS:,}")
    return found


def _values(name: str, text: str) -> Iterator[Any]:
    if match := re.fullmatch(r"(\d{1,18})\s*\.\.\s*(\d{1,18})", text):
        size, last = map(int, match.groups())
        if size > last:
            raise ConfigError(f"the range {name}={text} is reversed", f"Write {name}={last}..{size}.")
        while size < last:
            yield size
            size = max(2 * size, 1)
        yield last
        return
    try:
        yield ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        yield int(text) if text.isdecimal() and len(text) < 19 else text


class Subject:
    """A function with the sizes and static arguments that the user gave."""

    def __init__(
        self, name: str, words: Sequence[str] | None, dtype: str | None, backend: str | None
    ) -> None:
        self.assignments = parse_assignments(words or ())
        function = load(name)
        self.function = function.with_options(backend=backend) if backend else function
        self.name = function.__name__
        self.dtype = None if dtype is None else dtypes.lookup(dtype)
        if dtype is not None and not (self.dtype and self.dtype.is_float):
            floats = (option.name for option in dtypes.ALL if option.is_float)
            raise ConfigError(f"--dtype cannot be {dtype!r}", suggestion(dtype, floats))
        self.signature, self.example = self.function.signature, self.function.options.example
        self.example_takes = dict(inspect.signature(self.example).parameters) if self.example else {}
        batched = ... in axes_in(self.signature.templates)
        self.size_names = sorted({s.name for s in symbols_in(self.signature.templates)})
        known = [*self.size_names, *self.example_takes, *self.signature.parameters]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in self.example_takes.values())
        for given, values in self.assignments.items():
            is_size = given in self.size_names or (batched and _BATCH.fullmatch(given))
            if not (is_size or self.takes_any or given in known):
                advice = suggestion(given, dict.fromkeys([*known, "batch0"] if batched else known))
                raise ConfigError(f"{self.name} has no size or argument {given}", advice)
            for value in values if is_size else ():
                if type(value) is not int or not 0 <= value < 2**62:
                    raise ConfigError(f"the size {given} must be a whole number from 0, not {value!r}")

    @property
    def device(self) -> torch.device:
        return choose.default_device(self.function.settings.backend)

    def combinations(self) -> list[Values]:
        return [dict(zip(self.assignments, row)) for row in itertools.product(*self.assignments.values())]

    def only(self) -> Values:
        for name, values in self.assignments.items():
            if len(values) > 1:
                raise ConfigError(f"this command takes one value for {name}, not {len(values)}")
        return self.combinations()[0]

    def arguments(self, values: Values, symbolic: bool = False) -> inspect.BoundArguments:
        """With a spec in place of each tensor, unless `example` made it. `symbolic` lets sizes be missing."""
        bound = self._from_example(values) if self.example else self.signature.python.bind_partial()
        for name, parameter in self.signature.parameters.items():
            template = self.signature.templates.get(name)
            plain = not isinstance(template, Each) and not (isinstance(template, Spec) and template.sizes)
            named = str(template) in values if isinstance(template, Dim) else name in values
            if name in values and name not in self.example_takes and plain:
                bound.arguments[name] = values[name]
            elif name in bound.arguments or (parameter.default is not parameter.empty and not named):
                continue
            elif template is not None:
                bound.arguments[name] = self._stand_in(name, template, values, symbolic)
            elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise ConfigError(
                    f"{self.name}'s argument {name} has no spec and no value",
                    f"Annotate it (tdsl.float32[B, D]), write {name}=VALUE, or give jit an example=.",
                )
        return bound

    def _from_example(self, values: Values) -> inspect.BoundArguments:
        assert self.example is not None
        given = {name: x for name, x in values.items() if self.takes_any or name in self.example_takes}
        if self.dtype and "dtype" in self.example_takes:
            given["dtype"] = self.dtype.torch
        try:
            inspect.signature(self.example).bind(**given)
        except TypeError as error:
            raise ConfigError(f"{self.name}'s example: {error}", "Give it as NAME=VALUE.") from None
        made = self.example(**given)
        try:
            bound = self.signature.example_arguments(made)
        except TypeError:
            count = len(made) if type(made) in (tuple, list) else 1
            raise ConfigError(f"{self.name}'s example returns too many arguments: {count}") from None
        for name, tree in bound.arguments.items() if self.dtype and "dtype" not in given else ():
            specs = pytree.tree_leaves(self.signature.templates.get(name))
            fixed = any(isinstance(spec, Spec) and spec.dtype and spec.dtype.is_float for spec in specs)
            bound.arguments[name] = tree if fixed else pytree.tree_map(self._in_dtype, tree)
        return bound

    def _in_dtype(self, leaf: Any) -> Any:
        floating = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        return leaf.to(self.dtype.torch) if floating and self.dtype else leaf

    def _stand_in(self, name: str, template: Any, values: Values, symbolic: bool) -> Any:
        # `slots=4` also gives M, for an argument `slots: M`.
        dims = {n: t for n, t in self.signature.templates.items() if isinstance(t, Dim) and n in values}
        values = {**{str(dim): values[n] for n, dim in dims.items()}, **values}

        def size(written: Any) -> Any:
            if not isinstance(written, Dim):
                return written
            missing = [s.name for s in written.size.symbols if s.name not in values]
            if missing and not symbolic:
                wanted = " ".join(f"{n}=..." for n in self.size_names if n not in values)
                raise ConfigError(f"argument {name} needs the size {missing[0]}", f"Add {wanted}")
            return wrap(
                sizes.substitute(written.size, {s: values.get(s.name, s) for s in written.size.symbols})
            )

        def made(part: Any) -> Any:
            if isinstance(part, Spec):
                batch = [values[key] for key in sorted(values) if _BATCH.fullmatch(key)]
                shape = [n for axis in part.sizes for n in (batch if axis is ... else [size(axis)])]
                return Spec(part.dtype or self.dtype or dtypes.float32, tuple(shape))
            if isinstance(part, Fields) and None not in part.fields.values():
                return pytree.join(part.kind, list(part.fields), [made(x) for x in part.fields.values()])
            if isinstance(part, Each) and part.kind is not dict and type(values.get(name)) is int:
                return (tuple if part.kind is tuple else list)(made(part.item) for _ in range(values[name]))
            if isinstance(part, Each | Fields) or part is None:
                advice = f"Write {name}=COUNT for a list, or give jit an example=."
                raise ConfigError(f"the spec of argument {name} does not say all that is in it", advice)
            parts = pytree.split(part)
            return size(part) if parts is None else pytree.join(*parts[:2], [made(x) for x in parts[2]])

        return made(template)

    def with_data(self, bound: inspect.BoundArguments, given: Values | None = None) -> inspect.BoundArguments:
        """Real tensors on the device: those `given` by name, else random floats and small indices."""
        random, device = torch.Generator().manual_seed(0), self.device
        leaves, structure = pytree.flatten(bound.arguments)
        shortest = min((n for x in leaves if isinstance(x, Spec) for n in x.sizes if n), default=1)

        def real(path: str, leaf: Any) -> Any:
            leaf = (given or {}).get(path, leaf)
            if isinstance(leaf, Spec) and leaf.dtype:
                leaf = _random(leaf.sizes, leaf.dtype, shortest, random)
            return (
                arrays.dense(leaf, device) if hasattr(leaf, "shape") and not isinstance(leaf, Dim) else leaf
            )

        made = map(real, pytree.named_paths(bound.arguments), leaves)
        bound.arguments = pytree.unflatten(structure, made)
        return bound


def _random(shape: Sequence[int], dtype: DType, limit: int, random: torch.Generator) -> torch.Tensor:
    try:
        if dtype.is_float:
            return (torch.randn(shape, generator=random) if shape else torch.tensor(0.5)).to(dtype.torch)
        high = 2 if dtype is dtypes.bool else min(limit, 127) if shape else 1
        return torch.randint(high, shape, generator=random).to(dtype.torch)
    except RuntimeError as error:
        raise ConfigError(f"there is no room for an argument of shape {list(shape)}") from error
