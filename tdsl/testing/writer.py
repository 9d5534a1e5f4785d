"""Writes a random program line by line, keeping its own account of every shape and dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import torch
from hypothesis import strategies as st

from tdsl.ir import DType, Shape, Size, Sym, dtypes, sizes
from tdsl.lang.operands import to_dtype

T = TypeVar("T")

FLOATS = (dtypes.float32, dtypes.float32, dtypes.float16, dtypes.float16, dtypes.bfloat16, dtypes.float64)
INTS = (dtypes.int32, dtypes.int64, dtypes.int8, dtypes.uint8, dtypes.int16)
ANY, NUMBER, FLOAT, INT, BOOL = ("float", "int", "bool"), ("float", "int"), ("float",), ("int",), ("bool",)
MOST_ELEMENTS, MOST_AXES = 3000, 4

_SYMBOLS = [sizes.symbol(name) for name in "ABC"]
_LENGTHS = (2, 3, 5, 1, 4, 7, 8, 6, 16, 17, 9, 12, 32, 33, 19, 3, 5, 70, 2, 0)
_OFTEN_EMPTY = (2, 0, 3, 0, 1, 0, 17, 32)
#: A tall or wide program has one of these axes, and its others are narrow.
LONG, _NARROW = (4099, 20_000, 20_000, 70_001, 70_001, 1_000_000), (3, 2, 1, 3)
_OFFSETS = (1000, 10**4, 10**6, 10**6)
#: From here Hypothesis also draws the numbers in our source, so an edit would change a seed's programs.
_PLAIN_DRAW = 100


class Data(NamedTuple):
    """How to make a tensor argument.

    Indices are below `limit`, and "offsets" rise to it. An "offset" is near it and a "mask" is 0 or
    `-limit`, as the dtype allows.
    """

    dtype: str
    shape: tuple[int, ...]
    kind: str
    limit: float = 0


@dataclass(frozen=True)
class Variable:
    """An expression. A Python number or a size has no dtype."""

    text: str
    shape: Shape
    dtype: Any

    def __str__(self) -> str:
        return self.text

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Abandoned(Exception):
    """The statement being written is given up."""


def promoted(*values: Variable) -> DType:
    return to_dtype(reduce(torch.promote_types, [x.dtype.torch for x in values if x.dtype]))


class Writer:
    """Every choice is simplest at 0, which is where Hypothesis shrinks it to."""

    def __init__(self, draw: Callable[[st.SearchStrategy[Any]], Any], longest: int) -> None:
        self.draw = draw
        self.float = self.choose(FLOATS)
        #: The length of the long axis, and what float arguments may lie near; 0 in most programs.
        self.long = min(self.choose(LONG), longest) if self.one_in(8) and self.one_in(5) else 0
        self.offset = self.choose(_OFFSETS) if self.one_in(12) else 0
        self.lengths = _NARROW if self.long else _OFTEN_EMPTY if self.one_in(10) else _LENGTHS
        self.sizes: dict[Sym, int] = {symbol: self.choose(self.lengths) for symbol in _SYMBOLS}
        self.parameters: dict[str, tuple[str, Any]] = {}  # the annotation and the argument
        self.lines: list[str] = []
        self.inputs: list[Variable] = []
        self.values: list[Variable] = []
        self.depth = self.count = 0
        #: The most elements that a value may have.
        self.room = MOST_ELEMENTS
        #: Whether attention has a large finite mask.
        self.masked = False
        #: Whether a statement's gradient is planned in a way of its own.
        self.wants_gradient = False
        if self.long:
            self.sizes[_SYMBOLS[0]] = self.long
            options: list[list[Size]] = [[self.long, _SYMBOLS[0]], [3, 2, _SYMBOLS[1]]]
            self.argument(self.shuffled([self.choose(axis) for axis in options]), self.float)

    def below(self, count: int) -> int:
        if count > _PLAIN_DRAW:
            return (2 * self.below((count + 1) // 2) + self.below(2)) % count
        return int(self.draw(st.integers(0, count - 1))) if count > 1 else 0

    def choose(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def one_in(self, count: int) -> bool:
        return self.below(count) == count - 1

    def shuffled(self, items: Sequence[T]) -> list[T]:
        rest = list(items)
        return [rest.pop(self.below(len(rest))) for _ in items]

    def number(self, size: Size) -> int:
        return sizes.evaluate(size, self.sizes)

    def size(self) -> Size:
        return self.choose(self.lengths) if self.one_in(2) else self.choose(_SYMBOLS)

    def name(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def fit(self, shape: Sequence[Size]) -> Shape:
        most = max(self.room, max(_NARROW) * self.long)
        if len(shape) > MOST_AXES or math.prod(max(self.number(n), 1) for n in shape) > most:
            raise Abandoned
        return tuple(shape)

    def filled(self, *lengths: Size) -> None:
        if not all(map(self.number, lengths)):
            raise Abandoned

    def argument(self, shape: Sequence[Size], dtype: DType, kind: str = "", limit: float = 0) -> Variable:
        """A new one."""
        value = Variable(self.name("x"), self.fit(shape), dtype)
        if self.offset and dtype.is_float and not kind and not self.one_in(3):
            kind, limit = "offset", self.offset
        kind = kind or self.choose(("normal", "normal", "normal", "tied"))
        spec = f"xp.{dtype}[{', '.join(map(str, shape))}]" if shape else f"xp.{dtype}"
        self.parameters[value.text] = spec, Data(dtype.name, tuple(map(self.number, shape)), kind, limit)
        self.inputs.append(value)
        return value

    def dtype(self, kinds: Sequence[str]) -> DType:
        kind = self.choose(kinds) if self.one_in(4) else kinds[0]
        if kind == "float":
            return self.choose(FLOATS) if self.one_in(8) else self.float
        return self.choose(INTS) if kind == "int" else dtypes.bool

    def known(self, suits: Callable[[Variable], bool]) -> Variable | None:
        """Mostly a recent one, so that programs are deep."""
        found = [x for x in (*self.inputs, *self.values)[::-1] if suits(x)]
        return None if not found else self.choose(found) if self.one_in(3) else found[0]

    def pick(self, kinds: Sequence[str] = ANY, least: int = 0, most: int = MOST_AXES) -> Variable:
        if found := self.known(lambda x: x.dtype.kind in kinds and least <= x.ndim <= most):
            return found
        rank = min(max(self.choose((2, 1, 3, 2)), least), most)
        return self.argument([self.size() for _ in range(rank)], self.dtype(kinds))

    def beside(self, shape: Shape, kinds: Sequence[str], whole: bool = False, dtype: Any = None) -> Variable:
        """A value that broadcasts to `shape`, or has all of it. Its axes may need reordering first."""

        def suits(x: Variable) -> bool:
            fits = all(x.shape.count(n) <= shape.count(n) for n in x.shape if n != 1)
            spans = not whole or all(x.shape.count(n) == shape.count(n) for n in shape if n != 1)
            return fits and spans and (x.dtype is dtype if dtype else x.dtype.kind in kinds)

        options = [x for x in (*self.inputs, *self.values)[::-1] if suits(x)]
        if options and not self.one_in(4):
            x = self.choose(options)
        else:
            kept = [n for n in shape if whole or not self.one_in(3)]
            x = self.argument(self.shuffled(kept) if self.one_in(4) else kept, dtype or self.dtype(kinds))
        free, places = list(range(len(shape))), {}
        for axis, size in enumerate(x.shape):
            if size != 1:
                places[axis] = self.choose([place for place in free if shape[place] == size])
                free.remove(places[axis])
        order = [*sorted(places, key=places.__getitem__), *(a for a in range(x.ndim) if a not in places)]
        in_order = list(places) == order[: len(places)]
        text = x.text if in_order else f"xp.permute_dims({x}, {tuple(order)})"
        wanted = tuple(1 if axis in free else size for axis, size in enumerate(shape))
        now = x.shape if in_order else tuple(x.shape[axis] for axis in order)
        if now != wanted and (whole or (1,) * (len(shape) - x.ndim) + now != wanted):
            text = f"xp.reshape({text}, {wanted})"
        return Variable(text, wanted, x.dtype)

    def scalar(self, kind: str, dtype: DType = dtypes.int64) -> Variable:
        """A literal, a size, or a float that is passed at run time. NumPy wants it to fit in `dtype`."""
        text = self.choose(
            ("2", "3", "1", "0", "A") if kind == "int" else ("0.5", "2", "0.1", "1", "0", "A", "s")
        )
        if text == "A" and dtype.kind == "int" and self.long > torch.iinfo(dtype.torch).max:
            raise Abandoned
        return Variable(text, (), None)

    def write(self, line: str) -> None:
        self.lines.append("    " * (self.depth + 1) + line)

    def let(self, text: str, shape: Sequence[Size], dtype: DType) -> Variable:
        value = Variable(self.name("v"), self.fit(shape), dtype)
        self.write(f"{value} = {text}")
        self.values.append(value)
        return value

    @contextmanager
    def function(self, *parameters: Variable) -> Iterator[str]:
        """Opens a nested `def`, whose values are forgotten after it."""
        name, count = self.name("f"), len(self.values)
        self.write(f"def {name}({', '.join(map(str, parameters))}):")
        self.values += parameters
        self.depth += 1
        try:
            yield name
        finally:
            self.depth -= 1
            del self.values[count:]

    def attempt(self, statement: Callable[[Writer], object]) -> None:
        """Writes a statement, unless it turns out too large."""
        lines, values, inputs = len(self.lines), len(self.values), len(self.inputs)
        try:
            statement(self)
        except Abandoned:
            for value in self.inputs[inputs:]:
                del self.parameters[value.text]
            del self.lines[lines:], self.values[values:], self.inputs[inputs:]
