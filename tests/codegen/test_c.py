"""The C output under each compiler and instruction set, and on aarch64 under emulation."""

import ctypes
import math
import mmap
import platform
import shutil
import subprocess

import pytest
import torch
from comparing import assert_close, sample

import tdsl
from tdsl import compiler
from tdsl.codegen.c import AVX2, AVX512, HEADERS, PORTABLE
from tdsl.runtime import choose, cpu
from tdsl.runtime.backend import Resources

EDGES = [
    0.0,
    -0.0,
    1e-40,
    6e-8,
    3e-5,
    0.3,
    -1.5,
    2049.0,
    65519.0,
    65520.0,
    88.5,
    -103.0,
    1e9,
    math.inf,
    math.nan,
]


def everything(xp, x, h, w, n):
    """Each load, store, conversion and cross-lane operation that instruction sets spell differently."""

    def cast(x, name):
        return x.to(getattr(torch, name)) if xp is torch else x.astype(name)

    wide = cast(h, "float64" if xp is torch else "float32")
    return {
        "functions": [f(x) for f in (xp.exp, xp.log, xp.tanh, xp.erf, xp.sin, xp.sqrt, xp.floor, xp.round)],
        "narrowed": [cast(x, "float16"), cast(x, "bfloat16"), cast(cast(x, "float16"), "float32"), x > 1],
        "product": wide @ w.T,
        "double": cast(w, "float64") @ cast(w, "float64").T,
        "across": [xp.cumsum(wide, axis=1), xp.argmax(wide, axis=1), wide.sum(0)],
        "moved": [h.T * 2, xp.concat([h[:, ::2], h[:, :7]], axis=1), h[n % 19], w[:, 1::2] * 2],
        "whole": [cast(w * scale, "int64") for scale in (64, 2.0**31, 2.0**50)],
        "integers": [n // 3, n * n, cast(n, "int64") << 40 < 0],
    }


def check_everything():
    x, h, w, n = (
        torch.tensor(EDGES * 3),
        sample(19, 37, dtype=torch.float16),
        sample(21, 37),
        sample(35, dtype=torch.int8),
    )
    found = tdsl.jit(lambda *args: everything(tdsl, *args))(x, h, w, n)
    expected = everything(torch, x.double(), h, w.double(), n.long())
    expected["integers"][1] = n * n
    for name in found:
        for actual, wanted in zip(*map(tdsl.tree_leaves, (found[name], expected[name])), strict=True):
            if name == "narrowed":
                torch.testing.assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True)
            else:
                assert_close(actual, wanted, name)


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """The compiler is no part of a binary's key, so each test needs a cache to itself."""
    monkeypatch.setenv("TDSL_CACHE_DIR", str(tmp_path))


class CompileOnly(cpu.CpuBackend):
    def load(self, variant, files):
        raise InterruptedError


@pytest.mark.parametrize("name", ["gcc", "clang"])
@pytest.mark.parametrize("instructions", [AVX512, AVX2, PORTABLE], ids=lambda instructions: instructions.name)
def test_each_path_is_right_or_at_least_compiles(name, instructions, own_cache, monkeypatch):
    if not shutil.which(name) or (instructions.flags and platform.machine() != "x86_64"):
        pytest.skip(f"needs {name}, and an x86 one for the x86 paths")
    monkeypatch.setenv("CC", name)
    runs = instructions in cpu.host_instruction_sets()
    backend = (cpu.CpuBackend if runs else CompileOnly)(instructions)
    monkeypatch.setattr(choose, "backend_for_device", lambda *_: backend)
    if runs:
        check_everything()
    else:
        with pytest.raises(InterruptedError):
            check_everything()


class Emulated(cpu.CpuBackend):
    """Builds each kernel into an aarch64 program that reads its buffers, runs, and writes them out."""

    together, chains = 1, False

    def __init__(self, folder):
        super().__init__(PORTABLE)
        self.folder = folder

    def compile(self, variant):
        return {"source": self.source(variant.launch).encode()}

    def load(self, variant, files):
        return EmulatedBinary(variant.launch, files["source"].decode(), self.folder / "program")


