"""Sizes as users see them: declared names, and the expressions in `x.shape`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

from tdsl.ir import Size, Sym, sizes
from tdsl.ir.errors import ShapeError, TraceError
from tdsl.lang import trace


def _arithmetic(exact: Callable[[Any, Any], Any], name: str, reflected: bool = False) -> Any:
    """An operator that gives a size with integers and sizes, and is `tdsl.<name>` with anything else."""

    def method(self: Dim, other: Any) -> Any:
        pair = (other, self) if reflected else (self, other)
        if not isinstance(other, Dim | Integral):
            return getattr(trace.hooks.language, name)(*pair)
        return wrap(exact(*(x.size if isinstance(x, Dim) else int(x) for x in pair)))

    return method


def _operators(exact: Callable[[Any, Any], Any], name: str) -> tuple[Any, Any]:
    return _arithmetic(exact, name), _arithmetic(exact, name, reflected=True)


def _dividing(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    def divide(a: Size, b: Size) -> Size:
        if b == 0:
            raise ShapeError._here(f"the size {a} is divided by zero")
        if isinstance(b, Sym) and _is_bound(b):
            trace.need(1, "<=", resolve(b), f"the divisor {b} of a size must be positive")
        return function(a, b)

    return divide


def _power(base: Size, exponent: Size) -> Any:
    if isinstance(exponent, int) and 0 <= exponent <= trace.MAX_RANK:
        return sizes.product([base] * exponent)
    negative = isinstance(exponent, int) and exponent < 0
    return trace.hooks.language.pow(wrap(base), wrap(exponent) * 1.0 if negative else wrap(exponent))


def _deciding(symbol: str, relation: Callable[[Any, Any], bool]) -> Callable[[Size, Size], bool]:
    def decide(a: Size, b: Size) -> bool:
        if a == b or (symbol in ("==", "!=") and not _is_bound(a, b)):
            return relation(0, int(a != b))
        gap = resolve(a) - resolve(b) if _is_bound(a, b) else a - b
        signs = {
            -1: not sizes.nonnegative(gap),
            0: not (sizes.at_most(1, gap) or sizes.at_most(gap, -1)),
            1: not sizes.at_most(gap, 0),
        }
        answers = {relation(sign, 0) for sign, possible in signs.items() if possible}
        if len(answers) != 1:
            raise TraceError._here(
                f"whether {a} {symbol} {b} is not known when the function is traced",
                "One trace serves every size. Narrow the size with tdsl.dim(name, min=, max=), write a",
                f"number in the spec, or compare tensors: tdsl.asarray({a}) {symbol} {b}.",
                "For min and max, tdsl.minimum and tdsl.maximum of two sizes give a size.",
            )
        return answers.pop()

    return decide


class Dim:
    """A symbolic size. A declared name in it takes its value from the call in which it is used."""

    __array_priority__ = 100  # NumPy's operators defer to ours

    def __init__(self, size: Sym) -> None:
        self.size = size

    def __repr__(self) -> str:
        return str(self.size)

    def __hash__(self) -> int:
        return hash(self.size)

    def __reduce__(self) -> Any:
        return _rebuilt, (_parts(self.size),)

    def __index__(self) -> int:
        size = resolve(self.size)
        if isinstance(size, Sym):
            raise TraceError._here(
                f"Python needs a number here, but the size {size} is only known at each call",
                "Use tdsl's functions on it (sqrt, arange, scan), or write a number in the spec.",
                "For len(x), write x.shape[0].",
            )
        return size

    def __float__(self) -> float:
        return float(self.__index__())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> int | Dim:
        return wrap(-self.size)

    def __pos__(self) -> Dim:
        return self

    def __abs__(self) -> int | Dim:
        return wrap(sizes.maximum(self.size, -self.size))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __truediv__(self, other: Any) -> Any:
        return trace.hooks.language.divide(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return trace.hooks.language.divide(other, self)

    def __eq__(self, other: Any) -> Any:
        return self._equals(other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return self._differs(other) if _is_operand(other) else NotImplemented

    __add__ = __radd__ = _arithmetic(operator.add, "add")
    __mul__ = __rmul__ = _arithmetic(operator.mul, "multiply")
    __sub__, __rsub__ = _operators(operator.sub, "subtract")
    __floordiv__, __rfloordiv__ = _operators(_dividing(sizes.floordiv), "floor_divide")
    __mod__, __rmod__ = _operators(_dividing(sizes.mod), "remainder")
    __pow__, __rpow__ = _operators(_power, "pow")
    __lt__ = _arithmetic(_deciding("<", operator.lt), "less")
    __le__ = _arithmetic(_deciding("<=", operator.le), "less_equal")
    __gt__ = _arithmetic(_deciding(">", operator.gt), "greater")
    __ge__ = _arithmetic(_deciding(">=", operator.ge), "greater_equal")
    _equals = _arithmetic(_deciding("==", operator.eq), "equal")
    _differs = _arithmetic(_deciding("!=", operator.ne), "not_equal")


def _parts(size: Size) -> Any:
    """A size as plain data. sympy would pickle our symbols without their ranges."""
    if isinstance(size, int):
        return size
    if size.kind == "polynomial":
        return "polynomial", [(coefficient, [*map(_parts, atoms)]) for coefficient, atoms in size.terms]
    if size.kind == "symbol":
        return "symbol", (size.name, *size.range, size.role)
    return size.kind, [*map(_parts, size.operands)]


def _rebuilt(parts: Any) -> Any:
    def build(part: Any) -> Size:
        if isinstance(part, int):
            return part
        kind, rest = part
        if kind == "polynomial":
            return sizes.total(coefficient * sizes.product(map(build, atoms)) for coefficient, atoms in rest)
        name = {"min": "minimum", "max": "maximum"}.get(kind, kind)
        return getattr(sizes, name)(*(rest if kind == "symbol" else map(build, rest)))

    return wrap(build(parts))


def _is_operand(value: Any) -> bool:
    return isinstance(value, Dim | Integral | float | trace.hooks.language.Tensor)


def wrap(size: Size) -> Any:
    """A size as an int or a `Dim`."""
    return Dim(size) if isinstance(size, Sym) else size


def declared(*expressions: Size) -> list[Sym]:
    return sorted((s for s in sizes.symbols(*expressions) if s.role == "name"), key=str)


def _is_bound(*expressions: Size) -> bool:
    running = trace.active.get()
    return running is not None and all(name.name in running.names for name in declared(*expressions))


def resolve(size: Size) -> Size:
    """`size` with each declared name replaced by what it is in the function now running."""
    names = declared(size)
    for name in names:
        if not _is_bound(name):
            raise ShapeError._here(
                f"the size {name} has no value here",
                f"Use it in a spec of this function, as in `x: tdsl.float32[{name}]` or `n: {name}`.",
            )
    return sizes.substitute(size, {n: trace.current().names[n.name] for n in names}) if names else size


def dim(name: str, min: int = 0, max: int | None = None) -> Any:
    """A name for a size in `min..max`, to use in specs and in the functions that they describe."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ShapeError._here(
            f"{name!r} cannot name a size", "Use an identifier; tdsl.dims declares several."
        )
    most = min if max is None else max
    if not (isinstance(min, int) and isinstance(most, int) and 0 <= min <= most):
        raise ShapeError._here(f"the size {name} needs integers 0 <= min <= max, not {min} and {max}")
    return Dim(sizes.symbol(name, min, max, role="name"))


def dims(names: str) -> tuple[Any, ...]:
    """One size for each name in `names`, which spaces or commas separate."""
    if not isinstance(names, str):
        raise ShapeError._here(f'dims takes one string such as "B T D", not {names!r}')
    return tuple(dim(name) for name in names.replace(",", " ").split())
