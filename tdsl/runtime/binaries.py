"""The binary cache: one checksummed file for each compiled launch, named by all that decided it."""

from __future__ import annotations

import hashlib
import io
import math
import os
import threading
import warnings
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tdsl.codegen.c.joining import joinable
from tdsl.ir.errors import CacheMiss, CompileError
from tdsl.runtime import forks, jobs
from tdsl.runtime.backend import Backend, Binary, Variant
from tdsl.runtime.counts import Counts
from tdsl.runtime.cpu import CpuBackend
from tdsl.runtime.files import write_atomically

#: The folder's size, beyond which the binaries unused for longest go.
MOST_BYTES = 2 << 30
_MOST_IN_MEMORY = 1024

Files = dict[str, bytes]
Failure = CompileError | CacheMiss


class _Printed(NamedTuple):
    variant: Variant
    #: Anonymous, if binaries are kept.
    source: str
    path: Path


@dataclass
class _Held:
    binary: Binary
    #: The compiler's output, until it has been written.
    unsaved: Files | None = None


@dataclass
class _Claim:
    """Says that some thread is compiling a binary."""

    settled: threading.Event = field(default_factory=threading.Event)
    #: None if that thread was interrupted.
    outcome: _Held | CompileError | None = None


#: Both by path and device.
_held: OrderedDict[tuple[Path, str], _Held] = OrderedDict()
_claims: dict[tuple[Path, str], _Claim] = {}
_lock = forks.lock()
forks.in_child.append(_claims.clear)
#: For each folder, what this process may still write before it measures the folder again.
_allowance: dict[Path, int] = {}


def binary_folder(cache_dir: Path) -> Path:
    return cache_dir / "binaries"


