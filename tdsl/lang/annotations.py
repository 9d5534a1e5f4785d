"""Reads specs out of annotations, and finds the spec for each leaf of an argument.

A template is what an annotation says about a value: None (nothing), a `Spec`, a `Dim` for an int, `Each`
or `Fields`, or a pytree of templates.
"""

from __future__ import annotations

import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from tdsl.ir import DType, Spec, Sym, dtypes
from tdsl.ir.errors import TraceError
from tdsl.lang import pytree
from tdsl.lang.dims import Dim, declared

_MENTIONS_A_SPEC = re.compile(rf"\b(floating|{'|'.join(dtype.name for dtype in dtypes.ALL)})\[")


class _Floating(Spec):
    def __getitem__(self, sizes: Any) -> Spec:
        return Spec(None, sizes if isinstance(sizes, tuple) else (sizes,))


#: In a spec, any float dtype.
floating = _Floating(None, ())


@dataclass(frozen=True)
class Each:
    """`list[item]`, `tuple[item, ...]` or `dict[key, item]`."""

    kind: type
    item: Any


@dataclass(frozen=True)
class Fields:
    """A NamedTuple or a dataclass, with the template of each field."""

    kind: type
    fields: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Mapped:
    """The annotation of a parameter under `vmap`: what was there, and the axes that it gains."""

    annotation: Any
    #: Gives the template that it had.
    read: Callable[[], Any]
    axes: Any
    size: Dim


def is_mapped_size(size: Any) -> bool:
    return isinstance(size, Dim) and bool(re.fullmatch(r"mapped\d+", str(size)))


def with_axes(given: Any, axes: Any, size: Dim) -> Any:
    """The template with `size` as a further axis, at the places that `axes`, a prefix of it, gives."""
    if given is None or axes is None:
        return given
    if (mapping := pytree.split(axes)) is not None:
        kind, keys, children = mapping
        parts = _parts(given, pytree.Branch(kind, keys, ()), "in_axes")
        lifted = [with_axes(parts[key], child, size) for key, child in zip(keys, children)]
        return (
            pytree.join(kind, keys, lifted)
            if pytree.fields(kind) is None
            else Fields(kind, dict(zip(keys, lifted)))
        )
    if isinstance(given, Each):
        return Each(given.kind, with_axes(given.item, axes, size))
    if isinstance(given, Fields):
        return Fields(given.kind, {name: with_axes(x, axes, size) for name, x in given.fields.items()})
    if not isinstance(given, Spec):
        return given if isinstance(given, Dim) else pytree.tree_map(lambda x: with_axes(x, axes, size), given)
    place = axes if axes >= 0 else len(given.sizes) + 1 + axes
    passed = given.sizes[:place] if axes >= 0 else given.sizes[place:]
    if not 0 <= place <= len(given.sizes) or any(x is ... for x in passed):
        return None  # only the rank of an argument could tell
    return Spec(given.dtype, (*given.sizes[:place], size, *given.sizes[place:]))


def defining_scope(function: Callable[..., Any]) -> dict[str, Any]:
    """The local names that `function`'s annotations may use, if the code that defines it is still running."""
    code = getattr(function, "__code__", None)
    frame: types.FrameType | None = sys._getframe(1)
    found: dict[str, Any] = {}
    while frame is not None and code is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            code = frame.f_code
            if frame.f_locals is not frame.f_globals:
                found = {**frame.f_locals, **found}
        frame = frame.f_back
    kept = Dim | Spec | DType | int | tuple | type | types.ModuleType
    return {
        name: value for name, value in found.items() if isinstance(value, kept) or typing.get_origin(value)
    }


