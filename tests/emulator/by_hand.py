"""Runs a few lines of hand-written PTX."""

from __future__ import annotations

import numpy as np

from emulator.kernel import Kernel
from emulator.memory import Buffer

_TEMPLATE = """
.visible .entry by_hand(.param .u64 .ptr .global first, .param .u64 .ptr .global second) .reqntid 128 {
    .local .align 4 .b8 stack[16];
    .reg .pred %p<9>; .reg .b16 %rs<9>; .reg .b32 %r<16>, %thread, %mine;
    .reg .b64 %rd<9>, %data, %next, %own;
    ld.param.b64 %data, [first]; ld.param.b64 %next, [second];
    mov.u32 %thread, %tid.x; shl.b32 %mine, %thread, 2; mad.wide.u32 %own, %thread, 4, %data;
    BODY
    ret;
$L__func_end0:
}"""


def launch(body: str, words: np.ndarray | None = None, blocks: int = 1) -> np.ndarray:
    """Runs 128 threads, and gives the 128 `words` at `%data` afterwards. Another buffer follows, at `%next`.

    `%own` is the address of a thread's word there, and `%mine` of one in the 2 KiB of shared memory.
    """
    block = np.zeros(
        2048, np.uint8
    )  # aligned, so that flipping a bit of an address finds another thread's word
    memory = block[-block.ctypes.data % 1024 :][:1024].view(np.uint32 if words is None else words.dtype)
    memory[:128] = 0 if words is None else words
    buffers = {address: Buffer(address, 512) for address in (memory.ctypes.data, memory.ctypes.data + 512)}
    arguments = [address.to_bytes(8, "little") for address in buffers]
    Kernel(_TEMPLATE.replace("BODY", body)).launch((blocks, 1, 1), 2048, arguments, buffers)
    return memory[:128]