class EmulatedBinary:
    resources, scratch_bytes = Resources(), 0

    def __init__(self, launch, source, path):
        self.launch, self.source, self.path = launch, source, path

    def bind(self, programs, sizes, extents, threads):
        counts = [extent * buffer.dtype.itemsize for extent, buffer in zip(extents, self.launch.buffers)]
        starts = [sum(counts[:n]) for n in range(len(counts))]
        main = f"""
            #include <stdio.h>
            static char data[{sum(counts)}], scratch[1 << 22] __attribute__((aligned(64)));
            int main(void) {{
              i64 call[] = {{0, (i64)tdsl_programs, 0, 1, 1, {", ".join(map(str, [programs, *sizes]))}}};
              if (!fread(data, sizeof data, 1, stdin)) return 1;
              tdsl_run((void *)call, scratch, {", ".join(f"(void *)(data + {start})" for start in starts)});
              return !fwrite(data, sizeof data, 1, stdout);
            }}"""

        def run(context, *addresses):
            build = [
                "aarch64-linux-gnu-gcc",
                *cpu.FLAGS,
                f"-I{HEADERS}",
                "-static",
                "-xc",
                "-",
                "-lm",
                "-o",
                self.path,
            ]
            subprocess.run(build, input=(self.source + main).encode(), check=True)
            before = b"".join(map(ctypes.string_at, addresses, counts))
            after = subprocess.run(
                ["qemu-aarch64", self.path], input=before, capture_output=True, check=True
            ).stdout
            for address, start, count in zip(addresses, starts, counts):
                ctypes.memmove(address, after[start : start + count], count)

        return run


@pytest.mark.skipif(
    not all(map(shutil.which, ["aarch64-linux-gnu-gcc", "qemu-aarch64"])),
    reason="needs a cross compiler and qemu",
)
def test_the_portable_path_is_right_on_aarch64(own_cache, monkeypatch, tmp_path):
    monkeypatch.setattr(choose, "backend_for_device", lambda *_: Emulated(tmp_path))
    check_everything()


def test_names_and_source_lines_stay_text(tmp_path, own_cache):
    path = tmp_path / 'we*ird "é" ??\\.py'
    path.write_text(
        "def switch(int, größe, W, scratch):\n"
        '    free = int * 2  # */ #error broken out /* ??/ ünï "quoted" \\\n'
        "    return free + größe * W + scratch + len('*/ 1 /*')  # \\\n",
        encoding="utf-8",
    )
    scope = {}
    exec(compile(path.read_text(encoding="utf-8"), str(path), "exec"), scope)
    spec = tdsl.int64[tdsl.dim("register")]
    function, x = tdsl.jit(scope["switch"], specs=[spec] * 4), torch.arange(3)
    assert function(x, x, x, x).tolist() == [7, 11, 17]
    assert "#error broken out" in function.lower(x, x, x, x).kernels[0].source


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.float64])
def test_masked_loads_stay_off_the_pages_around_a_tensor(dtype):
    page = mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, 3 * page), dtype=torch.uint8)
    for start in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), page, 0) == 0
    x = memory[page : 2 * page].view(dtype).fill_(3)
    padded = tdsl.jit(lambda x: tdsl.pad(x, [(21, 19)]))(x)
    assert padded.equal(torch.nn.functional.pad(x, (21, 19)))
    for start in (0, 1):
        pairs = tdsl.jit(lambda x, start=start: tdsl.pad(x, [(20, 19)])[start::2])(x)
        assert pairs.equal(torch.nn.functional.pad(x, (20, 19))[start::2])


def test_threads_change_no_bit_of_the_result():
    x, w, before = sample(300, 200), sample(200, 300), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(tdsl.jit(lambda x, w: tdsl.nn.softmax(x @ w, -1))(x, w))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
    assert_close(results[0], (x.double() @ w.double()).softmax(-1), roundings=10)


def test_without_a_compiler_calls_run_on_numpy_after_one_warning(own_cache, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    compiler._warn_of_no_compiler.cache_clear()
    x = torch.tensor([2048.0, 1.0], dtype=torch.float16)
    with pytest.warns(UserWarning, match="Install gcc or clang"):
        assert tdsl.jit(lambda x: x + 1 - x)(x).tolist() == [1, 1]
    assert tdsl.jit(lambda x: x.sum() - 2040)(x).item() == 9


def test_a_compiler_that_fails_is_a_compile_error(own_cache, monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(tdsl.CompileError, match="false could not compile"):
        tdsl.jit(lambda x: x + 41)(torch.ones(3))
