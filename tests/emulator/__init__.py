"""An emulated NVIDIA GPU, for tests: tdsl's real `triton` back end and Triton's real launcher run on it.

    with emulated_gpu("cuda:80") as gpu:
        y = tdsl.jit(f)(x)  # x is a CPU tensor

docs/testing.md says what it finds, and what it cannot.
"""

from emulator.errors import Fault, Unsupported
from emulator.install import emulated_gpu

__all__ = ["Fault", "Unsupported", "emulated_gpu"]
