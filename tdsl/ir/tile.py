"""The tile program: what a schedule makes, and all that a printer knows.

A launch runs one program per tile of its grid axes, in any order. Within a program every axis has
a current tile: a grid axis has the program's own, a looped axis its iteration's, and any other
axis is *whole*, with one tile that covers it. A value holds one element for each position in the
tiles of its `axes`, and values broadcast against each other by axis.

The last tile of an axis may stick out past its extent. Loads, stores, reductions, prefixes and dots
ignore that tail; other values may hold anything there.

Values are pure and are not listed anywhere: a printer emits one when a statement first needs it,
in the innermost open loop whose axis is in its `scope`. Stores that follow one another in a body
happen after all of them have read their operands, so a kernel may update a buffer in place, under
its own name or under another that the launch's `aliases` give.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from tdsl.ir import sizes
from tdsl.ir.dtypes import DType
from tdsl.ir.location import Location
from tdsl.ir.sizes import Size, Sym

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Axis:
    """`name` is an identifier of our own making. A value's axes are sorted by `order`.

    On a GPU `tile` is a power of two. An axis whose tile is 1 is a scalar, and is never whole.
    """

    name: str
    extent: Size
    tile: int
    order: int

    @cached_property
    def index(self) -> Sym:
        """The position along the whole axis."""
        return sizes.symbol(self.name, 0, self.extent - 1, "index")

    @cached_property
    def start(self) -> Sym:
        """The position at which the current tile begins, a multiple of `tile`."""
        return (
            self.index if self.tile == 1 else sizes.symbol(f"{self.name}_start", 0, self.extent - 1, "index")
        )

    @property
    def has_tail(self) -> bool:
        return self.extent == 0 or sizes.exact_quotient(self.extent, self.tile) is None

    @property
    def tiles(self) -> Size:
        return sizes.ceildiv(self.extent, self.tile)


@dataclass(frozen=True, eq=False)
class Buffer:
    """`size` contiguous elements, or a float64 or int64 passed `by_value`. `name` is any user text."""

    name: str
    dtype: DType
    size: Size
    by_value: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """
    op        args              param
    const                       the number
    index     gathered ints     (expression, a symbol for each arg): an integer over sizes and axes
    test      gathered ints     the same; a bool that says whether the expression is >= 0
    scalar                      the by-value Buffer
    load      offset[, valid]   the Buffer; the offset is an `index`; 0 where not valid
    convert   x                 rounds to nearest even; a float to an int truncates
    bitcast   x
    (an elementwise op)         never on narrow floats, but for `where`
    exp       x                 on a GPU, "binary" for 2 ** x
    reduce    x                 (kind, axes); x is broadcast to any of these that it lacks
    prefix    x                 (kind, axis): the inclusive running sum, product or maximum within the tile
    dot       a, b, acc         (m, k, n): acc + the sum over k of a * b; a varies over at most m
                                and k, b over k and n; 16-bit operands have a float32 acc. On a GPU
                                so may 8-bit floats, and int8 has an int32 one, which must not overflow
    carry                       a loop's variable, as the iteration begins
    result                      (loop, position): that variable after the loop

    An `index` is an int64, which a launch that is not `wide` may compute in 32 bits.
    """

    op: str
    args: tuple[Value, ...]
    dtype: DType
    axes: tuple[Axis, ...]  # those with a tile above 1 along which it varies
    scope: frozenset[Axis]  # every axis whose current tile it depends on
    param: Any
    location: Location | None
    serial: int = field(default_factory=_serials.__next__, init=False)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}[{', '.join(axis.name for axis in self.axes)}]>"


@dataclass(frozen=True, eq=False)
class Store:
    """Writes once for each position of `axes`, which include those of its operands.

    With "set" no two writes of a launch name one place. With "race" they may, and any one wins.
    With "add", "mul", "maximum" or "minimum" they may, and that operation takes each of them in.
    """

    buffer: Buffer
    offset: Value
    value: Value
    valid: Value | None
    axes: tuple[Axis, ...]
    mode: str
    location: Location | None

    @property
    def combines(self) -> bool:
        return self.mode not in ("set", "race")

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.offset, self.value) if self.valid is None else (self.offset, self.value, self.valid)


@dataclass(frozen=True, eq=False)
class Loop:
    """Visits in order the tiles of `axis` that start in `lo <= start < hi`; `lo` is a tile's start.

    The bounds are expressions over sizes, the `start` of other axes, and the symbols in `gathered`, which
    stand for integers that have no axes. Each carry begins as its init and becomes its update, all at
    once, after the body; both are broadcast to the carry's axes.
    Where gathered bounds are 1 apart, it only says which tile is the current one.
    A loop with a body is a statement; one without is emitted when a `result` of it is first needed.
    """

    axis: Axis
    lo: Size
    hi: Size
    carries: tuple[Value, ...] = ()
    inits: tuple[Value, ...] = ()
    updates: tuple[Value, ...] = ()
    body: tuple[Statement, ...] = ()
    gathered: Mapping[Sym, Value] = field(default_factory=dict)

    @property
    def is_single(self) -> bool:
        return bool(self.gathered) and self.hi - self.lo == 1


@dataclass(frozen=True)
class Barrier:
    """Makes what the program has stored visible to its own later loads."""


Statement: TypeAlias = Store | Loop | Barrier


@dataclass(frozen=True, eq=False)
class Job:
    """One run of a launch's programs, which counts its tiles from 0, and what it takes its `body` to mean."""

    body: Launch
    #: For the body's symbols, but for those that are the launch's own.
    sizes: Mapping[Sym, Size]
    #: For each of the body's buffers, one of the launch's, or a number in place of one that comes by value.
    buffers: Mapping[Buffer, Buffer | float]

    @cached_property
    def programs(self) -> Size:
        return sizes.substitute(self.body.programs, self.sizes)

    @cached_property
    def arguments(self) -> frozenset[Buffer]:
        return frozenset(given for given in self.buffers.values() if isinstance(given, Buffer))


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch. Its arguments are `buffers`, then `symbols`."""

    name: str
    grid: tuple[Axis, ...]  # flat: the last axis varies fastest from one program to the next
    axes: tuple[Axis, ...]  # all of them
    buffers: tuple[Buffer, ...]
    symbols: tuple[Sym, ...]
    body: tuple[Statement, ...]
    wide: bool = False  # index arithmetic needs 64 bits
    tf32: bool = False
    #: For a GPU: "warps", "stages", and "group", the number of tiles of the last grid axis but one
    #: that neighbouring programs cover before they move along the last. With "float8" it may use
    #: instructions for 8-bit floats.
    options: Mapping[str, int] = field(default_factory=dict)

    #: With jobs there is no grid, and the axes and the body are those of the jobs' bodies together.
    #: Jobs that share a body follow one another.
    jobs: tuple[Job, ...] = ()
    #: Pairs of the body's buffers, an output and an input, that calls put in the same memory.
    aliases: frozenset[tuple[Buffer, Buffer]] = frozenset()
    #: For a GPU: those of `buffers` that each hold a bool. A program returns at the first that is false.
    guards: tuple[Buffer, ...] = ()
    #: How many of the grid's first axes are such that programs which differ along them update other places.
    apart: int = 0
    #: For the symbols that loops gather, values with which to estimate the time.
    usual: Mapping[Sym, Size] = field(default_factory=dict)

    @cached_property
    def programs(self) -> Size:
        if self.jobs:
            return sizes.total(job.programs for job in self.jobs)
        return sizes.product(axis.tiles for axis in self.grid)

    @cached_property
    def in_turn(self) -> Size:
        """How many programs in a row may update the same places, so that on a CPU one thread runs them."""
        if not any(store.combines for store in self.stores):
            return 1
        return self.programs if self.jobs else sizes.product(axis.tiles for axis in self.grid[self.apart :])

    @cached_property
    def bodies(self) -> Mapping[Launch, tuple[Job, ...]]:
        """What a printer prints, each with the jobs that run it."""
        runs = itertools.groupby(self.jobs, lambda job: job.body)
        found = {replace(body, wide=self.wide, aliases=self.aliases): tuple(jobs) for body, jobs in runs}
        return found or {self: ()}

    def aliasing(self, arguments: Collection[tuple[Buffer, Buffer]]) -> Launch:
        """The launch for calls in which these pairs of its arguments share their memory."""
        in_body = (
            (output, read)
            for job in self.jobs
            for output, read in itertools.permutations(job.buffers, 2)
            if (job.buffers[output], job.buffers[read]) in arguments
        )
        return replace(self, aliases=frozenset(in_body if self.jobs else arguments)) if arguments else self

    @cached_property
    def written(self) -> set[Buffer]:
        stored = {store.buffer for store in self.stores}
        given = (job.buffers[buffer] for job in self.jobs for buffer in job.body.written)
        return {buffer for buffer in given if isinstance(buffer, Buffer)} or stored

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        return tuple(item for item in walk(self.body) if isinstance(item, Store))

    @cached_property
    def values(self) -> tuple[Value, ...]:
        return tuple(item for item in walk(self.body) if isinstance(item, Value))


def walk(roots: Sequence[Statement | Value]) -> Iterator[Statement | Value]:
    """Everything that `roots` hold or need, once each."""
    seen: set[int] = set()
    pending = list(reversed(roots))
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        yield item
        if isinstance(item, Value):
            pending += (item.param[0],) if item.op == "result" else item.args[::-1]
        elif isinstance(item, Store):
            pending += item.operands[::-1]
        elif isinstance(item, Loop):
            pending += (*item.gathered.values(), *item.inits, *item.body, *item.updates)[::-1]
