"""The graph form that every front end builds and every pass reads.

Values are plain identities and nodes point at them, never the reverse, so a graph of any depth pickles
without recursion and a pass derives a new `Net` while sharing what it leaves alone.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from .ops.base import Op
from .storage import Storage

Dimension = int | str | None  # a fixed size, or an open axis with or without a name


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor in a graph: an input, a node's output or, with `storage`, a constant or parameter."""

    name: str
    storage: Storage | None = None


def constant(array: np.ndarray, name: str = "constant") -> Value:
    return Value(name, Storage(array))


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One use of an operator. An optional input that is left out is None."""

    op: Op
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    name: str
    device: str | None = None  # if it was made in a device scope of its own


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output as declared. Inputs are checked against it; for outputs it is only a hint."""

    name: str
    value: Value
    dtype: np.dtype | None = None
    shape: tuple[Dimension, ...] | None = None  # None: any rank


class SavedPort(Port):
    """An output that only a backward pass reads."""


def ports_of(values: Iterable[Value]) -> tuple[Port, ...]:
    """Under the values' own names, with nothing declared."""
    return tuple(Port(value.name, value) for value in values)


@dataclass(frozen=True, eq=False)
class Net:
    """An immutable graph, with its nodes in an order in which they can run."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    name: str = "graph"
    metadata: Mapping[str, str] = field(default_factory=dict)  # the model's own key-value pairs
    origin: Mapping[str, str | int] = field(default_factory=dict)  # producer, domain, description, version

    def without_devices(self) -> "Net":
        return replace(self, nodes=tuple(replace(node, device=None) for node in self.nodes))

    def constants(self) -> list[Value]:
        """Every value with storage, once each."""
        used = [value for node in self.nodes for value in node.inputs] + [port.value for port in self.outputs]
        return list(dict.fromkeys(value for value in used if value is not None and value.storage is not None))
