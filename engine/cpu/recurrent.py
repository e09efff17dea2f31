"""Lowers LSTM and GRU layers in their usual form."""

from ..ops import Recurrent, Spec
from ..ops.recurrent import DEFAULT_ACTIVATIONS
from ..ops.window import pointwise_axis
from .builder import Builder
from .epilogue import Epilogue
from .filters import Filter, Weights
from .isa import TILE_ROWS, ceil_div, kernels
from .layout import packed
from .lowering import lowers
from .tensors import Placed, Plain
from .tiling import even_share


@lowers(Recurrent)
def lower_recurrent(
    builder: Builder, op: Recurrent, results: tuple[Spec, ...], *inputs: Placed | None
) -> list[Placed] | None:
    operands = [packed(builder, operand) if operand else None for operand in inputs]
    x, weight, lengths, hidden, cell, peepholes, reset_bias = operands + [None] * (7 - len(operands))
    assert x is not None and weight is not None
    usual = op.activations in ((), DEFAULT_ACTIVATIONS[op.kind] * op.directions)
    if op.kind == "rnn" or not usual or op.clip or op.couple_gates or lengths or peepholes:
        return None
    (steps, batch, _), units = x.shape, weight.shape[2]
    gates = Weights(weight, weight.size // units**2, units, units, 1, units, 1, 1, units**2)
    weights = Filter(pointwise_axis(1), pointwise_axis(1), Epilogue(units), gates).packed_weights(builder)
    outputs: list[Placed] = [Plain.new(result.shape) for result in results]
    tensors = {"projected": x, "weights": weights, "hidden": hidden, "cell": cell, "reset_bias": reset_bias}
    parameters = {
        **{name: builder.slot(tensor) for name, tensor in tensors.items()},
        **dict(zip(("states", "last_hidden", "last_cell"), (*map(builder.slot, outputs), 0))),
        "lstm": op.kind == "lstm",
        "reverse": op.direction == "reverse",
        "linear_before_reset": op.linear_before_reset,
        "steps": steps,
        "batch": batch,
        "directions": op.directions,
        "units": units,
        "task_rows": even_share(batch, min(max(ceil_div(batch * op.directions, builder.lanes), TILE_ROWS), 48)),
    }
    builder.emit(kernels.recurrence(parameters), outputs[0], op.kind, 2 * steps * batch * weight.size)
    return outputs
