"""SGD, Adam, AdamW and RMSprop. One native program updates many parameters."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..engine import devices
from ..engine.eager import DEFAULT_OPTIONS
from ..engine.errors import ArgumentError
from ..engine.ir import Net, Node, Port, Value
from ..engine.ops import ParameterUpdate, UpdateRule
from ..engine.training import Computation
from ..tensors import Tensor, assign
from ..tensors.functions import zeros
from ..tensors.modes import enable_grad, no_grad
from .optimizer import Group, Optimizer

State = dict[str, Any]
Moments = tuple[str | None, str | None]  # the keys of the rule's first and second moment in a parameter's state

LEAST_PORTION, MOST_PORTIONS = 1 << 21, 8  # elements in one, and their number


class _Update(NamedTuple):
    parameter: Tensor
    rule: np.ndarray
    moments: list[Any]  # the first and the second, or None


class _ByRule(Optimizer):
    def _check(self, group: Group) -> None:
        for name in ("lr", "momentum", "weight_decay", "eps", "alpha"):
            if not group.get(name, 0) >= 0:
                raise ArgumentError(f"{name} must be at least 0, got {group[name]}")

    def _moments(self, group: Group) -> Moments | None:
        """None if the group needs more than an `UpdateRule` can say; `_new_value` then does its step."""
        raise NotImplementedError

    def _rule(self, group: Group, step: int) -> UpdateRule:
        raise NotImplementedError

    def _new_value(self, parameter: Tensor, gradient: Tensor, state: State, group: Group, rule: UpdateRule) -> Tensor:
        raise NotImplementedError

    def _count(self, state: State) -> int:
        """The number of the step that this parameter is about to take."""
        state["step"] = step = int(state.get("step", 0)) + 1
        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, in one write."""
        with enable_grad():
            loss = closure and closure()
        for groups in self._split_aliased_parameters():
            self._update_groups(groups)
        return loss

    def _update_groups(self, groups: list[Group]) -> None:
        updates, changes = [], []
        for group in groups:
            moments, rules = self._moments(group), dict[int, np.ndarray]()
            for parameter in group["params"]:
                if parameter._grad is None:
                    continue
                step = self._count(state := self.state[parameter])
                if moments is None:
                    changes.append((parameter, self._composed(parameter, state, group, step)._operand))
                    continue
                if (rule := rules.get(step)) is None:
                    rule = rules[step] = np.array(self._rule(group, step), np.float32)
                updates.append(_Update(parameter, rule, [name and _moment(state, name, parameter) for name in moments]))
        for portion in _portions(updates):
            changes += _apply(portion)
        assign(changes)

    @no_grad
    def _composed(self, parameter: Tensor, state: State, group: Group, step: int) -> Tensor:
        rule, values = self._rule(group, step), parameter.clone()
        return self._new_value(values, parameter.grad * rule.gradient_factor + values * rule.l2, state, group, rule)


def _moment(state: State, name: str, parameter: Tensor) -> Tensor:
    if (moment := state.get(name)) is None:
        moment = state[name] = zeros(parameter.shape, device=parameter.device)
    elif devices.gpu_in_use:  # the parameter may have moved, or the state been loaded
        moment._move(parameter.device)
    return moment


def _average(state: State, name: str, values: Tensor, decay: float, gain: float) -> Tensor:
    state[name] = _moment(state, name, values) * decay + values * gain
    return state[name]


