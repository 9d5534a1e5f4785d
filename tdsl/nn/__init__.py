"""Neural network functions, with the names, arguments and results of `torch.nn.functional`."""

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

# fmt: off
__all__ = [
    "batch_norm", "binary_cross_entropy_with_logits", "cosine_similarity", "cross_entropy", "embedding",
    "gelu", "group_norm", "layer_norm", "leaky_relu", "linear", "log_softmax", "mse_loss", "normalize",
    "one_hot", "relu", "rms_norm", "scaled_dot_product_attention", "silu", "softmax", "softplus",
]
# fmt: on