def read_binary(path: Path) -> Files | None:
    """None if the file is missing, damaged, or not what its name says."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.comment.decode() == path.stem:
                return {name: archive.read(name) for name in archive.namelist()}
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        pass
    return None


def _write_binary(path: Path, files: Files) -> int:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = path.stem.encode()
        for name, content in files.items():
            archive.writestr(name, content)
    write_atomically(path, data.getvalue())
    return data.tell()


def shrink(folder: Path, most_bytes: int) -> list[Path]:
    """Deletes the binaries unused for longest until the rest fit."""
    found = []
    for path in folder.glob("*.zip"):
        with suppress(OSError):  # another process may be doing the same
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    deleted = []
    for _, size, path in sorted(found, reverse=True):
        most_bytes -= size
        if most_bytes < 0:
            path.unlink(missing_ok=True)
            deleted.append(path)
    return deleted


class Binaries:
    """Looks in memory, then on disk, and then compiles. Equal keys mean equal code, in any process."""

    def __init__(
        self,
        backend: Backend,
        cache_dir: Path,
        counts: Counts,
        frozen: bool = False,
        deadline: float = math.inf,
    ) -> None:
        """Compilers that are still running at the `deadline` are stopped, and `get` raises OutOfTime."""
        self.backend, self.folder, self.counts = backend, binary_folder(cache_dir), counts
        self.frozen, self.deadline = frozen and backend.native, deadline

    def _printed(self, variant: Variant) -> _Printed:
        source = self.backend.source(variant.launch, anonymous=self.backend.native)
        key = hashlib.sha256(f"{self.backend.fingerprint(variant)}\n{source}".encode()).hexdigest()
        return _Printed(variant, source, self.folder / f"{key[:40]}.zip")

    def get(self, variants: Iterable[Variant], count: int, save: bool = True) -> list[Binary | Failure]:
        """Compiles in parallel, and meanwhile takes the next of the variants, which are about `count`.

        Without `save`, new binaries reach the disk only if asked for again.
        """
        wanted: list[_Printed] = []
        found: dict[Path, _Held | CompileError | None] = {}

        def is_missing(one: _Printed) -> bool:
            wanted.append(one)
            if one.path in found:
                return False
            found[one.path] = self._find(one.path, one.variant)
            return found[one.path] is None and not self.frozen

        rest, size = map(self._printed, variants), self._batch_size(count)
        batches = iter(lambda: list(islice(rest, size)), [])
        found |= self._compile_once(list(filter(is_missing, batch)) for batch in batches)
        distinct = {one.path: one for one in wanted}
        while not self.frozen and (left := [[distinct[path]] for path, held in found.items() if not held]):
            found |= self._compile_once(left)
        results: dict[Path, Binary | Failure] = {}
        for path, one in distinct.items():
            held = found[path] or CacheMiss(f"{one.variant.launch.name} has no binary")
            if isinstance(held, _Held):
                self._hold(path, held, save)
            results[path] = held.binary if isinstance(held, _Held) else held
        return [results[one.path] for one in wanted]

    def _batch_size(self, count: int) -> int:
        """So that each compiler gets as many batches as the others, and as few as may be."""
        most = self.backend.together if isinstance(self.backend, CpuBackend) else 1
        each = math.ceil(max(count, 1) / jobs.compilers())
        return math.ceil(each / math.ceil(each / most))

    def _key(self, path: Path) -> tuple[Path, str]:
        return path, str(self.backend.device)

    def _find(self, path: Path, variant: Variant) -> _Held | None:
        held = _held.get(self._key(path))
        if held is None and self.backend.native and (files := read_binary(path)) is not None:
            with suppress(CompileError):
                held = _Held(self.backend.load(variant, files))
            if not self.frozen:
                with suppress(OSError):
                    os.utime(path)
        return held

    def _compile_once(self, batches: Iterable[list[_Printed]]) -> dict[Path, _Held | CompileError | None]:
        """Compiles those that no other thread is compiling, and then waits for the rest."""
        claims: dict[Path, _Claim] = {}
        mine: dict[Path, _Claim] = {}

        def is_mine(one: _Printed) -> bool:
            claim = claims[one.path] = mine[one.path] = _Claim()
            with _lock:
                if held := _held.get(self._key(one.path)):
                    claim.outcome = held
                    return False
                if (first := _claims.setdefault(self._key(one.path), claim)) is not claim:
                    claims[one.path] = first
                    return False
                self.counts.compiles += self.backend.native
                return True

        def works() -> Iterator[tuple[tuple[Path, ...], str, Callable[[], None]]]:
            for batch in batches:
                for group in joinable({one: one.source for one in filter(is_mine, batch)}):
                    paths = tuple(one.path for one in group)
                    yield paths, group[0].variant.launch.name, partial(self._compile, group, mine)

        try:
            for paths, error in jobs.in_parallel(works(), self.deadline).items():
                for path in paths:
                    mine[path].outcome = mine[path].outcome or error
        finally:
            for path, claim in mine.items():
                self._settle(path, claim)
        for claim in claims.values():
            claim.settled.wait()
        return {path: claim.outcome for path, claim in claims.items()}

    def _compile(self, group: Sequence[_Printed], claims: dict[Path, _Claim]) -> None:
        for (variant, _, path), files in zip(group, self._together(group)):
            try:
                files = files or self.backend.compile(variant)
                held = _Held(self.backend.load(variant, files), files if self.backend.native else None)
                claims[path].outcome = held
                self._hold(path, held, save=False)
            except jobs.Overrun:
                raise
            except CompileError as error:
                claims[path].outcome = jobs.detached(error)
            self._settle(path, claims[path])

    def _together(self, group: Sequence[_Printed]) -> Sequence[Files | None]:
        """None for each that must be compiled alone, which is how an error finds its kernel."""
        if len(group) > 1 and isinstance(self.backend, CpuBackend):
            try:
                return self.backend.compile_together([x.source for x in group], group[0].variant.launch.name)
            except jobs.Overrun:
                raise
            except CompileError:
                pass
        return [None] * len(group)

    def _settle(self, path: Path, claim: _Claim) -> None:
        with _lock:
            if _claims.get(self._key(path)) is claim:
                del _claims[self._key(path)]
        claim.settled.set()

    def _hold(self, path: Path, held: _Held, save: bool) -> None:
        with _lock:
            _held[self._key(path)] = held
            _held.move_to_end(self._key(path))
            while len(_held) > _MOST_IN_MEMORY:
                _held.popitem(last=False)
        if not save or self.frozen or (files := held.unsaved) is None:
            return
        try:
            left = _allowance.get(self.folder, 0) - _write_binary(path, files)
            held.unsaved = None
            if left < 0:
                shrink(self.folder, MOST_BYTES - MOST_BYTES // 64)
            _allowance[self.folder] = MOST_BYTES // 64 if left < 0 else left
        except OSError as error:
            message = f"tdsl cannot keep binaries in {self.folder} ({error.strerror}): set cache_dir"
            warnings.warn(message, stacklevel=1)

    def on_disk(self, variant: Variant) -> bool:
        """Whether a new process would find the binary."""
        path = self._printed(variant).path
        if read_binary(path) is not None:
            return True
        with _lock:
            if (held := _held.get(self._key(path))) and held.unsaved is None:
                del _held[self._key(path)]  # so that it is made again
        return False
