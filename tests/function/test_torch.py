"""A jitted function inside a PyTorch program."""

import copy
import dataclasses
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close, sample
from torch.utils.checkpoint import checkpoint

import tdsl
from tdsl import nn

B, D, H, M = tdsl.dims("B D H M")
old_dynamo = pytest.mark.skipif(torch.__version__ < "2.12", reason="its Dynamo cannot follow a jitted method")
jit = functools.partial(tdsl.jit, backend="numpy")


@tdsl.jit
def layer(x: tdsl.floating[B, D], w: tdsl.floating[H, D], scale):
    return nn.softmax(nn.gelu(nn.linear(x, w)) * scale, -1)


def torch_layer(x, w, scale):
    return F.softmax(F.gelu(F.linear(x, w)) * scale, -1)


class Net(torch.nn.Module):
    """Holds a jitted function, and a jitted method that captures the parameters."""

    def __init__(self):
        super().__init__()
        self.w, self.gain = torch.nn.Parameter(sample(3, 5)), torch.nn.Parameter(sample(3, seed=1))
        self.layer, self.finish = layer, jit(self.amplify, specs=(tdsl.float32[B, 3],))

    def amplify(self, y):
        return y * self.gain**2

    def forward(self, x):
        return self.finish(self.layer(x, self.w, 2.0))

    def expected(self, x):
        return torch_layer(x, self.w, 2.0) * self.gain**2


def gradients(result, inputs):
    return torch.autograd.grad(
        result, inputs, sample(*result.shape[::-1], seed=7).permute(*reversed(range(result.ndim))).to(result)
    )


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients(actual, inputs), gradients(expected, inputs))


def test_the_backward_agrees_with_torch(backend, device):
    x, w = (sample(*shape).to(device).requires_grad_() for shape in [(5, 4), (3, 5)])
    function = tdsl.jit(layer, backend=backend)
    assert_same_with_gradients(function(x.T, w, 2.0), torch_layer(x.T, w, 2.0), (x, w))
    with torch.no_grad():
        assert function(x.T, w, 2.0).grad_fn is None
    assert function.cache_info().traces == 1


def test_only_costly_values_are_saved_and_they_are_not_rounded():
    x, w = sample(64, 8).half().requires_grad_(), sample(8, 32).half()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = jit(lambda x, w: tdsl.tanh(tdsl.sin(tdsl.exp(x) @ w) * 2))(x, w)
    assert [(t.shape, t.dtype) for t in saved] == [
        (x.shape, x.dtype),
        (w.shape, w.dtype),
        (y.shape, torch.float32),
    ]


@pytest.mark.parametrize("masked", [False, True])
def test_attention_saves_nothing_as_large_as_its_scores(masked, backend, device):
    inputs = [sample(2, 40, 4, seed=seed).to(device).requires_grad_() for seed in range(3)]
    mask = (torch.arange(40, device=device) % 3 > 0)[None] if masked else None
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = tdsl.jit(nn.scaled_dot_product_attention, backend=backend)(*inputs, mask, is_causal=not masked)
    assert max(t.numel() for t in saved) == y.numel()
    assert_same_with_gradients(y, F.scaled_dot_product_attention(*inputs, mask, is_causal=not masked), inputs)


@pytest.mark.parametrize(
    "largest",
    [
        lambda xp, s: (s.amax if xp is torch else s.max)(-1),
        lambda xp, s: (s * (s <= (s.amin if xp is torch else s.min)(-1)[:, None])).sum(-1),
        lambda xp, s: (F if xp is torch else nn).max_pool2d(s[None, None], 2),
    ],
    ids=["max", "mask", "pool"],
)
def test_an_extreme_keeps_its_gradient_where_only_the_backward_fuses_a_product(largest, backend, device):
    def program(xp, a, b, c):
        product = a * b
        return largest(xp, product + c), product

    inputs = [sample(20, 6, seed=seed).to(device).requires_grad_() for seed in range(3)]
    found, _ = tdsl.jit(functools.partial(program, tdsl), backend=backend)(*inputs)
    assert_same_with_gradients(found, program(torch, *inputs)[0], inputs)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("transform", [torch.func.functionalize, lambda f: lambda x: torch.jit.trace(f, x)])