def _portions(updates: list[_Update]) -> Iterator[list[_Update]]:
    """Runs of about equal size. The new moments of each reuse the memory of the old ones of the run before."""
    sizes = [math.prod(update.parameter._shape) for update in updates]
    share, start, filled = max(sum(sizes) // MOST_PORTIONS, LEAST_PORTION), 0, 0
    for end, size in enumerate(sizes, 1):
        if (filled := filled + size) >= share or end == len(sizes):
            yield updates[start:end]
            start, filled = end, 0


def _apply(updates: list[_Update]) -> list[tuple[Tensor, Any]]:
    """Move the moments on, and give the parameters with their new values."""
    inputs: list[Any] = []
    kinds = []
    for parameter, rule, moments in updates:
        inputs += parameter._values(), parameter._grad._values(), rule
        inputs += [moment._values() for moment in moments if moment is not None]
        kinds.append((moments[0] is not None, moments[1] is not None))
    results, changes = iter(_update_of(tuple(kinds))(inputs)), []
    for parameter, _, moments in updates:
        changes.append((parameter, next(results)))
        for moment in moments:
            if moment is not None:
                moment._assign(next(results))
    return changes


@lru_cache(4 * MOST_PORTIONS)
def _update_of(kinds: Sequence[tuple[bool, ...]]) -> Computation:
    """`kinds` tells for each parameter which of the two moments it has."""
    nodes = []
    for kind in kinds:
        operands = tuple(Value("") if present else None for present in (True, True, True, *kind))
        nodes.append(Node(ParameterUpdate(), operands, tuple(Value("") for _ in range(1 + sum(kind))), "update"))
    inputs = tuple(Port("", value) for node in nodes for value in node.inputs if value)
    outputs = tuple(Port("", value) for node in nodes for value in node.outputs)
    return Computation(Net(inputs, outputs, tuple(nodes)), DEFAULT_OPTIONS)


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """`foreach` and `fused` choose among PyTorch's implementations; here there is one."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "foreach", "fused", "__class__")}


def _sign(group: Group) -> float:
    return -1.0 if group["maximize"] else 1.0


class SGD(_ByRule):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ArgumentError("nesterov needs a momentum, and no dampening")

    def _moments(self, group: Group) -> Moments:
        return "momentum_buffer" if group["momentum"] else None, None

    def _count(self, state: State) -> int:
        return 1 if state.get("momentum_buffer") is None else 2  # only the first step differs

    def _rule(self, group: Group, step: int) -> UpdateRule:
        lr, momentum, nesterov = float(group["lr"]), group["momentum"], group["nesterov"]
        return UpdateRule(
            _sign(group),
            group["weight_decay"],
            first_decay=momentum,
            first_gain=1 if step == 1 else 1 - group["dampening"],
            direct=lr if nesterov or not momentum else 0,
            smoothed=lr * momentum if nesterov else lr,
        )


class Adam(_ByRule):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _check(self, group: Group) -> None:
        super()._check(group)
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ArgumentError(f"betas must be two numbers from 0 to below 1, got {group['betas']}")

    def _moments(self, group: Group) -> Moments | None:
        return None if group["amsgrad"] else ("exp_avg", "exp_avg_sq")

    def _rule(self, group: Group, step: int) -> UpdateRule:
        lr, (first, second), decay = float(group["lr"]), group["betas"], group["weight_decay"]
        decoupled = group["decoupled_weight_decay"]
        return UpdateRule(
            _sign(group),
            0 if decoupled else decay,
            *(first, 1 - first, second, 1 - second),
            keep=1 - lr * decay if decoupled else 1,
            smoothed=lr / (1 - first**step),
            root_factor=1 / math.sqrt(1 - second**step),
            epsilon=group["eps"],
        )

    def _new_value(self, parameter: Tensor, gradient: Tensor, state: State, group: Group, rule: UpdateRule) -> Tensor:
        first = _average(state, "exp_avg", gradient, rule.first_decay, rule.first_gain)
        second = _average(state, "exp_avg_sq", gradient.square(), rule.second_decay, rule.second_gain)
        peak = state["max_exp_avg_sq"] = _moment(state, "max_exp_avg_sq", parameter).maximum(second)
        return parameter * rule.keep - first * rule.smoothed / (peak.sqrt() * rule.root_factor + rule.epsilon)


class AdamW(Adam):
    _fixed_settings: ClassVar[dict[str, Any]] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **_settings(locals()), **self._fixed_settings)


class RMSprop(_ByRule):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _moments(self, group: Group) -> Moments | None:
        return None if group["momentum"] or group["centered"] else (None, "square_avg")

    def _rule(self, group: Group, step: int) -> UpdateRule:
        return UpdateRule(
            _sign(group),
            group["weight_decay"],
            second_decay=group["alpha"],
            second_gain=1 - group["alpha"],
            direct=float(group["lr"]),
            epsilon=group["eps"],
        )

    def _new_value(self, parameter: Tensor, gradient: Tensor, state: State, group: Group, rule: UpdateRule) -> Tensor:
        spread = _average(state, "square_avg", gradient.square(), rule.second_decay, rule.second_gain)
        if group["centered"]:
            spread = spread - _average(state, "grad_avg", gradient, rule.second_decay, rule.second_gain).square()
        change = gradient / (spread.sqrt() + rule.epsilon)
        if group["momentum"]:
            change = _average(state, "momentum_buffer", change, group["momentum"], 1)
        return parameter - change * rule.direct
