"""Joins the anonymous sources of several launches into one file, whose n-th entry point is `tdsl_run_n`.

Starting a compiler, reading the headers and linking cost as much as a usual kernel, and so does a
micro-kernel. A joined file pays for each once.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")

_INCLUDE = '#include "tdsl.h"\n'
_FILE_SCOPE = re.compile(r"\b(?:unnamed\d*_kernel|tdsl_\w+)\b")
_MICRO_KERNEL = re.compile(r"^DEFINE_DOT\(.*\n", re.MULTILINE)
#: The characters in a joined file, so that large kernels do not share one time limit.
_LONGEST = 100_000


def joinable(sources: Mapping[K, str]) -> list[list[K]]:
    """The sources in groups, each of which sets up the headers in one way."""
    groups: list[list[K]] = []
    latest: dict[str, list[K]] = {}
    for key, source in sources.items():
        settings = source.partition(_INCLUDE)[0]
        if settings not in latest or sum(len(sources[one]) for one in (*latest[settings], key)) > _LONGEST:
            groups.append([])
            latest[settings] = groups[-1]
        latest[settings].append(key)
    return groups


def joined(sources: Sequence[str]) -> str:
    """Of one such group."""
    shared = dict.fromkeys(line for source in sources for line in _MICRO_KERNEL.findall(source))
    bodies = (_MICRO_KERNEL.sub("", source.partition(_INCLUDE)[2]) for source in sources)
    renamed = (_FILE_SCOPE.sub(rf"\g<0>_{number}", body) for number, body in enumerate(bodies))
    return "".join([sources[0].partition(_INCLUDE)[0], _INCLUDE, *shared, *renamed])
