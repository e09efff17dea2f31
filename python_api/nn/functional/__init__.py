"""The layers as functions, with the names and arguments of torch.nn.functional. They take arrays or tensors."""

from functools import partial

from .activations import (
    celu,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    softsign,
    tanh,
)
from .convolution import conv, conv_transpose, linear
from .norm import batch_norm, group_norm, instance_norm, layer_norm, local_response_norm, normalize
from .pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from .resampling import interpolate, pad, pixel_shuffle, pixel_unshuffle

RANKS = (1, 2, 3)
conv1d, conv2d, conv3d = (partial(conv, rank) for rank in RANKS)
conv_transpose1d, conv_transpose2d, conv_transpose3d = (partial(conv_transpose, rank) for rank in RANKS)
max_pool1d, max_pool2d, max_pool3d = (partial(max_pool, rank) for rank in RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = (partial(avg_pool, rank) for rank in RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (partial(adaptive_avg_pool, rank) for rank in RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (partial(adaptive_max_pool, rank) for rank in RANKS)

__all__ = [
    "adaptive_avg_pool",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "celu",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "gelu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log_softmax",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mish",
    "normalize",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "tanh",
]
