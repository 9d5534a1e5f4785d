"""A torch module as a jitted function."""

import copy
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from bridge.compiling import KEEPS_CHECKS
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close

import tdsl
from tdsl.function import export
from tdsl.testing.exported import run_exported


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        return self.down(hidden * hidden)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(11, 8), nn.ModuleList([Mlp(), Mlp()])

    def forward(self, ids, unused=None, mask=None, *, scale=1.0):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + layer(
                F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], is_causal=True)[:, 0]
            )
        return {"x": x * scale if mask is None else x * mask[..., None] * scale, "length": ids.shape[1]}


def line_of(text):
    lines = Path(__file__).read_text().splitlines()
    return next(n for n, line in enumerate(lines, 1) if text in line)


def gradients(module, function, *args):
    module.zero_grad()
    args = [x.detach().requires_grad_() if x.is_floating_point() else x for x in args]
    results = [y for y in torch.utils._pytree.tree_leaves(function(*args)) if torch.is_tensor(y)]
    sum((y * y).sum() for y in results if y.requires_grad).backward()
    return results, [x.grad for x in (*args, *module.parameters())]


def test_it_has_the_modules_arguments_results_and_gradients(backend, device):
    net, ids = Net().to(device), torch.randint(11, (2, 5), device=device)
    fn = tdsl.from_torch(net, (ids,), dynamic_shapes=({1: Dim("T")},), backend=backend)
    for length in (5, 1, 7):
        ids = torch.randint(11, (2, length), device=device)
        assert_close(gradients(net, fn, ids), gradients(net, net, ids), rtol=1e-4, atol=1e-4)
        assert fn(ids=ids)["length"] == length
    assert fn.cache_info().traces == 1
    with pytest.raises(tdsl.CheckError, match=r"test_from_torch.py:\d+ \(embed\)"):
        fn(ids + 11)


def test_keywords_keep_their_names_and_constants_their_values():
    net, ids, mask = Net(), torch.randint(11, (2, 5)), torch.rand(2, 5)
    fn = tdsl.from_torch(net, (ids,), {"scale": 2.0, "mask": mask}, backend="numpy")
    assert_close(fn(ids, mask=mask, scale=2.0), net(ids, mask=mask, scale=2.0))
    with pytest.raises(tdsl.TraceError, match=r"exported for scale=2\.0, not 3\.0"):
        fn(ids, mask=mask, scale=3.0)
    with pytest.raises(tdsl.TraceError, match="wrong arguments"):
        fn(ids, mask, scale=2.0)
    with pytest.raises(tdsl.ShapeError, match="does not fit"):
        fn(ids[:, :3], mask=mask[:, :3], scale=2.0)
    assert_close(fn.options.example().kwargs["mask"], mask)


def test_parameters_are_read_afresh_and_the_mode_is_fixed():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4)
    fn = tdsl.from_torch(module, (x,), backend="numpy")
    fn(x)
    module[0].weight = nn.Parameter(torch.randn(4, 4).T)
    module[2].running_mean.add_(1)
    assert_close(fn(x), module(x))
    module[0] = nn.Linear(4, 4).eval()
    want = module(x)
    module.train()
    assert_close(fn(x), want)
    assert fn.cache_info().traces == 1
    module.half()
    with pytest.raises(tdsl.TraceError, match=r"0\.weight is now float16\[4, 4\]"):
        fn(x)


def test_buffers_change_once_a_call_and_never_in_the_tools(backend, device, full_precision):
    module = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).to(device)
    twin, x = copy.deepcopy(module), torch.randn(4, 2, 5, 5, device=device)
    fn = tdsl.from_torch(module, (x,), backend=backend)
    for _ in range(2):
        assert_close(gradients(module, fn, x), gradients(twin, twin, x), rtol=1e-3, atol=1e-3)
    assert tdsl.testing.verify(fn, x).unchecked == 0
    assert tdsl.testing.bisect(fn, x) is None
    assert tdsl.fp16.audit(fn, x) == []
    assert_close(module.state_dict(), twin.state_dict())
    with pytest.raises(tdsl.ConfigError, match=r"module\.eval"):
        fn.lower(x, target="cuda:90").export("never.py")


