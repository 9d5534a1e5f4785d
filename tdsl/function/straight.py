"""Writes the straight-line Python that checks whether what was compiled for one call serves another."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

_VARIABLE = re.compile(r"\bv\d+\b")


class Checks:
    """Variables, and conditions on them. A variable that nothing uses is left out."""

    def __init__(self) -> None:
        self._scope: dict[str, Any] = {}
        #: A variable and its value, or None and a condition; then what the line is about.
        self._lines: list[tuple[str | None, str, str]] = []
        self._alike: dict[str, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._alike) or any(variable is None for variable, _, _ in self._lines)

    def constant(self, value: Any) -> str:
        name = f"k{id(value)}"
        self._scope[name] = value
        return name

    def let(self, expression: str, about: str = "") -> str:
        variable = f"v{len(self._lines)}"
        self._lines.append((variable, expression, about))
        return variable

    def need(self, condition: str, about: str = "") -> None:
        self._lines.append((None, condition, about))

    def need_of(self, variable: str, condition: str) -> None:
        """A condition on `x`, which is tested after the lines so far, but perhaps not at once.

        Variables with the same condition share a loop: hundreds of lines would each have to come from memory.
        """
        self._alike.setdefault(condition, []).append(variable)

    def _used(self, ending: Iterable[str]) -> list[tuple[str | None, str, str]]:
        used, kept = set(_VARIABLE.findall(" ".join(ending))), []
        for line in reversed(self._lines):
            if line[0] is None or line[0] in used:
                used.update(_VARIABLE.findall(line[1]))
                kept.append(line)
        return kept[::-1]

    def function(self, parameters: str, failure: Any, *ending: str) -> Callable[..., Any]:
        """Gives `failure` if a condition is false or cannot be evaluated, and else runs `ending`."""
        failed = f"return {self.constant(failure)}"

        source = [f"def checked({parameters}):", " try:", "  pass"]
        loops = []
        for condition, variables in self._alike.items():
            loops += [f"  for x in ({', '.join(variables)},):", f"   if not ({condition}): {failed}"]
        for variable, text, _ in self._used([*loops, *ending]):
            source.append(f"  {variable} = {text}" if variable else f"  if not ({text}): {failed}")
        source += loops
        source += [f" except Exception: {failed}", *(f" {line}" for line in ending)]

        scope = {**self._scope, "__name__": __name__}
        exec(compile("\n".join(source), "<tdsl checks>", "exec"), scope)
        return scope.pop("checked")

    def first_failure(self) -> str:
        """What the first `need` that does not hold is about, of checks without parameters; else ""."""
        scope = dict(self._scope)
        for variable, text, about in self._used(()):
            try:
                value = scope[variable or "_"] = eval(text, scope)
            except Exception:
                return about
            if variable is None and not value:
                return about
        return ""
