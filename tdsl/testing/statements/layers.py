"""Statements in the shapes of real layers, for which the planner and the schedules have ways of their own."""

from __future__ import annotations

from tdsl.ir import DType, Size, dtypes
from tdsl.testing.writer import FLOAT, Abandoned, Variable, Writer

_ROOM = 20_000
_HEADS = (16, 8, 48, 80, 32)
#: The rows are at `start` and after, and each sequence has its `length` and its `documents`.
_MASKS = (
    "{keys} <= {start} + {rows}",
    "{keys} < {length} + 1",
    "({keys} <= {start} + {rows}) & ({start} + {rows} - {keys} < 37)",
    "{keys} + 40 >= xp.minimum({length} + {rows}, 39 + ({n}))",
    "({documents}[:, None, :{m}, None] == {documents}[:, None, None]) | ({keys} == 17)",
    "({documents}[:, None, :{m}, None] == {documents}[:, None, None]) & ({keys} <= {rows})",
    "({keys} // 16 % 3 == {rows} // 16 % 3) | ({keys} == 0)",
    "({keys} <= {rows} + 50) & ({keys} >= {rows} % 2)",
)


def _narrow(w: Writer) -> DType:
    return w.float if w.one_in(4) else w.choose((dtypes.float16, dtypes.bfloat16))


def _length(w: Writer, *choices: int) -> Size:
    """One of `choices`, perhaps with a symbol in it."""
    number, size = w.choose(choices), w.size()
    if isinstance(size, int) or w.depth or not 0 < w.number(size) <= number:
        return number
    return size + number - w.number(size)


def cached_attention(w: Writer) -> None:
    """Many keys, in grouped heads, under masks that come from data."""
    w.wants_gradient = True
    dtype, n, d = _narrow(w), _length(w, 100, 129, 96, 40), w.choose(_HEADS)
    batch, shared, group, m = (
        w.choose((1, 2)),
        w.choose((1, 2)),
        w.choose((2, 1, 3)),
        w.choose((1, 3, 20, 33)),
    )
    w.room, heads = _ROOM, shared * group
    q, k, v = (w.argument((batch, h, rows, d), dtype) for h, rows in ((heads, m), (shared, n), (shared, n)))
    mask, whole = w.choose(_MASKS), w.choose((dtypes.int32, dtypes.int64))
    data = {
        "start": lambda: w.argument((), whole, "bound", w.number(n) - m),
        "length": lambda: w.argument((batch, 1, 1, 1), whole, "bound", w.number(n)),
        "documents": lambda: w.argument((batch, n), whole, "offsets", 3),
    }
    given = {name: make() for name, make in data.items() if f"{{{name}}}" in mask}
    allowed = mask.format(keys=f"xp.arange({n})", rows=f"xp.arange({m})[:, None]", m=m, n=n, **given)
    keys, values = (f"xp.repeat({x}, {group}, axis=1)" for x in (k, v))
    scores = w.choose(("{} * 0.2", "xp.tanh({} / 20) * 5")).format(f"{q} @ {keys}.mT")
    w.fit((batch, heads, m, n))
    w.let(f"xp.nn.softmax(xp.where({allowed}, {scores}, -xp.inf), -1) @ {values}", q.shape, dtype)


def products(w: Writer) -> None:
    """Two of one operand, side by side, or several that are added up."""
    x = w.pick(FLOAT, least=2) if w.one_in(3) else w.argument((w.size(), _length(w, 16, 40, 70)), _narrow(w))
    columns, shape = w.size(), x.shape[:-1]

    def product(left: Variable) -> str:
        return f"{left} @ {w.argument((left.shape[-1], columns), x.dtype)}"

    if w.one_in(2):
        w.let(f"xp.tanh({product(x)}) * ({product(x)})", (*shape, columns), x.dtype)
    else:
        others = [w.argument((*shape, w.size()), x.dtype) for _ in range(1 + w.below(2))]
        w.let(" + ".join(map(product, [x, *others])), (*shape, columns), x.dtype)


def wide_loss(w: Writer) -> None:
    """A loss of logits that are far wider than what they are made from."""
    w.wants_gradient = True
    rows, dtype = w.choose(((w.size(),), (w.size(), 3), (2, w.size()))), _narrow(w)
    depth, classes = w.choose((2, 3)), w.choose((40, 33, 70))
    x, weight = w.argument((*rows, depth), dtype), w.argument((depth, classes), dtype)
    text = w.choose(("({})", "(xp.tanh({}) * 4)", "xp.astype({}, xp.{})")).format(f"{x} @ {weight}", dtype)
    logits = w.let(text, (*rows, classes), dtype)
    labels = w.argument(rows, dtypes.int64, "bound", classes - 1)
    w.values.remove(logits)
    picked = f"xp.sum(xp.where(xp.arange({classes}) == {labels}[..., None], {logits}, 0), axis=-1)"
    picked = f"{logits}[xp.arange({rows[0]}), {labels}]" if len(rows) == 1 and w.one_in(2) else picked
    losses = w.let(f"xp.logsumexp({logits}, axis=-1) - {picked}", rows, dtype)
    if w.below(3):
        w.let(w.choose(("xp.sum({})", "xp.sqrt(xp.sum({}) + 1)")).format(losses), (), dtype)


