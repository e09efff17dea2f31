"""`Optimizer`: parameter groups and their state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from ..engine.errors import ArgumentError, DTypeError, ModelError, UnsupportedError
from ..engine.storage import View
from ..nn.module import zero_grad
from ..tensors import Tensor
from ..tensors.functions import tensor

Group = dict[str, Any]

# Settings that older versions of PyTorch did not save, since they were always off.
LATER_SETTINGS = ("amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov")


class Optimizer:
    """A subclass passes its default settings and defines `step`."""

    _fixed_settings: ClassVar[dict[str, Any]] = {}  # these override the settings of a loaded state

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        if isinstance(params, Tensor):
            raise DTypeError("expected an iterable of parameters or of groups, got one tensor")
        if not (listed := list(params)):
            raise ArgumentError("the optimiser got no parameters")
        for group in listed if isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        given = param_group["params"]
        members = [given] if isinstance(given, Tensor) else [x[1] if isinstance(x, tuple) else x for x in given]
        for member in members:
            if not isinstance(member, Tensor):
                kind = type(member)
                raise DTypeError(f"expected blockdnn tensors to optimise, got {kind.__module__}.{kind.__name__}")
            if not member.is_leaf:
                raise ArgumentError("only a leaf tensor can be optimised, not one that was computed from others")
        if len({*members, *self._parameters()}) < len(members) + len(self._parameters()):
            raise ArgumentError("a parameter is listed more than once")
        group = {**self.defaults, **param_group, "params": members}
        self._check(group)
        self.param_groups.append(group)

    def _check(self, group: Group) -> None:
        """Refuse settings that are out of range."""

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _split_aliased_parameters(self) -> list[list[Group]]:
        """`param_groups` in rounds, within each of which no two parameters overlap in memory.

        A parameter's step must start from the values that the steps of its aliases have left.
        """
        views = [x._operand for x in self._parameters()]
        memories = [view.memory for view in views if isinstance(view, View) and view.memory]
        if len(set(memories)) == len(memories):
            return [self.param_groups]
        rounds: dict[Tensor, int] = {}
        earlier: dict[Any, list[Tensor]] = defaultdict(list)  # by memory
        for x, view in zip(self._parameters(), views):
            aliases = earlier[view.memory] if isinstance(view, View) and view.memory else []
            layout = x._get_layout()
            rounds[x] = (
                max((rounds[other] for other in aliases if layout.may_overlap(other._get_layout())), default=-1) + 1
            )
            aliases.append(x)
        return [
            [{**group, "params": [x for x in group["params"] if rounds[x] == number]} for group in self.param_groups]
            for number in range(max(rounds.values()) + 1)
        ]

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grad(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise UnsupportedError(f"{type(self).__name__} has no step method")

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in PyTorch's form, in which parameters are numbered."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {numbers[x]: _copied(self.state[x]) for x in numbers if self.state.get(x)},
            "param_groups": [{**group, "params": [numbers[x] for x in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes PyTorch's too. If anything does not fit, nothing changes."""
        assumed = {name: False for name in LATER_SETTINGS if name in self.defaults}
        saved = [{**assumed, **group, **self._fixed_settings} for group in state_dict["param_groups"]]
        sizes, own = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if sizes != own:
            raise ModelError(f"the saved groups have {sizes} parameters, but the optimiser's have {own}")
        if missing := [name for name in self.defaults if any(name not in group for group in saved)]:
            raise ModelError(f"the state is not that of {type(self).__name__}: it lacks {', '.join(missing)}")
        for group in saved:
            self._check(group)
        state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for number, parameter in zip((number for group in saved for number in group["params"]), self._parameters()):
            state[parameter] = _copied(state_dict["state"].get(number, {}))
            for name, value in state[parameter].items():
                if isinstance(value, Tensor) and value.ndim and value.shape != parameter.shape:
                    raise ModelError(
                        f"{name} of parameter {number}: expected shape {parameter.shape}, got {value.shape}"
                    )
        for group, settings in zip(self.param_groups, saved):
            group.update(settings, params=group["params"])
        self.state = state


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensor(value) if hasattr(value, "shape") else value for name, value in state.items()}
