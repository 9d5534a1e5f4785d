"""The vendor's GEMM can take any contraction, with the work that was fused on it in launches of its own."""

import pytest
import torch
from comparing import sample

import tdsl
from tdsl import nn
from tdsl.function.jit import Options
from tdsl.runtime.library import library_rule
from tdsl.testing.random_configs import Choices, RandomFunction

#: Each has the launches that remain beside the GEMMs, and the dtype that each GEMM writes.
PROGRAMS = {
    "bare": (lambda x, a, b: (x[0] @ a).T, 0, ["float16"]),
    "no matrix": (lambda x, a, b: (x @ a).mT, 1, ["float16"]),
    "epilogue": (lambda x, a, b: nn.gelu(x @ a + b[0]), 1, ["float32"]),
    "rounded first": (lambda x, a, b: nn.gelu((x @ a).astype(tdsl.float16)), 1, ["float16"]),
    "prologue": (lambda x, a, b: (x * 3) @ a, 1, ["float16"]),
    "twins": (lambda x, a, b: nn.silu(x @ a) * (x @ b), 1, ["float32", "float32"]),
    "added": (lambda x, a, b: x @ a + x[::-1] @ b, 2, ["float32", "float32"]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_fused_work_moves_to_launches_beside_the_gemm(name, gpu):
    program, others, written = PROGRAMS[name]
    args = [
        sample(*shape, seed=n).half().to(gpu.device)
        for n, shape in enumerate([(2, 9, 24), (24, 20), (24, 20)])
    ]
    function = RandomFunction(program, Options(backend="triton"))
    function.choices = Choices(vendor=True)
    tdsl.testing.verify(function, *args)
    (step,) = function.lower(*args, target=gpu.target).steps
    schedule = step.space.schedule({**step.config, "dot": 1, "split": 1, "vendor": 1}, {})
    assert [call.views[-1].memory.dtype.name for call in schedule.calls.values()] == written
    assert len(schedule.launches) == len(written) + others


def test_no_gemm_overwrites_what_the_rest_has_yet_to_read(gpu):
    function = RandomFunction(
        lambda x, a, b, old: (x @ a, old + x @ b), Options(backend="triton", donate="old")
    )
    function.choices = Choices(vendor=True)
    shapes = (18, 24), (24, 20), (24, 20), (18, 20)
    tdsl.testing.verify(
        function, *(sample(*shape, seed=n).half().to(gpu.device) for n, shape in enumerate(shapes))
    )


@pytest.mark.parametrize(
    ("program", "specs"),
    [
        (lambda x, w: nn.conv1d(x, w), (tdsl.float32[2, 16, 64], tdsl.float32[16, 16, 3])),
        (lambda x, w: x @ w.astype(x.dtype), (tdsl.float16[64, 64], tdsl.int8[64, 64])),
    ],
)
def test_windows_and_quantised_weights_are_never_written_out_for_it(program, specs):
    (step,) = tdsl.jit(program).lower(*specs, target="cuda:90").steps
    assert not step.space.schedule({**step.config, "split": 1, "vendor": 1}, {}).calls


def test_cublas_is_asked_for_float32_by_an_overload_that_torch_has():
    class OnGpu(torch.Tensor):
        is_cuda = True

    a = torch.ones(4, 4, dtype=torch.bfloat16).as_subclass(OnGpu)
    for x, out in ((a, torch.ones(4, 4)), (a[None], torch.ones(1, 4, 4))):
        with pytest.raises(NotImplementedError, match=r"mm.dtype_out.*CPU"):
            library_rule.named["contract"](x, x, out, tf32=False)
