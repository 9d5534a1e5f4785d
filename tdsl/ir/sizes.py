"""Symbolic integers, for sizes and for index arithmetic.

A `Sym` is a sympy polynomial with integer coefficients over atoms: symbols, and our own floor
division, modulo, minimum and maximum (sympy's simplify nested modulos wrongly). It is always kept
expanded, so `==` compares structure, and questions are answered from bounds, never by `simplify`.
A divisor is taken to be positive: whoever divides by a symbol checks that.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any, TypeAlias

import sympy

memoised = lru_cache(maxsize=1 << 16)


class _Symbol(sympy.Symbol):
    __slots__ = ("hi", "lo", "role")

    def _hashable_content(self) -> tuple[Any, ...]:
        return (self.name, self.role, self.lo, _identity(self.hi))


def _identity(size: Size | None) -> str:
    if not isinstance(size, Sym):
        return str(size)
    return f"{size} {sorted(s.expr._hashable_content() for s in size.symbols)}"


_FUNCTIONS = {kind: sympy.Function(kind) for kind in ("floordiv", "mod", "min", "max")}


class Sym:
    """A symbolic integer that is not a constant."""

    def __init__(self, expr: sympy.Expr) -> None:
        self.expr = expr
        self._hash = hash(expr)

    @cached_property
    def terms(self) -> tuple[tuple[int, tuple[Sym, ...]], ...]:
        """The sum's terms, each a coefficient and its atoms; the constant has none."""
        terms = []
        for term in sympy.Add.make_args(self.expr):
            coefficient, rest = term.as_coeff_Mul()
            powers = [] if rest == 1 else [f.as_base_exp() for f in sympy.Mul.make_args(rest)]
            terms.append((int(coefficient), tuple(_sym(b) for b, n in powers for _ in range(int(n)))))
        return tuple(terms)

    @cached_property
    def kind(self) -> str:
        """One of symbol, floordiv, mod, min and max for an atom, else "polynomial"."""
        if isinstance(self.expr, _Symbol):
            return "symbol"
        return self.expr.func.__name__ if self.expr.is_Function else "polynomial"

    @cached_property
    def operands(self) -> tuple[Size, ...]:
        return tuple(_wrap(arg) for arg in self.expr.args) if self.expr.is_Function else ()

    @cached_property
    def symbols(self) -> frozenset[Sym]:
        return frozenset(_sym(symbol) for symbol in self.expr.free_symbols)

    @property
    def name(self) -> str:
        return str(self.expr.name)

    @property
    def role(self) -> str:
        return str(self.expr.role)

    @property
    def range(self) -> tuple[float, Size | None]:
        """A symbol's least and greatest values."""
        return self.expr.lo, self.expr.hi

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Sym) and self._hash == other._hash and bool(self.expr == other.expr)
        )

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        raise TypeError(f"the symbolic size {self} has no truth value")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return render(self)

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _mul(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return _mul(self, -1)

    def __sub__(self, other: Size) -> Size:
        return _add(self, -other)

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return mod(other, self)


Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]
Sizes: TypeAlias = Mapping[Sym, int]  # the value of each symbol in one call
Interval: TypeAlias = tuple[float, float]  # ints, or ±inf

_sym = memoised(Sym)


def _wrap(expr: sympy.Expr) -> Size:
    return int(expr) if expr.is_Integer else _sym(expr)


def _expr(size: Size) -> sympy.Expr:
    return size.expr if isinstance(size, Sym) else sympy.Integer(size)


@memoised
def symbol(name: str, lo: float = 0, hi: Size | None = None, role: str = "size") -> Sym:
    """The symbol in `lo..hi`. Symbols are equal when all four arguments are."""
    expr = sympy.Symbol.__xnew__(_Symbol, name, integer=True)
    expr.lo, expr.hi, expr.role = lo, hi, role
    return _sym(expr)


def terms(size: Size) -> tuple[tuple[int, tuple[Sym, ...]], ...]:
    if isinstance(size, Sym):
        return size.terms
    return ((size, ()),) if size else ()


def symbols(*sizes: Size) -> frozenset[Sym]:
    return frozenset().union(*[size.symbols for size in sizes if isinstance(size, Sym)])


def product(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)


