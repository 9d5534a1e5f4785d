"""Matches a call's arguments with a function's specs, whether the call is real or inlined."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from tdsl.ir import DType, Shape, Size, Spec, Sym, shaping, sizes
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.lang import annotations as reading
from tdsl.lang import operands, pytree, trace
from tdsl.lang.dims import Dim, declared, dim, resolve, wrap
from tdsl.lang.tensor import Tensor


class Leaf(NamedTuple):
    """One leaf of a call's arguments."""

    parameter: str
    name: str  # such as blocks[0].weight
    spec: Spec | Dim | None
    #: Whether a float here is a constant of the trace; see `trace.constants`.
    constant: bool = False


def innermost(function: Any) -> Any:
    """The `def` behind wrappers, partials, bound methods and callable objects."""
    while True:
        function = inspect.unwrap(function)
        inner = (
            function.func if isinstance(function, functools.partial) else getattr(function, "__func__", None)
        )
        if inner is None:
            return function if hasattr(function, "__code__") else type(function).__call__
        function = inner


def enclosed(function: Any) -> dict[str, Any]:
    """The names that `function` takes from enclosing functions, where they are bound."""
    found = {}
    for i, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):
            found[function.__code__.co_freevars[i]] = cell.cell_contents
    return found


class Signature:
    """A function's parameters, and the template (see `annotations`) of each."""

    def __init__(self, function: Callable[..., Any], specs: Any = None, by_class: bool = True) -> None:
        """With `by_class`, a NamedTuple or dataclass passed without an annotation is its own annotation."""
        inner = innermost(function)
        self.name: str = getattr(function, "__name__", None) or getattr(inner, "__name__", "function")
        try:
            self.python = inspect.signature(function)
        except ValueError:
            raise TraceError._here(f"jit cannot tell the arguments of {function!r}") from None
        self.parameters = self.python.parameters
        self._function, self._specs, self._by_class = function, specs, by_class
        self._locals = reading.defining_scope(inner)
        self._leaves: dict[pytree.Structure, list[Leaf]] = {}
        parameters = self.parameters.values()
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        #: The name of `*args`, if there is one.
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        if specs is not None and (
            not isinstance(specs, tuple | list) or (len(specs) > len(self.positional) and not self.rest)
        ):
            raise TraceError._here(
                f"specs must be a tuple with one entry for each of {self.name}'s arguments"
                f" ({', '.join(self.positional)}), not {specs!r}"
            )

    def _scope(self) -> dict[str, Any]:
        inner = innermost(self._function)
        return {**getattr(inner, "__globals__", {}), **self._locals, **enclosed(inner)}

    @functools.cached_property
    def templates(self) -> dict[str, Any]:
        """By parameter. Read at the first call, when the names in annotations all exist."""
        wrapper: Any = self._function
        while self._specs is None and wrapper is not None:
            if isinstance(getattr(wrapper, "signature", None), Signature):
                return dict(wrapper.signature.templates)
            wrapper = None if hasattr(wrapper, "__signature__") else getattr(wrapper, "__wrapped__", None)
        scope = self._scope()
        given = {name: parameter.annotation for name, parameter in self.parameters.items()}
        if self._specs is not None:
            given.update(zip(self.positional, self._specs))
            if self.rest and (more := self._specs[len(self.positional) :]):
                given[self.rest] = tuple(more)
            for leaf in pytree.tree_leaves(self._specs):
                if reading.template(leaf, scope) is None:
                    raise TraceError._here(f"{leaf!r} is not a spec", "Write one as tdsl.float32[B, D].")
        return {name: reading.template(annotation, scope) for name, annotation in given.items()}

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The defaults that have specs. They count as arguments; the others are constants of the function."""
        return {
            name: parameter.default
            for name, parameter in self.parameters.items()
            if parameter.default is not parameter.empty and parameter.default is not None
            if self.templates.get(name) is not None and not isinstance(parameter.annotation, reading.Mapped)
        }

    def mapped(self, in_axes: Any) -> inspect.Signature:
        """That of the function under `vmap`. A parameter past the end of a tuple is passed only by name."""
        each, parameters = isinstance(in_axes, tuple | list), []
        depth = max((len(_layers(p.annotation)) for p in self.parameters.values()), default=0)
        for n, (name, p) in enumerate(self.parameters.items()):
            axes = 0 if each else in_axes
            if each and n < len(in_axes) and p.kind <= p.VAR_POSITIONAL:
                axes = tuple(in_axes[n:]) if name == self.rest else in_axes[n]
            elif each and p.kind <= p.VAR_POSITIONAL:
                if p.kind is not p.POSITIONAL_OR_KEYWORD:
                    continue
                p = p.replace(kind=p.KEYWORD_ONLY)
            read = functools.partial(lambda name: self.templates[name], name)
            parameters.append(
                p.replace(annotation=reading.Mapped(p.annotation, read, axes, dim(f"mapped{depth}")))
            )
        return inspect.Signature(parameters)

    def example_arguments(self, made: Any) -> inspect.BoundArguments:
        """What an `example` returns, by parameter. Raises `TypeError` if there is too much."""
        if isinstance(made, inspect.BoundArguments):
            return made
        return self.python.bind_partial(*(made if type(made) in (tuple, list) else (made,)))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self.python.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.parameters)
            raise TraceError._here(f"wrong arguments for {self.name}({names}): {error}") from None

    def normalise(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """One spelling for all the ways to pass the same arguments."""
        bound = self._bind(args, kwargs)
        bound.arguments = {**self.defaults, **bound.arguments}
        return bound.args, bound.kwargs

    def leaves(self, structure: pytree.Structure) -> list[Leaf]:
        """What each leaf of a normalised `(args, kwargs)` with this structure is."""
        if structure not in self._leaves:
            numbered = pytree.unflatten(structure, range(len(pytree.paths(structure))))
            found: dict[int, Leaf] = {}
            constants = getattr(self._function, "constant_floats", "")
            for name, value in self._bind(*numbered).arguments.items():
                numbers, part = pytree.flatten(value)
                given = self.templates.get(name)  # a size has no truth value
                specs = reading.leaf_specs(self._implied(name, part) if given is None else given, part, name)
                for number, path, spec in zip(numbers, pytree.paths(part, name), specs):
                    found[number] = Leaf(name, path, spec, bool(re.fullmatch(constants, path)))
            self._leaves[structure] = [found[number] for number in sorted(found)]
        return self._leaves[structure]

    def _implied(self, name: str, structure: pytree.Structure) -> Any:
        """The template of an argument that nothing describes: its class, or that of all its items."""
        parameter = self.parameters[name]
        layers = _layers(parameter.annotation)
        described = (
            layers[0] if layers else parameter
        ).annotation is not parameter.empty or self._specs is not None
        if described or not self._by_class or structure is None:
            return None
        kinds = {child and child.kind for child in structure.children}
        if structure.kind in (list, tuple) and len(kinds) == 1:
            found = reading.Each(structure.kind, reading.template(kinds.pop(), self._scope()))
        else:
            found = reading.template(structure.kind, self._scope())
        for layer in layers:
            found = reading.with_axes(found, layer.axes, layer.size)
        return found

    def inline(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Calls `function` inside the running trace, with its names bound to these arguments' sizes."""
        values, structure = pytree.flatten(self.normalise(args, kwargs))
        leaves = self.leaves(structure)
        values = [_traced(leaf, _resolved(value)) for leaf, value in zip(leaves, values)]
        shapes = [
            None if leaf.spec is None else x.node.shape if isinstance(x, Tensor) else (operands.to_size(x),)
            for leaf, x in zip(leaves, values)
        ]
        bound = Pattern(leaves, shapes).match(shapes)
        args, kwargs = pytree.unflatten(structure, values)
        with trace.naming({name.name: size for name, size in bound.items()}):
            return pytree.tree_map(_resolved, function(*args, **kwargs))


