"""Untuned configs for GPUs: 128-bit loads, no spills, and enough programs to fill the device.

A schedule trims a tile to a fixed size, but not to a symbolic one: that is done here.
"""

from __future__ import annotations

import math

from tdsl.codegen.geometry import Geometry
from tdsl.codegen.held import HeldGeometry
from tdsl.codegen.loops import LoopGeometry
from tdsl.codegen.rewriting import piece_sizes
from tdsl.codegen.target import Target
from tdsl.codegen.tiling import Config
from tdsl.ir import DType, Sizes, bucket, dtypes
from tdsl.ir.grouped import is_grouped
from tdsl.ir.kernel import Fused
from tdsl.ir.primitives import is_transient
from tdsl.ir.sizes import evaluate, product
from tdsl.ir.windows import has_windows, is_sliding

#: The elements that one program works through in about the time of a second launch.
_WORTH_SPLITTING = 1 << 16
#: The terms from which a contraction's loop outweighs what comes after it.
_DEEP = 512


def guess(
    geometry: Geometry | LoopGeometry | HeldGeometry, sizes: Sizes, target: Target, dots: bool, tf32: bool
) -> Config:
    if isinstance(geometry, HeldGeometry):
        return _held(geometry, sizes, target)
    if isinstance(geometry, LoopGeometry):
        return _loop(geometry, target)
    if geometry.kernel.family == "attend":
        return _attention(geometry, sizes, target, dots)
    if geometry.kernel.family == "contract":
        return _contraction(geometry, sizes, target, dots, tf32)
    return _map(geometry, sizes) if geometry.kernel.family == "map" else _reduction(geometry, sizes, target)


def has_float8(target: Target) -> bool:
    """Whether it has instructions for our 8-bit floats. Those of cuda:89 lose digits all along a sum."""
    return target.name.startswith("cuda") and int(target.name.removeprefix("cuda:")) >= 90


def has_wgmma(target: Target) -> bool:
    return target.name == "cuda:90"


def _enough(target: Target) -> int:
    """The programs that keep a GPU busy, as 128 do its 132 multiprocessors."""
    return target.units * 3 // 4


