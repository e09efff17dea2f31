"""Fold constants, batch norms and biases into the weights of a net that is about to be saved."""

from collections.abc import Iterable

from ...engine import ops, storage
from ...engine.errors import ArgumentError
from ...engine.ir import Net
from ...engine.passes.constants import fold_constants, prune
from ...engine.passes.idioms import folding
from ...engine.passes.idioms.rewriter import Rewriter, Rule

FOLDS: dict[str, dict[type[ops.Op], list[Rule]]] = {
    "constants": {},
    "batch_norm": {ops.BatchNorm: [folding.batch_norm]},
    "bias": {ops.Binary: [folding.bias]},
}


def optimized(net: Net, optimize: bool | str | Iterable[str] | None) -> Net:
    """True stands for all of `FOLDS`. Each of them folds constants first."""
    names = list(FOLDS if optimize is True else [optimize] if isinstance(optimize, str) else optimize or ())
    if not names:
        return net
    if unknown := [name for name in names if name not in FOLDS]:
        raise ArgumentError(f"unknown optimisation {unknown[0]!r}; the choices are {', '.join(FOLDS)}")
    constants = (net := prune(net)).constants()
    _, arrays = storage.snapshot(value.storage for value in constants if value.storage)
    rules = {kind: rules for name in names for kind, rules in FOLDS[name].items()}
    return prune(Rewriter(rules).rewrite(fold_constants(net, dict(zip(constants, arrays)))))
