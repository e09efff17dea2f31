"""The recurrence of RNN, GRU and LSTM layers."""

from typing import Any

from ..errors import ArgumentError, ShapeError
from .base import Array, Op, Spec, check_choice, check_shape, check_types
from .elementwise import Unary
from .signal import check_lengths

SIGMOID, TANH = Unary("sigmoid"), Unary("tanh")
GATES = {"rnn": 1, "gru": 3, "lstm": 4}  # GRU: update, reset, new. LSTM: input, output, forget, cell.
DEFAULT_ACTIVATIONS = {"rnn": (TANH,), "gru": (SIGMOID, TANH), "lstm": (SIGMOID, TANH, TANH)}


class Recurrent(Op):
    """With T steps, a batch of N, D directions, G gates and H hidden units, the inputs are:

    x [T, N, D * G * H]: the input's projection onto the gates, biases included
    weight [D, G * H, H], and optionally
    lengths [N], hidden [D, N, H], cell [D, N, H], peepholes [D, 3 * H]
    reset_bias [D, H]: with `linear_before_reset`, the bias of a GRU that its reset gate scales

    The results are every hidden state [T, D, N, H], the last one [D, N, H] and, for an LSTM, the last cell state.
    """

    kind: str
    direction: str = "forward"
    activations: tuple[Unary, ...] = ()  # those of each direction in turn; empty means the usual ones
    clip: float | None = None  # bounds the gates before their activations
    linear_before_reset: bool = False
    couple_gates: bool = False  # an LSTM's forget gate is one minus its input gate

    def __post_init__(self) -> None:
        check_choice("the kind of layer", self.kind, GATES)
        check_choice("direction", self.direction, ("forward", "reverse", "bidirectional"))
        if len(self.activations) not in (0, count := self.directions * len(DEFAULT_ACTIVATIONS[self.kind])):
            raise ArgumentError(f"expected {count} activations, got {len(self.activations)}")
        if self.clip is not None and not self.clip > 0:
            raise ArgumentError(f"clip must be positive, got {self.clip}")

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def infer(
        self,
        x: Spec,
        weight: Spec,
        lengths: Spec | None = None,
        hidden: Spec | None = None,
        cell: Spec | None = None,
        peepholes: Spec | None = None,
        reset_bias: Spec | None = None,
    ) -> tuple[Spec, ...]:
        check_types("f", x, weight, hidden, cell, peepholes, reset_bias)
        if len(x.shape) != 3 or len(weight.shape) != 3 or 0 in weight.shape:
            raise ShapeError(f"expected an input and non-empty weights with 3 axes, got {x.shape} and {weight.shape}")
        (steps, batch, _), units, directions = x.shape, weight.shape[2], self.directions
        state = Spec((directions, batch, units), x.dtype)
        check_shape("recurrent weights", weight, (directions, GATES[self.kind] * units, units))
        check_shape("a projected input", x, (steps, batch, directions * weight.shape[1]))
        check_shape("sequence lengths", lengths, (batch,))
        check_shape("a hidden state", hidden, state.shape)
        check_shape("a cell state", cell, state.shape)
        check_shape("peepholes", peepholes, (directions, 3 * units))
        check_shape("a reset bias", reset_bias, (directions, units))
        return Spec((steps, *state.shape), x.dtype), *(state,) * (2 if self.kind == "lstm" else 1)

    def reference(
        self,
        xp: Any,
        x: Array,
        weight: Array,
        lengths: Array = None,
        hidden: Array = None,
        cell: Array = None,
        peepholes: Array = None,
        reset_bias: Array = None,
    ) -> tuple[Array, ...]:
        (steps, batch, _), (directions, width, units) = x.shape, weight.shape
        if lengths is not None:
            check_lengths(lengths, steps)
        y = xp.zeros((steps, directions, batch, units), x.dtype)
        hidden, cell = (xp.zeros(y.shape[1:], x.dtype) if state is None else state.copy() for state in (hidden, cell))
        for d in range(directions if batch else 0):
            extra = peepholes if self.kind == "lstm" else reset_bias
            layer = _Layer(xp, self, d, weight[d], None if extra is None else extra[d])
            for t in reversed(range(steps)) if d or self.direction == "reverse" else range(steps):
                rows = slice(None) if lengths is None else t < lengths
                gates = x[t, rows, d * width : (d + 1) * width]
                hidden[d, rows], cell[d, rows] = getattr(layer, self.kind)(gates, hidden[d, rows], cell[d, rows])
                y[t, d, rows] = hidden[d, rows]
        if lengths is not None:  # as in ONNX Runtime, an empty sequence ends with zeros, not with its initial state
            hidden, cell = (xp.where(lengths[:, None] == 0, 0, state) for state in (hidden, cell))
        return (y, hidden, cell) if self.kind == "lstm" else (y, hidden)

    @property
    def label(self) -> str:
        return self.kind.upper()


class _Layer:
    """One direction. Each kind's method takes one step: projected input, hidden and cell state -> new states."""

    def __init__(self, xp: Any, op: Recurrent, direction: int, weight: Array, extra: Array) -> None:
        usual = DEFAULT_ACTIVATIONS[op.kind]
        self.xp, self.op, self.weight = xp, op, weight
        self.extra = extra  # an LSTM's peepholes or a GRU's reset bias
        self.activations = op.activations[direction * len(usual) :] or usual

    def activate(self, index: int, x: Array) -> Array:
        return self.activations[index].reference(self.xp, x.clip(-self.op.clip, self.op.clip) if self.op.clip else x)

    def project(self, hidden: Array, rows: slice = slice(None)) -> Array:
        return self.xp.einsum("ni,oi->no", hidden, self.weight[rows])

    def rnn(self, x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        return self.activate(0, x + self.project(hidden)), cell

    def gru(self, x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        gates, new = slice(2 * hidden.shape[1]), slice(2 * hidden.shape[1], None)
        update, reset = self.xp.split(self.activate(0, x[:, gates] + self.project(hidden, gates)), 2, 1)
        if self.op.linear_before_reset:
            carried = reset * (self.project(hidden, new) + (0 if self.extra is None else self.extra))
        else:
            carried = self.project(reset * hidden, new)
        return (1 - update) * self.activate(1, x[:, new] + carried) + update * hidden, cell

    def lstm(self, x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        admit, emit, keep, new = self.xp.split(x + self.project(hidden), 4, 1)
        peep_admit, peep_emit, peep_keep = (0, 0, 0) if self.extra is None else self.xp.split(self.extra, 3)
        admit = self.activate(0, admit + peep_admit * cell)
        keep = 1 - admit if self.op.couple_gates else self.activate(0, keep + peep_keep * cell)
        cell = keep * cell + admit * self.activate(1, new)
        return self.activate(0, emit + peep_emit * cell) * self.activations[2].reference(self.xp, cell), cell
