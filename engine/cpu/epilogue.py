"""What a convolution or pooling does to its sums, and how later nodes fold into that."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ops import Unary
from .builder import Builder, Deferred
from .codes import Codes, coded
from .isa import kernels
from .layout import blocked, padded_vector
from .tensors import Blocked, Placed

FUNCTIONS = {function.name.lower(): function.value for function in kernels.Function}
NO_ACTIVATION = {"kind": FUNCTIONS["identity"], "alpha": 0.0, "beta": 0.0}
SMALLEST_NORMAL = 2.0**-126  # of float32

Affine = tuple[np.ndarray, np.ndarray]  # x * scale + shift; float64, one value or one per channel


def activation_parameters(activation: Unary | None) -> dict[str, Any]:
    if activation is None:
        return NO_ACTIVATION
    return {"kind": FUNCTIONS[activation.kind], "alpha": activation.alpha, "beta": activation.beta}


def _is_subnormal(value: float) -> bool:
    """An epilogue would flush such an epsilon to zero; an elementwise step keeps it."""
    return 0 < abs(value) < SMALLEST_NORMAL


def compose(builder: Builder, first: Affine | None, second: Affine) -> Affine:
    return second if first is None else builder.derive(_composed, *first, *second)


def _composed(scale: np.ndarray, shift: np.ndarray, next_scale: np.ndarray, next_shift: np.ndarray) -> Affine:
    return scale * next_scale, shift * next_scale + next_shift


def _vectors(channels: int, bias: Any, slopes: Any, *affines: Any) -> list[np.ndarray | None]:
    """An epilogue's bias, slopes, scale and shift, from its constants; each may be None."""
    factor, offset, scale, shift = affines
    if factor is not None:
        bias = offset if bias is None else bias * factor + offset
    return [None if values is None else padded_vector(values, channels) for values in (bias, slopes, scale, shift)]


def vector(builder: Builder, values: np.ndarray | None, channels: int) -> np.ndarray | None:
    return None if values is None else builder.derive(padded_vector, values, channels)


@dataclass(slots=True)
class Epilogue:
    """activation((sum + bias) * folded + residual) * after + late_residual, where two of the terms are affine maps.

    Each `take_` method appends one more step if there is still a place for it.
    """

    channels: int
    bias: Placed | None = None  # a constant, or blocked
    can_fold: bool = False  # whether there are weights to scale
    folded: Affine | None = None
    residual: Blocked | None = None
    activation: Unary | None = None
    slopes: np.ndarray | None = None  # per channel, in place of a leaky ReLU's alpha
    after: Affine | None = None
    gate: Blocked | None = None  # computed factors for the channels, in place of `after`
    late_residual: Blocked | None = None
    takes_codes: bool = False  # whether one of the residuals may come as codes
    codes: Codes | None = None
    codes_are_late: bool = False  # which of the two they stand for

    @classmethod
    def of_filters(cls, builder: Builder, channels: int, bias: Placed | None) -> "Epilogue":
        return cls(channels, bias if bias is None or bias.value is not None else blocked(builder, bias, 0), True)

    @property
    def _before_activation(self) -> bool:
        return self.activation is None and self._ends_with_activation

    @property
    def _ends_with_activation(self) -> bool:
        return self.after is None and self.gate is None and self.late_residual is None

    def take_affine(self, builder: Builder, affine: Affine) -> bool:
        if affine[1].size == 1 and _is_subnormal(affine[1].item()):
            return False
        known_bias = self.bias is None or self.bias.value is not None
        if self.can_fold and known_bias and self._before_activation and self.residual is None:
            self.folded = compose(builder, self.folded, affine)
        elif self.late_residual is None and self.gate is None:
            self.after = compose(builder, self.after, affine)
        else:
            return False
        return True

    def take_gate(self, builder: Builder, gate: Blocked) -> bool:
        if not self._ends_with_activation or self.takes_codes or gate.channels != self.channels:
            return False
        builder.settle(gate)
        self.gate = gate
        return True

    def take_activation(self, activation: Unary, slopes: np.ndarray | None = None) -> bool:
        if not self._before_activation or _is_subnormal(activation.alpha) or _is_subnormal(activation.beta):
            return False
        self.activation, self.slopes = activation, slopes
        return True

    def take_residual(self, builder: Builder, residual: Blocked) -> bool:
        if self.late_residual is not None:
            return False
        is_late = not self._before_activation or self.residual is not None
        if self.takes_codes and not self.codes and (rounded := coded(residual)):
            self.codes, self.codes_are_late = rounded.codes(builder), is_late
        else:
            builder.settle(residual)
        if is_late:
            self.late_residual = residual
        else:
            self.residual = residual
        return True

    def parameters(self, builder: Builder) -> dict[str, Any]:
        known = self.bias.value if self.bias else None
        affines = *(self.folded or (None, None)), *(self.after or (None, None))
        bias, slopes, scale, shift = map(
            builder.array, builder.derive(_vectors, self.channels, known, self.slopes, *affines)
        )
        return {
            "bias": builder.slot(self.bias) if known is None and self.bias else bias,
            "slopes": slopes,
            "scale": builder.slot(self.gate) if self.gate else scale,
            "shift": shift,
            "residual": builder.tensor(None if self.codes and not self.codes_are_late else self.residual),
            "late_residual": builder.tensor(None if self.codes_are_late else self.late_residual),
            "activation": activation_parameters(self.activation),
        }


class WithEpilogue(Deferred):
    """Deferred work whose last stage has an epilogue."""

    @property
    def epilogue(self) -> Epilogue:
        raise NotImplementedError


def open_epilogue(x: Placed) -> Epilogue | None:
    work = x.open_work
    return work.epilogue if isinstance(work, WithEpilogue) else None