def test_a_batch_of_one_does_not_spoil_the_statistics():
    module = nn.BatchNorm1d(2)
    fn = tdsl.from_torch(module, (torch.randn(3, 2),), dynamic_shapes=({0: Dim("B")},), backend="numpy")
    with pytest.raises(tdsl.ShapeError, match="more than one value"):
        fn(torch.randn(1, 2))
    assert module.running_var.tolist() == [1, 1]


def test_a_norm_has_torchs_gradient_at_zero():
    module, x = Lambda(lambda _, x: x.norm(dim=1) + 1), torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    fn = tdsl.from_torch(module, (x,), backend="numpy")
    assert_close(gradients(module, fn, x), gradients(module, module, x))


def test_inside_another_jitted_function():
    module, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    twin, fn = copy.deepcopy(module), tdsl.from_torch(module, (x,), dynamic_shapes=({0: Dim("B")},))
    twice = tdsl.jit(tdsl.grad(lambda x: (fn(fn(x[1:]) * 2) ** 3).sum()), backend="numpy")
    (want,) = torch.autograd.grad((twin(twin(x.requires_grad_()[1:]) * 2) ** 3).sum(), x)
    assert_close(twice(x.detach()), want, rtol=1e-4, atol=1e-4)
    assert_close(module.state_dict(), twin.state_dict())
    with pytest.raises(tdsl.TraceError, match="changes its buffers cannot run in a loop"):
        tdsl.jit(lambda xs: tdsl.scan(lambda c, x: (c, fn(x)), 0.0, xs))(torch.randn(2, 4, 3))


def test_an_argument_is_changed_as_the_module_changes_it():
    fn = tdsl.from_torch(Lambda(lambda _, x: x.mul_(2) + 1), (x := torch.ones(3),), backend="numpy")
    assert (fn(x).tolist(), x.tolist()) == ([3, 3, 3], [2, 2, 2])


def test_a_changed_argument_must_be_a_tensor_of_its_own():
    fn = tdsl.from_torch(Lambda(lambda _, a, b: a.add_(1) * b), (x := torch.ones(3), x), backend="numpy")
    assert fn(torch.ones(3), torch.full((3,), 4.0)).tolist() == [8, 8, 8]
    for args, message in [((x, x), "shares memory"), ((x.numpy().copy(), x), "must be a torch tensor")]:
        with pytest.raises(tdsl.TraceError, match=message):
            fn(*args)


def test_weights_that_were_tied_must_stay_so():
    module, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(2)
    module[1].weight = module[0].weight
    fn = tdsl.from_torch(module, (x,), backend="numpy")
    assert_close(gradients(module, fn, x), gradients(module, module, x))
    module[0].weight = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(tdsl.TraceError, match="no longer tied"):
        fn(x)
    module[1].weight, module[1].bias = module[0].weight, None
    with pytest.raises(tdsl.TraceError, match=r"1\.bias is gone"):
        fn(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * 2 if x.shape[0] % 2 == 0 else x,
        lambda _, x: x * 2 if x.shape[0] != 7 else x,
        lambda _, x: x.view(-1, 2) * 2,
    ],
)
def test_a_branch_on_a_size_is_checked(function):
    shapes = (({0: Dim.AUTO},),)
    fn = tdsl.from_torch(Lambda(function), (torch.ones(6),), dynamic_shapes=shapes, backend="numpy")
    assert fn(torch.ones(8)).sum() == 16
    with pytest.raises(tdsl.ShapeError, match="exported for sizes where"):
        fn(torch.ones(7))


