"""What untuned kernels at real sizes compile to. These are counts from plans and machine code, not times.

    python -m benchmarks.yardstick [--model llama] [--target cuda:90] [--symbolic] [--only PATTERN]

It needs no GPU. `sass.py` explains I/T. A gradient's row includes the forward pass.
"""

import argparse
import re
from dataclasses import dataclass
from typing import Any

from benchmarks.real_sizes import MODELS, ROWS, expert_bytes, lowered
from benchmarks.sass import MachineCode, assemble
from tdsl.ir.sizes import evaluate


@dataclass(frozen=True)
class Measured:
    """One launch."""

    kind: str
    programs: int
    code: MachineCode


def _kind(kernel: Any) -> str:
    if kernel.family == "attend":
        return "attention" if kernel.contraction.op == "attend" else "attention's gradient"
    return "product" if kernel.family == "contract" else kernel.family


def measure(plan: Any) -> list[Measured]:
    return [
        Measured(_kind(one.step.space.kernel), evaluate(one.launch.programs, plan.sizes), assemble(made.asm))
        for one, made in zip(plan.kernels, plan.compile())
    ]


def worst(launches: list[Measured], kind: str) -> float | None:
    """The greatest I/T among the hot loops of this kind."""
    loops = (one.code.hot_loop for one in launches if one.kind == kind)
    return max((loop.issue_per_tensor for loop in loops if loop), default=None)


def spill_share(launches: list[Measured]) -> float:
    return max((one.code.hot_loop.spill_share for one in launches if one.code.hot_loop), default=0)


KINDS = ("product", "attention", "attention's gradient")
HEADER = ["Row", "Launches", "Moved, GB", "Peak, GB", *(f"I/T, {kind}" for kind in KINDS), "Spills"]


def cells(plan: Any) -> list[str]:
    launches = measure(plan)
    ratios = (f"{ratio:.0f}" if (ratio := worst(launches, kind)) else "" for kind in KINDS)
    serialised = ", and wgmma is serialised" * any(one.code.serialised for one in launches)
    amounts = (f"{count / 1e9:.2f}" for count in (plan.bytes_moved, plan.peak_bytes))
    return [str(len(launches)), *amounts, *ratios, f"{spill_share(launches):.0%}{serialised}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--target", default="cuda:90")
    parser.add_argument("--symbolic", action="store_true", help="trace with a symbol for the length")
    parser.add_argument("--only", default="", help="a regular expression that the rows' names must contain")
    options = parser.parse_args()
    sizes = MODELS[options.model]
    print(f"| {' | '.join(HEADER)} |\n|---{'|--:' * (len(HEADER) - 1)}|")
    for row in (row for row in ROWS if re.search(options.only, row)):
        plan = lowered(row, sizes, options.target, options.symbolic)
        print(f"| {' | '.join([row, *cells(plan)])} |", flush=True)
    alone, trained = (expert_bytes(sizes, gradient) / 1e9 for gradient in (False, True))
    print(f"\nA block of experts' kernels moves {alone:.2f} GB, and {trained:.2f} GB with its gradient.")


if __name__ == "__main__":
    main()
