"""The first call of each torch model, with empty caches and no tuning, beside Inductor's.

python -m benchmarks.first_calls [MODEL...]

Each contender has a new process and empty folders. Inductor keeps its precompiled headers elsewhere, and so
has them from its second run on.
"""

import os
import subprocess
import sys
import tempfile

from benchmarks import torch_models

FIRST_CALL = """
import time, torch
from benchmarks import torch_models
subject = torch_models.build({name!r})
start = time.perf_counter()
torch_models.call(subject, torch.compile(subject.model, backend={backend!r}, fullgraph=True))
print(time.perf_counter() - start)
"""
CACHES = ("TDSL_CACHE_DIR", "TDSL_TUNING_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def first_call(name, backend):
    with tempfile.TemporaryDirectory() as folder:
        settings = dict.fromkeys(CACHES, folder) | {"TDSL_TUNE": "off"}
        command = [sys.executable, "-c", FIRST_CALL.format(name=name, backend=backend)]
        return float(subprocess.check_output(command, env=os.environ | settings))


def main():
    print("| Model | tdsl, s | Inductor, s | Ratio |\n|---|--:|--:|--:|")
    for name in sys.argv[1:] or [*torch_models.INFERENCE, *torch_models.TRAINING]:
        ours, theirs = (first_call(name, backend) for backend in ("tdsl", "inductor"))
        missed = " missed" * (ours > theirs / 3)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}{missed} |", flush=True)


if __name__ == "__main__":
    main()