def total(sizes: Iterable[Size]) -> Size:
    constant, symbolic = 0, []
    for size in sizes:
        if isinstance(size, Sym):
            symbolic.append(size)
        else:
            constant += size
    return _sum(constant, *symbolic) if symbolic else constant


@memoised
def _sum(constant: int, *rest: Sym) -> Size:
    if constant == 0 and len(rest) == 1:
        return rest[0]
    return _wrap(sympy.Add(_expr(constant), *(size.expr for size in rest)))


@memoised
def _add(a: Sym, b: Size) -> Size:
    return a if b == 0 else _wrap(sympy.Add(a.expr, _expr(b)))


@memoised
def _mul(a: Sym, b: Size) -> Size:
    if b == 1:
        return a
    left, right = sympy.Add.make_args(a.expr), sympy.Add.make_args(_expr(b))
    return _wrap(sympy.Add(*(_times(x, y) for x in left for y in right)))


_times = memoised(sympy.Mul)


def _apply(kind: str, a: Size, b: Size) -> Sym:
    return _sym(_FUNCTIONS[kind](_expr(a), _expr(b)))


@memoised
def split_multiples(a: Size, b: Size) -> tuple[Size, Size]:
    """(q, r) with a == q*b + r, where q gathers the terms of `a` that `b` divides."""
    if len(terms(b)) > 1:
        coefficient, factors = max(terms(b), key=lambda term: len(term[1]))
        guess = split_multiples(a, coefficient * product(factors))[0]
        return (guess, a - guess * b) if len(terms(a - guess * b)) < len(terms(a)) else (0, a)
    ((scale, needed),) = terms(b)
    divided = []
    for coefficient, atoms in terms(a):
        if coefficient % scale == 0 and all(atoms.count(x) >= needed.count(x) for x in needed):
            rest = list(atoms)
            for atom in needed:
                rest.remove(atom)
            divided.append(coefficient // scale * product(rest))
    if not divided:
        return 0, a
    quotient = total(divided)
    return quotient, a - quotient * b


def exact_quotient(a: Size, b: Size) -> Size | None:
    """a / b if `b` divides `a` term by term."""
    if b == 0:
        return None
    quotient, rest = split_multiples(a, b)
    return quotient if rest == 0 else None


def _common_factors(a: Size, b: Size) -> list[Size]:
    """The factors of `b`, other than 1, that also divide some term of `a`."""
    if len(terms(b)) != 1:
        return []
    ((scale, needed),) = terms(b)
    factors = [math.gcd(c, scale) * product(x for x in set(needed) if x in atoms) for c, atoms in terms(a)]
    return [factor for factor in dict.fromkeys(factors) if factor != 1]


def _digits(a: Size, b: Size) -> tuple[Size, Size, Size] | None:
    """(g, high, low) with a == g*high + low, 0 <= low < g, and g a factor of b."""
    for factor in _common_factors(a, b):
        high, low = split_multiples(a, factor)
        if within(low, factor):
            return factor, high, low
    return None


@memoised
def floordiv(a: Size, b: Size) -> Size:
    if isinstance(b, int) and b <= 0:
        return floordiv(-a, -b) if b else 0  # only an empty tensor has an axis of 0 to divide by
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    quotient, rest = split_multiples(a, b)
    if isinstance(rest, int) and isinstance(b, int):
        return quotient + rest // b
    if rest == 0 or within(rest, b):
        return quotient
    if rest == -1 or within(rest + b, b):
        return quotient - 1
    lo, hi = interval(rest)
    if isinstance(b, int) and math.isfinite(hi - lo) and lo // b == hi // b:
        return quotient + int(lo // b)
    if isinstance(rest, Sym) and rest.kind == "floordiv":
        return quotient + floordiv(rest.operands[0], rest.operands[1] * b)
    if digits := _digits(rest, b):
        return quotient + floordiv(digits[1], floordiv(b, digits[0]))
    return quotient + _apply("floordiv", rest, b)


@memoised
def mod(a: Size, b: Size) -> Size:
    if isinstance(b, int) and b <= 0:
        return -mod(-a, -b) if b else 0
    rest = split_multiples(a, b)[1]
    if isinstance(rest, int) and isinstance(b, int):
        return rest % b
    if rest == 0 or within(rest, b):
        return rest
    if isinstance(rest, Sym) and rest.kind == "mod" and exact_quotient(rest.operands[1], b) is not None:
        return mod(rest.operands[0], b)
    if digits := _digits(rest, b):
        factor, high, low = digits
        return mod(high, floordiv(b, factor)) * factor + low
    return _apply("mod", rest, b)


def ceildiv(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def minimum(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else _apply("min", *sorted((a, b), key=str))


def maximum(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else _apply("max", *sorted((a, b), key=str))


_BUILDERS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
}


def substitute(size: Size, values: Mapping[Sym, Size]) -> Size:
    """`size` with atoms replaced all at once, and simplified again."""
    if isinstance(size, int):
        return size
    if size.kind == "polynomial":
        return total(c * product(substitute(atom, values) for atom in atoms) for c, atoms in size.terms)
    if size in values or size.kind == "symbol":
        return values.get(size, size)
    return _BUILDERS[size.kind](*(substitute(operand, values) for operand in size.operands))


def evaluate(size: Size, values: Mapping[Sym, int]) -> int:
    result = substitute(size, values)
    if isinstance(result, Sym):
        raise KeyError(f"no value for {result}")
    return result


def byte_count(stored: Iterable[Any], values: Sizes) -> int:
    return sum(evaluate(x.size, values) * x.dtype.itemsize for x in stored)


def atoms(size: Size) -> list[Sym]:
    """The atoms of the polynomial, without those nested inside them."""
    return list(dict.fromkeys(atom for _, factors in terms(size) for atom in factors))


@memoised
def parts(size: Size) -> tuple[Size, ...]:
    """`size`, and each number, term and operand that is computed on the way to it."""
    found = [size]
    for coefficient, factors in terms(size):
        found += [coefficient, coefficient * product(factors)]
        found += [part for atom in factors for operand in atom.operands for part in parts(operand)]
    return tuple(dict.fromkeys(found))


def interval(size: Size, known: Mapping[Sym, Interval] | None = None) -> Interval:
    """Numbers that enclose `size`; `known` narrows the ranges of symbols."""
    low: float = 0
    high: float = 0
    for coefficient, factors in terms(size):
        span: Interval = (coefficient, coefficient)
        for atom in factors:
            corners = [a * b if a and b else 0 for a in span for b in _atom_interval(atom, known or {})]
            span = min(corners), max(corners)
        low, high = low + span[0], high + span[1]
    return low, high


def _atom_interval(atom: Sym, known: Mapping[Sym, Interval]) -> Interval:
    if atom.kind == "symbol":
        lo, hi = atom.range
        return known.get(atom) or (lo, math.inf if hi is None else max(lo, interval(hi, known)[1]))
    (a_lo, a_hi), (b_lo, b_hi) = (interval(operand, known) for operand in atom.operands)
    if atom.kind in ("min", "max"):
        pick = min if atom.kind == "min" else max
        return pick(a_lo, b_lo), pick(a_hi, b_hi)
    b_lo, b_hi = max(b_lo, 1), max(b_hi, 1)
    if atom.kind == "mod":
        return 0, min(b_hi - 1, a_hi if a_lo >= 0 else math.inf)
    corners = [a if math.isinf(a) else int(a // b) for a in (a_lo, a_hi) for b in (b_lo, b_hi)]
    return min(corners), max(corners)


def _extremes(atom: Sym, upper: bool) -> list[Size]:
    """Simpler expressions that bound `atom` from one side."""
    if atom.kind == "symbol":
        lo, hi = atom.range
        if atom.role == "size" or hi is None:
            return []
        return [hi] if upper else [] if math.isinf(lo) else [int(lo)]
    a, b = atom.operands
    if atom.kind == "mod":
        return [b - 1] if upper else [0]
    if atom.kind == "floordiv":
        loose = [a if upper else 0] if nonnegative(a) else []
        return [floordiv(bound, b) for bound in _eliminate(a, upper)] + loose
    return [a, b] if upper == (atom.kind == "min") else []


def _eliminate(size: Size, upper: bool) -> list[Size]:
    """Bounds of `size` that have lost one atom, the most deeply nested that can go."""
    for atom in sorted(atoms(size), key=lambda atom: (atom.kind == "symbol", -len(str(atom)), str(atom))):
        slope, rest = split_multiples(size, atom)
        if atom in atoms(slope):
            continue
        lo, hi = interval(slope)
        if (lo >= 0 or hi <= 0) and (bounds := _extremes(atom, upper == (lo >= 0))):
            return [slope * bound + rest for bound in bounds]
    return []


@memoised
def nonnegative(size: Size) -> bool:
    """Whether `size >= 0` can be proved."""
    if isinstance(size, int):
        return size >= 0
    lo, hi = interval(size)
    if lo >= 0 or hi < 0:
        return lo >= 0
    if any(nonnegative(bound) for bound in _eliminate(size, upper=False)):
        return True
    for atom in atoms(size):
        if atom.kind in ("min", "max"):  # it equals one of its operands
            return all(nonnegative(substitute(size, {atom: operand})) for operand in atom.operands)
    if any(atom.kind != "symbol" for atom in atoms(size)):
        return False
    # B*T - B >= 0 for T >= 1 shows once every symbol counts from its least value.
    shifted = {s: symbol(f"{s.name}+", role=s.role) + int(s.range[0]) for s in size.symbols if s.range[0] > 0}
    return len({s.name for s in shifted}) == len(shifted) and interval(substitute(size, shifted))[0] >= 0


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved."""
    return nonnegative(b - a)


def within(index: Size, extent: Size) -> bool:
    """Whether `0 <= index < extent` can be proved."""
    return nonnegative(index) and at_most(index + 1, extent)


def python_atom(atom: Sym, show: Callable[[Size], str]) -> str:
    """An atom that is not a symbol, as Python spells it; `show` prints its operands."""
    if atom.kind in ("min", "max"):
        return f"{atom.kind}({', '.join(map(show, atom.operands))})"
    a, b = (
        f"({show(x)})" if isinstance(x, Sym) and x.kind == "polynomial" else show(x) for x in atom.operands
    )
    return f"({a} {'//' if atom.kind == 'floordiv' else '%'} {b})"


def render(size: Size, spell: Callable[[Sym], str] | None = None) -> str:
    """`size` as an expression. `spell` prints an atom, parenthesised if it needs to be."""
    if spell is None:

        def spell(atom: Sym) -> str:
            return atom.name if atom.kind == "symbol" else python_atom(atom, render)

    parts = []
    for coefficient, factors in terms(size):
        words = [spell(atom) for atom in sorted(factors, key=lambda atom: not _is_index(atom))]
        if abs(coefficient) != 1 or not words:
            words.insert(len(words) if _is_index(*factors) else 0, str(abs(coefficient)))
        parts.append((not factors, coefficient < 0, -len(words), " * ".join(words)))
    if len(parts) == 2 and not any(negative for constant, negative, *_ in parts if constant):
        parts.sort(key=lambda part: (part[1], part))  # 5 - n rather than -n + 5
    else:
        parts.sort()
    text = "".join(f" {'-' if negative else '+'} {word}" for _, negative, _, word in parts)
    return "0" if not text else text[3:] if text[1] == "+" else "-" + text[3:]


def _is_index(*sizes: Size) -> bool:
    return any(s.role == "index" for s in symbols(*sizes))


def python(size: Size, names: Mapping[Sym, str]) -> str:
    """Python source for `size` over plain integers. Dividing by 0 gives a value that nothing uses."""

    def spell(atom: Sym) -> str:
        if atom.kind == "symbol":
            return names[atom]
        if atom.kind in ("floordiv", "mod") and not at_most(1, atom.operands[1]):
            a, b = (python(operand, names) for operand in atom.operands)
            return f"(({a}) {'//' if atom.kind == 'floordiv' else '%'} max({b}, 1))"
        return python_atom(atom, lambda operand: python(operand, names))

    return render(size, spell)


def evaluator(sizes: Sequence[Size], over: Sequence[Sym]) -> Callable[..., tuple[int, ...]]:
    """A plain-integer function from the values of `over` to those of `sizes`, for use during calls."""
    names = {s: f"n{i}" for i, s in enumerate(over)}
    body = "".join(f"{python(size, names)}, " for size in sizes)
    function: Callable[..., tuple[int, ...]] = eval(f"lambda {', '.join(names.values())}: ({body})")
    return function
