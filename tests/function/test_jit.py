import functools
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from comparing import assert_close, sample

import tdsl
from tdsl.function import definition

N = tdsl.dim("N")
jit = functools.partial(tdsl.jit, backend="numpy")


def test_arrays_of_any_layout_give_arrays():
    doubled = tdsl.jit(lambda x: x * 2, specs=(tdsl.float32[..., N],))
    base = np.arange(12, dtype=np.float32).reshape(3, 4)
    read_only = base.copy()
    read_only.flags.writeable = False
    misaligned = np.frombuffer(bytearray(b"\0" + base.tobytes()), np.float32, offset=1).reshape(3, 4)
    swapped = base.astype(base.dtype.newbyteorder())
    for x in (
        base,
        base.T,
        base[::-1, 1::2],
        base[::-1][:1],
        np.broadcast_to(base[0], (3, 4)),
        read_only,
        misaligned,
        swapped,
    ):
        y = doubled(x)
        assert (type(y), y.dtype, y.tolist()) == (np.ndarray, np.float32, (x * 2).tolist())


def test_bfloat16_and_zero_dimensional_arrays_keep_their_type():
    y = jit(lambda x, key: x + key[0])(np.array(1.5, ml_dtypes.bfloat16), torch.tensor([1, 2]))
    assert (y.dtype, y.shape, float(y)) == (ml_dtypes.bfloat16, (), 2.5)


def test_a_repeated_call_notices_every_change_in_its_arguments():
    function = jit(
        lambda x, n, *rest, **named: tdsl.concat([x.reshape(-1), tdsl.asarray([n, len(rest), len(named)])])
    )
    x = torch.tensor([[1.0, 2], [3, 4]])
    for _ in range(2):
        assert function(x, 1).tolist() == [1, 2, 3, 4, 1, 0, 0]
        assert function(x.T, 2).tolist() == [1, 3, 2, 4, 2, 0, 0]
        assert function(torch._neg_view(x), 2).tolist() == [-1, -2, -3, -4, 2, 0, 0]
        assert function(x, 1, {"a": 1}).tolist()[-2:] == [1, 0]
        assert function(x, 1, a=1).tolist()[-2:] == [0, 1]
        assert function(x, np.float32(0.5)).tolist()[4] == 0.5
    ranks = jit(lambda x, on: x.sum(-1) * on, specs=(tdsl.float32[..., N], None))
    for shape, on in [((2,), 1), ((3,), 1), ((2, 3), 1), ((2, 4), 2), ((5,), 2), ((5,), 1)]:
        assert torch.equal(ranks(torch.ones(shape), on), torch.ones(shape).sum(-1) * on)
    kinds = jit(lambda value: repr(value))
    assert [kinds(value) for value in (1, True, "1", (1,), [1], None)] == [
        "1",
        "True",
        "'1'",
        "(1,)",
        "[1]",
        "None",
    ]


def test_results_alias_neither_inputs_nor_each_other(backend, device):
    x = torch.ones(4, device=device)
    results = tdsl.jit(lambda x: (x, x, x[:], *[x + 1] * 2, x.reshape(2, 2)), backend=backend)(x)
    assert len({y.data_ptr() for y in (x, *results)}) == 7


def test_a_donated_tensor_is_updated_in_place(backend, device):
    put = tdsl.jit(lambda cache, i, row: cache.at[i].set(row), donate=0, backend=backend)
    cache = torch.zeros(3, 2, device=device)
    version = cache._version
    result = put(cache, torch.tensor(1), torch.ones(2, device=device))
    assert (result.data_ptr(), result.tolist()) == (cache.data_ptr(), [[0, 0], [1, 1], [0, 0]])
    assert cache._version > version


def test_a_donation_with_strides_is_updated_too():
    put = tdsl.jit(lambda x: x.at[0].set(5), donate=0)
    with torch.inference_mode():
        served = torch.zeros(2, 3)
    for memory in (torch.zeros(2, 3), served, np.zeros((2, 3)), np.zeros((2, 3), ">f4")):
        assert put(memory.T).tolist() == [[5, 5], [0, 0], [0, 0]]
        assert memory.tolist() == [[5, 0, 0], [5, 0, 0]]
    row = torch.zeros(3)
    for overlapping in (row[:2].expand(2, 2), row.unfold(0, 2, 1)):
        assert (put(overlapping).tolist(), row.tolist()) == ([[5, 5], [0, 0]], [0, 0, 0])


