"""The array API's descriptions of dtypes, and the order that `einsum` picks."""

import itertools

import numpy as np
import pytest
import torch
from differences import assert_trees_close, randn

import tdsl
from tdsl.ir import dtypes

B, T, D = tdsl.dims("B T D")
ARITHMETIC = [x for x in dtypes.ALL if not x.name.startswith("float8")]


def test_result_type_is_the_dtype_of_a_product():
    def check(n: B, s):
        tensors = [tdsl.ones(2, dtype) for dtype in ARITHMETIC]
        for a, b in itertools.product(tensors, [*tensors, True, 1, 1.5, n, s]):
            assert tdsl.result_type(a, b) is tdsl.result_type(b, a.dtype) is (a * b).dtype

    tdsl.jit(check).trace(3, 0.5)
    assert tdsl.result_type(torch.ones(2).half(), np.ones(2, np.int8), 2.0) is tdsl.float16
    with pytest.raises(tdsl.DTypeError, match="at least one"):
        tdsl.result_type()


def test_can_cast_and_isdtype_follow_the_standard():
    standard = tdsl.__array_namespace_info__().dtypes()
    assert sorted(standard) == ["bool", "float32", "float64", "int16", "int32", "int64", "int8", "uint8"]
    for a, b in itertools.product(standard.values(), repeat=2):
        assert a.kind != b.kind or tdsl.can_cast(a, b) == np.can_cast(a.numpy, b.numpy)
    kinds = "bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"
    for dtype, kind in itertools.product(standard.values(), (*kinds, kinds[:2], "complex floating")):
        assert tdsl.isdtype(dtype, kind) == np.isdtype(dtype.numpy, kind)
    assert tdsl.isdtype(tdsl.bfloat16, ("integral", "real floating")) and tdsl.isdtype(tdsl.int8, tdsl.int8)
    assert not tdsl.can_cast(torch.ones(1), tdsl.int64) and not tdsl.can_cast(tdsl.float16, tdsl.bfloat16)
    with pytest.raises(tdsl.DTypeError, match="Did you mean integral"):
        tdsl.isdtype(tdsl.int8, "integer")


def test_code_for_any_namespace_runs():
    def generic(x):
        xp = x.__array_namespace__(api_version="2023.12")
        index = xp.__array_namespace_info__().default_dtypes()["indexing"]
        return xp.e ** x[:, xp.newaxis] + xp.arange(3, dtype=index)

    assert_trees_close(tdsl.jit(generic).reference(randn(4)), generic(randn(4)))
    with pytest.raises(tdsl.TraceError, match="not a version"):
        tdsl.jit(lambda x: x.__array_namespace__(api_version="1")).trace(tdsl.float32[2])


def largest(subscripts, *shapes):
    """The most elements that a value on the way has."""
    specs = [tdsl.float32[shape] for shape in shapes]
    graph = tdsl.jit(lambda *xs: tdsl.einsum(subscripts, *xs), specs=specs).trace(*specs)
    computed = (node for node in graph.nodes if node.op in ("contract", "mul"))
    return max(tdsl.ir.Hints({})(node.size) for node in computed)


def test_einsum_picks_a_cheap_order():
    assert largest("ij,jk,k->i", (500, 500), (500, 500), (500,)) == 500
    assert largest("ij,jk,k->i", (B, T), (T, D), (D,)) == 1024
    assert largest("ir,ro,bi->bo", (4096, 8), (8, 4096), (2, 4096)) == 2 * 4096
    assert largest("bi,bj,bij->b", (B, T), (B, T), (B, T, T)) == 1024**2
    assert largest("i,j,ijk->k", (2,), (2,), (2, 2, 1)) == 2
    links = [f"{a}{b}" for a, b in itertools.pairwise("abcdefghijklmnopq")]
    assert largest(f"{','.join(links[::2] + links[1::2])},q->a", *[(9, 9)] * 16, (9,)) <= 81


@pytest.mark.parametrize(
    "subscripts", ["ab,cd,bc,da->", "aab,,c,...b->c...", "a,b,c->cab", "ab,ab,ab,cd->b", ",,->", "abc,d,d,ce"]
)
@pytest.mark.parametrize("lengths", [(2, 3, 4, 5, 6), (3, 0, 1, 2, 1)])
def test_einsum_of_many_is_numpys(subscripts, lengths):
    size = dict(zip("abcde.", (*lengths, 2)))
    terms = subscripts.partition("->")[0].split(",")
    xs = [randn(*map(size.get, term), seed=n) for n, term in enumerate(terms)]
    found = tdsl.jit(lambda *xs: tdsl.einsum(subscripts, *xs)).reference(*xs)
    assert_trees_close(found, np.einsum(subscripts, *xs))


def test_einsum_promotes_before_it_multiplies():
    hundreds = torch.full((2,), 100, dtype=torch.int8)
    assert tdsl.einsum("i,i,j->", hundreds, hundreds, torch.ones(3)).item() == 60000
