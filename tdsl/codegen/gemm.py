"""Takes a contraction's kernel apart, so that the vendor's GEMM can do the multiplying.

What was fused on an operand becomes a kernel before it, and what was fused on the result one after it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tdsl.codegen.cascade import is_stretch
from tdsl.codegen.geometry import slope
from tdsl.codegen.schedule import Schedule
from tdsl.ir import Graph, Hints, Node, ancestors, sizes
from tdsl.ir.kernel import Family, Fused, LibraryCall, Strided
from tdsl.ir.shaping import squeezed
from tdsl.ir.tile import Axis, Buffer, Loop, Value, walk


def as_gemm(kernel: Fused, schedule: Schedule) -> LibraryCall | None:
    """The call that does what the schedule does, if that is only to multiply matrices."""
    launch = schedule.launches[0]
    dots = [value for value in launch.values if value.op == "dot"]
    plain = {"dot", "load", "index", "const", "carry", "result", "convert"}
    work = set(launch.values).difference(*(x.updates for x in walk(launch.body) if isinstance(x, Loop)))
    if schedule.scratch or len(dots) != 1 or len(launch.stores) != 1 or {x.op for x in work} - plain:
        return None
    (dot,), (store,) = dots, launch.stores
    stored = store.value.args[0] if store.value.op == "convert" else store.value
    loads = dot.args[:2]
    if stored.op not in ("dot", "result") or store.valid is not None or store.mode != "set":
        return None
    if any(x.op != "load" or len(x.args) > 1 or x.dtype.is_byte for x in loads):
        return None
    if store.buffer.dtype not in (loads[0].dtype, dot.dtype):
        return None
    m, k, n = dot.param
    others = [a for a in launch.axes if a not in dot.param and a.extent != 1 and not is_stretch(a)]
    if len(others) > 1 or not set(others) <= set(launch.grid):
        return None

    def matrices(buffer: Buffer, offset: Value, *inner: Axis) -> Strided | None:
        axes, expression = [*others, *inner], offset.param[0]
        strides = [slope(expression, axis.index) for axis in axes]
        known = tuple(s for s in strides if s is not None and sizes.nonnegative(s))
        start = sizes.substitute(expression, {axis.index: 0 for axis in launch.axes})
        if len(known) < len(axes) or not sizes.symbols(start, *known) <= set(launch.symbols):
            return None
        return Strided(buffer, tuple(axis.extent for axis in axes), known, start)

    found = (
        matrices(loads[0].param, loads[0].args[0], m, k),
        matrices(loads[1].param, loads[1].args[0], k, n),
        matrices(store.buffer, store.offset, m, n),
    )
    if None in found or kernel.contraction is None:
        return None
    return LibraryCall(replace(kernel.contraction, params={"tf32": launch.tf32}), tuple(filter(None, found)))


def _part(
    family: Family,
    kernel: Fused,
    outputs: Sequence[Node],
    stored: Sequence[Node],
    layouts: Mapping[Node, tuple[int, ...]],
) -> Fused:
    """The kernel, over the same domain, that makes `outputs` from the inputs and from what is `stored`."""
    given = (*kernel.inputs, *stored)
    nodes = ancestors(outputs, stop=given.__contains__)
    inputs = tuple(x for x in given if any(x in node.args for node in nodes))
    own = {node: layouts[node] for node in nodes if node in layouts}
    return Fused(family, Graph(inputs, tuple(outputs)), kernel.extents, (), own, {})


def _operand(kernel: Fused, x: Node, hints: Hints) -> Fused | None:
    """The map that stores an operand, unless that would be larger than its sources, as windows are."""
    extents = tuple(squeezed(x.shape))
    part = replace(_part("map", kernel, [x], (), {x: tuple(range(len(extents)))}), extents=extents)
    sources = sum(hints(node.size) * node.dtype.itemsize for node in part.inputs)
    return part if x not in kernel.inputs and hints(x.size) * x.dtype.itemsize <= sources else None


def _results(kernel: Fused, product: Node) -> dict[Node, tuple[int, ...]]:
    """What the GEMM could write, best first, each with its layout: the product, or all that is made of it."""
    chain = [product]
    while len(users := kernel.graph.users[chain[-1]]) == 1 and chain[-1] not in kernel.outputs:
        rounds = users[0].op == "convert" and users[0].dtype is product.args[0].dtype
        if not (rounds or users[0].op in ("reshape", "permute")):
            break
        chain += users
    found = {x: kernel.layouts[x] for x in chain[::-1] if x in kernel.outputs}
    rounded = [x for x in chain[1:2] if x.op == "convert"]
    return found | dict.fromkeys([*rounded, product], kernel.layouts[product])


def taken_apart(
    kernel: Fused, hints: Hints, in_place: bool, multiplies: Callable[[Fused], bool]
) -> list[Fused] | None:
    """Kernels that do the same in turn, of which each contraction only `multiplies`, if there are such.

    Where the kernel works `in_place`, no GEMM may write an output, for the rest has yet to read its memory.
    """
    parts: dict[Node, Fused] = {}
    results: list[Node] = []
    for product in kernel.contractions:
        maps = {x: part for x in product.args if (part := _operand(kernel, x, hints))}
        bare = (
            _part("contract", kernel, [result], stored, {**kernel.layouts, result: layout})
            for stored in ([], *([x] for x in maps), [*maps])
            for result, layout in _results(kernel, product).items()
            if not (in_place and result in kernel.outputs)
        )
        if (found := next(filter(multiplies, bare), None)) is None:
            return None
        parts |= {x: parts.get(x, maps[x]) for x in found.inputs if x in maps} | {product: found}
        results += found.outputs
    rest = [node for node in kernel.outputs if node not in results]
    return [*parts.values(), *([_part("map", kernel, rest, results, kernel.layouts)] if rest else [])]
