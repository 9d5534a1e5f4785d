"""NumPy's indexing, for reading and for `.at[]` updates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tdsl.ir import Node, Shape, Size, dtypes, prims, sizes
from tdsl.ir.errors import CheckError, ShapeError, TraceError
from tdsl.ir.formulas import unpermute
from tdsl.lang import elementwise as ew
from tdsl.lang import operands
from tdsl.lang.dims import Dim, wrap
from tdsl.lang.operands import as_node, to_axis, to_size
from tdsl.lang.slices import Places, span_of
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import need, operation
from tdsl.lang.unsupported import no_attribute

__all__ = ["take", "take_along_axis"]

#: What one axis is indexed with: a range, one place known when traced, or int64 places.
Pick = Places | Size | Node
#: Each mode of a scatter, where the index names every place once.
_WHOLE = {"set": lambda x, new: new, "add": ew.add, "mul": ew.multiply, "max": ew.maximum, "min": ew.minimum}


def _place(index: Any, x: Node, axis: int) -> Size | Node:
    """An integer index, checked and counted from the start."""
    length = x.shape[axis]
    problem = f"out of range for axis {axis} of {x.type}"
    if isinstance(index, Integral | Dim) and not isinstance(index, bool):
        given = to_size(index)
        place = given + length if given != 0 and sizes.at_most(given, 0) else given
        need(0, "<=", place, f"index {given} is {problem}", error=CheckError)
        need(place + 1, "<=", length, f"index {given} is {problem}", error=CheckError)
        return place
    node = prims.const(0, (0,), dtypes.int64) if isinstance(index, list) and not index else as_node(index)
    if node.dtype is dtypes.bool:
        raise TraceError._here(
            "indexing with a mask is not supported yet: the size of its result depends on values",
            "tdsl.where(mask, a, b) keeps the shape.",
        )
    node = prims.convert(operands.need_kind(node, ["int"], "an index"), dtypes.int64)
    counted = node.args[0] if node.op == "reshape" else node
    if counted.op == "iota" and sizes.at_most(counted.size, length):
        return node
    places, count = Tensor(node), wrap(length)
    ew.require((places >= -count) & (places < count), f"an index is {problem}")
    return ew.maximum(ew.minimum(ew.where(places < 0, places + count, places), count - 1), 0).node


@dataclass
class _Selection:
    """An index taken apart. `layout` lists the result's axes: an axis of x, None if new, or "places"."""

    picks: list[Pick]
    layout: list[int | str | None]
    places: Shape

    @property
    def shape(self) -> Shape:
        shape: list[Size] = []
        for entry in self.layout:
            pick = self.picks[entry] if isinstance(entry, int) else None
            shape += [pick.size] if isinstance(pick, Places) else self.places if entry else [1]
        return tuple(shape)

    def indices(self, axes: Sequence[int]) -> list[Node]:
        """The indices of a gather or scatter over `axes`: the places' axes, then one for each range."""
        spans = {axis: pick for axis in axes if isinstance(pick := self.picks[axis], Places)}
        shape = (*self.places, *(span.size for span in spans.values()))
        indices = []
        for axis in axes:
            pick = self.picks[axis]
            if isinstance(pick, Places):
                node, after = pick.places().node, len(spans) - 1 - list(spans).index(axis)
            else:
                node, after = pick if isinstance(pick, Node) else prims.size_value(pick), len(spans)
            indices.append(operands.broadcast(prims.reshape(node, (*node.shape, *[1] * after)), shape))
        return indices

    def order(self, axes: Sequence[int]) -> list[int]:
        """For each axis of the result that is not new, where a gather over `axes` puts it."""
        ranges = [axis for axis, pick in enumerate(self.picks) if isinstance(pick, Places)]
        ranges.sort(key=lambda axis: axis not in axes)
        order: list[int] = []
        for entry in self.layout:
            if isinstance(entry, int):
                order.append(len(self.places) + ranges.index(entry))
            elif entry:
                order += range(len(self.places))
        return order


def _select(x: Node, index: Any) -> _Selection:
    items = list(index) if isinstance(index, tuple) else [index]
    dots = [i for i, item in enumerate(items) if item is ...]
    used = sum(item is not None and item is not ... for item in items)
    if len(dots) > 1 or used > x.ndim:
        problem = "an index may have only one ..." if len(dots) > 1 else f"{used} indices are too many"
        raise ShapeError._here(f"{problem} for {operands.describe(x)}")
    at_places = [i for i, item in enumerate(items) if not isinstance(item, slice | None) and item is not ...]
    picks: list[Pick] = []
    layout: list[int | str | None] = []
    for i, item in enumerate(items if dots else [*items, ...]):
        if item is None:
            layout.append(None)
        elif i in at_places:
            layout += ["places"] if i == at_places[0] else []
            picks.append(_place(item, x, len(picks)))
        else:
            for part in [slice(None)] * (x.ndim - used) if item is ... else [item]:
                layout.append(len(picks))
                picks.append(span_of(part, x, len(picks)))
    if at_places and at_places[-1] - at_places[0] >= len(at_places):  # NumPy puts separated ones first
        layout.insert(0, layout.pop(layout.index("places")))
    tensors = [pick for pick in picks if isinstance(pick, Node)]
    return _Selection(picks, layout, operands.broadcast_shapes(tensors, "indexing"))


