"""A stand-in for CuPy on NumPy, for machines without a GPU.

It refuses what CuPy refuses: host arrays among device ones, implicit conversion, the arguments that CuPy lacks, and
transfers or cuBLAS during a capture. Kernels are the real CUDA source, compiled for the host. Fresh memory is poisoned.
"""

import ctypes
import operator
import re
import subprocess
import tempfile
import threading
from contextlib import nullcontext
from functools import cache, partial
from math import erf, prod
from types import SimpleNamespace

import numpy as np

FUNCTIONS = """abs add arange arccos arccosh arcsin arcsinh arctan arctanh argmax argmin argsort argwhere
ascontiguousarray bitwise_and bitwise_or bitwise_xor broadcast_to ceil clip concatenate copysign copyto cos cosh
einsum equal exp expand_dims expm1 flatnonzero flip floor fmod full greater greater_equal hstack invert isfinite
isinf isnan left_shift less less_equal linspace log log1p logaddexp logical_and logical_not logical_or logical_xor max
maximum mean meshgrid minimum mod modf moveaxis multiply nan_to_num negative nonzero ones ones_like partition power
reciprocal right_shift rint searchsorted sign sin sinh split sqrt stack subtract take_along_axis tan tanh tile tril
triu true_divide where zeros zeros_like"""
METHODS = """all any argmax astype clip copy cumsum max mean min prod ravel reshape squeeze sum swapaxes take
transpose"""
ARITHMETIC = "add sub mul truediv floordiv mod pow and or"
OTHER_OPERATORS = "lt le gt ge eq ne neg invert iadd imul iand"
WAITING = ("argwhere", "flatnonzero", "nonzero", "einsum", "argsort", "partition")  # or that call cuBLAS
HOST_SHIM = """
extern "C" { %s float powf(float, float); }
#define __global__
#define __device__
#define __shared__ static thread_local
#define __launch_bounds__(threads)
#define __syncthreads()
struct Index { unsigned x; };
static thread_local Index blockIdx, threadIdx, blockDim;
""" % " ".join(f"float {name}f(float);" for name in "cos erf exp expm1 fabs log log1p sqrt tanh".split())  # noqa


class State(threading.local):
    stream = None
    recording = None  # what a capture has seen


state = State()
MEMORY = 1 << 34
machine = SimpleNamespace(
    gpus=2, largest_allocation=1 << 28, pool_bytes=0, replays=0, downloads=0, streams=set(), sources=set()
)


class OutOfMemoryError(MemoryError):
    pass


def not_in_capture(what):
    if state.recording is not None:
        raise AssertionError(f"{what} is not permitted during a capture")


def enqueue(work):
    """Do `work` now, and again at each replay if a capture is on."""
    machine.streams.add(get_current_stream().ptr)
    if state.recording is not None:
        state.recording.append(work)
    return work()


def unwrapped(x):
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(x, list | tuple):
        return type(x)(map(unwrapped, x))
    return x.host if isinstance(x, ndarray) else x


def wrapped(x):
    if isinstance(x, list | tuple):
        return type(x)(map(wrapped, x))
    return ndarray(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x


def call(function, *arguments, **keywords):
    if lacking := keywords.keys() & {"initial", "sparse"}:
        raise TypeError(f"unexpected keyword {lacking}")
    if getattr(function, "__name__", "") in WAITING:
        not_in_capture(function.__name__)
    arguments, keywords = unwrapped(arguments), {name: unwrapped(x) for name, x in keywords.items()}
    results = []

    def work():
        with np.errstate(all="ignore"):
            new = wrapped(function(*arguments, **keywords))
        if not results:
            results.append(new)
            return
        for old, fresh in zip(*([y] if isinstance(y, ndarray) else y or [] for y in (results[0], new))):
            if not np.shares_memory(old.host, fresh.host):
                old.host[...] = fresh.host

    enqueue(work)
    return results[0]


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, host):
        self.host, self.data = host, SimpleNamespace(ptr=host.ctypes.data)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "flags", "T", "real", "imag"):
            return wrapped(getattr(self.host, name))
        if name in METHODS.split():
            return partial(call, getattr(np.ndarray, name), self)
        raise AttributeError(name)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        return call(getattr(ufunc, method), *arguments, **keywords)

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def _index(self, index):
        if any(isinstance(x, ndarray) and x.dtype == bool for x in (index if isinstance(index, tuple) else [index])):
            not_in_capture("indexing with a mask")
        return index

    def __getitem__(self, index):
        return call(operator.getitem, self, self._index(index))

    def __setitem__(self, index, values):
        call(operator.setitem, self, self._index(index), values)

    def get(self):
        not_in_capture("a download")
        machine.downloads += 1
        return self.host.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.item())

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        return self


def _operator(function, reflected=False):
    return lambda *operands: call(function, *(operands[::-1] if reflected else operands))


for _name in f"{ARITHMETIC} {OTHER_OPERATORS}".split():
    setattr(ndarray, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in ARITHMETIC.split():
    setattr(ndarray, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))


def _at(name, y, where, updates):
    if name == "multiply" or y.dtype.char not in ("efd" if name == "add" else "fd"):
        raise NotImplementedError(f"{name}.at does not take {y.dtype}")
    call(getattr(np, name).at, y, where, updates)