def test_random_operations_follow_torchs_seed(backend, device):
    x = torch.ones(2, 500, device=device, requires_grad=True)
    module = Lambda(lambda _, x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    fn = tdsl.from_torch(module, (x,), backend=backend)
    torch.manual_seed(1)
    (a, b), (c, _) = fn(x), fn(x)
    torch.manual_seed(1)
    tdsl.testing.verify(fn, x)
    assert torch.equal(fn(x)[0], a) and not torch.equal(a, b) and not torch.equal(a, c)
    assert 0.2 < (a == 0).float().mean() < 0.3
    assert_close(torch.autograd.grad(a.sum(), x)[0], a)


def test_no_gradient_passes_no_grad_or_detach():
    def function(self, x):
        y = x * 2
        with torch.no_grad():
            fixed = self.layer(x)
            self.layer.weight.clamp_(-0.3, 0.3)
            y.clamp_(-1, 1)
        return self.layer(y) * fixed + x.detach() * x

    module, x = Lambda(function, layer=nn.Linear(3, 3)), torch.randn(2, 3)
    twin, fn = copy.deepcopy(module), tdsl.from_torch(module, (x,), backend="numpy")
    assert_close(gradients(module, fn, x), gradients(twin, twin, x))
    assert {node.location.file for node in fn.trace(x).nodes if node.op == "contract"} == {__file__}


def test_a_backward_that_export_drops_is_told_of():
    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, g: g)

    with pytest.warns(UserWarning, match="drops the backward of Straight"):
        tdsl.from_torch(
            Lambda(lambda m, x: Straight.apply(m.layer(x)), layer=nn.Linear(2, 2)), (torch.ones(2),)
        )


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: torch.fft.irfft(torch.fft.rfft(x * m.weight) * m.turn).tanh(),
        lambda m, x: [(found := (x * m.weight).mode())[0] * 2, found[1] + 1],
        lambda m, x: x[x > 0].square().sum() * m.weight,
    ],
    ids=["complex", "two results", "a size from values"],
)
def test_a_library_call_has_torchs_gradient_and_reference(function, backend, device):
    module = Lambda(
        function, weight=nn.Parameter(torch.randn(8)), turn=torch.randn(5, dtype=torch.cfloat, device=device)
    )
    module, x = module.to(device), torch.randn(3, 8, device=device)
    with pytest.warns(UserWarning, match=r"runs in torch, as a library call.*test_from_torch"):
        fn = tdsl.from_torch(module, (x,), dynamic_shapes=(({0: Dim("B")},),), backend=backend)
    x = torch.randn(4, 8, device=device)
    assert_close(gradients(module, fn, x), gradients(module, module, x))
    assert "library call: " in str(fn.lower(x))
    assert tdsl.testing.verify(fn, x).unchecked == 0
    assert tdsl.testing.bisect(fn, x) is None
    first = tdsl.tree_leaves(fn.reference(x))[0]
    exact = torch.utils._pytree.tree_leaves(module.double()(x.double()))[0]
    np.testing.assert_allclose(first, exact.detach().cpu(), rtol=1e-12, atol=1e-12)


def test_a_library_call_has_a_second_derivative_and_torchs_errors():
    module, x = Lambda(lambda _, x: torch.linalg.inv(x * 2)), (torch.eye(3) + torch.rand(3, 3) / 4)
    with pytest.warns(UserWarning, match="linalg_"):
        fn = tdsl.from_torch(module, (x.double(),))
    assert torch.autograd.gradgradcheck(fn, x.double().requires_grad_())
    with pytest.raises(torch.linalg.LinAlgError, match="singular") if KEEPS_CHECKS else nullcontext():
        fn(x.double() * 0)
    with pytest.raises(tdsl.ConfigError, match="library call, which cannot be exported"):
        fn.lower(x.double(), target="cuda:90").export("never.py")


def test_a_result_whose_size_depends_on_values_is_refused():
    with (
        pytest.warns(UserWarning),
        pytest.raises(tdsl.TraceError, match="cannot return this result of nonzero"),
    ):
        tdsl.from_torch(Lambda(lambda _, x: x.nonzero()), (torch.ones(3),))


