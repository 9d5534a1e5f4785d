"""Writes a plan as a module that needs only torch and triton. Its symbolic sizes stay symbolic."""

from __future__ import annotations

import ast
import base64
import dis
import inspect
import keyword
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tdsl.codegen.triton import Source, kernel_source, module_text, print_triton
from tdsl.codegen.triton.helpers import HELPERS
from tdsl.codegen.triton.names import Names, comment, identifier
from tdsl.function import arrays
from tdsl.function.orders import Order, Orders, permuted
from tdsl.function.tracing import Invocation
from tdsl.ir import Node, Shape, Size, Sym, dtypes, sizes
from tdsl.ir.errors import ConfigError
from tdsl.ir.tile import Launch
from tdsl.lang import pytree
from tdsl.lang.dims import Dim
from tdsl.lang.tensor import Tensor
from tdsl.plan import Plan
from tdsl.runtime import host
from tdsl.runtime.library import library_rule
from tdsl.runtime.triton import compiler_options

_MOST_CAPTURED_BYTES = 1 << 24
#: What the module defines, or needs from outside, which no argument may hide.
_GLOBALS = (
    "torch",
    "triton",
    "tl",
    "libdevice",
    "base64",
    "collections",
    "range",
    "min",
    "max",
    "float",
    "int",
)

_CHECKED = """def _checked(tensor, name, dtype, shape, device, order=()):
    if not torch.is_tensor(tensor):
        raise ValueError(f"{name} is not a tensor")
    if tensor.dtype != dtype or tuple(tensor.shape) != shape:
        raise ValueError(f"{name} is {tensor.dtype}{list(tensor.shape)}, not {dtype}{list(shape)}")
    if torch.compiler.is_dynamo_compiling():
        return (tensor.permute(order) if order else tensor).to(device).contiguous()
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    if [mode for mode in modes if mode.is_infra_mode()] or torch.jit.is_tracing():
        raise ValueError("of torch's tracers, only torch.compile can see this module's kernels")
    wraps = tensor.__class__.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps or tensor.layout != torch.strided:
        raise ValueError(f"{name} is not a dense tensor")
    tensor = tensor.clone() if tensor._is_zerotensor() else tensor
    last = tensor.storage_offset()
    for axis in range(tensor.ndim):
        last += (shape[axis] - 1) * tensor.stride(axis)
    try:
        room = tensor.untyped_storage().data_ptr() and tensor.untyped_storage().nbytes()
    except RuntimeError:
        room = 0
    if tensor.numel() and room <= last * tensor.itemsize:
        raise ValueError(f"{name} has no memory for a kernel to read")
    tensor = (tensor.permute(order) if order else tensor).to(device).resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor"""

_BESIDE = """def _beside(device, loaded={}):
    if device not in loaded:
        loaded[device] = torch.load(__file__ + ".pt", map_location=device)
    return loaded[device]"""

_CONSTANT = """def _constant(dtype, shape, text):
    return torch.tensor(list(base64.b64decode(text)), dtype=torch.uint8).view(dtype).reshape(shape)"""


def write_module(
    invocation: Invocation, orders: Orders, signature: inspect.Signature, plan: Plan, path: Path
) -> None:
    if not plan.backend.target.is_gpu:
        raise ConfigError(
            "export writes Triton, but this plan is for the CPU", 'Lower it with target="cuda:90".'
        )
    if invocation.traced.changes:
        raise ConfigError(
            "an exported module cannot change buffers, nor draw from torch's generator",
            "Call module.eval() before from_torch.",
        )
    if call := next((call for call in plan.storage.calls if call.picks), None):
        raise ConfigError(f"{call.name} is a library call, which cannot be exported", at=call.node.location)
    module = _Module(invocation, orders, signature, plan)
    text = module.text()
    if module.beside:
        torch.save(module.beside, f"{path}.pt")
    path.write_text(text, encoding="utf-8")


def _literal(value: Any) -> str | None:
    """Source for `value`, if it has any."""
    try:
        return repr(value) if ast.literal_eval(repr(value)) == value else None
    except (ValueError, SyntaxError):
        return f'float("{value}")' if isinstance(value, float) else None


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


