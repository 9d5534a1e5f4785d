"""The Hypothesis strategy for a function's arguments, read from its specs and its trace."""

from __future__ import annotations

import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import torch
from hypothesis import strategies as st

from tdsl.function.jit import Function
from tdsl.function.tracing import Array, Traced
from tdsl.ir import DType, Graph, Node, Size, Spec, control, dtypes, sizes
from tdsl.ir.errors import ConfigError, DTypeError, Error, ShapeError, suggestion
from tdsl.lang import pytree
from tdsl.lang.annotations import Each, Fields, symbols_in
from tdsl.lang.dims import Dim
from tdsl.runtime import choose
from tdsl.testing.tensors import LAYOUTS, PATTERNS, Recipe, representable
from tdsl.testing.verify import jitted

_FLOATS = (dtypes.float32, dtypes.float16, dtypes.bfloat16, dtypes.float64)
_SMALL = (1, 2, 3, 0, 4, 5, 7)
_EDGES = tuple(tile + by for tile in (8, 16, 32, 64, 128, 256, 1024) for by in (-1, 0, 1))
#: The elements that an example's values may hold in all; each step of a loop counts as a value of this size.
_BUDGET, _STEP = 1 << 20, 1000
_TYPICAL = 64
#: The sizes for a function's own example, which makes its tensors before their cost is known.
_MODEST = (1, 2, 3, 4, 5, 7, 8, 16, 17, 32, 33)
_REACH = 4096  # how far a size is moved to meet a condition

Ranges = Mapping[str, tuple[Any, Any]]
NamedSizes = dict[str, int]
Choose = Callable[[Any], Any]


def arguments(
    fn: Callable[..., Any], ranges: Ranges | None = None, sizes: Mapping[str, Any] | None = None
) -> st.SearchStrategy[tuple[Any, ...]]:
    """A strategy for tuples of arguments that fit `fn`'s specs. `ranges` and `sizes` are inclusive.

    Sizes gather at 0, 1 and the edges of tiles. Tensors have every admitted dtype, odd layouts, and
    huge, tiny and tied values. An infinite end of a range is among the values; with two, so is NaN.
    A function's `example` makes the arguments that specs do not describe, and now and then all of them.
    """
    examples = Examples(jitted(fn), ranges or {}, sizes or {})
    return examples.strategy().filter(lambda example: not example.problem).map(lambda x: x.make()[0])


