"""Writes a failing call as a script that runs by itself.

The script imports the function if it can, and otherwise holds its graph. What users wrote goes in
only as Python literals.
"""

from __future__ import annotations

import base64
import keyword
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tdsl.function import arrays
from tdsl.function.jit import Function, dotted, jit
from tdsl.function.tracing import Array, Invocation
from tdsl.ir import DType, Graph, Location, Node, Spec, Sym, control, dtypes, sizes
from tdsl.ir.graph import Condition
from tdsl.ir.rules import PRIMITIVES
from tdsl.lang import pytree, trace
from tdsl.lang.dims import wrap
from tdsl.lang.operands import to_dtype
from tdsl.lang.tensor import Tensor
from tdsl.testing.arguments import Example
from tdsl.testing.tensors import Recipe

#: The most elements that are written as numbers, and the most bytes that are written at all.
_LISTED, _PACKED = 64, 4 << 20
_NO_SCRIPT = "A script cannot hold a library call. Make the function a global of a module that it can import."


def node(op: str, args: list[Node], spec: Spec, line: tuple[str, int], /, **params: Any) -> Node:
    assert spec.dtype is not None
    return Node(PRIMITIVES[op], tuple(args), spec.sizes, spec.dtype, params, Location(*line))


def rebuilt(graph: Graph, symbols: Sequence[Sym], conditions: Sequence[Any], **options: Any) -> Function:
    """A jitted function of the graph's inputs, then the values of `symbols`."""

    def function(*args: Any) -> Any:
        outputs, effects = control.inline(graph, [x.node for x in args[: len(graph.inputs)]])
        trace.current().effects.extend(effects)
        for left, relation, right in conditions:
            needed = Condition(left, relation, right, "a size does not fit", outputs[0].location)
            trace.current().conditions[left, relation, right] = needed
        return tuple(map(Tensor, outputs))

    names = {s: sizes.symbol(s.name, *s.range, role="name") for s in symbols}
    specs = [x.dtype[tuple(wrap(sizes.substitute(n, names)) for n in x.shape)] for x in graph.inputs]
    parameters = ", ".join(f"x{n}" for n in range(len(specs) + len(names)))
    # Donation is by name.
    named = eval(f"lambda {parameters}: function({parameters})", {"function": function})
    return jit(named, specs=(*specs, *map(wrap, names.values())), **options)


def unpacked(text: str, dtype: DType, shape: tuple[int, ...]) -> torch.Tensor:
    return dtypes.to_torch(np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype.numpy).reshape(shape))


class _Unwritable(Exception):
    """A script could not get at this object."""


def _home(thing: Any) -> tuple[Any, str]:
    """Its module and its path there. What `from_torch` made is wherever the user has put it."""
    module = getattr(thing, "__module__", "")
    for holder in list(sys.modules.values()) if module.startswith("tdsl.bridge") else ():
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if type(value) is Function and value.function is thing:
                return holder, name
    return sys.modules.get(module), getattr(thing, "__qualname__", "")


