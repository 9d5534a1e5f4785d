"""Checks, tunes and times tdsl on a GPU, the most important things first. It installs and downloads nothing.

    python -m benchmarks.gpu [--minutes 9]

The archive is written again after each step, and a run that finds it goes on with what has not passed.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.steps import ROOT, Record, Step, file_name

NEEDED = (
    "torch",
    "triton",
    "numpy",
    "sympy",
    "ml_dtypes",
    "filelock",
    "typer",
    "rich",
    "hypothesis",
    "pytest",
)
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
DTYPES = ("float16", "float32")
HEADLINE = (
    *("distilgpt2, 128-token prompt", "distilgpt2, decoding step"),
    *("softmax", "residual + RMS norm", "matmul + bias + GELU", "causal attention"),
    "causal attention with gradient",
)
#: It takes minutes to tune, and no row is timed until all of its batch are ready.
LAST = "distilgpt2, training step"
#: Fixed, so that a run on another machine knows which have passed.
SHARDS = 12
#: The seconds that a step may take.
LIMIT = 240
PYTHON = sys.executable


def first_look(rehearsal: str | None) -> Iterator[Step]:
    yield Step("doctor", [PYTHON, "-m", "tdsl", "doctor"], LIMIT)
    yield Step("demo", [PYTHON, *_demo(rehearsal)], LIMIT, {"TDSL_TUNE": "off" if rehearsal else "quick"})
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    for tool in SANITIZERS[: 1 if rehearsal else None]:
        command = [
            program or "",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            PYTHON,
            "-m",
            "benchmarks.families",
        ]
        # torch's allocator would hide an overrun, and a read of what was never written, in its large blocks.
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        yield Step(tool, command, LIMIT, environment, None if program else "there is no compute-sanitizer")


def _demo(rehearsal: str | None, *between: str) -> list[str]:
    return ["examples/demo.py", *((*between, "--length", "8", "--turns", "1") if rehearsal else ())]


def rows(names: Sequence[str], dtypes: Sequence[str], folder: Path, rehearsal: str | None) -> Iterator[Step]:
    """A process for each, so that one that spoils its CUDA context takes no other with it."""
    sizes = ["--tiny", "--peers", "eager"] if rehearsal else ["--peers", "eager", "compile"]
    for dtype in dtypes:
        for name in names:
            path = folder / "gpu-results" / f"row-{file_name(name)}-{dtype}.json"
            command = [
                PYTHON,
                "-m",
                "benchmarks.run",
                "--only",
                f"^{re.escape(name)}$",
                "--dtypes",
                dtype,
                *sizes,
            ]
            command += [
                "--seconds",
                "0.4",
                "--json",
                path,
                "--turns",
                folder / "turns",
                "--limit",
                str(LIMIT),
            ]
            yield Step(f"{name}, {dtype}", command, math.inf, {"TORCHINDUCTOR_COMPILE_THREADS": "4"})


def checks(rehearsal: str | None) -> Iterator[Step]:
    pytest = [PYTHON, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", "--gpu", rehearsal or "real"]
    pytest += ["tests/runtime/test_on_gpu.py"] if rehearsal else []
    for shard in range(1, 2 if rehearsal else SHARDS + 1):
        yield Step(f"tests {shard}/{SHARDS}", [*pytest, "--shard", f"{shard}/{SHARDS}"], LIMIT)
    points = ["--points", "1000"] if rehearsal else []
    yield Step("accuracy", [PYTHON, "-m", "benchmarks.accuracy", "--backends", "triton", *points], LIMIT)
    for seed in range(1, 2 if rehearsal else 4):
        fuzz = ["check", "--backend", "triton", "--examples", "2" if rehearsal else "40", "--seed", str(seed)]
        yield Step(f"fuzz {seed}", [PYTHON, "-m", "tdsl", *fuzz], LIMIT)


def tuning(rehearsal: str | None) -> Iterator[Step]:
    warm = [PYTHON, "-m", "tdsl", "warm", "--budget", "1" if rehearsal else "40", "--script"]
    yield Step("warm the demo", [*warm, *_demo(rehearsal, "--")], LIMIT)
    yield Step(
        "warm GPT-2", [*warm, "benchmarks/generate.py", *(["--", "--tiny"] if rehearsal else [])], LIMIT
    )


def stages(folder: Path, workers: int, rehearsal: str | None) -> list[list[Step]]:
    from benchmarks.run import GPU_ROWS, ROWS, TINY_ROWS

    names = [row.name for row in (TINY_ROWS if rehearsal else ROWS)]
    headline, others, last = (
        [x for x in wanted if x in names]
        for wanted in (HEADLINE, [x for x in names if x not in (*HEADLINE, LAST)], [LAST])
    )

    def batches(
        names: Sequence[str], most: int = workers, dtypes: Sequence[str] = DTYPES
    ) -> list[list[Step]]:
        """A batch is compiled side by side, and then timed one row at a time."""
        steps = list(rows(names, dtypes[:1] if rehearsal else dtypes, folder, rehearsal))
        count = math.ceil(len(steps) / most)
        return [steps[n * len(steps) // count : (n + 1) * len(steps) // count] for n in range(count)]

    # A search whose entries are kept has the GPU to itself.
    tuned = [[step] for step in tuning(rehearsal)]
    return [
        list(first_look(rehearsal)),
        *batches(headline),
        list(checks(rehearsal)),
        *tuned,
        # Each holds gigabytes for the truth and the peers.
        *batches([row.name for row in GPU_ROWS if not rehearsal], min(workers, 2), DTYPES[:1]),
        *batches(others),
        *batches(last),
    ]


def environment(folder: Path, rehearsal: str | None) -> dict[str, str]:
    paths = [str(ROOT), rehearsal and str(ROOT / "tests" / "emulator" / "site"), os.environ.get("PYTHONPATH")]
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("TDSL_")},
        **({"EMULATED_GPU": rehearsal} if rehearsal else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "TDSL_CACHE_DIR": str(folder / "cache"),
        "TDSL_TUNING_CACHE": str(folder / "gpu-results" / "tuning_cache"),
        "TEST_CACHE_DIR": str(folder / "tests"),
    }


def gather_figures(record: Record, steps: Sequence[Step]) -> list[str]:
    """Joins the figures of the rows that have passed, and gives them as a table."""
    paths = (record.results / f"row-{file_name(step.name)}.json" for step in steps if record.passed(step))
    parts = [json.loads(path.read_text(encoding="utf-8")) for path in paths if path.exists()]
    if not parts:
        return []
    measured = [row for part in parts for row in part["rows"]]
    (record.results / "figures.json").write_text(json.dumps({**parts[0], "rows": measured}, indent=1) + "\n")
    record.save()
    return [
        report.HEADER,
        *map(report.line, measured),
        "",
        *report.summary(measured),
        str(parts[0]["machine"]),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="the archive; by default gpu-results.tar.gz")
    parser.add_argument("--minutes", type=float, default=9, help="when to stop")
    parser.add_argument("--only", default="", help="a regular expression that the steps' names must contain")
    parser.add_argument("--again", action="store_true", help="also run the steps that have passed")
    parser.add_argument("--rehearse", metavar="TARGET", help="run on the emulator, at tiny sizes")
    options = parser.parse_args(argv)
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"{PYTHON} lacks {', '.join(missing)}, and this command installs nothing.")
    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("This needs a GPU, and torch finds none. `make test-ptx` runs the kernels on an emulator.")
    archive = options.output or Path(f"gpu-results{'-rehearsal' * bool(options.rehearse)}.tar.gz")
    archive.parent.mkdir(parents=True, exist_ok=True)
    workers = min(len(os.sched_getaffinity(0)), 16)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        every = stages(folder, workers, options.rehearse)
        chosen = [[step for step in stage if re.search(options.only, step.name)] for stage in every]
        if not (steps := [step for stage in chosen for step in stage]):
            parser.error(f"no step's name contains {options.only!r}")
        record = Record(folder, archive, environment(folder, options.rehearse), 60 * options.minutes)
        for step in steps if options.again else ():
            record.outcomes.pop(step.name, None)
        try:
            record.run(chosen, workers)
        except KeyboardInterrupt:
            print("Stopped.")
        print("", *gather_figures(record, [step for stage in every for step in stage]), "", sep="\n")
    left = [step for step in steps if not record.passed(step)]
    print(*map(record.line, left), f"{len(steps) - len(left)} of {len(steps)} steps have passed.", sep="\n")
    print(f"The logs, figures and tuning entries are in {archive}.", "Run this again to go on." * bool(left))
    sys.exit(bool(left))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
