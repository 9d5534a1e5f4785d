"""Which measurements apply to a kernel on a device, and where new ones go."""

from __future__ import annotations

import math
import os
import platform
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from tdsl.autotune import store
from tdsl.autotune.store import Entry, Unreadable
from tdsl.codegen.configs import Space
from tdsl.ir import Sizes, bucket
from tdsl.runtime import forks
from tdsl.runtime.backend import Backend
from tdsl.runtime.settings import Settings
from tdsl.runtime.triton import gpu_name

#: What no folder would take. It lasts as long as the process, so that nothing is searched twice.
_unsaved: dict[Path, list[Entry]] = {}
_passed_over: set[Path] = set()
#: The ending of the empty file which says that a quick call had no time for a kernel.
PASSED_OVER = ".unsearched"


def local_folder(cache_dir: Path) -> Path:
    """Where calls leave what they find."""
    return cache_dir / "tuning"


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9_]+", text.lower()))


def device_kind(backend: Backend) -> str | None:
    """The name under which the device's results are kept; None for a GPU that is not here."""
    if not backend.target.is_gpu:
        return _slug(f"cpu {platform.machine()} {torch.backends.cpu.get_cpu_capability()}")
    name = gpu_name(backend.device)
    return name and _slug(f"{backend.target.name} {name}")


def size_list(space: Space, sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes[symbol] for symbol in space.kernel.symbols)


def distance(a: Sequence[int], b: Sequence[int]) -> float:
    """In doublings."""
    return sum(abs(math.log2(max(x, 1) / max(y, 1))) for x, y in zip(a, b))


def same_buckets(a: Sequence[int], b: Sequence[int]) -> bool:
    return all(bucket(x) == bucket(y) for x, y in zip(a, b))


def _legal(space: Space, entry: Entry) -> bool:
    return len(entry.sizes) == len(space.kernel.symbols) and space.admits(entry.config)


class Results:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.target, self.kind = backend.target, device_kind(backend)
        self.shared, self.local = settings.tuning_cache, local_folder(settings.cache_dir)

    @property
    def units(self) -> int:
        """The threads or multiprocessors at work."""
        return 1 if forks.is_child and not self.target.is_gpu else self.target.units

    def _paths(self, space: Space, folder: Path) -> list[Path]:
        """For a GPU that is not here, the files of every device of its architecture."""
        name = f"{space.kernel.key}{'-tf32' if space.tf32 else ''}.json"
        if self.kind is None:
            return sorted(folder.glob(f"{_slug(self.target.name)}-*/{name}"))
        return [folder / self.kind / name]

    def entries(self, space: Space, sizes: Sizes, local: bool = True) -> list[Entry]:
        """The kernel's valid entries: first those in the buckets of `sizes`, and then the nearest first."""
        found: list[Entry] = []
        for path in self._paths(space, self.shared) + (self._paths(space, self.local) if local else []):
            try:
                record = store.read(path)
            except Unreadable as problem:
                warnings.warn(f"tdsl skips a tuning file: {problem}", stacklevel=1)
                record = None
            for entry in (*(record.entries if record else ()), *_unsaved.get(path, ())):
                if _legal(space, entry):
                    found.append(entry)
                else:
                    reason = f"{dict(entry.config)} is not a config of its kernel"
                    warnings.warn(f"tdsl skips an entry of {path}: {reason}", stacklevel=1)
        return self.nearest_first(found, size_list(space, sizes))

    def nearest_first(self, entries: Sequence[Entry], sizes: Sequence[int]) -> list[Entry]:
        def remoteness(entry: Entry) -> tuple[float, ...]:
            units = round(distance([entry.units], [self.units]))
            return not same_buckets(entry.sizes, sizes), units, distance(entry.sizes, sizes), -entry.budget

        return sorted(entries, key=remoteness)

    def settles(self, entry: Entry, space: Space, sizes: Sizes, budget: float) -> bool:
        """Whether a search of `budget` seconds would only find the same again."""
        as_many = bucket(entry.units) in (bucket(self.units), bucket(self.target.units))
        near = as_many and same_buckets(entry.sizes, size_list(space, sizes))
        return near and budget <= 2 * entry.budget + 0.25

    def _mark(self, space: Space, sizes: Sizes) -> Path:
        (path,) = self._paths(space, self.local)
        buckets = [bucket(count) for count in (self.units, *size_list(space, sizes))]
        return path.with_suffix(f".{'-'.join(map(str, buckets))}{PASSED_OVER}")

    def pass_over(self, space: Space, sizes: Sizes) -> None:
        """No quick call will search these buckets. It is no entry, since nothing was measured."""
        mark = self._mark(space, sizes)
        try:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        except OSError:  # of which the binaries and the results warn
            _passed_over.add(mark)

    def was_passed_over(self, space: Space, sizes: Sizes) -> bool:
        return (mark := self._mark(space, sizes)) in _passed_over or os.path.exists(mark)

    def save(self, space: Space, entry: Entry, shared: bool) -> str | None:
        """Puts the entry in the first place that takes it, and says why if that is not the one meant."""
        trouble = None
        for folder in (self.shared, self.local)[not shared :]:
            (path,) = self._paths(space, folder)
            try:
                store.add(path, space.kernel.name, [entry], lambda old: old.place != entry.place)
                return trouble and f"{trouble}, so the result is in {path}"
            except Unreadable as problem:
                trouble = trouble or str(problem)
            except OSError as error:
                trouble = trouble or f"{folder} cannot be written ({error.strerror})"
        _unsaved.setdefault(path, []).append(entry)
        return f"{trouble}, so the result lasts only as long as this process"
