"""The corners that random programs must reach. A fault that shows only in one of them is put there."""

import math
from functools import cache

import pytest
import torch

import tdsl
from tdsl.codegen.builder import Builder
from tdsl.function import export
from tdsl.function.autograd import TdslFunction
from tdsl.ir import primitives as prims
from tdsl.ir.formulas import op
from tdsl.passes import pipeline
from tdsl.testing import fuzz
from tdsl.testing.programs import cases
from tdsl.testing.search import search


@cache
def batch(seed):
    """As `tdsl check` draws them, the shortest first."""
    found = {}
    search(cases(), lambda case: found.setdefault(case.source, case), lambda: len(found) >= 150, seed, 0)
    return sorted(found.values(), key=lambda case: len(case.source) * (1 + case.order))


def programs():
    return (case for seed in range(20) for case in batch(seed))


def tensors(case):
    return [x for x in case.arguments.values() if isinstance(x, fuzz.Data)]


def longest(case, axis):
    return max((x.shape[axis] for x in tensors(case) if len(x.shape) == 2), default=0)


def rewriting(rule):
    """A faulty pass, which comes after the reference and the tolerances have taken their graphs."""

    def put(patch):
        step = pipeline.Pass("faulty", lambda graph: graph.rewrite(rule), optional=False)
        place = [one.name for one in pipeline.PASSES].index("widen")
        patch.setattr(pipeline, "PASSES", [*pipeline.PASSES[:place], step, *pipeline.PASSES[place:]])

    return put


def cotangents_lose_their_signs(patch):
    backward = TdslFunction.backward
    patch.setattr(TdslFunction, "backward", lambda ctx, *given: backward(ctx, *map(torch.abs, given)))


def a_first_derivative_has_none_of_its_own(patch):
    backward = TdslFunction.backward
    patch.setattr(TdslFunction, "backward", torch.no_grad()(backward))


def a_module_leaves_out_its_last_program(patch):
    text = export._Module.text
    patch.setattr(export._Module, "text", lambda module: text(module).replace(",)](", " - 1,)]("))


def the_vendor_writes_nothing_but_zeros(patch):
    for name in ("mm", "bmm"):
        patch.setattr(torch, name, lambda a, b, out: out.zero_())


def an_empty_sum_is_one(old, node):
    empty = node.op in ("reduce", "contract") and 0 in node.args[0].shape and node.dtype.is_float
    return prims.const(1, node.shape, node.dtype) if empty else node


def offsets_have_13_bits(patch):
    load = Builder.load
    patch.setattr(Builder, "load", lambda self, buffer, at, valid=None: load(self, buffer, at % 8192, valid))


def a_squared_difference_is_multiplied_out(old, node):
    if node.op != "mul" or node.args[0] is not node.args[1] or node.args[0].op != "sub":
        return node
    a, b = node.args[0].args
    return op("add", op("sub", op("mul", a, a), op("mul", op("mul", a, 2), b)), op("mul", b, b))


def integer_constants_have_32_bits(old, node):
    large = node.op == "const" and node.dtype.kind == "int" and abs(node["value"]) > 2**31
    return prims.const((node["value"] + 2**31) % 2**32 - 2**31, node.shape, node.dtype) if large else node


def a_large_number_is_taken_for_infinity(old, node):
    large = node.op == "const" and node.dtype.is_float and node["value"] < -1000
    return prims.const(-math.inf, node.shape, node.dtype) if large else node


def what_is_added_is_clipped(old, node):
    added = node.op == "add" and node.dtype.is_float
    return node.on(node.args[0], op("maximum", node.args[1], -100)) if added else node


def masked(case):
    return "-1e" in case.source or "finfo" in case.source


#: Which programs are in the corner, the back end, and the fault.
CORNERS = {
    "torch's autograd": (lambda case: case.by_torch == 1, "numpy", cotangents_lose_their_signs),
    "create_graph": (lambda case: case.by_torch == 2, "numpy", a_first_derivative_has_none_of_its_own),
    "export": (lambda case: case.exported, "cpu", a_module_leaves_out_its_last_program),
    "the vendor's GEMM": (
        lambda case: (
            case.vendor and "fuse" in case.disable and "16" not in "".join(x.dtype for x in tensors(case))
        ),
        "cpu",
        the_vendor_writes_nothing_but_zeros,
    ),
    "empty axes": (
        lambda case: any(0 in x.shape for x in tensors(case)),
        "numpy",
        rewriting(an_empty_sum_is_one),
    ),
    "tall": (lambda case: 8192 < longest(case, 0) < 10**5, "cpu", offsets_have_13_bits),
    "wide": (lambda case: 8192 < longest(case, 1) < 10**5, "cpu", offsets_have_13_bits),
    "large offsets": (
        lambda case: "var" in case.source and any(x.kind == "offset" for x in tensors(case)),
        "numpy",
        rewriting(a_squared_difference_is_multiplied_out),
    ),
    "large positions": (
        lambda case: "(xp.arange" in case.source,
        "numpy",
        rewriting(integer_constants_have_32_bits),
    ),
    "rows that a finite mask fills": (
        lambda case: masked(case) and not case.order,
        "numpy",
        rewriting(a_large_number_is_taken_for_infinity),
    ),
    "their gradients": (
        lambda case: masked(case) and case.order,
        "numpy",
        rewriting(a_large_number_is_taken_for_infinity),
    ),
    "masks that are arguments": (
        lambda case: any(x.kind == "mask" for x in tensors(case)),
        "numpy",
        rewriting(what_is_added_is_clipped),
    ),
}


def fails(case, backend):
    try:
        fuzz.run_case(case, backend)
    except tdsl.NumericsError:
        return True
    return False


@pytest.mark.long
@pytest.mark.parametrize("corner", CORNERS)
def test_a_fault_in_a_corner_is_found(corner, monkeypatch):
    inside, backend, put = CORNERS[corner]
    if corner == "export":
        pytest.importorskip("triton")
    with monkeypatch.context() as patch:
        put(patch)
        case = next((case for case in filter(inside, programs()) if fails(case, backend)), None)
    assert case is not None
    fuzz.run_case(case, backend)  # so it was the fault that the fuzzer found


def test_some_programs_have_a_million_rows_or_columns():
    assert any(10**6 in x.shape for case in programs() for x in tensors(case))
