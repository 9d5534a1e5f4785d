"""Makes rounding explicit: 16-bit arithmetic becomes float32 arithmetic between conversions.

Every 16-bit value gets a *wide* form, unrounded in float32, and a *narrow* one, rounded. Arithmetic
reads the wide form; results, `astype` and contractions read the narrow one; the form that nothing
reads disappears. After this pass no stage reasons about precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tdsl.ir import DType, Graph, Node, at, control, dtypes, prims
from tdsl.ir.formulas import op
from tdsl.ir.rules import PRIMITIVES


@dataclass(frozen=True)
class _Forms:
    wide: Node
    narrow: Node
    exact: bool  # rounding changes nothing, so the narrow form is the one to store


def _from_wide(wide: Node, dtype: DType) -> _Forms:
    return _Forms(wide, prims.convert(wide, dtype), not dtype.is_narrow)


def _from_narrow(narrow: Node) -> _Forms:
    return _Forms(prims.convert(narrow, dtypes.widened(narrow.dtype)), narrow, True)


def _from_either(form: Node, dtype: DType) -> _Forms:
    return _from_narrow(form) if form.dtype is dtype else _from_wide(form, dtype)


def widen(graph: Graph) -> Graph:
    outputs, effects = _widen(graph, graph.inputs)
    return replace(graph, outputs=tuple(forms.narrow for forms in outputs), effects=effects)


def _widen(graph: Graph, inputs: Sequence[Node]) -> tuple[list[_Forms], tuple[Node, ...]]:
    """Each of `inputs` is the wide or the narrow form of the graph's input."""
    forms: dict[Node, _Forms] = {}
    results: dict[Node, list[_Forms]] = {}
    for old, new in zip(graph.inputs, inputs):
        with at(graph.users[old][0].location if graph.users[old] else old.location):
            forms[old] = _from_either(new, old.dtype)
    for node in graph.nodes[len(inputs) :]:
        args = [forms[arg] for arg in node.args]
        with at(node.location):
            if node.op == "pick":
                forms[node] = results[node.args[0]][node["index"]]
            elif node.op == "scan":
                loop, results[node] = _widen_scan(node, args)
                forms[node] = _from_narrow(loop)
            elif node.op == "call_torch":
                forms[node] = _from_narrow(call := node.on(*(arg.narrow for arg in args)))
                results[node] = [_from_narrow(control.pick(call, n)) for n in range(len(node["types"]))]
            else:
                forms[node] = _widen_node(node, args)
    return [forms[node] for node in graph.outputs], tuple(forms[node].wide for node in graph.effects)


def _widen_node(node: Node, args: list[_Forms]) -> _Forms:
    dtype, wide_dtype = node.dtype, dtypes.widened(node.dtype)
    if node.op in ("convert", "astype"):
        to_half = node.op == "astype" and dtype in (dtypes.float16, dtypes.bfloat16)
        twice = to_half and args[0].wide.dtype is dtypes.float64
        forms = _from_wide(_to_odd(args[0].wide) if twice else prims.convert(args[0].wide, wide_dtype), dtype)
        if node.op == "convert":
            return forms
        if dtype.is_float and forms.narrow is args[0].wide:  # it stays, to part a product from a sum
            return _from_narrow(replace(node, primitive=PRIMITIVES["convert"], args=(forms.narrow,)))
        return _from_narrow(forms.narrow)
    if node.op == "bitcast":
        return _from_narrow(node.on(args[0].narrow))
    if node.primitive.contraction and node.op != "attend":
        return _from_wide(replace(node, args=tuple(arg.narrow for arg in args), dtype=wide_dtype), dtype)
    wide = replace(node, args=tuple(arg.wide for arg in args), dtype=wide_dtype)
    if node.op == "attend":
        return _from_wide(wide.on(wide.args[0], args[1].narrow, *wide.args[2:]), dtype)
    if node.op == "scatter" and node["mode"] != "set":
        return _widen_update(node, wide, args)
    if not (dtype.is_narrow and (node.primitive.moves or node.op in ("const", "scatter", "where"))):
        return _from_wide(wide, dtype)
    # These only move elements, so they can round first, which stores and loads half the bytes.
    narrow = node.on(*(arg.narrow for arg in args))
    fill = node.params.get("value", 0)
    rounded = dtypes.rounded(dtypes.rounded(fill, wide_dtype), dtype)
    if all(arg.exact for arg in args) and fill == rounded:
        return _from_narrow(narrow)
    if node.op in ("const", "where"):
        return _from_wide(wide, dtype)
    if node.op == "pad":
        narrow = replace(narrow, params={**node.params, "value": rounded})
    return _Forms(wide, narrow, False)


