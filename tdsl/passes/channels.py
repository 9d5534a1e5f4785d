"""Keeps a convolutional network's values with their channels last, from one layer to the next.

A convolution becomes a product of pixels by channels. The work that follows it is done in the order of its
result, so whichever of those values are stored have that order too, and windows are read where they lie.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tdsl.ir import Graph, Hints, Node, Size, ancestors, control, dtypes, prims, sizes
from tdsl.ir.formulas import axis_before, other_axes, spread, unpermute
from tdsl.ir.hints import PANEL, row_gap
from tdsl.ir.windows import has_windows, is_sliding, viewed, views_behind
from tdsl.passes.anchors import TAPS
from tdsl.passes.constants import constant_sources
from tdsl.passes.simplify import merge_views

_VECTOR = 8
_LONG = 48  # channels for which a CPU's micro-kernel gladly starts again at each tap
_MAKE_TAPS = ("broadcast", "reshape")
_MOST_SHARING = 8  # results for each channel of a convolution that counts as depthwise


class _Trail(NamedTuple):
    """How an axis of an operand comes from one of a value that is no view."""

    views: list[Node]  # from the operand back
    source: Node
    axis: int

    @property
    def is_last(self) -> bool:
        return sizes.product(self.source.shape[self.axis + 1 :]) == 1


def _step_back(view: Node, axis: int) -> int | None:
    """The axis of a view's argument that `axis` runs along, one element at a time, unless windows do."""
    if view.op == "broadcast":
        return axis if view.args[0].shape[axis] != 1 else None
    if view.op in ("slice", "pad"):
        moves = is_sliding(view) or view["step"] != 1
        is_tap = is_sliding(view) and axis == view.ndim - 1
        return None if is_tap or (moves and axis == view["axis"]) else axis
    if (found := axis_before(view, axis)) is not None:
        return found
    # One group's channels are a stretch of them all, and all are the last group's and the others.
    shape, stride = view.args[0].shape, sizes.product(view.shape[axis + 1 :])
    return next(
        (n for n in range(len(shape)) if shape[n] != 1 and sizes.product(shape[n + 1 :]) == stride), None
    )


def _trail(operand: Node, axis: int) -> _Trail | None:
    views, found = views_behind(operand), axis if operand.shape[axis] != 1 else None
    for view in views:
        found = None if found is None else _step_back(view, found)
    return None if found is None else _Trail(views, viewed(operand), found)


def _innermost(operand: Node, axes: Sequence[int]) -> int | None:
    """That of `axes` which is last in memory, among those that no window moves along."""
    trails = {axis: trail for axis in axes if (trail := _trail(operand, axis))}
    return max(trails, key=lambda axis: trails[axis].axis, default=None)


def _fills_vectors(size: Size) -> bool:
    """A symbolic one is taken to, and has a binary of its own for when it does."""
    return not isinstance(size, int) or size % _VECTOR == 0


def _repays(hints: Hints, work: Size) -> bool:
    return hints(work) >= (8 if hints.rates.tensor_cores else 64) * hints.rates.launch


def has_many_rows(hints: Hints, rows: Size) -> bool:
    """Whether a copy of the weights costs little beside the product."""
    return hints(rows) > 2 * hints.rates.tile


def _permuted(x: Node, order: Sequence[int]) -> Node:
    moved = prims.permute(x, order)
    return merge_views(moved) or moved


def _to_last(ndim: int, axis: int) -> list[int]:
    return [*other_axes(ndim, [axis]), axis]


def _through(views: Sequence[Node], x: Node) -> Node:
    for view in reversed(views):
        x = replace(view.on(x), dtype=x.dtype)
    return x


def _for_taps(x: Node) -> Node:
    """A float32 copy whose rows do not crowd one another out of the cache."""
    last, length = x.ndim - 1, x.shape[-1]
    spaced = prims.pad_axis(prims.convert(x, dtypes.float32), last, 0, length + row_gap(length))
    return prims.slice_axis(control.stored(spaced), last, 0, length)


