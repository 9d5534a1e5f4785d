"""Words a call that missed the cache as arguments of `tdsl warm`, where the command line can say it."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tdsl.autotune import misses
from tdsl.function.arrays import requiring_grad
from tdsl.function.definition import Definition
from tdsl.function.tracing import Array, Invocation
from tdsl.ir import Spec
from tdsl.ir.errors import CacheMiss
from tdsl.lang import pytree
from tdsl.lang.annotations import Each
from tdsl.lang.specs import innermost


class _Unsayable(Exception):
    """Only running the program again would make the same call."""


def advise(miss: CacheMiss, function: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> CacheMiss:
    """`miss`, with the command that warms just this call if there is one."""
    try:
        invocation = function.prepare(args, kwargs)
        values = {str(name): invocation.sizes[symbol] for name, symbol in invocation.traced.symbols.items()}
        words = {name: str(value) for name, value in sorted(values.items())}
        words |= _arguments(function, function.signature.python.bind(*args, **kwargs).arguments)
        call = [_name(function), *(f"{name}={text}" for name, text in words.items()), *_options(invocation)]
    except _Unsayable:
        return miss
    return misses.reworded(miss, call, first=innermost(function).__module__ != "__main__")


def _recipe(function: Definition) -> tuple[Any, ...]:
    """All that decides its kernels."""
    plain: Any = function
    while isinstance(plain, type(function)):
        plain = plain.function
    options = function.options
    specs = repr(function.signature.templates)
    chosen = function.donated, function.constant, options.constant is True
    return plain, specs, chosen, options.checks, options.tf32, function.settings.disable


def _name(function: Definition) -> str:
    """Under which a new process finds it, or one with the same kernels, and makes tensors from its specs."""
    jitted, written = type(function), innermost(function)
    module = sys.modules.get(getattr(written, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module is None or not str(file).endswith(".py"):
        raise _Unsayable
    found = vars(module).copy()
    if module.__name__ == "__main__":  # importing it must define the function, and not run the program
        lines, own = linecache.getlines(str(file)), written.__name__
        guarded = any(line.startswith("if __name__") for line in lines)
        found = {own: found.get(own)} if guarded and f"\ndef {own}(" in "".join(["\n", *lines]) else {}
    place = module.__spec__.name if module.__package__ and module.__spec__ else file
    recipe = _recipe(function)
    for name, value in found.items():
        other = jitted(value, type(function.options)()) if value is recipe[0] else value
        twin = isinstance(other, jitted) and innermost(other) is written and _recipe(other) == recipe
        if twin and other.options.example is None:
            return f"{place}:{name}"
    raise _Unsayable


def _is_complete(template: Any) -> bool:
    """Whether it says all that is in its argument."""
    if template is None or isinstance(template, Each):
        return False
    parts = pytree.split(template)  # `Fields` is a dataclass, and so a pytree itself
    return parts is None or all(map(_is_complete, parts[2]))


def _literal(value: Any) -> str:
    text = repr(value)
    try:
        same = repr(ast.literal_eval(text)) == text
    except (ValueError, SyntaxError):
        same = False
    inner = text[1:-1] if type(value) in (tuple, list) else text.replace(",", "(")
    if not same or set(inner) & set("()[]"):  # the command line would cut it at a comma
        raise _Unsayable
    return text


def _arguments(function: Definition, given: Mapping[str, Any]) -> dict[str, str]:
    words = {}
    for name, value in given.items():
        parameter, template = function.signature.parameters[name], function.signature.templates[name]
        arrays = [isinstance(x, Array) for x in pytree.tree_leaves(value)]
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise _Unsayable
        if not any(arrays) and not isinstance(template, Each):
            words[name] = _literal(value)
            continue
        if isinstance(template, Each) and isinstance(value, tuple | list):
            words[name], template = str(len(value)), template.item
        if not (all(arrays) and _is_complete(template) and parameter.default is parameter.empty):
            raise _Unsayable
    return words


def _options(invocation: Invocation) -> list[str]:
    traced, inputs = invocation.traced, invocation.inputs()
    floating = {
        str(kind.dtype)
        for leaf, kind in zip(traced.leaves, traced.kinds)
        if kind.role == "tensor" and isinstance(leaf.spec, Spec) and leaf.spec.dtype is None
    }
    if len(floating) > 1 or torch._C._is_any_autocast_enabled():
        raise _Unsayable
    options = [word for dtype in floating - {"float32"} for word in ("--dtype", dtype)]
    if invocation.device().type == "cpu" and torch.cuda.is_available():
        options += ["--backend", "cpu"]
    wanted = requiring_grad(inputs)
    if wanted and torch.is_grad_enabled():
        captured = tuple(n for n in wanted if n >= len(traced.positions))
        if wanted != (captured or traced.float_arguments):  # which is what --grad takes
            raise _Unsayable
        options.append("--grad")
    return options