def _layers(annotation: Any) -> list[reading.Mapped]:
    """What each `vmap` has made of an annotation, the innermost first."""
    return [*_layers(annotation.annotation), annotation] if isinstance(annotation, reading.Mapped) else []


def _resolved(value: Any) -> Any:
    return wrap(resolve(value.size)) if isinstance(value, Dim) else value


def _traced(leaf: Leaf, value: Any) -> Any:
    """An inlined function's argument, as its spec wants it."""
    if isinstance(leaf.spec, Dim):
        check_int(leaf, value)
    if not isinstance(leaf.spec, Spec):
        return value
    value = operands.operand(value)
    if operands.is_weak(value):
        return Tensor(operands.converted(value, scalar_dtype(leaf, operands.kind_of(value))))
    check_dtype(leaf, value.dtype)
    return value


def check_int(leaf: Leaf, value: Any) -> None:
    if not isinstance(value, Integral | Dim):
        raise DTypeError._here(
            f"argument {leaf.name} is the size {leaf.spec}, so must be an int, not a {type(value).__name__}"
        )


def check_dtype(leaf: Leaf, dtype: DType) -> None:
    if isinstance(leaf.spec, Spec) and not (dtype is leaf.spec.dtype if leaf.spec.dtype else dtype.is_float):
        raise DTypeError._here(
            f"argument {leaf.name} is {dtype}, but its spec is {leaf.spec}",
            "Convert the argument, or change the spec"
            + (": tdsl.floating[...] admits every float dtype." if dtype.is_float else "."),
        )


