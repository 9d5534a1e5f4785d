"""Parts a program and its gradient into a forward graph, which saves what is worth it, and a backward one."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tdsl.ir import DType, Graph, Hints, Node, ancestors, at, control, dtypes, prims
from tdsl.passes.rows import is_outsized
from tdsl.passes.unpacking import unpacking


def _is_costly(node: Node) -> bool:
    """Views and elementwise work cost less to do again than to store and load."""
    traits = node.primitive
    costly = bool(node.args) and not (traits.inline or traits.effect or traits.result)
    return costly and not prims.is_transient(node) and not control.is_runtime(*node.shape)


def _worth_saving(graph: Graph, hints: Hints) -> tuple[set[Node], set[Node]]:
    """The costly values, but for selections among values that the backward may round otherwise; and those
    values that must not be saved in their place.

    It may sum attention's scores, or a product too large to save, in another order, or fuse other products
    with their sums. A saved maximum would then equal none of its elements, and its gradient would be lost.
    """
    worth: set[Node] = set()
    products: set[Node] = set()
    unsteady: set[Node] = set()
    barred: set[Node] = set()
    for node in graph.nodes:
        follows = not unsteady.isdisjoint(node.args)
        selects = (node.params.get("kind") or node.params.get("mode")) in ("max", "min", "set")
        selects |= node.op == "concat"
        if _is_costly(node) and not (selects and follows):
            (unsteady if is_outsized(node, hints) else worth).add(node)
            continue
        if _is_costly(node) or prims.is_transient(node) or not barred.isdisjoint(node.args):
            barred.add(node)
        if not node.dtype.is_float:
            continue
        if follows or prims.is_transient(node) or (node.op == "add" and products & {*node.args}):
            unsteady.add(node)
        elif node.op in ("mul", "mul_zero") or products & {*node.args}:
            products.add(node)
    return worth, barred


def _rounded(graph: Graph, needed: Collection[Node]) -> set[Node]:
    """The 16-bit values that are rounded already, or that all of those `needed` round as they read them."""
    found: set[Node] = set()

    def rounds(user: Node, node: Node) -> bool:
        if user.primitive.contraction:
            return user.op != "attend" or node not in (user.args[0], *user.args[2:])
        return (
            user in found
            if user.primitive.view or user.op == "barrier"
            else user.op == "astype" and user.dtype is node.dtype
        )

    for node in reversed(graph.nodes):
        if node.dtype.is_narrow and all(rounds(user, node) for user in graph.users[node] if user in needed):
            found.add(node)
    return found | {node for node in graph.nodes if node.op in ("astype", "bitcast")}


def _cheapest(
    needed: Sequence[Node], late: Collection[Node], costly: Collection[Node], costs: Mapping[Node, int]
) -> list[Node]:
    """The values of least total cost from which what is `late` follows, with nothing `costly` done again."""
    import networkx  # which takes long to import

    # Flow runs from the backward to the costly values, so that of equal cuts those nearest to them win.
    flow = networkx.DiGraph()
    flow.add_nodes_from(["late", "costly"])
    for node in needed:
        if node in late:
            flow.add_edge("late", (node, "read"))
        flow.add_edge((node, "read"), node, **({"capacity": costs[node]} if node in costs else {}))
        flow.add_edges_from(
            (node, x) for x in (["costly"] if node in costly else [(arg, "read") for arg in node.args])
        )
    _, (backward, _) = networkx.minimum_cut(flow, "late", "costly")
    return [node for node in needed if (node, "read") in backward and node not in backward]


def partition(joint: Graph, inputs: int, outputs: int, hints: Hints) -> tuple[Graph, Graph]:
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
    computed, (worth, barred) = set(ancestors(results)), _worth_saving(joint, hints)
    barred |= unpacking(joint)
    # A loop's history and attention's statistics are by-products that only the gradient asks for.
    computed |= {x for x in joint.nodes if x.op in ("pick", "attend_statistic") and x.args[-1] in computed}
    costly = (worth & computed) - barred
    ends = {*gradients, *late_effects}
    needed = ancestors(ends, follow=lambda node: () if node in costly else node.args)
    rounded = _rounded(joint, set(needed) - costly)

    def saved_as(node: Node) -> DType:
        """Saving is not a place that rounds."""
        return node.dtype if node in rounded else dtypes.widened(node.dtype)

    savable = (x for x in needed if x in computed and x not in barred and (x in costly or x.primitive.inline))
    costs = {
        x: Hints({})(x.size) * saved_as(x).itemsize + 1 for x in savable if not control.is_runtime(*x.shape)
    }
    saved = _cheapest(needed, late | ends, costly, costs)
    stored, loaded, restored = [], [], []
    for node in saved:
        with at(node.location):
            stored.append(prims.convert(node, saved_as(node)))
            loaded.append(prims.parameter("saved", node.shape, stored[-1].dtype))
            restored.append(prims.convert(loaded[-1], node.dtype))
    rest = Graph((*primals, *saved, *cotangents), gradients, late_effects)
    found, effects = control.inline(rest, (*primals, *restored, *cotangents))
    return (
        Graph(primals, (*results, *stored), early_effects, joint.conditions),
        Graph((*primals, *loaded, *cotangents), tuple(found), tuple(effects), joint.conditions),
    )
