"""The statements of random programs. Each is valid, and keeps values in its functions' domains."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from hypothesis import strategies as st

from tdsl.ir import DType, Shape, Size, dtypes, sizes
from tdsl.ir.sizes import replaced
from tdsl.testing.writer import (
    ANY,
    BOOL,
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LONG,
    NUMBER,
    Abandoned,
    Variable,
    Writer,
    promoted,
)

Writes = Callable[[Writer], object]
#: Each statement, as many times as it should be more likely than the rarest.
STATEMENTS: list[Writes] = []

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
_REDUCTIONS = {
    "float": ("sum", "max", "mean", "min", "var", "logsumexp", "sum", "prod", "argmax"),
    "int": ("sum", "max", "min", "prod", "argmin"),
    "bool": ("sum", "any", "all"),
}
#: Dependent reductions, which fusion and the one-pass forms look for. {1} is the axes, with keepdims.
_ROWS = (
    "xp.nn.softmax({0}, {2})",
    "{0} - xp.logsumexp({0}, {1})",
    "({0} - xp.mean({0}, {1})) * xp.rsqrt(xp.var({0}, {1}) + 0.01)",
    "{0} * xp.rsqrt(xp.mean({0} * {0}, {1}) + 0.01)",
    "xp.exp({0} - xp.max({0}, {1})) / xp.sum(xp.exp({0} - xp.max({0}, {1})), {1})",
    "{0} / (xp.sum(xp.abs({0}), {1}) + 1)",
    "{0} - xp.sum(xp.exp(xp.tanh({0}) - xp.mean(xp.tanh({0}), {1})), {1})",
    "{0} * xp.sum(({0} - xp.max({0}, {1})) ** 2, {1})",
    "xp.where({0} == xp.min({0}, {1}), {0}, 0)",
)


def statement(weight: int) -> Callable[[Writes], Writes]:
    def register(function: Writes) -> Writes:
        STATEMENTS.extend([function] * weight)
        return function

    return register


@st.composite
def _one(draw: Any, w: Writer) -> bool:
    """A strategy of its own, so that shrinking can delete it whole."""
    if more := draw(st.integers(0, 7)) > 0:
        w.attempt(w.choose(STATEMENTS))
    return more


def write_statements(w: Writer, most: int) -> None:
    sums = (w.long or w.offset) and not w.one_in(4)  # which is where length and offsets hurt
    w.attempt(w.choose((reduction, rows, reduction, contract, cumulate) if sums else STATEMENTS))
    for _ in range(most - 1):
        if not w.draw(_one(w)):
            break


def _on(axis: int, index: object) -> str:
    return "[" + ":, " * axis + f"{index}]"


def _filled(w: Writer, *lengths: Size) -> None:
    if not all(map(w.number, lengths)):
        raise Abandoned


def _axes(w: Writer, x: Variable) -> tuple[int, ...]:
    if w.one_in(3):
        return tuple(axis for axis in range(x.ndim) if not w.one_in(3)) or (0,)
    return (x.ndim - 1 - w.below(x.ndim),)


def _table(w: Writer, tables: dict[str, tuple[str, ...]], x: Variable) -> str:
    return w.choose(tables["rare" if x.dtype.is_float and w.one_in(4) else x.dtype.kind])


@statement(5)
def binary(w: Writer) -> None:
    x = w.pick(INT if w.one_in(5) else ANY)
    kind = x.dtype.kind
    y = w.scalar(kind, x.dtype) if kind != "bool" and w.one_in(5) else w.beside(x.shape, [kind])
    w.let(_table(w, BINARY, x).format(x, y), x.shape, promoted(x, y))


@statement(4)
def unary(w: Writer) -> None:
    x = w.pick()
    w.let(_table(w, UNARY, x).format(x), x.shape, x.dtype)


@statement(2)
def compare(w: Writer) -> None:
    x = w.pick(NUMBER)
    y = w.scalar("int") if w.one_in(3) else w.beside(x.shape, [x.dtype.kind])
    mask = w.let(f"{x} {w.choose(('<', '<=', '>', '==', '!='))} {y}", x.shape, dtypes.bool)
    if w.below(3):
        a, b = w.beside(x.shape, FLOAT), w.beside(x.shape, NUMBER)
        w.let(f"xp.where({mask}, {a}, {b})", x.shape, promoted(a, b))


@statement(2)
def cast(w: Writer) -> None:
    x, dtype = w.pick(), w.choose((dtypes.float16, *FLOATS, *INTS, dtypes.bool))
    text = str(x)
    if x.dtype.is_float and dtype.kind == "int":
        text = f"xp.where(xp.abs({x}) < 100, {f'xp.abs({x})' if dtype is dtypes.uint8 else x}, 0)"
    y = w.let(f"xp.astype({text}, xp.{dtype})", x.shape, dtype)
    if w.one_in(2):
        w.let(f"xp.astype({y}, xp.{w.float})", x.shape, w.float)


@statement(1)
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


@statement(1)
def generate(w: Writer) -> None:
    x = w.pick(FLOAT, least=1)
    if w.one_in(4):
        key = w.argument((2,), dtypes.int64)
        w.let(f"xp.where(xp.random.uniform({key}, {x.shape}) < 0.75, {x}, 0)", x.shape, x.dtype)
    elif x.ndim > 1 and w.one_in(2):
        w.let(f"xp.{w.choose(('tril', 'triu'))}({x}, {w.below(3) - 1})", x.shape, x.dtype)
    else:
        w.let(f"{x} + (xp.arange({x.shape[-1]}) - 3) {w.choose(('% 4', '// 2', '* 1'))}", x.shape, x.dtype)


@statement(3)
def permute(w: Writer) -> None:
    x = w.pick(least=2)
    order = tuple(w.shuffled(range(x.ndim)[::-1]))
    w.let(f"xp.permute_dims({x}, {order})", [x.shape[axis] for axis in order], x.dtype)


@statement(4)
def reshape(w: Writer) -> None:
    x = w.pick(least=1)
    factors: list[Size] = []
    for size in x.shape:
        if len(terms := sizes.terms(size)) != 1:
            factors.append(size)
            continue
        ((scale, atoms),) = terms
        part = next((n for n in (4, 2, 3) if scale % n == 0 and scale > n), 1)
        factors += [n for n in (scale // part, part) if n != 1]
        factors += sorted(atoms, key=str)
    shape: list[Size] = []
    for factor in w.shuffled(factors) if w.one_in(4) else factors:
        if shape and not w.one_in(2):
            shape[-1] *= factor
        else:
            shape += [1, factor] if w.one_in(8) else [factor]
    w.let(f"xp.reshape({x}, {tuple(shape)})", shape, x.dtype)


def _span(w: Writer, size: Size) -> tuple[str, Size]:
    """A slice of an axis, with its length."""
    options = [
        ("::-1", size),
        ("::2", (size + 1) // 2),
        (f":{size // 2}", size // 2),
        ("::-3", (size + 2) // 3),
    ]
    if w.one_in(8 if w.number(size) else 2):
        options = [(":1", sizes.minimum(size, 1)), (":0", 0), (f"{size}:", 0)]
    elif w.number(size):
        options += [("1:", size - 1), (":-1", size - 1), ("1::2", size // 2)]
    return w.choose(options)


@statement(3)
def cut(w: Writer) -> None:
    x = w.pick(least=1)
    axis = w.below(x.ndim)
    if w.number(x.shape[axis]) and w.one_in(4):
        w.let(f"{x}{_on(axis, w.choose((0, -1)))}", replaced(x.shape, axis), x.dtype)
    else:
        text, size = _span(w, x.shape[axis])
        w.let(f"{x}{_on(axis, text)}", replaced(x.shape, axis, size), x.dtype)


@statement(1)
def interleaved(w: Writer) -> None:
    x, count = w.pick(NUMBER, least=1, most=3), w.choose((2, 4, 8))
    y = w.beside((*x.shape, count), [x.dtype.kind], whole=True)
    terms = " ".join(f"{w.choose('+-')} {y}[..., {n}]" for n in w.shuffled(range(count)))
    w.let(f"{x} {terms}", x.shape, promoted(x, y))


@statement(3)
def extend(w: Writer) -> None:
    x = w.pick(NUMBER, least=1)
    axis, way = w.below(x.ndim), w.below(6)
    size = x.shape[axis]
    if way < 2:
        before, after = w.below(3), w.below(3)
        widths = [(before, after) if a == axis else (0, 0) for a in range(x.ndim)]
        modes = ("", ", constant_values=1", ", mode='edge'", ", mode='wrap'")
        text = f"xp.pad({x}, {widths}{w.choose(modes[: 4 if w.number(size) > 1 else 2])})"
        w.let(text, replaced(x.shape, axis, size + before + after), x.dtype)
    elif way < 4:
        more = w.size() if w.one_in(2) else size
        y = w.beside(replaced(x.shape, axis, more), [x.dtype.kind], whole=True)
        w.let(f"xp.concat([{x}, {y}], axis={axis})", replaced(x.shape, axis, size + more), promoted(x, y))
    elif way == 4:
        w.let(f"xp.roll({x}, {w.choose((1, -2))}, axis={axis})", x.shape, x.dtype)
    else:
        w.let(f"xp.repeat({x}, 2, axis={axis})", replaced(x.shape, axis, 2 * size), x.dtype)


@statement(7)
def reduction(w: Writer) -> None:
    x = w.pick(least=1)
    axes, keep = _axes(w, x), w.one_in(2)
    name = w.choose(_REDUCTIONS[x.dtype.kind])
    if name not in ("sum", "prod", "any", "all"):
        _filled(w, *(x.shape[axis] for axis in axes))
    axes = axes[:1] if "arg" in name else axes
    text = f"(1 + xp.sin({x}) / 4)" if name == "prod" and x.dtype.is_float else x
    counts = "arg" in name or (name in ("sum", "prod") and not x.dtype.is_float)
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes]
    text = f"xp.{name}({text}, axis={axes if len(axes) > 1 else axes[0]}{', keepdims=True' * keep})"
    w.let(text, shape, dtypes.int64 if counts else x.dtype)


@statement(4)
def rows(w: Writer) -> None:
    x = w.pick(FLOAT, least=1)
    axes = _axes(w, x)
    _filled(w, *(x.shape[axis] for axis in axes))
    y = w.let(w.choose(_ROWS).format(x, f"axis={axes}, keepdims=True", axes[0]), x.shape, x.dtype)
    if w.one_in(3):  # as in a norm, whose gradient sums over rows and over columns
        weight = w.beside(tuple(n if a in axes else 1 for a, n in enumerate(x.shape)), FLOAT, whole=True)
        z = w.let(f"{y} * {weight}", x.shape, promoted(x, weight))
        if others := tuple(a for a in range(x.ndim) if a not in axes and w.one_in(2)):
            w.let(
                f"xp.sum({z}, axis={others})", [n for a, n in enumerate(x.shape) if a not in others], z.dtype
            )
            w.let(f"-{z}", z.shape, z.dtype)


@statement(2)
def cumulate(w: Writer) -> None:
    x = w.pick(least=1)
    kind = w.choose(("sum", "sum", "prod"))
    text = f"1 + xp.sin({x}) / 4" if kind == "prod" and x.dtype.is_float else x
    dtype = x.dtype if x.dtype.is_float else dtypes.int64
    w.let(f"xp.cumulative_{kind}({text}, axis={w.below(x.ndim)})", x.shape, dtype)


@statement(6)
def contract(w: Writer) -> None:
    x = w.pick(INT if w.one_in(12) else FLOAT, least=1)
    own = dict(zip("abcd", x.shape))
    if plain := not w.one_in(2):
        summed, shared = [*own][-1:], [*own][:-2] if w.one_in(2) else []
    else:
        summed = [[*own][axis] for axis in _axes(w, x)]
        shared = [letter for letter in own if letter not in summed and w.one_in(3)]
    new = [] if w.one_in(8) and not shared else ["n"]
    own["n"] = w.choose(x.shape) if w.one_in(3) else w.size()
    right = [*shared, *summed, *new]
    out = [letter for letter in own if letter not in summed][: None if new else -1]
    y = w.beside(tuple(own[letter] for letter in right), [x.dtype.kind], whole=True)
    out = w.shuffled(out) if not plain and w.one_in(2) else out
    text = (
        f"{x} @ {y}"
        if plain
        else f"xp.einsum('{'abcd'[: x.ndim]},{''.join(right)}->{''.join(out)}', {x}, {y})"
    )
    w.let(text, [own[letter] for letter in out], promoted(x, y))


_MASKS = (
    "{rows} >= {columns}",
    "{rows} + ({n}) - ({m}) >= xp.where({columns} == 0, -99, {columns})",
    "xp.abs({rows} % ({n}) - {columns}) < 3",
    "{columns} <= {length}",
)
#: These leave some rows nothing, which is an average of the values if what fills them is finite.
_EMPTYING = ("{rows} > {columns}", "({rows} % 3 != 1) & ({columns} <= {length})", "{columns} < {length}")
#: What stands for minus infinity, and its size.
_FILLS = (("-1e4", 1e4), ("-1e9", 1e9), ("xp.finfo(xp.{0}).min", sys.float_info.max))
_SOFTMAXES = (_ROWS[0], _ROWS[4], "xp.exp({0} - xp.logsumexp({0}, {1}))")


def _allowed(w: Writer, masks: Sequence[str], m: Size, n: Size) -> str:
    mask = w.choose(masks)
    length = w.argument((), dtypes.int64, "bound", w.number(n)) if "length" in mask else ""
    return mask.format(rows=f"xp.arange({m})[:, None]", columns=f"xp.arange({n})", m=m, n=n, length=length)


def _additive_mask(w: Writer, shape: Shape, dtype: DType) -> Variable:
    w.masked = True
    return w.argument(w.choose((shape[-2:], shape, (shape[-2], 1))), dtype, "mask", w.choose(_FILLS)[1])


def _finitely_masked(w: Writer, scores: Variable) -> str:
    if (way := w.below(4)) == 3:
        return f"{scores} + {_additive_mask(w, scores.shape, scores.dtype)}"
    w.masked, fill = True, w.choose(_FILLS)[0].format(scores.dtype)
    allowed = _allowed(w, (*_EMPTYING, _MASKS[0]), *scores.shape[-2:])
    if way == 2:
        return f"{scores} + (1 - xp.astype({allowed}, xp.{scores.dtype})) * {fill}"
    return f"xp.where({allowed}, {scores}, {fill})"


@statement(4)
def attend(w: Writer) -> None:
    q = w.pick(FLOAT, least=2)
    *batch, m, d = q.shape
    n, e = w.choose((m, w.size())), w.choose((d, w.size()))
    _filled(w, n, d)
    if max(w.number(d), w.number(e)) > min(LONG):
        raise Abandoned  # each tile of a head computes the scores anew, so small tiles take minutes
    shared = [*batch[:-1], 1] if batch and w.one_in(4) else batch  # grouped heads
    k = w.beside((*shared, n, d), FLOAT, whole=True, dtype=q.dtype)
    if w.masked:  # what comes of an earlier mask may be so large that its sum over the keys overflows
        v = w.argument((*shared, n, e), q.dtype)
    else:
        v = w.beside((*shared, n, e), FLOAT, whole=True, dtype=q.dtype)
    shape, result = w.fit((*batch, m, n)), (*batch, m, e)
    if shared is batch and w.one_in(4):
        options = (
            f"attn_mask={_additive_mask(w, shape, q.dtype)}" if w.one_in(3) else f"is_causal={w.one_in(2)}"
        )
        w.let(f"xp.nn.scaled_dot_product_attention({q}, {k}, {v}, {options})", result, q.dtype)
        return
    scores = w.let(f"{q} @ {k}.mT {w.choose(('* 0.25', '/ 3', '* s'))}", shape, q.dtype)
    steps, finite = w.below(3), w.one_in(3)
    for step in range(max(steps, finite)):
        if finite and step == 0:
            text = _finitely_masked(w, scores)
        elif (way := w.below(6)) < 3:
            text = f"xp.where({_allowed(w, _MASKS, m, n)}, {scores}, -xp.inf)"
        elif way == 3:
            text = f"{scores} + {w.beside(shape, FLOAT, dtype=q.dtype)}"
        else:
            text = (f"xp.tanh({scores}) * 3", f"xp.where({w.beside(shape, BOOL)}, {scores}, -30.0)")[way - 4]
        w.values.remove(scores)  # it may hold -inf
        scores = w.let(text, shape, q.dtype)
    w.values.remove(scores)
    softmax = w.choose(_SOFTMAXES[: 2 if finite else 3])  # a large logsumexp has lost the logarithm
    weights = f"({softmax.format(scores, 'axis=-1, keepdims=True', -1)})"
    if (way := w.below(6)) == 5:
        powers = w.let(f"xp.exp({scores} - xp.max({scores}, axis=-1, keepdims=True))", shape, q.dtype)
        w.let(f"({powers} @ {v}) / xp.sum({powers}, axis=-1, keepdims=True)", result, q.dtype)
        return
    if way == 2 and w.one_in(2):
        weights = f"xp.astype(xp.astype({weights}, xp.{w.choose(FLOATS)}), xp.{q.dtype})"
    if way == 4:
        weights = f"xp.where({w.beside(shape, BOOL)}, {weights} / 0.75, 0)"
    w.let(f"{w.let(weights, shape, q.dtype) if way == 3 else weights} @ {v}", result, q.dtype)
    if w.one_in(6):
        w.let(f"xp.max({scores}, axis=-1)", (*batch, m), q.dtype)


@statement(2)
def window(w: Writer) -> None:
    x = w.pick(FLOAT, least=3, most=3)
    batch, channels, length = x.shape
    width, stride, way = w.choose((2, 3, 1)), w.choose((1, 2)), w.below(4)
    padding, dilation = w.below(width // 2 + 1), w.choose((1, 2)) if way < 2 else 1
    room = length + 2 * padding - (width - 1) * dilation - 1
    _filled(w, length, max(w.number(room) + 1, 0))
    if way < 2:
        channels = w.size()
        weight = w.beside((channels, x.shape[1], width), FLOAT, whole=True, dtype=x.dtype)
        text = f"xp.nn.conv1d({x}, {weight}, stride={stride}, padding={padding}, dilation={dilation})"
    else:
        text = f"xp.nn.{('max', 'avg')[way - 2]}_pool1d({x}, {width}, {stride}, {padding})"
    w.let(text, (batch, channels, room // stride + 1), x.dtype)


def _places(w: Writer, size: Size, distinct: bool = False) -> Variable:
    """Indices into an axis."""
    _filled(w, size)
    found = w.known(lambda x: x.dtype.kind == "int" and x.ndim <= 2)
    if found and not distinct and w.one_in(2):
        return Variable(f"xp.astype({found}, xp.int64) % ({size})", found.shape, dtypes.int64)
    shape = [w.size() for _ in range(w.choose((1, 1, 0, 2)))]
    shape = [size] if distinct and w.number(sizes.product(shape)) > w.number(size) else shape
    return w.argument(shape, w.choose(INTS[:2]), "distinct" if distinct else "indices", w.number(size))


@statement(3)
def gather(w: Writer) -> None:
    x = w.pick(least=1)
    axis, way = w.below(x.ndim), w.below(7)
    size = x.shape[axis]
    _filled(w, size)
    if way >= 5 and x.dtype.kind != "bool":
        k = w.choose((1, min(2, w.number(x.shape[-1]))))
        _filled(w, x.shape[-1])
        which = w.below(2)
        w.let(f"xp.top_k({x}, {k})[{which}]", (*x.shape[:-1], k), (x.dtype, dtypes.int64)[which])
    elif way == 4:
        index = w.argument(replaced(x.shape, axis, w.size()), dtypes.int64, "indices", w.number(size))
        w.let(f"xp.take_along_axis({x}, {index}, axis={axis})", index.shape, x.dtype)
    elif way == 3:
        start = w.argument((), dtypes.int64, "bound", w.number(size - size // 2))
        w.let(
            f"{x}{_on(axis, f'{start}:{start} + {size // 2}')}", replaced(x.shape, axis, size // 2), x.dtype
        )
    else:
        index = _places(w, size)
        w.let(f"{x}{_on(axis, index)}", replaced(x.shape, axis, *index.shape), x.dtype)


@statement(3)
def scatter(w: Writer) -> None:
    x = w.pick(NUMBER, least=1)
    axis, mode = w.below(x.ndim), w.choose(("add", "set"))
    index: Any
    if w.one_in(2):
        index, size = _span(w, x.shape[axis])
        shape = replaced(x.shape, axis, size)
    else:
        index = _places(w, x.shape[axis], distinct=mode == "set")
        shape = replaced(x.shape, axis, *index.shape)
    w.fit(shape)
    value = w.scalar("int", x.dtype) if w.one_in(6) else w.beside(shape, NUMBER, dtype=x.dtype)
    w.let(f"at({x}){_on(axis, index)}.{mode}({value})", x.shape, x.dtype)


_FAR = (2**31 - 3, 2**32 - 2, -(2**31) - 2, 2**28 - 2, 2**24 + 1, 2**40)


@statement(1)
def far_positions(w: Writer) -> None:
    """Index arithmetic that 32 bits, or a float, would get wrong."""
    x, far = w.pick(NUMBER, least=1), w.choose(_FAR)
    size, start = x.shape[-1], w.argument((), dtypes.int64, "offset", far) if w.one_in(3) else far
    _filled(w, size)
    places = f"(xp.arange({size}){w.choose(('', ' * 65537', ' * 2**27', f' * {size}'))} + {start})"
    texts = (
        f"{x}[..., {places} % ({size})]",
        f"{x}[..., xp.minimum({places} - {start}, {size} - 1)]",
        f"xp.where({places} >= {far + 2}, {x}, 0)",
        f"{x} + xp.astype({places} // 3 % 5, xp.{x.dtype})",
        f"at({x})[..., {places} // 2 % ({size})].add({x})",
    )
    w.let(w.choose(texts), x.shape, x.dtype)


@statement(1)
def run_time_size(w: Writer) -> None:
    x = w.pick(FLOAT, least=1)
    count = w.argument((), dtypes.int64, "bound", w.number(x.shape[0]))
    part = w.choose(("{0}[:{1}]", "{0}[{1}:]")).format(x, count)
    texts = (
        f"{x} - xp.sum(xp.cos({part}), axis=0)",
        f"at({x})[:{count}].set(xp.nn.softmax({x}[:{count}], 0))",
        f"at({x})[{count}:].add(xp.cumulative_sum({x}[{count}:], axis=0))",
        f"{x} + xp.einsum('a...,a...->...', {part}, xp.cos({part}))",
    )
    w.let(w.choose(texts), x.shape, x.dtype)


def _result(w: Writer, like: Variable) -> str:
    """Writes a nested function's statements, and gives a value with the type of `like`."""
    if w.below(3):
        write_statements(w, 3)
    other = w.beside(like.shape, FLOAT)
    text = w.choose(("{0} * 0.5 + {1}", "xp.tanh({0} + {1})", "{0} + xp.sin({1})", "xp.maximum({0}, {1})"))
    text = text.format(like, other)
    return text if promoted(like, other) is like.dtype else f"xp.astype({text}, xp.{like.dtype})"


