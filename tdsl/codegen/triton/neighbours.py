"""Finds strided loads that together cover whole vectors, as x[..., 0::2] and x[..., 1::2] do."""

from __future__ import annotations

from collections import defaultdict

from tdsl.ir import sizes
from tdsl.ir.tile import Launch, Value

_VECTOR_BYTES = 16


def side_by_side(launch: Launch) -> dict[Value, tuple[Value, ...]]:
    """For each such load, its group: a power of two of them, each one element after the last."""
    rows: dict[object, dict[int, Value]] = defaultdict(dict)
    for load in launch.values:
        strided = load.op == "load" and load.axes and load.args[0].axes == load.axes
        if strided and not load.args[0].args and load.param not in launch.written:
            offset = load.args[0].param[0]
            shift = sum(number for number, atoms in sizes.terms(offset) if not atoms)
            rows[load.param, offset - shift, load.args[1:]][shift] = load
    groups: dict[Value, tuple[Value, ...]] = {}
    for loads in rows.values():
        for shift, load in sorted(loads.items()):
            for count in (16, 8, 4, 2):
                group = tuple(loads[n] for n in range(shift, shift + count) if n in loads)
                whole = len(group) == count and count * load.dtype.itemsize <= _VECTOR_BYTES
                aligned = whole and sizes.exact_quotient(load.args[0].param[0], count) is not None
                if aligned and load not in groups:
                    groups.update(dict.fromkeys(group, group))
    return groups
