"""What decisions know of a call's sizes: each symbol's bucket. They choose among plans that are all right."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from tdsl.ir import sizes
from tdsl.ir.sizes import Interval, Size, Sizes, Sym

T = TypeVar("T")


def bucket(size: float) -> int:
    """The least power of two that is at least `size`."""
    return 1 << (max(int(size), 1) - 1).bit_length()


def nominal(symbol: Sym) -> int:
    """What stands for a size that is not given."""
    least, most = sizes.interval(symbol)
    return int(min(max(1024, least), most))


class Rates(NamedTuple):
    """What things cost on one kind of target, roughly. A plan made for one is right on any other."""

    additions: float  # those that take as long as storing or loading a byte
    launch: int  # the bytes that take as long as a further kernel
    tile: int  # a contraction computes an operand once for so many rows or columns of the other
    room: int  # the bytes beyond which a value is made a part at a time, if it can be
    tensor_cores: bool  # contractions want operands that lie along their tiles, and have room for two sums


CPU = Rates(additions=1.5, launch=1 << 14, tile=512, room=128 << 20, tensor_cores=False)
GPU = Rates(additions=10, launch=4 << 20, tile=128, room=576 << 20, tensor_cores=True)
#: The columns in a panel of a CPU's weights: a line of the cache in float32, and whole vectors on any.
PANEL = 16


def row_gap(length: Size) -> int:
    """The floats to leave between rows. A multiple of 256 apart, they would share a few of a cache's sets."""
    return PANEL if isinstance(length, int) and length % 256 == 0 else 0


class Hints:
    def __init__(self, values: Sizes, rates: Rates = CPU) -> None:
        self.rates = rates
        self.buckets = {symbol: bucket(size) for symbol, size in values.items()}
        self.answers: dict[tuple[Any, ...], bool] = {}

    def __call__(self, size: Size) -> int:
        """`size`, with each symbol at the top of its bucket."""
        return sizes.evaluate(size, {s: self.buckets.get(s) or nominal(s) for s in sizes.symbols(size)})

    def range(self, size: Size) -> Interval:
        """Numbers that enclose `size` all over these buckets."""
        tops = {symbol: self(symbol) for symbol in sizes.symbols(size)}
        return sizes.interval(size, {s: (top // 2 + (top > 1), top) for s, top in tops.items()})

    def ask(self, question: Callable[..., bool], *about: Hashable) -> bool:
        """`question(self, *about)`. A pass learns of sizes only in this way."""
        if (key := (question, *about)) not in self.answers:
            self.answers[key] = question(self, *about)
        return self.answers[key]


class ByHints(Generic[T]):
    """What `make` gives for a call's sizes. It runs again only if one of its questions has a new answer.

    So there are few results, and which of them a call gets does not depend on the calls before it.
    """

    def __init__(self) -> None:
        self._made: list[tuple[Hints, T]] = []

    def get(self, values: Sizes, make: Callable[[Hints], T], rates: Rates = CPU) -> T:
        hints = Hints(values, rates)
        for old, made in (pair for pair in self._made if pair[0].rates == rates):
            if all(question(hints, *about) == answer for (question, *about), answer in old.answers.items()):
                return made
        self._made.append((hints, made := make(hints)))
        return made
