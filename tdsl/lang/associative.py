"""`associative_scan`: a `scan` within all chunks of an axis at once, then the same for the chunks' totals.

Nothing is padded. Where the length is no multiple of a chunk's, the first chunk reaches into the second.
So the user's function only ever joins neighbouring runs of true elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir import Node, Size, control, formulas, prims, sizes
from tdsl.ir.errors import ShapeError, TraceError
from tdsl.ir.shaping import replaced
from tdsl.lang import pytree
from tdsl.lang.control import need_callable, need_same_type, scan
from tdsl.lang.elementwise import where
from tdsl.lang.manipulation import concat, moveaxis
from tdsl.lang.operands import as_node, counting, need_rank, same_size, to_axis
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import operation

__all__ = ["associative_scan"]

_CHUNK = 64
#: How often a symbolic axis is cut in chunks. What is left of it is one chunk.
_LEVELS = 2

Join = Callable[[Sequence[Node], Sequence[Node]], list[Node]]


@operation
def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """`a, fn(a, b), fn(fn(a, b), c), …` for the elements `a, b, c, …` along `axis`, computed in parallel.

    `elems` may be a pytree. `fn` must be associative. It takes two such trees, which still have the axis,
    and joins them at each place along it. With `reverse`, `a` is the last element.
    """
    need_callable(fn, "the function of associative_scan")
    leaves, structure = pytree.flatten(elems)
    if not leaves:
        raise TraceError._here(f"associative_scan needs at least one tensor, not {elems!r}")
    xs = [need_rank(as_node(leaf), 1, "associative_scan") for leaf in leaves]
    axis = to_axis(axis, xs[0].ndim)
    length = xs[0].shape[axis]
    for x in xs:
        given = need_rank(x, axis + 1, "associative_scan").shape[axis]
        length = same_size(length, given, f"associative_scan needs one length on axis {axis}", (xs[0], x))
        if control.is_runtime(*x.shape):
            raise ShapeError._here(
                f"associative_scan cannot take a size that is known only at run time, as in {x.type}",
                "Scan the whole tensor and then slice, or use tdsl.scan.",
            )

    def join(left: Sequence[Node], right: Sequence[Node]) -> list[Node]:
        result = fn(*(pytree.unflatten(structure, map(Tensor, side)) for side in (left, right)))
        joined = [as_node(value) for value in pytree.flatten_like(structure, result, "fn's result")]
        for name, old, new in zip(pytree.paths(structure, "elems"), left, joined):
            problem = f"the function of associative_scan changes the type of {name}"
            need_same_type(old, new, problem, ("it gets:   ", "it returns:"))
        return [prims.reshape(new, old.shape) for old, new in zip(left, joined)]

    def turned(x: Node) -> Node:
        return formulas.flip(x, axis) if reverse else x

    # An empty axis gets one element, which is joined to nothing.
    filled = sizes.maximum(length - 1, 0) + 1
    xs = [turned(prims.reshape(x, replaced(x.shape, axis, length))) for x in xs]
    ys = _prefixes(join, [prims.pad_axis(x, axis, 0, filled) for x in xs], axis, _LEVELS)
    return pytree.unflatten(structure, (Tensor(turned(prims.slice_axis(y, axis, 0, length))) for y in ys))


def _prefixes(join: Join, xs: list[Node], axis: int, levels: int) -> list[Node]:
    length = xs[0].shape[axis]
    if length == 1:
        return xs
    if not levels or sizes.at_most(length, _CHUNK):
        rows = _in_sequence(join, [_steps_first(x, axis, 1, length) for x in xs])
        return [_in_line(x, axis) for x in rows]
    # The first chunk owns `head` elements, and `later` whole ones follow.
    later, steps = (length - 1) // _CHUNK, sizes.minimum(length - 1, _CHUNK - 1) + 1
    head = length - _CHUNK * later

    def chunked(x: Node) -> Node:
        parts = prims.pad_axis(x, axis, 0, _CHUNK), prims.slice_axis(x, axis, head, _CHUNK * later)
        whole = x if head == _CHUNK else _joined(parts, axis)
        return prims.slice_axis(_steps_first(whole, axis, later + 1, _CHUNK), 0, 0, steps)

    def part(x: Node, step: Size, steps: Size, chunk: Size, chunks: Size) -> Node:
        return _in_line(prims.slice_axis(prims.slice_axis(x, 0, step, steps), axis + 1, chunk, chunks), axis)

    within = [prims.pad_axis(x, 0, 0, _CHUNK) for x in _in_sequence(join, [*map(chunked, xs)])]
    totals = [_joined([part(x, head - 1, 1, 0, 1), part(x, _CHUNK - 1, 1, 1, later)], axis) for x in within]
    deeper = levels - int(isinstance(length, sizes.Sym))
    before = [prims.broadcast(x, (_CHUNK, *x.shape)) for x in _prefixes(join, totals, axis, deeper)]
    tails = join(
        [part(x, 0, _CHUNK, 0, later) for x in before], [part(x, 0, _CHUNK, 1, later) for x in within]
    )
    return [_joined([part(x, 0, head, 0, 1), tail], axis) for x, tail in zip(within, tails)]


def _steps_first(x: Node, axis: int, chunks: Size, steps: Size) -> Node:
    """With the chunks along `axis`, and their elements along a new first axis."""
    return moveaxis(Tensor(prims.reshape(x, replaced(x.shape, axis, chunks, steps))), axis + 1, 0).node


def _in_line(x: Node, axis: int) -> Node:
    """Undoes `_steps_first`."""
    steps, *shape = x.shape
    return prims.reshape(moveaxis(Tensor(x), 0, axis + 1).node, replaced(shape, axis, shape[axis] * steps))


def _in_sequence(join: Join, xs: list[Node]) -> list[Node]:
    """The prefixes along a first axis that is not empty."""

    def step(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [*map(Tensor, join([c.node for c in carry], [one.node for one in x]))], carry

    starts = [Tensor(prims.reshape(prims.slice_axis(x, 0, 0, 1), x.shape[1:])) for x in xs]
    last, earlier = scan(step, starts, [Tensor(prims.slice_axis(x, 0, 1, x.shape[0] - 1)) for x in xs])
    # Not a concat, which would be stored again: fusion takes a broadcast for free.
    steps = xs[0].shape[0]
    return [
        where(counting(x.shape, 0) < ys.shape[0], Tensor(prims.pad_axis(ys.node, 0, 0, steps)), y).node
        for x, ys, y in zip(xs, earlier, last)
    ]


def _joined(parts: Sequence[Node], axis: int) -> Node:
    return concat([*map(Tensor, parts)], axis).node
