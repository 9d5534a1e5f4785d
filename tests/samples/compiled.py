"""Compares one call under `torch.compile` with eager's: results, gradients, arguments and aliasing."""

import contextlib
import functools
import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

import tdsl
from samples.compare import agreeing
from tdsl.aten.translator import Translator, operator_of, value_of
from tdsl.bridge.options import LibraryCalls

#: The reference is the CPU's eager, whose convolutions have no TF32.
OPTIONS = {"tune": "off", "tf32": False}
#: How often a random call is repeated, and by how many standard errors its statistics may then be off.
_DRAWS, _DEVIATIONS = 48, 6
#: Where terms cancel, as in the gradient of a saturated softmax, a narrower distribution is only rounding.
_LEAST_SPREAD = 1e-3


def _is_real_and_dense(node):
    tensors = filter(torch.is_tensor, pytree.tree_leaves([*map(value_of, (node, *node.all_input_nodes))]))
    return all(x.layout is torch.strided and not x.is_complex() for x in tensors)


@dataclass
class Reached:
    """The operators that the back end met, in decompositions too, and those that it left to torch."""

    operators: set = field(default_factory=set)
    #: By operator, reason, and whether all of its tensors are real and dense.
    library: Counter = field(default_factory=Counter)

    @contextlib.contextmanager
    def watching(self):
        add = Translator._add

        def added(translator, node, *args):
            self.operators.add(operator_of(node))
            return add(translator, node, *args)

        def reported(_, node, reason):
            self.library[operator_of(node), str(reason), _is_real_and_dense(node)] += 1

        with (
            mock.patch.object(Translator, "_add", added),
            mock.patch.object(LibraryCalls, "report", reported),
        ):
            yield


def _copied(x):
    """With the same strides, and the same surroundings in memory, which `as_strided` may read."""
    if x.layout is not torch.strided or x.is_conj():
        return x.detach().clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _plain(x):
    x = x.detach() if x.layout is torch.strided else x.detach().to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _layout(x):
    """The strides that matter."""
    if x.layout is not torch.strided or not x.numel():
        return x.layout
    return [stride for size, stride in zip(x.shape, x.stride()) if size > 1]


def _shares(a, b):
    dense = a.layout is b.layout is torch.strided
    return bool(dense and a.numel() and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())


