"""Checks what users pass to operations, and brings it to the form that primitives take."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from tdsl.ir import DType, Node, Shape, Size, dtypes, prims, sizes
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.lang import trace
from tdsl.lang.dims import Dim, resolve
from tdsl.lang.tensor import Tensor

Array = torch.Tensor | np.ndarray
Number = bool | int | float
#: A step, offset or count up to this cannot take a tensor in memory near the limits of 64 bits.
LARGE = 2**20
_KINDS = ("bool", "int", "float")
_DEFAULTS = {"bool": dtypes.bool, "int": dtypes.int64, "float": dtypes.float32}


def to_dtype(spelling: Any) -> DType:
    dtype = dtypes.float32 if spelling is float else dtypes.lookup(spelling)
    if dtype is None:
        problem = "complex numbers are not supported yet" if "complex" in str(spelling) else None
        raise DTypeError._here(
            problem or f"{spelling} is not a dtype that tdsl has",
            "Pass a shape as one tuple, and keepdims by name."
            if isinstance(spelling, int | Dim)
            else f"The dtypes are {', '.join(map(str, dtypes.ALL))}.",
        )
    return dtype


def to_size(value: Any, what: str = "a size") -> Size:
    """An integer or a symbolic size, of either sign."""
    if isinstance(value, Dim):
        return _computable(resolve(value.size), what)
    if isinstance(value, Integral):
        return int(value)
    advice = (
        "A size cannot depend on a tensor's values; use // to divide one."
        if isinstance(value, Tensor)
        else ""
    )
    raise ShapeError._here(f"{what} must be an integer or a symbolic size, not {value!r}", advice)


def _computable(size: Size, what: str) -> Size:
    """A size that kernels can work out in 64 bits. Where it holds a huge number, each call checks that."""
    parts = sizes.parts(size) if isinstance(size, sizes.Sym) else ()
    if any(isinstance(part, int) and abs(part) > 2**31 for part in parts):
        for part in parts:
            for signed in (part, -part):
                trace.need(signed, "<=", 2**62, f"{what}, {size}, does not fit in int64 arithmetic")
    return size


def to_int(value: Any, what: str) -> int:
    size = to_size(value, what)
    if not isinstance(size, int):
        raise ShapeError._here(f"{what} must be a number when the function is traced, not {size}")
    return size


def to_length(value: Any, what: str = "a size") -> Size:
    size = to_size(value, what)
    trace.need(0, "<=", size, f"{what} cannot be negative, but is {size}")
    return size


def listed(value: Any) -> tuple[Any, ...]:
    """A sequence's items, or the one value."""
    return tuple(value) if isinstance(value, tuple | list | range) else (value,)


def to_shape(value: Any) -> Shape:
    return addressable([to_length(size) for size in listed(value)])


def addressable(shape: Sequence[Size]) -> Shape:
    """A shape that numbers may have made too large to index. Where they come near that, each call checks."""
    count = sizes.product(size for size in shape if size != 0)
    if any(isinstance(part, int) and abs(part) > LARGE for part in sizes.parts(count)):
        problem = f"a tensor may have 2**56 elements, but the shape {list(shape)} has more"
        trace.need(count, "<=", trace.MAX_ELEMENTS, problem)
    return tuple(shape)


def capped(distance: Size, reach: Size) -> Size:
    """A distance of either sign, of which no more than `reach` matters. Cutting it keeps offsets small."""
    if not isinstance(distance, int) or abs(distance) <= LARGE:
        return distance
    size = reach if abs(distance) >= trace.MAX_ELEMENTS else sizes.minimum(abs(distance), reach)
    return size if distance > 0 else -size


def to_axis(axis: Any, ndim: int) -> int:
    if not isinstance(axis, Integral) or isinstance(axis, bool):
        advice = (
            "tdsl.maximum and tdsl.minimum compare two tensors." if isinstance(axis, Tensor | float) else ""
        )
        raise ShapeError._here(f"an axis must be an integer, not {axis!r}", advice)
    if not -ndim <= int(axis) < ndim:
        raise ShapeError._here(f"axis {axis} is out of range for {ndim} axes")
    return int(axis) % ndim


def to_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """One axis or several, in the order given; None means all."""
    axes = tuple(range(ndim)) if axis is None else tuple(to_axis(one, ndim) for one in listed(axis))
    if len(set(axes)) != len(axes):
        raise ShapeError._here(f"the axes {axis} name one axis twice")
    return axes


