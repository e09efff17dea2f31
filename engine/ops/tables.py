"""Operators that treat each axis on its own, by a table of every output's sources."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import Array, Gradients, Op, Term, along

# Source positions [out, taps], where -1 stands for a fill value; and their weights, or None for a plain copy.
Taps = tuple[np.ndarray, np.ndarray | None]


class Tabulated(Op):
    def taps(self, *specs: Any, **_: Any) -> list[Taps | None]:
        """For each axis its table, or None if the axis is unchanged."""
        raise NotImplementedError

    def gradient(self, dy: Term, y: Term, x: Term, *operands: Term) -> Gradients:
        from .backward import Adjoint  # which is built on this module

        return (dy.apply(Adjoint(self, x.shape), *operands),)


def averaging(positions: np.ndarray, inside: np.ndarray, counted: np.ndarray) -> Taps:
    return np.where(inside, positions, -1), np.ones(positions.shape) / np.maximum(counted.sum(1, keepdims=True), 1)


def transposed(table: Taps, size: int) -> Taps:
    """For each of `size` inputs, the outputs that it went into."""
    sources, weights = table
    outputs, taps = np.nonzero(sources >= 0)
    order = np.argsort(sources[outputs, taps], kind="stable")
    outputs, taps = outputs[order], taps[order]
    inputs = sources[outputs, taps]
    places = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
    positions = np.full((size, places.max(initial=0) + 1), -1)
    shares = np.zeros(positions.shape)
    positions[inputs, places], shares[inputs, places] = outputs, 1 if weights is None else weights[outputs, taps]
    return positions, shares


def apply_tables(xp: Any, x: Array, tables: Sequence[Taps | None], fill: Any = 0) -> Array:
    """Axes that shrink go first, so nothing on the way is larger than both ends."""
    present = [(axis, table) for axis, table in enumerate(tables) if table is not None]
    for axis, (sources, weights) in sorted(present, key=lambda entry: len(entry[1][0]) / x.shape[entry[0]]):
        total = None
        for tap, column in enumerate(map(xp.asarray, sources.T)):
            part = x.take(column, axis)
            part[(slice(None),) * axis + (column < 0,)] = fill
            if weights is not None:
                part *= along(xp.asarray(weights[:, tap], x.dtype), axis, x.ndim)
            total = part if total is None else total + part
        x = total
    return x