def __getattr__(name):
    if name not in FUNCTIONS.split():
        raise AttributeError(name)
    function = partial(call, getattr(np, name))
    function.at = partial(_at, name)
    return function


def _allocate(nbytes):
    if nbytes > machine.largest_allocation:
        raise OutOfMemoryError(f"Out of memory allocating {nbytes:,} bytes.")


def empty(shape, dtype):
    _allocate(prod(shape) * np.dtype(dtype).itemsize)
    host = np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 113, dtype)
    enqueue(lambda: host)  # which keeps it alive for a replay
    return ndarray(host)


def empty_like(x):
    order = np.argsort([-abs(stride) for stride in x.strides], kind="stable")
    return ndarray(empty([x.shape[axis] for axis in order], x.dtype).host.transpose(np.argsort(order)))


def asarray(data, dtype=None, order="K", blocking=False):
    if isinstance(data, ndarray):
        return data if dtype is None else data.astype(dtype)
    not_in_capture("an upload")
    _allocate((host := np.array(data, dtype, order=order)).nbytes)
    return ndarray(host)


def from_dlpack(data):
    return data.__dlpack__(stream=get_current_stream().ptr)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


array = asarray
fft = SimpleNamespace(**{name: partial(call, getattr(np.fft, name)) for name in ("fft", "ifft", "rfft", "irfft")})
lib = SimpleNamespace(
    stride_tricks=SimpleNamespace(sliding_window_view=partial(call, np.lib.stride_tricks.sliding_window_view))
)
special = SimpleNamespace(erf=lambda x: call(np.vectorize(erf, otypes=["d" if x.dtype.char == "d" else "f"]), x))


@cache
def compiled_for_host(source):
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-xc++", "-", "-O0", "-shared", "-fPIC", "-nostdlib", "-lm", "-o", f"{folder}/kernels.so"]
        subprocess.run(command, input=HOST_SHIM + source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


class RawModule:
    TYPES = {"float*": "float32*", "Size*": "int64*", "float": "float32", "Size": "int64"}  # noqa: RUF012

    def __init__(self, code, options=()):
        machine.sources.add(code)
        geometry = "".join(re.findall(r"#define GEOMETRY(.*?)#define", code, re.DOTALL)).replace("\\", "")
        kernels = re.findall(r"^KERNEL\((\w+),(.*?)\) \{", code, re.DOTALL | re.MULTILINE)
        kernels = [(name, f"Size count, {listed}") for name, listed in kernels]
        kernels += re.findall(r" (fused_\w+)\((.*)\)", code.replace("__restrict__", ""))
        passes = 1 + code.count("__syncthreads")  # threads run in turn, so each barrier takes another pass
        self._code, self._types = code, {}
        for name, listed in kernels:
            parameters = [x.split()[-2:] for x in listed.replace("GEOMETRY", geometry).split(",")]
            self._types[name] = [self.TYPES.get(kind, "void") for kind, _ in parameters]
            arguments = ", ".join(f"*({kind}*)at[{index}]" for index, (kind, _) in enumerate(parameters))
            self._code += f"""
                extern "C" void all_{name}(unsigned blocks, unsigned threads, void** at) {{
                    for (blockDim.x = threads, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
                        for (int pass = 0; pass < {passes}; pass++)
                            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {name}({arguments});
                }}"""

    def compile(self):
        compiled_for_host(self._code)

    def get_function(self, name):
        def launch(grid, block, arguments):
            kinds = [f"{x.dtype}*" if isinstance(x, ndarray) else x.dtype.type.__name__ for x in arguments]
            assert grid[0] > 0 and 0 < block[0] <= 256 and kinds == self._types[name]
            assert name.startswith("fused") or all(x.flags.c_contiguous for x in arguments if isinstance(x, ndarray))
            values = [np.array(x.data.ptr, np.uint64) if isinstance(x, ndarray) else np.array(x) for x in arguments]
            kernel, places = compiled_for_host(self._code)[f"all_{name}"], np.array([x.ctypes.data for x in values])
            enqueue(lambda alive=(values, arguments): kernel(grid[0], block[0], places.ctypes))

        return launch


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self._outer = id(self), []

    def __enter__(self):
        self._outer.append(state.stream)
        state.stream = self
        return self

    def __exit__(self, *_):
        state.stream = self._outer.pop()

    def synchronize(self):
        not_in_capture("waiting")

    def wait_event(self, event):
        assert event.recorded

    def begin_capture(self):
        assert state.stream is self
        state.recording = []

    def end_capture(self):
        recording, state.recording = state.recording, None

        def launch(stream):
            machine.replays += 1
            for work in recording:
                work()

        return SimpleNamespace(launch=launch)


class Event:
    def __init__(self, disable_timing=False):
        self.recorded = False

    def record(self, stream):
        self.recorded = True


def get_current_stream():
    return state.stream or DEFAULT_STREAM


def _device_count():
    if not machine.gpus:
        raise RuntimeError("cudaErrorInsufficientDriver")
    return machine.gpus


DEFAULT_STREAM = Stream()
cuda = SimpleNamespace(
    Device=nullcontext,
    Event=Event,
    MemoryPool=lambda: SimpleNamespace(malloc=None, total_bytes=lambda: machine.pool_bytes),
    Stream=Stream,
    get_current_stream=get_current_stream,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(getDeviceCount=_device_count, memGetInfo=lambda: (MEMORY, MEMORY)),
    using_allocator=nullcontext,
)
