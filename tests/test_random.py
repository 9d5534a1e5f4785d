"""Random numbers: the published Philox vectors, the distributions, and the same bits everywhere."""

import math

import numpy as np
import pytest
import torch
from differences import assert_trees_close

import tdsl
from tdsl import nn, random
from tdsl.ir.formulas import op

KEY, COUNT = random.key(7), 200_000

# The known answers for Philox4x32-10 that come with Random123: counter, key, result.
VECTORS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


def draw(function, *args):
    return tdsl.jit(function).reference(KEY, *args)


def test_philox_gives_the_published_vectors(backend, device):
    counters, keys, results = (
        torch.from_numpy(np.array([[int(w, 16) for w in row.split()] for row in rows], "<u4").view("<i8"))
        for rows in zip(*VECTORS)
    )

    @tdsl.jit(backend=backend)
    def philox(keys, counters):
        args = tdsl.broadcast_arrays(keys, counters[:, :1], counters[:, 1:], tdsl.arange(2))
        return tdsl.Tensor(op("philox", *(x.node for x in args)))

    assert philox(keys.to(device), counters.to(device)).tolist() == results.tolist()
    assert philox.reference(keys, counters).tolist() == results.tolist()


def test_the_first_draw_of_seed_zero_is_the_first_vector():
    assert tdsl.jit(random.uniform).reference(random.key(0)) == 0xE169C5 / 2**24


def everything(key, logits):
    keys = random.split(random.fold_in(key, 3), 4)
    exact = [
        random.uniform(keys[0], (5, 7), dtype) for dtype in ("float16", "bfloat16", "float32", "float64")
    ]
    exact += [keys, random.bernoulli(keys[1], 0.7, (5, 7)), random.randint(keys[2], (5, 7), -3, 2**40)]
    rounded = [random.normal(keys[3], (5, 7)), random.normal(keys[3], (5, 7), "float64")]
    return [*exact, random.categorical(keys[3], logits)], rounded


def test_every_back_end_draws_the_same(backend, device):
    args = KEY.to(device), torch.zeros(5, 7, device=device)
    function = tdsl.jit(everything, backend=backend)
    (exact, rounded), expected = function(*args), function.reference(*args)
    assert_trees_close(exact, expected[0], 0)
    assert_trees_close(rounded, expected[1], 1e-5)


def test_draws_are_fused_into_their_consumer():
    function = tdsl.jit(lambda x, key: nn.dropout(x + random.normal(key, x.shape, x.dtype), key=key))
    plan = function.lower(tdsl.float16[512, 512], tdsl.int64[2], target="cuda:90")
    assert len(plan.kernels) == 1 and plan.bytes_moved <= 2 * 2 * 512 * 512 + 16


def assert_distributed(samples, cdf):
    """The Kolmogorov–Smirnov test, at a level of 0.001."""
    steps = np.arange(1, samples.size + 1) / samples.size
    assert np.abs(cdf(np.sort(samples, axis=None)) - steps).max() < 1.95 / math.sqrt(samples.size)


def assert_frequencies(samples, chances):
    counts, chances = np.bincount(samples.ravel(), minlength=len(chances)), np.array(chances)
    assert (np.abs(counts - samples.size * chances) <= 4 * np.sqrt(samples.size * chances)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_and_normal_have_their_distributions(dtype):
    assert_distributed(draw(random.uniform, (COUNT,), dtype), lambda x: x)
    samples = draw(random.normal, (COUNT,), dtype)
    assert_distributed(samples, lambda x: torch.special.ndtr(torch.tensor(x)).numpy())
    assert abs(np.mean(samples**4) - 3) < 0.1


@pytest.mark.parametrize("dtype", [tdsl.float16, tdsl.bfloat16], ids=str)
def test_uniform_in_16_bits_never_rounds_to_one(dtype):
    samples = draw(lambda key: random.uniform(key, COUNT, dtype).astype(dtype))
    assert (samples.min(), samples.max()) == (0, 1 - float(tdsl.finfo(dtype).eps) / 2)


def test_discrete_draws_have_their_frequencies():
    assert_frequencies(draw(lambda key: random.bernoulli(key, 0.3, COUNT)).astype(int), [0.7, 0.3])
    assert_frequencies(draw(lambda key: random.randint(key, COUNT, -2, 5)) + 2, [1 / 7] * 7)
    logits = np.broadcast_to([0, math.log(3), -math.inf, math.log(4)], (COUNT, 4))
    assert_frequencies(draw(random.categorical, logits), [1 / 8, 3 / 8, 0, 1 / 2])
    assert draw(random.bernoulli, np.array([0.0, 1.0])).tolist() == [False, True]


def test_neighbours_and_related_keys_are_uncorrelated():
    def streams(key):
        first, second = random.split(key)
        keys = [key, first, second, random.fold_in(key, 0), random.fold_in(key, 1), random.key(8)]
        rows = [random.uniform(key, COUNT // 4) for key in keys]
        return tdsl.stack([*rows, tdsl.roll(rows[0], 1)])

    assert np.abs(np.corrcoef(draw(streams)) - np.eye(7)).max() < 4 / math.sqrt(COUNT // 4)


def test_keys_are_the_same_inside_and_outside_a_trace():
    traced = tdsl.jit(lambda seed: (random.key(2**64 - 1), random.fold_in(random.key(seed), 5)))
    assert_trees_close(traced(torch.tensor(7)), [random.key(-1), random.fold_in(KEY, 5)], 0)


def test_dropout_keeps_the_mean_and_has_torchs_edge_cases():
    def cases(key, x, rate):
        return (
            [nn.dropout(x, p, key=key) for p in (0.25, rate, 1.0)],
            nn.dropout(x, 0.0),
            nn.dropout(x, 0.5, False),
        )

    (fixed, varying, none), *unchanged = draw(cases, np.ones(COUNT), 0.25)
    assert_frequencies(np.rint(fixed * 0.75).astype(int), [0.25, 0.75])
    assert_trees_close([varying, none, *unchanged], [fixed, np.zeros(COUNT), np.ones(COUNT), np.ones(COUNT)])


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda key: random.uniform(0, (2,)), tdsl.DTypeError, r"random.key\(seed\)"),
        (lambda key: random.normal(random.split(key)), tdsl.ShapeError, "one row"),
        (lambda key: random.uniform(key, (2,), tdsl.int32), tdsl.DTypeError, "randint"),
        (lambda key: random.uniform(key, (-1,)), tdsl.ShapeError, "negative"),
        (lambda key: random.randint(key, (2,), 3, 3), tdsl.ShapeError, "low < high"),
        (lambda key: random.randint(key, (2,), key[0], 3), tdsl.CheckError, "low < high"),
        (lambda key: random.key(0.5), tdsl.DTypeError, "one integer"),
        (lambda key: random.key(2**64), tdsl.DTypeError, "64 bits"),
        (lambda key: nn.dropout(key), tdsl.TraceError, "needs key="),
        (lambda key: nn.dropout(key, 1.5, key=key), tdsl.TraceError, "between 0 and 1"),
    ],
)
def test_mistakes_are_reported_at_their_line(mistake, error, words):
    with pytest.raises(error, match=words) as caught:
        draw(mistake)
    assert caught.value.location.file == __file__
