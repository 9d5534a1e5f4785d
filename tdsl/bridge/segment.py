"""The kernels that run between two library calls, as a function that torch's graph can call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from tdsl.autotune.budget import spending
from tdsl.bridge.collecting import without_full_collections
from tdsl.bridge.spending import Purse, work_of
from tdsl.compiler import Program
from tdsl.function import arrays
from tdsl.ir import Graph, Shape, Sizes, Sym, dtypes, sizes
from tdsl.ir.errors import CheckError, DTypeError, ShapeError
from tdsl.runtime.counts import Counts
from tdsl.runtime.launcher import dense_strides
from tdsl.runtime.settings import Settings

_MOST_BOUND = 4096
_CONVOLUTIONS = frozenset({"convolution", "convolution_backward"})
_FUNCTION = """
def kernels({names}):
    key = ({key})
    if {first_is_fake}:
        return segment._fake(key)
    try:
        plain = {plain}
    except RuntimeError:
        plain = False
    if not plain:
        ({tensors}) = [arrays.dense(x, segment.device) for x in ({tensors})]
    try:
        return (bound.get(key) or segment._bind(key))({given})
    except CheckError as error:
        raise as_torch(error) from None
"""


class BadIndex(CheckError, IndexError, RuntimeError):
    """Caught by whatever would catch eager's."""


def _as_torch(error: CheckError) -> BadIndex:
    failure = BadIndex(str(error))
    failure.location = error.location
    return failure


@dataclass(frozen=True)
class Compiling:
    settings: Settings
    checks: bool
    #: None follows torch's own switches.
    tf32: bool | None
    purse: Purse = field(default_factory=Purse)
    counts: Counts = field(default_factory=Counts)


class Arranged(NamedTuple):
    """How torch wants a result, which our kernels store with its axes in `order`."""

    order: Sequence[int]
    #: None leaves them dense.
    strides: Shape | None


def _may_round() -> tuple[bool, bool]:
    """Whether torch would give TF32 to matrix products, and to convolutions."""
    cuda = torch.backends
    return cuda.cuda.matmul.fp32_precision == "tf32", cuda.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


