"""What a Python slice selects, when its bounds may be numbers, sizes or tensors."""

from __future__ import annotations

from numbers import Integral
from typing import Any, NamedTuple

from tdsl.ir import Node, Size, dtypes, prims, sizes
from tdsl.ir.errors import CheckError, ShapeError
from tdsl.lang import elementwise as ew
from tdsl.lang import operands
from tdsl.lang.dims import Dim, wrap
from tdsl.lang.operands import to_size
from tdsl.lang.runtime_sizes import formula, is_known, runtime_size
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import need


class Places(NamedTuple):
    """`size` places, `step` apart. The start may be a 0-d int64 value."""

    start: Size | Node
    size: Size
    step: Size

    def places(self) -> Tensor:
        offsets = Tensor(prims.iota(self.size))
        offsets = offsets if self.step == 1 else offsets * wrap(self.step)
        if self.start == 0:
            return offsets
        return offsets + (Tensor(self.start) if isinstance(self.start, Node) else wrap(self.start))


def span_of(part: slice, x: Node, axis: int) -> Places:
    """The places that `part` selects on an axis of `x`. Numbers clamp; other bounds are checked to fit."""
    length = x.shape[axis]
    step = 1 if part.step is None else to_size(part.step, "a slice's step")
    backwards = isinstance(step, int) and step < 0
    stride = -step if backwards else step
    need(1, "<=", stride, f"a slice's step cannot be 0, nor a negative size, but is {step}")
    stride = operands.capped(stride, sizes.maximum(length, 1))
    step = -stride if backwards else stride
    start, stop = (_bound(bound) for bound in (part.start, part.stop))
    problem = f"does not fit axis {axis} of {x.type}"
    if isinstance(start, Node) or isinstance(stop, Node):
        if backwards:
            raise ShapeError._here(
                "a slice with a tensor as a bound needs a positive step", "Flip it afterwards."
            )
        return _tensor_span(start, stop, step, length, f"a slice {problem}")
    # A backward slice is a forward one of the flipped axis.
    first = 0 if start is None else _position(start, length, backwards, is_stop=False)
    end = length if stop is None else _position(stop, length, backwards, is_stop=True)
    size = sizes.ceildiv(end - first, stride)
    if isinstance(start, sizes.Sym) or isinstance(stop, sizes.Sym):
        text = ":".join("" if bound is None else str(bound) for bound in (start, stop))
        for low, high in ((0, first), (first, end), (end, length)):
            need(low, "<=", high, f"the slice {text} {problem}", "A symbolic bound does not clamp.")
    else:
        size = sizes.maximum(size, 0)
    if backwards and isinstance(step, sizes.Sym):  # no view has such a step, so this is a gather
        return Places(prims.size_value(length - 1 - first), size, step)
    return Places(length - 1 - first if backwards else first, size, step)


def _bound(bound: Any) -> Size | Node | None:
    if bound is None:
        return None
    if isinstance(bound, Integral | Dim | float):
        return to_size(bound, "a slice's bound")
    node = operands.need_kind(operands.as_node(bound), ["int"], "a slice's bound")
    if node.ndim:
        raise ShapeError._here(f"a slice's bound must be 0-d, not {operands.describe(node)}")
    return prims.convert(node, dtypes.int64)


def _position(bound: Size, length: Size, backwards: bool, is_stop: bool) -> Size:
    """A bound counted from the start. A number is clamped only where that can change the slice's size."""
    if not isinstance(bound, int):
        position = bound + length if sizes.at_most(bound, 0) else bound
        return length - 1 - position if backwards else position
    bound = -1 - bound if backwards else bound
    distance = operands.capped(abs(bound), length)
    if is_stop:
        return length - distance if bound < 0 else sizes.minimum(distance, length)
    return length - sizes.minimum(distance, length) if bound < 0 else distance


def _tensor_span(
    start: Size | Node | None, stop: Size | Node | None, step: Size, length: Size, problem: str
) -> Places:
    count = wrap(length)

    def counted(bound: Size | Node | None, is_stop: bool) -> Any:
        if isinstance(bound, Node):
            return ew.where(Tensor(bound) < 0, Tensor(bound) + count, Tensor(bound))
        return (count if is_stop else 0) if bound is None else wrap(_position(bound, length, False, is_stop))

    first, end = counted(start, False), counted(stop, True)
    gap = formula(length if stop is None else stop) - formula(0 if start is None else start)
    if isinstance(start, Node) and isinstance(stop, Node) and is_known(gap):
        need(0, "<=", gap, f"{problem}: its size would be {gap}")
        need(gap, "<=", length, f"{problem}: its size is {gap}", error=CheckError)
        ew.require((first >= 0) & (end <= count) & (end - first == wrap(gap)), problem)
        return Places(ew.clip(first, 0, wrap(length - gap)).node, sizes.ceildiv(gap, step), step)
    ew.require(ew.less_equal(0, first) & ew.less_equal(first, end) & ew.less_equal(end, count), problem)
    first = ew.clip(first, 0, count) if isinstance(first, Tensor) else first
    origin = first.node if isinstance(first, Tensor) else to_size(first)
    room = length if isinstance(origin, Node) else sizes.maximum(length - origin, 0)
    taken = ew.maximum(ew.minimum(end, count) - first, 0)
    taken = taken if step == 1 else (taken + wrap(step - 1)) // wrap(step)
    return Places(origin, runtime_size((gap, step), taken.node, sizes.ceildiv(room, step)), step)
