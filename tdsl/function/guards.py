"""Guards the Python state that a trace read, without keeping any of it alive.

The paths of `reads` are followed twice from the function and its static arguments. The first walk keeps
pace with the trace, to learn what the trace itself changes. The second leaves that out, and writes a check
for everything else.
"""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tdsl.function.reads import Path, Step, is_library
from tdsl.function.straight import Checks

#: Of a longer container, only the identity, the length and the tensors that were used are guarded.
_MOST_ITEMS = 1024
_MISSING = object()
_VALUES = (type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic, np.dtype)
_VALUES += (torch.dtype, torch.device)  # type: ignore[assignment]
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_FIELDS = (types.MemberDescriptorType, type(vars(Step)["key"]))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
#: Where methods, partials, properties and other wrappers keep what they call.
_WRAPPED = ("__self__", "__func__", "func", "args", "keywords", "fget", "__wrapped__")

#: By the id of each tensor that the trace used, the attributes or calls of it that must stay the same.
Used = Mapping[int, Mapping[str, Any]]


class Guard(NamedTuple):
    #: Gives the captured tensors, or None if the trace does not fit the present state.
    read: Callable[[], Sequence[Any] | None]
    #: Names what has changed.
    change: Callable[[], str]
    #: The objects without which it can never hold again.
    needs: Sequence[weakref.ref[Any]]


