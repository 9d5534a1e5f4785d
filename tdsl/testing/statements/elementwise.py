"""Statements that work element by element."""

from __future__ import annotations

from tdsl.ir import dtypes
from tdsl.testing.writer import (
    ANY,
    FLOAT,
    FLOATS,
    INT,
    INTS,
    NUMBER,
    Variable,
    Writer,
    promoted,
)

UNARY = {
    "float": (
        *("-{0}", "xp.abs({0})", "{0} * {0}", "xp.where({0} <= 0, 0, {0})", "xp.exp(-xp.abs({0}))"),
        *(f"xp.{name}({{0}})" for name in ("tanh", "sigmoid", "erf", "sin", "cos", "floor", "ceil", "round")),
        *(f"xp.{name}(xp.abs({{0}}) + 0.5)" for name in ("sqrt", "rsqrt", "log", "log1p")),
        *("xp.exp(xp.clip({0}, -3, 3))", "xp.sign({0})", "xp.trunc({0})", "xp.stop_gradient({0}) * {0}"),
    ),
    "rare": (
        *(
            f"xp.{name}(xp.sin({{0}}) * 0.9)"
            for name in ("tan", "asin", "acos", "atanh", "sinh", "cosh", "expm1")
        ),
        *(f"xp.{name}(xp.abs({{0}}) + 0.5)" for name in ("log2", "log10")),
        *("xp.atan({0})", "xp.asinh({0})", "xp.acosh(xp.abs({0}) + 1.5)", "{0} % 1.5", "{0} // 0.75"),
    ),
    "int": ("-{0}", "xp.abs({0})", "~{0}", "{0} ** 2", "{0} // 3", "{0} % 3", "xp.pow({0}, {0} & 3)"),
    "bool": ("~{0}",),
}
BINARY = {
    "float": (
        *("{0} + {1}", "{0} * {1}", "{0} - {1}", "{1} - {0}", "{0} * {1} + {0}", "{0} / (abs({1}) + 0.5)"),
        *("xp.maximum({0}, {1})", "xp.minimum({0}, {1})", "{0} + {1}", "{0} * {1}"),
    ),
    "rare": (
        *("xp.hypot({0}, {1} - 0.3)", "xp.atan2({0}, abs({1}) + 0.5)", "xp.copysign({0}, {1} - 0.3)"),
        *("xp.pow(xp.abs({0}) + 0.5, xp.sin({1}))", "xp.logaddexp({0}, {1})"),
    ),
    "int": (
        *(f"{{0}} {sign} {{1}}" for sign in ("+", "*", "-", "//", "%", "&", "|", "^", "//", "%")),
        *("{0} << ({1} % 8)", "{0} >> ({1} % 8)", "xp.maximum({0}, {1})", "xp.minimum({0}, {1})"),
    ),
    "bool": ("{0} & {1}", "{0} | {1}", "{0} ^ {1}"),
}


def _table(w: Writer, tables: dict[str, tuple[str, ...]], x: Variable) -> str:
    return w.choose(tables["rare" if x.dtype.is_float and w.one_in(4) else x.dtype.kind])


def binary(w: Writer) -> None:
    x = w.pick(INT if w.one_in(5) else ANY)
    kind = x.dtype.kind
    y = w.scalar(kind, x.dtype) if kind != "bool" and w.one_in(5) else w.beside(x.shape, [kind])
    w.let(_table(w, BINARY, x).format(x, y), x.shape, promoted(x, y))


def unary(w: Writer) -> None:
    x = w.pick()
    w.let(_table(w, UNARY, x).format(x), x.shape, x.dtype)


def compare(w: Writer) -> None:
    x = w.pick(NUMBER)
    y = w.scalar("int") if w.one_in(3) else w.beside(x.shape, [x.dtype.kind])
    mask = w.let(f"{x} {w.choose(('<', '<=', '>', '==', '!='))} {y}", x.shape, dtypes.bool)
    if w.below(3):
        a, b = w.beside(x.shape, FLOAT), w.beside(x.shape, NUMBER)
        w.let(f"xp.where({mask}, {a}, {b})", x.shape, promoted(a, b))


def cast(w: Writer) -> None:
    x, dtype = w.pick(), w.choose((dtypes.float16, *FLOATS, *INTS, dtypes.bool))
    text = str(x)
    if x.dtype.is_float and dtype.kind == "int":
        text = f"xp.where(xp.abs({x}) < 100, {f'xp.abs({x})' if dtype is dtypes.uint8 else x}, 0)"
    y = w.let(f"xp.astype({text}, xp.{dtype})", x.shape, dtype)
    if w.one_in(2):
        w.let(f"xp.astype({y}, xp.{w.float})", x.shape, w.float)


def outer(w: Writer) -> None:
    x, size = w.pick(NUMBER, most=3), w.size()
    axis = w.below(x.ndim + 1)
    shape = (*x.shape[:axis], size, *x.shape[axis:])
    if w.one_in(2):
        w.let(f"xp.broadcast_to(xp.expand_dims({x}, {axis}), {shape})", shape, x.dtype)
    else:
        y = w.beside((size,), [x.dtype.kind], whole=True)
        column = f"xp.reshape({y}, {(size, *[1] * (x.ndim - axis))})"
        w.let(f"xp.expand_dims({x}, {axis}) {w.choose('*+-')} {column}", shape, promoted(x, y))


def generate(w: Writer) -> None:
    x = w.pick(FLOAT, least=1)
    if w.one_in(4):
        key = w.argument((2,), dtypes.int64)
        w.let(f"xp.where(xp.random.uniform({key}, {x.shape}) < 0.75, {x}, 0)", x.shape, x.dtype)
    elif x.ndim > 1 and w.one_in(2):
        w.let(f"xp.{w.choose(('tril', 'triu'))}({x}, {w.below(3) - 1})", x.shape, x.dtype)
    else:
        w.let(f"{x} + (xp.arange({x.shape[-1]}) - 3) {w.choose(('% 4', '// 2', '* 1'))}", x.shape, x.dtype)
