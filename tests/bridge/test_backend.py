"""`torch.compile(backend="tdsl")` keeps what eager torch shows."""

import copy
import gc
import warnings

import pytest
import torch
from bridge.compiling import KEEPS_CHECKS, agrees, compiled, families, plan_of, shown
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tdsl

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")  # which Dynamo itself reads


def randn(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def convnet():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_network_trains(form, backend, device, full_precision):
    x = torch.randn(2, 3, 7, 7, device=device).to(memory_format=form).requires_grad_()
    agrees(convnet().to(device, memory_format=form), x, backend=backend, tolerance=1e-4)


def test_a_transformer_layer_trains(backend, device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, device=device)
    agrees(layer, randn(2, 5, 16, device=device), backend=backend, tolerance=1e-4)


def test_strided_arguments_are_read_where_they_lie(segments):
    def function(x, w, image, row):
        return x @ w + row, image.relu(), (x.T * 2).T

    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    args = torch.randn(4, 6), torch.randn(5, 6).T, image, torch.randn(5).expand(4, 5)
    function = compiled(eager := function, "cpu")
    assert_close(function(*args), eager(*args), check_stride=True)
    with torch.profiler.profile(acc_events=True) as profile:
        function(*args)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
    odd = torch.randn(4, 12)[:, ::2], *args[1:]
    assert_close(function(*odd), eager(*odd), check_stride=True)


def _changes_a_view(x, y):
    x[1:].mul_(2)
    y.T[0] += x[:, 0]
    return x.sum()


def _returns_views(x, y):
    z = x * y
    return x, x[1], x.T, z, z[:, 1:], z.view(-1), y.detach()


def _changes_a_shape(x, y):
    z = x + 1
    z.t_()
    return z.unsqueeze_(0), y.add_(1)


@pytest.mark.parametrize("function", [_changes_a_view, _returns_views, _changes_a_shape])
def test_mutation_and_aliasing(function):
    def sharing(results, tensors, _):
        places = [(x.untyped_storage().data_ptr(), x.storage_offset()) for x in (*results, *tensors)]
        return [([p for p, _ in places].index(place), offset) for place, offset in places]

    args = torch.randn(3, 3), torch.randn(3, 3)
    agrees(function, *args, using=(ours := compiled(function, "cpu")))
    assert sharing(*shown(ours, args)) == sharing(*shown(function, args))


def _changes_what_it_read(state, w):
    y = ((state + 1) * w).sin() + (w @ w.T + state).softmax(-1) @ w
    state.mul_(3)
    return y


def test_the_backward_sees_an_input_as_it_was_before_the_forward_changed_it():
    agrees(_changes_what_it_read, torch.randn(4, 4), randn(4, 4), tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:tdsl.*runs in torch")
def test_an_input_is_not_updated_under_a_view_that_torch_made():
    def function(x, index):
        old = torch.view_as_real(torch.view_as_complex(x)).flip(0)
        x[index] = 1.5
        return (x @ x.T) @ old

    agrees(function, torch.randn(4, 2), torch.tensor([1]), backend="cpu", strict=False)


@pytest.mark.parametrize(
    "pack, error", [(torch.Tensor.half, tdsl.DTypeError), (lambda x: x[:1], tdsl.ShapeError)]
)
def test_a_saved_tensor_that_comes_back_changed_is_refused(pack, error):
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        y = compiled(torch.sin)(randn(3))
    with pytest.raises(error, match="must come back as it was"):
        y.sum().backward()


def test_arguments_that_share_memory():
    def function(a, b):
        a.add_(1)
        return a.sum() * b

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_close(compiled(function, "cpu")(ours[:4], ours[2:]), function(theirs[:4], theirs[2:]))
    assert_close(ours, theirs)


def test_a_result_can_be_changed_in_place_and_is_no_other_result():
    first, second = compiled(lambda x: (x.T + 1, x.T + 1), "cpu")(x := randn(2, 3))
    first.mul_(3).sum().backward()
    assert_close((second, x.grad), (x.T + 1, torch.full_like(x, 3)))


#: Eager's backward does not read the first result of any of these.
UNSAVED = {
    "attention": lambda x, w: [(x @ x.mT).softmax(-1) @ x],
    "a product": lambda x, w: [y := x @ w, (y * 2).sin()],
    "a reshaped product": lambda x, w: [(y := x @ w).flatten(1), (y.mT * 2).sin()],
    "a matrix": lambda x, w: [y := x[0] @ w, (y * 2).sin()],
}


@pytest.mark.parametrize("name", UNSAVED)
def test_changing_a_result_in_place_leaves_the_gradient_right(name, backend, device):
    def with_residual(function):
        def call(x, w):
            y, *rest = function(x, w)
            y += x.mean()
            return y, rest

        return call

    args = randn(2, 5, 4, device=device), randn(4, 4, device=device)
    ours = with_residual(compiled(UNSAVED[name], backend))
    agrees(with_residual(UNSAVED[name]), *args, using=ours, tolerance=1e-4)


def test_a_result_that_eager_saves_is_stored_once_and_may_not_be_changed(segments):
    y = compiled(lambda x, w: (x @ w).tanh())(randn(3, 4), randn(4, 4))
    (forward,) = segments
    assert len(set(forward.graph.outputs)) == len(forward.graph.outputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


def test_a_cache_is_updated_in_place(backend, device, segments):
    def step(cache, place, new):
        cache.index_copy_(1, place, new * 2)
        return cache.sum(1)

    cache, new = torch.randn(2, 512, 4, device=device), torch.randn(2, 1, 4, device=device)
    agrees(step, cache, torch.tensor([3], device=device), new, backend=backend, tolerance=1e-4)
    assert plan_of(segments[0]).peak_bytes < cache.nbytes / 4


@pytest.mark.parametrize("dynamic, traces", [(True, 1), (None, 2)])
def test_a_new_size_is_not_traced_again(dynamic, traces, segments):
    def function(x, w):
        y = F.pad(x, (0, 0, 1, 0))[:, 2:] @ w
        return (y.flatten(0, 1).softmax(0) / x.shape[1] ** 0.5 + torch.arange(y.shape[-1])).repeat(2, 1)

    ours = compiled(function, "cpu", dynamic=dynamic)
    for batch, length in [(2, 5), (3, 8), (4, 13), (7, 6)]:
        agrees(function, randn(batch, length, 9), randn(9, 11), using=ours, tolerance=1e-4)
    assert len(segments) == 2 * traces


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x[:, ::4] * y,
        lambda x, y: x[:, ::4].expand(-1, 7) + y.sum(),
        lambda x, y: y.clone().copy_(x.unfold(1, 3, 4).sum(-1)),
        lambda x, y: F.avg_pool1d(x, 3) @ y[:1] + torch.where(y > 0, F.max_pool1d(x, 3), y),
    ],
)
def test_a_computed_size_of_one_broadcasts(function, backend, device):
    ours = compiled(function, backend, dynamic=True)
    for length, width in [(4, 5), (3, 6)]:
        agrees(function, randn(2, length, device=device), randn(2, width, device=device), using=ours)


def test_numbers_that_change_are_not_compiled_in(segments):
    ours = compiled(function := lambda x, a, n: x * a + n, "cpu")
    for a, n in [(0.5, 2), (0.25, 3), (0.1, -4), (3.0, -7), (7.0, 11)]:
        agrees(function, torch.randn(3), a, n, using=ours)
    assert len(segments) <= 3


def test_an_int_argument_can_be_a_size():
    ours = compiled(function := lambda x, n: F.pad(x, (0, n))[:, n:] * torch.arange(n, n + 6), dynamic=True)
    for n in (3, 4, 7):
        agrees(function, randn(2, 6), n, using=ours)
    ours = compiled(function := lambda x, n: x[n:] * x[n], dynamic=True)
    for n in (-2, -3, 2):
        agrees(function, randn(6), n, using=ours)


def test_autocast_is_no_farther_from_float64_than_eager(backend, device):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 32)).to(device)
    x = randn(16, 32, device=device)
    exact = shown(copy.deepcopy(model).double(), (x.double(),))
    with torch.autocast(device.type, torch.bfloat16):
        eager, ours = shown(model, (x,)), shown(compiled(model, backend), (x,))
    assert ours[0][0].dtype is torch.bfloat16
    for part in (0, 2):
        assert (ours[part][0] - exact[part][0]).norm() <= (eager[part][0] - exact[part][0]).norm()


