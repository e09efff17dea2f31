"""Cuts batches into single samples, unless the graph combines the rows of a batch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..engine import ops
from ..engine.errors import Error
from ..engine.ir import Net, Node, Value
from ..engine.options import Options
from ..engine.program import Program
from .network import with_outputs
from .samples import Sample, cut

MIN_PROBE_ROWS, MAX_PROBE_BYTES = 3, 2**23  # of the inputs of one comparison
ENOUGH_PROBED_ROWS = 32  # distinct ones, after which the rows count as independent
PROBE_TOLERANCE = 1e-3


class BatchSplitter:
    """Compares `tensors` between a run on several rows and runs on each of them.

    Only their L1 and squared L2 norms are compared. These add up over independent rows on whichever axis the rows lie,
    and need no more memory than inference does.
    """

    def __init__(self, net: Net, tensors: Iterable[Value], options: Options) -> None:
        reductions = [ops.Reduce(kind, keepdims=False) for kind in ("l1", "sum_square")]
        nodes = [Node(op, (x,), (Value(x.name),), x.name) for x in tensors for op in reductions]
        norms = with_outputs(replace(net, nodes=(*net.nodes, *nodes)), (node.outputs[0] for node in nodes))
        self._program, self._ports = Program(norms, options), net.inputs
        self._has_fixed_batch_size = any(port.shape and isinstance(port.shape[0], int) for port in net.inputs)
        self._probed_row_count = 0
        self._combines_rows = False

    def split(self, batch: Sample) -> list[Sample]:
        samples = [batch] if self._combines_rows else cut(self._ports, batch)
        if len(samples) == 1 or self._has_fixed_batch_size or self._probed_row_count >= ENOUGH_PROBED_ROWS:
            return samples
        row_count = min(max(MAX_PROBE_BYTES // sum(x.nbytes for x in samples[0]), MIN_PROBE_ROWS), ENOUGH_PROBED_ROWS)
        indices = np.unique(np.linspace(0, len(samples) - 1, row_count).round().astype(int))
        self._combines_rows = not self._probe_independence([samples[index] for index in indices])
        return [batch] if self._combines_rows else samples

    def release(self) -> None:
        self._program.release()

    def _probe_independence(self, rows: Sequence[Sample]) -> bool:
        try:
            separate = np.array([self._program.run(row) for row in rows], np.float64)  # [row, norm]
        except Error:  # the first axis is no batch, or the graph indexes it
            return False
        try:
            joint = np.array(self._program.run([np.concatenate(parts) for parts in zip(*rows)]), np.float64)
        except Error:  # the graph takes one row at a time
            return True
        self._probed_row_count += len(np.unique(separate, axis=0)) - 1  # equal rows prove nothing
        is_additive = np.isclose(joint, separate.sum(0), PROBE_TOLERANCE, 0)
        is_constant = (joint == separate).all(0)  # such as a position embedding
        return bool((is_additive | is_constant).all())
