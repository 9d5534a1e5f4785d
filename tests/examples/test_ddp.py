import pytest
import torch
from ranks import run_on_two_ranks

from examples import ddp


def test_the_loss_falls(capsys):
    ddp.train(steps=200)
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 2


@pytest.mark.long
def test_two_processes_reach_the_weights_of_one(tmp_path):
    expected = ddp.train(steps=10).state_dict()
    saved = tmp_path / "weights.pt"
    run_on_two_ranks(ddp.__file__, "--steps=10", "--device=cpu", f"--save={saved}")
    torch.testing.assert_close(torch.load(saved), expected)
