"""The Triton printer: what its kernels compute on the interpreter, and that the compiler takes them."""

import ast
import itertools
import linecache
import math
import subprocess
import sys

import numpy as np
import pytest
from tiles import K, M, N, builder, compiled, interpret, matmul, softmax

from tdsl.codegen.triton import print_triton
from tdsl.ir import dtypes, sizes
from tdsl.ir.elementwise import ELEMENTWISE
from tdsl.ir.location import Location
from tdsl.ir.tile import Buffer

pytest.importorskip("triton")

ARITHMETIC = [dtype for dtype in dtypes.ALL if not dtype.is_narrow]


def awkward(dtype):
    if dtype.is_float:
        numbers = [
            0.0,
            -0.0,
            1,
            -1,
            0.5,
            2.5,
            -3.5,
            0.1,
            0.24,
            0.26,
            1e-5,
            7,
            -20,
            math.inf,
            -math.inf,
            math.nan,
        ]
        return np.array(numbers).astype(dtype.numpy)
    if dtype.kind == "bool":
        return np.array([False, True])
    limits = np.iinfo(dtype.numpy)
    return np.array([0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 64, limits.min, limits.max]).astype(dtype.numpy)


def mapped(count, inputs, results):
    """Runs `results(builder, *loaded inputs)`, a dict of values; gives the launch and their arrays."""
    b = builder()
    i = b.axis("i", count, 256)
    buffers = [Buffer(name, dtypes.lookup(x.dtype), count) for name, x in inputs.items()]
    outputs = {}
    for name, value in results(b, *(b.load(buffer, i.index) for buffer in buffers)).items():
        buffers.append(Buffer(name, value.dtype, count))
        b.store(buffers[-1], i.index, value, (i,))
        outputs[name] = np.zeros(count, value.dtype.numpy)
    launch = b.finish("map", (i,), buffers, (), {})
    interpret(launch, {**inputs, **outputs})
    return launch, outputs


def assert_same(got, expected, name):
    expected = np.broadcast_to(expected, got.shape).astype(got.dtype)
    if got.dtype.kind in "biu":
        return np.testing.assert_array_equal(got, expected, err_msg=name)
    tolerance = 4 * np.finfo(got.dtype).eps if got.dtype.itemsize > 2 else 0
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(got, expected, rtol=tolerance, err_msg=name)
    if not name.startswith(("maximum", "minimum")):  # which of two zeros they pick is open
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]), err_msg=name)


