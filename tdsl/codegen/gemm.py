"""Finds the contractions with nothing fused into them, for which the vendor's GEMM is a candidate."""

from __future__ import annotations

from dataclasses import replace

from tdsl.codegen.cascade import is_stretch
from tdsl.codegen.geometry import slope
from tdsl.codegen.schedule import Schedule
from tdsl.ir import sizes
from tdsl.ir.kernel import Fused, LibraryCall, Strided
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
    if any(x.op != "load" or len(x.args) > 1 or x.dtype is not store.buffer.dtype for x in loads):
        return None
    if store.buffer.dtype.is_byte:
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