def getitem(x: Tensor, index: Any) -> Tensor:
    node = as_node(x)
    selection = _select(node, index)
    gathered, kept = [], []
    for axis, pick in enumerate(selection.picks):
        if isinstance(pick, int | sizes.Sym):
            node = prims.slice_axis(node, axis, pick, 1)
            continue
        if isinstance(pick, Places) and not isinstance(pick.start, Node):
            node = prims.slice_axis(node, axis, pick.start, pick.size, pick.step)
        else:
            gathered.append(axis)
        kept.append(axis)
    if gathered:
        node = prims.reshape(node, [node.shape[axis] for axis in kept])
        node = prims.gather(node, [kept.index(axis) for axis in gathered], selection.indices(gathered))
        node = prims.permute(node, selection.order(gathered))
    return Tensor(prims.reshape(node, selection.shape))


class Updater:
    """`x.at`, and with an index `x.at[index]`."""

    def __init__(self, x: Tensor, index: Any = ...) -> None:
        self.x, self.index = x, index

    def __getitem__(self, index: Any) -> Updater:
        return Updater(self.x, index)

    def set(self, value: Any) -> Tensor:
        """A copy of x with `value` at the index. Of values for one place, any one is kept."""
        return self._update("set", value)

    def add(self, value: Any) -> Tensor:
        """A copy of x with `value` added at the index, once for each time that it names a place."""
        operands.need_kind(as_node(self.x), ["int", "float"], "at[].add")
        return self._update("add", value)

    def multiply(self, value: Any) -> Tensor:
        """A copy of x multiplied by `value` at the index, once for each time that it names a place."""
        return self._update("multiply", value)

    def max(self, value: Any) -> Tensor:
        """A copy of x with the greatest of its own and each `value` at the index, or NaN if there is one."""
        return self._update("max", value)

    def min(self, value: Any) -> Tensor:
        """A copy of x with the least of its own and each `value` at the index, or NaN if there is one."""
        return self._update("min", value)

    def __getattr__(self, name: str) -> Any:
        raise no_attribute(
            "x.at[index]",
            name,
            "x.at[index].set(value) or .add(value), .multiply, .max or .min; x[index] reads",
        )

    def _update(self, name: str, value: Any) -> Tensor:
        x, mode = as_node(self.x), name
        if name != "set":
            operands.need_arithmetic(x.dtype, f"at[].{name}")
        if name == "multiply":
            mode = "min" if x.dtype is dtypes.bool else "mul"
        selection = _select(x, self.index)
        value = operands.operand(value)
        while isinstance(value, Tensor) and value.ndim > len(selection.shape) and value.node.shape[0] == 1:
            value = value[0]
        updates = operands.fit(value, selection.shape, x.dtype, f"at[].{name}")
        axes = [axis for axis, pick in enumerate(selection.picks) if pick != Places(0, x.shape[axis], 1)]
        if not axes:
            whole = Tensor(prims.reshape(updates, x.shape))
            return _WHOLE[mode](Tensor(x), whole)
        selection.layout = [entry for entry in selection.layout if entry is not None]
        updates = unpermute(prims.reshape(updates, selection.shape), selection.order(axes))
        unique = sizes.product(selection.places) == 1
        return Tensor(prims.scatter(x, updates, axes, selection.indices(axes), mode, unique))


@operation
def take(x: Any, indices: Any, /, axis: int | None = None) -> Tensor:
    """`x` at `indices` along `axis`; in the flattened tensor if that is None."""
    x = operands.as_tensor(x)
    if axis is None:
        return x.reshape(-1)[indices,]
    return x[(*[slice(None)] * to_axis(axis, x.ndim), indices)]


@operation
def take_along_axis(x: Any, indices: Any, /, axis: int = -1) -> Tensor:
    """For each position of `indices`, `x` there but at that index along `axis`."""
    node, index = as_node(x), as_node(indices)
    if node.ndim != index.ndim:
        raise ShapeError._here(
            "take_along_axis needs indices of the tensor's rank", *map(operands.describe, (node, index))
        )
    axis = to_axis(axis, node.ndim)
    every = [Tensor(index) if a == axis else operands.counting(node.shape, a) for a in range(node.ndim)]
    return Tensor(node)[tuple(every)]