class _Module:
    def __init__(
        self, invocation: Invocation, orders: Orders, signature: inspect.Signature, plan: Plan
    ) -> None:
        self.traced, self.values, self.plan = invocation.traced, invocation.values, plan
        self.captures, self.storage, self.orders = invocation.captures, plan.storage, dict(orders)
        name = plan.name if plan.name.isidentifier() else identifier(plan.name)
        self.name = f"{name}_" if keyword.iskeyword(name) else name
        passed = {leaf.parameter for leaf in self.traced.leaves}
        self.parameters = [
            p for p in signature.parameters.values() if p.name in passed or p.default is p.empty
        ]
        self.names = Names(self.name, *_GLOBALS, *(p.name for p in self.parameters))
        if clash := {*_GLOBALS, "_checked", "_constant", "_beside"} & {
            self.name,
            *(p.name for p in self.parameters),
        }:
            raise ConfigError(f"an exported module needs the name {min(clash)} itself", "Rename yours.")
        self.device, self.flags = self.names.fresh("device"), self.names.fresh("failed")
        self.capturing = f'{self.device}.type == "cuda" and torch.cuda.is_current_stream_capturing()'
        self.symbols = {symbol: self.names.fresh(symbol.name) for symbol in self.traced.symbols.values()}
        self.places: dict[host.Owner, str] = {}
        self.kernels: dict[str, Source] = {}
        self.definitions = [_CHECKED]
        self.routines: dict[str, str] = {}
        #: The captured tensors that go into a file of their own, which is loaded once for each device.
        self.beside: list[torch.Tensor] = []

    def text(self) -> str:
        arguments, work = list(self.arguments()), "\n".join([*self.work(), f"return {self.result()}"])
        # Triton launches on the current GPU, wherever the tensors are. torch takes -1 for none.
        guard = f'with torch.cuda.device({self.device} if {self.device}.type == "cuda" else -1):'
        body = [*arguments, "", guard, *(f"    {line}" for line in work.lstrip().split("\n"))]
        target = self.plan.backend.target.name
        function = [f"def {self.name}{self.signature()}:", *(f"    {line}".rstrip() for line in body)]
        definitions = "\n\n\n".join([*self.definitions, "\n".join(function)])
        imports = [f"import {name}" for name in ("base64", "collections") if f"{name}." in definitions]
        header = f'"""Generated by tdsl, with tiles chosen for {target}."""\n\n'
        kernels = module_text(
            list(self.kernels.values()), [*imports, "", "import torch"] if imports else ["import torch"]
        )
        if self.name in HELPERS and f"def {self.name}(" in kernels:
            raise ConfigError(
                f"an exported module needs the name {self.name} itself", "Rename your function."
            )
        return f"{header}{kernels}\n\n{definitions}\n"

    def signature(self) -> str:
        def default(x: Any) -> Any:
            return x if x is inspect.Parameter.empty or _literal(x) == repr(x) else None

        plain = [p.replace(annotation=p.empty, default=default(p.default)) for p in self.parameters]
        return str(inspect.Signature(plain))

    def size(self, size: Size) -> str:
        return sizes.python(size, self.symbols)

    def shape(self, shape: Shape) -> str:
        return _tuple([self.size(size) for size in shape])

    def arguments(self) -> Iterator[str]:
        """Finds the sizes, checks the arguments against them, and names each input of the graph."""
        traced, leaves = self.traced, self.traced.leaves
        given: list[Any] = [None] * len(leaves)
        for i, shape in traced.pattern.shapes.items():
            is_size = traced.kinds[i].role == "size"
            texts = [leaves[i].name if is_size else f"{leaves[i].name}.shape[{a}]" for a in range(len(shape))]
            given[i] = [sizes.symbol(text) for text in texts]
        spelled: dict[Sym, str] = {s: s.name for shape in given if shape for s in shape}
        solved = {traced.symbols[name]: value for name, value in traced.pattern.solve(given).items()}
        yield from (f"{self.symbols[s]} = {sizes.python(value, spelled)}" for s, value in solved.items())
        for symbol, name in self.symbols.items():
            low, high = symbol.range
            if low:
                yield from _refusal(f"{name} < {low}", f"{name} must be at least {low}")
            if high is not None:
                yield from _refusal(f"{name} > {high}", f"{name} must be at most {high}")
        for i, (leaf, kind) in enumerate(zip(leaves, traced.kinds)):
            if kind.role == "static" and (text := _literal(self.values[i])):
                yield from _refusal(
                    f"{leaf.name} != {text}", f"this module was exported for {leaf.name}={text}"
                )
        for c in traced.graph.conditions:
            holds = f"{self.size(c.left)} {c.relation} {self.size(c.right)}"
            yield from _refusal(f"not {holds}", f"{c.location}: {c.message}")
        inputs = self.storage.flow.inputs
        paths = [leaves[i].name for i in traced.positions]
        captures = enumerate(self.captures, len(paths))
        weights = sum(x.value.nbytes for x in self.captures if x.source)
        for n, (value, node, _, source) in captures:
            large = (weights if source else value.nbytes) > _MOST_CAPTURED_BYTES
            paths.append(self.saved(value) if large else self.embedded(value, node, self.orders.get(n, ())))
        tensors = [
            (node, path) for node, path in zip(inputs[: len(traced.positions)], paths) if not node.by_value
        ]
        largest = max(tensors, key=lambda pair: pair[0].ndim, default=None)
        anywhere = 'torch.device("cuda" if torch.cuda.is_available() else "cpu")'
        yield f"{self.device} = {f'{largest[1]}.device' if largest else anywhere}"
        for n, (node, declared, path) in enumerate(zip(inputs, traced.graph.inputs, paths)):
            name = self.places[node] = (
                path if path in (p.name for p in self.parameters) else self.names.fresh(path)
            )
            if node.by_value:
                yield f"{name} = {'float' if node.dtype.is_float else 'int'}({path})"
            else:
                facts = f"{path!r}, torch.{node.dtype}, {self.shape(declared.shape)}"
                order = f", order={self.orders[n]}" if n in self.orders else ""
                yield f"{name} = _checked({path}, {facts}, {self.device}{order})"

    def saved(self, value: Any) -> str:
        self.definitions += [] if self.beside else [_BESIDE]
        self.beside.append(
            arrays.to_tensor(arrays.readable(value, "a captured tensor")).detach().clone().cpu()
        )
        return f"_beside({self.device})[{len(self.beside) - 1}]"

    def embedded(self, value: Any, node: Node, order: Order) -> str:
        """A captured tensor becomes a constant of the module, with the contents that it has now."""
        array = permuted(dtypes.to_numpy(arrays.readable(value, "a captured tensor")), order)
        data = array.astype(node.dtype.numpy).tobytes()
        name = self.names.fresh("CAPTURED")
        self.definitions += [] if _CONSTANT in self.definitions else [_CONSTANT]
        lines = "".join(
            f'    "{line}"\n' for line in textwrap.wrap(base64.b64encode(data).decode(), 100) or [""]
        )
        back = f".permute({sorted(range(len(order)), key=order.__getitem__)})" if order else ""
        self.definitions.append(f"{name} = _constant(torch.{node.dtype}, {array.shape}, (\n{lines})){back}")
        return name

    def work(self) -> Iterator[str]:
        """Where we have a kernel it runs, and never the vendor's GEMM, which depends on torch's settings."""
        schedules = {
            x.space.kernel: x.space.schedule({**x.config, "vendor": 0}, self.plan.sizes, bounded=False)
            for x in self.plan.steps
        }
        return host.printed(host.host_program(self.storage, schedules, for_gpu=True), self.spell)

    def spell(self, one: host.Instruction) -> Iterator[str]:
        """Each intermediate is freed after its last use, so that torch's allocator can reuse it."""
        if one.kind == "clear":
            yield from _refusal(
                self.capturing,
                "a CUDA graph cannot capture this function's checks: export it with checks=False",
            )
            yield f"{self.flags} = torch.zeros({len(one.places)}, dtype=torch.int32, device={self.device})"
            self.places |= {node: f"{self.flags}[{n}:]" for n, node in enumerate(one.places)}
        elif one.kind == "allocate":
            (x,) = one.places
            stem, shape = (x.location.via or "value", x.shape) if isinstance(x, Node) else (x.name, (x.size,))
            name = self.places[x] = self.names.fresh("out" if x in self.storage.results else stem)
            yield f"{name} = torch.empty({self.shape(shape)}, dtype=torch.{x.dtype}, device={self.device})"
        elif one.kind == "launch":
            kernel, launch = one.subject
            arguments = [
                self.places[x] + (".view(torch.uint8)" if x.dtype.is_float8 else "") for x in one.places
            ]
            arguments += map(self.size, launch.symbols)
            arguments += (f"{name}={value}" for name, value in compiler_options(launch).items())
            yield from map(comment, kernel.locations[:4])
            yield f"{self.kernel(launch)}[({self.size(launch.programs)},)]({', '.join(arguments)})"
        elif one.kind == "call":
            node = one.subject.node
            arguments = [
                self.places[x] + ("" if x.by_value else f".view({self.shape(view.shape)})")
                for x, view in zip(one.places, one.subject.views)
            ]
            arguments += (
                f"{k}={self.size(v) if isinstance(v, Sym) else repr(v)}" for k, v in node.params.items()
            )
            yield from (comment(node.location), f"{self.routine(node)}({', '.join(arguments)})")
        elif one.kind == "repeat":
            counter = self.places[one.places[0]] = self.names.fresh("step")
            order, length = "[::-1]" if one.subject.reverse else "", one.subject.length
            if one.subject.waits:
                yield from _refusal(self.capturing, "a CUDA graph cannot capture a while_loop")
            yield f"for {counter} in range({'2**63' if length is None else self.size(length)}){order}:"
        elif one.kind == "stop":
            failed = f" or {self.flags}.any()" if self.storage.flags else ""
            yield from (f"if not {self.places[one.places[0]]}{failed}:", "    break")
        elif one.kind == "free":
            yield from (f"del {', '.join(self.places[x] for x in one.places)}", "")
        else:
            yield f"{self.flags} = {self.flags}.tolist()"
            for n, flag in enumerate(self.storage.flags):
                yield from _refusal(f"{self.flags}[{n}]", f"{flag.location}: {flag['message']}")

    def routine(self, node: Node) -> str:
        if node.op not in self.routines:
            rule = library_rule[node.primitive]
            read = {x.argval for x in dis.get_instructions(rule) if x.opname == "LOAD_GLOBAL"} - {"torch"}
            if rule.__closure__ or read & rule.__globals__.keys() or rule.__name__ == "<lambda>":
                raise ConfigError(
                    f"the routine for {node.op} is not a def that uses only torch", at=node.location
                )
            function: Any = ast.parse(textwrap.dedent(inspect.getsource(rule))).body[0]
            function.name = self.routines[node.op] = self.names.fresh(node.op)
            function.decorator_list = []
            self.definitions.append(ast.unparse(function))
        return self.routines[node.op]

    def kernel(self, launch: Launch) -> str:
        """Layers that are alike share one."""
        key = print_triton(launch, anonymous=True)
        if key not in self.kernels:
            self.kernels[key] = kernel_source(launch, name=self.names.fresh(launch.name))
        return self.kernels[key].name

    def result(self) -> str:
        outputs = iter(self.storage.flow.outputs)
        results, types = iter(self.traced.results), dict[type, str]()

        def leaf(value: Any) -> str:
            if value is Tensor:
                node = next(outputs)
                owner = self.storage.owners[node]
                return self.places[owner] + (
                    "" if owner.shape == node.shape else f".view({self.shape(node.shape)})"
                )
            text = self.size(value.size) if isinstance(value, Dim) else _literal(value)
            if text is None:
                raise ConfigError(f"a result of type {type(value).__name__} cannot be exported")
            return text

        def built(structure: pytree.Structure) -> str:
            if structure is None:
                return leaf(next(results))
            kind, keys, children = structure
            items = [built(child) for child in children]
            if pytree.fields(kind) is not None:  # the user's class is not there to import
                if kind not in types:
                    types[kind] = self.names.fresh(kind.__name__)
                    fields = f"{types[kind]!r}, {list(keys)!r}, rename=True"
                    self.definitions.append(f"{types[kind]} = collections.namedtuple({fields})")
                return f"{types[kind]}({', '.join(items)})"
            if issubclass(kind, dict):
                return f"{{{', '.join(f'{leaf(key)}: {item}' for key, item in zip(keys, items))}}}"
            return (
                "None" if kind is type(None) else f"[{', '.join(items)}]" if kind is list else _tuple(items)
            )

        return built(self.traced.structure)


def _refusal(condition: str, message: str) -> Iterator[str]:
    yield f"if {condition}:"
    yield f"    raise ValueError({message!r})"
