"""Tuning, frozen serving, the commands and several processes, for torch's models."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from bridge.compiling import compiled
from ranks import run_on_two_ranks
from tuning import forget_binaries

import tdsl
from tdsl.autotune import budget
from tdsl.compiler import Program
from tdsl.testing import scripts

MODEL = """
import torch, tdsl

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 4)

    def forward(self, ids, *, mask):
        return self.head(self.embed(ids) * mask[..., None])

model, ids, mask = Model(), torch.randint(9, (2, 6)), torch.ones(2, 6)
T = torch.export.Dim("T")

if __name__ == "__main__":
    torch.compile(model, backend=tdsl.torch_backend)(ids, mask=mask).sum().backward()
else:
    fn = tdsl.from_torch(model, (ids,), {"mask": mask}, dynamic_shapes=({1: T}, {1: T}))
"""


@pytest.fixture
def model(folders):
    Path("torch_model.py").write_text(MODEL)
    yield
    sys.modules.pop("torch_model", None)


def test_a_warmed_script_runs_frozen(model, cli, monkeypatch):
    def run():
        torch.compiler.reset()
        forget_binaries()
        exec(MODEL, {"__name__": "__main__"})

    monkeypatch.setenv("TDSL_TUNE", "frozen")
    with pytest.raises(tdsl.CacheMiss):
        run()
    torch.compiler.reset()
    assert cli("warm", "--script", "torch_model.py", "--budget", "0").status == 0
    run()


@pytest.mark.long
def test_the_commands_take_a_module(model, cli, monkeypatch):
    assert cli("warm", "torch_model.py:fn", "T=1..8", "--budget", "0").status == 0
    assert "(head)" in cli("explain", "torch_model.py:fn", "T=5").out
    assert cli("check", "torch_model.py:fn", "--examples", "2", "--seed", "0").status == 0
    assert cli("run", "torch_model.py:fn", "T=3").status == 0
    assert cli("export", "torch_model.py:fn", "--target", "cuda:90", "-o", "out.py").status == 0
    forget_binaries()
    source = sys.modules["torch_model"]
    frozen, (ids, mask) = source.fn.with_options(tune="frozen"), (source.ids[:, :3], source.mask[:, :3])
    with torch.no_grad():
        torch.testing.assert_close(frozen(ids, mask=mask), source.model(ids, mask=mask))


@pytest.mark.filterwarnings("ignore:tdsl.*runs in torch")
def test_a_script_for_a_failure_imports_the_module_or_says_why_not(model, monkeypatch):
    monkeypatch.syspath_prepend(".")
    source = importlib.import_module("torch_model")
    script = scripts.for_call(source.fn, (source.ids,), {"mask": source.mask})
    assert "torch_model.fn.with_options(" in script
    exec(script, {})

    class Spectrum(torch.nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x).abs()

    with pytest.raises(SystemExit, match="cannot hold a library call"):
        exec(scripts.for_call(tdsl.from_torch(Spectrum(), (source.mask,)), (source.mask,), {}), {})


@pytest.mark.filterwarnings("ignore:tdsl.*runs in torch", "ignore:The .grad attribute")
def test_a_step_has_one_budget_across_library_calls_graph_breaks_and_its_backward(monkeypatch):
    granted, bind = [], Program.bind

    def spending_all(program, *args):
        granted.append(budget.current().left)
        budget.current()._spend(granted[-1])
        return bind(program, *args)

    def function(x):
        y = torch.fft.rfft(x @ x, 14).abs().sin()
        torch._dynamo.graph_break()
        return (y @ y).tanh()

    monkeypatch.setattr(Program, "bind", spending_all)
    ours = compiled(function, strict=False, fullgraph=False)
    ours(torch.randn(8, 8, requires_grad=True)).sum().backward()
    assert len(granted) > 5 and min(granted[:4]) >= 2 and sum(granted) == pytest.approx(budget.CALL_SECONDS)
    granted.clear()
    ours(torch.randn(8, 8))
    assert len(granted) == 3 and min(granted) >= 2 and sum(granted) == pytest.approx(budget.CALL_SECONDS)


RANK = """
import copy, gc, torch, tdsl
import torch.distributed.nn  # before there is a group for it to keep

def compare():
    torch.manual_seed(0)
    alone = torch.nn.Sequential(torch.nn.Linear(512, 600), torch.nn.GELU(), torch.nn.Linear(600, 512))
    model, x = copy.deepcopy(alone), torch.randn(2, 4, 512)
    shared = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    ours = torch.compile(shared, backend=tdsl.torch_backend, options={"strict": True})
    for _ in range(2):
        ours(x[torch.distributed.get_rank()]).square().mean().backward()
        alone(x).square().mean().backward()
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (model, alone)))

torch.distributed.init_process_group("gloo")
compare()
torch.distributed.barrier()
torch.compiler.reset()
gc.collect()
torch.distributed.destroy_process_group()
"""


@pytest.mark.long
def test_two_processes_get_the_gradients_of_one(tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    run_on_two_ranks(script)
