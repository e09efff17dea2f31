"""Convolutions and the linear layer."""

from typing import Any, ClassVar

from ..engine.errors import ArgumentError, StateError
from ..engine.ops.base import check_choice
from ..engine.ops.window import check_extents
from ..tensors import Tensor, as_floats
from ..tensors.dispatch import state
from ..tensors.dtypes import check_parameter_dtype
from ..tensors.functions import zeros
from . import functional as F
from .functional.convolution import conv_op, conv_transpose_op
from .functional.spatial import Sizes, per_axis
from .init import reset_weight_and_bias
from .layer_backward import LastCall
from .module import Module, Parameter


class _Weighted(Module):
    def __init__(self, shape: tuple[int, ...], outputs: int, bias: bool, device: Any, dtype: Any) -> None:
        check_parameter_dtype(dtype)
        self.weight = Parameter(zeros(shape, device=device))
        self.bias = Parameter(zeros(outputs, device=device)) if bias else None
        self._last_call = LastCall()
        self.reset_parameters()

    def _compute(self, *inputs: Any, **keywords: Any) -> Tensor:
        """From the input, the weight, the bias and any further arguments of `forward`."""
        raise NotImplementedError

    def forward(self, input: Any) -> Tensor:
        return self._forward(input)

    def _forward(self, input: Any, *arguments: Any) -> Tensor:
        y = self._compute(x := as_floats(input), self.weight, self.bias, *arguments)
        if self.training and state.gradients and state.trace is None:
            self._last_call.keep(x, self.weight, arguments)
        else:
            self._last_call.input = None
        return y

    def backward(self, grad_output: Any) -> tuple[Tensor, ...]:
        """The gradients of the latest call's input, of the weight and of any bias. No tensor's `grad` changes."""
        if not self.training:
            raise StateError(f"{type(self).__name__} is in eval mode and has no backward pass; call train() first")
        if self._last_call.input is None:
            raise StateError("backward needs a call of the layer first, in training mode and outside no_grad")
        parameters: list[Tensor] = [self.weight] if self.bias is None else [self.weight, self.bias]
        return self._last_call.gradients(self._compute, self._revision, parameters, grad_output)

    def reset_parameters(self) -> None:
        reset_weight_and_bias(self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class Linear(_Weighted):
    _shown = ("in_features", "out_features")

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        super().__init__((out_features, in_features), out_features, bias, device, dtype)

    def _compute(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight, bias)


class _Filters(_Weighted):
    _rank: ClassVar[int]
    _shown = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")

    def _set_geometry(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, dilation: Sizes, groups: int
    ) -> None:
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride = per_axis("stride", stride, self._rank)
        self.dilation = per_axis("dilation", dilation, self._rank)
        check_extents("kernel_size", self.kernel_size, 1)
        check_extents("channels and groups", per_axis("channels and groups", (in_channels, out_channels, groups), 3), 1)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(f"{in_channels} and {out_channels} channels cannot be shared among {groups} groups")

    def _spans(self) -> list[int]:
        dilations = per_axis("dilation", self.dilation, self._rank)
        return [(side - 1) * dilation + 1 for side, dilation in zip(self.weight.shape[2:], dilations)]


class _Conv(_Filters):
    """`algorithm="direct"` turns Winograd off for this layer."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        self._set_geometry(in_channels, out_channels, kernel_size, stride, dilation, groups)
        conv_op(self._rank, stride, padding, dilation, groups, algorithm)  # bad arguments fail here, not in forward
        check_choice("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        self.padding = padding if isinstance(padding, str) else per_axis("padding", padding, self._rank)
        self.padding_mode, self.algorithm = padding_mode, algorithm
        super().__init__((out_channels, in_channels // groups, *self.kernel_size), out_channels, bias, device, dtype)

    def _compute(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            input, padding = F.pad(input, self._widths(), self.padding_mode), 0
        geometry = self.stride, padding, self.dilation, self.groups
        return F.conv(self._rank, input, weight, bias, *geometry, algorithm=self.algorithm)

    def _widths(self) -> list[int]:
        if self.padding == "same":
            return [width for span in reversed(self._spans()) for width in ((span - 1) // 2, span // 2)]
        return [width for width in reversed(per_axis("padding", self.padding, self._rank)) for _ in range(2)]


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self._set_geometry(in_channels, out_channels, kernel_size, stride, dilation, groups)
        conv_transpose_op(self._rank, stride, padding, output_padding, groups, dilation)
        check_choice("padding_mode", padding_mode, ("zeros",))
        self.padding, self.padding_mode = per_axis("padding", padding, self._rank), padding_mode
        self.output_padding = per_axis("output_padding", output_padding, self._rank)
        super().__init__((in_channels, out_channels // groups, *self.kernel_size), out_channels, bias, device, dtype)

    def forward(self, input: Any, output_size: Any = None) -> Tensor:
        return self._forward(input, output_size)

    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: Any) -> Tensor:
        extra = self.output_padding if output_size is None else self._output_padding_for(x, output_size)
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return F.conv_transpose(self._rank, x, weight, bias, *geometry)

    def _output_padding_for(self, x: Tensor, output_size: Any) -> tuple[int, ...]:
        wanted = per_axis("output_size", output_size[-self._rank :], self._rank)
        axes = zip(x.shape[-self._rank :], self.stride, self.padding, self._spans())
        least = tuple((size - 1) * stride - 2 * padding + span for size, stride, padding, span in axes)
        if not all(low <= size < low + stride for size, low, stride in zip(wanted, least, self.stride)):
            raise ArgumentError(f"output_size {wanted} must be {least}, or larger by less than the stride")
        return tuple(size - low for size, low in zip(wanted, least))


class Conv1d(_Conv):
    _rank = 1


class Conv2d(_Conv):
    _rank = 2


class Conv3d(_Conv):
    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    _rank = 3
