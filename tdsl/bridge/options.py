"""What both ways in share: their options, and the warning about a library call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from tdsl.aten.nodes import name_of
from tdsl.aten.rules import names_of
from tdsl.aten.translator import place_of
from tdsl.ir.errors import ConfigError, TraceError, suggestion


def check_names(options: Mapping[str, Any], known: tuple[str, ...], what: str) -> None:
    for name in options:
        if name not in known:
            raise ConfigError._here(f"{what} has no option {name!r}", suggestion(name, known))


def has_effects(node: fx.Node) -> bool:
    """torch wraps such an operator, and passes it an empty tensor that only keeps it in its place."""
    return name_of(node) == "with_effects"


def called(node: fx.Node) -> str:
    """The name of the user's operator, which torch may have wrapped."""
    wrapped = next((x for x in node.args[:2] if isinstance(x, torch._ops.OpOverload)), None)
    return names_of(wrapped)[1] if wrapped else name_of(node)


@dataclass
class LibraryCalls:
    """Tells of each operation that runs in torch, once for each line."""

    strict: bool = False
    told: set[tuple[str, str, int]] = field(default_factory=set)

    def report(self, node: fx.Node, reason: object) -> None:
        name, place = called(node), place_of(node)
        problem = f"{name} runs in torch, as a library call, because {reason}"
        if self.strict:
            raise TraceError(problem, 'Without "strict", this is only a warning.', at=place)
        if (key := (name, place.file, place.line)) not in self.told:
            self.told.add(key)
            place.warn(f"tdsl: {problem} ({place})")
