"""Loops that do nothing but multiply and add, or read, on torch's threads: what no kernel can beat."""

import ctypes
import functools
import subprocess
import tempfile

import torch

from tdsl.codegen.c import HEADERS
from tdsl.runtime import cpu

#: Twelve independent chains, so that no unit waits; and four streams, fetched ahead.
_SOURCE = """
#include "tdsl.h"
#define TWELVE(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define BEGIN(n) , sum##n = splat_f(n)
#define STEP(n) sum##n = fma_f(x, x, sum##n);
#define ADD(n) + sum##n
void multiply_and_add(const i64 *sizes, char *scratch, const argument *arguments, i64 first, i64 end) {
  i64 steps = sizes[0] * (end - first);
  vf x = splat_f(1.0f / steps) TWELVE(BEGIN);
  while (steps--) { TWELVE(STEP) }
  x = x TWELVE(ADD);
  __asm__ volatile("" : : "m"(x));
}
void read_all(const i64 *sizes, char *scratch, const argument *arguments, i64 first, i64 end) {
  const i64 count = sizes[1] * (end - first) / sizeof(vi) / 4;
  const vi *data = (const vi *)(sizes[0] + sizes[1] * first);
  vi seen = {0};
  for (i64 n = 0; n < count; n++)
    UNROLLED for (int stream = 0; stream < 4; stream++) {
      __builtin_prefetch((const char *)(data + stream * count + n) + 2048, 0, 2);
      seen |= data[stream * count + n];
    }
  __asm__ volatile("" : : "m"(seen));
}
void on_each_thread(const struct call *call) { run_call(call, 0, 0); }
"""


@functools.cache
def _library():
    flags = [*cpu.FLAGS, *cpu.host_instruction_sets()[0].flags, f"-I{HEADERS}", "-shared", "-xc", "-"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*cpu.find_compiler(), *flags, "-o", f"{folder}/limits.so"]
        subprocess.run(command, input=_SOURCE.encode(), check=True)
        return ctypes.CDLL(f"{folder}/limits.so")


def _on_each_thread(name, *sizes):
    library, threads = _library(), torch.get_num_threads()
    call = cpu.words(
        ctypes.addressof(cpu._openmp), cpu.address(library, name), 0, threads, 1, threads, *sizes
    )
    return lambda: library.on_each_thread(call)


def multiplying(steps=10**6):
    """A call, and its count of operations."""
    lanes = cpu.host_instruction_sets()[0].width * torch.get_num_threads()
    return _on_each_thread("multiply_and_add", steps), 2 * 12 * lanes * steps


def reading(count):
    """A call that reads so many bytes."""
    each = count // torch.get_num_threads() // 256 * 256
    data = torch.ones(count, dtype=torch.uint8)
    read = _on_each_thread("read_all", data.data_ptr(), each)
    return lambda data=data: read()
