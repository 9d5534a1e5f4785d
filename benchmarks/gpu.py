"""Checks and times everything on a GPU, in under eight minutes, installing and downloading nothing.

    python -m benchmarks.gpu

It runs the kernel tests, tunes the examples and runs the benchmark. The archive is written again after each
step, so a run that is stopped still leaves what it had.
"""

import argparse
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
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
#: Each stage's seconds.
TESTS, TUNING, BENCHMARK = 170, 115, 170
#: The tests that take the `backend` fixture, and those written for a GPU.
ON_THE_GPU = "(triton and not test_triton) or test_on_gpu"


class Session:
    def __init__(self, folder, archive):
        self.results, self.archive, self.summary = folder / "gpu-results", archive, {}
        self.results.mkdir()
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("TDSL_")},
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "TDSL_CACHE_DIR": str(folder / "cache"),
            "TDSL_TUNING_CACHE": str(self.results / "tuning_cache"),
            "TEST_CACHE_DIR": str(folder / "tests"),
        }

    def run(self, name, arguments, deadline, **environment):
        """Runs Python, with its output in NAME.log. Gives the exit status, or None if time ran out."""
        with open(self.results / f"{name}.log", "w") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=self.environment | environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                return process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                return None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()

    def log(self, name):
        return (self.results / f"{name}.log").read_text(errors="replace")

    def record(self, stage, **facts):
        self.summary[stage] = facts
        print(f"{stage}: {json.dumps(facts)}", flush=True)
        (self.results / "summary.json").write_text(json.dumps(self.summary, indent=1) + "\n")
        partial = self.archive.with_name(self.archive.name + ".partial")
        with tarfile.open(partial, "w:gz") as archive:
            archive.add(self.results, self.results.name)
        partial.replace(self.archive)


def kernel_tests(session, seconds, device="cuda", chosen=ON_THE_GPU, pattern="test_*.py"):
    """A process for each file, so that a kernel that spoils its CUDA context takes no other file with it."""
    deadline = time.monotonic() + seconds
    files = [
        path for path in (ROOT / "tests").rglob(pattern) if re.search(r"\bbackend\b|cuda", path.read_text())
    ]
    files.sort(key=lambda path: (path.name != "test_on_gpu.py", -path.read_text().count("backend")))

    def run(path):
        name = "-".join(path.relative_to(ROOT).with_suffix("").parts)
        words = (
            "-m",
            "pytest",
            path,
            "--device",
            device,
            "-k",
            chosen,
            "-v",
            "--tb=short",
            "-pno:cacheprovider",
        )
        return name, session.run(name, words, deadline, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(min(os.cpu_count(), 16)) as pool:
        statuses = dict(pool.map(run, files))
    verdicts = [
        x
        for name in statuses
        for x in re.findall(r"^(\S+::.*) (PASSED|FAILED|ERROR) ", session.log(name), re.M)
    ]
    failed = [test for test, verdict in verdicts if verdict != "PASSED"]
    broken = [name for name, status in statuses.items() if status not in (None, 0, 1, 5)]  # 5: none chosen
    unfinished = [name for name, status in statuses.items() if status is None]
    passed = len(verdicts) - len(failed)
    session.record(
        "tests",
        ok=passed > 0 and not failed + broken,
        passed=passed,
        failed=failed + broken,
        unfinished=unfinished,
    )


def tune_examples(session, seconds):
    """GPT-2 takes part only if its weights are already on this machine."""
    deadline = time.monotonic() + seconds
    found = "from examples import gpt2; gpt2.find(gpt2.MODEL, 'model.safetensors')"
    scripts = {"demo": ["examples/demo.py"]}
    if session.run("find-gpt2", ["-c", found], deadline) == 0:
        scripts["gpt2"] = ["examples/gpt2.py", "--", "--dtype=float16"]
    for position, (name, script) in enumerate(scripts.items()):
        share = (deadline - time.monotonic()) / (len(scripts) - position)
        words = "-m", "tdsl", "warm", "--budget", f"{max(share - 35, 0):.0f}", "--script", *script
        status = session.run(f"warm-{name}", words, time.monotonic() + share)
        session.record(f"warm {name}", ok=not status, finished=status is not None)


def benchmark(session, seconds):
    """The rows come most important first, and each is saved as it is measured."""
    figures = session.results / "figures.json"
    words = "-m", "benchmarks.run", "--device", "cuda", "--json", figures, "--budget", str(seconds - 20)
    status = session.run(
        "benchmark", [*words, "--seconds", "0.3", "--peers", "eager", "compile"], time.monotonic() + seconds
    )
    print(session.log("benchmark")[-6000:])
    rows = len(json.loads(figures.read_text())["rows"]) if figures.exists() else 0
    session.record("benchmark", ok=not status and rows > 0, rows=rows, finished=status is not None)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--output", type=Path, default=Path("gpu-results.tar.gz"), help="the archive to write"
    )
    options = parser.parse_args(argv)
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}, and this command installs nothing.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            "This needs a GPU, and torch finds none. `make test` checks all that can be checked without one."
        )
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        session = Session(Path(folder), options.output)
        status = session.run("doctor", ["-m", "tdsl", "doctor"], time.monotonic() + 15)
        session.record("doctor", ok=not status, device=torch.cuda.get_device_name())
        kernel_tests(session, TESTS)
        tune_examples(session, TUNING)
        benchmark(session, BENCHMARK)
    print(f"The logs, figures and tuning results are in {options.output}.")
    sys.exit(0 if all(stage["ok"] for stage in session.summary.values()) else 1)


if __name__ == "__main__":
    main()
