"""The markers of `vmap` and forward-mode differentiation. Each holds its function as a closed "body"."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tdsl.ir import control, dtypes
from tdsl.ir import primitives as prims
from tdsl.ir.dtypes import DType
from tdsl.ir.graph import Graph, Node
from tdsl.ir.rules import primitive
from tdsl.ir.sizes import Shape, Size

#: Traces a body on stand-ins for its own arguments.
Tracing = Callable[[list[Node]], control.Fragment]


def _traced(body: Tracing, sources: Sequence[Node], skipped: int) -> tuple[Graph, list[Node]]:
    """The closed graph, for stand-ins without `skipped` leading axes of `sources`; and what it captures."""
    since = control.now()
    own = [prims.parameter(x.params.get("name", "x"), x.shape[skipped:], x.dtype) for x in sources]
    own = [replace(x, params={**x.params, "source": source}) for x, source in zip(own, sources)]
    outputs, effects = body(own)
    captured = control.captures(own, [*outputs, *effects], since)
    return control.close([*own, *captured], (outputs, effects)), captured


def vmap(
    body: Tracing, xs: Sequence[Node], length: Size, shared: Callable[[], Sequence[int]] = tuple
) -> Node:
    """The stacked outputs of `body` for each *lane*: one slice along the first axis of all of `xs`.

    The arguments are (*xs, *captured). Once the body is traced, `shared()` names the outputs that must be
    the same in all lanes, and are not stacked.
    """
    graph, captured = _traced(body, xs, 1)
    params = {"body": graph, "length": length, "shared": tuple(shared())}
    return Node(_vmap, (*xs, *captured), (), dtypes.bool, params)


def _vmap_result(node: Node, index: int) -> tuple[Shape, DType]:
    y = node["body"].outputs[index]
    return (y.shape if index in node["shared"] else (node["length"], *y.shape)), y.dtype


def _vmap_type(node: Node, *args: Node) -> list[tuple[object, object]]:
    inputs = node["body"].inputs
    lanes = [(x.shape[x.ndim - own.ndim :], x.dtype) for x, own in zip(args, inputs, strict=True)]
    return [(lanes, [(own.shape, own.dtype) for own in inputs])]


def jvp(body: Tracing, primals: Sequence[Node], tangents: Sequence[Node]) -> Node:
    """The outputs of `body` and then the tangent of each, given those of `primals`.

    The arguments are (*primals, *captured, *tangents).
    """
    graph, captured = _traced(body, primals, 0)
    return Node(_jvp, (*primals, *captured, *tangents), (), dtypes.bool, {"body": graph})


def _jvp_result(node: Node, index: int) -> tuple[Shape, DType]:
    y = node["body"].outputs[index % len(node["body"].outputs)]
    return y.shape, y.dtype


def _jvp_type(node: Node, *args: Node) -> list[tuple[object, object]]:
    inputs = node["body"].inputs
    wanted = (*inputs, *inputs[: len(args) - len(inputs)])
    return [([(x.shape, x.dtype) for x in args], [(x.shape, x.dtype) for x in wanted])]


_vmap = primitive("vmap", _vmap_type, result=_vmap_result, marker=True)(None)
_jvp = primitive("jvp", _jvp_type, result=_jvp_result, marker=True)(None)
