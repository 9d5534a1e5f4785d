"""Untuned configs for the CPU. They change with few sizes, so that a new size seldom compiles anything."""

from __future__ import annotations

import math

from tdsl.codegen.geometry import Geometry
from tdsl.codegen.held import HeldGeometry
from tdsl.codegen.loops import LoopGeometry
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import Config
from tdsl.ir import Sizes, bucket
from tdsl.ir.sizes import evaluate

_WORTH_SPLITTING = 1 << 18
_DEAR = 40  # additions for each point, from which they outweigh its bytes
_IN_CACHE = 1 << 22  # the weights that each tile of rows can read again without going to memory
_WORTH_SHARING = 4096  # terms of a product with few results


def guess(
    geometry: Geometry | LoopGeometry | HeldGeometry, sizes: Sizes, target: Target, dots: bool
) -> Config:
    if isinstance(geometry, HeldGeometry):
        free, summed = (max(geometry.count(sizes, role), 1) for role in ("outer", "inner"))
        inner = min(bucket(summed), 2048)
        rows = min(max(free // target.units, 2), 2048 // inner if summed > 1 else 512)
        return {"rows": rows, "inner": inner, "prefetch": 1}
    if isinstance(geometry, LoopGeometry):
        rows = evaluate(geometry.extents[-1], sizes) if geometry.extents else 1
        each = math.prod(evaluate(extent, sizes) for extent in geometry.extents) // target.units
        return {
            "dot": 1,
            "rows": min(max(each, 2), rows, 32 if geometry.products else 512),
            "inner": 16384,
            "prefetch": 1,
        }
    if geometry.kernel.family == "attend":
        if geometry.count(sizes, "m") < 8:
            return {"dot": 0, "m": 1, "n": 128, "k": 64, "d": 256, "vectors": 4, "prefetch": 1}
        return {"dot": 1, "m": 64, "n": 256, "k": 64, "d": 256, "turn": 1, "prefetch": 1}
    if geometry.kernel.family == "contract":
        return _contraction(geometry, sizes, target, dots)
    if geometry.kernel.family == "map" and geometry.kernel.combines and geometry.runs:
        columns = evaluate(geometry.runs[-1].extent, sizes)  # which may be all that the threads can share
        return {"outer": 16384, "lane": min(max(bucket(columns // target.units), 64), 4096), "prefetch": 1}
    if geometry.kernel.family == "map":
        crossed = sum(run.stride == 1 and run.contiguous > 0.02 for run in geometry.runs) > 1
        if any(node.op == "reduce" for node in geometry.kernel.nodes):
            return {"outer": 16384, "lane": 16, "prefetch": 1} if crossed else {"outer": 8192, "lane": 128}
        # A small square has whole cache lines on both sides, and its neighbour is fetched in time.
        return {"outer": 1024, "lane": 32, "prefetch": 1} if crossed else {"outer": 16384, "lane": 4096}
    return _reduction(geometry, sizes, target.units)


def _reduction(geometry: Geometry, sizes: Sizes, threads: int) -> Config:
    kept, reduced = geometry.count(sizes, "outer"), geometry.count(sizes, "inner")
    columns = bool(geometry.runs) and geometry.runs[-1].role == "outer"
    if not geometry.dense and not (columns and geometry.runs[-1].contiguous):
        config = {"outer": 256, "inner": 256}
    elif columns:
        config = {"outer": 1024, "inner": 16}
        if reduced < 1024 or geometry.cost > _DEAR:  # the threads share the columns
            config["outer"] = min(
                max(bucket(kept // (4 * threads)), 64), 128 if geometry.cost > _DEAR else 1024
            )
    elif reduced <= 1024:
        static = all(isinstance(run.extent, int) for run in geometry.of("inner"))
        config = {"outer": 2048 // bucket(reduced) if static else 2, "inner": 1024}
    else:
        config = {"outer": 1, "inner": 65536}
    few = kept < config["outer"] * threads * 2 and kept * reduced >= _WORTH_SPLITTING and reduced >= 1024
    if few and (columns or reduced > 65536):
        config |= {"split": bucket(4 * threads), "inner": min(config["inner"], 4096)}
    if geometry.kernel.across:
        config |= {"outer": 4, "split": bucket(4 * threads)}
    return config | {"lane": config["outer"], "prefetch": int(geometry.dense)}


def _contraction(geometry: Geometry, sizes: Sizes, target: Target, dots: bool) -> Config:
    batch, m, n, depth = (geometry.count(sizes, role) for role in ("batch", "m", "n", "inner"))
    if min(m, n) > 2 and dots and geometry.in_panels:  # nothing is packed, so the sums can stay in L1
        rows, columns = 64 if 32 < n <= _IN_CACHE // max(depth, 1) else 256, 256 if depth <= 128 else 64
        while batch * -(-m // rows) * -(-n // columns) < 4 * target.units and columns > 64:
            columns //= 2
        return {"dot": 1, "m": rows, "n": columns, "k": 1024, "prefetch": 1}
    if min(m, n) > 2 and dots:
        rows, columns = 512, 128 if m > 64 else 256
        tiles = batch * -(-m // rows) * -(-n // columns)
        if 0 < tiles < 4 * target.units and depth >= max(16 * m, 16 * n, _WORTH_SHARING):
            split = bucket(max(2 * target.units // tiles, 2))
            return {"dot": 1, "m": rows, "n": 256, "k": 128, "prefetch": 1, "split": split}
        while batch * -(-m // rows) * -(-n // columns) < 4 * target.units and rows > 64:
            rows, columns = (rows, 64) if columns > 64 < n else (rows // 2, columns)
        return {"dot": 1, "m": rows, "n": columns, "k": 256, "prefetch": 1}
    grouped = geometry.kernel.grouped  # then the rows share no matrix
    long, short = ("n", "m") if n >= m or grouped else ("m", "n")
    along_k = [run.role for run in sorted(geometry.of(long, "inner"), key=lambda run: run.contiguous)][-1:]
    if along_k == ["inner"]:
        results = min(max(bucket(max(m, n) // (8 * target.units)), 32), 128)
        return {"dot": 0, short: 2, long: results, "k": 32768, "prefetch": 1, "vectors": 4}
    return {"dot": 0, short: 2, long: 1024 if max(m, n) > 1024 else 512, "k": 8}