def test_a_donation_that_cannot_be_used_is_copied():
    add = tdsl.jit(lambda x, y: x.at[:2].add(y[:2]), donate="x")
    x = torch.arange(4.0)
    assert (add(x[1:], x[:3]).tolist(), x.tolist()) == ([1, 3, 3], [0, 1, 2, 3])
    frozen = np.arange(3, dtype=np.float32)
    frozen.flags.writeable = False
    assert (add(frozen, np.ones(3, np.float32)).tolist(), frozen.tolist()) == ([1, 2, 2], [0, 1, 2])
    leaf = torch.zeros(3, requires_grad=True)
    with torch.no_grad():
        assert (add(leaf, torch.ones(3)).tolist(), leaf.tolist()) == ([1, 1, 0], [0, 0, 0])


def test_a_donation_is_copied_with_a_warning_when_gradients_are_recorded():
    cache, weight = torch.zeros(2), torch.ones((), requires_grad=True)
    with pytest.warns(UserWarning, match=r"donated to it \(cache\).*no_grad"):
        result = jit(lambda cache, w: cache.at[0].set(w), donate="cache")(cache, weight)
    assert (result.tolist(), cache.tolist()) == ([1, 0], [0, 0])


def test_a_donation_that_overlaps_a_strided_argument_leaves_it_unchanged():
    x = torch.zeros(2, 2)
    result = tdsl.jit(lambda x, y: x.at[0].add(y[0] + 1), donate="x")(x, x.T)
    assert (result.tolist(), x.tolist()) == ([[1, 1], [0, 0]], [[0, 0], [0, 0]])


def test_captured_tensors_and_arrays_are_read_afresh():
    weight, offsets, factor = torch.ones(2, 2), np.zeros(2, np.float32), 2

    @jit
    def function(x):
        return x @ (1 - weight.T * factor) + offsets + weight[0] + torch.arange(2).flip(0)

    x = torch.ones(2)
    assert_close(function(x), [0, -1])
    weight *= 2
    offsets += 10
    factor = 100
    assert_close(function(x), [7, 6])
    assert function.cache_info().traces == 1
    weight.data = torch.zeros(2, 2, dtype=torch.float64)
    assert_close(function(x), [13, 12])
    weight = torch.ones(2, 2)
    assert_close(function(x), [-186, -187])


def test_torch_may_not_freeze_a_captured_tensor():
    weight = torch.ones(3)
    with pytest.raises(tdsl.TraceError, match=r"(?s)torch's cumsum of a captured tensor.*weight\.cumsum"):
        jit(lambda x: x + weight.cumsum(0))(weight)
    scale = torch.tensor(2.0)
    for read in torch.Tensor.item, torch.Tensor.tolist, float, int, bool:
        with pytest.raises(tdsl.TraceError, match="of a captured tensor would run only once"):
            jit(lambda x, read=read: x * read(scale))(weight)


def test_functions_that_differ_only_in_a_captured_number_differ(backend, device):
    x = torch.ones(3, device=device)
    assert [tdsl.jit(lambda x, c=c: x * c, backend=backend)(x)[0] for c in (2.0, 3.0)] == [2, 3]


def test_mixed_devices_are_an_error_but_keys_and_scalars_go_anywhere():
    function = jit(lambda x, y: x + y)
    elsewhere = torch.ones(2, device="meta")
    with pytest.raises(tdsl.TraceError, match=r"(?s)different devices.*x is on meta.*y is on cpu"):
        function(elsewhere, torch.ones(2))
    for portable in (torch.tensor([1, 2]), torch.tensor(1.0)):
        assert function.prepare((elsewhere, portable)).device() == elsewhere.device


@pytest.mark.parametrize(
    ("argument", "error", "pattern"),
    [
        ({1, 2}, tdsl.TraceError, "not hashable"),
        (torch.eye(2).to_sparse(), tdsl.DTypeError, "not a dense tensor"),
        (np.array(["a"]), tdsl.DTypeError, "not a dtype"),
        (torch.ones([1] * 17), tdsl.ShapeError, "16 axes"),
    ],
)
def test_an_argument_that_cannot_work_is_refused(argument, error, pattern):
    with pytest.raises(error, match=pattern):
        jit(lambda x: x)(argument)


def test_the_fourth_trace_warns_once_and_names_the_cause():
    function = jit(lambda x, steps, fixed: x * steps)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(1, 7):
            function(torch.ones(n), n, "same")
            assert len(caught) == (n >= 4)
    message = str(caught[0].message)
    assert "the shape of x" in message and "the value of steps" in message and "fixed" not in message
    assert caught[0].filename == __file__


def test_an_operation_outside_a_trace_runs_at_once():
    x = sample(2, 3)
    assert_close(tdsl.nn.softmax(x, axis=-1), x.double().softmax(-1))
    assert tdsl.arange(3, device="cpu").tolist() == [0, 1, 2]
    assert isinstance(tdsl.sum(x.numpy()), np.ndarray)
    with pytest.raises(tdsl.ShapeError, match=r"tdsl\.matmul\(x, x\)"):
        tdsl.matmul(x, x)


