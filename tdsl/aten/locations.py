"""Where in the user's model a node of torch's graph comes from."""

from __future__ import annotations

import functools
import os
import re

import torch
from torch import fx

from tdsl.ir import Location

_TORCH = os.path.dirname(torch.__file__) + os.sep
_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
#: Dynamo writes a module's path as the Python that reaches it, such as `L['self'].layers[3].mlp`.
_ROOT = re.compile(r"^[LG]\['\w+'\]")
_STEP = re.compile(r"(?:\._modules)?\['?([^]']*)'?\]")


@functools.lru_cache(maxsize=4096)
def _line(stack: str) -> tuple[str, int]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack)][::-1] or [("<unknown>", 0)]
    return next((frame for frame in frames if not frame[0].startswith(_TORCH)), frames[0])


def location_of(node: fx.Node, via: str) -> Location:
    """The innermost line outside torch, if there is one, with the path of the module that ran it."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
    path = _STEP.sub(r".\1", _ROOT.sub("", [*modules.values()][-1][0])).strip(".")
    return Location(*_line(node.meta.get("stack_trace") or ""), via, path)
