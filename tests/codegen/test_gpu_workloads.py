"""What the benchmark's programs compile to for a GPU, untuned. It is all read from the code, not timed."""

import functools
import re

import pytest
import torch

import tdsl
from benchmarks.workloads import WORKLOADS
from tdsl.codegen.target import gpu_target
from tdsl.codegen.triton import kernel_source
from tdsl.ir import dtypes
from tdsl.runtime import interpreter

pytest.importorskip("triton")

ROWS = {workload.name: workload for workload in WORKLOADS if workload.kind != "model"}
TARGETS = ["cuda:80", "cuda:90", "hip:gfx942"]
DTYPES = ["float16", "float32"]
#: Their rows do not begin at multiples of 16 bytes, or they pool windows, or a program's share of a step
#: is less than a vector for each thread.
UNALIGNED = re.compile("long rows|cross-entropy|convolution|gated")


@functools.cache
def program(name, dtype):
    workload = ROWS[name]
    with torch.device("meta"):
        arguments = workload.make(getattr(torch, dtype))
    specs = tdsl.tree_map(lambda x: dtypes.lookup(x.dtype)[tuple(x.shape)], arguments)
    return tdsl.jit(workload.tdsl, donate=workload.donate), specs


def lowered(name, dtype, target):
    function, specs = program(name, dtype)
    return function.lower(*specs, target=target)


def narrow_loads(kernel, ptx):
    """The large buffers that are read less than 16 bytes at a time, by each instruction's source line."""
    launch = kernel.launch
    sizes = dict(zip(kernel_source(launch).parameters, (b.size * b.dtype.itemsize for b in launch.buffers)))
    widths, line, in_asm = [], "", False
    for text in ptx.splitlines():
        in_asm = "begin inline asm" in text or (
            in_asm and "end inline asm" not in text
        )  # it counts its own lines
        if not in_asm and (place := re.match(r"\s*\.loc\s+1 (\d+)", text)):
            line = kernel.source.splitlines()[int(place[1]) - 1]
        elif load := re.search(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bf](\d+)\s", text):
            widths.append((line, int(load[1] or 1) * int(load[2]) // 8))
        elif copy := re.search(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+)", text):
            widths.append((line, int(copy[1], 16)))
    assert widths
    read = {
        re.search(r"tl\.load\(\W*(?:tl\.broadcast_to\()?(\w+)", line)[1]
        for line, width in widths
        if width < 16
    }
    return {name for name in read if sizes[name] >= max(sizes.values()) / 8}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ROWS)
def test_kernels_are_few_and_move_little(name, dtype):
    function, specs = program(name, dtype)
    graph = function.trace(*specs)
    least = sum(node.size * node.dtype.itemsize for node in (*graph.inputs, *graph.outputs))
    for target in TARGETS:
        plan = lowered(name, dtype, target)
        assert len(plan.kernels) <= ROWS[name].kernels, target
        assert ROWS[name].kind != "memory" or plan.bytes_moved <= 1.1 * least, target


@pytest.mark.parametrize(
    ("dtype", "target"), [*(("float16", t) for t in TARGETS), *(("float32", t) for t in TARGETS[:2])]
)
@pytest.mark.parametrize("name", ROWS)
def test_compiled_code_fits_loads_widely_and_uses_tensor_cores(name, dtype, target):
    plan = lowered(name, dtype, target)
    for kernel, resources in zip(plan.kernels, plan.compile()):
        assert resources.shared_bytes <= gpu_target(target).shared_bytes, kernel.name
        assert resources.spill_bytes == 0, kernel.name
        geometry = kernel.step.space.geometry
        for stage in getattr(geometry, "stages", [geometry] if hasattr(geometry, "runs") else []):
            rows = min(stage.count({}, "m"), stage.count({}, "n")) if stage.kernel.contraction else 0
            if dtype == "float16" and rows >= 16:
                hopper = "wgmma" if rows >= 64 else "mma"
                assert {"cuda:80": "mma.sync", "cuda:90": hopper}.get(target, "v_mfma") in resources.asm, (
                    kernel.name
                )
        if target.startswith("cuda") and not UNALIGNED.search(name):
            assert not narrow_loads(kernel, resources.asm), kernel.name


@pytest.mark.parametrize("name", ["bias + GELU", "softmax", "residual + RMS norm", "layer norm gradient"])
def test_a_row_that_fits_on_chip_is_loaded_once(name):
    with torch.device("meta"):
        shapes = [x.shape for x in ROWS[name].make(torch.float16)]
    arguments = [torch.randn(*(8, shape[-1])[-len(shape) :]).half() for shape in shapes]
    function = tdsl.jit(ROWS[name].tdsl, backend="interpret")
    interpreter.loads.clear()
    function(*arguments)
    matrices = [node for node in function.trace(*arguments).inputs if node.ndim == 2]
    assert [interpreter.loads[node["name"]] for node in matrices] == [node.size for node in matrices]
