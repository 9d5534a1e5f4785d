"""The public names, which can never be withdrawn. Adding one here is a promise."""

import importlib
import inspect

import pytest

import tdsl

PUBLIC = {
    "tdsl": """
        jit from_torch torch_backend dim dims floating Tensor nn inf nan pi require tree_map tree_leaves
        bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2 bitcast
        Error ShapeError DTypeError TraceError CheckError CompileError CacheMiss ConfigError NumericsError
        grad value_and_grad vjp stop_gradient custom_vjp checkpoint scan cond while_loop
        associative_scan vmap jvp jacfwd jacrev hessian call_torch
        arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones ones_like tril
        triu zeros zeros_like
        abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift
        bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide equal exp expm1
        floor floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal log log1p log2
        log10 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply negative
        nextafter not_equal positive pow real reciprocal remainder round sign signbit sin sinh sqrt square
        subtract tan tanh trunc
        cumulative_prod cumulative_sum max mean min prod std sum var
        broadcast_arrays broadcast_shapes broadcast_to concat expand_dims flip moveaxis permute_dims repeat
        reshape roll squeeze stack tile unstack
        take take_along_axis argmax argmin count_nonzero searchsorted where all any diff
        astype finfo iinfo matmul tensordot vecdot matrix_transpose
        einsum pad transpose swapaxes split concatenate cumsum rsqrt erf sigmoid logsumexp top_k
        sort argsort median isin bincount result_type can_cast isdtype e newaxis __array_namespace_info__
    """,
    "tdsl.nn": """
        linear embedding one_hot relu leaky_relu gelu silu softplus softmax log_softmax layer_norm rms_norm
        group_norm batch_norm normalize cosine_similarity scaled_dot_product_attention dropout grouped_mm
        conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
        max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d sum_pool1d sum_pool2d sum_pool3d
        cross_entropy mse_loss binary_cross_entropy_with_logits nll_loss kl_div
        interpolate adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d elu glu hardswish logsigmoid
        mish
    """,
    "tdsl.random": "key split fold_in uniform normal bernoulli randint categorical",
    "tdsl.optim": "sgd adam adamw adadelta",
    "tdsl.fp16": "audit LossScale",
    "tdsl.testing": "verify check arguments bisect",
}


@pytest.mark.parametrize("module", PUBLIC)
def test_these_names_and_no_others_are_public(module):
    assert sorted(importlib.import_module(module).__all__) == sorted(PUBLIC[module].split())


def test_jit_takes_these_options_by_name():
    _, *options = inspect.signature(tdsl.jit).parameters.values()
    assert {option.name: option.default for option in options if option.kind is option.KEYWORD_ONLY} == {
        **dict.fromkeys(["specs", "example", "backend", "tune", "tuning_cache", "disable"]),
        **{"donate": (), "checks": True, "tf32": False, "constant": ()},
    }


def test_every_error_derives_from_one():
    errors = [getattr(tdsl, name) for name in tdsl.__all__ if name.endswith(("Error", "Miss"))]
    assert [error for error in errors if not issubclass(error, tdsl.Error)] == []
    assert issubclass(tdsl.NumericsError, AssertionError)
