"""`Module`: the base of layers and networks. It finds parameters and children by walking its attributes."""

import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from operator import methodcaller
from typing import Any, NamedTuple, Self

import numpy as np

from ..engine.errors import ArgumentError, DTypeError, Error, ModelError, UnsupportedError
from ..engine.storage import Storage
from ..tensors import Tensor, as_tensor, assign, dispatch, to_array
from ..tensors.dtypes import check_parameter_dtype, to_values

last_change = object()  # replaced whenever any module changes: one comparison tells a compiled graph that none has


class Parameter(Tensor):
    """A tensor that a module lists among its parameters once it is assigned to an attribute."""

    _in_training = True  # the mode of its module; in eval mode its packed weights are kept between calls

    @dispatch.unrecorded
    def __init__(self, data: Any = (), requires_grad: bool = True) -> None:
        """It shares the elements of a blockdnn tensor, as in PyTorch, and copies anything else."""
        is_shared = isinstance(data, Tensor) and not data._is_traced()
        self._hold(Storage(data._get_view() if is_shared else to_values(data, copy=True)))
        self.requires_grad_(requires_grad)


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Hook:
    """A registered hook. `remove()`, or the end of a `with` block, takes it off again."""

    def __init__(self, module: "Module", kind: str, function: Callable[..., Any], prepend: bool) -> None:
        self.module, self.kind, self.function = module, kind, function
        others = getattr(module, kind)
        setattr(module, kind, (self, *others) if prepend else (*others, self))

    def remove(self) -> None:
        setattr(self.module, self.kind, tuple(hook for hook in getattr(self.module, self.kind) if hook is not self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Module:
    _revision: object = None  # replaced whenever an attribute is; a trace holds while its modules keep theirs
    _buffers: Mapping[str, bool] = {}  # name -> whether the state_dict has it
    _pre_hooks: tuple[Hook, ...] = ()
    _post_hooks: tuple[Hook, ...] = ()
    _shown: tuple[str, ...] = ()  # the attributes that `repr` shows
    _internal_attributes = frozenset({"_buffers"})  # whose contents a compiled graph need not watch

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "__init__" in vars(cls):
            cls.__init__ = dispatch.unrecorded(cls.__init__)  # type: ignore[method-assign]

    @property
    def training(self) -> bool:
        """False while this thread records a graph for inference, so that recording need not change the module."""
        trace = dispatch.state.trace
        return self.__dict__.get("training", True) and (trace is None or not trace.inference)

    @training.setter
    def training(self, mode: bool) -> None:
        self.__dict__["training"] = mode

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        for x in inputs:
            if type(x) is not Tensor:
                inputs = tuple(map(_wrap_arrays, inputs))
                break
        if keywords:
            keywords = {name: _wrap_arrays(x) for name, x in keywords.items()}
        try:
            if (trace := dispatch.state.trace) is not None:
                with trace.inside(self):
                    return self._forward_with_hooks(inputs, keywords)
            if self._pre_hooks or self._post_hooks:
                return self._forward_with_hooks(inputs, keywords)
            return self.forward(*inputs, **keywords)
        except Error as error:
            self._locate(error)
            raise

    def _forward_with_hooks(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        for hook in self._pre_hooks:
            if (replacement := hook.function(self, inputs)) is not None:
                inputs = replacement if isinstance(replacement, tuple) else (replacement,)
        output = self.forward(*inputs, **keywords)
        for hook in self._post_hooks:
            if (replacement := hook.function(self, inputs, output)) is not None:
                output = replacement
        return output

    def _locate(self, error: Error) -> None:
        """Put the path of the layer that failed before the message, as the error passes up through its parents."""
        inner, path, message = vars(error).get("_layer", (id(self), "", f"({type(self).__name__}): {error}"))
        for name, module in self.named_modules():
            if id(module) == inner:
                path = ".".join(filter(None, (name, path)))
                vars(error)["_layer"] = id(self), path, message
                error.args = (" ".join(filter(None, ("layer", path, message))),)

    def register_forward_pre_hook(self, hook: Callable[..., Any], *, prepend: bool = False) -> Hook:
        """Call `hook(module, inputs)` before each forward. What it returns, unless None, replaces the inputs."""
        return Hook(self, "_pre_hooks", hook, prepend)

    def register_forward_hook(self, hook: Callable[..., Any], *, prepend: bool = False) -> Hook:
        """Call `hook(module, inputs, output)` after each forward. What it returns, unless None, replaces the output."""
        return Hook(self, "_post_hooks", hook, prepend)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = vars(self)
        if name in attributes and attributes[name] is value:
            return
        if isinstance(attributes.get(name), Parameter) and not isinstance(value, Parameter | None):
            raise DTypeError(f"parameter {name!r} takes an nn.Parameter or None, got {type(value).__name__}")
        _check_not_torch_member(name, value)
        if name in self._buffers and value is not None:
            dispatch.refuse_while_tracing(f"replacing the buffer {name!r}")
            value = as_tensor(value)
            value._pin()
        if name in attributes and attributes[name] is None and not self._is_slot(name):
            del attributes[name]  # members are listed in the order in which they were filled
        object.__setattr__(self, name, value)
        self._changed()

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._buffers = {key: persistent for key, persistent in self._buffers.items() if key != name}

    def _is_slot(self, name: str) -> bool:
        """Whether the attribute keeps its position in a container while it is None."""
        return False

    def _changed(self) -> None:
        global last_change
        last_change = vars(self)["_revision"] = object()

    def _register(self, name: str, member: Any, kind: type) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ArgumentError(f"a member needs a name without dots that its class does not use, got {name!r}")
        if member is not None and not isinstance(member, kind):
            raise DTypeError(f"{name!r} must be a {kind.__name__} or None, got {type(member).__name__}")
        setattr(self, name, member)

    def add_module(self, name: str, module: "Module | None") -> None:
        self._register(name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        self._register(name, None, Tensor)
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, tensor)

    def _children(self) -> dict[str, "Module"]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}

    def _own_parameters(self) -> dict[str, Parameter]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Parameter)}

    def _own_buffers(self) -> dict[str, Tensor]:
        return {name: value for name in self._buffers if (value := getattr(self, name)) is not None}

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, "Module"]]:
        seen, pending = set(), [(prefix, self)]
        while pending:
            path, module = pending.pop()
            if remove_duplicate and id(module) in seen:
                continue
            seen.add(id(module))
            yield path, module
            pending += [(_join(path, name), child) for name, child in reversed(module._children().items())]

    def _named_members(self, own: Callable[["Module"], Mapping[str, Any]], prefix: str, recurse: bool) -> Iterator[Any]:
        modules = self.named_modules(prefix) if recurse else [(prefix, self)]
        return _once_each((_join(path, name), x) for path, module in modules for name, x in own(module).items())

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return _once_each(self._children().items())

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        return self._named_members(methodcaller("_own_parameters"), prefix, recurse)

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self._named_members(methodcaller("_own_buffers"), prefix, recurse)

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator["Module"]:
        return (module for _, module in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _state(self, prefix: str = "") -> dict[str, Tensor]:
        return {
            prefix + _join(path, name): member
            for path, module in self.named_modules(remove_duplicate=False)
            for name, member in (module._own_parameters() | module._own_buffers()).items()
            if module._buffers.get(name, True)
        }

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """Parameters and persistent buffers under PyTorch's keys. The tensors follow later changes."""
        return {key: member.detach() for key, member in self._state(prefix).items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy in a mapping of array-likes as one change. If anything does not fit, nothing changes."""
        if not isinstance(state_dict, Mapping):
            raise DTypeError(f"expected a mapping from names to arrays, got {type(state_dict).__name__}")
        state = self._state()
        keys = IncompatibleKeys(
            # Older checkpoints have no batch counters, and PyTorch accepts them.
            [key for key in state if key not in state_dict and not key.endswith("num_batches_tracked")],
            [key for key in state_dict if key not in state],
        )
        problems = [
            f"{kind} keys: {', '.join(map(str, names))}"
            for kind, names in zip(("missing", "unexpected"), keys)
            if strict and names
        ]
        updates: list[tuple[Tensor, np.ndarray]] = []
        for key, member in state.items():
            if key in state_dict:
                array = to_array(state_dict[key], member.dtype, copy=True, what=key)
                if member.ndim == 0 and array.shape == (1,):  # how some formats store a scalar
                    array = array.reshape(())
                if array.shape != member.shape:
                    problems.append(f"{key}: expected shape {tuple(member.shape)}, got {array.shape}")
                updates.append((member, array))
        if problems:
            raise ModelError("\n  ".join((f"the weights do not fit {type(self).__name__}:", *problems)))
        assign(updates)
        return keys

    def apply(self, fn: Callable[["Module"], Any]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for parameter in self._own_parameters().values():
            parameter._in_training = mode
        for child in (*self.children(), *filter(_is_torch_module, vars(self).values())):
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grad(self.parameters(), set_to_none)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move parameters, their gradients and buffers in place. Asking for another type than float32 is an error."""
        sample = as_tensor(0.0).to(device, dtype)
        check_parameter_dtype(sample.dtype)
        if dispatch.state.trace is None and (isinstance(device, Tensor) or str(device).startswith(("cpu", "cuda"))):
            for member in (*self.parameters(), *self.buffers()):
                member._move(sample.device)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        return self.to(as_tensor(0.0).cuda(device))

    def float(self) -> Self:
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)

    def __repr__(self) -> str:
        body = self.extra_repr()
        if children := [f"({name}): {child!r}" for name, child in self._children().items()]:
            body = "\n" + textwrap.indent("\n".join(filter(None, (body, *children))), "  ") + "\n"
        return f"{type(self).__name__}({body})"


def zero_grad(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter._grad = None
        elif parameter._grad is not None:
            parameter._grad.zero_()


def _is_torch_module(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _check_not_torch_member(name: str, x: Any) -> None:
    has_state = _is_torch_module(x) and any(True for _ in chain(x.parameters(), x.buffers()))
    if has_state or isinstance(x, getattr(sys.modules.get("torch.nn"), "Parameter", ())):
        raise DTypeError(
            f"attribute {name!r} cannot be a PyTorch {type(x).__name__}: parameters() and state_dict() would omit it, "
            "so its gradients would go unused; use its counterpart in blockdnn.nn, or keep it outside the module"
        )


def _wrap_arrays(x: Any) -> Any:
    """Let `forward` see tensors where the caller passed arrays, also in a list of them."""
    if hasattr(x, "__array__"):
        return x if isinstance(x, np.generic) else as_tensor(x)
    if type(x) in (list, tuple) and any(isinstance(item, np.ndarray) for item in x):
        return type(x)(map(_wrap_arrays, x))
    return x


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _once_each(members: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in members:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member
