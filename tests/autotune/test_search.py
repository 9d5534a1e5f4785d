"""The search and the policies. Times are scripted wherever a test depends on who wins."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from differences import optimised
from tuning import entries, forget_binaries, in_new_process, only_candidates

import tdsl
from tdsl.autotune import timing, tuner, warm
from tdsl.autotune.model import predict
from tdsl.autotune.sample import Sampler
from tdsl.autotune.trial import Trial
from tdsl.ir.reference import Evaluator
from tdsl.runtime.built import build, draft
from tdsl.runtime.cpu import CpuBackend

pytestmark = pytest.mark.usefixtures("folders")
M, K, N = tdsl.dims("M K N")


def softmax(x: tdsl.float32[M, N]):
    return tdsl.nn.softmax(x, -1)


def matmul(a: tdsl.floating[M, K], b: tdsl.floating[N, K]):
    return a @ b.T


def script_cpu(monkeypatch, seconds):
    """Candidates really run, but take `seconds(config)`."""
    real = Trial.runner

    def runner(trial, built):
        run = real(trial, built)
        return lambda: run() or seconds(built.config)

    monkeypatch.setattr(Trial, "runner", runner)
    monkeypatch.setattr(timing, "stopwatch", lambda backend: lambda works: [work() for work in works])


def test_a_real_quick_search_is_made_once_and_kept_for_the_next_process(folders):
    x, function = torch.randn(512, 1000), tdsl.jit(softmax)
    state = torch.get_rng_state()
    torch.testing.assert_close(function(x), x.softmax(-1))
    function(x[:300])
    assert function.cache_info().tunings == 1 and torch.equal(state, torch.get_rng_state())
    (entry,) = entries(folders.cache / "tuning")
    assert entry.sizes == (512, 1000) and 0 < entry.microseconds <= entry.untuned_microseconds
    assert not folders.shared.exists()
    forget_binaries()
    again = tdsl.jit(softmax)
    torch.testing.assert_close(again(x), x.softmax(-1))
    assert (again.cache_info().tunings, again.cache_info().compiles) == (0, 0)
    assert again.lower(x).kernels[0].config == entry.config


@pytest.mark.parametrize(
    ("options", "rows"), [({}, 2), ({"tune": "off"}, 512), ({"backend": "interpret"}, 64)]
)
def test_small_kernels_and_some_policies_do_not_search(options, rows):
    function = tdsl.jit(softmax, **options)
    function(torch.randn(rows, 1000))
    assert function.cache_info().tunings == 0


def test_off_takes_a_nearby_entry_and_full_betters_a_quick_one(monkeypatch):
    only_candidates(monkeypatch, {"inner": 32})
    script_cpu(monkeypatch, lambda config: 1 if config["inner"] == 32 else 2)
    x = torch.randn(64, 100)
    tdsl.jit(softmax)(x)
    off = tdsl.jit(softmax, tune="off")
    assert [off.lower(tdsl.float32[n, 100]).kernels[0].config["inner"] == 32 for n in (200, 9000)] == [
        True,
        False,
    ]
    searches = []
    for _ in range(2):
        (full := tdsl.jit(softmax, tune="full"))(x)
        searches.append(full.cache_info().tunings)
    assert searches == [1, 0]


def test_frozen_says_how_to_warm_and_writes_nothing(folders):
    with pytest.raises(tdsl.CacheMiss, match=r"tdsl warm \S+ M=3 N=5"):
        tdsl.jit(softmax, tune="frozen")(torch.ones(3, 5))
    assert not folders.cache.exists()
    tdsl.jit(softmax, tune="off")(torch.ones(3, 5))
    forget_binaries()
    assert (tdsl.jit(softmax, tune="frozen")(torch.ones(3, 8)) == 0.125).all()


def test_trials_never_touch_the_callers_tensors(monkeypatch):
    only_candidates(monkeypatch, {"outer": 4}, {"outer": 16})
    bump = tdsl.jit(lambda x, i: x.at[i].add(1), donate=0)
    x = torch.zeros(300, 8)
    assert bump(x, torch.arange(100)).data_ptr() == x.data_ptr()
    assert bump.cache_info().tunings > 0 and x[:100].eq(1).all() and x[100:].eq(0).all()


@pytest.mark.parametrize("fault", ["writes nothing", "skips a tile", "does not compile"])
def test_a_fast_but_faulty_candidate_is_dropped_and_reported(fault, monkeypatch, caplog, recwarn):
    only_candidates(monkeypatch, {"outer": 1, "lane": 1}, {"outer": 4, "lane": 4})
    script_cpu(monkeypatch, lambda config: {1: 1, 4: 2}.get(config["outer"], 3))
    real = CpuBackend.load

    def load(backend, variant, files):
        binary = real(backend, variant, files)
        if variant.launch.grid[0].tile == 1:
            if fault == "does not compile":
                raise tdsl.CompileError("too large")
            bind = binary.bind
            binary.bind = lambda programs, *rest: bind((programs - 1) * (fault == "skips a tile"), *rest)
        return binary

    monkeypatch.setattr(CpuBackend, "load", load)
    x, function = torch.randn(64, 100), tdsl.jit(softmax)
    with caplog.at_level("INFO", "tdsl.autotune"):
        torch.testing.assert_close(function(x), x.softmax(-1))
    assert function.lower(x).kernels[0].config["outer"] == 4
    assert ("too large" if fault == "does not compile" else "results differ") in caplog.text
    assert len(recwarn) == (fault != "does not compile")


def test_right_candidates_are_kept_where_a_cast_decides_a_comparison(monkeypatch, caplog):
    only_candidates(monkeypatch, {"k": 16})
    script_cpu(monkeypatch, lambda config: config.get("k", 1))
    function, x = tdsl.jit(lambda x: (x / 3).astype(tdsl.float16) @ tdsl.eye(64) > x / 3), torch.randn(64, 64)
    with caplog.at_level("INFO", "tdsl.autotune"):
        function(x)
    assert "dropped" not in caplog.text
    assert function.lower(x).kernels[-1].config["k"] == 16


def adam_update(x, w, square):
    return 1 / (tdsl.sqrt(0.999 * square + 0.001 * (x @ w) * (x @ w)) + 1e-8)


@pytest.mark.parametrize(
    ("program", "signed"),
    [
        (adam_update, [True, True, False]),
        (lambda x, w, y: tdsl.sqrt(x) @ w + y, [False, True, True]),
        (lambda x, w, y: tdsl.log(x @ w) + y, [False, False, True]),
        (lambda x, w, y: y / (x @ w), [False, False, True]),
        (lambda x, w, y: y / (1 + tdsl.exp(x @ w)), [True, True, True]),
    ],
)
def test_trial_data_is_signed_only_where_the_kernel_has_a_value_for_it(program, signed):
    plan = tdsl.jit(program, tune="off").lower(*[tdsl.float32[512, 512]] * 3)
    (step,) = plan.steps
    trial = Trial(step.space, {}, plan.backend)
    assert [bool(trial.inputs[node].min() < 0) for node in plan.storage.flow.inputs] == signed
    drafts = [draft(step.space, {**step.space.guess({}), "split": split}, {}) for split in (1, 2, 8)]
    assert [trial.fault(built) for built in build(drafts, plan.tuner.binaries)] == [None] * 3
    assert all(result.isfinite().all() for result in trial.outputs.values())


@pytest.mark.parametrize(("flipped", "agrees"), [(2, True), (3, False)])
def test_rounding_may_tip_only_a_few_comparisons_of_a_sum(flipped, agrees):
    (step,) = tdsl.jit(lambda x: x @ x > 0).lower(tdsl.float32[100, 100]).steps
    got, expected = torch.arange(10_000) < flipped, torch.zeros(10_000, dtype=torch.bool)
    assert Trial(step.space, {}, CpuBackend())._agree(*step.space.kernel.outputs, got, expected) == agrees


@pytest.mark.parametrize("dtype", [tdsl.float32, tdsl.bfloat16])
def test_the_keys_of_a_sorted_product_may_differ_as_its_rounding_does_and_no_more(dtype):
    step = tdsl.jit(lambda x, w: tdsl.argsort(x @ w / 0.7)).lower(dtype[2, 300], dtype[300, 4000]).steps[0]
    trial = Trial(step.space, {}, CpuBackend())
    tuner = tdsl.jit(softmax).lower(tdsl.float32[2, 2]).tuner
    assert trial.fault(tuner.untuned(step.space, {})) is None
    (keys,) = (node for node in trial.results if not node.dtype.is_float)
    assert not trial._agree(keys, trial.outputs[keys].roll(1), trial.outputs[keys])


def test_a_function_may_name_its_own_tuning_cache(monkeypatch, folders):
    only_candidates(monkeypatch, {"inner": 32})
    script_cpu(monkeypatch, lambda config: 1 if config["inner"] == 32 else 2)
    x = torch.randn(64, 100)
    tdsl.jit(softmax)(x)
    shipped = (folders.cache / "tuning").rename(folders.root / "shipped")
    plans = [tdsl.jit(softmax, tune="off", tuning_cache=folder).lower(x) for folder in (shipped, None)]
    assert [plan.kernels[0].config["inner"] == 32 for plan in plans] == [True, False]


def test_the_workspace_limit_rules_out_candidates_and_entries(monkeypatch, folders):
    only_candidates(monkeypatch, {"split": 4})
    script_cpu(monkeypatch, lambda config: 1 / config["split"])
    x = torch.randn(64, 100)
    splits = []
    for limit in ("none", "16"):
        monkeypatch.setenv("TDSL_WORKSPACE_LIMIT", limit)
        function = tdsl.jit(softmax)
        torch.testing.assert_close(function(x), x.softmax(-1))
        splits.append(function.lower(x).kernels[0].config["split"])
    assert splits == [4, 1]


def test_functions_that_differ_in_a_captured_number_share_nothing(monkeypatch, folders):
    only_candidates(monkeypatch)
    results = [tdsl.jit(lambda x: x * factor)(torch.ones(4))[0].item() for factor in (2.0, 3.0)]  # noqa: B023
    assert results == [2, 3] and len(entries(folders.cache / "tuning")) == 2


def test_the_vendor_gemm_is_a_candidate_with_or_without_an_epilogue(monkeypatch):
    only_candidates(monkeypatch)
    script_cpu(monkeypatch, lambda config: 1 if "vendor" in config else 2)
    a, b = torch.randn(33, 20), torch.randn(50, 20)
    bare, fused = tdsl.jit(matmul), tdsl.jit(lambda a, b: tdsl.tanh(a @ b.T))
    torch.testing.assert_close(bare(a, b), a @ b.T)
    torch.testing.assert_close(fused(a, b), (a @ b.T).tanh())
    assert bare.lower(a, b).kernels[0].config["vendor"] == 1
    assert [kernel.config["vendor"] for kernel in fused.lower(a, b).kernels] == [1, 1]
    assert bare.lower(a, b).compile()[0].asm == ""
    calls, real = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda *args, **options: calls.append(1) or real(*args, **options))
    torch.testing.assert_close(bare(a[:, :17], b[:40, :17]), a[:, :17] @ b[:40, :17].T)
    assert calls == [1]
    flags = torch.backends.mkldnn.matmul
    before, flags.fp32_precision = flags.fp32_precision, "bf16"
    try:
        bare(a[:, :17], b[:40, :17])
    finally:
        flags.fp32_precision = before
    assert calls == [1]  # torch would now round the operands


def test_a_race_spends_its_samples_on_the_fastest():
    runs = dict.fromkeys(range(1, 9), 0)

    def work(number):
        runs[number] += 1
        return number * 1e-5 * (50 if runs[number] == 2 else 1)  # and one sample of each is noise

    works = {number: lambda number=number: work(number) for number in reversed(runs)}
    times = timing.race(works, lambda some: [one() for one in some], incumbent=7)
    assert list(times) == [1, 2, 3, 4, 5, 6, 7, 8]
    assert runs[1] == runs[7] > runs[2] > runs[8]


def test_the_model_prefers_large_tiles_for_a_large_matmul_and_a_split_for_a_long_sum():
    def predicted(plan, **changes):
        step = plan.steps[0]
        schedule = step.space.schedule({**step.config, **changes}, plan.sizes)
        return predict(schedule, plan.sizes, step.space.target)

    square = tdsl.jit(matmul).lower(*[tdsl.float16[4096, 4096]] * 2, target="cuda:90")
    assert predicted(square, m=128, n=128) < predicted(square, m=16, n=16) / 2
    assert predicted(square, m=128, n=128) < predicted(square, m=512, n=512) / 2
    total = tdsl.jit(lambda x: tdsl.sum(x)).lower(tdsl.float32[1 << 24], target="cuda:90")
    assert predicted(total, split=128) < predicted(total, split=1) / 10


def test_a_sample_has_the_values_of_the_whole_reference():
    def function(x, w, i):
        hidden = tdsl.nn.softmax(tdsl.nn.conv1d(x, w, stride=2, padding=1)[:, ::-1], -1)
        return tdsl.cumsum(hidden, axis=0)[i].reshape(4, -1).T @ hidden[0] + tdsl.max(hidden)

    arrays = [np.random.default_rng(0).normal(size=shape) for shape in ((3, 2, 9), (4, 2, 3))] + [
        np.array([2, 0])
    ]
    jitted = tdsl.jit(function)
    graph = optimised(jitted.trace(*arrays))
    (whole,) = Evaluator({})(graph, arrays)
    index = np.array([0, 9, 4]), np.array([4, 0, 2])
    sampled = Sampler(graph, {}, dict(zip(graph.inputs, arrays))).at(graph.outputs[0], index)
    np.testing.assert_allclose(sampled, whole[index], rtol=1e-12)


def test_on_a_gpu_each_shape_gets_its_own_config_and_a_new_process_launches_it(
    emulate, monkeypatch, folders, cli
):
    only_candidates(monkeypatch, {"warps": 1}, {"warps": 2})
    with emulate() as gpu:
        gpu.script = lambda seen: 1e-5 if seen.warps == {16: 1, 64: 2}[seen.arguments[3]] else 3e-5
        done = cli("warm", "model.py:norm", "T=16,64", "--json")
    assert [(row["config"]["warps"], round(row["gain"])) for row in done.data["kernels"]] == [(1, 3), (2, 3)]
    assert gpu.flushes > 0 and [path.name for path in folders.shared.iterdir()] == ["cuda-90-emulator"]
    script = """
