"""Compiling with no GPU, launching on the emulator, and the interpreter's checks."""

import importlib
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from tiles import K, M, N, builder, compiled, interpret, matmul, softmax

import tdsl
from tdsl.codegen.target import gpu_target
from tdsl.ir import dtypes
from tdsl.ir.errors import CompileError
from tdsl.ir.tile import Barrier, Buffer
from tdsl.runtime import interpreter
from tdsl.runtime.backend import Variant
from tdsl.runtime.triton import TritonBackend, internals

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("cuda:80", "mma.sync"), ("cuda:90", "wgmma"), ("cuda:100", "tcgen05.mma"), ("hip:gfx942", "v_mfma")],
)
def test_a_float16_matmul_compiles_to_tensor_cores(target, instruction):
    resources = compiled(matmul(stages=3), target, aligned=True).resources
    assert instruction in resources.asm
    assert 16 < resources.registers < 256 and resources.spill_bytes == 0 and resources.shared_bytes > 0


def test_only_the_aligned_variant_loads_128_bits_at_once():
    launch = softmax(1, 1024)
    assert "ld.global.v4" in compiled(launch, aligned=True).resources.asm
    assert "ld.global.v4" not in compiled(launch).resources.asm


@pytest.mark.parametrize(("count", "load"), [(2, "b32"), (4, "v2.b32"), (8, "v4.b32")])
def test_interleaved_slices_are_one_wide_load(count, load):
    def mix(x):
        return sum(x[:, n::count] * (n + 1) for n in range(count))

    x = torch.arange(5 * 3072).remainder(31).reshape(5, 3072).half()
    function = tdsl.jit(mix, backend="interpret")
    assert function(x).equal(mix(x))
    plan = function.lower(x, target="cuda:90")
    assert plan.kernels[0].source.count("tl.load") == 1
    assert set(re.findall(r"ld\.global[.\w]*", plan.compile()[0].asm)) == {f"ld.global.{load}"}


def test_spills_are_reported():
    assert compiled(matmul(tiles=(128, 128, 16), warps=1), "cuda:80", aligned=True).resources.spill_bytes > 0


def test_too_much_shared_memory_is_refused():
    with pytest.raises(CompileError, match=r"needs \d+ bytes of shared memory, but cuda:86 has 101376"):
        compiled(matmul(tiles=(64, 64, 128), stages=6), "cuda:86", aligned=True)


def test_a_kernel_that_triton_rejects_is_a_compile_error():
    with pytest.raises(CompileError, match="could not compile kernel softmax for cuda:90"):
        compiled(softmax(columns=24))


def test_kept_files_launch_with_no_compiler_on_their_own_device(emulate, monkeypatch):
    backend = TritonBackend(gpu_target("cuda:90"), torch.device("cuda", 1))
    variant = Variant(matmul(tiles=(32, 32, 16), warps=2))
    files = backend.compile(variant)
    monkeypatch.setattr(internals(), "compile_kernel", None)
    a, b, out = torch.ones(40, 5).half(), torch.ones(5, 70).half(), torch.zeros(40, 70)
    addresses = [x.data_ptr() for x in (a, b, out)]
    with emulate(devices=2) as gpu:
        binary = backend.load(variant, files)
        assert gpu.loaded == []
        binary.bind(0, [0, 70, 5], [0, 350, 0], 1)(backend.stream(), *addresses)
        for _ in range(2):
            binary.bind(6, [40, 70, 5], [200, 350, 2800], 1)(backend.stream(), *addresses)
    assert gpu.loaded == ["matmul_kernel"] and len(gpu.launched) == 2
    assert gpu.cuda.current_device() == 0 and gpu.cuda.contexts == {1}
    seen = gpu.launched[0]
    assert (seen.grid, seen.stream, seen.device, seen.warps) == ((6, 1, 1), 1, 1, 2)
    assert seen.arguments[:6] == (*addresses, 40, 70, 5)
    assert (out == 5).all()


def test_kept_files_reach_amds_launcher(monkeypatch):
    """There is no emulator for it, so this driver only takes notes."""
    binary, driver = compiled(matmul(tiles=(32, 32, 16), warps=2), "hip:gfx942"), mock.MagicMock()
    driver.utils.load_binary.return_value = None, "function", 0, 0, 1024
    driver.get_device_interface().device_count.return_value = 1
    monkeypatch.setattr(internals(), "driver", lambda: driver)
    binary.bind(6, [40, 70, 5], [200, 350, 2800], 1)("stream", 16, 32, 48)
    driver.utils.load_binary.assert_called_once_with("matmul_kernel", binary.code, mock.ANY, 0)
    arguments = 6, 1, 1, "stream", "function", mock.ANY, None, None, None, 16, 32, 48, 40, 70, 5
    driver.launcher_cls.return_value.assert_called_once_with(*arguments)


