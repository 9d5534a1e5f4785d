"""Where tdsl differs from torch on purpose. These are asked only about a sample that has not agreed."""

from collections.abc import Callable
from typing import NamedTuple

import tdsl
from samples.compare import Mismatch


class Difference(NamedTuple):
    reason: str
    #: Our names for the functions concerned.
    names: str
    #: Whether a case, the order of the derivative and the error show this difference.
    shows: Callable

    def explains(self, case, order, error):
        return case.twin.ours in self.names.split() and self.shows(case, order, error)


def refuses(words):
    return lambda case, order, error: isinstance(error, tdsl.Error) and words in str(error)


def has_other(aspect, when=lambda case: True, orders=(0,)):
    def shows(case, order, error):
        return isinstance(error, Mismatch) and error.aspect == aspect and order in orders and when(case)

    return shows


def _is_whole(case):
    return not case.dtype.is_floating_point


def _drops(case):
    return 0 < case.kwargs.get("p", case.kwargs.get("dropout_p", 0.5)) < 1


def _gives_nan(case):
    return tdsl.jit(case.ours, backend="numpy")(case.tensors)[0].isnan().any()


def _has_a_zero(case):
    return any((x == 0).any() for x in case.tensors)


def _meets_a_bound(case):
    """Whether a bound that is a tensor ties, or anything is NaN."""
    x, *bounds = case.tensors
    return any(((x == bound) | x.isnan() | bound.isnan()).any() for bound in bounds)


def _repeats_an_index(case):
    return case.op.name == "index_copy" and len(case.args[2].unique()) < case.args[2].numel()


DIFFERENCES = [
    Difference(
        "only floats are blended, where torch does uint8 in fixed point",
        "nn.interpolate",
        refuses("interpolation takes float"),
    ),
    Difference(
        "the size of a result cannot depend on a tensor's values",
        "repeat Tensor nn.one_hot",
        refuses("the size of"),
    ),
    Difference("split takes no tensor of places", "split", refuses("the number of parts must be")),
    Difference("split makes equal parts, as in NumPy", "split", refuses("equal parts")),
    Difference(
        "tensordot does not broadcast, as in NumPy", "tensordot", refuses("to be equal, but 1 is not")
    ),
    Difference(
        "integers from fractional bounds are the floats, truncated; torch truncates the bounds",
        "arange linspace",
        has_other("values", _is_whole),
    ),
    Difference(
        "the average of integers is a float",
        " ".join(f"nn.{kind}_pool{rank}d" for kind in ("avg", "sum") for rank in (1, 2, 3)),
        has_other("dtype", _is_whole),
    ),
    Difference(
        "a Python integer that the dtype cannot hold is an error, as in NumPy",
        "add subtract full_like asarray Tensor",
        refuses("does not fit in"),
    ),
    Difference(
        "bools are not summed as bools",
        "sum prod tensordot Tensor",
        refuses("takes int or float tensors, not bool"),
    ),
    Difference("the square of a bool is a bool, as its product is", "square", has_other("dtype", _is_whole)),
    Difference("a truth value is a bool, not a uint8", "all any", has_other("dtype", _is_whole)),
    Difference("einsum keeps an integer dtype, as in NumPy", "einsum", has_other("dtype", _is_whole)),
    Difference("there are no complex numbers", "where", refuses("complex numbers")),
    Difference("the sign of NaN is NaN, as in NumPy", "sign", has_other("values", _gives_nan)),
    Difference(
        "outside its domain, the gradient is NaN as the value is",
        "acosh remainder Tensor",
        has_other("values", _gives_nan, orders=(1,)),
    ),
    Difference(
        "torch's gradient overflows on the way to a finite value",
        "hypot",
        lambda case, order, error: order and isinstance(error, Mismatch) and error.wanted.isinf().all(),
    ),
    Difference(
        "the gradient goes whole to what clip returns, and at a bound to x",
        "clip",
        has_other("values", _meets_a_bound, orders=(1,)),
    ),
    Difference(
        "torch masks the slope of x**0 with a constant, and so loses its derivative by the exponent",
        "pow Tensor",
        has_other("values", lambda case: "pow" in case.op.name and _has_a_zero(case), orders=(2,)),
    ),
    Difference(
        "at a zero divisor, slopes of inf and -inf are summed; torch's __rdiv__ sums before it divides",
        "Tensor",
        has_other("values", lambda case: case.op.name == "__rdiv__" and _has_a_zero(case), orders=(1,)),
    ),
    Difference(
        "of equal values top_k takes the first, and torch any",
        "top_k",
        has_other("values", lambda case: len(case.args[0].unique()) < case.args[0].numel(), orders=(1,)),
    ),
    Difference("linspace has a gradient by its ends", "linspace", has_other("values", orders=(1,))),
    Difference(
        "of the values set at one place, only the one that is kept has a gradient",
        "Tensor",
        has_other("values", _repeats_an_index, orders=(1,)),
    ),
    Difference("max_norm would change the weight in place", "nn.embedding", refuses("max_norm")),
    Difference("batch_norm needs an axis of channels", "nn.batch_norm", refuses("at least 2 axes")),
    Difference(
        "dropout draws other random bits",
        "nn.dropout nn.scaled_dot_product_attention",
        has_other("values", _drops),
    ),
]
