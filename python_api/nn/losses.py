"""Losses as layers."""

from typing import Any

from ..tensors import Tensor, as_floats
from ..tensors.dispatch import state
from . import functional as F
from .stateless import _Function

BUFFERS = ("weight", "pos_weight")


class _Loss(_Function):
    _inputs = 2

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for name in BUFFERS:
            if name in self._shown and state.trace is None:  # a loss made within a trace is gone after it
                values = vars(self).pop(name)
                self.register_buffer(name, None if values is None else as_floats(values)._alias())

    def forward(self, input: Any, target: Any) -> Tensor:  # type: ignore[override]
        return type(self)._function(input, target, *[getattr(self, name) for name in self._shown])

    def extra_repr(self) -> str:
        return ""


class CrossEntropyLoss(_Loss, function=F.cross_entropy): ...


class NLLLoss(_Loss, function=F.nll_loss): ...


class MSELoss(_Loss, function=F.mse_loss): ...


class L1Loss(_Loss, function=F.l1_loss): ...


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss): ...


class HuberLoss(_Loss, function=F.huber_loss): ...


class BCELoss(_Loss, function=F.binary_cross_entropy): ...


class BCEWithLogitsLoss(_Loss, function=F.binary_cross_entropy_with_logits): ...


class KLDivLoss(_Loss, function=F.kl_div): ...
