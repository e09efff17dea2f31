"""The training side of `Graph`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from .engine import eager
from .engine.arrays import mark_borrowed
from .engine.errors import ArgumentError, ShapeError, StateError, UnsupportedError
from .engine.ir import Net, Value
from .engine.options import Options
from .engine.resident import gpu_among, placed
from .engine.storage import Storage
from .graphs.building import unpacked
from .graphs.merged_constants import COPY_SUFFIX
from .nn import Module, Parameter
from .nn.module import IncompatibleKeys
from .tensors import Tensor, as_tensor
from .tensors.data import array_of
from .tensors.dispatch import refuse_while_tracing, state
from .tensors.dtypes import float32, to_values
from .tensors.modes import no_grad
from .tensors.tape import Call, Edge, Entry, tracked
from .tensors.torch_gradients import needs_gradient
from .trainer import Trainer, find_members, with_batch_statistics


class Members(Module):
    """The parameters and statistics among a graph's constants, under the graph's own names."""

    def __init__(self, net: Net, known: Mapping[Any, Tensor]) -> None:
        parameters, self.statistics = find_members(net)
        self.tensors: dict[Value, Tensor] = {}
        self.names: dict[Value, str] = {}
        declared = [value for value in net.constants() if _is_trainable(known.get(value.storage))]
        for value in dict.fromkeys(parameters + declared + self.statistics):
            assert value.storage is not None
            if (tensor := known.get(value.storage)) is None:
                is_buffer = value in self.statistics
                tensor = object.__new__(Tensor if is_buffer else Parameter)._hold(value.storage)
                tensor.requires_grad_(not is_buffer)
            self.tensors[value] = tensor
            self.names[value] = (
                value.name if value.name not in self.names.values() else f"{value.name}_{len(self.names)}"
            )

    def _own_parameters(self) -> dict[str, Parameter]:
        return {self.names[value]: x for value, x in self.tensors.items() if isinstance(x, Parameter)}

    def _own_buffers(self) -> dict[str, Tensor]:
        return {self.names[value]: x for value, x in self.tensors.items() if not _is_trainable(x)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """An older checkpoint has one entry for the constants that an exporter merged."""
        if isinstance(state_dict, Mapping):
            originals = {name: name.partition(COPY_SUFFIX)[0] for name in self.names.values()}
            state_dict = {name: state_dict[key] for name, key in originals.items() if key in state_dict} | {
                **state_dict
            }
        return super().load_state_dict(state_dict, strict)


def _is_trainable(x: Tensor | None) -> bool:
    return x is not None and (isinstance(x, Parameter) or x.requires_grad)


class Trainable:
    """In training mode, or if an input requires a gradient, a call returns tensors that carry gradients.

    The state of `forward` is for one thread.
    """

    options: Options
    net: Any
    _training = False
    _trainer: Trainer | None = None
    _eval_trainer: Trainer | None = None  # with running statistics, for gradients in eval mode
    _last: tuple[Trainer, Call, list[np.ndarray]] | None = None  # what `forward` left, and its inputs
    _timing = False

    def _arrays(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        raise NotImplementedError

    @cached_property
    def _members(self) -> Module:
        return Members(self.net, self._known_tensors())

    def _known_tensors(self) -> Mapping[Storage, Tensor]:
        """Tensors that already exist over the graph's constants."""
        return {}

    @property
    def training(self) -> bool:
        return self._training

    def train(self, mode: bool = True) -> Self:
        self._training, self._last = mode, None
        return self

    def eval(self) -> Self:
        return self.train(False)

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return self._members.named_parameters()

    def parameters(self) -> Iterator[Parameter]:
        return self._members.parameters()

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return self._members.named_buffers()

    def buffers(self) -> Iterator[Tensor]:
        return self._members.buffers()

    def state_dict(self) -> dict[str, Tensor]:
        return self._members.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        return self._members.load_state_dict(state_dict, strict)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the parameters, or unfreeze them."""
        self._members.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._members.zero_grad(set_to_none)

    def forward(self, *inputs: Any) -> Any:
        """The outputs as arrays. In training mode it keeps what the three backward methods need."""
        if not self.training:
            with no_grad():
                return self(*inputs)  # type: ignore[operator]
        self._last = None
        arrays = self._borrow_arrays(inputs)
        trainer = self._timed_trainer(arrays)
        forward = trainer.forward(arrays, [Edge(Entry(())) for _ in arrays], recorded=True)
        self._last = trainer, trainer.call_of(forward), arrays
        return unpacked(copies_beside(arrays, forward.outputs[: len(trainer.net.outputs)]))

    def update_grad_input(self, *arguments: Any) -> Any:
        """The gradient of each input of the last `forward`. The arguments are those of `backward`."""
        return self._backward(arguments, of_inputs=True, of_parameters=False)

    def acc_grad_parameters(self, *arguments: Any) -> None:
        """Add to each parameter's `grad`. The arguments are those of `backward`."""
        self._backward(arguments, of_inputs=False, of_parameters=True)

    def backward(self, *arguments: Any) -> Any:
        """`update_grad_input` and `acc_grad_parameters` in one pass.

        It takes the gradient of each output of the last `forward`, or `(input, grad_output)`, where `input` is what
        that `forward` was given, and several inputs or gradients are in a list.
        """
        return self._backward(arguments, of_inputs=True, of_parameters=True)

    def _output_gradients(self, arguments: Sequence[Any], count: int, last: Sequence[np.ndarray]) -> Sequence[Any]:
        if len(arguments) == 2 and (count != 2 or _lists_arrays(arguments[1], count)):
            inputs, arguments = arguments[0], arguments[1:]
            given = self._arrays(inputs if _lists_arrays(inputs, len(last)) else [inputs])
            if not all(new is old or _equal(new, old) for new, old in zip(given, last)):
                raise ArgumentError("in (input, grad_output), the input must be that of the last forward()")
        gradients = arguments[0] if len(arguments) == 1 and _lists_arrays(arguments[0], count) else arguments
        if len(gradients) != count:
            raise ArgumentError(f"expected a gradient for each of {count} outputs, got {len(gradients)}")
        return gradients

    def _backward(self, arguments: Sequence[Any], of_inputs: bool, of_parameters: bool) -> Any:
        if not self.training or self._last is None:
            raise StateError(
                "a backward pass needs train(), and then forward(); after a plain call use loss.backward()"
            )
        trainer, call, arrays = self._last
        inputs, gradients = len(arrays), self._output_gradients(arguments, len(trainer.net.outputs), arrays)
        seeds = {index: to_values(dy, float32, copy=True) for index, dy in enumerate(gradients) if dy is not None}
        only = range(0 if of_inputs else inputs, len(call.sources) if of_parameters else inputs)
        found = call.backward(seeds, retain=True, only=only)
        for tensor, gradient in zip(trainer.state, found[inputs:]):
            if gradient is not None:
                tensor._accumulate(gradient)
        return unpacked(copies_beside(arrays, found[:inputs]))

    def _borrow_arrays(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """`_arrays`, with those that the caller may refill marked."""
        is_own = [isinstance(x, Tensor) and not x.is_cuda for x in inputs]
        arrays = self._arrays([array_of(x._values()) if own else x for x, own in zip(inputs, is_own)])
        for array, own in zip(arrays, is_own):
            if not own:
                mark_borrowed(array)
        return arrays

    def _call_in_training(self, inputs: Sequence[Any]) -> list[tuple[str, Tensor]]:
        """Each output with its name, which may occur twice."""
        refuse_while_tracing("calling a graph")
        inputs = [as_tensor(x) if needs_gradient(x) else x for x in inputs]
        arrays = self._borrow_arrays(inputs)
        trainer = self._timed_trainer(arrays)
        edges = [x._edge if isinstance(x, Tensor) else None for x in inputs]
        outputs = trainer.tensors(trainer.forward(arrays, edges, state.gradients))
        return list(zip((port.name for port in trainer.net.outputs), outputs))

    def _differentiate(
        self, inputs: Sequence[Any], names: Sequence[str] | None, infer: Callable[[], Mapping[Any, Any]]
    ) -> list[tuple[Any, Any]]:
        """The results as tensors. In eval mode, a graph without a gradient uses `infer` and fails only in backward."""
        if self.training:
            return self._run_in_training(inputs, names)
        try:
            return self._run_in_training(inputs, names)
        except (UnsupportedError, ArgumentError, ShapeError, StateError) as error:
            reason = f"this call of a graph in eval mode has no gradient: {error}"
        with no_grad():
            results = infer()
        edges = [as_tensor(x)._edge for x in inputs if needs_gradient(x)]
        outputs = tracked("graph", reason, [], edges, list(map(to_values, results.values())), 0)
        return list(zip(results, map(Tensor._wrap, outputs)))

    def _run_in_training(self, inputs: Sequence[Any], names: Sequence[str] | None) -> list[tuple[str, Tensor]]:
        if names is None:
            return self._call_in_training(inputs)
        results, names = dict(self._call_in_training(inputs)), [names] if isinstance(names, str) else names
        if unknown := [name for name in names if name not in results]:
            raise ArgumentError(f"there is no output {unknown[0]!r}; the outputs are {list(results)}")
        return [(name, results[name]) for name in names]

    def _timed_trainer(self, arrays: Sequence[np.ndarray]) -> Trainer:
        trainer = self._trainer_for(arrays)
        if self._timing and not trainer.program.is_timed:
            trainer.program.reset_times()
        return trainer

    def _trainer_for(self, arrays: Sequence[np.ndarray]) -> Trainer:
        if trainer := self._trainer if self.training else self._eval_trainer:
            return trainer
        members = self._members
        assert isinstance(members, Members)
        if not self.training:
            self._eval_trainer = Trainer(self.net, self.options, members.tensors)
            return self._eval_trainer
        net, updates = with_batch_statistics(self.net, members.statistics)
        pairs = [(members.tensors[old], new) for old, new in updates.items()]
        self._trainer = Trainer(net, self.options, members.tensors, pairs)
        return self._trainer

    def _trainers(self) -> list[Trainer]:
        return [trainer for trainer in (self._trainer, self._eval_trainer) if trainer]


def copies_beside(inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Fresh CuPy arrays if any of `inputs` is on a GPU, and otherwise fresh NumPy arrays."""
    if device := gpu_among(inputs):
        return [None if y is None else placed(y, device).cupy() for y in results]
    return [None if y is None else np.array(eager.as_array(y)) for y in results]


def _equal(a: Any, b: Any) -> bool:
    return np.array_equal(eager.as_array(a), eager.as_array(b), equal_nan=True)


def _lists_arrays(items: Any, count: int) -> bool:
    """As opposed to being one array, written as nested lists."""
    is_list = isinstance(items, list | tuple) and len(items) == count
    return is_list and all(x is None or hasattr(x, "shape") for x in items)