@statement(3)
def loop(w: Writer) -> None:
    xs = w.pick(FLOAT, least=1)
    if w.depth > 1 or w.number(xs.shape[0]) > (3 if w.depth else 9):
        raise Abandoned
    init = w.beside(xs.shape[1:], FLOAT, whole=True) if w.below(3) < 2 else w.pick(FLOAT)
    carry, x = Variable(w.name("c"), init.shape, init.dtype), Variable(w.name("x"), xs.shape[1:], xs.dtype)
    with w.function(carry, x) as name:
        if carry.shape == x.shape and carry.dtype is x.dtype and w.one_in(2):
            carry = w.let(f"{carry} + {x}", x.shape, x.dtype)
        if carry.ndim and w.one_in(3):
            weight = w.beside((carry.shape[-1],) * 2, FLOAT, whole=True, dtype=carry.dtype)
            carry = w.let(f"xp.tanh({carry} @ {weight} * 0.25)", carry.shape, carry.dtype)
        following = _result(w, carry)
        y = w.pick(most=3)
        w.write(f"return {following}, {y}")
    pair, name = w.name("r"), f"xp.checkpoint({name})" if w.one_in(4) else name
    w.write(f"{pair} = xp.scan({name}, {init}, {xs}, reverse={w.one_in(3)})")
    results: Sequence[Any] = ((0, init.shape, init.dtype), (1, (xs.shape[0], *y.shape), y.dtype))
    for position, shape, dtype in w.choose((results, results[:1], results[1:])):
        w.let(f"{pair}[{position}]", shape, dtype)


@statement(1)
def branch(w: Writer) -> None:
    x, names = w.pick(FLOAT), []
    for _ in range(0 if w.depth else w.choose((2, 1))):
        with w.function() as name:
            w.write(f"return {_result(w, x)}")
        names.append(name)
    if len(names) == 2:
        w.let(f"xp.cond(xp.sum({w.pick()}) > 0.25, {', '.join(names)})", x.shape, x.dtype)
    elif names:
        w.let(f"xp.checkpoint({names[0]})()", x.shape, x.dtype)
    else:
        w.write(f"xp.require(~(xp.abs({x}) < 0), 'a size is negative')")
