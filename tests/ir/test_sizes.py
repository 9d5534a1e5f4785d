"""Symbolic arithmetic against Python's integers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tdsl.ir import shaping, sizes

N, M = sizes.symbol("N"), sizes.symbol("M", 1)
INDEX = sizes.symbol("i", 0, 4 * M - 1, "index")
RING = [operator.add, operator.sub, operator.mul]


def combined(children):
    divisors = st.sampled_from([2, 3, 4, 8, "M", (operator.mul, 2, "M"), (operator.add, "M", "N")])
    return st.one_of(
        st.tuples(st.sampled_from([*RING, min, max]), children, children),
        st.tuples(st.sampled_from([operator.floordiv, operator.mod]), children, divisors),
    )


TREES = st.recursive(st.sampled_from(["N", "M", "i"]) | st.integers(-4, 9), combined, max_leaves=7)


def value(tree, names, functions):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    return functions.get(tree[0], tree[0])(*(value(part, names, functions) for part in tree[1:]))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(TREES)
def test_simplification_and_proofs_hold_for_all_small_values(tree):
    size = value(tree, {"N": N, "M": M, "i": INDEX}, {min: sizes.minimum, max: sizes.maximum})
    compiled, proved, (lo, hi) = (
        sizes.evaluator([size], [N, M, INDEX]),
        sizes.nonnegative(size),
        sizes.interval(size),
    )
    points = [(n, m, i) for n in (0, 1, 2, 5) for m in (1, 2, 3) for i in range(4 * m)]
    for n, m, i in points:
        expected = value(tree, {"N": n, "M": m, "i": i}, {})
        assert compiled(n, m, i) == (expected,)
        assert lo <= expected <= hi
        assert expected >= 0 or not proved


def test_flattening_undoes_unflattening_without_divisions():
    shape = (N, M + 3, 8)
    offset = sizes.symbol("offset", 0, sizes.product(shape) - 1, "index")
    assert shaping.flatten(shaping.unflatten(offset, shape), shape) == offset
