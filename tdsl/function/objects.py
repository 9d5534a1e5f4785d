"""Looks into Python objects as they are stored, without running their properties or other code."""

from __future__ import annotations

import abc
import collections
import enum
import inspect
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tdsl.function.reads import Access, is_library

#: Of a longer container, only the identity, the length and the tensors that were used are guarded.
MOST_ITEMS = 1024
MISSING = object()
VALUES = (type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic, np.dtype)
VALUES += (torch.dtype, torch.device)  # type: ignore[assignment]
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_FIELDS = (types.MemberDescriptorType, type(vars(Access)["key"]))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance`, without asking a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and is_a(a, VALUES) and repr(a) == repr(b))


def is_container(value: Any) -> bool:
    """Whether this is one of Python's own, whose items can be listed without running the user's code."""
    methods = (getattr(type(value), name, None) for name in ("__iter__", "__getitem__", "values"))
    return is_a(value, CONTAINERS) and not any(map(inspect.isfunction, methods))


def items(container: Any) -> list[Any]:
    return list(container.values() if is_a(container, dict) else container)


def contents(container: Any) -> list[Any]:
    """Everything in it, and in the containers in it."""
    found, seen = [container], set()
    for value in found:
        if is_container(value) and id(value) not in seen:
            seen.add(id(value))
            found += [len(value), *(items(value) if len(value) <= MOST_ITEMS else ())]
    return found


def own_attributes(value: Any) -> Mapping[str, Any] | None:
    try:
        own = value.__dict__
    except Exception:  # a proxy's __getattr__ may raise anything
        return None
    return own if is_a(own, dict) else None


def tables(value: Any) -> dict[str, Mapping[str, Any]]:
    """The dictionaries that hold an object's own attributes, by what leads from the object to each."""
    own = own_attributes(value)
    if own is None:
        return {}
    names = [name for name in _MODULE_TABLES if name in own] if is_a(value, torch.nn.Module) else []
    return {"": own} | {f"[{name!r}]": own[name] for name in names}


def classes(value: Any, name: str) -> list[type]:
    """Those that define this attribute of `value`, the nearest first."""
    return [kind for kind in (value if is_a(value, type) else type(value)).__mro__ if name in vars(kind)]


def attribute(value: Any, name: str) -> tuple[Any, str | type | None]:
    """An attribute as it is stored, and where: in one of the `tables`, in a class, or else in a field."""
    owners = classes(value, name)
    shared: Any = vars(owners[0])[name] if owners else MISSING
    if is_a(shared, _FIELDS) and not is_a(value, type):
        try:
            return shared.__get__(value), None
        except AttributeError:
            return MISSING, None
    for where, table in tables(value).items():
        if name in table and not is_a(shared, property):
            return table[name], where
    return shared, owners[0] if owners else None


def shows(kind: type, name: str, shared: Any) -> bool:
    """Whether reading this attribute from the class gives it as it is stored, and runs no code."""
    unbound = type(shared) in (types.FunctionType, property) or not hasattr(type(shared), "__get__")
    return unbound and type(kind) in (type, abc.ABCMeta) and getattr(kind, name) is shared


def in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the name is not bound yet, or any more
        return MISSING


def item(container: Any, key: Any) -> Any:
    if is_a(container, dict):
        return dict.get(container, key, MISSING)
    return container[key] if -len(container) <= key < len(container) else MISSING


def has_items(container: Any, key: Any) -> bool:
    is_sequence = isinstance(key, int) and not is_a(container, set | frozenset)
    return is_container(container) and (is_a(container, dict) or is_sequence)


def is_library_module(value: Any) -> bool:
    return is_a(value, types.ModuleType) and is_library(vars(value).get("__name__"))


def lacks(value: Any, name: str) -> bool:
    """Whether not even code can give this attribute."""
    hooks = {*classes(value, "__getattr__"), *classes(value, "__getattribute__")}
    computed = is_a(value, types.ModuleType) or any(not is_library(kind.__module__) for kind in hooks)
    return not computed and attribute(value, name)[0] is MISSING


def package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]