def _tiles(count: int, tile: int) -> int:
    return max(-(-count // tile), 1)


def _warps(elements: int, each: int, target: Target) -> int:
    """Those whose threads hold `each` elements. A program has at most 1,024 threads."""
    return min(max(elements // (each * target.warp_size), 1), 16)


def _operand_type(kernel: Fused) -> DType:
    assert kernel.contraction is not None
    return kernel.contraction.args[1].dtype


def _map(geometry: Geometry, sizes: Sizes) -> Config:
    if sum(run.stride == 1 for run in geometry.runs) > 1:  # a transpose, which wants square tiles
        return {"outer": 4096, "lane": 64, "warps": 8}
    last = geometry.runs[-1].extent if geometry.runs else 1
    whole = last & -last if isinstance(last, int) else 0  # the longest tile that leaves no tail
    lane = whole if whole >= 128 else bucket(evaluate(last, sizes))
    return {"outer": 1024, "lane": min(lane, 1024), "warps": 4}


def _split(programs: int, work: int, target: Target) -> int:
    """For programs that would each work through `work` elements."""
    if programs >= target.units or work <= _WORTH_SPLITTING:
        return 1
    return bucket(min(2 * target.units // programs, 4 * work // _WORTH_SPLITTING))


def _reduction(geometry: Geometry, sizes: Sizes, target: Target) -> Config:
    kernel = geometry.kernel
    kept, reduced = (max(geometry.count(sizes, role), 1) for role in ("outer", "inner"))
    if geometry.runs and geometry.runs[-1].role == "outer":
        # Narrower tiles make more programs, which is cheaper than a split while it is enough.
        # Where arithmetic outweighs traffic, still more of them share it out evenly.
        wanted = bucket((2 if geometry.dense else 4) * target.units)
        outer = max(min(bucket(kept + 1) // wanted, 64), 16)
        if _split(_tiles(kept, outer), outer * reduced, target) > 1:
            outer = 64
        outer = max(outer, 1024 // bucket(reduced))
        inner = min(bucket(reduced), max(4096 // min(outer, bucket(kept)), 1))
    else:
        held = sum(evaluate(node.size, sizes) >= kept * reduced for node in kernel.inputs) + len(
            kernel.across
        )
        streamed = 8192 if 16 <= kept < target.units else 4096
        inner = bucket(reduced) if reduced <= (16384 if held <= 2 else 8192) else streamed
        outer = max((4096 if kernel.across else 1024) // inner, 1)
    outer = min(outer, bucket(kept))
    programs = _tiles(kept, outer)
    split = _split(programs, min(outer, kept) * reduced, target)
    if kernel.across:  # each program leaves a row of partial sums, which must stay small beside its share
        split = min(2 * target.units, kept // 32)
    elif programs >= 16 and any(set(kernel.layouts[node]) & set(kernel.inner) for node in kernel.outputs):
        split = 1  # a second launch would read the rows again
    tile = outer * inner
    warps = max(_warps(tile, 16, target), min(_warps(tile, 8, target), 4))
    return {"outer": outer, "lane": outer, "inner": inner, "split": split, "warps": warps}


def _fitting(geometry: Geometry, config: Config, held: int, target: Target) -> Config:
    """`config` with fewer tiles in flight, and then with smaller ones, until shared memory holds them.

    Beside what the loop loads, each row of a tile needs `held` bytes there.
    """
    config = {**config, "stages": min(config["stages"], 2 if target.name.startswith("hip") else 5)}
    staged = 0 if geometry.direct else _operand_type(geometry.kernel).itemsize

    def needed() -> int:
        m, n, k = (config[name] for name in "mnk")
        loaded = geometry.streamed_bytes({"m": m, "n": n, "inner": k})
        return (
            (config["stages"] + bool(geometry.kernel.addends)) * loaded
            + m * held
            + staged * k * (n if held else m + n)
        )

    for name, least in (("stages", 2), ("k", 32), ("m", 64), ("k", 16), ("stages", 1), ("m", 16), ("n", 16)):
        while config[name] > least and needed() > target.shared_bytes:
            config[name] = config[name] - 1 if name == "stages" else config[name] // 2
    return config


def _is_ragged(geometry: Geometry) -> bool:
    """Windows and odd rows are loaded element by element, through registers, so their tiles are smaller."""
    runs, nodes = geometry.runs, geometry.kernel.nodes
    if any(node.op == "pad" or is_sliding(node) for node in nodes):
        return not (geometry.in_vectors and _operand_type(geometry.kernel).is_narrow)
    return any(run.contiguous and isinstance(run.extent, int) and run.extent % 8 for run in runs)


def _contraction(geometry: Geometry, sizes: Sizes, target: Target, dots: bool, tf32: bool) -> Config:
    kernel, dtype = geometry.kernel, geometry.bytes or _operand_type(geometry.kernel)
    dtype = dtypes.float16 if dtype.is_float8 and not has_float8(target) else dtype
    batch, m, n, k = (max(geometry.count(sizes, role), 1) for role in ("batch", "m", "n", "inner"))
    if not dots or min(m, n) < (2 if dtype.on_tensor_cores else 4):
        return _products(geometry, batch, m, n, k, target)
    ragged, sums = _is_ragged(geometry), len(kernel.contractions) - len(kernel.addends)
    # Where the result is stored along m, the schedule computes its transpose.
    turned = [any(run.stored for run in geometry.of(role)) for role in ("m", "n")] == [True, False]
    m, n = (n, m) if turned else (m, n)
    widest = 128 if dtype.on_tensor_cores or tf32 else 64
    rows, columns = (min(max(bucket(size), 16), widest) for size in (m, n))
    columns = min(columns, 128 // sums) if dtype.on_tensor_cores and not has_wgmma(target) else columns

    def programs(rows: int, columns: int) -> int:
        return batch * _tiles(m, rows) * _tiles(n, columns)

    def turns(tile: tuple[int, int]) -> int:
        return _tiles(programs(*tile), target.units) * math.prod(tile)

    # A long sum is better shared among programs than cut in small tiles. With a few rows it only waits
    # for memory, and a second launch would cost more than the idle multiprocessors do.
    thin = min(m, n) <= 16
    shares = 1 if thin or kernel.addends else max(k // (4 * _DEEP), 1)
    narrowest = 16 if thin else 32
    while programs(rows, columns) * shares < _enough(target) and (rows > 64 or columns > narrowest):
        halves_rows = rows > max(columns, 64) or columns <= narrowest  # Hopper's instruction takes 64
        rows, columns = (rows // 2, columns) if halves_rows else (rows, columns // 2)
    splits = programs(rows, columns) < (target.units // 4 if thin else _enough(target)) and not kernel.addends

    plain = dtype.itemsize == 2 and geometry.direct and not ragged and not any(map(is_grouped, kernel.nodes))
    if ragged or dtype.itemsize > 2:
        depth = 16 if ragged and dtype.itemsize > 2 and not tf32 else 32
    elif plain and thin and rows * columns <= 512:
        depth = 256
    else:
        depth = 128 if dtype.is_byte or rows * columns <= 2048 else 64
    # Without wgmma the operands take registers too, which leaves none for the addresses of many windows.
    crowded = ragged or (has_windows(kernel.contractions[0].args[0]) and not has_wgmma(target))
    warps = 8 if rows * columns * sums > (4096 if crowded else 8192) else 4
    if plain and has_wgmma(target) and sums == 1 and rows == columns == 128 and k >= _DEEP:
        # Twice the work for each thread halves the instructions between the dots.
        doubled = min((128, 256), (256, 128), key=turns)
        if geometry.epilogue_bytes > 4:  # which needs the registers
            depth = 128 if k % 128 == 0 and not kernel.addends else depth
        elif turns(doubled) <= 1.1 * turns((rows, columns)):
            rows, columns = doubled
        else:
            warps = 4
    config = {
        "dot": 1,
        **dict(zip("nm" if turned else "mn", (rows, columns))),
        "k": min(depth, max(bucket(k), 16)),
        "split": _split(programs(rows, columns) * 3 // 2, k * 32, target) if splits else 1,
        "warps": warps,
        "stages": 4 if rows * columns * sums <= 8192 else 3,
        "group": 8,
    }
    return _fitting(geometry, config, 0, target)


def _products(geometry: Geometry, batch: int, m: int, n: int, k: int, target: Target) -> Config:
    """Without matrix instructions: for a matrix times a vector, and for dtypes that have none."""
    if min(m, n) >= 8:
        return {"dot": 0, "m": 16, "n": 32, "k": 8, "warps": 4}
    long, short, length = ("n", "m", n) if n >= m else ("m", "n", m)
    along_k = sorted(geometry.of(long, "inner"), key=lambda run: run.contiguous)[-1:]
    if any(run.role == "inner" for run in along_k):
        depth = min(bucket(k), 1024)
        width = 4096 // depth
    else:
        width = 64 if batch * length >= 64 * target.units else 16
        depth = min(bucket(k), 8192 // width)
    width = min(width, bucket(length))
    programs = batch * min(m, n) * _tiles(length, width)
    split = _split(programs, k * min(width, length), target)
    warps = _warps(width * depth, 32, target)
    return {"dot": 0, short: 1, long: width, "k": depth, "split": split, "warps": warps}


def _attention(geometry: Geometry, sizes: Sizes, target: Target, dots: bool) -> Config:
    kernel = geometry.kernel
    batch, m, n, k = (max(geometry.count(sizes, role), 1) for role in ("batch", "m", "n", "inner"))
    dtype, forward = _operand_type(kernel), any(node.op == "attend" for node in kernel.layouts)
    half, on_cuda = dtype.on_tensor_cores, target.name.startswith("cuda")
    widest = 256 if half and on_cuda else 128
    depths = [
        evaluate(product(x.args[0].shape[-x["inner"] :]), sizes) for x in kernel.nodes if is_transient(x)
    ]
    width = min(bucket(n), widest)
    head = {"n": width, "d": min(bucket(max(depths, default=1)), widest)}
    if not dots or (m < 8 and not half):
        split = _split(batch * m, k * width, target)
        return {"dot": 0, "m": 1, "k": 4096 // max(width, 32), "split": split, "warps": 4, **head}
    if not half:  # without tensor cores a thread holds whole rows of both operands
        rows, keys, warps = (32, 32 if forward else 16, 4 if width <= 64 else 8)
    elif forward:
        rows = 128 if batch * _tiles(m, 128) >= target.units and m > 64 else min(max(bucket(m), 16), 64)
        keys = 128 if rows == 128 and width <= 128 and has_wgmma(target) else 64
        warps = 8 if rows == 128 else 4
    elif has_wgmma(target):
        # A thread's registers hold 128 sums, beside two tiles of scores.
        sums = len(kernel.contractions) * (sum(piece_sizes(n)) or width)
        rows = 128 if batch * _tiles(m, 128) >= target.units and sums <= 256 else 64
        keys, warps = 128 if sums <= 96 else 64, 8 if rows == 128 or sums > 256 else 4
    else:
        rows, keys, warps = 64, 32 if width <= 64 else 16, 4
    # Decoding waits for memory, and the programs share only the keys that there are so far.
    programs = batch * _tiles(m, rows)
    few = programs < (_enough(target) if m <= 64 else target.units // 4)
    split = max(min(bucket(target.units // programs + 1), bucket(k) // max(4 * keys, 256)), 1) if few else 1
    stages = 3 if half or keys * width <= 1024 else 2
    config = {"dot": 1, "m": rows, "k": keys, "warps": warps, "stages": stages, "split": split, **head}
    return _fitting(geometry, config, max(len(depths), 1) * head["d"] * dtype.itemsize, target)


def _held(geometry: HeldGeometry, sizes: Sizes, target: Target) -> Config:
    """Steps wait on memory, not on each other, so small programs load several steps ahead.

    A warp to each program needs no barrier for its sums.
    """
    free, summed = (max(geometry.count(sizes, role), 1) for role in ("outer", "inner"))
    whole = bucket(evaluate(product(geometry.extents[axis] for axis in geometry.whole), sizes))
    loops = geometry.kernel.loop.body.loops
    each = 4 if len(loops) > 1 else 8  # a gradient holds a chunk's history as well
    filling = bucket(free * summed // bucket(_enough(target)) + 1) // 2
    elements = max(min(filling, each * target.warp_size), whole, min(bucket(summed), 16))
    inner, warps = min(bucket(summed), elements), _warps(elements, each, target)
    config = {"rows": elements // inner, "inner": inner, "warps": warps}
    # Only 4 bytes for each thread can be fetched ahead. Less is loaded for several steps at once.
    narrowest = min((node.dtype.itemsize for node in geometry.kernel.inputs if node.ndim), default=4)
    if summed == 1 and elements * narrowest >= 4 * target.warp_size and not loops:
        return config | {"stages": 8}
    return config | {"stages": 2, "steps": max(1024 * warps // max(elements, 64), 1)}


def _loop(geometry: LoopGeometry, target: Target) -> Config:
    if not geometry.products:
        if all(len(stage.runs) == len(geometry.rows) for stage in geometry.stages):
            return {"rows": 8 * target.warp_size, "warps": 1}
        return {"rows": 1, "inner": 1024, "warps": 4}
    batch = [(stage, rows[n]) for rows in geometry.rows[-1:] for n, stage in enumerate(geometry.stages)]
    shared_weights = any(stage.roles[axis] in ("m", "n") for stage, axis in batch)
    half = all(_operand_type(stage.kernel).on_tensor_cores for stage in geometry.products)
    return {
        "dot": 1,
        "rows": 16 if shared_weights else 1,
        "inner": 2048,
        "side": 128 if half else 64,
        "warps": 8,
    }
