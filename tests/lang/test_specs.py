"""Sizes, specs and pytrees. The annotations here are text, which tdsl has to evaluate."""

from __future__ import annotations

import copy
import dataclasses
import functools
import pickle
from typing import Annotated, NamedTuple

import pytest
import torch

import tdsl

B, D, H, M = tdsl.dims("B D H M")
jit = functools.partial(tdsl.jit, backend="numpy")


class Layer(NamedTuple):
    weight: tdsl.float32[D, D]
    bias: tdsl.float32[D] | None = None


@dataclasses.dataclass(frozen=True)
class Model:
    layers: list[Layer]
    name: str = "model"

    def __post_init__(self):
        assert isinstance(self.layers, list)


def test_one_trace_serves_every_size_including_0_and_1():
    @jit
    def sums(x: tdsl.float32[B, D]):
        return x.sum(1) + D

    for rows, columns in [(3, 4), (1, 1), (0, 5), (2, 0)]:
        assert sums(torch.ones(rows, columns)).tolist() == [2 * columns] * rows
    assert sums.cache_info().traces == 1


def test_a_tensor_without_a_spec_is_specialised_on_its_shape():
    length = jit(lambda x: len(x))
    assert [length(torch.ones(n)) for n in (2, 3, 2)] == [2, 3, 2]
    assert length.cache_info().traces == 2


def test_names_are_solved_from_linear_sizes_and_ints():
    @jit
    def solved(x: tdsl.float32[2 * D + 1, D + H], slots: M):
        return D, H, slots * 2, tdsl.zeros(M)

    *found, zeros = solved(torch.ones(7, 5), 4)
    assert (found, zeros.shape) == ([3, 2, 8], (4,))
    assert solved(torch.ones(1, 0), 9)[:3] == (0, 0, 18)
    assert solved.cache_info().traces == 1
    with pytest.raises(tdsl.ShapeError, match=r"axis 0 is 6, not 2 \* D \+ 1"):
        solved(torch.ones(6, 5), 4)
    with pytest.raises(tdsl.ShapeError, match="H would be -1"):
        solved(torch.ones(7, 2), 4)
    with pytest.raises(tdsl.DTypeError, match="must be an int"):
        solved(torch.ones(7, 5), 4.0)


def test_a_name_that_no_axis_gives_is_refused():
    with pytest.raises(tdsl.ShapeError, match="no argument tells the size D"):
        jit(lambda x: x, specs=(tdsl.float32[D * H],))(torch.ones(6))


def test_a_range_decides_comparisons_and_is_checked():
    short = tdsl.dim("short", min=2, max=8)

    @jit
    def branching(x: tdsl.float32[short]):
        return x * 2 if 1 < short <= 8 and short != 0 else x

    assert branching(torch.ones(2)).tolist() == [2, 2]
    for size, problem in [(1, "at least 2"), (9, "at most 8")]:
        with pytest.raises(tdsl.ShapeError, match=problem):
            branching(torch.ones(size))


def test_a_mismatch_names_the_argument_and_where_the_size_came_from():
    @jit
    def scale(x: tdsl.float32[B, D], w: Annotated[tdsl.Tensor, tdsl.float32[D]]):
        return x * w

    x = torch.ones(2, 3)
    with pytest.raises(
        tdsl.ShapeError, match=r"(?s)test_specs.py:\d+: argument w of shape \[4\].*D = 3 by axis 1 of x"
    ):
        scale(x, torch.ones(4))
    with pytest.raises(tdsl.ShapeError, match="argument w has 2 axes"):
        scale(x, x)
    with pytest.raises(tdsl.DTypeError, match=r"argument w is float16, but its spec is float32\[D\]"):
        scale(x, torch.ones(3).half())
    with pytest.raises(tdsl.TraceError, match="missing a required argument: 'w'"):
        scale(x)


