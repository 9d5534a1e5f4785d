"""`vmap`, `jvp` and Jacobians: against loops over the lanes, finite differences and `torch.func`."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from differences import assert_trees_close, check_compiled, check_gradients, lowered, on, optimised, randn
from torch import ones

import tdsl
from tdsl import float32, float64, hessian, jacfwd, jacrev, jvp, nn, vmap
from tdsl.testing.exported import run_exported

B, N, D = tdsl.dims("B N D")


def exact(function, *args, **options):
    return tdsl.jit(function, **options).reference(*args)


def recurrence(h, xs, w):
    def step(carry, x):
        h, count = carry
        return (tdsl.tanh(h @ w + x) * (count + 1), count + 1), (h.sum(), count * 2.0, x)

    return tdsl.scan(step, (h, 0.0), xs, reverse=True)


def branches(x, y):
    return tdsl.cond(x.sum() > 0, lambda: tdsl.log(x.sum()) * (x @ y), lambda: tdsl.sqrt(-x.sum()) + y[0])


@tdsl.custom_vjp
def squashed(x, y):
    return tdsl.tanh(x * y)


squashed.defvjp(
    lambda x, y: (squashed(x, y), (x, y)),
    lambda xy, g: tuple(g * other * (1 - tdsl.tanh(xy[0] * xy[1]) ** 2) for other in xy[::-1]),
)


def places(x, count):
    """Indices, some equal, that follow the lane."""
    return (tdsl.abs(x) * 7).astype(tdsl.int64) % count


def first_rows(x, n):
    return (x[: places(n, 4) + 1] ** 2).mean(0)


#: A function, and the shapes of its arguments.
PROGRAMS = {
    "elementwise": (lambda x, y: tdsl.where(x > y, tdsl.exp(x) / y, x * y - 2), (3, 2), (2,)),
    "views": (
        lambda x, y: tdsl.pad(tdsl.concat([x.T, y[None]] * 3)[::-2], 1, constant_values=2.0),
        (3, 2),
        (3,),
    ),
    "reductions": (
        lambda x, y: (x.max(0) * y.prod(), tdsl.cumulative_prod(x * y, axis=0), x.var()),
        (3, 2),
        (2,),
    ),
    "products": (lambda x, y: (x @ y, tdsl.einsum("bij,bjk->ik", x, y)), (2, 3, 4), (2, 4, 5)),
    "gather": (
        lambda x, i: (x[places(i, 4)], tdsl.take_along_axis(x, places(i, 3)[:, None], axis=1)),
        (4, 3),
        (4,),
    ),
    "scatter": (
        lambda x, i, v: (x.at[places(i, 4)].add(v), x.at[places(i, 4)].set(v), x.at[1:3, 0].set(v[:2, 0])),
        *((4, 2), (5,), (5, 2)),
    ),
    "a loss": (lambda x, i: nn.cross_entropy(x, places(i, 4)), (3, 4), (3,)),
    "scan": (recurrence, (3,), (4, 3), (3, 3)),
    "cond": (branches, (3,), (3, 2)),
    "checkpoint": (lambda x, w: tdsl.checkpoint(lambda x: (tdsl.sin(x @ w), w * 2))(x), (3,), (3, 2)),
    "custom_vjp": (squashed, (3,), (3,)),
    "attention": (
        lambda q, k, v, m: nn.scaled_dot_product_attention(q, k, v, m, is_causal=True),
        *((2, 3, 4), (2, 5, 4), (2, 5, 3), (3, 5)),
    ),
    "one query": (lambda q, k, v, s: (nn.softmax(k @ q, -1) * s) @ v, (4,), (5, 4), (5, 3), (5,)),
    "convolution": (lambda x, w: nn.conv2d(x, w, stride=2, padding=1, groups=2), (2, 4, 5, 4), (6, 2, 3, 2)),
    "transposed": (lambda x, w: nn.conv_transpose1d(x, w, stride=2), (2, 3, 4), (3, 2, 3)),
    "pooling": (lambda x: (nn.max_pool2d(x, 3, 2, 1), nn.avg_pool2d(x, 2)), (1, 2, 5, 4)),
    "run-time size": (first_rows, (5, 2), ()),
    "random": (lambda x, s: x * tdsl.random.normal(tdsl.random.key(places(s, 99)), (3,)), (3,), ()),
}


def arguments(name, seed=0):
    return [randn(*shape, seed=seed * 10 + n) for n, shape in enumerate(PROGRAMS[name][1:])]


def total(function):
    """A number that depends on every result, and not linearly."""
    return lambda *args: sum(tdsl.hypot(y + 0.3, 1).sum() for y in tdsl.tree_leaves(function(*args)))


def mappings(name):
    """For each choice of mapped arguments: in_axes, the arguments, and those of each lane."""
    lanes = [arguments(name, seed) for seed in range(3)]
    for axes in itertools.product((-1, None), repeat=len(lanes[0])):
        if -1 in axes:
            own = [[x if axis else first for x, first, axis in zip(lane, lanes[0], axes)] for lane in lanes]
            yield axes, [np.stack(xs, -1) if axis else xs[0] for axis, *xs in zip(axes, *own)], own


def stacked(function, lanes):
    return tdsl.tree_map(lambda *ys: np.stack(ys), *(exact(function, *lane) for lane in lanes))


@pytest.mark.parametrize("name", PROGRAMS)
def test_vmap_is_a_loop_and_commutes_with_grad(name):
    function = PROGRAMS[name][0]
    every = tuple(range(len(PROGRAMS[name]) - 1))
    gradient = tdsl.grad(total(function), every)
    for axes, args, lanes in mappings(name):
        assert_trees_close(lowered(vmap(function, axes), *args), stacked(function, lanes))
        each = stacked(gradient, lanes)
        assert_trees_close(exact(vmap(gradient, axes), *args), each)
        summed = [np.moveaxis(g, 0, -1) if axis else g.sum(0) for g, axis in zip(each, axes)]
        assert_trees_close(exact(tdsl.grad(total(vmap(function, axes)), every), *args), summed)


def along(function):
    """A function of the primals and then the tangents."""
    return lambda *args: jvp(function, args[: len(args) // 2], args[len(args) // 2 :])


@pytest.mark.parametrize("name", PROGRAMS)
def test_jvp_is_the_slope(name):
    plain, args, tangents = PROGRAMS[name][0], arguments(name), arguments(name, 1)
    for function in (plain, tdsl.grad(total(plain))):
        above, below = (
            exact(function, *(np.asarray(x + h * t) for x, t in zip(args, tangents))) for h in (1e-6, -1e-6)
        )
        expected = exact(function, *args), tdsl.tree_map(lambda a, b: (a - b) / 2e-6, above, below)
        assert_trees_close(lowered(along(function), *args, *tangents), expected, 1e-6)
    check_gradients(along(plain), *args, *tangents, order=1)


@pytest.mark.parametrize("name", PROGRAMS)
def test_jacobians_agree_in_every_order(name):
    function, args = PROGRAMS[name][0], arguments(name)
    every = tuple(range(len(args)))
    assert_trees_close(exact(jacfwd(function, every), *args), exact(jacrev(function, every), *args))
    first, *others = (exact(a(b(total(function))), *args) for a in (jacfwd, jacrev) for b in (jacfwd, jacrev))
    for other in others:
        assert_trees_close(other, first)


def everything(function, count):
    """Values, gradients and tangents for each lane, with only the first argument mapped and with all."""

    def one(*args):
        return jvp(tdsl.value_and_grad(total(function), tuple(range(count))), args, args)

    def both(*args):
        firsts = [x[..., 0] for x in args[1:]]
        return vmap(one, -1)(*args), vmap(one, (-1, *[None] * len(firsts)))(args[0], *firsts)

    return both


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_kernels_give_the_reference(name, backend, device):
    _, args, _ = next(mappings(name))
    check_compiled(everything(PROGRAMS[name][0], len(args)), args, backend, device)


def test_axes_may_be_trees_none_and_negative():
    def function(pair, table, scale=2.0):
        return {"sum": pair[0] * pair[1]["a"] + pair[1]["b"], "same": table * 2, "one": 1.0}, scale * pair[0]

    x, a, b, table = on("cpu", [randn(2, 5), randn(5, 2), randn(2), randn(4)], torch.float64)
    axes = ((-1, {"b": None, "a": 0}), None), ({"sum": -1, "same": None, "one": 0}, 1)
    expected = {"sum": x * a.T + b[:, None], "same": table * 2, "one": torch.ones(5)}, x * a[:, 0]
    assert_trees_close(vmap(function, *axes)((x, {"a": a, "b": b}), table, scale=a[:, 0]), expected)


def test_a_result_that_is_the_same_in_every_lane_needs_no_axis():
    x, ts = randn(3), randn(4, 3)
    value, slopes = exact(vmap(lambda x, t: jvp(tdsl.sin, (x,), (t,)), (None, 0), (None, 0)), x, ts)
    assert_trees_close((value, slopes), (np.sin(x), np.cos(x) * ts))
    rows = vmap(lambda x, t: (first_rows(x, t[0]), x * 2), (None, 0), (0, None))
    assert_trees_close(exact(rows, ts, ts)[1], ts * 2)


class Point(NamedTuple):
    place: float32[D]
    weight: float32


def norm(x: float32[N, D], w: float32[D], eps: float32 = 1.0):
    return (x * w).sum(0) / (D + eps)


def spread_out(x: tdsl.floating[..., D]):
    return x / D


SPECS = {
    "one": (vmap(norm, (1, None)), lambda n: (ones(2, n, 3), ones(3))),
    "jitted": (vmap(tdsl.jit(norm), (0, -1)), lambda n: (ones(n, 2, n + 1), ones(n + 1, n))),
    "twice": (vmap(vmap(norm, (0, None)), (None, 0)), lambda n: (ones(n, 2, 3), ones(n + 1, 3))),
    "any rank": (vmap(spread_out), lambda n: (ones(n, 2, n + 1),)),
    "any rank, last": (vmap(spread_out, -1), lambda n: (ones(2, 3, n),)),
    "a class": (vmap(lambda p: p.place * p.weight, (Point(1, 0),)), lambda n: (Point(ones(3, n), ones(n)),)),
    "partial": (partial(vmap(norm, (None, 0)), ones(2, 3)), lambda n: (ones(n, 3),)),
    "hessian": (vmap(jacfwd(jacrev(norm, 1), 1), (0, None)), lambda n: (ones(n, 2, n), ones(n))),
}


@pytest.mark.parametrize("name", SPECS)
def test_one_trace_serves_every_mapped_size(name):
    function, make = SPECS[name]
    jitted, fixed = (tdsl.jit(f, backend="numpy") for f in (function, lambda *args: function(*args)))
    for n in (3, 0, 1):
        assert_trees_close(jitted(*make(n)), fixed.with_options(specs=())(*make(n)))
    assert jitted.cache_info().traces == 1


@pytest.mark.parametrize("name", ["attention", "convolution", "scan", "cond", "scatter", "run-time size"])
def test_the_mapped_size_may_be_symbolic_or_known_only_at_run_time(name):
    function, lanes = tdsl.grad(total(PROGRAMS[name][0])), [arguments(name, seed) for seed in range(3)]
    args, expected = [np.stack(xs) for xs in zip(*lanes)], stacked(function, lanes)
    specs = [float64[(B, *x.shape[1:])] for x in args]
    for n in (3, 1, 0):
        assert_trees_close(lowered(vmap(function), *(x[:n] for x in args), specs=specs), expected[:n])
        assert_trees_close(lowered(vmap(function), *(x[:n] for x in args)), expected[:n])
        first = lowered(lambda n, *args: vmap(function)(*(x[:n] for x in args)).sum(0), np.array(n), *args)
        assert_trees_close(first, expected[:n].sum(0))


def test_a_branch_shows_nothing_of_the_lanes_that_do_not_take_it(backend, device):
    def one(x, w, i):
        def inside():
            tdsl.require(x > 0, "negative")
            return (tdsl.log(x)[None] @ w)[i] + halvings(1 / x)

        return tdsl.cond(x > 0, inside, lambda: x * 2)

    def halvings(x):
        """It never ends for a negative number."""
        return tdsl.while_loop(lambda c: (c[0] > 1) | (c[0] < 0), lambda c: (c[0] / 2, c[1] + 1), (x, 0))[1]

    function = tdsl.jit(
        tdsl.value_and_grad(lambda *args: vmap(one, (0, None, 0))(*args).sum(), (0, 1)), backend=backend
    )
    w = torch.tensor([[3.0, 5.0]], device=device)
    x, i = torch.tensor([-1.0, 0.25, 0.0, 2.0], device=device), torch.tensor([7, 0, -9, 1], device=device)
    logs = np.log([[0.25, 2]])
    assert_trees_close(function(x, w, i), (logs[0] @ [3, 5], (np.array([2, 12, 2, 2.5]), logs)), 1e-6)
    assert_trees_close(function(-x.abs(), w, i), (-6.5, (np.full(4, 2), 0 * logs)))
    with pytest.raises(tdsl.CheckError):
        function(x, w, i + 1)


def test_a_predicate_that_is_not_mapped_stays_a_cond():
    def function(p, xs, w):
        return vmap(lambda x: tdsl.cond(p, lambda: x @ w, lambda: w[0]))(xs)

    xs, w = randn(4, 3), randn(3, 3)
    graph = optimised(tdsl.jit(function).trace(np.array(True), xs, w), "expand_gradients")
    assert [node.op for node in graph.nodes if node.op in ("cond", "where")] == ["cond"]
    assert_trees_close(lowered(function, np.array(True), xs, w), xs @ w)
    assert_trees_close(lowered(function, np.array(False), xs, w), w[[0] * 4])


def walk(x, table, limit):
    """Its index leaves the table as soon as the loop has ended."""

    def body(carry):
        i, total = carry
        return i + 1, total * x + table[i]

    return tdsl.while_loop(lambda carry: carry[0] < limit, body, (0, 0.0))


@pytest.mark.parametrize("mapped_limit", [True, False])
def test_vmap_and_jvp_go_through_a_while_loop(mapped_limit, backend, device):
    def one(x, table, limit):
        (steps, value), (_, slope) = jvp(lambda x: walk(x, table, limit), (x,), (1.0,))
        return steps, value, slope, jacfwd(jacfwd(lambda x: walk(x, table, limit)[1]))(x)

    xs, table, limits = randn(4), randn(5), np.array([5, 0, 2, 3] if mapped_limit else [4] * 4)
    function = tdsl.jit(vmap(one, (0, None, 0 if mapped_limit else None)), backend=backend)
    found = function(*on(device, [xs, table, limits if mapped_limit else limits[0]], torch.float64))
    slopes = ([np.polyval(np.polyder(table[:n], order), x) for x, n in zip(xs, limits)] for order in range(3))
    assert_trees_close(found, (limits, *map(np.array, slopes)))


def test_a_gradient_is_refused_only_where_it_would_pass_through_a_while_loop():
    def function(x, table):
        steps, value = walk(x, table, (x * 0 + 3).astype(tdsl.int64))
        return steps * x, tdsl.stop_gradient(value) * x, value

    x, table = np.array(0.5), randn(5)
    assert_trees_close(
        exact(jacrev(lambda *args: function(*args)[:2]), x, table), (3, np.polyval(table[:3], x))
    )
    with pytest.raises(tdsl.TraceError, match=r"while_loop\(lambda carry(.|\n)*tdsl.scan"):
        exact(jacrev(function), x, table)


def test_a_routine_of_torchs_runs_for_each_lane(backend, device):
    @tdsl.custom_vjp
    def sine(x):
        return tdsl.call_torch(torch.sin, x, out=float64[3])

    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * tdsl.call_torch(torch.cos, x, out=float64[3]),))
    xs = on(device, randn(4, 3), torch.float64)
    found = tdsl.jit(vmap(lambda x: (*jvp(sine, (x,), (x,)), jacrev(sine)(x))), backend=backend)(xs)
    assert_trees_close(found, (xs.sin(), xs * xs.cos(), xs.cos().diag_embed()))


def causal(q, k, v):
    return nn.scaled_dot_product_attention(q, k, v, is_causal=True)


def pulled(*args):
    result, pullback = tdsl.vjp(causal, *args)
    return pullback(result)


FLASH = {
    "all": vmap(causal),
    "queries": vmap(causal, (0, None, None)),
    "keys": vmap(causal, (None, 0, 0)),
    "values": vmap(causal, (None, None, 0)),
    "one query": lambda q, k, v: vmap(vmap(lambda q: nn.softmax(k[0] @ q, -1) @ v[0]))(q),
    "vmap of vjp": vmap(pulled),
    "vmap of vjp, queries": vmap(pulled, (0, None, None)),
    "vjp of vmap": lambda *args: tdsl.vjp(vmap(causal), *args)[1](args[0]),
    "jvp": lambda *args: jvp(causal, args, args),
    "vmap of jvp": vmap(lambda *args: jvp(causal, args, args)),
}


@pytest.mark.parametrize("name", FLASH)
def test_attention_stores_no_scores(name):
    function, x = FLASH[name], tdsl.float16[4, 4096, 32]
    plan = tdsl.jit(function).lower(x, x, x, target="cuda:90")
    assert plan.peak_bytes < 4096 * 4096 * 2
    assert {one.step.space.kernel.family for one in plan.kernels} - {"map", "reduce"} == {"attend"}


@pytest.mark.long
@pytest.mark.parametrize("name", FLASH)
def test_attention_is_within_its_tolerance(name, backend, device):
    args = on(device, [randn(2, 37, 16, seed=seed) for seed in range(3)], torch.float16)
    tdsl.testing.verify(tdsl.jit(FLASH[name], backend=backend), *args)


def test_jacobians_have_torchs_structure():
    def function(xp, p, x):
        return {"y": xp.tanh(x @ p["w"] + p["b"]), "z": (x.sum() * p["b"][0], x[:0])}

    args = on("cpu", ({"w": randn(3, 2), "b": randn(2)}, randn(4, 3)), torch.float64)
    for name in ("jacfwd", "jacrev", "hessian"):
        for argnums in (0, (1, 0)):
            found = tdsl.jit(getattr(tdsl, name)(partial(function, tdsl), argnums), backend="numpy")(*args)
            torch.testing.assert_close(
                found, getattr(torch.func, name)(partial(function, torch), argnums)(*args)
            )


def test_they_run_outside_jit_and_see_what_is_captured():
    x, scale = torch.arange(3.0), torch.ones(())

    def cubes(x):
        return (x**3).sum() * scale

    mapped, curvature = vmap(cubes), hessian(cubes)
    for factor in (1, 2):
        scale.fill_(factor)
        assert_trees_close((mapped(x), curvature(x)), (factor * x**3, factor * 6 * x.diag()))
        assert_trees_close(jvp(cubes, (x,), (x,)), (factor * 9, factor * 27))
    assert jvp(lambda x, n: x * n, (2.0, 3), (1.0, None)) == (6, 3)


@pytest.mark.long
def test_tools_take_a_mapped_function():
    function = tdsl.jit(vmap(tdsl.jit(jacrev(norm, 1)), (0, None)))
    tdsl.testing.check(function, examples=5)
    x, w = torch.randn(4, 2, 3), torch.randn(3)
    tdsl.testing.bisect(function, x, w)
    torch.testing.assert_close(
        run_exported(function.lower(x, w, target="cuda:90"), (x, w), True), function(x, w)
    )


MISTAKES = {
    "in_axes must be an integer, None": lambda x: vmap(tdsl.sin, "0")(x),
    "in_axes must be an integer, or a tuple": lambda x: vmap(tdsl.sin, None)(x),
    "out_axes must be": lambda x: vmap(tdsl.sin, 0, 1.0)(x),
    "must be a function": lambda x: vmap(x),
    "in_axes has 2 entries": lambda x: vmap(tdsl.sin, (0, 0))(x),
    "needs a tensor to map": lambda x: vmap(tdsl.sin, (None,))(x),
    "cannot map axis 2 of argument x": lambda x: vmap(spread_out, 2)(x),
    "cannot map argument w, which is 2": lambda x: vmap(norm)(x, 2),
    "an axis of 2 in argument x, but one of 3 in argument w": lambda x: vmap(norm, (0, 1))(x, x),
    "has the axes .* for argument x": lambda x: vmap(spread_out, ([0, 0],))(x),
    "has the axes .* for the result": lambda x: vmap(tdsl.sin, 0, (0, 0))(x),
    "out_axes is 2": lambda x: vmap(tdsl.sin, 0, 2)(x),
    "depends on a mapped argument": lambda x: vmap(tdsl.sin, 0, None)(x),
    "argument x has 1 axes": lambda x: vmap(norm)(x, x),
    "cannot reach the result of a vmap": lambda x: vmap(lambda y: y[: y.argmax()])(x).sum(),
    "as tuples": lambda x: jvp(tdsl.sin, x, x),
    "structures differ at tangents": lambda x: jvp(tdsl.sin, (x,), (x, x)),
    r"tangents\[0\] must have the type": lambda x: jvp(tdsl.sin, (x,), (x.T,)),
    "only floats have tangents": lambda x: jvp(tdsl.sin, (x > 0,), (x,)),
    "jacfwd takes floats, but argument 0": lambda x: jacfwd(tdsl.sin)(x > 0),
    "jacrev takes floats, but the result": lambda x: jacrev(tdsl.argmax)(x),
    "argnums is 1": lambda x: hessian(tdsl.sum, 1)(x),
}


@pytest.mark.parametrize("problem", MISTAKES)
def test_a_mistake_is_named_at_its_line(problem):
    with pytest.raises(tdsl.Error, match=problem) as caught:
        exact(MISTAKES[problem], randn(2, 3))
    assert caught.value.location.line == MISTAKES[problem].__code__.co_firstlineno