@pytest.mark.parametrize("dtype", ARITHMETIC, ids=str)
def test_every_elementwise_operation_has_numpys_meaning(dtype):
    x, y = (np.ascontiguousarray(grid).ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
    flags = np.arange(x.size) % 3 == 0
    number = {"float": 0.1, "int": 3, "bool": True}[dtype.kind]
    fixed = np.array(number, dtype.numpy)
    ops = [op for op, entry in ELEMENTWISE.items() if dtype.kind in entry.kinds]
    ops = [op for op in ops if op != "philox" or dtype is dtypes.int64]

    def cases(x, y, flags, fixed):
        for op in ops:
            arity, first = ELEMENTWISE[op].arity, flags if op == "where" else x
            yield op, op, (first, y, x, y)[:arity]
            if arity > 1:
                yield f"{op} by a constant", op, (first, fixed, y, fixed)[:arity]
            if arity == 2 and ELEMENTWISE[op].cost < 60:
                yield f"{op} of a constant", op, (fixed, y)

    def results(b, *loaded):
        return {name: b.op(op, *args) for name, op, args in cases(*loaded, b.const(number, dtype))}

    launch, outputs = mapped(x.size, {"x": x, "y": y, "flags": flags}, results)
    with np.errstate(all="ignore"):
        for name, op, args in cases(x, y, flags, fixed):
            assert_same(outputs[name], ELEMENTWISE[op].meaning(*args), name)
    for target in ("cuda:90", "hip:gfx942")[: 1 + dtype.is_float]:
        assert compiled(launch, target).resources.registers > 0


def test_conversions_and_constants_round_as_numpys_do():
    numbers = np.array([0, 1, 2.5, 3.999, 100.3, 127, 1 + 2**-8 + 2**-12, 1 + 3 * 2**-8])
    inputs = {str(dtype): numbers.astype(dtype.numpy) for dtype in dtypes.ALL}
    floats = [dtype for dtype in dtypes.ALL if dtype.is_float]
    constants = list(itertools.product((0.1, -0.0, 1e-40, 1e300, -math.inf, math.nan), floats))

    def results(b, *loaded):
        converted = {f"{x.dtype} to {to}": b.convert(x, to) for x in loaded for to in dtypes.ALL}
        return converted | {f"{number} as {dtype}": b.const(number, dtype) for number, dtype in constants}

    launch, outputs = mapped(numbers.size, inputs, results)
    for source, to in itertools.product(dtypes.ALL, repeat=2):
        expected = inputs[str(source)].astype(np.float64).astype(to.numpy)
        np.testing.assert_array_equal(outputs[f"{source} to {to}"], expected, err_msg=f"{source} to {to}")
    with np.errstate(all="ignore"):
        for number, dtype in constants:
            value = np.clip(number, -448, 448) if dtype is dtypes.float8_e4m3fn else number  # it saturates
            assert_same(outputs[f"{number} as {dtype}"], np.array(value).astype(dtype.numpy), str(number))
    for target in ("cuda:80", "cuda:90", "hip:gfx942"):
        assert compiled(launch, target).resources.registers > 0


@pytest.mark.parametrize("dtype", [dtypes.bool, dtypes.int8, dtypes.int64, dtypes.float32], ids=str)
def test_reductions_and_prefixes_ignore_the_tail_and_keep_nans(dtype):
    x = np.array([[-3, -1, -2, -5, -4], [9, 100, 7, 2, 3], [1, 0, 2, 1, 1]]).astype(dtype.numpy)
    if dtype.is_float:
        x[1, 1] = np.nan
    b = builder()
    m, n = b.axis("m", 3, 4), b.axis("n", 5, 8)
    buffers, expected = [Buffer("x", dtype, 15)], {}
    loaded = b.load(buffers[0], m.index * 5 + n.index)

    def check(name, value, offset, truth):
        expected[name] = np.asarray(truth).astype(dtype.numpy)
        buffers.append(Buffer(name, dtype, expected[name].size))
        b.store(buffers[-1], offset, value, value.axes)

    for kind in ("max", "min", "sum", "prod")[: 2 if dtype is dtypes.bool else 4]:
        check(f"{kind} of rows", b.reduce(kind, loaded, [n]), m.index, getattr(x, kind)(1))
        check(f"{kind} of all", b.reduce(kind, loaded, [m, n]), 0, getattr(x, kind)())
        if kind in ("sum", "prod"):
            check(
                f"running {kind}",
                b.prefix(kind, loaded, n),
                m.index * 5 + n.index,
                getattr(x, f"cum{kind}")(1),
            )
            check(f"{kind} of twos", b.reduce(kind, b.const(2, dtype), [n]), 0, {"sum": 10, "prod": 32}[kind])
    launch = b.finish("reduce", (), buffers, (), {})
    outputs = {name: np.zeros_like(truth) for name, truth in expected.items()}
    interpret(launch, {"x": x, **outputs})
    for name, truth in expected.items():
        np.testing.assert_array_equal(outputs[name], truth, err_msg=name)
    assert compiled(launch).resources.registers > 0


@pytest.mark.parametrize(("rows", "most"), [(1, 4096), (2, 4096), (1, 2**20), (4, 2**20)])
def test_a_streamed_softmax_reduces_once_after_each_loop(rows, most):
    x = np.random.default_rng(0).normal(size=(5, 70)).astype(np.float32) - 30
    out, launch = np.zeros_like(x), softmax(rows, most=most)
    interpret(launch, {"x": x, "out": out}, {M: 5, N: 70})
    np.testing.assert_allclose(
        out, np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True), 1e-5
    )
    loops = [node for node in ast.walk(ast.parse(print_triton(launch))) if isinstance(node, ast.For)]
    assert len(loops) == 3
    assert not any("tl.sum" in ast.unparse(loop) or "tl.reduce" in ast.unparse(loop) for loop in loops)
    assert ("mul.lo.s64" in compiled(launch).resources.asm) == (most > 4096)


@pytest.mark.parametrize(
    ("dtype", "transposed", "group"),
    [
        (dtypes.float16, "", 1),
        (dtypes.bfloat16, "ab", 2),
        (dtypes.float32, "o", 3),
        (dtypes.float64, "bo", 8),
    ],
)
def test_a_dot_is_right_in_any_layout_and_tile_order(dtype, transposed, group):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype(dtype.numpy) for shape in ((70, 19), (19, 40)))
    stored = {name: x.T.copy() if name in transposed else x for name, x in (("a", a), ("b", b))}
    out = np.zeros((40, 70) if "o" in transposed else (70, 40), dtypes.widened(dtype).numpy)
    launch = matmul(dtype, (16, 16, 16), transposed, group=group)
    interpret(launch, {**stored, "out": out}, {M: 70, K: 19, N: 40})
    np.testing.assert_array_equal(out.T if "o" in transposed else out, a.astype(float) @ b.astype(float))
    assert "tl.where" not in print_triton(launch)
    for target in ("cuda:90", "hip:gfx942"):
        assert compiled(launch, target).resources.registers > 0


