"""Operators by name, for `add_node`."""

from dataclasses import fields
from typing import Any

from ..engine import ops
from ..engine.errors import ArgumentError
from ..engine.ops.elementwise import BINARY, UNARY
from ..tensors.sizes import Size

ABSTRACT = (ops.Op, ops.BlockShuffle, ops.Reshaping, ops.Tabulated)
WINDOW_FIELDS = [field.name for field in fields(ops.Window)]


def _key(name: str) -> str:
    return name.lower().replace("_", "")


# For each name the class, and the attributes that the name stands for.
OPERATORS: dict[str, tuple[type[ops.Op], dict[str, Any]]] = {
    **{_key(kind): (ops.Unary, {"kind": kind}) for kind in UNARY},
    **{_key(kind): (ops.Binary, {"kind": kind}) for kind in BINARY},
    **{
        _key(name): (kind, {})
        for name, kind in vars(ops).items()
        if isinstance(kind, type) and issubclass(kind, ops.Op) and kind not in ABSTRACT
    },
}
# Where alpha and beta of zero would not be the function that goes by the name.
USUAL_PARAMETERS = {
    "clip": (float("-inf"), float("inf")),
    "leaky_relu": (0.01, 0.0),
    "selu": (1.6732632423543772, 1.0507009873554805),
    "shrink": (0.5, 0.0),
    "hard_sigmoid": (1 / 6, 0.5),
    "hard_swish": (1 / 6, 0.5),
    **dict.fromkeys(("affine", "elu", "celu", "thresholded_relu"), (1.0, 0.0)),
    **dict.fromkeys(("scaled_tanh", "is_inf"), (1.0, 1.0)),
}
OPERATORS["relu"] = ops.Unary, vars(ops.RELU)
OPERATORS.update(
    (_key(kind), (ops.Unary, {"kind": kind, "alpha": alpha, "beta": beta}))
    for kind, (alpha, beta) in USUAL_PARAMETERS.items()
)


def make_operator(op: Any, attributes: dict[str, Any]) -> ops.Op:
    """From an operator, its class or its name. The fields of a window may stand among the attributes."""
    if isinstance(op, ops.Op):
        kind, preset = type(op), {field.name: getattr(op, field.name) for field in fields(op)}
    elif (entry := OPERATORS.get(_key(op.__name__ if isinstance(op, type) else str(op)))) is not None:
        kind, preset = entry
    else:
        raise ArgumentError(f"there is no operator {op!r}; they are named in blockdnn.engine.ops")
    known = [field.name for field in fields(kind)]
    known += WINDOW_FIELDS if "window" in known else []
    if unknown := [name for name in attributes if name not in known]:
        raise ArgumentError(f"{kind.__name__} has no attribute {unknown[0]!r}; it has {', '.join(known) or 'none'}")
    given = preset | {name: _frozen(value) for name, value in attributes.items()}
    try:
        if window := {name: given.pop(name) for name in WINDOW_FIELDS if name in given}:
            window["pads"] = tuple(pad if isinstance(pad, tuple) else (pad, pad) for pad in window.get("pads", ()))
            given["window"] = ops.Window(**window)
        return kind(**given)
    except TypeError as error:
        raise ArgumentError(f"the attributes {attributes} do not fit {kind.__name__}: {error}") from None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if type(value) in (list, tuple, Size) else value
