"""Hand-written kernels, each with one fault that the emulator must report, and mended, when it must not."""

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from emulator import Fault, Unsupported  # noqa: E402
from emulator.by_hand import launch  # noqa: E402

BARRIER, WARP_SYNC = "bar.sync 0;", "bar.warp.sync -1;"


def exchange(space, partner, between):
    """Each thread stores its number, and loads the one that differs from it in the bits `partner`."""
    place, kind = ("%own", "b64") if space == "global" else ("%mine", "b32")
    other = "%rd1" if space == "global" else "%r1"
    return f"""
        st.{space}.b32 [{place}], %thread; {between}
        xor.{kind} {other}, {place}, {4 * partner}; ld.{space}.b32 %r2, [{other}];"""


COPY = "cp.async.ca.shared.global [%mine], [%own], 4, 4; cp.async.commit_group;"
NEIGHBOUR = "xor.b32 %r1, %mine, 128; ld.shared.b32 %r2, [%r1];"
#: Fills 2 KiB of shared memory, which serves as both factors. The descriptor swizzles by 32 bytes.
FACTORS = """
    shl.b32 %r1, %thread, 4; mov.b32 %r2, 0x3C003C00; st.shared.v4.b32 [%r1], {%r2, %r2, %r2, %r2};
    mov.b64 %rd1, 0xC000001000010000;"""
PRODUCT = """
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r4, %r5, %r6, %r7}, %rd1, %rd1, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;"""
HELD_PRODUCT = PRODUCT.replace("%rd1, %rd1, 0, 1, 1, 0, 0", "{%r2, %r2, %r2, %r2}, %rd1, 0, 1, 1, 0")
WAIT = "wgmma.wait_group.sync.aligned 0;"

