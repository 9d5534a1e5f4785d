"""Element types, and the `dtype[sizes]` notation for specs."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from typing import Any, Literal, Union

import ml_dtypes
import numpy as np
import torch


class _Annotation:
    def __or__(self, other: Any) -> Any:
        """So that `spec | None` is an annotation too."""
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__


@dataclass(frozen=True)
class Spec(_Annotation):
    """`dtype[sizes]` as the user wrote it; a dtype of None admits any float."""

    dtype: DType | None
    sizes: tuple[Any, ...]

    def __repr__(self) -> str:
        sizes = ", ".join("..." if size is ... else str(size) for size in self.sizes)
        return f"{self.dtype or 'floating'}[{sizes}]"


@dataclass(frozen=True, eq=False)
class DType(_Annotation):
    """There is one instance of each, so `is` compares them."""

    name: str
    kind: Literal["bool", "int", "float"]
    numpy: np.dtype[Any]
    torch: torch.dtype

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> builtins.bool:
        return self.kind == "float"

    @property
    def is_narrow(self) -> builtins.bool:
        """Whether this is a format for storage, whose arithmetic happens in float32."""
        return self.is_float and self.itemsize < 4

    @property
    def is_byte(self) -> builtins.bool:
        """Whether it is a number of 8 bits."""
        return self.itemsize == 1 and self.kind != "bool"

    @property
    def is_float8(self) -> builtins.bool:
        """Whether `astype` is its only arithmetic. Kernels hold such a value as its bits."""
        return self.is_float and self.itemsize == 1

    @property
    def on_tensor_cores(self) -> builtins.bool:
        """Whether a GPU's matrix instructions take it as it is."""
        return self.is_byte or self.is_narrow

    def __getitem__(self, sizes: Any) -> Spec:
        return Spec(self, sizes if isinstance(sizes, tuple) else (sizes,))

    def __eq__(self, other: object) -> builtins.bool:
        """torch's and NumPy's count too, or `x.dtype == torch.float16` would silently be false."""
        return self is other or (isinstance(other, torch.dtype | np.dtype | type) and self is lookup(other))

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # pickle and deepcopy find the module's own instance


bool = DType("bool", "bool", np.dtype(np.bool_), torch.bool)
int8 = DType("int8", "int", np.dtype(np.int8), torch.int8)
uint8 = DType("uint8", "int", np.dtype(np.uint8), torch.uint8)
int16 = DType("int16", "int", np.dtype(np.int16), torch.int16)
int32 = DType("int32", "int", np.dtype(np.int32), torch.int32)
int64 = DType("int64", "int", np.dtype(np.int64), torch.int64)
float8_e4m3fn = DType("float8_e4m3fn", "float", np.dtype(ml_dtypes.float8_e4m3fn), torch.float8_e4m3fn)
float8_e5m2 = DType("float8_e5m2", "float", np.dtype(ml_dtypes.float8_e5m2), torch.float8_e5m2)
float16 = DType("float16", "float", np.dtype(np.float16), torch.float16)
bfloat16 = DType("bfloat16", "float", np.dtype(ml_dtypes.bfloat16), torch.bfloat16)
float32 = DType("float32", "float", np.dtype(np.float32), torch.float32)
float64 = DType("float64", "float", np.dtype(np.float64), torch.float64)

ALL = (
    bool,
    int8,
    uint8,
    int16,
    int32,
    int64,
    float16,
    bfloat16,
    float32,
    float64,
    float8_e4m3fn,
    float8_e5m2,
)
#: The signed integer of each width in bytes.
INTEGERS = {dtype.itemsize: dtype for dtype in (int8, int16, int32, int64)}
#: torch and NumPy exchange these as integers.
_NOT_IN_NUMPY = (bfloat16, float8_e4m3fn, float8_e5m2)
_SPELLINGS: dict[Any, DType] = {key: d for d in ALL for key in (d, d.name, d.torch)}


def lookup(spelling: Any) -> DType | None:
    """The dtype for one of ours, torch's or NumPy's (in either byte order), or for its name."""
    if isinstance(spelling, DType | str | torch.dtype):
        return _SPELLINGS.get(spelling)
    if isinstance(spelling, np.dtype | type):
        try:
            return _SPELLINGS.get(np.dtype(spelling).name)
        except TypeError:
            return None
    return None


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` happens."""
    return float32 if dtype.is_narrow else dtype


def cast(values: Any, dtype: DType) -> np.ndarray:
    """`values` as an array of `dtype`, itself if it is one. To 8 bits they round as torch's do."""
    values = np.asarray(values)
    if not dtype.is_float8 or values.dtype == dtype.numpy:
        return values.astype(dtype.numpy, copy=False)
    with np.errstate(all="ignore"):
        single = values.astype(np.float32)
        inside = np.clip(single, -448, 448) if dtype is float8_e4m3fn else single
        bits = inside.astype(dtype.numpy).view(np.uint8)
    return np.where(np.isnan(single), bits | 0x7F, bits).view(dtype.numpy)


def rounded(number: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(cast(float(number), dtype))


def to_torch(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory where torch can, else copies it."""
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W", "E"])
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):  # on an axis of size 1
        array = array.copy()
    for dtype in _NOT_IN_NUMPY:
        if array.dtype == dtype.numpy:
            return torch.from_numpy(array.view(INTEGERS[dtype.itemsize].numpy)).view(dtype.torch)
    return torch.from_numpy(array)


def to_numpy(value: Any) -> np.ndarray:
    """A tensor, an array or a number as an array."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    for dtype in _NOT_IN_NUMPY:
        if value.dtype is dtype.torch:
            return value.detach().view(INTEGERS[dtype.itemsize].torch).numpy(force=True).view(dtype.numpy)
    return value.numpy(force=True)
