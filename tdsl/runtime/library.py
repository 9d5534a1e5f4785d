"""The routines that library calls run through torch, on memory that the plan has placed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from tdsl.ir import Sizes
from tdsl.ir.errors import ShapeError
from tdsl.ir.kernel import LibraryCall
from tdsl.ir.primitives import DEEPEST_PRODUCT
from tdsl.ir.routines import Routine
from tdsl.ir.rules import Rules
from tdsl.ir.sizes import byte_count, evaluate
from tdsl.runtime import forks

#: A rule takes the arguments, the result to fill, and the node's parameters by name. `export` copies its
#: source, so it uses only torch. One that has a kernel behind it may decline, by returning a true value.
library_rule: Rules[Callable[..., Any]] = Rules("library", lambda primitive: primitive.library)
_SLOPPY_SUMS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_switching = forks.lock()


def bind(call: LibraryCall, sizes: Sizes, device: torch.device) -> Callable[..., Any]:
    """A function of the address of each view, or of its number if it goes by value."""
    routine = library_rule[call.node.primitive]
    params = call.node.map_sizes(lambda size: evaluate(size, sizes)).params

    @lru_cache(maxsize=768)  # the same addresses come again and again, and a view owns nothing
    @torch.inference_mode(False)  # or they could serve only such calls
    def tensor(position: int, address: int) -> torch.Tensor:
        place, *layout, offset = call.views[position]
        shape, strides = ([evaluate(size, sizes) for size in part] for part in layout)
        if 0 in shape:
            return torch.empty(shape, dtype=place.dtype.torch, device=device)
        memory = torch._C._construct_storage_from_data_pointer(address, device, byte_count([place], sizes))
        view = torch.empty(0, dtype=place.dtype.torch, device=device)
        return view.set_(memory, evaluate(offset, sizes), shape, strides)

    numbers = [view.memory.by_value for view in call.views]
    return lambda *given: routine(*[x if numbers[n] else tensor(n, x) for n, x in enumerate(given)], **params)


@library_rule("call_torch")
def _call_torch(*tensors: torch.Tensor, routine: Routine, types: Sequence[Any], sizes: Sequence[int]) -> None:
    for out, result in zip(tensors[-len(types) :], routine(tensors[: -len(types)], sizes), strict=True):
        if result.shape != out.shape:
            raise ShapeError._here(f"{routine} gave the shape {list(result.shape)}, not {list(out.shape)}")
        out.copy_(result.detach())


@library_rule("contract")
def _gemm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, tf32: bool) -> bool:
    flags = (torch.backends.cuda if a.is_cuda else torch.backends.mkldnn).matmul
    if a.itemsize == 4 and not tf32 and flags.fp32_precision not in ("none", "ieee"):
        return True  # the user has told torch to round float32 operands
    multiply, add_to = (torch.mm, torch.addmm) if a.ndim == 2 else (torch.bmm, torch.baddbmm)
    if a.dtype != out.dtype and not a.is_cuda:  # only cuBLAS writes the sums of 16-bit products as they are
        multiply(a.to(out.dtype), b.to(out.dtype), out=out)
    elif a.itemsize == 2:  # by default torch lets cuBLAS add partial sums in 16 bits
        cuda = torch.backends.cuda.matmul
        with _switching:
            raised = [name for name in _SLOPPY_SUMS if getattr(cuda, name)]
            try:
                for name in raised:
                    setattr(cuda, name, False)
                multiply(a, b, *[out.dtype] * (a.dtype != out.dtype), out=out)
            finally:
                for name in raised:
                    setattr(cuda, name, True)
    elif a.shape[-1] <= DEEPEST_PRODUCT:
        multiply(a, b, out=out)
    else:
        parts = zip(a.split(DEEPEST_PRODUCT, -1), b.split(DEEPEST_PRODUCT, -2))
        multiply(*next(parts), out=out)
        for left, right in parts:
            if a.is_cuda:
                add_to(out, left, right, out=out)
            else:  # for a small result, MKL would add each term to the total so far
                out += multiply(left, right)
    return False


# NumPy sorts integers with vectors, over ten times as fast as torch does, but in one thread. So these two
# leave the CPU to it, unless torch could keep more than 8 threads busy.
@library_rule("argsort")
def _argsort(x: torch.Tensor, out: torch.Tensor, descending: bool) -> None:
    length, count = x.shape[-1], out.shape[-1]
    alone = x.is_cpu and (torch.get_num_threads() <= 8 or x.numel() <= 8 * length)
    if not (alone and out.numel() and x.dtype in (torch.int32, torch.int64)) or descending:
        out.copy_(x.sort(stable=True, descending=descending).indices[..., :count])
        return
    keys, width = x.numpy(), length.bit_length()
    spare = 63 - width  # the bits that a key may have beside its place
    bits = max(int(keys.max()), ~int(keys.min())).bit_length() if 8 * x.itemsize > spare else 0
    lost = max(bits - spare, 0)
    places, pairs = torch.arange(length, device="cpu"), out if count == length else out.new_empty(x.shape)
    torch.bitwise_right_shift(x, lost, out=pairs)
    order = torch.add(places, pairs, alpha=1 << width, out=pairs).numpy()
    if length > max(128, 1.5 * count):
        order.partition(count)
        order = order[..., : count + 1]  # the further one shows a tie at the border
    order.sort()
    tied = lost and ((order[..., 1:] ^ order[..., :-1]) >> width == 0).any()
    if tied and ((keys ^ keys[..., :1]) & (1 << lost) - 1).any():  # the lost bits may decide
        out.copy_(x.sort(stable=True).indices[..., :count])
    else:
        torch.bitwise_and(torch.from_numpy(order[..., :count]), (1 << width) - 1, out=out)


@library_rule("least")
def _least(keys: torch.Tensor, out: torch.Tensor) -> None:
    length, count = keys.shape[-1], out.shape[-1]
    if keys.is_cpu and count and (torch.get_num_threads() <= 8 or keys.numel() <= 8 * length):
        rows = keys.numpy().copy()
        if length > max(128, 1.5 * count):
            rows.partition(count - 1)
            rows = rows[..., :count]
        rows.sort()
        out.numpy()[...] = rows[..., :count]
    else:
        out.copy_(keys.topk(count, largest=False).values)
