"""Stand-ins for cuBLAS and the cuDNN frontend. Like them, they see only addresses, sizes and strides."""

import ctypes
from types import SimpleNamespace

import fake_cupy
import numpy as np

products = []  # the compute type of each
executed = []  # the notes and workspace of each cuDNN plan that ran


def memory_at(address, sizes, strides):
    first = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (1,))
    return np.lib.stride_tricks.as_strided(first, sizes, [4 * stride for stride in strides])


class Cublas:
    def cublasCreate_v2(self, pointer):
        fake_cupy.not_in_capture("making a handle")

    def cublasSetStream_v2(self, handle, stream):
        handle.value = stream

    def cublasGemmStridedBatchedEx(self, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, (batch, compute_type, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        assert handle.value == fake_cupy.get_current_stream().ptr
        products.append(compute_type)

        def column_major(rows, columns, flipped, address, dtype, leading, step):
            assert dtype == 0 and leading >= (columns if flipped else rows)
            return memory_at(address, (batch, rows, columns), (step, leading, 1) if flipped else (step, 1, leading))

        def work():
            y = column_major(m, n, 0, *c)
            product = np.einsum("bmk,bkn->bmn", column_major(m, k, flip_a, *a), column_major(k, n, flip_b, *b))
            y[...] = alpha.value * product + (beta.value * y if beta.value else 0)

        fake_cupy.enqueue(work)


class NotSupported(Exception):
    pass


class Tensor:
    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride = dim, stride

    def set_dim(self, dim):
        self.dim = dim
        return self

    def set_stride(self, stride):
        self.stride = stride
        return self

    def set_output(self, _):
        return self

    set_data_type = set_output


class Graph:
    PLANS = (("DOWN_CONVERT_INPUTS", 0), ("TENSOR_CORE", 0), ("WINOGRAD", 64 << 20), ("", 4 << 20), ("", 1 << 10))
    tensor = Tensor

    def __init__(self, io_data_type, intermediate_data_type, compute_data_type, handle):
        self._barred, self._built = [], set()

    def _convolution(self, roles, pre_padding, post_padding, stride, dilation):
        self._roles, self._result = roles, Tensor()
        self._padding = pre_padding[1], post_padding[1], pre_padding[0], post_padding[0]
        self._window = stride, 0, dilation
        return self._result

    def conv_fprop(self, image, weight, **window):
        return self._convolution((image, weight, None), **window)

    def conv_dgrad(self, loss, filter, **window):
        return self._convolution((None, filter, loss), **window)

    def conv_wgrad(self, image, loss, **window):
        return self._convolution((image, None, loss), **window)

    def validate(self):
        assert self._result.dim and self._result.stride

    def build_operation_graph(self):
        if self._padding[0] != self._padding[1]:
            raise NotSupported("uneven padding")

    def create_execution_plans(self, heuristics):
        self._count = len(self.PLANS)

    def deselect_numeric_notes(self, notes):
        self._barred = notes

    def check_support(self):
        assert self._count

    def get_execution_plan_count(self):
        return self._count

    def build_plan_at_index(self, index):
        if self.PLANS[index][0] in self._barred:
            raise ValueError(f"plan {index} is excluded")
        self._built.add(index)

    def get_workspace_size_plan_at_index(self, index):
        return self.PLANS[index][1]

    def execute_plan_at_index(self, tensor_dict, workspace, index, handle):
        assert index in self._built and handle.stream == fake_cupy.get_current_stream().ptr
        assert all(address % 16 == 0 for address in tensor_dict.values())
        executed.append(self.PLANS[index])
        fake_cupy.enqueue(lambda: self._compute({t: memory_at(at, t.dim, t.stride) for t, at in tensor_dict.items()}))

    def _compute(self, arrays):
        import torch  # slow to import, and every test loads this module

        x, w, dy = (
            torch.tensor(arrays[t].copy()) if t else torch.zeros(self._result.dim, requires_grad=True)
            for t in self._roles
        )
        padded = torch.nn.functional.pad(x, self._padding)
        y = torch.nn.functional.conv2d(padded, w, None, *self._window, x.shape[1] // w.shape[1])
        if self._roles[2]:
            (y,) = torch.autograd.grad(y, x if self._roles[1] else w, dy)
        assert list(y.shape) == self._result.dim
        arrays[self._result][...] = y.detach().numpy()


def _names(words):
    return SimpleNamespace(**{word: word for word in words.split()})


cudnn = SimpleNamespace(
    backend_version=lambda: 90000,
    create_handle=SimpleNamespace,
    set_stream=lambda handle, stream: setattr(handle, "stream", stream),
    pygraph=Graph,
    cudnnGraphNotSupportedError=NotSupported,
    data_type=_names("FLOAT"),
    heur_mode=_names("A FALLBACK"),
    numerical_note=_names("TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT WINOGRAD"),
)
