"""`bitcast` and the 8-bit floats, bit for bit against torch."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from comparing import FLOATS, INTS, name_of, run, sample

import tdsl
from tdsl.ir import dtypes
from tdsl.testing.exported import run_exported
from tdsl.testing.verify import Expectation

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
N = tdsl.dim("N")
each_float8 = pytest.mark.parametrize("dtype", FLOAT8, ids=name_of)


@pytest.fixture(params=["numpy", "back end"])
def anywhere(request, backend):
    if request.param == "numpy" and backend != "cpu":
        pytest.skip("NumPy has been tried")
    return "numpy" if request.param == "numpy" else backend


def bits(x):
    return x.cpu().contiguous().view(torch.uint8)


def every(dtype):
    count = 256**dtype.itemsize
    return torch.arange(count).to(dtypes.INTEGERS[dtype.itemsize].torch).view(dtype)


def edges(dtype):
    """As float64: each value, each tie, their neighbours in both wide floats, and what is far outside."""
    values = every(dtype).double()
    values = values[values.isfinite()].unique()
    values = torch.cat([1.5 * values[:1], 2 * values[:1] - values[1], values])
    values = torch.cat([values, -values]).unique()
    points = torch.cat(
        [values, (values[1:] + values[:-1]) / 2, torch.tensor([0, 1e-40, 1e-46, 3e38]).double()]
    )
    sides = [
        x.nextafter(x + way).double() for x in (points, points.float()) for way in (-torch.inf, torch.inf)
    ]
    points = torch.cat([points, *sides, torch.tensor([1e300, torch.inf, torch.nan], dtype=torch.float64)])
    return torch.cat([points, -points])


def sources(dtype):
    whole = torch.cat([torch.arange(-600, 600), torch.tensor([30_000, 61_439, 61_440, -(2**31), 2**62])])
    narrow = [every(one) for one in (torch.float16, torch.bfloat16, *FLOAT8)]
    return [edges(dtype), edges(dtype).float(), *narrow, *(whole.to(one) for one in (*INTS, torch.bool))]


def assert_rounds_as_torch(dtype, backend, device, step=1):
    given = [x[::step].clone() if x.itemsize == 2 else x for x in sources(dtype)]
    for x, y in zip(
        given, run(lambda xs: [one.astype(dtype) for one in xs], given, backend=backend, device=device)
    ):
        signless = 0x80 * (
            x.double().isnan() & (x.dtype is not torch.float32)
        )  # a GPU's casts drop that sign
        assert y.dtype is dtype
        assert torch.equal(bits(y) | signless, bits(x.to(dtype)) | signless), x.dtype


def assert_widens_as_torch(dtype, backend, device):
    x, wider = every(dtype), [*FLOATS, torch.int32, torch.int64, torch.bool]
    for one, y in zip(
        wider, run(lambda x: [x.astype(to) for to in wider], x, backend=backend, device=device)
    ):
        y, wanted = y.cpu(), x.to(one)
        numbers = ~x.isnan() if one.is_floating_point else x.float().isfinite() | (one is torch.bool)
        assert torch.equal(bits(y[numbers]), bits(wanted[numbers])), one
        assert torch.equal(y.isnan(), wanted.isnan())


@each_float8
def test_every_edge_rounds_as_in_torch(dtype, anywhere, device):
    assert_rounds_as_torch(dtype, anywhere, device)


@each_float8
def test_every_value_widens_as_in_torch(dtype, anywhere, device):
    assert_widens_as_torch(dtype, anywhere, device)


@each_float8
@pytest.mark.parametrize("target", ["cuda:80", "cuda:90"])
def test_compiled_conversions_are_torchs(dtype, target, emulate):
    with emulate(target):
        assert_rounds_as_torch(dtype, "triton", "cpu", step=7)
        assert_widens_as_torch(dtype, "triton", "cpu")


@each_float8
def test_moving_keeps_every_bit(dtype, anywhere, device):
    def moved(xp, x, index, cat, put):
        many = cat([x[n::7] for n in range(7)])
        return (
            x.T,
            x[index],
            cat([x, x[:3]]),
            many,
            xp.where(index[:, None] > 5, x, x.T),
            put(x, index[:2], x[3]),
        )

    x, index = every(dtype).reshape(16, 16), torch.randperm(16, generator=torch.Generator().manual_seed(0))
    wanted = moved(torch, bits(x), index, torch.cat, lambda x, at, new: x.index_put((at,), new))
    ours = lambda x, index: moved(tdsl, x, index, tdsl.concat, lambda x, at, new: x.at[at].set(new))  # noqa: E731
    for got, want in zip(run(ours, x, index, backend=anywhere, device=device), wanted, strict=True):
        assert got.dtype is dtype and torch.equal(bits(got), want)


@each_float8
def test_what_is_put_in_8_bits_rounds_at_once(dtype, backend, device):
    def made(x, y):
        parts = (
            tdsl.full((2,), 0.3, dtype),
            tdsl.asarray([0.3, 500.0], dtype),
            tdsl.arange(19, 21, dtype=dtype),
        )
        parts += tdsl.pad(x[:1], (0, 1), constant_values=-0.3), x.at[:].set(y), x.at[0].set(1e6)
        return tdsl.stack(parts).astype(tdsl.float32), tdsl.where(y > 0, x, -0.0)

    x, y = torch.tensor([1.0, 2.0]).to(dtype), torch.tensor([0.7, -1e5])
    got, chosen = run(made, x, y, backend=backend, device=device)
    wanted = torch.tensor([[0.3, 0.3], [0.3, 500], [19, 20], [1, -0.3], [0.7, -1e5], [1e6, 2]])
    assert torch.equal(got.cpu(), wanted.to(dtype).float())
    assert torch.equal(bits(chosen), bits(torch.tensor([1, -0.0]).to(dtype)))


#: They take a tensor, and compute nothing from its values.
MOVING = """
    asarray broadcast_arrays clip conj empty_like expand_dims flip from_dlpack full full_like
    matrix_transpose meshgrid ones_like pad positive real repeat roll split stop_gradient take tile
    transpose tree_leaves tril triu unstack zeros_like