def test_nan_to_num_catches_what_overflows_16_bits(backend, device):
    x = torch.tensor([300, -300, 2, torch.nan], device=device).half()
    agrees(lambda x: (x * x.abs()).nan_to_num(), x, backend=backend)


def test_random_operations_follow_the_seed_and_their_gradient_the_mask(backend, device):
    ours = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25), torch.randn_like(x)), backend)
    x = torch.ones(4, 500, requires_grad=True, device=device)
    torch.manual_seed(3)
    (a, b, noise), (c, *_) = ours(x), ours(x)
    torch.manual_seed(3)
    assert torch.equal(ours(x)[0], a) and not torch.equal(a, b) and not torch.equal(a, c)
    assert 0.2 < (a == 0).float().mean() < 0.3 and 0.9 < noise.std() < 1.1
    assert_close(torch.autograd.grad(a.sum(), x)[0], a)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(reentrant):
    ours = compiled(lambda x: checkpoint(lambda x: F.dropout(x.exp()), x, use_reentrant=reentrant))
    y = ours(x := randn(200))
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert 50 < y.count_nonzero() < 150


@pytest.mark.parametrize(
    "function", [lambda x, i: x[i], lambda x, i: F.embedding(i, x), lambda x, i: x.index_add(0, i, x[:1])]
)
def test_a_bad_index_is_an_error_that_names_its_line(function):
    with pytest.raises(IndexError, match=r"test_backend\.py:\d+") as caught:
        compiled(function, "cpu")(torch.ones(3, 2), torch.tensor([3]))
    assert isinstance(caught.value, tdsl.CheckError) and isinstance(caught.value, RuntimeError)