import torch, triton, model
for rows in (16, 64, 37):
    x = torch.randn(rows, 64)
    torch.testing.assert_close(model.norm(x, torch.ones(64)), torch.rms_norm(x, [64], eps=1e-6))
print([seen.warps for seen in triton.runtime.driver.active.launched], model.norm.cache_info().compiles)
"""
    assert in_new_process(["-c", script], "cuda:90", TDSL_TUNE="frozen") == "[1, 2, 2] 0\n"


def test_on_a_gpu_candidates_that_spill_or_do_not_fit_are_never_launched(emulate, monkeypatch, caplog):
    spilling, huge = (
        {"m": 128, "n": 64, "k": 16, "warps": 1, "stages": 1},
        {"m": 64, "n": 64, "k": 128, "stages": 5, "warps": 8},
    )
    only_candidates(monkeypatch, spilling, huge)
    a = torch.randn(32, 256).half()
    with emulate("cuda:86") as gpu, caplog.at_level("INFO", "tdsl.autotune"):
        torch.testing.assert_close(tdsl.jit(matmul)(a, a), (a.float() @ a.float().T).half())
    assert "it spills" in caplog.text and "bytes of shared memory" in caplog.text
    assert not {seen.warps for seen in gpu.launched} & {1, 8}


@pytest.mark.parametrize(("on_host", "wins"), [(5e-6, True), (35e-6, False)])
def test_what_the_vendors_gemm_costs_the_host_counts_against_it(emulate, monkeypatch, on_host, wins):
    only_candidates(monkeypatch)
    a, function = torch.randn(32, 32), tdsl.jit(matmul)
    with emulate() as gpu:
        gpu.script = lambda seen: 20e-6
        gpu.cuda.library_seconds, gpu.cuda.library_host_seconds = 10e-6, on_host
        function(a, a)
        gpu.launched.clear()
        torch.testing.assert_close(function(a, a), a @ a.T)
    assert (not gpu.launched) == wins


@pytest.mark.parametrize("checks", [True, False])
def test_a_gpu_call_reads_back_from_the_device_only_for_its_checks(emulate, checks, monkeypatch):
    reads = []
    table, rows = torch.randn(5, 16), torch.tensor([4, 0])
    for name in ("tolist", "item", "cpu", "__bool__"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, real=real: reads.append(1) or real(x))
    with emulate():
        function = tdsl.jit(lambda table, rows: table[rows], checks=checks, tune="off")
        function(table, rows)
        reads.clear()
        found = function(table, rows)
    assert len(reads) == checks and torch.equal(found, table[rows])


def test_a_search_whose_set_up_takes_all_its_time_still_times_a_rival(monkeypatch, folders):
    only_candidates(monkeypatch, {"inner": 32})
    script_cpu(monkeypatch, lambda config: 1 if config["inner"] == 32 else 2)
    monkeypatch.setitem(tuner.BUDGETS, "quick", 1e-9)
    tdsl.jit(softmax)(torch.randn(64, 100))
    assert [entry.config["inner"] for entry in entries(folders.cache / "tuning")] == [32]


def test_warm_comes_back_to_the_kernels_that_its_budget_did_not_reach(monkeypatch, folders, cli):
    only_candidates(monkeypatch, {"inner": 32})
    script_cpu(monkeypatch, lambda config: 1 if config["inner"] == 32 else 2)
    now, search = [0], tuner.Tuner.search

    def slow_search(*args):
        now[0] += 100
        return search(*args)

    monkeypatch.setattr(warm, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(tuner.Tuner, "search", slow_search)
    for expected in (["tuned", "measured"], ["kept", "tuned"]):
        done = cli("warm", "model.py:norm", "T=16,64", "--budget", 50, "--json")
        assert [row["status"] for row in done.data["kernels"]] == expected


@pytest.mark.parametrize("others", [0, 1])
def test_a_candidate_that_fails_keeps_no_trial_alive(monkeypatch, others):
    only_candidates(monkeypatch, {"outer": 1, "lane": 1}, *[{"outer": 4, "lane": 4}] * others)
    trials, make, load = [], Trial.__init__, CpuBackend.load

    def failing(backend, variant, files):
        if variant.launch.grid[0].tile == 1:
            raise tdsl.CompileError("too large")
        return load(backend, variant, files)

    monkeypatch.setattr(
        Trial, "__init__", lambda trial, *rest: trials.append(weakref.ref(trial)) or make(trial, *rest)
    )
    monkeypatch.setattr(CpuBackend, "load", failing)
    gc.disable()
    try:
        tdsl.jit(softmax)(torch.randn(64, 100))
        assert [trial() for trial in trials] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_untuned_config_of_every_family_passes_the_tuners_check(dtype):
    def loss(x, w, rows):
        h = tdsl.nn.layer_norm(x[rows] @ w, w.shape[1:], w[0], w[1])
        mixed = tdsl.nn.scaled_dot_product_attention(h, h, h, is_causal=True)
        last, _ = tdsl.scan(lambda state, y: (tdsl.tanh(state @ w + y), None), mixed[0], mixed)
        return tdsl.sum(last)

    function = tdsl.jit(tdsl.grad(loss, (0, 1)), tune="off")
    plan = function.lower(torch.ones(50, 32, dtype=dtype), torch.ones(32, 32, dtype=dtype), tdsl.int64[3, 20])
    spaces = [step.space for step in plan.steps]
    assert {space.kernel.family for space in spaces} >= {"map", "reduce", "contract", "attend", "loop"}
    for built in plan.tuner.prepare(spaces, {}):
        trial = Trial(built.space, {}, plan.backend)
        assert [trial.fault(built), trial.fault(built)] == [None, None], built.space.kernel.name
        assert trial._reference


def test_a_search_that_fails_costs_a_warning_and_not_the_call(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("out of memory")

    only_candidates(monkeypatch)
    monkeypatch.setattr(Trial, "_empty", no_room)
    with pytest.warns(UserWarning, match="leaves softmax_kernel untuned, after OutOfMemoryError"):
        assert (tdsl.jit(softmax)(torch.ones(3, 4)) == 0.25).all()
