"""Convolutions and poolings, with their padding in a form that ONNX Runtime runs.

It refuses or miscomputes `auto_pad` with dilation, a pooling's `auto_pad` with a stride larger than its kernel, a
pooling's padding of its kernel size or more, and `output_padding` of the stride or more. Its shape inference also
counts a last window that ceil mode drops, and adds `output_padding` to a size that `auto_pad` has fixed.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ...engine import ops
from ...engine.errors import UnsupportedError
from ...engine.ir import Value
from ...engine.ops.base import FLOAT32, Shape
from ...engine.ops.pool import WindowPool
from ...engine.ops.reduce import lowest
from .speller import Input, Speller, spells


@spells(ops.Conv)
def _export_conv(onnx: Speller, op: ops.Conv, x: Value, weight: Value, bias: Input = None) -> Value:
    window, kernel = op.window, _get_kernel(onnx, weight)
    if _is_auto_padded(window) and _is_dilated(window):
        if not kernel:
            raise UnsupportedError(f"padding_mode={window.padding_mode!r} with dilation needs a static kernel size")
        if _is_auto_padded(window := _resolve_auto_pad(onnx, window, kernel, x)):
            x, window = onnx("Pad", x, _compute_pad_widths(onnx, window, kernel, x)), _replace_padding(window, ())
    return onnx("Conv", x, weight, bias, **_make_conv_attributes(replace(op, window=window), kernel))


@spells(ops.ConvTranspose)
def _export_conv_transpose(onnx: Speller, op: ops.ConvTranspose, x: Value, weight: Value, bias: Input = None) -> Value:
    kernel = _get_kernel(onnx, weight)
    if _is_auto_padded(op.window) and any(op.output_padding) and kernel and not op.output_shape:
        # This padding is the same for every input size.
        resolved = op.axes(ops.Spec((1, 1, *kernel), FLOAT32), ops.Spec((1, 1, *kernel), FLOAT32))
        op = replace(op, window=_replace_padding(op.window, [(axis.before, axis.after) for axis in resolved]))
    axes = list(zip(op.output_padding, op.window.per_axis(len(op.output_padding)))) if op.output_padding else []
    if op.output_shape or _is_auto_padded(op.window) or all(extra < stride for extra, (stride, _, _) in axes):
        sizes = {"output_padding": op.output_padding, "output_shape": op.output_shape}
        return onnx("ConvTranspose", x, weight, bias, **_make_conv_attributes(op, kernel), **sizes)
    # Output padding first cancels the trailing padding. No input reaches the remainder, so it holds only the bias.
    pads = tuple((before, max(after - extra, 0)) for extra, (_, _, (before, after)) in axes)
    remainders = [max(extra - after, 0) for extra, (_, _, (_, after)) in axes]
    op = replace(op, window=replace(op.window, pads=pads), output_padding=())
    if not any(remainders):
        return _export_conv_transpose(onnx, op, x, weight, bias)
    y = onnx("Pad", _export_conv_transpose(onnx, op, x, weight), _make_pad_widths(onnx, [0] * len(axes), remainders))
    return onnx("Add", y, onnx("Reshape", bias, onnx.ints([-1] + [1] * len(axes)))) if bias else y


@spells(ops.MaxPool)
def _export_max_pool(onnx: Speller, op: ops.MaxPool, x: Value) -> Value:
    if not _is_supported(onnx, op := _resolve_pool(onnx, op, x), x):
        widths, fill = _compute_pad_widths(onnx, op.window, op.kernel, x), onnx.number(lowest(onnx.outline(x).dtype), x)
        x, op = onnx("Pad", x, widths, fill), replace(op, window=_replace_padding(op.window, ()))
    return onnx("MaxPool", x, **_make_pool_attributes(op))


@spells(ops.MaxPoolWithIndices)
def _export_max_pool_with_indices(onnx: Speller, op: ops.MaxPoolWithIndices, x: Value) -> tuple[Value, ...]:
    if not _is_supported(onnx, op := _resolve_pool(onnx, op, x), x):  # a Pad node would shift the indices
        raise UnsupportedError(
            f"max pooling with indices is saved only with a padding that is smaller than kernel={op.kernel} and does "
            f"not depend on a dynamic size, got {op.window}"
        )
    return onnx.many("MaxPool", 2, x, storage_order=op.column_major, **_make_pool_attributes(op))


@spells(ops.AveragePool)
def _export_average_pool(onnx: Speller, op: ops.AveragePool, x: Value) -> Value:
    if _is_supported(onnx, op := _resolve_pool(onnx, op, x), x):
        return onnx("AveragePool", x, count_include_pad=op.count_include_pad, **_make_pool_attributes(op))
    # Divide the mean of the zero-padded input by the fraction of each window that counts.
    widths, mask = _compute_pad_widths(onnx, op.window, op.kernel, x), onnx.filled(1, x, 2)
    mask, mask_widths = onnx("Unsqueeze", mask, onnx.ints([0, 1])), widths
    if op.count_include_pad:  # but not what ceil mode adds
        counted = _compute_pad_widths(onnx, replace(op.window, ceil_mode=False), op.kernel, x)
        mask, mask_widths = onnx("Pad", mask, counted, onnx.number(1, x)), onnx("Sub", widths, counted)
    attributes = _make_pool_attributes(replace(op, window=_replace_padding(op.window, ())))
    means = onnx("AveragePool", onnx("Pad", x, widths), **attributes)
    fractions = onnx("AveragePool", onnx("Pad", mask, mask_widths), **attributes)
    return onnx("Div", means, onnx("Max", fractions, onnx.number(1 / np.prod(op.kernel), x)))


def _make_window_attributes(window: ops.Window) -> dict[str, Any]:
    attributes: dict[str, Any] = {"strides": window.strides, "dilations": window.dilations}
    if _is_auto_padded(window):
        return attributes | {"auto_pad": window.padding_mode.upper()}
    return attributes | {"pads": tuple(pad[side] for side in (0, 1) for pad in window.pads)}


def _make_conv_attributes(op: ops.Conv | ops.ConvTranspose, kernel: Shape) -> dict[str, Any]:
    if op.window.ceil_mode:
        raise UnsupportedError("ONNX's convolutions have no ceil mode")
    return _make_window_attributes(op.window) | {"group": op.groups, "kernel_shape": kernel}


def _make_pool_attributes(op: WindowPool) -> dict[str, Any]:
    return _make_window_attributes(op.window) | {"kernel_shape": op.kernel, "ceil_mode": op.window.ceil_mode}


def _get_kernel(onnx: Speller, weight: Value) -> Any:
    """Return the kernel size, or () if it is dynamic."""
    kernel = (onnx.outline(weight).shape or ())[2:]
    return () if None in kernel else kernel


def _is_auto_padded(window: ops.Window) -> bool:
    return window.padding_mode != "explicit"


def _is_dilated(window: ops.Window) -> bool:
    return max(window.dilations, default=1) > 1


def _is_supported(onnx: Speller, op: WindowPool, x: Value) -> bool:
    axes = list(zip(op.kernel, op.window.per_axis(len(op.kernel))))
    if _is_auto_padded(op.window):
        return not _is_dilated(op.window) and all(stride <= side for side, (stride, _, _) in axes)
    for axis, (side, (stride, dilation, (before, after))) in enumerate(axes, 2):
        if op.window.ceil_mode and (size := onnx.outline(x).size(axis)):
            last_start = -(-(before + size + after - (side - 1) * dilation - 1) // stride) * stride
            if last_start >= before + size:
                return False
    return all(max(pads) < side for side, (_, _, pads) in axes)


def _resolve_pool(onnx: Speller, op: Any, x: Value) -> Any:
    """Return an equivalent of an unsupported `op` with explicit padding and no ceil mode, where there is one."""
    if _is_supported(onnx, op, x):
        return op
    if _is_auto_padded(op.window):
        return replace(op, window=_resolve_auto_pad(onnx, op.window, op.kernel, x))
    if getattr(op, "count_include_pad", False):
        return op
    return replace(op, window=_replace_padding(op.window, _compute_floor_mode_pads(op.window, op.kernel)))


def _compute_floor_mode_pads(window: ops.Window, kernel: Shape) -> list[tuple[int, int]]:
    """Ceil mode equals stride - 1 more trailing padding, as long as the last window starts before that padding."""
    return [
        (before, min(after + stride - 1, (side - 1) * dilation) if window.ceil_mode else after)
        for side, (stride, dilation, (before, after)) in zip(kernel, window.per_axis(len(kernel)))
    ]


def _resolve_auto_pad(onnx: Speller, window: ops.Window, kernel: Shape, x: Value) -> ops.Window:
    """Return `window` with explicit padding, unless that depends on a dynamic size of `x`."""
    sizes: list[Any] = [
        1 if 1 in (side, stride) else onnx.outline(x).size(axis)  # the padding is then the same for every size
        for axis, (side, (stride, _, _)) in enumerate(zip(kernel, window.per_axis(len(kernel))), 2)
    ]
    if None in sizes:
        return window
    return _replace_padding(window, [(axis.before, axis.after) for axis in window.resolve(tuple(sizes), kernel)])


def _replace_padding(window: ops.Window, pads: Iterable[tuple[int, int]]) -> ops.Window:
    return ops.Window(window.strides, window.dilations, tuple(pads))


def _compute_pad_widths(onnx: Speller, window: ops.Window, kernel: Shape, x: Value) -> Value:
    """Return the widths of a Pad node that replaces the padding and the ceil mode of `window`."""
    if not _is_auto_padded(window):
        return _make_pad_widths(onnx, *zip(*_compute_floor_mode_pads(window, kernel)))
    strides, dilations, _ = zip(*window.per_axis(len(kernel)))
    reaches = (np.array(kernel) - 1) * dilations
    remainders = onnx("Mod", onnx("Sub", onnx("Shape", x, start=2), onnx.ints(1)), onnx.ints(strides))
    totals = onnx("Max", onnx("Sub", onnx.ints(reaches), remainders), onnx.ints(0))
    smaller = onnx("Div", totals, onnx.ints(2))
    larger, zeros = onnx("Sub", totals, smaller), onnx.ints([0, 0])
    before, after = (smaller, larger) if window.padding_mode == "same_upper" else (larger, smaller)
    return onnx("Concat", zeros, before, zeros, after, axis=0)


def _make_pad_widths(onnx: Speller, before: Any, after: Any) -> Value:
    return onnx.ints([0, 0, *before, 0, 0, *after])
