"""Shares a config's tile sizes out among a kernel's runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from tdsl.codegen.builder import BYTE_DOT, GPU_DOT
from tdsl.codegen.geometry import Geometry, Run
from tdsl.codegen.target import Target
from tdsl.ir import Size, Sym, bucket, sizes
from tdsl.ir.hints import PANEL
from tdsl.ir.sizes import Interval

Config = Mapping[str, int]
Bounds = Mapping[Sym, Interval]
#: In the order of a program's axes.
Tiles = dict[Run, int]

_LONG_LOOP = 512  # terms for which a GPU gladly starts its pipeline again, rather than divide in the loop
#: Stands in for a single query, so that its products are dots.
_LONE_ROW = Run((), 1, "m", 0, 0, False)
_LONG_RUN = 48  # a run this long is tiled by itself, where dividing an index is dear
_LONG_TERMS = 8  # …and these many terms, where joining them would take a mask into a table
#: A CPU's micro-kernel takes so many rows at a time; and for each width of its strips, its relative time.
_ROWS, _STRIPS = 6, {64: 1.0, 48: 1.02, 80: 1.03, 96: 1.08, 32: 1.2}


def _evened(tile: int, extent: Size, unit: int) -> int:
    """As many tiles as these would be, but of much the same length, so that threads get equal shares."""
    if not isinstance(extent, int) or extent <= tile or tile < unit:
        return tile
    return -(-extent // (-(-extent // tile) * unit)) * unit


def _in_strips(tile: int, extent: Size, others: Size, threads: int) -> int:
    """A tile of columns near this one that leaves least of its last strip empty, and least threads idle.

    `others` is the number of programs for each.
    """
    if not isinstance(extent, int) or min(tile, extent) < min(_STRIPS) * 2:
        return tile

    def time(choice: tuple[int, int]) -> tuple[float, int]:
        width, size = choice
        total = -(-extent // width) * width * _STRIPS[width]
        if isinstance(others, int) and 0 < (programs := others * -(-extent // size)) < 4 * threads:
            total *= -(-programs // threads) * threads / programs
        return total, abs(size - tile)

    choices = ((width, size) for width in _STRIPS for size in range(width, 3 * tile // 2 + 1, width))
    return min(min((choice for choice in choices if 2 * choice[1] >= tile), key=time)[1], extent)


def least_dot(config: Config, target: Target) -> int:
    """The least tile that a dot takes, or 0 if there are to be none."""
    return config.get("dot", 0) * (GPU_DOT if target.is_gpu else 2)


def fitted(tile: int, extent: Size, target: Target, least: int = 1) -> int:
    """`tile`, or less if `extent` can never fill it."""
    most = sizes.interval(extent)[1]
    if most >= tile:
        return max(tile, least)
    return max(bucket(most) if target.is_gpu else int(most), least, 2)


def share_out(runs: Sequence[Run], budget: int, target: Target, first: int | None = None) -> Tiles:
    """Tiles that hold about `budget` elements, filled from the innermost run, which takes at most `first`."""
    tiles: Tiles = {}
    for run in reversed(runs):
        tiles = {run: fitted(min(budget, first or budget), run.extent, target), **tiles}
        budget, first = max(budget // bucket(tiles[run]), 1), None
    return tiles


def _joined(runs: Sequence[Run], long: int | None, bounds: Bounds) -> list[Run]:
    """The runs of one side. The last is to be tiled, and takes in others until it is `long`."""
    count = len(runs)
    if long:
        extents = (sizes.product(run.extent for run in runs[-n:]) for n in range(1, count))
        lengths = (sizes.interval(extent, bounds)[1] for extent in extents)
        count = next((n for n, length in enumerate(lengths, 1) if length >= long), count)
    return [*runs[:-count], reduce(Run.then, runs[-count:])] if runs else []


def tile_runs(
    geometry: Geometry, config: Config, target: Target, given: Mapping[Run, int], bounds: Bounds
) -> Tiles:
    """The runs in `given` have those tiles already, and stay as they are."""
    kernel = geometry.kernel

    def free(role: str) -> list[Run]:
        return [run for run in geometry.of(role) if run not in given]

    if kernel.contraction is None:
        inner, order = free("inner"), geometry.runs
        if kernel.family == "cumulate" and len(inner) > 1:  # a reshape has cut its axis, whose order matters
            inner = [reduce(Run.then, sorted(inner, key=lambda run: kernel.inner.index(run.axes[0])))]
            order = [*geometry.of("outer"), *inner]
        tiles = share_out(free("outer"), config["outer"], target, config.get("lane"))
        tiles |= share_out(inner, config.get("inner", 1), target) | dict(given)
        return {run: tiles[run] for run in order}

    # Attention keeps its positions apart from its heads, so that masks can be told from them.
    attends = kernel.family == "attend"
    longs: dict[str, int | None] = dict.fromkeys(
        ("m", "inner", "n"), _LONG_RUN if attends or not target.is_gpu else None
    )
    longs["inner"] = longs["inner"] or (_LONG_LOOP if config.get("split", 1) == 1 else None)
    longs["inner"] = _LONG_TERMS if geometry.listed else longs["inner"]
    if geometry.listed and not geometry.in_panels:  # or each image would pack the weights again
        longs["m"] = max(config["m"], _LONG_RUN)
    last = free("n")[-1:] if kernel.family == "contract" and not target.is_gpu else []
    if any(sizes.exact_quotient(run.extent, PANEL) is not None for run in last):
        longs["n"] = max(config["n"], _LONG_RUN)  # no vector straddles two of its runs
    sides = {
        role: _joined(free(role), long, bounds if attends or target.is_gpu else {})
        for role, long in longs.items()
    }
    if attends and config["dot"] and target.is_gpu and not geometry.of("m") and not given:
        sides["m"] = [_LONE_ROW]
    for run in (run for run, tile in given.items() if tile > 1 and run.role in sides):
        sides[run.role].append(run)
    m, k, n = (runs[-1] if runs else None for runs in sides.values())
    names = "mkn"
    if not config["dot"]:
        placed = sorted(
            ((run, name) for run, name in zip((m, k, n), names) if run), key=lambda pair: -pair[0].stride
        )
    else:
        placed = [(run, name) for run, name in zip((m, k, n), names) if run]
        # The last axis is the one in a CPU's lanes. Turned, attention needs no sum across them.
        stores_rows = m and n and m.stored and not n.stored and not (attends or geometry.listed)
        if config.get("turn") or stores_rows:
            placed.reverse()
    least = dict.fromkeys(names, least_dot(config, target))
    least |= {"k": BYTE_DOT} if geometry.bytes and least["k"] == GPU_DOT else {}
    tiled = {run: fitted(config[name], run.extent, target, least[name]) for run, name in placed}
    if config["dot"] and len(placed) == 3 and not (target.is_gpu or attends or given or kernel.grouped):
        rows, terms, columns = tiled
        tiled[rows], tiled[terms] = (
            _evened(tiled[rows], rows.extent, _ROWS),
            _evened(tiled[terms], terms.extent, PANEL),
        )
        beside = (run.extent for run in (*free("batch"), *sides["m"], *sides["n"]) if run not in tiled)
        others = sizes.product((*beside, sizes.ceildiv(rows.extent, tiled[rows]), config.get("split", 1)))
        tiled[columns] = _in_strips(tiled[columns], columns.extent, others, target.units)
    rest = [*free("batch"), *given, *(run for runs in sides.values() for run in runs)]
    return {run: given.get(run, 1) for run in rest if run not in tiled} | {
        r: given.get(r, t) for r, t in tiled.items()
    }
