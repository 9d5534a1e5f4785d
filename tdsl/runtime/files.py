"""Writes files that other processes may be reading, so that none ever sees half of one."""

from __future__ import annotations

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

_UNFINISHED = ".unfinished"


def write_atomically(path: Path, data: bytes, durable: bool = False) -> None:
    """`durable` waits for the disk, for what cannot simply be made again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{_UNFINISHED}")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def abandoned(folder: Path) -> list[Path]:
    """What killed writers left under `folder`."""
    found = []
    for path in folder.rglob(f".*{_UNFINISHED}"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - 600:
                found.append(path)
    return found