def dense_dtype(value: Array, what: str) -> DType:
    """The dtype of a real tensor, whose elements must be in memory for a kernel to read."""
    if isinstance(value, torch.Tensor) and (value.layout is not torch.strided or value.is_nested):
        raise DTypeError._here(f"{what} is not a dense tensor", "Convert it, as x.to_dense() does.")
    return to_dtype(value.dtype)


def capture(value: Array, constant: bool = False) -> Tensor:
    """The hidden input that stands for a real tensor."""
    captures = trace.current().captures
    if id(value) not in captures:
        dtype = dense_dtype(value, "a captured tensor")
        node = prims.parameter(f"captured{len(captures)}", tuple(value.shape), dtype)
        captures[id(value)] = trace.Capture(value, node, constant)
    return Tensor(captures[id(value)].node)


def operand(value: Any) -> Tensor | Number:
    """A tensor, or a Python number that has yet to meet one."""
    if isinstance(value, Tensor | Number) and not isinstance(value, np.generic):
        return value
    if isinstance(value, Dim):
        size = resolve(value.size)
        return size if isinstance(size, int) else Tensor(prims.size_value(size), weak=True)
    if isinstance(value, Array):
        return capture(value)
    if isinstance(value, np.generic) and not isinstance(value, np.flexible):
        return operand(value.item())
    if isinstance(value, list | tuple | range):
        return trace.hooks.language.asarray(value)
    if isinstance(value, complex):
        to_dtype(complex)
    raise TraceError._here(f"expected a tensor or a number, not {value!r}")


