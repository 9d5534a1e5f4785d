"""Tuning results on disk: FOLDER/DEVICE/KEY.json, a small sorted file per kernel and kind of device."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import filelock

from tdsl.runtime.files import write_atomically

VERSION = 1
MOST_BYTES = 1_000_000
_LOCK_SECONDS = 30.0


class Unreadable(Exception):
    """A file that we must neither use nor change."""

    def __init__(self, path: Path, reason: str, newer: bool = False) -> None:
        super().__init__(f"{path} {reason}")
        self.newer = newer


@dataclass(frozen=True)
class Entry:
    #: The values of the kernel's symbolic sizes, in the order in which it first uses them.
    sizes: tuple[int, ...]
    #: The threads or multiprocessors at work.
    units: int
    config: Mapping[str, int]
    microseconds: float
    untuned_microseconds: float
    #: The seconds that the search was allowed.
    budget: float

    @property
    def place(self) -> tuple[tuple[int, ...], int]:
        return self.sizes, self.units


@dataclass(frozen=True)
class Record:
    """One file. The kernel's name is only for readers."""

    kernel: str
    entries: tuple[Entry, ...]


def record_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*.json"))


def read(path: Path) -> Record | None:
    """None if there is no such file."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unreadable(path, f"cannot be read: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise Unreadable(path, "is over 1 MB, far more than a tuning entry needs")
    if any(line.startswith(b"<<<<<<<") for line in data.splitlines()):
        raise Unreadable(path, "holds a merge conflict: keep either side")
    try:
        document = json.loads(data)  # which finds the encoding, and skips a byte-order mark
    except (ValueError, RecursionError) as error:
        raise Unreadable(path, f"is damaged: {error}") from None
    version: Any = document.get("version") if isinstance(document, dict) else None
    if _is_count(version) and version > VERSION:
        raise Unreadable(path, f"has format version {version}, from a newer tdsl", newer=True)
    if version != VERSION or not isinstance(document.get("entries"), list):
        raise Unreadable(path, "is damaged: it lacks a version or its entries")
    return Record(str(document.get("kernel", "")), tuple(_entry(path, item) for item in document["entries"]))


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _entry(path: Path, item: Any) -> Entry:
    def is_time(value: Any) -> bool:
        return (_is_count(value) or type(value) is float) and 0 < value < math.inf

    checks: dict[str, Callable[[Any], bool]] = {
        "sizes": lambda value: isinstance(value, list) and all(map(_is_count, value)),
        "units": _is_count,
        "config": lambda value: isinstance(value, dict) and all(map(_is_count, value.values())),
        "microseconds": is_time,
        "untuned_microseconds": is_time,
        "budget": lambda value: value == 0 or is_time(value),
    }
    for name, check in checks.items():
        if not isinstance(item, dict) or not check(item.get(name)):
            raise Unreadable(path, f"is damaged: an entry has no valid {name}")
    return replace(Entry(**{name: item[name] for name in checks}), sizes=tuple(item["sizes"]))


def _text(record: Record) -> str:
    """One entry a line, so that a diff shows which changed."""
    lines = ",\n".join(f"    {json.dumps(asdict(entry), sort_keys=True)}" for entry in record.entries)
    head = f'  "version": {VERSION},\n  "kernel": {json.dumps(record.kernel)},\n'
    return f'{{\n{head}  "entries": [\n{lines}\n  ]\n}}\n'


def merged(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """Sorted, with the fastest of those measured at the same place, whatever order they come in."""
    best: dict[object, Entry] = {}
    for entry in sorted(entries, key=lambda e: (e.place, e.microseconds, sorted(e.config.items()))):
        best.setdefault(entry.place, entry)
    return tuple(best.values())


def add(
    path: Path, kernel: str, entries: Sequence[Entry], keep: Callable[[Entry], bool] = lambda entry: True
) -> bool:
    """Merges `entries` with those of the file's that are to `keep`; says whether the file changed.

    Raises Unreadable or OSError, and then leaves the file as it was.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:  # the operating system frees the lock if its holder dies, but not if it is stopped
        locked = filelock.FileLock(path.with_name(".lock")).acquire(_LOCK_SECONDS)
    except filelock.Timeout:
        raise Unreadable(path, "is locked by another process") from None
    with locked:
        old = read(path) or Record(kernel, ())
        new = Record(old.kernel, merged([*filter(keep, old.entries), *entries]))
        data = _text(new).encode()
        if len(data) > MOST_BYTES:
            raise Unreadable(path, "would grow past 1 MB")
        if new != old:
            write_atomically(path, data, durable=True)
        return new != old
