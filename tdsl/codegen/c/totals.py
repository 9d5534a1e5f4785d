"""The C variables in which a nest gathers one result of a reduction."""

from __future__ import annotations

from tdsl.codegen.c import syntax
from tdsl.ir import DType, prims

_ACCUMULATORS = 4  # taken in turn, so that one addition need not wait for the last
IN_A_ROW = 32  # terms that one of them takes before it is emptied into a double
_DEPTH = 256  # as in dot.h


class Accumulator:
    """Takes `terms` vectors. With `across`, their lanes are combined at the end.

    One that is `abreast` of others is a contraction's, and takes as many terms in a row as a dot does.
    """

    def __init__(self, name: str, kind: str, dtype: DType, terms: int, across: bool, abreast: bool) -> None:
        self.name, self.across = name, across
        self.combine, self.suffix = syntax.combiner(prims.COMBINERS[kind], dtype), syntax.suffix(dtype)
        self.identity = syntax.constant(prims.identity_of(kind, dtype), dtype)
        #: The compiler keeps in memory a vector that is wider than a register, so its halves are added first.
        self.halved = across and kind == "sum" and dtype.itemsize == 8
        self.type, self.empty = (
            (f"h{self.suffix}", f"(h{self.suffix}){{0}}")
            if self.halved
            else (f"v{self.suffix}", self.identity)
        )
        long = terms >= (8 if across else 32) and dtype.itemsize < 8 and not abreast
        self.parts = [f"{name}_{n}" for n in range(_ACCUMULATORS if long else 1)]
        self.period = _DEPTH if abreast else IN_A_ROW * len(self.parts)
        self.drifts = kind == "sum" and dtype.is_float and terms > self.period

    def begin(self) -> list[str]:
        lines = [f"{self.type} {', '.join(f'{part} = {self.empty}' for part in self.parts)};"]
        if self.drifts:
            lines.append(f"vd {self.name}_wide = {{0}}; int {self.name}_left = {self.period};")
        return lines

    def take(self, term: str, live: str | None) -> list[str]:
        term = f"where_{self.suffix}({live}, {term}, {self.identity})" if live else term
        term = f"halves_added({self.suffix}, {term})" if self.halved else term
        return self._advance(f"{self.combine}({self.parts[0]}, {term})")

    def take_product(self, a: str, b: str) -> list[str]:
        return self._advance(f"fma_f({a}, {b}, {self.parts[0]})")

    def _advance(self, following: str) -> list[str]:
        name, parts = self.name, self.parts
        turn = " ".join(f"{a} = {b};" for a, b in zip(parts, [*parts[1:], "next"]))
        lines = [f"{{ const {self.type} next = {following}; {turn} }}"]
        if self.drifts:
            emptied = f"{name}_wide += CONVERT({self._gathered()}, vd); {' = '.join(parts)} = {self.empty};"
            lines.append(f"if (SELDOM(!--{name}_left)) {{ {emptied} {name}_left = {self.period}; }}")
        return lines

    def _gathered(self) -> str:
        parts = self.parts
        while len(parts) > 1:
            parts = [f"{self.combine}({a}, {b})" for a, b in zip(parts[::2], parts[1::2])]
        return f"first_half({self.suffix}, {parts[0]})" if self.halved else parts[0]

    def end(self) -> list[str]:
        """Leaves the result in `name`."""
        total = self._gathered()
        if self.drifts:
            total = f"CONVERT({self.name}_wide + CONVERT({total}, vd), v{self.suffix})"
        lines = [f"v{self.suffix} {self.name} = {total};"]
        return [*lines, f"fold_lanes({self.combine}, {self.name});"] if self.across else lines