@dataclass
class Call:
    function: Any
    args: tuple
    kwargs: dict = field(default_factory=dict)
    gradients: bool = True
    #: False where the results are memory that nothing has written.
    initialised: bool = True

    agreeing = staticmethod(agreeing)

    def __post_init__(self):
        self._leaves, self._structure = pytree.tree_flatten((self.args, self.kwargs))
        self.tensors = [x for x in self._leaves if torch.is_tensor(x)]
        self.reached = Reached()

    def __str__(self):
        def short(x):
            return f"{x.dtype}{list(x.shape)}".removeprefix("torch.")

        return "{} {}".format(*pytree.tree_map_only(torch.Tensor, short, (self.args, self.kwargs)))

    def _on_tensors(self):
        """Numbers are constants of the function, as they are in a model."""
        function, leaves, structure = self.function, self._leaves, self._structure
        places = [n for n, x in enumerate(leaves) if torch.is_tensor(x)]

        def call(*tensors):
            given = list(leaves)
            for n, x in zip(places, tensors):
                given[n] = x
            args, kwargs = pytree.tree_unflatten(given, structure)
            return function(*args, **kwargs)

        return call

    def observe(self, function, seed=0, precise=False):
        """All that a caller sees, by name."""
        tensors = [_copied(x.double() if precise and x.is_floating_point() else x) for x in self.tensors]
        varying = {
            n: x.requires_grad_()
            for n, (x, given) in enumerate(zip(tensors, self.tensors))
            if self.gradients and given.requires_grad
        }
        torch.manual_seed(seed)
        results = pytree.tree_leaves(function(*tensors))
        seen = {f"result {n}": y for n, y in enumerate(results)}
        seen |= {f"argument {n}": x for n, x in enumerate(tensors)}
        seen["aliasing"] = [[_shares(y, x) for x in tensors] for y in results if torch.is_tensor(y)]
        ends = [
            (y, torch.randn(y.shape, generator=torch.Generator().manual_seed(n)).bfloat16().to(y.dtype))
            for n, y in enumerate(results)
            if torch.is_tensor(y) and y.requires_grad and y.layout is torch.strided
        ]
        if ends:
            outputs, seeds = zip(*ends)
            found = torch.autograd.grad(outputs, [*varying.values()], seeds, materialize_grads=True)
            seen |= {f"gradient {n}": g for n, g in zip(varying, found)}
        return seen

    @functools.cached_property
    def eager(self):
        """Raises what eager raises. Where only its gradient does, that is not compared."""
        try:
            return self.observe(self._on_tensors())
        except RuntimeError:
            self.gradients = False
            return self.observe(self._on_tensors())

    @functools.cached_property
    def precise(self):
        try:
            return self.observe(self._on_tensors(), precise=True)
        except (RuntimeError, TypeError, ValueError):
            return self.eager

    def compiled(self, backend, dynamic=False):
        """By one of our back ends, or by torch's "aot_eager"."""
        torch._dynamo.reset()
        ours = {"backend": tdsl.torch_backend, "options": {"backend": backend, **OPTIONS}}
        how = {"backend": backend} if backend == "aot_eager" else ours
        return torch.compile(self._on_tensors(), dynamic=dynamic, **how)

    def without_dynamo(self, backend):
        """Twice as quick: the back end is handed a graph whose one node is the whole call."""
        graph, function = fx.Graph(), self._on_tensors()
        inputs = tuple(graph.placeholder(f"x{n}") for n in range(len(self.tensors)))
        results = graph.call_function(lambda *xs: pytree.tree_leaves(function(*xs)), inputs)
        count = sum(name.startswith("result") for name in self.eager)
        graph.output(tuple(graph.call_function(operator.getitem, (results, n)) for n in range(count)))
        module, made = fx.GraphModule({}, graph), []

        def call(*tensors):
            if not made:
                made.append(tdsl.torch_backend(module, tensors, options={"backend": backend, **OPTIONS}))
            return made[0](*tensors)

        return call

    def differences(self, compiled):
        """What is not as eager has it, by its name and aspect."""
        wanted = self.eager
        try:
            with self.reached.watching():
                found = self.observe(compiled)
        except Exception as error:
            error = getattr(error, "inner_exception", error)
            return {("the call", "error"): f"{type(error).__name__}: {str(error)[:300]}"}
        if found.keys() != wanted.keys():
            return {("the call", "count"): f"{[*found]}, but eager has {[*wanted]}"}
        self.found = found
        draws = any(
            torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) for op in self.reached.operators
        )
        differences = {key: text for name in wanted for key, text in self._compare(name, found[name])}
        if draws and any(aspect == "values" for _, aspect in differences) and self._varies():
            differences = {key: text for key, text in differences.items() if key[1] != "values"}
            differences |= dict(self._compare_draws(compiled))
        return differences

    def _varies(self):
        """Whether eager's numbers follow the seed. Attention counts as random even without dropout."""
        runs = (self.observe(self._on_tensors(), seed) for seed in range(1, _DRAWS))
        return any(
            torch.is_tensor(x) and not torch.allclose(_plain(x), _plain(run[name]), 0, 0, equal_nan=True)
            for run in runs
            for name, x in self.eager.items()
        )

    def _compare(self, name, found):
        wanted = self.eager[name]
        if not (torch.is_tensor(wanted) and torch.is_tensor(found)):
            if repr(found) != repr(wanted):
                yield (name, "values"), f"{found}, but eager has {wanted}"
            return
        for aspect, of in {
            "shape": lambda x: x.shape,
            "dtype": lambda x: x.dtype,
            "strides": _layout,
        }.items():
            if of(found) != of(wanted) and not (aspect == "strides" and name.startswith("gradient")):
                yield (name, aspect), f"{of(found)}, but eager has {of(wanted)}"
        if self.initialised and (found.shape, found.dtype) == (wanted.shape, wanted.dtype):
            found, wanted, precise = _plain(found), _plain(wanted), self.precise.get(name, wanted)
            precise = _plain(precise) if _plain(precise).shape == wanted.shape else wanted
            if (wrong := ~self.agreeing(found, wanted, precise, name.startswith("gradient"))).any():
                shown = [x[wrong][:4].tolist() for x in (found, wanted, precise)]
                text = "{} of {} are {}, but eager has {}, and in float64 {}"
                yield (name, "values"), text.format(int(wrong.sum()), wrong.numel(), *shown)

    def _compare_draws(self, compiled):
        """A seed must repeat its numbers. Over many, a bounded function of them must have eager's moments."""
        ours, theirs = (
            [self.observe(f, seed) for seed in range(_DRAWS)] for f in (compiled, self._on_tensors())
        )
        for name in (name for name, x in self.eager.items() if torch.is_tensor(x) and x.numel()):
            if not torch.allclose(self.found[name], ours[0][name], 0, 0, equal_nan=True):
                yield (name, "values"), "the same seed gives other numbers"
            a, b = (torch.stack([_plain(x[name]).double().flatten() for x in xs]) for xs in (ours, theirs))
            centre = b.nanmean(0).nan_to_num(0, 0, 0)
            scale = (b - centre).abs().nanmean() + 1e-2 * centre.abs().mean() + _LEAST_SPREAD
            for power in (1, 2):
                x, y = (((z - centre) / scale).tanh().nan_to_num(2).pow(power).mean(1) for z in (a, b))
                if (
                    abs(x.mean() - y.mean())
                    > _DEVIATIONS * ((x.var() + y.var()) / _DRAWS).sqrt() + 2 / _DRAWS
                ):
                    yield (name, "values"), f"moment {power} is {x.mean():.3}, but eager has {y.mean():.3}"

    def is_as_traced(self, name):
        """Whether a result has the strides of its fake tensor, which is all that a back end is told."""
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        with mode, enable_python_dispatcher():
            try:
                fakes = pytree.tree_leaves(self._on_tensors()(*map(mode.from_tensor, self.tensors)))
            except Exception:
                return False
        return name.startswith("result") and _layout(fakes[int(name.split()[1])]) == _layout(self.found[name])

    def outcome(self, backend, dynamic=False, dynamo=True):
        """The kind of outcome, and what there is to say about it."""
        try:
            self.eager  # noqa: B018
        except Exception:
            return "not run", "eager raises an error"
        if dynamo or dynamic or (ours := self.differences(self.without_dynamo(backend))):
            self.reached = Reached()
            ours = self.differences(self.compiled(backend, dynamic))
        if faults := [f"{op}: {why}" for op, why, _ in self.reached.library if "a fault in tdsl" in why]:
            return "FAIL", "; ".join(faults)
        if not ours:
            return ("agree", "") if self.reached.operators else ("not run", "no operator reaches a back end")
        left = {
            key: text for key, text in ours.items() if key[1] != "strides" or not self.is_as_traced(key[0])
        }
        if not left:
            return "torch's own", "its fake tensors have other strides than eager's"
        theirs = self.differences(self.compiled("aot_eager", dynamic))
        left = {key: text for key, text in left.items() if key not in theirs}
        if left:
            return "FAIL", "; ".join(f"{aspect} of {name}: {text}" for (name, aspect), text in left.items())
        return "torch's own", f"aot_eager {'raises' if ('the call', 'error') in ours else 'differs'} too"
