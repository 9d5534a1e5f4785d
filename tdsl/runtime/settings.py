"""Settings: an argument beats `TDSL_<NAME>`, which beats `[tool.tdsl]` in the nearest pyproject.toml."""

from __future__ import annotations

import os
import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tdsl.ir.errors import ConfigError, suggestion

BACKENDS = ("auto", "triton", "cpu", "interpret", "numpy")
TUNE_POLICIES = ("quick", "full", "off", "frozen")
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{middle}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for middle, base in (("", 1000), ("i", 1024))
}


@dataclass(frozen=True)
class Settings:
    backend: str
    tune: str
    disable: frozenset[str]
    tuning_cache: Path
    cache_dir: Path
    workspace_limit: int | None
    progress: str
    #: For each setting, where its value came from, in words.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)


def _one_of(options: tuple[str, ...], value: Any) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(suggestion(value, options))
    return value


def _names(value: Any) -> frozenset[str]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(n, str) for n in names):
        raise ValueError("Give the names of passes, as a list or separated by commas.")
    return frozenset(names)


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise ValueError("Give the path of a folder.")
    return Path(os.path.expanduser(value))


def _bytes(value: Any) -> int | None:
    text = str(value).strip().lower()
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", text)
    if match and match[2] in _UNITS:
        return int(float(match[1]) * _UNITS[match[2]])
    if text != "none":
        raise ValueError('Give a number of bytes, or a size such as "256MiB".')
    return None


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backend": partial(_one_of, BACKENDS),
    "tune": partial(_one_of, TUNE_POLICIES),
    "disable": _names,
    "tuning_cache": _folder,
    "cache_dir": _folder,
    "workspace_limit": _bytes,
    "progress": partial(_one_of, ("on", "off")),
}


def parse(name: str, value: Any, source: str = "an argument") -> Any:
    """One setting's value, checked."""
    try:
        return _PARSERS[name](value)
    except ValueError as error:
        raise ConfigError(f"{name} cannot be {value!r} (from {source})", str(error)) from None


def _from_project(path: Path) -> dict[str, Any]:
    try:
        project = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read settings from {path}: {error}") from None
    tools = project["tool"] if isinstance(project.get("tool"), dict) else {}
    table = tools.get("tdsl", {})
    misplaced = [name for name in project if name.lower() == "tdsl"]
    misplaced += [f"tool.{name}" for name in tools if name.lower() == "tdsl" and name != "tdsl"]
    if isinstance(project.get("tools"), dict) and "tdsl" in project["tools"]:
        misplaced.append("tools.tdsl")
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: tool.tdsl must be a table", "Put the settings under [tool.tdsl].")
    misplaced += [f"tool.tdsl.{name}" for name, value in table.items() if isinstance(value, dict)]
    if misplaced:
        raise ConfigError(
            f"{path}: tdsl reads no table [{misplaced[0]}]",
            f"Put its settings directly under [tool.tdsl]. They are {', '.join(_PARSERS)}.",
        )
    for name in table:
        if name not in _PARSERS:
            raise ConfigError(f"{path}: [tool.tdsl] has no setting {name}", suggestion(name, _PARSERS))
    return table


def _from_environment() -> dict[str, str]:
    variables = {f"TDSL_{name.upper()}": name for name in _PARSERS}
    for variable in os.environ:
        if variable.startswith("TDSL_") and variable not in variables:
            raise ConfigError(f"{variable} is not a setting", suggestion(variable, variables))
    return {
        name: text for variable, name in variables.items() if (text := os.environ.get(variable, "").strip())
    }


def _user_cache() -> Path:
    home = Path(os.path.expanduser("~"))
    if sys.platform == "darwin":
        return home / "Library" / "Caches"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or home / ".cache")


def working_folder() -> Path | None:
    """None if it has been deleted."""
    try:
        return Path.cwd()
    except OSError:
        return None


#: Stands in for a working folder that has been deleted.
FIRST_FOLDER = working_folder() or Path(os.path.expanduser("~"))


def resolve(**arguments: Any) -> Settings:
    """The settings in force now, given these arguments; one that is None is not given."""
    working = working_folder() or FIRST_FOLDER
    candidates = (folder / "pyproject.toml" for folder in (working, *working.parents))
    project = next(filter(os.path.isfile, candidates), None)
    root = project.parent if project else working
    values: dict[str, Any] = {
        "backend": "auto",
        "tune": "quick",
        "disable": frozenset(),
        "tuning_cache": root / "tuning_cache",
        "cache_dir": working / _user_cache() / "tdsl",
        "workspace_limit": None,
        "progress": "on",
    }
    sources = dict.fromkeys(values, "the default")
    environment = _from_environment()
    table = _from_project(project) if project else {}
    given = [(name, value, str(project), root) for name, value in table.items()]
    given += [(name, value, f"TDSL_{name.upper()}", working) for name, value in environment.items()]
    given += [(name, value, "an argument", working) for name, value in arguments.items() if value is not None]
    if environment.get("tune") == "frozen":
        given.append(("tune", "frozen", "TDSL_TUNE", working))
    for name, value, source, base in given:
        parsed = parse(name, value, source)
        values[name], sources[name] = base / parsed if isinstance(parsed, Path) else parsed, source
    return Settings(**values, sources=sources)
