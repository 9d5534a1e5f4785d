"""What untuned plans at real sizes must come to, read from them and their machine code."""

from dataclasses import replace

import pytest

from benchmarks.real_sizes import LLAMA, MODELS, ROWS, expert_bytes, lowered
from tdsl.ir import sizes, tile

pytest.importorskip("triton")

from benchmarks import yardstick

LENGTHS = pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
#: The greatest I/T of a product, of attention, and of its gradient.
USUAL = (35, 80, 80)
MOST = {
    **dict.fromkeys(("matmul", "attention", "attention, gradient", "documents"), USUAL),
    **dict.fromkeys(("block", "block, gradient", "linear + loss, gradient"), USUAL),
    **dict.fromkeys(("head 96", "head 96, gradient"), (None, 100, 80)),
    **dict.fromkeys(("head 256, capped", "head 256, capped, gradient"), (None, 125, 100)),
    **dict.fromkeys(("convolution", "convolution, gradient"), (130, None, None)),
}
#: What `make test-long` compiles. `make test-sizes` has the others.
QUICK = {
    *(("llama", "cuda:90", row, False) for row in ("block", "head 96, gradient", "convolution", "decoding")),
    *(("llama", "cuda:90", row, True) for row in ("matmul", "attention, gradient", "head 256, capped")),
}


def cases():
    for model in MODELS:
        for target in ("cuda:90", "cuda:80"):
            for row in (row for row in ROWS if model == "llama" or not row.startswith(("head", "conv"))):
                for symbolic in (False, True) if target == "cuda:90" else (False,):
                    case = model, target, row, symbolic
                    yield pytest.param(*case, marks=pytest.mark.long if case in QUICK else pytest.mark.sizes)


@pytest.mark.parametrize(("model", "target", "row", "symbolic"), [*cases()])
def test_the_machine_code_is_as_tight_as_an_experts(model, target, row, symbolic):
    launches = yardstick.measure(lowered(row, MODELS[model], target, symbolic))
    assert not any(one.code.serialised for one in launches)
    for one in (one for one in launches if one.code.hot_loop and target == "cuda:90"):
        assert one.code.hot_loop.spill_share <= (0.06 if one.kind == "attention's gradient" else 0)
    if target == "cuda:90" and row in MOST and MODELS[model].head_size == 128:
        limits = dict(zip(yardstick.KINDS, MOST[row]))
        found = {kind: ratio for kind in limits if (ratio := yardstick.worst(launches, kind))}
        assert found and all(found[kind] <= limits[kind] for kind in found), found


@LENGTHS
@pytest.mark.parametrize("model", ["llama", "mistral"])
def test_a_block_moves_about_what_an_experts_does(model, symbolic):
    s = MODELS[model]
    assert lowered("block", s, symbolic=symbolic).bytes_moved <= 1.15 * expert_bytes(s)
    assert lowered("block, gradient", s, symbolic=symbolic).bytes_moved <= 1.2 * expert_bytes(s, True)


@LENGTHS
@pytest.mark.parametrize("model", MODELS)
def test_a_decoding_step_is_few_launches_and_fills_the_device(model, symbolic):
    plan = lowered("decoding", MODELS[model], symbolic=symbolic)
    assert len(plan.kernels) <= 12
    first = next(kernel for kernel in plan.kernels if kernel.step.space.kernel.family == "attend")
    assert sizes.evaluate(first.launch.programs, plan.sizes) >= 128 and "tl.dot" in first.source


@LENGTHS
@pytest.mark.parametrize("row", ["gated scan", "selective scan, gradient"])
@pytest.mark.parametrize("model", MODELS)
def test_a_scan_fills_the_device_and_keeps_its_state_on_chip(model, row, symbolic):
    plan = lowered(row, MODELS[model], symbolic=symbolic)
    assert plan.bytes_moved <= 3e9 and not plan.storage.flow.loops
    for launch in (step.schedule.launches[0] for step in plan.steps if step.space.kernel.family == "loop"):
        assert sizes.evaluate(launch.programs, plan.sizes) >= 128
        assert not launch.written & {value.param for value in launch.values if value.op == "load"}
        assert not any(isinstance(item, tile.Barrier) for item in tile.walk(launch.body))


@LENGTHS
@pytest.mark.parametrize("length", [4096, 4099, 1 << 18])
@pytest.mark.parametrize("model", MODELS)
def test_a_loss_never_holds_all_its_logits(model, length, symbolic):
    s = replace(MODELS[model], length=length)
    plan, weights = lowered("linear + loss, gradient", s, symbolic=symbolic), s.vocabulary * s.width
    # A call allocates its results first, and then one block for all else.
    counts = [sizes.byte_count([node], plan.sizes) for node in plan.storage.intermediates]
    assert plan.storage.share(counts)[1] <= 4 * weights + 1.25e9
    assert plan.peak_bytes <= 2 * s.batch * length * s.width + 6 * weights + 1.25e9


def test_a_step_counts_each_time_that_it_runs():
    short, long = (lowered("linear + loss, gradient", replace(LLAMA, length=n)) for n in (4096, 40960))
    assert 9 < long.bytes_moved / short.bytes_moved < 10
