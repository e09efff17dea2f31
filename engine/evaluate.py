"""Run operators on their NumPy references."""

from collections.abc import Sequence
from math import prod

import numpy as np

from .errors import Error
from .interruptible import call_interruptibly
from .ir import Node
from .memory import check_available
from .ops import Conv, ConvTranspose, Einsum, Linear, MatMul, Op, Spec

# Below these bounds a NumPy call takes a fraction of a second, and starting a thread for it would be a measurable cost.
MAX_INLINE_ELEMENTS = 1 << 22
MAX_INLINE_SIZE_PRODUCT = 1 << 34
CONTRACTIONS = (Conv, ConvTranspose, Einsum, Linear, MatMul)  # their time grows faster than their operands


def infer(op: Op, inputs: Sequence[Spec | None]) -> tuple[Spec, ...]:
    specs = op.infer(*inputs)
    return specs if isinstance(specs, tuple) else (specs,)


def reference(op: Op, arrays: Sequence[np.ndarray | None], output_size: int = 0) -> list[np.ndarray]:
    """The results for inputs that have passed `infer`. `output_size` is their element count, if it is known."""

    def compute_results() -> list[np.ndarray]:
        with np.errstate(all="ignore"):  # NaN and infinity are values, as in the native kernels
            results = op.reference(np, *arrays)
        return [np.asarray(result) for result in (results if isinstance(results, tuple) else (results,))]

    sizes = [array.size for array in arrays if array is not None]
    is_slow = output_size + sum(sizes) > MAX_INLINE_ELEMENTS or (
        isinstance(op, CONTRACTIONS) and prod(sizes if isinstance(op, Einsum) else sizes[:2]) > MAX_INLINE_SIZE_PRODUCT
    )
    return call_interruptibly(compute_results) if is_slow else compute_results()


def evaluate(op: Op, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Check the inputs, then compute."""
    if op.data_dependent:
        return reference(op, arrays)
    specs = infer(op, [None if array is None else Spec.of(array) for array in arrays])
    check_available(sum(spec.nbytes for spec in specs))
    return reference(op, arrays, prod(specs[0].shape))


def located(error: Error, node: Node) -> Error:
    """The same error, naming the node at which it arose."""
    label = node.op.label
    return type(error)(f"{node.name} ({label}): {error}" if node.name else f"{label}: {error}")
