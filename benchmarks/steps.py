"""Runs commands as steps whose outcomes are kept in an archive, so that a later run does only the rest."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import tarfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str | Path]
    seconds: float
    environment: Mapping[str, str] = field(default_factory=dict)
    #: Why it cannot run on this machine.
    obstacle: str | None = None


def file_name(name: str) -> str:
    return "-".join(re.findall(r"\w+", name.lower()))


class Record:
    """Each step has "passed", "failed", "timed out", been "skipped", or is "not reached"."""

    def __init__(self, folder: Path, archive: Path, environment: Mapping[str, str], seconds: float) -> None:
        self.results, self.archive, self.environment = folder / "gpu-results", archive, environment
        self.deadline = time.monotonic() + seconds
        self.outcomes: dict[str, dict[str, object]] = {}
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self.results.mkdir()
        if archive.exists():
            with tarfile.open(archive) as earlier:
                earlier.extractall(folder, filter="data")
            self.outcomes = json.loads((self.results / "summary.json").read_text(encoding="utf-8"))

    def passed(self, step: Step) -> bool:
        return self.outcomes.get(step.name, {}).get("status") == "passed"

    def run(self, stages: Sequence[Sequence[Step]], workers: int) -> None:
        """One stage after another, and the steps of each side by side."""
        for step in (step for stage in stages for step in stage):
            self.outcomes.setdefault(step.name, {"status": "not reached"})
        self.save()
        with ThreadPoolExecutor(workers) as pool:
            try:
                for stage in stages:
                    list(pool.map(self._run, [step for step in stage if not self.passed(step)]))
            finally:  # on Ctrl-C, what is running stays as it was
                with self._lock:
                    self.deadline, running, self._running = 0, self._running, set()
                for process in running:
                    _kill(process)

    def _run(self, step: Step) -> None:
        if step.obstacle:
            return self._note(step, status="skipped", why=step.obstacle)
        began, log = time.monotonic(), self.results / f"{file_name(step.name)}.log"
        with self._lock:
            if (left := self.deadline - began) <= 0:
                return None
            with log.open("w") as output:
                process = subprocess.Popen(
                    step.command,
                    cwd=ROOT,
                    env={**self.environment, **step.environment},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            self._running.add(process)
        try:
            code = process.wait(min(step.seconds, left))
        except subprocess.TimeoutExpired:
            code = -signal.SIGALRM  # as for a step that keeps its own time
        _kill(process)
        with self._lock:
            if process not in self._running:
                return None
            self._running.remove(process)
        status = {0: "passed", -signal.SIGALRM: "timed out"}.get(code, "failed")
        last = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2][:200]
        why = {"why": f"exit status {code}: {last}"} if status == "failed" else {}
        return self._note(step, status=status, seconds=round(time.monotonic() - began), **why)

    def _note(self, step: Step, **outcome: object) -> None:
        with self._lock:
            self.outcomes[step.name] = outcome
            print(self.line(step), flush=True)
            self.save()

    def line(self, step: Step) -> str:
        outcome = self.outcomes[step.name]
        seconds = f" ({outcome['seconds']} s)" if "seconds" in outcome else ""
        return f"{outcome['status']:11} {step.name}{seconds}  {outcome.get('why', '')}".rstrip()

    def save(self) -> None:
        (self.results / "summary.json").write_text(
            json.dumps(self.outcomes, indent=1) + "\n", encoding="utf-8"
        )
        partial = self.archive.with_name(f"{self.archive.name}.partial")
        with tarfile.open(partial, "w:gz") as archive:
            for path in sorted(self.results.rglob("*")):
                if path.suffix in (".log", ".json", ".md"):  # not what a step is about to rename
                    archive.add(path, path.relative_to(self.results.parent))
        partial.replace(self.archive)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With all that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
