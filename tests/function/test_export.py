"""Exported modules, run with no tdsl on Triton's own interpreter."""

import ast
import os
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

import tdsl

pytest.importorskip("triton")
B, D, T = tdsl.dims("B D T")
OFFSETS = torch.tensor([1.0, float("-inf"), 3.0])


class Pair(NamedTuple):
    first: tdsl.float32[D, 2 * D]
    second: tdsl.float32[2 * D, D]


@tdsl.jit
def block(x: tdsl.float16[B, D], weights: Pair, *, rate: float = 0.5, gated=True):
    hidden = tdsl.nn.softmax(x @ weights.first, -1)
    return {"out": Pair(hidden @ weights.second * rate, tdsl.sum(x, axis=0)), "rows": B + 1, "none": None}


@tdsl.jit(donate="table")
def record(table: tdsl.float32[B, 3], rows: tdsl.int64[T]):
    return table.at[rows].set(OFFSETS)


@tdsl.jit
def running(xs: tdsl.float32[T, D]):
    return tdsl.scan(lambda h, x: (tdsl.tanh(h[::-1] + x),) * 2, xs[0], xs, reverse=True)


@tdsl.jit
def checked(xs: tdsl.int64[T]):
    """A check keeps this scan from being one kernel."""

    def step(total, x):
        tdsl.require(total < 100, "too much")
        return total + x, None

    return tdsl.scan(step, 7, xs)[0]


RUNNER = """
import sys, torch
sys.modules["tdsl"] = None
from triton.runtime import interpreter
real = interpreter._patch_lang_tensor  # Triton 3.6 cannot loop to a run-time bound with NumPy 2.4
index = lambda x: x.handle.data.item()
interpreter._patch_lang_tensor = lambda t, scope: real(t, scope) or scope.set_attr(t, "__index__", index)
from types import SimpleNamespace
from torch.testing import assert_close
from block import block
from record import record
from running import running
from checked import checked

def refuses(message, function, *args, **options):
    try:
        function(*args, **options)
    except ValueError as error:
        assert message in str(error), error
    else:
        raise AssertionError(message)

for rows, width in ((3, 5), (70, 40), (0, 4)):
    x = torch.randn(width, rows).half().T
    weights = SimpleNamespace(first=torch.randn(width, 2 * width), second=torch.randn(2 * width, width))
    found = block(x, weights, rate=2.0, gated=True)
    expected = (x.float() @ weights.first).softmax(-1) @ weights.second * 2
    assert_close(found["out"].first, expected, atol=1e-4, rtol=1e-4)
    assert_close(found["out"].second, x.float().sum(0).half())
    assert (found["rows"], found["none"]) == (rows + 1, None)
refuses("x is torch.float32[0, 4], not torch.float16[0, 4]", block, x.float(), weights)
refuses("exported for gated=True", block, x, weights, gated=False)

table = torch.zeros(4, 3)
assert record(table, torch.tensor([-1, 1])) is table
assert table.tolist() == [[0, 0, 0], [1, -float("inf"), 3]] * 2
assert checked(torch.arange(4)) == 13
refuses("too much", checked, torch.tensor([200, 1]))
refuses("out of range", record, table, torch.tensor([4]))
assert checked(torch._neg_view(torch.arange(4))) == 1
assert checked(torch._efficientzerotensor(4, dtype=torch.int64)) == 7
freed = torch.arange(4)
freed.untyped_storage().resize_(8)
refuses("xs has no memory", checked, freed)
refuses("xs has no memory", checked, torch._to_functional_tensor(torch.arange(4)))
refuses("not a dense tensor", checked, torch.arange(4).to_sparse())
real_input = torch.arange(4)
with torch._subclasses.FakeTensorMode():
    refuses("only torch.compile", checked, real_input)

xs = torch.randn(6, 5)
h, states = xs[0], []
for x in xs.flip(0):
    states.insert(0, h := torch.tanh(h.flip(0) + x))
assert_close(running(xs), (h, torch.stack(states)))
print("done")
"""


@pytest.mark.long
def test_exported_modules_need_no_tdsl_and_take_any_sizes(tmp_path):
    weights = Pair(tdsl.float32[4, 8], tdsl.float32[8, 4])
    block.lower(tdsl.float16[2, 4], weights, rate=1.0, gated=True, target="cuda:90").export(
        tmp_path / "block.py"
    )
    record.lower(tdsl.float32[B, 3], tdsl.int64[T], target="cuda:80").export(tmp_path / "record.py")
    running.lower(tdsl.float32[T, D], target="hip:gfx942").export(tmp_path / "running.py")
    checked.lower(tdsl.int64[T], target="cuda:90").export(tmp_path / "checked.py")
    (tmp_path / "runner.py").write_text(RUNNER)
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run(
        [sys.executable, "runner.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert ran.stdout == "done\n", ran.stderr


def test_a_plan_for_the_cpu_cannot_be_exported(tmp_path):
    with pytest.raises(tdsl.ConfigError, match='target="cuda:90"'):
        running.lower(torch.ones(2, 2), target="cpu").export(tmp_path / "running.py")
    assert not list(tmp_path.iterdir())


def test_a_lambda_is_exported_under_a_name_that_python_takes(tmp_path):
    tdsl.jit(lambda x: x * 2).lower(torch.ones(4), target="cuda:90").export(tmp_path / "doubled.py")
    module = ast.parse((tmp_path / "doubled.py").read_text())
    assert "lambda_" in [node.name for node in module.body if isinstance(node, ast.FunctionDef)]
