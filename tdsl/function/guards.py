"""Guards the Python state that a trace read, without keeping any of it alive.

The paths of `reads` are followed twice from the function and its static arguments. The first walk keeps
pace with the trace, to learn what the trace itself changes. The second leaves that out, and writes a check
for everything else.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tdsl.function import objects
from tdsl.function.functorch import is_transformed
from tdsl.function.objects import MISSING, is_a
from tdsl.function.reads import Access, Path, is_library
from tdsl.function.straight import Checks
from tdsl.lang.operands import Array
from tdsl.lang.trace import Capture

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


class _Link(NamedTuple):
    """An attribute, item or name, or a container's contents, as it was when a walk first met it."""

    read: Callable[[], list[Any]]
    before: list[Any]
    #: What a line that assigns it would name.
    name: str
    #: Whether it was to be assigned before it was read.
    overwritten: bool

    def was_filled(self, now: Any) -> bool:
        """Whether the trace found it empty and put a lasting value there, as `cached_property` does."""
        empty = self.before[0] is None or is_a(self.before[0], functools.cached_property)
        empty = empty or (self.before[0] is MISSING and not is_a(now, int))  # which would be a count
        return bool(self.name) and empty and not self.overwritten and objects.package(now) != "tdsl"


class _Walk:
    """An object *escapes* where a path ends: from there on, any code may read any part of it."""

    def __init__(self, roots: Sequence[tuple[str, Any]], skip: Collection[Hashable], used: Used) -> None:
        self.checks = Checks()
        self.needs: dict[int, weakref.ref[Any]] = {}
        #: The variable of each tensor or array that a guarded path leads to, by its id.
        self.arrays: dict[int, str] = {}
        self.links: dict[Hashable, _Link] = {}
        self._skip, self._used = skip, used
        self._places: dict[Hashable, _Place] = {}
        self._escaped: dict[int, _Place] = {}
        self._objects: list[_Place] = []
        self._functions: list[_Place] = []
        self._anywhere: dict[Path, None] = {Path("any", steps=(Access(False, "__call__"),)): None}
        #: The paths that start at one object, by its id.
        self._starting: dict[int, dict[Path, None]] = collections.defaultdict(dict)
        self._cells: dict[tuple[str, Path], None] = {}
        self._todo: collections.deque[tuple[Any, ...]] = collections.deque()
        for label, value in roots:
            for part in (value.__self__, value.__func__) if is_a(value, types.MethodType) else (value,):
                self._later(self._escape, _Place(part, self.checks.let(self._held(part), label), label))
        self._finish()

    def first_known(self, value: Any, steps: tuple[Access, ...]) -> tuple[Path, Any]:
        """What is left of a path from a local variable once it meets an escaped object, and that object."""
        for n, (is_item, key) in enumerate(steps):
            if objects.package(value) == "tdsl" or is_a(value, objects.VALUES) or value is MISSING:
                break
            if id(value) in self._escaped:
                return Path("local", steps=steps[n:]), value
            if is_item and objects.has_items(value, key):
                value = objects.item(value, key)
                continue
            found, where = (MISSING, None) if is_item else objects.attribute(value, key)
            if isinstance(where, type) and not is_library(where.__module__):
                return Path("local", steps=steps[n:]), value if is_a(value, type) else type(value)
            if found is MISSING or isinstance(where, type):
                return Path("any", steps=steps[n + 1 :]), None
            value = found
        return Path("any"), None

    def add(self, path: Path, scope: Any, file: str) -> None:
        """`scope` has the globals; for a local path, it is the object from `first_known`."""
        if path.root == "local":
            self._starting[id(scope)][path] = None
            if id(scope) in self._escaped:
                self._follow(self._escaped[id(scope)], path)
            elif is_a(scope, type):
                self._escape(self._fixed(scope, scope.__name__))
        elif path.root == "global":
            if path.name in scope or path.use == "store":
                self._follow(self._item(self._fixed(scope, ""), path.name, path.use), path)
        elif path.root == "import":
            if (module := sys.modules.get(path.name)) is not None:
                self._escape(self._fixed(module, path.name))
        elif path.root == "any":
            self._from_anywhere(path)
        elif (file, path) not in self._cells:
            self._cells[file, path] = None
            for function in self._functions:
                self._later(self._enclosed, function, file, path)
        self._finish()

    def _fixed(self, value: Any, label: str) -> _Place:
        return _Place(value, self.checks.constant(value), label)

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

    def _note(self, link: Hashable, read: Callable[[], list[Any]], name: Any = "", use: str = "read") -> bool:
        """Whether the link is one to guard."""
        if link not in self.links:
            self.links[link] = _Link(read, read(), name, use == "store")
        return link not in self._skip

    def _through(self, holder: _Place, suffix: str, value: Any) -> _Place:
        """Follows a link that needs no guard of its own."""
        if (link := (id(holder.value), suffix)) not in self._places:
            variable = self.checks.let(holder.variable + suffix, holder.label)
            self._places[link] = _Place(value, variable, holder.label)
        return self._places[link]

    def _guarded(self, link: Hashable, expression: str, value: Any, label: str) -> _Place:
        if link not in self._places or self._places[link].value is not value:
            place = self._places[link] = _Place(value, self.checks.let(expression, label), label)
            if condition := self._condition(place):
                self.checks.need(condition, label)
        return self._places[link]

    def _condition(self, place: _Place) -> str:
        value, x, constant = place.value, place.variable, self.checks.constant
        if objects.is_library_module(value):
            return ""
        if value is None or value is MISSING or is_a(value, bool):
            return f"{x} is {constant(value)}"
        if is_a(value, objects.VALUES):
            return f"{x} is {constant(value)} or {constant(objects.same)}({x}, {constant(value)})"
        if is_a(value, Array) and id(value) in self._used:
            self.arrays.setdefault(id(value), x)
        if is_a(value, torch.Tensor):
            # torch cannot swap a tensor that has a weak reference. One that takes over the id is as good.
            if id(value) not in self._used:
                return f"isinstance({x}, {constant(torch.Tensor)})"
            if is_transformed(value):  # `torch.func.functional_call` puts another there for each call
                return f"{x} is {self.arrays[id(value)]} and {constant(is_transformed)}({x})"
            return f"id({x}) == {id(value)}"
        if objects.is_container(value) or (not type(value).__weakrefoffset__ and objects.tables(value)):
            return f"type({x}) is {constant(type(value))}"
        if objects.package(value) == "tdsl" and not callable(value):  # a size, a dtype or a spec
            return f"{x} is {constant(value)}"
        return f"{x} is {self._held(value)} is not None"

    def _item(self, holder: _Place, key: Any, use: str = "read") -> _Place | None:
        container, link = holder.value, (id(holder.value), key, "item")
        assigned_by = "" if holder.label else key
        if not self._note(link, lambda: [objects.item(container, key)], assigned_by, use):
            return None
        if id(container) in self._skip and not is_a(container, dict):
            return None
        value, text = objects.item(container, key), self.checks.constant(key)
        expression = f"{holder.variable}[{text}]"
        if is_a(container, dict) and (value is MISSING or type(container) is not dict):
            expression = f"dict.get({holder.variable}, {text}, {self.checks.constant(MISSING)})"
        elif value is MISSING:
            return None
        return self._guarded(link, expression, value, f"{holder.label}[{key!r}]" if holder.label else key)

    def _table(self, holder: _Place, where: str) -> _Place:
        own = self._through(holder, ".__dict__", objects.own_attributes(holder.value))
        return self._through(own, where, objects.tables(holder.value)[where]) if where else own

    def _absent(self, holder: _Place, name: str, tables: Collection[str]) -> None:
        for where in tables:
            self._item(self._table(holder, where), name)

    def _attribute(self, holder: _Place, name: str, use: str) -> _Place | None:
        """None where the attribute is missing, or is the result of code."""
        owner, link, label = holder.value, (id(holder.value), name, "attribute"), f"{holder.label}.{name}"
        if name == "__dict__" and objects.tables(owner):
            return self._table(holder, "")
        if not self._note(link, lambda: [objects.attribute(owner, name)[0]], name, use) or use == "store":
            return None
        value, where = objects.attribute(owner, name)
        if value is MISSING:
            self._absent(holder, name, objects.tables(owner) if use == "try" else ())
            if use == "try" and objects.classes(owner, name):  # an empty slot
                slot = f"{self.checks.constant(objects.attribute)}({holder.variable}, {name!r})[0]"
                self._guarded(link, slot, value, label)
            return None
        if where is None:
            return self._guarded(link, f"{holder.variable}.{name}", value, label)
        if isinstance(where, str):
            return self._guarded(link, f"{self._table(holder, where).variable}[{name!r}]", value, label)
        found = []
        for kind in objects.classes(owner, name):  # all, for `super()`
            if is_library(kind.__module__):
                continue
            shared, expression = vars(kind)[name], f"{self.checks.constant(kind)}.__dict__[{name!r}]"
            mro = (owner if is_a(owner, type) else type(owner)).__mro__
            nearest = next(x for x in mro if not is_library(x.__module__))
            if kind is where and objects.shows(nearest, name, shared):  # which may come to define it too
                kind, expression = nearest, f"{self.checks.constant(nearest)}.{name}"
            found.append(self._guarded((id(kind), name, "class"), expression, shared, label))
        if found and not name.startswith("__"):
            self._absent(holder, name, list(objects.tables(owner))[:1])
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
        value = objects.in_cell(cell)
        guarded = self._note(id(cell), lambda: [objects.in_cell(cell)], path.name, path.use)
        if guarded and value is not MISSING and type(value) not in (int, float):  # a number is a constant
            expression = f"{function.variable}.__closure__[{number}].cell_contents"
            self._follow(self._guarded(id(cell), expression, value, path.name), path)

    def _follow(self, place: _Place | None, path: Path) -> None:
        for n, (is_item, key) in enumerate(path.steps):
            if place is None:
                return self._from_anywhere(Path("any", steps=path.steps[n:], use=path.use))
            holder, value = place, place.value
            if objects.is_library_module(value):
                return None
            if not is_item:
                place = self._attribute(holder, key, path.use)
                if place is None and objects.lacks(value, key):
                    return None
            elif objects.has_items(value, key):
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
        opaque = value is MISSING or is_a(value, (*objects.VALUES, torch.Tensor, np.ndarray))
        if opaque or id(value) in self._escaped:
            return
        self._escaped[id(value)] = place
        if objects.is_library_module(value):
            return
        for path in self._starting.get(id(value), ()):
            self._later(self._follow, place, path)
        if objects.is_container(value):
            self._whole(place)
        elif is_a(value, types.FunctionType):
            self._function(place)
        elif is_a(value, weakref.ref):
            self._later(self._escape, self._through(place, "()", value()))
        elif is_a(value, weakref.ProxyTypes):
            with contextlib.suppress(ReferenceError, AttributeError):  # its object has ended, or is a class
                self._later(self._escape, self._through(place, ".__repr__.__self__", value.__repr__.__self__))
            return
        elif is_library(type(value).__module__) and not is_a(value, type | torch.nn.Module):
            for name in _WRAPPED if callable(value) or hasattr(type(value), "__get__") else ():
                inner, where = objects.attribute(value, name)
                if not isinstance(where, type):
                    self._later(self._escape, self._through(place, f".{name}", inner))
        if type(value) in objects.CONTAINERS or objects.package(value) == "tdsl":
            return
        self._objects.append(place)
        for path in self._anywhere:
            self._later(self._follow, place, path)
        for table in objects.tables(value).values():  # a tensor's name may have been computed
            for name in [name for name, x in list(table.items()) if id(x) in self._used]:
                self._attribute(place, name, "read")

    def _function(self, place: _Place) -> None:
        function = place.value
        if is_library(function.__globals__.get("__name__")):
            for n, value in enumerate(map(objects.in_cell, function.__closure__ or ())):
                if callable(value) or type(value) is list:
                    self._later(self._escape, self._through(place, f".__closure__[{n}].cell_contents", value))
            return
        self._functions.append(place)
        for file, path in self._cells:
            self._later(self._enclosed, place, file, path)
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name) or ()
            if not all(is_a(x, objects.VALUES) for x in objects.items(defaults)):
                self._later(self._escape, self._through(place, f".{name}", defaults))

    def _whole(self, place: _Place) -> None:
        container, x, label = place.value, place.variable, place.label
        if not self._note(id(container), functools.partial(objects.contents, container)):
            return
        items, is_dict = objects.items(container), is_a(container, dict)
        keys: Sequence[Any] = list(container) if is_dict else range(len(items))
        self.checks.need(f"len({x}) == {len(items)}", label)
        if len(items) > objects.MOST_ITEMS:
            self.checks.need(f"id({x}) == {id(container)}", label)
            keys = [key for key, item in zip(keys, items) if id(item) in self._used]
        elif is_dict and keys and all(is_a(key, objects.VALUES) for key in keys):
            self.checks.need(f"[*{x}] == {self.checks.constant(keys)}", label)
        if is_a(container, set | frozenset) or not all(is_a(key, objects.VALUES) for key in keys):
            listed, text = ([*keys, *items], f"[*{x}, *{x}.values()]") if is_dict else (items, f"[*{x}]")
            place = _Place(listed, self.checks.let(text, label), label)
            keys = range(len(listed) if len(items) <= objects.MOST_ITEMS else 0)
        for key in keys:
            if item := self._item(place, key):
                self._later(self._escape, item)