class Segment:
    """A call takes the graph's inputs, and then the value of each of `symbols`."""

    def __init__(
        self,
        graph: Graph,
        name: str,
        device: torch.device,
        how: Compiling,
        results: Sequence[Arranged],
        donated: tuple[int, ...],
        doubted: Sequence[int],
    ) -> None:
        """The inputs at `doubted` come from library calls or were saved, so no guard has seen them."""
        self.graph, self.name, self.device, self.how = graph, name, device, how
        self._results, self._donated, self._doubted = results, donated, doubted
        #: The segments of the same graph, in order.
        self.siblings: Sequence[Segment] = [self]
        self._bound: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self.program = functools.cache(self._program)
        strides = (stride for result in results for stride in result.strides or ())
        self.symbols: list[Sym] = sorted(sizes.symbols(*graph.symbols, *strides), key=str)

    def _program(self, products: bool = False, convolutions: bool = False) -> Program:
        """The two flags say which contractions may use TF32."""
        how = self.how

        def rounds(via: str) -> bool:
            return convolutions if via in _CONVOLUTIONS else products

        tf32 = bool(how.tf32) or (rounds if products or convolutions else False)
        options: dict[str, Any] = {
            "checks": how.checks,
            "tf32": tf32,
            "donated": self._donated,
            "as_torch": True,
        }
        return Program(self.graph, self.name, how.settings, how.counts, **options)

    def function(self) -> Callable[..., Any]:
        """As quick as it can be, since a tiny function's call is mostly this."""
        inputs = self.graph.inputs
        names = [f"x{n}" for n in range(len(inputs) + len(self.symbols))]
        given = [
            f"{'float' if x.dtype.is_float else 'int'}({name})" if x.by_value else name
            for x, name in zip(inputs, names)
        ]
        tensors = {name: n for n, name in enumerate(names[: len(inputs)]) if not inputs[n].by_value}
        key = [*names[len(inputs) :], *(f"x{n}.shape, x{n}.dtype" for n in self._doubted)]
        products = (x for x in self.graph.nodes if x.primitive.contraction or x.op == "convolve")
        if (
            self.how.tf32 is None
            and arrays.on_gpu(self.device)
            and any(x.dtype is dtypes.float32 for x in products)
        ):
            key.append("*may_round()")
        source = _FUNCTION.format(
            names=", ".join(names),
            tensors="".join(f"{name}, " for name in tensors),
            plain=" and ".join(self._condition(*pair) for pair in tensors.items()) or "True",
            first_is_fake=f"type({next(iter(tensors), None)}) is Fake",
            key="".join(f"{part}, " for part in key),
            given=", ".join(given),
        )
        scope: dict[str, Any] = {
            "segment": self,
            "bound": self._bound,
            "may_round": _may_round,
            "__name__": __name__,
        }
        scope |= {"arrays": arrays, "CheckError": CheckError, "as_torch": _as_torch, "Fake": FakeTensor}
        exec(compile(source, "<tdsl segment>", "exec"), scope)
        return scope["kernels"]

    def _condition(self, name: str, n: int) -> str:
        """Dynamo has guarded all of the others but their memory."""
        itemsize = self.graph.inputs[n].dtype.itemsize
        if n in self._doubted:
            return arrays.plain_condition(name, self.device, itemsize)
        alignment = arrays.alignment(self.device, itemsize)
        return f"{name}.is_contiguous() and (start := {name}.data_ptr()) and not start % {alignment}"

    def _fake(self, key: tuple[Any, ...]) -> list[torch.Tensor]:
        values = dict(zip(self.symbols, key))
        results = [
            torch.empty(_evaluated(node.shape, values), dtype=node.dtype.torch, device=self.device)
            for node in self.graph.outputs
        ]
        for n, change in self._changes(values):
            results[n] = change(results[n])
        return results

    def _changes(self, values: Sizes) -> list[tuple[int, Callable[[Any], Any]]]:
        return [
            (n, change)
            for n, (node, result) in enumerate(zip(self.graph.outputs, self._results))
            if (change := _arranging(_evaluated(node.shape, values), result, values))
        ]

    @functools.cached_property
    def work(self) -> int:
        return work_of(self.graph)

    @without_full_collections()
    def _bind(self, key: tuple[Any, ...]) -> Callable[..., Any]:
        """The key has the symbols' values, each doubted input's shape and dtype, and perhaps TF32's flags."""
        values, rest = dict(zip(self.symbols, key)), iter(key[len(self.symbols) :])
        for node in (self.graph.inputs[n] for n in self._doubted):
            found = tuple(next(rest)), next(rest)
            if found != (wanted := (_evaluated(node.shape, values), node.dtype.torch)):
                raise (ShapeError if found[0] != wanted[0] else DTypeError)(
                    f"{node['name']} has the shape and dtype {found}, but was traced with {wanted}",
                    "A saved tensor must come back as it was, and an operator agree with its fake form.",
                    at=node.location,
                )
        left = self.siblings[self.siblings.index(self) :]
        with spending(self.how.purse.budget(self.work / sum(x.work for x in left) if left[1:] else 1)):
            run = self.program(*rest).bind(values, self.device)
        changes = self._changes(values)

        def arranged(*inputs: Any) -> Any:
            results = list(run(*inputs))
            for n, change in changes:
                results[n] = change(results[n])
            return results

        if len(self._bound) >= _MOST_BOUND:
            self._bound.clear()
        bound = self._bound[key] = arranged if changes else run
        return bound


def _evaluated(shape: Shape, values: Sizes) -> tuple[int, ...]:
    return tuple(sizes.evaluate(size, values) for size in shape)


def _arranging(stored: tuple[int, ...], result: Arranged, values: Sizes) -> Callable[[Any], Any] | None:
    """What gives a stored result the shape and the strides of eager's, if it needs anything."""
    back = sorted(range(len(stored)), key=result.order.__getitem__)
    own = dense_strides(stored)
    shape, dense = (tuple(row[axis] for axis in back) for row in (stored, own))
    strides = dense if result.strides is None else _evaluated(result.strides, values)
    if (shape, strides) == (stored, own):
        return None
    if 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, dense, strides)):
        return lambda x: x.as_strided_(shape, strides)  # a view could not be changed in place later
    once = [size if stride else 1 for size, stride in zip(shape, strides)]
    return lambda x: (
        x.new_empty_strided(once, strides).copy_(x.as_strided_(once, dense)).as_strided_(shape, strides)
    )