"""


def test_no_function_computes_on_8_bit_floats():
    functions = {name: getattr(module, name) for module in (tdsl, tdsl.nn) for name in module.__all__}
    operations = {name: function for name, function in functions.items() if hasattr(function, "__wrapped__")}
    accepted = set()

    def attempt(x):
        for (name, function), more in itertools.product(operations.items(), [(), (x,), (1,)]):
            with contextlib.suppress(tdsl.Error):
                results = tdsl.tree_leaves(function(x, *more))
                accepted.update(name for y in results if isinstance(y, tdsl.Tensor))
        return x

    tdsl.jit(attempt).trace(tdsl.float8_e5m2[4, 4])
    assert len(operations) > 150
    assert sorted(accepted - set(MOVING.split())) == []


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x + x,
        lambda x: x * 2.0,
        lambda x: x == x,
        lambda x: x @ x,
        lambda x: x @ x.astype(tdsl.float32),
        lambda x: x.sum(),
        lambda x: x.max(),
        lambda x: x.at[0].add(1.0),
        lambda x: tdsl.concat([x, x.astype(tdsl.float8_e5m2)]),
        lambda x: tdsl.zeros((4, 4)).at[0].set(x[0]),
        lambda x: tdsl.nn.conv1d(x[None], x[:, :, None]),
        lambda x: tdsl.nn.max_pool1d(x[None], 2),
        lambda x: tdsl.nn.layer_norm(x, 4),
        lambda x: tdsl.top_k(x, 2),
    ],
)
def test_arithmetic_on_8_bit_floats_is_an_error_that_names_astype(wrong):
    with pytest.raises(
        tdsl.DTypeError, match=r"(?s)test_bits.py:\d+.*float8_e4m3fn.*only arithmetic is astype"
    ):
        tdsl.jit(wrong).trace(tdsl.float8_e4m3fn[4, 4])


@each_float8
def test_finfo_is_torchs(dtype):
    ours, theirs = tdsl.finfo(dtype), torch.finfo(dtype)
    assert ours[:5] == (theirs.bits, theirs.eps, theirs.max, theirs.min, theirs.smallest_normal)


def test_numpy_arrays_of_8_bit_floats_go_in_and_out():
    x = np.array([1, 2, 300], dtypes.float8_e4m3fn.numpy)
    y = tdsl.jit(lambda x: (2 * x.astype(tdsl.float32)).astype(x.dtype))(x)
    assert y.dtype == x.dtype and y.astype(float).tolist() == [2, 4, 448]


def test_the_gradient_passes_straight_through_8_bits(backend, device):
    def loss(x):
        small = x.astype(tdsl.float8_e4m3fn)
        return (small.astype(tdsl.float32) * 0.3).sum() + (small[:1].astype(tdsl.float32) * 1000).sum()

    gradient = run(tdsl.grad(loss), sample(3), backend=backend, device=device)
    assert torch.allclose(gradient.cpu(), torch.tensor([1000.3, 0.3, 0.3]))


@tdsl.jit
def requantised(x: tdsl.float8_e4m3fn[N, 8], scale: tdsl.float32[8]):
    y = x.astype(tdsl.float32) * scale
    return y.astype(tdsl.float8_e4m3fn), y.astype(tdsl.float8_e5m2), y.sum(0), tdsl.bitcast(x, tdsl.int8)


def test_check_draws_8_bit_floats_and_notices_a_wrong_one():
    tdsl.testing.check(requantised, examples=12)
    x, scale = sample(5, 8).to(torch.float8_e4m3fn), sample(8)
    expectation = Expectation(requantised, (x, scale), {})
    results = [dtypes.to_numpy(y) for y in requantised(x, scale)]
    assert expectation.compare(results).unchecked == 0
    results[0].view(np.uint8)[2, 3] += 1
    with pytest.raises(tdsl.NumericsError):
        expectation.compare(results)


def test_the_audit_finds_what_saturates():
    (finding,) = tdsl.fp16.audit(lambda x: x.astype(tdsl.float8_e4m3fn), torch.tensor([1.0, 500.0]))
    assert finding.kind == "overflow" and "448" in finding.detail


def test_tuning_finds_no_fault_in_8_bit_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TDSL_CACHE_DIR", str(tmp_path))
    x, scale = sample(1 << 15, 8).to(torch.float8_e4m3fn), sample(8)
    tuned = requantised.with_options(tune="quick")
    assert torch.equal(bits(tuned(x, scale)[0]), bits((x.float() * scale).to(x.dtype)))
    assert tuned.cache_info().tunings > 0


@pytest.mark.parametrize("target", ["cuda:80", "cuda:90"])
def test_an_exported_module_takes_and_gives_8_bit_floats(target):
    x, scale = sample(5, 8).to(torch.float8_e4m3fn), sample(8)
    first, second, *_ = run_exported(
        requantised.lower(x, scale, target=target), (x, scale), interpreting=True
    )
    for y in (first, second):
        assert torch.equal(bits(y), bits((x.float() * scale).to(y.dtype)))


def test_bitcast_is_a_view_of_the_bytes_between_all_dtypes(anywhere, device):
    kinds = [*INTS, *FLOATS, *FLOAT8]
    pairs = list(itertools.product(kinds, kinds))
    data = torch.randint(256, (19, 8), generator=torch.Generator().manual_seed(0)).byte()
    data[:, 1::2] &= 0xBF  # so that no wider float is NaN

    def shaped(source, wanted):
        count = wanted.itemsize // source.itemsize
        return data.view(source).reshape(19, -1, count) if count > 1 else data.view(source)

    given = [shaped(*pair) for pair in pairs]
    cast = lambda xs: [tdsl.bitcast(x, wanted) for x, (_, wanted) in zip(xs, pairs)]  # noqa: E731
    for x, y, (source, wanted) in zip(given, run(cast, given, backend=anywhere, device=device), pairs):
        count = source.itemsize // wanted.itemsize
        assert y.shape == ((*x.shape, count) if count > 1 else x.shape if count else x.shape[:-1])
        assert y.dtype is wanted and torch.equal(bits(y).reshape(19, 8), data), (source, wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FLOAT8], ids=name_of)
def test_bitcast_keeps_the_bits_of_a_nan(dtype, backend, device):
    def both_ways(floats, whole):
        there = tdsl.bitcast(whole, dtype)
        return tdsl.bitcast(floats[::-1], whole.dtype), there[::-1], tdsl.bitcast(there[::-1], whole.dtype)

    floats = every(dtype)
    whole = floats.view(dtypes.INTEGERS[dtype.itemsize].torch)
    for y in run(both_ways, floats, whole, backend=backend, device=device):
        assert torch.equal(bits(y), bits(whole.flip(0)))


def test_bitcast_rounds_a_computed_value_and_has_no_gradient(backend, device):
    def f(x):
        same = tdsl.bitcast(tdsl.bitcast(x * 1.001, tdsl.int16), tdsl.float16)
        return same.astype(tdsl.float32).sum() + x.sum(), same.astype(tdsl.float32)

    x = sample(40, dtype=torch.float16)
    gradient, same = run(tdsl.grad(f, has_aux=True), x, backend=backend, device=device)
    assert torch.equal(same.cpu(), (x.float() * 1.001).half().float()) and bool((gradient == 1).all())


@pytest.mark.parametrize("count", [0, 1, 5])
def test_bitcast_takes_symbolic_sizes(count, backend, device):
    @tdsl.jit(backend=backend)
    def words(x: tdsl.uint8[N, tdsl.dim("W")]):
        return tdsl.bitcast(tdsl.bitcast(x, tdsl.int32), tdsl.int16)

    x = sample(count, 4, dtype=torch.uint8).to(device)
    assert words(x).tolist() == x.cpu().numpy().view(np.int16).tolist()
    with pytest.raises(tdsl.ShapeError, match="needs a last axis of size 4"):
        words(x[:, :3])


@pytest.mark.parametrize(
    "wrong, error, message",
    [
        (lambda x: tdsl.bitcast(x, tdsl.int32), tdsl.ShapeError, "needs a last axis of size 2"),
        (lambda x: tdsl.bitcast(x[0], tdsl.float64), tdsl.ShapeError, "needs a last axis of size 4"),
        (lambda x: tdsl.bitcast(x, tdsl.bool), tdsl.DTypeError, "bool"),
        (lambda x: tdsl.bitcast(x > 0, tdsl.uint8), tdsl.DTypeError, "bool"),
        (lambda x: tdsl.bitcast(x, "int4"), tdsl.DTypeError, "not a dtype"),
    ],
)
def test_a_wrong_bitcast_is_a_located_error(wrong, error, message):
    with pytest.raises(error, match=rf"(?s)test_bits.py:\d+.*{message}"):
        tdsl.jit(wrong).trace(tdsl.float16[3])
