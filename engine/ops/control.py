"""Control flow."""

from typing import TYPE_CHECKING

from ..errors import ArgumentError
from .base import Op, Spec, check_types

if TYPE_CHECKING:
    from ..ir import Net


class If(Op):
    """A condition, then the values that both branches take as inputs. Planning inlines the chosen branch."""

    then_net: "Net"
    else_net: "Net"

    static_inputs = (0,)

    def __post_init__(self) -> None:
        counts = len(self.then_net.outputs), len(self.else_net.outputs)
        if counts[0] != counts[1]:
            raise ArgumentError(f"the branches must give equally many results, got {counts[0]} and {counts[1]}")

    def branch(self, condition: Spec) -> "Net":
        check_types("b", condition)
        return self.then_net if condition.item() else self.else_net
