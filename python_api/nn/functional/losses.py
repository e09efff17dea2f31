"""Losses."""

from typing import Any

import numpy as np

from ...engine.errors import ArgumentError, DTypeError, ShapeError
from ...engine.ops.base import check_choice
from ...tensors import Tensor, as_floats, as_tensor
from ...tensors.dispatch import state
from ...tensors.functions import where
from ...tensors.fusion import fused
from .activations import softplus

REDUCTIONS = ("mean", "sum", "none")
LEAST_LOG, LEAST_VARIANCE = -100.0, 1e-12  # PyTorch's bounds, which keep a cross entropy and its gradient finite


def check_reduction(size_average: Any, reduce: Any, reduction: str) -> None:
    if size_average is not None or reduce is not None:
        raise ArgumentError("size_average and reduce are PyTorch's old spellings; use reduction")
    check_choice("reduction", reduction, REDUCTIONS)


def _reduced(losses: Tensor, reduction: str, weight: Any = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


def _pair(input: Any, target: Any) -> tuple[Tensor, Tensor]:
    x, t = as_floats(input), as_floats(target)
    if x._shape != t._shape:
        raise ShapeError(f"expected a target of the input's shape {x._shape}, got {t._shape}")
    return x, t


@fused
def mse_loss(input: Any, target: Any, size_average: Any = None, reduce: Any = None, reduction: str = "mean") -> Tensor:
    check_reduction(size_average, reduce, reduction)
    return _reduced((as_floats(input) - as_floats(target)).square(), reduction)


@fused
def l1_loss(input: Any, target: Any, size_average: Any = None, reduce: Any = None, reduction: str = "mean") -> Tensor:
    check_reduction(size_average, reduce, reduction)
    return _reduced((as_floats(input) - as_floats(target)).abs(), reduction)


@fused
def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    check_reduction(None, None, reduction)
    if not delta > 0:
        raise ArgumentError(f"delta must be positive, got {delta}")
    difference = as_floats(input) - as_floats(target)
    slope = difference.detach().clamp(-float(delta), float(delta))  # the loss is stationary in it
    return _reduced(slope * (difference - slope * 0.5), reduction)


@fused
def smooth_l1_loss(
    input: Any, target: Any, size_average: Any = None, reduce: Any = None, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    check_reduction(size_average, reduce, reduction)
    return huber_loss(input, target, reduction, beta) / beta if beta else l1_loss(input, target, reduction=reduction)


def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, size_average: Any = None, reduce: Any = None, reduction: str = "mean"
) -> Tensor:
    check_reduction(size_average, reduce, reduction)
    p, t = _pair(input, target)
    if state.trace is None and p.numel() and not 0 <= (values := p.numpy()).min() <= values.max() <= 1:
        raise ArgumentError("expected probabilities from 0 to 1; for scores use binary_cross_entropy_with_logits")
    return _binary_cross_entropy(p, t, weight, reduction)


@fused
def _binary_cross_entropy(p: Tensor, t: Tensor, weight: Any, reduction: str) -> Tensor:
    fixed = p.detach()
    hit, miss = (q.log().clamp(LEAST_LOG) for q in (fixed, 1 - fixed))
    # The last term is 0. It has PyTorch's gradient, which the clamp does not cut off.
    slope = (fixed - t.detach()) / (fixed * (1 - fixed)).clamp(LEAST_VARIANCE)
    return _reduced((p - fixed) * slope - (t * hit + (1 - t) * miss), reduction, weight)


@fused
def binary_cross_entropy_with_logits(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> Tensor:
    check_reduction(size_average, reduce, reduction)
    x, t = _pair(input, target)
    misses = softplus(-x) if pos_weight is None else softplus(-x) * (t * (as_floats(pos_weight) - 1) + 1)
    return _reduced((1 - t) * x + misses, reduction, weight)


@fused
def kl_div(
    input: Any,
    target: Any,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    if reduction == "batchmean":
        x = as_floats(input)
        return kl_div(x, target, size_average, reduce, "sum", log_target) / (len(x) if x.ndim else 1)
    check_reduction(size_average, reduce, reduction)
    x, t = as_floats(input), as_floats(target)
    return _reduced(t.exp() * (t - x) if log_target else t * (where(t == 0, 1, t).log() - x), reduction)


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    check_reduction(size_average, reduce, reduction)
    return _class_loss(as_floats(input), as_tensor(target), weight, ignore_index, reduction, 0.0)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`target` has class numbers or, in the shape of the input, probabilities."""
    check_reduction(size_average, reduce, reduction)
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    x, t = as_floats(input), as_tensor(target)
    logs = x.log_softmax(axis := _class_axis(x))
    if t.dtype.kind != "f" or t._shape != x._shape:
        return _class_loss(logs, t, weight, ignore_index, reduction, label_smoothing)
    if label_smoothing:
        t = t * (1 - label_smoothing) + label_smoothing / x.size(axis)
    return _reduced(-(_weighted(logs, weight) * t).sum(axis), reduction)


def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    _check_integers(x := as_tensor(tensor))
    classes = int(x.max()) + 1 if num_classes == -1 else num_classes
    if state.trace is None:
        _check_classes(x.numpy(), classes)
    return (x.unsqueeze(-1) == as_tensor(np.arange(classes))).long()


def _check_integers(classes: Tensor) -> None:
    if classes.dtype.kind not in "iu":
        raise DTypeError(f"class numbers must be integers, got {classes.dtype}")


def _check_classes(listed: np.ndarray, classes: int) -> None:
    if (wrong := listed[(listed < 0) | (listed >= classes)]).size:
        raise ShapeError(f"class {wrong[0]} is out of range for {classes} classes")


def _class_axis(x: Tensor) -> int:
    if not x.ndim:
        raise ShapeError("expected a score for each class, got a single number")
    return min(x.ndim - 1, 1)


def _weighted(logs: Tensor, weight: Any) -> Tensor:
    if weight is None:
        return logs
    if (weight := as_floats(weight))._shape != (classes := logs._shape[_class_axis(logs)],):
        raise ShapeError(f"expected a weight for each of {classes} classes, got shape {weight._shape}")
    return logs * weight.view(-1, *(1,) * (logs.ndim - 2))


def _counted_classes(target: Tensor, axis: int, classes: int, ignored: int) -> tuple[Tensor, Tensor]:
    """Which targets count, and the classes with `axis` added, where an ignored one is 0."""
    if state.trace is not None:
        counted = target.long() != ignored
        positions = where(counted, target.long(), 0).unsqueeze(axis)
        return counted, where(positions < 0, 2**31, positions)  # a negative class is refused, not counted from the end
    listed = target.numpy().astype(np.int64, copy=False)
    listed = np.where(mask := listed != ignored, listed, 0)
    _check_classes(listed, classes)
    return as_tensor(mask).to(target.device), as_tensor(np.expand_dims(listed, axis)).to(target.device)


def _class_loss(logs: Tensor, target: Tensor, weight: Any, ignored: int, reduction: str, smoothing: float) -> Tensor:
    axis = _class_axis(logs)
    classes, expected = logs._shape[axis], logs._shape[:axis] + logs._shape[axis + 1 :]
    _check_integers(target)
    if target._shape != expected:
        raise ShapeError(
            f"for scores of shape {logs._shape}, expected classes of shape {expected}, got {target._shape}"
        )
    return _picked_loss(logs, *_counted_classes(target, axis, classes, ignored), weight, reduction, smoothing)


@fused
def _picked_loss(
    logs: Tensor, counted: Tensor, positions: Tensor, weight: Any, reduction: str, smoothing: float
) -> Tensor:
    axis, weighted = _class_axis(logs), _weighted(logs, weight)
    picked = weighted.gather(axis, positions)
    if smoothing:
        picked = picked * (1 - smoothing) + weighted.mean(axis, keepdim=True) * smoothing
    losses = where(counted, -picked.squeeze(axis), 0.0)
    if reduction != "mean":
        return _reduced(losses, reduction)
    shares = counted.float()
    if weight is not None:
        shares = shares * as_floats(weight).gather(0, positions.flatten()).view(counted._shape)
    return losses.sum() / shares.sum()