def template(annotation: Any, scope: Mapping[str, Any], inside: tuple[type, ...] = ()) -> Any:
    """What `annotation` says, with text evaluated in `scope`."""
    if isinstance(annotation, str | typing.ForwardRef):
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        try:
            return template(eval(text, dict(scope)), scope, inside)
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            if _MENTIONS_A_SPEC.search(text):
                raise TraceError._here(
                    f"cannot read the annotation {text}: {error}",
                    "Declare its sizes with tdsl.dims before the function, or pass specs= to tdsl.jit.",
                ) from None
            return None  # a name that only type checkers see
    if isinstance(annotation, Spec | Dim):
        return annotation
    if isinstance(annotation, Mapped):
        return with_axes(annotation.read(), annotation.axes, annotation.size)
    if isinstance(annotation, DType):
        return Spec(annotation, ())
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        arguments = (*(extra for extra in arguments[1:] if not isinstance(extra, str)), arguments[0])
    items = [template(argument, scope, inside) for argument in arguments]
    if origin in (Annotated, typing.Union, types.UnionType):
        return next((item for item in items if item is not None), None)
    if origin is tuple and ... not in arguments:
        return None if all(item is None for item in items) else tuple(items)
    if isinstance(origin, type) and issubclass(origin, Sequence | Mapping) and items:
        item = items[-1 if issubclass(origin, Mapping) else 0]
        return None if item is None else Each(dict if issubclass(origin, Mapping) else origin, item)
    if isinstance(annotation, type):
        return _class_template(annotation, scope, inside)
    if pytree.split(annotation) is not None:
        return pytree.tree_map(lambda leaf: template(leaf, scope, inside), annotation)
    return None


def _class_template(kind: type, scope: Mapping[str, Any], inside: tuple[type, ...]) -> Fields | None:
    names = pytree.fields(kind)
    if names is None or kind in inside:
        return None
    fields = {}
    for base in reversed(kind.__mro__):
        home = vars(sys.modules[base.__module__]) if base.__module__ in sys.modules else {}
        visible = {**home, **scope} if scope.get("__name__") == base.__module__ else {**scope, **home}
        for name, annotation in inspect.get_annotations(base).items():
            if name in names:
                fields[name] = template(annotation, visible, (*inside, kind))
    return None if all(field is None for field in fields.values()) else Fields(kind, fields)


def axes_in(tree: Any) -> list[Any]:
    """The leaves of a template, with the sizes of each spec in its place."""
    return [n for x in pytree.tree_leaves(tree) for n in (x.sizes if isinstance(x, Spec) else [x])]


def symbols_in(tree: Any) -> list[Sym]:
    return declared(*(n.size for n in axes_in(tree) if isinstance(n, Dim)))


def _parts(given: Any, structure: pytree.Structure, name: str) -> dict[Any, Any]:
    """The template of each child of a container."""
    if isinstance(given, Spec | Dim) and structure is not None:
        return dict.fromkeys(structure.keys, given)
    if isinstance(given, Each):
        expected, parts = given.kind, dict.fromkeys(structure.keys if structure else (), given.item)
    elif isinstance(given, Fields):
        expected, parts = given.kind, given.fields
        if structure is not None and issubclass(structure.kind, expected):
            parts = {key: parts.get(key) for key in structure.keys}
    else:
        expected, keys, children = pytree.split(given) or (type(given), (), ())
        parts = dict(zip(keys, children))
    if structure is None or set(parts) != set(structure.keys):
        found = f"a {structure.kind.__name__} with {list(structure.keys)}" if structure else "one value"
        wanted = f" with {list(parts)}" if parts else ""
        raise TraceError._here(f"{name} should be a {expected.__name__}{wanted}, but is {found}")
    return parts


def leaf_specs(given: Any, structure: pytree.Structure, path: str) -> list[Spec | Dim | None]:
    """The spec of each leaf of an argument with this structure. One spec serves every leaf below it."""
    if given is None or isinstance(given, Spec | Dim):
        return [given] * len(pytree.paths(structure))
    if structure is not None and structure.kind is type(None):
        return []
    parts = _parts(given, structure, f"argument {path}")
    assert structure is not None
    return [
        spec
        for key, child in zip(structure.keys, structure.children)
        for spec in leaf_specs(parts[key], child, pytree.step(path, structure.kind, key))
    ]
