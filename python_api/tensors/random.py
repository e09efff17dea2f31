"""The source of random numbers. Its sequence is not PyTorch's."""

import operator
from typing import Any

import numpy as np

from ..engine import ops
from ..engine.devices import scope
from ..engine.resident import placed
from .dispatch import Operand, dispatch, refuse_outside_training, refuse_while_tracing, state

_generator: "np.random.Generator | None" = None  # made on first use: numpy.random is slow to import


def manual_seed(seed: int) -> None:
    """Make initial weights, dropout and random tensors repeatable."""
    global _generator
    seeded = np.random.default_rng(operator.index(seed) % 2**64)
    if scope.generator is None:
        _generator = seeded
    else:
        scope.generator = seeded


def generator() -> "np.random.Generator":
    global _generator
    refuse_while_tracing("drawing random numbers")
    if _generator is None:
        _generator = np.random.default_rng()
    return scope.generator or _generator


def get_rng_state() -> dict[str, Any]:
    """What a checkpoint needs to go on with the same random numbers."""
    return dict(generator().bit_generator.state)


def set_rng_state(new_state: dict[str, Any]) -> None:
    generator().bit_generator.state = new_state


def new_key() -> np.ndarray:
    return np.array(generator().integers(2**63))


def draw(op: ops.Random, shape: tuple[int, ...], device: str) -> Operand:
    """Each draw takes one key from the generator, so a compiled module gets the numbers that an eager one does."""
    refuse_outside_training("drawing random numbers")
    key = placed(new_key(), device) if state.trace is None else state.trace.new_key()
    return dispatch(op, [key, np.array(shape, np.int64)])[0]