class _ScriptText:
    def __init__(self, recipes: dict[int, Recipe]) -> None:
        self.folders: dict[str, None] = {}
        self.imports = {"import tdsl"}
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}
        self.recipes = recipes
        self.room = _PACKED

    def __str__(self) -> str:
        paths = ["import sys", *(f"sys.path.insert(0, {folder!r})" for folder in self.folders)]
        return "\n".join([*(paths if self.folders else ()), *sorted(self.imports)[::-1], "", *self.lines, ""])

    def need(self, module: str, name: str) -> str:
        self.imports.add(f"from {module} import {name}")
        return name

    def let(self, key: Any, stem: str, text: str) -> str:
        self.names[key] = f"{stem}{len(self.names)}"
        self.lines.append(f"{self.names[key]} = {text}")
        return self.names[key]

    def imported(self, thing: Any) -> str:
        """How a new process names a function or a class."""
        module, path = _home(thing)
        found = dotted(module, path)
        file, parts = getattr(module, "__file__", None), getattr(module, "__name__", "").split(".")
        same = thing is found or (isinstance(found, Function) and found.function is thing)
        if not same or not file or parts == ["__main__"]:
            raise _Unwritable
        source = Path(file).absolute().with_suffix("")
        source = source.parent if source.name == "__init__" else source
        plain = all(
            part.isidentifier() and not keyword.iskeyword(part) for part in (*parts, *path.split("."))
        )
        if list(source.parts[-len(parts) :]) != parts or not plain:
            raise _Unwritable
        self.folders[str(source.parents[len(parts) - 1])] = None
        self.imports.add(f"import {'.'.join(parts)}")
        return ".".join([*parts, path])

    def literal(self, x: Any) -> str:
        if isinstance(x, Array):
            return self._tensor(x)
        if isinstance(x, np.generic):
            return self.literal(x.item())
        if isinstance(x, float) and not math.isfinite(x):
            return repr(x).replace("inf", "tdsl.inf").replace("nan", "tdsl.nan")
        if x is None or type(x) in (bool, int, float, str):
            return repr(x)
        if isinstance(x, DType):
            return f"tdsl.{x}"
        if isinstance(x, Sym | Graph):
            return self._size(x) if isinstance(x, Sym) else self._graph(x)
        if (parts := pytree.split(x)) is None:
            raise _Unwritable
        kind, keys, items = parts[0], parts[1], [self.literal(item) for item in parts[2]]
        if kind is list:
            return f"[{', '.join(items)}]"
        if kind is tuple:
            return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
        if issubclass(kind, dict):
            return f"{{{', '.join(f'{self.literal(key)}: {item}' for key, item in zip(keys, items))}}}"
        return f"{self.imported(kind)}({', '.join(f'{key}={item}' for key, item in zip(keys, items))})"

    def _tensor(self, x: Any) -> str:
        self.imports.add("import torch")
        values, shape, device = dtypes.to_numpy(x), tuple(x.shape), arrays.device_of(x)
        dtype, moved = to_dtype(values.dtype), "" if device.type == "cpu" else f".to({str(device)!r})"
        if values.size <= _LISTED:
            numbers = self.literal(values.astype(np.float64 if dtype.is_float else values.dtype).tolist())
            text = f"torch.tensor({numbers}, dtype={dtype.torch})"
            text += "" if values.size else f".reshape({shape})"
        elif id(x) in self.recipes:
            recipe = ", ".join(map(self.literal, self.recipes[id(x)]))
            return f"{self.need('tdsl.testing.tensors', 'Recipe')}({recipe}).make({str(device)!r})"
        elif values.nbytes <= self.room or not dtype.is_float:
            self.room -= values.nbytes
            packed = base64.b64encode(zlib.compress(values.astype(dtype.numpy).tobytes())).decode()
            text = f"{self.need(__name__, 'unpacked')}({packed!r}, tdsl.{dtype}, {shape})"
        else:
            spread, mean = (self.literal(float(f(values.astype(np.float32)))) for f in (np.std, np.mean))
            text = f"(torch.randn({shape}) * {spread} + {mean}).to({dtype.torch})"
            if self.room >= 0:
                self.lines.append("torch.manual_seed(0)  # for tensors too large to write here")
            self.room = -1
        if isinstance(x, torch.Tensor) and values.size and (x.storage_offset() % 16 or not x.is_contiguous()):
            helper = self.need("tdsl.testing.tensors", "strided")
            return f"{helper}({text}{moved}, {x.stride()}, {x.storage_offset() % 16})"
        return text + moved

    def _size(self, size: Sym) -> str:
        def spell(atom: Sym) -> str:
            module = self.need("tdsl.ir", "sizes")
            if atom.kind != "symbol":
                function = {"min": "minimum", "max": "maximum"}.get(atom.kind, atom.kind)
                return f"{module}.{function}{self.literal(atom.operands)}"
            if atom not in self.names:
                self.let(atom, "n", f"{module}.symbol{self.literal((atom.name, *atom.range, atom.role))}")
            return self.names[atom]

        return sizes.render(size, spell)

    def _graph(self, graph: Graph) -> str:
        def listed(nodes: Sequence[Node]) -> str:
            return f"[{', '.join(self.names[x] for x in nodes)}]"

        # In the order of their making, on which a gradient's extent depends.
        for x in sorted(set(graph.nodes) - self.names.keys(), key=lambda x: x.serial):
            file = self.names.get(x.location.file) or self.let(x.location.file, "file", repr(x.location.file))
            spec = f"tdsl.{x.dtype}[{', '.join(map(self.literal, x.shape)) or '()'}]"
            params = "".join(f", {key}={self.literal(value)}" for key, value in x.params.items())
            words = f"{x.op!r}, {listed(x.args)}, {spec}, ({file}, {x.location.line}){params}"
            self.let(x, "v", f"{self.need(__name__, 'node')}({words})")
        parts = ", ".join(f"tuple({listed(part)})" for part in (graph.inputs, graph.outputs, graph.effects))
        return self.let(graph, "graph", f"{self.need('tdsl.ir.graph', 'Graph')}({parts})")

    def function(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Defines `fn`, `args` and `kwargs`."""
        name = self.imported(function.function)
        original = dotted(*_home(function.function))
        if function.options.specs is not (original.options.specs if isinstance(original, Function) else None):
            raise _Unwritable
        jitting = f"{name}.with_options(" if isinstance(original, Function) else f"tdsl.jit({name}, "
        constant = function.options.constant is True or sorted(function.constant)
        self.lines.append(f"fn = {jitting}{self._options(function, sorted(function.donated), constant)})")
        self._arguments(args, kwargs)

    def graph(self, function: Function, invocation: Invocation) -> None:
        """The same, for a function that takes the graph's inputs."""
        graph = invocation.traced.graph
        traced = invocation.traced
        options = self._options(function, function.donations(traced), sorted(function.constants(traced)))
        conditions = [(c.left, c.relation, c.right) for c in graph.conditions]
        parts = ", ".join(map(self.literal, (graph, list(invocation.sizes), conditions)))
        self.lines.append(f"fn = {self.need(__name__, 'rebuilt')}({parts}, {options})")
        self._arguments([*invocation.inputs(), *invocation.sizes.values()], {})

    def _options(self, function: Function, donate: Sequence[Any], constant: object) -> str:
        settings, options = function.settings, function.options
        return (
            f"backend={settings.backend!r}, tune={settings.tune!r}, disable={sorted(settings.disable)}, "
            f"donate={tuple(donate)}, checks={options.checks!r}, tf32={options.tf32!r}, constant={constant}"
        )

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        rows = [f"    {self.literal(x)}," for x in args]
        self.lines += ["args = (", *rows, ")", f"kwargs = {self.literal(kwargs)}"]


def _defining(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], recipes: dict[int, Recipe]
) -> tuple[_ScriptText, bool]:
    """A script so far, and whether it imports the function."""
    script = _ScriptText(recipes)
    try:
        script.function(function, args, kwargs)
    except _Unwritable:
        script = _ScriptText(recipes)
        try:
            script.graph(function, function.prepare(args, kwargs))
        except _Unwritable:  # a library call holds torch's own operators
            script = _ScriptText(recipes)
            script.lines.append(f"raise SystemExit({_NO_SCRIPT!r})")
        return script, False
    return script, True


def for_call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    script = _defining(function, args, kwargs, {})[0]
    script.lines += ["found = tdsl.testing.bisect(fn, *args, **kwargs)", "assert found is None, found"]
    return str(script)


def for_check(
    function: Function,
    example: Example,
    backend: str | None,
    grad: bool,
    against: Callable[..., Any] | None,
    truth: list[np.ndarray] | None,
) -> str:
    recipes: dict[int, Recipe] = {}

    def make(recipe: Recipe) -> torch.Tensor:
        tensor = recipe.make(example.device or "cpu")
        recipes[id(tensor)] = recipe
        return tensor

    args, kwargs = example.map(make)
    script, importing = _defining(function, args, kwargs, recipes)
    options = (f", backend={backend!r}" if backend else "") + (", grad=True" if grad else "")
    if truth is not None:
        try:
            if not importing:
                raise _Unwritable
            options += f", against={script.imported(against)}"
        except _Unwritable:
            script.lines.append(f"truth = {script.literal(truth)}")
            options += ", against=lambda *args, **kwargs: truth"
    script.lines.append(f"{script.need('tdsl.testing.check', 'examine')}(fn, args, kwargs{options})")
    return str(script)
