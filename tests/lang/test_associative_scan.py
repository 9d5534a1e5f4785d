"""`associative_scan` gives what a loop gives, at every length, and joins nothing but neighbours."""

import itertools

import numpy as np
import pytest
import torch
from comparing import run, sample
from differences import assert_trees_close, check_gradients, randn

import tdsl
from tdsl import DTypeError, ShapeError, TraceError
from tdsl.ir import control

T, B = tdsl.dims("T B")
LENGTHS = (0, 1, 2, 63, 64, 65, 128, 131, 4096, 4097, 4300)


def compose(first, second):
    return first[0] * second[0], second[0] * first[1] + second[1]


def recurrence(a, b):
    found = [h for _, h in itertools.accumulate(zip(a.double(), b.double()), compose)]
    return torch.stack(found) if found else b.double()


def test_one_trace_serves_every_length(backend, device):
    @tdsl.jit(backend=backend)
    def states(a: tdsl.float32[T, 3], b: tdsl.float32[T, 3]):
        return tdsl.associative_scan(compose, (a, b))[1]

    for length in LENGTHS if backend == "cpu" else (0, 1, 131):
        a, b = 1 - sample(length, 3).abs() / 50, sample(length, 3, seed=1)
        assert_trees_close(states(a.to(device), b.to(device)), recurrence(a, b), 2e-6)
    assert states.cache_info().traces == 1


@pytest.mark.parametrize("specs", [None, (tdsl.int64[B, T],)], ids=["static", "symbolic"])
@pytest.mark.parametrize("reverse", [False, True])
def test_only_neighbouring_runs_are_joined(reverse, specs):
    def join(a, b):
        tdsl.require(tdsl.abs(a["last"] - b["first"]) == 1, "these are not neighbours")
        return {"last": b["last"], "first": a["first"]}

    def runs(x):
        return tdsl.associative_scan(join, {"first": x, "last": x}, reverse, -1)

    function = tdsl.jit(runs, specs=specs, backend="numpy")
    for length in LENGTHS:
        x = torch.arange(2 * length).reshape(2, length)
        found = function(x)
        assert torch.equal(found["last"], x)
        assert torch.equal(found["first"], (x[:, -1:] if reverse else x[:, :1]).expand_as(x))


def test_a_check_passes_in_kernels_unless_the_data_fails_it():
    def join(a, b):
        tdsl.require(b > 0, "not positive")
        return a + b

    function = tdsl.jit(lambda x: tdsl.associative_scan(join, x), specs=(tdsl.int32[tdsl.dim("N", max=200)],))
    for length in (0, 1, 70):
        assert function(torch.ones(length, dtype=torch.int32)).tolist() == [*range(1, length + 1)]
    with pytest.raises(tdsl.CheckError, match="not positive"):
        function((torch.arange(70) != 69).int())


@pytest.mark.parametrize("reverse", [False, True])
def test_matrices_are_multiplied_in_order(reverse, backend, device):
    turns = torch.linalg.qr(sample(70, 3, 3)).Q.contiguous()
    step = -1 if reverse else 1
    expected = torch.stack([*itertools.accumulate([*turns.double()][::step], torch.matmul)][::step])
    found = run(
        lambda x: tdsl.associative_scan(tdsl.matmul, x, reverse), turns, backend=backend, device=device
    )
    assert_trees_close(found, expected, 1e-5)


def test_leaves_may_differ_in_rank_and_dtype():
    def join(a, b):
        return a[0] | b[0], tdsl.where(b[0][..., None], b[1], a[1] + b[1])

    starts, values = torch.arange(150).expand(2, -1) % 50 == 0, torch.ones(2, 150, 3).half()
    sums = tdsl.associative_scan(join, (starts, values), axis=1)[1]
    assert sums.dtype == torch.float16
    assert torch.equal(sums, (torch.arange(150) % 50 + 1)[:, None].expand(2, -1, 3).half())


@pytest.mark.parametrize("length", [1, 5, 70])
def test_gradients_reach_the_elements_and_what_is_captured(length):
    def states(a, b, w):
        """Its slopes are infinite at the zeros that padding would bring."""

        def join(first, second):
            return first[0] * second[0], tdsl.sqrt(second[0] * first[1] ** 2 + second[1] ** 2 + w * 0)

        return tdsl.associative_scan(join, (tdsl.sigmoid(a), tdsl.exp(b)), reverse=True)

    specs = tdsl.float64[T], tdsl.float64[T], tdsl.float64[()]
    check_gradients(states, randn(length), randn(length, seed=1), np.array(0.5), order=1, specs=specs)


def test_it_nests_with_the_transformations():
    x = sample(2, 70, dtype=torch.float64)

    def ours(x):
        return tdsl.associative_scan(tdsl.logaddexp, x)

    def theirs(x):
        return x.logcumsumexp(0)

    found = tdsl.jit(lambda x: (tdsl.vmap(ours)(x), tdsl.hessian(lambda x: ours(x).sum())(x[0]))).reference(x)
    assert_trees_close(found, (x.logcumsumexp(1), torch.func.hessian(lambda x: theirs(x).sum())(x[0])))


@pytest.mark.parametrize("spec", [tdsl.float32[T], tdsl.float32[2**20]], ids=["symbolic", "static"])
def test_no_loop_is_long(spec):
    graph = tdsl.jit(lambda x: tdsl.associative_scan(tdsl.add, x), specs=(spec,)).trace(spec)
    loops = [node for node in graph.nodes if node.op == "scan"]
    assert not any(control.contains(node["body"], "scan") for node in loops)
    lengths = (tdsl.ir.sizes.evaluate(x["length"], dict.fromkeys(graph.symbols, 2**20)) for x in loops)
    assert sum(lengths) < 400


@pytest.mark.parametrize(
    ("mistake", "error", "pattern"),
    [
        (lambda x: tdsl.associative_scan(x, tdsl.add), TraceError, "must be a function"),
        (lambda x: tdsl.associative_scan(tdsl.add, ()), TraceError, "at least one tensor"),
        (lambda x: tdsl.associative_scan(tdsl.add, x[0, 0]), ShapeError, "at least 1 axes"),
        (lambda x: tdsl.associative_scan(tdsl.add, x, axis=2), ShapeError, "axis 2 is out of range"),
        (lambda x: tdsl.associative_scan(compose, (x, x.T)), ShapeError, "one length on axis 0"),
        (lambda x: tdsl.associative_scan(compose, (x, x[0]), axis=1), ShapeError, "at least 2 axes"),
        (lambda x: tdsl.associative_scan(lambda a, b: a[0], (x, x)), TraceError, "structures differ"),
        (lambda x: tdsl.associative_scan(lambda a, b: a > b, x), DTypeError, "changes the type of elems"),
        (lambda x: tdsl.associative_scan(lambda a, b: a.sum(0), x), ShapeError, "changes the type of elems"),
        (lambda x: tdsl.associative_scan(tdsl.add, x[: x.argmax()]).sum(), ShapeError, "only at run time"),
    ],
)
def test_a_mistake_is_reported_at_its_line(mistake, error, pattern):
    with pytest.raises(error, match=pattern) as caught:
        tdsl.jit(mistake).trace(tdsl.float32[5, 3])
    assert caught.value.location.line == mistake.__code__.co_firstlineno