def scalar_dtype(leaf: Leaf, kind: str) -> DType:
    """The dtype that a Python number of this kind takes from its spec."""
    assert isinstance(leaf.spec, Spec)
    dtype = leaf.spec.dtype or operands.to_dtype(float)
    if not operands.can_hold(dtype, kind):
        raise DTypeError._here(f"argument {leaf.name} is a Python {kind}, but its spec is {leaf.spec}")
    return dtype


class Pattern:
    """The specs' sizes for arguments of given ranks, and how to solve them for the names.

    The shape of an int annotated with a size is `(value,)`; that of a leaf without a spec is None.
    """

    def __init__(self, leaves: Sequence[Leaf], shapes: Sequence[Shape | None]) -> None:
        self._leaves = leaves
        written = {i: _written(leaf) for i, leaf in enumerate(leaves) if shapes[i] is not None}
        taken = {
            name.name for row in written.values() for name in declared(*(s for s in row if s is not ...))
        }
        prefix = "batch" + "_" * max((len(name) for name in taken if name.startswith("batch")), default=0)
        batch: Shape | None = None
        #: The shape that each leaf with a spec must have, in declared names.
        self.shapes: dict[int, Shape] = {}
        for i, row in written.items():
            rank = len(shapes[i] or ())
            if ... in row:
                if batch is None:
                    batch = tuple(
                        sizes.symbol(f"{prefix}{k}", role="name") for k in range(rank - len(row) + 1)
                    )
                row = shaping.replaced(row, row.index(...), *batch)
            if len(row) != rank:
                raise ShapeError._here(
                    f"argument {leaves[i].name} has {rank} axes, but {leaves[i].spec} needs {len(row)}",
                    f"its shape: {list(shapes[i] or ())}",
                    "... stands for the same axes in every argument." if batch else "",
                )
            self.shapes[i] = row
        self._axes = [(i, axis, size) for i, row in self.shapes.items() for axis, size in enumerate(row)]
        self.names = declared(*(size for _, _, size in self._axes))
        self._steps = self._plan()

    def _plan(self) -> dict[str, tuple[int, int, int, Size]]:
        """For each name in the order of solving, an argument and axis that is `a*name + b`, with a and b."""
        steps: dict[str, tuple[int, int, int, Size]] = {}
        axes = sorted(self._axes, key=lambda axis: isinstance(axis[2], Sym) and axis[2].kind != "symbol")
        while missing := [name for name in self.names if name.name not in steps]:
            for i, axis, size in axes:
                unknown = [name for name in declared(size) if name.name not in steps]
                if len(unknown) == 1:
                    slope, rest = sizes.split_multiples(size, unknown[0])
                    if isinstance(slope, int) and slope and unknown[0] not in sizes.symbols(rest):
                        steps[unknown[0].name] = (i, axis, slope, rest)
            if not any(name.name in steps for name in missing):
                name = missing[0]
                raise ShapeError._here(
                    f"no argument tells the size {name}",
                    f"Some axis must be a*{name} + b, or an int argument must be annotated `: {name}`.",
                )
        return steps

    @functools.cached_property
    def _expected(self) -> Callable[..., tuple[int, ...]]:
        return sizes.evaluator([size for _, _, size in self._axes], self.names)

    def solve(self, shapes: Sequence[Any]) -> dict[Sym, Any]:
        """The value that each name must have for these shapes."""
        values: dict[Sym, Any] = {}
        for text, (i, axis, slope, rest) in self._steps.items():
            value = (shapes[i][axis] - sizes.substitute(rest, values)) // slope
            values.update({name: value for name in self.names if name.name == text})
        return values

    def fits(self, shapes: Sequence[Any], values: Mapping[Sym, Any]) -> bool:
        """A quick check of the axes, for plain integers."""
        actual = tuple([shapes[i][axis] for i, axis, _ in self._axes])
        return self._expected(*(values[name] for name in self.names)) == actual

    def match(self, shapes: Sequence[Any]) -> dict[Sym, Size]:
        """`solve`, and checks that the shapes fit."""
        values = self.solve(shapes)
        actual = [shapes[i][axis] for i, axis, _ in self._axes]
        numeric = trace.active.get() is None and all(type(size) is int for size in actual)
        if not (numeric and self.fits(shapes, values)):
            for (i, axis, size), found in zip(self._axes, actual):
                if found != (wanted := sizes.substitute(size, values)):
                    meant = size if size == wanted else f"{size} = {wanted}"
                    problem = f"{self._mismatch(i, shapes)}: axis {axis} is {found}, not {meant}"
                    origins = (self._origin(name, values, shapes) for name in declared(size))
                    trace.need(found, "==", wanted, problem, *origins)
        for name, value in values.items():
            low, high = int(name.range[0]), name.range[1]
            if isinstance(value, int) and value > trace.MAX_ELEMENTS:
                problem = self._mismatch(self._steps[name.name][0], shapes)
                raise ShapeError._here(f"{problem}: a size is at most 2**56")
            if not numeric or value < low or (high is not None and value > high):
                problem = f"{self._mismatch(self._steps[name.name][0], shapes)}: {name} would be {value}"
                trace.need(low, "<=", value, f"{problem}, but is at least {low}")
                trace.need(value, "<=", value if high is None else high, f"{problem}, but is at most {high}")
        return values

    def _mismatch(self, i: int, shapes: Sequence[Any]) -> str:
        leaf = self._leaves[i]
        given = f"value {shapes[i][0]}" if isinstance(leaf.spec, Dim) else f"shape {list(shapes[i])}"
        return f"argument {leaf.name} of {given} does not fit {leaf.spec}"

    def _origin(self, name: Sym, values: Mapping[Sym, Size], shapes: Sequence[Any]) -> str:
        i, axis, _, _ = self._steps[name.name]
        return f"{name} = {values[name]} by axis {axis} of {self._leaves[i].name}, of shape {list(shapes[i])}"


def _written(leaf: Leaf) -> tuple[Any, ...]:
    """A spec's sizes, perhaps with a `...` that only mapped sizes come before."""
    row = leaf.spec.sizes if isinstance(leaf.spec, Spec) else (leaf.spec,)
    for axis, size in enumerate(row):
        is_size = isinstance(size, Dim) or (isinstance(size, Integral) and int(size) >= 0)
        if not (is_size or (size is ... and all(map(reading.is_mapped_size, row[:axis])))):
            raise ShapeError._here(
                f"the spec {leaf.spec} of {leaf.name} has {size!r} as a size",
                "Sizes are numbers from 0, or expressions of tdsl.dims; only the first may be ...",
                'tdsl.dims gives a tuple; tdsl.dim("B") gives one size.' if isinstance(size, tuple) else "",
            )
    return tuple(size.size if isinstance(size, Dim) else size if size is ... else int(size) for size in row)
