import os
import subprocess
import sys

import pytest
import torch

from examples import ddp


def test_the_loss_falls(capsys):
    ddp.train(steps=200)
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 2


@pytest.mark.long
def test_two_processes_reach_the_weights_of_one(tmp_path):
    expected = ddp.train(steps=10).state_dict()
    saved = tmp_path / "weights.pt"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    script = [ddp.__file__, "--steps=10", "--device=cpu", f"--save={saved}"]
    subprocess.run([*launcher, *script], env=loopback, check=True, timeout=300)
    torch.testing.assert_close(torch.load(saved), expected)
