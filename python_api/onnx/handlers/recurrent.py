"""RNN, GRU and LSTM: one product over all steps, then the recurrence."""

from ...engine import ops
from ...engine.errors import UnsupportedError
from ...engine.ir import Value
from .registry import Floats, Input, Strings, register_kinds
from .site import Site

# The engine's name for each, and the defaults of those of alpha and beta that it takes.
ACTIVATIONS = {
    "sigmoid": ("sigmoid", ()),
    "tanh": ("tanh", ()),
    "softsign": ("softsign", ()),
    "softplus": ("softplus", ()),
    "leakyrelu": ("leaky_relu", (0.01,)),
    "thresholdedrelu": ("thresholded_relu", (1.0,)),
    "elu": ("elu", (1.0,)),
    "affine": ("affine", (1.0, 0.0)),
    "scaledtanh": ("scaled_tanh", (1.0, 1.0)),
    "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
}


def _recurrent(
    kind: str,
    site: Site,
    x: Value,
    input_weight: Value,
    weight: Value,
    bias: Input = None,
    lengths: Input = None,
    hidden: Input = None,
    cell: Input = None,
    peepholes: Input = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    if kind == "rnn" and direction != "bidirectional":
        activations = activations[:1]  # the schema's default lists two
    functions = _activations(activations, activation_alpha, activation_beta)
    op = ops.Recurrent(kind, direction, functions, clip, bool(linear_before_reset), bool(input_forget))
    if layout:  # batch first
        x = site.transpose(x, 1, 0, 2)
        hidden, cell = (state and site.transpose(state, 1, 0, 2) for state in (hidden, cell))
    bias, reset_bias = _biases(site, op, bias) if bias else (None, None)
    projected = site.emit(ops.Linear(), x, site.emit(ops.Flatten(2), input_weight), bias)
    y, *states = site.emit_many(
        op, 3 if kind == "lstm" else 2, projected, weight, lengths, hidden, cell, peepholes, reset_bias
    )
    if layout:
        return site.transpose(y, 2, 0, 1, 3), *(site.transpose(state, 1, 0, 2) for state in states)
    return y, *states


register_kinds(_recurrent, {"RNN": "rnn", "GRU": "gru", "LSTM": "lstm"})


def _biases(site: Site, op: ops.Recurrent, both: Value) -> tuple[Value, Value | None]:
    """The input's and the recurrence's biases summed, apart from the part that a GRU's reset gate scales."""
    outer, inner = site.emit_many(ops.Split(1, 2), 2, both)
    reset_bias = None
    if op.kind == "gru" and op.linear_before_reset:
        update, reset, reset_bias = site.emit_many(ops.Split(1, 3), 3, inner)
        inner = site.emit(ops.Concat(1), update, reset, site.binary("mul", reset_bias, 0))
    return site.reshape(site.binary("add", outer, inner), [-1]), reset_bias


def _activations(names: Strings, alphas: Floats, betas: Floats) -> tuple[ops.Unary, ...]:
    parameters, functions = (iter(alphas), iter(betas)), []
    for name in map(str.lower, names):
        if name == "relu":
            functions.append(ops.RELU)
        elif name in ACTIVATIONS:
            kind, defaults = ACTIVATIONS[name]
            functions.append(ops.Unary(kind, *(next(given, default) for given, default in zip(parameters, defaults))))
        else:
            raise UnsupportedError(f"the activation {name!r} is not supported")
    return tuple(functions)
