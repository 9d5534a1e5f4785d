"""Runs a script in two processes, as torchrun does."""

import os
import subprocess
import sys
from pathlib import Path

# A thread of gloo's that frees a tensor while the interpreter exits aborts the process. That is rare, so
# what fails here, every time, is a script that leaves such a thread behind.
RANK = """
import runpy, sys
from pathlib import Path

del sys.argv[0]
kept = runpy.run_path(sys.argv[0], run_name="__main__")
threads = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
assert "pt_gloo_runloop" not in threads, "the process group outlives destroy_process_group"
"""


def run_on_two_ranks(script: str | Path, *arguments: str) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launcher, sys.executable, "-c", RANK, str(script), *arguments]
    subprocess.run(command, env=loopback, check=True, timeout=300)