class _Layouts:
    def __init__(self, graph: Graph, hints: Hints) -> None:
        self.hints, self.on_gpu = hints, hints.rates.tensor_cores
        self.constant = constant_sources(graph)
        #: The values whose last axis has the channels.
        self.laid = {x for x in graph.inputs if any(map(_shows_channels, graph.users[x]))}
        self.copies: dict[object, Node] = {}

    def channels(self, x: Node) -> int | None:
        """Its axis that runs along the channels of such a value."""
        if viewed(x) not in self.laid:
            return None
        return next((n for n in reversed(range(x.ndim)) if (trail := _trail(x, n)) and trail.is_last), None)

    def shown(self, node: Node, order: Sequence[int]) -> Node:
        self.laid.add(node)
        return unpermute(node, order)

    def rewrite(self, old: Node, node: Node) -> Node:
        if node.op == "contract" and node.dtype.is_float and node.dtype.itemsize == 4:
            return node if prims.is_transient(node) else self.contraction(node, old.args[0] in self.constant)
        if not (node.primitive.pointwise or node.op in ("reduce", "concat")):
            return node
        if (axis := next((n for n in map(self.channels, node.args) if n is not None), None)) is None:
            return self.written_out(node) if self.is_pooling(node) else node
        order = _to_last(node.args[0].ndim, axis)
        args = [_permuted(x, order) for x in node.args]
        if node.op == "concat":
            return self.shown(prims.concat(args, order.index(node["axis"])), order)
        if node.op != "reduce":
            return self.shown(replace(node.on(*args), shape=args[0].shape), order)
        total = prims.reduce(node["kind"], args[0], [order.index(n) for n in node["axes"]])
        total = self.written_out(total) if self.is_pooling(node) else total
        left = other_axes(len(order), node["axes"])
        return self.shown(total, _to_last(len(left), left.index(axis))) if axis in left else total

    def is_pooling(self, node: Node) -> bool:
        """Whether it reduces windows, or elementwise work on them."""
        if node.op != "reduce":
            return False
        work = ancestors(
            node.args, follow=lambda x: x.args if x.primitive.pointwise or x.op == "permute" else ()
        )
        return any(view.op == "slice" and is_sliding(view) for x in work for view in views_behind(x))

    def written_out(self, total: Node) -> Node:
        """A reduction over a few taps is best part of a map, and is too dear for its readers to repeat."""
        taps = sizes.product(total.args[0].shape[axis] for axis in total["axes"])
        return control.stored(total) if sizes.at_most(taps, TAPS) else total

    def copy(self, x: Node, order: Sequence[int], for_taps: bool = False) -> Node:
        if (key := (x, tuple(order), for_taps)) not in self.copies:
            moved = _permuted(x, order)
            self.copies[key] = unpermute(_for_taps(moved) if for_taps else control.stored(moved), order)
        return self.copies[key]

    def along(self, operand: Node, axis: int | None) -> Node:
        """The operand, read from memory in which `axis` is the innermost."""
        trail = None if axis is None or not _fills_vectors(operand.shape[axis]) else _trail(operand, axis)
        if trail is None or trail.is_last:
            return operand
        return _through(trail.views, self.copy(trail.source, _to_last(trail.source.ndim, trail.axis)))

    def unmasked(self, image: Node) -> Node | None:
        """The windows over a float32 copy that has their padding, if that comes before them."""
        views = views_behind(image)
        first = max(n for n, view in enumerate(views) if is_sliding(view))
        first += next(
            (n for n, view in enumerate(views[first + 1 :]) if view.op not in _MAKE_TAPS), len(views)
        )
        views, padded = views[: first + 1], views[: first + 1][-1].args[0]
        if any(view.op == "pad" for view in views):
            return None
        overlap = image.dtype.is_narrow and any(view.op == "broadcast" for view in views)
        if not overlap and all(view.op != "pad" for view in views_behind(padded)):
            return image
        axis = self.channels(padded)
        order = range(padded.ndim) if axis is None else _to_last(padded.ndim, axis)
        return _through(views, self.copy(padded, order, for_taps=True))

    def contraction(self, node: Node, constant: bool) -> Node:
        """In a convolution and in its gradients, the second operand has the windows."""
        (a, b), batch, inner = node.args, node["batch"], node["inner"]
        terms, rest = range(batch, batch + inner), range(batch + inner, b.ndim)
        depth, pixels = (sizes.product(b.shape[n] for n in axes) for axes in (terms, rest))
        laid, own = self.channels(b), sizes.product(a.shape[batch : a.ndim - inner])
        if not has_windows(b):
            return self.swapped(node, b, terms) if laid in terms and own != 1 and rest else node
        axis = _innermost(b, range(b.ndim)) if laid is None else laid
        if axis is not None and axis < batch and sizes.at_most(own, _MOST_SHARING):
            return self.depthwise(node, axis, laid is not None)
        if laid is None and not self.hints.ask(_repays, node.size * depth):
            return node
        if laid is None and not self.on_gpu and batch and sizes.at_most(2 * own, PANEL):
            return node  # a group's few channels would leave lanes empty, which costs more than packing
        if laid is None and (axis is None or (trail := _trail(b, axis)) is None or trail.axis == 0):
            return self.by_tables(node)  # there is only one channel
        assert axis is not None
        if axis not in terms:
            return self.weights_gradient(node, axis) if axis in rest else node
        by_taps = [*(n for n in terms if n != axis), axis]
        if self.on_gpu:
            weights = self.along(a, a.ndim - inner + axis - batch)
            return self.swapped(node.on(weights, b), self.along(b, axis), by_taps)
        # A mask is free where each tap has a long row of channels, if the weights are reordered for that.
        long = laid is not None and sizes.at_most(_LONG, b.shape[axis]) and not b.dtype.is_narrow
        if not (long and (constant or self.hints.ask(has_many_rows, pixels))) and (plain := self.unmasked(b)):
            return self.swapped(node, plain, by_taps if laid is not None and constant else terms)
        return self.swapped(node, self.along(b, axis), by_taps)

    def by_tables(self, node: Node) -> Node:
        """On a CPU, with the windows as its first operand, in their own order."""
        plain = None if self.on_gpu else self.unmasked(node.args[1])
        return (
            self.swapped(node, plain, range(node["batch"], node["batch"] + node["inner"])) if plain else node
        )

    def swapped(self, node: Node, image: Node, terms: Sequence[int]) -> Node:
        """With the pixels as its rows, and its terms in this order."""
        weights, batch, inner = node.args[0], node["batch"], node["inner"]
        own, rest = range(batch, weights.ndim - inner), range(batch + inner, image.ndim)
        own_order = [*own[1:], *own[:1]]  # a transposed convolution's phases come after its channels
        left = _permuted(image, [*range(batch), *rest, *terms])
        right = _permuted(weights, [*range(batch), *(n + len(own) for n in terms), *own_order])
        product = replace(
            prims.contract(left, prims.convert(right, left.dtype), batch, inner), dtype=node.dtype
        )
        return self.shown(product, [*range(batch), *range(batch + len(own), node.ndim), *own_order])

    def weights_gradient(self, node: Node, axis: int) -> Node:
        """Its columns are the taps and then the channels."""
        (a, b), batch, inner = node.args, node["batch"], node["inner"]
        if not _fills_vectors(b.shape[axis]) or not (self.on_gpu or self.channels(b) is not None):
            return self.by_tables(node)
        left = self.along(a, _innermost(a, range(batch, a.ndim - inner))) if self.on_gpu else a
        right = _permuted(self.along(b, axis), _to_last(b.ndim, axis))
        product = replace(prims.contract(left, right, batch, inner), dtype=node.dtype)
        return unpermute(product, _to_last(node.ndim, axis + node.ndim - b.ndim))

    def depthwise(self, node: Node, axis: int, is_laid: bool) -> Node:
        """Each channel has its own few terms, so it is a sum of products, with the channels in the lanes."""
        (a, b), batch, inner = node.args, node["batch"], node["inner"]
        shape = (*node.shape, *a.shape[a.ndim - inner :])
        terms, rest = range(node.ndim, len(shape)), range(a.ndim - inner, node.ndim)
        # The next term should be the next position's along an axis that is not in the lanes.
        order = _to_last(len(shape), axis) if is_laid else [*range(node.ndim), *reversed(terms)]
        weights = self.copy(a, _to_last(a.ndim, axis)) if is_laid and self.channels(a) is None else a
        factors = (
            spread(weights, [*range(a.ndim - inner), *terms], shape),
            spread(b, [*range(batch), *terms, *rest], shape),
        )
        wide = (prims.convert(_permuted(x, order), node.dtype) for x in factors)
        total = prims.reduce("sum", prims.elementwise("mul", *wide), [order.index(n) for n in terms])
        total = self.written_out(total)
        return self.shown(total, _to_last(node.ndim, axis)) if is_laid else total


def _shows_channels(view: Node) -> bool:
    """Whether it shows the last axis in the place of torch's channels."""
    return view.op == "permute" and list(view["order"]) == [0, view.ndim - 1, *range(1, view.ndim - 1)]


def lay_out_windows(graph: Graph, hints: Hints) -> Graph:
    return graph.rewrite(_Layouts(graph, hints).rewrite) if any(map(is_sliding, graph.nodes)) else graph
