"""Nested tuples, lists, dicts, NamedTuples and dataclasses, taken apart and put together again."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tdsl.ir import DType, Spec
from tdsl.ir.errors import TraceError


class Branch(NamedTuple):
    """A container: its type, the keys or fields of its children, and their structures."""

    kind: type
    keys: tuple[Any, ...]
    children: tuple[Structure, ...]


#: A tree without its leaves. None stands for a leaf.
Structure = Branch | None


def fields(kind: Any, instance: Any = None) -> tuple[str, ...] | None:
    """The field names of a NamedTuple or a dataclass. Dynamo can read a dataclass's only from an instance."""
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if hasattr(kind, "__dataclass_fields__") and not issubclass(kind, (DType, Spec)):
        return tuple(field.name for field in dataclasses.fields(kind if instance is None else instance))
    return None


def split(tree: Any) -> tuple[type, tuple[Any, ...], Sequence[Any]] | None:
    """A container's type, keys and children; None for a leaf."""
    kind: type = type(tree)
    if (names := fields(kind, tree)) is not None:
        return kind, names, [getattr(tree, name) for name in names]
    if isinstance(tree, tuple | list):
        return tuple if isinstance(tree, tuple) else list, tuple(range(len(tree))), tree
    if isinstance(tree, dict):
        return OrderedDict if kind is OrderedDict else dict, tuple(tree), list(tree.values())
    return (kind, (), ()) if tree is None else None


def join(kind: type, keys: Sequence[Any], children: list[Any]) -> Any:
    if kind is tuple or kind is list:
        return kind(children)
    if issubclass(kind, dict) and not hasattr(kind, "__dataclass_fields__"):
        return kind(zip(keys, children))
    if issubclass(kind, tuple):
        return tuple.__new__(kind, children)
    if kind is type(None):
        return None
    base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict if issubclass(kind, dict) else object
    instance = base.__new__(kind)  # __post_init__ has seen the real values; it may not like these
    for name, child in zip(keys, children):
        object.__setattr__(instance, name, child)
        if base is not object and child is not None:  # as the results of transformers' models are
            base.__setitem__(instance, name, child)
    return instance


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    try:
        return leaves, _flatten(tree, leaves)
    except RecursionError:
        raise TraceError._here("a pytree contains itself, or is nested too deeply") from None


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    parts = split(tree)
    if parts is None:
        leaves.append(tree)
        return None
    return Branch(parts[0], parts[1], tuple([_flatten(child, leaves) for child in parts[2]]))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    return join(kind, keys, [_unflatten(x, leaves) if x else next(leaves) for x in children])


def flatten_like(structure: Structure, tree: Any, path: str = "tree") -> list[Any]:
    """What `tree` holds at each leaf of `structure`. Dicts may list their keys in any order."""
    if structure is None:
        return [tree]
    kind, keys, children = split(tree) or (type(tree), (), ())
    if kind is not structure.kind or set(keys) != set(structure.keys):
        raise TraceError._here(
            f"the structures differ at {path}",
            f"expected: {_describe(structure.kind, structure.keys)}",
            f"found:    {_describe(kind, keys)}",
        )
    found = dict(zip(keys, children))
    return [
        leaf
        for key, child in zip(structure.keys, structure.children)
        for leaf in flatten_like(child, found[key], step(path, kind, key))
    ]


def _describe(kind: type, keys: tuple[Any, ...]) -> str:
    if kind in (tuple, list):
        return f"{kind.__name__} of {len(keys)}"
    return f"{kind.__name__} of {', '.join(map(str, keys))}" if keys else kind.__name__


def step(path: str, kind: type, key: Any) -> str:
    """How Python would reach a child of the container at `path`."""
    return f"{path}.{key}" if fields(kind) is not None else f"{path}[{key!r}]"


def paths(structure: Structure, path: str = "") -> list[str]:
    """A name for each leaf, such as `.blocks[0].weight`."""
    if structure is None:
        return [path]
    kind, keys, children = structure
    return [name for key, child in zip(keys, children) for name in paths(child, step(path, kind, key))]


def named_paths(trees: Mapping[str, Any]) -> list[str]:
    return [path for name, tree in trees.items() for path in paths(flatten(tree)[1], name)]


def tree_leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`, in order. `None` has none."""
    return flatten(tree)[0]


def tree_map(f: Callable[..., Any], *trees: Any) -> Any:
    """A tree like the first, of `f` applied to the corresponding leaves of all."""
    if not trees:
        raise TraceError._here("tree_map needs at least one tree after the function")
    leaves, structure = flatten(trees[0])
    others = [flatten_like(structure, tree) for tree in trees[1:]]
    return unflatten(structure, [f(*group) for group in zip(leaves, *others)])
