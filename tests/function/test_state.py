"""A jitted function follows the Python state that it read, and keeps none of it alive."""

import collections
import contextlib
import copy
import cProfile
import dataclasses
import functools
import gc
import pickle
import sys
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrize

import tdsl
from tdsl.function import calls, traces

N, T = tdsl.dims("N T")
jit = functools.partial(tdsl.jit, backend="numpy")
ONE = torch.ones(2)
old_dynamo = pytest.mark.skipif(torch.__version__ < "2.12", reason="its Dynamo cannot follow a jitted method")


class Layer(torch.nn.Module):
    gain = 1

    def __init__(self, value):
        super().__init__()
        self.w = torch.nn.Parameter(torch.full((2,), value))
        self.register_buffer("shift", torch.zeros(2))

    @property
    def factor(self):
        return self.gain * (2 if self.training else 1)

    def forward(self, x):
        return x * self.w * self.factor + self.shift


class Model(torch.nn.Module):
    """`plain` runs in torch, and gives what `forward` must."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(Layer(2.0), Layer(3.0))
        self.head0, self.extra = Layer(0.5), torch.nn.ParameterList([torch.ones(2)])
        self.options = {"offset": 1.0, "steps": 0}
        self.calls = 0
        self.register_buffer("unread", torch.zeros(()))

    def plain(self, x):
        for n in range(1):
            x = getattr(self, f"head{n}")(self.layers(x))
        x = x + sum(weight for weight in self.extra) + self.options["offset"]
        return x + self.late if hasattr(self, "late") else x

    @jit
    def forward(self, x):
        return self.plain(x)


def other_weights(model):
    return {name: x * 3 + 1 for name, x in model.state_dict().items()}


CHANGES = {
    "eval": lambda m: m.eval(),
    "eval of a part": lambda m: m.layers[1].eval(),
    "half": lambda m: m.half(),
    "to": lambda m: m.to(torch.float64),
    "assign": lambda m: m.load_state_dict(other_weights(m), assign=True),
    "parameter": lambda m: setattr(m.head0, "w", torch.nn.Parameter(ONE * 7)),
    "data": lambda m: setattr(m.head0.w, "data", ONE * 7),
    "buffer": lambda m: setattr(m.layers[0], "shift", ONE * 7),
    "frozen": lambda m: m.requires_grad_(False),
    "submodule": lambda m: setattr(m, "head0", Layer(9.0)),
    "appended layer": lambda m: m.layers.append(Layer(5.0)),
    "removed layer": lambda m: m.layers.pop(0),
    "appended parameter": lambda m: m.extra.append(ONE * 4),
    "item": lambda m: m.options.update(offset=-3.0),
    "hidden class attribute": lambda m: setattr(m.layers[0], "gain", 5),
    "new attribute": lambda m: setattr(m, "late", 4),
    "parametrised": lambda m: parametrize.register_parametrization(m.head0, "w", Layer(2.0)),
    "hook": lambda m: m.head0.register_forward_hook(lambda module, args, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_method_follows_its_module(change):
    model = Model()
    before = [model(ONE) for _ in range(2)][-1]
    CHANGES[change](model)
    x = ONE.to(model.head0.w.dtype)
    for _ in range(2):
        found, expected = model(x), model.plain(x)
        torch.testing.assert_close(found, expected)
        assert found.requires_grad == expected.requires_grad
    assert (found.tolist(), found.dtype, found.requires_grad) != (before.tolist(), before.dtype, True)
    if found.requires_grad:
        weights = list(model.parameters())
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weights) for y in (found, expected)))


def test_flipping_a_mode_and_changing_what_was_not_read_trace_nothing():
    model = Model()
    function = jit(model.plain)
    for step in range(6):
        model.train(step % 2 == 0)
        model.calls, model.unread, model.options["steps"] = step, torch.tensor(step), step
        model.options["offset"] = float("1")
        torch.testing.assert_close(function(ONE), model.plain(ONE))
    assert function.cache_info().traces == 2


def test_torch_can_swap_the_tensors_of_a_module_that_has_been_called():
    model = Model()
    with torch.no_grad():
        model(ONE)
        torch.utils.swap_tensors(model.head0.w, torch.nn.Parameter(ONE * 7))
        torch.testing.assert_close(model(ONE), model.plain(ONE))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_state_of_its_own(duplicate):
    model = Model()
    before = model(ONE)
    other = duplicate(model).eval()
    torch.testing.assert_close((other(ONE), model(ONE)), (other.plain(ONE), before))


class Growing(Model):
    def plain(self, x):
        if not hasattr(self, "late"):
            self.late = Layer(4.0)
        return self.late(self.head0(x))


def test_a_layer_made_by_the_trace_and_a_parametrisation_are_followed():
    model = Growing()
    parametrize.register_parametrization(model.head0, "w", Layer(2.0))
    weight = model.head0.parametrizations.w
    model(ONE)
    for change in (lambda: model.late.eval(), weight.eval, lambda: CHANGES["assign"](weight)):
        change()
        torch.testing.assert_close(model(ONE), model.plain(ONE))


def test_a_view_of_a_captured_tensor_follows_new_data():
    weight = torch.ones(2, requires_grad=True)
    function = jit(lambda x: x * weight.detach())
    function(ONE)
    weight.data = ONE * 3
    assert function(ONE).tolist() == [3, 3]


SCALE, ACTIVATION, COUNT, STEP, VERBOSE = 2, tdsl.abs, 0, 0, False


def scaled(x):
    if VERBOSE:
        print(STEP)
    return ACTIVATION(x * SCALE)


@contextlib.contextmanager
def debugged():
    before = sys.gettrace()
    sys.settrace(tracer := lambda *_: None)
    try:
        yield
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("tool", [contextlib.nullcontext, debugged, cProfile.Profile])
def test_globals_are_followed_through_helpers(monkeypatch, tool):
    function = jit(lambda x: tdsl.checkpoint(scaled)(x))
    with tool():
        assert function(ONE).tolist() == [2, 2]
    for name, value, expected in [
        ("SCALE", -3.0, 3),
        ("ACTIVATION", tdsl.negative, 3),
        ("SCALE", ONE * 4, -4),
        ("SCALE", np.full(2, 5, np.float32), -5),
        ("scaled", lambda x: x + 9, 10),
    ]:
        monkeypatch.setitem(globals(), name, value)
        assert function(ONE).tolist() == [expected] * 2


def test_a_line_that_did_not_run_is_not_guarded(monkeypatch):
    function = jit(scaled)
    for step in range(3):
        monkeypatch.setitem(globals(), "STEP", step)
        function(ONE)
    assert function.cache_info().traces == 1


class Slotted:
    __slots__ = ("value",)


def test_enclosing_names_and_what_they_hold_are_followed():
    weight, negate, slotted = ONE * 2, False, Slotted()
    slotted.value, config, parts = 0, types.SimpleNamespace(inner={"bias": 0.0}), [ONE]

    def helper(x, config):
        y = x * weight + config.inner.get("bias") + slotted.value + sum(parts)
        return -y if negate else y

    gradient = tdsl.value_and_grad(functools.partial(lambda x, c: helper(x, c).sum(), c=config))
    function = jit(lambda x: gradient(x)[0])
    assert function(ONE) == 6
    weight = ONE * 3
    assert function(ONE) == 8
    negate = True
    assert function(ONE) == -8
    config.inner["bias"] = 1.0
    assert function(ONE) == -10
    slotted.value = 2
    assert function(ONE) == -14
    parts.append(ONE)
    assert function(ONE) == -16
    parts[0] = ONE * 0
    assert function(ONE) == -14


def test_what_a_trace_changes_itself_does_not_make_it_stale():
    log, counts, memory, nested = [], collections.Counter(), types.SimpleNamespace(n=0), {"a": [], "b": []}

    def counted(name):
        def function(x):
            global COUNT
            COUNT += 1
            log.append(name)
            nested[name].append(len(log))
            counts[name] += 1
            memory.n += 1
            memory.last = x
            return memory.last + 1

        return jit(function)

    first, second = counted("a"), counted("b")
    for _ in range(3):
        assert [f(x)[0] for f in (first, second) for x in (ONE, torch.ones(3))] == [2] * 4
        log.clear()
    assert counts == {"a": 2, "b": 2}


class Trainer:
    def __init__(self):
        self.step, self.table, self.spy, self.local = 0, None, mock.Mock(), threading.local()
        self.local.gain, self.owner = 1, weakref.ref(self)

    @functools.cached_property
    def offset(self):
        return 0

    def update(self, state):
        self.spy()
        if self.table is None:
            self.table = torch.ones(2)
        return state.step * self.table * self.local.gain + self.owner().offset


def test_only_the_object_that_was_read_is_guarded_and_so_is_what_was_filled_in():
    trainer, state = Trainer(), collections.namedtuple("State", "step")(ONE)
    update = jit(trainer.update)
    for trainer.step in range(3):
        assert update(state).tolist() == [1, 1]
    assert trainer.spy.call_count == 1
    trainer.table = ONE * 2
    assert update(state).tolist() == [2, 2]
    trainer.local.gain = 3
    assert update(state).tolist() == [6, 6]
    trainer.offset = 1
    assert update(state).tolist() == [7, 7]


def test_a_change_by_another_thread_during_the_trace_is_noticed():
    state, flipped = types.SimpleNamespace(on=True), threading.Event()
    flip = threading.Thread(target=lambda: (setattr(state, "on", False), flipped.set()))

    def function(x):
        y = x * (2 if state.on else 1)
        if not flipped.is_set():
            flip.start()
            flip.join()
        return y

    jitted = jit(function)
    jitted(ONE)
    assert jitted(ONE).tolist() == [1, 1]


def test_a_function_without_tensors_follows_the_default_device():
    function = jit(lambda: tdsl.zeros(2))
    assert function().is_cpu
    with torch.device("meta"):
        assert function().is_meta


def test_the_warning_names_the_state_that_keeps_changing():
    model = Model()
    function = jit(model.plain)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(4):
            model.options["offset"] = step
            function(ONE)
    assert "self.options['offset']" in str(caught[0].message)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model(ONE).sum().backward(),
        lambda model: jit(model.forward)(ONE),
        lambda model, apply=jit(lambda x, f: f(x)): apply(ONE, model.plain),  # noqa: B008
        lambda model: tdsl.grad(lambda x: model.plain(x).sum())(ONE),
    ],
)
def test_a_dropped_module_is_freed_with_its_weights(call, monkeypatch):
    monkeypatch.setenv("TDSL_BACKEND", "numpy")
    model = Model()
    model.head0.w.register_hook(lambda gradient, owner=model: gradient)
    vars(model.head0)["parent"] = model
    call(model)
    references = [weakref.ref(x) for x in (model, model.head0.w, model.head0.shift)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_replaced_weights_and_dead_traces_are_freed():
    function, model = jit(lambda model, x: model.plain(x)), Model()
    function(model, ONE)
    old, trace = weakref.ref(model.head0.w), weakref.ref(function.prepare((model, ONE)).traced)
    model.load_state_dict(other_weights(model), assign=True)
    gc.collect()
    assert old() is None
    del model
    gc.collect()
    gc.collect()
    assert trace() is None


def test_a_dropped_function_frees_its_programs():
    function = tdsl.jit(lambda x: x + 1, tune="off")
    function(ONE)
    program = weakref.ref(function.program(function.prepare((ONE,)).traced))
    del function
    gc.collect()
    assert program() is None


def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(traces, "_MOST_TRACES", 3)
    monkeypatch.setattr(calls, "_MOST_CALLS", 3)
    function, made = jit(lambda x, n: x * n), []
    for n in range(8):
        assert function(ONE, n).tolist() == [n, n]
        made.append(weakref.ref(function.prepare((ONE, n)).traced))
    gc.collect()
    assert [trace() is not None for trace in made] == [False] * 5 + [True] * 3
    assert function(ONE, 0).tolist() == [0, 0]


@old_dynamo
def test_torch_compile_follows_the_module_too():
    torch.compiler.reset()
    first, second = Model(), Model().eval()
    function = torch.compile(lambda model, x: model(x), fullgraph=True, backend="eager")
    for change in ("frozen", "eval", "assign", "item"):
        for model in (first, second):
            torch.testing.assert_close(function(model, ONE), model.plain(ONE))
        CHANGES[change](first)
    torch.testing.assert_close(function(first, ONE), first.plain(ONE))
    references = [weakref.ref(first), weakref.ref(first.head0.w)]
    del first
    torch.compiler.reset()
    gc.collect()
    assert [reference() for reference in references] == [None] * 2


@old_dynamo
def test_a_module_with_a_jitted_forward_can_compile_itself():
    for model in (Model(), Model().eval()):
        model.compile(backend="eager")
        torch.testing.assert_close(model(ONE), model.plain(ONE))


def test_a_function_that_is_jitted_again_keeps_its_sizes_and_warns_of_a_lost_donation():
    @tdsl.jit
    def table(x: tdsl.float32[N], slots: T):
        return x[:, None] + tdsl.arange(slots)

    again = jit(table)
    assert [again(ONE, slots).shape for slots in (3, 4)] == [(2, 3), (2, 4)]
    assert again.cache_info().traces == 1
    for slots in (2**63, 2**70):
        with pytest.raises(tdsl.ShapeError, match=r"at most 2\*\*56"):
            again(ONE, slots)
    put, x = tdsl.jit(lambda x: x.at[0].set(1.0), donate=0), torch.zeros(2)
    with pytest.warns(UserWarning, match="Pass donate="):
        assert (jit(put)(x).tolist(), x.tolist()) == ([1, 0], [0, 0])
    jit(put, donate=0)(x)
    assert x.tolist() == [1, 0]


def test_threads_trace_once_and_block_no_other_call():
    started, release = threading.Event(), threading.Event()

    def slow(x, wait):
        if wait:
            started.set()
            assert release.wait(60)
        return x + 1

    function, other = jit(slow), jit(lambda x: x * 3)
    function(ONE, False)
    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(function, ONE, True) for _ in range(8)]
        assert started.wait(60)
        assert (function(ONE, False).tolist(), other(ONE).tolist()) == ([2, 2], [3, 3])
        assert not any(future.done() for future in waiting)
        release.set()
        assert [future.result().tolist() for future in waiting] == [[2, 2]] * 8
    assert function.cache_info().traces == 2


@dataclasses.dataclass
class Sizes:
    k: int = 2


def matched(sizes):
    match sizes:
        case Sizes(k=k):
            return k


@pytest.mark.parametrize(
    "read",
    [
        lambda sizes: dataclasses.asdict(sizes)["k"],
        lambda sizes: dataclasses.astuple(sizes)[0],
        lambda sizes: dataclasses.astuple(dataclasses.replace(sizes))[0],
        lambda sizes: sum(vars(sizes).values()),
        matched,
    ],
)
def test_a_field_that_no_line_names_as_an_attribute_is_followed(read):
    sizes = Sizes()
    f = jit(lambda x: x * read(sizes))
    for sizes.k in (2, 3, 2):
        assert f(ONE)[0] == sizes.k
    assert f.cache_info().traces == 2


@pytest.mark.parametrize("name, value, factor", [("gain", 5, 10), ("factor", property(lambda _: 7), 7)])
def test_a_subclass_may_come_to_define_what_it_inherited(name, value, factor):
    class Child(Layer):
        pass

    layer = Child(1.0)
    f = jit(lambda x: layer(x))
    assert f(ONE)[0] == 2
    with mock.patch.object(Child, name, value):
        assert f(ONE)[0] == factor
    assert f(ONE)[0] == 2 and f.cache_info().traces == 2


def test_an_attribute_that_the_class_itself_hides_costs_no_trace():
    class Named:
        __name__ = "four"

    named = Named()
    f = jit(lambda x: x * len(named.__name__))
    assert f(ONE)[0] == f(ONE)[0] == 4 and f.cache_info().traces == 1


def test_a_module_is_followed_through_a_proxy():
    layer = Layer(1.0)
    proxy = weakref.proxy(layer)
    f = jit(lambda x: proxy(x))
    assert f(ONE)[0] == 2
    layer.eval()
    assert f(ONE)[0] == f(ONE)[0] == 1 and f.cache_info().traces == 2


def test_an_empty_slot_is_followed():
    class Slotted:
        __slots__ = ("k",)

    options = Slotted()
    f = jit(lambda x: x * getattr(options, "k", 2))
    assert f(ONE)[0] == 2
    options.k = 3
    assert f(ONE)[0] == 3


def test_keys_that_are_tuples_are_followed():
    table = {(1, 2): None}
    f = jit(lambda x: x * sum(map(sum, table)))
    assert f(ONE)[0] == f(ONE)[0] == 3
    table[3, 4] = table.pop((1, 2))
    assert f(ONE)[0] == 7 and f.cache_info().traces == 2


def test_a_parametrized_module_is_not_kept_alive():
    f, layer = jit(lambda module, x: module(x)), Layer(1.0)
    parametrize.register_parametrization(layer, "w", Layer(3.0))
    assert f(layer, ONE)[0] == f(layer, ONE)[0] == 12 and f.cache_info().traces == 1
    ended = weakref.ref(layer)
    del layer
    gc.collect()
    assert ended() is None


def test_is_nonzero_cannot_freeze_a_captured_tensor():
    flag = torch.ones(())
    with pytest.raises(tdsl.TraceError, match="only once"):
        jit(lambda x: x * flag.is_nonzero())(ONE)
