"""Hand-built tile programs, and a way to run one on NumPy arrays."""

import math

import numpy as np
import torch

from tdsl.codegen.builder import Builder
from tdsl.codegen.target import gpu_target
from tdsl.ir import dtypes, sizes
from tdsl.ir.tile import Buffer
from tdsl.runtime.backend import Variant
from tdsl.runtime.interpreter import InterpretBackend
from tdsl.runtime.triton import TritonBackend

M, N, K = (sizes.symbol(name) for name in "MNK")


def builder(most=4096):
    return Builder(dict.fromkeys((M, N, K), (0, most)))


def interpret(launch, arrays, values=None):
    """`arrays` holds, by buffer name, an array or a by-value number; `values` the sizes."""
    values, backend, variant = values or {}, InterpretBackend(), Variant(launch)
    given = [arrays[buffer.name] for buffer in launch.buffers]
    binary = backend.load(variant, backend.compile(variant))
    programs = sizes.evaluate(launch.programs, values)
    run = binary.bind(programs, [values[s] for s in launch.symbols], [np.size(x) for x in given], 1)
    run(None, *(x.ctypes.data if isinstance(x, np.ndarray) else x for x in given))


def compiled(launch, target="cuda:90", aligned=False):
    backend = TritonBackend(gpu_target(target), torch.device("cpu"))
    variant = Variant(launch, frozenset(range(len(launch.symbols) * aligned)))
    return backend.load(variant, backend.compile(variant))


def matmul(dtype=dtypes.float16, tiles=(64, 64, 32), transposed="", tf32=False, **options):
    """out = a @ b; each of "a", "b" and "o" in `transposed` is stored the other way round."""
    b = builder()
    order = "nmk" if "o" in transposed else "mkn"
    made = {x: b.axis(x, {"m": M, "n": N, "k": K}[x], tiles["mnk".index(x)]) for x in order}
    m, n, k = (made[x] for x in "mnk")
    wide = dtypes.widened(dtype)
    left, right, out = Buffer("a", dtype, M * K), Buffer("b", dtype, K * N), Buffer("out", wide, M * N)
    x = b.load(left, k.index * M + m.index if "a" in transposed else m.index * K + k.index)
    y = b.load(right, n.index * K + k.index if "b" in transposed else k.index * N + n.index)
    (acc,) = b.loop(k, lambda c: [b.product(x, y, c[0], [k], 16)], [b.const(0, wide)], [(m, n)])
    b.store(out, n.index * M + m.index if "o" in transposed else m.index * N + n.index, acc, (m, n))
    return b.finish("matmul", (m, n), (left, right, out), (M, N, K), options, tf32)


def softmax(rows=2, columns=32, most=4096, name="x"):
    """Over rows of any length, in three passes."""
    b = builder(most)
    m, n = b.axis("m", M, rows), b.axis("n", N, columns)
    source, out = Buffer(name, dtypes.float32, M * N), Buffer("out", dtypes.float32, M * N)
    x = b.load(source, m.index * N + n.index)

    def reduced(kind, op, value, start):
        def step(carries):
            return [b.op(op, carries[0], b.reduce(kind, value, [n]))]

        return b.loop(n, step, [b.const(start, dtypes.float32)], [(m,)])[0]

    e = b.op("exp", b.op("sub", x, reduced("max", "maximum", x, -math.inf)))
    y = b.op("div", e, reduced("sum", "add", e, 0))
    b.loop(n, lambda _: b.store(out, m.index * N + n.index, y, (m, n)) or ())
    return b.finish("softmax", (m,), (source, out), (M, N), {})
