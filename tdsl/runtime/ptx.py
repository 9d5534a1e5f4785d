"""Rewrites the PTX that ptxas is known to compile wrongly."""

from __future__ import annotations

import re
from collections import defaultdict

#: In the key of each binary that a rewrite could change. Raise it, so that none from before is used.
REVISION = 1

_DESCRIPTOR = re.compile(r"\b(or\.b|add\.s)64\s+(%rd\d+), (%rd\d+), (-?\d+);")


def with_split_descriptors(ptx: str) -> str:
    """Builds each half of a `wgmma`'s descriptor on its own, where one address serves two layouts.

    A descriptor is an address in shared memory plus a 64-bit constant, whose upper half names the layout.
    Given one address with two such halves, ptxas 12.8 may take it from a register that it never sets.
    """
    operands = set(re.findall(r"%rd\d+", "".join(re.findall(r"wgmma\.mma_async[^;]*", ptx))))
    addresses = set(re.findall(r"cvt\.u64\.u32\s+(%rd\d+)", ptx))
    layouts = defaultdict(set)
    for _, result, address, constant in _DESCRIPTOR.findall(ptx):
        if result in operands and address in addresses:
            layouts[address].add(int(constant) >> 32)

    def split(found: re.Match[str]) -> str:
        op, result, address, constant = found.groups()
        if result not in operands or len(layouts[address]) < 2:
            return found[0]
        high, low = divmod(int(constant) % 2**64, 2**32)  # no field of a descriptor carries into the next
        return (
            f"{{ .reg .b32 low; cvt.u32.u64 low, {address}; {op}32 low, low, {low}; "
            f"mov.b64 {result}, {{low, {high}}}; }}"
        )

    return _DESCRIPTOR.sub(split, ptx)