def channels(w: Writer) -> None:
    """Convolutions with whole vectors of channels."""
    w.wants_gradient = True
    x = w.argument((w.size(), w.choose((8, 16)), _length(w, 9, 12)), _narrow(w))
    for _ in range(1 + w.below(2)):
        count, width, stride = w.choose((8, 16, 5)), w.choose((3, 1)), w.choose((1, 2))
        weight = w.argument((count, x.shape[1], width), x.dtype)
        text = f"xp.tanh(xp.nn.conv1d({x}, {weight}, stride={stride}, padding={width // 2}, dilation=1) / 4)"
        x = w.let(text, (x.shape[0], count, (x.shape[2] - 1) // stride + 1), x.dtype)


def _convolved(w: Writer, x: Variable) -> Variable:
    batch, count, *sides = x.shape
    assert isinstance(count, int)
    groups = w.choose((1, 1, count, 2 - count % 2))
    each = w.choose((1, 1, 2) if groups == count else (16, 48, 8, 24, 3))
    widths = w.choose((3, 1, 2, 5)), w.choose((3, 1, 5, 7) if groups == count else (3, 1))
    stride, dilation, paddings = w.choose((1, 1, 2)), w.choose((1, 1, 1, 2)), tuple(n // 2 for n in widths)
    options = f"stride={stride}, padding={paddings}, dilation={dilation}, groups={groups}"
    spans = [(width - 1) * dilation + 1 - 2 * padding for width, padding in zip(widths, paddings)]
    if w.one_in(4):
        name, shape = "conv_transpose2d", (count, each)
        sides = [(side - 1) * stride + span for side, span in zip(sides, spans)]
    else:
        name, shape = "conv2d", (groups * each, count // groups)
        sides = [(side - span) // stride + 1 for side, span in zip(sides, spans)]
    if min(map(w.number, sides)) < 1:
        raise Abandoned
    weight, scale = w.argument((*shape, *widths), x.dtype), w.argument((groups * each, 1, 1), x.dtype)
    text = w.choose(("xp.tanh({} * {} / 8)", "xp.maximum({} / 8 + {}, 0)", "({} / 8 - {})"))
    return w.let(
        text.format(f"xp.nn.{name}({x}, {weight}, {options})", scale), (batch, groups * each, *sides), x.dtype
    )


def network(w: Writer) -> None:
    """A few layers over images, between which the planner keeps a layout."""
    w.wants_gradient, w.room = w.one_in(2), _ROOM
    shape = w.choose((1, 2)), w.choose((3, 16, 48, 1)), _length(w, 5, 7), w.choose((4, 7, 18))
    x = w.argument(shape, _narrow(w) if w.one_in(3) else w.float)
    for number in range(1 + w.below(3)):
        before, way = x, w.below(7) if number else 0
        batch, count, *sides = x.shape
        if way == 6:
            pooled = (batch, count, *((side - 1) // 2 + 1 for side in sides))
            x = w.let(f"xp.nn.{w.choose(('max', 'avg'))}_pool2d({x}, 3, 2, 1)", pooled, x.dtype)
        elif way == 5:
            x = w.let(
                f"{x} * xp.tanh(xp.mean({x}, axis={w.choose(((2, 3), (0, 2, 3), 1))}, keepdims=True))",
                x.shape,
                x.dtype,
            )
        elif way == 4:
            parts = w.choose((2, 5))
            x = w.let(
                f"xp.concat([{x} * n for n in range({parts})], axis=1)",
                (batch, count * parts, *sides),
                x.dtype,
            )
        else:
            x = _convolved(w, x)
            x = w.let(f"{x} + {before}", x.shape, x.dtype) if x.shape == before.shape else x


def selective_scan(w: Writer) -> None:
    """A state of several numbers for each channel, which a step reads out by a sum."""
    w.wants_gradient = True
    if w.depth:
        raise Abandoned
    steps, width, states = _length(w, 9, 16, 19), w.size(), w.choose((3, 4, 16))
    each = w.choose(((width, 1), (width, 1), (states,)))
    xs, rates = w.argument((steps, *each), w.float), w.argument((width, states), w.float)
    drive = w.choose((rates, w.argument((states,), w.float)))
    carry, x = w.name("c"), w.name("x")
    read = w.choose(("xp.sum({}, axis=-1)", "{} @ {}", "xp.sum({}, axis=0)", "xp.max({}, axis=-1)"))
    weights = w.argument((states,), w.float) if "@" in read else None
    new = f"xp.exp(-xp.abs({x} * {rates})) * {carry} + xp.sin({x}) * {drive}"
    with w.function(Variable(carry, (), None), Variable(x, (), None)) as name:
        w.write(f"{carry} = {new}")
        w.write(f"return {carry}, {read.format(carry, weights)}")
    pair = w.name("r")
    w.write(f"{pair} = xp.scan({name}, {rates} * {w.below(2)}, {xs}, reverse={w.one_in(3)})")
    w.let(f"{pair}[1]", (steps, states if "axis=0" in read else width), w.float)
    if w.one_in(2):
        w.let(f"{pair}[0]", (width, states), w.float)