class Recorder:
    """Watches one trace. `roots` are the function and its static arguments, each with its name."""

    def __init__(self, roots: Sequence[tuple[str, Any]]) -> None:
        self._roots, self._walk = roots, _Walk(roots, (), {})
        self._paths: dict[tuple[Path, int, str], Any] = {}

    def note(self, path: Path, scope: Any, file: str) -> None:
        if path.root == "local":
            path, scope = self._walk.first_known(scope.get(path.name), path.steps)
        self._paths[path, id(scope), file] = scope
        self._walk.add(path, scope, file)

    def guard(self, captures: Sequence[Capture], used: Used) -> Guard:
        stored = {path.name for path, _, _ in self._paths if path.use == "store"}
        changed, raced = set(), []
        for key, link in self._walk.links.items():
            now = link.read()
            if len(now) != len(link.before) or not (
                all(map(objects.same, now, link.before)) or link.was_filled(now[0])
            ):
                changed.add(key)
                if link.name and link.before[0] is not MISSING and stored.isdisjoint(("", link.name)):
                    raced.append(link.name)
        walk = _Walk(self._roots, changed, used)
        for (path, _, file), scope in self._paths.items():
            if path.use != "store":
                walk.add(path, scope, file)
        checks = walk.checks
        for name in raced:  # no line of the trace assigns it, so another thread did
            checks.need("False", name)
        captured = [capture.value for capture in captures if not capture.source]
        variables = {id(x): checks.constant(x) for x in captured if id(x) not in walk.arrays} | walk.arrays
        found = [
            checks.let(checks.constant(source.root) + source.path) if source else variables[id(value)]
            for value, _, _, source in captures
        ]
        for x, source in zip(found, (capture.source for capture in captures)):
            for tied in source.tied if source else ():
                checks.need(f"{checks.constant(source and source.root)}{tied} is {x}", "a tied weight")
        ids = {x: key for key, x in variables.items()} | {x: id(c.value) for x, c in zip(found, captures)}
        for x, key in ids.items():
            for text, value in used.get(key, {}).items():
                checks.need(f"{x}.{text} == {checks.constant(value)}", f"the {text} of a captured tensor")
        result = "".join(f"{x}, " for x in found)
        return Guard(
            checks.function("", None, f"return ({result})") if checks or captures else tuple,
            checks.first_failure,
            list(walk.needs.values()),
        )
