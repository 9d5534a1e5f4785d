"""What schedules need to know of the machine that they schedule for."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tdsl.ir.errors import ConfigError

#: For each GPU: its multiprocessors, and the shared memory that one program may use.
_GPUS = {
    "cuda:80": (108, 166_912),
    "cuda:86": (82, 101_376),
    "cuda:89": (128, 101_376),
    "cuda:90": (132, 232_448),
    "cuda:100": (148, 232_448),
    "hip:gfx90a": (104, 65_536),
    "hip:gfx942": (304, 65_536),
}
_MODEST_GPU = (40, 65_536)


@dataclass(frozen=True)
class Target:
    name: str  # "cpu", "cuda:90", "hip:gfx942"…
    units: int  # threads or multiprocessors
    shared_bytes: int = 0

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def warp_size(self) -> int:
        return 64 if self.name.startswith("hip") else 32


def gpu_target(name: str) -> Target:
    if not re.fullmatch(r"cuda:(7[05]|8[0679]|90|1[012]\d)|hip:gfx(90a|942|950|1[12]\d\d)", str(name)):
        raise ConfigError(f"unknown target {name!r}", f"the usual ones are cpu, {', '.join(_GPUS)}")
    return Target(name, *_GPUS.get(name, _MODEST_GPU))