def is_weak(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.weak


def kind_of(value: Tensor | Number) -> str:
    if isinstance(value, Tensor):
        return value.dtype.kind
    return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"


def need_arithmetic(dtype: DType, what: str) -> None:
    if dtype.is_float8:
        raise DTypeError._here(
            f"{what} cannot take {dtype}, a storage format whose only arithmetic is astype",
            "Write x.astype(tdsl.float32) or x.astype(tdsl.bfloat16) first. That is exact, and fuses.",
        )


@functools.cache
def promote_types(a: DType, b: DType) -> DType:
    """The array API's table is part of torch's."""
    for dtype in (a, b) if a is not b else ():
        need_arithmetic(dtype, f"promoting {a} with {b}")
    return to_dtype(torch.promote_types(a.torch, b.torch))


def common_dtype(values: Sequence[Tensor | Number]) -> DType:
    """Python numbers raise the kind of the result, but never its width."""
    strong = [value.dtype for value in values if isinstance(value, Tensor) and not value.weak]
    dtype = functools.reduce(promote_types, strong or [dtypes.bool])
    kind = max(map(kind_of, values), key=_KINDS.index)
    return dtype if dtype.kind == kind else _DEFAULTS[kind]


def can_hold(dtype: DType, kind: str) -> bool:
    return _KINDS.index(kind) <= _KINDS.index(dtype.kind)


def holds(dtype: DType, number: Number) -> bool:
    if dtype.kind != "int":
        return isinstance(number, float) or abs(number) <= sys.float_info.max
    return np.iinfo(dtype.numpy).min <= number <= np.iinfo(dtype.numpy).max


def converted(value: Tensor | Number, dtype: DType, shape: Shape = ()) -> Node:
    """`value` in `dtype`, rounded only to 8 bits. A Python number takes `shape`; a tensor keeps its own."""
    if isinstance(value, Tensor):
        if value.node.dtype is dtype:
            return value.node
        need_arithmetic(value.dtype, f"promotion to {dtype}")
        return (prims.astype if dtype.is_float8 else prims.convert)(value.node, dtype)
    if not holds(dtype, value):
        raise DTypeError._here(f"{value} does not fit in {dtype}", "Use astype to widen the tensor.")
    return prims.const(value, shape, dtype)


def held(number: Number) -> Node:
    """A Python number in the 64 bits that a weak tensor has."""
    return converted(number, dtypes.float64 if isinstance(number, float) else common_dtype([number]))


def as_node(value: Any) -> Node:
    """The node of anything tensor-like. Python numbers become float32, int64 or bool."""
    if not is_weak(value):
        return value.node
    return promote(value)[0]


def as_tensor(value: Any) -> Tensor:
    return Tensor(as_node(value)) if is_weak(value) else value


def promote(*values: Any) -> list[Node]:
    """The values in their common dtype, each with its own shape."""
    operands = [operand(value) for value in values]
    dtype = common_dtype(operands)
    return [converted(value, dtype) for value in operands]


def describe(node: Node) -> str:
    """A value's type and where it came from."""
    while node.op == "convert":
        node = node.args[0]
    origin = f"argument {node['name']}" if node.op == "input" else f"from line {node.location.line}"
    return f"{node.type}  ({origin})"


def same_size(a: Size, b: Size, problem: str, nodes: Sequence[Node], *advice: str) -> Size:
    """Requires two sizes of `nodes` to be equal, and gives the simpler."""
    if a != b:
        labels = ["left: ", "right:"] if len(nodes) == 2 else [f"operand {i + 1}:" for i in range(len(nodes))]
        sides = [f"{label} {describe(node)}" for label, node in zip(labels, nodes)]
        trace.need(a, "==", b, f"{problem}, but {a} is not {b}", *sides, *advice)
    return b if isinstance(b, int) else a


def _is_clamped_one(size: Size) -> bool:
    """Whether this is `min(1, N)`, the size of `x[:1]` and `x[-1:]`, which counts as a literal 1."""
    return isinstance(size, sizes.Sym) and size.kind == "min" and 1 in size.operands


def broadcast(x: Node, shape: Shape) -> Node:
    """`x` broadcast to `shape`, whose sizes have been checked against its own."""
    own = list(x.shape)
    for axis, wanted in enumerate(shape[len(shape) - x.ndim :]):
        if own[axis] != wanted and _is_clamped_one(own[axis]):
            problem = f"an empty slice of an axis cannot broadcast to {wanted}"
            if _is_clamped_one(wanted):  # both may be empty
                trace.need(wanted, "<=", own[axis], problem)
                x, own[axis] = prims.slice_axis(x, axis, 0, wanted), wanted
            else:
                trace.need(own[axis], "==", 1, problem)
                own[axis] = 1
    return prims.reshape(prims.broadcast(prims.reshape(x, own), shape), shape)


def broadcast_shapes(nodes: Sequence[Node], what: str) -> Shape:
    result: list[Size] = [1] * max((node.ndim for node in nodes), default=0)
    for node in nodes:
        for axis, size in enumerate(node.shape, len(result) - node.ndim):
            if result[axis] == 1 or (size != 1 and _is_clamped_one(result[axis])):
                result[axis] = size
            elif size != 1 and not _is_clamped_one(size):
                problem = f"{what} needs sizes that are equal or the literal 1"
                result[axis] = same_size(result[axis], size, problem, nodes)
    return tuple(result)


def stretch(x: Node, shape: Shape, what: str) -> Node:
    """`x` broadcast to exactly `shape`."""
    problem = f"{what} cannot broadcast {x.type} to [{', '.join(map(str, shape))}]"
    if x.ndim > len(shape):
        raise ShapeError._here(f"{problem}, which has fewer axes")
    for size, wanted in zip(x.shape[::-1], shape[::-1]):
        if size != 1 and not _is_clamped_one(size):
            trace.need(size, "==", wanted, f"{problem}: {size} is not {wanted}")
    return broadcast(x, shape)


def fit(value: Any, shape: Shape, dtype: DType, what: str) -> Node:
    """`value` as it is stored in a tensor of this shape and dtype, whose kind must be able to hold it."""
    value = operand(value)
    if not can_hold(dtype, kind_of(value)):
        given = value.dtype if isinstance(value, Tensor) else repr(value)
        raise DTypeError._here(f"{what} cannot put {given} in a tensor of {dtype}", "Use astype first.")
    return stretch(converted(value, dtype, shape), shape, what)


def need_kind(x: Node, kinds: Sequence[str], what: str) -> Node:
    need_arithmetic(x.dtype, what)
    if x.dtype.kind not in kinds:
        raise DTypeError._here(
            f"{what} takes {' or '.join(kinds)} tensors, not {describe(x)}", "Use astype first."
        )
    return x


def need_rank(x: Node, least: int, what: str) -> Node:
    if x.ndim < least:
        raise ShapeError._here(f"{what} needs at least {least} axes, not {describe(x)}")
    return x


def in_dtype(x: Tensor, dtype: DType) -> Tensor:
    """Unlike `astype`, it does not round to 16 bits."""
    return Tensor(converted(x, dtype))


def as_float(value: Any) -> Tensor:
    """Integers and bools become float32, as in torch."""
    x = as_tensor(value)
    need_arithmetic(x.dtype, "this operation")
    return x if x.dtype.is_float else in_dtype(x, dtypes.float32)


def counting(shape: Shape, axis: int) -> Tensor:
    """Each element's index along `axis`, shaped to broadcast against `shape`."""
    return Tensor(prims.reshape(prims.iota(shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1))))
