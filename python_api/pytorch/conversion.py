"""`from_torch`: a torch module's own Python code, traced like that of one of our modules.

The code runs on handles: torch tensors without memory, each of which stands for one of our tensors.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from ..compiled import CompiledGraph
from ..engine.errors import DTypeError, Error, StateError, UnsupportedError
from ..engine.options import Options
from ..engine.strides import Layout
from ..nn import Module, Parameter
from ..tensors import Tensor, as_tensor, dispatch, to_array
from ..tensors.modes import set_grad_enabled
from ..tensors.sizes import OpenSize, is_open
from .calls import RANDOM, attribute, counterpart, leaves, map_nested, name_of

FIXED_ATTRIBUTES = {
    "device": torch.device("cpu"),
    "layout": torch.strided,
    "is_cpu": True,
    **dict.fromkeys(("is_cuda", "is_meta", "is_nested", "is_sparse", "is_quantized"), False),
}

# With this method PyTorch lets an open size pass for an integer, on its way to `Redirection`.
OpenSize.__torch_function__ = classmethod(lambda *_, **__: NotImplemented)  # type: ignore[attr-defined]


class Redirection(TorchFunctionMode):
    """Sends every call on a handle to the tensor that it stands for. Calls on constants stay in PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self._bound: dict[int, tuple[torch.Tensor, Tensor]] = {}  # by the id of the handle, which it keeps alive
        self._handles: dict[int, torch.Tensor] = {}  # by the id of our tensor
        self._overwritten: set[int] = set()  # the addresses of constants that have become handles

    def bind(self, handle: torch.Tensor, tensor: Tensor) -> None:
        self._bound[id(handle)], self._handles[id(tensor)] = (handle, tensor), handle

    def to_handle(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if id(x) not in self._handles:
            self.bind(torch.empty([1] * x.ndim, device="meta"), x)
        return self._handles[id(x)]

    def to_tensor(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) in self._bound:
            return self._bound[id(x)][1]
        self._check_constant(x)
        return as_tensor(to_array(x, copy=True))

    def _check_constant(self, x: torch.Tensor) -> None:
        if x.is_meta:
            raise StateError("the module keeps a computed tensor from one call for the next, which a graph cannot")
        if x.untyped_storage().data_ptr() in self._overwritten:
            raise UnsupportedError("a constant is read after another view of it was changed in place")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        given = leaves((args, kwargs))
        if not RANDOM.search(name) and not any(id(x) in self._bound or type(x) is OpenSize for x in given):
            for x in given:
                if isinstance(x, torch.Tensor):
                    self._check_constant(x)
            return func(*args, **kwargs)
        arguments, keywords = map_nested(self.to_tensor, (args, kwargs))
        if name == "__get__":
            return self._attribute(arguments[0], func.__self__.__name__)
        try:
            function = counterpart(func)
        except UnsupportedError:
            if not isinstance(func, FunctionType) or func.__module__ != "torch.nn.functional":
                raise
            with self:  # it is written in Python, in terms of functions that we may have
                return redispatch_function(func, types, args, kwargs)
        keywords = {key: x for key, x in keywords.items() if x is not None or key not in ("out", "dtype")}
        first = arguments[0] if arguments else None
        before = getattr(first, "_operand", None)
        try:
            with set_grad_enabled(torch.is_grad_enabled()):
                result = function(*arguments, **keywords)
        except TypeError as error:
            if isinstance(error, Error):
                raise
            raise UnsupportedError(f"blockdnn's {name} does not take these arguments: {error}") from None
        if isinstance(first, Tensor) and first._operand is not before and id(args[0]) not in self._bound:
            self._overwritten.add(args[0].untyped_storage().data_ptr() or -1)
            self.bind(args[0], first)
        return _size(result) if name == "size" and isinstance(result, tuple) else self._handed(result)

    def _attribute(self, x: Tensor, name: str) -> Any:
        if name in FIXED_ATTRIBUTES:
            return FIXED_ATTRIBUTES[name]
        if name == "dtype":
            return getattr(torch, x.dtype.name)
        return _size(x.shape) if name == "shape" else self._handed(attribute(x, name))

    def _handed(self, result: Any) -> Any:
        return map_nested(self.to_handle, result)


class Converted(Module):
    """Has the parameters and buffers of a torch module under the same names, and runs a copy that has none."""

    _internal_attributes = Module._internal_attributes | {"_pairs", "_twins"}
    _torch_module: torch.nn.Module

    def __init__(self, module: torch.nn.Module) -> None:
        members: list[torch.Tensor] = [*module.parameters(), *module.buffers()]
        if any(x.is_meta or torch.nn.parameter.is_lazy(x) for x in members):
            raise StateError("the module has parameters without values; load or initialise them first")
        tensors = _copy_members(members)
        handles = {id(x): _handle(x) for x in members}
        self._pairs = [(handles[key], tensors[key]) for key in tensors]
        mirrors = {id(child): Module() for child in module.modules()} | {id(module): self}
        for child in module.modules():
            _fill(mirrors[id(child)], child, mirrors, tensors)
        vars(self)["_torch_module"] = copy.deepcopy(module, handles)  # its parameters are only handles
        self._twins = list(zip(self._torch_module.modules(), mirrors.values()))

    @property
    def forward(self) -> Callable[..., Any]:
        """It has the torch module's signature, which names the graph's inputs."""
        return update_wrapper(partial(self._run), self._torch_module.forward)

    def _run(self, *inputs: Tensor) -> Any:
        redirection = Redirection()
        for handle, tensor in self._pairs:
            redirection.bind(handle, tensor)
        handles = map_nested(redirection.to_handle, inputs)
        with self._following_mirrors(), torch.enable_grad(), redirection:
            results = self._torch_module(*handles)
        return map_nested(redirection.to_tensor, results)

    @contextmanager
    def _following_mirrors(self) -> Iterator[None]:
        """Each torch module takes the mode of its mirror, and gives its name to the nodes that it records."""
        trace, called = dispatch.state.trace, []
        if trace is None:
            raise StateError("a module from PyTorch runs only through its graph")

        def enter(mirror: Module, child: torch.nn.Module, _: Any) -> None:
            called.append((child, scope := stack.enter_context(ExitStack())))
            scope.enter_context(trace.inside(mirror))

        with ExitStack() as stack:
            for child, mirror in self._twins:
                child.training = mirror.training
                stack.enter_context(child.register_forward_pre_hook(partial(enter, mirror), prepend=True))
                stack.enter_context(child.register_forward_hook(lambda *_: called.pop()[1].close()))
            try:
                yield
            except Error as error:
                failed = called[-1][0]
                path = next(name for name, child in self._torch_module.named_modules() if child is failed)
                error.args = (f"{f'layer {path}'.strip()} ({type(failed).__name__}): {error}",)
                raise

    def _locate(self, error: Error) -> None:
        """The message already names the torch module that failed."""


def _size(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return shape if is_open(shape) else torch.Size(shape)


def _copy_members(members: list[torch.Tensor]) -> dict[int, Tensor]:
    """By id. Members that share memory, as tied weights may, share that of their copies."""
    keys = [(x.untyped_storage().data_ptr(), x.dtype) for x in members]
    counts, wholes, copies = Counter(keys), {}, {}
    for x, key in zip(members, keys):
        if counts[key] == 1 or not x.numel():
            values = Tensor._of(x, copy=True)
        else:
            if key not in wholes:
                size = x.untyped_storage().nbytes() // x.element_size()
                wholes[key] = Tensor._of(x.detach().as_strided([size], [1], 0), copy=True)
            values = wholes[key]._link(Layout(tuple(x.shape), x.stride(), int(x.storage_offset())))
        copies[id(x)] = Parameter(values, x.requires_grad) if isinstance(x, torch.nn.Parameter) else values
    return copies


def _handle(x: torch.Tensor) -> torch.Tensor:
    handle = torch.empty(x.shape, device="meta")
    return torch.nn.Parameter(handle) if isinstance(x, torch.nn.Parameter) else handle


def _fill(mirror: Module, module: torch.nn.Module, mirrors: dict[int, Module], tensors: dict[int, Tensor]) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        setattr(mirror, name, tensors[id(parameter)])
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        mirror.register_buffer(name, tensors[id(buffer)], name not in module._non_persistent_buffers_set)
    for name, child in module._modules.items():
        setattr(mirror, name, mirrors.get(id(child)))


def convert(module: Any, example: Any, options: dict[str, Any]) -> CompiledGraph:
    module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    if not isinstance(module, torch.nn.Module):
        kind = type(module)
        raise DTypeError(f"expected a torch.nn.Module, got {kind.__module__}.{kind.__name__}")
    if any(isinstance(child, torch.jit.ScriptModule) for child in module.modules()):
        raise UnsupportedError("a TorchScript module cannot be traced; pass the Python module, or export it to ONNX")
    graph = CompiledGraph(Converted(module), Options.from_keywords(options)).eval()
    arrays: list[np.ndarray] = graph._arrays(example if isinstance(example, tuple) else (example,))
    graph._program_for(arrays)  # so that what is unsupported shows now
    return graph