def _to_odd(x: Node) -> Node:
    """float64 as the float32 that, if it is inexact, has an odd last bit: rounding again is then as once."""
    near = prims.convert(x, dtypes.float32)
    back = prims.convert(near, x.dtype)
    past, inexact = (
        prims.convert(flag, dtypes.int32)
        for flag in (op("lt", op("abs", x), op("abs", back)), op("ne", back, x))
    )
    return prims.bitcast(op("or", op("sub", prims.bitcast(near, dtypes.int32), past), inexact), near.dtype)


def _widen_update(node: Node, wide: Node, args: list[_Forms]) -> _Forms:
    base, updates, *indices = wide.args
    if not node["unique"] and wide.dtype.itemsize < 4:  # no GPU updates these atomically
        operands = (prims.convert(x, dtypes.int32) for x in (base, updates))
        return _from_wide(
            prims.convert(replace(wide.on(*operands, *indices), dtype=dtypes.int32), node.dtype), node.dtype
        )
    if not (node.dtype.is_narrow and node["unique"] and args[0].exact):
        return _from_wide(wide, node.dtype)
    # Rounding only the updated elements lets a donated 16-bit buffer be updated in place.
    old = prims.convert(prims.gather(args[0].narrow, node["axes"], indices), wide.dtype)
    new = prims.convert(prims.elementwise(prims.UPDATERS[node["mode"]], old, updates), node.dtype)
    return _Forms(wide, prims.scatter(args[0].narrow, new, node["axes"], indices, "set", True), False)


def _widen_scan(node: Node, args: list[_Forms]) -> tuple[Node, list[_Forms]]:
    """Carries stay wide, but for a buffer into which only rounded values are scattered, such as a KV cache.

    Each y is stacked in both forms, and pruning drops the one that nothing reads.
    """
    body, carries = node["body"], node["carries"]
    wide = {i for i, y in enumerate(body.outputs[:carries]) if y.op != "scatter" or not args[i].exact}
    while True:
        passed = [arg.narrow if arg.exact and i not in wide else arg.wide for i, arg in enumerate(args)]
        inputs = tuple(replace(old, dtype=new.dtype) for old, new in zip(body.inputs, passed))
        outputs, effects = _widen(body, inputs)
        if wide >= (inexact := {i for i in range(carries) if not outputs[i].exact}):
            break
        wide |= inexact
    ys = outputs[carries:]
    stored = [
        *(c.wide if i in wide else c.narrow for i, c in enumerate(outputs[:carries])),
        *(y.narrow for y in ys),
        *(y.wide for y in ys if not y.exact),
    ]
    loop = replace(
        node, args=tuple(passed), params={**node.params, "body": Graph(inputs, tuple(stored), effects)}
    )
    picks = (control.pick(loop, index) for index in range(len(stored)))
    results = [_from_either(next(picks), old.dtype) for old in body.outputs[:carries]]
    narrow = [next(picks) for _ in ys]
    results += [_from_narrow(n) if y.exact else _Forms(next(picks), n, False) for y, n in zip(ys, narrow)]
    return loop, results
