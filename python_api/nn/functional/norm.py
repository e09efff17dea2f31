"""Normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...engine import ops
from ...engine.errors import ArgumentError, ShapeError
from ...tensors import Tensor, apply, apply_all, as_floats, assign
from ...tensors.dispatch import built_once, refuse_outside_training, state, to_constant
from ...tensors.fusion import fused
from ...tensors.modes import no_grad
from ...tensors.pending import is_worth_putting_off, put_off
from ...tensors.shaping import integer, integers
from .convolution import optional_floats

_batch_norm_op, _group_norm_op, _layer_norm_op = map(built_once, (ops.BatchNorm, ops.GroupNorm, ops.LayerNorm))
_training_batch_norm_op, MOMENTS = built_once(ops.TrainingBatchNorm), ops.ChannelMoments()


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    x = as_floats(input)
    if not training and (running_mean is None or running_var is None):
        raise ArgumentError("outside training, batch_norm needs running_mean and running_var")
    count = _values_per_statistic(x, (0, *range(2, x.ndim))) if training else 0
    scale = as_floats(np.ones(x._shape[1:2]) if weight is None else weight)
    shift = as_floats(np.zeros(x._shape[1:2]) if bias is None else bias)
    later = put_off if is_worth_putting_off(x) else apply
    if not training:
        return later(_batch_norm_op(eps), x, scale, shift, as_floats(running_mean), as_floats(running_var))
    with no_grad():
        mean, var = apply_all(MOMENTS, x)
    y = later(_training_batch_norm_op(eps), x, scale, shift, mean, var)
    if running_mean is not None and count:
        _update_statistics(running_mean, running_var, mean, var, momentum, count / (count - 1))
    return y


def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    x = as_floats(input)
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    y = apply(_group_norm_op(None, eps), x, optional_floats(weight), optional_floats(bias))
    if running_mean is not None and _values_per_statistic(x, axes := range(2, x.ndim)) and len(x):
        x = x.detach()
        _update_statistics(running_mean, running_var, x.mean(axes).mean(0), x.var(axes).mean(0), momentum)
    return y


def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    return apply(
        _group_norm_op(integer(num_groups), eps), as_floats(input), optional_floats(weight), optional_floats(bias)
    )


def layer_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    x, shape = as_floats(input), integers([normalized_shape])
    # With weights the operator checks the shape itself, and a trace need not depend on it.
    if (x.shape if weight is None else x._shape)[-len(shape) :] != shape:
        raise ShapeError(f"expected an input whose last axes are {shape}, got shape {x.shape}")
    return apply(_layer_norm_op(-len(shape), eps), x, optional_floats(weight), optional_floats(bias))


def local_response_norm(input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    x, op = as_floats(input), ops.LocalResponseNorm(integer(size), *to_constant((alpha, beta, k)))
    if size % 2:
        return apply(op, x)
    # PyTorch's even window reaches further back and the operator's further on, so reverse the channels.
    backwards = np.arange(x.size(1))[::-1]
    return apply(op, x[:, backwards])[:, backwards]


@fused
def normalize(input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    x = as_floats(input)
    return x / x.norm(p, dim, keepdim=True).clamp(eps)


def _values_per_statistic(x: Tensor, axes: Sequence[int]) -> int:
    shape = x.shape
    if x.ndim < 2 or (count := math.prod([shape[axis] for axis in axes])) == 1:
        raise ShapeError(f"in training, statistics need more than one value for each channel; got shape {x.shape}")
    return count


def _update_statistics(
    running_mean: Any, running_var: Any, mean: Tensor, var: Tensor, momentum: float, correction: float = 1.0
) -> None:
    refuse_outside_training("updating running statistics")
    momentum = float(momentum) if state.trace is None else momentum
    updates = [(running_mean, mean, momentum), (running_var, var, momentum * correction)]
    for old, new, _ in updates:
        if not isinstance(old, Tensor) or (old._shape, old.dtype) != (new._shape, new.dtype):
            raise ArgumentError(f"running statistics must be float tensors of shape {new.shape} to be updated")
    if state.trace is None and not mean.is_cuda:  # for one short vector, NumPy is done before a plan has started
        assign([(old, old.numpy() * (1 - momentum) + new.numpy() * share) for old, new, share in updates])
    else:
        assign([(old, (old * (1 - momentum) + new * share)._operand) for old, new, share in updates])
