"""`call_torch`: a function of real torch tensors, run between kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tdsl.ir import DType, Location, Spec, at, control, here, routines
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.lang import operands, pytree
from tdsl.lang.control import need_callable
from tdsl.lang.dims import Dim
from tdsl.lang.specs import innermost
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation

__all__ = ["call_torch"]


def call_torch(fn: Callable[..., Any], *args: Any, out: Any) -> Any:
    """`fn(*args)` on real torch tensors, whose results must fit `out`: a spec, or a pytree of specs.

    `fn` gets copies of the tensors in `args`, ints for sizes, and the rest as it is. It must have no effects:
    it is not called if nothing needs its results. To give it a gradient, use `custom_vjp`.
    """
    need_callable(fn, "the function of call_torch")
    specs, promised = pytree.flatten(out)
    if not specs:
        raise TraceError._here(f"call_torch needs at least one spec in out, not {out!r}")
    # Outside a trace, `jit` would take a whole spec for a tensor.
    return _call_torch(fn, args, [*map(_parts, specs, pytree.paths(promised, "out"))], promised)


@operation
def _call_torch(fn: Callable[..., Any], args: Any, specs: Sequence[Any], promised: pytree.Structure) -> Any:
    name, place = getattr(fn, "__name__", None) or innermost(fn).__qualname__, here()
    types, paths = (
        [(operands.to_shape(shape), dtype) for shape, dtype in specs],
        pytree.paths(promised, "out"),
    )
    leaves, structure = pytree.flatten(args)
    traced = {n: operands.operand(x) for n, x in enumerate(leaves) if isinstance(x, Tensor | operands.Array)}
    nodes = {n: x.node for n, x in traced.items() if isinstance(x, Tensor)}
    numbers = {n for n, x in traced.items() if operands.is_weak(x)}
    lengths = {n: operands.to_size(x) for n, x in enumerate(leaves) if isinstance(x, Dim)}
    fixed = {n: x for n, x in enumerate(leaves) if n not in nodes and n not in lengths}
    places, count = {n: node.dtype for n, node in nodes.items()}, len(leaves)

    def run(tensors: Sequence[Any], sizes: Sequence[int]) -> list[torch.Tensor]:
        """The tensors are views of memory that the plan has other uses for."""
        with torch.inference_mode(False), torch.no_grad():
            given = {n: _number(x) if n in numbers else x.clone() for n, x in zip(places, tensors)}
            given |= fixed | dict(zip(lengths, sizes))
            try:
                result = fn(*pytree.unflatten(structure, (given[n] for n in range(count))))
            except Exception as error:
                error.add_note(f"tdsl.call_torch called {name}, at {place}")
                raise
        with at(place):
            results = pytree.flatten_like(promised, result, "out")
        # The reference offers it float64.
        wider = any(n not in numbers and dtype != x.dtype for (n, dtype), x in zip(places.items(), tensors))
        wanted = iter(sizes[len(lengths) :])
        for value, path, (shape, dtype) in zip(results, paths, types):
            _check(value, dtype[tuple(next(wanted) for _ in shape)], wider, name, path, place)
        return results

    routine = routines.Routine(name, run, opaque=True)
    sizes = [*lengths.values(), *(size for shape, _ in types for size in shape)]
    call = routines.call_torch(routine, [*nodes.values()], types, sizes)
    return pytree.unflatten(promised, (Tensor(control.pick(call, n)) for n in range(len(types))))


def _parts(spec: Any, path: str) -> tuple[Sequence[Any], DType]:
    spec = spec[()] if isinstance(spec, DType) else spec
    if not isinstance(spec, Spec) or spec.dtype is None or any(size is ... for size in spec.sizes):
        raise TraceError._here(
            f"call_torch needs a dtype and every size of each result, but {path} is {spec!r}",
            "Write a spec such as tdsl.float32[B, D], or x.dtype[x.shape].",
        )
    return spec.sizes, spec.dtype


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _check(value: Any, spec: Spec, wider: bool, name: str, path: str, place: Location) -> None:
    problem = f"{path} of call_torch is {spec}, but {name} gave"
    if not isinstance(value, torch.Tensor):
        raise TraceError(f"{problem} a {type(value).__name__}, not a torch tensor", at=place)
    if value.layout is not torch.strided:
        raise DTypeError(f"{problem} a tensor that is not dense", at=place)
    if spec.dtype != value.dtype and not (wider and value.dtype is torch.float64):
        raise DTypeError(f"{problem} {value.dtype}", at=place)
    if value.shape != spec.sizes:
        raise ShapeError(f"{problem} the shape {list(value.shape)}", at=place)
