"""The tensor that a traced function sees: its operators, its methods, and errors for foreign habits."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from tdsl.ir import DType, Node, dtypes
from tdsl.ir.errors import ShapeError, TraceError
from tdsl.lang import trace
from tdsl.lang.dims import wrap
from tdsl.lang.unsupported import no_attribute, spelling

_API_VERSIONS = (None, *(f"{year}.12" for year in range(2021, 2026)))


def _forward(name: str, reflected: bool = False) -> Any:
    """`tdsl.<name>` as a method."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        trace.current()
        return getattr(trace.hooks.language, name)(*((*args, self) if reflected else (self, *args)), **kwargs)

    method.__code__ = method.__code__.replace(co_name=name)
    return method


def _operators(name: str) -> tuple[Any, Any]:
    return _forward(name), _forward(name, reflected=True)


class Tensor:
    """A value in a function being traced. It has a shape and a dtype, but no data.

    A `weak` one stands for a Python number: it is 0-d, held in 64 bits, and takes the dtype of what it meets.
    """

    __slots__ = ("node", "weak")
    __array_priority__ = 100  # NumPy's operators defer to ours

    def __init__(self, node: Node, weak: bool = False) -> None:
        self.node, self.weak = node, weak
        running = trace.current()
        running.values += 1
        if node.ndim > trace.MAX_RANK:
            raise ShapeError._here(f"a tensor may have {trace.MAX_RANK} axes, not {node.ndim}")
        if running.values > trace.MAX_VALUES:
            raise TraceError._here(
                f"the function has more than {trace.MAX_VALUES:,} operations",
                "Python loops are unrolled. Write a long one with tdsl.scan.",
            )

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(wrap, self.node.shape))

    @property
    def dtype(self) -> DType:
        return dtypes.float32 if self.weak and self.node.dtype.is_float else self.node.dtype

    @property
    def ndim(self) -> int:
        return self.node.ndim

    @property
    def size(self) -> Any:
        return wrap(self.node.size)

    @property
    def T(self) -> Tensor:
        return trace.hooks.language.transpose(self)

    @property
    def mT(self) -> Tensor:
        return trace.hooks.language.matrix_transpose(self)

    @property
    def at(self) -> Any:
        """`x.at[index].set(v)` and `x.at[index].add(v)` give an updated copy."""
        return trace.hooks.language.indexing.Updater(self)

    def reshape(self, *shape: Any) -> Tensor:
        return trace.hooks.language.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        if len(axes) == 2 and (self.ndim != 2 or axes in ((0, 1), (-2, -1), (0, -1), (-2, 1))):
            raise TraceError._here(
                f"transpose takes the new order of all axes, as in NumPy, so {axes} does not swap two",
                f"Write tdsl.swapaxes(x, {axes[0]}, {axes[1]}), or x.mT for the last two.",
            )
        return trace.hooks.language.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    astype = _forward("astype")
    sum, prod, mean, var, std = map(_forward, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_forward, ("max", "min", "argmax", "argmin"))
    any, all, cumsum = map(_forward, ("any", "all", "cumsum"))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")
    __neg__, __pos__, __abs__, __invert__ = map(_forward, ("negative", "positive", "abs", "bitwise_invert"))
    __hash__ = object.__hash__

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in _API_VERSIONS:
            raise TraceError._here(
                f"{api_version!r} is not a version of the array API standard that tdsl knows"
            )
        return sys.modules["tdsl"]

    def __getitem__(self, index: Any) -> Tensor:
        return trace.hooks.language.indexing.getitem(self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TraceError._here("tensors never change", "Write x = x.at[index].set(value).")

    def __len__(self) -> int:
        if not self.ndim:
            raise ShapeError._here("a 0-d tensor has no length and no rows")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"Tensor({self.node.type})"

    def __format__(self, style: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self

    def __bool__(self) -> NoReturn:
        raise TraceError._here(
            "Python cannot branch on a tensor, whose value is not known when the function is traced",
            "Use tdsl.where or tdsl.cond to choose, tdsl.require to assert, and & | ~ for and, or, not.",
            ""
            if self.ndim
            else "A float argument is a tensor too; a float that the function captures is not.",
        )

    def _no_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError._here(
            f"Python needs the value of a tensor ({self.node.type}), which is not known when it is traced",
            "Use tdsl's functions on it, not those of math or NumPy; tdsl.asarray(a)[i] indexes an array.",
        )

    __float__ = __index__ = __round__ = __array__ = _no_value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes torch offer its calls on these to the mode that is active while a function is traced."""
        trace.current()
        return NotImplemented

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_attribute("a tensor", name, spelling(name))
