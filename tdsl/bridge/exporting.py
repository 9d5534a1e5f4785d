"""Has `torch.export` make a functional ATen graph of a module, and keeps what it would forget."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tdsl.aten.drawing import DECOMPOSITIONS
from tdsl.aten.nodes import name_of, value_of
from tdsl.ir import here


def _own_backwards(results: Any) -> Iterator[str]:
    """The `autograd.Function`s behind these tensors, but for those of custom operators."""
    pending = [getattr(x, "grad_fn", None) for x in pytree.tree_leaves(results)]
    seen = {None, *pending}
    for step in filter(None, pending):
        kind = getattr(step, "_forward_cls", None)
        if kind is not None and not kind.__module__.startswith("torch."):
            yield kind.__name__
        fresh = {x for x, _ in step.next_functions} - seen
        seen |= fresh
        pending += fresh


def _without_gradients(region: fx.GraphModule, *args: Any) -> Any:
    """Runs a region under `no_grad`. A tensor that it changes in place keeps the gradient that it had."""
    floats = [x for x in args if torch.is_tensor(x) and x.is_floating_point()]
    before = [(x, x._version, x.clone()) for x in floats]
    results = fx.Interpreter(region).run(*args)
    changed = [(x, old) for x, version, old in before if x._version != version]
    for x, old in changed:
        x.copy_(x.detach() + torch.where(old.isfinite(), old - old.detach(), 0))
    return pytree.tree_map_only(
        torch.Tensor, lambda y: y if any(y is x for x, _ in changed) else y.detach(), results
    )


def _open_regions(program: ExportedProgram) -> None:
    """As it makes a graph functional, torch would forget `no_grad`, and the lines under it and `autocast`."""
    modules: list[Any] = list(program.graph_module.modules())
    for module in modules[1:]:
        module.forward = lambda *args, module=module: fx.Interpreter(module).run(*args)
    for module in modules:
        for node in module.graph.nodes:
            if name_of(node) == "wrap_with_set_grad_enabled" and not node.args[0]:
                region = getattr(module, node.args[1].target)
                region.forward = lambda *args, region=region: _without_gradients(region, *args)


def _apart(x: torch.Tensor) -> torch.Tensor:
    """torch would take a tensor that is given twice for one argument."""
    return x.detach().clone(memory_format=torch.contiguous_format)


def functional_program(
    module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> tuple[ExportedProgram, list[Any]]:
    """The program, and the facts about its sizes on which the module's Python branched."""
    lost: list[str] = []
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a collection, which knows tensors by their identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    with (
        module.register_forward_hook(lambda _, args, results: lost.extend(_own_backwards(results))),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        args, kwargs = pytree.tree_map_only(torch.Tensor, _apart, (args, kwargs))
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    if lost:
        here().warn(
            f"tdsl: torch.export drops the backward of {', '.join(dict.fromkeys(lost))}, so gradients "
            'come from the forward alone. torch.compile(backend="tdsl") keeps it.'
        )
    mode: Any = detect_fake_mode([*map(value_of, program.graph.find_nodes(op="placeholder"))])
    guards = [mode.shape_env.simplify(guard.expr) for guard in mode.shape_env.guards] if mode else []
    _open_regions(program)
    table = {op: x for op, x in torch.export.default_decompositions().items() if op._can_decompose()}
    return program.run_decompositions(table | DECOMPOSITIONS), guards