def test_torchs_other_tracers_are_refused(transform):
    with pytest.raises(tdsl.TraceError, match="do not work on a jitted function"):
        transform(lambda x: jit(tdsl.sum)(x))(torch.ones(2, 3))


def test_results_that_no_gradient_reaches_do_not_require_one():
    x = torch.ones(3, requires_grad=True)
    results = jit(lambda x, y: (x * y, x.argmax(), y * 2, x + 1))(x, torch.full((3,), 2.0))
    assert [y.requires_grad for y in results] == [True, False, False, True]
    results[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_first_and_second_derivatives_pass_torchs_checks_through_loops_and_run_time_slices():
    @jit
    def function(x, n):
        total, steps = tdsl.scan(lambda carry, row: (tdsl.tanh(carry * row + 1), carry.sum()), x[0], x)
        return total * (x[:n] ** 3).sum() + tdsl.cond(n > 1, lambda: steps[1], lambda: steps[0])

    args = (sample(3, 2, dtype=torch.float64).requires_grad_(), torch.tensor(2))
    assert torch.autograd.gradcheck(function, args)
    assert torch.autograd.gradgradcheck(function, args)


def test_an_input_changed_before_the_backward_is_caught():
    x, scale = torch.ones(2, requires_grad=True), torch.ones(2)
    y = jit(lambda x, scale: x * scale)(x, scale)
    scale += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_autocast_narrows_contractions_and_widens_losses():
    @jit
    def loss(x, w, bias, labels):
        scores = nn.linear(x, w, bias)
        return scores, nn.cross_entropy(scores, labels), x * 2

    x, w, bias, labels = sample(4, 5), sample(3, 5).requires_grad_(), sample(3), torch.tensor([0, 1, 2, 0])
    with torch.autocast("cpu", torch.bfloat16):
        found = loss(x, w, bias, labels)
    assert [y.dtype for y in found] == [torch.bfloat16, torch.float32, torch.float32]
    exact = F.linear(x.bfloat16().double(), w.bfloat16().double(), bias.double())
    assert_close(found[0], exact)
    assert_close(found[1], F.cross_entropy(exact, labels))
    assert loss(x, w, bias, labels)[0].dtype == torch.float32


def test_a_grad_scaler_skips_the_steps_that_overflow_float16():
    w = torch.nn.Parameter(torch.ones(2, 2))
    optimiser, scaler = torch.optim.SGD([w], lr=0.125), torch.amp.GradScaler("cpu", init_scale=2.0**17)
    loss = jit(lambda x, w: nn.mse_loss(x @ w, 0.0))
    history = []
    for _ in range(4):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            value = loss(torch.ones(1, 2), w)
        scaler.scale(value).backward()
        scaler.step(optimiser)
        scaler.update()
        history.append(w[0, 0].item())
    assert history == [1, 1, 1, 0.75]  # the gradient, 2, first fits at a scale of 2**14


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(reentrant):
    net, x = Net(), sample(4, 5).requires_grad_()
    checkpoint(net, x, use_reentrant=reentrant).square().sum().backward()
    inputs = (x, *net.parameters())
    torch.testing.assert_close(
        [t.grad for t in inputs], torch.autograd.grad(net.expected(x).square().sum(), inputs)
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_of_a_module_uses_its_own_parameters(duplicate):
    net, x = Net(), sample(4, 5)
    before = net(x)
    other = duplicate(net)
    with torch.no_grad():
        other.gain *= 2
    assert other.layer is layer
    torch.testing.assert_close((net(x), other(x)), (before, before * 4))


def test_threads_share_one_trace_and_get_their_own_results():
    function = tdsl.jit(layer)
    inputs = [sample(rows, 5, seed=rows) for rows in (3, 5, 7, 9)] * 25
    w = sample(3, 5)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: function(x, w, 2.0), inputs))
    torch.testing.assert_close(results, [torch_layer(x, w, 2.0) for x in inputs])
    assert function.cache_info().traces == 1


