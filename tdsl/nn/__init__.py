"""Neural network functions, with the names, arguments and results of `torch.nn.functional`."""

import typing as _typing

from tdsl.lang import unsupported as _unsupported
from tdsl.nn.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from tdsl.nn.dropout import dropout
from tdsl.nn.layers import (
    batch_norm,
    cosine_similarity,
    embedding,
    gelu,
    group_norm,
    layer_norm,
    leaky_relu,
    linear,
    log_softmax,
    normalize,
    one_hot,
    relu,
    rms_norm,
    scaled_dot_product_attention,
    silu,
    softmax,
    softplus,
)
from tdsl.nn.losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from tdsl.nn.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    sum_pool1d,
    sum_pool2d,
    sum_pool3d,
)

# fmt: off
__all__ = [
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "binary_cross_entropy_with_logits", "conv1d",
    "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_similarity",
    "cross_entropy", "dropout", "embedding", "gelu", "group_norm", "layer_norm", "leaky_relu", "linear",
    "log_softmax", "max_pool1d", "max_pool2d", "max_pool3d", "mse_loss", "normalize", "one_hot", "relu",
    "rms_norm", "scaled_dot_product_attention", "silu", "softmax", "softplus", "sum_pool1d", "sum_pool2d",
    "sum_pool3d",
]
# fmt: on


def __getattr__(name: str) -> _typing.Any:
    return _unsupported.missing(__name__, name)
