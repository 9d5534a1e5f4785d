"""Untuned configs for GPUs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tdsl.codegen.geometry import contraction
from tdsl.codegen.loops import LoopGeometry
from tdsl.codegen.tiling import power_of_two
from tdsl.ir.sizes import Sym, evaluate

if TYPE_CHECKING:
    from tdsl.codegen.configs import Space


def guess(space: Space, sizes: Mapping[Sym, int]) -> Mapping[str, int]:
    geometry = space.geometry
    if isinstance(geometry, LoopGeometry):
        dots = any(
            stage.roles[axis] in "mn"
            for n, stage in enumerate(geometry.stages)
            for axis in [rows[n] for rows in geometry.rows[-1:]]
        )
        return {
            "dot": 1,
            "rows": 16 if dots else 1 if geometry.products else 128,
            "inner": 1024,
            "side": 64,
            "warps": 4,
        }
    if space.kernel.family == "attend":
        if geometry.count(sizes, "m") < 8:
            return {"dot": 0, "m": 1, "n": 128, "k": 64, "d": 128, "warps": 4}
        return {"dot": 1, "m": 64, "n": 128, "k": 32, "d": 128, "warps": 4, "stages": 2}
    if space.kernel.family == "contract":
        return _contraction(space, sizes)
    if space.kernel.family != "map":
        return _reduction(space, sizes)
    if sum(run.stride == 1 for run in geometry.runs) > 1:
        return {"outer": 4096, "lane": 64, "warps": 8}
    last = evaluate(geometry.runs[-1].extent, sizes) if geometry.runs else 1
    return {"outer": 1024, "lane": min(power_of_two(last), 1024), "warps": 4}


def _splits(programs: int, steps: int, space: Space) -> int:
    """Enough to fill the device, leaving each program several steps."""
    return (
        1 if programs >= space.target.units else min(2 * space.target.units // max(programs, 1), steps // 4)
    )


def _reduction(space: Space, sizes: Mapping[Sym, int]) -> Mapping[str, int]:
    geometry = space.geometry
    kept, reduced = geometry.count(sizes, "outer"), geometry.count(sizes, "inner")
    if geometry.runs and geometry.runs[-1].role == "outer":
        outer = min(power_of_two(kept), 64)
        inner = min(power_of_two(reduced), 4096 // outer)
    else:
        inner = power_of_two(reduced) if reduced <= 8192 else 4096
        outer = max(1024 // inner, 1)
    split = _splits(-(-kept // outer), reduced // inner, space)
    if space.kernel.across:
        split = min(2 * space.target.units, kept // 16)
    return {
        "outer": outer,
        "lane": outer,
        "inner": inner,
        "split": split,
        "warps": max(outer * inner // 512, 4),
    }


def _contraction(space: Space, sizes: Mapping[Sym, int]) -> Mapping[str, int]:
    geometry = space.geometry
    batch, m, n, k = (geometry.count(sizes, role) for role in ("batch", "m", "n", "inner"))
    node = contraction(space.kernel)
    if min(m, n) < 4 or 1 not in space.choices["dot"] or node is None:
        long, short = ("n", "m") if n >= m else ("m", "n")
        return {"dot": 0, short: 1, long: 32, "k": 128, "warps": 4}
    half = node.args[0].dtype.is_half
    rows, columns = (min(max(power_of_two(size), 16), 128 if half else 64) for size in (m, n))
    while batch * -(-m // rows) * -(-n // columns) < space.target.units and max(rows, columns) > 64:
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    depth = 64 if half else 32
    programs = batch * -(-m // rows) * -(-n // columns)
    return {
        "dot": 1,
        "m": rows,
        "n": columns,
        "k": depth,
        "split": _splits(programs, k // depth // 8, space),
        "warps": 8 if rows * columns > 8192 else 4,
        "stages": 3 if space.target.name.startswith("cuda") else 2,
        "group": 8,
    }
