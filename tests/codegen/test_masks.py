"""Attention takes only the tiles that a mask leaves, whatever that is made from."""

import math

import pytest
import torch
from comparing import sample
from tuning import untuned

import tdsl
from tdsl import nn


def attend(q, k, v, allowed):
    k, v = (tdsl.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    return nn.softmax(tdsl.where(allowed, q @ k.mT * 0.25, -math.inf), -1) @ v


def qkv(queries, keys, heads=4, shared=2, size=16, dtype=torch.float16, batch=1):
    shapes = [(batch, heads, queries, size), *[(batch, shared, keys, size)] * 2]
    return [sample(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def positions(q, k):
    return tdsl.arange(q.shape[2])[:, None], tdsl.arange(k.shape[2])


DOCUMENTS = torch.repeat_interleave(torch.arange(3), torch.tensor([32, 50, 48]))
#: Each gets the rows, the keys, and its data.
MASKS = {
    "causal": (lambda i, j, _: j <= i, 0),
    "window": (lambda i, j, _: (j <= i) & (i - j < 70), 0),
    "loaded start": (lambda i, j, start: (j <= start + i) & (start + i - j < 70), 20),
    "loaded rows": (lambda i, j, first: (j >= first[:, None]) & ~(j > i + 9), torch.arange(130).int() // 3),
    "huge length": (lambda i, j, length: j + length - 5 >= length - 20 + i // 9, 2**63 - 40),
    "documents": (lambda i, j, document: (document[:, None] == document) & (j <= i), DOCUMENTS),
    "blocks": (lambda i, j, _: (i // 16 - j // 16) % 3 == 0, 0),
    "table": (lambda i, j, table: table, DOCUMENTS[:, None] != DOCUMENTS),
}


@pytest.mark.parametrize("name", MASKS)
def test_each_route_is_right_in_the_gradient_too(name, backend, device, monkeypatch):
    mask, data = MASKS[name]
    tiles = {"dot": 1, "m": 64, "k": 16, "n": 16, "d": 16, "split": 1 + list(MASKS).index(name) % 2}
    untuned(monkeypatch, "attend", **tiles)

    def both(q, k, v, data):
        out, pull = tdsl.vjp(lambda *x: attend(*x, mask(*positions(q, k), data)), q, k, v)
        return out, *pull(q)

    args = [x.to(device) for x in (*qkv(130, 130, heads=2, shared=1), torch.as_tensor(data))]
    function = tdsl.jit(both, backend=backend)
    assert tdsl.testing.verify(function, *args).unchecked < 500
    surveys = sum(kernel.name.endswith("_survey") for kernel in function.lower(*args).kernels)
    # The keys' gradient loops over the rows, along which a bound for each row is irregular.
    assert surveys == {"documents": 3, "blocks": 3, "table": 3, "loaded rows": 1, "huge length": 1}.get(
        name, 0
    )


def test_a_tile_of_rows_may_have_no_keys_at_all(backend, device, monkeypatch):
    untuned(monkeypatch, "attend", dot=1, m=16, k=16, n=16, d=16, split=1)
    added = torch.zeros(40, 130).half()
    added[16:32] = added[:, :40] = -math.inf
    args = [x.to(device) for x in (*qkv(40, 130, 4, 4), added)]
    function = tdsl.jit(lambda *args: nn.scaled_dot_product_attention(*args), backend=backend)
    assert function.lower(*args).kernels[0].name.endswith("_survey")
    tdsl.testing.verify(function, *args)
    assert not function(*args)[:, :, 16:32].any()


@pytest.mark.parametrize("size", [48, 80, 96])
def test_a_head_that_is_no_power_of_two_is_cut_rather_than_padded(size, backend, device):
    def both(q, k, v):
        out, pull = tdsl.vjp(lambda *x: nn.scaled_dot_product_attention(*x, is_causal=True), q, k, v)
        return out, *pull(q)

    args, function = [x.to(device) for x in qkv(40, 40, 1, 1, size)], tdsl.jit(both, backend=backend)
    tdsl.testing.verify(function, *args)
    for kernel in function.lower(*args, target="cuda:90").kernels:
        dots = (value for value in kernel.launch.values if value.op == "dot")
        assert not any(axis.extent == size for dot in dots for axis in dot.param)


@pytest.mark.parametrize("factor", [0.3, 1, 6e4])
@pytest.mark.parametrize("scale", [100, 300, 800, 1500, 1e5, 1e12])
def test_huge_scores_still_pick_their_greatest(scale, factor, backend, device):
    q, k, v = (x.to(device) for x in qkv(20, 150, 1, 1, dtype=torch.bfloat16))
    q, k = q * scale / factor, k * scale
    function = tdsl.jit(
        lambda q, k, v: (nn.softmax(q @ k.mT * factor, -1) @ v).astype(tdsl.float32), backend=backend
    )
    assert torch.equal(function(q, k, v), v[0, 0][(q.double() @ k.double().mT).argmax(-1)].float())


def loaded(gpu, function, *args):
    """The result, and the bytes of the keys and values that the kernels load."""
    if not gpu.emulator:
        pytest.skip("only the emulator counts loads")
    gpu.emulator.read.clear()
    found = tdsl.jit(function)(*args)
    return found, sum(gpu.emulator.read[x.data_ptr()] for x in args[1:3])


def expected(q, k, v, allowed):
    k, v = (x.nan_to_num().double() for x in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        q.double(), k, v, allowed, scale=0.25, enable_gqa=True
    ).half()


@pytest.mark.parametrize(("heads", "queries", "live"), [(8, 1, 101), (2, 1, 700), (8, 3, 1024)])
def test_decoding_reads_each_live_key_once_and_no_other(gpu, heads, queries, live):
    q, k, v = qkv(queries, 1024, heads, size=32)
    k[:, :, live:] = v[:, :, live:] = math.nan

    def step(q, k, v, start):
        i, j = positions(q, k)
        return attend(q, k, v, j <= start + i)

    found, count = loaded(gpu, step, q, k, v, torch.tensor(live - queries, dtype=torch.int32))
    allowed = torch.arange(1024) <= live - queries + torch.arange(queries)[:, None]
    torch.testing.assert_close(found, expected(q, k, v, allowed), atol=1e-3, rtol=1e-2)
    assert count == 2 * k[:, :, :live].nbytes


def test_a_paged_cache_is_read_as_far_as_each_length(gpu):
    q, (k, v) = qkv(1, 1, size=32, batch=2)[0], (sample(64, 16, 2, 32, seed=n).half() for n in (1, 2))
    pages, lengths = torch.randperm(64).reshape(2, 32), torch.tensor([70, 300])

    def gathered(pool, pages, xp=tdsl):
        return xp.swapaxes(pool[pages].reshape(2, 512, 2, 32), 1, 2)

    def step(q, k, v, pages, lengths):
        return attend(
            q, gathered(k, pages), gathered(v, pages), tdsl.arange(512) < lengths[:, None, None, None]
        )

    found, count = loaded(gpu, step, q, k, v, pages, lengths)
    wanted = expected(
        q,
        gathered(k, pages, torch),
        gathered(v, pages, torch),
        torch.arange(512) < lengths[:, None, None, None],
    )
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-2)
    assert count == 2 * 370 * k[0, 0].nbytes


@pytest.mark.parametrize(
    "order", [[0, 0, 1, 2, 2, 2, 3, 3], [0, 1, 0, 2, 1, 3, 0, 2]], ids=["packed", "scattered"]
)
def test_only_the_tiles_that_documents_leave_are_loaded(gpu, order):
    (q, k, v), document = qkv(512, 512, 1, 1), torch.tensor(order).repeat_interleave(64)

    def packed(q, k, v, document):
        return attend(
            q, k, v, (document[:, None] == document) & (tdsl.arange(512) <= tdsl.arange(512)[:, None])
        )

    found, count = loaded(gpu, packed, q, k, v, document)
    allowed = (document[:, None] == document).tril()
    torch.testing.assert_close(found, expected(q, k, v, allowed), atol=2e-3, rtol=1e-2)
    config = tdsl.jit(packed).lower(q, k, v, document, target=gpu.target).kernels[0].config
    tiles = allowed.unflatten(1, (-1, config["k"])).unflatten(0, (-1, config["m"])).any(3).any(1)
    assert count == 2 * tiles.sum() * config["k"] * k[0, 0, 0].nbytes
