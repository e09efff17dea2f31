"""Pooling layers."""

from typing import Any, ClassVar

from ..tensors import Tensor
from . import functional as F
from .functional.spatial import Sizes
from .module import Module


class _MaxPool(Module):
    _rank: ClassVar[int]
    _shown = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.return_indices, self.ceil_mode = padding, dilation, return_indices, ceil_mode

    def forward(self, input: Any) -> Any:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return F.max_pool(self._rank, input, *geometry, self.return_indices)


class _AvgPool(Module):
    _rank: ClassVar[int]
    _shown = ("kernel_size", "stride", "padding")

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Any) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return F.avg_pool(self._rank, input, *geometry, self.count_include_pad, self.divisor_override)


class _AdaptiveAvgPool(Module):
    _rank: ClassVar[int]
    _shown = ("output_size",)

    def __init__(self, output_size: Any) -> None:
        self.output_size = output_size

    def forward(self, input: Any) -> Tensor:
        return F.adaptive_avg_pool(self._rank, input, self.output_size)


class _AdaptiveMaxPool(Module):
    _rank: ClassVar[int]
    _shown = ("output_size",)

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Any) -> Tensor:
        return F.adaptive_max_pool(self._rank, input, self.output_size, self.return_indices)


class MaxPool1d(_MaxPool):
    _rank = 1


class MaxPool2d(_MaxPool):
    _rank = 2


class MaxPool3d(_MaxPool):
    _rank = 3


class AvgPool1d(_AvgPool):
    _rank = 1


class AvgPool2d(_AvgPool):
    _rank = 2


class AvgPool3d(_AvgPool):
    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _rank = 3
