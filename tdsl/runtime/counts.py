"""How much work a jitted function has caused."""

from dataclasses import dataclass


@dataclass
class Counts:
    traces: int = 0
    #: Launches that were compiled.
    compiles: int = 0
    #: Searches for a kernel's config.
    tunings: int = 0