def test_on_a_gpu_no_call_waits_for_a_check(gpu, monkeypatch):
    asserted, x = [], torch.randn(3, 2, device=gpu.device)
    ours = compiled(lambda x, i: x[i], "triton")
    assert_close(ours(x, index := torch.tensor([2], device=gpu.device)), x[2:])
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "tolist", None)
        patch.setattr(torch, "_assert_async", lambda holds, message: asserted.append((bool(holds), message)))
        ours(x, index), ours(x, index + 1)
    assert [holds for holds, _ in asserted] == [True, False] and "out of range" in asserted[1][1]


def test_torchs_switches_decide_on_tf32(segments, monkeypatch):
    from tdsl.bridge.segment import _may_round

    compiled(lambda x, w: (x[0, 0] @ w[0, 0], F.conv2d(x, w)))(*torch.randn(2, 32, 32, 32, 32))

    def rounded():
        plan = segments[0].program(*_may_round()).plan({}, "cuda:90")
        return ["conv" in x.name for x in plan.kernels if x.launch.tf32 and "tl.dot" in x.source]

    assert rounded() == [True]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert rounded() == []
    torch.set_float32_matmul_precision("high")
    try:
        assert rounded() == [False]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_deterministic_algorithms_leave_racing_updates_to_torch():
    table, ids = randn(5, 3), torch.tensor([1, 1, 4])
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.warns(UserWarning, match="deterministic"):
            agrees(lambda table, ids: F.embedding(ids, table), table, ids, strict=False)
    finally:
        torch.use_deterministic_algorithms(False)


def _spectrum(x):
    return torch.fft.rfft(x.tanh()).abs().sum(-1) + x.mean(-1)


def test_a_library_call_warns_once_with_its_line(backend, device):
    ours = compiled(_spectrum, backend, strict=False)
    with pytest.warns(UserWarning, match="runs in torch") as caught:
        for length in (8, 6):
            agrees(_spectrum, torch.randn(3, length, device=device), using=ours)
    (warning,) = (x for x in caught if "fft_r2c" in str(x.message))
    assert (warning.filename, warning.lineno) == (__file__, _spectrum.__code__.co_firstlineno + 1)


@pytest.mark.parametrize("name, named", [("mutating operator", "tdsl_tests.bump"), ("two results", "mode")])
def test_the_warning_names_the_users_operator(name, named):
    with pytest.warns(UserWarning, match=f"tdsl: {named} runs in torch.*has no such operation"):
        compiled(OUTSIDE[name], strict=False)(torch.randn(3, 4))


def test_strict_makes_it_an_error():
    with pytest.raises(BackendCompilerFailed) as caught:
        compiled(_spectrum)(torch.randn(3, 8))
    assert isinstance(caught.value.inner_exception, tdsl.TraceError)
    assert "fft_r2c" in str(caught.value.inner_exception)


