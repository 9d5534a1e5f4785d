"""Statements for what is composed of many primitives, and for calls of torch."""

from __future__ import annotations

from tdsl.ir import dtypes
from tdsl.ir.shaping import replaced
from tdsl.testing.writer import FLOAT, INT, NUMBER, Abandoned, Variable, Writer, promoted

_ACTIVATIONS = ("elu({})", "elu({}, 0.5)", "hardswish({})", "logsigmoid({})", "mish({})")
#: Exact in every dtype, their own transposes, and spelled alike for NumPy and torch.
_ROUTINES = ("-t", "t[[*range(len(t))][::-1]]", "t.__imul__(-1)")


def _finite(x: Variable) -> str:
    """For where the order of a sum, or a weight of 0, decides what becomes of an infinity."""
    return f"xp.where(xp.isfinite({x}), {x}, 0)" if x.dtype.is_float else x.text


def prefixes(w: Writer) -> None:
    x = w.pick(NUMBER, least=1)
    axis = w.below(x.ndim)
    if w.depth > 1 or w.number(x.shape[axis]) > 5000:  # NumPy takes one step at a time
        raise Abandoned
    options = f"reverse={w.one_in(3)}, axis={axis}"
    if x.dtype.is_float and w.one_in(2):
        other = w.beside(x.shape, FLOAT, whole=True, dtype=x.dtype)
        join, elems = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])", f"(xp.tanh({other}), {x})"
        w.let(f"xp.associative_scan({join}, {elems}, {options})[{w.choose((1, 1, 0))}]", x.shape, x.dtype)
    else:
        joins = (
            "xp.maximum",
            "lambda p, q: xp.where(q > 0, q, p)",
            "xp.add" if x.dtype.is_float else "xp.bitwise_xor",
        )
        w.let(f"xp.associative_scan({w.choose(joins)}, {x}, {options})", x.shape, x.dtype)


def foreign(w: Writer) -> None:
    x, name = w.pick(FLOAT, least=1), w.name("f")
    call = f"xp.call_torch(lambda t: {w.choose(_ROUTINES)}, p, out=xp.result_type(p)[p.shape])"
    w.write(f"{name} = xp.custom_vjp(lambda p: {call})")
    w.write(f"{name}.defvjp(lambda p: ({name}(p), None), lambda _, g: ({name}(g),))")
    w.let(f"{name}({x})", x.shape, x.dtype)


def activation(w: Writer) -> None:
    x = w.pick(FLOAT)
    if x.ndim and w.one_in(5):
        axis = w.below(x.ndim)
        gates = w.beside(x.shape, FLOAT, whole=True, dtype=x.dtype)
        w.let(f"xp.nn.glu(xp.concat([{x}, {gates}], axis={axis}), {axis})", x.shape, x.dtype)
    else:
        w.let(f"xp.nn.{w.choose(_ACTIVATIONS).format(x)}", x.shape, x.dtype)


def loss(w: Writer) -> None:
    x, reduction = w.pick(FLOAT, least=2), w.choose(("none", "sum"))
    if w.one_in(2):
        w.filled(x.shape[1])
        shape = replaced(x.shape, 1)
        labels = w.argument(shape, dtypes.int64, "bound", w.number(x.shape[1]) - 1)
        text = f"nll_loss({x}, {labels}, ignore_index={w.choose((-100, 1))}"
    else:
        shape, target = x.shape, w.beside(x.shape, FLOAT, whole=True, dtype=x.dtype)
        text = f"kl_div({x}, " + w.choose((f"xp.sin({target}) + 2", f"xp.sin({target}), log_target=True"))
    w.let(f"xp.nn.{text}, reduction={reduction!r})", shape if reduction == "none" else (), x.dtype)


def resize(w: Writer) -> None:
    x = w.pick(FLOAT, least=3)
    counts = tuple(w.size() for _ in x.shape[2:])
    w.filled(*counts, *x.shape[1:])
    w.fit((*x.shape[:2], *(max(pair, key=w.number) for pair in zip(x.shape[2:], counts))))
    mode = w.choose(("nearest", "area", *(("linear",) if x.ndim == 3 else ("bilinear", "bicubic"))))
    options = "" if mode == "nearest" else f", align_corners={w.one_in(2)}"
    text = f"interpolate({_finite(x)}, {counts}, mode={mode!r}{options})"
    text = f"adaptive_avg_pool{len(counts)}d({x}, {counts})" if mode == "area" else text
    w.let(f"xp.nn.{text}", (*x.shape[:2], *counts), x.dtype)


def chain(w: Writer) -> None:
    """An einsum of three or four operands."""
    x = w.pick(INT if w.one_in(12) else FLOAT, least=1)
    if w.long:
        raise Abandoned
    if x.dtype.is_narrow:  # or NumPy would need our order, to round each product where we do
        x = w.let(f"xp.astype({x}, xp.float32)", x.shape, dtypes.float32)
    own, terms = dict(zip("abcd", x.shape)), [("abcd"[: x.ndim], x)]
    for letter in "efg"[: w.choose((2, 3))]:
        labels = w.shuffled([*own])[: w.choose((1, 2))]
        if not w.one_in(3):
            own[letter] = w.size()
            labels.append(letter)
        shape = tuple(own[label] for label in labels)
        terms.append(("".join(labels), w.beside(shape, [x.dtype.kind], whole=True)))
    out = w.shuffled([*own])[: w.below(4)]
    texts, values = zip(*w.shuffled(terms))
    text = f"xp.einsum('{','.join(texts)}->{''.join(out)}', {', '.join(map(_finite, values))})"
    w.let(text, [own[label] for label in out], promoted(*values))