class _Place(NamedTuple):
    value: Any
    #: The variable that has the value in the checks, and how the user would write it.
    variable: str
    label: str


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance`, without asking a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and _is(a, _VALUES) and repr(a) == repr(b))


def _is_container(value: Any) -> bool:
    """Whether this is one of Python's own, whose items can be listed without running the user's code."""
    methods = (getattr(type(value), name, None) for name in ("__iter__", "__getitem__", "values"))
    return _is(value, _CONTAINERS) and not any(map(inspect.isfunction, methods))


def _items(container: Any) -> list[Any]:
    return list(container.values() if _is(container, dict) else container)


def _contents(container: Any) -> list[Any]:
    """Everything in it, and in the containers in it."""
    found, seen = [container], set()
    for value in found:
        if _is_container(value) and id(value) not in seen:
            seen.add(id(value))
            found += [len(value), *(_items(value) if len(value) <= _MOST_ITEMS else ())]
    return found


def _own_attributes(value: Any) -> Mapping[str, Any] | None:
    if _is(value, type):
        return None
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _tables(value: Any) -> dict[str, Mapping[str, Any]]:
    """The dictionaries that hold an object's own attributes, by what leads from the object to each."""
    own = _own_attributes(value)
    if own is None:
        return {}
    names = [name for name in _MODULE_TABLES if name in own] if _is(value, torch.nn.Module) else []
    return {"": own} | {f"[{name!r}]": own[name] for name in names}


def _classes(value: Any, name: str) -> list[type]:
    """Those that define this attribute of `value`, the nearest first."""
    return [kind for kind in (value if _is(value, type) else type(value)).__mro__ if name in vars(kind)]


def _attribute(value: Any, name: str) -> tuple[Any, str | type | None]:
    """An attribute as it is stored, and where: in one of the `_tables`, in a class, or else in a field."""
    classes = _classes(value, name)
    shared: Any = vars(classes[0])[name] if classes else _MISSING
    if _is(shared, _FIELDS) and not _is(value, type):
        try:
            return shared.__get__(value), None
        except AttributeError:
            return _MISSING, None
    for where, table in _tables(value).items():
        if name in table and not _is(shared, property):
            return table[name], where
    return shared, classes[0] if classes else None


def _cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the name is not bound yet, or any more
        return _MISSING


def _item(container: Any, key: Any) -> Any:
    if _is(container, dict):
        return dict.get(container, key, _MISSING)
    return container[key] if -len(container) <= key < len(container) else _MISSING


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


class _Walk:
    """An object *escapes* where a path ends: from there on, any code may read any part of it."""

    def __init__(self, roots: Sequence[tuple[str, Any]], skip: Collection[Hashable], used: Used) -> None:
        self.checks = Checks()
        self.needs: dict[int, weakref.ref[Any]] = {}
        #: The variable of each tensor or array that a guarded path leads to, by its id.
        self.arrays: dict[int, str] = {}
        #: For each link that was met, a way to read it again, its value then, and the name that assigns it.
        self.links: dict[Hashable, tuple[Callable[[], list[Any]], list[Any], str]] = {}
        self._skip, self._used = skip, used
        self._places: dict[Hashable, _Place] = {}
        self._escaped: dict[int, _Place] = {}
        self._objects: list[_Place] = []
        self._functions: list[_Place] = []
        self._anywhere: dict[Path, None] = {Path("any", steps=(Step(False, "__call__"),)): None}
        self._cells: dict[tuple[str, Path], None] = {}
        self._todo: collections.deque[tuple[Any, ...]] = collections.deque()
        for label, value in roots:
            for part in (value.__self__, value.__func__) if _is(value, types.MethodType) else (value,):
                self._later(self._escape, _Place(part, self.checks.let(self._held(part), label), label))
        self._finish()

    def add(self, path: Path, scope: dict[str, Any], file: str) -> None:
        if path.root == "global":
            if path.name in scope or path.use == "store":
                self._follow(self._item(_Place(scope, self.checks.constant(scope), ""), path.name), path)
        elif path.root == "import":
            if (module := sys.modules.get(path.name)) is not None:
                self._escape(_Place(module, self.checks.constant(module), path.name))
        elif path.root == "any":
            self._from_anywhere(path)
        elif (file, path) not in self._cells:
            self._cells[file, path] = None
            for function in self._functions:
                self._later(self._enclosed, function, file, path)
        self._finish()

    def _later(self, *call: Any) -> None:
        """Objects may be linked more deeply than Python can recurse."""
        self._todo.append(call)

    def _finish(self) -> None:
        while self._todo:
            function, *args = self._todo.popleft()
            function(*args)

    def _held(self, value: Any) -> str:
        """An expression for `value`, weak where Python allows."""
        try:
            return f"{self.checks.constant(self.needs.setdefault(id(value), weakref.ref(value)))}()"
        except TypeError:
            return self.checks.constant(value)

    def _note(self, link: Hashable, read: Callable[[], list[Any]], name: Any = "") -> bool:
        """Whether the link is one to guard."""
        if link not in self.links:
            self.links[link] = read, read(), name
        return link not in self._skip

    def _through(self, holder: _Place, suffix: str, value: Any, label: str = "") -> _Place:
        """Follows a link that needs no guard of its own."""
        if (link := (id(holder.value), suffix)) not in self._places:
            label = label or holder.label
            self._places[link] = _Place(value, self.checks.let(holder.variable + suffix, label), label)
        return self._places[link]

    def _guarded(self, link: Hashable, expression: str, value: Any, label: str) -> _Place:
        if link not in self._places:
            place = self._places[link] = _Place(value, self.checks.let(expression, label), label)
            if condition := self._condition(place):
                self.checks.need(condition, label)
        return self._places[link]

    def _condition(self, place: _Place) -> str:
        value, x, constant = place.value, place.variable, self.checks.constant
        if _is(value, types.ModuleType) and is_library(value.__name__):
            return ""
        if value is None or value is _MISSING or _is(value, bool):
            return f"{x} is {constant(value)}"
        if _is(value, _VALUES):
            return f"{x} is {constant(value)} or {constant(_same)}({x}, {constant(value)})"
        if _is(value, torch.Tensor | np.ndarray) and id(value) in self._used:
            self.arrays.setdefault(id(value), x)
        if _is(value, torch.Tensor):
            # torch cannot swap a tensor that has a weak reference. One that takes over the id is as good.
            if id(value) not in self._used:
                return f"isinstance({x}, {constant(torch.Tensor)})"
            return f"id({x}) == {id(value)}"
        if _is_container(value) or (not type(value).__weakrefoffset__ and _tables(value)):
            return f"type({x}) is {constant(type(value))}"
        if _package(value) == "tdsl" and not callable(value):  # a size, a dtype or a spec
            return f"{x} is {constant(value)}"
        return f"{x} is {self._held(value)} is not None"

    def _item(self, holder: _Place, key: Any) -> _Place | None:
        container, link = holder.value, (id(holder.value), key, "item")
        assigned_by = "" if holder.label else key
        if not self._note(link, lambda: [_item(container, key)], assigned_by):
            return None
        if id(container) in self._skip and not _is(container, dict):
            return None
        value, text = _item(container, key), self.checks.constant(key)
        expression = f"{holder.variable}[{text}]"
        if _is(container, dict) and (value is _MISSING or type(container) is not dict):
            expression = f"dict.get({holder.variable}, {text}, {self.checks.constant(_MISSING)})"
        elif value is _MISSING:
            return None
        return self._guarded(link, expression, value, f"{holder.label}[{key!r}]" if holder.label else key)

    def _table(self, holder: _Place, where: str) -> _Place:
        own = self._through(holder, ".__dict__", _own_attributes(holder.value))
        return self._through(own, where, _tables(holder.value)[where]) if where else own

    def _lacks(self, holder: _Place, name: str, tables: Collection[str]) -> None:
        for table in (self._table(holder, where) for where in tables):
            self._item(table, name)

    def _attribute(self, holder: _Place, name: str, use: str) -> _Place | None:
        """None where the attribute is missing, or is the result of code."""
        owner, link, label = holder.value, (id(holder.value), name, "attribute"), f"{holder.label}.{name}"
        if name == "__dict__" and _tables(owner):
            return self._table(holder, "")
        if not self._note(link, lambda: [_attribute(owner, name)[0]], name) or use == "store":
            return None
        value, where = _attribute(owner, name)
        if value is _MISSING:
            self._lacks(holder, name, _tables(owner) if use == "try" else ())
            return None
        if where is None:
            return self._guarded(link, f"{holder.variable}.{name}", value, label)
        if isinstance(where, str):
            return self._guarded(link, f"{self._table(holder, where).variable}[{name!r}]", value, label)
        found = []
        for kind in _classes(owner, name):  # all, for `super()`
            if not is_library(kind.__module__):
                shared = self._through(_Place(kind, self.checks.constant(kind), label), ".__dict__", kind)
                expression = f"{shared.variable}[{name!r}]"
                found.append(self._guarded((id(kind), name, "class"), expression, vars(kind)[name], label))
        if found and not name.startswith("__"):
            self._lacks(holder, name, list(_tables(owner))[:1])
        if found and not hasattr(type(value), "__get__") and found[0].value is value:
            return found[0]
        for place in found:
            self._later(self._escape, place)
        return None

    def _enclosed(self, function: _Place, file: str, path: Path) -> None:
        code = function.value.__code__
        if code.co_filename != file or path.name not in code.co_freevars:
            return
        cell = function.value.__closure__[number := code.co_freevars.index(path.name)]
        value = _cell(cell)
        guarded = self._note(id(cell), lambda: [_cell(cell)], path.name)
        if guarded and value is not _MISSING and type(value) not in (int, float):  # a number is a constant
            expression = f"{function.variable}.__closure__[{number}].cell_contents"
            self._follow(self._guarded(id(cell), expression, value, path.name), path)

    def _follow(self, place: _Place | None, path: Path) -> None:
        for n, (is_item, key) in enumerate(path.steps):
            if place is None:
                return self._from_anywhere(Path("any", steps=path.steps[n:], use=path.use))
            holder, value = place, place.value
            if _is(value, types.ModuleType) and is_library(value.__name__):
                return None
            if not is_item:
                place = self._attribute(holder, key, path.use)
            elif _is_container(value) and (
                _is(value, dict) or (isinstance(key, int) and not _is(value, set | frozenset))
            ):
                place = self._item(holder, key)
                continue
            else:
                place = None
            if place is None:
                self._later(self._escape, holder)
        if place is not None and path.use != "store":
            self._later(self._escape, place)
        return None

    def _from_anywhere(self, path: Path) -> None:
        start = next((n for n, step in enumerate(path.steps) if not step.is_item), len(path.steps))
        path = path._replace(steps=path.steps[start:])
        if path.steps and path not in self._anywhere:
            self._anywhere[path] = None
            for place in self._objects:
                self._later(self._follow, place, path)

    def _escape(self, place: _Place) -> None:
        value = place.value
        if (
            id(value) in self._escaped
            or value is _MISSING
            or _is(value, (*_VALUES, torch.Tensor, np.ndarray))
        ):
            return
        self._escaped[id(value)] = place
        if _is(value, types.ModuleType) and is_library(value.__name__):
            return
        if _is_container(value):
            self._whole(place)
        elif _is(value, types.FunctionType):
            self._function(place)
        elif is_library(type(value).__module__) and not _is(value, type | torch.nn.Module):
            for name in _WRAPPED if callable(value) or hasattr(type(value), "__get__") else ():
                if (inner := getattr(value, name, None)) is not None:
                    self._later(self._escape, self._through(place, f".{name}", inner))
        if type(value) in _CONTAINERS or _package(value) == "tdsl":
            return
        self._objects.append(place)
        for path in self._anywhere:
            self._later(self._follow, place, path)
        for table in _tables(value).values():  # a tensor's name may have been computed
            for name in [name for name, x in table.items() if id(x) in self._used]:
                self._attribute(place, name, "read")

    def _function(self, place: _Place) -> None:
        function = place.value
        if is_library(function.__globals__.get("__name__")):
            for n, value in enumerate(map(_cell, function.__closure__ or ())):
                if callable(value) or type(value) is list:
                    self._later(self._escape, self._through(place, f".__closure__[{n}].cell_contents", value))
            return
        self._functions.append(place)
        for file, path in self._cells:
            self._later(self._enclosed, place, file, path)
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name) or ()
            if not all(_is(x, _VALUES) for x in _items(defaults)):
                self._later(self._escape, self._through(place, f".{name}", defaults))

    def _whole(self, place: _Place) -> None:
        container, x, label = place.value, place.variable, place.label
        if not self._note(id(container), functools.partial(_contents, container)):
            return
        items, is_dict = _items(container), _is(container, dict)
        keys: Sequence[Any] = list(container) if is_dict else range(len(items))
        self.checks.need(f"len({x}) == {len(items)}", label)
        if len(items) > _MOST_ITEMS:
            self.checks.need(f"id({x}) == {id(container)}", label)
            keys = [key for key, item in zip(keys, items) if id(item) in self._used]
        elif is_dict and keys and all(_is(key, _VALUES) for key in keys):
            self.checks.need(f"[*{x}] == {self.checks.constant(keys)}", label)
        if _is(container, set | frozenset) or not all(_is(key, _VALUES) for key in keys):
            place = _Place(items, self.checks.let(f"[*{x}{'.values()' * is_dict}]", label), label)
            keys = range(len(items) if len(items) <= _MOST_ITEMS else 0)
        for key in keys:
            if item := self._item(place, key):
                self._later(self._escape, item)


class Recorder:
    """Watches one trace. `roots` are the function and its static arguments, each with its name."""

    def __init__(self, roots: Sequence[tuple[str, Any]]) -> None:
        self._roots, self._walk = roots, _Walk(roots, (), {})
        self._paths: list[tuple[Path, dict[str, Any], str]] = []

    def note(self, path: Path, scope: dict[str, Any], file: str) -> None:
        self._paths.append((path, scope, file))
        self._walk.add(path, scope, file)

    def guard(self, captured: Sequence[Any], used: Used) -> Guard:
        stored = {path.name for path, _, _ in self._paths if path.use == "store"}
        changed, raced = set(), []
        for link, (read, before, name) in self._walk.links.items():
            if len(now := read()) != len(before) or not all(map(_same, now, before)):
                changed.add(link)
                replaced = before[0] is not _MISSING and not hasattr(type(before[0]), "__get__")
                raced += [name] * bool(name and replaced and stored.isdisjoint(("", name)))
        walk = _Walk(self._roots, changed, used)
        for path, scope, file in self._paths:
            if path.use != "store":
                walk.add(path, scope, file)
        checks = walk.checks
        for name in raced:  # no line of the trace assigns it, so another thread did
            checks.need("False", name)
        variables = {id(x): checks.constant(x) for x in captured if id(x) not in walk.arrays} | walk.arrays
        for key, x in variables.items():
            for text, value in used.get(key, {}).items():
                checks.need(f"{x}.{text} == {checks.constant(value)}", f"the {text} of a captured tensor")
        result = "".join(f"{variables[id(x)]}, " for x in captured)
        return Guard(
            checks.function("", None, f"return ({result})") if checks or captured else tuple,
            checks.first_failure,
            list(walk.needs.values()),
        )
