"""Compares one sample's values and gradients with torch's."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

import tdsl
from samples.twins import Twin, truth

#: The error allowed, as a share of an element's size plus the typical size in its tensor.
_TOLERANCE = {torch.float16: 2**-9, torch.bfloat16: 2**-6, torch.float32: 1e-5, torch.float64: 1e-11}


class Mismatch(Exception):
    """`aspect` is "count", "shape", "dtype" or "values"."""

    def __init__(self, aspect, found, wanted):
        super().__init__(f"{aspect}: {found}, but torch has {wanted}")
        self.aspect, self.found, self.wanted = aspect, found, wanted


class NothingToCompare(Exception):
    """Its text says why."""


@dataclass
class Case:
    twin: Twin
    op: Any
    dtype: torch.dtype
    args: tuple
    kwargs: dict
    #: The elements of gradients that were not compared, because torch has NaN there.
    undefined: int = field(default=0, init=False)

    def __post_init__(self):
        self._leaves, self._structure = pytree.tree_flatten((self.args, self.kwargs))
        self.tensors = [x.detach() for x in self._leaves if isinstance(x, torch.Tensor)]

    def __str__(self):
        def short(x):
            return f"{x.dtype}{list(x.shape)}".removeprefix("torch.") if isinstance(x, torch.Tensor) else x

        args, kwargs = pytree.tree_map(short, (self.args, self.kwargs))
        return f"{self.twin.ours} as {self.twin.theirs} in {self.dtype}: {args} {kwargs}"

    def _called(self, function, first, tensors):
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        result = function(first, *args, **kwargs)
        return list(result) if isinstance(result, tuple | list) else [result]

    def ours(self, tensors):
        return self._called(self.twin.adapter, self.twin.function, tensors)

    def theirs(self, tensors):
        return self._called(truth, self.op, [x.clone() for x in tensors])

    def check(self, order, backend):
        """Compares the values (order 0), the gradients (1), or the gradients of those (2)."""
        ours, theirs, tensors = self.ours, self.theirs, self.tensors
        try:
            for _ in range(order):
                ours, theirs, tensors = _differentiated(ours, theirs, tensors, self._varying(tensors))
            plain = theirs(tensors)
        except (RuntimeError, TypeError, ValueError, IndexError):
            raise NothingToCompare("for which torch raises an error") from None
        try:
            precise = theirs([x.double() if x.is_floating_point() else x for x in tensors])
        except RuntimeError:
            precise = plain
        found = tdsl.jit(ours, backend=backend, tune="off")(tensors)
        if len(found) != len(plain):
            raise Mismatch("count", len(found), len(plain))
        for results in zip(found, plain, precise):
            self._compare(*(torch.as_tensor(x).detach() for x in results), is_gradient=order > 0)

    def _varying(self, tensors):
        """The float tensors that torch can differentiate by: not a loss's weights, for one."""

        def is_allowed(index):
            try:
                self.theirs([x.clone().requires_grad_(i == index) for i, x in enumerate(self.tensors)])
            except RuntimeError:
                return False
            return True

        return [i for i, x in enumerate(self.tensors) if x.is_floating_point() and is_allowed(i)]

    def _compare(self, found, plain, precise, is_gradient):
        if found.shape != plain.shape:
            raise Mismatch("shape", found.shape, plain.shape)
        if found.dtype != plain.dtype:
            raise Mismatch("dtype", found.dtype, plain.dtype)
        if self.op.name.startswith("empty"):
            return
        agrees = agreeing(found, plain, precise, is_gradient)
        if is_gradient:
            self.undefined += int((plain.isnan() & ~agrees).sum())
            agrees |= plain.isnan()
        if not agrees.all():
            raise Mismatch("values", found[~agrees][:6], plain[~agrees][:6])


def agreeing(found, plain, precise, is_gradient):
    """The elements that are near what torch gives in this dtype, or near what it gives in float64."""
    floor = 1 if is_gradient else 1e-2  # a gradient's terms are as large as its cotangents
    if plain.is_floating_point() and plain.numel():  # where terms cancel, torch's own error shows it
        noise = (plain - precise).abs().nan_to_num(0, 0).max() / _TOLERANCE[plain.dtype]
        floor = max(floor, min(float(noise), 10))
    return _near(found, plain, floor) | _near(found, precise.to(plain.dtype), floor)


def _near(found, wanted, floor):
    if not wanted.is_floating_point() or not wanted.numel():
        return found == wanted
    tolerance, least = _TOLERANCE[wanted.dtype], torch.finfo(wanted.dtype).smallest_normal
    found, wanted = found.double(), wanted.double()
    typical = wanted.abs().nan_to_num(0, 0).median().clamp(floor, 1e2)
    close = wanted.isfinite() & ((found - wanted).abs() <= tolerance * (wanted.abs() + typical) + least)
    return close | (found == wanted) | (found.isnan() & wanted.isnan())


def _differentiated(ours, theirs, tensors, varying):
    """Both functions' pullbacks to the tensors at `varying`, and their arguments, cotangents last."""
    count = len(tensors)

    def replaced(tensors, values):
        return [dict(zip(varying, values)).get(i, x) for i, x in enumerate(tensors[:count])]

    def their_pullback(tensors):
        variables = [
            x if x.requires_grad else x.clone().requires_grad_() for x in (tensors[i] for i in varying)
        ]
        results = theirs(replaced(tensors, variables))
        pairs = [(results[i], g) for i, g in zip(floats, tensors[count:]) if results[i].requires_grad]
        if not pairs:
            return [torch.zeros_like(x) for x in variables]
        outputs, cotangents = zip(*((y, g.to(y.dtype)) for y, g in pairs))
        found = torch.autograd.grad(outputs, variables, cotangents, create_graph=True, materialize_grads=True)
        return [g.to_dense() for g in found]

    def our_pullback(tensors):
        def results(*values):
            every = ours(replaced(tensors, values))
            return [every[i] for i in floats]

        return list(tdsl.vjp(results, *(tensors[i] for i in varying))[1](list(tensors[count:])))

    results = theirs(tensors)
    floats = [i for i, y in enumerate(results) if isinstance(y, torch.Tensor) and y.is_floating_point()]
    if not floats or not varying:
        raise NothingToCompare("that do not exist, for want of a float argument or result")
    generator = torch.Generator().manual_seed(count)
    seeds = [torch.randn(results[i].shape, generator=generator).to(results[i].dtype) for i in floats]
    return our_pullback, their_pullback, [*tensors, *seeds]
