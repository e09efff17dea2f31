"""Convolutions on cuDNN, through NVIDIA's frontend."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from math import prod
from typing import Any

from ..errors import DeviceError
from ..ops.base import Array, Shape
from ..options import Options
from ..passes.ports import TO_NCHW, TO_NHWC
from .algorithms import Algorithm, Convolution
from .runtime import Gpu, HandlePool

# The numerical notes of the engines that a precision rules out. On float32, tensor cores mean TF32.
RULED_OUT = {
    "full": ("TENSOR_CORE", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"),
    "tf32": ("DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"),
    "half": ("REDUCED_PRECISION_REDUCTION",),
}
TRANSFORMS = ("WINOGRAD", "FFT")


@cache
def frontend() -> Any:
    try:
        module = import_module("cudnn")
        module.backend_version()  # raises if the library itself is missing
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f'the engine "cudnn" needs nvidia-cudnn-frontend and nvidia-cudnn-cu12 or -cu13 ({error}); '
            'install blockdnn[cudnn12] or blockdnn[cuda13], or choose the engine "cupy"'
        ) from None
    return module


@cache
def is_installed() -> bool:
    with suppress(DeviceError):
        return frontend() is not None
    return False


_handles = HandlePool(lambda: frontend().create_handle())


def _get_handle(gpu: Gpu) -> Any:
    """This thread's handle, on its current stream."""
    handle = _handles.get_handle(gpu)
    frontend().set_stream(handle=handle, stream=gpu.stream.ptr)
    return handle


def algorithms(gpu: Gpu, conv: Convolution, options: Options) -> Iterator[Algorithm]:
    """In the order of cuDNN's heuristics, each built when it is asked for. There may be none."""
    if not _is_expressible(conv):
        return
    cudnn = frontend()
    declined = cudnn.cudnnGraphNotSupportedError, NotImplementedError
    notes = RULED_OUT[options.precision] + (TRANSFORMS if options.algorithm == "direct" else ())
    try:
        graph = _Graph(gpu, conv)
        graph.plans.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.plans.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in notes])
        graph.plans.check_support()
    except declined:
        return
    except RuntimeError as error:  # such as a cuDNN for another CUDA version
        raise DeviceError(f'cuDNN failed ({error}); reinstall it, or choose the engine "cupy"') from None
    for index in range(graph.plans.get_execution_plan_count()):
        try:
            graph.plans.build_plan_at_index(index)
        except (*declined, ValueError, RuntimeError):  # how it refuses a plan that is ruled out or fails to build
            continue
        workspace = graph.plans.get_workspace_size_plan_at_index(index)
        yield Algorithm("cudnn", workspace, partial(graph.run, index, workspace), lambda w: w.transpose(TO_NHWC))


def _is_expressible(conv: Convolution) -> bool:
    """Whether the sizes are those of a plain convolution, in one direction or the other."""
    for axis in conv.axes:
        large, small = (axis.out, axis.size) if conv.kind == "transposed" else (axis.size, axis.out)
        if axis.after < 0 or (large + axis.before + axis.after - axis.span) // axis.stride + 1 != small:
            return False
    return True


def _layout(shape: Shape) -> tuple[list[int], list[int]]:
    """The sizes and strides, in NCHW order, of a packed channels-last array."""
    return [shape[axis] for axis in TO_NCHW], [prod(shape[axis + 1 :]) for axis in TO_NCHW]


class _Graph:
    def __init__(self, gpu: Gpu, conv: Convolution) -> None:
        cudnn, self._gpu, self._gives_weights = frontend(), gpu, conv.kind == "weights"
        weight, real = tuple(conv.weight[axis] for axis in TO_NHWC), cudnn.data_type.FLOAT
        self.plans = cudnn.pygraph(
            io_data_type=real, intermediate_data_type=real, compute_data_type=real, handle=_get_handle(gpu)
        )
        second, self._shape = (conv.target, weight) if self._gives_weights else (weight, conv.target)
        x, other = (self.plans.tensor(*_layout(shape), data_type=real) for shape in (conv.source, second))
        window = {
            "pre_padding": [axis.before for axis in conv.axes],
            "post_padding": [axis.after for axis in conv.axes],
            "stride": [axis.stride for axis in conv.axes],
            "dilation": [axis.dilation for axis in conv.axes],
        }
        if conv.kind == "forward":
            y = self.plans.conv_fprop(image=x, weight=other, **window)
        elif conv.kind == "transposed":
            y = self.plans.conv_dgrad(loss=x, filter=other, **window)
        else:
            y = self.plans.conv_wgrad(image=x, loss=other, **window)
        sizes, strides = _layout(self._shape)
        y.set_output(True).set_dim(sizes).set_stride(strides).set_data_type(real)
        self._tensors = x, other, y
        self.plans.validate()
        self.plans.build_operation_graph()

    def run(self, index: int, workspace_bytes: int, x: Array, other: Array) -> Array:
        y, workspace = self._gpu.empty(self._shape), self._gpu.empty([max(workspace_bytes, 1)], "uint8")
        addresses = {tensor: array.data.ptr for tensor, array in zip(self._tensors, (x, other, y))}
        self.plans.execute_plan_at_index(addresses, workspace.data.ptr, index, handle=_get_handle(self._gpu))
        return y.transpose(TO_NCHW) if self._gives_weights else y
