"""Makes the calls of `examples/gpt2.py --dtype float16` with random weights, which need no download.

python -m tdsl warm --script benchmarks/generate.py
"""

import argparse

import torch

import tdsl
from benchmarks import models
from examples import gpt2
from tdsl.runtime import choose

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a model that suits the emulator")
    tiny, device = parser.parse_args().tiny, choose.default_device("auto")
    params = tdsl.tree_map(
        lambda x: x.to(device), models.weights(torch.float16, *(models.TINY if tiny else ()))
    )
    prompt = torch.zeros(1, 5, dtype=torch.int64, device=device)
    list(gpt2.generate(params, models.HEADS, prompt, 1 if tiny else 40))
