"""Parts a program and its gradient into a forward graph, which saves what is worth it, and a backward one."""

from __future__ import annotations

from tdsl.ir import Graph, Node, ancestors, at, control, dtypes, prims
from tdsl.passes.unpacking import unpacking


def _is_costly(node: Node) -> bool:
    """Views and elementwise work cost less to do again than to store and load."""
    traits = node.primitive
    costly = bool(node.args) and not (traits.inline or traits.effect or traits.result)
    return costly and not prims.is_transient(node) and not control.is_runtime(*node.shape)


def _worth_saving(graph: Graph) -> set[Node]:
    """The costly values, but for selections among values that the backward may round otherwise.

    It may sum attention's scores in another order, or fuse other products with their sums. A saved maximum
    would then equal none of its elements, and its gradient would be lost.
    """
    worth: set[Node] = set()
    products: set[Node] = set()
    unsteady: set[Node] = set()
    for node in graph.nodes:
        follows = not unsteady.isdisjoint(node.args)
        selects = (node.params.get("kind") or node.params.get("mode")) in ("max", "min", "set")
        selects |= node.op == "concat"
        if _is_costly(node) and not (selects and follows):
            worth.add(node)
        elif not node.dtype.is_float:
            continue
        elif follows or prims.is_transient(node) or (node.op == "add" and products & {*node.args}):
            unsteady.add(node)
        elif node.op in ("mul", "mul_zero") or products & {*node.args}:
            products.add(node)
    return worth


def partition(joint: Graph, inputs: int, outputs: int) -> tuple[Graph, Graph]:
    """From (inputs, cotangents) -> (outputs, gradients), the two graphs that torch's autograd runs.

    They are inputs -> (outputs, saved), and (inputs, saved, cotangents) -> gradients.
    """
    primals, cotangents = joint.inputs[:inputs], joint.inputs[inputs:]
    results, gradients = joint.outputs[:outputs], joint.outputs[outputs:]
    late = set(cotangents)
    for node in joint.nodes:
        if not late.isdisjoint(node.args):
            late.add(node)
    early_effects = tuple(node for node in joint.effects if node not in late)
    late_effects = tuple(node for node in joint.effects if node in late or node.op == "bind_size")
    computed, worth = set(ancestors(results)), _worth_saving(joint) - unpacking(joint)
    saved: list[Node] = []

    def is_saved(node: Node) -> bool:
        # A loop's history and attention's statistics are by-products that only the gradient asks for.
        source = node.args[-1] if node.op in ("pick", "attend_statistic") else node
        keep = node in worth and source in computed
        saved.extend([node] if keep else [])
        return keep

    ancestors((*gradients, *late_effects), stop=is_saved)
    saved = list(dict.fromkeys(saved))
    stored, loaded, restored = [], [], []
    for node in saved:  # in float32 if they are 16-bit, since saving is not a place that rounds
        with at(node.location):
            stored.append(prims.convert(node, dtypes.widened(node.dtype)))
            loaded.append(prims.parameter("saved", node.shape, stored[-1].dtype))
            restored.append(prims.convert(loaded[-1], node.dtype))
    rest = Graph((*primals, *saved, *cotangents), gradients, late_effects)
    found, effects = control.inline(rest, (*primals, *restored, *cotangents))
    return (
        Graph(primals, (*results, *stored), early_effects, joint.conditions),
        Graph((*primals, *loaded, *cotangents), tuple(found), tuple(effects), joint.conditions),
    )
