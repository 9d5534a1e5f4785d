"""With this folder on PYTHONPATH, every Python process has the emulated GPU that EMULATED_GPU names."""

import os
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
try:
    from emulator import emulated_gpu

    installed = emulated_gpu(os.environ.get("EMULATED_GPU", "cuda:90"))
    installed.__enter__()
except Exception:  # Python would go on without it, and the run would pass on the CPU
    traceback.print_exc()
    os._exit(1)