def collate(rows):
    return layer(torch.stack(rows).repeat(2000, 1), sample(3, 5), 2.0)[: len(rows)]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_forked_data_loader_workers_can_call_a_function_that_the_parent_has_run():
    data = sample(7, 5)
    collate(list(data))
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader(list(data), batch_size=4, collate_fn=collate, **options)
    torch.testing.assert_close(torch.cat(list(loader)), torch_layer(data, sample(3, 5), 2.0))


@pytest.fixture
def compiled():
    """`torch.compile`, up to the point where Inductor would start, noting the operators in each graph."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def record(module, inputs):
        compile.graphs.append([str(node.target) for node in module.graph.nodes if node.op == "call_function"])
        return make_boxed_func(module)

    torch.compiler.reset()
    compile = functools.partial(torch.compile, fullgraph=True, backend=aot_autograd(fw_compiler=record))
    compile.graphs = []
    return compile


@old_dynamo
def test_torch_compile_sees_one_operator_for_each_function_forward_and_backward(compiled):
    net = Net()
    function = compiled(net)
    for rows in (4, 6, 7):
        x = sample(rows, 5).requires_grad_()
        assert_same_with_gradients(function(x), net.expected(x), (x, *net.parameters()))
    assert [graph.count("tdsl.call.default") for graph in compiled.graphs] == [2] * 4  # static, then dynamic


class Pair(NamedTuple):
    left: tdsl.float32[..., D]
    right: tdsl.float32[..., D]


@pytest.mark.filterwarnings("ignore:mix copies what is donated")
def test_torch_compile_passes_pytrees_numbers_and_sizes(compiled):
    @jit(donate="pair")
    def mix(pair: Pair, rate, slots: M, *, mode, shift: tdsl.int32 = 1):
        total = pair.left * rate + (pair.right if mode == "add" else 0) + shift
        return {"pair": Pair(total, tdsl.zeros(M)), "width": D + M, "mode": mode, "none": None}

    def program(x, rate, slots):
        found = mix(Pair(x, x * 2), rate, slots, mode="add")
        return found["pair"].left + found["width"], found["pair"].right, found["mode"]

    function = compiled(program)
    for rate, slots in [(0.5, 2), (1.5, 3), (2.5, 4), (3.5, 5)]:
        x = torch.ones(2, 3)
        total, zeros, mode = function(x, rate, slots)
        assert (total.tolist(), zeros.shape, mode) == ([[rate + 6 + slots] * 3] * 2, (slots,), "add")
        assert x.tolist() == [[1] * 3] * 2
    assert len(compiled.graphs) == 2


@dataclasses.dataclass
class Scaled:
    x: tdsl.float32[B, 5]
    times: int


class Dense(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(5, 3)

    @jit
    def forward(self, given: Scaled, dtype):
        return Scaled(nn.linear(given.x * given.times, self.inner.weight, self.inner.bias).astype(dtype), 1)


@old_dynamo
def test_torch_compile_takes_jitted_methods_dataclasses_and_plain_operations(compiled):
    dense, x = Dense(), sample(4, 5)
    found = compiled(lambda x: nn.leaky_relu(dense(Scaled(x, 2), tdsl.float64).x, 0.5))(x)
    expected = F.leaky_relu(dense.inner(x * 2), 0.5)
    assert found.dtype == torch.float64
    assert_same_with_gradients(found.float(), expected, list(dense.parameters()))


def test_torch_compile_copies_a_donation_with_a_warning(compiled):
    update, cache = jit(lambda cache: cache.at[0].set(1), donate="cache"), torch.zeros(2)
    with pytest.warns(UserWarning, match=r"donated to it \(cache\).*torch\.compile"):
        assert compiled(lambda cache: update(cache))(cache).tolist() == [1, 0]
    assert cache.tolist() == [0, 0]


def test_torch_compile_reports_a_size_that_does_not_fit(compiled):
    with pytest.raises(RuntimeError, match=r"argument w of shape \[3, 4\] does not fit"):
        compiled(lambda x, w: layer(x, w, 2.0))(sample(4, 5), sample(3, 4))