def test_a_float_is_a_run_time_scalar_outside_a_trace_too(monkeypatch):
    traces, trace_call = [], definition.trace_call
    monkeypatch.setattr(definition, "trace_call", lambda *args: traces.append(args) or trace_call(*args))
    x = torch.tensor([-2.0, 4.0])
    assert [tdsl.nn.leaky_relu(x, slope).tolist() for slope in (0.5, 0.25)] == [[-1, 4], [-0.5, 4]]
    assert len(traces) == 1


def test_floats_that_decide_a_shape_or_an_algorithm_work_outside_a_trace(monkeypatch):
    monkeypatch.setenv("TDSL_BACKEND", "numpy")
    x = torch.tensor([[-2.0, 4.0]])
    assert tdsl.arange(0.0, 1.0, 0.5).tolist() == [0, 0.5]
    assert tdsl.asarray([0.5, 1.5]).tolist() == [0.5, 1.5]
    assert tdsl.nn.dropout(x, 0.0).tolist() == x.tolist()
    assert tdsl.nn.scaled_dot_product_attention(x, x, x, dropout_p=0.0).tolist() == x.tolist()
    for normalize in tdsl.nn.normalize, jit(lambda x, p: tdsl.nn.normalize(x, p)):
        assert normalize(x, tdsl.inf).tolist() == [[-0.5, 1]]
    assert tdsl.grad(lambda y: y**3)(2.0) == 12
    assert tdsl.scan(lambda total, y: (total + y, None), 0.5, x[0])[0] == 2.5
    assert tdsl.broadcast_shapes((2, 1), (3,), ()) == (2, 3)


def test_a_dtype_equals_torchs_and_numpys():
    assert tdsl.float16 == torch.float16 and torch.float16 == tdsl.float16 == np.float16
    assert tdsl.float16 not in (torch.bfloat16, np.dtype("float32"), tdsl.int16, None, str)


def test_the_reference_is_float64_and_rounds_only_at_astype():
    function = tdsl.jit(lambda x: {"kept": x + 1, "rounded": (x + 1).astype(tdsl.float16)})
    found = function.reference(torch.tensor([2048.0]).half())
    assert {name: (y.dtype, y.item()) for name, y in found.items()} == {
        "kept": (np.float64, 2049),
        "rounded": (np.float64, 2048),
    }


def test_new_sizes_neither_trace_nor_compile_again():
    function = tdsl.jit(lambda x: x * 3 + 0.125, specs=(tdsl.float32[N],))
    function(torch.ones(37))
    before = function.cache_info()
    assert [function(torch.ones(n))[-1] for n in (35, 41, 1001)] == [3.125] * 3
    assert function.cache_info() == before
    assert before.traces == 1


def test_a_new_size_does_not_go_through_the_weights_again(monkeypatch):
    function = jit(lambda weights, x, n: x * n + weights[0], specs=(None, tdsl.float32[N], tdsl.dim("M")))
    weights = [torch.ones(()) for _ in range(100)]
    function(weights, torch.ones(2), 1)
    monkeypatch.setattr(function, "prepare", None)
    assert function(weights, torch.ones(3), 5).tolist() == [6] * 3
    with pytest.raises(tdsl.ShapeError, match="M would be -1"):
        function(weights, torch.ones(3), -1)


def test_a_closure_over_a_name_that_is_not_bound_yet_works():
    function = jit(lambda x, early: x if early else later)
    assert function(torch.ones(1), True) == 1
    later = torch.zeros(1)
    assert function(torch.ones(1), False) == 0


def test_names_and_source_lines_cannot_alter_generated_code(tmp_path, backend, device):
    source = 'def größe(int, float, tl, x):\n    return int * float + tl - x["*/ \\"\\n"]  # */ """ \\\n'
    path = tmp_path / 'odd "*name.py'
    path.write_text(source, encoding="utf-8")
    scope = {}
    exec(compile(source, str(path), "exec"), scope)
    one = torch.ones(2, device=device)
    assert tdsl.jit(scope["größe"], backend=backend)(one * 2, one * 3, one, {'*/ "\n': one}).tolist() == [
        6,
        6,
    ]


def test_a_function_without_a_source_file_works():
    assert tdsl.jit(eval("lambda x: x + 1"))(torch.zeros(1)).item() == 1


def test_importing_tdsl_loads_neither_triton_nor_hypothesis():
    code = "import sys, tdsl; sys.exit(any(name in sys.modules for name in ('triton', 'hypothesis')))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