def test_a_kernel_that_the_device_cannot_hold_is_a_compile_error(emulate):
    binary = compiled(softmax())
    with emulate(most_threads=64):
        with pytest.raises(CompileError, match="only 64 threads"):
            binary.bind(1, [1, 1], [1, 1], 1)
        with pytest.raises(CompileError, match="more than a GPU can launch"):
            binary.bind(2**31, [1, 1], [1, 1], 1)


def test_threads_may_compile_and_interpret_at_once():
    def work(number):
        if number % 2:
            return compiled(softmax(columns=16 << number)).resources.registers > 0
        out = np.zeros((64, 8), np.float32)
        interpret(softmax(), {"x": out + 1, "out": out}, {M: 64, N: 8})
        return (out == 0.125).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_the_interpreter_counts_loads():
    interpreter.loads.clear()
    ones = np.ones((20, 30), np.float16)
    arrays = {"a": ones, "b": ones.T.copy(), "out": np.zeros((20, 20), np.float32)}
    interpret(matmul(tiles=(16, 32, 16)), arrays, {M: 20, K: 30, N: 20})
    assert interpreter.loads == {"a": 32 * 30, "b": 2 * 600}  # rows past the end read the last one again


def copy(read, write, source="x", mode="set"):
    b = builder()
    i = b.axis("i", 8, 4)
    buffers = {name: Buffer(name, dtypes.float32, 8) for name in ("x", "out")}
    b.store(buffers["out"], write(i.index), b.load(buffers[source], read(i.index)), (i,), mode=mode)
    launch = b.finish("copy", (i,), list(buffers.values()), (), {})
    arrays = {"x": np.ones(8, np.float32), "out": np.zeros(8, np.float32)}
    interpret(launch, arrays)
    return arrays["out"]


@pytest.mark.parametrize(
    ("read", "write", "source", "message"),
    [
        (lambda i: i + 1, lambda i: i, "x", "reads element 8 of x, which has 8"),
        (lambda i: i, lambda i: i - 1, "x", "writes element -1 of out"),
        (lambda i: i, lambda i: i % 4, "x", "writes an element of out twice"),
        (lambda i: i, lambda i: i // 2, "x", "writes an element of out twice"),
        (lambda i: 7 - i, lambda i: i, "out", "that another program writes"),
        (lambda i: i % 4 + 4, lambda i: i, "out", "that another program reads"),
    ],
)
def test_the_interpreter_catches_stray_accesses_and_races(read, write, source, message):
    with pytest.raises(CompileError, match=message):
        copy(read, write, source)


def test_the_interpreter_allows_the_races_that_are_declared():
    assert copy(lambda i: i, lambda i: i % 2, mode="race").tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
    assert copy(lambda i: i, lambda i: i % 2, mode="add").tolist() == [4, 4, 0, 0, 0, 0, 0, 0]


def test_reading_back_a_store_needs_a_barrier():
    def reverse(barrier):
        b = builder()
        i, t = b.axis("i", 4, 4), b.axis("t", 1, 1)
        scratch, out = Buffer("scratch", dtypes.int64, 4), Buffer("out", dtypes.int64, 4)
        b.store(scratch, i.index, b.index(i.index), (i,))
        b.body += [Barrier()] * barrier
        b.loop(t, lambda _: b.store(out, i.index, b.load(scratch, 3 - i.index), (i,)) or ())
        arrays = {"scratch": np.zeros(4, np.int64), "out": np.zeros(4, np.int64)}
        interpret(b.finish("reverse", (), [scratch, out], (), {}), arrays)
        return arrays["out"].tolist()

    assert reverse(barrier=True) == [3, 2, 1, 0]
    with pytest.raises(CompileError, match="no barrier"):
        reverse(barrier=False)


@pytest.mark.parametrize(("target", "vendor"), [("cuda:90", "nvidia"), ("hip:gfx942", "amd")])
def test_kept_metadata_has_all_that_the_real_launcher_reads(target, vendor):
    module = importlib.import_module(f"triton.backends.{vendor}.driver")
    launcher = inspect.getsource(getattr(module, "CudaLauncher", None) or module.HIPLauncher)
    read = set(re.findall(r"\bmetadata\.(\w+)", launcher))
    assert read and read <= compiled(softmax(), target).metadata.keys()
