"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..engine.errors import ArgumentError, ShapeError
from ..tensors import Tensor, as_floats, assign
from ..tensors.dispatch import refuse_outside_training, state
from ..tensors.dtypes import check_parameter_dtype
from ..tensors.functions import ones, tensor, zeros
from ..tensors.shaping import integers
from . import functional as F
from .functional.spatial import Sizes, lacks_batch
from .module import Module, Parameter


class _Affine(Module):
    def __init__(self, shape: Sizes, eps: float, weight: bool, bias: bool, device: Any, dtype: Any) -> None:
        check_parameter_dtype(dtype)
        self.eps = eps
        self.weight = Parameter(ones(shape, device=device)) if weight else None
        self.bias = Parameter(zeros(shape, device=device)) if weight and bias else None

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                parameter.detach().fill_(value)


class _RunningNorm(_Affine):
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, affine, bias, device, dtype)
        self.num_features, self.momentum = num_features, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, initial in self._initial_statistics().items():
            self.register_buffer(name, initial.to(device=device) if track_running_stats else None)

    def _initial_statistics(self) -> dict[str, Tensor]:
        size = self.num_features
        return {"running_mean": zeros(size), "running_var": ones(size), "num_batches_tracked": tensor(0)}

    def reset_running_stats(self) -> None:
        for name, initial in self._initial_statistics().items() if self.track_running_stats else ():
            getattr(self, name).copy_(initial)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()


class _BatchNorm(_RunningNorm):
    _rank: ClassVar[int]

    def forward(self, input: Any) -> Tensor:
        x = as_floats(input)
        if x.ndim != self._rank + 2 and (self._rank, x.ndim) != (1, 2):
            raise ShapeError(f"expected an input with {self._rank + 2} axes, got shape {x.shape}")
        if not self.training and self.running_mean is not None:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        if not self.track_running_stats or self.running_mean is None or 0 in x._shape:
            return F.batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)
        refuse_outside_training("updating running statistics")
        momentum: Any = 1 / (self.num_batches_tracked.clone() + 1) if self.momentum is None else self.momentum
        y = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True, momentum, self.eps)
        if state.trace is None and not self.num_batches_tracked.is_cuda:
            assign([(self.num_batches_tracked, np.array(self.num_batches_tracked.numpy() + 1))])
        else:
            self.num_batches_tracked += 1
        return y


class _InstanceNorm(_RunningNorm):
    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Any) -> Tensor:
        x = as_floats(input)
        if lacks_batch(x, self._rank):
            return self.forward(x[None])[0]
        from_input = self.training or not self.track_running_stats
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.instance_norm(x, *state, from_input, self.momentum or 0.0, self.eps)


class GroupNorm(_Affine):
    _shown = ("num_groups", "num_channels", "eps", "affine")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentError(f"{num_channels} channels cannot be shared among {num_groups} groups")
        super().__init__(num_channels, eps, affine, bias, device, dtype)
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine

    def forward(self, input: Any) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(_Affine):
    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape, self.elementwise_affine = integers([normalized_shape]), elementwise_affine
        super().__init__(self.normalized_shape, eps, elementwise_affine, bias, device, dtype)

    def forward(self, input: Any) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class BatchNorm1d(_BatchNorm):
    _rank = 1


class BatchNorm2d(_BatchNorm):
    _rank = 2


class BatchNorm3d(_BatchNorm):
    _rank = 3


class InstanceNorm1d(_InstanceNorm):
    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    _rank = 3