@pytest.mark.parametrize(("tf32", "expected"), [(False, 1 + 2**-12), (True, 1)])
def test_float32_dots_use_tf32_only_when_asked(tf32, expected):
    launch = matmul(dtypes.float32, (32, 32, 32), tf32=tf32)
    a, out = np.full((32, 32), 1 + 2**-12, np.float32), np.zeros((32, 32), np.float32)
    interpret(launch, {"a": a, "b": np.eye(32, dtype=np.float32), "out": out}, {M: 32, N: 32, K: 32})
    assert (out == expected).all()
    assert ("tf32" in compiled(launch, "cuda:80").resources.asm) == tf32


def test_carries_change_all_at_once():
    b = builder()
    t, out = b.axis("t", N, 1), Buffer("out", dtypes.int64, N + 1)

    def step(carries):
        b.store(out, t.index, carries[0], ())
        return [carries[1], b.op("add", *carries)]

    last, _ = b.loop(t, step, [b.const(0, dtypes.int64), b.const(1, dtypes.int64)], [(), ()])
    b.store(out, N, last, ())
    launch, numbers = b.finish("fibonacci", (), [out], [N], {}), np.zeros(8, np.int64)
    interpret(launch, {"out": numbers}, {N: 7})
    assert numbers.tolist() == [0, 1, 1, 2, 3, 5, 8, 13]
    assert compiled(launch).resources.registers > 0


def test_index_arithmetic_floors_and_gathers_in_64_bits():
    b = builder()
    i = b.axis("i", 16, 16)
    names = ("where", "table", "quotient", "remainder", "gathered", "counts")
    buffers = {name: Buffer(name, dtypes.int64, 16) for name in names}
    at = b.as_index(b.load(buffers["where"], i.index))
    b.store(buffers["quotient"], i.index, b.index((i.index - 7) // N), (i,))
    b.store(buffers["remainder"], i.index, b.index(sizes.mod(i.index - 7, 3)), (i,))
    b.store(buffers["gathered"], i.index, b.load(buffers["table"], at, b.inside(at, 16)), (i,))
    b.store(buffers["counts"], at, b.const(1, dtypes.int64), (i,), b.inside(at, 16), "add")
    launch = b.finish("indices", (i,), list(buffers.values()), [N], {})
    arrays = {name: np.zeros(16, np.int64) for name in names}
    arrays["where"][:4], arrays["table"][:] = [2**32 + 1, -1, 16, 15], np.arange(16) + 100
    interpret(launch, arrays, {N: 4})
    assert arrays["quotient"].tolist() == [(n - 7) // 4 for n in range(16)]
    assert arrays["remainder"].tolist() == [(n - 7) % 3 for n in range(16)]
    assert arrays["gathered"].tolist() == [0, 0, 0, 115, *[100] * 12]
    assert arrays["counts"].tolist() == [12, *[0] * 14, 1]
    assert compiled(launch).resources.registers > 0


def test_a_number_passed_by_value_keeps_all_its_bits():
    b = builder()
    buffers = [Buffer("rate", dtypes.float64, 1, by_value=True), Buffer("out", dtypes.float64, 1)]
    b.store(buffers[1], 0, b.op("mul", b.load(buffers[0], 0), b.const(0.1, dtypes.float64)), ())
    launch, out = b.finish("scale", (), buffers, (), {}), np.zeros(1)
    interpret(launch, {"rate": 1 / 3, "out": out})
    assert out[0] == 1 / 3 * 0.1
    assert ".param .f64" in compiled(launch).resources.asm


@pytest.mark.parametrize(
    "name", ["tl", "for", "0", "größe", 'x"""\n\\', "", "maximum", "m", "BLOCK_N", "out_ptr"]
)
def test_users_names_and_lines_stay_text(name, monkeypatch):
    line = f"{name.strip()} = 1  # libdevice.x tanh(\\".replace("\n", "\r")
    monkeypatch.setitem(linecache.cache, "model.py", (0, None, [line], "model.py"))
    b = builder()
    b.location = Location("model.py", 1)
    size = sizes.symbol(name or "_", hi=100)
    m, source, out = (
        b.axis("m", size, 4),
        Buffer(name, dtypes.float32, size),
        Buffer("out", dtypes.float32, size),
    )
    doubled = b.op("add", *[b.load(source, m.index)] * 2)
    b.store(out, m.index, b.op("maximum", doubled, doubled), (m,))
    launch, y = b.finish(name, (m,), [source, out], [size], {}), np.zeros(5, np.float32)
    interpret(launch, {name: np.arange(5, dtype=np.float32), "out": y}, {size: 5})
    assert y.tolist() == [0, 2, 4, 6, 8]
    assert "# model.py:1: " in print_triton(launch)
    assert "import libdevice" not in print_triton(launch)


def test_anonymous_source_is_the_same_whatever_users_call_things():
    assert "logits_ptr" in print_triton(softmax(name="logits"))
    assert print_triton(softmax(name="logits"), anonymous=True) == print_triton(softmax(), anonymous=True)


def test_printing_does_not_import_triton():
    script = "import sys, tdsl.runtime.triton, tdsl.runtime.interpreter; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
