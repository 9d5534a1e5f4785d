"""Compiles with the back end, and compares all that eager torch shows."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import tdsl
from tdsl.bridge import backend as bridge

#: torch 2.11 drops the checks of `torch.linalg` and `one_hot` as it traces.
KEEPS_CHECKS = torch.__version__ >= "2.14"


def compiled(function, backend="numpy", *, strict=True, fullgraph=True, dynamic=None, **options):
    options |= {"backend": backend, "strict": strict}
    return torch.compile(
        function, backend=tdsl.torch_backend, fullgraph=fullgraph, dynamic=dynamic, options=options
    )


def _twin(x):
    twin = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    return twin.copy_(x.detach()).requires_grad_(x.requires_grad)


def shown(function, args, parameters=()):
    """The results, the arguments after the call, and the gradients."""
    args = tree_map_only(torch.Tensor, _twin, args)
    results = [x for x in tree_leaves(function(*args)) if torch.is_tensor(x)]
    tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
    variables = [x for x in (*tensors, *parameters) if x.requires_grad]
    flowing = [y for y in results if y.requires_grad]
    seeds = [torch.arange(y.numel(), device=y.device).reshape(y.shape).cos().to(y.dtype) for y in flowing]
    return results, tensors, flowing and torch.autograd.grad(flowing, variables, seeds, allow_unused=True)


def agrees(function, *args, tolerance=1e-5, using=None, **how):
    """`using` is the compiled function, if there is one already."""
    is_module = isinstance(function, torch.nn.Module)
    eager = copy.deepcopy(function) if is_module else function
    want = shown(eager, args, [*eager.parameters()] if is_module else ())
    got = shown(using or compiled(function, **how), args, [*function.parameters()] if is_module else ())
    assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert [x.stride() for x in got[0]] == [x.stride() for x in want[0]]
    if is_module:
        assert_close(function.state_dict(), eager.state_dict(), rtol=tolerance, atol=tolerance)


def keep_segments(monkeypatch):
    """Gives a list that gains the segments of each graph that is compiled from now on."""
    found, original = [], bridge.compile_graph

    def compile_graph(*args):
        run = original(*args)
        found.extend(run.segments)
        return run

    monkeypatch.setattr(bridge, "compile_graph", compile_graph)
    return found


def plan_of(segment, target="cuda:90"):
    return segment.program().plan({}, target)


def families(segments):
    return [step.space.kernel.family for segment in segments for step in plan_of(segment).steps]
