"""An optimiser's step for one parameter."""

from typing import Any, NamedTuple

from ..errors import ArgumentError
from .base import Array, Op, Spec, check_shape, check_types


class UpdateRule(NamedTuple):
    """The numbers in one formula that covers SGD, Adam, AdamW and RMSprop:

    g = gradient_factor * gradient + l2 * parameter
    first = first_decay * first + first_gain * g
    second = second_decay * second + second_gain * g * g
    parameter = keep * parameter - (direct * g + smoothed * first) / (root_factor * sqrt(second) + epsilon)

    Without `first` its term is zero, and without `second` nothing divides.
    """

    gradient_factor: float = 1.0
    l2: float = 0.0
    first_decay: float = 0.0
    first_gain: float = 0.0
    second_decay: float = 0.0
    second_gain: float = 0.0
    keep: float = 1.0
    direct: float = 0.0
    smoothed: float = 0.0
    root_factor: float = 1.0
    epsilon: float = 0.0


class ParameterUpdate(Op):
    """Parameter, gradient, an UpdateRule as an array, and the optional moments `first` and `second`.

    The results are the new parameter and the new value of each moment that was given.
    """

    def infer(
        self, parameter: Spec, gradient: Spec, rule: Spec, first: Spec | None = None, second: Spec | None = None
    ) -> tuple[Spec, ...]:
        check_types("f", parameter, gradient, rule, first, second)
        if rule.shape != (len(UpdateRule._fields),):
            raise ArgumentError(f"expected the {len(UpdateRule._fields)} numbers of a rule, got shape {rule.shape}")
        for name, operand in (("a gradient", gradient), ("a moment", first), ("a moment", second)):
            check_shape(name, operand, parameter.shape)
        return tuple(Spec(x.shape, x.dtype) for x in (parameter, first, second) if x is not None)

    def reference(
        self, xp: Any, parameter: Array, gradient: Array, rule: Array, first: Array = None, second: Array = None
    ) -> tuple[Array, ...]:
        r = UpdateRule(*rule)
        g = r.gradient_factor * gradient + r.l2 * parameter
        change = r.direct * g
        if first is not None:
            first = r.first_decay * first + r.first_gain * g
            change = change + r.smoothed * first
        if second is not None:
            second = r.second_decay * second + r.second_gain * g * g
            change = change / (r.root_factor * xp.sqrt(second) + r.epsilon)
        return tuple(x for x in (r.keep * parameter - change, first, second) if x is not None)