def test_sizes_become_numbers_and_what_torch_assumed_is_checked():
    module = Lambda(lambda _, x, y: (x * x.shape[0] ** -0.5 + x[1], y * x.sum().item()))
    shapes = (({0: Dim("B")}, {0: 2 * Dim("H")}),)
    fn = tdsl.from_torch(module, (torch.randn(4, 3), torch.randn(6)), dynamic_shapes=shapes, backend="numpy")
    x, y = fn.options.example(B=9, H=5).args
    assert (x.shape, y.shape) == ((9, 3), (10,))
    assert_close(fn(x, y), module(x, y))
    with pytest.raises(tdsl.ShapeError, match="exported for longer axes"):
        fn(x[:1], y)


def test_a_computed_size_of_one_broadcasts_and_is_checked():
    module, free = Lambda(lambda _, x, y: x[:, ::4] * y), {1: torch.export.Dim.AUTO}
    fn = tdsl.from_torch(module, (torch.randn(2, 4), torch.randn(2, 5)), dynamic_shapes=[(free, free)])
    assert_close(fn(x := torch.randn(2, 3), y := torch.randn(2, 6)), module(x, y))
    with pytest.raises(tdsl.ShapeError, match="at most 4"):
        fn(torch.randn(2, 5), torch.randn(2, 2))


def test_a_result_can_be_changed_in_place_before_the_backward():
    module, x = Lambda(lambda _, x: (x @ x.mT).softmax(-1) @ x), torch.randn(2, 5, 4, requires_grad=True)
    found, wanted = (
        torch.autograd.grad(f(x).mul_(2).sum(), x) for f in (tdsl.from_torch(module, (x,)), module)
    )
    assert_close(found, wanted)


def test_autocast_is_fixed_too():
    module, x = Mlp(), torch.randn(2, 8)
    with torch.autocast("cpu"):
        fn = tdsl.from_torch(module, (x,), backend="numpy")
        assert_close(fn(x), module(x), rtol=0.05, atol=0.01)
    with pytest.raises(tdsl.TraceError, match="another state of autocast"):
        fn(x)


def test_the_audit_and_the_plan_name_lines_and_modules():
    net, ids = Net().half(), torch.randint(11, (2, 5))
    fn = tdsl.from_torch(net, (ids,))
    assert "(layers.1.up)  hidden = F.gelu(self.up(x))" in str(fn.lower(ids))
    with torch.no_grad():
        net.layers[1].up.weight.mul_(2000)
    found = tdsl.fp16.audit(fn, ids)[0]
    assert (found.kind, found.location.module) == ("overflow", "layers.1.down")
    assert (found.location.file, found.location.line) == (__file__, line_of("self.down(hidden"))


@pytest.mark.parametrize("limit", [1 << 24, 64], ids=["embedded", "beside"])
def test_it_is_exported_with_its_weights(limit, monkeypatch):
    monkeypatch.setattr(export, "_MOST_CAPTURED_BYTES", limit)
    module, x = Mlp(), torch.randn(3, 8)
    plan = tdsl.from_torch(module, (x,), dynamic_shapes=({0: Dim("B")},)).lower(x, target="cuda:90")
    assert_close(run_exported(plan, [x[:2]], interpreting=True), module(x[:2]))


@pytest.mark.parametrize(
    "arguments, options, error, message",
    [
        ((torch.relu, (torch.ones(2),)), {}, tdsl.TraceError, r"takes a torch\.nn\.Module"),
        ((nn.ReLU(), torch.ones(2)), {}, tdsl.TraceError, "must be a tuple"),
        ((nn.ReLU(), (torch.ones(2),)), {"specs": ()}, tdsl.ConfigError, "no option 'specs'"),
        ((nn.Identity(), (torch.ones(2) * 1j,)), {}, tdsl.DTypeError, "complex64"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        tdsl.from_torch(*arguments, **options)
