"""Whatever torch or NumPy passes, a kernel gets plain memory or there is a clear error."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import tdsl

N = tdsl.dim("N")
jit = functools.partial(tdsl.jit, tune="off")
WEIGHT = torch.tensor([3.0])


@jit
def affine(x: tdsl.float32[N]):
    return x * 2 + 1


class Tagged(torch.Tensor):
    """Only its Python methods are its own."""

    def data_ptr(self):
        return 0


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


class Metres(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


def shrunk(x, count):
    x.untyped_storage().resize_(count)
    return x


def misaligned():
    return torch.frombuffer(
        bytearray(b"\0" + np.arange(4, dtype="f").tobytes()), dtype=torch.float32, offset=1
    )


READABLE = {
    "zeros": (lambda: torch._efficientzerotensor(4), [0] * 4),
    "a slice of zeros": (lambda: torch._efficientzerotensor(5)[1:], [0] * 4),
    "negated": (lambda: torch._neg_view(torch.arange(4.0)), [0, -1, -2, -3]),
    "conjugated": (lambda: (torch.arange(4) * 1j).conj().imag, [0, -1, -2, -3]),
    "subclass": (lambda: torch.arange(4.0).as_subclass(Tagged), [0, 1, 2, 3]),
    "parameter": (lambda: torch.nn.Parameter(torch.arange(4.0), requires_grad=False), [0, 1, 2, 3]),
    "misaligned": (misaligned, [0, 1, 2, 3]),
}
UNREADABLE = {
    "freed": (lambda: shrunk(torch.ones(4), 0), "has no memory"),
    "shrunk": (lambda: shrunk(torch.ones(6)[2:], 20), "has no memory"),
    "shrunk, with strides": (lambda: shrunk(torch.ones(8)[::2], 24), "has no memory"),
    "functional": (lambda: torch._to_functional_tensor(torch.ones(4)), "has no memory"),
    "wrapper": (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), "Wrapper, not a dense tensor"),
    "masked": (lambda: np.ma.array(np.ones(4, "f"), mask=[0, 1, 0, 0]), "masked array"),
    "with units": (lambda: np.ones(4, "f").view(Metres), "arithmetic of its own"),
}


def uses(backend, device):
    """Ways for a value to reach a kernel. Each has made a call with a plain tensor."""
    box = [None]
    passed = jit(affine, backend=backend)
    reading = jit(lambda: box[0] + tdsl.asarray(box[0]) + 1, backend=backend)
    donated = jit(lambda x: x.at[:].set(x * 2 + 1), donate=0, backend=backend)

    def captured(x):
        box[0] = x
        return reading()

    for use in (found := (passed, captured, donated, passed.reference)):
        use(torch.ones(4, device=device))
    return found


@pytest.mark.parametrize("backend", ["cpu", "interpret", "numpy"])
def test_odd_tensors_give_their_values_or_an_error(backend, device):
    for use in uses(backend, device):
        for name, (make, values) in READABLE.items():
            for _ in range(2):
                assert use(make()).tolist() == [2 * x + 1 for x in values], name
        for make, message in UNREADABLE.values():
            with pytest.raises(tdsl.DTypeError, match=message):
                use(make())


def test_storage_that_is_freed_between_calls_is_noticed():
    weight, x = torch.ones(4), torch.ones(4, requires_grad=True)
    function = jit(lambda x: x * weight)
    y = function(x)
    shrunk(weight, 0)
    with pytest.raises(tdsl.DTypeError, match=r"the tensor captured at .* has no memory"):
        function(x)
    with pytest.raises(tdsl.DTypeError, match="saved for the backward has no memory"):
        y.sum().backward()
    shrunk(weight, 16).fill_(2)
    assert function(x).tolist() == [2] * 4


def test_array_subclasses_that_are_only_numbers_work(tmp_path):
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=(1, 2))
    mapped[:] = 1
    unmasked = np.ma.array(mapped, mask=False)
    function = jit(lambda x: x * x + 1, backend="numpy")
    for x in (mapped, np.ones((1, 2), "f").view(np.matrix), unmasked):
        assert function(x).tolist() == [[2, 2]]
    unmasked[0, 0] = np.ma.masked
    with pytest.raises(tdsl.DTypeError, match="masked array"):
        function(unmasked)


def test_odd_cotangents_give_their_values_or_an_error():
    x = torch.ones(4, requires_grad=True)
    y = affine(x)
    for make, values in [*READABLE.values(), (lambda: torch.ones(4).to_sparse(), [1] * 4)]:
        assert torch.autograd.grad(y, x, make(), retain_graph=True)[0].tolist() == [2 * v for v in values]
    assert torch.autograd.grad(torch.sgn(y).sum(), x, retain_graph=True)[0].tolist() == [0] * 4
    for cotangent, batched in ((shrunk(torch.ones(4), 0), False), (torch.eye(4), True)):
        with pytest.raises(tdsl.DTypeError, match="a gradient has no memory"):
            torch.autograd.grad(y, x, cotangent, retain_graph=True, is_grads_batched=batched)
    with pytest.raises(tdsl.TraceError, match="did not see"):
        make_fx(lambda g: torch.autograd.grad(y, x, g, retain_graph=True))(torch.ones(4))
    with FlopCounterMode(display=False):
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2] * 4


@jit
def mixed(x: tdsl.float32[N], rate):
    return tdsl.sin(x) * rate * WEIGHT + tdsl.asarray([1.0]) + np.ones(1, "f")


def expected(x, rate):
    return torch.sin(x) * rate * WEIGHT + 2


def test_tensors_without_data_give_results_without_data():
    mixed(torch.ones(4), 0.5)
    with FakeTensorMode():
        fake = torch.ones(4, requires_grad=True)
        y = mixed(fake, 0.5)
        assert torch.autograd.grad(y.sum(), fake)[0].shape == y.shape == tdsl.exp(fake).shape == (4,)
    assert type(affine(fake)) is type(fake)
    assert affine(torch.ones(3, device="meta")).is_meta
    with pytest.raises(tdsl.DTypeError, match="has no memory"):
        affine.reference(fake)
    torch.testing.assert_close(mixed(torch.ones(4), 0.5), expected(torch.ones(4), 0.5))


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}]
)
def test_make_fx_records_the_call_and_its_backward(options):
    def step(function, x):
        y = function(x, 0.5)
        return y, torch.autograd.grad(y.sum(), x)[0]

    x = torch.arange(7.0 if options.get("tracing_mode") == "symbolic" else 4.0).requires_grad_()
    mixed(example := torch.ones(4, requires_grad=True), 0.5)
    graph = make_fx(lambda x: step(mixed, x), **options)(example)
    torch.testing.assert_close(graph(x), step(expected, x))


def test_an_observing_mode_sees_one_operator_and_changes_nothing():
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    def second_derivative(function):
        (slope,) = torch.autograd.grad(function(x, 0.5).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.sum(), x)[0]

    seen, x, cache = [], torch.arange(4.0).requires_grad_(), torch.zeros(2)
    with Noting():
        assert affine(x.detach()).tolist() == [1, 3, 5, 7]
        assert seen.count("tdsl.call.default") == 1
        found = second_derivative(mixed)
        assert type(affine(np.ones(2, "f"))) is np.ndarray
        jit(lambda x: x.at[0].set(1), donate=0, backend="numpy")(cache)
    torch.testing.assert_close(found, second_derivative(expected))
    assert cache.tolist() == [1, 0]


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(2.0))

    @jit(backend="numpy")
    def scale(self, x: tdsl.float32[N]):
        return x * self.w

    def forward(self, x):
        return self.scale(x) + 1


def test_torch_export_keeps_the_parameters_as_parameters():
    module = Weighted()
    module(torch.ones(4))
    program = torch.export.export(module, (torch.ones(4),), dynamic_shapes=({0: torch.export.Dim("n")},))
    exported = program.module()
    exported.load_state_dict({"w": torch.tensor(5.0)}, assign=True)
    assert exported(torch.arange(3.0)).tolist() == [1, 6, 11]
    assert module(torch.ones(4)).tolist() == [3] * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("shape", [(), (2,)])
def test_torchs_other_tracers_are_refused_after_a_plain_call_too(shape):
    function, x = jit(lambda x: x + 1, backend="numpy"), torch.ones(shape)
    function(x)
    for transform in (torch.func.functionalize, lambda f: lambda x: torch.jit.trace(f, x)):
        with pytest.raises(tdsl.TraceError, match="do not work on a jitted function"):
            transform(lambda y: function(y))(x)


@pytest.mark.parametrize("change", [torch.Tensor.half, lambda x: x[:1].clone()])
def test_a_saved_tensor_that_comes_back_as_another_is_refused(change):
    cube, x = tdsl.jit(lambda x: x * x * x), torch.ones(4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(change, lambda packed: packed):
        hooked = cube(x)
    with pytest.raises(tdsl.DTypeError, match="another dtype or shape"):
        hooked.sum().backward()
    cube(x).sum().backward()
    assert x.grad.tolist() == [3] * 4
    y = cube(x).sum()
    x.data = change(x.data)
    with pytest.raises(tdsl.DTypeError, match="another dtype or shape"):
        y.backward()


def test_a_recorded_graph_refuses_tensors_that_its_kernels_would_misread():
    graph = make_fx(lambda x: tdsl.jit(lambda x: x * 2)(x))(torch.ones(4))
    assert graph(torch.arange(4.0)).tolist() == [0, 2, 4, 6]
    with pytest.raises(tdsl.DTypeError, match="recorded for"):
        graph(torch.ones(4).half())
    with pytest.raises(tdsl.ShapeError, match=r"needs the shape \(4,\)"):
        graph(torch.ones(1))


def test_running_out_of_memory_for_a_result_leaves_what_was_donated(monkeypatch):
    def step(weights, x):
        weights = weights + 1
        return weights, (x @ weights).sum(0)

    function, weights, x = tdsl.jit(step, donate="weights"), torch.zeros(4, 4), torch.ones(3, 4)
    room = mock.Mock(side_effect=torch._C._dynamo.guards._empty_strided_cpu)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", room)
    function(weights.clone(), x)
    room.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        function(weights, x)
    assert not weights.any()