#: The report, and a kernel with {} where the faulty and the right versions differ.
CASES = {
    "past a buffer's end": ("out of bounds: 4 bytes at 512 in", "ld.global.b32 %r1, [%own+{}];", 4, 0),
    "before a buffer's start": ("out of bounds: 4 bytes at -4", "st.global.b32 [%own+{}], %thread;", -4, 0),
    "into the next buffer": ("out of bounds", "ld.global.b32 %r1, [{}];", "%data+512", "%next"),
    "past shared memory": ("out of bounds.*shared", "st.shared.b32 [%mine+{}], %thread;", 1540, 1536),
    "a misaligned vector": ("misaligned", "ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%data+{}];", 8, 16),
    "misaligned shared memory": ("misaligned", "st.shared.b32 [%mine+{}], %thread;", 2, 4),
    "shared memory never written": (
        "read of shared memory that was never written",
        "st.shared.{} [%mine], %thread; ld.shared.b32 %r1, [%mine];", "b16", "b32",
    ),
    "local memory never written": (
        "read of local memory that was never written",
        "st.local.b32 [stack+4], %thread; ld.local.b32 %r1, [stack+{}];", 0, 4,
    ),
    "warps in global memory": ("race in global.* warps", exchange("global", 32, "{}"), "", BARRIER),
    "warps in shared memory": ("race in shared.* warps", exchange("shared", 32, "{}"), WARP_SYNC, BARRIER),
    "lanes of a warp": ("race in shared memory between lanes", exchange("shared", 1, "{}"), "", WARP_SYNC),
    "lanes that have only shuffled": (
        "race in shared memory between lanes",
        exchange("shared", 1, "{}"), "shfl.sync.bfly.b32 %r3, %thread, 1, 31, -1;", WARP_SYNC,
    ),
    "a write after others read": (
        "race in global memory between warps of a block: read, then write",
        "ld.global.b32 %r1, [%data]; {} setp.eq.b32 %p1, %thread, 127; @%p1 st.global.b32 [%data], %r1;",
        WARP_SYNC, BARRIER,
    ),
    "a narrow write after a wide read": (
        "race in global memory",
        "ld.global.b32 %r1, [%own]; {} xor.b64 %rd1, %own, 131; st.global.b8 [%rd1], %r1;", "", BARRIER,
    ),
    "different values at once": ("race.*write, then write", "st.global.b32 [%data], {};", "%thread", 7),
    "an atomic beside a load": (
        "race.*atomic, then read",
        "atom.global.add.u32 %r1, [%data], 1; {} ld.global.b32 %r1, [%data];", "", BARRIER,
    ),
    "an atomic beside a load that is not relaxed": (
        "race.*atomic, then read",
        "atom.global.add.u32 %r1, [%data], 1; ld.global{}.b32 %r1, [%data];", "", ".gpu.relaxed",
    ),
    "a copy with no wait": (
        "before the wait for an asynchronous copy",
        COPY + "{} ld.shared.b32 %r1, [%mine];", BARRIER, "cp.async.wait_group 0;",
    ),
    "a wait for too few copies": (
        "before the wait for an asynchronous copy",
        COPY + "cp.async.commit_group; cp.async.wait_group {}; ld.shared.b32 %r1, [%mine];", 2, 1,
    ),
    "a copy's source overwritten before the wait": (
        "write of global memory before the wait for a copy",
        COPY + "{} st.global.b16 [%own+2], %thread;", BARRIER, "cp.async.wait_group 0;",
    ),
    "the source of another's copy, with the barrier before the wait": (
        "race in global memory between warps of a block: read, then write",
        COPY + BARRIER + "cp.async.wait_group 0; {} xor.b64 %rd1, %own, 128; st.global.b32 [%rd1], %thread;",
        "", BARRIER,
    ),
    "another's copy, with the barrier before the wait": (
        "race in shared memory between warps",
        COPY + BARRIER + "cp.async.wait_group 0; {}" + NEIGHBOUR, "", BARRIER,
    ),
    "a sum before its wait": (
        "%r4 is read before the wait for its wgmma",
        FACTORS + BARRIER + PRODUCT + "{} st.global.b32 [%own], %r4;", "", WAIT,
    ),
    "a moved sum before its wait": (
        "%r8 is read before the wait for its wgmma",
        FACTORS + BARRIER + PRODUCT + "mov.b32 %r8, %r4;"
        "wgmma.wait_group.sync.aligned {}; add.s32 %r9, %r8, 1;", 1, 0,
    ),
    "a factor overwritten before the wait": (
        "write of shared memory before the wait for a copy or a wgmma",
        FACTORS + BARRIER + PRODUCT + "{}" + BARRIER + "st.shared.b32 [%mine], %thread;", "", WAIT,
    ),
    "a factor's register overwritten before the wait": (
        "%r2 is written before the wait",
        FACTORS + BARRIER + HELD_PRODUCT + "{} add.s32 %r2, %r2, 1;", "", WAIT,
    ),
    "a factor with no barrier": ("race in shared memory", FACTORS + "{}" + PRODUCT + WAIT, "", BARRIER),
    "two different barriers": (
        "wait for ever",
        "setp.lt.u32 %p1, %thread, {}; @%p1 bra $other; bar.sync 0; ret; $other: bar.sync 0;", 32, 0,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_reported_and_its_mended_twin_is_not(name):
    report, body, faulty, right = CASES[name]
    assert launch(body.replace("{}", str(right))).shape == (128,)
    with pytest.raises(Fault, match=report):
        launch(body.replace("{}", str(faulty)))


@pytest.mark.parametrize("writer", [0, 1, 99])
def test_no_barrier_puts_blocks_in_order(writer):
    """The last of the blocks is in a later wave."""
    body = f"""
        ld.global.b32 %r1, [%own]; {BARRIER} mov.u32 %r2, %ctaid.x;
        setp.eq.b32 %p1, %r2, {writer}; @%p1 st.global.b32 [%own], %thread;"""
    launch(body, blocks=1)
    with pytest.raises(Fault, match="race in global memory between blocks"):
        launch(body, blocks=100)


@pytest.mark.parametrize("instruction", ["sin.approx.f32 %r1, %r2;", "ld.global.acquire.b32 %r1, [%own];"])
def test_an_unknown_instruction_is_an_error_even_if_it_never_runs(instruction):
    with pytest.raises(Unsupported, match="unknown instruction"):
        launch(f"ret; {instruction}")


@triton.jit
def shifted(x_ptr, out_ptr, count, SHIFT: tl.constexpr):
    i = tl.arange(0, 256)
    tl.store(out_ptr + i, tl.load(x_ptr + i + SHIFT, mask=i < count), mask=i < count)


def test_faults_in_triton_come_through_its_launcher_with_their_line(emulate):
    with emulate():
        x, out = torch.arange(201.0), torch.empty(256)
        shifted[(1,)](x, out, 200, 1)
        assert out[:200].equal(x[1:])
        with pytest.raises(
            Fault, match=rf"shifted, line {shifted.fn.__code__.co_firstlineno + 3}: .*out of bounds"
        ):
            shifted[(1,)](x, out, 201, 1)
        with pytest.raises(Fault, match="race in global memory"):
            shifted[(1,)](x, x, 200, 1)
        with pytest.raises(Fault, match="read of global memory that was never written"):
            shifted[(1,)](out, x, 200, 1)
        out[200] = 5  # the host's writes count too
        shifted[(1,)](out, x, 200, 1)
        np.testing.assert_array_equal(x[:200], [*range(2, 201), 5])