@dataclass(frozen=True)
class Example:
    #: Of the arguments by parameter, with a recipe in place of each tensor.
    leaves: Sequence[Any] = ()
    structure: pytree.Structure = None
    positional: int = 0
    device: torch.device | None = None
    cost: int = 0
    #: Why there are no such arguments, if there are none.
    problem: str = ""

    def make(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.map(lambda recipe: recipe.make(self.device or "cpu"))

    def map(self, change: Callable[[Recipe], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        made = pytree.unflatten(self.structure, (change(x) if type(x) is Recipe else x for x in self.leaves))
        return tuple(made.values())[: self.positional], dict(list(made.items())[self.positional :])


def _covers(key: str, path: str) -> bool:
    return path == key or path.startswith((f"{key}.", f"{key}["))


def _is_pair(ends: Any, suits: Callable[[Any], bool]) -> bool:
    return isinstance(ends, tuple | list) and len(ends) == 2 and all(map(suits, ends))


def _at(size: Size, values: NamedSizes) -> int:
    return sizes.evaluate(size, {s: values.get(s.name, int(s.range[0])) for s in sizes.symbols(size)})


def can_be_drawn(function: Function, name: str, made: Any) -> bool:
    """Only a single tensor or number with a spec is: a model's floats may be real weights."""
    return function.signature.templates.get(name) is not None and not pytree.split(made)


class _OwnExample:
    """`named` are the sizes that the user has bounded."""

    def __init__(self, function: Function, named: Collection[str]) -> None:
        assert function.options.example is not None
        self.function, self.make = function, function.options.example
        parameters = inspect.signature(self.make).parameters.values()
        fixed = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        wanted = [p.name for p in fixed if p.default is p.empty or p.name in named]
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            wanted += [*named, *(s.name for s in symbols_in(function.signature.templates))]
        self.takes_dtype = "dtype" in wanted
        #: The sizes that it must be given.
        self.sizes = sorted(set(wanted) - {"dtype"})

    def __call__(self, known: NamedSizes, dtype: DType, seed: int) -> dict[str, Any]:
        """The arguments by parameter. `seed` decides what it gets from torch's generator for the CPU."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            made = self.make(**known, **({"dtype": dtype.torch} if self.takes_dtype else {}))
        signature = self.function.signature
        try:
            found = dict(signature.example_arguments(made).arguments)
        except TypeError as error:
            raise ConfigError(f"{self.function.__name__}'s example returns {error}") from None
        if name := signature.rest:
            found |= {f"{name}[{n}]": x for n, x in enumerate(found.pop(name, ()))}
        return found


@dataclass
class Examples:
    function: Function
    ranges: Ranges
    limits: Mapping[str, Any]
    #: Arguments that are given rather than drawn.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: The one dtype for floating arguments.
    dtype: DType | None = None

    def __post_init__(self) -> None:
        self.name = self.function.__name__
        for key, ends in self.ranges.items():
            if not _is_pair(ends, lambda end: isinstance(end, Dim) or (isinstance(end, Real) and end == end)):
                raise ConfigError(
                    f"ranges[{key!r}] must be (least, greatest), in numbers or sizes, not {ends!r}"
                )
        self.own = _OwnExample(self.function, self.limits) if self.function.options.example else None
        self.spans: dict[str, sizes.Interval] = dict.fromkeys(
            self.own.sizes if self.own else (), (0, math.inf)
        )
        for name in self.spans.keys() & self.limits.keys():
            self._narrow(name, self.limits[name])
        stand_ins, _ = self._stand_ins(lambda options: options[-1])
        self.spans |= {s.name: sizes.interval(s) for s in symbols_in(stand_ins)}
        leaves = zip(pytree.named_paths(stand_ins), pytree.tree_leaves(stand_ins))
        drawn = {path: x for path, x in leaves if self._is_drawn(path, x)}
        for name, limit in self.limits.items():
            self._narrow(name, limit)
        for key, ends in self.ranges.items():
            found = [x for path, x in drawn.items() if _covers(key, path)]
            if not found:
                advice = suggestion(key, drawn)
                raise ConfigError(
                    f"ranges names {key!r}, which is no tensor or number of {self.name}", advice
                )
            self._check_range(key, ends, found)

    def _narrow(self, name: str, limit: Any) -> None:
        if name not in self.spans:
            raise ConfigError(
                f"sizes names {name!r}, which is no size of {self.name}", suggestion(name, self.spans)
            )
        ends = (limit, limit) if isinstance(limit, Integral) else limit
        if not _is_pair(ends, lambda end: isinstance(end, Integral)):
            raise ConfigError(f"sizes[{name!r}] must be a number or (least, greatest), not {limit!r}")
        least, most = self.spans[name]
        self.spans[name] = max(least, int(ends[0])), min(most, int(ends[1]))
        if self.spans[name][0] > self.spans[name][1]:
            raise ConfigError(
                f"sizes[{name!r}] = {limit!r} is impossible", f"{name} is from {least} to {most}."
            )

    def _check_range(self, key: str, ends: Any, leaves: list[Any]) -> None:
        for symbol in symbols_in(ends):
            if symbol.name not in self.spans:
                raise ConfigError(f"ranges[{key!r}] uses {symbol}, which is no size of {self.name}")
        known = {s: self.spans[s.name] for s in symbols_in(ends)}
        low, high = (
            sizes.interval(x.size, known)[n] if isinstance(x, Dim) else x for n, x in enumerate(ends)
        )
        for leaf in leaves:
            dtype = leaf.dtype if isinstance(leaf, Spec) else dtypes.float64
            if dtype and representable(low, high, dtype) is None:
                raise ConfigError(f"ranges[{key!r}] = {ends!r} is impossible: it holds no {dtype}")

    def _is_drawn(self, path: str, leaf: Any) -> bool:
        """A Python number is drawn if it has a range."""
        parameter = self.function.signature.parameters.get(path)
        counts = parameter is not None and parameter.annotation in (int, "int")
        return isinstance(leaf, Spec) or (path not in self.fixed and (isinstance(leaf, float) or counts))

    def _given(self, choose: Choose, dtype: DType) -> tuple[Mapping[str, Any], NamedSizes]:
        """The arguments that are not drawn, and the sizes that they were made for."""
        if self.own is None:
            return self.fixed, {}
        known = {}
        for name in self.own.sizes:
            low, high = self.spans[name]
            ends = [low, high] if name in self.limits else []
            known[name] = int(choose([*ends, *(n for n in _MODEST if low <= n <= high)] or [low]))
        made = self.own(known, dtype, choose(range(64)))
        whole = choose((True, False, False)) and self.limits.keys() <= known.keys()

        def is_drawn(name: str, value: Any) -> bool:
            if name in self.ranges and type(value) in (int, float):
                return True
            return can_be_drawn(self.function, name, value) and (name in self.ranges or not whole)

        return {name: x for name, x in made.items() if not is_drawn(name, x)}, known

    def _stand_ins(self, choose: Choose) -> tuple[dict[str, Any], NamedSizes]:
        """Arguments for `trace`, with every dtype, rank and length chosen; and the sizes settled so far."""
        floats = (self.dtype,) if self.dtype else _FLOATS
        usual, mixed = choose(floats), choose((False, False, False, True))
        batch = [Dim(sizes.symbol(f"batch{n}", role="name")) for n in range(choose((1, 0, 2)))]

        def made(part: Any, path: str) -> Any:
            if isinstance(part, Spec):
                shape = [n for axis in part.sizes for n in (batch if axis is ... else [axis])]
                return Spec(part.dtype or (choose(floats) if mixed else usual), tuple(shape))
            if isinstance(part, Each) and part.kind is not dict:
                items = (made(part.item, f"{path}[{n}]") for n in range(choose((1, 2))))
                return tuple(items) if part.kind is tuple else list(items)
            if part is None or isinstance(part, Each):
                raise ConfigError(
                    f"{self.name}'s argument {path} has no spec, so no values can be drawn for it",
                    "Annotate a tensor (tdsl.float32[B, D]) or pass specs= to tdsl.jit.",
                    "Give anything else a default, or give jit an example=.",
                )
            parts = (
                (part.kind, part.fields, part.fields.values())
                if isinstance(part, Fields)
                else pytree.split(part)
            )
            if parts is None:
                return part
            kind, keys, children = parts
            return pytree.join(
                kind, list(keys), [made(x, pytree.step(path, kind, k)) for k, x in zip(keys, children)]
            )

        found, (given, known) = {}, self._given(choose, usual)
        for name, parameter in self.function.signature.parameters.items():
            template, number = self.function.signature.templates.get(name), parameter.annotation
            if name in given:
                found[name] = given[name]
            elif f"{name}[0]" in given:
                found |= {key: x for key, x in given.items() if _covers(name, key)}
            elif template is None and name in self.ranges and number in (int, "int"):
                low, high = self.ranges[name]
                if not (isinstance(low, int) and isinstance(high, int)):
                    raise ConfigError(f"ranges[{name!r}] must be two ints, since {name} is a static int")
                found[name] = choose(range(low, max(low, high) + 1))
            elif template is None and parameter.default is not parameter.empty:
                found[name] = parameter.default
            elif template is None and number in (float, "float"):
                found[name] = 0.5
            elif name == self.function.signature.rest and isinstance(template, tuple):
                found |= {f"{name}[{n}]": made(item, f"{name}[{n}]") for n, item in enumerate(template)}
            elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                found[name] = made(template, name)
        if not any(isinstance(x, Spec | Dim | Array) for x in pytree.tree_leaves(found)):
            made(None, ", ".join(self.function.signature.parameters) or "list")
        return found, known

    def strategy(self) -> st.SearchStrategy[Example]:
        @st.composite
        def example(draw: Any) -> Example:
            try:
                return self._example(lambda options: options[draw(st.integers(0, len(options) - 1))])
            except (DTypeError, ShapeError, _Impossible) as error:
                return Example(problem=str(error))

        return example()

    def typical(self) -> Example:
        """Ordinary values in float16, where that is admitted, at sizes near 64."""

        def choose(options: Any) -> Any:
            if dtypes.float16 in options:
                return dtypes.float16
            sized = isinstance(options, list)
            return min(options, key=lambda n: abs(n - _TYPICAL)) if sized else options[0]

        return self._example(choose)

    def _example(self, choose: Choose) -> Example:
        stand_ins, known = self._stand_ins(choose)
        keywords = sum(p.kind is p.KEYWORD_ONLY for p in self.function.signature.parameters.values())
        positional, given = len(stand_ins) - keywords, list(stand_ins.items())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* has been traced")
            invocation = self.function.prepare([x for _, x in given[:positional]], dict(given[positional:]))
        traced, (leaves, structure) = invocation.traced, pytree.flatten(stand_ins)
        paths = pytree.named_paths(stand_ins)
        ranges = [
            next((self.ranges[k] for k in sorted(self.ranges)[::-1] if _covers(k, p)), None) for p in paths
        ]
        needs = [(c.right - c.left, c.relation) for c in traced.graph.conditions]
        needs += [
            (n.size, "<=") for x in leaves if isinstance(x, Spec) for n in x.sizes if isinstance(n, Dim)
        ]
        gaps = (ends[1] - ends[0] for ends in ranges if ends and all(isinstance(x, Dim | int) for x in ends))
        needs += [(gap.size, "<=") for gap in gaps if isinstance(gap, Dim)]
        known |= {symbol.name: n for symbol, n in invocation.sizes.items()}
        values = self._sizes(choose, traced.graph, needs, known)
        indexed, awkward = _index_limits(traced, values), choose(range(len(leaves)))

        def settled(x: Any) -> Any:
            return _at(x.size, values) if isinstance(x, Dim) else x

        def made(n: int, leaf: Any) -> Any:
            ends: Any = tuple(map(settled, ranges[n] or ()))
            if isinstance(leaf, float) and ends and paths[n] not in self.fixed:
                number = Recipe("float64", (), choose(PATTERNS[:3]), range=ends, seed=choose(range(64)))
                return number.make().item()
            if not isinstance(leaf, Spec) or leaf.dtype is None:
                return settled(leaf)
            shape = tuple(map(settled, leaf.sizes))
            if not ends and leaf.dtype.kind == "int" and paths[n] in indexed:
                ends = [0, max(indexed[paths[n]] - 1, 0)]
            if ends and (ends := representable(ends[0], ends[1], leaf.dtype)) is None:
                raise _Impossible(f"the range of {paths[n]} holds no {leaf.dtype}")
            patterns = PATTERNS[: None if n == awkward else 3] + ("edges",) * (2 if ranges[n] else 0)
            pattern, layout = choose(PATTERNS[:1] * 3 + patterns), choose(LAYOUTS[:1] * 3 + LAYOUTS)
            seed = choose(range(64)) * len(leaves) + n
            return Recipe(leaf.dtype.name, shape, pattern, layout, ends or None, seed)

        recipes = [made(n, leaf) for n, leaf in enumerate(leaves)]
        return Example(recipes, structure, positional, self._device(invocation), _cost(traced.graph, values))

    def _device(self, invocation: Any) -> torch.device:
        """That of any tensors which the function already has."""
        own = [*invocation.values, *(capture.value for capture in invocation.captures)]
        if any(isinstance(x, torch.Tensor) and x.ndim for x in own):
            return invocation.device()
        return choose.default_device(self.function.settings.backend)

    def _sizes(
        self, choose: Choose, graph: Graph, needs: list[tuple[Size, str]], known: NamedSizes
    ) -> NamedSizes:
        spans = {name: (known[name],) * 2 if name in known else span for name, span in self.spans.items()}
        values, least = dict(known), {name: int(low) for name, (low, _) in spans.items()}
        for name, (low, high) in spans.items():
            ends = [int(n) for n in (low, low + 1, high - 1, high) if math.isfinite(n)]
            options = (*_SMALL * 2, *(ends if low > 0 or high < math.inf else ()), *_EDGES)
            values[name] = choose([n for n in options if low <= n <= high])
        budget = max(_BUDGET, 4 * _cost(graph, known | least))
        while _cost(graph, values) > budget:
            name = max(spans, key=lambda name: values[name] - least[name])
            values[name] = least[name] + (values[name] - least[name]) // 2
        return _meeting(needs, values, spans)


class _Impossible(Error):
    """This example cannot be made; another may."""


def _meeting(
    needs: list[tuple[Size, str]], values: NamedSizes, spans: Mapping[str, sizes.Interval]
) -> NamedSizes:
    """Sizes near `values` that make each of `needs` 0, or not negative, as its relation says."""

    def broken(values: NamedSizes) -> list[Size]:
        margins = ((gap, _at(gap, values), relation) for gap, relation in needs)
        return [gap for gap, margin, relation in margins if margin < 0 or (margin and relation == "==")]

    def neighbours(gap: Size) -> Iterator[NamedSizes]:
        names = sorted(s.name for s in sizes.symbols(gap) if s.name in spans)
        for distance, name, sign in itertools.product(range(1, _REACH), names, (1, -1)):
            if spans[name][0] <= values[name] + sign * distance <= spans[name][1]:
                yield values | {name: values[name] + sign * distance}

    while wrong := broken(values):
        mended = (x for x in neighbours(wrong[0]) if _at(wrong[0], x) >= 0 and {*broken(x)} <= {*wrong[1:]})
        if (better := next(mended, None)) is None:
            relation = next(relation for gap, relation in needs if gap == wrong[0])
            raise _Impossible(f"no sizes in range were found with 0 {relation} {wrong[0]}")
        values = better
    return values


def _cost(graph: Graph, values: NamedSizes) -> int:
    total = 0
    for node in graph.nodes:
        inner = sum(_cost(body, values) + _STEP * len(body.nodes) for body in control.subgraphs(node))
        steps = node.params.get("length")
        total += abs(_at(node.size, values)) + inner * (1 if steps is None else max(_at(steps, values), 1))
    return total


def _index_limits(traced: Traced, values: NamedSizes) -> dict[str, int]:
    """For each integer argument that may be used as an index, the shortest axis that it may index."""
    graph, limits = traced.graph, dict[Node, int]()
    shortest = min((_at(n, values) for x in graph.inputs if x.dtype.is_float for n in x.shape), default=1)
    for node in reversed(graph.nodes):
        limit, args = limits.get(node), node.args
        if node.op in ("gather", "scatter"):
            for axis, index in zip(node["axes"], args[-len(node["axes"]) :]):
                limits[index] = min(limits.get(index, 2**62), _at(args[0].shape[axis], values))
            args = args[:1]
        elif control.effects_of(node):
            limit = shortest
        for arg in args if limit is not None else ():
            if arg.dtype.kind == "int":
                limits[arg] = min(limits.get(arg, 2**62), limit or 0)
    fallback = dict.fromkeys(graph.inputs if graph.effects else (), shortest)
    return {node["name"]: limit for node, limit in (fallback | limits).items() if node.op == "input"}
