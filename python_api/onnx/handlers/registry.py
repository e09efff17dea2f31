"""The table of handlers.

A handler's signature is the operator's schema: after the `Site` come the inputs, optional if they are an `Input`,
and then the attributes as keywords, typed by their annotations. Anything else in a node is refused.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from ...engine.errors import ModelError, UnsupportedError
from ...engine.ir import Net, Value
from ..proto import Message

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Strings = tuple[str, ...]
Input = Value | None  # an optional input
Function = TypeVar("Function", bound=Callable[..., Any])

# AttributeProto's type codes
_CODES: dict[Any, int] = {float: 1, int: 2, str: 3, np.ndarray: 4, Net: 5, Floats: 6, Ints: 7, Strings: 8}
ATTRIBUTE_TYPES = _CODES | {kind | None: code for kind, code in _CODES.items()}


class Handler:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def schema(self) -> tuple[list[inspect.Parameter], dict[str, inspect.Parameter]]:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        keywords = {parameter.name: parameter for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}
        return [parameter for parameter in parameters if parameter.name not in keywords], keywords

    def __call__(
        self, site: Any, inputs: list[Input], attributes: Mapping[str, Message], decode: Callable[[Message], Any]
    ) -> Sequence[Value]:
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        self._check_inputs(inputs)
        self._check_attributes(attributes)
        results = self.function(site, *inputs, **{name: decode(given) for name, given in attributes.items()})
        return [results] if isinstance(results, Value) else results

    def _check_inputs(self, inputs: list[Input]) -> None:
        parameters = self.schema[0]
        if parameters and parameters[-1].kind == inspect.Parameter.VAR_POSITIONAL:
            parameters = parameters[:-1] + parameters[-1:] * (len(inputs) - len(parameters) + 1)
        if len(inputs) > len(parameters):
            raise ModelError(f"expected at most {len(parameters)} inputs, got {len(inputs)}")
        for index, parameter in enumerate(parameters):
            is_optional = parameter.default is not parameter.empty or parameter.annotation == Input
            if not is_optional and (index >= len(inputs) or inputs[index] is None):
                raise ModelError(f"input {index} ({parameter.name}) is missing")

    def _check_attributes(self, attributes: Mapping[str, Message]) -> None:
        keywords = self.schema[1]
        for name, given in attributes.items():
            if name not in keywords:
                raise UnsupportedError(f"the attribute {name!r} is not supported")
            if given.type != (code := ATTRIBUTE_TYPES[keywords[name].annotation]):
                raise ModelError(f"the attribute {name!r} must be of type {given.AttributeType.Name(code)}")
        for name, keyword in keywords.items():
            if keyword.default is keyword.empty and name not in attributes:
                raise ModelError(f"the attribute {name!r} is missing")


HANDLERS: dict[str, Handler] = {}
CONTRIBUTED: dict[str, Handler] = {}  # of ONNX Runtime's own domain
EXPERIMENTAL: dict[str, Handler] = {}  # in the standard domain, but not in the standard


def handler(function: Function) -> Function:
    """Register a function under its own name."""
    register(function.__name__, function)
    return function


def contributed(function: Function, name: str | None = None) -> Function:
    CONTRIBUTED[name or function.__name__] = Handler(function)
    return function


def experimental(function: Function) -> Function:
    EXPERIMENTAL[function.__name__] = Handler(function)
    return function


def register(name: str, function: Callable[..., Any]) -> None:
    HANDLERS[name] = Handler(function)


def register_kinds(function: Callable[..., Any], kinds: Mapping[str, str]) -> None:
    """Register one function under several names, each with its kind as a leading argument."""
    for name, kind in kinds.items():
        register(name, partial(function, kind))