@torch.library.custom_op("tdsl_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("tdsl_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def _bumped(x):
    y = x.detach() * 2
    z = y + 1
    bump(y[1:])
    return y * z


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g * 2


def _selects(x):
    chosen = x[x > 0]
    return (chosen * 2).sum() + chosen.shape[0], x.nonzero() + 1


OUTSIDE = {
    "custom operator": lambda x: cube(x.T + 1).sin(),
    "mutating operator": _bumped,
    "autograd function": lambda x: Straight.apply(x * 3) * x,
    "sizes from values": _selects,
    "item": lambda x: x * (x.sum() + 1).item() + torch.full((2,), (x > 0).sum().item()).sum(),
    "two results": lambda x: [y * 2 for y in (x + 1).mode(0)],
    "linear algebra": lambda x: torch.linalg.inv(x @ x.T + torch.eye(3)) * 2,
    "complex": lambda x: torch.view_as_real(torch.view_as_complex((x * 2).view(3, 2, 2)) * 1j) + 1,
    "a jitted function": lambda x: _jitted(x + 1) * 2,
}
_jitted = tdsl.jit(lambda x: tdsl.tanh(x), backend="numpy")


@pytest.mark.filterwarnings("ignore:tdsl.*runs in torch")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", OUTSIDE)
def test_what_tdsl_lacks_runs_between_its_kernels(name, dynamic, segments):
    agrees(OUTSIDE[name], randn(3, 4), strict=False, dynamic=dynamic, tolerance=1e-4)
    assert families(segments)


@pytest.mark.filterwarnings("ignore:tdsl.*runs in torch")
@pytest.mark.skipif(not KEEPS_CHECKS, reason="torch drops the check")
def test_the_errors_of_a_library_call_are_torchs():
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(lambda x: torch.linalg.inv(x * 0) + 1, strict=False)(torch.eye(2))


def test_fake_tensors_give_fake_results():
    with torch._subclasses.FakeTensorMode():
        y = compiled(lambda x: (x.T * 2).half())(torch.empty(3, 4, device="cuda:0"))
    assert (y.shape, y.stride(), y.dtype, y.is_cuda) == ((4, 3), (1, 4), torch.float16, True)


def test_a_tensor_without_memory_is_refused():
    ours, x = compiled(lambda x: x + 1, "cpu"), torch.ones(3)
    ours(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(tdsl.DTypeError, match="no memory"):
        ours(x)


def test_the_garbage_collector_is_left_as_it_was():
    before = gc.get_threshold()
    compiled(torch.sin)(torch.ones(2))
    with pytest.raises(BackendCompilerFailed):
        compiled(_spectrum)(torch.ones(2))
    assert gc.get_threshold() == before


def test_graph_breaks(segments):
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y.cos()

    agrees(function, randn(5), fullgraph=False)
    assert len(segments) == 4


def test_a_compiled_optimiser_step(segments):
    eager = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    model, x = copy.deepcopy(eager), torch.randn(3, 4)
    theirs, ours = (torch.optim.AdamW(one.parameters(), 0.01, foreach=True) for one in (eager, model))
    for one, step in [(eager, theirs.step), (model, compiled(ours.step, fullgraph=False))] * 3:
        one.zero_grad()
        one(x).square().sum().backward()
        step()
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    "options, message",
    [
        ({"specs": ()}, "no option 'specs'"),
        ({"example": None}, "no option 'example'"),
        ({"donate": 0}, "no option 'donate'"),
        ({"stict": True}, "strict"),
        ({"strict": "yes"}, "True or False"),
        ({"tune": "fast"}, "tune"),
        ({"disable": ["fusion"]}, "fuse"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(BackendCompilerFailed) as caught:
        torch.compile(torch.relu, backend=tdsl.torch_backend, options=options)(torch.ones(2))
    assert isinstance(caught.value.inner_exception, tdsl.ConfigError)
    assert message in str(caught.value.inner_exception)


def test_modes(segments, monkeypatch):
    from tdsl.bridge.backend import _warn_of_no_cuda_graphs

    monkeypatch.setenv("TDSL_BACKEND", "numpy")
    _warn_of_no_cuda_graphs.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for mode in ("max-autotune-no-cudagraphs", "max-autotune", "reduce-overhead", "default"):
            torch.compiler.reset()
            torch.compile(lambda x: x + 1, backend=tdsl.torch_backend, mode=mode)(torch.ones(2))
    assert [x.how.settings.tune for x in segments] == ["full", "full", "off", "off"]
    assert sum("CUDA graph" in str(x.message) for x in caught) == 1
