"""The rows that only a GPU can time, at sizes that a CPU can check."""

import pytest
import torch

import tdsl
from benchmarks import real_rows, run
from benchmarks.real_sizes import Sizes

SMALL = Sizes(32, heads=4, kv_heads=2, head_size=8, ffn=48, vocabulary=50, batch=2, length=9)


@pytest.mark.parametrize("row", [*real_rows.rows(SMALL)][:-2], ids=lambda row: row.name)
def test_each_peer_computes_what_its_program_does(row):
    arguments = row.make(torch.float32)
    found = tdsl.jit(row.tdsl, backend="numpy")(*arguments)
    assert run.worst_error(found, tdsl.tree_leaves(row.torch(*arguments))) < 1e-4
