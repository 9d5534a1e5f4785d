"""einops on traced tensors."""

import subprocess
import sys

import pytest
import torch
from comparing import sample
from differences import assert_trees_close, randn

import tdsl

einops, array_api = map(pytest.importorskip, ("einops", "einops.array_api"))
B, T, D = tdsl.dims("B T D")


def rearranged(e, x, y):
    packed, shapes = e.pack([x, y, x[..., None] * y[:, None, None, :2]], "b *")
    return [
        e.rearrange(x, "b t (h d) -> (b h) d t", h=2),
        e.rearrange(y, "b d -> d b"),
        e.rearrange(y[:, :, None], "b ... 1 -> b ..."),
        e.rearrange([x, -x], "n b t d -> b (t n) d"),
        e.rearrange(e.rearrange(x, "b t d -> (b t) d"), "(b t) d -> t b d", t=x.shape[1]),
        *(e.reduce(x, "b t (d 2) -> d b", how) for how in ("sum", "mean", "max", "min", "prod")),
        *(e.reduce(x > 0, "b t d -> b 1", how) for how in ("any", "all")),
        e.repeat(y, "b d -> b t (d 3)", t=x.shape[1]),
        packed,
        *e.unpack(packed * 2, shapes, "b *"),
    ]


@pytest.mark.parametrize("module", [einops, array_api], ids=["plain", "array_api"])
def test_einops_takes_symbolic_sizes(module):
    @tdsl.jit
    def function(x: tdsl.float64[B, T, D], y: tdsl.float64[B, 4]):
        return rearranged(module, x, y), einops.einsum(x, x, "b i width, b j width -> b i j")

    for shape in ((2, 3, 4), (1, 1, 2), (3, 5, 6)):
        x, y = randn(*shape), randn(shape[0], 4)
        assert_trees_close(function.reference(x, y), (rearranged(einops, x, y), x @ x.mT))
    assert function.cache_info().traces == 1
    with pytest.raises(tdsl.ShapeError, match=r"e\.rearrange\(x, \"b t \(h d\)"):
        function.reference(randn(2, 3, 5), randn(2, 4))


def test_einops_runs_in_kernels_and_is_traced_once(backend, device):
    function = tdsl.jit(lambda x: einops.reduce(x, "(h 2) w -> w h", "max"), backend=backend)
    for x in (sample(4, 3), sample(4, 3, seed=1)):
        assert torch.equal(function(x.to(device)).cpu(), einops.reduce(x, "(h 2) w -> w h", "max"))
    assert function.cache_info().traces == 1


@pytest.mark.long
@pytest.mark.parametrize("first", ["import einops", "import tdsl; assert 'einops' not in sys.modules"])
def test_either_may_be_imported_first(first):
    script = f"""
import sys; {first}
import tdsl
def f(x):
    from einops import rearrange
    return rearrange(x, "a b -> (b a)")
assert tdsl.jit(f).trace(tdsl.float32[2, 3]).outputs[0].shape == (6,)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
