"""Builds the emulator's C."""

from __future__ import annotations

import atexit
import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path


@cache
def folder() -> Path:
    made, owner = tempfile.mkdtemp(prefix="emulated-gpu-"), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(made, ignore_errors=True))
    return Path(made)


@cache
def library(source: str, name: str, *flags: str) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", Path(__file__).with_name(source)]
    subprocess.run([*command, "-o", folder() / name, *flags], check=True)
    return ctypes.CDLL(str(folder() / name))
