"""Turns users' text into Python identifiers and comments that cannot alter the code around them."""

from __future__ import annotations

import keyword
import os
import re

from tdsl.codegen.triton.helpers import HELPERS
from tdsl.ir import Location

#: Names that generated code needs, and those that Triton's launcher and interpreter put beside them.
_RESERVED = frozenset(
    {*keyword.kwlist, *HELPERS, "triton", "tl", "libdevice", "torch", "range", "float", "min", "max"}
    | {"grid", "warmup", "options", "params", "specialization", "backend", "debug", "self"}
    | {"num_warps", "num_stages", "enable_fp_fusion", "specialize_impl", "interpreter_semantic"}
)


def identifier(text: str) -> str:
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text))[:48]
    return name if name[:1].isalpha() else f"v{name}"


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, *reserved: str) -> None:
        self.taken = {*_RESERVED, *reserved}
        self.counts: dict[str, int] = {}

    def fresh(self, text: str) -> str:
        name = stem = identifier(text)
        while name in self.taken:
            self.counts[stem] = self.counts.get(stem, 0) + 1
            name = f"{stem}{'' if stem == 'v' else '_'}{self.counts[stem]}"
        self.taken.add(name)
        return name


def comment(location: Location) -> str:
    text = f"# {os.path.basename(location.file)}:{location.line}: {location.text}".rstrip(": ")
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= 120 else f"{text[:117]}..."


def assigned_at(location: Location | None) -> str | None:
    """The variable to which the user's line assigns."""
    match = location and re.match(r"(\w+) *=[^=]", location.text)
    return match[1] if match else None