def test_an_undecided_condition_is_checked_at_each_call_with_its_line():
    @jit
    def heads(x: tdsl.float32[B, D], count: H):
        return x.reshape(B, H, D // H)

    assert heads(torch.ones(2, 6), 3).shape == (2, 3, 2)
    with pytest.raises(
        tdsl.ShapeError, match=r"(?s)cannot reshape.*x\.reshape\(B, H, D // H\).*D = 6, H = 4"
    ):
        heads(torch.ones(2, 6), 4)
    with pytest.raises(tdsl.ShapeError, match="divisor H"):
        heads(torch.ones(2, 6), 0)


def test_dots_match_the_same_batch_axes_and_floating_any_float():
    @jit
    def add(x: tdsl.floating[..., D], y: tdsl.floating[..., 1]):
        return x + y

    assert add(torch.ones(2, 3, 4).half(), torch.ones(2, 3, 1).bfloat16()).dtype == torch.float32
    assert add(torch.ones(5, 1, 2).half(), torch.ones(5, 1, 1).bfloat16()).shape == (5, 1, 2)
    assert add(torch.ones(2), torch.ones(1)).shape == (2,)
    assert add.cache_info().traces == 2
    for y in (torch.ones(3, 1), torch.ones(1)):
        with pytest.raises(tdsl.ShapeError, match="argument y"):
            add(torch.ones(2, 4), y)
    with pytest.raises(tdsl.DTypeError):
        add(torch.ones(2).int(), torch.ones(1))


def test_fields_of_named_tuples_and_dataclasses_are_specs():
    @jit
    def apply(model: Model, x: tdsl.float32[D]):
        for layer in model.layers:
            x = x @ layer.weight + (0 if layer.bias is None else layer.bias)
        return {"y": x, "same": model, "nothing": None}

    for n in (2, 3):
        model = Model([Layer(torch.eye(n), torch.ones(n)), Layer(2 * torch.eye(n))])
        result = apply(model, torch.ones(n))
        assert (result["y"].tolist(), result["same"].name, result["nothing"]) == ([4] * n, "model", None)
        assert torch.equal(result["same"].layers[1].weight, model.layers[1].weight)
    assert apply.cache_info().traces == 1
    with pytest.raises(tdsl.ShapeError, match=r"model\.layers\[0\]\.bias"):
        apply(Model([Layer(torch.eye(2), torch.ones(3))]), torch.ones(2))
    with pytest.raises(tdsl.TraceError, match="argument model should be a Model"):
        apply(torch.ones(2), torch.ones(2))


def test_fields_are_specs_also_when_the_parameter_has_no_annotation():
    def opted_out(layer: tuple):
        return layer.weight

    for pack in (lambda layer: layer), (lambda layer: [layer, layer]), (lambda layer: Model([layer])):
        function = jit(lambda model: tdsl.zeros(D))
        assert [len(function(pack(Layer(torch.ones(n, n))))) for n in (2, 3)] == [2, 3]
        assert function.cache_info().traces == 1
        with pytest.raises(tdsl.ShapeError, match=r"weight of shape \[2, 3\]"):
            function(pack(Layer(torch.ones(2, 3))))
    assert jit(opted_out)(Layer(torch.ones(2, 3))).shape == (2, 3)


def test_specs_may_be_pytrees_and_replace_annotations():
    total = jit(
        lambda p, n: p["a"] + p["b"][1], specs=({"b": (None, tdsl.float32[B]), "a": tdsl.float32[B]}, None)
    )
    for n in (1, 4):
        assert total({"a": torch.ones(n), "b": (torch.ones(9), torch.ones(n))}, 0).tolist() == [2] * n
    assert total.cache_info().traces == 1
    with pytest.raises(tdsl.TraceError, match="one entry for each"):
        jit(lambda x: x, specs=(None, None))
    with pytest.raises(tdsl.TraceError, match="is not a spec"):
        jit(lambda x: x, specs=((3, 4),))(torch.ones(3, 4))


def test_annotations_see_local_names_that_the_body_does_not_use():
    def make():
        rows = tdsl.dim("rows")

        class Pair(NamedTuple):
            a: tdsl.float32[rows]

        @jit
        def first(pair: Pair, other: tdsl.float32[rows], hint: OnlyForCheckers = None):  # noqa: F821
            return pair.a + other

        return first, Pair

    first, pair = make()
    assert [len(first(pair(torch.ones(n)), torch.ones(n))) for n in (2, 3)] == [2, 3]
    assert first.cache_info().traces == 1


def test_an_undeclared_name_in_a_spec_is_an_error():
    def function(x: tdsl.float32[Undeclared]):  # noqa: F821
        return x

    with pytest.raises(tdsl.TraceError, match=r"(?s)Undeclared.*tdsl\.dims"):
        jit(function)(torch.ones(1))


def test_an_inlined_function_binds_its_names_afresh():
    @jit
    def widths(x: tdsl.float32[B, D]):
        return x / D, D

    @jit
    def outer(x: tdsl.float32[B, D]):
        y, inner = widths(tdsl.concat([x, x]).T)
        return y, inner, D, widths(x[:2, :0] @ tdsl.ones((0, 7)))[1]

    y, *sizes = outer(torch.ones(2, 3))
    assert (y.tolist(), sizes) == ([[0.25] * 4] * 3, [4, 3, 7])
    assert widths.cache_info().traces == 0
    with pytest.raises(tdsl.ShapeError, match="argument x has 1 axes"):
        jit(lambda x: widths(x))(torch.ones(3))


def test_floats_and_annotated_numbers_are_run_time_and_the_rest_static():
    @jit
    def mixed(x, rate, count: tdsl.int8, on: tdsl.bool, repeats, mode="add", scale: tdsl.float16 = 2):
        assert (count.dtype, scale.dtype) == (tdsl.int8, tdsl.float16)
        return tdsl.where(on, x * rate + count if mode == "add" else x, 0) * len(range(repeats)) * scale

    x = torch.ones(1)
    assert mixed(x, 0.5, 1, True, 1).item() == 3
    assert mixed(x, 2.0, count=-5, on=True, repeats=1).item() == -6
    assert mixed(x, 2.0, 3, False, 1, scale=0.5).item() == 0
    assert mixed.cache_info().traces == 1
    assert (mixed(x, 0.5, 1, True, 2).item(), mixed(x, 0.5, 1, True, 2, "keep").item()) == (6, 4)
    with pytest.raises(tdsl.DTypeError, match="count is 300"):
        mixed(x, 0.5, 300, True, 1)
    with pytest.raises(tdsl.DTypeError, match="count is a Python float"):
        mixed(x, 0.5, 1.5, True, 1)


def test_specs_stand_for_tensors_and_the_graph_lists_types_and_lines():
    @jit
    def doubled(x: tdsl.float16[B, D]):
        return x * 2

    line = doubled.__wrapped__.__code__.co_firstlineno + 2
    assert f"float16[B, D] = mul(%0, %1)  # {__file__}:{line}" in str(
        doubled.trace(tdsl.float16[70000, 40000])
    )
    with pytest.raises(tdsl.TraceError, match="only trace and lower take specs"):
        doubled(tdsl.float16[2, 2])


def test_specs_survive_pickling_with_their_ranges():
    spec = tdsl.float32[tdsl.dim("n", max=3), (2 * D + 1) // 3, D]
    assert pickle.loads(pickle.dumps(spec)) == copy.deepcopy(spec) == spec
    with pytest.raises(tdsl.ShapeError, match="at most 3"):
        jit(lambda x: x, specs=(pickle.loads(pickle.dumps(spec)),))(torch.ones(4, 1, 1))


@pytest.mark.parametrize("arguments", [("B T",), ("B", 3, 2), ("B", -1), (5,)])
def test_a_bad_declaration_is_refused(arguments):
    with pytest.raises(tdsl.ShapeError):
        tdsl.dim(*arguments)


def test_tree_map_matches_dicts_by_key_and_names_a_difference():
    assert tdsl.tree_map(lambda a, b: a + b, {"x": 1, "y": [2, None]}, {"y": [20, None], "x": 10}) == {
        "x": 11,
        "y": [22, None],
    }
    assert tdsl.tree_leaves(Model([Layer(1, 2), Layer(3)], "n")) == [1, 2, 3, "n"]
    with pytest.raises(tdsl.TraceError, match=r"(?s)differ at tree\['y'\].*list of 1.*list of 2"):
        tdsl.tree_map(max, {"y": [1]}, {"y": [1, 2]})
