"""Initialise parameters in place, by PyTorch's formulas."""

import math

import numpy as np

from ..engine.errors import ArgumentError, ShapeError
from ..tensors import Tensor
from ..tensors.modes import no_grad
from ..tensors.random import generator

_GAINS = {"sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75, "linear": 1.0} | {
    f"{kind}{rank}d": 1.0 for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ArgumentError(f"nonlinearity must be one of leaky_relu, {', '.join(_GAINS)}, got {nonlinearity!r}")
    return _GAINS[nonlinearity]


@no_grad
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


@no_grad
def zeros_(tensor: Tensor) -> Tensor:
    return tensor.fill_(0)


@no_grad
def ones_(tensor: Tensor) -> Tensor:
    return tensor.fill_(1)


@no_grad
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    return tensor.uniform_(a, b)


@no_grad
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return tensor.normal_(mean, std)


@no_grad
def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """Normal values that lie in [a, b]. Those outside are drawn again."""
    if not std > 0 or _normal_cdf((b - mean) / std) - _normal_cdf((a - mean) / std) < 1e-3:
        raise ArgumentError(f"a normal with mean {mean} and std {std} has next to no values in [{a}, {b}]")
    values, outside = np.empty(tensor.numel(), np.float32), np.arange(tensor.numel())
    while outside.size:
        values[outside] = drawn = generator().normal(mean, std, outside.size)
        outside = outside[(drawn < a) | (drawn > b)]
    return tensor.copy_(values.reshape(tensor.shape))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return _uniform_with_std(tensor, _xavier_std(tensor, gain))


@no_grad
def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return tensor.normal_(0, _xavier_std(tensor, gain))


def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity))


@no_grad
def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    return tensor.normal_(0, _kaiming_std(tensor, a, mode, nonlinearity))


@no_grad
def reset_weight_and_bias(weight: Tensor, bias: Tensor | None) -> None:
    """The default of convolutions and linear layers."""
    bound = 1 / math.sqrt(_fans(weight)["fan_in"])
    for parameter in (weight, bias):
        if parameter is not None:
            parameter.uniform_(-bound, bound)


def _normal_cdf(x: float) -> float:
    return math.erfc(-x / math.sqrt(2)) / 2


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ShapeError(f"fan-in and fan-out need at least 2 axes, got shape {tuple(tensor.shape)}")
    outputs, inputs, *kernel = tensor.shape
    return {"fan_in": max(inputs * math.prod(kernel), 1), "fan_out": max(outputs * math.prod(kernel), 1)}


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(tensor)):
        raise ArgumentError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[mode])


@no_grad
def _uniform_with_std(tensor: Tensor, std: float) -> Tensor:
    return tensor.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std)
