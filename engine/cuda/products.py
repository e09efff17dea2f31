"""Convolutions without cuDNN: cuBLAS on gathered patches, or a thread for each result."""

from collections.abc import Iterator
from functools import partial
from math import prod

from ..ops.base import FLOAT32, Array
from ..options import Options
from . import cublas
from .algorithms import MEGABYTE, Algorithm, Convolution, geometry, workspace_limit
from .fused import summed_rows
from .runtime import Gpu

MOST_WORKSPACE = 256 * MEGABYTE
LEAST_PATCHES = 64  # in one product
PIXELS_PER_THREAD = 256  # of a weight gradient, where the workspace allows
FROM_FILTERS = 3, 2, 0, 1  # the operators' axes among those of kernels.cu


def algorithms(gpu: Gpu, conv: Convolution, options: Options) -> Iterator[Algorithm]:
    """The last needs no workspace, if the options allow none."""
    arrange, room = partial(_arranged, conv), int(min(workspace_limit(options), MOST_WORKSPACE))
    pixels, patch_bytes = prod(conv.target[:3]), prod(conv.weight[2:]) * conv.channels * FLOAT32.itemsize
    if conv.groups == 1:
        if all(axis.is_pointwise for axis in conv.axes):
            yield Algorithm("cublas 1x1", 0, partial(_by_products, gpu, conv, options.precision, None), arrange)
        elif (each := min(room // patch_bytes, pixels)) >= min(LEAST_PATCHES, pixels):
            run = partial(_by_products, gpu, conv, options.precision, each)
            yield Algorithm("cublas patches", each * patch_bytes, run, arrange)
    if conv.kind != "weights":
        yield Algorithm("direct", 0, partial(_directly, gpu, conv), arrange)
        return
    share_bytes = 2 * prod(conv.weight) * FLOAT32.itemsize  # with room to add the shares up
    shares = max(min(pixels // PIXELS_PER_THREAD, room // share_bytes), 1)
    run = partial(_weights_directly, gpu, conv, shares)
    yield Algorithm("direct", shares * share_bytes if shares > 1 else 0, run, arrange)


def _arranged(conv: Convolution, weight: Array) -> Array:
    if conv.kind == "forward":
        return weight.transpose(2, 3, 1, 0)
    return weight.reshape(conv.groups, -1, *weight.shape[1:]).transpose(3, 4, 1, 0, 2)


def _filters_shape(conv: Convolution) -> tuple[int, ...]:
    return *conv.weight[2:], conv.channels // conv.groups, conv.filters


def _geometry(conv: Convolution) -> tuple[int, ...]:
    return geometry(conv.axes, conv.kind == "transposed")


def _patches(gpu: Gpu, conv: Convolution, each: int | None, x: Array) -> Iterator[tuple[slice, Array]]:
    """Runs of `each` output pixels, with a row of inputs for each. With None, x holds those rows already."""
    if each is None:
        yield slice(0, None), x.reshape(-1, conv.channels)
        return
    pixels, workspace = prod(conv.target[:3]), gpu.empty((each, prod(conv.weight[2:]) * conv.channels))
    for first in range(0, pixels, each):
        patches = workspace[: pixels - first]
        gpu.launch("gather_patches", patches.size, x, patches, first, conv.channels, *_geometry(conv))
        yield slice(first, first + each), patches


def _by_products(gpu: Gpu, conv: Convolution, precision: str, each: int | None, x: Array, other: Array) -> Array:
    y = gpu.empty(_filters_shape(conv) if conv.kind == "weights" else conv.target)
    matrix, result = other.reshape(-1, conv.filters), y.reshape(-1, conv.filters)
    for pixels, patches in _patches(gpu, conv, each, x):
        if conv.kind == "weights":
            cublas.multiply(gpu, patches.T, matrix[pixels], result, precision, accumulate=pixels.start > 0)
        else:
            cublas.multiply(gpu, patches, matrix, result[pixels], precision)
    return y.transpose(FROM_FILTERS) if conv.kind == "weights" else y


def _directly(gpu: Gpu, conv: Convolution, x: Array, weight: Array) -> Array:
    y = gpu.empty(conv.target)
    gpu.launch("convolve", y.size, x, weight, y, conv.channels, conv.filters, conv.groups, *_geometry(conv))
    return y


def _weights_directly(gpu: Gpu, conv: Convolution, shares: int, x: Array, dy: Array) -> Array:
    pixels, parts = prod(conv.target[:3]), gpu.empty((1, shares, prod(conv.weight)))
    sizes = pixels, -(-pixels // shares), conv.channels, conv.filters, conv.groups
    gpu.launch("weight_gradient", parts.size, x, dy, parts, *sizes, *_geometry(conv))
    return summed_rows(gpu, parts).reshape(_filters_shape(conv)).transpose(FROM_FILTERS)
