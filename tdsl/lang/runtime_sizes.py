"""Sizes that come from a tensor's value, such as that of `nodes[:n]`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable

from tdsl.ir import Node, Size, Sym, ancestors, control, prims, sizes
from tdsl.ir.errors import ShapeError
from tdsl.ir.formulas import op
from tdsl.lang import trace


def formula(value: Size | Node) -> Size:
    """An integer as a polynomial over unknowns, in which values that are computed alike are one unknown."""
    if not isinstance(value, Node):
        return value
    known = trace.current().formulas
    for node in ancestors([value], stop=known.__contains__):
        args = [known[arg] for arg in node.args]
        scalar = all(x.dtype.kind == "int" and not x.ndim for x in (node, *node.args))
        if scalar and node.op in ("const", "size"):
            known[node] = node["value" if node.op == "const" else "size"]
        elif scalar and node.op in ("add", "sub", "convert"):
            known[node] = args[0] - args[1] if node.op == "sub" else sizes.total(args)
        elif scalar and node.op == "mul" and any(map(is_known, args)):
            known[node] = sizes.product(args)
        else:
            key = (
                node if node.op == "input" else (node.op, node.shape, node.dtype, *node.params.items(), *args)
            )
            if key not in known:
                known[key] = sizes.symbol(f"value{len(known)}", -math.inf, role="value")
            known[node] = known[key]
    return known[value]


def is_known(size: Size) -> bool:
    """Whether a formula depends on no tensor."""
    return all(symbol.role != "value" for symbol in sizes.symbols(size))


def runtime_size(key: Hashable, length: Node, bound: Size) -> Sym:
    """The size that the 0-d int64 `length` holds, in `0..bound`. Equal keys give one size."""
    running = trace.current()
    if key in running.runtime_sizes:  # negative bounds count from the end, which may be elsewhere here
        same = op("eq", length, prims.size_value(running.runtime_sizes[key]))
        running.effects.append(prims.require(same, "this slice differs in size from another with its bounds"))
    else:
        symbol = sizes.symbol(f"size#{running.values}", 0, bound, control.RUNTIME)
        running.effects.append(control.bind_size(length, symbol))
        running.runtime_sizes[key] = symbol
    return running.runtime_sizes[key]


def forbid_escape(nodes: Iterable[Node], where: str, always: bool = False) -> None:
    """Refuses a run-time size that was made in the innermost graph or, if `always`, anywhere."""
    own = {effect["symbol"] for effect in trace.current().effects if effect.op == "bind_size"}
    for node in nodes:
        if control.is_runtime(*node.shape) and (always or own & sizes.symbols(*node.shape)):
            raise ShapeError._here(
                f"a size that is known only at run time cannot reach {where}",
                f"The tensor is {node.type}, from line {node.location.line}.",
                "Reduce over that axis, or store it in a tensor of fixed size: table.at[:n].set(rows).",
            )
