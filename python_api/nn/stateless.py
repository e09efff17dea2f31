"""Layers that are a function with its arguments: activations, dropout, padding, resizing and reshaping."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from ..engine.errors import DTypeError
from ..tensors import Tensor, as_tensor
from ..tensors.dtypes import check_parameter_dtype
from ..tensors.functions import full
from . import functional as F
from .functional.activations import check_probability
from .functional.spatial import Sizes, per_axis
from .module import Module, Parameter


class _Function(Module):
    """A layer whose arguments and attributes are those of `function`, after its inputs and less any in `without`."""

    _function: ClassVar[Callable[..., Tensor]]
    _signature: ClassVar[inspect.Signature]
    _inputs: ClassVar[int] = 1

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, without: str = "") -> None:
        if function:
            parameters = list(inspect.signature(function).parameters.values())[cls._inputs :]
            cls._function = staticmethod(function)
            cls._signature = inspect.Signature([parameter for parameter in parameters if parameter.name != without])
            cls._shown = tuple(cls._signature.parameters)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise DTypeError(f"{type(self).__name__}{self._signature}: {error}") from None
        bound.apply_defaults()
        vars(self).update(bound.arguments)

    def forward(self, input: Any) -> Tensor:
        return type(self)._function(input, *[getattr(self, name) for name in self._shown])


class ReLU(_Function, function=F.relu): ...


class ReLU6(_Function, function=F.relu6): ...


class LeakyReLU(_Function, function=F.leaky_relu): ...


class Hardtanh(_Function, function=F.hardtanh): ...


class ELU(_Function, function=F.elu): ...


class CELU(_Function, function=F.celu): ...


class SELU(_Function, function=F.selu): ...


class GELU(_Function, function=F.gelu): ...


class SiLU(_Function, function=F.silu): ...


class Mish(_Function, function=F.mish): ...


class Hardsigmoid(_Function, function=F.hardsigmoid): ...


class Hardswish(_Function, function=F.hardswish): ...


class Sigmoid(_Function, function=F.sigmoid): ...


class Tanh(_Function, function=F.tanh): ...


class Softplus(_Function, function=F.softplus): ...


class Softsign(_Function, function=F.softsign): ...


class Softmax(_Function, function=F.softmax): ...


class LogSoftmax(_Function, function=F.log_softmax): ...


class LocalResponseNorm(_Function, function=F.local_response_norm): ...


class PixelShuffle(_Function, function=F.pixel_shuffle): ...


class PixelUnshuffle(_Function, function=F.pixel_unshuffle): ...


class Upsample(_Function, function=F.interpolate, without="antialias"): ...


class Dropout(_Function, function=F.dropout, without="training"):
    p: float
    inplace: bool

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability(p)
        super().__init__(p, inplace)

    def forward(self, input: Any) -> Tensor:
        return type(self)._function(input, self.p, self.training, self.inplace)


class Dropout1d(Dropout, function=F.dropout1d, without="training"): ...


class Dropout2d(Dropout, function=F.dropout2d, without="training"): ...


class Dropout3d(Dropout, function=F.dropout3d, without="training"): ...


class PReLU(Module):
    _shown = ("num_parameters",)

    def __init__(self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None) -> None:
        check_parameter_dtype(dtype)
        self.num_parameters, self.weight = num_parameters, Parameter(full([num_parameters], float(init), device=device))

    def forward(self, input: Any) -> Tensor:
        return F.prelu(input, self.weight)


class Identity(Module):
    def __init__(self, *ignored: Any, **also_ignored: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    _shown = ("start_dim", "end_dim")

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Any) -> Tensor:
        return as_tensor(input).flatten(self.start_dim, self.end_dim)


class _Pad(Module):
    _rank: ClassVar[int]
    _mode: ClassVar[str]
    _shown = ("padding",)

    def __init__(self, padding: Sizes) -> None:
        self.padding = per_axis("padding", padding, 2 * self._rank)

    def forward(self, input: Any) -> Tensor:
        return F.pad(input, self.padding, self._mode)


class ZeroPad1d(_Pad):
    _rank, _mode = 1, "constant"


class ZeroPad2d(_Pad):
    _rank, _mode = 2, "constant"


class ReflectionPad1d(_Pad):
    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    _rank, _mode = 2, "reflect"


class ReplicationPad1d(_Pad):
    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    _rank, _mode = 2, "replicate"
